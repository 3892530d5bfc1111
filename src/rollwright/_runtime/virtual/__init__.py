"""A runtime on virtual time, with modelled samplers, environments and learner. It needs no model and no process."""
