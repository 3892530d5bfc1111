"""Finds the final answer that a text states."""

import re

NUMBER = r"[-+]?(?:(?:[1-9]\d{0,2}(?:,\d{3})+|\d+)(?:\.\d+)?|\.\d+)(?:[eE][-+]?\d{1,4})?%?"
MAX_LENGTH = 2000
"""Of an answer, in characters."""

_MARKER = re.compile(r"(?<!#)####(?!#)|\b(?i:answer)\**:|<answer>|^[ \t*]{0,8}A\**:", re.MULTILINE)
# After a box, "to check the answer: ..." begins no new answer.
_MARKER_AFTER_BOX = re.compile(
    r"(?<!#)####(?!#)|(?:\bAnswer|\b(?i:final answer)|^[ \t*]{0,8}(?:A|(?i:answer)))\**:|<answer>", re.MULTILINE
)
_PHRASE = re.compile(r"\banswer is\b:?", re.IGNORECASE)
_HEADING = re.compile(r"[ \t*]*(?:(?:Step|Part|Case) \d|\d\. \**[A-Za-z].*\n\s*\S|[A-Za-z ]{3,}[:*]*[ \t]*\n\s*\S)")
_BOX = re.compile(r"\\(?:boxed|fbox)\s*\{")
_BRACE = re.compile(r"\\.|[{}]")
_JOINER = re.compile(r"(?:[\s,$]|\\[][()]|\\q?quad|\\text\{|\}|and|or)*")
_SPAN = re.compile(r"\$\$([^$]+)\$\$|(?<!\\)\$([^$\n]+)\$|\\\((.+?)\\\)|\\\[(.+?)\\\]", re.DOTALL)
# Two letters are more often a product of variables than a word.
_WORD = re.compile(r"(?<![\\A-Za-z\d])[A-Za-z]{3,}|(?<=\d)[A-Za-z]{5,}|\b(?:is|in|[ckm]m|[km]g|ml|ft|lb|oz|hr)\b")
_SPACED = re.compile(r"-?\d{1,3}(?:(?:\\,| )\d{3})+")
_CLAUSE_END = re.compile(r"\n|\.\**\s|</answer>|,? (?:which|because|since) ")
_MATH_WORD = re.compile(
    r"\b(?:pi|sqrt|root|squared|cubed|(?:arc)?(?:sin|cos|tan)|log|ln|exp|not(?= -?\d)|negative|minus"
    r"|dozen|hundred|thousand|[mb]illion|trillion)s?\b",
    re.IGNORECASE,
)
_UNIT = re.compile(r"(?<=[\d}])(?:\s|~|\\[ ,;])*\\(?:text|mbox|mathrm)\{(\s[^{}\d]+|[^{}\d]{2,})\}(?:\^\{?\d\}?)?$")


def stated_answer(text: str) -> str | None:
    """What the last box or marker holds. "The answer is" counts where there is neither, or after a marked sentence."""
    box = _last_box(text)
    marked = _last_marked(text, _MARKER_AFTER_BOX if box else _MARKER)
    # Few-shot prompts have the whole working after "A:".
    is_open = not box and (not marked or count_words(marked[1]) >= 2)
    last = max(filter(None, (box, marked, _last_marked(text, _PHRASE) if is_open else None)), default=None)
    return tidy(last[1]) if last else None


def tidy(answer: str) -> str:
    """The answer without the emphasis, delimiters, currency, units and words around it."""
    answer = answer.strip().strip("*").strip().removesuffix(".").rstrip("*").replace("\N{MINUS SIGN}", "-")
    spans = ["".join(groups).strip() for groups in _SPAN.findall(answer)]
    if spans and not re.search(r"[\d%]", _SPAN.sub("", answer)):
        answer = ", ".join(dict.fromkeys(spans))
    answer = re.sub(r"\\?\$|[€£¥₹]|\\!", "", answer).replace("{,}", ",").strip()
    answer = re.sub(r"(?<=\d) ?(?:\\?%|percent\b)", "%", answer)
    answer = re.sub(r"(?<=\d)(?:\\,| )(?=\d{3}\b)", "", answer) if _SPACED.fullmatch(answer) else answer
    if _MATH_WORD.search(answer):  # "2 million" is not 2.
        return answer
    answer = _UNIT.sub("", answer)
    return answer if "\\" in answer else _only_number(answer) or answer


def count_words(text: str) -> int:
    return len(_WORD.findall(text))


def _only_number(sentence: str) -> str | None:
    """The number in "42 eggs", but not the one in "abc/2" or "xyz = 0"."""
    last = sentence.rpartition("=")[2]
    numbers: list[str] = re.findall(rf"{NUMBER}(?:/\d+)?", last)
    if len(numbers) != 1 or not (count_words(last) or count_words(sentence) >= 3):
        return None
    algebra = r"[+*^<>]|0[A-Za-z]\b|[\w)/]0|[-/] 0|0 ?[-/] ?[a-z]\b"
    return None if re.search(algebra, last.replace(numbers[0], "0")) else numbers[0]


def _last_marked(text: str, markers: re.Pattern[str]) -> tuple[int, str] | None:
    for marker in reversed(list(markers.finditer(text))):
        rest = text[marker.end() : marker.end() + MAX_LENGTH + 100]
        if marker[0] == "####" and _HEADING.match(rest):  # Markdown
            continue
        rest = rest.lstrip("* \t\r\n")
        display = _SPAN.match(rest) if rest.startswith(("$$", "\\[")) else None
        answer = display[0] if display else _CLAUSE_END.split(rest, maxsplit=1)[0].rstrip(",;! \r")
        is_prose = count_words(answer) >= 3 and not re.search(r"[\d\\$]", answer)
        if answer and not is_prose:
            return marker.end(), answer
    return None


def _last_box(text: str) -> tuple[int, str] | None:
    """Boxes that stand side by side are one answer in several parts, so that a list of guesses is not right."""
    parts: list[str] = []
    end = 0
    for box in _BOX.finditer(text):
        if box.start() < end or (close := _closing_brace(text, box.end())) is None:
            continue
        if not _JOINER.fullmatch(text, end, box.start()):
            parts = []
        parts.append(text[box.end() : close].strip())
        end = close + 1
    return (end, ", ".join(dict.fromkeys(parts))) if parts else None


def _closing_brace(text: str, start: int) -> int | None:
    depth = 1
    for brace in _BRACE.finditer(text, start, start + MAX_LENGTH + 1):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if not depth:
            return brace.start()
    return None
