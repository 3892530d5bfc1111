"""Reads Parquet files and Hugging Face data sets."""

import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from rollwright.config.task import HubName
from rollwright.data.rows import Rows
from rollwright.types.errors import SettingsError
from rollwright.utils.checks import require

# Reads Parquet, and undoes what Arrow does to nested values.
#
# Arrow gives every dict in a column the keys of all the others, as nulls. In a tool's schema they would reach the
# prompt.


Repair = Callable[[Any], Any]

_PARQUET_BATCH_ROWS = 256


def read_parquet(path: Path) -> Rows:
    import pyarrow
    import pyarrow.parquet

    number = 0
    with path.open("rb") as file:
        try:
            # With a buffer and no read-ahead, a row group is never in memory as a whole.
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 16, pre_buffer=False)
            repair = fields_repair(table.schema_arrow, parse_json=True)
            for batch in table.iter_batches(_PARQUET_BATCH_ROWS, use_threads=False):
                for row in batch.to_pylist(maps_as_pydicts="strict"):
                    yield f"{path}, row {number + 1}", repair(row)
                    number += 1
        except (pyarrow.ArrowException, OSError, ValueError, KeyError, OverflowError) as error:
            raise SettingsError(
                f"{path} cannot be read as Parquet{f' after row {number}' if number else ''}: "
                f"{str(error).strip().rstrip('.')}. Save or download it again."
            ) from None


def fields_repair(fields: Any, parse_json: bool) -> Repair:
    """Repairs the values of a row or a struct in place, given its schema."""
    repairs = {field.name: repair for field in fields if (repair := _repair(field.type, parse_json))}

    def repair_fields(values: dict[str, Any]) -> dict[str, Any]:
        for name, repair in repairs.items():
            if values.get(name) is not None:
                values[name] = repair(values[name])
        return values

    return repair_fields


def _repair(kind: Any, parse_json: bool) -> Repair | None:
    """None if this type needs none. `datasets` may have decoded a value into something else, such as an image."""
    import pyarrow

    if isinstance(kind, pyarrow.JsonType):
        return json.loads if parse_json else None
    if isinstance(kind, pyarrow.StructType):
        inner = fields_repair(kind, parse_json)
        return lambda value: (
            inner({key: item for key, item in value.items() if item is not None}) if isinstance(value, dict) else value
        )
    if isinstance(kind, pyarrow.MapType):
        each = _repair(kind.item_type, parse_json)
        return each and (lambda value: {key: item if item is None else each(item) for key, item in dict(value).items()})
    if hasattr(kind, "value_type") and (element := _repair(kind.value_type, parse_json)):
        return lambda value: (
            [item if item is None else element(item) for item in value] if type(value) is list else value
        )
    return None


# Reads Hugging Face data sets: objects, folders from `save_to_disk`, and names on the hub.


_DATASET_BATCH_ROWS = 128


class DatasetRows:
    """The rows stay in the data set's own memory map."""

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


def is_dataset(data: object, kind: str) -> bool:
    # Whoever holds one has imported the library, which is slow to import.
    return isinstance(data, getattr(sys.modules.get("datasets"), kind, ()))


def streamed_rows(dataset: Any) -> Iterator[Any]:
    schema = dataset.features.arrow_schema if dataset.features else ()
    return map(fields_repair(schema, parse_json=False), dataset.with_format(None))


def from_folder(path: Path) -> Any:
    if (path / "dataset_dict.json").is_file():
        splits = ", ".join(sorted(str(state.parent) for state in path.glob("*/state.json")))
        raise SettingsError(f"{path} holds several splits. Name the folder of one: {splits}.")
    if not (path / "state.json").is_file():
        raise SettingsError(f"{path} is a folder that `save_to_disk` did not write. Name a data file in it.")
    datasets = require("datasets", "datasets")
    try:
        return datasets.load_from_disk(str(path))
    except Exception as error:
        raise SettingsError(f"{path} cannot be read as a data set ({_cause(error)}). Save it again.") from None


def from_hub(hub: HubName) -> Any:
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
