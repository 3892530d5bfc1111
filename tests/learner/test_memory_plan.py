"""How a sampler and a learner share one GPU: planned on the meta device, and carried out on a CPU."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Qwen3Config

from colocated import Colocated
from flat_reference import make_turn, random_groups, train_episodes
from rollwright.config.pools import Pool
from rollwright.config.settings import Settings
from rollwright.learner import capacity, memory_plan
from rollwright.learner.batching import text_samples
from rollwright.learner.footprint import MemoryLayout, count_weights
from rollwright.learner.forward import score_samples
from rollwright.learner.messages import FinishStep, Learn
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.loading import load_policy_model
from rollwright.sampler import cache_size
from rollwright.sampler.engine import Sampler
from rollwright.types.request import Request
from tiny_models import VOCABULARY, tokenizer

SHARED = MemoryLayout(sampler=True)
GB = 10**9
# The width, the MLP's width, the layers, the heads, and whether the head is tied.
QWEN3 = {"0.6B": (1024, 3072, 28, 16, True), "4B": (2560, 9728, 36, 32, True), "32B": (5120, 25600, 64, 64, False)}


@pytest.fixture(scope="module")
def qwen3(tmp_path_factory):
    counted = {}

    def count(size, lora):
        if (size, lora) not in counted:
            names = (
                "hidden_size",
                "intermediate_size",
                "num_hidden_layers",
                "num_attention_heads",
                "tie_word_embeddings",
            )
            config = Qwen3Config(**dict(zip(names, QWEN3[size], strict=True)), num_key_value_heads=8, head_dim=128)
            config.save_pretrained(folder := tmp_path_factory.mktemp("qwen3"))
            counted[size, lora] = count_weights(
                Settings.model_construct(model=str(folder), precision="bf16", lora=lora)
            )
        return counted[size, lora]

    return count


@pytest.fixture
def plan_for(qwen3, monkeypatch):
    def plan(size, gpu=80, host=128, lora=None, **options):
        footprint, settings = qwen3(size, lora), Settings.model_construct(model=size, lora=lora, **options)
        for module in (capacity, memory_plan):
            monkeypatch.setattr(module, "default_device", lambda: torch.device("cuda"))
        monkeypatch.setattr(memory_plan, "free_gpu_memory", lambda _: gpu * GB)
        monkeypatch.setattr(capacity, "device_memory", lambda _: gpu * GB)
        monkeypatch.setattr(capacity, "available_memory", lambda: host * GB)
        monkeypatch.setattr(capacity, "count_weights", lambda *_, **__: footprint)
        return memory_plan.plan_memory(settings, capacity.check_fits(settings, SHARED), SHARED, 2000)

    return plan


def cached_tokens(plan, size):
    """Each layer's key and value of 8 heads of 128, and a hidden state, in bf16, and the slot table."""
    width, _, layers, *_ = QWEN3[size]
    return plan.cache_bytes // (2 * (layers * 2 * 8 * 128 + width) + 1024)


def peak(plan):
    learning = plan.parts["gradients"] + plan.parts["activations"]
    return sum(plan.parts.values()) - (min(learning, plan.cache_bytes) if plan.takes_turns else 0)


def test_full_fine_tuning_of_4b_samples_128_episodes_of_2000_tokens_on_80_gb(plan_for):
    plan = plan_for("4B")
    print(plan.note(cached_tokens(plan, "4B")))
    assert plan.fits and peak(plan) <= 80 * GB and plan.micro_batch_tokens == 8192
    assert plan.parts["weights"] == 4 * 4_022_468_096 and plan.offloaded_bytes == 8 * 4_022_468_096
    assert cached_tokens(plan, "4B") >= 128 * 2000
    assert "all 128 episodes of 2,000 unshared tokens" in plan.note(cached_tokens(plan, "4B"))


def test_lora_on_32b_fits_80_gb_and_its_cache_gets_all_that_the_weights_leave(plan_for):
    plan = plan_for("32B", lora=16)
    print(note := plan.note(cached_tokens(plan, "32B")))
    assert plan.fits and peak(plan) <= 80 * GB and plan.micro_batch_tokens == 2048
    adapter = 134_217_728
    assert plan.cache_bytes == 80 * GB - 2 * 32_762_123_264 - 6 * adapter - plan.parts["a margin"]
    assert plan.parts["a margin"] < 6 * GB
    assert "14 of 128 episodes" in note
    groups = [cached_tokens(plan, "32B") // (prompt + 8 * (2000 - prompt)) for prompt in (1000, 1800)]
    assert groups == [3, 8]


@pytest.mark.parametrize(
    ("size", "options", "takes_turns", "offloads"),
    [
        ("0.6B", {}, False, False),
        ("4B", {"lora": 16}, False, False),
        ("4B", {"gpu": 141}, False, False),
        ("4B", {"gpu": 110}, True, False),
        ("4B", {"gpu": 64}, True, True),
        ("4B", {"gpu": 96, "groups_per_step": 1}, False, False),
        ("4B", {"gpu": 96, "cache_tokens": 10_000}, False, False),
        ("4B", {"gpu": 96, "host": 32}, True, False),
    ],
)
def test_the_cheapest_arrangement_that_holds_the_episodes_is_taken(plan_for, size, options, takes_turns, offloads):
    plan = plan_for(size, **options)
    assert (plan.takes_turns, bool(plan.offloaded_bytes)) == (takes_turns, offloads)
    assert plan.fits and peak(plan) <= plan.capacity


def test_a_worker_that_is_given_the_tokens_of_the_one_before_gets_the_same_plan(plan_for):
    first = plan_for("0.6B")
    second = plan_for("0.6B", cache_tokens=int(1.01 * cached_tokens(first, "0.6B")))
    assert (second.takes_turns, second.micro_batch_tokens) == (first.takes_turns, first.micro_batch_tokens)


def test_a_run_that_may_not_fit_is_tried_with_the_least_and_says_so(plan_for):
    plan = plan_for("4B", gpu=44)
    assert plan.offloaded_bytes and plan.micro_batch_tokens == 512 and "may run out of memory" in plan.note(2000)
    plan = plan_for("4B", cache_tokens=400_000)
    assert plan.offloaded_bytes and plan.micro_batch_tokens == 8192 and not plan.fits


def test_a_reward_model_that_may_share_the_gpu_is_left_most_of_the_spare_memory(plan_for):
    assert peak(plan_for("0.6B", pools={"judge": Pool(kind="reward", gpus=1)})) < 40 * GB


def test_a_sampler_alone_on_a_gpu_takes_most_of_what_is_free(tiny, monkeypatch):
    policy_model = load_policy_model(tiny(), frozen=True)
    monkeypatch.setattr(cache_size, "free_gpu_memory", lambda _: 70 * GB)
    assert 63 * GB < cache_size.lone_cache_bytes(policy_model, 1.0) < 68 * GB


@pytest.mark.parametrize(
    ("precision", "lora", "checkpointing"),
    [("fp32", None, False), ("bf16", None, False), ("bf16", 4, False), ("bf16", None, True)],
)
def test_the_estimate_is_a_little_above_what_autograd_saves(tmp_path, precision, lora, checkpointing):
    sizes = {"hidden_size": 128, "intermediate_size": 448, "num_attention_heads": 4, "num_key_value_heads": 1}
    config = AutoConfig.for_model("qwen3", **sizes, head_dim=48, num_hidden_layers=3, vocab_size=len(VOCABULARY))
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    policy_model = load_policy_model(
        str(tmp_path), precision=precision, lora=lora, activation_checkpointing=checkpointing
    )
    saved = {}

    def keep(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        score_samples(policy_model, text_samples([make_turn([3], [4] * 128)]))
    weights = {weight.untyped_storage().data_ptr() for weight in policy_model.module.parameters()}
    measured = sum(storage.nbytes() for address, storage in saved.items() if address not in weights)
    footprint = count_weights(Settings.model_construct(model=str(tmp_path), precision=precision, lora=lora))
    print(f"Estimated over measured: {footprint.saved_bytes(128, checkpointing=checkpointing) / measured:.2f}")
    assert measured <= footprint.saved_bytes(128, checkpointing=checkpointing) < 1.3 * measured


def colocated(model, monkeypatch, gpu=None):
    settings = Settings.model_construct(model=model, micro_batch_tokens=20, groups_per_step=1, group_size=1)
    monkeypatch.setattr(memory_plan, "free_gpu_memory", lambda _: gpu)
    monkeypatch.setattr(memory_plan, "margin_bytes", lambda *_: 0)
    return Colocated(settings, read_chat_spec(model), inherited=100)


def two_steps(engine):
    """With a reply under way and no idle time, which would cut the step otherwise. Returns it and the weights."""
    service, sampler = engine.service, engine.sampler
    sampler.add("reply", Request(prompt_ids=[3, 4, 5], max_tokens=6, seed=1))
    for seed in range(2):
        engine.inbox.put(Learn([train_episodes(group) for group in random_groups(seed)]))
        service.work()
        assert service.has_work != service.plan.takes_turns
        sampler.step()
        engine.inbox.put(FinishStep(0.01))
        while service.urgent:
            service.work()
    finished = {}
    while sampler.busy:
        finished |= sampler.step()
    return finished["reply"], engine.learner.policy_model.trainable() | engine.learner.optimizer.moments()


def test_every_arrangement_gives_the_same_weights_and_with_turns_no_cache_meets_a_gradient(tiny, monkeypatch):
    reply, expected = two_steps(plain := colocated(tiny(), monkeypatch))
    assert reply.versions == [0, 1, 2, 2, 2, 2] and "Memory: " in plain.sent[0].notes[-1]
    roomy = colocated(tiny(), monkeypatch, gpu=GB).service.plan
    assert not roomy.takes_turns
    wanted = 2 * 2048 * count_weights(Settings.model_construct(model=tiny())).cache_token_bytes
    resident = roomy.parts["weights"] + roomy.parts["AdamW's moments"]
    has_cache, step, release = [True], Sampler.step, Sampler.release_cache

    def sample(sampler):
        assert all(weight.grad is None for weight in sampler.policy_model.trainable().values())
        has_cache.append(True)
        return step(sampler)

    monkeypatch.setattr(Sampler, "step", sample)
    monkeypatch.setattr(Sampler, "release_cache", lambda sampler: has_cache.append(False) or release(sampler))
    for gpu, offloads in ((resident + wanted, False), (resident + wanted - 1000, True)):
        engine, passes = colocated(tiny(), monkeypatch, gpu), []
        engine.learner.before_pass = lambda passes=passes: passes.append(has_cache[-1])
        engine.learner.guard.inherited = 0  # The first step takes a probe.
        monkeypatch.setattr(engine.learner.guard, "gap_fault", lambda *_: None)
        plan = engine.service.plan
        assert plan.takes_turns and bool(plan.offloaded_bytes) == engine.learner.optimizer._offload == offloads
        own_reply, tensors = two_steps(engine)
        assert passes and not any(passes)
        assert own_reply.token_ids == reply.token_ids and "takes turns" in engine.sent[0].notes[-1]
        torch.testing.assert_close(tensors, expected, rtol=0, atol=0)


def test_a_learner_that_runs_out_of_memory_takes_the_caches_before_it_shrinks_its_micro_batches(tiny, monkeypatch):
    def step(engine):
        engine.sampler.run_now([Request(prompt_ids=[3, 4, 5], max_tokens=2)])
        engine.inbox.put(Learn([train_episodes(group) for group in random_groups(0)]))
        engine.service.work()
        while engine.service.has_work:
            engine.service.work()
        return engine.finish_step(0.01)

    def needs_the_caches_memory(*_):
        if torch.is_grad_enabled() and engine.sampler.decoder._store.layers:
            raise torch.OutOfMemoryError

    expected, engine = step(colocated(tiny(), monkeypatch, gpu=GB)), colocated(tiny(), monkeypatch, gpu=GB)
    with engine.learner.policy_model.module.model.norm.register_forward_hook(needs_the_caches_memory):
        first, second = step(engine), step(engine)
    assert ["takes turns" in note for note in first.notes if "memory" in note] == [True]
    assert not any("memory" in note for note in second.notes) and second.metrics["micro_batch_tokens"] == 20
    assert first.metrics["grad_norm"] == pytest.approx(expected.metrics["grad_norm"], rel=1e-4)


def test_notes_of_fast_paths_that_gave_way_go_with_the_next_step_once(tiny, monkeypatch):
    engine = colocated(tiny(), monkeypatch)
    engine.learner.policy_model.notes.append("The learner's.")
    engine.sampler.policy_model.notes.append("The sampler's.")
    assert sorted(engine.finish_step(0.0).notes) == ["The learner's.", "The sampler's."]
    assert not engine.finish_step(0.0).notes
