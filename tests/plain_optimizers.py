"""The oracles for `optimizer`: torch's optimizers on a plain model, and some that a user might write."""

import torch
from transformers import Trainer

TRL = {"betas": [0.9, 0.999]}
VERL = {"betas": [0.9, 0.999], "weight_decay": 0.01, "decay_all": True}


def trained_weights(model):
    return {name: weight for name, weight in model.named_parameters() if weight.requires_grad}


def trainer_groups(model, names=None):
    """As transformers' Trainer splits the weights."""
    weights, decayed = trained_weights(model), Trainer.get_decay_parameter_names(None, model)
    names = weights if names is None else names
    groups = [
        {"params": [weights[name] for name in names if name in decayed]},
        {"params": [weights[name] for name in names if name not in decayed], "weight_decay": 0.0},
    ]
    return [group for group in groups if group["params"]]


class PlainMuon:
    """torch's Muon on a copy of each matrix of the layers, expert by expert, beside torch's AdamW."""

    def __init__(self, model, lr, weight_decay=0.0, **options):
        weights = trained_weights(model)
        hidden = [
            name
            for name, weight in weights.items()
            if (".layers." in name or ".h." in name)
            and weight.ndim > 1
            and not any(word in name for word in ("bias", "conv1d", "A_log"))
        ]
        self._copies = [
            (weights[name], [matrix.clone() for matrix in _matrices(weights[name].detach())]) for name in hidden
        ]
        matrices = [matrix for _, copies in self._copies for matrix in copies]
        self._all = [torch.optim.Muon(matrices, lr, weight_decay, adjust_lr_fn="match_rms_adamw", **options)]
        if others := trainer_groups(model, [name for name in weights if name not in hidden]):
            self._all.append(torch.optim.AdamW(others, lr, (0.9, 0.95), weight_decay=weight_decay, fused=True))

    @torch.no_grad()
    def step(self):
        for weight, copies in self._copies:
            for matrix, gradient in zip(copies, _matrices(weight.grad), strict=True):
                matrix.grad = gradient
        for optimizer in self._all:
            optimizer.step()
        for weight, copies in self._copies:
            weight.copy_(torch.stack(copies).view(weight.shape))


def _matrices(tensor):
    return tensor.reshape(-1, *tensor.shape[-2:])


class Averaging(torch.optim.Optimizer):
    """Its state is nested, has plain values and a table that all weights share, and it assigns to `.data`."""

    def __init__(self, params, lr, window=2):
        super().__init__(params, {"lr": lr, "window": window})
        self._table = torch.tensor([0.5, 2.0])

    def step(self):
        for group in self.param_groups:
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                state = self.state[weight]
                if not state:
                    state.update(count=0, recent=[], least=(float("inf"), None), table=self._table)
                state["count"] += 1
                state["recent"] = [*state["recent"], weight.grad.clone()][-group["window"] :]
                mean = torch.stack(state["recent"]).mean(0) * state["table"][state["count"] % 2].item()
                weight.data = weight.data - group["lr"] * mean / (mean.norm() + 1e-9) / min(state["least"][0], 1)


class Counting(torch.optim.Optimizer):
    """It counts steps in its groups and in an attribute."""

    def __init__(self, params, lr):
        super().__init__(params, {"lr": lr, "count": 0})
        self.steps = 0

    def step(self):
        self.steps += 1
        for group in self.param_groups:
            group["count"] += 1
            for weight in (weight for weight in group["params"] if weight.grad is not None):
                weight.data -= group["lr"] * weight.grad / (group["count"] + self.steps)


def randomise_gradients(weights, seed):
    """The same values for weights of the same names, whether they are whole or cut over ranks."""
    generator = torch.Generator().manual_seed(seed)
    for name in sorted(weights):
        weight = weights[name]
        gradient = torch.randn(weight.shape, generator=generator)
        if hasattr(weight, "to_local"):
            from torch.distributed.tensor import distribute_tensor

            gradient = distribute_tensor(gradient, weight.device_mesh, weight.placements, src_data_rank=None)
        weight.grad = gradient.to(weight.device)
