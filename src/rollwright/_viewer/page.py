"""The page's files, and how data is written for it."""

import re
from importlib.util import find_spec
from pathlib import Path

import msgspec

from rollwright._records.errors import SettingsError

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
