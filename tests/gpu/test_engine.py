"""The sampler and the learner with every fast path on, against plain transformers on the CPU in fp32."""

import random
from contextlib import contextmanager
from functools import partial

import pytest
import torch
from torch._dynamo.utils import counters

from flat_reference import (
    flat_gradients,
    flat_logprobs,
    make_group,
    make_turn,
    plain_model,
    random_ids,
    relative_error,
    train_episodes,
)
from gpu.kernel_sized import MODELS, save_model
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.sampler.engine import Sampler
from rollwright.types.request import Request
from rollwright.types.turn import TokenFilter
from tiny_models import detokenize

CACHE_TOKENS = 2048
# Of the mean log-probability, and of the gradient relative to its norm.
LOGPROB_TOLERANCES = {"fp32": 1e-4, "fp16": 5e-3, "bf16": 3e-2}
GRADIENT_TOLERANCES = {"fp32": 1e-3, "fp16": 5e-2, "bf16": 1.5e-1}


class Engines:
    """One model's sampler and learner. The tests share them, since compiling takes most of the time."""

    def __init__(self, name, precision, folder, compile):
        self.precision, self.compiled = precision, compile
        self.plain = plain_model(save_model(name, folder, precision))
        self.policy_model = load_policy_model(str(folder), precision=precision, activation_checkpointing=True)
        self.sampler = Sampler(sampling_copy(self.policy_model), detokenize, cache_tokens=CACHE_TOKENS, compile=compile)
        self.learner = Learner(self.policy_model, micro_batch_tokens=512, compile=compile)
        self._random = random.Random(0)

    @property
    def experts_wait(self):
        """torch's grouped product reads its offsets on the host, except in bf16 on Hopper and Blackwell."""
        if self.policy_model.device.type != "cuda" or not hasattr(self.plain.config, "num_experts_per_tok"):
            return False
        return self.precision != "bf16" or torch.cuda.get_device_capability()[0] not in (9, 10)

    def prompts(self, *lengths):
        """The first halves of all are the same, as far as they go."""
        shared = random_ids(self._random, max(lengths))
        return [shared[: length // 2] + random_ids(self._random, length - length // 2) for length in lengths]

    def sample(self, prompts, tokens, after_step=lambda step: None, **options):
        """The replies have different lengths, so that the batch shrinks through several sizes."""
        for key, prompt in enumerate(prompts):
            seed = self._random.randrange(2**31)
            self.sampler.add(key, Request(prompt_ids=prompt, max_tokens=tokens + key, seed=seed, **options))
        done, step = {}, 0
        while self.sampler.busy:
            done |= self.sampler.step()
            after_step(step := step + 1)
        replies = [done[key] for key in range(len(prompts))]
        return [
            make_turn(ids, reply.token_ids, logprobs=reply.logprobs, kept_ids=reply.values("kept_ids"))
            for ids, reply in zip(prompts, replies, strict=True)
        ]

    def learn(self, turns):
        group = make_group([[turn] for turn in turns], [index % 3 for index in range(len(turns))])
        self.learner.add(train_episodes(group))
        while self.learner.has_work:
            self.learner.work()
        return group

    def update(self, lr):
        self.learner.finish_step(lr)
        self.sampler.load_weights(self.learner.version, self.policy_model.trainable())
        self.plain.load_state_dict(self.policy_model.module.state_dict())

    @torch.no_grad()
    def gap(self, turns):
        """The worst reply's mean difference from plain transformers."""
        gaps = [
            flat_logprobs(self.plain, t.prompt_ids, t.token_ids, kept=t.kept_ids) - torch.tensor(t.logprobs)
            for t in turns
        ]
        return max(float(gap.abs().mean()) for gap in gaps)

    def assert_exact(self, turns):
        assert self.gap(turns) < LOGPROB_TOLERANCES[self.precision]


@pytest.fixture(
    scope="module",
    params=[
        pytest.param((name, precision), id=f"{name}-{precision}", marks=pytest.mark.xdist_group(f"{name}-{precision}"))
        for name in MODELS
        for precision in ("bf16", "fp16", "fp32")
    ],
)
def engines(request, tmp_path_factory):
    # A CPU would take a quarter of an hour to compile them all.
    compile = not request.config.getoption("rehearse") or request.param == ("dense", "fp32")
    return Engines(*request.param, tmp_path_factory.mktemp("model"), compile)


def test_no_fast_path_gives_way(engines):
    notes = engines.policy_model.notes + engines.sampler.notes + engines.sampler.policy_model.notes
    assert [note for note in notes if not (engines.experts_wait and "cannot replay" in note)] == []
    assert not engines.policy_model.own_cache_because
    assert engines.policy_model.flex == (engines.policy_model.device.type == "cuda")


def test_the_compiled_layers_are_those_that_run(engines):
    """A call that fits no compiled graph runs as plain code, with no note. Only a graph calls these operators."""
    if not engines.compiled:
        pytest.skip("Not compiled in a rehearsal")
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        engines.learn(engines.sample(engines.prompts(50, 21), 3))
    engines.update(0.0)
    called = {event.name for event in profile.events()}
    assert "rollwright::attend_backward" in called
    assert "rollwright::attend" in called or engines.policy_model.device.type == "cpu"


def test_sampled_log_probabilities_are_exact(engines):
    first = engines.sample(engines.prompts(1, 33, 64, 129, 300), 24)
    second = engines.sample([turn.prompt_ids + turn.token_ids[:-3] + [5, 6] for turn in first], 24)
    engines.assert_exact(first + second)


@pytest.mark.parametrize("token_filter", [None, TokenFilter(top_k=20, top_p=0.9, min_p=0.01)], ids=["all", "filtered"])
def test_the_gradient_is_exact(engines, monkeypatch, token_filter):
    """It is read as the optimizer gets it, since fp16 computes it again after an overflow."""
    ours, update = {}, engines.learner.optimizer.update

    def recording_update(lr, divisor):
        ours.update({name: w.grad.to_dense() / divisor for name, w in engines.policy_model.trainable().items()})
        return update(lr, divisor)

    monkeypatch.setattr(engines.learner.optimizer, "update", recording_update)
    prompts = engines.prompts(129, 129, 260, 400, 33)
    turns = engines.sample(prompts, 16, token_filter=token_filter, record_kept=bool(token_filter))
    engines.assert_exact(turns)
    group = engines.learn(turns)
    expected = flat_gradients(engines.plain, [group])[1]
    engines.update(0.0)
    assert relative_error(ours, expected) < GRADIENT_TOLERANCES[engines.precision]


def test_preempted_replies_are_exact(engines):
    before = engines.sampler.preemptions
    turns = engines.sample(engines.prompts(*[150] * 18), 50)
    assert engines.sampler.preemptions > before
    engines.assert_exact(turns)


def test_replayed_passes_use_the_new_weights(engines):
    prompts = engines.prompts(20, 45, 70)
    old = engines.sample(prompts, 24)
    engines.learn(old)
    engines.update(1e-3)
    assert engines.gap(old) > 3 * LOGPROB_TOLERANCES[engines.precision], "The update is too small to show."
    engines.assert_exact(engines.sample(prompts, 24))


@pytest.mark.parametrize("offload", [False, True], ids=["released", "offloaded"])
def test_replies_go_on_after_the_memory_was_given_back(engines, offload):
    sampler, others = engines.sampler, []

    def give_back(step):
        if step != 10:
            return
        if offload:
            sampler.offload()
        else:
            sampler.release_cache()
        # A graph that outlived the cache would now read and write these.
        device = engines.policy_model.device
        others.extend(torch.full((2**size,), torch.nan, device=device) for size in range(8, 22) for _ in range(4))
        sampler.wake()

    engines.assert_exact(engines.sample(engines.prompts(20, 45, 70), 24, give_back))
    assert others and all(each.isnan().all() for each in others)


def test_no_length_or_batch_size_compiles_anything(engines):
    def step(*lengths):
        engines.learn(engines.sample(engines.prompts(*lengths), 4))
        engines.update(0.0)

    step(300, 200, 90)
    with new_compilations(engines.policy_model.device) as compiled:
        step(16, 16)
        step(*range(3, 40, 2))
        step(700, 129, 257)
    assert compiled == []


@contextmanager
def new_compilations(device):
    """Those of torch.compile, and those of Triton."""
    compiled, graphs = [], counters["stats"]["unique_graphs"]
    with pytest.MonkeyPatch.context() as patch:
        if device.type == "cuda":
            from triton import knobs

            patch.setattr(knobs.runtime, "jit_post_compile_hook", lambda **kernel: compiled.append(kernel["repr"]))
        yield compiled
    compiled += ["a graph"] * (counters["stats"]["unique_graphs"] - graphs)


def test_no_pass_waits_for_the_device(engines, monkeypatch):
    """Drawing the tokens and adding up a loss do wait, once each. They come after the pass."""
    if engines.experts_wait:
        pytest.skip("torch has no grouped product for this precision and card that does not wait")
    engines.learn(engines.sample(engines.prompts(90, 40, 7), 4))
    for owner, method in [(engines.sampler.decoder, "advance"), (engines.policy_model, "hidden")]:
        monkeypatch.setattr(owner, method, partial(without_waiting, getattr(owner, method)))
    try:
        engines.learn(engines.sample(engines.prompts(150, 61, 9), 4))
    finally:
        monkeypatch.undo()
        for key in range(3):
            engines.sampler.abort(key)
        engines.update(0.0)


def without_waiting(call, *args, **kwargs):
    if not torch.cuda.is_available():
        return call(*args, **kwargs)
    torch.cuda.set_sync_debug_mode("error")
    try:
        return call(*args, **kwargs)
    finally:
        torch.cuda.set_sync_debug_mode("default")
