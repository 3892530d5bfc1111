"""A transformers model with tree attention and chunked log-probabilities."""
