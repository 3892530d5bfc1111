"""A server for the tests, on either version of the library. With a listening socket's descriptor it serves HTTP."""

import asyncio
import os
import socket
import subprocess
import sys

import uvicorn

try:
    from mcp.server.mcpserver import Context, MCPServer
except ImportError:
    from mcp.server.fastmcp import Context
    from mcp.server.fastmcp import FastMCP as MCPServer

server = MCPServer("test", log_level="CRITICAL")
pair = asyncio.Barrier(2)
notes = {}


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
def die() -> str:
    os._exit(1)


@server.tool()
def note(text: str, context: Context) -> str:
    """Gives all the notes so far. They are kept for each HTTP session, or else for the process."""
    request = context.request_context.request
    kept = notes.setdefault(request and request.headers.get("mcp-session-id"), [])
    kept.append(text)
    return " ".join(kept)


@server.tool()
def spawn() -> str:
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"], stdout=subprocess.DEVNULL)
    return f"{os.getpid()} {child.pid}"


@server.tool(structured_output=False)
def flood(size: int) -> str:
    return "x" * size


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
