import copy

import pytest
import torch

from colocated import Colocated
from flat_reference import flat_logprobs, plain_model, random_groups, train_episodes
from rollwright.config.settings import Settings
from rollwright.model.chat_spec import read_chat_spec
from rollwright.types.errors import RunError
from rollwright.types.request import Request

REQUEST = Request(prompt_ids=[3 + index % 30 for index in range(64)], max_tokens=8)


def make_engine(folder, **options):
    settings = Settings.model_construct(model=folder, **{"precision": "fp32"} | options)
    return Colocated(settings, read_chat_spec(folder))


def train_step(engine, lr=0.02):
    for group in random_groups(0):
        for turn in (turn for episode in group for turn in episode.turns):
            turn.versions = [-1] * len(turn.versions)  # Their log-probabilities are made up, so they must be stale.
        engine.learner.add(train_episodes(group))
    return engine.finish_step(lr)


def finish(sampler):
    while not (done := sampler.step()):
        pass
    return done["reply"]


def learned_model(engine, folder):
    model = plain_model(folder)
    model.load_state_dict(copy.deepcopy(engine.learner.policy_model.module.state_dict()))
    return model


def logprobs_under(model, completion):
    return flat_logprobs(model, REQUEST.prompt_ids, completion.token_ids).tolist()


@pytest.mark.parametrize("name", ["llama", "qwen3_5"])
def test_a_reply_in_flight_goes_on_under_the_new_weights_with_a_version_per_token(tiny, name):
    engine = make_engine(tiny(name))
    engine.sampler.add("reply", REQUEST)
    for _ in range(3):
        engine.sampler.step()
    train_step(engine)
    completion = finish(engine.sampler)
    old, new = (
        logprobs_under(model, completion) for model in (plain_model(tiny(name)), learned_model(engine, tiny(name)))
    )
    assert completion.versions == [0] * 3 + [1] * 5
    assert completion.logprobs == pytest.approx(old[:3] + new[3:], abs=1e-4)
    assert old[3:] != pytest.approx(new[3:], abs=1e-2)


def test_a_warm_prefix_is_not_reused_after_an_update(tiny):
    engine = make_engine(tiny())
    engine.sampler.add("reply", REQUEST)
    finish(engine.sampler)
    train_step(engine)
    engine.sampler.add("reply", REQUEST)
    completion = finish(engine.sampler)
    assert completion.logprobs == pytest.approx(logprobs_under(learned_model(engine, tiny()), completion), abs=1e-4)


def test_a_lora_update_reaches_the_sampler(tiny):
    engine = make_engine(tiny(), lora=4)
    train_step(engine)
    (completion,) = engine.sampler.run_now([REQUEST])
    assert completion.logprobs != pytest.approx(logprobs_under(plain_model(tiny()), completion), abs=1e-2)
    assert engine.finish_step(0.02).metrics["logprob_gap"] < 1e-5


@pytest.mark.parametrize(("options", "lr"), [({"lora": 4}, 0.02), ({"lora": 4}, 1e-9), ({"precision": "bf16"}, 1e-4)])
def test_a_sync_that_copies_nothing_stops_the_run(tiny, options, lr, monkeypatch):
    engine = make_engine(tiny(), **options)
    monkeypatch.setattr(engine.sampler, "load_weights", lambda version, _: setattr(engine.sampler, "version", version))
    with pytest.raises(RunError, match="weight sync failed"):
        train_step(engine, lr)


@pytest.mark.parametrize("move", [lambda weight: weight.T, lambda weight: weight.flip(0), lambda weight: -weight])
def test_a_sync_that_moves_values_stops_the_run(tiny, move):
    engine, name = make_engine(tiny(), precision="bf16"), "model.layers.0.self_attn.q_proj.weight"
    weights = engine.learner.policy_model.trainable()
    engine.sampler.load_weights(1, weights | {name: move(weights[name])})
    with pytest.raises(RunError, match=f"{name} is not that of version 1"):
        engine.sampler.verify_weights(1, weights)


def test_a_tied_head_follows_its_embedding(tiny):
    engine = make_engine(tiny(), precision="bf16")  # In fp32 the sampler has no copy that could go stale.
    weights = engine.learner.policy_model.trainable()
    greedy = Request(prompt_ids=[3, 4], max_tokens=1, temperature=0)
    (usual,) = engine.sampler.run_now([greedy])[0].token_ids
    with torch.no_grad():
        weights["model.embed_tokens.weight"][40] = 5 * weights["model.embed_tokens.weight"][usual]
    assert engine.sampler.run_now([greedy])[0].token_ids == [usual] != [40]
    engine.finish_step(0.02)
    assert engine.sampler.run_now([greedy])[0].token_ids == [40]


def test_an_unknown_or_missing_tensor_is_an_error(tiny):
    engine = make_engine(tiny())
    weights = engine.learner.policy_model.trainable()
    with pytest.raises(RunError, match="stranger"):
        engine.sampler.load_weights(1, weights | {"stranger": torch.zeros(1)})
    del weights["model.norm.weight"]
    with pytest.raises(RunError, match=r"model\.norm\.weight"):
        engine.sampler.load_weights(1, weights)
