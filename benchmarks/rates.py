"""The sampler's and the learner's rates beside plain transformers and the arithmetic floor, on a GPU if there is one.

No two sequences share a token, so the tree gains nothing here. Rivals take turns, and each one's median counts.
"""

import argparse
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, StoppingCriteriaList

import device
import llama_cpp_rate
from floor import Flops, matrix_rate, seconds
from rollwright.learner.learner import Learner
from rollwright.model.loading import default_device, load_policy_model, sampling_copy
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import checkpoint_activations
from rollwright.sampler.engine import Sampler
from rollwright.types.turn import Turn
from workloads import MODEL

BATCHES = (1, 8, 32)


@dataclass(frozen=True)
class Sizes:
    prompt: int
    decoded: int
    sequences: int
    length: int
    """Of each sequence that is learned. Half of it is the reply."""


SIZES = {"cpu": Sizes(16, 24, 4, 256), "cuda": Sizes(512, 256, 2, 16_384)}


def medians(rounds: int, *rivals: Callable[[], float]) -> list[float]:
    """After one round for warming up."""
    times = [[rival() for rival in rivals] for _ in range(rounds + 1)]
    return [median(column) for column in zip(*times[1:], strict=True)]


def our_decoding(sampler: Sampler, prompts: list[list[int]], tokens: int) -> float:
    """The seconds after every stream has its first token."""
    sampler.decoder.clear()
    for key, request in enumerate(device.requests(prompts, tokens + 1)):
        sampler.add(key, request)
    gained: dict[object, int] = {}
    while len(gained) < len(prompts):
        sampler.step()
        for key, more in sampler.gained().items():
            gained[key] = gained.get(key, 0) + len(more.token_ids)
    left = len(prompts) * (tokens + 1) - sum(gained.values())  # Long prompts are read in turns, so some start early.

    def finish() -> None:
        while sampler.busy:
            sampler.step()

    return seconds(finish) * len(prompts) * tokens / left


def their_decoding(model: torch.nn.Module, prompts: list[list[int]], tokens: int) -> float:
    marks = []

    def mark(input_ids: torch.Tensor, *_: object, **__: object) -> torch.Tensor:
        input_ids[0, -1].item()  # Waits for a GPU.
        marks.append(time.perf_counter())
        return input_ids.new_zeros(len(input_ids), dtype=torch.bool)

    inputs = torch.tensor(prompts, device=model.device)
    model.generate(
        inputs,
        attention_mask=torch.ones_like(inputs),
        max_new_tokens=tokens + 1,
        do_sample=True,
        top_k=0,
        top_p=1.0,
        temperature=1.0,
        eos_token_id=None,
        stopping_criteria=StoppingCriteriaList([mark]),
    )
    assert len(marks) == tokens + 1
    return marks[-1] - marks[0]


def decode(policy_model: PolicyModel, name: str, sizes: Sizes, rate: float, rounds: int) -> None:
    sampler, flops = (
        Sampler(sampling_copy(policy_model), str, cache_tokens=1 << 15),
        Flops.of(policy_model.module.config),
    )
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=policy_model.dtype).to(policy_model.device)
    print("\n| Batch | Rollwright, tokens/s | `generate`, tokens/s | Ratio | Floor, tokens/s |\n" + "|--:" * 5 + "|")
    for batch in BATCHES:
        prompts, tokens = (
            [[number + 10, *device.ids(sizes.prompt - 1, number)] for number in range(batch)],
            sizes.decoded,
        )
        ours, theirs = medians(
            rounds,
            lambda: our_decoding(sampler, prompts, tokens),  # noqa: B023
            lambda: their_decoding(plain, prompts, tokens),  # noqa: B023
        )
        floor = rate / flops.forward(1, 1, sizes.prompt + tokens / 2)
        rates = f"{batch * tokens / ours:,.1f} | {batch * tokens / theirs:,.1f}"
        print(f"| {batch} | {rates} | {theirs / ours:.2f}x | {floor:,.0f} |", flush=True)
    asked = device.requests([device.ids(sizes.prompt, number) for number in range(8)], sizes.decoded)
    turns = [
        Turn(prompt_ids=request.prompt_ids, token_ids=reply.token_ids, logprobs=reply.logprobs, versions=reply.versions)
        for request, reply in zip(asked, sampler.run_now(asked), strict=True)
    ]
    print(f"\nThe sampler/learner gap is {Learner(policy_model).logprob_gap(turns):.1e}.")


def flat_gradient(model: torch.nn.Module, policy_model: PolicyModel, turns: list[Turn], together: int) -> None:
    """Plain transformers, with logits for the replies alone."""
    for start in range(0, len(turns), together):
        batch, reply = turns[start : start + together], len(turns[0].token_ids)
        tokens = torch.tensor([turn.prompt_ids + turn.token_ids for turn in batch], device=policy_model.device)
        with policy_model.autocast():
            logits = model(input_ids=tokens[:, :-1], logits_to_keep=reply, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, -reply:].flatten()).backward()


def learn(policy_model: PolicyModel, name: str, sizes: Sizes, rate: float, rounds: int) -> None:
    half, learner = sizes.length // 2, Learner(policy_model)
    turns = [
        device.made_up_turn([number + 10, *device.ids(half, number)], device.ids(half, -number))
        for number in range(sizes.sequences)
    ]
    plain = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).to(policy_model.device)
    if policy_model.device.type == "cuda":
        checkpoint_activations(policy_model.module)
        plain.train().gradient_checkpointing_enable()
    updates = []

    def gradient() -> None:
        learner.add(device.train_episodes([[turn] for turn in turns]))
        while learner.has_work:
            learner.work()

    def ours() -> float:
        taken = seconds(gradient)
        updates.append(seconds(lambda: learner.finish_step(1e-9)))
        return taken

    def theirs() -> float:
        plain.zero_grad()
        return seconds(
            lambda: flat_gradient(plain, policy_model, turns, max(1, learner.micro_batch_tokens // sizes.length))
        )

    tree, flat = medians(rounds, ours, theirs)
    tokens = sizes.sequences * sizes.length
    floor = 3 * Flops.of(policy_model.module.config).forward(tokens, tokens / 2, tokens * sizes.length / 2) / rate
    print(f"\n| Gradient of {sizes.sequences} x {sizes.length} tokens | Seconds | Tokens/s | Of the matrix rate |")
    print("|---|--:|--:|--:|")
    rows = {"Floor": floor, "Rollwright": tree, "With its update": tree + median(updates[1:]), "Flat sequences": flat}
    for label, taken in rows.items():
        print(f"| {label} | {taken:.2f} | {tokens / taken:,.0f} | {floor / taken:.0%} |")


def main() -> None:
    on = default_device().type
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help=f"default: {MODEL} on a CPU, a random one shaped like Qwen3-0.6B on a GPU")
    parser.add_argument("--only", choices=("decode", "learn"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--llama-cpp", type=Path, metavar="PROGRAM", help="llama-batched-bench; needs the gguf package")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as folder:
        name = arguments.model or (
            MODEL if on == "cpu" else device.save_random_model(Path(folder), **device.QWEN_SHAPE)
        )
        for precision in ("fp32",) if on == "cpu" else ("bf16", "fp16"):
            for part in (decode, learn):
                if arguments.only in (None, part.__name__):
                    policy_model = load_policy_model(name, precision=precision)
                    rate = matrix_rate(on, policy_model.dtype)
                    card = torch.cuda.get_device_name() if on == "cuda" else f"{torch.get_num_threads()} CPU threads"
                    print(f"\n{card}, {precision}: large matrix products run at {rate / 1e9:,.0f} GFLOP/s.")
                    part(policy_model, name, SIZES[on], rate, arguments.rounds)
        if arguments.llama_cpp:
            llama_cpp_rate.write_gguf(arguments.model or MODEL, file := Path(folder) / "model.gguf")
            rates = llama_cpp_rate.decode(arguments.llama_cpp, file, BATCHES, SIZES["cpu"].prompt, SIZES["cpu"].decoded)
            print("\n| Batch | llama.cpp on the CPU in fp32, tokens/s |\n|--:|--:|")
            print(*(f"| {batch} | {rate:,.1f} |" for batch, rate in rates.items()), sep="\n")


if __name__ == "__main__":
    device.become_like_a_worker()
    main()
