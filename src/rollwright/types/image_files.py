"""Image files: the forms in which users hand one over, and the one way to open and check it."""

import base64
import hashlib
import io
import os
import re
import stat
import sys
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeGuard
from weakref import WeakValueDictionary

if TYPE_CHECKING:
    from PIL.Image import Image


MAX_BYTES = 32 * 2**20
MAX_PIXELS = 50_000_000
# A data URL, or a PNG or JPEG file in bare base64, as tables hold them.
BASE64_START = re.compile(r"data:[^,]{0,100};base64,|(?=iVBORw0KGgo|/9j/[24]\S{64})", re.IGNORECASE)
SOURCE_KEYS = ("bytes", "image", "image_url", "url", "path")
"""The keys under which a part of a message, or a data set's dict, holds its image."""
_MAX_DEPTH = 32
# Pillow reads many more, some of them by running other programs.
_SIGNATURES = {
    "PNG": rb"\x89PNG\r\n\x1a\n",
    "JPEG": rb"\xff\xd8\xff",
    "WEBP": rb"RIFF....WEBP",
    "GIF": rb"GIF8[79]a",
    "BMP": rb"BM....\x00{4}",
    "TIFF": rb"II\*\x00|MM\x00\*",
}
_ORIENTATION_TAG = 0x0112
_TOO_MANY_PIXELS = f"more than the limit of {MAX_PIXELS:,} pixels. Scale it down."


class BadImage(ValueError):
    """The message completes "The image ..."."""


@dataclass(frozen=True)
class ImageFile:
    """A file that is known to open. Its size is the upright one."""

    digest: str
    data: bytes = field(repr=False)
    width: int
    height: int

    @cached_property
    def data_url(self) -> str:
        media_type, data = portable(self.data)
        return f"data:{media_type};base64,{base64.b64encode(data).decode()}"


# Checked files by fingerprint. An episode sends its images again on every turn, and keeps them alive while it runs.
_known: WeakValueDictionary[str, ImageFile] = WeakValueDictionary()
# Keeps the newest entries of `_known` alive between episodes.
_latest: deque[ImageFile] = deque(maxlen=16)


def image_file(image: "bytes | Image") -> ImageFile:
    """Bytes stay as they are. A PIL image becomes a PNG file, once for as long as its pixels stay the same."""
    key = fingerprint(image)
    if (file := _known.get(key)) is None:
        if isinstance(image, bytes):
            file = ImageFile(key, image, *open_image(image).size)
        else:
            with _reading():
                upright = _upright_rgb(image.copy())
                data = as_png(upright)
            _check_bytes(len(data))
            file = ImageFile(fingerprint(data), data, *upright.size)
        file = _known[key] = _known.setdefault(file.digest, file)
        _latest.append(file)
    return file


def fingerprint(image: "bytes | Image") -> str:
    """A file's digest, or a hash of a PIL image's present pixels, since it may be drawn on between turns."""
    if isinstance(image, bytes):
        return hashlib.sha256(image).hexdigest()
    import xxhash

    _check_pixels(image)
    with _reading():
        pixels = xxhash.xxh3_128(image.tobytes())
        notes = [image.info.get(name) for name in ("transparency", "exif")]
        pixels.update(repr((image.mode, image.size, image.getpalette(None), notes)).encode())
    return pixels.hexdigest()


def open_image(data: bytes) -> "Image":
    """What the model is shown: the first frame, upright, in 8-bit RGB, with white behind what is transparent."""
    image = open_header(data)
    with _reading():
        return _upright_rgb(image)


def open_header(data: bytes) -> "Image":
    """Checks the format and the limits. No pixel is decoded yet."""
    from PIL import Image

    _check_bytes(len(data))
    if not (name := format_of(data)):
        raise BadImage(f"is not a {', '.join(_SIGNATURES)} file: it begins with {data[:16]!r}. Convert it to PNG.")
    with _reading():
        image = Image.open(io.BytesIO(data), formats=[name])
    _check_pixels(image)
    return image


def portable(data: bytes) -> tuple[str, bytes]:
    """A media type and a file that any server or browser shows as the model sees it."""
    image = open_header(data)
    with suppress(Exception):
        is_rgb = image.format in ("PNG", "JPEG") and image.mode == "RGB" and not image.has_transparency_data
        if is_rgb and image.getexif().get(_ORIENTATION_TAG, 1) == 1:
            return f"image/{str(image.format).lower()}", data
    return "image/png", as_png(open_image(data))


def as_png(image: "Image") -> bytes:
    file = io.BytesIO()
    image.save(file, "PNG", compress_level=1)
    return file.getvalue()


def format_of(data: bytes) -> str | None:
    return next((name for name, start in _SIGNATURES.items() if re.match(start, data, re.DOTALL)), None)


def is_pil(value: object) -> TypeGuard["Image"]:
    # Whoever holds one has imported Pillow, which runs without images never do.
    return isinstance(value, getattr(sys.modules.get("PIL.Image"), "Image", ()))


def _check_bytes(count: int) -> None:
    if count > MAX_BYTES:
        raise BadImage(f"has {count:,} bytes, more than the limit of {MAX_BYTES >> 20} MiB. Scale it down.")


def _check_pixels(image: "Image") -> None:
    if not image.width * image.height:
        raise BadImage(f"is empty: it has {image.width}x{image.height} pixels.")
    if image.width * image.height > MAX_PIXELS:
        raise BadImage(f"is {image.width}x{image.height}, {_TOO_MANY_PIXELS}")


def _upright_rgb(image: "Image") -> "Image":
    """Converts as `open_image` describes, and may change `image` on the way."""
    from PIL import Image, ImageOps

    image.load()
    with suppress(Exception):  # Cameras and editors write all sorts of EXIF, and the pixels are still good.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith(("I", "F")):
        image = _eight_bits(image)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    image = image.convert("RGB")
    image.info = {}
    return image


def _eight_bits(image: "Image") -> "Image":
    """Scales integer or float pixels, which Pillow would clip to white. Only 16-bit images state their range."""
    import numpy as np
    from PIL import Image

    values = np.nan_to_num(np.asarray(image, dtype=np.float32))
    ranges = (65535,) if image.mode.startswith("I;16") else (1, 255, 65535)
    white = next((top for top in ranges if values.max() <= top), values.max())
    return Image.fromarray((values.clip(0) * (255 / white)).round().astype(np.uint8))


@contextmanager
def _reading() -> Iterator[None]:
    """Turns whatever Pillow raises into `BadImage`."""
    from PIL import Image, UnidentifiedImageError

    try:
        yield
    except (Image.DecompressionBombError, Image.DecompressionBombWarning):
        raise BadImage(f"has {_TOO_MANY_PIXELS}") from None
    except UnidentifiedImageError:
        raise BadImage("is broken: its header cannot be read. Save it again.") from None
    except Exception as error:  # Each decoder has its own way to fail.
        raise BadImage(f"is broken or cut short ({error}). Save it again.") from None


def is_image_part(part: object) -> bool:
    return isinstance(part, Mapping) and isinstance(kind := part.get("type"), str) and kind in ("image", "image_url")


def source_of(value: Any) -> Any:
    """The image within a part of a message, or within the dict of a data set. None if it holds none."""
    for _ in range(_MAX_DEPTH):
        if not isinstance(value, Mapping):
            break
        value = next((value[key] for key in SOURCE_KEYS if value.get(key) is not None), None)
    return value


def read_source(source: Any, *, paths: bool) -> Any:
    """Gives bytes or a PIL image. With `paths`, the source comes from the user's own code or data."""
    if source is None:
        raise BadImage('is missing. Write the part as {"type": "image", "image": IMAGE}, or give it an `image_url`.')
    if is_pil(source):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str):
        if start := BASE64_START.match(source):
            return _decoded(source, start.end())
        if source[:8].lower().startswith(("http://", "https://")):
            raise BadImage("is a web address, and none is ever fetched. Download it, and send it as a data URL.")
        if not paths or source.startswith("data:"):
            raise BadImage(f'must be a data URL, such as "data:image/png;base64,...", not {source!r:.60}.')
    if isinstance(source, str | os.PathLike):
        return _read_file(path_of(source))
    if hasattr(source, "__array_interface__"):
        from PIL import Image

        try:
            return Image.fromarray(source)
        except (TypeError, ValueError, IndexError):
            raise BadImage("is an array, but not one of uint8 with the shape (height, width, 3).") from None
    raise BadImage(f"is a {type(source).__name__}. Give a PIL image, the bytes of a file, a path or a data URL.")


def path_of(source: str | os.PathLike[str]) -> str:
    return os.path.expanduser(os.fspath(source).removeprefix("file://"))


def embedded(value: Any) -> Any:
    """The PIL image, or the bytes of the image file, that `value` itself is. Otherwise None."""
    if isinstance(value, str) and (start := BASE64_START.match(value)):
        try:
            value = _decoded(value, start.end())
        except BadImage:
            return None
    return value if is_pil(value) or (isinstance(value, bytes) and format_of(value)) else None


def map_embedded(value: Any, change: Callable[[Any, Any], Any], parents: tuple[int, ...] = ()) -> Any:
    """Puts `change(item, image)` in place of each embedded image. What holds none is returned as it is."""
    if not isinstance(value, Mapping | list | tuple):
        return value if (image := embedded(value)) is None else change(value, image)
    if id(value) in parents or len(parents) > _MAX_DEPTH:
        return value
    before = list(value.values() if isinstance(value, Mapping) else value)
    after = [map_embedded(item, change, (*parents, id(value))) for item in before]
    if all(old is new for old, new in zip(before, after, strict=True)):
        return value
    return dict(zip(value, after, strict=True)) if isinstance(value, Mapping) else after


def _decoded(text: str, start: int) -> bytes:
    _check_bytes((len(text) - start) * 3 // 4 - 2)
    try:
        return base64.b64decode(text[start:] + "==")  # Some encoders leave the padding out, and more does no harm.
    except ValueError:
        raise BadImage("is not valid base64. Encode the file again.") from None


def _read_file(path: str) -> bytes:
    try:
        status = os.stat(path)
        if not stat.S_ISREG(status.st_mode):  # A pipe or a device would never end.
            raise BadImage(f"{path!r} is not a file. Correct the path.")
        _check_bytes(status.st_size)
        with open(path, "rb") as file:
            return file.read()
    except OSError as error:
        raise BadImage(f"{path!r:.200} cannot be read ({error.strerror}). Correct the path.") from None
