"""A further key to an episode's gateway, whose calls are those of one player."""

from dataclasses import dataclass, field

from rollwright.rollout.reply import Reply
from rollwright.utils.redaction import new_api_key


@dataclass(eq=False, kw_only=True)
class Seat:
    """Once it is admitted, its key works for as long as the seat is kept and the episode runs."""

    player: str | None
    train: bool
    api_key: str = field(default_factory=new_api_key, repr=False)
    last_reply: Reply | None = None
