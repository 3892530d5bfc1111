"""Lays a model out over a mesh of devices, one for each rank. A mesh of one device needs no process group.

On several ranks, FSDP2 cuts every weight by rows. A model is loaded straight into those shards, so no rank ever holds
more than its rows and one layer.

Invariant: all ranks call the functions that talk to the others in the same order.
"""

import copy
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass
from functools import partial
from typing import Any, Self, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwright.model.plan import current, running
from rollwright.types.errors import RunError, SettingsError

T = TypeVar("T")

_LOAD_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


@dataclass(frozen=True)
class ProcessGroup:
    """The ranks that share a model. With one rank, no method calls torch.distributed."""

    rank: int = 0
    size: int = 1
    group: Any = None
    """torch's, if it is not the default one."""

    @property
    def leads(self) -> bool:
        return self.rank == 0

    def rows(self, length: int) -> slice:
        """This rank's rows, as FSDP cuts a weight: the last ranks may get fewer, or none."""
        each = -(-length // self.size)
        return slice(self.rank * each, (self.rank + 1) * each)

    def gather(self, value: T) -> list[T]:
        values = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, group=self.group)
        return values

    def broadcast(self, value: T) -> T:
        """The leader's value."""
        values = [value]
        if self.size > 1:
            dist.broadcast_object_list(values, group=self.group)
        return values[0]

    def sum(self, numbers: Sequence[Any]) -> list[Any]:
        return [sum(column) for column in zip(*self.gather(numbers), strict=True)]

    def collect(self, rows: Tensor, length: int, owner: int) -> Tensor | None:
        """Joins each rank's rows into a tensor of `length` rows, which only `owner` gets."""
        if self.size == 1:
            return rows
        padded = rows.new_zeros(-(-length // self.size), *rows.shape[1:])
        padded[: len(rows)] = rows
        whole = padded.new_empty(self.size, *padded.shape) if self.rank == owner else None
        parts = None if whole is None else list(whole.view(torch.uint8))
        dist.gather(padded.view(torch.uint8), parts, owner, group=self.group)
        return None if whole is None else whole.flatten(0, 1)[:length]

    def spread(self, whole: Tensor | None, rows: Tensor, length: int, owner: int) -> None:
        """The reverse of `collect`, on several ranks: fills each one's `rows` from the tensor that `owner` has."""
        padded, parts = rows.new_empty(-(-length // self.size), *rows.shape[1:]), None
        if whole is not None:
            missing = self.size * len(padded) - length
            filled = torch.cat([whole, whole.new_zeros(missing, *whole.shape[1:])]) if missing else whole.contiguous()
            parts = list(filled.split(len(padded)))
        dist.scatter(padded, parts, owner, group=self.group)
        rows.copy_(padded[: len(rows)])

    def owners(self, tensors: Mapping[str, Tensor]) -> dict[str, int]:
        """A rank for each tensor, which depends only on their sizes. The largest go first, to the emptiest rank."""
        loads = [0] * self.size
        owner_of = {}
        for name in sorted(tensors, key=lambda name: -tensors[name].numel()):
            owner_of[name] = loads.index(min(loads))
            loads[owner_of[name]] += tensors[name].numel()
        return owner_of

    @contextmanager
    def together(self) -> Iterator[None]:
        """Ends when all ranks are through. If one has an error for the user, all raise it.

        A rank that raised alone would look to the others like a crash. The block must not talk to other ranks.
        """
        try:
            yield
        except (RunError, SettingsError) as error:
            self.gather(type(error)(str(error)))
            raise
        failures: list[Exception | None] = self.gather(None)
        for failure in filter(None, failures):
            raise failure


ONE_PROCESS = ProcessGroup()


def local(tensor: Tensor) -> Tensor:
    """This rank's rows of a sharded tensor, or all of a plain one. Writing to them changes the tensor."""
    detached: Any = tensor.detach()
    rows: Tensor = detached.to_local() if hasattr(detached, "to_local") else detached
    return rows


class OwnRows(ExitStack):
    """Lets transformers load a model, with all its renaming and fusing, while a rank keeps only its own rows.

    While this is entered, each matrix that `from_pretrained` loads is cut, and a placeholder is left in the model.
    """

    def __init__(self, process_group: ProcessGroup) -> None:
        super().__init__()
        self._process_group = process_group
        self._rows = WeakIdKeyDictionary()

    def __enter__(self) -> Self:
        if self._process_group.size > 1:
            self.enter_context(register_module_parameter_registration_hook(self._cut))
            if not os.environ.get(_LOAD_ONE_AT_A_TIME):  # transformers' threads would read the whole model ahead.
                os.environ[_LOAD_ONE_AT_A_TIME] = "1"
                self.callback(os.environ.pop, _LOAD_ONE_AT_A_TIME)
        return self

    def take(self, weight: Tensor) -> Tensor:
        """This rank's rows of any tensor. Those of a matrix that was cut can be taken once."""
        if weight in self._rows:
            rows: Tensor = self._rows.pop(weight)
            return rows
        return weight.detach()[self._process_group.rows(len(weight))] if weight.ndim else weight

    @contextmanager
    def opened(self, weights: Sequence[Tensor]) -> Iterator[None]:
        """Lets loaded weights be changed. In the block they are whole, but only this rank's rows are right."""
        were_cut = [weight for weight in weights if weight in self._rows]
        for weight in were_cut:
            weight.data = weight.new_ones(weight.shape)
            weight.data[self._process_group.rows(len(weight))] = self._rows.pop(weight)
        yield
        for weight in were_cut:
            self._cut(None, "", weight)

    def _cut(self, _module: torch.nn.Module | None, _name: str, weight: Tensor) -> None:
        # A weight without this mark was not in the files, and transformers is about to initialise it.
        if getattr(weight, "_is_hf_initialized", False) and weight.ndim > 1 and weight not in self._rows:
            self._rows[weight] = self.take(weight).clone()
            if weight.is_floating_point():
                # The placeholder repeats the matrix's mean, since transformers ties only weights that are equal.
                weight.data = weight.detach().mean().expand(weight.shape)


class _Root(torch.nn.Module):
    """FSDP gathers weights around a module's `forward`, but we call the body and the head by ourselves."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], T]) -> T:
        return work()


def parallelize(
    module: Any, rows: OwnRows, process_group: ProcessGroup, device: torch.device, *, activation_checkpointing: bool
) -> torch.nn.Module | None:
    """Puts a model that was loaded under `rows` on the mesh. Returns FSDP's root, if there are several ranks."""
    if activation_checkpointing:
        checkpoint_activations(module)
    if process_group.size > 1:
        return _shard(module, rows, process_group, device)
    # The weights stay plain tensors, which a sampler in the same process can share.
    module.to(device)
    embedding = module.get_input_embeddings()
    if device.type == "cpu" and embedding.weight is module.get_output_embeddings().weight:
        embedding.sparse = True  # Its few rows then go straight into the head's gradient, which is dense.
    return None


def call_layer(layer: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(layer).forward(layer, *args, **kwargs)


@dataclass(eq=False)
class LayerForward:
    """Takes the place of a layer's `forward`, inside FSDP's hooks: checkpointing, around the plain or compiled code."""

    layer: torch.nn.Module
    checkpointed: bool = False
    run: Callable[..., Any] = call_layer

    @classmethod
    def of(cls, layer: torch.nn.Module) -> "LayerForward":
        forward = layer.forward if isinstance(layer.forward, cls) else cls(layer)
        layer.forward = forward
        return forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = partial(self.run, self.layer)
        if self.checkpointed and torch.is_grad_enabled():
            return checkpoint(run, *args, use_reentrant=False, context_fn=_same_plan_again, **kwargs)
        return run(*args, **kwargs)


def checkpoint_activations(module: torch.nn.Module) -> bool:
    """False if that changes nothing.

    transformers' own switch works only in training mode, which would turn dropout on too.
    """
    layers = [layer for layer in module.modules() if isinstance(layer, GradientCheckpointingLayer)]
    plain = [forward for forward in map(LayerForward.of, layers) if not forward.checkpointed]
    for forward in plain:
        forward.checkpointed = True
    return bool(plain)


def _same_plan_again() -> tuple[Any, Any]:
    """Contexts for a layer's forward pass and for its repetition, which must find the plan where it was."""
    return nullcontext(), running(copy.copy(current()))


def keep_activations(module: torch.nn.Module) -> bool:
    """Gives each layer its own `forward` back. False if none was checkpointed."""
    forwards = [layer.forward for layer in module.modules() if isinstance(layer.forward, LayerForward)]
    for forward in forwards:
        del forward.layer.forward
    return any(forward.checkpointed for forward in forwards)


def layers_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The outermost of the blocks that transformers marks, in either of its two ways, as belonging together."""
    unsplit = getattr(module, "_no_split_modules", None) or ()
    layers: dict[str, torch.nn.Module] = {}
    for name, block in module.named_modules():
        marked = isinstance(block, GradientCheckpointingLayer) or type(block).__name__.removeprefix("FSDP") in unsplit
        numbered = name.rpartition(".")[2].isdigit()
        if marked and numbered and not any(name.startswith(f"{outer}.") for outer in layers):
            layers[name] = block
    return layers


def _shard(module: Any, rows: OwnRows, process_group: ProcessGroup, device: torch.device) -> torch.nn.Module:
    from torch.distributed.device_mesh import init_device_mesh  # slow to import
    from torch.distributed.fsdp import fully_shard

    mesh = init_device_mesh(device.type, (process_group.size,))
    root, layers = _Root(module), layers_of(module)
    if not layers:
        raise SettingsError(
            f"{type(module).__name__} marks no layers, so it cannot be sharded. Set the learner's `replicas` to 1."
        )
    for block in (*layers.values(), root):
        for weight in block.parameters():
            if not hasattr(weight, "to_local"):
                # FSDP takes a whole weight and keeps this rank's rows, so the others can be anything.
                own = rows.take(weight)
                weight.data = own.new_empty(weight.shape)
                weight.data[process_group.rows(len(weight))] = own
        unit: Any = fully_shard(block, mesh=mesh)
        # The learner divides once, by the step's tokens. A mean over ranks would be wrong.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if hasattr(unit, "set_reduce_scatter_unused_params"):  # An expert may get tokens on some ranks only.
            unit.set_reduce_scatter_unused_params(True)
    return root
