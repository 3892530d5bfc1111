"""Prints and logged numbers in a real run: its metrics, its tracker, its journal and its exports. And on two ranks."""

import json
import math
from statistics import fmean

import pyarrow.parquet
import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import rollwright as rw
from algorithms.flat_losses import algorithm_of, learn, stale_groups
from algorithms.test_logged import expected_of, logging, of_components
from flat_reference import plain_model
from learner.process_groups import on_ranks
from rollwright.algorithms import log, needs
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.store.export import export_episodes

KEY = "sk-Zq81LmXw03PvTy66RbNd"


def test_a_run_keeps_and_averages_them_whatever_was_logged(tiny, tmp_path, monkeypatch):
    async def agent(policy, example):
        reply = await policy.chat(example["messages"])
        print(policy.info.episode_id, "uses", KEY, policy.api_key)
        policy.log("tokens", reply.usage["completion_tokens"])
        for value in (math.nan, 1e308, 1e30):
            policy.log("wild", value)
        if policy.info.index == 1:
            for number in range(3000):
                policy.log(f"{policy.info.episode_id} {number}", number)
            raise NotImplementedError

    def length(completions, log_metric):
        print("scoring with", KEY)
        log_metric("group", len(completions))
        return list(range(len(completions)))

    def keeps(episodes):
        log("size", len(episodes))
        return True

    @needs("token")
    def loss(batch):
        log("sampled", batch.sampled_logprobs)
        return -batch.advantages * batch.logprobs

    monkeypatch.setenv("SERVICE_API_KEY", KEY)
    data = [{"question": f"q{number}"} for number in range(5)]
    task = rw.Task("t", agent, data=data[1:], eval_data=data[:1], reward=length, max_tokens=4)
    settings = {"model": tiny(), "tasks": [task], "out": tmp_path / "run", "groups_per_step": 2, "group_size": 3}
    settings |= {"loss": loss, "group_filter": keeps, "trackers": ["tensorboard"], "max_lag": 0}
    run = rw.train(**settings, steps=2)
    assert rw.train(**settings, steps=2).metrics() == run.metrics()  # It reads the journal as a resume does.

    episodes, steps = run.episodes(), run.metrics()
    assert [metrics["step"] for metrics in steps] == [1, 2]
    for metrics in steps:
        turns = [episode.turns[0] for episode in episodes if episode.step == metrics["step"]]
        assert (metrics["failed"], metrics["log/t/group"], metrics["algorithm/group_filter/size"]) == (2, 2, 3)
        assert metrics["log/t/tokens"] == pytest.approx(fmean(len(turn.token_ids) for turn in turns))
        assert metrics["algorithm/loss/sampled"] == pytest.approx(fmean(p for turn in turns for p in turn.logprobs))
        assert metrics["log/t/wild"] == pytest.approx(1e30) and metrics["log_names_left_out/t"] == 2 * 126 + 3 - 128
    for episode in episodes:
        assert episode.output.startswith(f"{episode.id} uses <hidden:$SERVICE_API_KEY> <hidden:api_key>\n")
        assert episode.output.endswith("scoring with <hidden:$SERVICE_API_KEY>\n") == (episode.status == "ok")
    assert {episode.logged.get("group") for episode in episodes if episode.status == "ok"} == {2}

    board = EventAccumulator(str(run.path / "tensorboard")).Reload()
    assert [each.value for each in board.Scalars("train/log/t/tokens")] == pytest.approx(
        [metrics["log/t/tokens"] for metrics in steps]
    )
    assert board.Scalars("eval/log/t/tokens")[-1].value == len(run.episodes("eval")[-1].turns[0].token_ids)

    for name in ("e.jsonl", "e.parquet"):
        export_episodes(run, tmp_path / name, "train")
    kept = [(episode.output, episode.logged) for episode in episodes]
    lines = map(json.loads, (tmp_path / "e.jsonl").read_text().splitlines())
    assert [(row["output"], row["logged"]) for row in lines] == kept
    rows = pyarrow.parquet.read_table(tmp_path / "e.parquet").to_pylist()
    assert [(row["output"], json.loads(row["logged"])) for row in rows] == kept


def test_two_ranks_report_the_means_over_all_tokens(tiny):
    folder, groups = tiny(), stale_groups(plain_model(tiny()))
    pairs = [logging(scope) for scope in ("token", "batch")]
    algorithms = [algorithm_of(loss=loss, loss_weights=weight, minibatches=2) for loss, weight in pairs]

    def work(process_group):
        model = load_policy_model(folder, process_group=process_group)
        learners = [Learner(model, objective=each.objective, micro_batch_tokens=24) for each in algorithms]
        return [learn(learner, each, groups)[0] for learner, each in zip(learners, algorithms, strict=True)]

    reported = [of_components(metrics) for of_rank in on_ranks(2, work) for metrics in of_rank]
    assert reported == [expected_of("loss", groups) | expected_of("loss_weights", groups)] * 4
