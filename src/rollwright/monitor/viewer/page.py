"""The page's files, and how data is written for it."""

import re
from base64 import b64encode
from collections import defaultdict
from hashlib import sha256
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Raw

from rollwright.monitor.viewer.episodes import Row, digests_in, entry_of, preview, small_data_url
from rollwright.monitor.viewer.run import Seen, ViewedRun, Window, timeline
from rollwright.types.errors import RunError, SettingsError

_STATIC = Path(__file__).with_name("static")
_OWN_SCRIPTS = ("dom", "source", "charts", "overview", "timeline", "group", "episodes", "details", "app")
_SURROGATE = re.compile("[\ud800-\udfff]")


def scripts() -> dict[str, Path]:
    """In the order in which they load. Bokeh's Python side is never imported."""
    spec = find_spec("bokeh")
    folder = Path(spec.origin).parent / "server/static/js" if spec and spec.origin else None
    if folder is None or not (folder / "bokeh.min.js").is_file():
        raise SettingsError("The viewer draws its charts with Bokeh, which is not installed. Run: pip install bokeh")
    paths = [folder / "bokeh.min.js", folder / "bokeh-api.min.js", *(_STATIC / f"{name}.js" for name in _OWN_SCRIPTS)]
    return {path.name: path for path in paths}


def policy(script_sources: str, data_source: str = "") -> str:
    """Bokeh styles its own elements inline. No style can load anything, because every other source is closed."""
    data = f"connect-src {data_source}; img-src {data_source} data:" if data_source else "img-src data:"
    return (
        f"default-src 'none'; script-src {script_sources}; {data}; style-src 'unsafe-inline'; "
        "base-uri 'none'; form-action 'none'"
    )


def page(content_policy: str, script_tags: str) -> str:
    head = f'<meta http-equiv="Content-Security-Policy" content="{content_policy}">'
    head += f"<style>{(_STATIC / 'style.css').read_text('utf-8')}</style>"
    return (
        (_STATIC / "index.html").read_text("utf-8").replace("<!--head-->", head).replace("<!--scripts-->", script_tags)
    )


def to_json(value: object) -> bytes:
    """NaN and infinity become null, and a lone surrogate the replacement character."""
    try:
        return msgspec.json.encode(value)
    except (UnicodeEncodeError, TypeError, ValueError):
        return msgspec.json.encode(_mended(value))


def _mended(value: object) -> object:
    if isinstance(value, str):
        return _SURROGATE.sub("\N{REPLACEMENT CHARACTER}", value)
    if isinstance(value, int) and value.bit_length() > 14_000:  # Python refuses to write over 4,300 decimal digits.
        return hex(value)
    if isinstance(value, msgspec.Struct):
        value = msgspec.structs.asdict(value)
    if isinstance(value, dict):
        return {_mended(str(key)): _mended(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mended(item) for item in value]
    return value


# The viewer as one file: the page, every curve, and a bounded sample of the episodes.


MAX_EPISODES, MAX_BYTES, MAX_IMAGE_BYTES = 1000, 15_000_000, 15_000_000
_TIMELINE_EPISODES = 1500


def export_html(runs: list[ViewedRun], dest: Path) -> tuple[int, int]:
    """Returns how many episodes the file holds, and how many the runs have."""
    if dest.suffix.lower() not in (".html", ".htm"):
        raise SettingsError(f"--html is {dest}, which a browser would not open as a page. End the name in .html.")
    sources = [_inline(path.read_text("utf-8")) for path in scripts().values()]
    data = [_run_data(run, sharers=len(runs)) for run in runs]
    # Without "<" nothing in the data can end its element.
    escaped = to_json(data).decode().replace("<", "\\u003c")
    tags = f'<script type="application/json" id="exported">{escaped}</script>'
    tags += "".join(f"<script>{source}</script>" for source in sources)
    hashes = " ".join(f"'sha256-{b64encode(sha256(source.encode()).digest()).decode()}'" for source in sources)
    try:
        dest.write_bytes(page(policy(hashes), tags).encode())
    except OSError as error:
        raise SettingsError(f"Cannot write {dest}: {error.strerror}. Give --html another place.") from None
    return sum(len(run["rows"]) for run in data), sum(run["total"] for run in data)


def _inline(source: str) -> str:
    return re.sub("<(?=/script|!--)", r"\\x3c", source, flags=re.IGNORECASE)


def _run_data(run: ViewedRun, sharers: int) -> dict[str, Any]:
    run.curves.catch_up()
    run.index.catch_up()
    if run.index.error:
        raise RunError(run.index.error)
    rows = run.index.rows()
    groups, digests = _sample(run, rows, MAX_EPISODES // sharers, MAX_BYTES // sharers)
    held = run.index.payloads(row for row in rows if row.group in groups)
    return {
        "name": run.name,
        "news": run.news(Seen()),
        "manifest": run.manifest(),
        "findings": run.findings(),
        "indexed": run.indexed(),
        "timeline": timeline(run.index, run.curves.marks, Window(), latest=_TIMELINE_EPISODES),
        "rows": [row.public() | {"preview": preview(entry_of(row, payload))} for row, payload in held],
        "groups": groups,
        "images": _images(run, digests, MAX_IMAGE_BYTES // sharers),
        "total": len(rows),
    }


def _sample(run: ViewedRun, rows: list[Row], episodes: int, size: int) -> tuple[dict[str, Raw], list[str]]:
    """Whole groups, and their images. They are taken by halving the run again and again, so any start is even."""
    members = defaultdict[str, list[Row]](list)
    for row in rows:
        members[row.group].append(row)
    latest_first = list(members)[::-1]
    groups, digests = dict[str, Raw](), list[str]()
    for number in sorted(range(len(members)), key=lambda number: f"{number:032b}"[::-1]):
        group = members[name := latest_first[number]]
        encoded = to_json(transcripts := run.transcripts(group))
        episodes, size = episodes - len(group), size - len(encoded)
        if episodes < 0 or size < 0:
            break
        groups[name] = Raw(encoded)
        digests += digests_in([[each["example"], [turn["messages"] for turn in each["turns"]]] for each in transcripts])
    return groups, digests


def _images(run: ViewedRun, digests: list[str], size: int) -> dict[str, str]:
    images = {}
    for digest in dict.fromkeys(digests):
        if url := small_data_url(run.images, digest):
            if (size := size - len(url)) < 0:
                break
            images[digest] = url
    return images
