import itertools
import os

import torch

from dying_disk import killed_after
from rollwright.model.loading import load_policy_model
from rollwright.model.saving import atomic_folder, save_model


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()} if folder.exists() else None


def test_a_model_and_its_adapter_replace_earlier_ones(tiny, tmp_path):
    policy_model, run, clean = load_policy_model(tiny(), lora=2), tmp_path / "run", tmp_path / "clean"
    save_model(policy_model, tiny(), run / "model", run / "adapter")
    earlier = {name: contents(run / name) for name in ("adapter", "model")}
    with torch.no_grad():
        for weight in policy_model.trainable().values():
            weight.add_(0.1)
    for folder in (run, clean):
        save_model(policy_model, tiny(), folder / "model", folder / "adapter")
    assert sorted(os.listdir(run)) == list(earlier)
    assert all(earlier[name] != contents(run / name) == contents(clean / name) for name in earlier)


def test_a_kill_while_a_folder_is_replaced_leaves_no_mixed_one_and_a_repeat_mends_it(tmp_path):
    def save(path, text):
        with atomic_folder(path) as folder:
            for name in ("config", "weights"):
                (folder / name).write_text(text)

    old, new = ({"config": text, "weights": text} for text in (b"old", b"new"))
    seen = []
    for changes in itertools.count():
        save(path := tmp_path / str(changes) / "model", "old")
        with killed_after(changes) as fuse:
            save(path, "new")
        seen.append(contents(path))
        save(path, "new")
        assert (os.listdir(path.parent), contents(path)) == (["model"], new)
        if not fuse.blown:
            break
    assert [state for state, _ in itertools.groupby(seen)] == [old, None, new]
