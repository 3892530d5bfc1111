"""TRL's own trainers generate and score one batch. We get the same rewards, and must give the same advantages."""

import pytest
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer, RLOOConfig, RLOOTrainer
from trl.rewards import get_soft_overlong_punishment

from algorithms.batches import advantages, batch_builder, episode, group, step, turn

WEIGHTS = {"right": 2.0, "tidy": 0.5}
# A mixed group, a flat one, one with a part that some lack, and one with an episode that nothing could score.
PARTS = {
    "right": [1, 0, 0, 1, 1, 1, 1, 1, 0, 1, 0, 0, 1, None, 0, 0],
    "tidy": [3, 7, 1, 0, 2, 2, 2, 2, 5, None, 1, 9, 0, None, 4, 1],
}


def our_groups():
    rows = [{name: values[n] for name, values in PARTS.items() if values[n] is not None} for n in range(16)]
    totals = [sum(WEIGHTS[name] * value for name, value in row.items()) if row else None for row in rows]
    episodes = [episode(total, rewards=row) for total, row in zip(totals, rows, strict=True)]
    return [group(*episodes[start : start + 4]) for start in range(0, 16, 4)]


@pytest.mark.parametrize(
    ("name", "trainer", "config", "options"),
    [
        ("grpo", GRPOTrainer, GRPOConfig, {}),
        ("dr_grpo", GRPOTrainer, GRPOConfig, {"scale_rewards": "none"}),
        ("gdpo", GRPOTrainer, GRPOConfig, {"multi_objective_aggregation": "normalize_then_sum"}),
        ("rloo", RLOOTrainer, RLOOConfig, {}),
    ],
    ids=["grpo", "dr_grpo", "gdpo", "rloo"],
)
def test_advantages_are_those_of_trl(name, trainer, config, options, tiny, tmp_path):
    rows = [{"prompt": "abcd"[n // 4]} for n in range(16)]
    sizes = {"num_generations": 4, "per_device_train_batch_size": 16, "max_completion_length": 1, "max_steps": 1}
    plain = {"beta": 0.0, "use_cpu": True, "bf16": False, "report_to": "none"}
    theirs = trainer(
        model=tiny(),
        args=config(output_dir=str(tmp_path), reward_weights=list(WEIGHTS.values()), **sizes, **plain, **options),
        reward_funcs=[lambda values=values, **_: values for values in PARTS.values()],
        train_dataset=Dataset.from_list(rows),
    )
    theirs.model.train()
    expected = theirs._generate_and_score_completions(rows)["advantages"].tolist()
    ours = advantages(name, *our_groups(), weights=WEIGHTS)
    # TRL adds 1e-4 to a deviation where we add 1e-6, and gives 0 where we leave an episode out.
    assert [value or 0.0 for value in ours] == pytest.approx(expected, rel=5e-4, abs=2e-4)
    assert [n for n, value in enumerate(ours) if value is None] == [13]


def test_the_overlong_penalty_is_that_of_trl():
    episodes = group(*(episode(0, turn(tokens=count)) for count in range(1, 111)))
    expected = get_soft_overlong_punishment(100, 20)([each.turns[0].token_ids for each in episodes])
    assert [
        train_episode.reward for train_episode in step(batch_builder(shaping="overlong"), episodes)
    ] == pytest.approx(expected)
