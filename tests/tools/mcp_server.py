"""A server for the tests, on either version of the library. With a listening socket's descriptor it serves HTTP."""

import asyncio
import os
import socket
import sys

import uvicorn

try:
    from mcp.server import MCPServer
except ImportError:
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("test", log_level="CRITICAL")
pair = asyncio.Barrier(2)


@server.tool()
def add(a: int, b: int) -> int:
    """Adds two numbers."""
    return a + b


@server.tool()
async def meet() -> str:
    """Returns when two calls are in flight."""
    await pair.wait()
    return str(os.getpid())


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def die() -> str:
    os._exit(1)


async def with_key(scope, receive, send):
    if scope["type"] == "http" and (b"x-key", b"right") not in scope["headers"]:
        await send({"type": "http.response.start", "status": 401})
        await send({"type": "http.response.body"})
    else:
        await app(scope, receive, send)


if len(sys.argv) > 1:
    app = server.streamable_http_app()
    uvicorn.Server(uvicorn.Config(with_key, log_level="critical")).run([socket.socket(fileno=int(sys.argv[1]))])
else:
    server.run()
