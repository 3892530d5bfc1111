"""What must not change between the parts of a run: all that its journal's positions, tokens and steps rest on."""

import json
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import xxhash

from rollwright._algorithms.algorithm import Algorithm
from rollwright._algorithms.parts import Part
from rollwright._config.algorithm import load_algorithm
from rollwright._config.data.images import by_content, map_paths
from rollwright._config.loaded import TaskData
from rollwright._config.settings import Settings
from rollwright._records.episode import Example
from rollwright._records.errors import SettingsError
from rollwright._records.image_files import fingerprint, is_pil
from rollwright._store.digests import value_digest
from rollwright._system.hub import weight_files
from rollwright._system.redaction import public_identity

_FIXED_SETTINGS = ("seed", "groups_per_step", "group_size", "minibatches", "passes", "lora", "eval_samples")
_READERS, _BLOCK_BYTES, _REMEMBERED_IMAGES = 8, 2**20, 4096

Identity = dict[str, Any]


def identify(settings: Settings, tasks: Sequence[TaskData], algorithm: Algorithm | None = None) -> Identity:
    """The keys are the names by which a change is refused."""
    identity = {key: getattr(settings, key) for key in _FIXED_SETTINGS}
    identity |= _algorithm(algorithm or load_algorithm(settings))
    identity["model"] = _model(settings.model)
    identity["steps or epochs"] = "steps" if settings.epochs is None else "epochs"
    identity["tasks"] = [task.name for task in tasks]
    for task in tasks:
        identity[f"tasks.{task.name}.weight"] = task.weight
        identity[f"tasks.{task.name}.data"] = _examples(task.train)
        identity[f"tasks.{task.name}.eval_data"] = _examples(task.held_out)
    return identity


def changes(before: Identity, now: Identity) -> list[str]:
    before, now = public_identity(before), public_identity(now)  # A key may change, and is never quoted.
    return [
        f"`{key}` was {before[key]!r} and is now {now[key]!r}" for key in now if before.get(key, now[key]) != now[key]
    ]


def parts_by_setting(algorithm: Algorithm) -> dict[str, Sequence[Part]]:
    return {
        "selection": algorithm.selection,
        "group_filter": algorithm.filters,
        "shaping": algorithm.shaping,
        "advantage": [algorithm.advantage],
        "replay": [algorithm.replay] if algorithm.replay else [],
        "loss": [algorithm.objective.loss],
        "loss_weights": algorithm.objective.weights,
    }


def _algorithm(algorithm: Algorithm) -> Identity:
    """Steps are learned again from the journal, and parts get their state from it, so they must stay what they were."""
    names = {key: ", ".join(map(_part, parts)) for key, parts in parts_by_setting(algorithm).items()}
    return names | {key: getattr(algorithm.objective, key) for key in ("aggregation", "kl", "entropy_bonus")}


def _part(part: Part) -> str:
    options = json.dumps(part.options, default=by_type, skipkeys=True) if part.options else ""
    return f"{part.name} {options}".strip()


def _model(model: str) -> str:
    """A folder is known by its weights, so that it may move."""
    if not Path(model).is_absolute():
        return str(model)
    with ThreadPoolExecutor(_READERS) as readers:
        digests = b"".join(readers.map(_file_digest, weight_files(Path(model))))
    return f"a folder with the weights {xxhash.xxh3_64_hexdigest(digests)}"


def _file_digest(path: Path) -> bytes:
    digest = xxhash.xxh3_64()
    try:
        with path.open("rb", buffering=0) as file:
            while block := file.read(_BLOCK_BYTES):
                digest.update(block)
    except OSError as error:
        raise SettingsError(f"Cannot read the model's weights in {path}: {error.strerror}.") from None
    return digest.digest()


def _examples(examples: Sequence[Example] | Callable[[int], Example]) -> str:
    if callable(examples):
        return "a function"
    digest, encode = xxhash.xxh3_64(), json.JSONEncoder(default=_by_value).encode
    image_digest = lru_cache(_REMEMBERED_IMAGES)(by_content)
    for example in examples:
        try:
            text = encode(map_paths(example, image_digest))
        except (TypeError, ValueError, RecursionError):  # It has keys that JSON lacks, a cycle, or a broken image.
            text = value_digest(example)
        digest.update(text.encode())
    return f"{len(examples)} examples with the digest {digest.hexdigest()}" if examples else "none"


def _by_value(value: object) -> object:
    """For what JSON cannot hold. A file may move and a function may be edited, so they are known by their names."""
    if is_pil(value):
        return fingerprint(value)
    if isinstance(value, os.PathLike):
        return os.path.basename(value)
    return getattr(value, "__name__", type(value).__name__) if callable(value) else value_digest(value)


def by_type(value: object) -> object:
    """For what JSON cannot hold. A repr may hold an address, and a set's order changes from one process to the next."""
    if is_pil(value):
        return fingerprint(value)
    return blake2b(value).hexdigest() if isinstance(value, bytes) else type(value).__name__
