"""A vision run whose sampler is apart from its learner, and which learns a lost step again from the journal."""

import shutil

import rollwright as rw
from model.flat_vision import Oracle
from model.watching import ROWS, assert_sampled_as_transformers_would, watching_task
from rollwright.store.entries import Kind, read_entries
from tiny_vision_models import save_tiny_vision_model


def test_a_step_with_images_is_learned_again_to_the_same_weights(tmp_path):
    save_tiny_vision_model("qwen3_vl", tmp_path / "tiny")
    settings = {"model": tmp_path / "tiny", "tasks": [watching_task(ROWS)], "out": tmp_path / "out", "lr": 1e-2}
    settings |= {"groups_per_step": 2, "group_size": 2, "max_lag": 0, "checkpoint_every": 1}
    run = rw.train(steps=2, **settings)
    shutil.move(run.model_path, tmp_path / "after two")
    shutil.rmtree(run.path / "checkpoints/step-000002")

    run = rw.train(steps=3, pools={"sampler": {"kind": "sampler"}}, **settings)
    assert "from the checkpoint of step 1" in (run.path / "train.log").read_text()
    assert all(row["logprob_gap"] < 1e-4 for row in run.metrics())
    last = [episode for episode in run.episodes() if episode.step == 3]
    assert len(last) == 4
    assert_sampled_as_transformers_would(Oracle(tmp_path / "after two"), last)
    assert len(list(read_entries(run.path / "journal", Kind.IMAGE))) == 5
