"""Keys are planted in a real run, and looked for in every file that it wrote."""

import json
import os
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import msgspec
import pytest

import rollwright as rw
from rollwright.store.segments import read_frames

MARK = "9xQplanted"
TOKEN = f"token-{MARK}-for-rewards"

# The keys are in a file that only the script reads, so that none is known for being in the environment.
SCRIPT = """
import json, os, sys, rollwright as rw
from rollwright.envs import command

keys = json.load(open("keys.json"))

PROGRAM = '''
import http.client, json, os, sys
connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
body = json.dumps({"messages": [{"role": "user", "content": "hi"}], "max_tokens": 2})
connection.request("POST", "/v1/chat/completions", body, {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]})
connection.getresponse().read()
print("started with", sys.argv[1:], os.environ["LICENCE"], os.environ.get("SERVICE_LOGIN"))
if json.loads(os.environ["ROLLWRIGHT_EXAMPLE"])["n"] == 1:
    sys.exit(f"no such tool: {sys.argv[1:]}")
'''

def saw_its_key(episode):
    return float(keys["argument"] in episode.info["stdout"])

def sometimes(episode):
    if episode.id.endswith(".0"):
        raise RuntimeError(f"login {os.environ['SERVICE_LOGIN']} is unknown to https://api.invalid/{keys['link']}")
    return int(episode.id[-1])

def centred(group, *, api_key, vendor=keys["default"], mode="mean"):
    if os.environ.get("BREAK"):
        raise RuntimeError(f"the vendor refused {api_key}")
    return [episode.reward - 1.5 for episode in group]

data = [{"messages": [{"role": "user", "content": f"hi {n}"}], "n": n} for n in range(2)]
agent = command([sys.executable, "-S", "-c", PROGRAM, "--api-key", keys["argument"]], env={"LICENCE": keys["env"]})
tasks = [
    rw.Task("own", data=data, reward=sometimes, max_tokens=2, retries=0),
    rw.Task("program", agent, data=data, reward=saw_its_key, retries=0),
    rw.Task("far", data=data[:1], reward="exact", max_tokens=2, retries=0, pool="far", weight=0.5),
]
rw.train(
    model=sys.argv[1], tasks=tasks, out="out", steps=int(sys.argv[3]), groups_per_step=5, group_size=3,
    advantage={"name": centred, "api_key": keys["option"], "mode": sys.argv[4]}, checkpoint_every=1,
    pools={"far": {"kind": "reward", "url": f"{sys.argv[2]}/{keys['path']}?code={keys['query']}"}},
    trackers=["tensorboard"],
)
"""


class Refusing(BaseHTTPRequestHandler):
    """A reward handler that refuses the first episode of each group, and quotes the request."""

    def do_GET(self):
        task = {"rewards": ["exact"], "group_rewards": [], "reward_weights": {}, "timeout": 60.0, "retries": 0}
        self.answer(200, msgspec.msgpack.encode({"version": 1, "tasks": {"far": task}}))

    def do_POST(self):
        [episode] = msgspec.msgpack.decode(self.rfile.read(int(self.headers["Content-Length"])))["episodes"]
        if episode["id"].endswith(".0"):
            self.answer(403, f"{self.path} is closed to {self.headers['Authorization']}".encode())
        else:
            score = {"rewards": {"exact": 1.0}, "reward": 1.0, "reason": None}
            self.answer(200, msgspec.msgpack.encode({"version": 1, "scores": [score]}))

    def answer(self, status, body):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def start(tiny, tmp_path):
    def run(steps, rotation, mode="mean", **variables):
        names = ("argument", "env", "link", "option", "default", "path", "query")
        (tmp_path / "keys.json").write_text(json.dumps({name: f"{name}-{MARK}{rotation}" for name in names}))
        variables |= {"SERVICE_LOGIN": f"login-{MARK}", "ROLLWRIGHT_REWARD_TOKEN": TOKEN}
        url = f"http://127.0.0.1:{server.server_port}"
        command = [sys.executable, "train.py", tiny(), url, str(steps), mode]
        return subprocess.run(command, cwd=tmp_path, env=os.environ | variables, capture_output=True, text=True)

    (tmp_path / "train.py").write_text(SCRIPT)
    with ThreadingHTTPServer(("127.0.0.1", 0), Refusing) as server:
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        yield run
        server.shutdown()


def files_with_keys(out):
    report = out / "report.html"
    subprocess.run([sys.executable, "-m", "rollwright", "view", out, "--html", report], check=True)
    contents = {path.relative_to(out).as_posix(): path.read_bytes() for path in out.rglob("*") if path.is_file()}
    contents["the journal's entries"] = b"".join(payload for _, payload in read_frames(out / "journal"))
    assert {"run.json", "train.log"} <= contents.keys() and any("tfevents" in name for name in contents)
    return [name for name, data in contents.items() if MARK.encode() in data]


def test_no_key_reaches_a_file_and_a_rotated_key_does_not_block_a_resume(start, tmp_path):
    out = tmp_path / "out"
    first = start(steps=1, rotation=0)
    assert first.returncode == 0 and MARK not in first.stderr, first.stderr
    assert files_with_keys(out) == []

    episodes = rw.open_run(out).episodes()
    reasons = {task: " ".join(e.reason or "" for e in episodes if e.task == task) for task in ("own", "program", "far")}
    assert "login <hidden:$SERVICE_LOGIN> is unknown to https://api.invalid/<hidden>" in reasons["own"]
    assert "no such tool: ['--api-key', '<hidden:" in reasons["program"]
    assert "answered 403" in reasons["far"] and "is closed to Bearer" in reasons["far"]
    # The reward read the output as the program wrote it.
    assert {e.reward for e in episodes if e.task == "program" and e.status == "ok"} == {1.0}

    # Format 1 held the options in clear.
    manifest = json.loads((out / "run.json").read_text())
    options = {"api_key": f"option-{MARK}0", "vendor": f"default-{MARK}0", "mode": "mean"}
    manifest["identity"]["advantage"] = f"centred {json.dumps(options)}"
    (out / "run.json").write_text(json.dumps(manifest | {"format": 1}))
    refused = start(steps=2, rotation=1, mode="median")
    assert "`advantage` was" in refused.stderr and MARK not in refused.stderr

    broken = start(steps=2, rotation=1, BREAK="1")
    assert "Resuming after step 1" in broken.stderr and MARK not in broken.stderr, broken.stderr
    assert "the vendor refused <hidden:api_key>" in (out / "train.log").read_text()
    assert files_with_keys(out) == []
