"""Puts weights on a server, and proves that it samples from them.

The proof is a probe, with two tests. It must agree with transformers, which catches wrong weights. But in 16 bits a
whole update is smaller than the rounding between the two, so the probe must also have moved since the last version.
"""

import asyncio
import shutil
from collections.abc import Mapping
from contextlib import aclosing
from itertools import count
from pathlib import Path
from statistics import fmean
from uuid import uuid4

from torch import Tensor

from rollwright._engines.backend import EngineLost
from rollwright._engines.mirror import PROBE_TEMPERATURE, Checkpoint, Mirror, write_decoy
from rollwright._engines.server import Ask, Server
from rollwright._records.errors import RunError

# Well above rounding, since passing one of these stops the run.
_GAP_LIMITS = {"float32": 0.01, "float16": 0.1, "bfloat16": 0.5}
# A server's first request may have to compile kernels.
_PROBE_SECONDS = 600

Probe = list[tuple[int, float]]


class WeightSync:
    """Only `stage` may run while the server has other requests."""

    def __init__(self, server: Server, mirror: Mirror, base: Checkpoint, dtype: str, folder: Path) -> None:
        self._server = server
        self._mirror = mirror
        self._gap_limit = _GAP_LIMITS[dtype]
        self._folders = (folder / str(number) for number in count(1))
        self._writing = asyncio.Lock()
        self._last_probe: Probe = []
        self.loaded = base
        self.salt = ""
        """New with each load, so that no cache of the server's, whatever it is kept in, can serve old weights."""

    async def stage(self, version: int, weights: Mapping[str, Tensor]) -> Checkpoint:
        async with self._writing:
            return await asyncio.to_thread(self._mirror.write, version, weights, next(self._folders))

    async def discard(self, checkpoint: Checkpoint | None) -> None:
        if checkpoint and checkpoint.folder:
            await asyncio.to_thread(shutil.rmtree, checkpoint.folder, ignore_errors=True)

    async def load(self, new: Checkpoint) -> None:
        old, adapter = self.loaded, new.adapter
        probe = await self._load_and_probe(new.folder, adapter)
        if new.folder and probe == self._last_probe and new.checksums != old.checksums:
            # The update was ignored, or is too small to show. A detour through very different weights tells which.
            decoy = next(self._folders)
            await asyncio.to_thread(write_decoy, new.folder, decoy)
            moved = await self._load_and_probe(decoy, adapter)
            probe = await self._load_and_probe(new.folder, adapter)
            await asyncio.to_thread(shutil.rmtree, decoy)
            if probe == moved:
                raise self._failure(new, "it reports success, but samples just as before")
        self._compare(probe, new)
        self.loaded, self._last_probe, self.salt = new, probe, uuid4().hex
        if old is not new:
            await self.discard(old)

    async def verify(self) -> None:
        self._last_probe = await self._probe(self.loaded.adapter)
        self._compare(self._last_probe, self.loaded)

    async def _load_and_probe(self, folder: Path | None, adapter: bool) -> Probe:
        if folder:
            await self._server.load(folder, adapter=adapter)
        return await self._probe(adapter)

    async def _probe(self, adapter: bool) -> Probe:
        """One request at a time and from a cold cache, so that the same weights give the same bits."""
        probe: Probe = []
        try:
            async with asyncio.timeout(_PROBE_SECONDS):
                for length in range(1, len(self._mirror.probe_ids) + 1):
                    ask = Ask(
                        token_ids=self._mirror.probe_ids[:length],
                        max_tokens=1,
                        temperature=PROBE_TEMPERATURE,
                        seed=length,
                        salt=uuid4().hex,
                        adapter=adapter,
                    )
                    async with aclosing(self._server.stream(ask)) as pieces:
                        async for piece in pieces:
                            probe += zip(piece.token_ids, piece.logprobs, strict=True)
        except TimeoutError:
            raise EngineLost(f"{self._server.name} did not answer a probe in {_PROBE_SECONDS} s.") from None
        return probe

    def _compare(self, probe: Probe, checkpoint: Checkpoint) -> None:
        if len(probe) != len(checkpoint.expected) or any(token >= self._mirror.vocabulary for token, _ in probe):
            raise self._failure(checkpoint, "it did not answer a probe with tokens of the model's tokenizer")
        gap = fmean(
            abs(float(row[token]) - logprob) for row, (token, logprob) in zip(checkpoint.expected, probe, strict=True)
        )
        if not gap <= self._gap_limit:
            raise self._failure(
                checkpoint,
                f"its log-probabilities on a probe differ from transformers' by {gap:.2g}, and rounding explains at "
                f"most {self._gap_limit}. It has other weights, computes this model otherwise, or reports "
                "log-probabilities from before the temperature",
            )

    def _failure(self, checkpoint: Checkpoint, reason: str) -> RunError:
        return RunError(
            f"The weight sync failed: {self._server.name} does not sample from version {checkpoint.version}: {reason}."
        )
