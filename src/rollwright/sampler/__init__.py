"""Token ids in, token ids out.

The way of a request:
    client, protocol   An agent worker's end of the connection, and what goes over it
    service            The sampler's end, and the process of a pool's replica
    backend, sequence  What the service asks of any engine; a reply in the making, with its stop rule

The built-in engine:
    builtin            The engine as a backend, on the device thread
    engine             Continuous batching, preemption, and loading weights
    decode, draw       One step of the model; the next tokens
    filtering          Top-k, top-p and min-p
    cache, cache_size  The prefix cache, with the plain way to attend to it; how much of a GPU it may take
    trial              The cache and each fast path against the plain one, at start

Its fast paths:
    paged              Attention to the cache in place, and decoding passes with static shapes
    triton_attention   That attention on CUDA
    cuda_graphs        Replays of those passes on CUDA
    cpu_kernels        That attention and linear layers on a CPU, in C
    cpu_graphs         Replays on a CPU, with `cpu_small_ops` for their norms and gates

vLLM and SGLang:
    remote             A server as a backend
    remote_launch      Launching or leasing one
    remote_weights     Putting weights on it, with proof
    remote_api         HTTP, and the interface that `vllm` and `sglang` implement

In the driver:
    pool, messages     Keeps the samplers running and on the newest weights
    router, balancing  Which sampler serves each group
"""
