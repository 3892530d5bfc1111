"""Opens files, a folder, a Hugging Face data set or an iterable as rows, and keeps them for random access."""

import contextlib
import os
import pickle
import sys
import tempfile
import weakref
from array import array
from bisect import bisect_right
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, NoReturn, Protocol

from rollwright.config.task import HubName, hub_name, is_file_list
from rollwright.data.file_names import expand
from rollwright.data.harbor_tasks import find_tasks, read_tasks
from rollwright.data.images import beside, map_paths
from rollwright.data.readers import FORMATS, Rows, fields_repair, read_file
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import brief, require
from rollwright.utils.user_code import user_traceback

_DATASET_BATCH_ROWS = 128


class Store(Protocol):
    """Rows by index: a list, a `_Spool`, a `_DatasetRows` or a `Subset`."""

    def __len__(self) -> int: ...
    def __getitem__(self, index: int, /) -> Any: ...


def open_source(source: Any, named: Collection[str], note: Callable[[str], None]) -> tuple[Store, Rows]:
    """A store, and one pass over the rows. The store holds them all once that pass is over."""
    if isinstance(source, str | os.PathLike) or is_file_list(source):
        names = expand(source)
        if len(names) > 1:
            return _joined(names, named, note)
        source = _open_name(names[0], named, note)
        if isinstance(source, Iterator):
            return _spooled(source)
    if _is_dataset(source, "Dataset"):
        dataset = _DatasetRows(source)
        return dataset, _numbered(dataset)
    if _is_dataset(source, "IterableDataset"):
        return _spooled(_numbered(_streamed_rows(source)))
    if isinstance(source, Mapping):
        raise SettingsError(
            f"The data is a dict with the keys {brief(list(source))}, not a list of examples. "
            'If it holds splits, choose one, as in data["train"]. If it is one example, put it in a list.'
        )
    if not (isinstance(source, Iterable) or hasattr(source, "__getitem__")):
        raise SettingsError(f"The data is {brief(source)}. Give a list of dicts, a data set or {FORMATS}.")
    # The user's own objects stay as they are, since not all of them can be pickled.
    rows: list[object] = []
    return rows, _keep(_numbered(source), rows.append)


def place_of(rows: object, index: int) -> str:
    """Names an example in a message. Among several files, it is counted within its own."""
    return rows.place(index) if hasattr(rows, "place") else f"example {index + 1}"


def _open_name(name: str, named: Collection[str], note: Callable[[str], None]) -> Any:
    """The `Rows` of a file or of Harbor's tasks, or a Hugging Face `Dataset`."""
    if hub := hub_name(name):
        return _from_hub(hub)
    path = Path(name)
    if not os.path.isdir(path):
        find = partial(beside, path.parent)
        return ((location, map_paths(row, find)) for location, row in read_file(path, named, note))
    is_saved = any((path / file).is_file() for file in ("state.json", "dataset_dict.json"))
    if not is_saved and (tasks := find_tasks(path)):
        return iter(read_tasks(tasks))
    return _from_folder(path)


def _joined(names: Sequence[str], named: Collection[str], note: Callable[[str], None]) -> tuple[Store, Rows]:
    """All go into one spool, one after another, so that thousands of shards take no more memory or open files."""
    spool = _Spool()

    def read() -> Rows:
        for name in names:
            start = len(spool)
            spool.files.append((start, name))
            opened = _open_name(name, named, note)
            yield from opened if isinstance(opened, Iterator) else _numbered(_DatasetRows(opened), f"{name}, index")
            if len(spool) == start:
                note(f"{name} has no examples.")

    return spool, spool.fill(read())


def _spooled(rows: Rows) -> tuple[Store, Rows]:
    spool = _Spool()
    return spool, spool.fill(rows)


def _keep(rows: Rows, keep: Callable[[object], None]) -> Rows:
    for location, row in rows:
        keep(row)
        yield location, row


def _numbered(rows: Iterable[object], label: str = "The example at index") -> Rows:
    try:
        for index, row in enumerate(rows):
            yield f"{label} {index}", row
    except Exception as error:
        raise SettingsError(f"The data could not be read. Fix this error:\n{user_traceback(error)}") from None


class _Spool:
    """A list of rows in a nameless temporary file.

    As Python objects, rows take several times the size of their file. And the user may change that file during a run.
    """

    def __init__(self) -> None:
        try:
            self._file = tempfile.TemporaryFile(buffering=1 << 20)  # noqa: SIM115
        except OSError as error:
            _refuse(error)
        weakref.finalize(self, _discard, self._file)
        self._offsets = array("Q", [0])
        self.files: list[tuple[int, str]] = []
        """If the rows are from several files: the index at which each starts, and its name."""

    def fill(self, rows: Rows) -> Rows:
        """Passes the rows on. They can be read once that pass is over."""
        yield from _keep(rows, self._append)
        try:
            self._file.flush()
        except OSError as error:
            _refuse(error)

    def place(self, index: int) -> str:
        if not self.files:
            return f"example {index + 1}"
        start, name = self.files[bisect_right(self.files, index, key=lambda file: file[0]) - 1]
        return f"example {index - start + 1} of {name}"

    def _append(self, row: object) -> None:
        try:
            self._offsets.append(self._offsets[-1] + self._file.write(pickle.dumps(row)))
        except OSError as error:
            _refuse(error)

    def __len__(self) -> int:
        return len(self._offsets) - 1

    def __getitem__(self, index: int) -> Any:
        # pread moves no file position, so threads and forked processes can read at once.
        start = self._offsets[index]
        return pickle.loads(os.pread(self._file.fileno(), self._offsets[index + 1] - start, start))


def _discard(file: IO[bytes]) -> None:
    with contextlib.suppress(OSError):  # On a full disk, the last flush fails again.
        file.close()


def _refuse(error: OSError) -> NoReturn:
    raise SettingsError(
        f"Cannot keep the examples in a temporary file: {error.strerror}. "
        "Free some space, or set TMPDIR to a folder on a larger disk."
    ) from None


class Subset:
    """Some of the rows of a store."""

    def __init__(self, rows: Store, indices: Iterable[int] = ()) -> None:
        self.indices = array("q", indices)
        self._rows = rows

    def __len__(self) -> int:
        return len(self.indices)

    def __getitem__(self, index: int) -> Any:
        return self._rows[self.indices[index]]

    def place(self, index: int) -> str:
        return place_of(self._rows, self.indices[index])


class _DatasetRows:
    """The rows of a Hugging Face `Dataset`, which stay in its own memory map."""

    def __init__(self, dataset: Any) -> None:
        # Tensors and frames are for other trainers, but a transform is a part of the data.
        self._dataset = dataset if dataset.format["type"] in (None, "custom") else dataset.with_format(None)
        self._repair = fields_repair(dataset.features.arrow_schema, parse_json=False)

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, index: int) -> Any:
        return self._repair(self._dataset[index])

    def __iter__(self) -> Iterator[Any]:
        for batch in self._dataset.iter(_DATASET_BATCH_ROWS):
            for values in zip(*batch.values(), strict=True):
                yield self._repair(dict(zip(batch, values, strict=True)))


def _is_dataset(data: object, kind: str) -> bool:
    # Whoever holds one has imported the library, which is slow to import.
    return isinstance(data, getattr(sys.modules.get("datasets"), kind, ()))


def _streamed_rows(dataset: Any) -> Iterator[Any]:
    schema = dataset.features.arrow_schema if dataset.features else ()
    return map(fields_repair(schema, parse_json=False), dataset.with_format(None))


def _from_folder(path: Path) -> Any:
    if (path / "dataset_dict.json").is_file():
        splits = ", ".join(sorted(str(state.parent) for state in path.glob("*/state.json")))
        raise SettingsError(f"{path} holds several splits. Name the folder of one: {splits}.")
    if not (path / "state.json").is_file():
        raise SettingsError(
            f"{path} is a folder that `save_to_disk` did not write, and it holds no Harbor task (a folder with a "
            f'task.toml). Name a data file in it, or several with a pattern such as "{path}/*.parquet".'
        )
    datasets = require("datasets", "datasets")
    try:
        return datasets.load_from_disk(str(path))
    except Exception as error:
        raise SettingsError(f"{path} cannot be read as a data set ({_cause(error)}). Save it again.") from None


def _from_hub(hub: HubName) -> Any:
    datasets = require("datasets", "datasets")
    try:
        return datasets.load_dataset(hub.name, hub.config, split=hub.split)
    except Exception as error:
        raise SettingsError(
            f"Cannot load the split {hub.split!r} of the Hugging Face data set {hub.name!r} ({_cause(error)}). "
            'Write it as "owner/name:split" or "owner/name:config:split".'
        ) from None


def _cause(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split()).rstrip(".")
