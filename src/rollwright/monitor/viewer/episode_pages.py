"""Answers what the Episodes tab asks, and gives an export the same."""

from collections.abc import Callable, Container
from contextlib import closing
from typing import Any

import msgspec
from tokenizers import Tokenizer

from rollwright.monitor.viewer.episodes import EntryReader, EpisodeIndex, Row
from rollwright.monitor.viewer.images import full_size, small_data_url
from rollwright.monitor.viewer.listing import Query, list_episodes
from rollwright.monitor.viewer.tokens import find_tokenizer, prompt_text, reply_tokens
from rollwright.monitor.viewer.transcripts import COUNTED_COLUMNS, images_of, summary, transcript
from rollwright.store.entries import ImageIndex
from rollwright.store.folder import RunFolder
from rollwright.types.episode import GroupId

_TOKEN_COLUMNS = COUNTED_COLUMNS | {"logprobs", "versions"}


class Wanted(msgspec.Struct):
    id: str
    attempt: int | None = None
    """None is the last."""
    turn: int = 0


class EpisodePages:
    def __init__(self, folder: RunFolder, index: EpisodeIndex, settings: Callable[[], dict[str, Any]]) -> None:
        self._folder = folder
        self._index = index
        self._settings = settings
        self._images = ImageIndex(folder.journal_path)
        self._tokenizer: Tokenizer | None = None

    def answer(self, question: str, query: dict[str, str]) -> object:
        """For `runs/N/QUESTION?QUERY`, as JSON's values. None if there is no such question."""
        if question == "episodes":
            return list_episodes(self._index, msgspec.convert(query, Query, strict=False))
        if question not in ("group", "evaluations", "episode", "tokens", "prompt"):
            return None
        wanted = msgspec.convert(query, Wanted, strict=False)
        if question == "group":
            return list(map(summary, self._index.members(_group_of(wanted.id))))
        if question == "evaluations":
            return list(map(summary, self._in_same_slot(wanted.id)))
        attempts = [row for row in self._attempts(wanted.id) if wanted.attempt in (None, row.attempt)]
        columns = _TOKEN_COLUMNS if question == "tokens" else COUNTED_COLUMNS
        if not attempts or (entry := self._entry(attempts[-1], columns)) is None:
            return {question: None}
        if question == "episode":
            return {"episode": transcript(attempts[-1], entry)}
        if question == "tokens":
            return {"tokens": self._tokens(entry)}
        return {"prompt": self._prompt(entry, wanted.turn)}

    def image(self, digest: str) -> tuple[str, bytes] | None:
        """The media type and the file."""
        return full_size(self._images, digest)

    def exported_episode(self, row: Row) -> tuple[object, list[str]]:
        """All that an export holds of one episode, which is each of its attempts, and the digests of its images."""
        attempts, digests = [], []
        for attempt in self._attempts(row.id):
            if (entry := self._entry(attempt, _TOKEN_COLUMNS)) is not None:
                shown = transcript(attempt, entry)
                attempts.append(shown | {"tokens": self._tokens(entry)})
                digests += images_of(shown)
        return attempts, digests

    def exported(self, episodes: list[tuple[Row, msgspec.Raw]]) -> dict[str, Any]:
        """An export's data for this tab, given its sample in the journal's order, each with its `exported_episode`."""
        groups = dict.fromkeys(row.group for row, _ in episodes)
        return {
            "rows": [row.public() for row, _ in episodes],
            "episodes": {row.id: shown for row, shown in episodes},
            "group_sizes": {group: sum(not row.retried for row in self._index.members(group)) for group in groups},
        }

    def exported_image(self, digest: str) -> str | None:
        return small_data_url(self._images, digest)

    def _attempts(self, episode: str) -> list[Row]:
        return [row for row in self._index.members(_group_of(episode)) if row.id == episode]

    def _in_same_slot(self, episode: str) -> list[Row]:
        """The episodes of every evaluation that had this one's place among the held-out examples."""
        attempts = self._attempts(episode)
        if not attempts or attempts[0].split != "eval":
            return []
        number = GroupId.parse(attempts[0].group).number
        return [row for row in self._index.rows() if row.split == "eval" and GroupId.parse(row.group).number == number]

    def _entry(self, row: Row, columns: Container[str]) -> dict[str, Any] | None:
        with closing(EntryReader(self._index.journal)) as reader:
            payload = reader.payload(row)
            return None if payload is None else reader.entry(row, payload, columns)

    def _tokens(self, entry: dict[str, Any]) -> list[dict[str, Any]] | None:
        tokenizer = self._find_tokenizer()
        return [reply_tokens(turn, tokenizer) for turn in entry["turns"]] if tokenizer else None

    def _prompt(self, entry: dict[str, Any], turn: int) -> str | None:
        tokenizer = self._find_tokenizer()
        if tokenizer is None or not 0 <= turn < len(entry["turns"]):
            return None
        return prompt_text(entry["turns"][: turn + 1], tokenizer)

    def _find_tokenizer(self) -> Tokenizer | None:
        if self._tokenizer is None:
            self._tokenizer = find_tokenizer(self._folder, self._settings().get("model"))
        return self._tokenizer


def _group_of(episode: str) -> str:
    """The id comes from the page's address, so it may be any text."""
    return episode.rpartition(".")[0]
