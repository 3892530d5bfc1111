"""Carries the objective to the learner's processes, which may be on machines that lack the user's files."""

import inspect
import pickle
import sys
from contextlib import ExitStack
from importlib.metadata import packages_distributions

import cloudpickle

from rollwright._algorithms.objective import Objective
from rollwright._records.errors import SettingsError
from rollwright._runtime.workers import pickling


def pack_objective(objective: Objective) -> bytes:
    names = {getattr(part.code, "func", part.code).__module__ or "" for part in (objective.loss, *objective.weights)}
    own = [sys.modules.get(name) for name in names if not name.startswith("rollwright.")]
    with ExitStack() as stack:
        for module in filter(inspect.ismodule, own):
            name = module.__name__
            if (
                name not in cloudpickle.list_registry_pickle_by_value()
                and name.split(".")[0] not in packages_distributions()
            ):
                cloudpickle.register_pickle_by_value(module)
                stack.callback(cloudpickle.unregister_pickle_by_value, module)
        try:
            packed = pickling.dumps(objective)
        except Exception as error:
            raise SettingsError(
                f"`loss` and `loss_weights` run in the learner's process, but cannot be sent there: {error}. "
                "Let them use no open file, lock or connection from outside their own bodies."
            ) from None
    return packed


def unpack_objective(packed: bytes | None) -> Objective:
    try:
        objective: Objective = pickle.loads(packed) if packed else Objective()
    except ImportError as error:
        raise SettingsError(
            f"The learner cannot load `loss` or `loss_weights`: {error}. Keep their code in one file, or install "
            "what they import where the learner runs."
        ) from None
    return objective
