"""Answers what the Episodes tab asks, and gives an export the same."""

from collections.abc import Callable
from typing import Any

import msgspec
from tokenizers import Tokenizer

from rollwright.monitor.viewer.episodes import (
    EpisodeIndex,
    Query,
    Row,
    digests_in,
    entry_of,
    find_tokenizer,
    full_size,
    list_episodes,
    preview,
    small_data_url,
    transcript,
)
from rollwright.store.entries import ImageIndex
from rollwright.store.folder import RunFolder
from rollwright.utils.redaction import public_episode


class EpisodePages:
    def __init__(self, folder: RunFolder, index: EpisodeIndex, settings: Callable[[], dict[str, Any]]) -> None:
        self._folder = folder
        self._index = index
        self._settings = settings
        self._images = ImageIndex(folder.journal_path)
        self._tokenizer: Tokenizer | None = None

    def answer(self, question: str, query: dict[str, str]) -> object:
        """For `runs/N/QUESTION?QUERY`, as JSON's values. None if there is no such question."""
        match question:
            case "episodes":
                return list_episodes(self._index, msgspec.convert(query, Query, strict=False))
            case "group":
                return self._transcripts([row for row in self._index.rows() if row.group == query.get("name")])
        return None

    def image(self, digest: str) -> tuple[str, bytes] | None:
        """The media type and the file."""
        return full_size(self._images, digest)

    def exported_episode(self, row: Row) -> tuple[object, list[str]]:
        """All that an export holds of one episode, and the digests of its images."""
        [shown] = self._transcripts([row])
        return shown, list(digests_in([shown["example"], *(turn["messages"] for turn in shown["turns"])]))

    def exported(self, episodes: list[tuple[Row, msgspec.Raw]]) -> dict[str, Any]:
        """An export's data for this tab, given its sample in the journal's order, each with its `exported_episode`."""
        groups: dict[str, list[msgspec.Raw]] = {}
        for row, shown in episodes:
            groups.setdefault(row.group, []).append(shown)
        held = self._index.payloads(row for row, _ in episodes)
        rows = [row.public() | {"preview": preview(entry_of(row, payload))} for row, payload in held]
        return {"rows": rows, "groups": groups}

    def exported_image(self, digest: str) -> str | None:
        return small_data_url(self._images, digest)

    def _transcripts(self, rows: list[Row]) -> list[dict[str, Any]]:
        if self._tokenizer is None:
            self._tokenizer = find_tokenizer(self._folder, self._settings().get("model"))
        return [
            transcript(row, public_episode(entry_of(row, payload) | self._index.final_score(row)), self._tokenizer)
            for row, payload in self._index.payloads(rows)
        ]
