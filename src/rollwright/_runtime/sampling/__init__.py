"""Sampler workers, the agents' lines to them, and the driver's side of them."""
