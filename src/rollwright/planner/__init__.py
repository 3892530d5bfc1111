"""`rollwright plan`: predicts the step time and the cost of each way to use some hardware.

- `inputs`: the tables of a plan's file. `measuring` reads that file, and fills it in from a run's journal.
- `workload`: episodes drawn from the tasks' shapes, as token counts and waits.
- `costs`: what a forward pass or an update takes, from a roofline or from measurements.
- `devices`: a sampler and a learner on virtual time. `simulation` runs the real training loop on them.
- `estimates`: a closed-form step time, which is cheap enough for every layout.
- `search`: lists the layouts, estimates them all and simulates the best. `report` prints the ranking.
"""
