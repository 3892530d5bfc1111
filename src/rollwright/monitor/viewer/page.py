"""The page's HTML and scripts, and its export as one file with every curve and a bounded sample of the episodes."""

import re
from base64 import b64encode
from hashlib import sha256
from pathlib import Path
from typing import Any

from rollwright.monitor.viewer.run import Seen, ViewedRun
from rollwright.monitor.viewer.sample import ExportSample
from rollwright.store.export import to_json
from rollwright.types.errors import RunError, SettingsError

_STATIC = Path(__file__).with_name("static")
# Every script and style sheet in the folder is loaded. These come first, and app.js last.
_FIRST = ("style.css", "dom.js", "format.js", "address.js", "source.js")
# The limits of an export, which its runs share equally.
MAX_EPISODES = 1000
MAX_BYTES = 15_000_000
MAX_IMAGE_BYTES = 15_000_000


def page(exported: object = None) -> tuple[bytes, str]:
    """The HTML with all its scripts and styles, and its content policy. With `exported` data, it asks no server."""
    sources = [_inline(source) for source in _static_files("*.js")]
    hashes = " ".join(f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'" for source in sources)
    tags = "".join(f"<script>{source}</script>" for source in sources)
    data_sources = "connect-src 'self'; img-src 'self' data:"
    if exported is not None:
        # Without "<" nothing in the data can end its element.
        escaped = to_json(exported).decode().replace("<", "\\u003c")
        tags = f'<script type="application/json" id="exported">{escaped}</script>{tags}'
        data_sources = "img-src data:"
    # Some elements are styled inline. No style can load anything, because every other source is closed.
    policy = (
        f"default-src 'none'; script-src {hashes}; {data_sources}; style-src 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'"
    )
    head = f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    head += "".join(f"<style>{style}</style>" for style in _static_files("*.css"))
    html = (_STATIC / "index.html").read_text("utf-8").replace("<!--head-->", head).replace("<!--scripts-->", tags)
    return html.encode(), policy


def _static_files(pattern: str) -> list[str]:
    paths = sorted(_STATIC.glob(pattern), key=lambda path: (path.name not in _FIRST, path.name == "app.js", path.name))
    return [path.read_text("utf-8") for path in paths]


def export_html(runs: list[ViewedRun], dest: Path) -> tuple[int, int]:
    """Returns how many episodes the file holds, and how many the runs have."""
    if dest.suffix.lower() not in (".html", ".htm"):
        raise SettingsError(f"--html is {dest}, which a browser would not open as a page. End the name in .html.")
    data = [_run_data(run, run_count=len(runs)) for run in runs]
    html, _ = page(data)
    try:
        dest.write_bytes(html)
    except OSError as error:
        raise SettingsError(f"Cannot write {dest}: {error.strerror}. Give --html another place.") from None
    return sum(run["held"] for run in data), sum(run["total"] for run in data)


def _inline(source: str) -> str:
    """A script, escaped so that nothing in it ends its element."""
    return re.sub("<(?=/script|!--)", r"\\x3c", source, flags=re.IGNORECASE)


def _run_data(run: ViewedRun, run_count: int) -> dict[str, Any]:
    run.curves.catch_up()
    run.index.catch_up()
    if run.index.error:
        raise RunError(run.index.error)
    timeline = run.timeline()
    sample = ExportSample(run, timeline, MAX_EPISODES // run_count, MAX_BYTES // run_count)
    images, images_left_out = _images(run, sample.digests, MAX_IMAGE_BYTES // run_count)
    episodes = sample.episodes()
    return {
        "name": run.name,
        "news": run.news(Seen()),
        "details": run.details(),
        "diagnosis": run.diagnosis(),
        "indexed": run.indexed(),
        "timeline": timeline.exported({row.id for row, _ in episodes}),
        "images": images,
        "images_left_out": images_left_out,
        "sample": sample.counts(),
        "held": len(episodes),
        "total": sample.total,
    } | run.pages.exported(episodes)


def _images(run: ViewedRun, digests: list[str], size: int) -> tuple[dict[str, str], int]:
    """Those that fit in `size` bytes, and the count of the others."""
    images: dict[str, str] = {}
    distinct = list(dict.fromkeys(digests))
    for place, digest in enumerate(distinct):
        if url := run.pages.exported_image(digest):
            size -= len(url)
            if size < 0:
                return images, len(distinct) - place
            images[digest] = url
    return images, 0
