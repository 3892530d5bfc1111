import csv
import io
import json
import os
import threading
import tracemalloc

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from rollwright.data import load_data, read_examples, readers
from rollwright.types.errors import SettingsError
from rollwright.utils import files

ROWS = [
    {"question": 'Café; "one", two\u2028three\nfour?', "answer": "025"},
    {"question": "two", "answer": "1.50"},
    {"question": "NA", "answer": "true"},
]
LINES = [json.dumps(row, ensure_ascii=False) for row in ROWS]


def table(rows=ROWS, **dialect):
    text = io.StringIO()
    csv.writer(text, lineterminator="\n", **dialect).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(name, content, columns=None):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_examples(tmp_path / name, columns)

    return read


SAVED = {
    "plain.jsonl": "\n".join(LINES),
    "windows.JSONL": "\ufeff" + "\r\n\r\n".join(LINES) + "\r\n \r\n",
    "joined.jsonl": "".join(f"\ufeff{line}\n" for line in LINES),
    "list.json": "\ufeff" + json.dumps(ROWS, indent=2),
    "list.jsonl": json.dumps(ROWS),
    "lines.json": "\n".join(LINES),
    "jq.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "plain.csv": table(),
    "excel.CSV": "\ufeff" + table().replace("\n", "\r\n") + ",\r\n\r\n",
    "mac.csv": table().replace("\n", "\r"),
    "blank-rows.csv": "\n \n" + table().replace("\ntwo", "\n\n,\ntwo"),
    "semicolons.csv": table(delimiter=";"),
    "sep-line.csv": "sep=;\n" + table(delimiter=";"),
    "title.csv": "Sums, set 2\n\n" + table(delimiter=";"),
    "padded-title.csv": "Problem,\nExported today,\n,\n" + table(),
    "comments.csv": "# Exported today\n# By us\n" + table(),
    "utf-16.tsv": table(delimiter="\t").replace("\n", "\r\n").encode("utf-16"),
    "big-endian.csv": ("\ufeff" + table()).encode("utf-16-be"),
    "powershell.jsonl": "\r\n".join(LINES).encode("utf-16"),
    "joined-marks.csv": "\ufeff" + table(ROWS[:1]) + "\ufeff" + table(ROWS[1:]),
    "quoted.csv": table(quoting=csv.QUOTE_ALL),
    "spaces.csv": table(quoting=csv.QUOTE_ALL).replace('","', '", "'),
    "empty-column.csv": table([row | {"": ""} for row in ROWS]),
    "joined.csv": table(ROWS[:1]) + table(ROWS[1:]),
    "plain.tsv": table(delimiter="\t"),
    "tabs.csv": table(delimiter="\t"),
}


@pytest.mark.parametrize("name", SAVED)
def test_files_as_people_save_them_give_the_same_examples(read, name):
    expected = [
        row | {"messages": [{"role": "user", "content": row["question"]}], "target": row["answer"]} for row in ROWS
    ]
    assert read(name, SAVED[name]).examples == expected


def test_a_header_keeps_its_case_and_is_still_understood(read):
    [found] = read("a.csv", "Question , ANSWER\nWhy?, 025\n").examples
    assert found == {"Question": "Why?", "ANSWER": "025", "target": "025"} | {
        "messages": [{"role": "user", "content": "Why?"}]
    }


def test_skipped_rows_are_reported(read):
    [note] = read("a.csv", "Sums\n\n" + table()).notes
    assert note.endswith("a.csv: line 3 is taken as the header. Skipped above it: ['Sums'].")


@pytest.mark.parametrize(
    ("content", "rows"),
    [
        ("Words, 2024\n\nword;kind\nanswer;noun, verb\n", [{"word": "answer", "kind": "noun, verb"}]),
        ("word,kind\nanswer,noun\ngo,verb\n", [{"word": "answer", "kind": "noun"}, {"word": "go", "kind": "verb"}]),
        ("city\nOslo\nRome\n", [{"city": "Oslo"}, {"city": "Rome"}]),
        (",city\n0,Oslo\n1,Rome\n", [{"column_1": "0", "city": "Oslo"}, {"column_1": "1", "city": "Rome"}]),
        ("a,b,c\n1,,\n2,,\n", [{"a": "1", "b": "", "c": ""}, {"a": "2", "b": "", "c": ""}]),
        ("text\n" + "x" * 200_000, [{"text": "x" * 200_000}]),
    ],
    ids=["title", "a known name as a cell", "one column", "pandas index", "empty cells", "a long cell"],
)
def test_a_header_of_unknown_names_is_found(read, content, rows):
    assert read("a.csv", content).examples == rows


@pytest.mark.parametrize(
    "lines",
    [
        ["word,opposite", "hot,cold", "question,answer", "up,down"],
        ["word,opposite", "question,answer", "up,down"],
        ["word;opposite", "hot;cold", "Problem;Solution"],
        ["word\topposite\tkind", "hot\t\t", "input\tlabel\ttarget", "up\tdown\t"],
        ["question,opposite", "hot,cold", "problem,solution", "up,down"],
        ["word,synonyms", "ask,query;question;prompt", "reply,answer;retort;solution"],
        ["word", "question", "word", "answer"],
    ],
)
def test_no_row_is_lost_for_what_it_says(read, lines):
    separator = next((each for each in ",;\t" if each in lines[0]), ",")
    expected = list(csv.DictReader(lines, delimiter=separator))
    reading = read("a.csv", "\n".join(lines))
    assert [{name: row[name] for name in expected[0]} for row in reading.examples] == expected
    assert not any("header" in note for note in reading.notes)


def test_a_repeated_header_is_reported(read):
    [note] = read("a.csv", SAVED["joined.csv"]).notes
    assert note.endswith("1 line(s) repeat the header, and are skipped. The first is line 4.")


@pytest.mark.parametrize("answer", ["é", "café", "£5 + €3 = ½", "“It\u2019s…”", "Größe", "ÉTÉ", "25°C ± 2"])
def test_short_files_in_windows_1252_are_read_and_reported(read, answer):
    row = {"question": "What?", "answer": answer}
    for name, content in (("a.csv", table([row])), ("a.jsonl", json.dumps(row, ensure_ascii=False))):
        reading = read(name, content.encode("cp1252"))
        assert reading.examples[0]["target"] == answer
        assert ["read as Windows-1252" in note for note in reading.notes] == [True]


@settings(max_examples=150)
@given(
    st.text(st.characters(codec="utf-8", exclude_characters="\r\ufeff") | st.sampled_from("a\n上😊é")),
    st.sampled_from([("", "utf-8"), ("\ufeff", "utf-8"), ("\ufeff", "utf-16-le"), ("\ufeff", "utf-16-be")]),
    st.sampled_from([1, 2, 3, 5, 8, 1000]),
)
@example("# coding: cp1252\n\x1b[1mé", ("", "utf-8"), 1000)
@example("Ã©,Â£", ("", "utf-8"), 1000)
def test_unicode_is_never_misread_wherever_its_sample_ends(tmp_path_factory, content, form, block):
    path = tmp_path_factory.getbasetemp() / "any.txt"
    path.write_bytes((form[0] + content).encode(form[1]))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(files, "_BLOCK", block)
        with files.open_text(path) as file:
            assert file.read() == content


def test_a_pipe_is_read(read, tmp_path):
    os.mkfifo(tmp_path / "a.csv")
    threading.Thread(target=(tmp_path / "a.csv").write_bytes, args=[SAVED["big-endian.csv"]], daemon=True).start()
    assert [row["target"] for row in read("a.csv", None).examples] == [row["answer"] for row in ROWS]


def test_one_column_of_prompts_is_not_split_at_their_semicolons(read):
    assert [row["prompt"] for row in read("a.csv", "prompt\na; b\nc; d\n").examples] == ["a; b", "c; d"]


BAD = [
    ("a.jsonl", '{"prompt": "a"}\n\n{"prompt": \n', "a.jsonl, line 3 is not valid JSON"),
    ("a.jsonl", '{"a": 1}\n{"a": 2\n{"a": 3}\n', r"a.jsonl, line 2 is not valid JSON \(.* on line 3"),
    ("a.jsonl", '{"prompt": "a"}\n[1]', r"a.jsonl, line 2 is \[1\], not a dict"),
    ("a.jsonl", '{"a": "é"}\n'.encode() * 9999 + b'{"a": "\xe9"}', "a.jsonl, line 10000 is not UTF-8.*mixes"),
    ("a.jsonl", LINES[1].encode("utf-16-le"), "a.jsonl, line 1 holds NUL.*Save it as UTF-8"),
    ("a.jsonl", '{"a":' * 100_000, "a.jsonl, line 1 cannot be read"),
    ("a.jsonl", "\n", "a.jsonl is empty"),
    ("a.jsonl", None, "a.jsonl does not exist"),
    ("a.json", "[\n{},\n{'a': 1}]", "a.json, line 3 is not valid JSON"),
    ("a.json", "[\n{},\n{}", "a.json, line 3 ends before the list does"),
    ("a.json", "[{}]\n[{}]", "a.json, line 2 goes on after the end"),
    ("a.json", '{"data": []}', r"does not hold a list, but one object with the keys \['data'\]"),
    ("a.csv", table().encode("utf-32"), "a.csv, line 1 holds NUL"),
    ("a.csv", "question,answer\n日本の首都は、,東京\n".encode("cp932"), "a.csv is not text in any of: UTF-8, UTF-16"),
    ("a.csv", b"\xef\xbb\xbfquestion,answer\ncaf\xe9,2\n", "a.csv, line 2 is not UTF-8"),
    (
        "a.csv",
        "Sent,today\n\nquestion,answer\na,1\n",
        r"header could be line 1, .'Sent', 'today'., or line 3, .'question'",
    ),
    ("a.csv", "city\nRome, Italy\nOslo, Norway\n", r"header could be line 1, .'city'., or line 2, .'Rome', 'Italy'"),
    ("a.csv", "word,opposite\nquestion,answer,x\nhot,cold,y\n", "header could be line 1, .'word', 'opposite'"),
    ("a.csv", "word,opposite\nhot,cold\nquestion,answer,x\nup,down\n", "a.csv, line 3 has 3 cell"),
    ("a.csv", 'question,answer\n"a\nb",1\nc,1,000\n', "a.csv, line 4 has 3 cell"),
    ("a.csv", "question,answer\na,1\nb\n", "a.csv, line 3 has 1 cell"),
    ("a.csv", 'question,answer\na,1\n"b,2\nc,3\n', "a.csv, line 3 has a quote that is stray or open"),
    ("a.csv", "question,answer,answer\na,1,2\n", "line 1 has 2 columns named 'answer'"),
    ("a.csv", "question,answer\n", "a.csv is empty"),
    ("a.csv", ",,\n", "a.csv is empty"),
    ("a.parquet", "version https://example.org/spec/v1\n", "a.parquet cannot be read as Parquet"),
    ("a.xlsx", "PK", "a.xlsx is not a .jsonl"),
    ("gsm8k", None, "does not exist.*owner/name:split"),
]


@pytest.mark.parametrize(("name", "content", "message"), BAD, ids=[case[2] for case in BAD])
def test_a_bad_file_is_named_with_its_line_and_the_cause(read, name, content, message):
    with pytest.raises(SettingsError, match=message):
        read(name, content)


VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text('a"\\\n\u2028]},😀'),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("xy"), inner),
    max_leaves=5,
)


@settings(max_examples=60)
@given(st.lists(st.fixed_dictionaries({"v": VALUES}), min_size=1), st.integers(1, 40), st.sampled_from([None, 1]))
def test_json_is_read_alike_wherever_its_chunks_end(tmp_path_factory, rows, chunk, indent):
    path = tmp_path_factory.getbasetemp() / "chunks.json"
    path.write_text(json.dumps(rows, indent=indent))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(readers, "_JSON_CHUNK", chunk)
        assert read_examples(path, None).examples == rows


@pytest.mark.parametrize(
    ("text", "encoding"), [("Сколько будет два", "cp1251"), ("一加一等于几", "gbk"), ("Πόσο κάνει", "cp1253")]
)
def test_another_scripts_legacy_encoding_is_refused_and_not_garbled(read, text, encoding):
    with pytest.raises(SettingsError, match="Save it as UTF-8"):
        read("a.csv", f"question,answer\n{text},2\n".encode(encoding))


@pytest.mark.parametrize("text", ["Traduis «\xa0été\xa0»\xa0?", "«\xa0À demain\xa0»", "Dijo “sí…”—y se fue"])
@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
def test_punctuation_around_an_accent_is_not_taken_for_another_script(tmp_path, text):
    (tmp_path / "a.csv").write_text(f"question,answer\n{text},2\n", "cp1252")
    assert read_examples(tmp_path / "a.csv", None).examples[0]["question"] == text


@pytest.mark.parametrize(("suffix", "encoding"), [("json", "utf-8"), ("json", "utf-16"), ("csv", "cp1252")])
@pytest.mark.filterwarnings("ignore:.*read as Windows-1252")
def test_rows_are_not_kept_in_memory(tmp_path, suffix, encoding):
    rows = [{"question": f"{n} " + "word " * 400, "answer": str(n)} for n in range(4000)]
    rows[-1]["answer"] = "café"
    path = tmp_path / f"a.{suffix}"
    path.write_text(json.dumps(rows, ensure_ascii=False) if suffix == "json" else table(rows), encoding)
    load_data(rows[:1])  # The imports are not what is measured.
    tracemalloc.start()
    try:
        examples = load_data(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 2
    assert (examples[3210]["target"], examples[-1]["target"]) == ("3210", "café")
