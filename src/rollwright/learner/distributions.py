"""Rebuilds the distribution that each sampled token was drawn from, out of its turn's constraint and the ids.

The set that top-k, top-p and min-p kept is never computed again: under new weights the token might fall outside it.
"""

from collections.abc import Iterator, Sequence

from rollwright.learner.batching import Batch
from rollwright.model.constraints import Constraint, compute_masks
from rollwright.model.model import Distribution, PolicyModel
from rollwright.types.tokens import id_array
from rollwright.types.turn import Turn

OTHER_MASKS = (
    "Some tokens were sampled under masks that the learner cannot rebuild, as after a change of llguidance's version. "
    "They are not trained on. If this goes on after a resume, install the same llguidance on every machine."
)
# Replies whose masks are computed together. Each holds a matcher meanwhile.
_TOGETHER = 64


def distributions_of(policy_model: PolicyModel, samples: Batch) -> list[Distribution | None]:
    """One for each token. None needs no row of the head: its token was the only one, or its mask cannot be rebuilt.

    Equal distributions are one object, so memory grows with the distinct masks, at one bit for each id.
    """
    distinct: dict[Distribution, Distribution] = {}
    found: list[Distribution | None] = []
    for first in range(0, len(samples), _TOGETHER):
        replays = [_Replay(policy_model, sample.turn) for sample in samples[first : first + _TOGETHER]]
        for running in _rounds(replays):
            compute_masks(replay.constraint for replay in running)
            for replay in running:
                replay.advance(distinct)
        found += [distribution for replay in replays for distribution in replay.distributions]
        if any(replay.differs for replay in replays) and OTHER_MASKS not in policy_model.notes:
            policy_model.notes.append(OTHER_MASKS)
    return found


class _Replay:
    def __init__(self, policy_model: PolicyModel, turn: Turn) -> None:
        self._turn = turn
        self.constraint: Constraint | None = None
        self.distributions: list[Distribution | None] = []
        if kept_ids := turn.reply.columns.get("kept_ids"):  # They lie within what a constraint allowed.
            self.distributions += [_over(ids, turn.temperature) for ids in kept_ids]
        elif turn.choice_ids or turn.grammar:
            self.constraint = policy_model.constraint(turn.choice_ids, turn.grammar)
        else:
            self.distributions += [Distribution(turn.temperature)] * len(turn.reply)
        self.differs = False
        """Whether some mask is not the sampler's."""

    @property
    def done(self) -> bool:
        return len(self.distributions) == len(self._turn.reply)

    def advance(self, distinct: dict[Distribution, Distribution]) -> None:
        assert self.constraint
        place, allowed = len(self.distributions), self.constraint.allowed()
        token_id, checksums = self._turn.reply.ids[place], self._turn.reply.column("mask_checksums")
        is_same = token_id in allowed and (not checksums or checksums[place] == allowed.checksum)
        self.differs |= not is_same
        if is_same and allowed.only is None:
            distribution = Distribution(self._turn.temperature, allowed)
            self.distributions.append(distinct.setdefault(distribution, distribution))
        else:
            self.distributions.append(None)
        self.constraint.accept(token_id)


def _over(ids: Sequence[int], temperature: float) -> Distribution | None:
    return Distribution(temperature, kept=id_array(ids).tobytes()) if len(ids) > 1 else None


def _rounds(replays: list[_Replay]) -> Iterator[list[_Replay]]:
    while replays := [replay for replay in replays if not replay.done]:
        yield replays
