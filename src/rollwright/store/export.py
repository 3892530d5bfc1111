"""Copies a run's model or episodes out of its folder. Nothing that exists is overwritten."""

import os
import shutil
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
from msgspec.structs import asdict

from rollwright.store.folder import RunFolder
from rollwright.store.run import Run, read_episodes
from rollwright.types.episode import Episode, Split
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.tokens import Ragged
from rollwright.types.turn import Turn, sequence_length, turn_fields

# A row group of Parquet ends at either of these.
_GROUP_EPISODES = 256
_GROUP_IDS = 2**21
_encode = msgspec.json.Encoder(enc_hook=lambda value: str(value) if isinstance(value, Path) else repr(value)).encode


def export_model(
    run: Run, dest: Path, *, adapter: bool, copy: Callable[[Path, Path], object] = shutil.copytree
) -> None:
    folder = RunFolder(run.path)
    source = folder.adapter_path if adapter else folder.model_path
    if not folder.model_path.is_dir():
        raise SettingsError(
            f"The run in {run.path} has no final model: it is still going, or it stopped early. "
            "Choose one of its steps with --step."
        )
    if not source.is_dir():
        raise SettingsError(f"The run in {run.path} has no adapter, as it did not use `lora`. Leave out --adapter.")
    check_outside(dest, source)
    with new_path(dest) as draft:
        copy(source, draft)


def check_outside(dest: Path, source: Path) -> None:
    if Path(os.path.realpath(dest)).is_relative_to(source.resolve()):
        raise SettingsError(f"{dest} is in the folder that is to be copied. Choose another place.")


def export_episodes(run: Run, dest: Path, split: Split) -> tuple[int, int]:
    """Returns how many episodes it wrote, and how many of those were stripped.

    It holds one episode in memory at a time, or for Parquet one row group.
    """
    stripped = 0

    def counted(episode: Episode) -> Episode:
        nonlocal stripped
        stripped += episode.stripped
        return episode

    with new_path(dest) as draft:
        count, episodes = read_episodes(run, split)
        if not count:
            raise SettingsError(f"The run in {run.path} has no {split} episodes, so there is nothing to export.")
        EPISODE_WRITERS[dest.suffix.lower()](map(counted, episodes), draft)
    return count, stripped


def to_json(value: object) -> bytes:
    """Always valid JSON: NaN becomes null, bytes become base64, and an unknown object becomes its repr."""
    try:
        return _encode(value)
    except (ValueError, TypeError):
        return _encode(_encodable(value))


def _encodable(value: Any) -> Any:
    """With text for every key, and escapes in place of half characters, which UTF-8 cannot hold."""
    if isinstance(value, str):
        return value.encode(errors="backslashreplace").decode()
    if isinstance(value, int) and value.bit_length() > 14_000:  # Python refuses to write over 4,300 decimal digits.
        return hex(value)
    if isinstance(value, msgspec.Struct):
        value = asdict(value)
    if isinstance(value, dict):
        return {_encodable(str(key)): _encodable(item) for key, item in value.items()}
    return [_encodable(item) for item in value] if isinstance(value, list | tuple) else value


def _row(episode: Episode, turns: list[Any]) -> dict[str, Any]:
    return asdict(episode) | {"answer": episode.answer, "turns": turns}


def _write_jsonl(episodes: Iterable[Episode], path: Path) -> None:
    with path.open("wb") as file:
        for episode in episodes:
            # Each turn has its whole prompt here, which is far smaller as text than as a list.
            turns = [msgspec.Raw(to_json(turn_fields(turn))) for turn in episode.turns]
            file.write(to_json(_row(episode, turns)))
            file.write(b"\n")


def _write_parquet(episodes: Iterable[Episode], path: Path) -> None:
    import pyarrow
    import pyarrow.parquet

    schema, storage = _schema(pyarrow.json_()), _schema(pyarrow.string())
    with path.open("wb") as file, pyarrow.parquet.ParquetWriter(file, schema, compression="zstd") as writer:
        for group in _row_groups(episodes):
            writer.write_table(pyarrow.Table.from_pylist(list(map(_parquet_row, group)), storage).cast(schema))


def _row_groups(episodes: Iterable[Episode]) -> Iterator[list[Episode]]:
    group: list[Episode] = []
    ids = 0
    for episode in episodes:
        group.append(episode)
        ids += sum(map(_count_ids, episode.turns))
        if len(group) == _GROUP_EPISODES or ids >= _GROUP_IDS:
            yield group
            group, ids = [], 0
    if group:
        yield group


def _count_ids(turn: Turn) -> int:
    """With those in `kept_ids` and `top_logprobs`, of which one token may have a thousand."""
    lists = [column for column in turn.reply.columns.values() if isinstance(column, Ragged)]
    return sequence_length(turn) + sum(column.offsets[-1] for column in lists)


def _parquet_row(episode: Episode) -> dict[str, Any]:
    import numpy

    turns = []
    for turn in episode.turns:
        fields = turn_fields(turn)
        fields["prompt_ids"] = numpy.array(fields["prompt_ids"], dtype=numpy.int32)  # A tenth of the list's size.
        _flatten(fields, ("messages", "tool_calls", "info", "images", "top_logprobs"))
        turns.append(fields)
    row = _row(episode, turns)
    _flatten(row, ("example", "rewards", "info", "timeline", "images", "logged"))
    return row


def _flatten(fields: dict[str, Any], free_form: Sequence[str]) -> None:
    for key, value in fields.items():
        if key in free_form:
            fields[key] = to_json(value).decode()
        elif isinstance(value, str):
            fields[key] = _encodable(value)


def _schema(json: Any) -> Any:
    """What users fill differs from row to row, so it is JSON. Arrow would refuse it, or pad it with nulls."""
    import pyarrow as pa

    text, number, ids = pa.string(), pa.float64(), pa.list_(pa.int32())
    turn = (
        {"parent": pa.int32(), "messages": json, "text": text, "reasoning": text, "tool_calls": json}
        | {"finish_reason": text, "prompt_ids": ids, "token_ids": ids, "logprobs": pa.list_(number), "versions": ids}
        | {"temperature": number, "choice_ids": pa.list_(ids), "train": pa.bool_(), "reward": number, "player": text}
        | {"info": json, "advantage": number, "prefix": text, "images": json, "top_logprobs": json}
        | {"kept_ids": pa.list_(ids)}
    )
    return pa.schema(
        {"id": text, "task": text, "example": json, "group": text, "status": text, "reason": text, "rewards": json}
        | {"reward": number, "info": json, "turns": pa.list_(pa.struct(turn)), "step": pa.int64(), "timeline": json}
        | {"images": json, "answer": text, "cause": text, "logged": json, "output": text, "stripped": pa.bool_()}
    )


@contextmanager
def new_path(dest: Path) -> Iterator[Path]:
    """Gives a path to write to, and moves the result to `dest` once it is whole."""
    taken = SettingsError(f"{dest} already exists, and Rollwright never overwrites. Choose another name, or remove it.")
    if os.path.lexists(dest):
        raise taken
    try:
        dest.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".rollwright-export-", dir=dest.parent) as staging:
            draft = Path(staging, "draft")
            yield draft
            try:
                # A rename would replace whatever has appeared meanwhile, so the name is claimed first.
                (dest.mkdir if draft.is_dir() else dest.touch)(exist_ok=False)
            except FileExistsError:
                raise taken from None
            draft.replace(dest)
    except OSError as error:
        raise RunError(f"Cannot write {dest}: {error.strerror or error}. Choose another place.") from None


EPISODE_WRITERS: dict[str, Callable[[Iterable[Episode], Path], None]] = {
    ".jsonl": _write_jsonl,
    ".parquet": _write_parquet,
}
