from contextlib import asynccontextmanager

import pytest

from rollwright.sampler.builtin import open_builtin
from rollwright.sampler.remote import open_engine
from sampler.contract import Contract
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
