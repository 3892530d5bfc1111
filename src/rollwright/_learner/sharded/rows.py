"""Lets transformers load a model, with all its renaming and fusing, while a rank keeps only its own rows."""

import os
from contextlib import ExitStack
from typing import Self

import torch
from torch import Tensor
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.utils.weak import WeakIdKeyDictionary

from rollwright._learner.team import Team

_ONE_AT_A_TIME = "HF_DEACTIVATE_ASYNC_LOAD"


class OwnRows(ExitStack):
    """While this is entered, each matrix that `from_pretrained` loads is cut, and left hollow in the model."""

    def __init__(self, team: Team) -> None:
        super().__init__()
        self._team = team
        self._rows = WeakIdKeyDictionary()

    def __enter__(self) -> Self:
        if self._team.size > 1:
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
        return weight.detach()[self._team.rows(len(weight))] if weight.ndim else weight

    def _cut(self, _module: torch.nn.Module, _name: str, weight: Tensor) -> None:
        # A weight without this mark was not in the files, and transformers is about to initialise it.
        if getattr(weight, "_is_hf_initialized", False) and weight.ndim > 1 and weight not in self._rows:
            self._rows[weight] = self.take(weight).clone()
            hollow(weight)


def hollow(weight: Tensor) -> None:
    """Leaves one number in a matrix's shape: its mean, since transformers ties only weights that are equal."""
    if weight.ndim > 1 and weight.is_floating_point():
        weight.data = weight.detach().mean().expand(weight.shape)
