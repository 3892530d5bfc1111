"""Writes a trained model as a folder that plain transformers loads, and reads its weights back.

All ranks of the model's process group call each of the functions that write it.
"""

import copy
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file, save_file
from torch import Tensor
from transformers.dynamic_module_utils import custom_object_save

from rollwright.model.adapters import PREFIX, GivenAdapter
from rollwright.model.architectures import whole_name
from rollwright.model.chat_spec import PLAIN_TEMPLATE
from rollwright.model.files import folder_with, local_model, read_config, read_tokenizer
from rollwright.model.joined_adapter import write_joined
from rollwright.model.loading import DTYPES, empty_module, read_module, read_policy_model
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import OwnRows, ProcessGroup, local
from rollwright.model.vision import write_processor
from rollwright.model.weight_files import (
    INDEX_FILE,
    Rounding,
    SharedFolder,
    Snapshot,
    Tensors,
    WeightWriter,
    collector,
    file_keys,
    reported,
)
from rollwright.store.best import RECORD_NAME, write_score
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.life import HeldOutScore
from rollwright.utils.files import remove, sync, sync_tree
from rollwright.utils.hub import ADAPTER_FILES, PROCESSOR_FILES
from rollwright.utils.model_source import ModelSource, pin_model

_ADAPTER_FILE = ADAPTER_FILES[0]
# In a checkpoint whose adapter is joined with the one that the run began from: the run's own part, for a resume.
_OWN_ADAPTER_FILE = "learner/lora.safetensors"
_NOT_THE_MODEL = ("learner", "checkpoint.json", RECORD_NAME)


@dataclass(frozen=True)
class TrainedChat:
    """How the run spoke to the model, where the model's own files may not say."""

    end_ids: frozenset[int] = frozenset()
    """Every token that ended a reply."""
    template: str | None = None
    """In place of the model's."""
    end_token: str = ""
    """What that template writes after a reply, to be the tokenizer's `eos_token`."""


@torch.no_grad()
def save_model(
    policy_model: PolicyModel,
    source: str,
    path: Path,
    adapter_path: Path | None = None,
    chat: TrainedChat | None = None,
) -> None:
    """Saves in the run's precision, in place of any earlier save.

    A LoRA is saved alone, in fp32, or, given `adapter_path`, there and also merged into `path`.
    """
    module, process_group = policy_model.module, policy_model.process_group
    rounding = Rounding(module, policy_model.dtype)
    if _has_lora(policy_model):
        with _shared_atomic_folder(adapter_path or path, process_group) as folder:
            _write_adapter_for_peft(policy_model, source, folder, chat)
        if not adapter_path:
            return
    with _shared_atomic_folder(path, process_group) as folder:
        if adapter_path and _has_lora(policy_model):
            config = _write_merged(source, adapter_path, folder, rounding)
        else:
            config = module.config
            WeightWriter(module, process_group).write(folder, source, rounding.stochastic_all)
        _write_all_but_weights(policy_model, config, source, folder, rounding.dtype, chat)


@torch.no_grad()
def save_best(
    policy_model: PolicyModel, source: str, path: Path, chat: TrainedChat | None, score: HeldOutScore
) -> None:
    """Saves the weights that earned `score`, as the samplers have them, in place of any earlier save.

    Stochastic rounding would give another model than was scored. So would merging a LoRA, which is saved alone.
    """
    module, process_group = policy_model.module, policy_model.process_group
    with _shared_atomic_folder(path, process_group) as folder:
        if _has_lora(policy_model):
            _write_adapter_for_peft(policy_model, source, folder, chat)
        else:
            WeightWriter(module, process_group).write(folder, source, Rounding(module, policy_model.dtype).as_sampled)
            _write_all_but_weights(policy_model, module.config, source, folder, policy_model.dtype, chat)
        with folder.writing():
            if process_group.leads:
                write_score(folder.path, score)


def write_trained(policy_model: PolicyModel, source: str, path: Path, chat: TrainedChat | None = None) -> None:
    """The whole model or, of a LoRA, the run's own adapter, with the weights exactly as they are."""
    folder = SharedFolder(path, policy_model.process_group)
    if _has_lora(policy_model):
        _write_adapter(policy_model, folder)
    else:
        module = policy_model.module
        WeightWriter(module, policy_model.process_group).write(folder, source)
        _write_all_but_weights(policy_model, module.config, source, folder, module.dtype, chat)


@torch.no_grad()
def prepare_checkpoint(
    policy_model: PolicyModel, source: str, path: Path, chat: TrainedChat | None, snapshot: Snapshot
) -> Callable[[], None]:
    """Takes the weights, and returns the function that writes them, which another thread may call.

    It writes what `read_trained` reads exactly, and what also loads by itself: as `model`, or in transformers or peft.
    """
    module, folder = policy_model.module, SharedFolder(path, snapshot.process_group)
    if not _has_lora(policy_model):
        write_weights, dtype = (
            WeightWriter(module, folder.process_group).prepare(folder, source, snapshot),
            module.dtype,
        )

        def write_model() -> None:
            write_weights()
            _write_all_but_weights(policy_model, module.config, source, folder, dtype, chat)

        return write_model
    weights = _adapter_weights(policy_model)
    collect, model = snapshot.collector(weights), local_model(source)
    if model.base:  # Joining reads the live layers, so it cannot be left to another thread.
        write_joined(module, model, SharedFolder(path, policy_model.process_group))

    def write_adapter() -> None:
        folder.write_files({_OWN_ADAPTER_FILE if model.base else _ADAPTER_FILE: list(weights)}, collect)
        with folder.writing():
            if folder.process_group.leads:
                if not model.base:
                    module.peft_config["default"].save_pretrained(path)
                _write_inputs(policy_model, source, path, chat)

    return write_adapter


@torch.no_grad()
def read_trained(policy_model: PolicyModel, folder: Path) -> None:
    """Fills this rank's rows of the trained weights, in place, from a checkpoint."""
    if policy_model.process_group.size > 1 and not _has_lora(policy_model) and _read_own_rows(policy_model, folder):
        return
    module = policy_model.module
    with OwnRows(policy_model.process_group) as rows:
        if _has_lora(policy_model):
            file = _OWN_ADAPTER_FILE if (folder / _OWN_ADAPTER_FILE).exists() else _ADAPTER_FILE
            own = {name.removeprefix(PREFIX): weight for name, weight in _adapter_weights(policy_model).items()}
            saved = {name.removeprefix(PREFIX): weight for name, weight in load_file(folder / file).items()}
        else:
            # Only transformers knows how it split and untied the weights as it saved them.
            source = ModelSource(folder).with_fields(trust_remote_code=module.is_remote_code())
            own, saved = policy_model.trainable(), read_module(source, torch.float32).state_dict(keep_vars=True)
    saved = {whole_name(module, name): weight for name, weight in saved.items()}
    for name, weight in own.items():
        local(weight).copy_(rows.take(saved[name]))


def export_checkpoint(
    source: Path, folder: Path, precision: str | None, *, adapter: bool, trust_remote_code: bool = False
) -> None:
    """Writes a checkpoint or a best model to a new folder, on the CPU: its adapter, or else a whole model.

    Without `precision` nothing is rounded.
    """
    has_adapter, is_whole = (source / _ADAPTER_FILE).exists(), any(source.glob("model*.safetensors"))
    if adapter and not has_adapter:
        raise SettingsError(f"{source} holds no adapter's file. Leave out --adapter.")
    if not adapter and not is_whole:
        model = pin_model(str(source)).with_fields(trust_remote_code=trust_remote_code)
        # An adapter is rounded stochastically as it is merged. Whole weights are, as they are saved.
        save_model(read_policy_model(model, precision or "fp32", low_precision=has_adapter), model, folder)
    elif precision:
        copy_in_precision(source, folder, precision, trust_remote_code=trust_remote_code)
    else:
        shutil.copytree(source, folder, ignore=shutil.ignore_patterns(*_NOT_THE_MODEL))


def copy_in_precision(source: Path, folder: Path, precision: str, *, trust_remote_code: bool = False) -> None:
    """Copies a saved model or adapter to a new folder, one file of weights at a time."""
    is_model = not (source / _ADAPTER_FILE).exists()
    model = ModelSource(source).with_fields(trust_remote_code=trust_remote_code)
    rounding = Rounding(empty_module(model) if is_model else None, DTYPES[precision])
    size = 0
    shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors", *_NOT_THE_MODEL))
    for file in source.glob("*.safetensors"):
        try:
            tensors = rounding.stochastic_all(load_file(file))
            save_file(tensors, folder / file.name, {"format": "pt"})
        except SafetensorError as error:
            raise RunError(f"Cannot convert {file}: {error}") from error
        size += sum(tensor.nbytes for tensor in tensors.values())
    if is_model:
        _write_config(read_config(model), rounding.dtype, folder)
    if (folder / INDEX_FILE).exists():
        index = json.loads((folder / INDEX_FILE).read_bytes())
        index["metadata"]["total_size"] = size
        (folder / INDEX_FILE).write_text(json.dumps(index, indent=2, sort_keys=True))


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """At every instant `path` is the old folder, the new one, or absent."""
    partial, old = path.with_name(f".{path.name}.partial"), path.with_name(f".{path.name}.old")
    remove(partial)
    remove(old)
    try:
        with reported(path):
            partial.mkdir(parents=True)
            yield partial
            sync_tree(partial)
            if os.path.lexists(path):
                path.rename(old)
            partial.rename(path)
            sync(path.parent)
    finally:
        remove(partial)
    remove(old)


@contextmanager
def _shared_atomic_folder(path: Path, process_group: ProcessGroup) -> Iterator[SharedFolder]:
    """The leader's `atomic_folder`, for all ranks to fill."""
    with ExitStack() as stack:
        with process_group.together():
            partial = stack.enter_context(atomic_folder(path)) if process_group.leads else path
        yield SharedFolder(process_group.broadcast(partial), process_group, final_path=path)
        with process_group.together():
            stack.close()


def _has_lora(policy_model: PolicyModel) -> bool:
    return bool(getattr(policy_model.module, "peft_config", None))


def _read_own_rows(policy_model: PolicyModel, folder: Path) -> bool:
    """The files are mapped, so only this rank's rows are read. False unless they hold each trained weight as it is."""
    own, keys = policy_model.trainable(), file_keys(policy_model.module)
    if not own.keys() <= keys.keys():
        return False
    unread = {keys[name]: weight for name, weight in own.items()}
    for path in folder.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            for key in unread.keys() & file.keys():
                whole, weight = file.get_tensor(key), unread.pop(key)
                if whole.shape != weight.shape:
                    return False
                local(weight).copy_(whole[policy_model.process_group.rows(len(whole))] if whole.ndim else whole)
    return not unread


def _adapter_weights(policy_model: PolicyModel) -> dict[str, Tensor]:
    """The live weights, by the names that they have in the file."""
    from peft import get_peft_model_state_dict  # slow to import

    # peft is asked for names only. Given sharded weights, it would gather copies of them.
    weights = list(policy_model.trainable().items())
    indices = {name: torch.tensor(index) for index, (name, _) in enumerate(weights)}
    renamed = get_peft_model_state_dict(policy_model.module, indices, save_embedding_layers=False)
    return {PREFIX + name: weights[int(index)][1] for name, index in renamed.items()}


def _write_adapter(policy_model: PolicyModel, folder: SharedFolder) -> None:
    weights = _adapter_weights(policy_model)
    folder.write_files({_ADAPTER_FILE: list(weights)}, collector(weights, folder.process_group))
    with folder.writing():
        if folder.process_group.leads:
            policy_model.module.peft_config["default"].save_pretrained(folder.path)


def _write_adapter_for_peft(
    policy_model: PolicyModel, source: str, folder: SharedFolder, chat: TrainedChat | None
) -> None:
    """All that the run's model differs by from a whole model, which the adapter names as its base."""
    if (model := local_model(source)).base:
        write_joined(policy_model.module, model, folder)
    else:
        _write_adapter(policy_model, folder)
    with folder.writing():
        if folder.process_group.leads:
            _write_inputs(policy_model, source, folder.path, chat)


def _write_merged(source: str, adapter_path: Path, folder: SharedFolder, rounding: Rounding) -> Any:
    """Merges one file at a time into a fresh base on the CPU, since the live one may be shared with a sampler.

    Returns the config of the result.
    """
    model = local_model(source)
    with folder.process_group.together(), OwnRows(folder.process_group) as rows:
        base = read_module(model, rounding.dtype)
        adapter = GivenAdapter(model.with_fields(str(adapter_path), base=model.whole), base)
        adapter.prepare(base, rows)
    writer = WeightWriter(base, folder.process_group, rows.take)

    def merge(whole: Tensors) -> Tensors:
        for name in whole:
            weight = writer.tensors[name]
            weight.data = weight.new_zeros(()).expand(weight.shape)  # Frees it, once it is merged.
        return adapter.merged(whole, rounding)

    writer.write(folder, model, merge)
    return base.config


def _write_all_but_weights(
    policy_model: PolicyModel,
    config: Any,
    source: str,
    folder: SharedFolder,
    dtype: torch.dtype,
    chat: TrainedChat | None,
) -> None:
    module = policy_model.module
    with folder.writing():
        if not folder.process_group.leads:
            return
        config = copy.deepcopy(config)
        config.architectures = [type(module).__name__]
        _write_code(module, config, folder.path)
        _write_config(config, dtype, folder.path)
        _write_inputs(policy_model, source, folder.path, chat)


def _write_code(module: Any, config: Any, folder: Path) -> None:
    """The model's own code, if that is what was trained. The config then names no code that the folder lacks."""
    references = vars(config).pop("auto_map", None) or {}
    if not module.is_remote_code():
        return
    custom_object_save(module, folder, config=config)
    for auto_class, reference in references.items():
        own = str(reference).rpartition("--")[2]  # Without the repository that it came from.
        if (folder / f"{own.rpartition('.')[0]}.py").exists():
            config.auto_map.setdefault(auto_class, own)


def _write_inputs(policy_model: PolicyModel, source: str, folder: Path, chat: TrainedChat | None) -> None:
    """What turns messages into the model's inputs."""
    _write_chat(policy_model.module, source, folder, chat)
    if hasattr(policy_model.module.config, "vision_config"):  # It needs them even if only its text side was trained.
        for name in PROCESSOR_FILES:
            if (original := Path(folder_with(source, name), name)).is_file():
                shutil.copyfile(original, folder / name)
    if policy_model.vision:
        write_processor(policy_model.vision, source, folder, chat.template if chat else None)


def _write_chat(module: Any, source: str, folder: Path, chat: TrainedChat | None) -> None:
    """The tokenizer and the generation config, with the template and the end tokens that were trained."""
    chat = chat or TrainedChat()
    generation = copy.deepcopy(module.generation_config)
    own = generation.eos_token_id
    own_ends = [own] if isinstance(own, int) else list(own or ())
    if learned := sorted(chat.end_ids.difference(own_ends)):
        generation.eos_token_id = own_ends + learned
    # `save_pretrained` refuses sampling options that greedy decoding ignores, although many models ship them.
    generation.to_json_file(folder / "generation_config.json")
    tokenizer = read_tokenizer(source)
    tokenizer.chat_template = chat.template or tokenizer.chat_template or PLAIN_TEMPLATE
    tokenizer.eos_token = chat.end_token or tokenizer.eos_token
    if not tokenizer._auto_class:  # Its own code did not run, and is not saved.
        tokenizer.init_kwargs.pop("auto_map", None)
    tokenizer.save_pretrained(folder)


def _write_config(config: Any, dtype: torch.dtype, folder: Path) -> None:
    """transformers and vLLM load a model in the type that its config names."""
    config.dtype = dtype
    for name in config.sub_configs:
        if (sub_config := getattr(config, name, None)) is not None:
            sub_config.dtype = dtype
    config.save_pretrained(folder)
