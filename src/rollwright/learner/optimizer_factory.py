"""Makes the torch optimizer that the settings name: which weights decay, and which Muon orthogonalises."""

import re
from collections.abc import Mapping
from contextlib import nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from rollwright.config.optimizer import OptimizerSettings
from rollwright.config.settings import Settings
from rollwright.orchestrator.learner_sync import LrSchedule

_ADAMW_DEFAULTS: dict[str, Any] = {"betas": (0.9, 0.95), "weight_decay": 0.0, "fused": True}
# This scales an update to about the size of AdamW's, so that one `lr` and one `weight_decay` suit both.
_MUON_DEFAULTS = {"adjust_lr_fn": "match_rms_adamw"}
# With the weights of `LayerNorm`, these are what transformers' Trainer does not decay.
_BIAS_OR_NORM = re.compile(r"bias|layernorm|rmsnorm|(^|[._])norm($|\.)")
_SLOW_SIDE = 128
_NO_MATRICES = (torch.nn.Embedding, torch.nn.Conv1d)


@dataclass(frozen=True, kw_only=True)
class OptimizerFactory:
    settings: OptimizerSettings = field(default_factory=OptimizerSettings)
    lr: float = 1e-6
    """What the optimizer is made with. Each group's rate then follows the schedule in proportion."""
    undecayed: frozenset[str] = frozenset()
    matrices: frozenset[str] = frozenset()
    """The weights that Muon updates."""

    @classmethod
    def of(cls, settings: Settings, module: Any) -> "OptimizerFactory":
        optimizer, exempt = settings.optimizer, _biases_and_norms(module)
        return cls(
            settings=optimizer,
            lr=LrSchedule.of(settings, 1).peak or cls.lr,
            undecayed=frozenset() if optimizer.decay_all else exempt,
            matrices=_hidden_matrices(module) - exempt if optimizer.name == "muon" else frozenset(),
        )

    def needs_whole(self, name: str, weight: Tensor) -> bool:
        """Whether an update of some rows may depend on the others. A row of stacked experts is a whole matrix."""
        return self.settings.is_own or (name in self.matrices and weight.ndim == 2)

    def make(self, weights: Mapping[str, Tensor]) -> torch.optim.Optimizer:
        settings, groups = self.settings, self._groups(weights)
        if own := settings.load_own():
            optimizer = own(groups, lr=self.lr, **settings.options, **settings.args)
            if not isinstance(optimizer, torch.optim.Optimizer):
                raise TypeError(f"It must return a torch.optim.Optimizer, but returned {type(optimizer).__name__}.")
            return optimizer
        options = _ADAMW_DEFAULTS | settings.options
        if settings.name == "muon":
            return MuonWithAdamW(groups, _MUON_DEFAULTS | settings.args, lr=self.lr, **options)
        return torch.optim.AdamW(groups, lr=self.lr, **options | settings.args)

    def _groups(self, weights: Mapping[str, Tensor]) -> list[dict[str, Any]]:
        others = [name for name in weights if name not in self.matrices]
        kinds: list[tuple[list[str], dict[str, Any]]] = [
            ([name for name in weights if name in self.matrices], {"muon": True}),
            ([name for name in others if name not in self.undecayed], {}),
            ([name for name in others if name in self.undecayed], {"weight_decay": 0.0}),
        ]
        return [
            {"params": [weights[name] for name in names], "param_names": names, **options}
            for names, options in kinds
            if names
        ]


class MuonWithAdamW(torch.optim.AdamW):
    """torch's Muon for the groups that are marked `muon`, and AdamW for the others, with one state."""

    def __init__(self, groups: list[dict[str, Any]], muon_options: dict[str, Any], **options: Any) -> None:
        super().__init__(groups, **options)
        self._muon_options = muon_options

    @torch.no_grad()
    def step(self, closure: Any = None) -> Any:
        for group in self.param_groups:
            for weight in group["params"] if group.get("muon") else ():
                if weight.grad is not None:
                    self._orthogonal_step(weight, group)
                    weight.grad = None  # So that AdamW passes it over.
        return super().step(closure)

    def _orthogonal_step(self, weight: Tensor, group: dict[str, Any]) -> None:
        """torch takes only matrices, so it is given views of those that experts stack [experts, rows, columns]."""
        assert weight.grad is not None
        state = self.state[weight]
        if not state:
            state["momentum_buffer"] = torch.zeros_like(weight)
        matrices, gradients, buffers = (
            tensor.unbind() if tensor.ndim == 3 else [tensor]
            for tensor in (weight.detach(), weight.grad, state["momentum_buffer"])
        )
        if not matrices:  # This rank has none of the experts.
            return
        muon = torch.optim.Muon(matrices, lr=group["lr"], weight_decay=group["weight_decay"], **self._muon_options)
        for matrix, gradient, buffer in zip(matrices, gradients, buffers, strict=True):
            matrix.grad = gradient
            muon.state[matrix]["momentum_buffer"] = buffer
        is_slow = weight.device.type == "cpu" and min(weight.shape[-2:]) >= _SLOW_SIDE
        with _ProductsInFp32() if is_slow else nullcontext():
            muon.step()


class _ProductsInFp32(TorchFunctionMode):
    """Most CPUs multiply bf16 matrices tens of times slower than fp32 ones. Either way, fp32 sums are rounded once."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (torch.addmm, Tensor.matmul, Tensor.__matmul__):
            return func(*(each.float() for each in args), **kwargs or {}).to(args[0].dtype)
        return func(*args, **kwargs or {})


def _biases_and_norms(module: Any) -> frozenset[str]:
    return frozenset(
        name
        for name, _ in module.named_parameters()
        if _BIAS_OR_NORM.search(name.lower()) or isinstance(_holder(module, name), torch.nn.LayerNorm)
    )


def _hidden_matrices(module: Any) -> frozenset[str]:
    """The weights that multiply hidden states, alone or stacked. Not the head, nor tables such as Mamba's `A_log`."""
    head, names = module.get_output_embeddings().weight, set()
    for name, weight in module.named_parameters():
        is_matrix = weight.ndim == 3 or (weight.ndim == 2 and name.endswith(".weight"))
        is_hidden = weight is not head and not isinstance(_holder(module, name), _NO_MATRICES)
        if is_matrix and is_hidden and min(weight.shape) > 1:
            names.add(name)
    return frozenset(names)


def _holder(module: Any, weight_name: str) -> Any:
    return module.get_submodule(weight_name.rpartition(".")[0])
