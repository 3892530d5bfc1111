"""Finds the answer that most of a task's episodes give, whatever their case, punctuation and reasoning.

Two episodes give the same answer if they also did the same before their last reply. Otherwise every agent that signs
off with "Done" would seem to. But an answer that is a label in the task's data counts whatever led to it.
"""

import json
import re
import zlib
from collections import Counter, defaultdict
from collections.abc import Sequence
from contextlib import suppress
from itertools import groupby
from typing import NamedTuple

from rollwright.types.episode import Episode, Example, episode_completed
from rollwright.types.observation import AnswerGroup, CommonAnswer
from rollwright.types.tokens import id_array
from rollwright.types.turn import Turn

_MAX_GROUPS = 128
"""Of one step. More would show nothing new."""
_FIRST_GROUPS = 8
"""The rest of a step is read only if these have a common answer, which spares a healthy run the time."""
_MAX_LETTERS = 300
"""How far from its end a reply is searched for its final answer. Longer replies are compared letter by letter."""
_MAX_LABEL_LETTERS = 40
_MAX_LABELS = 1024

_MARKED_ANSWER = re.compile(
    r"\\boxed\{(?P<boxed>(?:[^{}]|\{[^{}]*\})*)\}|<answer>(?P<tagged>[^<]*)</answer>"
    r"|(?:####|\banswer(?: is\b:?|\**:))(?P<stated>[^\n]+)\Z",
    re.IGNORECASE,
)
# Signs and operators stay, since -5 is not 5.
_WORD = re.compile(r"-?\d+(?:[.,/]\d+)*|\w+|[+<>=^/]")
_CLAUSE_END = re.compile(r"[.,;:!?]\s|\n")


class _Answer(NamedTuple):
    key: int
    text: str
    reward: float


class Answers:
    """Those of one task's groups since the last step."""

    def __init__(self) -> None:
        self._groups: list[tuple[int, list[_Answer]]] = []
        self._is_varied = False
        self._values: defaultdict[str, set[str]] = defaultdict(set)
        """The short values that each field of the examples has had."""
        self._labels: set[str] = set()
        """Those of the fields that vary."""

    def add(self, group: Sequence[Episode]) -> None:
        if self._is_varied or len(self._groups) == _MAX_GROUPS:
            return
        if episodes := list(filter(episode_completed, group)):
            self._learn_labels(episodes[0].example)
            self._groups.append((_prompt_checksum(episodes[0]), list(map(self._answer_of, episodes))))
            self._is_varied = len(self._groups) == _FIRST_GROUPS and _majority(self._groups) is None

    def take(self) -> CommonAnswer | None:
        """None unless most episodes gave one answer."""
        groups, self._groups, self._is_varied = self._groups, [], False
        if (key := _majority(groups)) is None:
            return None
        texts = Counter(answer.text for _, group in groups for answer in group if answer.key == key)
        [(text, _)] = texts.most_common(1)
        rows = []
        for prompt, group in groups:
            same = [answer.reward for answer in group if answer.key == key]
            others = [answer.reward for answer in group if answer.key != key]
            rows.append(AnswerGroup(prompt, len(same), max(same, default=None), others))
        return CommonAnswer(text, key, rows)

    def _learn_labels(self, example: Example) -> None:
        for field, value in example.items():
            is_short = len(value) <= _MAX_LABEL_LETTERS if isinstance(value, str) else _is_small_number(value)
            if not is_short or len(values := self._values[field]) >= _MAX_LABELS:
                continue
            values.add(label := _normal(str(value)))
            if len(values) > 1:
                self._labels |= values if len(values) == 2 else {label}

    def _answer_of(self, episode: Episode) -> _Answer:
        *work, last = (turn for turn in episode.turns if turn.train)
        reward = float(episode.reward or 0)
        if last.tool_calls:
            text, candidates = _call_text(last), _arguments(last)
        elif last.finish_reason == "length" and not last.text.strip():
            # It was cut off while it reasoned. That is no answer, and so is like no other.
            return _Answer(_checksum(episode.id), "", reward)
        elif marked := _marked_answer(last.text):
            text, candidates = marked, [marked]
        else:
            text, candidates = last.text, [last.text, *_outer_clauses(last.text)]
        for candidate in candidates:
            if (label := _normal(candidate)) and label in self._labels:
                return _Answer(_checksum(label), candidate.strip(), reward)
        # A reply that is repeated counts once, so that an agent that always does one thing is found too.
        actions = [_call_text(turn) if turn.tool_calls else turn.text for turn in work]
        actions = [action for action, _ in groupby([*actions, text])]
        return _Answer(_checksum(*actions[:-1], _normal(text)), text.strip(), reward)


def _majority(groups: Sequence[tuple[int, list[_Answer]]]) -> int | None:
    """The key of the answer that more than half of the episodes gave."""
    keys = Counter(answer.key for _, group in groups for answer in group)
    return next((key for key, count in keys.most_common(1) if 2 * count > keys.total()), None)


def _is_small_number(value: object) -> bool:
    return isinstance(value, int | float) and abs(value) < 10**_MAX_LABEL_LETTERS


def _marked_answer(text: str) -> str | None:
    marks = list(_MARKED_ANSWER.finditer(text.rstrip()[-_MAX_LETTERS:]))
    return marks[-1][marks[-1].lastindex or 0] if marks else None


def _outer_clauses(text: str) -> list[str]:
    """As in "..., so: yes." and in "Yes, because ...". A number at the start only begins a list.

    One at the end comes second, since "Yes, 12" may be an explanation that was cut off.
    """
    text = text.strip()
    first, last = _CLAUSE_END.split(text[:_MAX_LETTERS], maxsplit=1)[0], _CLAUSE_END.split(text[-_MAX_LETTERS:])[-1]
    if not any(map(str.isalpha, first)):
        return [last]
    return [last, first] if any(map(str.isalpha, last)) else [first, last]


def _call_text(turn: Turn) -> str:
    return " ".join(f"{call['function']['name']}({call['function']['arguments']})" for call in turn.tool_calls)


def _arguments(turn: Turn) -> list[str]:
    """The one argument of a call such as submit(answer="yes")."""
    with suppress(ValueError, AttributeError, RecursionError):
        [call] = turn.tool_calls
        [value] = json.loads(call["function"]["arguments"]).values()
        return [str(value)]
    return []


def _normal(text: str) -> str:
    words = _WORD.findall(text) if len(text) <= _MAX_LETTERS else ()
    return (" ".join(words) or text.strip()).casefold()


def _checksum(*texts: str) -> int:
    return zlib.crc32("\0".join(texts).encode(errors="replace"))


def _prompt_checksum(episode: Episode) -> int:
    """Of the first prompt. A model that is asked the same cannot be blamed for answering the same."""
    turn = next(turn for turn in episode.turns if turn.train)
    checksum = _checksum(*(image.digest for image in turn.images))
    for piece in turn.prompt.pieces():
        checksum = zlib.crc32(id_array(piece), checksum)
    return checksum
