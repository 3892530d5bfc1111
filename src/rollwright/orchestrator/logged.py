"""A step's metrics from what agents, reward functions and the algorithm's components have logged."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import AbstractContextManager

from rollwright.types.episode import Episode, Metrics
from rollwright.utils.tally import MAX_NAMES, Tally, logging_to


def logged_metrics(episodes: Iterable[Episode]) -> Metrics:
    """Each episode that logged a name counts once in its mean, however often it did and however it ended."""
    tasks: defaultdict[str, Tally] = defaultdict(Tally)
    for episode in episodes:
        for name, value in episode.logged.items():
            tasks[episode.task].add(name, value)
    metrics: Metrics = {}
    for task, tally in sorted(tasks.items()):
        metrics |= tally.means(f"log/{task}/")
        if len(tally) > MAX_NAMES:
            metrics[f"log_names_left_out/{task}"] = len(tally) - MAX_NAMES
    return metrics


class ComponentLog:
    """Gathers what the components that run in the driver give to `algorithms.log`."""

    def __init__(self) -> None:
        self._tally = Tally()

    def of(self, setting: str) -> AbstractContextManager[None]:
        """For a block that calls the components of this setting."""
        return logging_to(lambda name, values: self._tally.add_numbers(f"{setting}/{name}", values))

    def take(self) -> Metrics:
        """The means since the last call."""
        tally, self._tally = self._tally, Tally()
        return tally.means("algorithm/")
