"""An agent with the usual tool loop, and two tools for it: Python in the sandbox, and read-only SQL."""

import json
import os
import re
import sqlite3
from collections.abc import Awaitable, Callable, Sequence
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from rollwright.rollout.messages import split_prefill
from rollwright.rollout.policy import Policy
from rollwright.rollout.tools import read_tools
from rollwright.sandbox import SandboxError, find_bubblewrap, run_python
from rollwright.types.errors import SettingsError, ToolUnavailable
from rollwright.utils.checks import check_count, check_switch, check_system, check_timeout

F = TypeVar("F", bound=Callable[..., Any])

_PYTHON_DESCRIPTION = (
    "Runs a Python program and returns what it prints. Only the standard library is available, and nothing is kept "
    "between calls."
)
_SQL_PROGRAM = Path(__file__).with_name("sql_program.py").read_text(encoding="utf-8")
_MAX_QUERY_CHARACTERS = 100_000
_LIST_TABLES = r"""SELECT name FROM sqlite_master
    WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\' ORDER BY name"""


def agent(
    tools: Sequence[Callable[..., Any]], *, system: str | None = None, max_turns: int = 8
) -> Callable[[Policy, dict[str, Any]], Awaitable[None]]:
    """An agent that replies to `example["messages"]`, and runs the model's calls until it makes none.

    It gives no reward, so its task needs one.

    Args:
        tools: Typed functions, or tools from this module.
        system: The system prompt, for examples that have none.
        max_turns: The most replies. The calls of the last one are not run.
    """
    check_count("max_turns", max_turns)
    check_system(system)
    try:
        found = read_tools(tools)
    except ValueError as error:
        raise SettingsError(str(error)) from None
    if schemas := [name for name, tool in found.items() if tool.function is None]:
        raise SettingsError(f"The agent cannot run {schemas[0]!r}, which was given as a schema. Pass the function.")

    async def use_tools(policy: Policy, example: dict[str, Any]) -> None:
        if not example.get("messages"):
            raise ValueError(f'This agent replies to example["messages"], but the example has only {list(example)}.')
        messages, prefix = split_prefill(list(example["messages"]))
        if system and messages[0].get("role") not in ("system", "developer"):
            messages.insert(0, {"role": "system", "content": system})
        reply = await policy.chat(messages, tools=tools, prefix=prefix)
        for _ in range(max_turns - 1):
            if not reply.tool_calls:
                break
            messages += [reply.message, *await reply.run_tools()]
            reply = await policy.chat(messages, tools=tools)

    return use_tools


class ToolError(Exception):
    """A call went wrong in a way that the model should read."""


def described(function: F, name: str, description: str) -> F:
    """Gives a tool the name and the description that the model sees."""
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise SettingsError(f"A tool's `name` must be 1 to 64 letters, digits, - or _, but it is {name!r:.80}.")
    function.__name__, function.__doc__ = name, description
    return function


def python(
    *,
    name: str = "python",
    timeout: float = 10.0,
    memory_mb: int = 512,
    max_output: int = 4000,
    unsafe_no_sandbox: bool = False,
) -> Callable[[str], Awaitable[str]]:
    """A tool that runs a program with no network and none of your files.

    Args:
        name: What the model calls it.
        timeout: Seconds for one program.
        memory_mb: The memory of each of its processes.
        max_output: Bytes kept of its output, and of its errors.
        unsafe_no_sandbox: Runs the model's code as you, with your files and your network.
    """
    check_timeout(timeout)
    check_count("memory_mb", memory_mb)
    check_count("max_output", max_output)
    check_switch("unsafe_no_sandbox", unsafe_no_sandbox)
    if not unsafe_no_sandbox:
        try:
            find_bubblewrap()
        except SandboxError as error:
            raise SettingsError(str(error)) from None

    async def run(code: str) -> str:
        try:
            result = await run_python(
                code, timeout=timeout, memory_mb=memory_mb, max_output=max_output, unsafe_no_sandbox=unsafe_no_sandbox
            )
        except SandboxError as error:
            raise ToolUnavailable(str(error)) from None
        parts = [result.stdout.rstrip(), result.stderr.rstrip()]
        if result.timed_out:
            parts.append(f"[stopped after {timeout:g} seconds]")
        elif result.exit_code:
            parts.append(f"[exit code {result.exit_code}]")
        return "\n".join(filter(None, parts)) or "[no output: use print() to see a value]"

    return described(run, name, _PYTHON_DESCRIPTION)


def sql(
    database: str | os.PathLike[str],
    *,
    name: str = "sql",
    description: str | None = None,
    timeout: float = 10.0,
    max_output: int = 4000,
) -> Callable[[str], Awaitable[str]]:
    """A tool that runs one SELECT and returns its rows as CSV.

    Args:
        database: A SQLite file.
        name: What the model calls it.
        description: What the model is told. By default that lists the tables and their columns.
        timeout: Seconds for one query.
        max_output: The most characters in a result.
    """
    check_timeout(timeout)
    check_count("max_output", max_output)
    uri = Path(database).resolve().as_uri() + "?mode=ro"
    try:
        tables = _list_tables(uri)
    except sqlite3.Error as error:
        raise SettingsError(f"Cannot read {database}: {error}. Give the path of a SQLite file.") from None

    async def run(query: str) -> str:
        if len(query) > _MAX_QUERY_CHARACTERS:
            raise ToolError(f"the query is longer than {_MAX_QUERY_CHARACTERS} characters.")
        # SQLite cannot interrupt one slow function or bound one connection's memory, so each query gets a process.
        # That process runs only our code, to which the query is a string.
        program = f"{_SQL_PROGRAM}\nmain({uri!a}, {query!a}, {max_output:d})"
        try:
            result = await run_python(
                program, timeout=timeout, max_output=12 * max_output + 4096, unsafe_no_sandbox=True
            )
        except SandboxError as error:
            raise ToolUnavailable(f"Cannot start a process for the query. {error}") from None
        if result.timed_out:
            raise ToolError(f"the query was stopped after {timeout:g} seconds.")
        if result.exit_code:
            raise ToolError(f"the query crashed SQLite, with exit code {result.exit_code}.")
        answer = json.loads(result.stdout)
        if "unavailable" in answer:
            raise ToolUnavailable(f"Cannot read {database}: {answer['unavailable']}")
        if "error" in answer:
            raise ToolError(answer["error"])
        return str(answer["rows"])

    default = f"Runs one read-only SQLite query and returns the rows as CSV. The tables are:\n{tables}"
    return described(run, name, description or default)


def _list_tables(uri: str) -> str:
    lines = []
    with closing(sqlite3.connect(uri, uri=True)) as connection:
        for (table,) in connection.execute(_LIST_TABLES).fetchall():
            try:
                columns = connection.execute("SELECT name, type FROM pragma_table_info(?)", [table]).fetchall()
            except sqlite3.OperationalError:  # A broken view, or a table that needs an extension.
                continue
            declarations = [f"{_quote(name)} {kind}".strip() for name, kind in columns]
            lines.append(f"{_quote(table)}({', '.join(declarations)})")
    return "\n".join(lines)


def _quote(name: str) -> str:
    return name if name.isidentifier() else '"' + name.replace('"', '""') + '"'
