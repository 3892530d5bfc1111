"""SGLang's HTTP interface, as the source of 1.0.1 defines it."""

import math
from bisect import bisect
from collections.abc import AsyncGenerator
from contextlib import aclosing, suppress
from itertools import accumulate
from pathlib import Path
from typing import Any
from uuid import uuid4

import torch
from msgspec.structs import replace

from rollwright.sampler.filtering import filtered
from rollwright.sampler.remote_api import (
    ADAPTER,
    PLAIN_CACHE_DTYPES,
    Command,
    Connection,
    Origin,
    Refused,
    ReplyChunk,
    Requirements,
    ServerApi,
    ServerRequest,
    require,
)
from rollwright.types.errors import RunError
from rollwright.types.turn import MAX_KEPT
from rollwright.types.values import derive_uniform

_DTYPES = {"half": "float16", "float": "float32"}


class Sglang(ServerApi):
    name = "SGLang"
    # Its /health samples a token, which fails during a pause and would join the probe's batch.
    health_route = "/model_info"
    key_variables = ("SGLANG_API_KEY", "SGLANG_ADMIN_API_KEY")
    refused_options = frozenset(
        {"model", "config", "api-key", "admin-api-key"}
        | {"tp", "tensor-parallel-size", "quantization", "speculative-algorithm", "json-model-override-args"}
    )
    negates_flags = False
    takes_unix_socket = False

    def __init__(self, connection: Connection, needs: Requirements) -> None:
        self._connection = connection
        self._needs = needs
        self._bans = needs.bans()
        self._incremental = False

    @staticmethod
    def command(model: Path, needs: Requirements, gpus: int, key: str, admin_key: str) -> Command:
        options: dict[str, Any] = {
            "model-path": model,
            "dtype": needs.dtype,
            "tp-size": max(gpus, 1),
            "sampling-defaults": "openai",
            "incremental-streaming-output": True,
            "trust-remote-code": needs.trust_remote_code,
        }
        if needs.lora:
            options |= {"enable-lora": True, "max-lora-rank": needs.lora, "lora-target-modules": "all"}
        if needs.sleeps:
            options |= {"enable-memory-saver": True, "enable-weights-cpu-backup": True}
        environment = {
            "SGLANG_ADMIN_API_KEY": admin_key,
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_RETURN_ORIGINAL_LOGPROB": "0",
        }
        return Command(["sglang.launch_server"], options, environment, private_options={"api-key": key})

    async def inspect(self) -> int:
        needs = self._needs
        model, info = await self._connection.get("/model_info"), await self._connection.get("/server_info")
        saves_memory = info["enable_memory_saver"] and info["enable_weights_cpu_backup"]
        conditions = {
            f"with this run's model, as it has {model['model_path']}": model["model_type"] == needs.model_type,
            "with --admin-api-key, which turns its control routes on": info["admin_api_key"],
            f"with --dtype {needs.dtype}, the run's `precision`": (
                _DTYPES.get(info["dtype"], info["dtype"]) == needs.dtype
            ),
            "without quantization": not info["quantization"],
            "with a --kv-cache-dtype that is not quantized": info.get("kv_cache_dtype", "auto") in PLAIN_CACHE_DTYPES,
            "without --json-model-override-args, which the learner's model would lack": (
                info.get("json_model_override_args") in (None, "", "{}")
            ),
            "without speculative decoding": not info["speculative_algorithm"],
            "with --enable-memory-saver and --enable-weights-cpu-backup, since it shares GPUs": (
                saves_memory or not needs.sleeps
            ),
            f"with --enable-lora and a --max-lora-rank of at least {needs.lora}": (
                not needs.lora or (info["enable_lora"] and (info["max_lora_rank"] or 0) >= needs.lora)
            ),
        }
        if most_kept := max((each.top_k or MAX_KEPT for each in needs.token_filters if each), default=0):
            conditions[f"with a --sampling-mask-max-tokens of at least {most_kept}"] = (
                info["sampling_mask_max_tokens"] >= most_kept
            )
        require(self._connection.where, conditions)
        self._incremental = info["incremental_streaming_output"]
        # The limit on prompts, since a reply that goes on after an update is part of one.
        return int(info["max_req_input_len"])

    async def origin(self) -> Origin:
        model, info = await self._connection.get("/model_info"), await self._connection.get("/server_info")
        return Origin(model["model_path"], info["revision"])

    async def label(self) -> str:
        return str((await self._connection.get("/model_info"))["weight_version"])

    async def set_label(self, label: str) -> None:
        await self._connection.control("/update_weight_version", {"new_version": label, "abort_all_requests": False})

    async def stream(self, request: ServerRequest) -> AsyncGenerator[ReplyChunk, None]:
        request_id, seen, finished = uuid4().hex, 0, False
        body = self._body(request, request_id)
        try:
            async with aclosing(self._connection.events("/generate", body)) as events:
                async for event in events:
                    meta = event["meta_info"]
                    finished = bool(reason := meta["finish_reason"])
                    if finished and reason["type"] == "abort":
                        raise self._connection.failure("/generate", reason.get("status_code"), reason.get("message"))
                    chunk = _read_chunk(meta, request, first=0 if self._incremental else seen)
                    seen += len(chunk.token_ids)
                    yield replace(chunk, cached=meta["cached_tokens"])
        finally:
            if not finished:
                self._connection.control_later("/abort_request", {"rid": request_id})

    def _body(self, request: ServerRequest, request_id: str) -> dict[str, Any]:
        few = request.few_allowed
        bans = self._needs.bans(request.allowed) if request.allowed and not few else self._bans
        token_filter = None if few else request.token_filter
        parameters = {
            "max_new_tokens": request.max_tokens,
            "temperature": 1.0 if few else request.temperature,
            "sampling_seed": request.seed,
            "top_k": (token_filter.top_k or MAX_KEPT) if token_filter else -1,
            "top_p": token_filter.top_p if token_filter else 1.0,
            "min_p": token_filter.min_p if token_filter else 0.0,
            "repetition_penalty": 1.0,
            "frequency_penalty": 0.0,
            "presence_penalty": 0.0,
            # This also turns `stop_token_ids` off. Without it, SGLang stops at end tokens of its own choosing too.
            "ignore_eos": not request.end_ids,
        }
        optional = {"stop_token_ids": sorted(request.end_ids), "logit_bias": bans}
        body = {
            "rid": request_id,
            "input_ids": request.token_ids,
            "sampling_params": parameters | {name: value for name, value in optional.items() if value},
            "return_logprob": True,
            "cache_salt": request.salt,
            "stream": True,
        }
        if few:
            body["token_ids_logprob"] = few
        if token_filter:
            body["return_sampling_mask"] = True
        if request.adapter:
            body["lora_path"] = ADAPTER
        return body

    async def load(self, folder: Path, *, adapter: bool) -> None:
        control = self._connection.control
        await self._pause()
        if adapter:
            with suppress(Refused):  # None is loaded. If one is, loading fails and says so.
                await control("/unload_lora_adapter", {"lora_name": ADAPTER})
            await control("/load_lora_adapter", {"lora_name": ADAPTER, "lora_path": str(folder)})
        else:
            await control("/update_weights_from_disk", {"model_path": str(folder)})
        await control("/continue_generation")

    async def sleep(self) -> None:
        await self._pause()
        await self._connection.control("/release_memory_occupation")

    async def wake(self) -> None:
        await self._connection.control("/resume_memory_occupation")
        await self._connection.control("/continue_generation")

    async def _pause(self) -> None:
        await self._connection.control("/pause_generation", {"mode": "abort"})
        # The flush waits for aborted requests to leave the scheduler.
        await self._connection.control("/flush_cache?timeout=120")


def _read_chunk(meta: dict[str, Any], request: ServerRequest, first: int) -> ReplyChunk:
    entries = meta.get("output_token_logprobs", [])[first:]
    token_ids = [entry[1] for entry in entries]
    if entries and request.few_allowed:
        return _choose(meta["output_token_ids_logprobs"][0], request)
    if entries and request.token_filter:  # Its plain log-probabilities are from before the filter.
        logprobs, kept_ids = meta["output_token_sampling_logprobs"], meta["output_token_sampling_mask"]
        return ReplyChunk(token_ids, logprobs[first:], kept_ids=kept_ids[first:])
    return ReplyChunk(token_ids, [entry[0] for entry in entries])


def _choose(scored: list[list[Any]], request: ServerRequest) -> ReplyChunk:
    """SGLang cannot sample from a list of ids, but it can score one. JSON carries a probability of 0 as null."""
    finite = {token: logprob for logprob, token, *_ in scored if logprob is not None and math.isfinite(logprob)}
    if not finite:
        raise RunError("SGLang gives every allowed token a probability of 0.")
    if request.temperature == 0:
        return ReplyChunk([max(finite, key=finite.__getitem__)], [0.0])
    logs = (torch.tensor([list(finite.values())], dtype=torch.float64) / request.temperature).log_softmax(-1)
    if request.token_filter:
        logs = filtered(logs, request.token_filter, capped=False)
    kept = {token: logprob for token, logprob in zip(finite, logs[0].tolist(), strict=True) if logprob > -math.inf}
    sums = list(accumulate(map(math.exp, kept.values())))
    point = derive_uniform(request.seed, len(request.token_ids)) * sums[-1]
    token = list(kept)[bisect(sums, point, hi=len(sums) - 1)]
    return ReplyChunk([token], [kept[token]], kept_ids=[list(kept)])
