"""Attaching, launching and failing, which all servers share, against the SGLang stand-in."""

import asyncio
import os
import re
import shutil
import socket
import threading
from contextlib import AsyncExitStack, asynccontextmanager
from pathlib import Path

import psutil
import pytest
import torch
from aiohttp import web
from aiohttp.test_utils import TestServer as Serving
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from model.checkpoints import peft_model, save_adapter, save_fp8
from rollwright.config.settings import Settings, model_source
from rollwright.model.saving import write_trained
from rollwright.sampler import remote
from rollwright.sampler.backend import EngineLost
from rollwright.sampler.remote import open_engine
from rollwright.sampler.remote_weights import CheckpointExporter
from rollwright.types.errors import RunError, SettingsError
from sampler.contract import close, in_loop
from sampler.sglang_stand_in import StandIn, parse, stand_in
from sampler.support import RANK, Oracle, ask, in_flight, joined, sample, save_served_model, until


@pytest.fixture
def attached(model, tmp_path):
    @asynccontextmanager
    async def attach(server, **changes):
        options = {"model": model, "precision": "fp32", "folder": tmp_path} | changes
        async with server.serving(), open_engine("sglang", url=f"{server.url}/v1/", **options) as backend:
            yield backend

    return attach


async def refusal(opening):
    with pytest.raises(SettingsError) as error:
        async with opening:
            pass
    return str(error.value)


def program(path, script):
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)
    return str(path)


@in_loop
async def test_a_server_left_asleep_with_an_earlier_runs_weights_starts_from_the_base_model(attached, model):
    server = stand_in(model)
    async with attached(server, sleeps=True) as backend:
        await backend.stage(1, Oracle(model).update())
        await backend.swap()
        await backend.sleep()
    async with attached(server, lora=RANK) as backend:
        reply = await sample(backend, ask())
    assert (reply.logprobs, reply.versions) == (close(Oracle(model).logprobs(ask(), reply.token_ids)), [0] * 12)


@pytest.mark.parametrize(
    ("lora", "precision", "dtype", "size"), [(RANK, "fp32", "float32", 1e-6), (None, "bf16", "bfloat16", 3e-4)]
)
@in_loop
async def test_an_ignored_update_stops_the_run_even_below_rounding(attached, model, lora, precision, dtype, size):
    server = stand_in(model, "--dtype", dtype)
    async with attached(server, lora=lora, precision=precision) as backend:
        await backend.stage(1, Oracle(model, lora).update(size))
        task, reported = await in_flight(backend, ask(max_tokens=900))
        server.ignores_updates = True
        with pytest.raises(RunError, match=r"sync failed.*version 1.*just as before"):
            await backend.swap()
        assert set(joined(reported, "versions")) == {0} and not task.done()
        task.cancel()


@in_loop
async def test_weights_that_are_lost_in_sleep_stop_the_run(attached, model):
    server = stand_in(model)
    async with attached(server, sleeps=True) as backend:
        await backend.sleep()
        assert server.released
        server.model.model.layers[1].mlp.down_proj.weight.data.zero_()
        with pytest.raises(RunError, match="differ from transformers'"):
            await backend.wake()


@in_loop
async def test_only_the_loaded_and_the_staged_checkpoints_are_kept(attached, model, tmp_path):
    weights = Oracle(model).weights()
    async with attached(stand_in(model)) as backend:
        for version in range(1, 5):
            await backend.stage(version, weights)
            if version == 2:
                await backend.swap()
        assert len(list((tmp_path / "checkpoints").iterdir())) == 2
        await backend.swap()
        assert (await sample(backend, ask(max_tokens=1))).versions == [4]
    assert not list(tmp_path.iterdir())


@in_loop
async def test_a_checkpoint_that_is_cut_short_never_reaches_the_server(attached, model, monkeypatch):
    def torn(policy_model, source, folder):
        write_trained(policy_model, source, folder)
        os.truncate(folder / "model.safetensors", 20_000)

    async with attached(stand_in(model)) as backend:
        monkeypatch.setattr("rollwright.sampler.remote_weights.write_trained", torn)
        with pytest.raises(RunError, match="Cannot write"):
            await backend.stage(1, Oracle(model).update())
        await backend.swap()
        assert (await sample(backend, ask(max_tokens=1))).versions == [0]


@pytest.mark.parametrize("name", ["llama", "qwen3_moe", "gpt2"])
def test_a_checkpoint_has_the_names_and_layout_of_the_published_model(tiny, name, tmp_path):
    exporter, oracle = CheckpointExporter(tiny(name), "fp32", None), Oracle(tiny(name))
    exporter.base(None)
    exporter.write(1, oracle.update(), tmp_path / "ours")
    oracle.module.save_pretrained(tmp_path / "theirs")
    ours, theirs = (load_file(tmp_path / side / "model.safetensors") for side in ("ours", "theirs"))
    assert ours.keys() == theirs.keys() == load_file(Path(tiny(name)) / "model.safetensors").keys()
    assert all(torch.equal(weight, theirs[key]) for key, weight in ours.items())


@in_loop
async def test_all_that_is_wrong_with_an_attached_server_is_named_at_start(attached, model, tiny):
    server = stand_in(tiny("llama"), "--dtype", "auto", "--speculative-algorithm", "EAGLE", "--admin-api-key", "")
    server.options.enable_memory_saver = False
    server.options.kv_cache_dtype, server.options.json_model_override_args = "fp8_e5m2", '{"rope_theta": 1}'
    message = await refusal(attached(server, lora=16, sleeps=True))
    assert "--kv-cache-dtype" in message and "--json-model-override-args" in message
    for fix in ("this run's model", "--dtype float32", "speculative", "--admin-api-key", "memory-saver", "at least 16"):
        assert fix in message


@in_loop
async def test_wrong_logprobs_shapes_and_keys_are_refused_at_start(attached, model, tmp_path):
    server = stand_in(model)
    server.original_logprobs = True
    assert "before the temperature" in await refusal(attached(server))
    deeper = save_served_model(tmp_path / "deeper", num_hidden_layers=3)
    assert "server of this model" in await refusal(attached(stand_in(deeper)))
    for key in ("--api-key", "--admin-api-key"):
        assert "Set SGLANG_API_KEY and SGLANG_ADMIN_API_KEY" in await refusal(attached(stand_in(model, key, "other")))


@in_loop
async def test_a_vllm_without_control_routes_or_with_raw_logprobs_is_refused(model, tmp_path):
    """The fields are those that vLLM 0.35.0 reports when it is started with no options."""
    fields = {"model": model, "served_model_name": model, "dtype": "torch.float32", "logprobs_mode": "raw_logprobs"}
    fields |= dict.fromkeys(["quantization", "logits_processors", "masked_token_ids", "enable_sleep_mode"])
    fields["hf_overrides"] = {}
    info = {"vllm_config": {"model_config": fields, "lora_config": None, "speculative_config": None}, "vllm_env": {}}
    info["vllm_config"]["cache_config"] = {"cache_dtype": "auto"}
    answers = {"/v1/models": {}}

    async def handle(request):
        return web.json_response(answers.get(request.path), status=200 if request.path in answers else 404)

    app = web.Application()
    app.router.add_get("/{route:.*}", handle)
    async with Serving(app, host="127.0.0.1") as server:
        options = {
            "model": model,
            "precision": "fp32",
            "lora": RANK,
            "folder": tmp_path,
            "url": str(server.make_url("")),
        }
        assert "VLLM_SERVER_DEV_MODE=1" in await refusal(open_engine("vllm", **options))
        answers["/server_info"] = info
        message = await refusal(open_engine("vllm", **options))
        fields["hf_overrides"], info["vllm_config"]["cache_config"] = {"rope_theta": 1}, {"cache_dtype": "fp8"}
        changed = await refusal(open_engine("vllm", **options))
    assert all(fix in changed and fix not in message for fix in ("--hf-overrides", "--kv-cache-dtype"))
    assert all(fix in message for fix in ("processed_logprobs", "--enable-lora", "RUNTIME_LORA_UPDATING"))


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"engine_args": {"logprobs_mode": "raw_logprobs"}}, "Remove 'logprobs-mode'"),
        ({"engine_args": {"--tensor-parallel-size": 4}, "gpus": 2}, "Remove 'tensor-parallel-size'"),
        ({"engine_args": {"host": "localhost"}}, "Remove 'host'"),
        ({"engine_args": {"uds": "open.sock"}}, "Remove 'uds'"),
        ({"engine_args": {"grpc_port": 9000}}, "Remove 'grpc-port'"),
        ({"engine_args": {"quantization": "fp8"}}, "Remove 'quantization'"),
        ({"engine_args": {"kv_cache_dtype": "fp8"}}, "Remove 'kv-cache-dtype'"),
        ({"engine_args": {"hf_overrides": {"rope_theta": 1}}}, "Remove 'hf-overrides'"),
        ({"python": "/no/such/python"}, "is no program"),
        ({"lora": 1000}, "at most 512"),
        ({"url": "127.0.0.1:8000"}, "must look like"),
        ({"url": "http://127.0.0.1:8000", "engine_args": {"seed": 1}}, "Remove them or `url`"),
    ],
)
@in_loop
async def test_settings_that_conflict_are_refused(model, tmp_path, options, reason):
    assert reason in await refusal(open_engine("vllm", model=model, folder=tmp_path, **options))


@in_loop
async def test_an_address_where_nothing_listens_is_refused(model, tmp_path):
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        url = f"http://127.0.0.1:{held.getsockname()[1]}"
        assert "did not answer" in await refusal(open_engine("vllm", model=model, folder=tmp_path, url=url))


@in_loop
async def test_a_launch_that_fails_shows_the_log_which_here_is_the_command(tmp_path):
    model = save_served_model(tmp_path / "wide", vocab_size=1100)
    python = program(tmp_path / "python", 'echo "$@ usage:$VLLM_NO_USAGE_STATS$DO_NOT_TRACK path:$PYTHONPATH."; exit 3')
    engine_args = {"max_num_seqs": 8, "enable_prefix_caching": False, "kernel_config": {"a": True}, "dtype": "bfloat16"}
    options = {"gpus": 4, "lora": 20, "sleeps": True, "python": python, "engine_args": engine_args}
    message = await refusal(open_engine("vllm", model=model, folder=tmp_path, **options))
    for part in (
        "status 3",
        f'serve {model} --max-num-seqs 8 --no-enable-prefix-caching --kernel-config {{"a": true}} --dtype bfloat16',
        "--tensor-parallel-size 4",
        "--max-lora-rank 32",
        "--masked-token-ids 44 45 ",
        " 1099 --enable-sleep-mode --uds /",
        "usage:11 path:.",
    ):
        assert part in message


@in_loop
async def test_a_launched_server_serves_and_its_death_is_reported_with_its_log(model, tmp_path):
    """The process only prints its command, which the stand-in then follows."""
    python = program(tmp_path / "python", 'echo "$$ $@ --admin-api-key $SGLANG_ADMIN_API_KEY"; exec sleep 600')
    options = {"python": python, "engine_args": {"context_length": 600}, "lora": RANK, "sleeps": True}
    launch, log = (
        open_engine("sglang", model=model, precision="fp32", folder=tmp_path, **options),
        tmp_path / "server.log",
    )
    oracle = Oracle(model, RANK)
    async with AsyncExitStack() as stack:
        start = asyncio.create_task(stack.enter_async_context(launch))
        await until(lambda: log.exists() and log.read_text())
        pid, _, module, *arguments = log.read_text().split()
        server = StandIn(parse(arguments))
        await stack.enter_async_context(server.serving(server.options.port))
        backend = await start
        assert (module, backend.context) == ("sglang.launch_server", 594)
        assert server.options.api_key not in arguments
        assert Path(server.options.config).parent.stat().st_mode & 0o777 == 0o700
        assert len({server.options.api_key, server.options.admin_api_key, "sampling-key", "admin-key"}) == 4
        await backend.stage(1, oracle.update())
        await backend.swap()
        reply = await sample(backend, ask())
        assert reply.logprobs == close(oracle.logprobs(ask(), reply.token_ids))
        psutil.Process(int(pid)).kill()
        with pytest.raises(EngineLost, match=f"{pid} -m sglang"):
            await backend.watch()


@in_loop
async def test_a_server_is_launched_with_the_learners_weights_of_an_adapter_on_a_quantised_base(model, tmp_path):
    oracle = Oracle(exact := save_fp8(model, tmp_path / "fp8"))
    save_adapter(tmp_path / "fp8", tmp_path / "adapter", Oracle(exact).module)
    peft_model(oracle.module, tmp_path / "adapter").merge_and_unload().save_pretrained(tmp_path / "merged")
    oracle = Oracle(tmp_path / "merged", RANK)
    python = program(tmp_path / "python", 'echo "$@ --admin-api-key $SGLANG_ADMIN_API_KEY"; exec sleep 600')
    options = {"model": str(tmp_path / "adapter"), "precision": "fp32", "folder": tmp_path, "lora": RANK}
    launch, log = open_engine("sglang", python=python, **options), tmp_path / "server.log"
    async with AsyncExitStack() as stack:
        start = asyncio.create_task(stack.enter_async_context(launch))
        await until(lambda: log.exists() and log.read_text())
        server = StandIn(parse(log.read_text().split()[2:]))
        await stack.enter_async_context(server.serving(server.options.port))
        backend = await start
        for version in (1, 2):
            reply = await sample(backend, ask())
            assert reply.logprobs == close(oracle.logprobs(ask(), reply.token_ids))
            await backend.stage(version, oracle.update())
            await backend.swap()
        assert "quant" not in Path(server.options.model_path, "config.json").read_text()
        assert "never changes a server" in await refusal(
            open_engine("sglang", url=server.url, read_only=True, **options)
        )


@in_loop
async def test_an_attached_server_is_not_given_a_head_that_its_model_lacks(attached, model, tmp_path):
    save_adapter(model, tmp_path / "adapter", target_modules=["lm_head"])
    assert "another vocabulary or head" in await refusal(attached(stand_in(model), model=str(tmp_path / "adapter")))


@pytest.mark.parametrize("backend", ["vllm", "sglang"])
@in_loop
async def test_a_server_runs_a_models_code_only_by_the_runs_setting(model, tmp_path, backend):
    options = {"folder": tmp_path, "python": program(tmp_path / "python", 'echo "$@"; exit 3')}
    trusted = model_source(Settings.model_construct(model=model, trust_remote_code=True))
    assert " --trust-remote-code" in await refusal(open_engine(backend, model=trusted, **options))
    options["engine_args"] = {"trust_remote_code": True}
    assert "a setting of the run" in await refusal(open_engine(backend, model=model, **options))


@in_loop
async def test_a_start_that_is_cancelled_leaves_no_process(model, tmp_path):
    python, log = program(tmp_path / "python", "sleep 600 & echo $$ $!; wait"), tmp_path / "server.log"
    start = asyncio.create_task(open_engine("vllm", model=model, folder=tmp_path, python=python).__aenter__())
    await until(lambda: log.exists() and log.read_text())
    processes = [psutil.Process(int(pid)) for pid in log.read_text().split()]
    start.cancel()
    await until(lambda: start.done() and not any(map(_alive, processes)))
    assert start.cancelled()


def _alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@in_loop
async def test_a_rejected_request_is_the_runs_error_but_a_stuck_server_is_lost(attached, model, monkeypatch):
    server = stand_in(model)
    async with attached(server) as backend:
        for temperature, reason in ((-1, "non-negative"), (0.001, "at least 0.01")):
            with pytest.raises(RunError, match=reason):
                await sample(backend, ask(temperature=temperature))
        monkeypatch.setattr(remote, "_STUCK_SECONDS", 0.05)
        monkeypatch.setattr(remote, "_WATCH_SECONDS", 0.01)
        server.stuck = True
        task = asyncio.create_task(sample(backend, ask()))
        with pytest.raises(EngineLost, match="gave no token"):
            await backend.watch()
        task.cancel()


@pytest.mark.parametrize("depth", [0, 30])
@in_loop
async def test_a_launched_vllm_gets_no_port_but_a_socket_in_a_folder_of_this_user_alone(model, tmp_path, depth):
    folder = tmp_path.joinpath(*["deep"] * depth)
    folder.mkdir(parents=True, exist_ok=True)
    script = 'echo "$@"; for last; do :; done; ls -ld "$(dirname "$last")"; exit 3'
    message = await refusal(open_engine("vllm", model=model, folder=folder, python=program(tmp_path / "py", script)))
    path = Path(re.search(r"--uds (\S+)\ndrwx------", message)[1])
    assert "--port" not in message and len(bytes(path)) <= 103 and not path.parent.exists()


@pytest.fixture
def using(model, tmp_path):
    """Opens a server that is being served, in a folder laid out as a run's."""

    def use(server, run, **changes):
        options = {"model": model, "url": server.url, "folder": tmp_path / run / "scratch/sampler-0"} | changes
        return open_engine("sglang", precision="fp32", **options)

    return use


@in_loop
async def test_an_evaluation_samples_from_a_server_and_sends_it_no_order(using, model, tmp_path):
    (tmp_path / "link").symlink_to(model)
    async with stand_in(str(tmp_path / "link")).serving() as server, using(server, "a", read_only=True) as backend:
        reply = await sample(backend, ask())
    assert reply.logprobs == close(Oracle(model).logprobs(ask(), reply.token_ids))
    assert set(server.controls) <= {"abort_request"}


@in_loop
async def test_an_evaluation_refuses_other_weights_that_no_probe_could_tell_apart(using, model, tmp_path):
    near = shutil.copytree(model, tmp_path / "other" / Path(model).name)
    oracle = Oracle(model)
    oracle.update(1e-6)
    oracle.module.save_pretrained(near)
    async with stand_in(str(near)).serving() as server:
        assert "not known to be `model`" in await refusal(using(server, "a", read_only=True))
    assert server.controls == []


@pytest.mark.parametrize("lora", [None, RANK])
@in_loop
async def test_a_run_keeps_its_server_from_evaluations_and_other_runs(using, model, tmp_path, lora):
    oracle = Oracle(model, lora)
    async with stand_in(model).serving() as server:
        async with using(server, "a", lora=lora) as backend:
            await backend.stage(1, oracle.update())
            await backend.swap()
            orders = len(server.controls)
            assert f"weights of the run in {tmp_path / 'a'}" in await refusal(using(server, "b", read_only=True))
            alias = server.url.replace("127.0.0.1", "localhost") + "/v1"
            assert f"in use by the run in {tmp_path / 'a'}" in await refusal(using(server, "b", url=alias))
            assert len(server.controls) == orders
            reply = await sample(backend, ask())
            assert reply.logprobs == close(oracle.logprobs(ask(), reply.token_ids))
        assert "weights of the run" in await refusal(using(server, "b", read_only=True))


@in_loop
async def test_a_killed_run_frees_its_server_unless_its_folder_is_out_of_batch_images(using, model, tmp_path):
    lock = tmp_path / "killed/scratch/sampler-0/server.lock"
    async with stand_in(model).serving() as server:
        server.weight_version = f"rollwright:another-node:{lock}"
        assert "on another-node" in await refusal(using(server, "a"))
        lock.parent.mkdir(parents=True)
        lock.touch()
        async with using(server, "a") as backend:
            assert (await sample(backend, ask(max_tokens=1))).versions == [0]


@in_loop
async def test_an_evaluation_gives_no_reply_once_a_run_has_taken_its_server(using, model):
    async with stand_in(model).serving() as server, using(server, "a", read_only=True) as backend, using(server, "b"):
        for waiting in (sample(backend, ask()), backend.watch()):
            with pytest.raises(RunError, match="was taken by the run"):
                await waiting


@in_loop
async def test_of_two_runs_that_start_together_one_goes_on(using, model, monkeypatch):
    # Here both share a process, and transformers patches its own classes while it loads a model.
    load, loading = AutoModelForCausalLM.from_pretrained, threading.Lock()

    def load_in_turn(*arguments, **options):
        with loading:
            return load(*arguments, **options)

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", load_in_turn)
    async with stand_in(model).serving() as server, AsyncExitStack() as stack:

        async def train(run):
            backend = await stack.enter_async_context(using(server, run))
            await backend.stage(1, Oracle(model).update())
            await backend.swap()

        results = await asyncio.gather(train("a"), train("b"), return_exceptions=True)
    assert results.count(None) == 1 and "the run in" in str(results)


@in_loop
async def test_a_server_that_was_restarted_under_a_run_is_lost(using, model):
    async with stand_in(model).serving() as server, using(server, "a") as backend:
        server.weight_version = "default"
        with pytest.raises(EngineLost, match="was restarted"):
            await backend.watch()
