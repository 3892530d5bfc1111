"""The peak memory of training on one episode of 32,000 tokens, beside plain transformers, on the CPU.

Each case runs in a fresh process, and the command fails unless their gradients agree. Plain transformers is given the
episode as one sequence, and computes logits only for the replies' tokens.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import device
from scaling import SHAPE

TURNS, OBSERVATION, REPLY = 100, 288, 32
MICRO_BATCH_TOKENS = 2048
LINEAR = {
    "linear_key_head_dim": 64,
    "linear_value_head_dim": 64,
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 4,
}
MODELS = {"qwen3": SHAPE, "qwen3_5_text": SHAPE | LINEAR}
CASES = ("Rollwright", "transformers", "transformers, gradient checkpointing")


def episode(turns: int) -> list[int]:
    return device.ids(turns * (OBSERVATION + REPLY), 0)


def reply_starts(turns: int) -> range:
    return range(OBSERVATION, turns * (OBSERVATION + REPLY), OBSERVATION + REPLY)


def with_rollwright(folder: str):
    from rollwright.algorithms.algorithm import Objective
    from rollwright.algorithms.components import Component
    from rollwright.algorithms.losses import supervised
    from rollwright.learner.learner import Learner
    from rollwright.model.loading import load_policy_model
    from rollwright.types.tokens import TreePath, id_array

    policy_model = load_policy_model(folder, precision="fp32")

    def learn(count: int) -> None:
        ids, path, turns = episode(count), TreePath(), []
        for start in reply_starts(count):
            path = path.extended(id_array(ids[len(path) : start]))
            turns.append(device.made_up_turn(path, ids[start : start + REPLY]))
        objective = Objective(loss=Component("supervised", supervised))
        learner = Learner(policy_model, objective=objective, micro_batch_tokens=MICRO_BATCH_TOKENS)
        learner.add(device.train_episodes([turns]))
        while learner.has_work:
            learner.work()

    return policy_model.module, learn


def with_transformers(folder: str, *, checkpointing: bool):
    import torch
    from transformers import AutoModelForCausalLM

    module = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    if checkpointing:
        module.gradient_checkpointing_enable()

    def learn(count: int) -> None:
        ids = torch.tensor(episode(count))
        trained = torch.cat([torch.arange(start, start + REPLY) for start in reply_starts(count)])
        logits = module(input_ids=ids[None, :-1], logits_to_keep=trained - 1, use_cache=False).logits[0]
        torch.nn.functional.cross_entropy(logits, ids[trained], reduction="sum").backward()

    return module, learn


def run(case: str, folder: str, gradient_file: str) -> dict[str, float]:
    import psutil
    import torch

    if case == CASES[0]:
        module, learn = with_rollwright(folder)
    else:
        module, learn = with_transformers(folder, checkpointing=case == CASES[2])
    learn(1)
    module.zero_grad()
    idle, started = psutil.Process().memory_info().rss, time.process_time()
    learn(TURNS)
    seconds, peak = time.process_time() - started, 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    gradient = torch.cat([weight.grad.flatten() for weight in module.parameters()])
    if not Path(gradient_file).exists():
        torch.save(gradient, gradient_file)
    error = float((gradient - torch.load(gradient_file)).norm() / gradient.norm())
    return {"seconds": seconds, "peak": peak, "added": peak - idle, "error": error}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=3, help=argparse.SUPPRESS)
    if child := parser.parse_args().child:
        print(json.dumps(run(*child)))
        return
    print(
        "| Model | Trainer | Peak, MB | Added by the episode | CPU seconds | Gradient's distance |\n|---|---"
        + "|--:" * 4
        + "|"
    )
    errors = []
    for kind, shape in MODELS.items():
        with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as folder:
            make = f"import device, pathlib; device.save_random_model(pathlib.Path({folder!r}), {kind!r}, **{shape})"
            # In another process, since a child's peak memory starts from its parent's.
            subprocess.run([sys.executable, "-c", make], cwd=Path(__file__).parent, check=True)
            for case in CASES:
                command = [sys.executable, __file__, "--child", case, folder, f"{folder}/gradient.pt"]
                result = json.loads(subprocess.check_output(command))
                errors.append(result["error"])
                memory = f"{result['peak'] / 1e6:,.0f} | {result['added'] / 1e6:,.0f}"
                print(f"| {kind} | {case} | {memory} | {result['seconds']:.0f} | {result['error']:.0e} |", flush=True)
    if not all(error < 1e-4 for error in errors):
        sys.exit("The gradients differ.")


if __name__ == "__main__":
    device.become_like_a_worker()
    main()
