"""Finds the final answer of a text: first the clause that holds it, and then the value in that clause.

One answer is read from a text, whatever the target is. Several guesses make a list, which matches no single value.
"""

import re
import string
from itertools import pairwise
from typing import NamedTuple

from rollwright.rewards.math_notation import MAX_LENGTH, NUMBER_WORDS, plain_latex, units_in

_SEARCHED = 200_000
"""The answer is looked for in this many characters at the end of a text."""
_MARKERS_TRIED = 50


class Answer(NamedTuple):
    clause: str
    """All of it, with its words, as plain LaTeX."""
    value: str
    """The maths in the clause. Empty if there is none, or if the words change its meaning, as in "not 42"."""
    units: frozenset[str] = frozenset()
    option: str | None = None
    """The letter of a multiple-choice answer."""


# The clause

_MARKER = re.compile(
    r"(?<!#)####(?!#)|\b(?i:answer)\**(?::|[ \t]*\n)|<answer>|^[ \t*]{0,8}A\**:|答案[:\N{FULLWIDTH COLON}是为]",
    re.MULTILINE,
)
# After a box, "to check the answer: ..." begins no new answer.
_MARKER_AFTER_BOX = re.compile(
    r"(?<!#)####(?!#)|(?:\bAnswer|\b(?i:final answer)|^[ \t*]{0,8}(?:A|(?i:answer)))\**:|<answer>", re.MULTILINE
)
_PHRASE = re.compile(r"\b(?:answer|(?:correct|right|best) (?:option|choice)) (?:is|(?:would|should|must) be)\b:?", re.I)
_HEADING = re.compile(r"[ \t*]*(?:(?:Step|Part|Case) \d|\d\. \**[A-Za-z].*\n\s*\S|[A-Za-z ]{3,}[:*]*[ \t]*\n\s*\S)")
_BRACE = re.compile(r"(\\{1,2}(?:boxed|fbox) ?\{)|\\.|[{}]")
_DISPLAY = re.compile(r"\$\$[^$]+\$\$|(?<!\\)\\\[(?:(?!\\\[).)+?\\\]|\\begin(?:(?!\\begin).)+?\\end", re.DOTALL)
_CLAUSE_END = re.compile(
    r"\n|(?<![ap]\.m)\.[*$]*\s|。|</answer>|,? (?:which|because|since) |, (?:it|they|so|as) "
    r"|(?<=\S) ?— ?(?=(?:the|an?|that|this)\b)"
)
_ASIDE = re.compile(r"[\W_]*(?:(?:To |Quick |Double-)?(?:check|verify|verification)\W*[:,]|Let me know)", re.I)
_SENTENCE_END = re.compile(r"\n|(?<![ap]\.m)[.?][*$]*\s|!\s(?=[A-Z])|。")
_DOUBT = r"(?:maybe|perhaps|possibly|alternatively|else|also|it (?:is|could be|might be|may be))"
_NOTHING = r"[\s,;$*()}]|\\[][(), ;]|\\q?quad|\\text\{"
_LABEL = r"[A-Za-z](?:_\{?\w+\}?|\(\w\))? ?="
_BESIDE = re.compile(
    rf"(?:[^.\n]*\b(?:and|or)\b|\W*(?:or|{_DOUBT})\b)?(?:{_NOTHING}|/|{_DOUBT}|(?<=[,;] ){_LABEL})*(?:{_LABEL} ?)?",
    re.I,
)
_ALTERNATIVE = re.compile(
    rf"(?:{_NOTHING}|\.)*(?:[Oo]r|[Aa]lternatively,|[Mm]aybe|[Pp]erhaps)(?:{_NOTHING}|{_DOUBT})+"
    r"(-?\d+(?:[./]\d+)?%?|[A-J](?! [a-z])|\\frac\{\d+\}\{\d+\})[$*)]*(?:[.?]?\s*\Z|[.?]\s|\n)"
)
_JSON_ANSWER = re.compile(r'"(?:final_)?answer": ?(?:"([^"\n]*)"|(-?[\d.]+))')
_BOLD = re.compile(r"(?<![\w)])\*\*([^*\n]+)\*\*")


def stated_answer(text: str, *, whole: bool = False) -> Answer | None:
    """What the last box or marker holds. "The answer is" counts where there is neither, or after a marked sentence."""
    text = re.sub(r"\\boxed (\d+)", r"\\boxed{\1}", text[-_SEARCHED:])
    text = _JSON_ANSWER.sub(r"\nAnswer: \1\2\n", text)
    box = _last_box(text)
    marked = _last_marked(text, _MARKER_AFTER_BOX if box else _MARKER)
    # Few-shot prompts have the whole working after "A:".
    is_open = not box and (not marked or len(_words(marked[1])) >= 2)
    last = max(filter(None, (box, marked, _last_marked(text, _PHRASE) if is_open else None)), default=None)
    if last is None:
        name = re.search(r"(?i:answer)\**:(.{1,200})\s*\Z", text[-300:])  # "Answer: New York City"
        return read(name[1], whole=whole) if name and _words(name[1]) else None
    end, clause = last
    if alternative := _ALTERNATIVE.match(text[end : end + 200]):
        clause += f" or {alternative[1]}"
    return read(clause, whole=whole)


def bare_answer(text: str) -> Answer | None:
    """The whole text, if it is an answer with no sentence around it."""
    if len(text) > MAX_LENGTH or "\n" in _DISPLAY.sub("", text).strip():
        return None
    answer = read(text)
    words = [word for word in _words(answer.clause) if word[0] not in ("and", "or") and not units_in(word[0])]
    return answer if answer.clause and len(words) <= 1 else None


def implied_answer(text: str) -> Answer:
    """For a text that marks no answer: the bold part of its last sentence with maths, or else that one's last value."""
    if len(text) > MAX_LENGTH:  # Without the first word, which may have been cut.
        text = re.sub(r"\A\S*", "", text[-MAX_LENGTH:])
    whole = read(text)
    if whole.option:  # "B) 12 eV, since ..."
        return whole
    sentences = _SENTENCE_END.split(_on_one_line(text))[::-1]
    # A check that follows the answer ends in a number from the question.
    for sentence in sorted(sentences, key=lambda each: bool(_ASIDE.match(each))):
        if (bold := _bold_answer(sentence)) is not None:
            return bold
        clause = re.sub(r"^(.*\d.*), (?:since|because) .*", r"\1", plain_latex(sentence))
        if option := _option_in_prose(clause):
            return Answer(clause, option, option=option)
        runs = [run for run in _runs(clause) if re.search(r"[\d\\]|\w ?[-+/^=<>] ?\w", run.text)]
        if runs := _from_result(runs) or _without_conditions(runs):
            first = len(runs) - 1
            while first and _is_joiner(runs[first].before):
                first -= 1
            return _from_runs(whole.clause, runs[first:])
    return Answer(whole.clause, "")


def _last_marked(text: str, markers: re.Pattern[str]) -> tuple[int, str] | None:
    """The clause after the last marker that is followed by an answer, and where it ends."""
    found = list(markers.finditer(text))[-_MARKERS_TRIED:]
    for index, marker in reversed(list(enumerate(found))):
        rest = text[marker.end() : marker.end() + MAX_LENGTH + 100]
        if marker[0] == "####" and _HEADING.match(rest):  # Markdown
            continue
        start = len(rest) - len(re.sub(r"\A(?:\s|\*+(?=\s))*", "", rest))
        rest = _on_one_line(rest[start:])
        end = _CLAUSE_END.search(rest, 2 if re.match(r"[A-J]\. ", rest) else 0)  # "B. 12 eV" is one clause.
        clause = rest[: end.start() if end else None]
        is_prose = len(_words(clause)) >= 3 and not re.search(r"[\d\\$]|\*\*.+\*\*|\b[B-H]\b|\b[A-J][).]", clause)
        if clause.strip("*: \r") and not is_prose:
            guesses = [*_guess_before(text, found[: index + 1]), re.sub(r"(?<=\d)!\s*$", "", clause)]
            return marker.end() + start + len(clause), ", ".join(dict.fromkeys(guesses))
    return None


def _guess_before(text: str, markers: list[re.Match[str]]) -> list[str]:
    """The 41 of "Answer: 41 Answer: 42". With nothing between them, the second does not correct the first."""
    if len(markers) < 2 or markers[-2][0] != markers[-1][0]:
        return []
    between = text[markers[-2].end() : markers[-1].start()].replace("</answer>", "").strip(" \n*.,")
    return [between] if re.fullmatch(r"[-$\d./]{1,30}|[A-J]", between) else []


def _on_one_line(text: str) -> str:
    return _DISPLAY.sub(lambda display: display[0].replace("\n", " "), text)


def _last_box(text: str) -> tuple[int, str] | None:
    """Boxes that stand side by side are one answer in several parts, so that a list of guesses is not right."""
    boxes = _boxes(text)
    if not boxes:
        return None
    first = len(boxes) - 1
    while first and _stand_together(text[boxes[first - 1].end + 1 : boxes[first].start]):
        first -= 1
    parts = dict.fromkeys(text[box.content : box.end].strip() for box in boxes[first:])
    return boxes[-1].end + 1, ", ".join(parts)


class _Box(NamedTuple):
    start: int
    content: int
    end: int


def _boxes(text: str) -> list[_Box]:
    """The outermost boxes that are closed, found in one pass."""
    boxes: list[_Box] = []
    opened: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace[1] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (opening := opened.pop())[1]:
            while boxes and boxes[-1].start > opening.start():
                boxes.pop()
            boxes.append(_Box(opening.start(), opening.end(), brace.start()))
    return boxes


def _stand_together(gap: str) -> bool:
    gap = re.sub(r"\\[][()]|\$|[ \t]+", " ", gap)
    return len(gap) <= 80 and _BESIDE.fullmatch(re.sub(" +", " ", gap)) is not None


# The value

_SHORT_WORDS = "is|in|of|to|so|it|we|he|be|by|at|on|as|an|or|if|no|up|me|my|do|us|go|sq"
# Two letters are more often a product of variables than a word, and so are three beside an operator.
_WORD = re.compile(
    r"(?<![\\A-Za-z])(?:[A-Za-z]{4,}|(?<=\d )(?:[A-Z]+&[A-Z]s?|[A-Za-z]-[a-z]{4,})"
    r"|(?<![\d+*/^-])(?<![+*-] )[A-Za-z]{3}"
    r"(?![A-Za-z/^(]| [-+*] [A-Za-z]| ?\+)"
    rf"|(?<=\d[/-])[A-Za-z]{{3}}|(?<!\d)(?i:{_SHORT_WORDS})(?![A-Z/^_+=])|(?:(?<=\d)|(?<=\d ))(?:st|nd|rd|th)"
    r"|(?<![-+*/=] )(?<![-+*/=\d])[aAI](?= [a-z]{3}|'| \d)|(?<=dollar )a)"
    r"(?![A-Za-z{])(?:'[a-z]+)?(?:\^\{\d\})?|[\u4e00-\u9fff]+"
)
_WORDS_WITHOUT_VOWELS = ("mph", "kph", "kmh", "rpm", "kwh", "lbs", "hrs", "yrs", "kgs", "pts", "tsp", "tbsp", "gym")
_CONDITION = re.compile(
    r"\b(?:for|after|when|where|at|during|[a-z]+ (?:in|over|on|with|from|per|every))(?: the| all| an?)?$"
    r"|\bof the$"
)
_RIVAL = re.compile(r"\b(?:or|if|maybe|perhaps|possibly)\b")
_SUM = re.compile(r"(?:[a-z]{3} ?|(?:[^A-Za-z<>]|\\(?:times|cdot|div|frac))*)= ?(-?[\d./]+(?:\\%)?)")
_CHANGES_WHAT_FOLLOWS = re.compile(
    r"(?:\b(?:not|never|cannot|than|except|under|above|below|twice|double|triple|times|plus|minus|negative|divided by"
    r"|(?:half|third|quarter|root|square|cube|reciprocal|inverse|power|multiple|factor|divisor) of)|n't)"
    r"(?: be| equal(?: to)?| exactly)?$",
    re.IGNORECASE,
)
_CHANGES_WHAT_PRECEDES = re.compile(
    r"(?:factorial|(?:squared|cubed)(?! units)|halves|thirds|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths"
    r"|plus|minus|hundred|thousand|[mb]illion|lakh|crore|and (?:an? |one |two )(?:half|third|quarter)"
    r"|and (?:up|above|more)|is (?:wrong|incorrect|not|false))s?\b|[万亿]|.*\b(?:or|maybe|perhaps)\b",
    re.IGNORECASE,
)
_JOINS = {"and": r" \land ", "out of": "/", "over": "/", "to": r" \to "}
_OPTION = re.compile(
    r"(?i:(?:option|choice|letter) )?(?:[(\[] ?([A-J]) ?[)\]]|([A-J])(?:[).:]|$|(?= [-—] | \(|,? \d)))"
)
_OTHER_OPTION = re.compile(
    r"(?:^|[\s,/])\(?([A-J])[).:](?!-)|\b(?:or|option|choice|maybe|also) \(?([A-J])\b|^\W*(?:and )?([A-J])\W*$"
)
_ABOUT_OTHER_OPTIONS = re.compile(r"^ (?i:both|neither) \(?[A-J]\)? (?:and|nor) \(?[A-J]\)?")


class _Run(NamedTuple):
    """A stretch of maths in a clause, with the words on either side."""

    before: str
    text: str
    after: str


def read(text: str, *, whole: bool = False) -> Answer:
    """The answer in a clause. With `whole`, as for a target, no part of its maths is taken for a mere remark."""
    if len(text) > MAX_LENGTH:
        return Answer("", "")
    if not whole and (bold := _bold_answer(text)) is not None:
        return bold
    clause = plain_latex(text)
    if clause.lower() in NUMBER_WORDS:
        return Answer(clause, str(NUMBER_WORDS[clause.lower()]))
    if re.match(r"\(?[a-e]\) \w", clause):
        clause = re.sub(r"(?<![^ ])\(?[a-e]\)", lambda letter: letter[0].upper(), clause)
    option = _option(clause)
    rest = clause[option.end() :].lstrip(" :.") if option else clause
    letter = (option[1] or option[2]) if option else None
    # A remark in brackets says nothing of the value, unless it offers another.
    rest = re.sub(r"(?<=\S) \((?![^()]*\b(?:or|maybe|perhaps|possibly)\b)[^()\\]*[a-z]{3}[^()]*\)", "", rest)
    runs = _runs(rest)
    if not whole:
        result = _from_result(runs) if len(runs) > 1 else []
        runs = _without_subject(result or _without_conditions(runs))
    if not runs:
        return Answer(clause, letter or "", option=letter)
    return _from_runs(clause, runs)._replace(option=letter)


def _words(text: str) -> list[re.Match[str]]:
    return [word for word in _WORD.finditer(text) if not _is_product(word[0])]


def _is_product(letters: str) -> bool:
    """Whether three or more letters are variables, as in mgh and abcd."""
    if len(letters) < 3 or not letters.isascii() or letters.lower() in _WORDS_WITHOUT_VOWELS:
        return False
    if re.fullmatch("[A-Z]+s|.+&.+", letters):  # DVDs, M&Ms
        return False
    return letters in string.ascii_lowercase or not re.search(r"[aeiouAEIOU]|y(?:s|$)(?<!xy)", letters)


def _bold_answer(sentence: str) -> Answer | None:
    """The one bold part of a sentence, unless the words around it deny it or offer another."""
    parts = [part for part in _BOLD.finditer(sentence) if not re.search(r":$|(?i:answer|step)", part[1])]
    if len(parts) != 1:
        return None
    before, after = (plain_latex(side) for side in (sentence[: parts[0].start()], sentence[parts[0].end() :]))
    is_part_of_more = re.search(r"[\d+*/^-]$|\b(?:or|and)$", before) or re.match(r"[^A-Za-z(!]|and \W*\w\b", after)
    if is_part_of_more or _CHANGES_WHAT_FOLLOWS.search(before) or _CHANGES_WHAT_PRECEDES.match(after):
        return None
    if not _WORD.match(after.lstrip("(")) and after.strip("!"):  # "**2** pi"
        return None
    answer = read(parts[0][1])
    if not answer.value and re.search(r"\d", before + after):  # A word that is only stressed
        return None
    return answer._replace(units=answer.units or units_in(after))


def _option(clause: str) -> re.Match[str] | None:
    """The letter that begins a multiple-choice answer, if no other is offered after it."""
    option = _OPTION.match(clause)
    if option is None:
        return None
    text = _ABOUT_OTHER_OPTIONS.sub("", clause[option.end() :])
    others = {"".join(groups) for groups in _OTHER_OPTION.findall(text)}
    is_algebra = re.match(r" ?[-+*/^=<>] ?[A-Z(]\b|[\^_(]", clause[option.end() :])
    return option if others <= {option[1] or option[2]} and not is_algebra else None


def _option_in_prose(clause: str) -> str | None:
    named = re.search(r"(?:^| )\(([A-J])\)(?!-)|\b(?i:option|choice) ([A-J])\b|\bis ([A-J])$", clause)
    is_denied = re.search(r"\b(?:(?:can)?not|never|wrong|incorrect|false|except|out|eliminate)\b|n't", clause)
    is_alone = len(set(re.findall(r"\b(?:[B-HJ]\b|A\b(?! [a-z]{3}))", clause))) <= 1
    return named[named.lastindex or 0] if named and is_alone and not is_denied else None


def _runs(clause: str) -> list[_Run]:
    """Splits a clause at its words. Those inside braces, as in x_{max}, belong to the maths."""
    cuts = [
        word.span()
        for word in _words(clause)
        if clause.count("{", 0, word.start()) <= clause.count("}", 0, word.start())
    ]
    spans: list[tuple[int, int]] = []
    for (_, start), (end, _) in zip([(0, 0), *cuts], [*cuts, (len(clause), 0)], strict=True):
        piece = clause[start:end]
        trimmed = piece.lstrip(" ,;:)/" if start else " ")
        text = trimmed.rstrip(" ,;:.?(/-" if end < len(clause) else " ?")
        if re.search(r"[\w\\]", text):
            spans.append((end - len(trimmed), end - len(trimmed) + len(text)))
    edges = [0, *(edge for span in spans for edge in span), len(clause)]
    pieces = [clause[start:end].strip() for start, end in pairwise(edges)]
    return [_Run(*pieces[index : index + 3]) for index in range(0, len(pieces) - 1, 2)]


def _without_conditions(runs: list[_Run]) -> list[_Run]:
    """Drops the 3 of "42 eggs in 3 days"."""
    kept, is_condition = runs[:1], False
    for run in runs[1:]:
        goes_on = is_condition and re.search(r"\b(?:to|and)$", run.before)
        is_span = run.before in ("in", "over") and units_in(run.after)  # "Over 12 months", but not "1 over 12"
        is_condition = bool(goes_on or is_span or _CONDITION.search(run.before)) and not _RIVAL.search(run.before)
        if not is_condition:
            kept.append(run)
    return kept


def _from_result(runs: list[_Run]) -> list[_Run]:
    """What is left from the 7 of "3 cats + 4 cats = 7 cats" onwards. Empty if the words hold no such sum."""
    for index in reversed(range(len(runs))):
        run = runs[index]
        if _RIVAL.search(run.before):
            break
        if result := _SUM.fullmatch(run.text):
            return _without_conditions([_Run("", result[1], run.after), *runs[index + 1 :]])
    return []


def _without_subject(runs: list[_Run]) -> list[_Run]:
    """Drops all that comes before the 7 in "the sum of 3 and 4 is 7"."""
    for index in range(len(runs) - 1, 0, -1):
        run = runs[index]
        if run.text.startswith("=") or re.search(
            r"\b(?:is|are|equals)(?: equal to| about| approximately)?$", run.before
        ):
            has_rivals = any(_RIVAL.search(each.before) for each in runs[: index + 1])
            is_repeated = any(re.search(r"\b(?:is|are)$", each.before) for each in runs[:index])
            return runs if has_rivals or is_repeated else runs[index:]
    return runs


def _is_joiner(words: str) -> bool:
    """Whether the words make one answer of the values around them: "41 or 42", "1 in 5", "2 hours 30 minutes"."""
    is_unit = re.fullmatch(r"\w+(?: and)?", words) and units_in(words)
    return bool(is_unit or re.search(rf"\bor\b|\b{_DOUBT}$|^(?:(?:, )?and|to|in|over|out of|through|by)$", words))


def _from_runs(clause: str, runs: list[_Run]) -> Answer:
    if _CHANGES_WHAT_PRECEDES.match(runs[-1].after) or any(_CHANGES_WHAT_FOLLOWS.search(run.before) for run in runs):
        return Answer(clause, "")
    value = runs[0].text.removeprefix("=").removeprefix(r"\approx").strip()
    for run in runs[1:]:
        value += _JOINS.get(run.before, ", ") + run.text
    return Answer(clause, value, frozenset().union(*(units_in(run.after) for run in runs)))
