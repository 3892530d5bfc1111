"""Reads a model's files other than its weights, and brings those of a Hub model to this machine.

An adapter's own files come before its base's. Every loader is told whether it may run the model's code, since
transformers would otherwise ask on the terminal.
"""

import socket
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from pathlib import Path
from typing import Any

from filelock import FileLock
from huggingface_hub import hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.dynamic_module_utils import get_cached_module_file
from transformers.utils.hub import HF_MODULES_CACHE, cached_file, get_checkpoint_shard_files

from rollwright.model.quantization import check_quantization
from rollwright.types.errors import SettingsError
from rollwright.utils.hub import ADAPTER_CONFIG, ADAPTER_FILES, PROCESSOR_FILES, WEIGHT_FILES, cannot_load
from rollwright.utils.model_source import ModelSource, pin_model

TEMPLATE_FILES = ("chat_template.jinja", "chat_template.json")
_GENERATION_FILE = "generation_config.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json")
_CODE_SECONDS = 1800.0
# If a config names another, transformers may download it from the Hub and run it, even without `trust_remote_code`.
_BUILT_IN_KERNELS = {
    "_attn_implementation": ("eager", "sdpa"),
    "_experts_implementation": ("eager", "grouped_mm", "batched_mm"),
}

_pin_name = cache(pin_model)


def local_model(model: str | Path, *, weights: bool = False) -> ModelSource:
    """The model and its base as folders of this machine, so that no loader can read another commit."""
    if isinstance(model, ModelSource):
        source = model
    else:
        source = pin_model(str(model)) if Path(model).is_dir() else _pin_name(str(model))
    base = local_model(source.whole, weights=weights) if source.base else None
    if not source.commit:
        return source.with_fields(base=base)
    name, trusted = str(source), source.trust_remote_code
    if base:
        folder = _download_adapter(name, source.commit, str(base), trusted)
    else:
        folder = _download_all_but_weights(name, source.commit, trusted)
        if weights:
            _download_weights(name, source.commit, read_config(source))
    return source.with_fields(folder, commit=None, base=base)


def folder_with(model: str, *files: str) -> str:
    """The model's own folder if it has one of these files, and else its base's."""
    source = local_model(model)
    return str(source if _has(source, *files) else source.whole)


def _has(folder: str, *files: str) -> bool:
    return any(Path(folder, file).is_file() for file in files)


def read_config(model: str | Path) -> Any:
    source = local_model(model).whole
    with _reading(source):
        config = AutoConfig.from_pretrained(source, trust_remote_code=source.trust_remote_code)
        if source.trust_remote_code:
            _fetch_model_code(config, str(source))
    check_quantization(config, source)
    for name, built_in in _BUILT_IN_KERNELS.items():  # This sets the sub-configs' too.
        setattr(config, name, getattr(config, name) if getattr(config, name) in built_in else None)
    return config


def read_tokenizer(model: str) -> Any:
    source, config = local_model(model), read_config(model)
    options = {"config": config, "trust_remote_code": source.trust_remote_code}
    folder = folder_with(source, *_VOCABULARY_FILES)
    with _reading(source):
        tokenizer = AutoTokenizer.from_pretrained(folder, **options)
        if folder != source and (template := Path(source, TEMPLATE_FILES[0])).is_file():
            tokenizer.chat_template = template.read_text(encoding="utf-8")
        elif folder != source.whole and not tokenizer.chat_template and _has(source.whole, *_VOCABULARY_FILES):
            tokenizer.chat_template = AutoTokenizer.from_pretrained(source.whole, **options).chat_template
    return tokenizer


def read_generation_config(model: str) -> Any:
    """None if the model has none."""
    with suppress(OSError):
        return GenerationConfig.from_pretrained(folder_with(model, _GENERATION_FILE))
    return None


@contextmanager
def explaining_code(source: ModelSource) -> Iterator[None]:
    """Around a loader that may need code that came with the model."""
    try:
        yield
    except ValueError as error:
        if isinstance(error, SettingsError) or "trust_remote_code=True" not in str(error):
            raise
        raise SettingsError(
            f"{source!r} needs Python code that comes with it, and none of that was run. If you trust the code, set "
            "`trust_remote_code` to true or, for `rollwright serve` and `rollwright export`, give --trust-remote-code."
        ) from None
    except ImportError as error:
        if not source.trust_remote_code:
            raise
        raise SettingsError(
            f"The code of {source!r} cannot be imported: {first_line(error)} Install what it needs. If transformers "
            "has this architecture itself, remove `trust_remote_code`."
        ) from error


def first_line(error: Exception) -> str:
    return str(error).strip().partition("\n")[0]


@contextmanager
def _reading(source: ModelSource) -> Iterator[None]:
    try:
        with explaining_code(source), _code_lock(source.trust_remote_code):
            yield
    except SettingsError:
        raise
    except (OSError, ValueError) as error:
        raise cannot_load(source, f"transformers says: {first_line(error)}") from error


@contextmanager
def _code_lock(trusted: bool) -> Iterator[None]:
    """transformers copies a model's code into a cache in place, so another worker could import half a file."""
    if not trusted:
        yield
        return
    with FileLock(Path(HF_MODULES_CACHE, "rollwright.lock"), timeout=_CODE_SECONDS):
        yield


def _fetch_model_code(config: Any, name: str, commit: str | None = None) -> None:
    """A reference is "module.Class" or, for code in another repository, "owner/name--module.Class"."""
    classes = getattr(config, "auto_map", None) or {}
    if reference := classes.get("AutoModelForCausalLM") or classes.get("AutoModelForSequenceClassification"):
        repository, _, kind = reference.rpartition("--")
        file = f"{kind.rpartition('.')[0]}.py"
        get_cached_module_file(repository or name, file, revision=None if repository else commit)


@cache
def _download_all_but_weights(name: str, commit: str, trusted: bool) -> str:
    """transformers chooses the files, so a cache that it has filled is enough offline."""
    with _downloading(name, commit, trusted):
        config = AutoConfig.from_pretrained(name, revision=commit, trust_remote_code=trusted)
        AutoTokenizer.from_pretrained(name, revision=commit, trust_remote_code=trusted)
        if trusted:
            _fetch_model_code(config, name, commit)
        for file in (_GENERATION_FILE, *(PROCESSOR_FILES + TEMPLATE_FILES if hasattr(config, "vision_config") else ())):
            _download(name, commit, file)
        return str(Path(str(cached_file(name, "config.json", revision=commit))).parent)


@cache
def _download_adapter(name: str, commit: str, base: str, trusted: bool) -> str:
    config = read_config(ModelSource(base).with_fields(trust_remote_code=trusted))
    with _downloading(name, commit, trusted):
        if any(_download(name, commit, file) for file in _VOCABULARY_FILES):
            AutoTokenizer.from_pretrained(name, revision=commit, config=config, trust_remote_code=trusted)
        for file in (_GENERATION_FILE, *PROCESSOR_FILES, *TEMPLATE_FILES):
            _download(name, commit, file)
        for file in ADAPTER_FILES:
            if _download(name, commit, file):
                break
        return str(Path(hf_hub_download(name, ADAPTER_CONFIG, revision=commit)).parent)


def _download_weights(name: str, commit: str, config: Any) -> None:
    """If there are none, loading the folder says so."""
    with _downloading(name, commit, trusted=False):
        named = getattr(config, "transformers_weights", None)
        for file in [named] if named else WEIGHT_FILES:
            if path := _download(name, commit, file):
                if file.endswith(".index.json"):
                    get_checkpoint_shard_files(name, path, revision=commit)
                return


def _download(name: str, commit: str, file: str) -> str | None:
    """None if the commit has no such file or, offline, if the cache has none."""
    with suppress(EntryNotFoundError):
        return hf_hub_download(name, file, revision=commit)
    return None


@contextmanager
def _downloading(name: str, commit: str, trusted: bool) -> Iterator[None]:
    try:
        with explaining_code(ModelSource(name).with_fields(trust_remote_code=trusted)), _code_lock(trusted):
            yield
    except SettingsError:
        raise
    except (OSError, ValueError) as error:
        raise SettingsError(
            f"Cannot load the model {name!r} at commit {commit} on the machine {socket.gethostname()}. It must be in "
            f"that machine's cache, or on a Hub that it can reach. transformers says: {' '.join(str(error).split())}"
        ) from error
