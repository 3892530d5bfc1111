"""The actions of environments with a screen. A reply is read into numbers, known words and text, and never run."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rollwright import SettingsError

SCALE = 1000
"""Points run from 0 to this along each side, so they stay right however a model's processor resizes the image."""
MAX_CHARACTERS = 1000

_LINE = re.compile(r"(?:action:\s*)?([a-z]+)(?::\s*|\s+|(?=\()|$)(.*)", re.IGNORECASE)
_NUMBER = re.compile(r"[0-9]{1,4}(\.[0-9]+)?")


@dataclass(frozen=True)
class Action:
    name: str
    numbers: tuple[float, ...] = ()
    text: str = ""


@dataclass(frozen=True)
class Verb:
    """It takes `points`, or one of `words`, or else text."""

    meaning: str
    points: int = 0
    words: tuple[str, ...] = ()
    text_is_optional: bool = False

    def usage(self) -> str:
        return " ".join(["X Y"] * self.points) or "|".join(self.words) or "TEXT"


COMMON_VERBS = {
    "click": Verb("click at this point", points=1),
    "type": Verb("type into the field that was clicked"),
    "scroll": Verb("scroll by half a screen", words=("up", "down")),
    "answer": Verb("finish, with your answer if the task asks for one", text_is_optional=True),
}


def rules_of(verbs: Mapping[str, Verb]) -> str:
    return "\n".join(
        [
            "You see a screen. End each reply with one action, on a line of its own:",
            *(f"{name} {verb.usage()} - {verb.meaning}" for name, verb in verbs.items()),
            f"X runs from 0 at the left to {SCALE} at the right, and Y from 0 at the top to {SCALE} at the bottom.",
        ]
    )


def read_action(reply: str, verbs: Mapping[str, Verb]) -> Action | None:
    """The action on the reply's last line, if there is one. A code fence does not count as a line."""
    lines = [line.strip() for line in reply.splitlines() if line.strip("` \t")]
    found = _LINE.fullmatch(lines[-1]) if lines else None
    if not found or (name := found[1].lower()) not in verbs or len(rest := found[2]) > MAX_CHARACTERS:
        return None
    verb = verbs[name]
    if verb.points:
        pieces = re.sub(r"[(),]", " ", rest).split()
        if len(pieces) != 2 * verb.points or not all(_NUMBER.fullmatch(x) and float(x) <= SCALE for x in pieces):
            return None
        return Action(name, tuple(map(float, pieces)))
    if verb.words:
        return Action(name, text=rest.lower()) if rest.lower() in verb.words else None
    return Action(name, text=rest) if rest or verb.text_is_optional else None


def checked_choices(choices: Sequence[str] | None, verbs: Mapping[str, Verb]) -> list[str] | None:
    if choices is None:
        return None
    if isinstance(choices, str) or not isinstance(choices, Sequence) or not choices:
        raise SettingsError(f'`actions` must be a list of actions such as "click 500 500", not {choices!r:.80}.')
    for choice in choices:
        if not isinstance(choice, str) or read_action(choice, verbs) is None:
            usages = ", ".join(f"{name} {verb.usage()}" for name, verb in verbs.items())
            raise SettingsError(f"{choice!r:.80} in `actions` is not an action. The actions are: {usages}.")
    return list(choices)
