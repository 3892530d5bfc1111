"""A turn, which holds only what is new since an earlier one, and the form in which it is written down or sent."""

from collections.abc import Callable, Sequence
from copy import copy
from functools import lru_cache
from typing import Any, Generic, Literal, TypeVar

from msgspec import Struct
from msgspec.structs import asdict

from rollwright.types.images import PlacedImage
from rollwright.types.tokens import COLUMNS, Column, Tokens, Top, TreePath, common_length, id_array
from rollwright.types.values import plain

T = TypeVar("T")

Message = dict[str, Any]
FinishReason = Literal["stop", "length", "tool_calls"]

MAIN_MODEL = "model"
"""The name of the model that the setting `model` gives."""

_PUBLIC_FIELDS = (
    "parent",
    "messages",
    "prefix",
    "text",
    "reasoning",
    "tool_calls",
    "finish_reason",
    "prompt_ids",
    "images",
    "token_ids",
    "logprobs",
    "versions",
    "top_logprobs",
    "kept_ids",
    "temperature",
    "choice_ids",
    "train",
    "reward",
    "player",
    "info",
    "advantage",
)
_OWN_FIELDS = tuple(name for name in _PUBLIC_FIELDS if name not in ("messages", "prompt_ids", "images", *COLUMNS))
"""Those that owe nothing to a tree or a column."""


UNWRITTEN = "\x01"
"""A character that no grammar allows: the tokens that hold it are left out of the matcher's vocabulary."""


class Grammar(Struct, frozen=True):
    """The replies that a `response_format` or a `tool_choice` allows, each with its end token."""

    source: str
    """In llguidance's Lark syntax."""
    reserved: tuple[int, ...] = ()
    """Tokens that are markup, although the tokenizer does not call them special. They never count as text."""
    given: tuple[int, ...] = ()
    """The ids of the reply's prefix, which the grammar reads before the first sampled token."""


MAX_KEPT = 1024
"""The most ids that `top_p` and `min_p` keep where the set is recorded. A flat distribution would fill the disk."""


class TokenFilter(Struct, frozen=True, kw_only=True):
    """Which tokens a sampler may draw. After the temperature, each rule narrows what the one before has left."""

    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0

    def if_active(self) -> "TokenFilter | None":
        """None if it keeps every token."""
        return self if self.given() else None

    def given(self) -> dict[str, float]:
        """The rules that drop tokens, by name."""
        return {name: value for name, value in asdict(self).items() if value != getattr(TokenFilter(), name)}


@lru_cache(maxsize=256)
def shared_grammar(grammar: Grammar) -> Grammar:
    """One object for equal grammars, so that a message of many turns holds it once."""
    return grammar


class _PathAsList(Generic[T]):
    """Shows one of a turn's paths as a list, which is built at each reading."""

    def __init__(self, path: str, store: Callable[[Any], Sequence[T]]) -> None:
        self._path, self._store = path, store

    def __get__(self, turn: "Turn", _owner: object = None) -> list[T]:
        return getattr(turn, self._path).tolist()  # type: ignore[no-any-return]

    def __set__(self, turn: "Turn", items: Sequence[T]) -> None:
        # `isinstance` is slow with an abstract base class.
        path = items if type(items) is TreePath else TreePath[T]().extended(self._store(items))
        setattr(turn, self._path, path)


class _ColumnAsList(Generic[T]):
    """Shows a column of a turn's reply as a list, which is built at each reading."""

    def __set_name__(self, _owner: object, name: str) -> None:
        self._name = name

    def __get__(self, turn: "Turn", _owner: object = None) -> list[T]:
        return turn.reply.values(self._name)

    def __set__(self, turn: "Turn", values: Sequence[T]) -> None:
        turn.reply = turn.reply.with_column(self._name, values)


class Turn:
    """One call to the policy, and the reply exactly as it was sampled.

    `prompt`, `conversation`, `prompt_images` and `reply` hold the data, and are shared with other turns and copies.
    The lists, such as `prompt_ids` and `logprobs`, are built from them at each reading.
    """

    prompt: TreePath[int]
    conversation: TreePath[Message]
    prompt_images: TreePath[PlacedImage]
    reply: Tokens
    model: str
    """The name of the model that replied."""
    parent: int | None
    """The index of the earlier turn whose prompt and reply ids begin this prompt. None starts a branch."""
    prefix: str
    """The start of the reply that was given. It is part of `text` or `reasoning`, and its ids end `prompt_ids`."""
    text: str
    reasoning: str
    tool_calls: list[dict[str, Any]]
    finish_reason: FinishReason
    temperature: float
    choice_ids: list[list[int]] | None
    """The replies that `choices` allowed, each with its end token."""
    grammar: Grammar | None
    train: bool
    reward: float | None
    """The sum of what `Reply.reward` gave this turn, if anything."""
    player: str | None
    info: dict[str, Any]
    advantage: float | None

    messages = _PathAsList[Message]("conversation", list)
    """The messages that the agent sent."""
    prompt_ids = _PathAsList[int]("prompt", id_array)
    images = _PathAsList[PlacedImage]("prompt_images", list)
    """Where the prompt's images are, in order."""
    token_ids = _ColumnAsList[int]()
    """Every sampled id, the end token included, and no other."""
    logprobs = _ColumnAsList[float]()
    versions = _ColumnAsList[int]()
    """The version of the weights that sampled each token."""
    kept_ids = _ColumnAsList[list[int]]()
    """For each token, the ids that `top_k`, `top_p` and `min_p` left. Empty unless it is trained on under them."""

    def __init__(
        self,
        *,
        prompt_ids: Sequence[int] = (),
        messages: Sequence[Message] = (),
        images: Sequence[PlacedImage] = (),
        reply: Tokens | None = None,
        model: str = MAIN_MODEL,
        parent: int | None = None,
        prefix: str = "",
        text: str = "",
        reasoning: str = "",
        tool_calls: list[dict[str, Any]] | None = None,
        finish_reason: FinishReason = "stop",
        temperature: float = 1.0,
        choice_ids: list[list[int]] | None = None,
        grammar: Grammar | None = None,
        train: bool = True,
        reward: float | None = None,
        player: str | None = None,
        info: dict[str, Any] | None = None,
        advantage: float | None = None,
        **columns: Sequence[Any] | None,
    ) -> None:
        """Give the reply as `reply`, or as its `columns`: `token_ids`, `logprobs` and so on."""
        if unknown := columns.keys() - COLUMNS.keys():
            raise TypeError(f"A turn has no field {min(unknown)!r}.")
        if reply is None:
            reply = Tokens(**{name: values for name, values in columns.items() if values is not None})
        self.prompt_ids, self.messages, self.images, self.reply = prompt_ids, messages, images, reply
        self.model, self.parent, self.prefix = model, parent, prefix
        self.text, self.reasoning, self.finish_reason = text, reasoning, finish_reason
        self.tool_calls = [] if tool_calls is None else tool_calls
        self.temperature, self.choice_ids, self.train, self.player = temperature, choice_ids, train, player
        self.grammar, self.reward, self.advantage = grammar, reward, advantage
        self.info = {} if info is None else info

    @property
    def top_logprobs(self) -> list[Top] | None:
        """For each token, the likeliest ids and their log-probabilities in falling order, if the loss needs them."""
        return self.reply.top_logprobs or None

    @top_logprobs.setter
    def top_logprobs(self, tops: Sequence[Top] | None) -> None:
        self.reply = self.reply.with_column("top_logprobs", tops or ())

    def __copy__(self) -> "Turn":
        turn = Turn.__new__(Turn)
        turn.__dict__.update(self.__dict__)
        return turn

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Turn) and vars(self) == vars(other)

    def __repr__(self) -> str:
        return f"Turn({', '.join(f'{name}={value!r}' for name, value in turn_fields(self).items())})"


def replace_turn(turn: Turn, **changes: Any) -> Turn:
    """A shallow copy with some fields changed."""
    changed = copy(turn)
    for name, value in changes.items():
        setattr(changed, name, value)
    return changed


def sequence_length(turn: Turn) -> int:
    """The tokens in its prompt and its reply."""
    return len(turn.prompt) + len(turn.reply)


def turn_fields(turn: Turn) -> dict[str, Any]:
    """The public fields, with the whole prompt."""
    return {name: getattr(turn, name) for name in _PUBLIC_FIELDS}


class BaseFinder:
    """Takes the turns of an episode in order, and finds the earlier one whose prompt each goes on from.

    That is most often its parent. For a branch it may be far back, as when two players take turns.
    """

    def __init__(self) -> None:
        self._count = 0
        self._furthest: dict[tuple[int, int], tuple[int, int]] = {}
        """For each segment of each tree: the turn whose prompt goes furthest into it, and how far."""

    def add(self, turn: Turn) -> int | None:
        """The index of that turn or, if none shares a segment with this one, of the turn before. None for the first."""
        index, self._count = self._count, self._count + 1
        segments, segment, end = turn.prompt.segments, turn.prompt.last, len(turn.prompt)
        while segment >= 0:
            key = id(segments), segment
            base, reached = self._furthest.get(key, (None, 0))
            if end > reached:
                self._furthest[key] = index, end
            if base is not None:
                return base
            segment, end, _ = segments[segment]
        return index - 1 if index else None


class TurnWriter:
    """Gives each turn of an episode, in order, as its difference from an earlier one."""

    def __init__(self, encode: Callable[[Column], object] = lambda column: column, *, any_base: bool = True) -> None:
        """`encode` is applied to each array. Without `any_base`, a branch is compared with the turn before it."""
        self._encode, self._any_base = encode, any_base
        self._earlier: list[Turn] = []
        self._bases = BaseFinder()
        self._grammars: dict[Grammar, int] = {}
        """The first turn that had each."""

    def entry(self, turn: Turn) -> dict[str, Any]:
        entry = {name: getattr(turn, name) for name in _OWN_FIELDS}
        nearest = self._bases.add(turn)
        if self._any_base and turn.parent is None and nearest not in (None, len(self._earlier) - 1):
            entry["base"] = nearest
        shared_ids = shared_messages = shared_images = 0
        if base := _base(entry, self._earlier):
            shared_ids = shared_length(base.prompt, turn.prompt, after=base.reply.ids)
            # In their stored form, because == on an array in a message would raise.
            shared_messages = shared_length(base.conversation, turn.conversation, compared=plain)
            shared_images = shared_length(base.prompt_images, turn.prompt_images)
        self._earlier.append(turn)
        new_ids = id_array(())
        for piece in turn.prompt.pieces(shared_ids):
            new_ids.extend(piece)
        entry["shared_ids"] = shared_ids
        entry["prompt_ids"] = self._encode(new_ids)
        entry["shared_messages"] = shared_messages
        entry["messages"] = turn.conversation.tolist(shared_messages)
        entry["images"] = [asdict(image) for image in turn.prompt_images.tolist(shared_images)]
        entry.update(logprobs=[], versions=[], top_logprobs=None)
        for name, column in turn.reply.columns.items():
            entry[name] = self._encode(column)
        if shared_images:
            entry["shared_images"] = shared_images
        if turn.model != MAIN_MODEL:
            entry["model"] = turn.model
        if turn.grammar:
            entry["grammar"] = self._grammars[turn.grammar] if turn.grammar in self._grammars else asdict(turn.grammar)
            self._grammars.setdefault(turn.grammar, len(self._earlier) - 1)
        return entry


def turn_from_entry(entry: dict[str, Any], earlier: Sequence[Turn]) -> Turn:
    """Undoes `TurnWriter.entry`. The turn joins the trees of the `earlier` ones. Its columns may be arrays or lists."""
    fields = dict(entry)
    shared_ids, shared_messages = fields.pop("shared_ids"), fields.pop("shared_messages")
    shared_images = fields.pop("shared_images", 0)
    fields.pop("base", None)
    base = _base(entry, earlier) or Turn()
    prompt = base.prompt.extended(base.reply.ids) if shared_ids > len(base.prompt) else base.prompt
    images = [PlacedImage(**image) for image in fields.get("images", ())]
    fields["prompt_ids"] = prompt.cut(shared_ids).extended(id_array(fields["prompt_ids"]))
    fields["messages"] = base.conversation.cut(shared_messages).extended(fields.get("messages", ()))
    fields["images"] = base.prompt_images.cut(shared_images).extended(images)
    if isinstance(grammar := fields.get("grammar"), int):
        fields["grammar"] = earlier[grammar].grammar
    elif grammar:
        read = Grammar(grammar["source"], tuple(grammar["reserved"]), tuple(grammar["given"]))
        fields["grammar"] = shared_grammar(read)
    return Turn(**fields)


def _base(entry: dict[str, Any], earlier: Sequence[Turn]) -> Turn | None:
    """The turn that an entry is the difference from: the one that it names, its parent, or the turn before it."""
    index: int | None = entry.get("base", entry.get("parent"))
    if index is not None and 0 <= index < len(earlier):
        return earlier[index]
    return earlier[-1] if earlier else None


def shared_length(
    base: TreePath[T], path: TreePath[T], after: Sequence[T] = (), compared: Callable[[list[T]], Any] = list
) -> int:
    """The common prefix of `path` and of `base` followed by `after`. Only what the tree does not share is read."""
    if not path.length:
        return 0
    known = path.shared_by_tree(base)
    if known == base.length and not after:
        return known
    if rest := [*base.cut(len(path)).tolist(known), *after]:
        return known + common_length(compared(rest), compared(path.cut(known + len(rest)).tolist(known)))
    return known
