"""What a user sees of a run.

- `progress`: the bar and the lines in the terminal and the log.
- `symptoms`: checks on the recent steps' metrics. `diagnosis` turns them into findings, and names the bottleneck.
- `reporter`: passes each step on to those, and to TensorBoard or W&B through `tracker_worker`.
- `viewer`: the web pages of `rollwright view`.
"""
