import json
import os
import platform
import re
from importlib.metadata import version

import pytest

import rollwright as rw
from rollwright.config.settings import parse_settings
from rollwright.store.folder import RunFolder
from rollwright.store.manifest import read_manifest, write_manifest


def written(out, **values):
    task = rw.Task("t", data=[{}], reward="math")
    write_manifest(out, parse_settings({"model": "owner/name", "out": out, "tasks": task, **values}), {})
    return read_manifest(out)


def test_each_changed_environment_of_a_run_is_kept(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    first = written(tmp_path)["environment"]
    assert (first["python"], first["packages"]["torch"]) == (platform.python_version(), version("torch"))
    assert 1 <= first["cores"] <= os.cpu_count() and first["memory_gb"] > 0 and first["gpus"] == []
    assert written(tmp_path)["earlier_environments"] == []

    (tmp_path / "nvidia-smi").write_text("#!/bin/sh\necho 'NVIDIA H100 80GB HBM3, 81559 MiB, 570.1'\n")
    (tmp_path / "nvidia-smi").chmod(0o755)
    for manifest in (written(tmp_path), written(tmp_path)):
        gpu = {"name": "NVIDIA H100 80GB HBM3", "memory": "81559 MiB", "driver": "570.1"}
        assert manifest["environment"] == first | {"gpus": [gpu]}
        assert manifest["earlier_environments"] == [first]


def test_secrets_in_pools_are_left_out_and_the_rest_is_kept(tmp_path):
    kept = {"max-num-batched-tokens": 8, "tokenizer": "owner/name", "tokenizer-mode": "auto"}
    secret = {"api-key": ["hunter2"], "hf_token": "hunter2", "loader": {"AWS_SECRET_ACCESS_KEY": "hunter2"}}
    secret |= {"extra": '{"password": "hunter2"}', "weights": "https://store.invalid/m?signature=hunter2"}
    pools = {
        "token": {"kind": "sampler", "backend": "vllm", "engine_args": kept | secret},
        "r": {"kind": "reward", "url": "https://me:hunter2@x@rewards.invalid:8443/hunter2?code=hunter2"},
        "a": {"kind": "agent", "packages": ["env @ git+https://hunter2@git.invalid/env.git"]},
    }
    saved = written(tmp_path, pools=pools, runtime="ray")["settings"]["pools"]
    assert "hunter2" not in json.dumps(saved)
    assert kept.items() <= saved["token"]["engine_args"].items()
    assert saved["r"]["url"] == "https://rewards.invalid:8443/<hidden>"
    assert saved["a"]["packages"] == ["env @ git+https://git.invalid/<hidden>"]


@pytest.mark.parametrize(
    ("damage", "word"),
    [
        (lambda data: b"", "empty"),
        (lambda data: data[: len(data) // 2], "damaged"),
        (lambda data: bytes(len(data)), "damaged"),
        (lambda data: data.replace(b"rollwright-run", b"rollwright-ruo"), "damaged"),
        (lambda data: data.replace(b'"identity": {}', b'"identity": []'), "damaged"),
    ],
)
def test_a_damaged_run_json_is_called_so_and_the_advice_works(tmp_path, damage, word):
    written(tmp_path)
    (tmp_path / "journal").mkdir()
    (tmp_path / "journal/000001.seg").touch()
    path = tmp_path / "run.json"
    path.write_bytes(damaged := damage(path.read_bytes()))
    for use in (lambda: rw.open_run(tmp_path), RunFolder(tmp_path).check_usable):
        with pytest.raises(rw.SettingsError, match=f"run.json is {word}") as refusal:
            use()
    assert path.read_bytes() == damaged
    path.write_text(re.search(r"write (\{.*\}) into it", str(refusal.value))[1])
    RunFolder(tmp_path).check_usable()
    assert rw.open_run(tmp_path).path == tmp_path


def test_a_run_of_the_first_format_is_read_and_a_resume_gives_it_the_second(tmp_path):
    (tmp_path / "run.json").write_text(json.dumps(written(tmp_path) | {"format": 1}))
    assert read_manifest(tmp_path)["format"] == 1
    assert written(tmp_path)["format"] == 2
