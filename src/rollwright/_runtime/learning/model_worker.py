"""The process that owns the device. The sampler and the learner take turns on it, each with all of its cores.

The sampler goes first, since episodes wait for it. The learner fills the gaps, one micro-batch at a time, and has the
device to itself once its step is complete.
"""

import queue
import time
from functools import cache, partial

import torch
from msgspec.structs import replace

from rollwright._control.ports import ModelSaved, Saved
from rollwright._learner.footprint import Layout, check_fits
from rollwright._learner.notes import describe
from rollwright._learner.state import save_learner
from rollwright._model.chat_spec import template_notes
from rollwright._model.saving import save_model
from rollwright._records.errors import RunError
from rollwright._runtime.learning.building import trained_chat
from rollwright._runtime.learning.engine import Engine
from rollwright._runtime.learning.model_messages import (
    LEARNING,
    FinishStep,
    Learn,
    LoadModel,
    ModelLoaded,
    WriteCheckpoint,
    WriteModel,
)
from rollwright._runtime.learning.objective import unpack_objective
from rollwright._runtime.model_start import (
    FILE_SECONDS,
    PASS_SECONDS,
    check_shared,
    hide_progress_bars,
    send_chat_spec,
    with_model_folder,
)
from rollwright._runtime.sampling.sampler_server import SamplerServer
from rollwright._runtime.workers import board
from rollwright._runtime.workers.channel import Channel
from rollwright._runtime.workers.process import listen_to_driver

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

    board.promise(FILE_SECONDS)
    listen_to_driver(driver, partial(deliver, driver))
    _, setup = inbox.get()
    assert isinstance(setup, LoadModel), setup
    check_shared(setup.shared)
    hide_progress_bars(keep_downloads=True)
    chat = send_chat_spec(driver, setup.settings)
    objective = unpack_objective(setup.objective)
    facts, layout = setup.facts, Layout(sampler=True, reference=bool(objective.kl))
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
    engine.learner.before_pass = partial(board.promise, PASS_SECONDS, LEARNING)
    learner, server = engine.learner, SamplerServer(engine.sampler, deliver)
    notes = describe(learner.network) + template_notes(chat, facts.templates)
    driver.send(ModelLoaded(server.address, engine.sampler.decoder.capacity, learner.micro_batch_tokens, notes))

    finishing: FinishStep | None = None
    while True:
        board.promise(PASS_SECONDS)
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
                    save_model(learner.network, setup.settings.model, path, adapter_path, saved_chat())
                    driver.send(ModelSaved())
                case Exception():
                    raise message
        if not finishing and (messages or engine.sampler.busy):
            server.step()
            continue
        board.promise(PASS_SECONDS, LEARNING)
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
