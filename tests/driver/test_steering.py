import json
from dataclasses import dataclass

import pytest

import rollwright as rw
from rollwright.config.settings import parse_settings
from rollwright.driver.steering import load_callbacks
from rollwright.store.manifest import recorded_settings

TASK = {"name": "t", "data": [{"prompt": "a"}], "reward": len}


class FromTrl:
    def on_step_end(self, args, state, control):
        pass


@dataclass
class Notifier:
    address: str

    def __call__(self, event, metrics, run):
        return self.address, event, run.path.name


async def awaited(event, metrics, run):
    pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"keep_best": True}, "no task has `eval_data`"),
        ({"patience": 2, "eval_every": 1}, "no task has `eval_data`"),
        ({"patience": 2, "tasks": [TASK | {"eval_data": [{"prompt": "b"}]}]}, "Set `eval_every`"),
        ({"callbacks": [FromTrl()]}, r"TrainerCallback.*def callback\(event, metrics, run\)"),
        ({"callbacks": FromTrl}, "TrainerCallback"),
        ({"callbacks": Notifier}, "is a class"),
        (
            {"callbacks": [lambda metrics: None]},
            r"called with \(event, metrics, run\), but the function takes \(metrics",
        ),
        ({"callbacks": awaited}, "is async"),
        ({"callbacks": {"step": print}}, "neither a function"),
        ({"callbacks": "absent.py:f"}, "does not exist"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(tmp_path, settings, message):
    with pytest.raises(rw.SettingsError, match=message):
        rw.train(**{"model": "owner/name", "tasks": [TASK], "out": tmp_path / "run"} | settings)
    assert not (tmp_path / "run").exists()


def test_callbacks_of_one_name_are_all_called_and_run_json_has_none_of_their_state():
    callbacks = [Notifier("first"), Notifier("second")]
    settings = parse_settings({"model": "owner/name", "tasks": [TASK], "out": "here", "callbacks": callbacks})
    answers = [call("step", {}) for call in load_callbacks(settings).values()]
    assert answers == [("first", "step", "here"), ("second", "step", "here")]
    assert json.dumps(recorded_settings(settings)["callbacks"]) == '["<Notifier>", "<Notifier>"]'
