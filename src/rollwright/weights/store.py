"""Stores of named bytes. Nothing here imports torch, so the driver can describe one to its workers."""

import os
import time
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Protocol, Self

import numpy as np

from rollwright.types.errors import RunError
from rollwright.utils.checks import require

_PARTIAL = ".partial-"
_ABANDONED_AFTER = 3600.0
_RAY_CALL_SECONDS = 120.0
_NODE_LABEL = "ray.io/node-id"


class WeightStore(Protocol):
    """Names are plain file names. Every method may be called from several threads, and raises OSError if it fails."""

    def put(self, name: str, data: bytes | memoryview) -> None:
        """Readers see the old bytes or the new, never some of each."""

    def get(self, name: str) -> bytes | memoryview | None: ...

    def delete(self, name: str) -> None:
        """A missing name is no error."""

    def list(self, prefix: str = "") -> list[str]: ...


@dataclass(frozen=True)
class WeightStoreSpec:
    kind: Literal["folder", "ray"]
    where: str
    """The folder's path, or the name that `RayWeightStore.create` was given."""

    def open(self) -> WeightStore:
        return FolderWeightStore(self.where) if self.kind == "folder" else RayWeightStore(self.where)


class FolderWeightStore:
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


def _copy(data: Any) -> tuple[Any, None]:
    """The second result tells the writer that the first is stored, without fetching it."""
    return data, None


class _Registry:
    """The actor that owns the objects of a `RayWeightStore`.

    An object dies with its owner, and Ray has no way to hand one over. So the registry starts a task on the writer's
    node that copies the object there. The task's result belongs to the registry, which only ever holds the reference.
    References travel in lists, because Ray would fetch the value of a bare one.
    """

    def __init__(self) -> None:
        self._objects: dict[str, list[Any]] = {}
        # With retries Ray would keep the writer's original too, to make the copy again.
        self._copy = require("ray", "ray").remote(num_cpus=0, num_returns=2, max_retries=0)(_copy)

    def adopt(self, original: list[Any], node: str) -> Any:
        return self._copy.options(label_selector={_NODE_LABEL: node}).remote(*original)

    def put(self, name: str, reference: list[Any]) -> None:
        self._objects[name] = reference

    def get(self, name: str) -> list[Any] | None:
        return self._objects.get(name)

    def delete(self, name: str) -> None:
        self._objects.pop(name, None)

    def names(self, prefix: str) -> list[str]:
        return sorted(name for name in self._objects if name.startswith(prefix))


class RayWeightStore:
    """In Ray's object store. The caller connects to Ray, in the driver's namespace, before opening one."""

    def __init__(self, name: str) -> None:
        self._ray = _connected_ray()
        try:
            self._registry = self._ray.get_actor(name)
        except ValueError:
            raise RunError(
                f"Ray has no weight store {name!r} in this namespace. The run that made it may have ended."
            ) from None

    @classmethod
    def create(cls, name: str) -> Self:
        """It lasts until `close`, or until the caller ends or drops the result. Its registry is on this node."""
        ray = _connected_ray()
        here = {_NODE_LABEL: ray.get_runtime_context().get_node_id()}
        registry = ray.remote(_Registry).options(name=name, num_cpus=0, label_selector=here).remote()
        weight_store = cls(name)
        weight_store._registry = registry  # Only this handle keeps the actor alive.
        return weight_store

    def close(self) -> None:
        """Frees everything in the store, for all who opened it."""
        self._ray.kill(self._registry)

    def put(self, name: str, data: bytes | memoryview) -> None:
        with self._failing_as_io():
            # Ray reads an array in place from shared memory, where it would copy bytes.
            original = self._ray.put(np.frombuffer(data, np.uint8))
            node = self._ray.get_runtime_context().get_node_id()
            copy, stored = self._await(self._registry.adopt.remote([original], node))
            self._await(stored)
            self._await(self._registry.put.remote(name, [copy]))

    def get(self, name: str) -> memoryview | None:
        with self._failing_as_io():
            reference = self._await(self._registry.get.remote(name))
            return memoryview(self._await(reference[0])) if reference else None

    def delete(self, name: str) -> None:
        with self._failing_as_io():
            self._await(self._registry.delete.remote(name))

    def list(self, prefix: str = "") -> list[str]:
        with self._failing_as_io():
            return list(self._await(self._registry.names.remote(prefix)))

    def _await(self, reference: Any) -> Any:
        return self._ray.get(reference, timeout=_RAY_CALL_SECONDS)

    @contextmanager
    def _failing_as_io(self) -> Iterator[None]:
        try:
            yield
        except self._ray.exceptions.RayError as error:
            raise OSError(f"Ray's object store failed with {type(error).__name__}: {error}") from error


def _connected_ray() -> Any:
    ray = require("ray", "ray")
    # Ray would otherwise start a cluster of its own at the first call.
    if not ray.is_initialized():
        raise RunError("A weight store in Ray needs a connection to the cluster. Call ray.init first.")
    return ray


def open_weight_store(spec: WeightStoreSpec) -> WeightStore:
    """For a worker, which may first have to connect to Ray."""
    if spec.kind == "ray":
        from rollwright.workers.ray.connection import join  # slow to import

        join()
    return spec.open()
