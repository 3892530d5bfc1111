"""What makes a learner skip a step, and what makes it ask for the run to stop."""

import math

import pytest
import torch

from colocated import Colocated
from flat_reference import make_group, train_episodes
from rollwright.algorithms.algorithm import Objective
from rollwright.algorithms.components import Component
from rollwright.config.settings import Settings
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.model.chat_spec import read_chat_spec
from rollwright.sampler.backend import probe_turn
from rollwright.types.errors import RunError
from rollwright.types.request import Request


def make_engine(folder, objective=None, inherited=-1, **options):
    settings = Settings.model_construct(model=folder, cache_tokens=1000, **{"precision": "fp32"} | options)
    return Colocated(settings, read_chat_spec(folder), objective=objective, inherited=inherited)


def sample(engine, temperature=1.0, shift=0.0, rewards=(0.0, 1.0, 0.5, 0.2)):
    asks = [Request(prompt_ids=[3, 4, 5], max_tokens=6, temperature=temperature, seed=n) for n in range(len(rewards))]
    turns = list(map(probe_turn, asks, engine.sampler.run_now(asks)))
    for turn in turns:
        turn.logprobs = [logprob - shift for logprob in turn.logprobs]
    return train_episodes(make_group([[turn] for turn in turns], rewards))


def step(engine, group, lr=0.01):
    """The result, and whether any weight moved."""
    weights = engine.learner.policy_model.trainable()
    before = {name: weight.clone() for name, weight in weights.items()}
    engine.learner.add(group)
    return engine.finish_step(lr), any(not weight.equal(before[name]) for name, weight in weights.items())


def break_sampler(engine):
    return engine.sampler.policy_model.head.register_forward_hook(lambda _module, _inputs, logits: logits.roll(1, -1))


@pytest.mark.parametrize(
    ("name", "options"),
    [("llama", {}), ("llama", {"precision": "fp16", "lora": 4}), ("qwen3_moe", {"precision": "bf16"})],
)
@pytest.mark.parametrize("lag", [0, 1])
def test_the_step_that_shows_a_wide_gap_is_not_trained_on_and_stops_the_run(tiny, name, options, lag):
    engine = make_engine(tiny(name), **options)
    older = sample(engine)
    assert not step(engine, older)[0].fault
    hook = break_sampler(engine)
    result, moved = step(engine, older if lag else sample(engine))
    assert not moved and result.metrics["skipped"] == 1 and result.metrics["logprob_gap"] > 0.3
    assert "Step 2 was not trained on, and the run stops" in result.fault
    hook.remove()
    result, moved = step(engine, sample(engine))
    assert moved and not result.fault


def test_no_update_of_a_step_with_several_is_made(tiny):
    engine = make_engine(tiny())
    group = sample(engine, shift=0.05)
    for number, train_episode in enumerate(group):
        train_episode.updates = (number % 2,)
    result, moved = step(engine, group)
    assert result.fault and not moved and not engine.learner.optimizer.moments()
    with pytest.raises(RunError, match="learned nothing"):
        engine.learner.check_learned()


def test_a_gap_that_is_only_wider_than_usual_is_reported_once(tiny):
    engine = make_engine(tiny())
    (first, moved), (second, _) = (step(engine, sample(engine, shift=0.005)) for _ in range(2))
    assert moved and "differ by 0.005" in first.notes[0]
    assert not (first.fault or second.fault or second.notes)


@pytest.mark.parametrize("temperature", [1.0, 0.1])
@pytest.mark.parametrize(("name", "precision"), [("llama", "bf16"), ("qwen3_moe", "bf16"), ("qwen3_moe", "fp16")])
def test_rounding_lag_and_replay_stop_nothing(tiny, name, precision, temperature):
    engine = make_engine(tiny(name), precision=precision, temperature=temperature)
    first = sample(engine, temperature)
    for number in range(4):
        result, _ = step(engine, first if number % 2 else first + sample(engine, temperature), lr=0.05)
        assert not result.fault and not result.metrics["skipped"]
    assert engine.learner.logprob_gap([turn for train_episode in first for turn in train_episode.turns]) > 0.3


def test_tokens_from_before_a_resume_are_learned_and_the_live_sampler_is_still_checked(tiny):
    healthy, broken = (make_engine(tiny(), inherited=1) for _ in range(2))
    break_sampler(broken)
    for engine in (healthy, broken):
        result, moved = step(engine, sample(engine, shift=0.5))
        assert moved and not result.fault
    assert not step(healthy, sample(healthy, shift=0.5))[0].fault
    assert step(broken, sample(broken))[0].fault
    assert step(healthy, sample(healthy, shift=0.5))[0].fault


def scaled_by(factors):
    return Objective(loss=Component("scaled", lambda batch: batch.logprobs * factors[0]))


@pytest.mark.parametrize(
    ("factors", "stops"),
    [
        ([math.nan] * 3, True),
        ([1, math.inf, -math.inf, math.nan], True),
        ([math.nan, 0, math.nan, 0, math.nan], True),
        ([math.nan, math.nan, 1, math.nan, math.nan], False),
    ],
)
def test_three_skipped_steps_with_no_update_between_them_stop_the_run(tiny, factors, stops):
    current = [1]
    engine, faults = make_engine(tiny(), scaled_by(current)), []
    for current[0] in factors:
        faults.append(step(engine, sample(engine))[0].fault)
    assert not any(faults[:-1]) and ("not finite" in (faults[-1] or "")) == stops
    assert all(torch.isfinite(weight).all() for weight in engine.learner.policy_model.trainable().values())


@pytest.mark.parametrize(
    ("factors", "learned"), [([math.nan], False), ([math.inf, 0], False), ([1, math.nan], True), ([0, 0], True)]
)
def test_a_short_run_that_learned_nothing_fails_even_after_a_resume(tiny, tmp_path, factors, learned):
    current = [1]
    engine, resumed = (make_engine(tiny(), scaled_by(current)) for _ in range(2))
    for current[0] in factors:
        assert not step(engine, sample(engine))[0].fault
    save_learner(engine.learner, tiny(), tmp_path)
    load_learner(resumed.learner, tmp_path)
    for learner in (engine.learner, resumed.learner):
        if learned:
            learner.check_learned()
        else:
            with pytest.raises(RunError, match="learned nothing"):
                learner.check_learned()
