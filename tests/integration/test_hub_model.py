"""A run on a Hub model keeps its commit, whatever is pushed later."""

import copy
import json
import os
import pickle
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
from transformers import AutoModelForCausalLM

import rollwright as rw
from flat_reference import flat_logprobs, plain_model
from integration.mock_hub import NAME, serving
from model.checkpoints import edit, peft_model, save_adapter, save_with_code
from rollwright.config.settings import Settings, parse_settings
from rollwright.store.folder import RunFolder
from rollwright.types.errors import SettingsError
from rollwright.utils.model_source import pin_model
from store.folders import TASK, attempt
from tiny_models import detokenize
from tiny_vision_models import save_tiny_vision_model

SCRIPT = """
import json, sys, rollwright as rw

def vowels(episode):
    return sum(letter in "aeiou" for letter in episode.answer) + int(episode.id[-1]) / 10

task = rw.Task("t", data=[{"prompt": "say a"}], eval_data=[{"prompt": "say b"}], reward=vowels, max_tokens=4)
rw.train(tasks=[task], out="out", groups_per_step=1, group_size=2, lora=2, lr=1e-2, **json.loads(sys.argv[1]))
"""


def train(folder, hub, cache, offline=False, **settings):
    variables = {"HF_ENDPOINT": hub.url, "HF_HUB_CACHE": str(folder / cache), "HF_HUB_OFFLINE": str(int(offline))}
    command = [sys.executable, "-c", SCRIPT, json.dumps({"model": NAME} | settings)]
    environment = os.environ | variables | {"HF_TOKEN": "unused", "HF_MODULES_CACHE": str(folder / cache / "code")}
    done = subprocess.run(command, cwd=folder, env=environment, capture_output=True, text=True, timeout=300)
    assert done.returncode == 0, done.stderr


def test_a_lora_run_keeps_its_base_after_a_push_on_a_fresh_machine_and_offline(tiny, tmp_path):
    base = shutil.copytree(tiny(), tmp_path / "base", ignore=shutil.ignore_patterns("*.safetensors"))
    AutoModelForCausalLM.from_pretrained(tiny()).save_pretrained(base, max_shard_size="20KB")
    assert len(list(base.glob("*.safetensors"))) > 1
    (base / "model.onnx").write_text("never needed")
    pushed = shutil.copytree(tiny("gentle"), tmp_path / "pushed")
    (pushed / "chat_template.jinja").write_text("{{ raise_exception('the template of the later commit') }}")
    with serving() as hub:
        commit = hub.push(base)
        train(tmp_path, hub, "cache", steps=1)
        hub.push(pushed)
        pools = {"sampler": {"kind": "sampler"}, "learner": {"kind": "learner"}}
        train(tmp_path, hub, "empty cache", steps=2, pools=pools)
        assert {each for each, _ in hub.downloads} == {commit}
        assert (commit, "model.onnx") not in hub.downloads
        train(tmp_path, hub, "empty cache", offline=True, steps=3)

    run = rw.open_run(tmp_path / "out")
    assert json.loads((run.path / "run.json").read_text())["identity"]["model_commit"] == commit
    adapter = json.loads((run.path / "adapter/adapter_config.json").read_text())
    assert (adapter["base_model_name_or_path"], adapter["revision"]) == (NAME, commit)
    assert max(row["logprob_gap"] for row in run.metrics()) < 1e-4
    first, *_, last = (episode.turns[0] for episode in run.episodes("eval"))
    for turn, folder in ((first, base), (last, run.model_path)):
        expected = flat_logprobs(plain_model(folder), turn.prompt_ids, turn.token_ids)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)
    # The adapter leaves the embeddings alone, so the merged model shows which base it has.
    embeddings = [plain_model(folder).get_input_embeddings().weight for folder in (run.model_path, base, pushed)]
    assert embeddings[0].equal(embeddings[1]) and not embeddings[0].equal(embeddings[2])


def test_a_run_on_an_adapter_keeps_it_and_its_base_with_the_bases_code_after_a_push(tiny, tmp_path):
    save_with_code(tiny(), base := tmp_path / "base", "on_the_hub")
    plain = plain_model(tiny())
    plain.model.layers[0].mlp.register_forward_hook(lambda _module, _inputs, output: 2 * output)
    given = save_adapter("owner/base", adapter := tmp_path / "adapter", copy.deepcopy(plain))
    (adapter / "chat_template.jinja").write_text("{{ messages[0].content }}?")
    with serving() as hub:
        commits = hub.push(adapter), hub.push(base, "owner/base")
        train(tmp_path, hub, "cache", steps=1, trust_remote_code=True)
        edit(adapter / "adapter_config.json", lora_alpha=100)
        hub.push(adapter), hub.push(tiny("gentle"), "owner/base")
        pools = {"sampler": {"kind": "sampler"}, "learner": {"kind": "learner", "replicas": 2}}
        train(tmp_path, hub, "empty cache", steps=2, trust_remote_code=True, pools=pools)
        assert {each for each, _ in hub.downloads} == set(commits)

    run = rw.open_run(tmp_path / "out")
    saved = json.loads((run.adapter_path / "adapter_config.json").read_text())
    assert (saved["base_model_name_or_path"], saved["revision"]) == ("owner/base", commits[1])
    assert (run.model_path / "layers_own.py").exists()
    assert max(row["logprob_gap"] for row in run.metrics()) < 1e-4
    first, *_, last = (episode.turns[0] for episode in run.episodes("eval"))
    assert detokenize(first.prompt_ids) == "say b?"
    for turn, model in ((first, given), (last, peft_model(plain, run.adapter_path))):
        expected = flat_logprobs(model, turn.prompt_ids, turn.token_ids)
        assert turn.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@pytest.fixture
def hub(tmp_path, monkeypatch):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/config.json").write_text("{}")
    with serving() as hub:
        monkeypatch.setenv("HF_ENDPOINT", hub.url)
        monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setenv("HF_HUB_OFFLINE", "0")
        monkeypatch.setenv("HF_TOKEN", "unused")
        hub.push(tmp_path / "files")
        yield hub


def start(path):
    """Returns the commit that the workers are given."""
    settings, folder = parse_settings({"model": NAME, "tasks": TASK, "out": path, "steps": 5}), RunFolder(path)
    folder.resume({"model": NAME}, 5)
    settings = folder.pin_model(settings)
    folder.begin(settings, {"model": NAME})
    folder.close()
    manifest, model = json.loads((path / "run.json").read_text()), pickle.loads(pickle.dumps(settings.model))
    assert (manifest["settings"]["model"], manifest["identity"]["model_commit"]) == (model, model.commit)
    return model.commit


def test_a_run_with_no_recorded_commit_takes_the_cached_one_and_keeps_it(hub, tmp_path):
    first = hub.main
    pin_model(NAME)  # It fills the cache.
    attempt(tmp_path / "run", steps=1)
    second = hub.push(tmp_path / "files")
    assert start(tmp_path / "run") == first
    assert start(tmp_path / "new") == second
    assert start(tmp_path / "run") == first
    (tmp_path / "run/run.json").write_text('{"kind": "rollwright-run", "format": 2, "identity": {}}')
    assert start(tmp_path / "run") == first


def test_a_run_with_no_recorded_commit_and_no_cache_takes_the_newest(hub, tmp_path):
    attempt(tmp_path / "run", steps=1)
    assert start(tmp_path / "run") == hub.main


def test_a_start_that_did_nothing_is_not_held_to_its_commit(hub, tmp_path):
    start(tmp_path / "run")
    mended = hub.push(tmp_path / "files")
    assert start(tmp_path / "run") == mended


def test_offline_the_cached_commit_is_taken(hub, tmp_path, monkeypatch):
    cached = pin_model(NAME).commit
    hub.push(tmp_path / "files")
    with pytest.raises(SettingsError, match="Cannot load the model 'owner/other'"):
        pin_model("owner/other")
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    assert start(tmp_path / "run") == cached
    with pytest.raises(SettingsError, match="Cannot load the model 'owner/other'"):
        pin_model("owner/other")


def test_a_repository_is_an_adapter_unless_it_has_whole_weights_and_its_base_must_exist(hub, tiny, tmp_path):
    save_adapter("owner/base", adapter := tmp_path / "adapter", plain_model(tiny()))
    shutil.copy(f"{tiny()}/config.json", adapter)
    hub.push(adapter)
    with pytest.raises(SettingsError, match="names the base 'owner/base', which is no folder, and cannot be downl"):
        pin_model(NAME)
    first, _ = hub.push(tiny(), "owner/base"), hub.push(tiny(), "owner/base")
    edit(adapter / "adapter_config.json", revision=first)
    assert pin_model(str(adapter)).base.commit == first
    hub.push(shutil.copytree(tiny(), adapter, dirs_exist_ok=True))
    assert pin_model(NAME).base is None


def test_a_vision_model_gets_its_processor_from_the_same_commit(hub, tmp_path):
    save_tiny_vision_model("idefics3", tmp_path / "vision")
    hub.push(tmp_path / "vision")
    settings = Settings.model_construct(model=pin_model(NAME))
    hub.push(tmp_path / "files")
    worker = (
        "import pickle, sys; from rollwright.model.startup import with_model_folder; "
        "print(with_model_folder(pickle.load(sys.stdin.buffer)).model)"
    )
    folder = Path(
        subprocess.check_output([sys.executable, "-c", worker], input=pickle.dumps(settings)).decode().strip()
    )
    downloaded, pushed = (
        {file.name: file.read_bytes() for file in each.iterdir()} for each in (folder, tmp_path / "vision")
    )
    assert downloaded == pushed
