"""A learner whose weights, gradients and moments are cut by rows over several ranks."""
