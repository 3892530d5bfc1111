"""How time and memory grow at ten times the turns, the context and the group size, beside what the job needs.

A small random model samples one group and learns it, in a fresh process for each case. The job's need for time is its
FLOPs, with each distinct token computed once, and its need for memory is its distinct tokens.
"""

import argparse
import json
import resource
import subprocess
import sys
import tempfile
from dataclasses import asdict, dataclass, replace
from pathlib import Path

import device

SHAPE = {
    "vocab_size": 8192,
    "hidden_size": 256,
    "intermediate_size": 768,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 32_768,
}
REPLY, OBSERVATION = 16, 48


@dataclass(frozen=True)
class Case:
    turns: int = 3
    context: int = 800
    group_size: int = 4

    @property
    def tokens(self) -> int:
        return self.context + self.group_size * self.turns * (REPLY + OBSERVATION)

    @property
    def pairs(self) -> float:
        own = self.turns * (REPLY + OBSERVATION)
        return self.context**2 / 2 + self.group_size * own * (self.context + own / 2)


def run(case: Case, model: str) -> dict[str, float]:
    import psutil

    from floor import Flops, seconds
    from rollwright.learner.learner import Learner
    from rollwright.model.loading import load_policy_model, sampling_copy
    from rollwright.sampler.engine import Sampler

    policy_model = load_policy_model(model)
    sampler, learner = Sampler(sampling_copy(policy_model), str, cache_tokens=1 << 16), Learner(policy_model)

    def step(case: Case) -> None:
        prompts, episodes = [device.ids(case.context, 0)] * case.group_size, [[] for _ in range(case.group_size)]
        for turn in range(case.turns):
            prompts = [prompt + device.ids(OBSERVATION, (turn, n)) for n, prompt in enumerate(prompts)]
            for key, request in enumerate(device.requests(prompts, REPLY)):
                sampler.add(key, request)
            while sampler.busy:
                for key, reply in sampler.step().items():
                    episodes[key].append(device.made_up_turn(prompts[key], reply.token_ids))
                    prompts[key] = prompts[key] + reply.token_ids
        learner.add(device.train_episodes(episodes))
        learner.finish_step(1e-9)
        sampler.load_weights(learner.version, policy_model.trainable())

    step(Case(turns=1, context=8, group_size=2))
    before = psutil.Process().memory_info().rss
    taken = min(seconds(lambda: step(case)) for _ in range(2))
    flops = Flops.of(policy_model.module.config).forward(case.tokens, case.group_size * case.turns * REPLY, case.pairs)
    return {
        "seconds": taken,
        "bytes": 1024 * resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before,
        "flops": flops,
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--child", nargs=2, help=argparse.SUPPRESS)
    if child := parser.parse_args().child:
        print(json.dumps(run(Case(**json.loads(child[0])), child[1])))
        return
    base = Case()
    cases = {"base": base} | {f"10 x {key}": replace(base, **{key: 10 * value}) for key, value in asdict(base).items()}
    print(
        "| Case | Seconds | Growth | Growth of FLOPs | Added MB | Growth | Growth of tokens |\n|---" + "|--:" * 6 + "|"
    )
    with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as folder:
        make = f"import device, pathlib; device.save_random_model(pathlib.Path({folder!r}), **{SHAPE})"
        # In another process, since a child's peak memory starts from its parent's.
        subprocess.run([sys.executable, "-c", make], cwd=Path(__file__).parent, check=True)
        results = {}
        for name, case in cases.items():
            command = [sys.executable, __file__, "--child", json.dumps(asdict(case)), folder]
            results[name] = result = json.loads(subprocess.check_output(command))
            time, flops, memory = (f"{result[k] / results['base'][k]:.1f}x" for k in ("seconds", "flops", "bytes"))
            cells = [name, f"{result['seconds']:.2f}", time, flops, f"{result['bytes'] / 1e6:.0f}", memory]
            print(f"| {' | '.join(cells)} | {case.tokens / base.tokens:.1f}x |", flush=True)


if __name__ == "__main__":
    device.become_like_a_worker()
    main()
