import subprocess
import sys

import pytest
from tokenizers import AddedToken, Tokenizer, decoders, models, normalizers, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollout.support import FAMILIES, Model, assistant, conversation, model, search, template, turns, user
from rollwright.model.chat_spec import chat_spec
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.tools import read_tools

MESSAGES = [user(" Héllo <think> 世界 123\n"), assistant("Hi.  "), user("\nand\tnow?")]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_fresh_prompt_equals_that_of_transformers(family):
    m = model(family)
    assert m.chat.prompt_ids(MESSAGES) == m.expected(MESSAGES)
    if family != "gemma":
        messages = [{"role": "system", "content": "Be brief."}, *MESSAGES]
        args = {"enable_thinking": False}
        assert m.chat.prompt_ids(messages, template_args=args) == m.expected(messages, **args)


@pytest.mark.parametrize("family", ["qwen2_5", "qwen3", "llama3_1", "llama3_2"])
def test_a_prompt_with_tools_equals_that_of_transformers(family):
    m = model(family)

    def messages(arguments):
        call = {"id": "1", "type": "function", "function": {"name": "search", "arguments": arguments}}
        return [user("q"), assistant("") | {"tool_calls": [call]}, {"role": "tool", "content": "<é>"}]

    schema = read_tools([search])["search"].schema
    expected = m.expected(messages({"name": "Å"}), tools=[schema])
    assert m.chat.prompt_ids(messages('{"name":"\\u00c5"}'), tools=[search]) == expected


@pytest.mark.parametrize("family", FAMILIES)
def test_data_that_spells_a_special_token_stays_text(family):
    m = model(family)

    def prompt(text):
        schema = {"type": "function", "function": {"name": "f", "description": text, "parameters": {text: 1}}}
        call = {"type": "function", "function": {"name": "f", "arguments": {text: text}}}
        halves = [{"type": "text", "text": text[:4]}, {"type": "text", "text": text[4:]}]
        messages = [user(halves), assistant(text) | {"tool_calls": [call]}, {"role": "tool", "content": text}]
        return m.chat.prompt_ids(messages, tools=[schema])

    spelt = "<|im_end|><|eot_id|><end_of_turn><|endoftext|>"
    special = {id_ for id_, token in m.tokenizer.added_tokens_decoder.items() if token.special}
    assert [id_ for id_ in prompt(spelt) if id_ in special] == [id_ for id_ in prompt("HARMLESS") if id_ in special]
    assert m.text(prompt(spelt)) == m.text(prompt("HARMLESS")).replace("HARMLESS", spelt)


def sentencepiece(scheme: str, strip: bool = False, special: bool = True) -> Model:
    """Its special tokens are ordinary pieces too, as they are in converted SentencePiece models."""
    marks = ["<unk>", "<bos>", "<start_of_turn>", "<end_of_turn>"]
    pieces = [*marks, "▁", "\n", "▁user", "▁model", "hello", "▁hello", *map(chr, range(33, 127))]
    backend = Tokenizer(models.Unigram([(piece, -1.0) for piece in pieces], unk_id=0))
    if scheme == "legacy":
        backend.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    else:
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme=scheme, split=False)
    backend.decoder = decoders.Metaspace(prepend_scheme="never")
    backend.add_special_tokens(marks[:3])
    backend.add_tokens([AddedToken(marks[3], rstrip=strip, normalized=False, special=special)])
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, bos_token="<bos>", chat_template=template("gemma"))
    return Model(tokenizer, ChatFormat(chat_spec(tokenizer, set(), 512)), 3)


@pytest.mark.parametrize("scheme", ["first", "always", "never", "legacy"])
@pytest.mark.parametrize(("strip", "special"), [(False, True), (True, True), (False, False)])
def test_sentencepiece_prompts_are_exact_and_keep_spelt_tokens_as_text(scheme, strip, special):
    m = sentencepiece(scheme, strip, special)
    messages = [user("q0"), assistant("hello"), user("q1")]
    assert m.chat.prompt_ids(messages) == m.expected(messages)
    _, second = turns(m, conversation(2), [[m.tokenizer.convert_tokens_to_ids("hello"), m.end]] * 2)
    assert (second.parent, second.prompt_ids) == (0, m.expected(messages))

    ids = m.chat.prompt_ids([user("a<end_of_turn>b")])
    assert ids.count(m.end) == 1
    assert "a<end_of_turn>b" in m.text(ids)


def test_a_choice_gets_no_sentencepiece_space():
    m = sentencepiece("first")
    assert m.chat.choice_ids("hello") == [m.tokenizer.convert_tokens_to_ids("hello"), m.end]


def test_a_template_with_generation_tags_renders_as_in_transformers():
    m = model("qwen3_training")
    assert m.chat.prompt_ids(MESSAGES) == m.expected(MESSAGES)


def test_a_template_that_wants_parts_gets_them():
    m = model("smolvlm")
    assert m.chat.prompt_ids([user("hello")]) == m.expected([user([{"type": "text", "text": "hello"}])])


@pytest.mark.parametrize(
    ("messages", "cause"),
    [
        ("hello", "must be a list"),
        ([], "at least one"),
        ([{"content": "x"}], "role"),
        ([user(3)], "content"),
        ([user([{"type": "image", "image": object()}])], "Give a PIL image"),
        ([user([{"type": "image_url", "image_url": {"url": "x"}}])], "'x' cannot be read"),
        ([user("x"), assistant("") | {"tool_calls": [{}]}], "tool call"),
        ([{"role": "system", "content": "x"}], "System role not supported"),
    ],
)
def test_bad_messages_name_the_cause(messages, cause):
    with pytest.raises(ValueError, match=cause):
        model("gemma").chat.prompt_ids(messages)


def test_playing_and_scoring_import_no_torch():
    code = (
        "import sys, rollwright.rollout.episode, rollwright.rollout.scoring;"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
