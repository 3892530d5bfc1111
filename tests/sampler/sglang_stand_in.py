"""A stand-in for an SGLang 1.0.1 server, which needs a GPU, on a tiny transformers model.

It follows that version's source: `api/v1/api_types.py` and `srt/managers/io_struct.py` for bodies,
`srt/utils/auth_levels.json` for keys, `srt/entrypoints/http_server.py` for replies and `srt/layers/sampler.py` for
log-probabilities. It knows only part of each schema, and refuses the rest as the real one does unknown fields.
"""

import argparse
import asyncio
import json
import os
from contextlib import asynccontextmanager, suppress
from copy import deepcopy

import msgspec
import torch
import yaml
from aiohttp import web
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, GenerationConfig


class Body(msgspec.Struct, forbid_unknown_fields=True):
    pass


class SamplingParams(Body):
    max_new_tokens: int = 128
    stop_token_ids: list[int] | None = None
    temperature: float = 1.0
    top_p: float | None = None
    top_k: int | None = None
    min_p: float = 0.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    repetition_penalty: float = 1.0
    ignore_eos: bool = False
    logit_bias: dict[str, float] = {}
    sampling_seed: int | None = None


class Generate(Body):
    input_ids: list[int]
    sampling_params: SamplingParams
    rid: str = ""
    stream: bool = False
    return_logprob: bool = False
    token_ids_logprob: list[int] | None = None
    return_sampling_mask: bool = False
    cache_salt: str | None = None
    lora_path: str | None = None


# For each control route: whether it is off unless there is an admin key, and the fields that it needs.
CONTROL = {
    "abort_request": (False, {"rid": str}),
    "flush_cache": (False, {}),
    "pause_generation": (True, {"mode": str}),
    "continue_generation": (True, {}),
    "update_weights_from_disk": (True, {"model_path": str}),
    "update_weight_version": (True, {"new_version": str, "abort_all_requests": bool}),
    "load_lora_adapter": (True, {"lora_name": str, "lora_path": str}),
    "unload_lora_adapter": (True, {"lora_name": str}),
    "release_memory_occupation": (True, {}),
    "resume_memory_occupation": (True, {}),
}


def parse(arguments):
    parser = argparse.ArgumentParser()
    for name in ("model-path", "api-key", "revision", "lora-target-modules", "quantization", "speculative-algorithm"):
        parser.add_argument(f"--{name}")
    for name in ("enable-lora", "enable-memory-saver", "enable-weights-cpu-backup", "incremental-streaming-output"):
        parser.add_argument(f"--{name}", action="store_true")
    for name, default in {"port": 30000, "tp-size": 1, "max-lora-rank": None, "context-length": None}.items():
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--sampling-mask-max-tokens", type=int, default=4096)
    parser.add_argument("--trust-remote-code", action="store_true")
    parser.add_argument("--kv-cache-dtype", default="auto")
    parser.add_argument("--json-model-override-args", default="{}")
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--dtype", default="auto", choices=["auto", "float32", "float16", "bfloat16"])
    parser.add_argument("--sampling-defaults", default="model", choices=["model", "openai"])
    parser.add_argument("--admin-api-key", default=os.environ.get("SGLANG_ADMIN_API_KEY"))
    parser.add_argument("--config")
    if config := parser.parse_args(arguments).config:
        assert config.endswith(".yaml")
        with open(config) as file:
            arguments = [f"--{name}={value}" for name, value in yaml.safe_load(file).items()] + arguments
    return parser.parse_args(arguments)


class StandIn:
    def __init__(self, options):
        self.options = options
        self.model = self._read(options.model_path)
        self.defaults = GenerationConfig.from_pretrained(options.model_path)
        self.context = options.context_length or self.model.config.max_position_embeddings
        self.adapters, self.cache, self.running = {}, {}, {}
        self.unpaused = asyncio.Event()
        self.unpaused.set()
        self.released = False
        self.model_path, self.weight_version, self.controls = options.model_path, "default", []
        self.tokens_sampled = 0
        # Faults that tests turn on.
        self.original_logprobs = self.ignores_updates = self.stuck = False

    @asynccontextmanager
    async def serving(self, port=0):
        app = web.Application()
        app.router.add_route("*", "/{route}", self._handle)
        self.runner = web.AppRunner(app, shutdown_timeout=0.01)
        await self.runner.setup()
        await web.TCPSite(self.runner, self.options.host, port).start()
        self.url = f"http://127.0.0.1:{self.runner.addresses[0][1]}"
        try:
            yield self
        finally:
            await self.runner.cleanup()

    async def _handle(self, request):
        route, options = request.match_info["route"], self.options
        key = (options.admin_api_key if route in CONTROL else None) or options.api_key
        if route in CONTROL and CONTROL[route][0] and not options.admin_api_key:
            return web.json_response({"error": "An admin key is needed."}, status=403)
        if key and route != "health" and request.headers.get("Authorization") != f"Bearer {key}":
            return web.json_response({"error": "Unauthorized"}, status=401)
        try:
            match request.method, route:
                case "GET", "health":
                    return web.Response()
                case "GET", "model_info":
                    info = {"model_path": self.model_path, "weight_version": self.weight_version}
                    return web.json_response(info | {"model_type": self.model.config.model_type})
                case "GET", "server_info":
                    secrets = {name: getattr(options, name) and "<redacted>" for name in ("api_key", "admin_api_key")}
                    limits = {"max_req_len": self.context, "max_req_input_len": self.context - 6}
                    return web.json_response(vars(options) | secrets | limits)
                case "POST", "generate":
                    return await self._stream(request, msgspec.json.decode(await request.read(), type=Generate))
                case "POST", _ if route in CONTROL:
                    self.controls.append(route)
                    schema = msgspec.defstruct("Schema", list(CONTROL[route][1].items()), bases=(Body,))
                    await getattr(self, route)(msgspec.json.decode(await request.read(), type=schema))
                    return web.json_response({"success": True})
        except (ValueError, OSError) as error:
            return web.json_response({"success": False, "message": str(error)}, status=400)
        return web.json_response({"detail": "Not Found"}, status=404)

    async def _stream(self, request, body):
        assert body.stream and body.return_logprob
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)

        async def send(data):
            with suppress(ConnectionError):  # Only an abort is sure to stop a request soon.
                await response.write(f"data: {data}\n\n".encode())

        await self.unpaused.wait()
        self.running[body.rid] = True
        try:
            async for event in self._generate(body):
                await send(json.dumps(event))
        except ValueError as error:
            await send(json.dumps({"error": {"message": str(error), "type": "invalid_request_error", "code": 400}}))
        finally:
            del self.running[body.rid]
        await send("[DONE]")
        return response

    async def _generate(self, body):
        params, prompt = body.sampling_params, body.input_ids
        assert not self.released, "A real server would crash."
        if len(prompt) > self.context - 6 or len(prompt) + params.max_new_tokens > self.context:
            raise ValueError("The input is longer than the maximum allowed length.")
        if body.lora_path and body.lora_path not in self.adapters:
            raise ValueError(f"The LoRA adapter {body.lora_path} has never been loaded.")
        if params.temperature < 0:
            raise ValueError("temperature must be a non-negative finite number.")
        if body.return_sampling_mask and not 1 <= params.top_k <= self.options.sampling_mask_max_tokens:
            raise ValueError("A mask needs a top_k within the limit.")
        key = (body.cache_salt, body.lora_path, tuple(prompt))
        cached = len(prompt) - 1 if key in self.cache else 0
        model = self.adapters.get(body.lora_path, self.model)
        logits, past = self.cache.setdefault(key, _forward(model, prompt, None))
        past, chosen, scored, masks, reason = deepcopy(past), [], [], [], None
        while not reason:
            await asyncio.sleep(0)
            start = len(chosen) if self.options.incremental_streaming_output else 0
            if not self.running[body.rid]:
                reason = {"type": "abort", "message": "Aborted", "status_code": None}
            elif self.stuck:
                await asyncio.sleep(0.01)
                continue
            else:
                token, logs, kept = self._draw(logits, params, len(prompt) + len(chosen))
                masks.append((kept.tolist(), float(logs[token] - logs[kept].logsumexp(0))))
                chosen.append([float(logs[token]), token, None])
                scored.append([[float(logs[other]), other, None] for other in body.token_ids_logprob or []])
                if not params.ignore_eos and token in (self.model.config.eos_token_id, *(params.stop_token_ids or [])):
                    reason = {"type": "stop", "matched": token}
                elif len(chosen) == params.max_new_tokens:
                    reason = {"type": "length", "length": len(chosen)}
                else:
                    logits, past = _forward(model, [token], past)
            meta = {"id": body.rid, "finish_reason": reason, "prompt_tokens": len(prompt), "cached_tokens": cached}
            meta |= {"completion_tokens": len(chosen), "output_token_logprobs": chosen[start:]}
            if body.token_ids_logprob:
                meta["output_token_ids_logprobs"] = scored[start:]
            if body.return_sampling_mask:
                meta["output_token_sampling_mask"] = [ids for ids, _ in masks[start:]]
                meta["output_token_sampling_logprobs"] = [logprob for _, logprob in masks[start:]]
            yield {"output_ids": [token for _, token, _ in chosen[start:]], "meta_info": meta}

    def _draw(self, logits, params, position):
        self.tokens_sampled += 1
        logits = logits.float().clone()
        for token, bias in params.logit_bias.items():
            logits[int(token)] += bias
        logs = (logits / (params.temperature or 1)).log_softmax(-1)
        top_k = self.defaults.top_k if params.top_k is None else params.top_k
        top_k = 1 if not params.temperature else min(top_k, len(logs)) if top_k and top_k > 0 else len(logs)
        shares, ids = logs.exp().topk(top_k)
        # Unlike transformers, it measures the nucleus before top-k has renormalised.
        in_nucleus = shares.cumsum(0) - shares <= params.top_p if (params.top_p or 1) < 1 else True
        kept = ids[in_nucleus & (shares >= params.min_p * shares[0]) & (shares > 0)]
        generator = torch.Generator().manual_seed(hash((params.sampling_seed, position)))
        noise = -torch.empty_like(logs).exponential_(generator=generator).log()
        token = int(kept[(logs + noise)[kept].argmax()])
        return token, logits.log_softmax(-1) if self.original_logprobs else logs, kept

    def _read(self, path):
        dtype = self.options.dtype
        return AutoModelForCausalLM.from_pretrained(path, dtype="float16" if dtype == "auto" else dtype).eval()

    async def abort_request(self, body):
        self.running |= {rid: False for rid in self.running if rid.startswith(body.rid)}

    async def flush_cache(self, _):
        if self.running:
            raise ValueError("Flush cache failed.")
        self.cache.clear()

    async def pause_generation(self, body):
        assert body.mode == "abort"
        self.unpaused.clear()
        while self.running:
            self.running = dict.fromkeys(self.running, False)
            await asyncio.sleep(0.001)

    async def continue_generation(self, _):
        self.unpaused.set()

    async def update_weights_from_disk(self, body):
        assert not self.released, "A real server would crash."
        if not self.ignores_updates:
            new = self._read(body.model_path).state_dict()
            if {name: own.shape for name, own in self.model.state_dict().items()} != {
                n: w.shape for n, w in new.items()
            }:
                raise ValueError("Failed to update weights. Rolling back to original weights.")
            self.model.load_state_dict(new)
        self.model_path = body.model_path
        await self.flush_cache(None)

    async def update_weight_version(self, body):
        assert not body.abort_all_requests
        self.weight_version = body.new_version

    async def load_lora_adapter(self, body):
        with open(f"{body.lora_path}/adapter_config.json") as file:
            config = json.load(file)
        if not self.options.enable_lora or config["r"] > self.options.max_lora_rank or body.lora_name in self.adapters:
            raise ValueError("Cannot load this adapter.")
        merged, matrices = deepcopy(self.model), load_file(f"{body.lora_path}/adapter_model.safetensors")
        for name, down in matrices.items():
            if ".lora_A." in name and not self.ignores_updates:
                weight = merged.get_parameter(name.removeprefix("base_model.model.").replace(".lora_A", ""))
                weight.data += config["lora_alpha"] / config["r"] * matrices[name.replace("lora_A", "lora_B")] @ down
        self.adapters[body.lora_name] = merged

    async def unload_lora_adapter(self, body):
        if not self.adapters.pop(body.lora_name, None):
            raise ValueError(f"LoRA with name {body.lora_name} does not exist.")

    async def release_memory_occupation(self, _):
        await self.flush_cache(None)
        self.released = True

    async def resume_memory_occupation(self, _):
        self.released = False


@torch.no_grad()
def _forward(model, token_ids, past):
    output = model(torch.tensor([token_ids]), cache=past, use_cache=True)
    return output.logits[0, -1], output.past_key_values


def stand_in(model, *arguments):
    """One that suits any run, unless later arguments change that."""
    flags = "--enable-lora --enable-memory-saver --enable-weights-cpu-backup --max-lora-rank 8 --dtype float32"
    return StandIn(parse(["--model-path", model, "--api-key", "sampling-key", *flags.split(), *arguments]))
