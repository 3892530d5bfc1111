"""Our own sampler as a `Backend`. Its steps run on a thread, and all else happens between them."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable, Hashable, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager
from functools import partial
from typing import NoReturn, TypeVar

import torch
from msgspec.structs import replace
from tokenizers import Tokenizer
from torch import Tensor

from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.loading import load_policy_model, sampling_copy
from rollwright.model.startup import PASS_SECONDS
from rollwright.model.vision import VisionOptions
from rollwright.sampler.backend import Backend, EngineLost, PartialReply, Usage, check_request, check_weights
from rollwright.sampler.engine import Sampler
from rollwright.types.errors import RunError
from rollwright.types.request import Completion, Request
from rollwright.types.tokens import Tokens

# Requests come in bursts. A forward pass that leaves without the rest of a burst costs a whole pass more.
_BURST_SECONDS = 0.003

Result = TypeVar("Result")


@asynccontextmanager
async def open_builtin(
    *,
    model: str,
    precision: str | None = None,
    lora: int | None = None,
    seed: int = 0,
    cache_tokens: int | None = None,
    vision: VisionOptions | None = None,
) -> AsyncIterator[Backend]:
    with ThreadPoolExecutor(1, "sampler") as thread:
        loading = thread.submit(_Builtin, thread, model, precision, lora, seed, cache_tokens, vision or VisionOptions())
        backend = await asyncio.wrap_future(loading)
        backend.stepping = asyncio.create_task(backend.step_forever())
        try:
            yield backend
        finally:
            backend.stepping.cancel()
            await asyncio.gather(backend.stepping, return_exceptions=True)


class _Builtin:
    stepping: asyncio.Task[NoReturn]

    def __init__(
        self,
        thread: ThreadPoolExecutor,
        model: str,
        precision: str | None,
        lora: int | None,
        seed: int,
        cache_tokens: int | None,
        vision: VisionOptions,
    ) -> None:
        chat = read_chat_spec(model)
        tokenizer = Tokenizer.from_str(chat.tokenizer_json)
        self._detokenize: Callable[[list[int]], str] = lambda ids: tokenizer.decode(ids, skip_special_tokens=False)
        # Frozen weights are loaded in the sampler's precision, with no fp32 master.
        policy_model = load_policy_model(
            model, precision=precision, lora=lora, seed=seed, frozen=not lora, vision=vision
        )
        self._policy_model = sampling_copy(policy_model)
        sampler = Sampler(self._policy_model, self._detokenize, cache_tokens=cache_tokens)
        if not lora:
            self._policy_model.module.requires_grad_(True)  # This is what names the weights that an update brings.
        if self._policy_model.vision:
            self._policy_model.vision.tower.requires_grad_(vision.train)
        self._sampler: Sampler | None = sampler
        """None during sleep."""
        self._device, self._capacity = self._policy_model.device, sampler.decoder.capacity
        self.context = min(chat.context, self._capacity)
        self._thread = thread
        self._turn = asyncio.Lock()
        self._changed = asyncio.Event()
        self._replies: dict[Hashable, PartialReply] = {}
        """Under the future that each caller waits on."""
        self._added: set[Hashable] = set()
        self._decoding: set[Hashable] = set()
        self._version = 0
        self._staged: tuple[int, Mapping[str, Tensor]] | None = None
        self._due: tuple[int, Mapping[str, Tensor]] | None = None
        self._usage = Usage()

    async def generate(self, request: Request, progress: Callable[[Tokens], None]) -> Completion:
        check_request(request, self.context, self._policy_model.vocabulary)
        # Here a mismatch fails only this request. Reading images takes too long for the event loop.
        check = partial(self._policy_model.sequence_images, request.prompt_ids, request.images, request.image_files)
        _ = await self._run(check) if request.images else check()
        reply = PartialReply(request, progress, self._detokenize)
        if not reply.finish_reason:
            done = asyncio.get_running_loop().create_future()
            self._replies[done] = reply
            self._changed.set()
            try:
                await asyncio.wait([done, self.stepping], return_when=asyncio.FIRST_COMPLETED)
            finally:
                del self._replies[done]
            if not done.done():
                await self.watch()
        return reply.completion()

    async def step_forever(self) -> NoReturn:
        while True:
            if not (self._sampler and self._sampler.busy):
                await self._changed.wait()
                await asyncio.sleep(_BURST_SECONDS)
            self._changed.clear()
            async with self._turn:
                if self._sampler:
                    await self._step(self._sampler)

    async def _step(self, sampler: Sampler) -> None:
        wanted = {key: reply for key, reply in self._replies.items() if not reply.finish_reason}
        for key in self._added - wanted.keys():
            sampler.abort(key)
        for key, reply in wanted.items():
            if key not in self._added:
                sampler.add(key, replace(reply.request, begun=reply.tokens()))
        self._added = set(wanted)
        if not wanted:
            return
        started, computed = time.monotonic(), sampler.decoder.tokens_computed
        finished = await self._run(sampler.step)
        gained = sampler.gained()
        for key, whole in finished.items():
            known = len(wanted[key].token_ids)
            gained[key] = Tokens(
                whole.token_ids[known:], whole.logprobs[known:], top_logprobs=whole.top_logprobs[known:]
            )
        # A reply that gained a token in an earlier step feeds one back in this one. The rest is prefill.
        self._decoding &= self._added
        prefill = max(0, sampler.decoder.tokens_computed - computed - len(self._decoding))
        self._decoding |= gained.keys()
        self._usage = Usage(
            self._usage.busy_seconds + time.monotonic() - started,
            self._usage.prefill_tokens + prefill,
            self._usage.decoded_tokens + sum(len(tokens.token_ids) for tokens in gained.values()),
        )
        for key, tokens in gained.items():
            if key in self._replies:
                wanted[key].extend(tokens.token_ids, tokens.logprobs, self._version, tokens.top_logprobs)
                if wanted[key].finish_reason:
                    assert isinstance(key, asyncio.Future)
                    key.set_result(None)

    async def stage(self, version: int, weights: Mapping[str, Tensor]) -> None:
        shapes = {name: tuple(weight.shape) for name, weight in self._policy_model.trainable().items()}
        await asyncio.to_thread(check_weights, weights, shapes)
        self._staged = version, weights

    async def swap(self) -> None:
        async with self._turn:
            self._due, self._staged = self._staged or self._due, None
            await self._load_due()

    async def _load_due(self) -> None:
        if self._sampler and self._due:
            # Should the sync fail, there is no sampler to go on with the wrong weights.
            (version, weights), sampler, self._due, self._sampler = self._due, self._sampler, None, None
            await self._run(lambda: sampler.load_weights(version, weights))
            await self._run(lambda: sampler.verify_weights(version, weights))
            self._version, self._sampler = version, sampler
            self._decoding.clear()
        self._changed.set()

    async def sleep(self) -> None:
        async with self._turn:
            self._sampler = None
            self._added.clear()
            self._decoding.clear()
            await self._run(lambda: self._policy_model.module.to("cpu"))
            await self._run(torch.cuda.empty_cache)

    async def wake(self) -> None:
        async with self._turn:
            if not self._sampler:
                await self._run(lambda: self._policy_model.module.to(self._device))
                self._sampler = Sampler(self._policy_model, self._detokenize, cache_tokens=self._capacity)
                self._sampler.version = self._version
                await self._load_due()

    async def watch(self) -> NoReturn:
        await asyncio.shield(self.stepping)

    def usage(self) -> Usage:
        return self._usage

    async def _run(self, work: Callable[[], Result]) -> Result:
        try:
            return await asyncio.wait_for(asyncio.wrap_future(self._thread.submit(work)), PASS_SECONDS)
        except TimeoutError:
            raise EngineLost(f"A pass of the model did not end within {PASS_SECONDS:.0f} s.") from None
        except torch.OutOfMemoryError as error:
            raise RunError(
                f"The sampler ran out of memory. Lower `cache_tokens` or a task's `max_context`. torch says: {error}"
            ) from None
