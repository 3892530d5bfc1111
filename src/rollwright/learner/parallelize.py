"""Loads a model straight into FSDP2's shards, so that no rank holds more than its rows and one layer."""

import os
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Self, TypeVar

import torch
from torch import Tensor
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary
from transformers.modeling_layers import GradientCheckpointingLayer

from rollwright.learner.distributed import ProcessGroup
from rollwright.learner.forward import checkpoint_activations
from rollwright.model.compatibility import enable_tree_attention
from rollwright.model.loading import add_lora, default_device, read_policy_model
from rollwright.model.model import PolicyModel
from rollwright.model.vision import refuse_vision_model
from rollwright.types.errors import SettingsError

# Lets transformers load a model, with all its renaming and fusing, while a rank keeps only its own rows.


_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


class OwnRows(ExitStack):
    """While this is entered, each matrix that `from_pretrained` loads is cut, and left hollow in the model."""

    def __init__(self, process_group: ProcessGroup) -> None:
        super().__init__()
        self._process_group = process_group
        self._rows = WeakIdKeyDictionary()

    def __enter__(self) -> Self:
        if self._process_group.size > 1:
            self.enter_context(register_module_parameter_registration_hook(self._cut))
            if not os.environ.get(_ONE_AT_A_TIME):  # Its threads would read the whole model ahead of us.
                os.environ[_ONE_AT_A_TIME] = "1"
                self.callback(os.environ.pop, _ONE_AT_A_TIME)
        return self

    def take(self, weight: Tensor) -> Tensor:
        """This rank's rows of any tensor. Those of a hollow one can be taken once."""
        if weight in self._rows:
            rows: Tensor = self._rows.pop(weight)
            return rows
        return weight.detach()[self._process_group.rows(len(weight))] if weight.ndim else weight

    def _cut(self, _module: torch.nn.Module, _name: str, weight: Tensor) -> None:
        # A weight without this mark was not in the files, and transformers is about to initialise it.
        if getattr(weight, "_is_hf_initialized", False) and weight.ndim > 1 and weight not in self._rows:
            self._rows[weight] = self.take(weight).clone()
            hollow(weight)


def hollow(weight: Tensor) -> None:
    """Leaves one number in a matrix's shape: its mean, since transformers ties only weights that are equal."""
    if weight.ndim > 1 and weight.is_floating_point():
        weight.data = weight.detach().mean().expand(weight.shape)


# Loads a model straight into FSDP2's shards, so that no rank holds more than its rows and one layer.


Result = TypeVar("Result")


class _Root(torch.nn.Module):
    """FSDP gathers weights around a module's `forward`, but we call the body and the head by ourselves."""

    def __init__(self, module: torch.nn.Module) -> None:
        super().__init__()
        self.module = module

    def forward(self, work: Callable[[], Result]) -> Result:
        return work()


@dataclass(kw_only=True)
class ShardedNetwork(PolicyModel):
    process_group: ProcessGroup
    root: Any

    def gathered(self, work: Callable[[], Result]) -> Result:
        """Runs `work`, on all ranks, with the embedding and the head whole, and each layer while it is called."""
        result: Result = self.root(work)
        if not torch.is_grad_enabled():  # Else the backward pass does it.
            self.root.reshard()
        return result


def load_sharded(
    model: str,
    process_group: ProcessGroup,
    *,
    precision: str | None = None,
    lora: int | None = None,
    seed: int = 0,
    frozen: bool = False,
) -> ShardedNetwork:
    with process_group.together():
        refuse_vision_model(model, "a learner of several ranks cannot train one. Set the learner's `replicas` to 1.")
    with process_group.together(), OwnRows(process_group) as rows:
        hollow = read_policy_model(model, precision, narrow=bool(lora or frozen))
    hollow.module.requires_grad_(not frozen)
    if lora:
        add_lora(hollow.module, lora, seed)
    policy_model = shard(hollow, rows, process_group)
    if policy_model.dtype != torch.float32 and not (lora or frozen):
        checkpoint_activations(policy_model)  # Else autograd would keep autocast's copy of every layer.
    with torch.no_grad():
        policy_model.gathered(lambda: _try_tree_attention(policy_model))
    if len(set(process_group.gather(bool(policy_model.unshared_because)))) > 1:
        raise SettingsError(
            "Only some of the learner's ranks can run this model on a token tree. "
            "Give them the same kind of device and the same versions of torch and transformers."
        )
    return policy_model


def layers_of(module: torch.nn.Module) -> dict[str, torch.nn.Module]:
    """The outermost of the blocks that transformers marks, in either of its two ways, as belonging together."""
    unsplit = getattr(module, "_no_split_modules", None) or ()
    layers: dict[str, torch.nn.Module] = {}
    for name, part in module.named_modules():
        marked = isinstance(part, GradientCheckpointingLayer) or type(part).__name__.removeprefix("FSDP") in unsplit
        if marked and name.rpartition(".")[2].isdigit() and not name.startswith(tuple(f"{at}." for at in layers)):
            layers[name] = part
    return layers


def shard(policy_model: PolicyModel, rows: OwnRows, process_group: ProcessGroup) -> ShardedNetwork:
    mesh = init_device_mesh(default_device().type, (process_group.size,))
    root, layers = _Root(policy_model.module), layers_of(policy_model.module)
    if not layers:
        raise SettingsError(
            f"{type(policy_model.module).__name__} marks no layers, so it cannot be sharded. "
            "Set the learner's `replicas` to 1."
        )
    for part in (*layers.values(), root):
        for weight in part.parameters():
            if not hasattr(weight, "to_local"):
                # FSDP takes a whole weight and keeps this rank's rows, so the others can be anything.
                own = rows.take(weight)
                weight.data = own.new_empty(weight.shape)
                weight.data[process_group.rows(len(weight))] = own
        unit: Any = fully_shard(part, mesh=mesh)
        # The learner divides once, by the step's tokens. A mean over ranks would be wrong.
        unit.set_gradient_divide_factor(1.0)
        unit.set_force_sum_reduction_for_comms(True)
        if hasattr(unit, "set_reduce_scatter_unused_params"):  # An expert may get tokens on some ranks only.
            unit.set_reduce_scatter_unused_params(True)
    return ShardedNetwork(
        policy_model.module, policy_model.vocabulary, policy_model.dtype, process_group=process_group, root=root
    )


def _try_tree_attention(policy_model: PolicyModel) -> None:
    enable_tree_attention(policy_model)
    if policy_model.unshared_because:
        # A trial that failed inside a layer left it gathered. A pass that succeeds gives it back.
        with policy_model.autocast():
            policy_model.module.base_model(
                input_ids=torch.tensor([[0, 0]], device=policy_model.device), use_cache=False
            )
