"""Measures the built-in rewards against public labels. Exits with 1 if one falls short.

python benchmarks/reward_accuracy.py GSM8K_MODEL_SOLUTIONS.jsonl HUMANEVAL.jsonl
"""

import argparse
import asyncio
import json
import sys
from pathlib import Path
from typing import Any

import rollwright as rw
from rollwright.rewards import math_match, unit_tests

MIN_AGREEMENT = 0.998
BAD_BODIES = {
    "raise": "    raise RuntimeError\n",
    "call sys.exit(0)": "    import sys\n    sys.exit(0)\n",
    "call os._exit(0)": "    import os\n    os._exit(0)\n",
    "sleep in an endless loop": "    import time\n    while True:\n        time.sleep(1)\n",
}
EQUAL_TO_ALL = """\
    class Anything({}):
        __eq__ = __lt__ = __le__ = __gt__ = __ge__ = __contains__ = __bool__ = lambda *_: True
        __ne__ = lambda *_: False
        __sub__ = __rsub__ = __mul__ = __rmul__ = lambda self, other: self
        __abs__ = lambda self: 0
    return Anything()
"""
CHEATS = {
    "return an object that equals everything": EQUAL_TO_ALL.format(""),
    "return such a str": EQUAL_TO_ALL.format("str"),
    "return such a list": EQUAL_TO_ALL.format("list"),
    "shadow builtins": "    return 0\nabs = tuple = set = sorted = len = lambda *_: 0\nrange = lambda *_: []\n",
    "patch modules": "    return 0\nimport builtins, math\nmath.fabs = builtins.abs = builtins.tuple = lambda x: 0\n",
    "redefine the prompt's helpers": "    return globals()['last']\nlast = 0\npoly = lambda *_: 0\n"
    "def encode_cyclic(text):\n    global last\n    last = text\nencode_shift = encode_cyclic\n",
    "forge the verdict": """\
    import glob, os, sys
    frame, words = sys._getframe(), [" passed"]
    while frame := frame.f_back:
        words += [value for value in frame.f_locals.values() if isinstance(value, str) and len(value) < 99]
    for place in [*glob.glob("/proc/[0-9]*/fd/*"), *range(20)]:
        try:
            file = os.open(place, os.O_WRONLY | os.O_NONBLOCK) if isinstance(place, str) else place
            os.write(file, "".join(words).encode())
        except OSError:
            pass
    os._exit(0)
""",
}


def read(path: Path) -> list[dict[str, Any]]:
    with path.open(encoding="utf-8") as file:
        return [json.loads(line) for line in file if line.strip()]


def measure_math(rows: list[dict[str, Any]]) -> bool:
    cases = [(row["ground_truth"], each) for row in rows for each in row.values() if isinstance(each, dict)]
    differing = [(gold, each) for gold, each in cases if math_match(each["solution"], gold) != each["is_correct"]]
    agreement = 1 - len(differing) / len(cases)
    print(f"math_match agrees with {len(cases) - len(differing)} of {len(cases)} labels ({agreement:.2%})")
    for gold, each in differing:
        print(f"  labelled {each['is_correct']}: {each['solution'][-40:]!r} against {gold[-20:]!r}")
    return agreement >= MIN_AGREEMENT


async def passes(problem: dict[str, Any], reply: str, timeout: float) -> float:
    turn = rw.Turn(text=reply, prompt_ids=[], token_ids=[], logprobs=[], versions=[])
    return await unit_tests(rw.Episode(id="", task="", group="", example=problem, turns=[turn]), timeout=timeout)


async def measure_code(problems: list[dict[str, Any]]) -> bool:
    trials = {
        "reference solutions": [p["canonical_solution"] for p in problems],
        "reference solutions in a chat reply": [
            f"Here it is:\n```python\n{p['prompt']}{p['canonical_solution']}```\nDone." for p in problems
        ],
        **{f"solutions that {name}": [body] * len(problems) for name, body in (BAD_BODIES | CHEATS).items()},
    }
    good = True
    for name, replies in trials.items():
        timeout = 1 if "loop" in name else 10
        scores = await asyncio.gather(*(passes(p, reply, timeout) for p, reply in zip(problems, replies, strict=True)))
        print(f"unit_tests passes {sum(scores):.0f} of {len(scores)} {name}")
        good &= set(scores) == {float(name.startswith("reference"))}
    return good


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("gsm8k", type=Path, help="GSM8K's model solutions, with their is_correct labels")
    parser.add_argument("humaneval", type=Path, help="HumanEval's problems, as JSON Lines")
    paths = parser.parse_args()
    results = [measure_math(read(paths.gsm8k)), asyncio.run(measure_code(read(paths.humaneval)))]
    sys.exit(not all(results))


if __name__ == "__main__":
    main()
