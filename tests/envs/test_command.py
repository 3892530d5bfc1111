"""A program as an agent."""

import json
import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import cloudpickle
import psutil
import pytest

from rollout.support import model, run, user
from rollwright import SettingsError
from rollwright.envs import command

_PRELUDE = """
import json, os, sys
def ask(text):
    import http.client
    connection = http.client.HTTPConnection(os.environ["OPENAI_BASE_URL"].split("/")[2])
    body = json.dumps({"messages": [{"role": "user", "content": text}]})
    headers = {"Authorization": "Bearer " + os.environ["OPENAI_API_KEY"]}
    connection.request("POST", "/v1/chat/completions", body, headers)
    return json.load(connection.getresponse())
"""


def python(code, *arguments, **options):
    return command([sys.executable, "-S", "-c", _PRELUDE + code, *arguments], **options)


def eventually(condition):
    deadline = time.monotonic() + 20
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def all_gone(pids):
    def gone(pid):
        try:
            return psutil.Process(pid).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    return eventually(lambda: all(map(gone, pids)))


def test_a_program_on_the_official_client_needs_only_its_environment():
    program = """
import json, os, openai
example = json.loads(os.environ["ROLLWRIGHT_EXAMPLE"])
reply = openai.OpenAI().chat.completions.create(model="m", messages=[{"role": "user", "content": example["q"]}])
with open(os.environ["ROLLWRIGHT_REWARD_FILE"], "w") as file:
    json.dump({"right": reply.choices[0].message.content == "Oslo", "seed": int(os.environ["ROLLWRIGHT_SEED"])}, file)
"""
    m = model()
    agent = cloudpickle.loads(cloudpickle.dumps(command([sys.executable, "-c", program])))
    episode = run(m, agent, [m.spells("Oslo")], example={"q": "Où? \0"})
    assert episode.rewards == {"right": 1, "seed": 1}, episode.reason
    assert [(t.prompt_ids, t.token_ids) for t in episode.turns] == [(m.expected([user("Où? \0")]), m.spells("Oslo"))]


def test_arguments_stay_text_and_the_output_is_left_for_the_tasks_rewards(tmp_path):
    words = ["$(touch made)", "a b; *", ""]
    code = "print(json.dumps([sys.argv[1:], os.getcwd(), os.environ['MODE'], os.environ['NO_PROXY']]))"
    episode = run(model(), python(code, *words, cwd=tmp_path, env={"MODE": "x", "no_proxy": "localhost"}))
    assert (episode.status, episode.rewards) == ("ok", {})
    assert json.loads(episode.info["stdout"]) == [words, str(tmp_path), "x", "localhost,127.0.0.1"]
    assert list(tmp_path.iterdir()) == []


def test_an_example_too_large_for_a_variable_comes_in_a_file_that_is_then_removed(monkeypatch):
    monkeypatch.setenv("ROLLWRIGHT_EXAMPLE", "inherited")
    code = """
path = os.environ["ROLLWRIGHT_EXAMPLE_FILE"]
print(json.dumps([len(json.load(open(path))["text"]), "ROLLWRIGHT_EXAMPLE" in os.environ, path]))
"""
    length, in_variable, path = json.loads(run(model(), python(code), example={"text": "é" * 10**6}).info["stdout"])
    assert (length, in_variable, Path(path).parent.exists()) == (10**6, False, False)


@pytest.mark.parametrize(
    ("code", "status", "reason"),
    [
        ("print('x' * 10**6, file=sys.stderr); sys.exit('no such tool')", "failed", "no such tool"),
        ("open(os.environ['ROLLWRIGHT_REWARD_FILE'], 'w').write('{'); sys.exit(3)", "failed", "exit status 3"),
        ("os.mkfifo(os.environ['ROLLWRIGHT_REWARD_FILE']); sys.exit(3)", "failed", "exit status 3"),
        ("os.kill(os.getpid(), 9)", "failed", "SIGKILL"),
        ("open(os.environ['ROLLWRIGHT_REWARD_FILE'], 'w').write('good')", "failed", "Write one JSON number"),
        ("open(os.environ['ROLLWRIGHT_REWARD_FILE'], 'w').write('NaN')", "failed", "finite"),
        ("ask('word ' * 100); sys.exit(1)", "truncated", "The prompt has"),
        ("print(ask('word ' * 100), file=sys.stderr); ask('hi'); sys.exit(1)", "failed", "exit status 1"),
    ],
)
def test_a_program_that_goes_wrong_gives_its_cause_and_no_reward(code, status, reason):
    episode = run(model(), python(code), [model().says("a")], max_context=64)
    assert (episode.status, episode.rewards) == (status, {})
    assert reason in episode.reason
    assert len(episode.reason) < 12_000


@pytest.mark.parametrize(
    ("reward", "ending", "parts", "said"),
    [
        ("-1", "sys.exit(3)", {"agent": -1}, "exit status 3"),
        ("0", "os.kill(os.getpid(), 9)", {"agent": 0}, "SIGKILL"),
        ('{"right": 0.5}', "raise KeyError('late')", {"right": 0.5}, "KeyError: 'late'"),
    ],
)
def test_a_reward_counts_however_the_program_then_ends(reward, ending, parts, said):
    code = f"with open(os.environ['ROLLWRIGHT_REWARD_FILE'], 'w') as file: file.write({reward!r})\n{ending}"
    episode = run(model(), python(code))
    assert (episode.status, episode.rewards) == ("ok", parts)
    assert said in episode.info["exit"]


@pytest.mark.parametrize("code", [0, 1])
def test_a_reward_of_null_is_not_held_against_the_model(code):
    program = f"with open(os.environ['ROLLWRIGHT_REWARD_FILE'], 'w') as file: print('null', file=file)\nexit({code})"
    assert run(model(), python(program)).cause == "unavailable"


def test_a_program_that_cannot_start_is_the_infrastructures_fault_unless_a_reply_may_be_the_cause(tmp_path):
    (tmp_path / "text").touch()
    for agent in (command([tmp_path / "absent"]), command([tmp_path / "text"]), command(["sh"], cwd=tmp_path / "no")):
        assert f"ToolUnavailable: Cannot start '{agent.argv[0]}'" in run(model(), agent).reason
    assert "RuntimeError: Cannot start" in run(model(), command(["echo", "x" * 2**22])).reason


def test_a_program_inherits_only_harmless_variables(monkeypatch):
    secrets = {"HF_TOKEN": "a", "ANY_NAME": "b", "https_proxy": "http://me:c@proxy.invalid", "SSH_AUTH_SOCK": "d"}
    for name, value in (secrets | {"CUDA_VISIBLE_DEVICES": "", "PATH_TOKEN": "e"}).items():
        monkeypatch.setenv(name, value)
    seen = json.loads(run(model(), python("print(json.dumps(dict(os.environ)))", env={"GIVEN": "f"})).info["stdout"])
    assert not seen.keys() & {*secrets, "PATH_TOKEN"}
    assert (seen["GIVEN"], seen["PATH"], seen["CUDA_VISIBLE_DEVICES"]) == ("f", os.environ["PATH"], "")


@pytest.mark.parametrize(
    ("arguments", "env"),
    [
        (["--api-key", "Zq81xTkey55"], {}),
        (["--vendor=Zq81xTkey55"], {}),
        (["-H", "Authorization: Bearer Zq81xTkey55"], {}),
        (["https://service.invalid/Zq81xTkey55/run"], {}),
        ([], {"ANY_NAME": "Zq81xTkey55"}),
    ],
)
def test_a_failure_tells_its_cause_but_no_key(arguments, env):
    code = "print(sys.argv, os.environ, 'Zq81' + 'xTkey55', file=sys.stderr); raise KeyError('no such tool')"
    reason = run(model(), python(code, *arguments, env=env)).reason
    assert "xTkey55" not in reason and "KeyError: 'no such tool'" in reason and sys.executable in reason


@pytest.mark.parametrize("options", [{"argv": "python a.py"}, {"argv": []}, {"argv": ["a", 1]}, {"env": {"N": 1}}])
def test_a_command_that_is_not_made_of_strings_is_refused(options):
    with pytest.raises(SettingsError, match="strings"):
        command(**{"argv": ["a"]} | options)


def test_children_that_a_finished_program_left_behind_are_killed():
    episode = run(model(), command(["sh", "-c", "sleep 100 & echo $!"]))
    assert episode.status == "ok"
    assert all_gone([int(episode.info["stdout"])])


def test_an_episode_that_is_ended_kills_its_program_and_children_in_other_sessions():
    async def broken(request):
        raise OSError("stop here")

    code = """
import subprocess, time
print(os.getpid(), subprocess.Popen(["sleep", "100"], start_new_session=True).pid, flush=True)
ask("hi")
time.sleep(100)
"""
    episode = run(model(), python(code), broken)
    pids = list(map(int, episode.info["stdout"].split()))
    assert (episode.status, len(pids)) == ("failed", 2)
    assert all_gone(pids)


def test_killing_the_workers_process_group_kills_the_program_and_its_children(tmp_path):
    worker = """
import asyncio, types
from rollwright.envs import command
policy = types.SimpleNamespace(base_url="", api_key="", notes={}, info=types.SimpleNamespace(seed=0))
script = 'sleep 100 & echo $$ $! "$ROLLWRIGHT_EXAMPLE_FILE" > draft; mv draft started; wait'
asyncio.run(command(["sh", "-c", script])(policy, {}))
"""
    with subprocess.Popen([sys.executable, "-c", worker], cwd=tmp_path, start_new_session=True) as process:
        started = eventually((tmp_path / "started").exists)
        os.killpg(process.pid, signal.SIGKILL)
    assert started
    *pids, example = (tmp_path / "started").read_text().strip().split(maxsplit=2)
    assert all_gone(list(map(int, pids)))
    assert not Path(example).parent.exists()
