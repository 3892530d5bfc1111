"""What a tool returned, as the content of a message: text, or parts if it holds images."""

import json
import os
import re
from collections.abc import Mapping
from typing import Any

from pydantic_core import to_jsonable_python

from rollwright._agent.values import clean
from rollwright._records.image_files import BadImage, image_file, is_pil
from rollwright._records.image_sources import embedded, is_image_part, read_source, source_of

Content = str | list[dict[str, Any]]
_ADDRESS = re.compile(r" at 0x[0-9a-fA-F]+(?=>)")


def content_of(result: Any) -> Content:
    if isinstance(result, str):
        return clean(result)
    items = list(result) if isinstance(result, list | tuple) else [result]
    if _are_parts(items, alone=not isinstance(result, list | tuple)):
        return [_part(item) for item in items]
    images: list[dict[str, Any]] = []

    def stand_in(value: Any) -> str:
        if not is_pil(value):
            return show(value)
        images.append(_part(value))
        return f"image {len(images)}"

    text = clean(json.dumps(to_jsonable_python(result, fallback=stand_in), ensure_ascii=False))
    return [_part(text), *images] if images else text


def show(value: Any) -> str:
    """Leaves out memory addresses, which would make the same episode read differently each time."""
    return _ADDRESS.sub("", str(value))


def _are_parts(items: list[Any], alone: bool) -> bool:
    # This first, so that a long list of data is ruled out at its first item.
    if not all(isinstance(item, str) or _is_text_part(item) or _is_image(item) for item in items):
        return False
    if any(_is_image(item) for item in items if not isinstance(item, str)):
        return True
    return bool(items) and not alone and all(map(_is_text_part, items))


def _is_text_part(item: Any) -> bool:
    return isinstance(item, Mapping) and item.keys() == {"type", "text"} and item["type"] == "text"


def _is_image(item: Any) -> bool:
    """A search result may have the type "image" and a web address. That is data."""
    if is_image_part(item):
        source = source_of(item)
        return source is not None and not (isinstance(source, str) and source.startswith(("http://", "https://")))
    return not isinstance(item, str) and embedded(item) is not None


def _part(item: Any) -> dict[str, Any]:
    if not _is_image(item):
        return {"type": "text", "text": clean(item if isinstance(item, str) else str(item["text"]))}
    source = source_of(item)
    try:
        # A string may have come from the model's arguments, or from a page. Only code makes a `Path`.
        file = image_file(read_source(source, paths=isinstance(source, os.PathLike)))
    except BadImage as error:
        advice = " A tool names a file with a pathlib.Path." if isinstance(source, str) else ""
        raise ValueError(f"The tool's image {error}{advice}") from None
    return {"type": "image", "image": file.data}
