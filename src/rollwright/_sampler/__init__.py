"""The built-in sampler: token ids in, token ids out."""
