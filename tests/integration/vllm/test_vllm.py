"""The real vLLM. One launch on a tiny model serves the tests that attach to it, and another runs a real model."""

import asyncio
import json
import os
import re
import shutil
from contextlib import AsyncExitStack
from pathlib import Path

import aiohttp
import jsonschema
import psutil
import pytest
from transformers import AutoTokenizer

from integration.vllm.cpu_vllm import cpu_vllm
from model.checkpoints import save_adapter, save_fp8
from rollout.walks import json_format
from rollwright.learner.batching import text_samples
from rollwright.learner.forward import score_samples
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.loading import load_policy_model
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.grammar import grammars_of
from rollwright.sampler.backend import EngineLost
from rollwright.sampler.remote import open_engine
from rollwright.sampler.remote_api import Connection
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.turn import Turn
from sampler.contract import FILTERS, FULL_AND_LORA, Contract, check_filters, close, in_loop
from sampler.support import RANK, Oracle, ask, fill_form, in_flight, sample, save_served_model

pytestmark = pytest.mark.xdist_group("vllm")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_served_model(tmp_path_factory.mktemp("served"))


@pytest.fixture(scope="module")
def url(model, tmp_path_factory):
    stack, loop = AsyncExitStack(), asyncio.new_event_loop()
    with pytest.MonkeyPatch.context() as patch:
        options = {"model": model, "precision": "fp32", "lora": RANK, "sleeps": True} | cpu_vllm(patch)
        launch = open_engine("vllm", folder=tmp_path_factory.mktemp("launched"), **options)
        connection = loop.run_until_complete(stack.enter_async_context(launch)).connection
        patch.setenv("VLLM_API_KEY", connection.key)
        yield connection.url
        loop.run_until_complete(stack.aclose())
        loop.close()


@pytest.fixture
def opened(model, url, tmp_path):
    """Each test finds the weights that the one before it left."""
    defaults = {"model": model, "precision": "fp32", "url": url, "folder": tmp_path, "sleeps": True}
    return lambda lora=None, **options: open_engine("vllm", lora=lora, **defaults | options)


@pytest.fixture
def tokens_sampled(url):
    async def count(_):
        session = aiohttp.ClientSession(connector=aiohttp.UnixConnector(url.removeprefix("unix:")))
        async with session, session.get("http://localhost/metrics") as response:
            return float(re.search(r"^vllm:generation_tokens_total\S* (\S+)", await response.text(), re.M)[1])

    return count


@in_loop
async def test_a_launched_server_is_private_and_only_one_run_at_a_time_changes_it(opened, model, url, tmp_path):
    """It comes first, while the server has the weights that it started with."""
    assert Path(url.removeprefix("unix:")).parent.stat().st_mode & 0o777 == 0o700
    oracle = Oracle(model)
    async with opened(read_only=True) as backend:
        reply = await sample(backend, ask())
    assert reply.logprobs == close(oracle.logprobs(ask(), reply.token_ids))

    namesake = shutil.copytree(model, tmp_path / Path(model).name)
    with pytest.raises(SettingsError, match="not known to be `model`"):
        await opened(model=str(namesake), read_only=True).__aenter__()
    weights = Path(model, "model.safetensors")
    written = weights.stat().st_mtime
    weights.touch()
    with pytest.raises(SettingsError, match="was started before"):
        await opened(read_only=True).__aenter__()
    os.utime(weights, (written, written))

    async with opened() as backend:
        await backend.stage(1, oracle.update())
        await backend.swap()
        for options, reason in (({"read_only": True}, "holds the weights of the run"), ({}, "in use by the run")):
            with pytest.raises(SettingsError, match=reason):
                await opened(folder=tmp_path / "second", **options).__aenter__()
        reply = await sample(backend, ask())
    assert reply.logprobs == close(oracle.logprobs(ask(), reply.token_ids))


class TestVllm(Contract):
    long = 200

    @in_loop
    async def test_an_evaluation_is_filtered_with_no_special_option(self, opened, model):
        requests = [ask(token_filter=token_filter) for token_filter in FILTERS]
        async with opened(token_filters=FILTERS) as backend:
            for request in requests:
                reply = await sample(backend, request)
                assert reply.logprobs == close(Oracle(model).logprobs(request, reply.token_ids))

    @in_loop
    async def test_a_server_left_asleep_with_other_weights_starts_from_the_base_model(self, opened, model):
        async with opened() as backend:
            await backend.stage(1, Oracle(model).update())
            await backend.swap()
            await backend.sleep()
        async with opened(RANK) as backend:
            reply = await sample(backend, ask())
        assert reply.logprobs == close(Oracle(model).logprobs(ask(), reply.token_ids))

    @FULL_AND_LORA
    @in_loop
    async def test_a_small_update_that_never_arrives_stops_the_run(self, opened, model, lora, monkeypatch):
        oracle, control = Oracle(model, lora), Connection.control

        async def dropping(self, route, body=None):
            if "lora_adapter" not in route and route != "/collective_rpc":
                await control(self, route, body)

        async with opened(lora) as backend:
            await backend.stage(1, oracle.update())
            await backend.swap()
            monkeypatch.setattr(Connection, "control", dropping)
            await backend.stage(2, oracle.update(1e-6))
            with pytest.raises(RunError, match=r"sync failed.*version 2.*just as before"):
                await backend.swap()

    @in_loop
    async def test_a_server_that_would_mask_otherwise_refuses_a_grammar_at_once(self, opened, monkeypatch):
        get = Connection.get

        async def with_a_reasoning_parser(self, route, **options):
            answer = await get(self, route, **options)
            if route.startswith("/server_info"):
                answer["vllm_config"]["structured_outputs_config"]["reasoning_parser"] = "qwen3"
            return answer

        monkeypatch.setattr(Connection, "get", with_a_reasoning_parser)
        async with opened() as backend:
            reply = await sample(backend, fill_form(20))
        assert not reply.token_ids and "without --reasoning-parser" in reply.fault

    @in_loop
    async def test_what_it_cannot_serve_is_refused_and_leaves_it_working(self, opened, tmp_path, monkeypatch):
        other = save_served_model(tmp_path / "other", num_hidden_layers=3)
        for options, reason in (
            ({"model": other}, "this run's model"),
            ({"precision": "bf16"}, "--dtype bfloat16"),
            ({"record_kept": True, "token_filters": FILTERS}, "with --return-sampling-mask"),
            ({"record_kept": True, "token_filters": (FILTERS[0], None)}, "Filter those too"),
            ({"lora": 64}, "--max-lora-rank of at least 64"),
        ):
            with pytest.raises(SettingsError, match=reason):
                await opened(**options).__aenter__()
        async with opened() as backend:
            with pytest.raises(RunError, match="temperature"):
                await sample(backend, ask(temperature=3))
            assert len((await sample(backend, ask())).token_ids) == 12
        monkeypatch.setenv("VLLM_API_KEY", "wrong")
        with pytest.raises(SettingsError, match="Set VLLM_API_KEY"):
            await opened().__aenter__()


@in_loop
async def test_it_is_launched_to_say_which_tokens_its_filters_kept(model, tmp_path, monkeypatch):
    options = {"model": model, "precision": "fp32", "token_filters": FILTERS, "record_kept": True}
    async with open_engine("vllm", folder=tmp_path, **options | cpu_vllm(monkeypatch)) as backend:
        await check_filters(backend, model, TestVllm.long)
        monkeypatch.setenv("VLLM_API_KEY", backend.connection.key)
        unfiltered = {"model": model, "precision": "fp32", "folder": tmp_path / "second", "url": backend.connection.url}
        with pytest.raises(SettingsError, match="without --return-sampling-mask"):
            await open_engine("vllm", **unfiltered).__aenter__()


async def check_json(backend, name, tokenizer, oracle):
    """A string's mask has most of the vocabulary, in hundreds of ranges. The learner must find the same numbers."""
    chat = ChatFormat(read_chat_spec(name))
    schema = {"type": "object", "properties": {"colour": {"type": "string"}}, "required": ["colour"]}
    shape = grammars_of(chat).shape(json_format(schema), "auto", {}, True)
    prompt = chat.prompt_ids([{"role": "user", "content": "Describe the sky's colour in a few words, as JSON."}])
    grammar = grammars_of(chat).grammar(shape, "", "", prompt)
    request = ask(prompt_ids=prompt, grammar=grammar, max_tokens=40, temperature=0.7, end_ids=chat.end_ids)
    reply = await sample(backend, request)
    jsonschema.validate(json.loads(tokenizer.decode(reply.token_ids[:-1])), schema)
    policy_model = load_policy_model(name, precision="fp32", frozen=True, flex=False)
    policy_model.module.load_state_dict(oracle.module.state_dict())
    turn = Turn(prompt_ids=prompt, reply=reply, grammar=grammar, temperature=0.7)
    assert reply.logprobs == close(score_samples(policy_model, text_samples([turn])).logprobs.tolist())
    assert not policy_model.notes


@pytest.mark.slow
@in_loop
async def test_a_real_model_is_launched_updated_in_mid_reply_and_watched(tmp_path, monkeypatch):
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    launch = open_engine("vllm", model=name, precision="fp32", folder=tmp_path, **cpu_vllm(monkeypatch))
    tokenizer = AutoTokenizer.from_pretrained(name)
    request = ask(prompt_ids=tokenizer.encode("The three primary colours are"), max_tokens=16, temperature=0.7)
    oracle, others = Oracle(name, vocabulary=len(tokenizer)), set(psutil.Process().children(recursive=True))
    async with launch as backend:
        processes = set(psutil.Process().children(recursive=True)) - others
        sockets = [socket for process in processes for socket in process.net_connections()]
        assert {address.ip for socket in sockets for address in (socket.laddr, socket.raddr) if address} <= {
            "127.0.0.1",
            "::ffff:127.0.0.1",
        }
        old = Oracle(name, vocabulary=len(tokenizer))
        await backend.stage(1, oracle.update(1e-3))
        task, _ = await in_flight(backend, request)
        await backend.swap()
        reply = await task
        switch = reply.versions.index(1)
        before, after = old.logprobs(request, reply.token_ids), oracle.logprobs(request, reply.token_ids)
        assert switch > 0 and before[switch:] != close(after[switch:])
        assert reply.logprobs == close(before[:switch] + after[switch:])

        await check_json(backend, name, tokenizer, oracle)

        task, _ = await in_flight(backend, ask(max_tokens=500))
        max(processes, key=lambda process: process.memory_info().rss).kill()
        for waiting in (task, backend.watch()):
            with pytest.raises(EngineLost):
                await waiting
    assert not psutil.wait_procs(processes, timeout=60)[1]


@pytest.mark.slow
@FULL_AND_LORA
@in_loop
async def test_it_is_launched_with_an_adapter_on_a_quantised_base_and_takes_updates(model, tmp_path, monkeypatch, lora):
    exact = save_fp8(model, tmp_path / "fp8")
    adapted = save_adapter(tmp_path / "fp8", tmp_path / "adapter", Oracle(exact).module, modules_to_save=["lm_head"])
    adapted.merge_and_unload().save_pretrained(tmp_path / "merged")
    oracle, options = Oracle(tmp_path / "merged", lora), {"precision": "fp32", "lora": lora} | cpu_vllm(monkeypatch)
    async with open_engine("vllm", model=str(tmp_path / "adapter"), folder=tmp_path, **options) as backend:
        for version in (1, 2):
            reply = await sample(backend, ask())
            assert reply.logprobs == close(oracle.logprobs(ask(), reply.token_ids))
            await backend.stage(version, oracle.update())
            await backend.swap()
