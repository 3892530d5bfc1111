"""Counts what a user would want to know before training on the examples."""

from array import array
from contextlib import suppress
from typing import Any

from rollwright.data.columns import PROMPT_COLUMNS, has_prompt
from rollwright.data.images import first_fault, image_parts
from rollwright.data.rows import is_blank
from rollwright.types.episode import Example
from rollwright.types.image_files import BadImage, fingerprint, map_embedded


class Census:
    """Keeps 8 bytes for each example: the hash of its prompt, or of all of it if it has none."""

    def __init__(self) -> None:
        self._hashes = array("q")
        self._no_prompt = _Tally()
        self._no_target = _Tally()
        self.bad_images = _Tally()

    def add(self, example: Example, place: str) -> bool:
        """Whether the example has a prompt."""
        prompted = has_prompt(example)
        compared = (example["messages"], example.get("tools")) if prompted else example
        sees = prompted and any(image_parts(example["messages"]))
        self._hashes.append(hash(repr(map_embedded(compared, stand_in) if sees or not prompted else compared)))
        if sees and (fault := first_fault(example["messages"])):
            self.bad_images.add(f"{place}: the image {fault}")
        if not prompted:
            self._no_prompt.add(place)
        if is_blank(example.get("target")):
            self._no_target.add(place)
        return prompted

    def notes(self, *, expects_prompts: bool) -> list[str]:
        total = len(self._hashes)
        notes = self._duplicates()
        if expects_prompts and self._no_prompt.count == total:
            notes.append(f"No example has a prompt in any of: {', '.join(PROMPT_COLUMNS)}. Name its column.")
        # Many tasks have no use for one of these. It is a gap in some of the examples that points to a mistake.
        for what, tally in (("prompt", self._no_prompt), ("target", self._no_target)):
            if 0 < tally.count < total:
                notes.append(f"There is no {what} in {tally.count:,} of {total:,} examples. The first: {tally.first}.")
        if count := self.bad_images.count:
            notes.append(f"An image cannot be used in {count:,} of {total:,} examples. {self.bad_images.first}")
        return notes

    def _duplicates(self) -> list[str]:
        import numpy

        hashes = numpy.frombuffer(self._hashes, dtype=numpy.int64)
        ordered = numpy.sort(hashes)
        repeats = ordered[1:] == ordered[:-1]
        if not repeats.any():
            return []
        # The earliest example that has a twin, looked for in slices so as to need no more large arrays.
        for start in range(0, len(hashes), 4096):
            part = hashes[start : start + 4096]
            twinned = ordered.searchsorted(part, "right") - ordered.searchsorted(part, "left") > 1
            if twinned.any():
                break
        first, second = numpy.flatnonzero(hashes == part[twinned][0])[:2] + 1
        what = "row(s)" if self._no_prompt.count == len(hashes) else "prompt(s)"
        return [
            f"Duplicates: {len(hashes):,} examples hold {len(hashes) - repeats.sum():,} unique {what}. "
            f"Example {second} repeats example {first}. All are kept."
        ]


def stand_in(value: Any, image: Any) -> Any:
    """A PIL image's repr is its address, which the next row's may well have too."""
    with suppress(BadImage):
        return fingerprint(image)
    return value


class _Tally:
    count = 0
    first = ""

    def add(self, place: str) -> None:
        self.count += 1
        self.first = self.first or place
