"""Attaches to a server or launches one, and checks it before any episode depends on it."""

import asyncio
import os
import secrets
import shutil
import sys
from collections.abc import AsyncIterator, Mapping
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path
from typing import Any, Literal
from urllib.parse import urlsplit

import torch

from rollwright._engines.backend import Backend, EngineLost
from rollwright._engines.connection import UNIX, Connection, Refused
from rollwright._engines.launch import ServerProcess, normalise_options, private_folder
from rollwright._engines.mirror import Mirror
from rollwright._engines.ownership import borrow, take
from rollwright._engines.remote import RemoteBackend
from rollwright._engines.server import Needs, Server
from rollwright._engines.sglang import Sglang
from rollwright._engines.sync import WeightSync
from rollwright._engines.vllm import Vllm
from rollwright._model.vision.loading import refuse_vision_model
from rollwright._records.errors import RunError, SettingsError
from rollwright._system.open_files import allow_many_open_files

_SERVERS: dict[str, type[Server]] = {"vllm": Vllm, "sglang": Sglang}
_DTYPES = {"fp32": "float32", "bf16": "bfloat16", "fp16": "float16"}


@asynccontextmanager
async def open_engine(
    backend: Literal["vllm", "sglang"],
    *,
    model: str,
    folder: Path,
    precision: str | None = None,
    lora: int | None = None,
    gpus: int = 0,
    url: str | None = None,
    python: str | None = None,
    engine_args: Mapping[str, Any] | None = None,
    sleeps: bool = False,
    read_only: bool = False,
) -> AsyncIterator[Backend]:
    """`folder` is this sampler's alone, for checkpoints and the log. The server must see it under the same path.

    With `read_only`, nothing is changed on an attached server, which must hold `model` already.
    """
    kind = _SERVERS[backend]
    if url and (python or engine_args):
        raise SettingsError("`python` and `engine_args` are for a server that the run launches. Remove them or `url`.")
    refuse_vision_model(model, f"images are not sent to {kind.name}. Remove the sampler pool's `backend`.")
    options = normalise_options(kind, engine_args or {})
    url = url and _root(url)
    precision = precision or ("bf16" if gpus or torch.cuda.is_available() else "fp32")
    dtype = _DTYPES[precision]
    mirror = await asyncio.to_thread(Mirror, model, precision, lora)
    needs = Needs(
        model_name=os.path.basename(os.path.abspath(model)),
        model_type=mirror.model_type,
        dtype=dtype,
        lora=lora,
        sleeps=sleeps,
        surplus_ids=mirror.surplus_ids,
    )
    allow_many_open_files()  # Each reply in flight has a connection.
    checkpoints = folder.absolute() / "checkpoints"
    shutil.rmtree(checkpoints, ignore_errors=True)
    checkpoints.mkdir(parents=True)
    async with AsyncExitStack() as stack:
        stack.callback(shutil.rmtree, checkpoints, ignore_errors=True)
        process = lease = None
        if url:
            connection = Connection(kind.name, url, *map(os.environ.get, kind.key_variables))
        else:
            keys = {variable: secrets.token_hex(16) for variable in kind.key_variables}
            key, admin_key = (keys[variable] for variable in kind.key_variables)
            command = kind.command(mirror.source, needs, gpus, key, admin_key)
            private = stack.enter_context(private_folder(folder))
            process = ServerProcess(kind, command, options, python or sys.executable, folder / "server.log", private)
            stack.push_async_callback(asyncio.to_thread, process.stop)
            connection = Connection(kind.name, process.url, key, admin_key)
        stack.push_async_callback(connection.close)
        server = kind(connection, needs)
        if process:
            await process.wait_until_ready(connection)
        try:
            context = min(await server.inspect(), mirror.context)
            if url and read_only:
                lease = await borrow(server, connection.where, model, mirror.source)
            elif url:
                lease = await stack.enter_async_context(take(server, connection.where, folder))
            # A server that a run takes may be asleep, and hold weights that no probe can tell from the base model's.
            overwrites = bool(url) and not read_only
            base = await asyncio.to_thread(mirror.base, checkpoints / "0" if overwrites else None)
            if lease and overwrites:
                await lease.check()
                await server.wake()
            sync = WeightSync(server, mirror, base, dtype, checkpoints)
            await sync.load(base)
        except (RunError, EngineLost, KeyError) as error:
            raise SettingsError(
                _explain(error, kind, connection, process, None if read_only else checkpoints)
            ) from error
        yield RemoteBackend(
            server, connection, mirror, sync, context=context, sleeps=sleeps, process=process, lease=lease
        )


def _explain(
    error: Exception,
    kind: type[Server],
    connection: Connection,
    process: ServerProcess | None,
    checkpoints: Path | None,
) -> str:
    if isinstance(error, KeyError):
        return f"{connection.where} does not report {error}. It is not a supported version of {kind.name}."
    if process:
        return f"{error}{process.log_tail()}"
    if isinstance(error, Refused) and error.status == 401:
        return f"{error}\nSet {' and '.join(dict.fromkeys(kind.key_variables))} to what the server was started with."
    reads = f", and that it can read {checkpoints}" if checkpoints else ""
    return f"{error}\nCheck that `url` is a {kind.name} server of this model{reads}."


def _root(url: str) -> str:
    if url.startswith(f"{UNIX}/"):
        return url
    with suppress(ValueError):
        parts = urlsplit(url)
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and not parts.username:
            return url.rstrip("/").removesuffix("/v1")
    raise SettingsError(
        "`url` must look like http://host:8000 or unix:/path. A key goes in the environment, not in the address."
    )
