"""The rewards for maths answers: against a target (a "gold" answer), or against the rest of the group.

`math_answer` finds the answer in a text, with `math_notation`. Numbers, options and words are compared here. Other
maths goes to `math_compare`, which `math_process` runs under a time limit.
"""

import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal

from rollwright.rewards.math_answer import Answer, bare_answer, implied_answer, read_clause, stated_answer
from rollwright.rewards.math_notation import MAX_LENGTH, abbreviated, split_unit
from rollwright.rewards.math_process import first_equal
from rollwright.rewards.text import BadTarget, accepted, target_of
from rollwright.types.episode import Episode

_NUMBER = re.compile(r"[-+]?[0-9]+(?:\.[0-9]+)?")
_VARIABLE = re.compile(r"(?<![\\A-Za-z])[A-Za-z]|\\Omega")
"""A letter that is not part of a command's name."""
# As maths, a time would be a ratio, and a word a product that equals its anagrams.
_TIME = re.compile(r"\d{1,2}:[0-5]\d(?::[0-5]\d)?")
_WORD = re.compile(r"[^\W\d_]{3,}|[A-Z]{2}")
_SEVERAL_OPTIONS = "[A-J]{2,}"
"""A target such as "ACD"."""
_SPACE_OUTSIDE_NUMBERS = r"(?<!\d) | (?!\d)"


def math(episode: Episode) -> float:
    """1 if the reply's final answer equals the example's `target`, as `math_match` judges it."""
    golds = _golds(target_of(episode.example))
    # The last number of a reply that was cut off is a step of its working.
    return float(_matches(episode.answer, golds, in_prose=not _is_cut_off(episode)))


def math_match(text: str, target: object) -> bool:
    """Whether the final answer in `text` equals `target`: a number, LaTeX, a worked solution or a list of alternatives.

    The answer is the last one in `\\boxed{}` or after a marker such as `####`, or else the last value.
    """
    if not isinstance(text, str):
        raise TypeError(f"`math_match` takes the model's text first, as a string, but got a {type(text).__name__}.")
    return _matches(text, _golds(target), in_prose=True)


def _is_cut_off(episode: Episode) -> bool:
    return next((turn.finish_reason == "length" for turn in reversed(episode.turns) if turn.train), False)


def _golds(target: object) -> list[Answer]:
    """Each accepted answer of a target, parsed."""
    golds = []
    for text in accepted(target):
        closed = text + "}" * (text.count("{") - text.count("}"))  # A scraped box may have lost its end.
        gold = stated_answer(closed, whole=True) or read_clause(text, whole=True)
        if not gold.clause:
            raise BadTarget(
                f"The target is {text[:60]!r}, in which no answer can be found. Give the answer alone, in at most "
                f"{MAX_LENGTH:,} characters, or mark it with \\boxed{{}} or ####."
            )
        golds.append(gold)
    return golds


def _matches(text: str, golds: list[Answer], in_prose: bool) -> bool:
    """With `in_prose`, a text that marks no answer counts as its last value."""
    answer = stated_answer(text) or bare_answer(text) or (implied_answer(text) if in_prose else None)
    if answer is None:
        return False
    if not answer.units and not any(_VARIABLE.search(gold.value) for gold in golds):
        value, units = split_unit(answer.value)
        answer = answer._replace(value=value, units=units)
    try:
        return _find_equal(answer, golds) is not None
    except TimeoutError:
        return False


def _find_equal(answer: Answer, golds: Sequence[Answer]) -> Answer | None:
    """One of `golds` that the answer equals. Raises TimeoutError if the answer takes too long to work out."""
    undecided = []
    for gold in golds:
        verdict = _plainly_equal(answer, gold)
        if verdict:
            return gold
        if verdict is None:
            undecided.append(gold)
    # With nothing to compare it to, an answer is still worked out: a vote must learn which answers are the slow ones.
    is_trivial = not answer.value or answer.option or _NUMBER.fullmatch(answer.value)
    if not undecided and (golds or is_trivial):
        return None
    index = first_equal(answer.value, [gold.value for gold in undecided])
    return None if index is None else undecided[index]


def _plainly_equal(answer: Answer, gold: Answer) -> bool | None:
    """None if it takes algebra to tell."""
    if _spelling(answer.clause) == _spelling(gold.clause):
        return True
    if gold.option and (answer.option or gold.value == gold.option):
        return gold.option == (answer.option or answer.value.strip("()").upper())
    if not gold.value:
        return _as_words(gold.clause) in (_as_words(answer.clause), answer.value.casefold() or None)
    if not answer.value or not (answer.units <= gold.units or gold.units <= answer.units):
        return False
    if answer.value == gold.value:
        return True
    if _NUMBER.fullmatch(answer.value) and _NUMBER.fullmatch(gold.value):
        return Decimal(answer.value) == Decimal(gold.value)
    if _TIME.fullmatch(answer.value) and _TIME.fullmatch(gold.value):
        return answer.value.lstrip("0") == gold.value.lstrip("0")
    if re.fullmatch(_SEVERAL_OPTIONS, gold.value) and "," in answer.value:
        return re.split(", ?", answer.value) == list(gold.value)
    if _WORD.fullmatch(answer.value) and _WORD.fullmatch(gold.value):
        return answer.value.casefold() == gold.value.casefold()
    return None


def _spelling(clause: str) -> str:
    """The clause with units as symbols, and no spaces. The m of "2 m" may be a variable after all, as in 2m."""
    return re.sub(_SPACE_OUTSIDE_NUMBERS, "", abbreviated(clause))


def _as_words(clause: str) -> str:
    return clause.casefold().rstrip("!").removeprefix("the ")


def majority_vote(episodes: Sequence[Episode]) -> list[float]:
    """1 for the group's commonest final answer, and 0 for others. Only an evaluation reads a `target`, with `math`.

    Equivalent answers vote together. All that tie for the lead get 1, but it takes two votes to lead. A reply with no
    final answer has no vote.
    """
    # A training episode has no step yet when it is scored.
    if episodes and episodes[0].step is not None and episodes[0].example.get("target") is not None:
        return [math(episode) for episode in episodes]
    answers = [_explicit_answer(episode) for episode in episodes]
    # Equivalence is not transitive (0.25, 25% and 25), so a fixed order keeps the result free of the episodes' own.
    spellings = Counter(sorted(filter(None, answers), key=lambda answer: answer.clause))
    representatives: dict[Answer | None, Answer] = {}
    for answer, _ in spellings.most_common():
        with suppress(TimeoutError):  # An answer that is too slow to work out has no vote.
            representatives[answer] = _find_equal(answer, list(dict.fromkeys(representatives.values()))) or answer
    votes = Counter(representatives[answer] for answer in answers if answer in representatives)
    winning = max([2, *votes.values()])
    return [float(answer in representatives and votes[representatives[answer]] == winning) for answer in answers]


def final_answer(episode: Episode) -> str | None:
    """What the last reply marks as its answer, or the whole of a reply that is no more than an answer."""
    answer = _explicit_answer(episode)
    return None if answer is None else answer.option or answer.value or answer.clause


def _explicit_answer(episode: Episode) -> Answer | None:
    answer = stated_answer(episode.answer)
    if answer is None and not _is_cut_off(episode):
        answer = bare_answer(episode.answer)
    return answer if answer and any(character.isalnum() for character in answer.clause) else None
