"""vLLM's HTTP interface, as of 0.35.0."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
from msgspec.structs import replace

from rollwright.model.constraints import TokenSet
from rollwright.sampler.remote_api import (
    ADAPTER,
    FEW_IDS,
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
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.turn import MAX_KEPT, TokenFilter

_GENERATE = "/inference/v1/generate"
_LORA_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
_MAX_STOPS = 4


class Vllm(ServerApi):
    name = "vLLM"
    health_route = "/health"
    key_variables = ("VLLM_API_KEY", "VLLM_API_KEY")
    refused_options = frozenset(
        {"model", "config", "uds", "grpc-port", "api-key", "tp", "quantization", "speculative-config", "hf-overrides"}
    )
    negates_flags = True
    takes_unix_socket = True

    def __init__(self, connection: Connection, needs: Requirements) -> None:
        self._connection = connection
        self._needs = needs
        self._bans = needs.bans() if len(needs.surplus_ids) <= FEW_IDS else {}
        self._returns_kept = False
        """Its switch is for the whole server, which then takes no request without a `top_k` or a temperature."""
        if needs.record_kept and None in needs.token_filters:
            raise SettingsError(
                "With `top_k`, `top_p` or `min_p` in training, vLLM sends every id that each token could have been, "
                "which in this run's evaluations is the whole vocabulary. Filter those too, or make them greedy."
            )

    @staticmethod
    def command(model: Path, needs: Requirements, gpus: int, key: str, admin_key: str) -> Command:
        if (needs.lora or 0) > _LORA_RANKS[-1]:
            raise SettingsError(f"vLLM serves a `lora` of at most {_LORA_RANKS[-1]}.")
        options: dict[str, Any] = {
            "dtype": needs.dtype,
            "tensor-parallel-size": max(gpus, 1),
            "logprobs-mode": "processed_logprobs",
            "generation-config": "vllm",
            "enable-prompt-tokens-details": True,
            "structured-outputs-config": {"backend": "guidance"},
            "trust-remote-code": needs.trust_remote_code,
        }
        if needs.lora:
            options |= {"enable-lora": True, "max-lora-rank": min(rank for rank in _LORA_RANKS if rank >= needs.lora)}
        if len(needs.surplus_ids) > FEW_IDS:
            options["masked-token-ids"] = list(needs.surplus_ids)
        if needs.sleeps:
            options["enable-sleep-mode"] = True
        if needs.record_kept:
            options["return-sampling-mask"] = True
        environment = {
            "VLLM_API_KEY": key,
            "VLLM_SERVER_DEV_MODE": "1",
            "VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1",
            "VLLM_NO_USAGE_STATS": "1",
            "VLLM_HOST_IP": "127.0.0.1",
            "VLLM_LOOPBACK_IP": "127.0.0.1",
        }
        return Command(["vllm.entrypoints.cli.main", "serve", str(model)], options, environment)

    async def inspect(self) -> int:
        needs, where = self._needs, self._connection.where
        await self._connection.get("/v1/models")  # Unlike the control routes, this checks the key.
        try:
            info = await self._connection.get("/server_info?config_format=json")
        except Refused as error:
            require(where, {"with VLLM_SERVER_DEV_MODE=1, which turns its control routes on": error.status != 404})
            raise
        config = info["vllm_config"]
        model, lora = config["model_config"], config["lora_config"] or {}
        masked, surplus = set(model["masked_token_ids"] or ()), needs.surplus_ids
        self._returns_kept = bool(model.get("return_sampling_mask"))
        conditions = {
            # vLLM tells only the name of its model, and loading weights of another shape would end the engine.
            f"with this run's model (if {model['model']} is that, add --served-model-name {needs.model_name})": (
                needs.model_name.lower() in f"{model['model']} {model['served_model_name']}".lower()
            ),
            "with --logprobs-mode processed_logprobs, or its log-probabilities ignore the temperature": (
                model["logprobs_mode"] == "processed_logprobs"
            ),
            f"with --dtype {needs.dtype}, the run's `precision`": model["dtype"] == f"torch.{needs.dtype}",
            "without quantization": not model["quantization"],
            "with a --kv-cache-dtype that is not quantized": (
                config.get("cache_config", {}).get("cache_dtype", "auto") in PLAIN_CACHE_DTYPES
            ),
            "without --hf-overrides, which the learner's model would lack": not model.get("hf_overrides"),
            "without speculative decoding": not config["speculative_config"],
            "without logits processors": not model["logits_processors"],
            "with no token of the tokenizer in --masked-token-ids": masked <= set(surplus),
            f"with --masked-token-ids $(seq {surplus.start} {surplus.stop - 1}), which the tokenizer lacks": (
                self._bans or masked >= set(surplus)
            ),
            "with --enable-sleep-mode, since it shares GPUs": model["enable_sleep_mode"] or not needs.sleeps,
            "with --return-sampling-mask, to train with `top_k`, `top_p` or `min_p`": (
                self._returns_kept or not needs.record_kept
            ),
            "without --return-sampling-mask, which is for sampling with `top_k`, `top_p` or `min_p`": (
                not self._returns_kept or None not in needs.token_filters
            ),
        }
        if needs.lora:
            conditions |= {
                f"with --enable-lora and a --max-lora-rank of at least {needs.lora}": (
                    lora.get("max_lora_rank", 0) >= needs.lora
                ),
                "with VLLM_ALLOW_RUNTIME_LORA_UPDATING=1": info["vllm_env"].get("VLLM_ALLOW_RUNTIME_LORA_UPDATING"),
            }
        require(where, conditions)
        structured = config.get("structured_outputs_config") or {}
        if not needs.has_byte_tokens:
            self.cannot_mask = (
                "vLLM cannot mask with a tokenizer that has no bytes. Remove the sampler pool's `backend`"
            )
        elif structured.get("backend") != "guidance" or structured.get("reasoning_parser"):
            self.cannot_mask = (
                "vLLM masks exactly only if it is started with --structured-outputs-config.backend guidance, and "
                "without --reasoning-parser"
            )
        return int(model["max_model_len"])

    async def origin(self) -> Origin:
        config = (await self._connection.get("/server_info?config_format=json"))["vllm_config"]
        model, instance = config["model_config"], config["instance_id"]  # The time of its start, in nanoseconds
        return Origin(model["model"], model["revision"], int(instance) / 1e9 if instance.isdigit() else None)

    async def label(self) -> str:
        return str((await self._connection.get("/weight_info"))["weight_version"])

    async def set_label(self, label: str) -> None:
        await self._connection.control("/update_weight_version", {"new_version": label})

    async def stream(self, request: ServerRequest) -> AsyncGenerator[ReplyChunk, None]:
        """vLLM aborts a request when its connection closes."""
        last, cached = None, None
        async with aclosing(self._connection.events(_GENERATE, self._body(request))) as events:
            async for event in events:
                if details := (event.get("usage") or {}).get("prompt_tokens_details"):
                    cached = details["cached_tokens"]
                for choice in event["choices"]:
                    entries = (choice["logprobs"] or {}).get("content") or []
                    logprobs = [entry["logprob"] for entry in entries]
                    chunk = ReplyChunk(choice["token_ids"] or [], logprobs, kept_ids=choice.get("sampling_mask"))
                    if choice["finish_reason"] == "abort":
                        raise self._connection.failure(_GENERATE, None, "something else aborted a request")
                    if choice["finish_reason"]:
                        last = chunk  # Held back for the cache hits, which follow at once.
                    else:
                        yield chunk
        if last:
            yield replace(last, cached=cached)

    def _body(self, request: ServerRequest) -> dict[str, Any]:
        stops = [stop for stop in request.stop if stop][:_MAX_STOPS]
        parameters: dict[str, Any] = {
            "max_tokens": request.max_tokens,
            **self._distribution(request),
            "seed": request.seed,
            "repetition_penalty": 1.0,
            "watermarking": False,
            "logprobs": 0,
            "ignore_eos": True,
            "stop_token_ids": sorted(request.end_ids),
            "stop": stops,
            "detokenize": bool(stops),
            "skip_special_tokens": False,
            "logit_bias": self._bans or None,
            "allowed_token_ids": request.few_allowed,
        }
        if request.allowed and not parameters["allowed_token_ids"]:
            if self.cannot_mask:
                raise RunError(f"More than {FEW_IDS} tokens may come next, and {self.cannot_mask}.")
            # One token more than can be sampled, so that vLLM never finds the grammar complete and adds its end token.
            rule = f"start: <[{_as_ranges(request.allowed)}]>{{{request.max_tokens + 1}}}"
            parameters["structured_outputs"] = {"grammar": f"%llguidance {{}}\n{rule}"}
        return {
            "model": ADAPTER if request.adapter else None,
            "token_ids": request.token_ids,
            "sampling_params": parameters,
            "cache_salt": request.salt,
            "stream": True,
            "stream_options": {"include_usage": True},
        }

    def _distribution(self, request: ServerRequest) -> dict[str, float]:
        token_filter, temperature = request.token_filter or TokenFilter(), request.temperature
        # The ids beyond the tokenizer have finite logits under their bias, so a wider set would hold them.
        vocabulary = self._needs.surplus_ids.start
        top_k = min(token_filter.top_k or 0, vocabulary)
        if self._returns_kept and not temperature:
            temperature, top_k = 1.0, 1
        elif self._returns_kept and not top_k:
            top_k = min(MAX_KEPT, vocabulary) if request.token_filter else vocabulary
        return {"temperature": temperature, "top_k": top_k, "top_p": token_filter.top_p, "min_p": token_filter.min_p}

    async def load(self, folder: Path, *, adapter: bool) -> None:
        control = self._connection.control
        await control("/pause?mode=abort&clear_cache=true")
        if adapter:
            try:
                await control("/v1/unload_lora_adapter", {"lora_name": ADAPTER})
            except Refused as error:
                if error.status != 404:
                    raise
            await control("/v1/load_lora_adapter", {"lora_name": ADAPTER, "lora_path": str(folder)})
        else:
            await control("/collective_rpc", {"method": "reload_weights", "kwargs": {"weights_path": str(folder)}})
        await control("/resume")

    async def sleep(self) -> None:
        await self._connection.control("/sleep?level=1&mode=abort")

    async def wake(self) -> None:
        await self._connection.control("/wake_up")


@lru_cache(maxsize=64)
def _as_ranges(allowed: TokenSet) -> str:
    """As in "3-7,9-9". A grammar of bare ids means the same in every version of llguidance, and for any tokenizer."""
    ids = allowed.ids()
    gaps = np.flatnonzero(np.diff(ids) > 1)
    firsts, lasts = ids[np.r_[0, gaps + 1]].tolist(), ids[np.r_[gaps, -1]].tolist()
    return ",".join(f"{first}-{last}" for first, last in zip(firsts, lasts, strict=True))
