"""A task's template from training to the saved model, and the life of `rollwright serve`."""

import signal
import socket
import subprocess
import sys
from contextlib import closing, contextmanager
from types import SimpleNamespace

import psutil
import pytest
from transformers import AutoTokenizer, GenerationConfig

import rollwright as rw
from rollout.clients import HELLO, post, send
from rollout.support import assistant, user
from tiny_models import TEMPLATE, detokenize, save_tiny_model, tokenizer


@pytest.fixture
def base_model(tmp_path):
    """It has no template."""
    save_tiny_model("llama", folder := tmp_path / "base")
    (folder / "chat_template.jinja").unlink()
    return str(folder)


def train(model, out, messages, **options):
    task = rw.Task(
        "t", data=[{"messages": messages, "answer": "a"}], reward=lambda e: len(e.answer), max_tokens=4, **options
    )
    return rw.train(model=model, tasks=[task], out=out, steps=1, groups_per_step=1, group_size=4)


def test_a_base_model_is_trained_and_saved_with_its_task_template(base_model, tmp_path):
    template = TEMPLATE.replace("<start>", "{{ '\\n' }}").replace("<end>", "<start>")
    run = train(base_model, tmp_path / "run", [user("q"), assistant("so")], chat_template=template)
    turns = [episode.turns[0] for episode in run.episodes()]
    assert {(detokenize(turn.prompt_ids), turn.prefix) for turn in turns} == {("\nuq<start>\naso", "so")}
    saved = AutoTokenizer.from_pretrained(run.model_path)
    assert saved.apply_chat_template([user("q")], add_generation_prompt=True).input_ids == turns[0].prompt_ids[:-2]
    assert saved.eos_token == "<start>"
    ends = tokenizer().convert_tokens_to_ids(["<end>", "<start>"])
    assert GenerationConfig.from_pretrained(run.model_path).eos_token_id == ends
    assert "no chat template" not in (run.path / "train.log").read_text()


def test_a_rendered_prompt_is_refused_at_start_and_trained_as_raw(base_model, tmp_path):
    rendered = [user("User: q<end>\n\nAssistant:")]
    with pytest.raises(rw.SettingsError, match='chat_template = "raw"'):
        train(base_model, tmp_path / "refused", rendered)
    run = train(base_model, tmp_path / "run", rendered, chat_template="raw")
    expected = tokenizer()(rendered[0]["content"]).input_ids
    assert [episode.turns[0].prompt_ids for episode in run.episodes()] == [expected] * 4
    saved = AutoTokenizer.from_pretrained(run.model_path)
    assert saved.apply_chat_template(rendered, add_generation_prompt=True).input_ids == expected


def test_an_endpoint_is_not_asked_under_a_template():
    task = rw.Task("t", data=[{"messages": HELLO}], reward=lambda episode: 1, chat_template="raw")
    with socket.create_server(("127.0.0.1", 0)) as ours, pytest.raises(rw.SettingsError, match="`chat_template`"):
        rw.evaluate(model="m", tasks=[task], base_url=f"http://127.0.0.1:{ours.getsockname()[1]}/v1")


@contextmanager
def serve(model):
    """The process, and its address with the key that it printed."""
    arguments = [sys.executable, "-m", "rollwright", "serve", model, "--port", "0"]
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        try:
            lines = (line for line in process.stderr if line.startswith(("Clients", "Serving", "Error")))
            key, url = next(lines).split()[-1], next(lines).split()[-1]
            yield process, SimpleNamespace(base_url=url, api_key=key)
        finally:
            process.kill()


@pytest.mark.parametrize(("end", "busy"), [(signal.SIGKILL, False), (signal.SIGSEGV, False), (signal.SIGKILL, True)])
def test_serve_needs_its_key_and_exits_with_the_cause_when_its_model_dies(end, busy, tiny, monkeypatch):
    monkeypatch.delenv("ROLLWRIGHT_API_KEY", raising=False)
    body = {"messages": HELLO, "max_tokens": 2}
    with serve(tiny()) as (process, server):
        assert [post(server, body, {"Authorization": key})[0] for key in ("", "Bearer ", "Bearer EMPTY")] == [401] * 3
        assert post(server, body)[0] == 200
        children = psutil.Process(process.pid).children(recursive=True)
        worker = max(children, key=lambda child: child.memory_info().rss)
        if busy:
            worker.suspend()
            waiting = send(server, body)
            assert post(server, {"messages": []})[0] == 400  # By now the server has read the request before it.
        worker.rlimit(psutil.RLIMIT_CORE, (0, 0))
        worker.send_signal(end)
        assert process.wait(60) == 1
        assert "Error: The model worker " in process.stderr.read()
        if busy:
            with closing(waiting):
                assert waiting.getresponse().status == 500
