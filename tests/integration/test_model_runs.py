"""What whole runs save, and what they refuse to start or to save."""

import json
import math
import shutil

import pytest
import torch
from transformers import AutoTokenizer, pipeline

import rollwright as rw
from integration.runs import QUESTIONS, vowel_task
from tiny_models import TEMPLATE, save_base_model


def test_a_base_model_that_learned_to_end_its_turn_ends_it_in_a_pipeline(tmp_path):
    save_base_model(tmp_path / "base")
    data = [{"messages": [*example["messages"], {"role": "assistant", "content": "paris"}]} for example in QUESTIONS]
    task = rw.Task("t", "imitate", data=data)
    options = {"loss": "supervised", "steps": 30, "groups_per_step": 2, "lr": 1e-2, "precision": "bf16"}
    run = rw.train(model=tmp_path / "base", tasks=task, out=tmp_path / "run", **options)
    talk = pipeline("text-generation", str(run.model_path))
    assert (
        talk.model.dtype == torch.bfloat16 and AutoTokenizer.from_pretrained(run.model_path).chat_template == TEMPLATE
    )
    for folder in (run.model_path, run.path / "checkpoints" / "step-000030"):
        talk = pipeline("text-generation", str(folder))
        answer = talk(QUESTIONS[0]["messages"], do_sample=False, max_new_tokens=20)
        assert answer[0]["generated_text"][-1]["content"] == "paris"


def test_a_run_of_one_step_with_a_nan_gradient_saves_no_model(tiny, tmp_path):
    pools = {"learner": {"kind": "learner"}}
    with pytest.raises(rw.RunError, match="learned nothing"):
        rw.train(
            model=tiny(),
            tasks=vowel_task("t"),
            out=tmp_path,
            steps=1,
            pools=pools,
            loss=lambda batch: batch.logprobs * math.nan,
        )
    assert not (tmp_path / "model").exists()


def test_a_model_that_cannot_fit_is_refused_before_its_weights_are_read(tiny, tmp_path):
    folder = shutil.copytree(tiny(), tmp_path / "huge", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"hidden_size": 2**18, "intermediate_size": 2**20}))
    with pytest.raises(rw.SettingsError, match=r"needs at least [\d.]+ GB of memory"):
        rw.train(model=folder, tasks=vowel_task("t"), out=tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()
