"""Ships the Python source that the nodes need in a `runtime_env`, and makes it importable there.

The driver copies the files into two packages, which Ray delivers as `py_modules`: Rollwright itself, and one that has
a subfolder for each folder of the user's. On a node, `install` puts those on `sys.path` in the driver's order.
"""

import importlib.util
import math
import os
import queue
import site
import sys
import sysconfig
import tempfile
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal

import msgspec
from msgspec import Struct

from rollwright.config.task import Task, split_reference
from rollwright.types.errors import RunError, SettingsError
from rollwright.workers import heartbeat
from rollwright.workers.pickling import pack_task
from rollwright.workers.process import WorkerProcess
from rollwright.workers.ray.connection import join, load_ray, node_variables
from rollwright.workers.rpc import Channel
from rollwright.workers.worker import Died, Service

MAX_BYTES = 50_000_000
_ROLLWRIGHT = Path(os.path.realpath(__file__)).parents[2]
_USERS_PACKAGE = "rollwright_sources"
_LAYOUT_VARIABLE = "ROLLWRIGHT_SOURCE_LAYOUT"
_FOUND_VARIABLE = "ROLLWRIGHT_SOURCES"
_UPLOADER = Service("upload", f"{__name__}:upload")
_UPLOAD_AGAIN_SECONDS = 2.0
_CODE_KEYS = ("agent", "reward", "group_reward")
_ENVIRONMENT_SIGNS = {"pyvenv.cfg", "conda-meta"}

_PathEnd = Literal["first", "last"] | None


class _Folder(Struct, frozen=True):
    path: str
    """On the driver's machine."""
    on_path: _PathEnd
    """Whether it comes before or after the installed packages on `sys.path`, if it is there at all."""
    whole: bool = True
    """False if only the packages that were shipped may be imported from it."""


class _Layout(Struct):
    folders: list[_Folder]
    cwd: str
    copied: bool
    """Whether each folder has a copy in `_USERS_PACKAGE`, named by its index."""


@contextmanager
def shipping(tasks: Sequence[Task], *, same_machine: bool) -> Iterator[dict[str, Any]]:
    """Gives a `runtime_env` in which `install` works. With `same_machine`, it only says where to look."""
    # An actor's `py_modules` replace the job's, and so do its variables of the same name.
    of_job = load_ray().get_runtime_context().runtime_env
    variables = dict(of_job.get("env_vars", {}))
    if same_machine:
        variables |= _layout_variable(_Layout(_folders(tasks), os.getcwd(), copied=False))
        if not _is_installed(_ROLLWRIGHT):
            path = [str(_ROLLWRIGHT.parent), os.environ.get("PYTHONPATH")]
            variables["PYTHONPATH"] = os.pathsep.join(filter(None, path))
        yield {"env_vars": variables}
        return

    files = gather(tasks)
    variables |= _layout_variable(_Layout(list(files), os.getcwd(), copied=True))
    with tempfile.TemporaryDirectory(prefix="rollwright-") as scratch:
        ours, users = Path(scratch, "rollwright"), Path(scratch, _USERS_PACKAGE)
        _copy(_package(_ROLLWRIGHT, set()), _ROLLWRIGHT, ours)
        users.mkdir()
        # Ray names a package by its content, and `install` adds links to it that suit only these paths.
        (users / "layout.json").write_text(variables[_LAYOUT_VARIABLE])
        for index, folder in enumerate(files):
            _copy(files[folder], Path(folder.path), users / str(index))
        with _uploaded([ours, users]) as uris:
            yield {"py_modules": [*uris, *of_job.get("py_modules", [])], "env_vars": variables}


def gather(tasks: Sequence[Task]) -> dict[_Folder, list[Path]]:
    """The user's files to ship, by the folder from which they are imported."""
    folders = _folders(tasks)
    roots = {Path(folder.path) for folder in folders}
    loaded = {file: top for file, top in _local_modules() if not file.is_relative_to(_ROLLWRIGHT)}
    used = {parent for file in loaded for parent in file.parents}
    files: dict[_Folder, list[Path]] = {}
    # An editable install may be found by an import hook, and not on the path.
    for hooked in sorted({top for top in loaded.values() if top and top.parent not in roots}):
        files.setdefault(_Folder(str(hooked.parent), "first", whole=False), []).extend(_package(hooked, used))
    for folder in folders:
        tops = [entry for entry in _entries(Path(folder.path)) if entry != _ROLLWRIGHT]
        files[folder] = [file for top in tops for file in _package(top, used)]
    _check_size([(Path(folder.path), file) for folder in files for file in files[folder]])
    return {folder: found for folder, found in files.items() if found}


def pack(task: Task) -> bytes:
    """As `pack_task`, for a worker whose parent has called `install`. It points "file.py:name" at the file there."""
    return pack_task(_with_references(task, lambda file, name: _Reference(f"{file}:{name}")))


def install() -> None:
    """Makes the user's code importable in this process of Ray's, and in the workers that it starts."""
    layout = msgspec.json.decode(os.environ[_LAYOUT_VARIABLE], type=_Layout)
    found = {folder: folder.path for folder in layout.folders}
    if layout.copied:
        spec = importlib.util.find_spec(_USERS_PACKAGE)
        assert spec and spec.submodule_search_locations
        copies = Path(next(iter(spec.submodule_search_locations)))
        found = {folder: str(_choose(folder, copies / str(index))) for index, folder in enumerate(layout.folders)}

    first = [path for folder, path in found.items() if folder.on_path == "first"]
    last = [path for folder, path in found.items() if folder.on_path == "last"]
    rest = [entry for entry in sys.path if entry not in first + last]
    cut = max((at + 1 for at, entry in enumerate(rest) if entry.endswith("-packages")), default=len(rest))
    sys.path[:] = [*first, *rest[:cut], *last, *rest[cut:]]
    whole = {folder.path: path for folder, path in found.items() if folder.whole}
    os.environ[_FOUND_VARIABLE] = msgspec.json.encode(whole).decode()
    with suppress(OSError):
        os.chdir(layout.cwd)


def upload(driver: Channel) -> None:
    """The service of `_uploaded`. It gets the paths of packages, and answers with their URIs."""
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
    driver.listen(inbox.put)
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)  # The `runtime_env` of `ray job submit` may clash with ours.
    join(runtime_env={"py_modules": inbox.get()})
    driver.send(list(load_ray().get_runtime_context().runtime_env["py_modules"]))
    heartbeat.set_deadline(math.inf)
    inbox.get()


@contextmanager
def _uploaded(packages: Sequence[Path]) -> Iterator[list[str]]:
    """Gives the packages' URIs in the cluster.

    Ray uploads local files only in `ray.init`, which the caller may have called already. So a child process connects
    as a job of its own. It stays until the end, since Ray deletes a job's packages with it, and a node may join late.
    If it dies, another uploads them again. Their URIs depend only on their content, so those stay the same.
    """
    inbox: queue.SimpleQueue[object] = queue.SimpleQueue()
    variables = node_variables()
    ending = threading.Event()

    def start() -> WorkerProcess:
        started = WorkerProcess(_UPLOADER, inbox.put, overrides=variables)
        started.send([str(package) for package in packages])
        return started

    uploader = start()

    def replace_when_dead() -> None:
        nonlocal uploader
        while not ending.is_set():
            if isinstance(inbox.get(), Died) and not ending.wait(_UPLOAD_AGAIN_SECONDS):
                uploader = start()

    watcher = threading.Thread(target=replace_when_dead, daemon=True)
    try:
        match inbox.get():  # The worker's heartbeat is the deadline.
            case list(uris):
                watcher.start()
                yield uris
            case Died(cause=cause):
                raise RunError(f"The run's code could not be sent to the Ray cluster. The upload worker {cause}")
            case error:
                raise RunError(f"The run's code could not be sent to the Ray cluster. {error}")
    finally:
        ending.set()
        inbox.put(None)
        if watcher.is_alive():
            watcher.join()
        uploader.kill()


def _layout_variable(layout: _Layout) -> dict[str, str]:
    # Ray would expand a "$NAME" in a path.
    return {_LAYOUT_VARIABLE: msgspec.json.encode(layout).decode().replace("$", r"\u0024")}


def _copy(files: Sequence[Path], source: Path, target: Path) -> None:
    for file in files:
        copy = target / file.relative_to(source)
        copy.parent.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(file.read_bytes())


def _choose(folder: _Folder, copy: Path) -> Path:
    """The folder itself if this node has the same source there, and otherwise Ray's copy of it."""
    original = Path(folder.path)
    names = [file.relative_to(copy) for file in copy.rglob("*.py") if not file.is_symlink()]
    with suppress(OSError):
        if folder.whole and all((original / name).read_bytes() == (copy / name).read_bytes() for name in names):
            return original
    # On a shared file system, code that was edited during the run still finds the data beside it.
    subfolders = {parent for name in names for parent in name.parents if folder.whole or parent.name}
    for subfolder in subfolders:
        for entry in _entries(original / subfolder):
            if entry.name != "__pycache__":
                with suppress(OSError):  # The copy has this one, or another worker has linked it.
                    (copy / subfolder / entry.name).symlink_to(entry)
    return copy


class _Reference(str):
    """A "file.py:name" that is unpickled as the path at which the node has that file."""

    def __reduce__(self) -> tuple[Any, ...]:
        return _locate, (str(self),)


def _locate(reference: str) -> str:
    folder, rest = os.path.split(reference)
    found = msgspec.json.decode(os.environ.get(_FOUND_VARIABLE, "{}"), type=dict[str, str])
    return os.path.join(found.get(folder, folder), rest)


def _folders(tasks: Sequence[Task]) -> list[_Folder]:
    """Those on `sys.path` that hold no installed packages, and then that of each "file.py:name"."""
    named: dict[Path, None] = {}
    for task in tasks:
        _with_references(task, lambda file, _: named.setdefault(file.parent))
    path = [Path(os.path.realpath(entry)) for entry in sys.path]
    cut = next((at for at, entry in enumerate(path) if entry.name.endswith("-packages")), len(path))
    ends: dict[Path, _PathEnd] = {}
    for at, entry in enumerate(path):
        # `import_file` appends a named file's folder to the path by itself.
        if not _is_installed(entry) and (at < cut or entry not in named):
            ends.setdefault(entry, "first" if at < cut else "last")
    for folder in named:
        ends.setdefault(folder, None)
    return [_Folder(str(folder), end) for folder, end in ends.items()]


def _with_references(task: Task, change: Callable[[Path, str], object]) -> Task:
    """Replaces each "file.py:name" by what `change` gives for its real path and its name, unless that is None."""

    def visit(code: Any) -> Any:
        if isinstance(code, Mapping):
            return {name: visit(each) for name, each in code.items()}
        if isinstance(code, Sequence) and not isinstance(code, str):
            return [visit(each) for each in code]
        if reference := split_reference(code):
            file, name = reference
            return change(Path(os.path.realpath(os.path.expanduser(file))), name) or code
        return code

    return replace(task, **{key: visit(getattr(task, key)) for key in _CODE_KEYS})


def _is_installed(path: Path) -> bool:
    homes = [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), site.getusersitepackages()]
    return any(part in ("site-packages", "dist-packages") for part in path.parts) or any(
        path.is_relative_to(os.path.realpath(home)) for home in homes
    )


def _local_modules() -> Iterator[tuple[Path, Path | None]]:
    """For each imported module that is not installed: its file, and its own file or folder if it is top-level."""
    for name, module in list(sys.modules.items()):
        try:
            file = object.__getattribute__(module, "__dict__").get("__file__")  # Lazy modules must stay so.
        except AttributeError:
            continue
        if isinstance(file, str) and "-packages" not in file and os.path.isabs(file):
            top = Path(file).parent if file.endswith("__init__.py") else Path(file)
            if not _is_installed(real := Path(os.path.realpath(file))):
                yield real, Path(os.path.realpath(top.parent), top.name) if top.stem == name else None


def _package(top: Path, used: set[Path]) -> list[Path]:
    """A package's files. None if it has compiled code, since its source alone would hide the node's working copy."""
    files = list(_code_files(top, used, ()))
    return [] if any(file.suffix == ".so" for file in files) else files


def _code_files(path: Path, used: set[Path], above: tuple[Path, ...]) -> Iterator[Path]:
    if path.suffix in (".py", ".so"):
        if path.is_file() and os.access(path, os.R_OK):
            yield path
    elif path.name.isidentifier() and path.is_dir() and (real := path.resolve()) not in above:
        entries = _entries(path)
        # A folder without Python files is not searched, so runs and data sets cost one listing.
        has_code = real in used or any(entry.suffix == ".py" for entry in entries)
        if has_code and not _ENVIRONMENT_SIGNS & {entry.name for entry in entries}:
            for entry in entries:
                yield from _code_files(entry, used, (*above, real))


def _entries(folder: Path) -> list[Path]:
    try:
        return [folder / name for name in sorted(os.listdir(folder))]
    except OSError:
        return []


def _check_size(files: list[tuple[Path, Path]]) -> None:
    sizes: Counter[Path] = Counter()
    for root, file in files:
        sizes[root / file.relative_to(root).parts[0]] += file.stat().st_size
    if sizes.total() > MAX_BYTES:
        largest = ", ".join(f"{path} ({size / 1e6:.1f} MB)" for path, size in sizes.most_common(3))
        raise SettingsError(
            f"The Python files to send to Ray's nodes come to {sizes.total() / 1e6:.0f} MB, and the limit is "
            f"{MAX_BYTES / 1e6:.0f} MB. The largest are {largest}. Move the run's code to a folder of its own, "
            "and install large libraries on the nodes."
        )
