import pytest
import torch
from transformers import get_cosine_schedule_with_warmup, get_linear_schedule_with_warmup

from rollwright.orchestrator.learner_sync import LrSchedule


@pytest.mark.parametrize(
    ("decay", "oracle"), [("linear", get_linear_schedule_with_warmup), ("cosine", get_cosine_schedule_with_warmup)]
)
def test_warm_up_and_decay(decay, oracle):
    factor = oracle(torch.optim.SGD([torch.zeros(1)], lr=1.0), 3, 10).lr_lambdas[0]
    schedule = LrSchedule(peak=2.0, steps=10, warmup_steps=3, decay=decay)
    # Unlike transformers, the first step does not have a rate of 0.
    expected = [2 / 3, 4 / 3, 2.0] + [2 * factor(done) for done in range(3, 10)]
    assert [schedule.at(step) for step in range(1, 11)] == pytest.approx(expected)
