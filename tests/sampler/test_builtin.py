import pytest
import torch

from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.sampler.builtin import open_builtin
from rollwright.sampler.engine import Sampler
from rollwright.types.errors import RunError
from sampler.contract import FULL_AND_LORA, in_loop
from sampler.support import ask, sample


@FULL_AND_LORA
@in_loop
async def test_it_takes_the_learners_weights_in_16_bits_and_notices_a_sync_that_did_nothing(model, lora, monkeypatch):
    weights = sampling_copy(load_policy_model(model, precision="bf16", lora=lora)).trainable()
    async with open_builtin(model=model, precision="bf16", lora=lora, cache_tokens=64) as backend:
        module = backend.engine.policy_model.module
        assert {own.dtype for own in module.parameters() if own.ndim > 1} == {torch.bfloat16}
        await backend.stage(1, weights)
        await backend.swap()
        assert (await sample(backend, ask(max_tokens=2))).versions == [1, 1]
        monkeypatch.setattr(Sampler, "load_weights", lambda self, version, _: setattr(self, "version", version))
        await backend.stage(2, {name: weight.detach() + 0.01 for name, weight in weights.items()})
        with pytest.raises(RunError, match="sync failed"):
            await backend.swap()


@in_loop
async def test_a_step_that_fails_reaches_both_the_caller_and_the_watcher(model, monkeypatch):
    def exhausted(_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Sampler, "step", exhausted)
    async with open_builtin(model=model, cache_tokens=64) as backend:
        for waiting in (sample(backend, ask()), backend.watch()):
            with pytest.raises(RunError, match="out of memory"):
                await waiting
