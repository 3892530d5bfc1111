import pickle

import cloudpickle
import pytest
from hypothesis import given
from hypothesis import strategies as st

from rollwright import SettingsError, tools
from rollwright.tools.retrieval import passages

CORPUS = [
    "The cat sat in the hall.",
    {"title": "Ada", "text": "She lives in Tromsø, near the café."},
    "The dog ran in the park.",
    "The bird is not in the tree.",
    "वह दिल्ली में है",
]
SEARCH = tools.search(CORPUS, results=1)


@pytest.mark.parametrize(
    "query", ["Where in the world is Ada, near what?", "living", "CAFE", "tromsø", 'text:"ada* -(']
)
def test_the_passage_with_the_rare_words_comes_first(query):
    assert SEARCH(query) == "[1] Ada\nShe lives in Tromsø, near the café."


def test_operators_are_ordinary_words_and_words_keep_their_marks():
    assert SEARCH("NOT") == "[1] The bird is not in the tree."
    assert SEARCH("दिल्ली") == "[1] वह दिल्ली में है"
    assert SEARCH("ca*") == SEARCH("") == "[no results]"


@given(st.text() | st.text("\"'*^:(){}-+ \0\ud800aNEAROT"))
def test_any_text_is_a_valid_query(query):
    assert SEARCH(query).startswith(("[1] ", "[no results]"))


def test_a_used_tool_still_travels_to_workers():
    expected = SEARCH("dog")
    assert pickle.loads(cloudpickle.dumps(SEARCH))("dog") == expected == "[1] The dog ran in the park."


@given(st.text("ab .\n", min_size=1).filter(str.strip), st.integers(1, 20))
def test_passages_fit_and_lose_nothing(text, size):
    pieces = [piece for _, piece in passages([text], size)]
    assert max(map(len, pieces)) <= size
    assert "".join("".join(pieces).split()) == "".join(text.split())


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_corpus_is_read_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "a.txt").write_text("A café.", encoding)
    assert passages(tmp_path, 100) == [("a.txt", "A café.")]


def test_a_folder_and_a_file_are_corpora(tmp_path):
    (tmp_path / "pets").mkdir()
    (tmp_path / "pets/cat.md").write_text("A cat purrs.", encoding="utf-16")
    (tmp_path / ".hidden.txt").write_text("A cat hides.")
    (tmp_path / "all.jsonl").write_bytes('\ufeff{"text": "A cat\u2028naps."}\r\n\r\n"A dog."\r\n'.encode())
    assert tools.search(tmp_path)("cat") == "[1] pets/cat.md\nA cat purrs."
    assert tools.search(tmp_path / "all.jsonl")("cat") == "[1] A cat\u2028naps."
    (tmp_path / "all.jsonl").write_text('"A dog."\n{')
    with pytest.raises(SettingsError, match=r"Line 2 of .* is not JSON"):
        tools.search(tmp_path / "all.jsonl")


@pytest.mark.parametrize(
    ("corpus", "cause"),
    [([" "], "no text"), (["a", {"body": "b"}], "Document 2"), ("nowhere", "not a folder"), ({}, "list")],
)
def test_a_bad_corpus_names_the_cause(corpus, cause):
    with pytest.raises(SettingsError, match=cause):
        tools.search(corpus)
