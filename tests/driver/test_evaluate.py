import json
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from statistics import fmean

import pytest

import rollwright as rw
from flat_reference import flat_logprobs, plain_model
from tiny_models import detokenize

TOOLS = json.dumps([{"type": "function", "function": {"name": "zebra", "parameters": {}}}])


def command(*arguments, cwd):
    result = subprocess.run(
        [sys.executable, "-m", "rollwright", *arguments], cwd=cwd, capture_output=True, text=True, timeout=240
    )
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture
def echo_server():
    class Echo(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            seen.append((request["model"], self.headers["Authorization"]))
            message = {"role": "assistant", "content": request["messages"][-1]["content"]}
            body = json.dumps({"choices": [{"index": 0, "message": message, "finish_reason": "stop"}]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

    seen = []
    with ThreadingHTTPServer(("127.0.0.1", 0), Echo) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1", seen
        server.shutdown()


def test_a_local_model_is_scored_on_held_out_data_with_failures_left_out(tiny, tmp_path, monkeypatch):
    async def pick(policy, example):
        reply = await policy.chat(example["messages"], choices=["a", "b"])
        return None if example["question"] == "q0" else reply.text == "a"

    monkeypatch.chdir(tmp_path)
    questions = [{"question": f"q{n}"} for n in range(30)]
    tasks = [
        rw.Task("pick", pick, data="never read.jsonl", eval_data=questions),
        rw.Task(
            "long", data=[row | {"tools": TOOLS} for row in questions[:3]], max_tokens=2, reward=lambda episode: 0.5
        ),
    ]
    result = rw.evaluate(model=tiny(), tasks=tasks, samples=4, limit=21, precision="fp32")
    scores, picks = result.scores["pick"], [e for e in result.episodes if e.task == "pick" and e.status == "ok"]
    assert (scores["examples"], scores["episodes"], scores["failed"]) == (20, 84, 4)
    assert scores["reward"] == pytest.approx(fmean(e.answer == "a" for e in picks)) == scores["pass@1"]
    assert scores["pass@4"] == len({e.group for e in picks if e.answer == "a"}) / 20 > scores["pass@2"]
    assert scores["interval"][0] < scores["reward"] < scores["interval"][1]
    assert (result.scores["long"]["reward"], result.scores["long"]["pass@4"]) == (0.5, 0)
    turn = result.episodes[-1].turns[0]
    assert "zebra" in detokenize(turn.prompt_ids)
    expected = flat_logprobs(plain_model(tiny()), turn.prompt_ids, turn.token_ids)
    assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    assert not list(tmp_path.iterdir())


def test_the_command_scores_an_endpoint(echo_server, tmp_path):
    rows = [{"question": f"\\boxed{{{n}}}", "answer": "2"} for n in range(4)]
    (tmp_path / "sums.jsonl").write_text("\n".join(map(json.dumps, rows)))
    (tmp_path / "run.toml").write_text(
        'model = "a/b/c"\n[[tasks]]\nname = "sums"\ndata = "sums.jsonl"\nreward = "math"'
    )
    url, seen = echo_server
    arguments = ["eval", "run.toml", "model=a/b/c", "--base-url", url, "--api-key", "secret"]
    assert "sums: reward 0.250 (95%: 0.046 to 0.699)  pass@1 0.250" in command(*arguments, cwd=tmp_path)
    assert set(seen) == {("a/b/c", "Bearer secret")}


@pytest.mark.parametrize("options", [{"samples": 0}, {"limit": 1.5}, {"base_url": "localhost:8000"}])
def test_a_bad_option_is_named(options):
    with pytest.raises(rw.SettingsError, match=next(iter(options))):
        rw.evaluate(model="m", tasks=[rw.Task("t", data=[{"question": "q"}], reward=len)], **options)


def test_check_marks_the_trained_tokens_and_warns_only_of_real_faults(tiny, tmp_path):
    (tmp_path / "data.jsonl").write_text('{"question": "hi"}')
    (tmp_path / "agents.py").write_text(
        "async def healthy(policy, example):\n"
        "    first = await policy.chat(example['messages'], choices=['yes'])\n"
        "    history = [*example['messages'], first.message, {'role': 'user', 'content': 'sure?'}]\n"
        "    await policy.chat(history, choices=['no'], train=False)\n"
        "    return policy.info.index\n"
        "async def sick(policy, example):\n"
        "    await policy.chat(example['messages'], max_tokens=1)\n"
        "    await policy.chat(example['messages'], choices=['<tool_call> oops'])\n"
        "    return 0\n"
    )
    tables = (f'[[tasks]]\nname = "{n}"\nagent = "agents.py:{n}"\ndata = "data.jsonl"\n' for n in ("healthy", "sick"))
    (tmp_path / "run.toml").write_text(f'model = "{tiny()}"\nout = "out"\n' + "".join(tables))
    output = command("check", "run.toml", cwd=tmp_path)
    assert "<start>uhi<end><start>a⟦yes<end>⟧<start>usure?<end><start>ano<end>\n" in output
    warnings = [line for line in output.splitlines() if line.startswith("Warning")]
    assert all("'sick'" in line for line in warnings)
    assert [word for word in ("flat", "truncated", "unparsed") if any(word in line for line in warnings)] == [
        "flat",
        "truncated",
        "unparsed",
    ]
    assert not (tmp_path / "out").exists()
