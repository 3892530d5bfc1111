"""A task's memory as it travels, and as agents see it."""

from functools import lru_cache
from typing import Any, NoReturn

from msgspec import msgpack

from rollwright.types.turn import Turn, turn_fields


class ReadOnlyDict(dict[Any, Any]):
    """A dict, so that `json.dumps` takes it. Its copies are ordinary ones."""

    def _refuse(self, *_: Any, **__: Any) -> NoReturn:
        raise TypeError("policy.memory is read-only. Put it in policy.notes, for the task's `memory` function to keep.")

    __setitem__ = __delitem__ = __ior__ = clear = pop = popitem = setdefault = update = _refuse

    def __reduce__(self) -> tuple[Any, ...]:
        return dict, (dict(self),)


def pack_memory(memory: dict[Any, Any]) -> bytes:
    return msgpack.encode(memory, enc_hook=_encodable)


def unpack_memory(snapshot: bytes) -> dict[Any, Any]:
    return msgpack.decode(snapshot, type=dict)


@lru_cache(maxsize=8)
def read_only_memory(snapshot: bytes | None) -> ReadOnlyDict:
    """The episodes of a worker share it."""
    memory: ReadOnlyDict = _frozen(unpack_memory(snapshot) if snapshot else {})
    return memory


def _frozen(value: Any) -> Any:
    if isinstance(value, dict):
        return ReadOnlyDict({key: _frozen(item) for key, item in value.items()})
    return tuple(map(_frozen, value)) if isinstance(value, list) else value


def _encodable(value: Any) -> Any:
    if isinstance(value, Turn):
        return turn_fields(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"it holds a {type(value).__name__}")
    return value.tolist()
