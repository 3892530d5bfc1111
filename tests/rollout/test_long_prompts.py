"""A prompt that is far too long is refused without being tokenised, and none that fits is refused."""

import random

import pytest
from tokenizers import normalizers

import tiny_models
from cli.test_serve import served
from rollout.clients import HELLO, post
from rollout.support import assistant, conversation, hermes, model, run, user
from rollout.test_prompts import sentencepiece
from rollwright.model.chat_spec import chat_spec
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.episode import imitate

HUGE = "some words " * 200_000


@pytest.fixture
def tokenised(monkeypatch):
    """The number of characters that have reached a family's tokenizer."""
    lengths = []

    class Counting:
        def __init__(self, real):
            self.real = real

        def encode(self, text, **options):
            lengths.append(len(text))
            return self.real.encode(text, **options)

        def __getattr__(self, name):
            return getattr(self.real, name)

    for family in ("qwen2_5", "qwen3"):
        codec = model(family).chat.codec
        monkeypatch.setattr(codec, "_tokenizer", Counting(codec._tokenizer))
    return lambda: sum(lengths)


@pytest.mark.parametrize(
    "call",
    [
        lambda: {"messages": [user(HUGE)]},
        lambda: {"messages": [user("a" * 2_000_000)]},
        lambda: {"messages": [user("hi")] * 100_000},
        lambda: {"messages": [user("q"), assistant("<tool_call>x</tool_call>" * 100_000), user("q")]},
        lambda: {"messages": HELLO, "prefix": HUGE},
        lambda: {"messages": HELLO, "tools": [{"name": "f", "description": HUGE}]},
    ],
    ids=["words", "one word", "many messages", "tool calls", "prefix", "tool schema"],
)
def test_a_huge_prompt_is_refused_after_a_little_of_it_is_counted(call, tokenised):
    episode = run(model(), lambda policy, example: policy.chat(**call()))
    assert (episode.status, episode.turns) == ("truncated", [])
    assert "the limit is 4096" in episode.reason
    assert tokenised() < 100_000


def test_so_is_a_huge_tool_result_or_reply_to_imitate(tokenised):
    def search(name: str) -> str:
        return HUGE

    m = model()
    episode = run(m, conversation(2, tools=[search]), [m.says(hermes())])
    assert (episode.status, len(episode.turns)) == ("truncated", 1)
    example = {"conversations": [{"messages": [user("q"), assistant(HUGE)], "replies": [1], "tools": None}]}
    assert run(m, imitate, example=example).status == "truncated"
    assert tokenised() < 100_000


@pytest.mark.parametrize("role", ["user", "tool"])
def test_a_huge_question_or_result_is_not_even_rendered(role, monkeypatch):
    m = model()
    monkeypatch.delattr(ChatFormat, "render")
    messages = [user("q"), assistant("a"), {"role": role, "content": "<|" * 1_000_000}]
    assert run(m, lambda policy, example: policy.chat(messages)).status == "truncated"


def test_a_huge_request_to_the_gateway_or_to_a_served_model_is_refused_early(tokenised):
    answers, body = [], {"messages": [user(HUGE)], "n": 8}
    run(model(), lambda policy, example: answers.append(post(policy, body)))
    answers.append(served(None, lambda server: post(server, body)))
    assert [(status, answer["error"]["code"]) for status, answer in answers] == [(400, "context_length_exceeded")] * 2
    assert tokenised() < 100_000


@pytest.mark.parametrize("pieces", [[" " * 50], ["<|im_end|>", "word "], ["=" * 70, "\n", " international"]])
def test_a_long_text_that_just_fits_is_not_refused(pieces):
    m = model()
    messages = [user("".join(random.Random(0).choices(pieces, k=6000)))]
    raw = m.chat.for_task("raw", {})
    expected = m.ids(messages[0]["content"])
    assert raw.prompt_ids(messages, limit=len(expected)) == expected


def test_text_that_the_template_or_the_tokenizer_drops_does_not_count():
    m = model("qwen3")
    messages = [user("q"), assistant("a") | {"reasoning_content": HUGE}, user("q")]
    assert m.chat.prompt_ids(messages, limit=100) == m.expected(messages)

    m = sentencepiece("never", strip=True)
    text = f"a<end_of_turn>{' ' * 100_000}b"
    assert m.chat.for_task("raw", {}).prompt_ids([user(text)], limit=10) == m.ids(text)

    tokenizer = tiny_models.tokenizer()
    tokenizer.backend_tokenizer.normalizer = normalizers.Replace("#", "")
    chat = ChatFormat(chat_spec(tokenizer, set(), 10))
    assert tiny_models.detokenize(chat.prompt_ids([user("#" * 100_000)], limit=10)) == "<start>u<end><start>a"
