"""The process that owns the device. The sampler and the learner take turns on it, each with all of its cores."""

import queue
import time
from functools import cache, partial
from pathlib import Path

import torch
from msgspec.structs import replace
from tokenizers import Tokenizer

from rollwright.algorithms.algorithm import Objective
from rollwright.config.settings import Settings
from rollwright.learner.building import build_learner, trained_chat
from rollwright.learner.checkpoint import load_learner, save_learner
from rollwright.learner.distributed import ProcessGroup
from rollwright.learner.guard import describe
from rollwright.learner.memory import MemoryLayout, check_fits
from rollwright.learner.messages import (
    LEARNING,
    FinishStep,
    Learn,
    LoadModel,
    ModelLoaded,
    WriteCheckpoint,
    WriteModel,
    unpack_objective,
)
from rollwright.model.chat_spec import template_notes
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.saving import save_model
from rollwright.model.startup import (
    FILE_SECONDS,
    PASS_SECONDS,
    check_shared,
    hide_progress_bars,
    send_chat_spec,
    with_model_folder,
)
from rollwright.model.vision import VisionOptions
from rollwright.orchestrator.ports import ModelSaved, Saved
from rollwright.sampler.engine import Sampler
from rollwright.sampler.messages import probe_requests, probe_turn
from rollwright.sampler.server import SamplerServer
from rollwright.types.errors import RunError
from rollwright.types.request import ChatSpec
from rollwright.types.step import StepResult
from rollwright.types.turn import Turn
from rollwright.workers import heartbeat
from rollwright.workers.process import listen_to_driver
from rollwright.workers.rpc import Channel

# A sampler and a learner on one device, and the checked path that weights take from one to the other.


class Engine:
    def __init__(
        self,
        settings: Settings,
        chat: ChatSpec,
        *,
        training: bool,
        checkpoint: Path | None = None,
        objective: Objective | None = None,
        inherited: int = -1,
    ) -> None:
        policy_model = load_policy_model(
            settings.model,
            precision=settings.precision,
            lora=settings.lora,
            seed=settings.seed,
            frozen=not training,
            vision=VisionOptions.of(settings),
        )
        tokenizer = Tokenizer.from_str(chat.tokenizer_json)
        sampling = sampling_copy(policy_model)
        self.learner = build_learner(settings, objective or Objective(), ProcessGroup(), policy_model)
        self.learner.guard.inherited = inherited
        # After the learner, so that the cache is not given the memory of a reference model.
        self.sampler = Sampler(
            sampling, lambda ids: tokenizer.decode(ids, skip_special_tokens=False), cache_tokens=settings.cache_tokens
        )
        if checkpoint:
            load_learner(self.learner, checkpoint)
            self._sync()
        self._probe = probe_requests(tokenizer, self.sampler.decoder.capacity, settings.temperature)

    def finish_step(self, lr: float) -> StepResult:
        probe = self._sample_probe() if self.learner.needs_probe else []
        started = time.monotonic()
        result = self.learner.finish_step(lr, probe)
        updated = time.monotonic()
        self._sync()
        times = {"update_seconds": updated - started, "sync_seconds": time.monotonic() - updated}
        return replace(result, metrics=result.metrics | times | self.sampler.meter.take())

    def _sync(self) -> None:
        weights = self.learner.policy_model.trainable()
        self.sampler.load_weights(self.learner.version, weights)
        self.sampler.verify_weights(self.learner.version, weights)

    def _sample_probe(self) -> list[Turn]:
        """It drops the sampler's cache, which the sync after the step would do anyway."""
        return list(map(probe_turn, self._probe, self.sampler.run_now(self._probe)))


# The process that owns the device. The sampler and the learner take turns on it, each with all of its cores.
#
# The sampler goes first, since episodes wait for it. The learner fills the gaps, one micro-batch at a time, and has the
# device to itself once its step is complete.


# A pause shorter than this is agents preparing their next turn. Waiting it out gives the learner a bigger tree.
_LULL_SECONDS = 0.05
# Requests come in bursts. A forward pass that leaves without the rest of a burst costs a whole pass more.
_BURST_GAP_SECONDS, _LONGEST_BURST_SECONDS = 0.003, 0.05

# Not a SimpleQueue, whose `get` can wait for ever if a short timeout runs out as the wait begins.
Inbox = queue.Queue[tuple[Channel, object]]


def serve(driver: Channel) -> None:
    try:
        _serve(driver)
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The device ran out of memory. Lower `cache_tokens` or a task's `max_context`, or set `lora`. "
            f"torch says: {error}"
        ) from None


def _serve(driver: Channel) -> None:
    inbox: Inbox = queue.Queue()

    def deliver(sender: Channel, message: object) -> None:
        inbox.put((sender, message))

    heartbeat.set_deadline(FILE_SECONDS)
    listen_to_driver(driver, partial(deliver, driver))
    _, setup = inbox.get()
    assert isinstance(setup, LoadModel), setup
    check_shared(setup.shared)
    hide_progress_bars(keep_downloads=True)
    chat = send_chat_spec(driver, setup.settings)
    objective = unpack_objective(setup.objective)
    facts, layout = setup.facts, MemoryLayout(sampler=True, reference=bool(objective.kl))
    check_fits(setup.settings, layout, training=setup.training, disk=facts.disk)
    setup = replace(setup, settings=with_model_folder(setup.settings))
    engine = Engine(
        setup.settings,
        chat,
        training=setup.training,
        checkpoint=setup.checkpoint,
        objective=objective,
        inherited=facts.inherited,
    )
    saved_chat = cache(partial(trained_chat, setup.settings, facts.templates))
    engine.learner.before_pass = partial(heartbeat.set_deadline, PASS_SECONDS, LEARNING)
    learner, server = engine.learner, SamplerServer(engine.sampler, deliver)
    notes = describe(learner.policy_model) + template_notes(chat, facts.templates)
    driver.send(ModelLoaded(server.address, engine.sampler.decoder.capacity, learner.micro_batch_tokens, notes))

    finishing: FinishStep | None = None
    while True:
        heartbeat.set_deadline(PASS_SECONDS)
        messages = _receive(inbox, engine, wait=not (engine.sampler.busy or finishing))
        for sender, message in messages:
            match message:
                case _ if sender is not driver:
                    server.handle(sender, message)
                case Learn(groups):
                    for group in groups:
                        learner.add(group)
                case FinishStep():
                    finishing = message
                case WriteCheckpoint(step, folder) if step == learner.version:
                    save_learner(learner, setup.settings.model, folder, saved_chat())
                    driver.send(Saved(step))
                case WriteModel(path, adapter_path):
                    learner.check_learned()
                    save_model(learner.policy_model, setup.settings.model, path, adapter_path, saved_chat())
                    driver.send(ModelSaved())
                case Exception():
                    raise message
        if not finishing and (messages or engine.sampler.busy):
            server.step()
            continue
        heartbeat.set_deadline(PASS_SECONDS, LEARNING)
        # One micro-batch at a time, so that a checkpoint on a signal does not wait for the whole step.
        if learner.has_work:
            learner.work()
        elif finishing:
            driver.send(engine.finish_step(finishing.lr))
            finishing = None


def _receive(inbox: Inbox, engine: Engine, wait: bool) -> list[tuple[Channel, object]]:
    """Whatever has arrived. If a wait brings nothing, there is a lull that the learner can use."""
    messages = []
    if wait:
        try:
            messages.append(inbox.get(timeout=_LULL_SECONDS if engine.learner.has_work else PASS_SECONDS / 2))
        except queue.Empty:
            return []
    deadline = time.monotonic() + _LONGEST_BURST_SECONDS
    while time.monotonic() < deadline:
        try:
            messages.append(inbox.get(timeout=_BURST_GAP_SECONDS if wait else 0))
        except queue.Empty:
            break
    return messages
