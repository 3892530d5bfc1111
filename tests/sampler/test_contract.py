from contextlib import asynccontextmanager

import pytest

from rollwright.sampler.builtin import open_builtin
from rollwright.sampler.remote import open_engine
from rollwright.types.errors import SettingsError
from rollwright.types.turn import TokenFilter
from sampler.contract import FILTERS, Contract, check_filters, in_loop
from sampler.sglang_stand_in import stand_in


class TestBuiltin(Contract):
    long = 150  # The engine does not wait for the event loop between its steps.

    @pytest.fixture
    def opened(self, model):
        return lambda lora=None: open_builtin(model=model, precision="fp32", lora=lora, cache_tokens=4096)

    @pytest.fixture
    def tokens_sampled(self):
        async def count(backend):
            return backend.usage().decoded_tokens

        return count

    @in_loop
    async def test_filters(self, opened, model):
        async with opened() as backend:
            await check_filters(backend, model, self.long)


class TestSglangStandIn(Contract):
    @pytest.fixture
    def server(self, model):
        return stand_in(model, "--incremental-streaming-output")

    @pytest.fixture
    def opened(self, model, server, tmp_path):
        @asynccontextmanager
        async def attach(lora=None):
            options = {"model": model, "precision": "fp32", "lora": lora, "folder": tmp_path, "sleeps": True}
            async with server.serving(), open_engine("sglang", url=server.url, **options) as backend:
                yield backend

        return attach

    @pytest.fixture
    def tokens_sampled(self, server):
        async def count(_):
            return server.tokens_sampled

        return count


@pytest.mark.parametrize("options", [["--incremental-streaming-output"], []], ids=["incremental", "cumulative"])
@in_loop
async def test_sglang_filters(model, tmp_path, options):
    server = stand_in(model, "--sampling-mask-max-tokens=10000", *options)
    async with server.serving():
        attach = {"model": model, "precision": "fp32", "folder": tmp_path, "url": server.url, "record_kept": True}
        with pytest.raises(SettingsError, match="--sampling-mask-max-tokens of at least 20000"):
            await open_engine("sglang", token_filters=(TokenFilter(top_k=20_000),), **attach).__aenter__()
        async with open_engine("sglang", token_filters=FILTERS, **attach) as backend:
            await check_filters(backend, model, Contract.long)
