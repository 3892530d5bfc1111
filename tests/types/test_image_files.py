"""Ordinary image files just work, and the others are refused with their cause."""

import base64
import io
import os
import struct
import zlib

import numpy as np
import pytest
from PIL import Image

from rollwright.rollout.messages import snapshot
from rollwright.types import image_files
from rollwright.types.image_files import MAX_BYTES, image_file, open_image, portable

RED, WHITE = (255, 0, 0), (255, 255, 255)


def saved(image, kind="PNG", **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def halves(mode, left, right):
    image = Image.new(mode, (32, 16), right)
    image.paste(Image.new(mode, (16, 16), left))
    return image


def palette():
    image = halves("P", 1, 0)
    image.putpalette([0, 0, 0, *RED])
    return image


def on_its_side(kind):
    """As a camera that is held upright stores it: EXIF's 6 asks for a quarter turn clockwise."""
    exif = Image.Exif()
    exif[0x0112] = 6
    return saved(halves("RGB", RED, WHITE).rotate(90, expand=True), kind, exif=exif)


def checked(source, paths=True):
    album = {}
    (message,) = snapshot([{"role": "user", "content": [{"type": "image", "image": source}]}], album, paths=paths)
    return album[message["content"][0]["digest"]]


GREY = (128, 128, 128)
FILES = {
    **{kind: (saved(halves("RGB", RED, WHITE), kind), RED) for kind in ("PNG", "JPEG", "WEBP", "GIF", "BMP", "TIFF")},
    **{f"turned {kind}": (on_its_side(kind), RED) for kind in ("JPEG", "PNG", "TIFF")},
    "broken exif": (saved(halves("RGB", RED, WHITE), "JPEG", exif=b"Exif\0\0nonsense"), RED),
    "alpha": (saved(halves("RGBA", (*RED, 255), (0, 0, 0, 0))), RED),
    "grey alpha": (saved(halves("LA", (128, 255), (0, 0))), GREY),
    "palette": (saved(palette(), transparency=0), RED),
    "one bit": (saved(halves("1", 0, 1)), (0, 0, 0)),
    "16 bits": (saved(halves("I;16", 128 * 257, 65535)), GREY),
    "floats": (saved(halves("F", 0.5, 1.0), "TIFF"), GREY),
    "cmyk": (saved(halves("CMYK", (0, 255, 255, 0), (0, 0, 0, 0)), "JPEG"), RED),
    "animated": (saved(halves("RGB", RED, WHITE), "GIF", save_all=True, append_images=[Image.new("L", (32, 16))]), RED),
}


@pytest.mark.parametrize(("data", "left"), FILES.values(), ids=FILES)
def test_a_file_and_its_pil_image_are_seen_as_a_viewer_shows_them(data, left):
    assert checked(data).data == data
    for file in (checked(data), checked(Image.open(io.BytesIO(data)))):
        assert (file.width, file.height) == (32, 16)
        # A server that knows neither EXIF nor alpha gets the same.
        for seen in (open_image(file.data), Image.open(io.BytesIO(portable(file.data)[1]))):
            assert np.asarray(seen)[8, [4, 28]].ravel().tolist() == pytest.approx([*left, *WHITE], abs=8)


def test_each_way_to_give_a_file_gives_the_same_image(tmp_path):
    (path := tmp_path / "a b.png").write_bytes(data := FILES["PNG"][0])
    text = base64.b64encode(data).decode()
    urls = [f"data:image/png;base64,{text}", f"data:image/jpeg;name=a;base64,{text.rstrip('=')}", text]
    sources = [bytearray(data), path, str(path), f"file://{path}", {"bytes": data, "path": None}, *urls]
    assert {checked(source).digest for source in sources} == {checked(data).digest}
    image = halves("RGB", RED, WHITE)
    assert checked(np.asarray(image)).digest == checked(image).digest


def test_a_pil_image_is_encoded_again_only_when_it_is_drawn_on(monkeypatch):
    encoded, as_png = [], image_files.as_png
    monkeypatch.setattr(image_files, "as_png", lambda image: encoded.append(image) or as_png(image))
    canvas = Image.new("RGB", (9, 7), (1, 2, 3))
    first = image_file(canvas)
    assert [image_file(canvas), image_file(canvas.copy()), len(encoded)] == [first, first, 1]
    canvas.putpixel((0, 0), RED)
    assert open_image(image_file(canvas).data).getpixel((0, 0)) == RED != open_image(first.data).getpixel((0, 0))


def claiming(width, height):
    """A small PNG file whose header gives this size."""
    data = FILES["PNG"][0]
    header = b"IHDR" + struct.pack(">II", width, height) + data[24:29]
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


REFUSED = {
    "cut short": (FILES["BMP"][0][:-30], "broken or cut short"),
    "only a signature": (FILES["PNG"][0][:12], "broken"),
    "empty": (b"", "is not a PNG, JPEG"),
    "svg": (b"<svg></svg>", "begins with b'<svg>"),
    "many pixels": (claiming(8000, 8000), "8000x8000, more than the limit of 50,000,000 pixels"),
    "very many pixels": (claiming(10**5, 10**5), "more than the limit of 50,000,000 pixels"),
    "no pixels": (Image.new("RGB", (0, 4)), "is empty"),
    "web": ("https://example.invalid/a.png", "none is ever fetched"),
    "not base64": ("data:image/png;base64,a", "not valid base64"),
    "text url": ("data:image/svg+xml,<svg/>", "must be a data URL"),
    "no file": ("absent.png", "'absent.png' cannot be read"),
    "nothing": (None, "is missing"),
    "number": (3, "Give a PIL image"),
    "floats": (np.zeros((4, 4, 3)), "uint8"),
}


@pytest.mark.parametrize(("source", "cause"), REFUSED.values(), ids=REFUSED)
def test_what_cannot_be_shown_is_refused_with_its_place_and_cause(source, cause):
    with pytest.raises(ValueError, match=rf"The image in messages\[0\] .*{cause}"):
        checked(source)


def test_a_large_file_and_a_pipe_are_refused_unread(tmp_path):
    with (tmp_path / "large.png").open("wb") as file:
        file.truncate(MAX_BYTES + 1)
    os.mkfifo(tmp_path / "pipe.png")
    for name, cause in (("large.png", "limit of 32 MiB"), ("pipe.png", "is not a file")):
        with pytest.raises(ValueError, match=cause):
            checked(tmp_path / name)
