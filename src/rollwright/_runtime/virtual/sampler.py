"""A modelled sampler: continuous batching, with weights that may change between any two tokens."""

from dataclasses import dataclass
from itertools import islice

from rollwright._records.episode import Turn
from rollwright._runtime.virtual.agenda import Action, Agenda
from rollwright._runtime.virtual.workload import Machines


@dataclass
class _Reply:
    turn: Turn
    length: int
    done: Action


class VirtualSampler:
    """A token's id is the weights that sampled it."""

    def __init__(self, agenda: Agenda, machines: Machines, version: int) -> None:
        self.version = version
        self.replies: dict[str, _Reply] = {}
        self._agenda, self._machines = agenda, machines
        self._weights: int | None = None
        self._ticking = False

    def load(self, version: int, weights: int) -> None:
        if version >= self.version:
            self.version, self._weights = version, weights
            self._wake()

    def pause_until(self, version: int) -> None:
        self.version, self._weights = version, None

    def generate(self, episode_id: str, turn: Turn, length: int, done: Action) -> None:
        self.replies[episode_id] = _Reply(turn, length, done)
        self._wake()

    def _wake(self) -> None:
        if self.replies and self._weights is not None and not self._ticking:
            self._ticking = True
            self._agenda.after(self._machines.token_seconds, self._tick)

    def _tick(self) -> None:
        self._ticking = False
        if self._weights is None:
            return
        for episode_id, reply in list(islice(self.replies.items(), self._machines.slots)):
            reply.turn.token_ids.append(self._weights)
            reply.turn.logprobs.append(0.0)
            reply.turn.versions.append(self.version)
            if len(reply.turn.token_ids) >= reply.length:
                del self.replies[episode_id]
                reply.done()
        self._wake()
