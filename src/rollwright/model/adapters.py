"""A LoRA adapter that is given as `model`: reading it, and merging it into its base.

peft loads the adapter into a skeleton of the base, whose weights take no memory. Each module that it changes is then
lent the real weights and merged by itself, so a rank never holds more than its rows and one module.
"""

import re
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor

from rollwright.model.architectures import on_meta_device, path_of, whole_name
from rollwright.model.files import first_line, read_config
from rollwright.model.lora import new_lora_config
from rollwright.model.parallelize import OwnRows
from rollwright.model.weight_files import Rounding, Tensors
from rollwright.types.errors import SettingsError
from rollwright.utils.hub import ADAPTER_CONFIG, ADAPTER_FILES
from rollwright.utils.model_source import ModelSource, run_manifest

PREFIX = "base_model.model."
"""Of each key in an adapter's file."""
# Others, such as "pissa", change the base as the adapter is loaded.
_PLAIN_INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")
_WRAPPED_KEY = re.compile(r"\.(modules_to_save|original_module)\.")
_UNMERGEABLE = ("alora_invocation_tokens", "arrow_config", "layer_replication", "megatron_config", "use_qalora")


@dataclass(frozen=True)
class ModuleChange:
    """What an adapter does to one module of its base."""

    twin: Any
    """That module in the skeleton."""
    layers: list[Any]
    """peft's layers around it, from the inside out."""
    replaced: Tensors
    """The weights that the adapter holds whole, by their names in the module."""


class GivenAdapter:
    def __init__(self, source: ModelSource, module: Any) -> None:
        """`source` is on this machine. Of `module`, its base, only the names are read."""
        self._source = source
        try:
            config, tensors = _read_adapter(source, module)
            skeleton = base_skeleton(source, module, tensors)
            self._vocabulary = len(skeleton.get_input_embeddings().weight)
            changes = _load_into(skeleton, config, tensors)
        except SettingsError:
            raise
        except (OSError, ValueError, KeyError, TypeError, RuntimeError, SafetensorError) as error:
            cause = " ".join(str(error).split())[:300]
            raise SettingsError(
                f"Cannot load the adapter {source!r} onto its base {source.whole!r}. Check that it was trained on "
                f"that model, and that its files are whole. The cause: {cause}"
            ) from error
        self.changes = {whole_name(module, path): change for path, change in changes.items()}
        self._embedding = path_of(module, module.get_input_embeddings())
        self._head = path_of(module, module.get_output_embeddings())

    def prepare(self, module: Any, rows: OwnRows) -> None:
        """Gives the base the adapter's vocabulary and, unless they stay equal, parts the head from the embedding."""
        embedding, head = module.get_input_embeddings(), module.get_output_embeddings()
        ends = [self.changes.get(path) for path in (self._embedding, self._head)]
        new = [change.replaced.get("weight") if change else None for change in ends]
        if self._vocabulary != len(embedding.weight):
            if any(weight is None for weight in new):
                raise SettingsError(
                    f"The adapter {self._source!r} changes the size of the vocabulary, but holds only one of the "
                    "embedding and the head. Save it with `save_embedding_layers=True`."
                )
            module.config.get_text_config().vocab_size = self._vocabulary
            embedding.num_embeddings = head.out_features = self._vocabulary
        if head.weight is not embedding.weight or not any(ends):
            return
        has_layers = any(change.layers for change in ends if change)
        if new[0] is not None and new[1] is not None and not has_layers and new[0].equal(new[1]):
            return
        with rows.opened([embedding.weight]):
            own: Any = torch.nn.Parameter(embedding.weight.detach().clone())
            own._is_hf_initialized = True  # So that `rows` cuts it.
            head.weight = own
        module.config.tie_word_embeddings = module.config.get_text_config().tie_word_embeddings = False

    @torch.no_grad()
    def merge_into(self, module: Any, rounding: Rounding, rows: OwnRows) -> None:
        self.prepare(module, rows)
        seen: set[Tensor] = set()
        for path in self.changes:
            own = {f"{path}.{name}": tensor for name, tensor in _own_tensors(module.get_submodule(path)).items()}
            own = {name: tensor for name, tensor in own.items() if tensor not in seen}  # A tied head is done once.
            seen.update(own.values())
            with rows.opened(list(own.values())):
                for name, merged in self.merged(dict(own), rounding).items():
                    own[name].data = merged.to(own[name].dtype)

    @torch.no_grad()
    def merged(self, tensors: Tensors, rounding: Rounding) -> Tensors:
        """Takes out of `tensors` those of some whole modules of the base, and returns them merged and rounded.

        The sum is in fp32, and is rounded stochastically: a small update is less than half the spacing of 16 bits.
        """
        by_module: dict[str, Tensors] = {}
        for name in list(tensors):
            path, _, own_name = name.rpartition(".")
            by_module.setdefault(path, {})[own_name] = tensors.pop(name)
        result: Tensors = {}
        for path in list(by_module):
            names = {name: f"{path}.{name}".lstrip(".") for name in by_module[path]}
            weights = {name: rounding.as_loaded(names[name], weight) for name, weight in by_module.pop(path).items()}
            if change := self.changes.get(path):
                weights = _merged_module(change, weights)
            result |= {names[name]: rounding.stochastic(names[name], weight) for name, weight in weights.items()}
        return result


def _merged_module(change: ModuleChange, base: Tensors) -> Tensors:
    weights = {name: change.replaced.get(name, weight) for name, weight in base.items()}
    lent = [name for name, _ in change.twin.named_parameters(recurse=False) if name in weights]
    for name in lent:
        setattr(change.twin, name, torch.nn.Parameter(weights[name].to(torch.float32, copy=True)))
    for layer in change.layers:
        layer.merge()
    for name in lent:
        weights[name] = getattr(change.twin, name).detach()
        setattr(change.twin, name, torch.nn.Parameter(_placeholder(weights[name])))
    return weights


def _read_adapter(source: ModelSource, module: Any) -> tuple[Any, Tensors]:
    from peft import LoraConfig, load_peft_weights  # slow to import

    if not Path(source, ADAPTER_CONFIG).exists():
        from rollwright.model.distributed_checkpoint import distributed_weights  # slow to import

        config = new_lora_config(module, run_manifest(Path(source))[1]["settings"]["lora"])
        config.target_modules = "all-linear"
        return config, {PREFIX + name.replace(".default.", "."): each for name, each in distributed_weights(source)}
    config = LoraConfig.from_pretrained(source)
    options = [name for name in _UNMERGEABLE if getattr(config, name, None)]
    if config.init_lora_weights not in _PLAIN_INITIALISATIONS:
        options.append(f"init_lora_weights = {config.init_lora_weights!r}")
    if options:
        raise SettingsError(
            f"The adapter {source!r} uses {options[0]}, which is not supported. Merge it into its base with peft, if "
            "peft can, and set `model` to the result."
        )
    if not any(Path(source, name).is_file() for name in ADAPTER_FILES):  # peft would look for it on the Hub.
        raise OSError(f"it has no {ADAPTER_FILES[0]}")
    try:
        return config, load_peft_weights(source, device="cpu")
    except Exception as error:  # Each library that reads a damaged file raises something else.
        raise OSError(first_line(error)) from error


def base_skeleton(source: ModelSource, module: Any, adapter: Tensors) -> Any:
    """The model that an adapter's tensors were trained on, with a placeholder for each weight.

    That may be the text model of a multimodal base, and may have had tokens added.
    """
    config, names = read_config(source), [key.removeprefix(PREFIX) for key in adapter]
    if config.model_type != module.config.model_type or any(whole_name(module, name) != name for name in names):
        config = config.get_text_config()
    skeleton = on_meta_device(config, source.whole)
    embedding = re.escape(PREFIX + path_of(skeleton, skeleton.get_input_embeddings()))
    for key, tensor in adapter.items():
        is_embedding = re.fullmatch(rf"{embedding}(\.token_adapter)?(\.base_layer)?\.weight", key)
        if is_embedding and len(tensor) != len(skeleton.get_input_embeddings().weight):
            config.get_text_config().vocab_size = len(tensor)
            skeleton = on_meta_device(config, source.whole)
    placeholders: dict[Tensor, Tensor] = {}  # Tied weights stay tied.
    for part in skeleton.modules():
        for name, tensor in _own_tensors(part).items():
            blank = _placeholder(tensor)
            if isinstance(tensor, torch.nn.Parameter):
                blank = torch.nn.Parameter(blank, requires_grad=False)
            setattr(part, name, placeholders.setdefault(tensor, blank))
    return skeleton


def _placeholder(like: Tensor) -> Tensor:
    """One NaN, which tells it from a weight that was loaded."""
    return torch.tensor(torch.nan).expand(like.shape)


def _is_placeholder(tensor: Tensor) -> bool:
    return not tensor.numel() or bool(tensor[(0,) * tensor.ndim].isnan())


def _own_tensors(part: torch.nn.Module) -> Tensors:
    return dict(part.named_parameters(recurse=False)) | dict(part.named_buffers(recurse=False))


def with_lora_layers(skeleton: Any, config: Any) -> Any:
    """peft's model around a skeleton. Its new weights are on the meta device."""
    from peft import get_peft_model  # slow to import

    # peft warns of tied weights and of a base that has moved, both of which we see to.
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        return get_peft_model(skeleton, config, low_cpu_mem_usage=True)


def _load_into(skeleton: Any, config: Any, tensors: Tensors) -> dict[str, ModuleChange]:
    from peft import set_peft_model_state_dict  # slow to import
    from peft.tuners.tuners_utils import BaseTunerLayer
    from peft.utils import ModulesToSaveWrapper

    config.task_type = None
    twins = dict(skeleton.named_modules())
    # With its embeddings, peft saves the insides of a module that it holds whole. It loads them from another key.
    used = {key: tensor for key, tensor in tensors.items() if not _WRAPPED_KEY.search(key)}
    wide = {key: tensor.float() if tensor.is_floating_point() else tensor for key, tensor in used.items()}
    if broken := [key for key, tensor in wide.items() if not tensor.isfinite().all()]:
        raise ValueError(f"{broken[0]} is not finite")
    adapted = with_lora_layers(skeleton, config)
    report: Any = set_peft_model_state_dict(adapted, wide, low_cpu_mem_usage=True)
    if report.unexpected_keys:
        raise ValueError(f"the base has no place for {report.unexpected_keys[0]}")
    if missing := [name for name, weight in adapted.named_parameters() if weight.is_meta]:
        raise ValueError(f"its file lacks {missing[0]}")
    layers: dict[torch.nn.Module, list[Any]] = {}
    copies: dict[torch.nn.Module, torch.nn.Module] = {}
    for part in adapted.modules():
        if isinstance(part, BaseTunerLayer):
            _check_variant(part)
            layers.setdefault(part.get_base_layer(), []).insert(0, part)
        elif isinstance(part, ModulesToSaveWrapper):
            saved = dict(part.modules_to_save["default"].named_modules())
            copies |= {original: saved[name] for name, original in part.original_module.named_modules()}
    changes = {}
    for path, twin in twins.items():
        loaded = _own_tensors(copies.get(twin, twin))
        replaced = {name: tensor.detach() for name, tensor in loaded.items() if not _is_placeholder(tensor)}
        if replaced or twin in layers:
            changes[path] = ModuleChange(twin, layers.get(twin, []), replaced)
    return changes


def _check_variant(layer: Any) -> None:
    """A rank has only its own rows of a weight, and DoRA's norm is over a row only in a linear layer."""
    for variant in getattr(layer, "lora_variant", {}).values():
        name, base = type(variant).__name__, type(layer.get_base_layer()).__name__
        if name != "DoraLinearVariant" or not isinstance(layer.get_base_layer(), torch.nn.Linear):
            raise ValueError(f"{name} on {base} layers is not supported. Merge it into its base with peft")
