"""What cannot work with a vision model says so before any weight changes."""
# ruff: noqa: F811 (fixtures are imported)

from dataclasses import replace

import pytest
from msgspec import structs

from flat_reference import make_group, train_episodes
from model.flat_vision import TALL, WIDE, encodings, oracle  # noqa: F401
from rollwright.learner.learner import Learner
from rollwright.model.loading import load_policy_model
from rollwright.model.parallelize import ProcessGroup
from rollwright.model.vision import VisionOptions
from rollwright.sampler.builtin import open_builtin
from rollwright.sampler.client import SamplerClient
from rollwright.sampler.engine import Sampler
from rollwright.sampler.protocol import Routes
from rollwright.sampler.remote import open_engine
from rollwright.sampler.service import SamplerService
from rollwright.types.errors import RunError, SettingsError
from sampler.contract import in_loop

ONE_FAMILY = pytest.mark.parametrize("oracle", ["idefics3"], indirect=True)


def mismatches(oracle):
    good = oracle.prompt([5], WIDE, [6])
    (image,) = good.images
    return [
        (replace(good, ids=[5, 6]), "0 image placeholders"),
        (replace(good, ids=good.ids[: image.start + 5]), "placeholders, but its 1 images give"),
        (replace(good, ids=[*good.ids, oracle.placeholder]), f"{image.tokens + 1} image placeholders"),
        (replace(good, images=[]), "give 0 features"),
        (replace(good, images=[structs.replace(image, start=0)]), "from token 0 on"),
        (replace(good, files={}), "file did not come"),
        (replace(good, images=[structs.replace(image, digest="x")], files={"x": WIDE[:60]}), "cannot read an image"),
    ]


def test_the_learner_names_the_task_whose_placeholders_are_not_its_features(oracle, encodings):
    policy_model = load_policy_model(oracle.folder)
    for prompt, cause in mismatches(oracle):
        group = make_group([[prompt.turn([7])], [prompt.turn([8])]], [0.0, 1.0])
        for episode in group:
            episode.task, episode.images = "maze", prompt.files
        with pytest.raises(RunError, match=f"In task 'maze'.*{cause}"):
            Learner(policy_model).add(train_episodes(group))
    assert not encodings


@ONE_FAMILY
@in_loop
async def test_the_sampler_rejects_such_a_request_and_goes_on(oracle):
    async with open_builtin(model=oracle.folder, cache_tokens=64) as backend:
        client = SamplerClient()
        client.update(Routes({"": SamplerService(backend).address}))
        generate = client.session("", "maze").generate
        for prompt, cause in mismatches(oracle):
            with pytest.raises(RunError, match=f"In task 'maze'.*{cause}"):
                await generate(prompt.request())
        assert len((await generate(oracle.prompt(TALL).request(1))).token_ids) == 1


@ONE_FAMILY
def test_a_text_model_takes_no_images_and_has_no_tower_to_train(oracle, tiny):
    with pytest.raises(RunError, match="not a supported vision model"):
        Sampler(load_policy_model(tiny()), str, cache_tokens=64).add(0, oracle.prompt(WIDE).request())
    with pytest.raises(SettingsError, match="`train_vision` is set"):
        load_policy_model(tiny(), vision=VisionOptions(train=True))


@ONE_FAMILY
@in_loop
async def test_what_cannot_run_a_vision_model_says_why_at_start(oracle, tmp_path, monkeypatch):
    with pytest.raises(SettingsError, match="Remove `lora` or `train_vision`"):
        load_policy_model(oracle.folder, lora=2, vision=VisionOptions(train=True))
    monkeypatch.setattr(ProcessGroup, "gather", lambda _, value: [value])  # The other rank says the same.
    with pytest.raises(SettingsError, match=r"vision model.*`replicas` to 1"):
        load_policy_model(oracle.folder, process_group=ProcessGroup(0, 2))
    for backend in ("vllm", "sglang"):
        with pytest.raises(SettingsError, match="vision model, and images are not sent to"):
            # With no such interpreter, nothing could be launched if the refusal were missing.
            async with open_engine(backend, model=oracle.folder, folder=tmp_path, python=str(tmp_path / "absent")):
                pass
