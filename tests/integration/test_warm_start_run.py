"""A whole warm start, from a config file."""

import json

import rollwright as rw
from flat_reference import plain_model
from rollwright.config.loading import read_config
from rollwright.config.settings import parse_settings
from rollwright.store.export import EPISODE_WRITERS
from tiny_models import tokenizer


def test_a_run_learns_exported_episodes(tiny, tmp_path):
    def played(number):
        first = [{"role": "user", "content": f"say {number}"}]
        second = [*first, {"role": "assistant", "content": "yes"}, {"role": "user", "content": "more"}]
        unused = {"prompt_ids": [], "token_ids": [], "logprobs": [], "versions": []}
        turns = [rw.Turn(messages=first, text="yes", **unused), rw.Turn(messages=second, text="no", parent=0, **unused)]
        return rw.Episode(id=str(number), task="t", example={}, group="g", reward=1.0, turns=turns)

    EPISODE_WRITERS[".parquet"]([played(number) for number in range(8)], tmp_path / "episodes.parquet")
    (tmp_path / "sft.toml").write_text(
        f"model = {json.dumps(tiny())}\nout = 'run'\nloss = 'supervised'\nepochs = 10\ngroups_per_step = 4\nlr = 1e-2\n"
        "[[tasks]]\nname = 'sft'\nagent = 'imitate'\ndata = 'episodes.parquet'"
    )
    settings = read_config(tmp_path / "sft.toml")
    assert parse_settings(settings).group_size == 1
    run = rw.train(**settings)

    metrics = run.metrics()
    assert len(metrics) == 20
    assert metrics[-1]["loss"] < metrics[0]["loss"] / 5
    assert {(step["lag_max"], step["tokens_trained"], step["failed"]) for step in metrics} == {(0, 4 * 7, 0)}
    assert max(step["logprob_gap"] or 0 for step in metrics) < 1e-3
    assert {tuple(turn.text for turn in episode.turns) for episode in run.episodes()} == {("yes", "no")}
    prompt = tokenizer()("<start>usay 3<end><start>a", return_tensors="pt")["input_ids"]
    assert tokenizer().decode(plain_model(run.model_path).generate(prompt, max_new_tokens=9)[0]).endswith("ayes<end>")
