"""Ready-made tools for `policy.chat(tools=...)`, and an agent that uses them.

- `builtin`: the agent, the Python tool and the SQL tool. `sql_program` runs one query in a process of its own.
- `retrieval`: keyword search over a corpus.
- `mcp_client`: the tools of an MCP server.
"""

from rollwright.tools.builtin import agent, python, sql
from rollwright.tools.mcp_client import mcp
from rollwright.tools.retrieval import search
from rollwright.types.errors import ToolUnavailable

__all__ = ["ToolUnavailable", "agent", "mcp", "python", "search", "sql"]
