"""Runs one query, in a process of its own. It is passed to the interpreter as text, so it can import nothing of ours.

It prints a JSON object with the `rows`, the query's `error`, or why the database itself is `unavailable`.
"""

import csv
import io
import json
import sqlite3

READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_RECURSIVE}
READING_PRAGMAS = {"table_info", "table_xinfo", "table_list", "index_list", "index_info", "foreign_key_list"}
DATABASE_FAULTS = {
    sqlite3.SQLITE_BUSY,
    sqlite3.SQLITE_CANTOPEN,
    sqlite3.SQLITE_CORRUPT,
    sqlite3.SQLITE_IOERR,
    sqlite3.SQLITE_NOTADB,
}
# Codes within those families that a query can bring about: by using up memory, or by misusing a virtual table.
QUERY_FAULTS = {sqlite3.SQLITE_IOERR_NOMEM, sqlite3.SQLITE_CORRUPT_VTAB}


def authorize(action: int, first: str | None, second: str | None, *_: str | None) -> int:
    """SQLite's authorizer callback. It allows only what reads."""
    first, second = (first or "").lower(), (second or "").lower()
    allowed = (
        action in READING
        or (action == sqlite3.SQLITE_FUNCTION and second not in ("load_extension", "fts3_tokenizer"))
        or (action == sqlite3.SQLITE_PRAGMA and first in READING_PRAGMAS)
        # SQLite asks for these itself, to open a virtual table such as json_each or a full-text index.
        or (action == sqlite3.SQLITE_PRAGMA and first in ("data_version", "page_size") and not second)
        or (action == sqlite3.SQLITE_UPDATE and first == "sqlite_master")
    )
    return sqlite3.SQLITE_OK if allowed else sqlite3.SQLITE_DENY


def cell(value: object) -> object:
    if isinstance(value, bytes):
        return f"<{len(value)} bytes>"
    return "NULL" if value is None else value


def table(cursor: sqlite3.Cursor, max_output: int) -> str:
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(column[0] for column in cursor.description or ())
    header_end = text.tell()
    for row in cursor:
        writer.writerow(map(cell, row))
        if text.tell() > max_output + 1:
            break
    shown = text.getvalue().removesuffix("\n")
    if len(shown) > max_output:
        return f"{shown[:max_output]}\n[cut at {max_output} characters]"
    return shown if text.tell() > header_end else f"{shown}\n[no rows]"


def answer(uri: str, query: str, max_output: int) -> dict[str, str]:
    try:
        connection = sqlite3.connect(uri, uri=True, isolation_level=None, timeout=2)
        connection.execute("SELECT count(*) FROM sqlite_master").fetchall()
    except sqlite3.Error as error:
        return {"unavailable": str(error)}
    connection.text_factory = lambda data: data.decode(errors="replace")
    connection.execute("PRAGMA temp_store = MEMORY")  # Where the limit on memory covers it.
    connection.set_authorizer(authorize)
    try:
        return {"rows": table(connection.execute(query), max_output)}
    except MemoryError:
        return {"error": "the query needs too much memory."}
    except (sqlite3.Error, ValueError) as error:
        code = getattr(error, "sqlite_errorcode", 0)
        if code & 0xFF in DATABASE_FAULTS and code not in QUERY_FAULTS:
            return {"unavailable": str(error)[:max_output]}
        hint = ". The database is read-only: use SELECT." if code & 0xFF == sqlite3.SQLITE_AUTH else ""
        return {"error": str(error)[:max_output] + hint}


def main(uri: str, query: str, max_output: int) -> None:
    print(json.dumps(answer(uri, query, max_output)))
