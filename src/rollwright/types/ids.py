"""The ids of groups and episodes. Users and the journal see them as text, such as "g12r1.3" or "eval40-7.0"."""

import re
from typing import Literal, NamedTuple

Split = Literal["train", "eval"]

_GROUP = re.compile(r"(?:g|eval(?P<evaluates>\d+)-)(?P<number>\d+)(?:r(?P<round>\d+))?")


class GroupId(NamedTuple):
    number: int
    """Its slot in the stream of training examples, or among the held-out ones."""
    evaluates: int | None = None
    """The step, for a held-out example."""
    round: int = 0
    """How many earlier groups in this slot were given up or rejected."""

    @staticmethod
    def parse(text: str) -> "GroupId":
        match = _GROUP.fullmatch(text)
        assert match, text
        evaluates = None if match["evaluates"] is None else int(match["evaluates"])
        return GroupId(int(match["number"]), evaluates, int(match["round"] or 0))

    @property
    def split(self) -> Split:
        return "train" if self.evaluates is None else "eval"

    @property
    def slot(self) -> "GroupId":
        """What all rounds in the slot have in common."""
        return self._replace(round=0)

    def __str__(self) -> str:
        slot = f"g{self.number}" if self.evaluates is None else f"eval{self.evaluates}-{self.number}"
        return f"{slot}r{self.round}" if self.round else slot


class EpisodeId(NamedTuple):
    group: str
    place: int
    """In its group."""

    @staticmethod
    def parse(text: str) -> "EpisodeId":
        group, _, place = text.rpartition(".")
        return EpisodeId(group, int(place))

    def __str__(self) -> str:
        return f"{self.group}.{self.place}"


def split_of(group: str) -> Split:
    return GroupId.parse(group).split
