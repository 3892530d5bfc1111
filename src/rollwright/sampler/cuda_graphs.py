"""Decoding passes as CUDA graphs. A pass launches a thousand kernels or more, which takes longer than they run."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache

import torch

from rollwright.model.files import first_line
from rollwright.sampler.paged import NotCaptured


class CudaGraphs:
    """A `Capture`. Its graphs share one pool of memory, which is safe because a pass leaves nothing in it."""

    def __init__(self, *, on_trial: bool = False) -> None:
        self._pool = torch.cuda.graph_pool_handle()
        self._stream = _capturing_stream(torch.cuda.current_device())
        self._on_trial = on_trial

    def __call__(self, run: Callable[[], None]) -> Callable[[], None]:
        self._stream.wait_stream(torch.cuda.current_stream())
        try:
            with torch.cuda.stream(self._stream):
                # Capturing computes nothing. This is the pass itself, and it also loads the kernels for its size.
                run()
                self._stream.synchronize()
                try:
                    return self._capture(run).replay
                except RuntimeError as error:
                    raise NotCaptured(f"capturing raised {first_line(error).rstrip('.')}") from None
        finally:
            torch.cuda.current_stream().wait_stream(self._stream)

    def _capture(self, run: Callable[[], None]) -> torch.cuda.CUDAGraph:
        graph = torch.cuda.CUDAGraph()
        # Other threads, such as a checkpoint's writer, may use the device meanwhile.
        graph.capture_begin(self._pool, capture_error_mode="thread_local")
        try:
            with _refusing_to_wait() if self._on_trial else nullcontext():
                run()
        finally:
            graph.capture_end()
        return graph


@cache
def _capturing_stream(device: int) -> torch.cuda.Stream:
    """Only one, since cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(device)


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """torch then raises before a call that would wait for the device, where CUDA would leave a broken capture.

    It does so on all threads, so this is only for the trial at start.
    """
    before = torch.cuda.get_sync_debug_mode()
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode(before)
