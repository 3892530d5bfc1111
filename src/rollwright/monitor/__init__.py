"""What a user sees of a run.

- `progress`: the bar and the lines in the terminal and the log.
- `diagnosis`: reads the journal's entries, and turns symptoms into findings. `evidence` is what its checks look at.
- `symptoms`: the checks on the recent steps' metrics.
- `generalization`: those for a reward that misleads: one answer to everything, and a held-out score that falls.
- `long_wait`: those on the episodes of a step that is still open.
- `timing`: the bottleneck, and the time left.
- `reporter`: passes each step on to those, and to TensorBoard or W&B through `tracker_worker`.
- `viewer`: the web pages of `rollwright view`.
"""
