"""Keeps secrets out of what people pass around: run.json, logs, the journal, reports, trackers and errors.

Nothing tells a key from any other text, so a value counts as a secret unless it is known to be harmless.

- `public_settings` and `public_identity` decide what run.json shows.
- `Secrets` and the environment give the values to look for in text. A key from `new_api_key` is known by its form.
- `without_secrets` is for messages. It also cuts URLs, command lines and quoted source code down to what is harmless.
- `public_episode` changes notes, which are data, only where they hold a likely key: see `_likely_keys`.
- `harmless_environment` is what a program inherits when it may run what a model wrote.
"""

import json
import os
import re
import threading
from collections.abc import Callable, Iterable, Iterator, Mapping
from functools import lru_cache
from hashlib import blake2b
from secrets import token_urlsafe
from typing import Any
from urllib.parse import quote, unquote
from weakref import WeakSet

from rollwright.types.errors import RunError, SettingsError

HIDDEN = "<hidden>"

_Markers = tuple[tuple[str, str], ...]
"""Pairs of a secret, in each spelling that a message may have, and the text to put in its place."""

_INHERITED_VARIABLES = re.compile(
    r"HOME|LOGNAME|PATH|SHELL|TERM|USER|LANG|LC_(ALL|CTYPE)|TZ|TMPDIR|VIRTUAL_ENV|PYTHONPATH|LD_LIBRARY_PATH"
    r"|(CUDA|HIP|ROCR)_VISIBLE_DEVICES|(OMP|MKL|OPENBLAS)_NUM_THREADS"
)
# These describe the machine, and messages need their values.
_DESCRIPTIVE_VARIABLES = re.compile(
    r"HOSTNAME|LC_\w+|CONDA_(DEFAULT_ENV|PROMPT_MODIFIER)|VIRTUAL_ENV_PROMPT|RAY_ADDRESS|ROLLWRIGHT_HOST"
    r"|SLURM\w*_(NAME|NODENAME|NODELIST|PARTITION)|WANDB_(PROJECT|NAME)|PYTEST_CURRENT_TEST"
)
# Our own settings whose text is a name, a path or one of a few choices.
_HARMLESS_SETTINGS = re.compile(
    r"model|out|stragglers|lr_decay|aggregation|precision|runtime|weight_store|trackers|name|agent|data|eval_data"
    r"|columns|failure_reward|memory|chat_template|pool|kind|backend|fallback|url|python|packages"
    r"|silence|lora"
)
_COMPONENTS = ("selection", "group_filter", "shaping", "advantage", "replay", "loss", "loss_weights", "optimizer")
# The options of the built-in components that take text.
_HARMLESS_COMPONENT_OPTIONS = re.compile(r"name|schedule|templates|part|outcome|verdict|variant|divergence|level")
_HARMLESS_REWARD_OPTIONS = re.compile(r"name|model|base_url|rubric|pattern|label|reads|revision")
_HARMLESS_ENGINE_OPTIONS = re.compile(
    r"tokenizer|tokenizer_mode|revision|dtype|kv_cache_dtype|load_format|served_model_name|attention_backend"
    r"|sampling_backend|distributed_executor_backend|scheduling_policy|schedule_policy|log_level|max_model_len"
)
# Under such a name even a plain word or a number is hidden. No value is shown because its name is missing here.
_SECRET_NAME = re.compile(
    r"(api_?key|(?<![a-z])(keys?|token|pin|pass|auth)|secret|pass(word|wd|phrase)|credentials?|authorization"
    r"|login|cookie)$",
    re.IGNORECASE,
)
# These also name ordinary things, as in `sort_key="reward"` and `--stop-token end`.
_AMBIGUOUS_NAME = re.compile(r"-*(keys?|(sort|group|answer|info|note|reward|stop|end)[_-](keys?|token))", re.IGNORECASE)
_SECRET_WORD = re.compile(r"^sk-|secret|passw|api_?key|(?<![a-z])(key|token)(?![a-z])", re.IGNORECASE)
# A shorter value would turn up in text by chance.
_MIN_LENGTH = 6
_MIN_VARIABLE_LENGTH = 8
# A longer value is a script or a prompt, of which only some words can be keys.
_MAX_LENGTH = 256
_MAX_DEPTH = 64
# A whole number from this size on may be a key or, under a name that suggests a secret, a PIN.
_MAX_NUMBER = 10**12
_MAX_PIN = 10**5
_PLAIN_WORD = re.compile(r"[A-Za-z][a-z]{0,10}[.,:;!?]?|-?\d{1,8}([.,:]\d{1,8})*(e-?\d+)?|--?[a-z]+([_-][a-z]+)*")
_SNAKE_CASE = re.compile(r"[a-z]{1,12}(_[a-z]{1,12})*")
# What stands between the separators of a name: "train", "HARD", "CartPole", "SmolLM2", "gsm8k", "135M" or a date.
_NAME_PART = re.compile(
    r"([a-z]{1,14}|[A-Z]{1,10}|[a-z]{0,8}([A-Z][a-z]{2,12}){1,4}[A-Z]{0,3})?(\d{1,4}[A-Za-z]?)?|20\d{6}"
)
_FILE_NAME = re.compile(r"[\w./-]+\.(py|js|mjs|ts|sh|rb|jar|json|jsonl|yaml|yml|toml|txt|csv)")
_OWN_KEY = r"rw-[A-Za-z0-9_-]{32}(?![A-Za-z0-9_-])"
_PLACEHOLDER = re.compile(r"<[\w.<> ]+>")

_URL = re.compile(r"""(?<=://)(?:[^\s"'<>`]|<hidden[^\s<>]*>)+""")
_WHOLE_URL = re.compile(r"[\w+]+://\S+")
_HOST = re.compile(r"([\w.-]+|\[[\da-fA-F:.]+\])(:\d+)?")
_API_PATH = re.compile(r"(/(v\d|api|chat|completions|models|mcp|health)?)*")
_PUBLIC_HOSTS = ("huggingface.co", "github.com", "pytorch.org", "docs.pytorch.org", "docs.python.org", "docs.ray.io")
# urllib3 gives a URL's path apart from its host.
_BARE_PATH = re.compile(r"(?<=with url: )/\S+")
_COMMAND = re.compile(r"Command '\[?'?([\w./-]*)((?:(?!Command ').)*)", re.DOTALL)
_COMMAND_END = re.compile(r"' (returned non-zero|timed out after|died with) ")
_SOURCE_LINES = re.compile(r'^([ |]*)(  File "[^"\n]*", line \d.*\n)((?:\1    .*\n?)+)', re.MULTILINE)
_LONG_WORD = re.compile(r"""(?:(?<=["'=])|(?<=Bearer ))[\w+/-]{12,}=*(?=["'&])""")

_live: WeakSet["Secrets"] = WeakSet()
"""The `Secrets` of this process whose values are being hidden."""
_live_lock = threading.Lock()


# Settings


def public_settings(settings: Mapping[str, Any]) -> dict[str, Any]:
    """`settings` are JSON values. Applying this twice changes nothing more."""
    return {name: _setting(name, value) for name, value in settings.items()}


def _setting(name: str, value: Any) -> Any:
    if name == "tasks":
        return [public_settings(task) for task in value]
    if name == "pools":
        return {pool: public_settings(fields) for pool, fields in value.items()}
    if name in ("reward", "group_reward"):
        return _reward(value)
    if name == "optimizer" and isinstance(value, dict):
        args = _option("args", value.get("args", {}), lambda text: text if _is_plain(text) else HIDDEN)
        return _component(value) | {"args": args}
    if name in _COMPONENTS:
        return [_component(each) for each in value] if isinstance(value, list) else _component(value)
    if name == "engine_args":
        return _options(value, _HARMLESS_ENGINE_OPTIONS)
    if _HARMLESS_SETTINGS.fullmatch(name):
        return _map_text(value, _cut_urls)
    if name in ("labels", "image_args", "template_args"):
        return _option(name, value, lambda text: text if _is_plain(text) else HIDDEN)
    return value if isinstance(value, int | float) else _option(name, value, lambda _: HIDDEN)


def _reward(setting: Any) -> Any:
    """A built-in's table has options, which may hold a key. Any other dict or list holds the reward's parts."""
    if isinstance(setting, dict) and setting.get("name") in ("judge", "regex", "reward_model"):
        return _options(setting, _HARMLESS_REWARD_OPTIONS)
    if isinstance(setting, dict):
        return {part: _reward(each) for part, each in setting.items()}
    return [_reward(each) for each in setting] if isinstance(setting, list) else _map_text(setting, _cut_urls)


def _component(setting: Any) -> Any:
    return _options(setting, _HARMLESS_COMPONENT_OPTIONS) if isinstance(setting, dict) else setting


def _options(
    options: Mapping[str, Any], harmless: re.Pattern[str], show: Callable[[str], str] = lambda _: HIDDEN
) -> dict[str, Any]:
    return {
        name: _map_text(value, _cut_urls) if harmless.fullmatch(_snake(name)) else _option(name, value, show)
        for name, value in options.items()
    }


def _option(name: str, value: Any, show: Callable[[str], str]) -> Any:
    """Numbers and switches are harmless. `show` decides about text."""
    is_secret = bool(_SECRET_NAME.search(name))
    if value is None or isinstance(value, float):
        return value
    if isinstance(value, int):
        return value if abs(value) < (_MAX_PIN if is_secret else _MAX_NUMBER) else HIDDEN
    if is_secret:
        return HIDDEN
    if isinstance(value, dict):
        return {key: _option(key, item, show) for key, item in value.items()}
    if isinstance(value, list):
        return [_option(name, item, show) for item in value]
    return show(value) if isinstance(value, str) and not _PLACEHOLDER.fullmatch(value) else value


def public_identity(identity: Mapping[str, Any]) -> dict[str, Any]:
    """What a resume compares. An option in plain words becomes a short digest, so that a change is still noticed.

    Any other text may be a key, which must be free to change. Applying this twice changes nothing more.
    """
    shown = {}
    for name, value in identity.items():
        if isinstance(value, str):
            value = _public_components(value) if name in _COMPONENTS else _cut_urls(value)
        shown[name] = value
    return shown


def _public_components(text: str) -> str:
    """`text` is the components' names, each followed by its options as a JSON object."""
    shown = ""
    while (start := text.find("{")) >= 0:
        try:
            options, end = json.JSONDecoder().raw_decode(text, start)
        except ValueError:
            return shown + text[:start] + HIDDEN
        shown += text[:start] + json.dumps(_options(options, _HARMLESS_COMPONENT_OPTIONS, _digest))
        text = text[end:]
    return shown + text


def _digest(text: str) -> str:
    if not all(re.fullmatch(r"[A-Za-z][a-z]{0,14}|\d{0,4}", word) for word in re.split(r"[^A-Za-z\d-]+", text)):
        return HIDDEN
    return f"<text {blake2b(text.encode(errors='surrogatepass'), digest_size=2).hexdigest()}>"


# Values to look for in text


def new_api_key() -> str:
    """For one of our own servers. Any process can hide it, without having been told of it."""
    return f"rw-{token_urlsafe(24)}"


class Secrets:
    """While this object is alive, its values are hidden in all text. A pickled copy does the same where it arrives."""

    def __init__(self, named: Iterable[tuple[str, str]], public: str = "") -> None:
        """Takes pairs of a name and a value that may be, or may hold, a secret. No part of `public` is one."""
        self._named = list(named)
        self.public = public
        self.in_notes = _markers(self._named, _likely_keys)
        self.in_messages = self.in_notes + _markers(self._named, _possible_keys)
        with _live_lock:
            _live.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Secrets, (self._named, self.public)

    def hide(self, message: str, *keys: str | None) -> str:
        """`without_secrets`, with these values sure to be among those that it hides."""
        return without_secrets(message, *keys)

    @classmethod
    def of_settings(cls, settings: Mapping[str, Any]) -> "Secrets":
        """`settings` are JSON values. A model's or a run's name stays readable even if a variable holds it."""
        shown = public_settings(settings)
        names = [shown["model"], shown["out"], *(f"{task['name']} {task['data']}" for task in shown["tasks"])]
        return cls(_hidden_in("", settings, shown), public=" ".join(names))

    @classmethod
    def of_command(cls, argv: Iterable[str], env: Mapping[str, str]) -> "Secrets":
        words = list(argv)
        named = list(env.items())
        for number, word in enumerate(words[1:], start=1):
            before = words[number - 1]
            if option := re.fullmatch(r"(--?[\w-]+)=(.*)", word):
                named.append((option[1], option[2]))
            else:
                named.append((before if re.fullmatch(r"--?[a-z_-]+", before) else f"argv[{number}]", word))
        return cls(named)


def _hidden_in(name: str, value: Any, shown: Any) -> Iterator[tuple[str, str]]:
    """The names and values of the settings that `public_settings` hid, given what it has `shown`."""
    if value == shown or name in ("labels", "image_args", "template_args"):  # Errors about those must quote them.
        return
    if isinstance(value, dict):
        for key, item in value.items():
            yield from _hidden_in(key, item, shown[key] if isinstance(shown, dict) else HIDDEN)
    elif isinstance(value, list):
        for index, item in enumerate(value):
            yield from _hidden_in(name, item, shown[index] if isinstance(shown, list) else HIDDEN)
    else:
        yield name, str(value)


def _markers(named: Iterable[tuple[str, str]], find: Callable[[str, str], Iterable[str]]) -> _Markers:
    markers = []
    for name, value in named:
        marker = "<hidden:" + re.sub(r"[^\w$\[\]-]", "_", name) + ">"
        for secret in find(name, value.strip()):
            if len(secret) >= _MIN_LENGTH:
                encoded = quote(secret, safe="", errors="replace")
                for spelling in {secret, encoded, unquote(secret), repr(secret)[1:-1], json.dumps(secret)[1:-1]}:
                    markers.append((spelling, marker))
    return tuple(markers)


def _likely_keys(name: str, value: str) -> Iterator[str]:
    """What is a secret by its name or its place, and whatever does not read as words and names."""
    for url in _URL.findall(value):
        yield _split_url(url)[0].rpartition(":")[2]
    if _SECRET_NAME.search(name) and not _WHOLE_URL.fullmatch(value):
        is_ordinary = _AMBIGUOUS_NAME.fullmatch(name) and _SNAKE_CASE.fullmatch(value) and _is_name(value)
        if not is_ordinary:
            yield value
    yield from (key for key in _possible_keys(name, value) if not _is_name(key))
    if not _is_plain(value):
        # A header, a JSON object or a shell's script holds the key among other words.
        for word in re.findall(r"[\w+/.~-]{8,}", _URL.sub("", value)):
            if not (re.fullmatch(r"[A-Za-z_.]{,24}", word) or _is_plain(word) or _is_name(word)):
                yield word
        yield from re.findall(r"(?:Bearer|Basic) ([\w+/.~=-]+)", value)


def _possible_keys(_name: str, value: str) -> Iterator[str]:
    """The value and the fields of its URLs, unless they are plain. A URL's host is harmless."""
    for url in _URL.findall(value):
        credentials, _, path, query = _split_url(url)
        fields = [*credentials.split(":"), *path.split("/"), *re.findall(r"(?:^|[=?#])([^=&?#]+)(?=&|#|$)", query)]
        yield from (field for field in fields if not _is_plain(field))
    if len(value) <= _MAX_LENGTH and not _WHOLE_URL.fullmatch(value) and not _is_plain(value):
        yield value


def _is_name(text: str) -> bool:
    """Whether it reads as a name or a sentence, such as "CartPole-v1", "Qwen/Qwen3-8B" or "What is 2+2?"."""
    if _SECRET_WORD.search(text):
        return False
    if re.fullmatch(r"\d{1,10}", text):
        return True
    parts = re.split(r"[-_./:,+=?'()\s]+", text)
    return all(_NAME_PART.fullmatch(part) or (part.isalpha() and not part.isascii()) for part in parts)


def _is_plain(text: str) -> bool:
    """Whether it is very short, or is made of ordinary words, numbers, names of options and paths."""
    if len(text) < _MIN_LENGTH or all(map(_is_path, text.split(os.pathsep))):
        return True
    return all(_PLAIN_WORD.fullmatch(word) for word in text.split())


def _is_path(text: str) -> bool:
    if not text or _FILE_NAME.fullmatch(text) or os.path.exists(text):
        return True
    top = re.match(r"/[^/\s]+(?=/\S*$)", text)
    return bool(top and os.path.isdir(top[0]))


@lru_cache(maxsize=1)
def _environment_markers(variables: tuple[tuple[str, str], ...]) -> _Markers:
    named = []
    for name, value in variables:
        harmless = _INHERITED_VARIABLES.fullmatch(name) or _DESCRIPTIVE_VARIABLES.fullmatch(name)
        if not harmless and len(value) >= _MIN_VARIABLE_LENGTH:
            named.append((f"${name}", value))
    return _markers(named, _likely_keys)


@lru_cache(maxsize=4)
def _replacer(pairs: _Markers, public: str = "") -> Callable[[str], str]:
    markers = {secret: marker for secret, marker in pairs if secret not in public}
    longest_first = sorted(markers, key=len, reverse=True)
    pattern = re.compile("|".join([r"<hidden:[^\s<>]*>", *map(re.escape, longest_first), _OWN_KEY]))

    def marker_for(match: re.Match[str]) -> str:
        return markers.get(match[0], "<hidden:api_key>" if match[0].startswith("rw-") else match[0])

    return lambda text: pattern.sub(marker_for, text)


def _current_replacer(*, for_notes: bool, extra: _Markers = ()) -> Callable[[str], str]:
    with _live_lock:
        live = list(_live)
    pairs = tuple(pair for secrets in live for pair in (secrets.in_notes if for_notes else secrets.in_messages))
    pairs += extra + _environment_markers(tuple(os.environ.items()))
    return _replacer(pairs, " ".join(secrets.public for secrets in live))


def harmless_environment() -> dict[str, str]:
    return {name: value for name, value in os.environ.items() if _INHERITED_VARIABLES.fullmatch(name)}


# Text


def without_variables(text: str) -> str:
    """For text that a model will read, which must not depend on what else is running in the process."""
    return _replacer(_environment_markers(tuple(os.environ.items())))(text)


def without_secrets(message: str, *keys: str | None) -> str:
    """For an error, a traceback or a line of a log."""
    extra = _markers([("key", key) for key in keys if key], lambda _, key: [key])
    message = _cut_urls(_current_replacer(for_notes=False, extra=extra)(message))
    message = _BARE_PATH.sub(lambda match: _shown_path(match[0]), message)
    message = _COMMAND.sub(_cut_command, message)
    return _SOURCE_LINES.sub(lambda match: match[1] + match[2] + _LONG_WORD.sub(_cut_literal, match[3]), message)


def hide_in_error(error: BaseException | None) -> None:
    """Our errors quote what workers and servers said, and end up in a job's log."""
    if isinstance(error, RunError | SettingsError):
        error.args = (without_secrets(str(error)),)


def public_episode(entry: Mapping[str, Any]) -> dict[str, Any]:
    """For the fields of an episode or of its score. Examples, messages and tokens are training data, and stay."""
    # Finding the secrets reads the whole environment, and most episodes have no notes to hide them in.
    has_notes = entry.get("info") or any(turn.get("info") for turn in entry.get("turns", ()))
    return _public_entry(entry, _current_replacer(for_notes=True) if has_notes else str)


def public_messages(reason: str | None, output: str | None, logged: Mapping[str, float] | None) -> dict[str, Any]:
    """Those of these fields of an episode that are not empty. A metric's name may have been made from an error."""
    shown: dict[str, Any] = {}
    if reason:
        shown["reason"] = without_secrets(reason)
    if output:
        shown["output"] = without_secrets(output)
    if logged:
        # A name is one line, and one call for all of them reads the environment only once.
        names = without_secrets("\n".join(logged)).split("\n")
        if len(names) != len(logged):
            names = list(map(without_secrets, logged))
        shown["logged"] = dict(zip(names, logged.values(), strict=True))
    return shown


def _public_entry(entry: Mapping[str, Any], replace: Callable[[str], str]) -> dict[str, Any]:
    shown = dict(entry)
    shown |= public_messages(shown.get("reason"), shown.get("output"), shown.get("logged"))
    if shown.get("info"):
        shown["info"] = _map_text(shown["info"], replace)
    if shown.get("turns"):
        shown["turns"] = [_public_entry(turn, replace) for turn in shown["turns"]]
    return shown


def _cut_urls(text: str) -> str:
    return _URL.sub(_cut_url, text)


def _cut_url(match: re.Match[str]) -> str:
    """Services put keys in the password, the path and the query."""
    url = match[0].rstrip(".,:;)")
    punctuation = match[0][len(url) :]
    if not url or url.startswith("/"):  # As in file:///path
        return match[0]
    _, host, path, _ = _split_url(url)
    if not (_HOST.fullmatch(host) or re.fullmatch(r"<hidden[^\s<>]*>(:\d+)?", host)):
        return HIDDEN + punctuation
    path = path if host in _PUBLIC_HOSTS else _shown_path(path)
    return host + path + punctuation


def _split_url(url: str) -> tuple[str, str, str, str]:
    """The credentials, host, path and query of what follows "://". Unlike `urlsplit`, it takes any text."""
    match = re.fullmatch(r"(?:([^/?#]*)@)?([^/?#]*)([^?#]*)(.*)", url)
    assert match
    return match[1] or "", match[2], match[3], match[4]


def _shown_path(path: str) -> str:
    return path if _API_PATH.fullmatch(path) else f"/{HIDDEN}"


def _cut_command(match: re.Match[str]) -> str:
    """`subprocess` quotes a whole command line in its errors."""
    ends = [end.start() for end in _COMMAND_END.finditer(match[2])]
    return f"Command '{match[1]}{match[2][ends[-1] :]}" if ends else match[0]


def _cut_literal(match: re.Match[str]) -> str:
    """A traceback quotes source code, where a key may stand in quotes. Names such as "expected_answer" stay."""
    return match[0] if re.fullmatch(r"[a-z]{1,12}(_[a-z]{1,12})*|[A-Z]{1,12}(_[A-Z]{1,12})+", match[0]) else HIDDEN


def _map_text(value: Any, change: Callable[[str], str], parents: tuple[int, ...] = ()) -> Any:
    if isinstance(value, str):
        return change(value)
    if isinstance(value, bytes):  # Such as a program's output. Latin-1 gives every other byte back as it was.
        return change(value.decode("latin-1")).encode("latin-1", errors="replace")
    if not isinstance(value, dict | list):
        return value
    if id(value) in parents or len(parents) > _MAX_DEPTH:  # The journal cuts such values short in the same way.
        return "..."
    parents = (*parents, id(value))
    if isinstance(value, dict):
        return {_map_text(key, change): _map_text(item, change, parents) for key, item in value.items()}
    return [_map_text(item, change, parents) for item in value]


def _snake(option: str) -> str:
    return option.lstrip("-").replace("-", "_")
