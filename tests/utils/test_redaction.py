"""What is hidden, and what must stay readable."""

import asyncio
import base64
import gc
import json
import pickle
import random
import string
import subprocess
import traceback
import uuid
from copy import deepcopy
from types import SimpleNamespace
from typing import Literal, get_args, get_origin
from urllib.parse import quote

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer as Serving
from typer.testing import CliRunner

import rollwright as rw
from monitor.journals import add_step, episode, new_run, writing
from rollwright.algorithms.algorithm import BUILT_INS
from rollwright.cli.main import app
from rollwright.config.algorithm import load_components
from rollwright.config.settings import Settings, parse_settings
from rollwright.monitor.progress import Progress
from rollwright.rollout.tools import run_call
from rollwright.store.manifest import read_manifest, secrets_of, write_manifest
from rollwright.utils import http
from rollwright.utils.redaction import Secrets, public_episode, public_identity, public_settings, without_secrets

KEY = "Zq81xTkey55"


def settings_of(out, task=None, **values):
    task = rw.Task("t", **{"data": [{}], "reward": "math"} | (task or {}))
    return parse_settings({"model": "owner/name", "out": out, "tasks": task, **values})


def engine(**engine_args):
    return {"pools": {"s": {"kind": "sampler", "backend": "vllm", "engine_args": engine_args}}}


@pytest.mark.parametrize(
    ("values", "secret"),
    [
        ({"advantage": {"name": "a.py:f", "api_key": KEY}}, KEY),
        ({"shaping": ["overlong", {"name": "a.py:f", "vendor": {"login": ["me", KEY]}}]}, KEY),
        ({"loss": {"name": "a.py:f", "password": "swordfish"}}, "swordfish"),
        ({"loss": {"name": "a.py:f", "pin": 48151623}}, "48151623"),
        (engine(licence=KEY), KEY),
        (engine(extra=json.dumps({"anything": KEY})), KEY),
        (engine(tokenizer=f"https://store.invalid/t?signature={KEY}"), KEY),
        ({"pools": {"r": {"kind": "reward", "url": f"https://rewards.invalid/hooks/{KEY}"}}}, KEY),
        ({"pools": {"r": {"kind": "reward", "url": f"https://me:{KEY}@rewards.invalid"}}}, KEY),
    ],
)
def test_a_secret_setting_is_not_in_run_json_nor_in_a_message_that_quotes_it(tmp_path, values, secret):
    settings = settings_of(tmp_path, **values)
    write_manifest(tmp_path, settings, {})
    assert secret not in (tmp_path / "run.json").read_text()
    shown = read_manifest(tmp_path)["settings"]
    assert public_settings(shown) == shown
    kept = secrets_of(settings)
    with pytest.raises(rw.RunError), Progress(tmp_path / "train.log", 1) as progress:
        progress.note(f"The service does not know {secret}.")
        raise rw.RunError(f"It refused {secret!r}.")
    log = (tmp_path / "train.log").read_text()
    assert secret not in log and "does not know <hidden:" in log and "It refused '<hidden:" in log
    del kept


@pytest.mark.parametrize(
    "values",
    [
        engine(phrase="opensesame"),
        {"image_args": {"licence": KEY}},
        {"task": {"template_args": {"licence": KEY}}},
        {"pools": {"a": {"kind": "agent", "labels": {"licence": KEY}}}},
        {"task": {"data": f"https://data.invalid/{KEY}/train.jsonl"}},
    ],
)
def test_text_under_an_unknown_name_is_not_in_run_json(tmp_path, values):
    write_manifest(tmp_path, settings_of(tmp_path, **values), {})
    assert not any(word in (tmp_path / "run.json").read_text() for word in (KEY, "opensesame"))


def test_our_own_settings_and_the_options_of_built_in_parts_are_shown():
    for name, field in Settings.model_fields.items():
        for annotation in (field.annotation, *get_args(field.annotation)):
            for choice in get_args(annotation) if get_origin(annotation) is Literal else ():
                assert public_settings({name: choice}) == {name: choice}
    for key, built_ins in BUILT_INS.items():
        for name in built_ins:
            [component] = load_components(key, name, built_ins)
            options = json.loads(json.dumps(component.options))
            assert public_settings({key: {"name": name, **options}}) == {key: {"name": name, **options}}
            assert public_identity({key: f"{name} {json.dumps(options)}"}) == {key: f"{name} {json.dumps(options)}"}


def test_a_part_with_no_name_is_refused_without_its_options_values():
    with pytest.raises(rw.SettingsError, match=r"a table of \['nam', 'api_key'\]") as error:
        load_components("advantage", {"nam": "grpo", "api_key": KEY}, BUILT_INS["advantage"])
    assert KEY not in str(error.value)


def test_an_identity_tells_changed_options_apart_but_not_changed_keys():
    def identity(**options):
        return public_identity({"shaping": f"a, b {json.dumps({'scale': 2, 'mode': 'mean'} | options)}, c {{}}"})

    assert identity(vendor=KEY, api_key="first") == identity(vendor="sk-rotated", api_key="second")
    assert identity() != identity(mode="top_k") and identity() != identity(scale=3)
    shown = identity(vendor=KEY)
    assert public_identity(shown) == shown and KEY not in str(shown) and "mean" not in str(shown)


@pytest.mark.parametrize(
    ("message", "shown"),
    [
        (f"403 for url: https://api.invalid/{KEY}/score.", "403 for url: https://api.invalid/<hidden>."),
        (f"at 'wss://me:{KEY}@[::1]:80/v1?key={KEY}'", "at 'wss://[::1]:80/v1'"),
        (f"(postgres://me:a/{KEY}@db.invalid/main)", "(postgres://<hidden>)"),
        (f"exceeded with url: /score?key={KEY} (Caused", "exceeded with url: /<hidden> (Caused"),
        (str(subprocess.CalledProcessError(2, ["curl", "-u", KEY])), "Command 'curl' returned non-zero exit status 2."),
        (
            "\n".join([str(subprocess.TimeoutExpired(f"curl \\\n -u {KEY}", 5))] * 2),
            "\n".join(["Command 'curl' timed out after 5 seconds"] * 2),
        ),
        (str(subprocess.TimeoutExpired(f"curl -u {KEY}", 5)), "Command 'curl' timed out after 5 seconds"),
    ],
)
def test_urls_and_command_lines_are_cut_to_their_harmless_parts(message, shown):
    assert without_secrets(message) == shown == without_secrets(shown)


def test_a_traceback_loses_a_key_in_its_source_and_keeps_the_rest():
    try:
        {"api_key": "Zq81xTkey55-in-source"}["expected_answer"]
    except KeyError:
        text = traceback.format_exc()
    assert without_secrets(text) == text.replace(f"{KEY}-in-source", "<hidden>") != text


@pytest.mark.parametrize("value", [KEY, "lowercaseandlong", 'p@ss/w"rd+1', "48151623424815"])
def test_the_value_of_any_variable_is_hidden_in_each_spelling(monkeypatch, value):
    monkeypatch.setenv("ANY_NAME", value)
    for spelling in (value, quote(value, safe=""), json.dumps(value)[1:-1]):
        assert without_secrets(f"no user {spelling}!") == "no user <hidden:$ANY_NAME>!"


def test_ordinary_messages_are_left_as_they_are(monkeypatch, tmp_path):
    variables = {"APP_ENV": "production", "OUT": f"{tmp_path}/new/run", "VERSION": "3.11.10.2", "SCRIPT": "my_agent.py"}
    for name, value in (variables | {"SERVER": "http://127.0.0.1:8000/v1"}).items():
        monkeypatch.setenv(name, value)
    message = f"{variables} http://127.0.0.1:8000/v1/chat/completions https://huggingface.co/a/b file:///a/b ://"
    assert without_secrets(message) == message


def noted(value):
    return public_episode({"info": {"note": value}})["info"]["note"]


NAMES = ["CartPole-v1", "gsm8k_train", "Qwen/Qwen2.5-0.5B-Instruct", "noninteractive", "us-east-1", "HARD_MODE"]
NAMES += ["What is 2+2?", "1234567890", "Ünïcödé wörds", "gpt-4o-mini-20240718", "SmolLM2-135M", "my_pkg.agent2"]


@pytest.mark.parametrize("name", NAMES)
def test_a_note_stays_if_it_equals_a_variable_a_word_of_a_command_or_an_option(monkeypatch, tmp_path, name):
    monkeypatch.setenv("ANY_NAME", name)
    assert without_secrets(f"unknown: {name}") == f"unknown: {name}"
    kept = Secrets.of_command(["a", name, "--env", name, f"--set={name}"], {"TASK": name})
    kept = kept, secrets_of(settings_of(tmp_path, advantage={"name": "a.py:f", "mode": name}))
    assert noted(name) == name
    del kept


def test_a_key_to_sort_by_is_no_secret(tmp_path):
    kept = Secrets.of_command(["a", "--sort-key", "reward"], {})
    kept = kept, secrets_of(settings_of(tmp_path, advantage={"name": "a.py:f", "key": "length"}))
    assert without_secrets("reward 0.5, length 12") == noted("reward 0.5, length 12") == "reward 0.5, length 12"
    del kept


@pytest.mark.parametrize(
    ("option", "key"), [("--api-key", "swordfish"), ("--token", "bluewhale"), ("-x", "my-secret-word"), ("-x", KEY)]
)
def test_a_note_loses_a_key_in_its_text_its_bytes_and_its_names(option, key):
    kept = Secrets.of_command(["a", option, key], {})
    marker = f"<hidden:{option}>"
    assert noted({key: [key, b"\xff" + key.encode()]}) == {marker: [marker, b"\xff" + marker.encode()]}
    del kept


def test_a_message_also_loses_an_argument_that_only_may_be_a_key():
    assert Secrets.of_command(["a", "-x", "blue-whale-42"], {}).hide("no blue-whale-42") == "no <hidden:-x>"


def test_random_keys_of_the_usual_shapes_are_hidden_under_any_name(monkeypatch):
    rng, letters = random.Random(0), string.ascii_letters + string.digits
    for _ in range(50):
        for key in (
            "".join(rng.choices(letters, k=16)),
            "hf_" + "".join(rng.choices(string.ascii_letters, k=34)),
            "AKIA" + "".join(rng.choices(string.ascii_uppercase + string.digits, k=16)),
            rng.randbytes(16).hex(),
            str(uuid.UUID(bytes=rng.randbytes(16))),
            base64.b64encode(rng.randbytes(30)).decode(),
        ):
            monkeypatch.setenv("ANY_NAME", key)
            assert noted(key) == "<hidden:$ANY_NAME>"


def test_the_name_of_the_model_or_the_run_is_readable_even_if_a_variable_holds_it(monkeypatch, tmp_path):
    monkeypatch.setenv("MODEL", "owner/Name-8B")
    monkeypatch.setenv("RUN", "sweep-lr3-b")
    kept = secrets_of(settings_of(tmp_path / "sweep-lr3-b", model="owner/Name-8B"))
    assert without_secrets("owner/Name-8B is in sweep-lr3-b") == "owner/Name-8B is in sweep-lr3-b"
    del kept


def test_training_data_stays_whole(monkeypatch):
    monkeypatch.setenv("ANY_NAME", KEY)
    link = "https://shop.invalid/cart?item=1"
    turn = {"messages": [{"content": KEY}], "text": KEY, "info": {"seen": [KEY]}}
    entry = {"example": {"q": KEY}, "reason": KEY, "info": {"stdout": f"{KEY} {link}", "n": 1}, "turns": [turn]}
    before, marker = deepcopy(entry), "<hidden:$ANY_NAME>"
    changed = {"reason": marker, "info": {"stdout": f"{marker} {link}", "n": 1}}
    assert public_episode(entry) == before | changed | {"turns": [turn | {"info": {"seen": [marker]}}]}
    assert entry == before


def test_the_model_reads_a_tools_error_without_the_key(monkeypatch):
    def search():
        raise OSError(f"403 for https://api.invalid/find?q=cats&key={KEY}")

    monkeypatch.setenv("SEARCH", KEY)
    call = SimpleNamespace(name="search", arguments="{}", error=None)
    said, _ = asyncio.run(run_call(call, {"search": SimpleNamespace(function=search, arguments=None)}))
    assert said == "Error: OSError: 403 for https://api.invalid/find?q=cats&key=<hidden:$SEARCH>"


def test_secrets_travel_with_their_owner_and_go_with_it():
    packed = pickle.dumps(Secrets([("licence", "Another-key-77")]))
    gc.collect()
    assert without_secrets("Another-key-77") == "Another-key-77"
    copy = pickle.loads(packed)
    assert without_secrets("Another-key-77") == "<hidden:licence>"
    del copy


def test_a_server_that_quotes_its_path_and_its_token_gives_neither_away():
    async def refuse(request):
        return web.Response(status=403, text=f"No {request.rel_url} for {request.headers['Authorization']}")

    async def ask():
        server = web.Application()
        server.router.add_get("/{path:.*}", refuse)
        async with Serving(server, host="127.0.0.1") as serving:
            url = f"{serving.make_url('')}/score/In-path-11?code=In-query-22"
            return await http.request("GET", url, token="In-header-33", seconds=60, most_bytes=1000)

    assert asyncio.run(ask()).data == b"No /score/<hidden:url>?code=<hidden:url> for Bearer <hidden:key>"


def test_a_report_of_a_folder_that_holds_keys_in_clear_has_none(tmp_path):
    path = new_run(tmp_path / "run", advantage={"name": "<f>", "api_key": KEY}, **engine(licence=KEY))
    identity = {"identity": {"advantage": f'f {{"api_key": "{KEY}"}}'}}
    (path / "run.json").write_text(json.dumps(read_manifest(path) | identity))
    failed = [episode("g1", index) for index in range(2)]
    reasons = f"at https://r.invalid/{KEY} answered 403", str(subprocess.CalledProcessError(1, ["a", "--key", KEY]))
    for each, reason in zip(failed, reasons, strict=True):
        each.status, each.reason, each.reward, each.turns = "failed", reason, None, []
    with pytest.MonkeyPatch.context() as patch, writing(path) as journal:
        patch.setattr("rollwright.store.journal.public_episode", dict)
        add_step(journal, 1, failed)
    assert CliRunner().invoke(app, ["view", str(path), "--html", str(tmp_path / "a.html")]).exit_code == 0
    report = (tmp_path / "a.html").read_text()
    assert KEY not in report and "answered 403" in report and "exit status 1" in report
