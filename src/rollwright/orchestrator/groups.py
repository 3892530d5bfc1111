"""The stream of training examples, and the group of episodes that each one gets."""

import random
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, count, islice

from rollwright.config.settings import Settings
from rollwright.config.task import TaskData
from rollwright.data.tasks import GENERATED_HELD_OUT, listed
from rollwright.orchestrator.failures import is_models_doing
from rollwright.types.episode import Episode, EpisodeId, EpisodeInfo, EpisodeJob, Example, GroupId, Split
from rollwright.types.life import ForkOrigin
from rollwright.types.step import Position
from rollwright.types.turn import TokenFilter
from rollwright.types.values import derive_seed


def step_sizes(settings: Settings, tasks: Sequence[TaskData], origin: ForkOrigin | None = None) -> list[int]:
    """The number of groups in each step."""
    return [size for epoch in _epochs(settings, tasks, origin) for size in epoch]


def epoch_ends(settings: Settings, tasks: Sequence[TaskData], origin: ForkOrigin | None = None) -> list[int]:
    """The last step of each epoch. A run of `steps` is one epoch."""
    return list(accumulate(map(len, _epochs(settings, tasks, origin))))


def _epochs(settings: Settings, tasks: Sequence[TaskData], origin: ForkOrigin | None) -> list[list[int]]:
    """Of the steps that a fork has from its parent, only the sum of the sizes matters."""
    inherited = [0] * (origin.step - 1) + [origin.used] if origin else []
    if settings.epochs is None:
        steps = settings.steps or 0
        return [inherited[:steps] + [settings.groups_per_step] * (steps - len(inherited))]
    examples = sum(_size(task) for task in tasks)
    whole = _split(examples, settings.groups_per_step)
    if not origin:
        return [whole] * settings.epochs
    done = origin.used - origin.first
    begun = -(-done // examples)
    if begun > settings.epochs:  # The run is refused, since it has more steps than this.
        return [inherited[: origin.step * settings.epochs * examples // done]]
    return [inherited + _split(-done % examples, settings.groups_per_step)] + [whole] * (settings.epochs - begun)


def _split(groups: int, per_step: int) -> list[int]:
    """An epoch ends with a short step rather than leave examples out."""
    full, rest = divmod(groups, per_step)
    return [per_step] * full + ([rest] if rest else [])


class TrainingExamples:
    """The run's examples by number. The order depends on the seed and the tasks alone, so a number is a position."""

    def __init__(
        self, settings: Settings, tasks: Sequence[TaskData], position: Position, origin: ForkOrigin | None = None
    ) -> None:
        seed, by_epoch = (origin.seed, origin.by_epoch) if origin else (settings.seed, settings.epochs is not None)
        first, passed = origin.first if origin else 0, set(position.passed)
        self._draws = enumerate(_draws(tasks, seed, by_epoch=by_epoch), start=first)
        reached = islice(self._draws, position.reached - first)
        self._untrained = {number: draw for number, draw in reached if number in passed}

    def __getitem__(self, number: int) -> tuple[TaskData, int]:
        """The task, and the example's key."""
        while number not in self._untrained:
            self._untrained.update([next(self._draws)])
        return self._untrained[number]

    def forget(self, number: int) -> None:
        del self._untrained[number]


def example_of(task: TaskData, key: int) -> Example:
    return task.train(key) if callable(task.train) else task.train[key]


def held_out_examples(tasks: Sequence[TaskData]) -> list[tuple[int, str, Example]]:
    """Those to score, each with its group's number and its task.

    Examples that are left out keep their numbers, by which a journal knows the groups of an unfinished evaluation.
    """
    every = ((task, index, example) for task in tasks for index, example in enumerate(listed(task.held_out)))
    return [
        (number, task.name, example)
        for number, (task, index, example) in enumerate(every)
        if index not in task.left_out
    ]


def _draws(tasks: Sequence[TaskData], seed: int, *, by_epoch: bool) -> Iterator[tuple[TaskData, int]]:
    """Tasks take turns by weight, so that even a short stretch has the mix.

    With `by_epoch`, a task whose examples have all been drawn waits for the others.
    """
    streams = {task.name: shuffled(task, seed) for task in tasks}
    while True:
        drawn = dict.fromkeys(streams, 0)
        while open_tasks := [task for task in tasks if not by_epoch or drawn[task.name] < _size(task)]:
            task = min(open_tasks, key=lambda task: (drawn[task.name] + 0.5) / task.weight)
            drawn[task.name] += 1
            yield task, next(streams[task.name])


def shuffled(task: TaskData, seed: int) -> Iterator[int]:
    """Indices of examples, or seeds of generated ones."""
    for index in count():
        if callable(task.train):
            yield max(derive_seed(seed, task.name, index), GENERATED_HELD_OUT)
        else:
            order = list(range(len(task.train)))
            random.Random(derive_seed(seed, task.name, index)).shuffle(order)
            yield from order


def _size(task: TaskData) -> int:
    assert not callable(task.train), "the settings refuse epochs over generated data"
    return len(task.train)


@dataclass(kw_only=True)
class Group:
    """The episodes of one example, from their start until enough are scored."""

    number: int
    task: str
    example: Example
    size: int
    spares: int = 0
    evaluates: int | None = None
    """The step, for a held-out example."""
    round: int = 0
    """How many earlier groups in this slot were given up or rejected."""
    rejections: int = 0
    """How many of them a filter rejected. Each of those made way for a new example."""
    rejected: bool = False
    memory: bytes | None = None
    """All its episodes see the same snapshot, so that they can be compared."""
    episodes: list[Episode] = field(default_factory=list)
    """Those that have ended."""
    playing: dict[str, EpisodeJob] = field(default_factory=dict)
    retrying: set[str] = field(default_factory=set)
    """Those of `playing` whose last attempt failed in a way that counts against the model."""
    counted: int = 0
    """How many of `episodes` have a reward, or will get one for their failure."""
    cancelled: list[Episode] = field(default_factory=list)
    """Those that were stopped under way, and are not yet in the journal."""

    @property
    def split(self) -> Split:
        return self.slot.split

    @property
    def slot(self) -> GroupId:
        return GroupId(self.number, self.evaluates)

    @property
    def id(self) -> str:
        return str(GroupId(self.number, self.evaluates, self.round))

    @property
    def complete(self) -> bool:
        """A spare never takes the place of a failure that counts, or the model would get away with it."""
        return not self.playing or (self.counted >= self.size and not self.retrying)

    def jobs(
        self, run_seed: int, temperature: float, token_filter: TokenFilter | None = None, top_logprobs: int = 0
    ) -> dict[str, EpisodeJob]:
        """Seeds leave out the step and the round, so that an example that is played again has the same luck."""
        draw = (self.number, self.rejections) if self.rejections else (self.number,)
        group_seed = derive_seed(run_seed, self.split, *draw)
        infos = (
            EpisodeInfo(
                episode_id=str(EpisodeId(self.id, index)),
                seed=derive_seed(group_seed, index),
                group_seed=group_seed,
                index=index,
                split=self.split,
            )
            for index in range(self.size + self.spares)
        )
        job = partial(EpisodeJob, task=self.task, group=self.id, example=self.example, memory=self.memory)
        job = partial(job, temperature=temperature, token_filter=token_filter, top_logprobs=top_logprobs)
        return {info.episode_id: job(info=info) for info in infos}


def oldest_version(episodes: Iterable[Episode]) -> int | None:
    """Of the tokens that would be trained on, also once the group's failures have their rewards."""
    scored = (episode for episode in episodes if episode.reward is not None or is_models_doing(episode))
    # Not always the first token's: a reply may go on in another sampler, which is behind.
    versions = (turn.reply.column("versions") for episode in scored for turn in episode.turns if turn.train)
    return min((min(each) for each in versions if each), default=None)
