"""What the adapters share: the conversation and the loop for one player, seeds, and the checks of their arguments.

`Dialogue.play` is for agents that are plain functions: each episode has its own thread, and a call that blocks holds up
no other episode. The checks run when an adapter is called, in the user's process and before a model is loaded.
"""

import difflib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from rollwright import Policy, SettingsError
from rollwright.envs.global_state import borrowed_generators
from rollwright.utils.checks import check_count, check_switch, check_system

if TYPE_CHECKING:
    from PIL.Image import Image


Agent = Callable[[Policy, dict[str, Any]], None]

_DROPPED_IMAGE = "(image no longer shown)"


@dataclass(frozen=True)
class View:
    """What the model is shown in one turn. `caption` describes the image and can be switched off; `text` cannot."""

    text: str = ""
    image: "Image | list[Image] | None" = None
    caption: str = ""


@dataclass(frozen=True)
class Outcome:
    """What an action led to. It has no room for an environment's `info`, which may hold the answer."""

    view: str | View
    reward: float
    done: bool


# Failing the episode instead would hide such replies from training, and from a score.
INVALID_ACTION_TEXT = "That is not a valid action."
INVALID_ACTION = Outcome(INVALID_ACTION_TEXT, 0.0, False)


@dataclass(frozen=True, kw_only=True)
class Dialogue:
    """An adapter's checked options. `rules` is a switch for the environment's own rules, or text to show instead."""

    system: str | None
    history: int | None
    max_turns: int
    choices: Sequence[str] | None = None
    captions: bool = True
    rules: bool | str = True
    keep_images: int | None = None

    def __post_init__(self) -> None:
        check_system(self.system)
        check_count("max_turns", self.max_turns)
        if self.history is not None:
            check_count("history", self.history, least=0)
        check_switch("captions", self.captions)
        if not isinstance(self.rules, bool | str):
            raise SettingsError(f"`rules` must be True, False or your own text, but it is {self.rules!r:.80}.")
        if self.keep_images is not None:
            check_count("keep_images", self.keep_images)

    def play(
        self, policy: Policy, view: str | View, step: Callable[[str], Outcome], rules: str = "", goal: str = ""
    ) -> None:
        """Runs one episode from the first `view`. `step` takes the text of a reply."""
        conversation = _Conversation(self, rules=rules, goal=goal)
        shown = view
        for _ in range(self.max_turns):
            reply = policy.chat(conversation.show(shown), choices=self.choices)
            outcome = step(reply.text)
            reply.reward(outcome.reward)
            policy.notes["done"] = outcome.done
            if outcome.done:
                return
            conversation.record(reply.message)
            if outcome != INVALID_ACTION:
                shown = view = outcome.view
            elif isinstance(view, View):  # The earlier copy of the image may be dropped.
                shown = replace(view, text=join(view.text, INVALID_ACTION_TEXT))
            else:
                shown = outcome.view


class _Conversation:
    """One episode's history. Call `show` and `record` in turn.

    The environment's `rules` and the episode's `goal` open the first message, however much of the history has been
    dropped. Only the rules can be switched off.
    """

    def __init__(self, dialogue: Dialogue, *, rules: str = "", goal: str = "") -> None:
        self._dialogue = dialogue
        if dialogue.rules is not True:
            rules = dialogue.rules or ""
        self._opening = join(rules, goal)
        self._views: list[View] = []
        self._replies: list[dict[str, Any]] = []

    def show(self, view: str | View) -> list[dict[str, Any]]:
        """Adds what the model sees next, and gives the messages for `policy.chat`."""
        self._views.append(View(view) if isinstance(view, str) else view)
        self._trim_history()
        messages = [*system_messages(self._dialogue.system), self._message(self._views[0], self._opening)]
        for reply, later in zip(self._replies, self._views[1:], strict=True):
            messages += [reply, self._message(later)]
        return messages

    def record(self, message: dict[str, Any]) -> None:
        """Adds the model's answer to the last view: a reply's `message`."""
        self._replies.append(message)

    def _trim_history(self) -> None:
        history, keep_images = self._dialogue.history, self._dialogue.keep_images
        if history is not None and len(self._replies) > history:
            del self._views[0], self._replies[0]
        if keep_images is not None:
            with_images = [index for index, view in enumerate(self._views) if view.image is not None]
            for index in with_images[:-keep_images]:
                view = self._views[index]
                self._views[index] = View(join(_DROPPED_IMAGE, self._text(view)))

    def _text(self, view: View) -> str:
        return join(view.caption if self._dialogue.captions else "", view.text)

    def _message(self, view: View, opening: str = "") -> dict[str, Any]:
        if view.image is None:
            return {"role": "user", "content": join(opening, self._text(view))}
        images = view.image if isinstance(view.image, list) else [view.image]
        parts = [*_text_parts(opening), *({"type": "image", "image": image} for image in images)]
        parts += _text_parts(self._text(view))
        return {"role": "user", "content": parts}


def _text_parts(text: str) -> list[dict[str, Any]]:
    return [{"type": "text", "text": text}] if text else []


def system_messages(system: str | None) -> list[dict[str, Any]]:
    return [] if system is None else [{"role": "system", "content": system}]


def join(*texts: str) -> str:
    return "\n".join(text for text in texts if text)


def as_view(text: object) -> str:
    if not isinstance(text, str):
        raise TypeError(f"The model's view must be a string, but it is {text!r:.80}. Make `view` give text.")
    return text


def checked_options(env: str | Callable[..., Any], options: Mapping[str, Any] | None) -> dict[str, Any]:
    """Checks that `env` is a name or a factory, and returns the keyword arguments that go with a name."""
    if not isinstance(env, str) and not callable(env):
        raise SettingsError(
            f"Each episode needs an environment of its own, so give its name or a function that makes one, not "
            f"{env!r:.80}."
        )
    if options and not isinstance(env, str):
        raise SettingsError("`options` go with an environment's name. Let your function pass them itself.")
    return dict(options or {})


def copy_options(options: Any) -> Any:
    """A copy for one episode, since an environment may change a list or an array that it is given, such as its map."""
    import numpy as np

    if type(options) is dict:
        return {key: copy_options(value) for key, value in options.items()}
    if type(options) in (list, tuple, set):
        return type(options)(map(copy_options, options))
    return options.copy() if type(options) is np.ndarray else options


def check_known(library: str, name: str, known: Iterable[str]) -> None:
    names = list(known)
    if name not in names:
        close = difflib.get_close_matches(name, names, n=3, cutoff=0.5)
        hint = f"Did you mean {' or '.join(map(repr, close))}?" if close else f"See {library}'s list of names."
        raise SettingsError(f"{library} has nothing named {name!r}. {hint}")


@contextmanager
def checking_setup(library: str, env: object) -> Iterator[None]:
    """For making a sample environment. Reports any error as a mistake in the adapter's arguments."""
    try:
        with borrowed_generators(0):
            yield
    except SettingsError:
        raise
    except Exception as error:
        raise SettingsError(
            f"{library} could not set up {getattr(env, '__name__', env)!r}. Check its name and its options. "
            f"{type(error).__name__}: {error}"
        ) from error


def action_names(actions: Any) -> list[str] | None:
    """The names, if `actions` is a list of them."""
    if actions is None or callable(actions):
        return None
    names = list(actions) if isinstance(actions, Sequence) and not isinstance(actions, str) else []
    if not names or not all(isinstance(name, str) and name for name in names) or len(set(names)) < len(names):
        raise SettingsError(f"`actions` must be a list of different names or a function, but it is {actions!r:.80}.")
    return names


def seeds(seed: int) -> dict[str, Any]:
    """The `data` or `eval_data` of an environment that makes its own instances: each example is a seed."""
    return {"seed": seed}


def instance_seed(policy: Policy, example: dict[str, Any]) -> int:
    """The seed of the environment's instance, which is the same for all episodes of a group."""
    seed = example.get("seed")
    if seed is None:
        return policy.info.group_seed
    # Through text, because that is what a CSV file holds.
    if not str(seed).isdecimal() or int(seed) >= 2**32:
        raise ValueError(f'example["seed"] must be a whole number from 0 to 2**32 - 1, not {seed!r:.80}.')
    return int(seed)
