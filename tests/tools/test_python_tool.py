import asyncio
import json
import pickle

import cloudpickle
import pytest

from rollout.support import hermes, model, run, search, user
from rollwright import SettingsError, tools


def call(name, **arguments):
    return hermes(json.dumps({"name": name, "arguments": arguments}))


@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("print(6 * 7)", "42"),
        ("6 * 7", "[no output: use print() to see a value]"),
        ("print(1); exit('bad')", "1\nbad\n[exit code 1]"),
    ],
)
def test_the_model_reads_what_its_program_did(bubblewrap, code, expected):
    m, agent = model(), pickle.loads(cloudpickle.dumps(tools.agent([tools.python()])))
    episode = run(m, agent, [m.says(call("python", code=code)), m.says("done")], {"messages": [user("q")]})
    assert (episode.status, episode.answer, episode.turns[1].parent) == ("ok", "done", 0)
    assert episode.turns[1].messages[-1]["content"] == expected


def test_a_slow_program_is_stopped(bubblewrap):
    assert asyncio.run(tools.python(timeout=0.2)("while True: pass")) == "[stopped after 0.2 seconds]"


def test_a_broken_sandbox_fails_the_episode(broken_bubblewrap):
    m = model()
    episode = run(m, tools.agent([tools.python()]), [m.says(call("python", code="1"))] * 2, {"messages": [user("q")]})
    assert (episode.status, len(episode.turns)) == ("failed", 1)
    assert "No permissions" in episode.reason


def test_a_missing_sandbox_is_refused_before_training(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(SettingsError, match="bubblewrap"):
        tools.python()
    assert asyncio.run(tools.python(unsafe_no_sandbox=True)("print(1)")) == "1"


@pytest.mark.parametrize(("own", "expected"), [([], "Ours."), ([{"role": "system", "content": "Own."}], "Own.")])
def test_the_agent_stops_at_its_last_turn_and_keeps_an_examples_system_prompt(own, expected):
    m, names = model(), []

    def search(name: str) -> None:
        names.append(name)

    agent = tools.agent([search], system="Ours.", max_turns=3)
    episode = run(m, agent, [m.says(hermes())] * 9, {"messages": [*own, user("q")]})
    assert (episode.status, len(episode.turns), names) == ("ok", 3, ["Ada", "Ada"])
    assert episode.turns[0].messages == [{"role": "system", "content": expected}, user("q")]


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (lambda: tools.agent(search), "a list"),
        (lambda: tools.agent([{"name": "x"}]), "as a schema"),
        (lambda: tools.agent([search], max_turns=0), "max_turns"),
        (lambda: tools.python(timeout=float("nan")), "timeout"),
        (lambda: tools.python(unsafe_no_sandbox="false"), "True or False"),
        (lambda: tools.search(["x"], name="two words"), "name"),
    ],
)
def test_bad_options_name_the_cause(make, cause):
    with pytest.raises(SettingsError, match=cause):
        make()
