"""What must not change between the parts of a run: all that its journal's positions, tokens and steps rest on.

Code may change. Each start journals digests of it, so that a resume knows what has been edited since. They are in the
journal, and not in run.json, because only there are they in order with the episodes.
"""

import json
import os
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import lru_cache
from hashlib import blake2b
from pathlib import Path
from typing import Any

import xxhash

from rollwright.algorithms.algorithm import BUILT_INS, Algorithm
from rollwright.algorithms.components import Component
from rollwright.config.algorithm import load_algorithm
from rollwright.config.importing import load_memory
from rollwright.config.optimizer import LoraSettings, OptimizerSettings
from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskCode, TaskData
from rollwright.data.images import by_content, map_paths
from rollwright.store.digests import code_digest, value_digest
from rollwright.store.entries import EPISODE_KINDS, Kind, read_entries
from rollwright.store.segments import JournalDamaged
from rollwright.types.episode import Example, Split
from rollwright.types.errors import SettingsError
from rollwright.types.image_files import fingerprint, is_pil
from rollwright.types.values import plain, unpack
from rollwright.utils.hub import ADAPTER_CONFIG, ADAPTER_FILES, weight_files
from rollwright.utils.model_source import named_base, read_json
from rollwright.utils.redaction import public_identity

_FIXED_SETTINGS = ("seed", "groups_per_step", "group_size", "minibatches", "passes", "eval_samples")
_READERS = 8
_BLOCK_BYTES = 2**20
_REMEMBERED_IMAGES = 4096

Identity = dict[str, Any]

CodeDigests = Mapping[str, str]
"""By the name of the setting, such as "loss" or "tasks.qa.reward"."""
# These have shaped the reward of an episode that waits for the rest of its group. Group rewards come later.
_PER_EPISODE = re.compile(r"tasks\.(.*)\.(agent|reward|reward_weights|data|eval_data)", re.DOTALL)

# Format 1 recorded digests of samples of its data and of its model's weights.
_SAMPLED_EXAMPLES = 1000
_SAMPLED_BYTES = 2**16
_SAMPLED = re.compile(r"(?:(\d+) examples with the digest|a folder with the weights) [0-9a-f]{12}")
# What reading adds to a row.
_DERIVED = ("messages", "target", "tools")


def identify(settings: Settings, tasks: Sequence[TaskData], algorithm: Algorithm | None = None) -> Identity:
    """The keys are the names by which a change is refused."""
    identity = {key: getattr(settings, key) for key in _FIXED_SETTINGS}
    identity["lora"] = settings.lora.model_dump() if isinstance(settings.lora, LoraSettings) else settings.lora
    identity["optimizer"] = settings.optimizer.identity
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
    if before:
        before = {"optimizer": OptimizerSettings().identity} | before  # Format 1 had no other.
    before, now = public_identity(before), public_identity(now)  # A key may change, and is never quoted.
    return [
        f"`{key}` was {before[key]!r} and is now {now[key]!r}" for key in now if before.get(key, now[key]) != now[key]
    ]


def _components_by_setting(algorithm: Algorithm) -> dict[str, Sequence[Component]]:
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
    """Steps are learned again from the journal, and components get their state from it, so these are fixed."""
    names = {
        key: ", ".join(map(_describe, components)) for key, components in _components_by_setting(algorithm).items()
    }
    return names | {key: getattr(algorithm.objective, key) for key in ("aggregation", "kl", "entropy_bonus")}


def _describe(component: Component) -> str:
    options = json.dumps(component.options, default=by_type, skipkeys=True) if component.options else ""
    return f"{component.name} {options}".strip()


def _model(model: str) -> str:
    """A folder is known by its weights, so that it may move. So is an adapter's base."""
    folder = Path(model)
    if not folder.is_absolute():
        return str(model)
    if not (base := named_base(folder)):
        return f"a folder with the weights {_files_digest(weight_files(folder))}"
    files = [folder / name for name in ADAPTER_FILES if (folder / name).exists()] or sorted(folder.glob("*/*.distcp"))
    config = read_json(folder / ADAPTER_CONFIG) if (folder / ADAPTER_CONFIG).exists() else {}
    options = {key: value for key, value in config.items() if key not in ("base_model_name_or_path", "revision")}
    digest = _files_digest(files, json.dumps(options, sort_keys=True).encode())
    on = f"a folder with the weights {_files_digest(weight_files(Path(base.name)))}" if os.path.isabs(base.name) else ""
    return f"the adapter {digest} on {on or base.name}"


def _files_digest(paths: Sequence[Path], more: bytes = b"") -> str:
    with ThreadPoolExecutor(_READERS) as readers:
        return xxhash.xxh3_64_hexdigest(b"".join(readers.map(_file_digest, paths)) + more)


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


def code_digests(
    tasks: Sequence[Task],
    code: Sequence[TaskCode],
    data: Sequence[TaskData],
    algorithm: Algorithm,
    optimizer: OptimizerSettings | None = None,
) -> CodeDigests:
    values: dict[str, object] = {
        key: [component.code for component in components if component.code is not BUILT_INS[key].get(component.name)]
        for key, components in _components_by_setting(algorithm).items()
    }
    values["optimizer"] = optimizer.load_own() if optimizer else None
    for task, loaded, examples in zip(tasks, code, data, strict=True):
        fields = {
            "agent": loaded.agent,
            "reward": dict(loaded.rewards),
            "group_reward": dict(loaded.group_rewards),
            "reward_weights": dict(task.reward_weights),
            "memory": load_memory(task),
            "template_args": dict(task.template_args),  # run.json may hide them.
            "data": examples.train if callable(examples.train) else None,
            "eval_data": examples.held_out if callable(examples.held_out) else None,
        }
        values |= {f"tasks.{task.name}.{field}": value for field, value in fields.items()}
    return {name: code_digest(value) for name, value in values.items()}


class Starts:
    """What the journal says of the earlier starts."""

    def __init__(self, recorded_tasks: Sequence[Mapping[str, Any]] = ()) -> None:
        """A run of format 1 has only the `reward_weights` in its run.json."""
        self.identity: dict[str, Any] = {}
        self._code: CodeDigests = {
            f"tasks.{task['name']}.reward_weights": code_digest(task["reward_weights"]) for task in recorded_tasks
        }
        self._pending: set[str] = set()

    def follow(self, frames: Iterable[tuple[int, bytes]]) -> Iterator[tuple[int, bytes]]:
        """Passes on every frame."""
        for kind, payload in frames:
            if kind == Kind.START:
                entry = unpack(payload)
                self.identity, self._code, self._pending = entry["identity"], entry["code"], set(entry["outdated"])
            elif kind in EPISODE_KINDS.values():
                self._pending = set()  # The loop cancels outdated groups before it journals any episode.
            yield kind, payload

    def edits(self, now: CodeDigests) -> list[str]:
        """The settings whose code has changed since the latest start."""
        return [name for name, digest in now.items() if self._code.get(name, digest) != digest]

    def outdated(self, now: CodeDigests) -> set[str]:
        """The tasks whose waiting episodes other code has scored. The latest start may have died too soon to act."""
        return self._pending | {match[1] for name in self.edits(now) if (match := _PER_EPISODE.fullmatch(name))}


def upgrade_identity(
    recorded: Identity, now: Identity, model: str, tasks: Sequence[TaskData], journal: Path
) -> tuple[Identity, set[str]]:
    """For format 1: puts today's digest in place of each sampled one that still holds.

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
            if recorded[key] == _sampled_examples(examples):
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


def _sampled_examples(examples: Sequence[Example]) -> str:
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
