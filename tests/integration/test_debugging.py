"""`rollwright check --debug` and `evaluate(debug=True)`: a real pdb on a real terminal, with a real model's worker."""

import asyncio
import json
import os
import pty
import re
import select
import signal
import socket
import subprocess
import sys
import termios
import time
from contextlib import contextmanager, suppress

import psutil
import pytest
from typer.testing import CliRunner

import rollwright as rw
from flat_reference import flat_logprobs, plain_model
from rollwright.cli.main import app

PATIENCE = 240
PROMPT = r"\(Pdb\) "
CODE = """
import asyncio, os, sys, time
import rollwright as rw

def look():
    'Looks.'
    inside = "the tool"
    breakpoint()
    return inside

async def everywhere(policy, example):
    in_flight = asyncio.create_task(policy.chat(example["messages"], max_tokens=40))
    await asyncio.sleep(0.01)
    inside = "the agent"
    breakpoint()
    await in_flight
    call = '<tool_call>{"name": "look", "arguments": {}}</tool_call>'
    reply = await policy.chat(example["messages"], tools=[look], choices=[call], max_tokens=200)
    await reply.run_tools()
    policy.log("calls", len(reply.tool_calls))

def reward(episode):
    inside = "the reward"
    breakpoint()
    return 0.25

def group_reward(episodes):
    inside = "the group reward"
    breakpoint()
    return [0.5]

def raises(policy, example):
    reply = policy.chat(example["messages"], choices=["yes"])
    breakpoint()
    print("attempt", policy.info.attempt)
    return {}[reply.text]

async def stubborn(policy, example):
    program = asyncio.create_task(rw.envs.command(["sleep", "600"])(policy, example))
    await asyncio.sleep(0.1)
    while True:
        try:
            breakpoint()
            await policy.chat(example["messages"])
        except Exception:
            await asyncio.sleep(0)

def hangs(policy, example):
    print("hanging")
    time.sleep(600)

def waits_in_pdb(policy, example):
    breakpoint()
    return 1

async def goes_on(policy, example):
    breakpoint()
    print("hanging")
    await asyncio.sleep(600)

async def blocks(policy, example):
    print("hanging")
    time.sleep(600)
"""
AGENTS = ("everywhere", "raises", "stubborn", "hangs", "waits_in_pdb", "blocks", "goes_on")


@pytest.fixture
def folder(tiny, tmp_path):
    (tmp_path / "mine.py").write_text(CODE)
    (tmp_path / "data.jsonl").write_text("\n".join(json.dumps({"question": f"q{n}"}) for n in (1, 2, 3)))
    tables = [f'[[tasks]]\nname = "{n}"\nagent = "mine.py:{n}"\ndata = "data.jsonl"\ntimeout = 0.2\n' for n in AGENTS]
    tables[0] += 'reward = "mine.py:reward"\ngroup_reward = "mine.py:group_reward"\n'
    (tmp_path / "run.toml").write_text(f'model = "{tiny()}"\n' + "".join(tables))
    return tmp_path


class Terminal:
    def __init__(self, process, ours, theirs):
        self.process, self._ours, self._theirs = process, ours, theirs
        self.text, self._read_to, self.family = "", 0, set()

    def expect(self, pattern):
        """What was shown since the last call, up to the pattern."""
        deadline = time.monotonic() + PATIENCE
        while not (found := re.compile(pattern).search(self.text, self._read_to)):
            assert time.monotonic() < deadline and (self._read() or self.process.poll() is None), self.text
        with suppress(psutil.Error):
            self.family |= set(psutil.Process(self.process.pid).children(recursive=True))
        shown, self._read_to = self.text[self._read_to : found.end()], found.end()
        return shown

    def type(self, text):
        os.write(self._ours, text.encode())

    def ask(self, command):
        self.type(f"{command}\n")
        return self.expect(PROMPT)

    def end(self):
        """The exit code. No process may be left, and the terminal must still show what is typed."""
        deadline = time.monotonic() + PATIENCE
        while self._read() or self.process.poll() is None:
            assert time.monotonic() < deadline, self.text
        alive = psutil.wait_procs(self.family, timeout=10)[1]
        assert not [each for each in alive if each.status() != psutil.STATUS_ZOMBIE]
        assert termios.tcgetattr(self._theirs)[3] & termios.ECHO
        return self.process.returncode

    def _read(self):
        data = os.read(self._ours, 65536) if select.select([self._ours], [], [], 0.05)[0] else b""
        self.text += data.decode(errors="replace").replace("\r", "")
        return data


@pytest.fixture
def no_model():
    """Code that has the command play on an endpoint, for agents that never call it. A model takes seconds to start."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        yield f"""
import functools
from rollwright.driver import debugging
endpoint = debugging.Endpoint(base_url="http://127.0.0.1:{unused.getsockname()[1]}/v1", model="none")
debugging.run_debug_trial = functools.partial(debugging.run_debug_trial, endpoint=endpoint)
"""


def check_command(first, *arguments):
    code = f"{first}\nfrom rollwright.cli.main import main; main()"
    return [sys.executable, "-c", code, "check", "run.toml", "--debug", *arguments]


@contextmanager
def debugging(folder, *arguments, first=""):
    ours, theirs = pty.openpty()
    # Ctrl-C becomes a signal only on a process's controlling terminal.
    command = check_command(f"import fcntl, termios; fcntl.ioctl(0, termios.TIOCSCTTY, 0)\n{first}", *arguments)
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), theirs)
    environment = os.environ | {"TERM": "dumb", "PYTHONBREAKPOINT": ""}
    with subprocess.Popen(command, cwd=folder, env=environment, start_new_session=True, **streams) as process:
        try:
            yield Terminal(process, ours, theirs)
        finally:
            process.kill()
            os.close(ours)
            os.close(theirs)


def test_pdb_stops_in_the_agent_its_tool_and_its_rewards_for_longer_than_the_timeout(folder):
    with debugging(folder, "--example", "2") as terminal:
        terminal.expect(PROMPT)
        assert "'q2'" in terminal.ask("p example['question']")
        assert f"({terminal.process.pid}, False)" in terminal.ask("p os.getpid(), 'torch' in sys.modules")
        # An IDE stops every thread, those that watch the model's worker included.
        terminal.process.send_signal(signal.SIGSTOP)
        time.sleep(2)
        terminal.process.send_signal(signal.SIGCONT)
        for place in ("the agent", "the tool", "the reward", "the group reward"):
            assert f"'{place}'" in terminal.ask("p inside")
            time.sleep(0.3)
            terminal.type("c\n")
            terminal.expect("Trained tokens" if place == "the group reward" else PROMPT)
        assert terminal.end() == 0 and terminal.family
    assert "--- Episode: ok, reward 0.75" in terminal.text and "Logged: calls 1" in terminal.text


def test_an_exception_in_a_plain_agent_is_shown_and_examined_and_not_retried(folder):
    with debugging(folder, "--task", "raises") as terminal:
        terminal.expect(PROMPT)
        assert re.search(r"(?s)Traceback.*return {}\[reply.text\].*KeyError: 'yes'", terminal.ask("c"))
        assert "'YES'" in terminal.ask("p reply.text.upper()")
        terminal.type("q\n")
        assert terminal.end() == 1
    assert re.findall(r"^attempt \d", terminal.text, re.MULTILINE) == ["attempt 0"]
    assert "--- Episode: failed" in terminal.text


def test_quitting_pdb_ends_an_agent_that_catches_every_exception_and_its_program(folder, no_model):
    with debugging(folder, "--task", "stubborn", first=no_model) as terminal:
        terminal.expect(PROMPT)
        assert ["sleep", "600"] in [each.cmdline() for each in terminal.family]
        terminal.type("q\n")
        assert terminal.end() == 130
    assert terminal.text.count("(Pdb)") == 1 and "Traceback" not in terminal.text


@pytest.mark.parametrize(("task", "sign"), [("hangs", "hanging"), ("blocks", "hanging"), ("waits_in_pdb", PROMPT)])
def test_ctrl_c_ends_it_and_says_where_it_was(folder, no_model, task, sign):
    if task == "waits_in_pdb":  # So that the signal comes while the command looks after its workers.
        no_model += "debugging._HANDLING_SECONDS = 5"
    with debugging(folder, "--task", task, first="" if task == "hangs" else no_model) as terminal:
        terminal.expect(sign)
        time.sleep(0.3)
        terminal.type("\x03")
        assert terminal.end() == 130
    assert re.search(rf'mine.py", line \d+, in {task}', terminal.text) and terminal.text.endswith("Interrupted.\n")


def test_after_continue_ctrl_c_goes_back_to_pdb_which_can_still_quit(folder, no_model):
    with debugging(folder, "--task", "goes_on", first=no_model) as terminal:
        terminal.expect(PROMPT)
        terminal.type("c\n")
        terminal.expect("hanging\n")
        terminal.type("\x03")
        terminal.expect(PROMPT)
        terminal.type("q\n")
        assert terminal.end() == 130
    assert terminal.text.endswith("Interrupted.\n")


def test_pdb_reads_a_piped_stdin_and_quits_at_its_end(folder, no_model):
    command, environment = check_command(no_model, "--task", "waits_in_pdb"), os.environ | {"PYTHONBREAKPOINT": ""}
    done = subprocess.run(
        command, cwd=folder, env=environment, input=b"p example['question']\n", capture_output=True, timeout=PATIENCE
    )
    assert b"(Pdb) 'q1'" in done.stdout and done.returncode == 130


def test_python_plays_the_episode_that_workers_would_also_under_a_notebooks_event_loop(tiny, capsys):
    seen = []

    def agent(policy, example):
        seen.append(os.getpid())
        reply = policy.chat(example["messages"], max_tokens=6)
        print("said", len(reply.text))
        policy.log("length", len(reply.text))

    def reward(episode):
        print("scoring")
        return len(episode.answer)

    async def cell():
        return rw.evaluate(**arguments, debug=True)

    arguments = {"model": tiny(), "tasks": [rw.Task("t", agent, data=[{"question": "hi"}], reward=reward)]}
    here, in_workers = asyncio.run(cell()), rw.evaluate(**arguments)
    (episode,), (expected,) = here.episodes, in_workers.episodes
    assert seen == [os.getpid()] and here.scores == in_workers.scores
    assert here.scores["t"]["logged"] == {"length": len(episode.answer)}
    assert episode.output == expected.output == f"said {len(episode.answer)}\nscoring\n" == capsys.readouterr().out
    turn = episode.turns[0]
    assert (episode.id, turn.token_ids) == (expected.id, expected.turns[0].token_ids)
    flat = flat_logprobs(plain_model(tiny()), turn.prompt_ids, turn.token_ids).tolist()
    assert turn.logprobs == pytest.approx(flat, abs=1e-4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--debug", "--task", "raise"], "Did you mean `raises`"),
        (["--debug", "--example", "4"], "has 3 examples, so there is no example 4"),
        (["--example", "1"], "chooses the episode of --debug"),
    ],
)
def test_a_wrong_choice_is_refused_before_the_model_loads(folder, arguments, message):
    result = CliRunner().invoke(app, ["check", str(folder / "run.toml"), *arguments])
    assert result.exit_code == 2 and message in result.output
