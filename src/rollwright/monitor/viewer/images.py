"""The images of episodes. What reaches a page has been opened as a raster image, and is always PNG or JPEG."""

import io
from base64 import b64encode
from collections.abc import Iterator

from rollwright.store.entries import ImageIndex
from rollwright.types.image_files import BadImage, open_image, portable

_SMALL_BYTES = 50_000
_SMALL_PIXELS = 768


def digest_of(value: object) -> str | None:
    """The digest of the value, if it is an image in a message or in an example."""
    if not isinstance(value, dict):
        return None
    digest = value.get("digest") if value.get("type") == "image" else value.get("$image")
    return digest if isinstance(digest, str) else None


def digests_in(value: object) -> Iterator[str]:
    if digest := digest_of(value):
        yield digest
    elif isinstance(value, dict | list):
        for item in value.values() if isinstance(value, dict) else value:
            yield from digests_in(item)


def full_size(index: ImageIndex, digest: str) -> tuple[str, bytes] | None:
    """The media type and the file. None if it is absent or broken, as an example's may be."""
    try:
        return portable(data) if (data := index.get(digest)) else None
    except BadImage:
        return None


def small_data_url(index: ImageIndex, digest: str) -> str | None:
    if not (shown := full_size(index, digest)):
        return None
    kind, data = shown
    if len(data) > _SMALL_BYTES:
        try:
            image = open_image(data)
        except BadImage:
            return None
        image.thumbnail((_SMALL_PIXELS, _SMALL_PIXELS))
        file = io.BytesIO()
        image.save(file, "JPEG", quality=80)
        kind, data = "image/jpeg", file.getvalue()
    return f"data:{kind};base64,{b64encode(data).decode()}"
