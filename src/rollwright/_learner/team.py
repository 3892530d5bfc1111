"""The ranks of a learner. One process is a team of one, and needs no process group.

Invariant: all ranks call the methods that talk to the others in the same order.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from rollwright._records.errors import RunError, SettingsError

Value = TypeVar("Value")


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or all of a plain one. Writing to them changes the tensor."""
    detached: Any = tensor.detach()
    rows: Tensor = detached.to_local() if hasattr(detached, "to_local") else detached
    return rows


@dataclass(frozen=True)
class Team:
    rank: int = 0
    size: int = 1

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def rows(self, length: int) -> slice:
        """As FSDP cuts a weight: the last ranks may get fewer rows, or none."""
        each = -(-length // self.size)
        return slice(self.rank * each, (self.rank + 1) * each)

    def gather(self, value: Value) -> list[Value]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value)
        return values

    def broadcast(self, value: Value) -> Value:
        """The leader's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values)
        return values[0]

    def sum(self, numbers: Sequence[Any]) -> list[Any]:
        return [sum(column) for column in zip(*self.gather(numbers), strict=True)]

    def collect(self, rows: Tensor, length: int, owner: int) -> Tensor | None:
        """Joins each rank's rows into a tensor that only `owner` gets."""
        if self.size == 1:
            return rows
        padded = rows.new_zeros(-(-length // self.size), *rows.shape[1:])
        padded[: len(rows)] = rows
        whole = padded.new_empty(self.size, *padded.shape) if self.rank == owner else None
        dist.gather(padded.view(torch.uint8), None if whole is None else list(whole.view(torch.uint8)), owner)
        return None if whole is None else whole.flatten(0, 1)[:length]

    @contextmanager
    def together(self) -> Iterator[None]:
        """Ends when all ranks are through, and raises on all what one has to tell the user. No talking inside.

        A rank that just left would look to the others like a crash.
        """
        try:
            yield
        except (RunError, SettingsError) as error:
            self.gather(type(error)(str(error)))
            raise
        failures: list[Exception | None] = self.gather(None)
        for failure in filter(None, failures):
            raise failure
