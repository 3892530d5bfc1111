"""Adapters with their own `alpha` and `targets`, on the real vLLM against peft."""

import pytest
from peft import LoraConfig, get_peft_model

from integration.vllm.cpu_vllm import cpu_vllm
from rollwright.config.optimizer import LoraSettings
from rollwright.sampler.remote import open_engine
from sampler.contract import close, in_loop
from sampler.support import Oracle, ask, sample, save_served_model

pytestmark = [pytest.mark.xdist_group("vllm"), pytest.mark.slow]


@in_loop
async def test_parts_of_the_layers_that_vllm_fuses_get_their_adapter(tmp_path, monkeypatch):
    model, targets = save_served_model(tmp_path / "model"), r".*\.0\..*(v|up)_proj|.*\.1\..*q_proj"
    oracle, request = Oracle(model), ask(max_tokens=6)
    get_peft_model(oracle.module, LoraConfig(r=3, lora_alpha=20.5, target_modules=targets))
    options = {"lora": LoraSettings(rank=3, alpha=20.5, targets=targets)} | cpu_vllm(monkeypatch)
    async with open_engine("vllm", model=model, precision="fp32", folder=tmp_path / "server", **options) as backend:
        await backend.stage(1, oracle.update())
        await backend.swap()
        reply = await sample(backend, request)
    assert reply.logprobs == close(oracle.logprobs(request, reply.token_ids))
    assert reply.logprobs != close(Oracle(model).logprobs(request, reply.token_ids))
