"""The tools that run on this machine: Python in the sandbox, and read-only SQL."""

import json
import os
import re
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from rollwright.sandbox import SandboxError, find_bubblewrap, run_python
from rollwright.types.errors import SettingsError, ToolUnavailable
from rollwright.utils.checks import check_count, check_switch, check_timeout

# What the built-in tools have in common.


F = TypeVar("F", bound=Callable[..., Any])


class ToolError(Exception):
    """A call went wrong in a way that the model should read."""


def described(function: F, name: str, description: str) -> F:
    if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z0-9_-]{1,64}", name):
        raise SettingsError(f"A tool's `name` must be 1 to 64 letters, digits, - or _, but it is {name!r:.80}.")
    function.__name__, function.__doc__ = name, description
    return function


# Python, in the sandbox.


_DESCRIPTION = (
    "Runs a Python program and returns what it prints. Only the standard library is available, and nothing is kept "
    "between calls."
)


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

    return described(run, name, _DESCRIPTION)


# Read-only SQL on a SQLite file.


_PROGRAM = Path(__file__).with_name("sql_program.py").read_text(encoding="utf-8")
_LONGEST_QUERY = 100_000
_TABLES = r"""SELECT name FROM sqlite_master
    WHERE type IN ('table', 'view') AND name NOT LIKE 'sqlite\_%' ESCAPE '\' ORDER BY name"""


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
        if len(query) > _LONGEST_QUERY:
            raise ToolError(f"the query is longer than {_LONGEST_QUERY} characters.")
        # SQLite cannot interrupt one slow function or bound one connection's memory, so each query gets a process.
        # That process runs only our code, to which the query is a string.
        program = f"{_PROGRAM}\nmain({uri!a}, {query!a}, {max_output:d})"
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
        for (table,) in connection.execute(_TABLES).fetchall():
            try:
                columns = connection.execute("SELECT name, type FROM pragma_table_info(?)", [table]).fetchall()
            except sqlite3.OperationalError:  # A broken view, or a table that needs an extension.
                continue
            lines.append(f"{_quote(table)}({', '.join(f'{_quote(name)} {kind}'.strip() for name, kind in columns)})")
    return "\n".join(lines)


def _quote(name: str) -> str:
    return name if name.isidentifier() else '"' + name.replace('"', '""') + '"'
