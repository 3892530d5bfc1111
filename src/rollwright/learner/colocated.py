"""The model worker of a run without pools: the sampler service and the learner service, placed in one process.

The main thread is the device thread of both, and `DeviceArbiter` gives them their turns. The sampler is built on the
learner's model, so it copies only the weights that it needs in another precision. In an evaluation it runs alone.
`learner.memory_plan` says how the two share a GPU's memory.
"""

import asyncio
import threading
from typing import NoReturn

import torch

from rollwright.config.settings import Settings
from rollwright.learner.capacity import check_fits
from rollwright.learner.footprint import MemoryLayout
from rollwright.learner.guard import describe
from rollwright.learner.messages import LoadLearner
from rollwright.learner.service import LearnerService, next_message, open_inbox
from rollwright.model.arbiter import DeviceArbiter, watch_thread
from rollwright.model.chat_spec import template_notes
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import ProcessGroup
from rollwright.model.startup import (
    FILE_SECONDS,
    PASS_SECONDS,
    check_shared,
    hide_progress_bars,
    send_chat_spec,
    with_model_folder,
)
from rollwright.model.vision import VisionOptions
from rollwright.sampler.builtin import BuiltinBackend
from rollwright.sampler.cache_size import cache_share
from rollwright.sampler.messages import LoadSampler, SamplerLoaded
from rollwright.sampler.service import SamplerService
from rollwright.types.errors import RunError
from rollwright.types.request import ChatSpec
from rollwright.workers import heartbeat
from rollwright.workers.rpc import Channel
from rollwright.workers.worker import Died


def serve(driver: Channel) -> None:
    try:
        _serve(driver)
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The device ran out of memory. Lower `cache_tokens` or a task's `max_context`, or set `lora`. "
            f"torch says: {error}"
        ) from None


def _serve(driver: Channel) -> NoReturn:
    heartbeat.set_deadline(FILE_SECONDS)
    arbiter = DeviceArbiter()
    inbox = open_inbox(driver, arbiter)
    setup = next_message(inbox)
    assert isinstance(setup, LoadLearner | LoadSampler), setup
    check_shared(setup.shared)
    hide_progress_bars(keep_downloads=True)
    chat = send_chat_spec(driver, setup.settings)
    if isinstance(setup, LoadLearner):
        service = LearnerService(driver, inbox, setup, ProcessGroup())
        service.attach(arbiter)
        backend = sampler_beside(service, arbiter, chat, setup.settings)
        service.start(template_notes(chat, setup.facts.templates), backend)
        notes = []
    else:
        frozen, share = _load_frozen(setup.settings), cache_share(setup.settings)
        backend = BuiltinBackend(
            arbiter, frozen, chat, setup.settings.cache_tokens, cache_share=share, compile=setup.settings.compile
        )
        notes = describe(backend.engine.policy_model) + template_notes(chat, setup.templates)
        notes += backend.take_notes()
    loop = asyncio.new_event_loop()
    sampler = loop.run_until_complete(_listen(backend))
    driver.send(SamplerLoaded(sampler.address, backend.context, backend.engine.capacity, notes))
    threading.Thread(target=loop.run_until_complete, args=(sampler.run(driver),), daemon=True).start()
    stuck = Died(cause=f"was stuck for {PASS_SECONDS:.0f} s and was killed", stuck=True)  # The driver kills it.
    with watch_thread(loop.call_soon_threadsafe, PASS_SECONDS, lambda: driver.send(stuck)):
        arbiter.serve()


def sampler_beside(
    service: LearnerService, arbiter: DeviceArbiter, chat: ChatSpec, settings: Settings
) -> BuiltinBackend:
    """Made after the learner, so that on a CPU the cache is not given the memory of a reference model."""
    cache_bytes = service.plan.cache_bytes if service.plan else None
    backend = BuiltinBackend(
        arbiter,
        sampling_copy(service.learner.policy_model),
        chat,
        settings.cache_tokens,
        cache_bytes=cache_bytes,
        compile=settings.compile,
    )
    backend.logs_notes = False  # They go with each step's result.
    return backend


def _load_frozen(settings: Settings) -> PolicyModel:
    check_fits(settings, MemoryLayout(sampler=True), training=False)
    folder = with_model_folder(settings).model
    loaded = load_policy_model(
        folder, precision=settings.precision, frozen=True, vision=VisionOptions.of(settings), flex=False
    )
    return sampling_copy(loaded)


async def _listen(backend: BuiltinBackend) -> SamplerService:
    """A coroutine, since the service binds to the running loop."""
    return SamplerService(backend)
