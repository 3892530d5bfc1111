"""`rollwright serve`."""

import ipaddress
import os
import socket
import sys
from typing import Annotated

import typer

from rollwright.cli.options import TrustRemoteCode
from rollwright.types.errors import SettingsError
from rollwright.utils.redaction import new_api_key


def serve(
    model: Annotated[str, typer.Argument(metavar="MODEL_OR_RUN", help="A run's folder, or a model's folder or name.")],
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8000,
    host: Annotated[str, typer.Option(help="Any address beyond loopback needs a key.")] = "127.0.0.1",
    api_key: Annotated[
        str | None,
        typer.Option(
            envvar="ROLLWRIGHT_API_KEY",
            show_envvar=True,
            help="The key that clients must send. Unset: a random one, which is printed.",
        ),
    ] = None,
    trust_remote_code: TrustRemoteCode = False,
) -> None:
    """Serve a model to OpenAI and Anthropic clients."""
    import asyncio

    source = _model_source(model)
    with _bind(host, port, api_key) as listener:  # Before the model, which takes long to load.
        if api_key is None:  # Every user of the machine can reach loopback, and so can any page in a browser.
            api_key = new_api_key()
            print(f"Clients must send the API key {api_key}", file=sys.stderr)
        asyncio.run(_serve(model, source, listener, api_key, trust_remote_code))


def _model_source(model: str) -> str:
    from rollwright.store.manifest import read_manifest
    from rollwright.store.run import Run, stale_model_note

    model = os.path.expanduser(model)
    run = Run(model)
    if read_manifest(run.path) is None:
        return model
    if not run.model_path.is_dir():
        raise SettingsError(f"The run in {model} has not finished, so it has no model yet. Finish it, or name a model.")
    if note := stale_model_note(run):
        typer.echo(note, err=True)
    return str(run.model_path)


def _bind(host: str, port: int, api_key: str | None) -> socket.socket:
    if api_key is not None and not (api_key and all("!" <= letter <= "~" for letter in api_key)):
        raise SettingsError("--api-key must be one or more ASCII letters, digits or signs, with no spaces.")
    if api_key is None and not _is_loopback(host):
        raise SettingsError(
            f"--host {host!r} is not a loopback address, so it serves other machines, whose clients need a key. "
            "Give --api-key, or set ROLLWRIGHT_API_KEY."
        )
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError) as error:
        raise SettingsError(f"Cannot listen on {host}, port {port}: {error}. Change --port or --host.") from None


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


async def _serve(name: str, source: str, listener: socket.socket, api_key: str, trust_remote_code: bool) -> None:
    import asyncio
    import signal

    from rollwright.driver.served_model import served_model
    from rollwright.rollout.chat import ChatFormat
    from rollwright.rollout.gateway import serving
    from rollwright.types.request import ChatSpec

    host, port = listener.getsockname()[:2]

    def chat_format(spec: ChatSpec) -> ChatFormat:
        try:
            return ChatFormat(spec)
        except ValueError as error:
            raise SettingsError(f"{name} cannot be served. {error}") from None

    async with (
        served_model(source, trust_remote_code=trust_remote_code) as (spec, generate),
        serving(listener, name, chat_format(spec), generate, api_key),
    ):
        stop = asyncio.Event()
        for number in (signal.SIGINT, signal.SIGTERM):
            asyncio.get_running_loop().add_signal_handler(number, stop.set)
        address = f"[{host}]" if ":" in host else host
        print(f"Serving {name} at http://{address}:{port}/v1", file=sys.stderr)
        await stop.wait()
