"""The engine's figures on one GPU, on models with random weights. Nothing is downloaded.

Each part runs in a process of its own, so that it has the whole card and a failure costs no other part.
"""

import argparse
import importlib.util
import itertools
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import fmean

import torch

import device
import rollwright as rw
from floor import Flops, matrix_rate, seconds
from rates import medians, print_notes
from rollwright.learner.learner import Learner
from rollwright.model.loading import default_device, load_policy_model, sampling_copy
from rollwright.sampler.engine import Sampler
from rollwright.types.turn import Turn
from workloads import LR, reward

GROUP_SIZE = 8
STEPS = 3
"""Of a whole run. The first is not timed."""


@dataclass(frozen=True)
class Sizes:
    on: str
    large: dict[str, object]
    small: dict[str, object]
    names: tuple[str, str]
    """Of the two shapes."""
    streams: int
    contexts: tuple[int, ...]
    length: int
    """Of each sequence that is learned. Half of it is the reply."""
    prompt: int
    reply: int
    groups: int
    copied_bytes: int

    @property
    def compile(self) -> bool:
        return self.on == "cuda"


_TOY = device.QWEN_SHAPE | {"vocab_size": 2048, "hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2}
_TOY |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16}
REAL = Sizes(
    on="cuda",
    large=device.QWEN_4B_SHAPE,
    small=device.QWEN_SHAPE,
    names=("Qwen3-4B's shape", "Qwen3-0.6B's shape"),
    streams=128,
    contexts=(1000, 3000),
    length=16_384,
    prompt=512,
    reply=256,
    groups=8,
    copied_bytes=1 << 31,
)
REHEARSAL = Sizes(
    on="cpu",
    large=_TOY,
    small=_TOY,
    names=("a toy", "a toy"),
    streams=4,
    contexts=(20, 60),
    length=128,
    prompt=16,
    reply=16,
    groups=2,
    copied_bytes=1 << 26,
)


def random_model(sizes: Sizes, shape: dict[str, object], folder: Path) -> str:
    name = device.save_random_model(folder / "model", on=sizes.on, dtype="bfloat16", **shape)
    torch.cuda.empty_cache()
    return name


def distinct_prompts(count: int, length: int) -> list[list[int]]:
    return [[number + 10, *device.ids(length - 1, number)] for number in range(count)]


def bandwidth(sizes: Sizes) -> float:
    """Bytes a second, read and written, in the best of several large copies."""
    source, target = torch.ones(2, sizes.copied_bytes, dtype=torch.uint8, device=sizes.on)
    return 2 * sizes.copied_bytes / min(seconds(partial(target.copy_, source)) for _ in range(10))


def decoding_pass(sampler: Sampler, prompts: list[list[int]], reply: int) -> tuple[float, float]:
    """The mean seconds of a step in which every stream decodes, and the mean number of tokens that it reads."""
    for key, request in enumerate(device.requests(prompts, reply)):
        sampler.add(key, request)
    lengths: dict[object, int] = {}
    timed, cached = [], []
    warm_up, passes = reply // 16, reply // 4
    while len(timed) < warm_up + passes:
        all_decode, before = len(lengths) == len(prompts), sum(lengths.values())
        taken = seconds(sampler.step)
        for key, more in sampler.gained().items():
            lengths[key] = lengths.get(key, len(prompts[key])) + len(more.token_ids)
        if not sampler.busy or (all_decode and sum(lengths.values()) != before + len(prompts)):
            raise SystemExit(f"The sampler did not decode {len(prompts)} streams at once.")
        if all_decode:
            timed.append(taken)
            cached.append(before)
    for key in lengths:
        sampler.abort(key)
    return fmean(timed[warm_up:]), fmean(cached[warm_up:])


def sampler(sizes: Sizes, folder: Path) -> None:
    rate = bandwidth(sizes)
    name = random_model(sizes, sizes.large, folder)
    policy_model = sampling_copy(load_policy_model(name, precision="bf16", frozen=True))
    config = policy_model.module.config
    weight_bytes = sum(weight.nbytes for weight in policy_model.module.parameters())
    token_bytes = 2 * config.num_hidden_layers * config.num_key_value_heads * config.head_dim * 2
    contexts = sizes.contexts
    if sizes.on == "cuda":
        torch.cuda.empty_cache()
        # The rest is for the cache's hidden states, and for a pass.
        room = 0.88 * torch.cuda.mem_get_info()[0] / token_bytes / sizes.streams - sizes.reply
        contexts = sorted({min(context, int(room)) for context in contexts})
        if contexts[0] < 2:
            raise SystemExit(f"This card has no room for {sizes.streams} streams of {sizes.names[0]}.")
    longest = max(contexts) + sizes.reply
    engine = Sampler(policy_model, str, cache_tokens=sizes.streams * longest, context=longest, compile=sizes.compile)
    print(f"The sampler: {sizes.names[0]} in bf16, {sizes.streams} streams that share no token.")
    print(f"The bound is the weights and the cache, read once at a large copy's {rate / 1e9:,.0f} GB/s.\n")
    print("| Tokens a stream | Step, ms | Tokens/s | Bound, ms | Of the bound |\n" + "|--:" * 5 + "|")
    for context in contexts:
        engine.decoder.clear()
        taken, cached = decoding_pass(engine, distinct_prompts(sizes.streams, context), sizes.reply)
        bound = (weight_bytes + cached * token_bytes) / rate
        print(
            f"| {cached / sizes.streams:,.0f} | {taken * 1e3:.1f} | {sizes.streams / taken:,.0f} "
            f"| {bound * 1e3:.1f} | {bound / taken:.0%} |"
        )
    print_notes(engine)


def learner(sizes: Sizes, folder: Path) -> None:
    name = random_model(sizes, sizes.small, folder)
    policy_model = load_policy_model(name, precision="bf16", activation_checkpointing=True)
    engine, half = Learner(policy_model, compile=sizes.compile), sizes.length // 2
    turns = [device.made_up_turn(prompt, device.ids(half, prompt)) for prompt in distinct_prompts(2, half)]

    def step() -> None:
        engine.add(device.train_episodes([[turn] for turn in turns]))
        result = engine.finish_step(1e-9)
        if result.metrics["skipped"]:
            raise SystemExit(f"The learner skipped its update: {result.fault or result.notes}")

    (taken,) = medians(3, partial(seconds, step))
    tokens, rate = len(turns) * sizes.length, matrix_rate(sizes.on, policy_model.dtype)
    floor = 3 * Flops.of(policy_model.module.config).forward(tokens, tokens / 2, tokens * half) / rate
    print(f"The learner: {sizes.names[1]} in bf16, all weights, with activation checkpointing and the update.")
    print(f"Large matrix products run at {rate / 1e12:,.2f} TFLOP/s.\n")
    print("| Sequences | Seconds | Tokens/s | Of the matrix rate |\n|---|--:|--:|--:|")
    print(f"| {len(turns)} x {sizes.length:,} tokens | {taken:.2f} | {tokens / taken:,.0f} | {floor / taken:.0%} |")
    print_notes(policy_model)


def gap(sizes: Sizes, folder: Path) -> None:
    name = random_model(sizes, sizes.small, folder)
    asked = device.requests(distinct_prompts(GROUP_SIZE, sizes.prompt), sizes.reply)
    print(f"The mean difference between the sampler's and the learner's log-probabilities: {sizes.names[1]}.")
    print("Trained weights give sharper distributions than these random ones, and so another gap.\n")
    for precision in ("bf16", "fp16"):
        policy_model = load_policy_model(name, precision=precision, activation_checkpointing=True)
        cache_tokens = 2 * len(asked) * (sizes.prompt + sizes.reply)
        engine = Sampler(sampling_copy(policy_model), str, cache_tokens=cache_tokens, compile=sizes.compile)
        turns = [
            Turn(prompt_ids=each.prompt_ids, token_ids=got.token_ids, logprobs=got.logprobs, versions=got.versions)
            for each, got in zip(asked, engine.run_now(asked), strict=True)
        ]
        print(f"- {precision}: {Learner(policy_model, compile=sizes.compile).logprob_gap(turns):.1e}")
        print_notes(engine, policy_model)


def question(sizes: Sizes, number: int) -> list[dict[str, str]]:
    return [{"role": "user", "content": " ".join(f"t{id_}" for id_ in device.ids(sizes.prompt, number))}]


def print_step(trainer: str, sizes: Sizes, taken: list[float], sampled: list[float]) -> None:
    print(
        f"A step of {trainer}: {fmean(taken[1:]):.2f} s for {fmean(sampled[1:]):,.0f} sampled tokens "
        f"({sizes.names[1]} in bf16, {sizes.groups} groups of {GROUP_SIZE}, prompts of {sizes.prompt}, no lag)."
    )


def step(sizes: Sizes, folder: Path) -> None:
    rewards = [reward(index) for index in range(GROUP_SIZE)]

    async def play(policy: rw.Policy, example: dict[str, object]) -> float:
        await policy.chat(example["messages"])
        return rewards[policy.info.index]

    data = [{"messages": question(sizes, number)} for number in range(STEPS * sizes.groups)]
    run = rw.train(
        model=random_model(sizes, sizes.small, folder),
        tasks=rw.Task("random", play, data=data, max_tokens=sizes.reply),
        out=folder / "run",
        steps=STEPS,
        groups_per_step=sizes.groups,
        group_size=GROUP_SIZE,
        max_lag=0,
        lr=LR,
        precision="bf16",
        compile=sizes.compile,
    )
    rows = run.metrics()
    print_step("Rollwright", sizes, [row["seconds"] for row in rows], [row["tokens_trained"] for row in rows])


def trl(sizes: Sizes, folder: Path) -> None:
    if not importlib.util.find_spec("trl"):
        print("TRL is not installed, so its step was not timed.")
        return
    from datasets import Dataset
    from transformers import PrinterCallback, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    ends, sampled = [], []

    class Recorder(TrainerCallback):
        def on_train_begin(self, *_: object, **__: object) -> None:
            ends.append(time.perf_counter())

        def on_log(self, *_: object, logs: dict[str, float], **__: object) -> None:
            if "completions/mean_length" in logs:
                ends.append(time.perf_counter())
                sampled.append(logs["completions/mean_length"] * sizes.groups * GROUP_SIZE)

    def by_index(completions: list[object], **_: object) -> list[float]:
        return [reward(position % GROUP_SIZE) for position in range(len(completions))]

    settings = GRPOConfig(
        output_dir=str(folder / "run"),
        max_steps=STEPS,
        num_generations=GROUP_SIZE,
        max_completion_length=sizes.reply,
        per_device_train_batch_size=GROUP_SIZE,
        gradient_accumulation_steps=sizes.groups,
        beta=0.0,
        learning_rate=LR,
        bf16=True,
        model_init_kwargs={"dtype": torch.float32},
        gradient_checkpointing=False,
        use_cpu=sizes.on == "cpu",
        logging_steps=1,
        disable_tqdm=True,
        save_strategy="no",
        report_to="none",
    )
    trainer = GRPOTrainer(
        model=random_model(sizes, sizes.small, folder),
        args=settings,
        reward_funcs=by_index,
        train_dataset=Dataset.from_list([{"prompt": question(sizes, n)} for n in range(STEPS * sizes.groups)]),
        callbacks=[Recorder()],
    )
    trainer.remove_callback(PrinterCallback)
    trainer.train()
    taken = [end - start for start, end in itertools.pairwise(ends)]
    print_step("TRL's GRPOTrainer, with `generate` and not tuned", sizes, taken, sampled)


PARTS = {part.__name__: part for part in (sampler, learner, gap, step, trl)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=PARTS, nargs="+", default=list(PARTS))
    parser.add_argument("--rehearse", action="store_true", help="run the same code on the CPU, at toy sizes")
    parser.add_argument("--part", choices=PARTS, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    sizes = REHEARSAL if arguments.rehearse else REAL
    if arguments.part:
        with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as folder:
            PARTS[arguments.part](sizes, Path(folder))
        return
    environment = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_PROGRESS_BARS": "1", "PYTHONUNBUFFERED": "1"}
    if arguments.rehearse:
        environment["CUDA_VISIBLE_DEVICES"] = ""
        title = "A REHEARSAL on the CPU at toy sizes, whose figures say nothing of a GPU"
    elif default_device().type == "cuda":
        # With several, TRL would use them all.
        environment["CUDA_VISIBLE_DEVICES"] = environment.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
        title = torch.cuda.get_device_name()
    else:
        raise SystemExit(f"There is no GPU that torch {torch.__version__} can use. `--rehearse` tries this on the CPU.")
    print(f"{title}; torch {torch.__version__}.")
    failed = []
    for part in arguments.only:
        print(flush=True)
        started = time.monotonic()
        if subprocess.run([sys.executable, *sys.argv, "--part", part], env=environment).returncode:
            failed.append(part)
        print(f"({part}: {time.monotonic() - started:.0f} s with loading and compiling)", file=sys.stderr)
    if failed:
        raise SystemExit(f"These parts failed, as is shown above: {', '.join(failed)}.")


if __name__ == "__main__":
    device.become_like_a_worker()
    main()
