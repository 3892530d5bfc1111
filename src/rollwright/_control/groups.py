"""The episodes of one example, from their start until enough are scored."""

import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from functools import partial

from rollwright._control.failures import is_models_doing
from rollwright._records.episode import Episode, EpisodeInfo, EpisodeJob, Example, Split
from rollwright._records.seeds import derive_seed


@dataclass(kw_only=True)
class Group:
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
        return "train" if self.evaluates is None else "eval"

    @property
    def name(self) -> str:
        """What all rounds in the slot have in common."""
        return f"g{self.number}" if self.evaluates is None else f"eval{self.evaluates}-{self.number}"

    @property
    def id(self) -> str:
        return group_id(self.name, self.round)

    @property
    def complete(self) -> bool:
        """A spare never takes the place of a failure that counts, or the model would get away with it."""
        return not self.playing or (self.counted >= self.size and not self.retrying)

    def jobs(self, run_seed: int, temperature: float, top_k: int = 0) -> dict[str, EpisodeJob]:
        """Seeds leave out the step and the round, so that an example that is played again has the same luck."""
        group_seed = derive_seed(run_seed, self.split, self.number, *[self.rejections] * bool(self.rejections))
        infos = (
            EpisodeInfo(
                episode_id=f"{self.id}.{index}",
                seed=derive_seed(group_seed, index),
                group_seed=group_seed,
                index=index,
                split=self.split,
            )
            for index in range(self.size + self.spares)
        )
        job = partial(EpisodeJob, task=self.task, group=self.id, example=self.example, memory=self.memory)
        return {info.episode_id: job(info=info, temperature=temperature, top_k=top_k) for info in infos}


def group_id(name: str, round_: int) -> str:
    return f"{name}r{round_}" if round_ else name


def parse_group_id(group_id: str) -> tuple[str, int, int]:
    """The name, the number and the round."""
    match = re.fullmatch(r"((?:g|eval\d+-)(\d+))(?:r(\d+))?", group_id)
    assert match, group_id
    return match[1], int(match[2]), int(match[3] or 0)


def oldest_version(episodes: Iterable[Episode]) -> int | None:
    """Of the tokens that would be trained on, also once the group's failures have their rewards."""
    scored = (episode for episode in episodes if episode.reward is not None or is_models_doing(episode))
    # Not always the first token's: a reply may go on in another sampler, which is behind.
    return min((min(turn.versions) for e in scored for turn in e.turns if turn.train and turn.versions), default=None)
