"""Batches in, weights out, on one rank or on several.

learner        `Learner`: groups arrive, micro-batches run, and a step makes the next version
batching       a step's turns as one tree
cutting        that tree as micro-batches, for each rank
path_store     the keys, values and states that later micro-batches need, and their gradients
forward        the forward pass of a micro-batch, and the value head
distributions  what each token was drawn from, under its turn's constraint
gradient       the passes that accumulate one update's gradient
optimizer      a torch optimizer on a rank's share of the weights, clipping, and loss scaling
optimizer_factory  AdamW, Muon or the user's own, from the settings
optimizer_state    any optimizer's state, in the form that a checkpoint holds
optimizer_trial    the trial at start of a user's optimizer
guard          when a step is skipped, and when the run stops
footprint      what a model takes of memory, counted from its config
capacity       refuses a run that the device or the disk cannot hold
memory_plan    how a sampler and a learner share one GPU
memory         telling that memory ran out, and offloading
checkpoint     a learner on disk, which `checkpoint_writer` writes in the background
hosting        a learner from the settings, its weights for the samplers, and the final model
distributed    how the ranks find each other
service        the worker that hosts a rank, with its `messages` and its `client`
colocated      a sampler in the same worker

`rollwright.model.parallelize` shards the model.
"""
