"""Token ids in, token ids out.

The way of a request:
    client, protocol   An agent worker's end of the connection, and what goes over it
    service            The sampler's end, and the process of a pool's replica
    backend, sequence  What the service asks of any engine; a reply in the making, with its stop rule

The built-in engine:
    builtin            The engine as a backend, on the device thread
    engine             Continuous batching, and loading weights
    decode, cache      One decoding step; the prefix cache
    trial              The cached path against whole sequences, at start

vLLM and SGLang:
    remote             A server as a backend
    remote_launch      Launching or leasing one
    remote_weights     Putting weights on it, with proof
    remote_api         HTTP, and the interface that `vllm` and `sglang` implement

In the driver:
    pool, messages     Keeps the samplers running and on the newest weights
    router, balancing  Which sampler serves each group
"""
