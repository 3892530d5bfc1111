"""The five tasks of the RollArt paper (arXiv 2512.22560), as scripts. Fixed before any simulation was run.

The paper says: up to 30-100 turns for SWE-bench, WebShop and FrozenLake, and up to five with long replies for GEM-math
and GEM-game; a context of 32k; a step's longest reply 5 to 9 times the mean; starts of up to hundreds of seconds; and
an environment that fails to start in one step of ten. It gives no token counts and no mean latencies. Those here are
assumptions: the longest many-turn episodes about fill the context, and a sigma of 0.8 gives that spread of replies.
"""

import math
from dataclasses import dataclass
from random import Random

from rollwright.planner.workload import Exchange, Script
from rollwright.types.episode import EpisodeJob, GroupId

GROUPS, GROUP_SIZE, CONTEXT = 64, 8, 32768
_LENGTH_SIGMA, _LATENCY_SIGMA, _LONGEST_WAIT = 0.8, 1.2, 20
_HANG_SECONDS = 300.0


@dataclass(frozen=True, kw_only=True)
class Shape:
    """Means. Seconds are log-normal, and cut at 20 times their mean."""

    prompt: int
    turns: tuple[int, int]
    observation: int
    reply: int
    step_seconds: float
    setup_seconds: float = 1.0
    reward_seconds: float = 0.1


SHAPES = {
    "SWE-bench": Shape(
        prompt=2000, turns=(30, 50), observation=450, reply=150, step_seconds=2, setup_seconds=20, reward_seconds=10
    ),
    "WebShop": Shape(prompt=500, turns=(10, 30), observation=900, reply=100, step_seconds=0.5),
    "FrozenLake": Shape(prompt=500, turns=(20, 100), observation=280, reply=30, step_seconds=0.1),
    "GEM-math": Shape(prompt=200, turns=(1, 5), observation=50, reply=1500, step_seconds=1, reward_seconds=3),
    "GEM-game": Shape(prompt=400, turns=(1, 5), observation=50, reply=1500, step_seconds=0.1),
}


def script(job: EpisodeJob, *, failures: bool, spread: float | None = None) -> Script:
    """With `spread`, every turn takes 10 s, with that standard deviation, cut at 0."""
    shape, number, info = SHAPES[job.task], GroupId.parse(job.group).number, job.info
    own, shared = Random(f"{number} {info.index} {info.attempt}"), Random(number)

    def seconds(mean: float) -> float:
        return mean * min(math.exp(_LATENCY_SIGMA * own.gauss() - _LATENCY_SIGMA**2 / 2), _LONGEST_WAIT)

    if failures and number % (10 * GROUPS) == 3 * GROUPS and not (info.index or info.attempt):
        return Script(prompt=shape.prompt, turns=[], setup_seconds=_HANG_SECONDS, reward=None)
    # Half of the variance in an episode's length comes from its example.
    normal = (own.gauss() + shared.gauss()) / math.sqrt(2)
    reply = math.ceil(shape.reply * math.exp(_LENGTH_SIGMA * normal - _LENGTH_SIGMA**2 / 2))
    turns, room = [], CONTEXT - shape.prompt
    for turn in range(own.randint(*shape.turns)):
        observation = shape.observation if turn else 0
        if room <= observation:
            break
        wait = seconds(shape.step_seconds) if spread is None else max(0.0, own.gauss(10, spread))
        turns.append(Exchange(observation, min(reply, room - observation), wait))
        room -= observation + reply
    return Script(
        prompt=shape.prompt,
        preamble=shape.prompt // 2,
        turns=turns,
        setup_seconds=seconds(shape.setup_seconds),
        reward_seconds=seconds(shape.reward_seconds),
        reward=float(info.index % 2),
    )
