"""The host's time to plan a decoding step of 128 streams, by their length. It is what a GPU would wait for.

The cache is said to hold the prompts already, and the model's pass is left out.
"""

import tempfile
import time
from pathlib import Path
from statistics import fmean, median

import torch

import device
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.sampler.decode import Decoder
from rollwright.sampler.paged import FastPaths
from rollwright.sampler.sequence import Sequence
from rollwright.sampler.trial import prove_kernels

STREAMS, STEPS = 128, 500
SHAPE = {"vocab_size": 2048, "hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "head_dim": 8}


@torch.inference_mode()
def planning_seconds(decoder: Decoder, length: int) -> list[float]:
    prompts = [[stream, *device.ids(length - 1, stream)] for stream in range(STREAMS)]
    sequences = [Sequence(request, str) for request in device.requests(prompts, STEPS + 1)]
    for sequence in sequences:
        decoder.admit(sequence)
        for node in decoder._paths[sequence].nodes[:-1]:
            node.computed = True
    times = []
    for _ in range(STEPS + 1):
        started = time.perf_counter()
        assert decoder.can_advance(sequences) and len(decoder.advance(sequences)[0]) == STREAMS
        times.append(time.perf_counter() - started)
        for sequence in sequences:
            sequence.tokens.append(5)
    return times[1:]


def without_the_pass(run):
    run()
    return lambda: None


def main() -> None:
    with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as folder:
        name = device.save_random_model(Path(folder), **SHAPE, num_attention_heads=2, num_key_value_heads=1)
        policy_model = sampling_copy(load_policy_model(name, precision="fp32"))
    if not (fast := prove_kernels(policy_model, compile=True)):
        raise SystemExit(policy_model.notes[-1])
    fast = FastPaths(fast.kernel, lambda: without_the_pass)
    print("| Tokens of each stream | Median, ms a step | Mean, with Python's garbage collection |\n|--:|--:|--:|")
    for length in (100, 3000):
        decoder = Decoder(policy_model, STREAMS * (length + STEPS), fast=fast, context=length + STEPS)
        times = planning_seconds(decoder, length)
        print(f"| {length:,} | {1e3 * median(times):.2f} | {1e3 * fmean(times):.2f} |")


if __name__ == "__main__":
    main()
