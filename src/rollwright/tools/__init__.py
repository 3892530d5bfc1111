"""Ready-made tools for `policy.chat(tools=...)`, and an agent that uses them."""

from rollwright.tools.agent_loop import agent
from rollwright.tools.local import python, sql
from rollwright.tools.mcp_tools import mcp
from rollwright.tools.retrieval import search
from rollwright.types.errors import ToolUnavailable

__all__ = ["ToolUnavailable", "agent", "mcp", "python", "search", "sql"]
