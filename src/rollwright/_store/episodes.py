"""An episode as the journal keeps it: each turn is its difference from an earlier one, so size is linear in turns."""

from typing import Any

from msgspec.structs import asdict

from rollwright._records.episode import Episode, Span, Turn
from rollwright._records.images import PlacedImage
from rollwright._records.values import plain


def episode_to_entry(episode: Episode) -> dict[str, Any]:
    # Compared in their stored form, because == on an array in a message would raise.
    distinct = {id(message): message for turn in episode.turns for message in turn.messages}
    stored = {key: plain(message) for key, message in distinct.items()}
    messages = [[stored[id(message)] for message in turn.messages] for turn in episode.turns]
    turns = []
    for index, turn in enumerate(episode.turns):
        shared_ids = shared_messages = shared_images = 0
        if (base := _base(turn.parent, index)) is not None:
            earlier = episode.turns[base]
            shared_ids = _shared([*earlier.prompt_ids, *earlier.token_ids], turn.prompt_ids)
            shared_messages = _shared(messages[base], messages[index])
            shared_images = _shared(earlier.images, turn.images)
        turns.append(
            asdict(turn)
            | {"shared_ids": shared_ids, "prompt_ids": turn.prompt_ids[shared_ids:]}
            | {"shared_messages": shared_messages, "messages": messages[index][shared_messages:]}
            | {"images": [asdict(image) for image in turn.images[shared_images:]]}
            | ({"shared_images": shared_images} if shared_images else {})
        )
    return asdict(episode) | {"turns": turns, "timeline": [list(span) for span in episode.timeline]}


def episode_from_entry(entry: dict[str, Any]) -> Episode:
    """It has no image files if the entry only names them."""
    turns: list[Turn] = []
    for index, fields in enumerate(entry["turns"]):
        shared_ids, shared_messages = fields.pop("shared_ids"), fields.pop("shared_messages")
        shared_images = fields.pop("shared_images", 0)
        turn = Turn(**fields | {"images": [PlacedImage(**image) for image in fields.get("images", ())]})
        if turn.top_logprobs:
            turn.top_logprobs = [[(id_, logprob) for id_, logprob in top] for top in turn.top_logprobs]
        if (base := _base(turn.parent, index)) is not None:
            earlier = turns[base]
            turn.prompt_ids[:0] = (earlier.prompt_ids + earlier.token_ids)[:shared_ids]
            turn.messages[:0] = earlier.messages[:shared_messages]
            turn.images[:0] = earlier.images[:shared_images]
        turns.append(turn)
    if isinstance(entry.get("images"), list):
        del entry["images"]
    entry["turns"], entry["timeline"] = turns, [Span(*span) for span in entry.get("timeline", ())]
    return Episode(**entry)


def _base(parent: int | None, index: int) -> int | None:
    """A turn that starts a branch still has much in common with the turn before it."""
    if parent is not None and 0 <= parent < index:
        return parent
    return index - 1 if index else None


def _shared(earlier: list[Any], later: list[Any]) -> int:
    """The length of the common prefix."""
    length = min(len(earlier), len(later))
    if earlier[:length] == later[:length]:
        return length
    return next(index for index in range(length) if earlier[index] != later[index])
