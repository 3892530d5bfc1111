"""Reward models against TRL's own trainer, with published weights, and in whole runs."""

import json
import os
import subprocess
import sys
from statistics import fmean

import pytest
from datasets import Dataset
from transformers import pipeline
from trl import GRPOConfig, GRPOTrainer

import rollwright as rw
from integration.mock_hub import NAME, serving
from rewards.episodes import episode, rewards, turn
from rewards.reward_models import plain, save_classifier
from rollwright.rewards import reward_model

SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
RANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
REPLIES = ["Paris is the capital of France.", "I hate these dull questions.", "What a lovely thing to ask!"]
CODE = """
from transformers import LlamaForSequenceClassification

class Shifted(LlamaForSequenceClassification):
    def forward(self, **inputs):
        output = super().forward(**inputs)
        output.logits = output.logits + 100
        return output
"""
SCRIPT = """
import sys, rollwright as rw

reward = {"name": "reward_model", "model": sys.argv[2]}
task = rw.Task("t", data=[{"prompt": "say a"}], reward=reward, max_tokens=4)
rw.train(model=sys.argv[1], tasks=[task], out="out", steps=int(sys.argv[3]), group_size=2, trust_remote_code=True)
assert "torch" not in sys.modules
if sys.argv[3] == "1":
    assert rw.evaluate(model=sys.argv[1], tasks=[task], trust_remote_code=True, debug=True).episodes[0].reward > 50
"""


def replies_to(question, replies):
    return [episode(turn(text, messages=[{"role": "user", "content": question}])) for text in replies]


@pytest.mark.parametrize("conversational", [True, False])
@pytest.mark.parametrize("pad", [{}, {"pad_token_id": None}], ids=["padded", "no pad in its config"])
def test_scores_are_those_of_trl(tiny, tmp_path, conversational, pad):
    folder, replies = save_classifier(tmp_path / "rm", **pad), ["so.", "because the light is scattered", "no idea", "b"]
    config = GRPOConfig(output_dir=str(tmp_path), num_generations=4, use_cpu=True, bf16=False, report_to="none")
    trainer = GRPOTrainer(tiny(), folder, config, train_dataset=Dataset.from_list([{"prompt": "a"}] * 8))
    prompts, completions = ["why?"] * 4, replies
    if conversational:
        prompts = [[{"role": "user", "content": text}] for text in prompts]
        completions = [[{"role": "assistant", "content": text}] for text in replies]
    expected = trainer._calculate_rewards([{}] * 4, prompts, completions, [[]] * 4)[:, 0].tolist()
    ours = rewards(
        *replies_to("why?", replies), reward=folder if conversational else reward_model(folder, reads="text")
    )
    assert ours == pytest.approx(expected, abs=1e-5) and len(set(ours)) == 4


def test_a_published_cross_encoder_scores_as_in_transformers():
    question = "What is the capital of France?"
    tokenizer, logits = plain(RANKER)
    ours = rewards(*replies_to(question, REPLIES), reward=reward_model(RANKER))
    assert ours == pytest.approx([float(logits(tokenizer(question, text))) for text in REPLIES], abs=1e-4)
    assert max(ours) == ours[0]


def test_a_run_learns_what_a_published_classifier_likes(tiny, tmp_path):
    async def review(policy, example):
        await policy.chat(example["messages"], choices=["awful", "lovely", "dull", "terrible"])

    reward = {"name": "reward_model", "model": SENTIMENT, "label": "POSITIVE", "reads": "reply"}
    task = rw.Task("t", review, data=[{"prompt": "how was it?"}], reward=reward, timeout=2)
    settings = {"steps": 12, "groups_per_step": 2, "lr": 3e-3, "max_lag": 0}
    run = rw.train(model=tiny("gentle"), tasks=[task], out=tmp_path / "run", **settings)
    classify, episodes = pipeline("text-classification", SENTIMENT, top_k=None), run.episodes()
    for answer in {each.answer for each in episodes}:
        (expected,) = (each["score"] for each in classify([answer])[0] if each["label"] == "POSITIVE")
        assert all(each.reward == pytest.approx(expected, abs=1e-4) for each in episodes if each.answer == answer)
    assert {each.status for each in episodes} == {"ok"}
    means = [row["reward"] for row in run.metrics()]
    assert fmean(means[:2]) < 0.4 and fmean(means[-4:]) > 0.7


def test_a_model_with_no_trained_head_stops_the_run_before_it_has_a_folder(tiny, tmp_path):
    task = rw.Task("t", data=[{"prompt": "a"}], reward=tiny("qwen3"))
    with pytest.raises(rw.SettingsError, match="its scores would be random"):
        rw.train(model=tiny(), tasks=[task], out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def save_with_code(folder, seed=0):
    save_classifier(folder, seed=seed)
    (folder / "shifted.py").write_text(CODE)
    config = json.loads((folder / "config.json").read_text())
    config["auto_map"] = {"AutoModelForSequenceClassification": "shifted.Shifted"}
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.slow
def test_a_resume_keeps_the_commit_and_code_runs_only_if_it_is_trusted(tiny, tmp_path):
    first = save_with_code(tmp_path / "first")
    with serving() as hub:
        commit = hub.push(first)
        for steps in (1, 2):
            cache = tmp_path / f"cache{steps}"
            variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(cache), "HF_MODULES_CACHE": str(cache / "code")}
            environment = os.environ | variables | {"HF_TOKEN": "unused", "HF_HUB_OFFLINE": "0"}
            command = [sys.executable, "-c", SCRIPT, tiny(), NAME, str(steps)]
            done = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True, timeout=300)
            assert done.returncode == 0, done.stderr
            hub.push(save_with_code(tmp_path / f"pushed{steps}", seed=steps))
    assert {each for each, _ in hub.downloads} == {commit}
    episodes = rw.open_run(tmp_path / "out").episodes()
    untrusted = rewards(*(episode(*each.turns) for each in episodes), reward=first)
    assert {each.step for each in episodes} == {1, 2}
    assert [each.reward - 100 for each in episodes] == pytest.approx(untrusted, abs=1e-4)
