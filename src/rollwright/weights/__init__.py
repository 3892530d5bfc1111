"""Versions of the weights, on their way from a learner pool to the samplers.

sync      `Publisher` writes each version, and `Subscriber` reads it back
manifest  The format: names, manifests, checksums and deltas
store     Where the bytes are: a shared folder, or Ray's object store
"""
