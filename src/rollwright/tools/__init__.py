"""Ready-made tools for `policy.chat(tools=...)`, and an agent that uses them."""

from rollwright._records.errors import ToolUnavailable
from rollwright.tools._loop import agent
from rollwright.tools._mcp import mcp
from rollwright.tools._python import python
from rollwright.tools._search import search
from rollwright.tools._sql import sql

__all__ = ["ToolUnavailable", "agent", "mcp", "python", "search", "sql"]
