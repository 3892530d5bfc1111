"""The tree, the sampler and plain transformers give the same numbers for prompts with images."""
# ruff: noqa: F811 (fixtures are imported)

import pytest
import torch

from flat_reference import make_group, relative_error, train_episodes
from model.flat_vision import OTHER_WIDE, SQUARE, TALL, WIDE, encodings, oracle  # noqa: F401
from rollwright.learner.learner import Learner
from rollwright.model.loading import add_lora, load_policy_model, sampling_copy
from rollwright.model.vision import VisionOptions
from rollwright.sampler import decode
from rollwright.sampler.engine import Sampler

MODES = {"frozen": {}, "trained": {"vision": VisionOptions(train=True)}, "lora": {"lora": 2}}


def in_tower(name):
    return any(part in name for part in ("visual", "vision_model", "connector"))


def gradient(policy_model, group, budget):
    learner = Learner(policy_model, micro_batch_tokens=budget)
    learner.optimizer.drop_gradient()
    learner.add(train_episodes(group))
    while learner.has_work:
        learner.work()
    return {name: weight.grad for name, weight in policy_model.trainable().items()}


@pytest.mark.parametrize("mode", MODES)
def test_tree_gradients_equal_flat_ones(oracle, mode):
    policy_model, plain, group = load_policy_model(oracle.folder, **MODES[mode]), oracle.model(), oracle.group()
    if mode == "lora":
        add_lora(plain, 2, 0)
        for name, weight in policy_model.trainable().items():
            plain.get_parameter(name).data.copy_(weight.data.normal_(std=0.05))
    for train_episode in train_episodes(group):
        for turn, advantage in zip(train_episode.turns, train_episode.advantages, strict=True):
            logprobs = oracle.logprobs(plain, turn, train_episode.images)
            turn.logprobs = logprobs.tolist()  # At a ratio of 1 the loss is the plain policy gradient.
            (-advantage * logprobs.sum()).backward()
    flat = {name: weight.grad for name, weight in plain.named_parameters() if weight.grad is not None}
    tower = {name: flat.pop(name) for name in list(flat) if in_tower(name)}
    assert bool(tower) == (mode != "lora")
    for budget in (1, 60, 10_000):
        ours = gradient(policy_model, group, budget)
        if mode == "trained":
            assert relative_error({name: ours.pop(name) for name in tower}, tower) < 1e-4
        assert relative_error(ours, flat) < 1e-4


def play(oracle, sampler):
    """Two episodes of two turns, side by side."""
    prompts, episodes = [oracle.prompt([5, 6], file, [7]) for file in (WIDE, OTHER_WIDE)], [[], []]
    for _ in range(2):
        for index, prompt in enumerate(prompts):
            sampler.add(index, prompt.request(seed=index))
        done = {}
        while sampler.busy:
            done |= sampler.step()
        files = [prompt.files for prompt in prompts]
        for index, got in done.items():
            episodes[index].append(prompts[index].turn(got.token_ids, logprobs=got.logprobs, versions=got.versions))
            prompts[index] = oracle.prompt(got.token_ids, TALL, SQUARE, [8], after=prompts[index])
    group = make_group(episodes, [0.0, 1.0])
    for episode, own in zip(group, files, strict=True):
        episode.images = own
    return group


@pytest.mark.parametrize("mode", MODES)
def test_the_sampler_agrees_with_the_learner_and_transformers_across_an_update(oracle, mode, monkeypatch):
    monkeypatch.setitem(decode.PREFILL_TOKENS, "cpu", 7)  # Passes end in the middle of images.
    policy_model, plain = load_policy_model(oracle.folder, **MODES[mode]), oracle.model()
    sampler, learner = (
        Sampler(sampling_copy(policy_model), str, cache_tokens=512, compile=mode != "frozen"),
        Learner(policy_model),
    )
    assert not sampler.notes or "recurrent states" in sampler.notes[0]
    if mode == "lora":
        add_lora(plain, 2, 0)
    first_replies = []
    for _ in range(2):
        plain.load_state_dict(policy_model.module.state_dict())
        group = play(oracle, sampler)
        for episode in group:
            for turn in episode.turns:
                assert turn.logprobs == pytest.approx(oracle.logprobs(plain, turn, episode.images).tolist(), abs=1e-4)
        first_replies.append(group[0].turns[0].logprobs)
        learner.add(train_episodes(group))
        assert learner.finish_step(0.01).metrics["logprob_gap"] < 1e-4
        sampler.load_weights(learner.version, policy_model.trainable())
    assert first_replies[0] != pytest.approx(first_replies[1], abs=1e-3)


@pytest.mark.parametrize(("oracle", "mode"), [("qwen3_5_moe", "lora")], indirect=["oracle"])
def test_so_does_that_of_a_model_with_linear_attention(oracle, mode, monkeypatch):
    test_the_sampler_agrees_with_the_learner_and_transformers_across_an_update(oracle, mode, monkeypatch)


def test_only_equal_images_share_a_prefix(oracle):
    policy_model = load_policy_model(oracle.folder)
    one, other = (oracle.prompt([5, 6], file, [7]) for file in (WIDE, OTHER_WIDE))
    assert one.ids == other.ids
    distinct = 2 * len(one.ids) - one.images[0].start
    sampler, learner = Sampler(sampling_copy(policy_model), str, cache_tokens=512), Learner(policy_model)
    replies = sampler.run_now([prompt.request(1) for prompt in (one, other, one)])
    assert sampler.decoder.tokens_computed == distinct
    assert replies[0].logprobs == replies[2].logprobs != replies[1].logprobs
    group = make_group([[prompt.turn([9])] for prompt in (one, other, one)], [0.0, 1.0, 3.0])
    for episode in group:
        episode.images = one.files | other.files
    learner.add(train_episodes(group))
    assert learner.finish_step(0.0).metrics["tokens_computed"] == distinct


def test_a_frozen_tower_encodes_each_image_once_for_both_sides_and_all_versions(oracle, encodings):
    policy_model = load_policy_model(oracle.folder)
    sampler, learner = (
        Sampler(sampling_copy(policy_model), str, cache_tokens=512),
        Learner(policy_model, micro_batch_tokens=1),
    )
    for _ in range(2):
        learner.add(train_episodes(play(oracle, sampler)))
        learner.finish_step(0.01)
        sampler.load_weights(learner.version, policy_model.trainable())
    assert sorted(encodings) == sorted([WIDE, OTHER_WIDE, TALL, SQUARE])


def test_a_trained_tower_encodes_each_image_once_in_a_micro_batch(oracle, encodings):
    gradient(load_policy_model(oracle.folder, **MODES["trained"]), oracle.group(), 10_000)
    assert sorted(encodings) == sorted([WIDE, OTHER_WIDE, TALL, SQUARE])


def test_placeholders_are_never_sampled_even_as_the_top_logits(oracle):
    policy_model = load_policy_model(oracle.folder)
    banned = [oracle.placeholder, getattr(oracle.processor, "video_token_id", oracle.placeholder)]
    policy_model.head.bias = torch.nn.Parameter(
        torch.zeros(len(policy_model.head.weight)).index_fill(0, torch.tensor(banned), 50)
    )
    sampler, learner = Sampler(sampling_copy(policy_model), str, cache_tokens=512), Learner(policy_model)
    group = play(oracle, sampler)
    (greedy,) = sampler.run_now([oracle.prompt(WIDE).request(temperature=0)])
    said = greedy.token_ids + [token for episode in group for turn in episode.turns for token in turn.token_ids]
    assert not set(said) & set(banned)
    learner.add(train_episodes(group))
    metrics = learner.finish_step(0.01).metrics
    assert metrics["logprob_gap"] < 1e-4
    assert 0 < metrics["grad_norm"] < torch.inf


def test_text_alone_is_sampled_as_transformers_would(oracle):
    prompt = oracle.prompt([5, 6, 7])
    (got,) = Sampler(load_policy_model(oracle.folder), str, cache_tokens=64).run_now([prompt.request()])
    expected = oracle.logprobs(oracle.model(), prompt.turn(got.token_ids), {})
    assert got.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
