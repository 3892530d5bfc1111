"""What runs in Ray's own processes on a node: the unpacking of source code, and the actor that hosts one worker.

This module travels by value, to nodes that may lack Rollwright. So it imports only the standard library at its top.
"""

import hashlib
import json
import os
import pickle
import queue
import shutil
import sys
import tempfile
import threading
import time
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, NoReturn

POLL_SECONDS = 1.0
_SILENCE_SECONDS = 5.0
_CUT_OFF_SECONDS = 60.0


@dataclass
class Folder:
    path: str
    """On the driver's machine."""
    files: dict[str, bytes]
    on_path: Literal["first", "last"] | None
    """Before or after the installed packages."""
    whole: bool = True
    """False if only the packages in `files` may be imported from it."""

    def unpack(self, store: Path) -> Path:
        """Gives the folder itself if this node has the same sources there, and otherwise a copy."""
        original = Path(self.path)
        with suppress(OSError):
            if self.whole and all((original / name).read_bytes() == text for name, text in self.files.items()):
                return original
        copy = store / hashlib.sha256(repr((self.path, self.files)).encode()).hexdigest()[:16]
        if not copy.exists():
            draft = Path(tempfile.mkdtemp(dir=store))
            for name, text in self.files.items():
                (draft / name).parent.mkdir(parents=True, exist_ok=True)
                (draft / name).write_bytes(text)
            self._link_other_files(draft)
            try:
                draft.rename(copy)
            except OSError:  # Another worker of this node was quicker.
                shutil.rmtree(draft)
        return copy

    def _link_other_files(self, draft: Path) -> None:
        """On a shared file system, code that was edited during the run still finds the data beside it."""
        for folder in {parent for name in self.files for parent in Path(name).parents}:
            with suppress(OSError):
                for entry in Path(self.path, folder).iterdir() if self.whole or folder.name else ():
                    if entry.name != "__pycache__" and not (link := draft / folder / entry.name).exists():
                        link.symlink_to(entry)


@dataclass
class Shipment:
    folders: list[Folder]
    cwd: str

    def install(self) -> None:
        """Makes Rollwright and the user's code importable in this process of Ray's, and in workers that it starts."""
        import ray

        node: Any = ray.get_runtime_context().worker.node
        store = Path(node.get_session_dir_path(), "rollwright")
        store.mkdir(exist_ok=True)
        found = [(folder, str(folder.unpack(store))) for folder in self.folders]
        first, last = ([path for folder, path in found if folder.on_path == end] for end in ("first", "last"))
        rest = [entry for entry in sys.path if entry not in first + last]
        cut = max((at + 1 for at, entry in enumerate(rest) if entry.endswith("-packages")), default=len(rest))
        sys.path[:] = [*first, *rest[:cut], *last, *rest[cut:]]
        os.environ["ROLLWRIGHT_SOURCES"] = json.dumps({folder.path: path for folder, path in found if folder.whole})
        with suppress(OSError):
            os.chdir(self.cwd)


class Host:
    """`send` and `receive` run at the same time, each with one call open, which keeps the messages in order."""

    def __init__(self) -> None:
        self._outbox: queue.SimpleQueue[bytes] = queue.SimpleQueue()
        self._process: Any = None
        self._heard = time.monotonic()

    def start(
        self, shipment: Shipment, kind: bytes, defaults: dict[str, str], fixed: dict[str, str], memory_limit: int | None
    ) -> str:
        """Returns the worker's GPUs."""
        import ray

        shipment.install()
        from rollwright.workers.process import WorkerProcess

        context: Any = ray.get_runtime_context()
        os.environ.update(
            fixed,
            RAY_ADDRESS=context.gcs_address,
            ROLLWRIGHT_HOST=context.worker.node.node_ip_address,
            ROLLWRIGHT_RAY_NAMESPACE=context.namespace,
            ROLLWRIGHT_RAY_FOLDER=context.worker.node.temp_dir,
        )
        self._process = WorkerProcess(
            pickle.loads(kind), self._keep, environment=defaults, memory_limit=memory_limit, pickled=True
        )
        threading.Thread(target=self._end_with_node, args=(context.get_node_id(),), daemon=True).start()
        return os.environ.get("CUDA_VISIBLE_DEVICES", "")

    def send(self, messages: list[bytes]) -> None:
        for message in messages:
            self._process.send_pickled(message)

    def receive(self) -> list[bytes]:
        self._heard = time.monotonic()
        return take_all(self._outbox)

    def stop(self) -> None:
        if self._process:
            self._process.kill()

    def _keep(self, message: object) -> None:
        self._outbox.put(message if isinstance(message, bytes) else pickle.dumps(message))

    def _end_with_node(self, node: str) -> None:
        """A node that was only frozen or cut off would keep its workers, while their replacements run elsewhere."""
        import ray

        while True:
            time.sleep(POLL_SECONDS)
            if time.monotonic() - self._heard > _SILENCE_SECONDS:  # The driver may just be busy or suspended.
                cut_off = threading.Timer(_CUT_OFF_SECONDS, self._end)
                cut_off.start()
                nodes = None
                while nodes is None:
                    try:
                        nodes = ray.nodes()  # type: ignore[no-untyped-call]
                    except Exception:
                        time.sleep(POLL_SECONDS)
                if not any(each["NodeID"] == node and each["Alive"] for each in nodes):
                    self._end()
                cut_off.cancel()
                self._heard = time.monotonic()

    def _end(self) -> NoReturn:
        self.stop()
        os._exit(1)


def take_all(box: "queue.SimpleQueue[bytes]") -> list[bytes]:
    """Waits a moment for the first."""
    taken = []
    with suppress(queue.Empty):
        taken.append(box.get(timeout=POLL_SECONDS))
        for _ in range(box.qsize()):
            taken.append(box.get_nowait())
    return taken
