"""Whole runs that must stop because the gradient is not finite, or because the sampler and the learner disagree."""

import math

import pytest
from safetensors.torch import load_file
from transformers import AutoTokenizer

import rollwright as rw
from integration.runs import vowel_task
from tiny_models import TEMPLATE

OWN_TEMPLATE = "?" + TEMPLATE


def train(model, out, **options):
    task = vowel_task("t", chat_template=OWN_TEMPLATE)
    return rw.train(model=model, tasks=task, out=out, groups_per_step=2, group_size=4, lr=1e-2, **options)


def test_a_run_whose_every_gradient_is_nan_stops_at_its_third_step(tiny, tmp_path):
    with pytest.raises(rw.RunError, match="not finite, and 3 steps in a row"):
        train(tiny(), tmp_path, steps=50, loss=lambda batch: batch.logprobs * math.nan)
    assert [row["skipped"] for row in rw.open_run(tmp_path).metrics()] == [1, 1, 1]
    assert not (tmp_path / "model").exists()


def test_a_step_that_shows_a_broken_sampler_is_not_learned_even_after_a_resume(tiny, tmp_path):
    (flag := tmp_path / "broken").touch()

    def loss(batch):
        """It runs in the model's process, where it breaks the sampler for the steps after the first."""
        from rollwright.sampler.sequence import Sequence

        if flag.exists():
            flag.unlink()
            append = Sequence.append

            def shifted(sequence, token, version):
                append(sequence, token | {"logprobs": token["logprobs"] - min(version, 1)}, version)

            Sequence.append = shifted
        return -batch.advantages * batch.logprobs

    options = {"steps": 4, "max_lag": 0, "loss": loss, "checkpoint_every": 1, "keep_checkpoints": 4}
    with pytest.raises(rw.RunError, match=r"differ by 1 on average.*Step 2 was not trained on"):
        train(tiny(), tmp_path / "run", **options)
    run = train(tiny(), tmp_path / "run", **options)
    assert [row["skipped"] for row in run.metrics()] == [0, 1, 0, 0]
    assert AutoTokenizer.from_pretrained(run.model_path).chat_template == OWN_TEMPLATE
    norms = [
        load_file(run.path / f"checkpoints/step-{step:06d}/model.safetensors")["model.norm.weight"]
        for step in (1, 2, 3)
    ]
    assert norms[0].equal(norms[1]) and not norms[1].equal(norms[2])
