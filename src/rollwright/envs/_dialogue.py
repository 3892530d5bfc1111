"""The loop that all environments with one player share.

Agents here are plain functions, so each episode has its own thread, and a call that blocks holds up no other episode.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from rollwright import Policy
from rollwright.envs._checks import check_count, check_system

Agent = Callable[[Policy, dict[str, Any]], None]


@dataclass(frozen=True)
class Outcome:
    """What an action led to. It has no room for an environment's `info`, which may hold the answer."""

    view: str
    reward: float
    done: bool


# Failing the episode instead would hide such replies from training, and from a score.
INVALID_ACTION = Outcome("That is not a valid action.", 0.0, False)


@dataclass(frozen=True, kw_only=True)
class Dialogue:
    system: str | None
    history: int | None
    max_turns: int
    choices: Sequence[str] | None = None

    def __post_init__(self) -> None:
        check_system(self.system)
        check_count("max_turns", self.max_turns, 1)
        if self.history is not None:
            check_count("history", self.history, 0)

    def play(self, policy: Policy, view: str, step: Callable[[str], Outcome], rules: str = "") -> None:
        """`rules` open the first message, however much of the history has been dropped."""
        past: list[dict[str, Any]] = []
        for _ in range(self.max_turns):
            if self.history is not None:
                past = past[max(0, len(past) - 2 * self.history) :]
            past.append({"role": "user", "content": view})
            first = {"role": "user", "content": join(rules, past[0]["content"])}
            reply = policy.chat([*system_messages(self.system), first, *past[1:]], choices=self.choices)
            outcome = step(reply.text)
            reply.reward(outcome.reward)
            policy.notes["done"] = outcome.done
            if outcome.done:
                return
            past.append(reply.message)
            view = outcome.view


def system_messages(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def join(*texts: str) -> str:
    return "\n".join(text for text in texts if text)


def as_view(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"The model's view must be a string, but it is {text!r:.80}. Make `view` give text.")
    return text
