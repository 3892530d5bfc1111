"""Which examples are trained on.

A selection decides which of a task's examples comes next, how it is presented, and how many episodes it gets.
A group filter takes a group's scored episodes, before shaping, and says whether to keep it.
"""

import inspect
import math
from collections.abc import Callable, Mapping, Sequence
from random import Random
from typing import Any, Literal

from pydantic import PositiveInt

from rollwright.algorithms.advantages import succeeded
from rollwright.algorithms.components import Component, RunInfo, Share, declare
from rollwright.algorithms.grouping import is_flat, reward_of
from rollwright.types.episode import Episode, Example, episode_index
from rollwright.types.errors import RunError

HOOKS = ("pick", "present", "size", "observe")
_PROMPT = "{prompt}"
_TEMPLATES = (
    _PROMPT,
    f"{_PROMPT}\n\nThink step by step before you answer.",
    f"{_PROMPT}\n\nWork it out, check your work, and then answer.",
    f"Make a short plan for the task below, and then carry it out.\n\n{_PROMPT}",
)


class Selection:
    """Override any of the four methods. Each task gets an instance of its own.

    Only `pick` and `observe` may change its state. A resumed run repeats those calls on a new instance.
    """

    def pick(self, examples: Sequence[Example], rng: Random) -> int:
        """The index of the next example."""
        return rng.randrange(len(examples))

    def present(self, example: Example, rng: Random) -> Example:
        """The example as all episodes of the group will get it. It is given a copy."""
        return example

    def size(self, episodes: list[Episode]) -> int:
        """How many episodes the group should have in all, given its scored ones. Asked again after it has grown."""
        return len(episodes)

    def observe(self, index: int, episodes: list[Episode]) -> None:
        """Called with a finished group's scored episodes, filtered or not. For generated data, `index` is the seed."""


def hooks_of(component: Component) -> set[str]:
    """The methods of `Selection` that it overrides. A plain function counts as `pick`."""
    if not inspect.isclass(component.code):
        return {"pick"}
    return {hook for hook in HOOKS if getattr(component.code, hook) is not getattr(Selection, hook)}


class Vade(Selection):
    """Thompson sampling on each example's success rate p, for the highest p(1 - p)^2, a step's worth at a time."""

    def __init__(self, *, decay: Share = 0.2, idle_decay: Share = 0.999, threshold: float = 1.0, run: RunInfo) -> None:
        self._decay = decay
        self._idle_decay = idle_decay
        self._threshold = threshold
        self._groups_per_step = run.groups_per_step
        self._chosen: list[int] = []
        self.counts: Any = None
        """[2, examples]: the decayed numbers of successes and of failures."""

    def pick(self, examples: Sequence[Example], rng: Random) -> int:
        import numpy  # slow to import

        if self.counts is None:
            self.counts = numpy.zeros((2, len(examples)))
        if not self._chosen:
            rates = numpy.random.default_rng(rng.getrandbits(64)).beta(*(self.counts + 1))
            order = numpy.argsort(rates * (1 - rates) ** 2)
            self.counts[:, order[: -self._groups_per_step]] *= self._idle_decay
            self._chosen = order[-self._groups_per_step :].tolist()
        return self._chosen.pop()

    def observe(self, index: int, episodes: list[Episode]) -> None:
        passed = _count_successes(episodes, self._threshold)
        self.counts[:, index] = self._decay * self.counts[:, index] + (passed, len(episodes) - passed)


def _validate_max_size(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if (options["max_size"] or math.inf) > run.group_size:
        return None
    return f"its `max_size` leaves no room above the `group_size` of {run.group_size}. Raise it, or leave it out."


@declare(validate=_validate_max_size)
class Dars(Selection):
    """Grows a group that mostly failed, until its advantages add up to what the schedule asks."""

    def __init__(
        self,
        *,
        schedule: Literal["equal", "hardness"] = "equal",
        max_size: PositiveInt | None = None,
        normalized: bool = False,
        threshold: float = 1.0,
        run: RunInfo,
    ) -> None:
        self._equal = schedule == "equal"
        self._normalized = normalized
        self._threshold = threshold
        self._initial_size = run.group_size
        self._max_size = max_size or self._initial_size * (4 if self._equal else 8)

    def size(self, episodes: list[Episode]) -> int:
        # Going by the first stage alone gives the same answer when it is asked again.
        first = [episode for episode in episodes if episode_index(episode) < self._initial_size]
        if not first:
            return self._initial_size
        rate = (_count_successes(first, self._threshold) or 0.5) / len(first)
        if rate >= 0.5:
            return self._initial_size
        # The sum of |advantage| that the group should have, and what one episode adds to it on average.
        wanted = self._initial_size * (0.5 if self._equal else 1 - rate)
        per_episode = 2 * rate * (1 - rate)
        if self._normalized:
            wanted *= 2
            per_episode = 2 * math.sqrt(rate * (1 - rate))
        return min(math.ceil(wanted / per_episode - 1e-9), self._max_size)


def _validate_templates(options: Mapping[str, Any], run: RunInfo) -> str | None:
    if options["templates"] and all(template.count(_PROMPT) == 1 for template in options["templates"]):
        return None
    return f"it needs one or more `templates`, each with {_PROMPT} once, where the user's message goes."


@declare(validate=_validate_templates)
class PromptAugmentation(Selection):
    """Puts the last user message in a random template, whose index rewards can read as `prompt_template`."""

    def __init__(self, *, templates: Sequence[str] = _TEMPLATES) -> None:
        self._templates = templates

    def present(self, example: Example, rng: Random) -> Example:
        message = next((each for each in reversed(example.get("messages", ())) if each.get("role") == "user"), None)
        if message is None:
            raise RunError(
                "'prompt_augmentation' rewrites the last user message in an example's `messages`, and an example with "
                f"the keys {list(example)} has none. Write a `Selection` whose `present` knows your examples."
            )
        index = rng.randrange(len(self._templates))
        content = message["content"]
        before, after = self._templates[index].split(_PROMPT)
        if isinstance(content, str):
            message["content"] = before + content + after
        else:
            message["content"] = [*_text_parts(before), *content, *_text_parts(after)]
        return example | {"prompt_template": index}


def _text_parts(text: str) -> list[dict[str, str]]:
    return [{"type": "text", "text": text}] if text else []


def _count_successes(episodes: Sequence[Episode], threshold: float) -> int:
    return sum(succeeded(episode, threshold) for episode in episodes)


SELECTIONS: dict[str, Callable[..., Any]] = {"vade": Vade, "dars": Dars, "prompt_augmentation": PromptAugmentation}


@declare(compares_episodes=True)
def dapo(episodes: Sequence[Episode], *, part: str | None = None) -> bool:
    """Keeps a group whose rewards differ, or a lone episode. `part` compares only that part, which is 0 if absent."""
    if len(episodes) == 1:
        return True
    if part is not None:
        return not is_flat([episode.rewards.get(part, 0.0) for episode in episodes])
    # The totals of a zero-sum game are all the same, whoever wins.
    players = {turn.player for episode in episodes for turn in episode.turns if turn.train} or {None}
    return not all(is_flat([reward_of(player, episode) for episode in episodes]) for player in players)


FILTERS: dict[str, Callable[..., Any]] = {"dapo": dapo}
