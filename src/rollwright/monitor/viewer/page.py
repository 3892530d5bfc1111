"""The page's HTML and scripts, and its export as one file with every curve and a bounded sample of the episodes."""

import re
from base64 import b64encode
from collections import defaultdict
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from msgspec import Raw

from rollwright.monitor.viewer.episodes import Row
from rollwright.monitor.viewer.run import Seen, ViewedRun, Window, timeline
from rollwright.store.export import to_json
from rollwright.types.errors import RunError, SettingsError

_STATIC = Path(__file__).with_name("static")
# Every script and style sheet in the folder is loaded. These come first, and app.js last.
_FIRST = ("style.css", "dom.js", "format.js", "address.js", "source.js")
# The limits of an export. Its runs share the first three equally.
MAX_EPISODES = 1000
MAX_BYTES = 15_000_000
MAX_IMAGE_BYTES = 15_000_000
_TIMELINE_EPISODES = 1500


def scripts() -> dict[str, Path]:
    """In the order in which they load. Bokeh's Python side is never imported."""
    spec = find_spec("bokeh")
    folder = Path(spec.origin).parent / "server/static/js" if spec and spec.origin else None
    if folder is None or not (folder / "bokeh.min.js").is_file():
        raise SettingsError("The viewer draws its charts with Bokeh, which is not installed. Run: pip install bokeh")
    paths = [folder / "bokeh.min.js", folder / "bokeh-api.min.js", *_static_files("*.js")]
    return {path.name: path for path in paths}


def _static_files(pattern: str) -> list[Path]:
    return sorted(_STATIC.glob(pattern), key=lambda path: (path.name not in _FIRST, path.name == "app.js", path.name))


def content_policy(script_sources: str, data_source: str = "") -> str:
    """Bokeh styles its own elements inline. No style can load anything, because every other source is closed."""
    data = f"connect-src {data_source}; img-src {data_source} data:" if data_source else "img-src data:"
    return (
        f"default-src 'none'; script-src {script_sources}; {data}; style-src 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'"
    )


def page(policy: str, script_tags: str) -> str:
    head = f'<meta http-equiv="Content-Security-Policy" content="{policy}">'
    head += "".join(f"<style>{path.read_text('utf-8')}</style>" for path in _static_files("*.css"))
    return (
        (_STATIC / "index.html").read_text("utf-8").replace("<!--head-->", head).replace("<!--scripts-->", script_tags)
    )


def export_html(runs: list[ViewedRun], dest: Path) -> tuple[int, int]:
    """Returns how many episodes the file holds, and how many the runs have."""
    if dest.suffix.lower() not in (".html", ".htm"):
        raise SettingsError(f"--html is {dest}, which a browser would not open as a page. End the name in .html.")
    sources = [_inline(path.read_text("utf-8")) for path in scripts().values()]
    data = [_run_data(run, run_count=len(runs)) for run in runs]
    # Without "<" nothing in the data can end its element.
    escaped = to_json(data).decode().replace("<", "\\u003c")
    tags = f'<script type="application/json" id="exported">{escaped}</script>'
    tags += "".join(f"<script>{source}</script>" for source in sources)
    hashes = " ".join(f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'" for source in sources)
    try:
        dest.write_bytes(page(content_policy(hashes), tags).encode())
    except OSError as error:
        raise SettingsError(f"Cannot write {dest}: {error.strerror}. Give --html another place.") from None
    return sum(len(run["rows"]) for run in data), sum(run["total"] for run in data)


def _inline(source: str) -> str:
    """A script, escaped so that nothing in it ends its element."""
    return re.sub("<(?=/script|!--)", r"\\x3c", source, flags=re.IGNORECASE)


def _run_data(run: ViewedRun, run_count: int) -> dict[str, Any]:
    run.curves.catch_up()
    run.index.catch_up()
    if run.index.error:
        raise RunError(run.index.error)
    rows = run.index.rows()
    episodes, digests = _sample(run, rows, MAX_EPISODES // run_count, MAX_BYTES // run_count)
    return {
        "name": run.name,
        "news": run.news(Seen()),
        "manifest": run.manifest(),
        "findings": run.findings(),
        "indexed": run.indexed(),
        "timeline": timeline(run.index, run.curves.marks, Window(), latest=_TIMELINE_EPISODES),
        "images": _images(run, digests, MAX_IMAGE_BYTES // run_count),
        "total": len(rows),
    } | run.pages.exported([(row, episodes[row.id]) for row in rows if row.id in episodes])


def _sample(run: ViewedRun, rows: list[Row], episodes: int, size: int) -> tuple[dict[str, Raw], list[str]]:
    """Whole groups as JSON, within `episodes` and `size` bytes, and the digests of their images."""
    members = defaultdict[str, list[Row]](list)
    for row in rows:
        members[row.group].append(row)
    latest_first = list(members)[::-1]
    groups: dict[str, Raw] = {}
    digests: list[str] = []
    # In bit-reversed order, the groups are spread evenly over the run wherever the loop stops.
    for number in sorted(range(len(members)), key=lambda number: f"{number:032b}"[::-1]):
        name = latest_first[number]
        shown = {row.id: run.pages.exported_episode(row) for row in members[name]}
        encoded = {key: to_json(episode) for key, (episode, _) in shown.items()}
        episodes -= len(members[name])
        size -= sum(map(len, encoded.values()))
        if episodes < 0 or size < 0:
            break
        groups |= {key: Raw(data) for key, data in encoded.items()}
        digests += [digest for _, images in shown.values() for digest in images]
    return groups, digests


def _images(run: ViewedRun, digests: list[str], size: int) -> dict[str, str]:
    images = {}
    for digest in dict.fromkeys(digests):
        if url := run.pages.exported_image(digest):
            size -= len(url)
            if size < 0:
                break
            images[digest] = url
    return images
