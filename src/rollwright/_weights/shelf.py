"""Places that hold named bytes. Nothing here imports torch, so the driver can describe one to its workers."""

import os
import time
import uuid
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol

from rollwright._weights.ray_shelf import RayShelf

_PARTIAL = ".partial-"
_ABANDONED_AFTER = 3600.0


class Shelf(Protocol):
    """Names are plain file names. Every method may be called from several threads, and raises OSError if it fails."""

    def put(self, name: str, data: bytes | memoryview) -> None:
        """Readers see the old bytes or the new, never some of each."""

    def get(self, name: str) -> bytes | memoryview | None: ...

    def delete(self, name: str) -> None:
        """A missing name is no error."""

    def list(self, prefix: str = "") -> list[str]: ...


@dataclass(frozen=True)
class ShelfSpec:
    kind: Literal["folder", "ray"]
    where: str
    """The folder's path, or the name that `RayShelf.create` was given."""

    def open(self) -> Shelf:
        return FolderShelf(self.where) if self.kind == "folder" else RayShelf(self.where)


class FolderShelf:
    """Uses no locks, links or appends, so that the folder can be on NFS."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._folder = Path(path).absolute()
        self._folder.mkdir(parents=True, exist_ok=True)
        for partial in self._folder.glob(f"{_PARTIAL}*"):
            with suppress(OSError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                    partial.unlink()

    def put(self, name: str, data: bytes | memoryview) -> None:
        # No fsync: closing a file already sends it to an NFS server, and a version need not outlive a power cut.
        partial = self._folder / f"{_PARTIAL}{uuid.uuid4().hex}"
        try:
            partial.write_bytes(data)
            partial.replace(self._folder / name)
        finally:
            partial.unlink(missing_ok=True)

    def get(self, name: str) -> bytes | None:
        # An NFS client caches what a name led to, even to nothing, until the folder is opened again.
        os.close(os.open(self._folder, os.O_RDONLY))
        try:
            return (self._folder / name).read_bytes()
        except FileNotFoundError:
            return None

    def delete(self, name: str) -> None:
        (self._folder / name).unlink(missing_ok=True)

    def list(self, prefix: str = "") -> list[str]:
        return sorted(name for name in os.listdir(self._folder) if name.startswith(prefix) and not name.startswith("."))
