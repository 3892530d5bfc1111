import asyncio
import pickle
import sqlite3
from contextlib import closing

import cloudpickle
import pytest

from rollwright import SettingsError, tools
from rollwright.tools import builtin
from rollwright.tools.builtin import ToolError

ENDLESS = "WITH RECURSIVE n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n) "


@pytest.fixture
def database(tmp_path):
    path = tmp_path / "odd ?#% name.db"
    with closing(sqlite3.connect(path)) as connection:
        connection.executescript("""
            CREATE TABLE people(name TEXT, "home city" TEXT);
            INSERT INTO people VALUES ('Åda', 'Oslo, Norway'), ('Bo', NULL);
            CREATE VIRTUAL TABLE notes USING fts5(body);
            INSERT INTO notes VALUES ('red fox');
        """)
    return path


def ask(database, query, **options):
    return asyncio.run(pickle.loads(cloudpickle.dumps(tools.sql(database, **options)))(query))


def test_the_model_is_told_the_tables(database):
    assert 'people(name TEXT, "home city" TEXT)' in tools.sql(database).__doc__


@pytest.mark.parametrize(
    ("query", "expected"),
    [
        ("SELECT * FROM people;", 'name,home city\nÅda,"Oslo, Norway"\nBo,NULL'),
        ("SELECT name FROM people WHERE 0", "name\n[no rows]"),
        ("SELECT x'0102' AS b, value FROM json_each('[7]')", "b,value\n<2 bytes>,7"),
        ("SELECT body FROM notes WHERE notes MATCH 'fox'", "body\nred fox"),
        ("SELECT name FROM pragma_table_info('people')", "name\nname\nhome city"),
        ("SELECT '''); exit(1) # \\' AS t", "t\n'); exit(1) # \\"),
    ],
)
def test_reading_gives_csv(database, query, expected):
    assert ask(database, query) == expected


@pytest.mark.parametrize(
    "query",
    [
        "DELETE FROM people",
        "WITH x AS (SELECT 1) UPDATE people SET name = ''",
        "UPDATE sqlite_master SET sql = ''",
        "CREATE TEMP TABLE t(x)",
        "ATTACH '{folder}/other.db' AS other",
        "VACUUM INTO '{folder}/copy.db'",
        "PRAGMA user_version = 3",
        "PRAGMA page_size = 512",
        "BEGIN EXCLUSIVE",
        "SELECT load_extension('{folder}/none')",
        "SELECT 1; DROP TABLE people",
        "SELECT \0",
        "SELEC 1",
    ],
)
def test_anything_else_is_an_error_for_the_model_and_changes_nothing(database, query):
    before = database.read_bytes()
    with pytest.raises(ToolError):
        ask(database, query.format(folder=database.parent))
    assert (database.read_bytes(), list(database.parent.iterdir())) == (before, [database])


def test_endless_rows_and_wide_ones_are_cut(database):
    assert ask(database, ENDLESS + "SELECT x FROM n", max_output=5) == "x\n1\n2\n[cut at 5 characters]"
    wide = ENDLESS + "SELECT printf('%.9000c', '😀') AS t FROM n"
    assert ask(database, wide) == "t\n" + "😀" * 3998 + "\n[cut at 4000 characters]"


@pytest.mark.parametrize(
    ("query", "timeout", "cause"),
    [
        (ENDLESS + "SELECT count(*) FROM n", 0.2, "stopped after"),
        ("SELECT randomblob(900000000)", 20, "too much memory"),
        ("SELECT 1" + " " * 100_000, 20, "longer than"),
    ],
    ids=["time", "memory", "length"],
)
def test_a_costly_query_is_stopped(database, query, timeout, cause):
    with pytest.raises(ToolError, match=cause):
        ask(database, query, timeout=timeout)


def test_a_query_that_crashes_its_process_is_an_error_for_the_model(database, monkeypatch):
    monkeypatch.setattr(builtin, "_SQL_PROGRAM", "import os; os.abort()")
    with pytest.raises(ToolError, match="crashed"):
        asyncio.run(tools.sql(database)("SELECT 1"))


@pytest.mark.parametrize("spoil", [lambda path: path.unlink(), lambda path: path.write_text("no database" * 99)])
def test_a_lost_database_is_not_the_models_fault(database, spoil):
    tool = tools.sql(database)
    spoil(database)
    with pytest.raises(tools.ToolUnavailable, match="Cannot read"):
        asyncio.run(tool("SELECT 1"))
    with pytest.raises(SettingsError, match="path of a SQLite file"):
        tools.sql(database)
