"""Images in rows: in an `images` or `image` column, as verl and TRL have them, or in the messages themselves."""

import json
import os
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollwright.types.errors import BadRow
from rollwright.types.image_files import (
    BASE64_START,
    SOURCE_KEYS,
    BadImage,
    fingerprint,
    format_of,
    is_image_part,
    is_pil,
    open_header,
    path_of,
    read_source,
    source_of,
)
from rollwright.types.turn import Message

_COLUMNS = ("images", "image")
_MARKER = re.compile("(<image>)")
# What names an image. Web addresses and unsupported formats are included, so that they are refused and not ignored.
_NAME = re.compile(r"\Ahttps?://|\.(png|jpe?g|jfif|webp|gif|bmp|tiff?|svg|heic|avif)\Z", re.IGNORECASE)


def with_images(messages: list[Message], row: Mapping[str, Any], names: Mapping[str, str]) -> list[Message]:
    """Fills the empty image parts, or else the `<image>` markers. With neither, the images open the user's message."""
    column = next((names[name] for name in _COLUMNS if name in names and _items(row[names[name]])), None)
    if column is None or not messages:
        return messages
    images = [source_of(item) for item in _items(row[column])]
    parts = list(image_parts(messages))
    if parts and all(source_of(part) is not None for part in parts):
        return messages
    if not parts:
        if not any(map(_is_image, images)):  # In data for coding agents, `image` names a container.
            return messages
        messages = [_with_empty_parts(message) for message in messages]
    slots = sum(source_of(part) is None for part in image_parts(messages))
    if not slots:
        return _at_the_start(messages, images)
    if slots != len(images):
        raise BadRow(
            f"has {len(images)} image(s) in `{column}`, but its messages have places for {slots}. Give each image "
            'one <image> marker, or one {"type": "image"} part.'
        )
    left = iter(images)
    return map_parts(messages, lambda part: part if source_of(part) is not None else image_part(next(left)))


def image_part(source: Any) -> dict[str, Any]:
    return {"type": "image", "image": source}


def image_parts(messages: Any) -> Iterator[Any]:
    for message in messages:
        if isinstance(content := message.get("content"), list | tuple):
            yield from filter(is_image_part, content)


def map_parts(messages: Any, change: Callable[[Any], Any]) -> list[Any]:
    """A copy of the messages, with `change(part)` in place of each image part."""
    return [
        {**message, "content": [change(part) if is_image_part(part) else part for part in message["content"]]}
        if isinstance(message, Mapping) and isinstance(message.get("content"), list | tuple)
        else message
        for message in messages
    ]


def map_paths(row: Any, change: Callable[[str], Any]) -> Any:
    """Changes each text or path that stands where a row has its images. A row with none is returned as it is."""

    if not isinstance(row, Mapping):
        return row

    def source(value: Any) -> Any:
        if isinstance(value, Mapping):
            return {key: source(item) if key in SOURCE_KEYS else item for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [source(item) for item in value]
        if (listed := _listed(value)) is not value:
            items = source(listed)
            return value if items == listed else json.dumps(items)
        is_path = isinstance(value, os.PathLike) or (isinstance(value, str) and not BASE64_START.match(value))
        return change(os.fspath(value)) if is_path else value

    changed = {}
    for key, value in row.items():
        if isinstance(key, str) and key.strip().lower() in _COLUMNS:
            changed[key] = source(value)
        elif isinstance(value, list) and value and isinstance(value[0], Mapping) and "role" in value[0]:
            changed[key] = map_parts(value, source)
    return {**row, **changed} if changed else row


def beside(folder: Path, path: str) -> str:
    """The full path of an image that lies relative to `folder`. Any other text stays as it is."""
    full = folder / path_of(path)
    return str(full) if _is_image_file(full) else path


def by_content(path: str) -> str:
    """The digest of the image at `path`, which stays the same when the data moves. Other text stays as it is."""
    if _is_image_file(path_of(path)):
        with suppress(BadImage):
            return fingerprint(read_source(path, paths=True))
    return path


def first_fault(messages: list[Message]) -> str | None:
    """Why the first unusable image cannot be used. Only headers are read, so damaged pixels show in the rollout."""
    for part in image_parts(messages):
        try:
            if not is_pil(image := read_source(source_of(part), paths=True)):
                open_header(image)
        except BadImage as error:
            return str(error)
    return None


def _items(cell: Any) -> list[Any]:
    cell = _listed(cell)
    if getattr(cell, "dtype", None) == "O":  # pandas keeps lists as arrays.
        cell = cell.tolist()
    items = cell if isinstance(cell, list | tuple) else [cell]
    return [item for item in items if not _is_empty(source_of(item))]


def _is_empty(value: Any) -> bool:
    return value is None or isinstance(value, float) or (isinstance(value, str) and not value.strip())


def _listed(cell: Any) -> Any:
    """A table's cell holds a list as text: JSON, or Python's notation if pandas wrote it."""
    if isinstance(cell, str) and cell.startswith("[") and cell.endswith("]"):
        for text in (cell, cell.replace("'", '"')):
            with suppress(ValueError, RecursionError):
                return json.loads(text)
    return cell


def _is_image(source: Any) -> bool:
    if isinstance(source, str | os.PathLike):
        text = os.fspath(source)
        return bool(BASE64_START.match(text) or _NAME.search(text) or _is_image_file(path_of(text)))
    return isinstance(source, bytes) or is_pil(source) or getattr(source, "ndim", 0) == 3


def _is_image_file(path: str | Path) -> bool:
    with suppress(OSError):
        if os.path.isfile(path):
            with open(path, "rb") as file:
                return bool(_NAME.search(str(path)) or format_of(file.read(16)))
    return False


def _as_parts(content: Any) -> list[Any]:
    return list(content) if isinstance(content, list | tuple) else [{"type": "text", "text": content or ""}]


def _with_empty_parts(message: Message) -> Message:
    """The message with an empty image part for each `<image>` marker."""
    parts: list[Any] = []
    for part in _as_parts(message.get("content")):
        text = part.get("text") if isinstance(part, Mapping) else None
        if isinstance(text, str) and _MARKER.search(text):
            pieces = filter(None, _MARKER.split(text))
            parts += [{"type": "image"} if each == "<image>" else {"type": "text", "text": each} for each in pieces]
        else:
            parts.append(part)
    return message | {"content": parts} if any(map(is_image_part, parts)) else message


def _at_the_start(messages: list[Message], images: list[Any]) -> list[Message]:
    first = next((index for index, message in enumerate(messages) if message["role"] == "user"), None)
    if first is None:
        return [*messages, {"role": "user", "content": [*map(image_part, images)]}]
    content = [*map(image_part, images), *_as_parts(messages[first].get("content"))]
    return [*messages[:first], messages[first] | {"content": content}, *messages[first + 1 :]]
