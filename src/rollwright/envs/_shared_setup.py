"""Sokoban's generators keep their search in module variables, so two threads at once would mix their rooms up."""

from contextlib import AbstractContextManager, nullcontext

from rollwright._agent.attempt import SharedLock

_one_at_a_time = SharedLock("setting up its environment")


def shares_setup(bare_env: object) -> bool:
    return any("sokoban" in kind.__name__.lower() for kind in type(bare_env).__mro__)


def setup_turn(shared: bool) -> AbstractContextManager[object]:
    """Hold this while an environment is made and reset."""
    return _one_at_a_time if shared else nullcontext()
