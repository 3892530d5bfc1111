"""The built-in engine as a `Backend`.

The engine belongs to the device thread, which runs one decoding step after another by itself. The event loop posts
requests to it, and hears back only when a reply has ended or progress is due.
"""

import asyncio
import logging
import sys
import threading
import time
from collections.abc import AsyncIterator, Callable, Hashable, Mapping
from concurrent.futures import Future
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial
from typing import NoReturn, TypeVar

import torch
from tokenizers import Tokenizer
from torch import Tensor

from rollwright.config.optimizer import Lora
from rollwright.model.arbiter import DeviceArbiter, watch_thread
from rollwright.model.architectures import train_language_model
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.constraints import Constraint
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.model import PolicyModel
from rollwright.model.startup import PASS_SECONDS
from rollwright.model.vision import VisionOptions
from rollwright.sampler.backend import (
    EngineLost,
    Usage,
    check_weights,
    checked_request,
    constraint_of,
    probe_requests,
    probe_turn,
)
from rollwright.sampler.cache_size import lone_cache_bytes
from rollwright.sampler.engine import Sampler
from rollwright.sampler.protocol import ADVANCE_SECONDS
from rollwright.types.errors import RunError
from rollwright.types.request import ChatSpec, Completion, Request
from rollwright.types.tokens import Tokens
from rollwright.types.turn import Turn

Result = TypeVar("Result")

_log = logging.getLogger("rollwright")


@dataclass(eq=False)
class _Caller:
    """A call of `generate`, and the key of its request in the engine. Only the event loop touches its fields."""

    progress: Callable[[Tokens], None]
    done: asyncio.Future[Completion]
    reported: int
    """How many tokens of the reply the caller has."""

    def hear(self, news: Tokens | Exception) -> None:
        if self.done.done():
            return
        if isinstance(news, Exception):
            self.done.set_exception(news)
        elif isinstance(news, Completion):
            if len(news) > self.reported:
                self.progress(news[self.reported :])
            self.done.set_result(news)
        else:
            self.reported += len(news)
            self.progress(news)


class BuiltinBackend:
    def __init__(
        self,
        arbiter: DeviceArbiter,
        sampling: PolicyModel,
        chat: ChatSpec,
        cache_tokens: int | None,
        *,
        cache_bytes: int | None = None,
        cache_share: float = 1.0,
        compile: bool | None = None,
    ) -> None:
        """Call it on the device thread. `sampling` is a `sampling_copy`.

        Without `cache_tokens` or `cache_bytes`, the cache takes `cache_share` of what a GPU has left.
        """
        self._tokenizer = Tokenizer.from_str(chat.tokenizer_json)
        detokenize = partial(self._tokenizer.decode, skip_special_tokens=False)
        cache_bytes = cache_bytes or lone_cache_bytes(sampling, cache_share)
        self.engine = Sampler(
            sampling,
            detokenize,
            cache_tokens=cache_tokens,
            cache_bytes=cache_bytes,
            context=chat.context,
            compile=compile,
        )
        self.logs_notes = True
        """Whether notes that come after the start go to the log. If not, somebody has to call `take_notes`."""
        self.context = min(chat.context, self.engine.capacity)
        self._arbiter = arbiter
        self._callers: set[_Caller] = set()
        self._failure: Exception | None = None
        self._failed = asyncio.Event()
        self._staged: tuple[int, Mapping[str, Tensor]] | None = None
        # The rest belongs to the device thread.
        self._due: tuple[int, Mapping[str, Tensor]] | None = None
        self._asleep = False
        self._verified = True
        self._progress_due = 0.0
        arbiter.sampler = self

    # On the event loop.

    async def generate(self, request: Request, progress: Callable[[Tokens], None]) -> Completion:
        request = checked_request(request, self.context, self.engine.policy_model.vocabulary)
        constraint = await constraint_of(request, self.engine.policy_model)
        if self._failure:
            raise self._failure
        self._loop = asyncio.get_running_loop()
        caller = _Caller(progress, self._loop.create_future(), len(request.begun))
        self._callers.add(caller)
        self._arbiter.post(partial(self._add, caller, request, constraint))
        try:
            return await caller.done
        except asyncio.CancelledError:
            self._arbiter.post(partial(self.engine.abort, caller))
            raise
        finally:
            self._callers.remove(caller)

    async def stage(self, version: int, weights: Mapping[str, Tensor]) -> None:
        shapes = {name: tuple(weight.shape) for name, weight in self.engine.policy_model.trainable().items()}
        await asyncio.to_thread(check_weights, weights, shapes)
        self._staged = version, weights

    async def swap(self) -> None:
        staged, self._staged = self._staged, None
        await _run(self._arbiter, partial(self._load_when_awake, staged))

    async def sleep(self) -> None:
        await _run(self._arbiter, self._sleep)

    async def wake(self) -> None:
        await _run(self._arbiter, self._wake)

    async def watch(self) -> NoReturn:
        await self._failed.wait()
        assert self._failure
        raise self._failure

    def usage(self) -> Usage:
        return self.engine.usage

    def fail(self, error: Exception) -> None:
        """For when the device thread has ended, or is stuck."""
        self._failure = error
        self._failed.set()
        for caller in self._callers:
            caller.hear(error)

    # On the device thread.

    @property
    def busy(self) -> bool:
        return self.engine.busy and self._verified and not self._asleep

    def step(self) -> None:
        self._tell(self.engine.step())
        if time.monotonic() >= self._progress_due:
            self._tell_progress()
        if self.logs_notes and self.engine.policy_model.notes:
            for note in self.take_notes():
                _log.warning("%s", note)

    def take_notes(self) -> list[str]:
        """What the user has not been told yet."""
        notes = [*self.engine.notes, *self.engine.policy_model.notes]
        self.engine.notes.clear()
        self.engine.policy_model.notes.clear()
        return list(dict.fromkeys(notes))

    def load_weights(self, version: int, weights: Mapping[str, Tensor]) -> None:
        """If this raises, the engine never runs again, since it may hold the wrong weights."""
        self._verified = False
        self.engine.load_weights(version, weights)
        self.engine.verify_weights(version, weights)
        self._verified = True

    def probe(self, temperature: float) -> list[Turn]:
        """It drops the cache, so the time for it is just before the weights change."""
        requests = probe_requests(self._tokenizer, self.context, temperature)
        return list(map(probe_turn, requests, self.engine.run_now(requests)))

    def _add(self, caller: _Caller, request: Request, constraint: Constraint | None) -> None:
        try:
            self.engine.add(caller, request, constraint)
        except (RunError, ValueError) as error:  # Such as an image that does not match. It fails only this request.
            self._tell({caller: error})

    def _load_when_awake(self, staged: tuple[int, Mapping[str, Tensor]] | None = None) -> None:
        self._due = staged or self._due
        if self._due and not self._asleep:
            due, self._due = self._due, None
            self.load_weights(*due)

    def _sleep(self) -> None:
        if not self._asleep:
            self._asleep = True
            self._tell_progress()
            self.engine.offload()

    def _wake(self) -> None:
        if self._asleep:
            self.engine.wake()
            self._asleep = False
            self._load_when_awake()

    def _tell_progress(self) -> None:
        if gained := self.engine.gained():
            self._progress_due = time.monotonic() + ADVANCE_SECONDS
            self._tell(gained)

    def _tell(self, news: Mapping[Hashable, Tokens | Exception]) -> None:
        def deliver() -> None:
            for caller, item in news.items():
                assert isinstance(caller, _Caller)
                caller.hear(item)

        if news:
            self._loop.call_soon_threadsafe(deliver)


@asynccontextmanager
async def open_builtin(
    *,
    model: str,
    precision: str | None = None,
    lora: Lora | None = None,
    seed: int = 0,
    cache_tokens: int | None = None,
    cache_share: float = 1.0,
    compile: bool | None = None,
    vision: VisionOptions | None = None,
    on_notes: Callable[[list[str]], object] = lambda _: None,
) -> AsyncIterator[BuiltinBackend]:
    """A backend with a model and a device thread of its own. The heartbeat's deadline is the caller's to keep.

    `on_notes` is given what the user should be told at start.
    """
    loop = asyncio.get_running_loop()
    arbiter = DeviceArbiter(keeps_deadline=False)
    options = vision or VisionOptions()
    ended: Future[None] = Future()
    ended.set_running_or_notify_cancel()

    def load() -> BuiltinBackend:
        # Frozen weights are loaded in the sampler's precision, with no fp32 master.
        sampling = sampling_copy(
            load_policy_model(
                model, precision=precision, lora=lora, seed=seed, frozen=not lora, vision=options, flex=False
            )
        )
        # This names the weights that an update brings. It comes first, since compiled layers depend on it.
        if not lora:
            train_language_model(sampling.module)
        if sampling.vision:
            sampling.vision.tower.requires_grad_(options.train)
        backend = BuiltinBackend(
            arbiter, sampling, read_chat_spec(model), cache_tokens, cache_share=cache_share, compile=compile
        )
        on_notes(backend.take_notes())
        return backend

    def serve() -> None:
        try:
            with suppress(SystemExit):
                arbiter.serve()
        except Exception as error:
            loop.call_soon_threadsafe(backend.fail, _explained(error))
        ended.set_result(None)

    def report_stuck() -> None:
        error = EngineLost(f"A pass of the model did not end within {PASS_SECONDS:.0f} s.")
        loop.call_soon_threadsafe(backend.fail, error)

    threading.Thread(target=serve, name="device", daemon=True).start()
    try:
        backend = await arbiter.run(load)
        with watch_thread(arbiter.post, PASS_SECONDS, report_stuck):
            yield backend
    finally:
        arbiter.post(sys.exit)
        await asyncio.wrap_future(ended)


async def _run(arbiter: DeviceArbiter, call: Callable[[], Result]) -> Result:
    try:
        return await arbiter.run(call)
    except torch.OutOfMemoryError as error:
        raise _explained(error) from None


def _explained(error: Exception) -> Exception:
    if not isinstance(error, torch.OutOfMemoryError):
        return error
    return RunError(
        f"The sampler ran out of memory. Lower `cache_tokens` or a task's `max_context`. torch says: {error}"
    )
