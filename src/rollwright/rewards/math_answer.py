"""Finds the final answer of a text: first the clause that holds it, and then the value in that clause.

One answer is read from a text, whatever the target is. Several guesses make a list, which matches no single value.
"""

import re
import string
from itertools import pairwise
from typing import NamedTuple

from rollwright.rewards.math_notation import MAX_LENGTH, NUMBER_WORDS, plain_latex, units_in

_MAX_SEARCHED = 200_000
"""The answer is looked for in this many characters at the end of a text."""
_MARKERS_TRIED = 50

# Patterns that find the clause


_MARKER = re.compile(
    r"(?<!#)####(?!#)|\b(?i:answer)\**(?::|[ \t]*\n)|<answer>|^[ \t*]{0,8}A\**:|答案[:\N{FULLWIDTH COLON}是为]",
    re.MULTILINE,
)
"""What introduces an answer: "####", "Answer:", "<answer>", "A:" at the start of a line, or the Chinese."""
# After a box, "to check the answer: ..." begins no new answer.
_MARKER_AFTER_BOX = re.compile(
    r"(?<!#)####(?!#)|(?:\bAnswer|\b(?i:final answer)|^[ \t*]{0,8}(?:A|(?i:answer)))\**:|<answer>", re.MULTILINE
)
_PHRASE = re.compile(r"\b(?:answer|(?:correct|right|best) (?:option|choice)) (?:is|(?:would|should|must) be)\b:?", re.I)
"""A weaker marker, such as "the answer is" or "the best option would be"."""
_HEADING = re.compile(r"[ \t*]*(?:(?:Step|Part|Case) \d|\d\. \**[A-Za-z].*\n\s*\S|[A-Za-z ]{3,}[:*]*[ \t]*\n\s*\S)")
"""What follows a "####" that begins a Markdown heading, and no answer."""
_BRACE = re.compile(r"(\\{1,2}(?:boxed|fbox) ?\{)|\\.|[{}]")
"""A brace or an escaped character. The first group is the opening of a box."""
_DISPLAY = re.compile(r"\$\$[^$]+\$\$|(?<!\\)\\\[(?:(?!\\\[).)+?\\\]|\\begin(?:(?!\\begin).)+?\\end", re.DOTALL)
"""Display maths, which may span several lines."""
_CLAUSE_END = re.compile(
    r"\n|(?<![ap]\.m)\.[*$]*\s|。|</answer>|,? (?:which|because|since) |, (?:it|they|so|as) "
    r"|(?<=\S) ?— ?(?=(?:the|an?|that|this)\b)"
)
"""The end of a line or a sentence, or the start of an explanation."""
_ASIDE = re.compile(r"[\W_]*(?:(?:To |Quick |Double-)?(?:check|verify|verification)\W*[:,]|Let me know)", re.I)
"""The start of a sentence that checks the answer, or signs off."""
_SENTENCE_END = re.compile(r"\n|(?<![ap]\.m)[.?][*$]*\s|!\s(?=[A-Z])|。")
_DOUBT = r"(?:maybe|perhaps|possibly|alternatively|else|also|it (?:is|could be|might be|may be))"
_FILLER = r"[\s,;$*()}]|\\[][(), ;]|\\q?quad|\\text\{"
"""Punctuation and spacing that mean nothing between two answers."""
_LABEL = r"[A-Za-z](?:_\{?\w+\}?|\(\w\))? ?="
"""The "x =" before a value."""
_BETWEEN_GUESSES = re.compile(
    rf"(?:[^.\n]*\b(?:and|or)\b|\W*(?:or|{_DOUBT})\b)?(?:{_FILLER}|/|{_DOUBT}|(?<=[,;] ){_LABEL})*(?:{_LABEL} ?)?",
    re.I,
)
"""What may stand between two boxes that belong to one answer."""
_ALTERNATIVE = re.compile(
    rf"(?:{_FILLER}|\.)*(?:[Oo]r|[Aa]lternatively,|[Mm]aybe|[Pp]erhaps)(?:{_FILLER}|{_DOUBT})+"
    r"(-?\d+(?:[./]\d+)?%?|[A-J](?! [a-z])|\\frac\{\d+\}\{\d+\})[$*)]*(?:[.?]?\s*\Z|[.?]\s|\n)"
)
"""A second guess right after the answer, as in "42. Or maybe 43"."""
_JSON_ANSWER = re.compile(r'"(?:final_)?answer": ?(?:"([^"\n]*)"|(-?[\d.]+))')
_BOLD = re.compile(r"(?<![\w)])\*\*([^*\n]+)\*\*")

_MARKED_NAME = r"(?i:answer)\**:(.{1,200})\s*\Z"
"""An answer in words at the very end, as in "Answer: New York City"."""
_LEADING_SPACE = r"\A(?:\s|\*+(?=\s))*"
"""White space, and the stars that close a bold marker."""
_LOOKS_LIKE_ANSWER = r"[\d\\$]|\*\*.+\*\*|\b[B-H]\b|\b[A-J][).]"
"""Maths, bold text or an option's letter."""
_EXCLAMATION = r"(?<=\d)!\s*$"
"""The mark that ends "The answer is 42!", which is no factorial."""
_LONE_GUESS = r"[-$\d./]{1,30}|[A-J]"
_DELIMITER_OR_SPACE = r"\\[][()]|\$|[ \t]+"

# Patterns that find the value in a clause

_SHORT_WORDS = "is|in|of|to|so|it|we|he|be|by|at|on|as|an|or|if|no|up|me|my|do|us|go|sq"
# Two letters are more often a product of variables than a word, and so are three beside an operator.
_KINDS_OF_WORD = (
    r"[A-Za-z]{4,}",
    r"(?<=\d )(?:[A-Z]+&[A-Z]s?|[A-Za-z]-[a-z]{4,})",  # 5 M&Ms, 5 T-shirts
    r"(?<![\d+*/^-])(?<![+*-] )[A-Za-z]{3}(?![A-Za-z/^(]| [-+*] [A-Za-z]| ?\+)",  # Three letters, and no operator
    r"(?<=\d[/-])[A-Za-z]{3}",  # 5/day, 5-day
    rf"(?<!\d)(?i:{_SHORT_WORDS})(?![A-Z/^_+=])",
    r"(?:(?<=\d)|(?<=\d ))(?:st|nd|rd|th)",  # 2nd
    r"(?<![-+*/=] )(?<![-+*/=\d])[aAI](?= [a-z]{3}|'| \d)",  # a cat, I'm
    r"(?<=dollar )a",  # 5 dollar a day
)
_WORD = re.compile(
    rf"(?<![\\A-Za-z])(?:{'|'.join(_KINDS_OF_WORD)})" r"(?![A-Za-z{])(?:'[a-z]+)?(?:\^\{\d\})?|[\u4e00-\u9fff]+"
)
"""A word of prose, as opposed to variables and commands. Any stretch of Chinese is one too."""
_WORDS_WITHOUT_VOWELS = ("mph", "kph", "kmh", "rpm", "kwh", "lbs", "hrs", "yrs", "kgs", "pts", "tsp", "tbsp", "gym")
_CONDITION = re.compile(
    r"\b(?:for|after|when|where|at|during|[a-z]+ (?:in|over|on|with|from|per|every))(?: the| all| an?)?$"
    r"|\bof the$"
)
"""Words after which a number is a circumstance, and no answer, as in "after 3 days"."""
_OFFERS_ANOTHER = re.compile(r"\b(?:or|if|maybe|perhaps|possibly)\b")
_SUM = re.compile(r"(?:[a-z]{3} ?|(?:[^A-Za-z<>]|\\(?:times|cdot|div|frac))*)= ?(-?[\d./]+(?:\\%)?)")
"""Arithmetic that ends in its result, which is the first group."""
_CHANGES_WHAT_FOLLOWS = re.compile(
    r"(?:\b(?:not|never|cannot|than|except|under|above|below|twice|double|triple|times|plus|minus|negative|divided by"
    r"|(?:half|third|quarter|root|square|cube|reciprocal|inverse|power|multiple|factor|divisor) of)|n't)"
    r"(?: be| equal(?: to)?| exactly)?$",
    re.IGNORECASE,
)
"""Words before a value that make the answer another one, as in "not 42" and "half of 42"."""
_CHANGES_WHAT_PRECEDES = re.compile(
    r"(?:factorial|(?:squared|cubed)(?! units)|halves|thirds|(?:four|fif|six|seven|eigh|nin|ten|hundred|thousand)ths"
    r"|plus|minus|hundred|thousand|[mb]illion|lakh|crore|and (?:an? |one |two )(?:half|third|quarter)"
    r"|and (?:up|above|more)|is (?:wrong|incorrect|not|false))s?\b|[万亿]|.*\b(?:or|maybe|perhaps)\b",
    re.IGNORECASE,
)
"""The same after a value, as in "42 squared" and "42 is wrong"."""
_JOINS = {"and": r" \land ", "out of": "/", "over": "/", "to": r" \to "}
"""The maths for the words between two values. Any other words make a list."""
_OPTION = re.compile(
    r"(?i:(?:option|choice|letter) )?(?:[(\[] ?([A-J]) ?[)\]]|([A-J])(?:[).:]|$|(?= [-—] | \(|,? \d)))"
)
"""The letter of a multiple-choice answer, as in "(B)", "B." and "option B"."""
_OTHER_OPTION = re.compile(
    r"(?:^|[\s,/])\(?([A-J])[).:](?!-)|\b(?:or|option|choice|maybe|also) \(?([A-J])\b|^\W*(?:and )?([A-J])\W*$"
)
_ABOUT_OTHER_OPTIONS = re.compile(r"^ (?i:both|neither) \(?[A-J]\)? (?:and|nor) \(?[A-J]\)?")
"""An option's own text that names others, as in "C) both A and B"."""
_BEFORE_REASON = r"^(.*\d.*), (?:since|because) .*"
"""A sentence with a number, and then the reason for it."""
_HAS_MATHS = r"[\d\\]|\w ?[-+/^=<>] ?\w"
"""A digit, a command, or an operator between two symbols."""
_LOWERCASE_OPTION = r"(?<![^ ])\(?[a-e]\)"
_REMARK_IN_BRACKETS = r"(?<=\S) \((?![^()]*\b(?:or|maybe|perhaps|possibly)\b)[^()\\]*[a-z]{3}[^()]*\)"
"""Words in brackets. They say nothing of the value, unless they offer another."""
_ABBREVIATION = "[A-Z]+s|.+&.+"
"""Such as DVDs and M&Ms."""
_VOWEL = r"[aeiouAEIOU]|y(?:s|$)(?<!xy)"
_BOLD_LABEL = r":$|(?i:answer|step)"
"""Bold text that only introduces something, such as "Step 2" or "Total:"."""
_ENDS_MID_EXPRESSION = r"[\d+*/^-]$|\b(?:or|and)$"
_STARTS_MID_EXPRESSION = r"[^A-Za-z(!]|and \W*\w\b"
_ALGEBRA_AFTER_LETTER = r" ?[-+*/^=<>] ?[A-Z(]\b|[\^_(]"
"""What shows a capital letter to be a variable, as in "A + B" and "A^2"."""
_NAMED_OPTION = r"(?:^| )\(([A-J])\)(?!-)|\b(?i:option|choice) ([A-J])\b|\bis ([A-J])$"
"""An option within a sentence: "(B)", "option B" or "is B"."""
_DENIAL = r"\b(?:(?:can)?not|never|wrong|incorrect|false|except|out|eliminate)\b|n't"
_OPTION_LETTER = r"\b(?:[B-HJ]\b|A\b(?! [a-z]{3}))"
"""A capital letter on its own, other than the words "I" and "A"."""
_ENDS_IN_EQUALS = r"\b(?:is|are|equals)(?: equal to| about| approximately)?$"
_JOINING_WORDS = rf"\bor\b|\b{_DOUBT}$|^(?:(?:, )?and|to|in|over|out of|through|by)$"


class Answer(NamedTuple):
    clause: str
    """All of it, with its words, as plain LaTeX."""
    value: str
    """The maths in the clause. Empty if there is none, or if the words change its meaning, as in "not 42"."""
    units: frozenset[str] = frozenset()
    option: str | None = None
    """The letter of a multiple-choice answer."""


class _Box(NamedTuple):
    """The positions of a box's command, of its content and of its closing brace."""

    start: int
    content: int
    end: int


class _MathSpan(NamedTuple):
    """A stretch of maths in a clause, with the words on either side."""

    before: str
    text: str
    after: str


def stated_answer(text: str, *, whole: bool = False) -> Answer | None:
    """What the last box or marker holds. "The answer is" counts where there is neither, or after a marked sentence."""
    text = re.sub(r"\\boxed (\d+)", r"\\boxed{\1}", text[-_MAX_SEARCHED:])
    text = _JSON_ANSWER.sub(r"\nAnswer: \1\2\n", text)
    box = _last_box(text)
    marked = _last_marked(text, _MARKER_AFTER_BOX if box else _MARKER)
    # Few-shot prompts have the whole working after "A:".
    is_open = not box and (not marked or len(_words(marked[1])) >= 2)
    phrase = _last_marked(text, _PHRASE) if is_open else None
    last = max(filter(None, (box, marked, phrase)), default=None)
    if last is None:
        name = re.search(_MARKED_NAME, text[-300:])
        return read_clause(name[1], whole=whole) if name and _words(name[1]) else None
    end, clause = last
    if alternative := _ALTERNATIVE.match(text[end : end + 200]):
        clause += f" or {alternative[1]}"
    return read_clause(clause, whole=whole)


def bare_answer(text: str) -> Answer | None:
    """The whole text, if it is an answer with no sentence around it."""
    if len(text) > MAX_LENGTH or "\n" in _DISPLAY.sub("", text).strip():
        return None
    answer = read_clause(text)
    words = [word for word in _words(answer.clause) if word[0] not in ("and", "or") and not units_in(word[0])]
    return answer if answer.clause and len(words) <= 1 else None


def implied_answer(text: str) -> Answer:
    """For a text that marks no answer: the bold part of its last sentence with maths, or else that one's last value."""
    if len(text) > MAX_LENGTH:  # Without the first word, which may have been cut.
        text = re.sub(r"\A\S*", "", text[-MAX_LENGTH:])
    whole = read_clause(text)
    if whole.option:  # "B) 12 eV, since ..."
        return whole
    sentences = _SENTENCE_END.split(_on_one_line(text))[::-1]
    # A check that follows the answer ends in a number from the question.
    for sentence in sorted(sentences, key=lambda each: bool(_ASIDE.match(each))):
        if (bold := _bold_answer(sentence)) is not None:
            return bold
        clause = re.sub(_BEFORE_REASON, r"\1", plain_latex(sentence))
        if option := _option_in_prose(clause):
            return Answer(clause, option, option=option)
        spans = [span for span in _math_spans(clause) if re.search(_HAS_MATHS, span.text)]
        spans = _from_result(spans) or _without_conditions(spans)
        if spans:
            first = len(spans) - 1
            while first and _is_joiner(spans[first].before):
                first -= 1
            return _from_spans(whole.clause, spans[first:])
    return Answer(whole.clause, "")


def _last_marked(text: str, markers: re.Pattern[str]) -> tuple[int, str] | None:
    """The clause after the last marker that is followed by an answer, and where it ends."""
    found = list(markers.finditer(text))[-_MARKERS_TRIED:]
    for index, marker in reversed(list(enumerate(found))):
        rest = text[marker.end() : marker.end() + MAX_LENGTH + 100]
        if marker[0] == "####" and _HEADING.match(rest):  # Markdown
            continue
        start = len(rest) - len(re.sub(_LEADING_SPACE, "", rest))
        rest = _on_one_line(rest[start:])
        end = _CLAUSE_END.search(rest, 2 if re.match(r"[A-J]\. ", rest) else 0)  # "B. 12 eV" is one clause.
        clause = rest[: end.start() if end else None]
        is_prose = len(_words(clause)) >= 3 and not re.search(_LOOKS_LIKE_ANSWER, clause)
        if clause.strip("*: \r") and not is_prose:
            guesses = [*_guess_before(text, found[: index + 1]), re.sub(_EXCLAMATION, "", clause)]
            return marker.end() + start + len(clause), ", ".join(dict.fromkeys(guesses))
    return None


def _guess_before(text: str, markers: list[re.Match[str]]) -> list[str]:
    """The 41 of "Answer: 41 Answer: 42". With nothing between them, the second does not correct the first."""
    if len(markers) < 2 or markers[-2][0] != markers[-1][0]:
        return []
    between = text[markers[-2].end() : markers[-1].start()].replace("</answer>", "").strip(" \n*.,")
    return [between] if re.fullmatch(_LONE_GUESS, between) else []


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


def _boxes(text: str) -> list[_Box]:
    """The outermost boxes that are closed, found in one pass."""
    boxes: list[_Box] = []
    opened: list[re.Match[str]] = []
    for brace in _BRACE.finditer(text):
        if brace[1] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened:
            opening = opened.pop()
            if not opening[1]:  # It closes an ordinary group.
                continue
            while boxes and boxes[-1].start > opening.start():
                boxes.pop()
            boxes.append(_Box(opening.start(), opening.end(), brace.start()))
    return boxes


def _stand_together(gap: str) -> bool:
    gap = re.sub(_DELIMITER_OR_SPACE, " ", gap)
    return len(gap) <= 80 and _BETWEEN_GUESSES.fullmatch(re.sub(" +", " ", gap)) is not None


def read_clause(text: str, *, whole: bool = False) -> Answer:
    """The answer in a clause. With `whole`, as for a target, no part of its maths is taken for a mere remark."""
    if len(text) > MAX_LENGTH:
        return Answer("", "")
    if not whole and (bold := _bold_answer(text)) is not None:
        return bold
    clause = plain_latex(text)
    if clause.lower() in NUMBER_WORDS:
        return Answer(clause, str(NUMBER_WORDS[clause.lower()]))
    if re.match(r"\(?[a-e]\) \w", clause):
        clause = re.sub(_LOWERCASE_OPTION, lambda letter: letter[0].upper(), clause)
    option = _option(clause)
    rest = clause[option.end() :].lstrip(" :.") if option else clause
    letter = (option[1] or option[2]) if option else None
    rest = re.sub(_REMARK_IN_BRACKETS, "", rest)
    spans = _math_spans(rest)
    if not whole:
        result = _from_result(spans) if len(spans) > 1 else []
        spans = _without_subject(result or _without_conditions(spans))
    if not spans:
        return Answer(clause, letter or "", option=letter)
    return _from_spans(clause, spans)._replace(option=letter)


def _words(text: str) -> list[re.Match[str]]:
    return [word for word in _WORD.finditer(text) if not _is_product(word[0])]


def _is_product(letters: str) -> bool:
    """Whether three or more letters are variables, as in mgh and abcd."""
    if len(letters) < 3 or not letters.isascii() or letters.lower() in _WORDS_WITHOUT_VOWELS:
        return False
    if re.fullmatch(_ABBREVIATION, letters):
        return False
    return letters in string.ascii_lowercase or not re.search(_VOWEL, letters)


def _bold_answer(sentence: str) -> Answer | None:
    """The one bold part of a sentence, unless the words around it deny it or offer another."""
    parts = [part for part in _BOLD.finditer(sentence) if not re.search(_BOLD_LABEL, part[1])]
    if len(parts) != 1:
        return None
    before = plain_latex(sentence[: parts[0].start()])
    after = plain_latex(sentence[parts[0].end() :])
    is_part_of_more = re.search(_ENDS_MID_EXPRESSION, before) or re.match(_STARTS_MID_EXPRESSION, after)
    if is_part_of_more or _CHANGES_WHAT_FOLLOWS.search(before) or _CHANGES_WHAT_PRECEDES.match(after):
        return None
    if not _WORD.match(after.lstrip("(")) and after.strip("!"):  # "**2** pi"
        return None
    answer = read_clause(parts[0][1])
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
    is_algebra = re.match(_ALGEBRA_AFTER_LETTER, clause[option.end() :])
    return option if others <= {option[1] or option[2]} and not is_algebra else None


def _option_in_prose(clause: str) -> str | None:
    named = re.search(_NAMED_OPTION, clause)
    is_denied = re.search(_DENIAL, clause)
    is_alone = len(set(re.findall(_OPTION_LETTER, clause))) <= 1
    return named[named.lastindex or 0] if named and is_alone and not is_denied else None


def _math_spans(clause: str) -> list[_MathSpan]:
    """Splits a clause at its words. Those inside braces, as in x_{max}, belong to the maths."""
    cuts = [
        word.span()
        for word in _words(clause)
        if clause.count("{", 0, word.start()) <= clause.count("}", 0, word.start())
    ]
    bounds: list[tuple[int, int]] = []
    for (_, start), (end, _) in zip([(0, 0), *cuts], [*cuts, (len(clause), 0)], strict=True):
        piece = clause[start:end]
        trimmed = piece.lstrip(" ,;:)/" if start else " ")
        text = trimmed.rstrip(" ,;:.?(/-" if end < len(clause) else " ?")
        if re.search(r"[\w\\]", text):
            bounds.append((end - len(trimmed), end - len(trimmed) + len(text)))
    edges = [0, *(edge for pair in bounds for edge in pair), len(clause)]
    # Words and maths alternate, with words (which may be empty) at both ends.
    pieces = [clause[start:end].strip() for start, end in pairwise(edges)]
    return [_MathSpan(*pieces[index : index + 3]) for index in range(0, len(pieces) - 1, 2)]


def _without_conditions(spans: list[_MathSpan]) -> list[_MathSpan]:
    """Drops the 3 of "42 eggs in 3 days"."""
    kept = spans[:1]
    is_condition = False
    for span in spans[1:]:
        goes_on = is_condition and re.search(r"\b(?:to|and)$", span.before)
        is_duration = span.before in ("in", "over") and units_in(span.after)  # "Over 12 months", but not "1 over 12"
        is_condition = bool(goes_on or is_duration or _CONDITION.search(span.before))
        if _OFFERS_ANOTHER.search(span.before):
            is_condition = False
        if not is_condition:
            kept.append(span)
    return kept


def _from_result(spans: list[_MathSpan]) -> list[_MathSpan]:
    """What is left from the 7 of "3 cats + 4 cats = 7 cats" onwards. Empty if the words hold no such sum."""
    for index in reversed(range(len(spans))):
        span = spans[index]
        if _OFFERS_ANOTHER.search(span.before):
            break
        if result := _SUM.fullmatch(span.text):
            return _without_conditions([_MathSpan("", result[1], span.after), *spans[index + 1 :]])
    return []


def _without_subject(spans: list[_MathSpan]) -> list[_MathSpan]:
    """Drops all that comes before the 7 in "the sum of 3 and 4 is 7"."""
    for index in range(len(spans) - 1, 0, -1):
        span = spans[index]
        if span.text.startswith("=") or re.search(_ENDS_IN_EQUALS, span.before):
            has_rivals = any(_OFFERS_ANOTHER.search(each.before) for each in spans[: index + 1])
            is_repeated = any(re.search(r"\b(?:is|are)$", each.before) for each in spans[:index])
            return spans if has_rivals or is_repeated else spans[index:]
    return spans


def _is_joiner(words: str) -> bool:
    """Whether the words make one answer of the values around them: "41 or 42", "1 in 5", "2 hours 30 minutes"."""
    is_unit = re.fullmatch(r"\w+(?: and)?", words) and units_in(words)
    return bool(is_unit or re.search(_JOINING_WORDS, words))


def _from_spans(clause: str, spans: list[_MathSpan]) -> Answer:
    """Joins the spans into one value, with their units."""
    is_changed = any(_CHANGES_WHAT_FOLLOWS.search(span.before) for span in spans)
    if is_changed or _CHANGES_WHAT_PRECEDES.match(spans[-1].after):
        return Answer(clause, "")
    value = spans[0].text.removeprefix("=").removeprefix(r"\approx").strip()
    for span in spans[1:]:
        value += _JOINS.get(span.before, ", ") + span.text
    return Answer(clause, value, frozenset().union(*(units_in(span.after) for span in spans)))
