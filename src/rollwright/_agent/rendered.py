"""Tells a prompt that a chat template has already rendered from a message that only quotes special tokens.

A rendered prompt begins with the header of a system or user turn. It ends with the end of a turn, or inside an
assistant's turn that is still open. A quotation has the writer's own words before or after it.
"""

import re
from collections.abc import Sequence

_TAG = r"(?:<[|｜][^<>\s]{1,40}>|<start_of_turn>)"  # noqa: RUF001
_BOS = rf"(?:<s>|<bos>|\[gMASK\]|<sop>|{_TAG})"


def _header(roles: str) -> str:
    """The role is inside a tag, as in `<|user|>`, or follows one, as in `<|im_start|>user`."""
    return rf"<[|｜](?:message_)?(?:{roles})(?:_token)?[|｜]>|{_TAG}(?:{roles})(?:{_TAG}|(?=[\r\n]|\Z)|:)"  # noqa: RUF001


_FIRST_HEADER = re.compile(
    rf"{_header('system|developer|user')}|\[(?:INST|SYSTEM_PROMPT|AVAILABLE_TOOLS|MODEL_SETTINGS)\]"
    r"|<｜begin▁of▁sentence｜>",  # DeepSeek's system prompt has no header of its own.  # noqa: RUF001
    re.IGNORECASE,
)
_OPENING = re.compile(rf"\s*+(?P<bos>(?:{_BOS}\s*+){{0,3}}?)(?:{_FIRST_HEADER.pattern})", re.IGNORECASE)
_REPLY_HEADER = re.compile(
    rf"{_header('assistant|model|chatbot')}|\[/INST\]|<end_of_utterance>\nAssistant:", re.IGNORECASE
)
_END_OF_TURN = re.compile(
    r"</s>|<end_of_(?:turn|utterance)>|<turn\|>|<[|｜](?:im_end|eot|eom|return|end(?!_header))[^<>\s]{0,40}>",  # noqa: RUF001
    re.IGNORECASE,
)
_GOES_ON_AS_PROSE = re.compile(r" *[.,:;?!]| +[^\s<]")


def in_a_known_format(text: str) -> bool:
    """For the formats of published models, whichever of them is being trained."""
    if not (opening := _OPENING.match(text)):
        return False
    end, header = _last(_END_OF_TURN, text, opening.end()), _last(_REPLY_HEADER, text, opening.end())
    if header and (not end or end.end() <= header.end()):
        # With no other mark than two headers, it may be a sentence: "[INST] and [/INST] are Mistral's".
        return bool(end or opening["bos"]) or not _GOES_ON_AS_PROSE.match(text, header.end())
    return end is not None and not text[end.end() :].strip()


def in_format(text: str, openings: Sequence[str], closing: str, end_token: str) -> bool:
    """For one template, given what it writes before the first message, after the last, and at the end of a turn."""
    text = text.strip()
    if not (closing and text.startswith(tuple(openings))):
        return False
    if end_token and end_token in closing:
        _, header, reply = text.rpartition(closing)
        return text.endswith(end_token) or (bool(header) and end_token not in reply)
    return text.endswith(closing)


def has_header(text: str) -> bool:
    return _FIRST_HEADER.search(text) is not None


def _last(pattern: re.Pattern[str], text: str, start: int) -> re.Match[str] | None:
    last = None
    for match in pattern.finditer(text, start):
        last = match
    return last
