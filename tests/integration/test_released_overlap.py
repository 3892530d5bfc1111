"""The release scored held-out examples that it also trained on. Its runs resume, and then leave them out."""

import rollwright as rw
from integration.test_released_runs import python, release, train_until, write_examples  # noqa: F401

TRAIN = """
import asyncio, os, sys, rollwright as rw

async def agent(policy, example):
    await policy.chat(example["messages"], max_tokens=2)
    if os.environ.get("HOLD") and example["n"] in (1, 8):
        await asyncio.sleep(600)
    return example["n"] + policy.info.index

task = rw.Task("t", agent, data="train.jsonl", eval_data="held_out.jsonl")
rw.train(model=sys.argv[1], tasks=[task], out="out", steps=1, groups_per_step=2, group_size=2)
"""


def test_a_run_that_was_killed_in_an_evaluation_of_shared_examples_resumes(release, tiny, tmp_path):  # noqa: F811
    (tmp_path / "train.py").write_text(TRAIN)
    write_examples(tmp_path / "train.jsonl", [0, 1])
    write_examples(tmp_path / "held_out.jsonl", [0, 6, 1, 8])
    out = tmp_path / "out"

    def is_evaluating():
        return (out / "train.log").exists() and len(rw.open_run(out).episodes("eval")) >= 2

    train_until(is_evaluating, release, tmp_path, tiny(), HOLD="1")
    assert not rw.open_run(out).evaluations()

    python(tmp_path, "train.py", tiny())
    run = rw.open_run(out)
    assert [(row["step"], row["episodes"], row["reward"]) for row in run.evaluations()] == [(0, 2, 7), (1, 2, 7)]
    assert sorted(episode.example["n"] for episode in run.episodes("eval") if episode.step == 0) == [0, 6, 8]
    assert "2 of 4 examples are also in `data`" in (out / "train.log").read_text()
