"""The sampler's and the learner's rates on the CPU, beside plain transformers, llama.cpp and the arithmetic floor.

No two sequences share a token, so the tree gains nothing here. Rivals take turns, and each one's median counts.
"""

import argparse
import importlib.util
import os
import shutil
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median

import torch
from transformers import AutoModelForCausalLM, StoppingCriteriaList

import device
import llama_cpp_rate
from floor import Flops, matrix_rate, seconds
from rollwright.learner.learner import Learner
from rollwright.model.compiled import compile_layers
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.model import PolicyModel
from rollwright.sampler.engine import Sampler
from rollwright.types.turn import Turn
from workloads import MODEL

BATCHES = (1, 8, 32)
PROMPT, DECODED = 16, 24
SEQUENCES, LENGTH = 4, 256
"""Of the sequences that are learned. Half of each is the reply."""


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


def print_notes(*holders: Sampler | PolicyModel) -> None:
    """They say when a fast path has given way to the plain one, which is then what was timed."""
    for note in dict.fromkeys(note for holder in holders for note in holder.notes):
        print(f"Note: {note}")


def llama_cpp_rivals(program: Path | None, model: str, folder: Path) -> list[Callable[[int, int, int], float]]:
    if program is None:
        return []
    llama_cpp_rate.write_gguf(model, file := folder / "model.gguf")
    return [partial(llama_cpp_rate.decoding, program, file, layout) for layout in llama_cpp_rate.CACHE_LAYOUTS]


def decode(policy_model: PolicyModel, arguments: argparse.Namespace, rate: float, folder: Path) -> None:
    sampler = Sampler(sampling_copy(policy_model), str, cache_tokens=1 << 15, compile=arguments.compile)
    flops = Flops.of(policy_model.module.config)
    plain = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
    llamas = llama_cpp_rivals(arguments.llama_cpp, arguments.model, folder)
    columns = ["Batch", "Rollwright, tokens/s", "`generate`", "Ratio", *(["llama.cpp", "Ratio"] if llamas else [])]
    print(f"\n| {' | '.join(columns)} | Floor |\n" + "|--:" * (len(columns) + 1) + "|")
    for batch in BATCHES:
        prompts = [[number + 10, *device.ids(PROMPT - 1, number)] for number in range(batch)]
        ours, generate, *layouts = medians(
            arguments.rounds,
            partial(our_decoding, sampler, prompts, DECODED),
            partial(their_decoding, plain, prompts, DECODED),
            *(partial(llama, batch, PROMPT, DECODED) for llama in llamas),
        )
        cells = [str(batch), f"{batch * DECODED / ours:,.1f}"]
        for theirs in [generate, min(layouts)] if layouts else [generate]:
            cells += [f"{batch * DECODED / theirs:,.1f}", f"{theirs / ours:.2f}x"]
        floor = rate / flops.forward(1, 1, PROMPT + DECODED / 2)
        print(f"| {' | '.join(cells)} | {floor:,.0f} |", flush=True)
    asked = device.requests([device.ids(PROMPT, number) for number in range(8)], DECODED)
    turns = [
        Turn(prompt_ids=request.prompt_ids, token_ids=reply.token_ids, logprobs=reply.logprobs, versions=reply.versions)
        for request, reply in zip(asked, sampler.run_now(asked), strict=True)
    ]
    print(f"\nThe sampler/learner gap is {Learner(policy_model).logprob_gap(turns):.1e}.")
    print_notes(sampler, policy_model)


def flat_gradient(model: torch.nn.Module, policy_model: PolicyModel, turns: list[Turn], together: int) -> None:
    """Plain transformers, with logits for the replies alone."""
    for start in range(0, len(turns), together):
        batch, reply = turns[start : start + together], len(turns[0].token_ids)
        tokens = torch.tensor([turn.prompt_ids + turn.token_ids for turn in batch], device=policy_model.device)
        with policy_model.autocast():
            logits = model(input_ids=tokens[:, :-1], logits_to_keep=reply, use_cache=False).logits
        torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens[:, -reply:].flatten()).backward()


def learn(policy_model: PolicyModel, arguments: argparse.Namespace, rate: float) -> None:
    if arguments.compile:
        compile_layers(policy_model)
    half, learner = LENGTH // 2, Learner(policy_model)
    turns = [
        device.made_up_turn([number + 10, *device.ids(half, number)], device.ids(half, -number))
        for number in range(SEQUENCES)
    ]
    plain = AutoModelForCausalLM.from_pretrained(arguments.model, dtype=torch.float32)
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
        return seconds(lambda: flat_gradient(plain, policy_model, turns, max(1, learner.micro_batch_tokens // LENGTH)))

    tree, flat = medians(arguments.rounds, ours, theirs)
    tokens = SEQUENCES * LENGTH
    floor = 3 * Flops.of(policy_model.module.config).forward(tokens, tokens / 2, tokens * LENGTH / 2) / rate
    print(f"\n| Gradient of {SEQUENCES} x {LENGTH} tokens | Seconds | Tokens/s | Of the matrix rate |")
    print("|---|--:|--:|--:|")
    rows = {"Floor": floor, "Rollwright": tree, "With its update": tree + median(updates[1:]), "Flat sequences": flat}
    for label, taken in rows.items():
        print(f"| {label} | {taken:.2f} | {tokens / taken:,.0f} | {floor / taken:.0%} |")
    print_notes(policy_model)


def current_rate() -> float:
    """Measured for each part, since the machine's speed drifts."""
    rate = matrix_rate()
    print(f"\n{torch.get_num_threads()} CPU threads, fp32: large matrix products run at {rate / 1e9:,.0f} GFLOP/s.")
    return rate


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL, help="one shaped like Llama (default: %(default)s)")
    parser.add_argument("--only", choices=("decode", "learn"))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--no-compile", dest="compile", action="store_false", help="as a short run has them")
    parser.add_argument("--llama-cpp", type=Path, metavar="PROGRAM", help="llama-batched-bench; needs the gguf package")
    arguments = parser.parse_args()
    if arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.llama_cpp and not shutil.which(arguments.llama_cpp):
        parser.error(f"--llama-cpp must name the program llama-batched-bench, and {arguments.llama_cpp} cannot be run")
    if arguments.llama_cpp and not importlib.util.find_spec("gguf"):
        parser.error("--llama-cpp needs the gguf package: pip install gguf")
    return arguments


def main() -> None:
    arguments = parse_arguments()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    if arguments.only != "learn":
        with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as folder:
            decode(load_policy_model(arguments.model, precision="fp32"), arguments, current_rate(), Path(folder))
    if arguments.only != "decode":
        learn(load_policy_model(arguments.model, precision="fp32"), arguments, current_rate())


if __name__ == "__main__":
    device.become_like_a_worker()
    main()
