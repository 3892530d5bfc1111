"""What the settings of a fork's first start mean for its place in the data, and which of them it cannot honour."""

import re
from collections.abc import Collection

from rollwright.store.identity import Identity, changes
from rollwright.types.episode import GroupId
from rollwright.types.life import ForkOrigin
from rollwright.types.step import ResumeState

FIXED_IN_A_FORK = ("model", "lora")
"""The keys of the identity that decide which weights a checkpoint holds."""
_ORDER = re.compile(r"tasks(\..*\.(data|weight))?", re.DOTALL)


def changed_keys(before: Identity, now: Identity) -> dict[str, str]:
    """Each with a sentence that says how."""
    return {key: change for key in now for change in changes(before, {key: now[key]})}


def new_origin(state: ResumeState, before: Identity, now: Identity, changed: Collection[str]) -> ForkOrigin:
    """`state` is the parent's at the fork. A parent that is itself a fork has an origin of its own."""
    position, parent = state.position, state.origin
    by_epoch = now["steps or epochs"] == "epochs"
    # Under `steps` a group may overtake one of an earlier epoch, so there is no place in an epoch to go on from.
    if any(map(_ORDER.fullmatch, changed)) or (by_epoch and "steps or epochs" in changed):
        # Past every slot that the journal names, so that no id is given twice.
        first = max([position.reached, *(GroupId.parse(group).number + 1 for group in state.dropped)])
        return ForkOrigin(
            step=position.step,
            used=first,
            first=first,
            seed=now["seed"],
            by_epoch=by_epoch,
            selecting_since=position.step,
        )
    # Without a selection, only a run with a filter journals its picks.
    selects_anew = "selection" in changed or ("group_filter" in changed and not now["selection"])
    before = now | before
    return ForkOrigin(
        step=position.step,
        used=position.reached - len(position.passed),
        first=parent.first if parent else 0,
        seed=parent.seed if parent else before["seed"],
        by_epoch=parent.by_epoch if parent else before["steps or epochs"] == "epochs",
        selecting_since=position.step if selects_anew else parent.selecting_since if parent else 0,
    )
