"""The process that owns the device. The sampler and the learner take turns on it, each with all of its cores.

The sampler goes first, since episodes wait for it. The learner fills the gaps, one micro-batch at a time.
"""

import queue
import sys
import time
from functools import partial

import torch
import transformers
from huggingface_hub.utils.tqdm import enable_progress_bars

from rollwright._model.chat_spec import read_chat_spec, template_notes
from rollwright._model.saving import save_model
from rollwright._records.errors import RunError
from rollwright._runtime.channel import Channel
from rollwright._runtime.engine import Engine
from rollwright._runtime.messages import Abort, FinishStep, Learn, LoadModel, ModelLoaded, Sample, Sampled, Save, Saved
from rollwright._runtime.process import listen_to_driver

# A pause shorter than this is agents preparing their next turn. Waiting it out gives the learner a bigger tree.
_LULL_SECONDS = 0.05
# Requests come in bursts. A forward pass that leaves without the rest of a burst costs a whole pass more.
_BURST_GAP_SECONDS, _LONGEST_BURST_SECONDS = 0.003, 0.05

Inbox = queue.SimpleQueue[tuple[int, object]]


def serve(driver: Channel, agents: list[Channel]) -> None:
    try:
        _serve(driver, agents)
    except torch.OutOfMemoryError as error:
        raise RunError(
            "The device ran out of memory. Lower `micro_batch_tokens`, `cache_tokens` or a task's `max_context`, "
            f"or set `lora`. torch says: {error}"
        ) from None


def _serve(driver: Channel, agents: list[Channel]) -> None:
    inbox: Inbox = queue.SimpleQueue()

    def deliver(sender: int, message: object) -> None:
        inbox.put((sender, message))

    listen_to_driver(driver, partial(deliver, -1))
    _, setup = inbox.get()
    assert isinstance(setup, LoadModel)
    transformers.logging.disable_progress_bar()
    if sys.stderr.isatty():
        enable_progress_bars()  # for downloads only
    chat = read_chat_spec(setup.settings.model)
    driver.send(chat)
    engine = Engine(setup.settings, setup.steps, chat)
    driver.send(ModelLoaded(engine.sampler.decoder.capacity, engine.describe() + template_notes(chat)))
    for index, agent in enumerate(agents):
        agent.listen(partial(deliver, index))

    while True:
        for sender, message in _receive(inbox, engine):
            match message:
                case Sample(request_id, request):
                    engine.sampler.add((sender, request_id), request)
                case Abort(request_id):
                    engine.sampler.abort((sender, request_id))
                case Learn(groups):
                    for group in groups:
                        engine.learner.add(group)
                case FinishStep():
                    driver.send(engine.finish_step())
                case Save(path, adapter_path):
                    save_model(engine.learner.network, setup.settings.model, path, adapter_path)
                    driver.send(Saved())
                case None:
                    engine.learner.work()
                case Exception():
                    raise message
        for key, completion in engine.sampler.step().items():
            assert isinstance(key, tuple)
            agents[key[0]].send(Sampled(key[1], completion))


def _receive(inbox: Inbox, engine: Engine) -> list[tuple[int, object]]:
    """Whatever has arrived. A message of None stands for a lull that the learner can use."""
    messages = []
    if not engine.sampler.busy:
        try:
            messages.append(inbox.get(timeout=_LULL_SECONDS if engine.learner.has_work else None))
        except queue.Empty:
            return [(-1, None)]
    deadline = time.monotonic() + _LONGEST_BURST_SECONDS
    while time.monotonic() < deadline:
        try:
            messages.append(inbox.get(timeout=_BURST_GAP_SECONDS if messages and not engine.sampler.busy else 0))
        except queue.Empty:
            break
    return messages
