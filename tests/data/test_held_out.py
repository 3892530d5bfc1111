"""Held-out examples that are also trained on, and what `rollwright check` hides from rewards."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

import rollwright as rw
from rollwright.config.settings import parse_settings
from rollwright.data import load_for_evaluation, load_for_training
from rollwright.driver.evaluation import run_trial
from rollwright.types.request import Endpoint

SEEN = {"question": "2 + 2?", "answer": "4", "id": 1}
NEW = {"question": "3 + 3?", "answer": "6"}
CIRCULAR = {"city": "Oslo"}
CIRCULAR["self"] = CIRCULAR


def evaluated(data, eval_data, limit=None):
    return load_for_evaluation([rw.Task("t", len, data=data, eval_data=eval_data)], limit)[0]


@pytest.mark.parametrize(
    ("trained", "held_out", "shared"),
    [
        (SEEN, SEEN, True),
        (SEEN, {"id": 2, "problem": "2 + 2? ", "final_answer": 4}, True),
        (SEEN, {"prompt": [{"content": [{"type": "text", "text": "2 + 2?"}], "role": "user"}], "target": ["4"]}, True),
        ({"city": "Oslo", "n": 1}, {"n": "1", "city": "Oslo"}, True),
        (CIRCULAR, CIRCULAR, True),
        (SEEN, SEEN | {"answer": "5"}, False),
        (SEEN, SEEN | {"question": "2 * 2?"}, False),
        ({"city": "Oslo", "n": 1}, {"city": "Oslo", "n": 2}, False),
    ],
)
def test_an_example_is_shared_by_its_prompt_and_target(trained, held_out, shared):
    data = evaluated([trained], [held_out, NEW])
    assert (len(data.held_out), data.held_out[-1]["target"]) == (2 - shared, "6")
    assert any("1 of 2 examples are also in `data`, and are left out" in note for note in data.notes) == shared


def test_a_prompt_that_another_task_trains_on_is_left_out_but_a_bare_seed_is_its_own():
    tasks = [
        rw.Task("a", len, data=[{"seed": 0}], eval_data=[NEW, SEEN, {"seed": 1}]),
        rw.Task("b", len, data=[SEEN, {"seed": 1}]),
    ]
    a, b = load_for_training(tasks)
    assert (a.left_out, b.left_out) == ({1}, set())
    assert "1 of 3 examples are also in the `data` of 'b'" in a.notes[-1]
    scored = [[example.get("target") for example in task.held_out] for task in load_for_evaluation(tasks, None)]
    assert scored == [["6", None], ["4", None]]


def test_the_limit_counts_only_examples_that_are_scored():
    def made(seed):
        return {"question": f"{seed}?"}

    data = evaluated([made(0), made(2)], made, limit=2)
    assert [example["question"] for example in data.held_out] == ["1?", "3?"]


@pytest.mark.parametrize(
    ("data", "note"),
    [
        ([NEW, SEEN], "every example is also in `data`"),
        ("gone.jsonl", "cannot be compared"),
        (iter([SEEN]), "iterator"),
    ],
)
def test_a_set_that_is_scored_whole_is_reported(data, note):
    loaded = evaluated(data, [SEEN, NEW])
    assert len(loaded.held_out) == 2
    assert [note in each for each in loaded.notes] == [True]


@pytest.fixture(scope="module")
def always_four():
    class Model(BaseHTTPRequestHandler):
        def do_POST(self):
            self.rfile.read(int(self.headers["Content-Length"]))
            choice = {"index": 0, "message": {"role": "assistant", "content": "4"}, "finish_reason": "stop"}
            body = json.dumps({"choices": [choice]}).encode()
            self.send_response(200)
            self.send_header("Content-Length", str(len(body)))
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Model) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}/v1"
        server.shutdown()


def test_a_model_that_knows_only_its_training_data_scores_nothing(always_four, capfd):
    task = rw.Task("t", data=[SEEN], eval_data=[SEEN, NEW, SEEN], reward="exact")
    scores = rw.evaluate(model="m", tasks=[task], base_url=always_four).scores["t"]
    assert (scores["reward"], scores["examples"]) == (0, 1)
    assert "2 of 3 examples are also in `data`" in " ".join(capfd.readouterr().err.split())


def test_a_check_is_played_and_scored_as_training_is(always_four):
    async def agent(policy, example):
        await policy.chat(example["messages"])
        policy.notes["split"] = policy.info.split

    def evaluating(episodes):
        return [episode.step is not None for episode in episodes]

    task = rw.Task("t", agent, data=[NEW], eval_data=[SEEN], group_reward=["majority_vote", evaluating])
    settings = parse_settings({"model": "owner/name", "out": ".", "tasks": task, "group_size": 2})
    episodes, _ = run_trial(settings, limit=1, endpoint=Endpoint(base_url=always_four, model="m"), as_in_training=True)
    seen = [(episode.example["target"], episode.info["split"], episode.rewards) for episode in episodes]
    assert seen == [("6", "train", {"majority_vote": 1, "evaluating": 0})] * 2
