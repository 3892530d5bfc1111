"""Plays a tool call under every chat template that TRL ships. As a script, it prints the counts and the exceptions.

The oracle is the template alone. It writes a whole conversation, and the sampler gives that text from the end of the
prompt up to the first of the request's end tokens, as a model would that had learned the template perfectly.
"""

import enum
import json
import os
import re
from collections import defaultdict
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from importlib.metadata import distribution
from typing import Any

import jinja2
import pydantic
from tokenizers import AddedToken, Tokenizer, decoders, models, pre_tokenizers

from rollout.support import conversation, run, template, user
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.template import compile_template
from rollwright.rollout.tools import read_tools
from rollwright.types.request import ChatSpec, Completion

_TOKEN = re.compile(r"<[|｜][^<>\s]+>|<\w+\|>|\[/?[A-Z_]{4,}\]|</?(?:think|tool_call|assistant)>|｜DSML｜|<\w+_of_\w+>")  # noqa: RUF001
_VARIABLES = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
# These are ordinary added tokens wherever they are published, and so may stand in an argument.
_HERMES = ("<tool_call>", "</tool_call>")
PLAN = "I have a plan."


class Floor(enum.IntEnum):
    FIRST = 1
    SECOND = 2


class Wing(enum.StrEnum):
    OLD = "1"
    NEW = "2"


class Guest(pydantic.BaseModel):
    name: str
    tags: list[str | None]


def book(note: str, code: str, nights: int, pets: bool, floor: Floor, wing: Wing, guests: list[Guest]) -> str:
    """Books a hotel."""
    return "Booked."


def ping() -> str:
    """Checks the line."""
    return "Pong."


TOOLS = [book, ping]
SCHEMAS = [tool.schema for tool in read_tools(TOOLS).values()]
BOOK = (
    "book",
    {
        "note": '  Å\'s "B", (c) {d: 1}\n\t\\n </tool_call> <b>\n',
        "code": "12",
        "nights": -3,
        "pets": False,
        "floor": 2,
        "wing": "1",
        "guests": [{"name": "O'Neil", "tags": ["a, b", None]}],
    },
)
PING = ("ping", {})
_RESULTS = {"book": "Booked.", "ping": "Pong."}


@dataclass
class ByteModel:
    """A tokenizer with one token for each byte, and each of a template's tags as a special token."""

    template: jinja2.Template
    tokenizer: Tokenizer
    spec: ChatSpec
    chat: ChatFormat

    def ids(self, text: str) -> list[int]:
        return self.tokenizer.encode(text).ids

    def text(self, ids: Iterable[int]) -> str:
        return self.tokenizer.decode(list(ids), skip_special_tokens=False)

    def render(self, messages: list[dict], header: bool = True, **variables: Any) -> str:
        """Nothing if the template refuses the messages."""
        with suppress(Exception):
            variables = {"tools": None, **_VARIABLES, **variables}
            return self.template.render(variables, messages=messages, add_generation_prompt=header)
        return ""

    def sampler(self, *texts: str):
        """Gives each text in turn, up to the first of the request's end tokens."""
        replies = iter(texts)

        async def generate(request):
            ids = self.ids(next(replies))[: request.max_tokens]
            ids = ids[: next((place + 1 for place, id_ in enumerate(ids) if id_ in request.end_ids), None)]
            reason = "stop" if ids[-1] in request.end_ids else "length"
            return Completion(token_ids=ids, logprobs=[-1.0] * len(ids), versions=[0] * len(ids), finish_reason=reason)

        return generate


def byte_model(
    source: str, tokens: Iterable[str] = (), ends: Iterable[str] = (), ordinary: Container[str] = _HERMES, **fields: Any
) -> ByteModel:
    """Its configuration names no end token but `<|eos|>` and `ends`, so the others have to be found in the template."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({letter: id_ for id_, letter in enumerate(alphabet)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = dict.fromkeys([*_VARIABLES.values(), *_TOKEN.findall(source), *tokens])
    tokenizer.add_tokens([AddedToken(tag, special=tag not in ordinary, normalized=False) for tag in special])
    spec = ChatSpec(
        tokenizer_json=tokenizer.to_str(),
        template=source,
        template_tokens=_VARIABLES,
        end_ids=frozenset(map(tokenizer.token_to_id, ["<|eos|>", *ends])),
        context=2**20,
        **fields,
    )
    return ByteModel(compile_template(source), tokenizer, spec, ChatFormat(spec))


@lru_cache(maxsize=20)
def trl_model(name: str) -> ByteModel:
    return byte_model(template(name))


def names() -> list[str]:
    folder = distribution("trl").locate_file("trl/chat_templates")
    return sorted(path.stem for path in folder.glob("*.jinja"))


def reply(calls: list[tuple[str, dict]], reasoning: str = "", text: str | None = "", as_text: bool = False) -> dict:
    message = {"role": "assistant", "content": text}
    if reasoning:
        message |= {"reasoning_content": reasoning, "thinking": reasoning}
    for index, (name, arguments) in enumerate(calls):
        function = {"name": name, "arguments": json.dumps(arguments, ensure_ascii=False) if as_text else arguments}
        message.setdefault("tool_calls", []).append({"id": f"call_0_{index}", "type": "function", "function": function})
    return message


def answered(message: dict) -> list[dict]:
    results = [
        {"role": "tool", "tool_call_id": call["id"], "name": name, "content": _RESULTS[name]}
        for call in message["tool_calls"]
        for name in [call["function"]["name"]]
    ]
    return [user("q0"), message, *results]


def called(turn) -> list[tuple[str, Any]]:
    return [(call["function"]["name"], json.loads(call["function"]["arguments"])) for call in turn.tool_calls]


def continuation(prompt: str, whole: str) -> str:
    """What a model would write after `prompt`, also where the header's reasoning tags are not those in `whole`."""
    if whole.startswith(prompt):
        return whole[len(prompt) :]
    tags = re.search(r"(?:(?:</?think>|<\|channel>thought|<channel\|>)\s*)*\Z", prompt[-60:])[0]
    header = os.path.commonprefix([prompt.removesuffix(tags), whole])  # noqa: RUF071
    answer = re.sub(r"(?s)\A\s*(?:<think>.*?)?</think>\s*", "", whole[len(header) :])
    return f"</think>{answer}" if tags.strip() == "<think>" else answer


def _after_question(text: str) -> str:
    return text.partition("q0")[2]


def _play(m: ByteModel, calls: list[tuple[str, dict]], reasoning: str, as_text: bool) -> Iterator[str]:
    """What went wrong, or what the template does not keep."""
    args = {"enable_thinking": True, "thinking": True} if reasoning else {}
    prompt = _after_question(m.render([user("q0")], tools=SCHEMAS, **args))
    whole = _after_question(m.render(answered(reply(calls, reasoning, as_text=as_text)), tools=SCHEMAS, **args))
    sampler = m.sampler(continuation(prompt, whole), "<|eos|>")
    episode = run(m, conversation(2, tools=TOOLS), sampler, max_tokens=4096, template_args=args)
    if episode.status != "ok":
        yield f"WRONG: {episode.reason} for {whole!r}"
        return
    first, second = episode.turns
    sampled = m.text(first.token_ids)
    if first.info or first.text or called(first) != calls or first.reasoning != (PLAN if PLAN in sampled else ""):
        yield f"WRONG: {sampled!r} is read as {first.reasoning!r}, {first.text!r}, {first.tool_calls}"
    elif first.finish_reason != "tool_calls" or any(result in sampled for result in _RESULTS.values()):
        yield f"WRONG: the reply does not end after its calls: {sampled!r}"
    elif _after_question(m.text(second.prompt_ids)) != whole:
        yield f"WRONG: the next prompt is {_after_question(m.text(second.prompt_ids))!r}, not {whole!r}"
    elif not whole.startswith(prompt):
        yield f"{'With thinking on' if reasoning else 'With no reasoning'}, the template rewrites the reply's header"
    elif second.parent != 0 or second.prompt_ids[: len(first.prompt_ids + first.token_ids)] != (
        first.prompt_ids + first.token_ids
    ):
        yield "WRONG: the next turn does not reuse the ids"


def exceptions(name: str) -> list[str] | None:
    """None for a template that writes no tool call, however it is given."""
    if "tool_calls" not in template(name):  # Compiling the templates is most of the time.
        return None
    m = trl_model(name)
    for as_text in (False, True):
        if "O'Neil" in m.render(answered(reply([BOOK], as_text=as_text)), tools=SCHEMAS).replace("\\", ""):
            break
    else:
        only_bare = "O'Neil" in m.render(answered(reply([BOOK], text=None, as_text=True)), tools=SCHEMAS)
        return ["The template never ends a reply that has one call, so the fallback is used"] if only_bare else None
    found = []
    several = [BOOK, PING]
    if "ping" not in _after_question(m.render([user("q0"), reply(several, as_text=as_text)], False, tools=SCHEMAS)):
        found.append("The template writes one call to a reply")
        several = [BOOK]
    return [*found, *_play(m, several, PLAN, as_text), *_play(m, [BOOK], "", as_text)]


def report(templates: Iterable[str]) -> dict[str, list[str]]:
    """The templates under each heading."""
    headings = defaultdict(list)
    for name in templates:
        headings["Templates"].append(name)
        if (found := exceptions(name)) is None:
            continue
        headings["Can write a call"].append(name)
        if not any("WRONG" in each or "fallback" in each for each in found):
            headings["Calls are read back"].append(name)
            if not any("header" in each for each in found):
                headings["Ids are reused, with and without reasoning"].append(name)
        for exception in found:
            headings[f"Exception: {exception}"].append(name)
    return headings


if __name__ == "__main__":
    for heading, listed in sorted(report(names()).items(), key=lambda item: item[0].startswith("Exception")):
        print(f"{len(listed):4} {heading}" + (f": {' '.join(listed)}" if heading.startswith("Exception") else ""))
