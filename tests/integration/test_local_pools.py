"""Sampler and learner pools under the local runtime."""

import sys
from pathlib import Path

import pytest

import rollwright as rw
from integration.runs import QUESTIONS, assert_invariants, sampled_on, vowel_task

LOGGING_SERVER = """#!{python}
import asyncio, sys
sys.path.append("{tests}")
from sampler import sglang_stand_in as server

async def handle(self, request, inner=server.StandIn._handle):
    with open("{routes}", "a") as log:
        print(request.match_info["route"], file=log)
    return await inner(self, request)

async def main(options):
    async with server.StandIn(options).serving(options.port):
        await asyncio.Event().wait()

server.StandIn._handle = handle
asyncio.run(main(server.parse(sys.argv[3:])))
"""


@pytest.mark.slow
def test_a_run_moves_from_one_process_to_two_ranks_and_two_sampler_pools(tiny, tmp_path):
    options = {"model": tiny("gentle"), "out": tmp_path, "groups_per_step": 4, "lr": 5e-3, "eval_samples": 4}
    rw.train(tasks=[vowel_task("pinned", eval_data=QUESTIONS), vowel_task("free")], epochs=1, **options)
    pools = {"a": {"kind": "sampler"}, "b": {"kind": "sampler"}, "train": {"kind": "learner", "replicas": 2}}
    tasks = [vowel_task("pinned", eval_data=QUESTIONS, pool="b"), vowel_task("free")]
    run = rw.train(tasks=tasks, epochs=6, pools=pools, **options)
    assert "from the checkpoint of step 4" in (tmp_path / "train.log").read_text()
    assert_invariants(run)
    assert run.evaluations()[-1]["reward"] > run.evaluations()[0]["reward"] + 0.3
    assert {("pinned", "b"), ("free", "a")} <= set(sampled_on(run)) and ("pinned", "a") not in sampled_on(run)
    assert not list(tmp_path.glob(".rollwright.scratch*"))

    scores = rw.evaluate(model=run.model_path, tasks=tasks[:1], pools=pools, samples=4).scores
    assert scores["pinned"]["reward"] == pytest.approx(run.evaluations()[-1]["reward"], abs=0.02)


def test_a_server_sleeps_while_the_learner_has_its_turn(tiny, tmp_path):
    python, routes = tmp_path / "python", tmp_path / "routes"
    python.write_text(LOGGING_SERVER.format(python=sys.executable, tests=Path(__file__).parents[1], routes=routes))
    python.chmod(0o755)
    pools = {"sglang": {"kind": "sampler", "backend": "sglang", "python": str(python), "takes_turns": True}}
    options = {"epochs": 1, "groups_per_step": 2, "group_size": 4, "lr": 1e-3, "checkpoint_every": 2}
    run = rw.train(
        model=tiny(), tasks=vowel_task("t", eval_data=QUESTIONS), out=tmp_path / "run", pools=pools, **options
    )
    assert_invariants(run)
    asleep, naps = False, 0
    for route in routes.read_text().split():
        assert not (asleep and route in ("generate", "update_weights_from_disk"))
        naps += route == "release_memory_occupation"
        asleep = {"release_memory_occupation": True, "resume_memory_occupation": False}.get(route, asleep)
    assert naps >= 2  # At a lag of 1, two of the four steps can share a turn.
