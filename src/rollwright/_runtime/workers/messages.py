"""What the driver is told about any worker, whatever it runs."""

from msgspec import Struct


class Died(Struct, kw_only=True):
    """Delivered last, when a worker has ended without being asked to."""

    cause: str
    """Completes "The worker ...", as in "died with exit code 7"."""
    exit_code: int | None = None
    """None if it was killed for being stuck or too large, or was lost with its machine."""
    suspects: frozenset[int] = frozenset()
    """The tickets of the work that was running at that moment."""
    culprit: int | None = None
    """The ticket of the work that is known to have been stuck."""
    out_of_memory: bool = False
    """It got SIGKILL just as the kernel counted a kill for lack of memory."""
    stuck: bool = False
    """It was killed because a promise had lapsed."""
    where: str = ""
    """The user's frames at which it was stuck or crashed, if they are known."""
    blameless: bool = False
    """It was lost with its machine, so none of its work is under suspicion."""


class Worn(Struct):
    """The worker still works, but should be replaced: it is large, or an ended episode's code runs on in it."""
