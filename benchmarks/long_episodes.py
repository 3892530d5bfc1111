"""The driver's peak memory while a tiny model trains on long episodes, and while the run is read and exported.

Each figure is the peak resident set of a fresh process. A turn adds 145 tokens, of which the model samples 4.
"""

import argparse
import json
import random
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

TURN_TOKENS, REPLY_TOKENS, GROUP_SIZE = 145, 4, 8
# The tiny template puts three tokens around a message, and the tokenizer has one token for each character.
OBSERVATION_LETTERS = TURN_TOKENS - REPLY_TOKENS - 2 * 3


def save_model(folder: str) -> None:
    """As small as can be, since attention over 29,000 tokens is slow on a CPU."""
    sys.path.append(str(Path(__file__).parents[1] / "tests"))
    from transformers import AutoConfig, AutoModelForCausalLM

    from tiny_models import END, VOCABULARY, tokenizer

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    config = AutoConfig.for_model(
        "llama", vocab_size=len(VOCABULARY), eos_token_id=END, max_position_embeddings=2**15, **sizes
    )
    AutoModelForCausalLM.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)


def train(model: str, out: str, episodes: str, turns: str) -> None:
    import rollwright as rw

    async def agent(policy, example):
        rng, messages = random.Random(policy.info.seed), []
        for _ in range(int(turns)):
            messages.append({"role": "user", "content": "".join(rng.choices("abcdefgh", k=OBSERVATION_LETTERS))})
            messages.append((await policy.chat(messages)).message)
        return float(policy.info.index % 2)

    task = rw.Task("long", agent, data=[{"n": n} for n in range(8)], max_tokens=REPLY_TOKENS, timeout=3600)
    groups, cache = int(episodes) // GROUP_SIZE, int(episodes) * (int(turns) + 1) * TURN_TOKENS
    run = rw.train(model=model, tasks=[task], out=out, steps=1, groups_per_step=groups, cache_tokens=cache)
    (step,) = run.metrics()
    assert step["failed"] == step["truncated"] == 0 and step["grad_norm"] > 0, step
    assert step["tokens"] > 0.95 * int(episodes) * int(turns) * TURN_TOKENS, step


def read(out: str) -> None:
    import rollwright as rw

    assert all(episode.turns[-1].prompt_ids for episode in rw.open_run(out).episodes())


def export(out: str, dest: str) -> None:
    from rollwright.cli.main import app

    app(["export", out, dest], standalone_mode=False)
    Path(dest).unlink()


def peak(function, *arguments) -> str:
    started, command = time.monotonic(), [sys.executable, __file__, "--child", function.__name__, *map(str, arguments)]
    result = subprocess.run(command, stdout=subprocess.PIPE, check=True)
    return f"{json.loads(result.stdout.splitlines()[-1]):.0f} MB in {time.monotonic() - started:.0f} s"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", default=["16x10", "16x100", "64x200"], help="EPISODESxTURNS")
    parser.add_argument("--child", nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.child:
        globals()[arguments.child[0]](*arguments.child[1:])
        print(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6)
        return
    with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as scratch:
        peak(save_model, model := Path(scratch, "model"))
        for case in arguments.cases:
            episodes, turns = case.split("x")
            out = Path(scratch, case)
            print(f"{episodes} episodes of {turns} turns", flush=True)
            print(f"  training: {peak(train, model, out, episodes, turns)}", flush=True)
            print(f"  Run.episodes(): {peak(read, out)}", flush=True)
            for suffix in (".jsonl", ".parquet"):
                print(f"  export to {suffix}: {peak(export, out, out.with_suffix(suffix))}", flush=True)


if __name__ == "__main__":
    main()
