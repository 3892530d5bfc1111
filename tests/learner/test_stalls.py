"""On a GPU, the host queues a whole pass without waiting. These are the operators that would make it wait."""

import traceback
from collections import Counter
from pathlib import Path

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import rollwright
from flat_reference import make_group, make_turn, train_episodes
from rollwright.algorithms.algorithm import Objective
from rollwright.learner.learner import Learner
from rollwright.model import flex, logprobs
from rollwright.model.loading import load_policy_model

READS = {"_local_scalar_dense", "nonzero", "masked_select", "equal", "bincount", "_unique2"}


class Stalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.places = Counter()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        name = function.overloadpacket.__name__
        by_mask = name in ("index", "index_put_") and any(x is not None and x.dtype == torch.bool for x in args[1])
        from_host = name == "lift_fresh" and args[0].ndim
        if name in READS or by_mask or from_host or function is torch.ops.aten.repeat_interleave.Tensor:
            ours = [frame for frame in traceback.extract_stack() if frame.filename.startswith(rollwright.__path__[0])]
            if ours[-1].name != "to_device":
                self.places[f"{Path(ours[-1].filename).name} {ours[-1].name}"] += 1
        return function(*args, **kwargs or {})


def no_kernel(query, key, value, *_):
    """Of the right shape, and with a gradient. The compiled kernel is one launch."""
    return query.flatten(0, 1) + key.mean() + value.mean(), None


@pytest.mark.parametrize("name", ["qwen3", "qwen2"])
def test_a_micro_batch_never_waits_for_the_device(tiny, monkeypatch, name):
    policy_model = load_policy_model(tiny(name), precision="bf16")
    policy_model.flex = True
    monkeypatch.setattr(flex, "_compiled", lambda: no_kernel)
    monkeypatch.setitem(logprobs.CHUNK_LOGITS, policy_model.device.type, 4 * policy_model.vocabulary)
    learner = Learner(policy_model, objective=Objective(entropy_bonus=0.1), micro_batch_tokens=20)
    learner.add(train_episodes(make_group([[make_turn([3] * 30, [token] * 12)] for token in (4, 5)], [0.0, 1.0])))
    with Stalls() as stalls:
        while learner.has_work:
            learner.work()
    assert not stalls.places
    with Stalls() as stalls:
        assert learner.finish_step(0.0).metrics["grad_norm"] > 0
    assert stalls.places["gradient.py read"] or stalls.places["gradient.py <dictcomp>"]
