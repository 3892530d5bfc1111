"""Read-only SQL on a SQLite file."""

import json
import os
import sqlite3
from collections.abc import Awaitable, Callable
from contextlib import closing
from pathlib import Path

from rollwright._records.errors import SettingsError, ToolUnavailable
from rollwright._records.options import check_count, check_timeout
from rollwright._sandbox import SandboxError, run_python
from rollwright.tools._shared import ToolError, described

_PROGRAM = Path(__file__).with_name("_sql_program.py").read_text(encoding="utf-8")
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
