import pytest

from rollwright.config.loading import read_config
from rollwright.config.settings import parse_settings
from rollwright.types.errors import SettingsError

CONFIG = """
model = "owner/name"
out = "runs/qa"
epochs = 2

[[tasks]]
name = "qa"
agent = "task.py:solve"
data = "train.jsonl"
eval_data = "task.py:make"
reward = ["task.py:a"]
group_reward = { rank = "task.py:b" }
"""


@pytest.fixture
def config(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "project").mkdir()
    path = tmp_path / "project" / "run.toml"
    path.write_text(CONFIG, encoding="utf-8-sig", newline="\r\n")
    return path


def test_paths_are_relative_to_the_file(config):
    settings, folder = parse_settings(read_config("project/run.toml", [])), config.parent
    task = settings.tasks[0]
    assert (settings.model, settings.out) == ("owner/name", folder / "runs/qa")
    assert (task.agent, task.data) == (f"{folder}/task.py:solve", f"{folder}/train.jsonl")
    assert task.eval_data == f"{folder}/task.py:make"
    assert (task.reward, task.group_reward) == ([f"{folder}/task.py:a"], {"rank": f"{folder}/task.py:b"})


def test_a_model_folder_beside_the_file_wins_over_a_hub_name(config):
    (config.parent / "owner/name").mkdir(parents=True)
    assert read_config(config, [])["model"] == str(config.parent / "owner/name")


def test_paths_in_overrides_are_relative_to_the_working_directory(config, tmp_path):
    values = read_config(config, ["out=2024", "tasks.qa.data=other.jsonl", "tasks.0.reward=r.py:f"])
    assert values["out"] == str(tmp_path / "2024")
    assert values["tasks"][0]["data"] == str(tmp_path / "other.jsonl")
    assert values["tasks"][0]["reward"] == f"{tmp_path}/r.py:f"


def test_overrides_take_toml_values_bare_strings_and_dotted_keys(config):
    overrides = ["lr=1e-5", "precision=bf16", "pools.x.kind=agent", "pools.x.replicas=2", "tasks.qa.max_tokens=64"]
    settings = parse_settings(read_config(config, [*overrides, "tasks.0.template_args.enable_thinking=false"]))
    assert (settings.lr, settings.precision, settings.pools["x"].replicas) == (1e-5, "bf16", 2)
    assert (settings.tasks[0].max_tokens, settings.tasks[0].template_args) == (64, {"enable_thinking": False})


def test_an_empty_override_brings_the_default_back(config):
    settings = parse_settings(read_config(config, ["tasks.qa.eval_data=", "epochs=", "lora="]))
    assert (settings.tasks[0].eval_data, settings.epochs) == (None, 1)


def test_overriding_the_length_replaces_the_other_measure(config):
    assert "epochs" not in read_config(config, ["steps=5"])
    config.write_text(CONFIG.replace("epochs", "steps"))
    assert "steps" not in read_config(config, ["epochs=5"])
    with pytest.raises(SettingsError, match="Keep only one"):
        parse_settings(read_config(config, ["steps=5", "epochs=5"]))


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("steps", "key=value"),
        ("=3", "key=value"),
        ("tasks.qaa.weight=2", "Did you mean `qa`"),
        ("tasks.1.weight=2", "no entry '1'"),
        ("out.name=x", "not a table"),
    ],
)
def test_a_bad_override_is_explained(config, override, message):
    with pytest.raises(SettingsError, match=message):
        read_config(config, [override])


@pytest.mark.parametrize(("content", "message"), [(b"a = 1\nb = x", "line 2"), (b"a = '\x81'", "UTF-8")])
def test_a_bad_file_is_explained(config, content, message):
    config.write_bytes(content)
    with pytest.raises(SettingsError, match=message):
        read_config(config, [])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16", "cp1252"])
def test_a_config_is_read_as_windows_saves_it(config, encoding):
    config.write_text(CONFIG.replace("runs/qa", "runs/café"), encoding)
    assert read_config(config)["out"] == str(config.parent / "runs/café")


def test_names_of_built_in_rewards_and_of_data_sets_are_not_paths(config):
    overrides = ["tasks.qa.reward=math", "tasks.qa.data=openai/gsm8k:main:train[:10%]", "tasks.qa.columns.target=2024"]
    task = parse_settings(read_config(config, [*overrides, "tasks.qa.eval_data=code/task.py:make"])).tasks[0]
    assert (task.reward, task.data, task.columns) == ("math", "openai/gsm8k:main:train[:10%]", {"target": "2024"})
    assert task.eval_data == f"{config.parent.parent}/code/task.py:make"
