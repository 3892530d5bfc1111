"""`rollwright serve`."""

import asyncio
import shutil
import socket
import subprocess
import sys
from types import SimpleNamespace

import psutil
import pytest
from transformers import AutoModelForCausalLM

import rollwright as rw
from rollout.clients import HELLO, ask, blocking, post
from rollout.support import Script, model
from rollwright.cli.main import serve
from rollwright.config.settings import parse_settings
from rollwright.rollout.gateway import serving
from rollwright.store.manifest import write_manifest
from tiny_models import tokenizer


@pytest.fixture
def run_folder(tiny, tmp_path):
    task = rw.Task("t", lambda policy, example: 0, data=[{}])
    write_manifest(tmp_path, parse_settings({"model": tiny(), "tasks": [task], "out": tmp_path, "steps": 1}), {})
    return tmp_path


def served(generate, client):
    async def main():
        with socket.create_server(("127.0.0.1", 0)) as listener:
            server = SimpleNamespace(base_url=f"http://127.0.0.1:{listener.getsockname()[1]}/v1", api_key="key")
            async with serving(listener, "mine", model("qwen3").chat, generate, "key"):
                return await asyncio.to_thread(client, server)

    return asyncio.run(main())


def test_the_command_serves_a_runs_model_until_it_is_stopped(tiny, run_folder):
    shutil.copytree(tiny(), rw.open_run(run_folder).model_path)
    arguments = [sys.executable, "-m", "rollwright", "serve", str(run_folder), "--port", "0", "--api-key", "key"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            line = next((line for line in process.stderr if line.startswith(("Serving", "Error"))), "")
            assert " at http://127.0.0.1:" in line
            server = SimpleNamespace(base_url=line.split()[-1], api_key="key")
            greedy, *sampled = (
                ask(server, max_tokens=12, **options).choices[0].message.content
                for options in ({"temperature": 0}, {"seed": 1}, {"seed": 1}, {"seed": 2})
            )
            assert [card.id for card in blocking(server).models.list()] == [str(run_folder)]
            assert post(server, {"messages": HELLO}, {"Authorization": "Bearer kéy"})[0] == 401
            children = psutil.Process(process.pid).children()
        finally:
            process.terminate()
        assert process.wait(30) == 0
    assert children
    assert not any(child.is_running() for child in children)
    prompt = tokenizer().apply_chat_template(HELLO, add_generation_prompt=True, return_tensors="pt")["input_ids"]
    expected = AutoModelForCausalLM.from_pretrained(tiny()).generate(prompt, max_new_tokens=12, do_sample=False)
    assert greedy == tokenizer().decode(expected[0, prompt.shape[1] :], skip_special_tokens=True)
    assert sampled[0] == sampled[1] != sampled[2]


def test_an_unfinished_run_is_refused(run_folder):
    with pytest.raises(rw.SettingsError, match="has not finished"):
        serve(str(run_folder))


@pytest.mark.parametrize(("host", "key"), [("0.0.0.0", None), ("", None), ("::", None), ("0.0.0.0", "")])
def test_nothing_listens_beyond_loopback_without_a_key(host, key, monkeypatch, tmp_path):
    monkeypatch.setattr(socket, "create_server", lambda *args, **more: pytest.fail("It tried to listen."))
    with pytest.raises(rw.SettingsError, match="--api-key"):
        serve(str(tmp_path), host=host, api_key=key)


def test_a_port_in_use_is_named(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken, pytest.raises(rw.SettingsError, match="Change --port"):
        serve(str(tmp_path), port=taken.getsockname()[1])


def test_the_clients_settings_count_and_those_that_cannot_are_refused():
    m = model("qwen3")
    script = Script([m.says("a")] * 4)

    def client(server):
        ask(server)
        ask(server, temperature=0.3, top_p=1, extra_body={"chat_template_kwargs": {"enable_thinking": False}})
        ask(server, temperature=1e-45)
        ask(server, top_p=0.9, extra_body={"top_k": 20, "min_p": 0.05})
        return [post(server, {"messages": HELLO, name: value}) for name, value in refused.items()]

    refused = {"presence_penalty": 0.5, "top_p": 1.5, "top_k": 2.5, "min_p": -1}
    answers = served(script, client)
    assert [(status, answer["error"]["param"]) for status, answer in answers] == [(400, name) for name in refused]
    default, chosen, _, narrow = script.requests
    assert [request.temperature for request in script.requests] == [1, 0.3, 0, 1]
    assert default.token_filter is chosen.token_filter is None
    assert (narrow.token_filter.given(), narrow.record_kept) == ({"top_k": 20, "top_p": 0.9, "min_p": 0.05}, False)
    assert default.seed != chosen.seed
    assert default.max_tokens == m.chat.context - len(default.prompt_ids)
    assert chosen.prompt_ids == m.expected(HELLO, enable_thinking=False)


def test_a_sampler_failure_is_a_500():
    async def broken(request):
        raise OSError("out of memory")

    status, answer = served(broken, lambda server: post(server, {"messages": HELLO}))
    assert (status, answer["error"]["type"]) == (500, "server_error")
    assert "out of memory" in answer["error"]["message"]
