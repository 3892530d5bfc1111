"""The examples still fit the API. They are loaded and checked up to the point where a model would be."""

import runpy
import sys
from pathlib import Path

import pytest

import rollwright as rw
from rollwright.config.loading import read_config
from rollwright.config.settings import parse_settings
from rollwright.data import load_task_data
from rollwright.rollout.task_code import load_code

EXAMPLES = Path(__file__).parents[2] / "examples"


class Loaded(Exception):
    pass


def load(**values):
    tasks = parse_settings(values).tasks
    raise Loaded(*[(load_code(task).name, bool(load_task_data(task).train)) for task in tasks])


@pytest.mark.parametrize("script", sorted(path.name for path in EXAMPLES.glob("*.py")))
def test_a_script_gets_as_far_as_training(script, tmp_path, monkeypatch):
    monkeypatch.setattr(rw, "train", load)
    monkeypatch.setattr(sys, "argv", [script, str(tmp_path)])
    with pytest.raises(Loaded, match="True"):
        runpy.run_path(str(EXAMPLES / script), run_name="__main__")


def test_the_config_files_get_as_far_as_training(tmp_path):
    rows = tmp_path / "rows.jsonl"
    rows.write_text('{"question": "1 + 1?", "answer": "#### 2"}')
    with pytest.raises(Loaded, match="gsm8k"):
        load(**read_config(EXAMPLES / "gsm8k.toml", [f"tasks.gsm8k.{key}={rows}" for key in ("data", "eval_data")]))
    with pytest.raises(Loaded, match=r"sums.*capitals.*code"):
        load(**read_config(EXAMPLES / "mix" / "mix.toml"))
