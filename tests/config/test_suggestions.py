"""A suggestion is made for a slip of the hand, and never for a name that means something else."""

import pytest

import rollwright as rw
from rollwright.config.settings import Settings, parse_settings
from rollwright.utils.checks import closest, suggest


def refusal(key):
    task = rw.Task("a", data=[], reward=len)
    with pytest.raises(rw.SettingsError, match=f"Unknown setting `{key}`") as caught:
        parse_settings({"model": "owner/name", "out": "run", "tasks": [task], key: 1})
    return str(caught.value)


@pytest.mark.parametrize(
    "key",
    [
        *("weight_sync", "lora_bias", "max_norm", "warmup_epochs", "eval_batch_size"),
        *("min_tokens", "max_rounds", "checkpoint_dir", "cache_dir", "log_steps", "image_size", "eval", "_"),
    ],
)
def test_a_name_that_only_shares_a_word_gets_no_suggestion(key):
    assert refusal(key) == f"Unknown setting `{key}`. docs/settings.md lists those that there are."


@pytest.mark.parametrize(
    ("key", "advice"),
    [
        ("weight_stor", "Did you mean `weight_store`"),
        ("GroupSize", "Did you mean `group_size`"),
        ("max-lag", "Did you mean `max_lag`"),
        ("max_lga", "Did you mean `max_lag`"),
        ("temprature", "Did you mean `temperature`"),
        ("num_epochs", "Did you mean `epochs`"),
        ("warmup", "Did you mean `warmup_steps`"),
        ("max_token", "Set `max_tokens` on a task"),
    ],
)
def test_a_slip_gets_the_right_one(key, advice):
    assert advice in refusal(key)


def test_no_dropped_or_swapped_letter_leads_to_another_setting():
    for name in [name for name in Settings.model_fields if len(name) > 4]:
        for at in range(len(name) - 1):
            for typed in (name[:at] + name[at + 1 :], name[:at] + name[at + 1] + name[at] + name[at + 2 :]):
                assert closest(typed, Settings.model_fields) in (name, None), typed


@pytest.mark.parametrize("name", ["dapo", "dpo", "sapo"])
def test_another_method_is_not_taken_for_a_misspelling(name):
    assert suggest(name, ["ppo", "gspo", "dppo"]) == "Choose from: ppo, gspo, dppo."
