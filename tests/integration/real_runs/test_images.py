"""From a row of data to an update, through the real policy, sampler, journal and learner."""
# ruff: noqa: F811 (fixtures are imported)

from contextlib import closing

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollwright as rw
from flat_reference import train_episodes
from model.flat_vision import Oracle, encodings, oracle  # noqa: F401
from model.watching import FRAMES, ROWS, assert_sampled_as_transformers_would, watching_task
from monitor.runs import real_run
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.store.journal import JournalWriter

SETTINGS = {"steps": 2, "groups_per_step": 2, "group_size": 2, "max_lag": 0, "lr": 1e-2}


def test_each_family_learns_from_images_that_are_encoded_once_and_again_from_the_journal(oracle, encodings, tmp_path):
    run = real_run(tmp_path, oracle.folder, [watching_task(ROWS)], **SETTINGS).run
    assert all(row["logprob_gap"] < 1e-4 < row["grad_norm"] for row in run.metrics())
    assert sorted(encodings) == sorted([*FRAMES, *(row["images"][0]["bytes"] for row in ROWS)])
    assert_sampled_as_transformers_would(oracle, [episode for episode in run.episodes() if episode.step == 1])

    learner = Learner(load_policy_model(oracle.folder))
    with closing(JournalWriter(tmp_path / "journal")) as journal:
        for (batch, groups), row in zip(journal.batches(0), run.metrics(), strict=True):
            for group in groups:
                learner.add(train_episodes(group))
            assert learner.finish_step(batch.lr).metrics["grad_norm"] == pytest.approx(row["grad_norm"], rel=1e-3)


@pytest.mark.parametrize("oracle", ["idefics3"], indirect=True)
def test_a_run_on_a_verl_file_samples_with_its_image_args_and_saves_them(oracle, tmp_path):
    pq.write_table(pa.Table.from_pylist(ROWS), data := tmp_path / "a.parquet")
    args = {"size": {"longest_edge": 24}, "max_image_size": {"longest_edge": 8}}
    settings = SETTINGS | {"lr": 1e-9, "image_args": args}
    run = rw.train(model=oracle.folder, tasks=[watching_task(data)], out=tmp_path / "out", **settings)
    assert all(row["logprob_gap"] < 1e-4 < row["grad_norm"] for row in run.metrics())
    assert run.episodes()[0].turns[0].images[0].tokens == 3 * 2 + 1
    assert_sampled_as_transformers_would(Oracle(run.model_path), run.episodes())
