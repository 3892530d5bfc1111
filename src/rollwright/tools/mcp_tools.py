"""The tools of an MCP server."""

import json
import os
import shlex
import shutil
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from rollwright.tools.local import ToolError
from rollwright.tools.mcp_client import McpServer, call_tool, list_tools
from rollwright.types.errors import SettingsError, ToolUnavailable
from rollwright.utils.checks import check_count, check_timeout, require


def mcp(
    server: str | Sequence[str | os.PathLike[str]],
    *,
    only: Sequence[str] | None = None,
    env: Mapping[str, str] | None = None,
    headers: Mapping[str, str] | None = None,
    timeout: float = 60.0,
    max_output: int = 4000,
) -> list[Callable[..., Awaitable[str]]]:
    """The server's tools. This connects once to list them, and each episode has its own session.

    A command is started anew for each episode that calls it, and ends with that episode.

    Args:
        server: The URL of a streamable HTTP server, or the command that starts a stdio server. No shell reads it.
        only: The names of the tools to offer, if not all.
        env: Environment variables for the command, which otherwise gets only a few such as PATH and HOME.
        headers: HTTP headers for the URL.
        timeout: Seconds for one call.
        max_output: The most characters in a result.
    """
    check_timeout(timeout)
    check_count("max_output", max_output)
    address = _address(server, env, headers)
    require("mcp", "mcp")
    try:
        listed = {tool["name"]: tool for tool in list_tools(address)}
    except ToolUnavailable as error:
        raise SettingsError(str(error)) from None
    names = list(listed) if only is None else [only] if isinstance(only, str) else list(only)
    if missing := [name for name in names if name not in listed]:
        raise SettingsError(f"The MCP server has no tool named {missing[0]!r}. It has: {', '.join(listed)}.")
    if not names:
        raise SettingsError(f"No tools were chosen from the MCP server {address}, which has {len(listed)}.")
    return [_Tool(address, _schema(listed[name]), timeout, max_output) for name in names]


@dataclass(frozen=True, eq=False)
class _Tool:
    server: McpServer
    openai_schema: dict[str, Any]
    timeout: float
    max_output: int

    async def __call__(self, /, **arguments: Any) -> str:
        result = await call_tool(self.server, self.openai_schema["function"]["name"], arguments, self.timeout)
        text = "\n".join(map(_text, result.get("content", ())))
        if not text and "structuredContent" in result:
            text = json.dumps(result["structuredContent"], ensure_ascii=False)
        if (excess := len(text) - self.max_output) > 0:
            text = f"{text[: self.max_output]}\n[{excess} characters left out]"
        if result.get("isError"):
            raise ToolError(text)
        return text


def _address(server: Any, env: Mapping[str, str] | None, headers: Mapping[str, str] | None) -> McpServer:
    if isinstance(server, str) and server.startswith(("http://", "https://")):
        if env:
            raise SettingsError("`env` is for an MCP server that is a command. For a URL, use `headers`.")
        return McpServer(url=server, headers=tuple((headers or {}).items()))
    if headers:
        raise SettingsError("`headers` is for an MCP server at a URL. For a command, use `env`.")
    try:
        command = tuple(map(os.fspath, shlex.split(server) if isinstance(server, str) else server))
    except (TypeError, ValueError):
        command = ()
    if not command:
        raise SettingsError(f"An MCP server is a URL or a command such as ['python', 'server.py'], not {server!r:.80}.")
    if not shutil.which(command[0], path=(env or {}).get("PATH")):
        raise SettingsError(f"The MCP server's program {command[0]!r} was not found, or cannot be run.")
    return McpServer(command=command, folder=os.getcwd(), env=tuple((env or {}).items()))


def _schema(tool: dict[str, Any]) -> dict[str, Any]:
    parameters = {"type": "object", "properties": {}, **tool["inputSchema"]}
    function = {"name": tool["name"], "description": tool.get("description", ""), "parameters": parameters}
    return {"type": "function", "function": function}


def _text(block: dict[str, Any]) -> str:
    inner = block.get("resource", block)
    return str(inner.get("text", inner.get("uri", f"[{block['type']} left out]")))
