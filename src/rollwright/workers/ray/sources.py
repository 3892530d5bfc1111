"""Finds the Python source that the nodes need, and points "file.py:name" at its copy there."""

import json
import os
import site
import sys
import sysconfig
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rollwright.config.task import Task, split_reference
from rollwright.types.errors import SettingsError
from rollwright.workers.pickling import pack_task
from rollwright.workers.ray.host import Folder, Shipment

MAX_BYTES = 50_000_000
_CODE_KEYS = ("agent", "reward", "group_reward")
_ENVIRONMENT_SIGNS = {"pyvenv.cfg", "conda-meta"}


def gather(tasks: Sequence[Task], *, same_machine: bool = False) -> Shipment:
    """With `same_machine`, the workers only need to be told where to look."""
    named: dict[Path, None] = {}
    for task in tasks:
        _with_references(task, lambda file, _: named.setdefault(file.parent))
    path = [Path(os.path.realpath(entry)) for entry in sys.path]
    cut = next((at for at, entry in enumerate(path) if entry.name.endswith("-packages")), len(path))
    # `import_file` puts a named file's folder on the path by itself.
    ends = {entry: "last" for entry in path[cut:] if entry not in named} | dict.fromkeys(path[:cut], "first")
    roots: dict[Path, Any] = {entry: ends[entry] for entry in path if entry in ends and not _is_installed(entry)}
    roots |= {folder: None for folder in named if folder not in roots}
    if same_machine:
        return Shipment([Folder(str(root), {}, end) for root, end in roots.items()], os.getcwd())

    ours = Path(os.path.realpath(__file__)).parents[2]
    loaded = {file: top for file, top in _local_modules() if not file.is_relative_to(ours)}
    used = {parent for file in loaded for parent in file.parents}
    # An editable install may be found by an import hook, and not on the path.
    hooked = {top for top in loaded.values() if top and top.parent not in roots}
    found = [(top.parent, _package(top, used), "first", False) for top in [ours, *sorted(hooked)]]
    for root, end in roots.items():
        tops = [entry for entry in _entries(root) if entry != ours]
        found.append((root, [file for top in tops for file in _package(top, used)], end, True))
    _check_size([(root, file) for root, files, _, _ in found for file in files])
    folders = [
        Folder(str(root), {str(file.relative_to(root)): file.read_bytes() for file in files}, end, whole)  # type: ignore[arg-type]
        for root, files, end, whole in found
        if files
    ]
    return Shipment(folders, os.getcwd())


def pack(task: Task) -> bytes:
    """As `pack_task`, for a process in which the shipment is installed."""
    return pack_task(_with_references(task, lambda file, name: _Reference(f"{file}:{name}")))


class _Reference(str):
    def __reduce__(self) -> tuple[Any, ...]:
        return _locate, (str(self),)


def _locate(reference: str) -> str:
    folder, rest = os.path.split(reference)
    return os.path.join(json.loads(os.environ.get("ROLLWRIGHT_SOURCES", "{}")).get(folder, folder), rest)


def _with_references(task: Task, change: Callable[[Path, str], object]) -> Task:
    def visit(code: Any) -> Any:
        if isinstance(code, Mapping):
            return {name: visit(each) for name, each in code.items()}
        if isinstance(code, Sequence) and not isinstance(code, str):
            return [visit(each) for each in code]
        reference = split_reference(code)
        return (reference and change(Path(os.path.realpath(os.path.expanduser(reference[0]))), reference[1])) or code

    return replace(task, **{key: visit(getattr(task, key)) for key in _CODE_KEYS})


def _is_installed(path: Path) -> bool:
    homes = [sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), site.getusersitepackages()]
    return any(part in ("site-packages", "dist-packages") for part in path.parts) or any(
        path.is_relative_to(os.path.realpath(home)) for home in homes
    )


def _local_modules() -> Iterator[tuple[Path, Path | None]]:
    """Each one's file, and its file or folder again if it is a top-level module or package."""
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
    """Nothing of one with compiled parts, since its source alone would hide the node's working copy."""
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
