"""Holds a reward model once in a process, and scores the episodes that wait for it in batches, on a thread."""

import asyncio
import math
import queue
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from typing import TYPE_CHECKING

from rollwright.rollout.chat import ChatFormat
from rollwright.types.errors import ToolUnavailable

if TYPE_CHECKING:
    from rollwright.model.classifier import Classifier, Encoded

_PASS_SECONDS = 1800.0
_CHECK_SECONDS = 30.0

Logits = list[float]


class Batcher:
    """A batch is whatever arrived during the one before, so no episode waits for a batch to fill."""

    def __init__(self, classifier: "Classifier") -> None:
        self.classifier = classifier
        self.chat = ChatFormat(classifier.chat) if classifier.chat else None
        self._waiting: queue.SimpleQueue[tuple[Callable[[], Encoded], Future[Logits]]] = queue.SimpleQueue()
        self._due = math.inf
        """When the work that the thread is doing counts as stuck."""
        threading.Thread(target=self._run, name="reward-model", daemon=True).start()

    async def logits(self, encode: "Callable[[], Encoded]") -> Logits:
        """`encode` is called on the thread too, since a tokenizer is for one thread at a time."""
        future: Future[Logits] = Future()
        future.set_running_or_notify_cancel()  # The thread must still be able to set it after the caller has given up.
        self._waiting.put((encode, future))
        result = asyncio.wrap_future(future)
        while not result.done():
            await asyncio.wait([result], timeout=_CHECK_SECONDS)
            if not result.done() and time.monotonic() > self._due:
                raise ToolUnavailable(
                    f"The reward model has not finished a batch in {_PASS_SECONDS:.0f} s. Give its pool a GPU, or "
                    "use a smaller model."
                )
        return result.result()

    def _run(self) -> None:
        while True:
            self._due = math.inf
            requests = [self._waiting.get()]
            while not self._waiting.empty():
                requests.append(self._waiting.get())
            self._due = time.monotonic() + _PASS_SECONDS
            inputs = []
            for encode, future in requests:
                try:
                    inputs.append((encode(), future))
                except Exception as error:
                    future.set_exception(error)
            # Inputs of like length share a batch, so that little of it is padding.
            inputs.sort(key=lambda item: len(item[0]["input_ids"]), reverse=True)
            start = 0
            while start < len(inputs):
                size = max(1, self.classifier.pass_tokens // len(inputs[start][0]["input_ids"]))
                self._answer(inputs[start : start + size])
                start += size

    def _answer(self, batch: "list[tuple[Encoded, Future[Logits]]]") -> None:
        self._due = time.monotonic() + _PASS_SECONDS
        try:
            rows = self.classifier.logits([encoded for encoded, _ in batch])
        except Exception as error:
            if len(batch) == 1:  # Only as text: the traceback holds the tensors of the failed pass.
                batch[0][1].set_exception(RuntimeError(f"The reward model failed: {type(error).__name__}: {error}"))
        else:
            for (_, future), row in zip(batch, rows, strict=True):
                future.set_result(row)
        # Memory may have run out, or one input may be at fault. The others must not fail with it.
        for item in batch:
            if not item[1].done():
                self._answer([item])
