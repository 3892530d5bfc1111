"""Text to ids, such that only a template can write a special token.

Each special token has an alias that no data can guess, and the tokenizer knows it by that alias alone. `swap` exchanges
spellings and aliases. It is applied to the data before a template sees it and again to the template's output, which
gives the data back as it was and leaves the template's own special tokens as aliases. The text is then encoded in one
piece, so white space next to a special token is treated as the tokenizer would treat it.
"""

import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import chain, groupby
from typing import Any

from tokenizers import AddedToken, Tokenizer

from rollwright.types.images import ImageLayout, PlacedImage, VisionSpec, layout
from rollwright.types.tokens import id_array
from rollwright.types.turn import Message

# The tokenizer takes about 150 bytes for each character, so a text that may be too long is first counted in pieces.
_PIECE_CHARACTERS = 2**15
# A cut splits a word or an alias, and can shift the merges after it. The count is trusted only beyond these margins.
_TOKENS_PER_CUT, _MARGIN = 64, 1.25
_USUAL_CHARACTERS_PER_TOKEN = 4

_SECRET = secrets.randbits(96)
MARK = re.compile(rf"<{_SECRET}:\w+:\d+:\d+>")
"""An image in a prompt's text, until that is encoded. It holds the digest, so equal texts have the same images."""
DEFUSER = "\ufdd2"
"""One of the code points that Unicode keeps for a program's own use."""


class TooManyTokens(Exception):
    """A text is far past the limit, and was not encoded."""


class Codec:
    def __init__(self, tokenizer: Tokenizer, reserved: Collection[int]) -> None:
        """Takes over `tokenizer`. The `reserved` added tokens count as special, however they are marked."""
        tokenizer.no_padding()
        tokenizer.no_truncation()
        added = tokenizer.get_added_tokens_decoder()
        special = {id_: token for id_, token in added.items() if token.special or id_ in reserved}
        self.added = added_tokens(tokenizer)
        self.marked_special = {id_ for id_, token in special.items() if token.special}
        """Those that the tokenizer itself calls special."""
        probe = tokenizer.encode("a")
        self.start_ids: list[int] = probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        """What the tokenizer puts before a text that has no template: its BOS, or nothing."""
        tokenizer.add_special_tokens([_like(token, token.content) for token in special.values() if not token.special])
        tokenizer.encode_special_tokens = True

        secret = secrets.randbits(96)
        self.aliases = {id_: f"<{secret}:{id_}>" for id_ in special}
        self._anchor = f"<{secret}>"
        tokenizer.add_tokens([_like(token, self.aliases[id_]) for id_, token in special.items()])
        tokenizer.add_tokens([AddedToken(self._anchor, normalized=False)])
        self._real_ids = {tokenizer.token_to_id(alias): id_ for id_, alias in self.aliases.items()}
        self._invented = {*self._real_ids, tokenizer.token_to_id(self._anchor)}
        self._spellings: dict[int, str] = {id_: token.content for id_, token in special.items()}
        self._swaps = {self._spellings[id_]: alias for id_, alias in self.aliases.items()}
        self._swappable = re.compile("(" + "|".join([*_patterns(self._swaps), rf"<{secret}:\d+>"]) + ")")
        self._swaps |= {alias: spelling for spelling, alias in self._swaps.items()}
        self._tokenizer = tokenizer
        # The tokenizer cuts a text at these before all else, and they are the same whatever stands beside them.
        plain_ids = "|".join(str(id_) for id_, token in special.items() if _ignores_neighbours(token))
        self._before_special = re.compile(rf"(?=<{secret}:(?:{plain_ids})>)")
        self._stripping = {
            self.aliases.get(id_, token.content): token for id_, token in added.items() if token.lstrip or token.rstrip
        }
        # A group's episodes have the same first prompt, and often the same observations and choices.
        self._encode_again = lru_cache(maxsize=32)(self._encode)

    def swap(self, value: Any) -> Any:
        if isinstance(value, str):
            parts = self._swappable.split(value)
            if len(parts) == 1:
                return value
            parts[1::2] = map(self._swaps.__getitem__, parts[1::2])
            return "".join(parts)
        if isinstance(value, dict):
            return {self.swap(key): self.swap(item) for key, item in value.items()}
        return [self.swap(item) for item in value] if isinstance(value, list) else value

    def as_special(self, text: str, spellings: Collection[str]) -> str:
        """Lets `text` write these special tokens, and no others."""
        for spelling in spellings:
            if spelling in text:
                text = text.replace(spelling, self._swaps.get(spelling, spelling))
        return text

    def encode(self, text: str, limit: int | None = None) -> list[int]:
        """Raises `TooManyTokens` only for a text that is far past `limit`, so the caller still checks the length."""
        return list(self._encode_again(text, limit))

    def encode_in_pieces(self, text: str, limit: int | None, known: dict[str, Sequence[int]]) -> list[int]:
        """As `encode`, but tokenises only the pieces that are not yet in `known`, and adds those to it.

        A template that drops earlier reasoning makes every turn a branch, whose prompt is nearly the previous one.
        """
        pieces = self._before_special.split(text)
        new = [piece for piece in dict.fromkeys(pieces) if piece not in known]
        if limit is not None:
            self.check_length("".join(new), limit)
        for piece in new:
            known[piece] = id_array(self._encode(piece, None))
        if limit is not None and sum(len(known[piece]) for piece in pieces) > _MARGIN * limit + _PIECE_CHARACTERS:
            raise TooManyTokens
        return list(chain.from_iterable(known[piece] for piece in pieces))

    def _encode(self, text: str, limit: int | None) -> list[int]:
        if limit is not None:
            self.check_length(text, limit)
        encoding = self._tokenizer.encode(text, add_special_tokens=False)
        ids: list[int] = encoding.ids
        if not self._spellings.keys().isdisjoint(ids):
            spans = zip(ids, encoding.offsets, strict=True)
            ids = [piece for id_, (start, end) in spans for piece in self._as_text(id_, text[start:end])]
        return [self._real_ids.get(id_, id_) for id_ in ids]

    def _without_stripped_space(self, text: str) -> str:
        """Some added tokens absorb any amount of white space, which a piece without the token would count."""
        for spelling, token in self._stripping.items():
            parts = text.split(spelling)
            if token.lstrip:
                parts[:-1] = [part.rstrip(" \t\r\n") for part in parts[:-1]]
            if token.rstrip:
                parts[1:] = [part.lstrip(" \t\r\n") for part in parts[1:]]
            text = spelling.join(parts)
        return text

    def check_length(self, text: str, limit: int) -> None:
        """Raises `TooManyTokens` as soon as a part of `text` is far past `limit`."""
        if len(text) <= max(_PIECE_CHARACTERS, _USUAL_CHARACTERS_PER_TOKEN * limit):
            return
        text, count = self._without_stripped_space(text), 0
        for start in range(0, len(text), _PIECE_CHARACTERS):
            piece = self._tokenizer.encode(text[start : start + _PIECE_CHARACTERS], add_special_tokens=False)
            count += max(len(piece) - _TOKENS_PER_CUT, 0)
            if count > _MARGIN * limit:
                raise TooManyTokens

    def encode_continuation(self, text: str, limit: int | None = None) -> list[int]:
        """Encodes text that follows other tokens: SentencePiece would put a space before the start of a text."""
        return self.encode(self._anchor + text, limit)[1:]

    def spelling(self, id_: int) -> str:
        """The token as its vocabulary has it. Empty for an id from a head that is wider than the vocabulary."""
        return "" if id_ in self._invented else self._tokenizer.id_to_token(id_) or ""

    def decode(self, ids: list[int], keep: Collection[str] = ()) -> str:
        """Leaves out special tokens, but for those in `keep`, and ids from a head that is wider than the vocabulary."""
        return self._decoded(self._shown(ids, keep), follows_text=False)

    def decode_exactly(self, ids: list[int], keep: Collection[str], exact: Collection[str], follows_text: bool) -> str:
        """As `decode`, but where ordinary tokens spell one of the special tokens in `exact`, `DEFUSER` breaks it up."""
        text = self._decoded(self._shown(ids, keep), follows_text)
        spelled = [tag for tag in exact if tag in text and text.count(tag) > ids.count(self.added[tag])]
        if not spelled:
            return text
        # An alias shows where the real token stands.
        stand_ins = {id_: alias for alias, id_ in self._real_ids.items() if alias and self._spellings[id_] in spelled}
        text = self._decoded([stand_ins.get(id_, id_) for id_ in self._shown(ids, keep)], follows_text)
        for tag in spelled:
            text = text.replace(tag, tag[0] + DEFUSER + tag[1:]).replace(self._swaps[tag], tag)
        return text

    def decode_apart(self, ids: list[int], tags: Collection[str], follows_text: bool) -> str:
        """Keeps the added tokens `tags`, special or not. Wherever other tokens spell one, `DEFUSER` breaks it up."""
        spellings, pieces = {self.added[tag]: tag for tag in tags}, list[str]()
        for are_tags, run in groupby(self._shown(ids, tags), spellings.__contains__):
            if are_tags:
                pieces += map(spellings.__getitem__, run)
                continue
            text = self._decoded(list(run), follows_text or bool(pieces))
            for tag in tags:
                text = text.replace(tag, tag[0] + DEFUSER + tag[1:])
            pieces.append(text)
        return "".join(pieces)

    def _decoded(self, ids: list[int], follows_text: bool) -> str:
        """SentencePiece drops a space from the start of a text, which is wrong for ids that follow other text."""
        anchor = self._tokenizer.token_to_id(self._anchor)
        assert anchor is not None
        text = str(self._tokenizer.decode([anchor, *ids] if follows_text else ids, skip_special_tokens=False))
        return text.removeprefix(self._anchor)

    def _shown(self, ids: list[int], keep: Collection[str]) -> list[int]:
        return [
            id_
            for id_ in ids
            if id_ not in self._invented and (id_ not in self._spellings or self._spellings[id_] in keep)
        ]

    def _as_text(self, id_: int, source: str) -> list[int]:
        """Some vocabularies hold special tokens as ordinary pieces too. Those are spelt out letter by letter."""
        spelling = self._spellings.get(id_)
        if spelling is None:
            return [id_]
        normalizer = self._tokenizer.normalizer  # It may turn wide or capital letters into the token's own.
        if spelling not in source and not (normalizer and spelling in normalizer.normalize_str(source)):
            return [id_]
        return [token.id for letter in spelling for token in self._tokenizer.model.tokenize(letter)]


def added_tokens(tokenizer: Tokenizer) -> dict[str, int]:
    """Without those that are only white space."""
    return {token.content: id_ for id_, token in tokenizer.get_added_tokens_decoder().items() if token.content.strip()}


def _patterns(spellings: Collection[str]) -> list[str]:
    """Longest first, and grouped by their start: else each "<" of a web page is tried against hundreds of tokens."""
    groups: dict[str, list[str]] = {}
    for spelling in sorted(spellings, key=len, reverse=True):
        groups.setdefault(spelling[:2], []).append(re.escape(spelling[2:]))
    return [f"{re.escape(start)}(?:{'|'.join(rests)})" for start, rests in groups.items()]


def _ignores_neighbours(token: AddedToken) -> bool:
    return not (token.lstrip or token.single_word or token.normalized)


def _like(token: AddedToken, content: str) -> AddedToken:
    return AddedToken(
        content, single_word=token.single_word, lstrip=token.lstrip, rstrip=token.rstrip, normalized=token.normalized
    )


def mark(part: Mapping[str, Any]) -> str:
    return f"<{_SECRET}:{part['digest']}:{part['width']}:{part['height']}>"


def as_parts(content: str) -> list[dict[str, str]]:
    """As the templates of vision models take them."""
    parts: list[dict[str, str]] = []
    for index, text in enumerate(MARK.split(content)):
        parts += [{"type": "image"}] if index else []
        parts += [{"type": "text", "text": text}] if text else []
    return parts


class ImageTokens:
    def __init__(self, vision: VisionSpec | None, codec: Codec) -> None:
        self._vision, self._codec = vision, codec

    def marks_in(self, messages: list[Message]) -> list[str]:
        marks = [found for message in messages for found in MARK.findall(message["content"])]
        if marks and not self._vision:
            raise ValueError(
                "The messages hold an image, but `model` reads only text. Send text, or use a model of the SmolVLM, "
                "Idefics3, Qwen2.5-VL or Qwen3-VL family."
            )
        return marks

    def marked(self, text: str, marks: list[str]) -> str:
        """Puts the marks back, where the template wrote their placeholders."""
        if not self._vision:
            return text
        first, *pieces = text.split(self._codec.aliases[self._vision.placeholder_id])
        if len(pieces) != len(marks):
            raise ValueError(
                f"The messages hold {len(marks)} images, but the model's chat template shows {len(pieces)}. "
                'Put each image in a message with the role "user".'
            )
        return first + "".join(mark + piece for mark, piece in zip(marks, pieces, strict=True))

    def expanded(self, text: str) -> str:
        return MARK.sub(lambda found: str(self._codec.swap(self._read(found[0])[1].text)), text)

    def placed(self, text: str, ids: Iterable[int]) -> list[PlacedImage]:
        """`text` is the whole prompt with its marks, and `ids` are its tokens."""
        if not self._vision:
            return []
        places = [place for place, id_ in enumerate(ids) if id_ == self._vision.placeholder_id]
        images, used = [], 0
        for digest, laid_out in map(self._read, MARK.findall(text)):
            images.append(PlacedImage(digest, places[used], laid_out.tokens))
            used += laid_out.tokens
        return images

    def _read(self, mark: str) -> tuple[str, ImageLayout]:
        assert self._vision
        _, digest, width, height = mark.strip("<>").split(":")
        return digest, layout(self._vision, int(width), int(height))
