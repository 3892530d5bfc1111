"""vLLM and SGLang servers behind the protocol that every sampler follows."""
