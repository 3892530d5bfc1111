"""The episodes of one example, from their start until all are scored."""

from dataclasses import dataclass, field

from rollwright._records.episode import Episode, EpisodeInfo, EpisodeJob, Example, Split
from rollwright._records.seeds import derive_seed


@dataclass(kw_only=True)
class Group:
    id: str
    number: int
    split: Split
    task: str
    example: Example
    size: int
    episodes: list[Episode] = field(default_factory=list)

    def jobs(self, run_seed: int, temperature: float) -> list[EpisodeJob]:
        """Seeds leave the step out, so that every evaluation faces the same environments and random numbers."""
        group_seed = derive_seed(run_seed, self.split, self.number)
        infos = (
            EpisodeInfo(
                episode_id=f"{self.id}.{index}",
                seed=derive_seed(group_seed, index),
                group_seed=group_seed,
                index=index,
                split=self.split,
            )
            for index in range(self.size)
        )
        return [
            EpisodeJob(info=info, task=self.task, group=self.id, example=self.example, temperature=temperature)
            for info in infos
        ]

    def add(self, episode: Episode) -> bool:
        """True when the group is complete. Its episodes are then in the order of their indices."""
        self.episodes.append(episode)
        if len(self.episodes) < self.size:
            return False
        self.episodes.sort(key=lambda episode: int(episode.id.rpartition(".")[2]))
        return True

    def oldest_version(self) -> int | None:
        return min((turn.versions[0] for e in self.episodes for turn in e.turns if turn.train), default=None)
