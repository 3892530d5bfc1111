"""The workload of against_sync.py: a walk along a corridor, whose every move takes the environment a while.

It is the latency experiment of the RollArt paper (arXiv 2512.22560), scaled down until 26 runs fit in about 22 minutes
on two cores. These numbers were fixed before anything was timed, for these reasons:

- Groups have 8 episodes, as in the paper. A step has one group, where the paper has 64, and an episode has three turns
  with one-word replies. That is the least work that still has turns to keep in lockstep and a batch to wait for.
- Going by docs/benchmarks.md, at 15 ms a token and about a second a step, the device then needs 2 to 2.5 s a step.
- A turn's mean latency is 0.8 s, so that the mean episode spends about as long in its environment as the device does on
  a step. The paper injects 10 s a turn, which outweighs its GPUs. Here that would take hours.
- The normal spreads are the paper's: 10% to 100% of the mean, here cut at 0.
- The heavy tail is log-normal with the same mean. Sigma 1.2 makes a step's longest wait about 6 times the mean; the
  paper saw 5 to 9 times, though in the lengths of replies. It is cut at 20 times, the paper's "hundreds of seconds".
- In the paper one step in ten has an environment that fails. Here exactly every tenth has one, so that a short window
  has its share: a move hangs for 10 times the mean and then raises, and the episode is played again.

A latency depends only on the example's number, the episode's place in its group, the attempt and the turn.
"""

import asyncio
import math
from random import Random
from typing import Any

from rollwright.types.episode import EpisodeId, GroupId

GROUP_SIZE, TURNS, MEAN_SECONDS = 8, 3, 0.8
SPREADS = {"sd-10": 0.1, "sd-50": 0.5, "sd-100": 1.0}
HEAVY_TAIL = "heavy-tail"
_SIGMA, _LONGEST, _HANG = 1.2, 20, 10


def move(latency: str, number: int, index: int, attempt: int, turn: int) -> tuple[float, bool]:
    """How long it takes, in means, and whether it then fails."""
    normal = Random(f"{number} {index} {attempt} {turn}").gauss()
    if latency in SPREADS:
        return max(0.0, 1 + SPREADS[latency] * normal), False
    if (
        number % 10 == 3
        and not attempt
        and divmod(Random(number).randrange(GROUP_SIZE * TURNS), TURNS) == (index, turn)
    ):
        return _HANG, True
    return min(math.exp(_SIGMA * normal - _SIGMA**2 / 2), _LONGEST), False


class Lockstep:
    """No episode goes on until all have got as far, or have left."""

    def __init__(self, size: int) -> None:
        self.size, self._arrived, self._gate = size, 0, asyncio.Event()

    async def arrive(self) -> None:
        gate = self._gate
        self._arrived += 1
        self._open_if_all_are_here()
        await gate.wait()

    def leave(self) -> None:
        self.size -= 1
        self._open_if_all_are_here()

    def _open_if_all_are_here(self) -> None:
        if self._arrived >= self.size:
            self._gate.set()
            self._arrived, self._gate = 0, asyncio.Event()


# One agent worker plays them all.
_batches: dict[int, Lockstep] = {}


async def walk(policy: Any, example: dict[str, Any]) -> float:
    info = policy.info
    number = GroupId.parse(EpisodeId.parse(info.episode_id).group).number
    # A retry is spared the lockstep, which is in Sync's favour.
    in_step = example["lockstep"] and not info.attempt
    batch = _batches.setdefault(number, Lockstep(GROUP_SIZE)) if in_step else Lockstep(1)
    cell = 3 + number % 4
    messages = [{"role": "system", "content": "Go left or right."}, {"role": "user", "content": str(cell)}]
    try:
        for turn in range(TURNS):
            reply = await policy.chat(messages, choices=["left", "right"])
            means, fails = move(example["latency"], number, info.index, info.attempt, turn)
            await asyncio.sleep(means * example["mean_seconds"])
            if fails:
                raise ConnectionError("The environment did not answer.")
            await batch.arrive()
            cell += 1 if reply.text == "right" else -1
            messages += [reply.message, {"role": "user", "content": str(cell)}]
    finally:
        batch.leave()
        if in_step and not batch.size:
            del _batches[number]
    # Whatever the moves were, no advantage is zero, so the learner can skip nothing.
    return float(info.index % 2)
