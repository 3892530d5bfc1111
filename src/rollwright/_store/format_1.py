"""Compares a run of format 1 in the way that it recorded: by samples of its data and of its model's weights."""

import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from hashlib import blake2b
from pathlib import Path

from rollwright._config.data.images import by_content, map_paths
from rollwright._config.loaded import TaskData
from rollwright._records.episode import Example, Split
from rollwright._records.values import plain
from rollwright._store.digests import value_digest
from rollwright._store.entries import EPISODE_KINDS, read_entries
from rollwright._store.identity import Identity, by_type
from rollwright._store.segments import JournalDamaged
from rollwright._system.hub import weight_files

_SAMPLED_EXAMPLES, _SAMPLED_BYTES = 1000, 2**16
_SAMPLED = re.compile(r"(?:(\d+) examples with the digest|a folder with the weights) [0-9a-f]{12}")
# What reading adds to a row.
_DERIVED = ("messages", "target", "tools")


def upgrade_identity(
    recorded: Identity, now: Identity, model: str, tasks: Sequence[TaskData], journal: Path
) -> tuple[Identity, set[str]]:
    """Puts today's digest in place of each sampled one that still holds.

    Also returns the tasks whose rows are the same, but now give other prompts or targets.
    """
    upgraded, read_differently = dict(recorded), set[str]()
    is_sampled = _SAMPLED.fullmatch(str(recorded.get("model")))
    if is_sampled and Path(model).is_absolute() and recorded["model"] == _weights(Path(model)):
        upgraded["model"] = now["model"]
    for task in tasks:
        for field, examples in (("data", task.train), ("eval_data", task.held_out)):
            match = _SAMPLED.fullmatch(str(recorded.get(key := f"tasks.{task.name}.{field}")))
            if not match or callable(examples) or match[1] != str(len(examples)):
                continue
            if recorded[key] == _examples(examples):
                upgraded[key] = now[key]
            elif _read_differently(_played(journal, task.name, "train" if field == "data" else "eval"), examples):
                upgraded[key] = now[key]
                read_differently.add(task.name)
    return upgraded, read_differently


def _weights(folder: Path) -> str:
    digest = blake2b(digest_size=6)
    for path in weight_files(folder):
        with path.open("rb") as file:
            for eighth in range(8):
                file.seek(path.stat().st_size * eighth // 8)
                digest.update(file.read(_SAMPLED_BYTES))
    return f"a folder with the weights {digest.hexdigest()}"


def _examples(examples: Sequence[Example]) -> str:
    digest = blake2b(digest_size=6)
    for index in range(0, len(examples), len(examples) // _SAMPLED_EXAMPLES + 1):
        with suppress(ValueError, RecursionError):  # It contains itself, or a broken image.
            digest.update(json.dumps(map_paths(examples[index], by_content), default=by_type, skipkeys=True).encode())
    return f"{len(examples)} examples with the digest {digest.hexdigest()}"


def _played(journal: Path, task: str, split: Split) -> Iterator[Example]:
    with suppress(JournalDamaged):
        yield from (
            entry["example"] for _, entry in read_entries(journal, EPISODE_KINDS[split]) if entry["task"] == task
        )


def _read_differently(played: Iterable[Example], examples: Sequence[Example]) -> bool:
    """Format 1 took its digest after finding each row's prompt and target, and some rows now give others.

    The journal shows whether that is the cause: every row that was played is still there, and one has other ones.
    """
    then = {(_columns(example), value_digest(plain(example))) for example in played}
    now = {(_columns(example), value_digest(plain(example))) for example in examples}
    rows = {columns for columns, _ in now if columns}
    return not then <= now and all(columns in rows for columns, _ in then)


def _columns(example: Example) -> str | None:
    columns = {key: value for key, value in example.items() if key not in _DERIVED}
    return value_digest(plain(columns)) if columns else None
