"""An image's tokens, against transformers' own processors."""
# ruff: noqa: F811 (fixtures are imported)

import io
import json
import shutil
from functools import cache

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from transformers import AutoConfig

from model.flat_vision import Oracle, oracle  # noqa: F401
from model.seeing import ONE, SMOLVLM, TALL, image, smolvlm_processor, text
from rollout.support import Model, Script, assistant, turns, user
from rollwright.model.chat_spec import read_chat_spec
from rollwright.model.images import vision_spec
from rollwright.model.loading import load_policy_model
from rollwright.model.saving import save_model
from rollwright.model.vision import VisionOptions, image_processor
from rollwright.rollout.chat import ChatFormat
from rollwright.sampler.engine import Sampler
from rollwright.types.errors import SettingsError
from rollwright.types.images import layout

IDEFICS = pytest.mark.parametrize("oracle", ["idefics3"], indirect=True)
SIDES = st.integers(1, 70) | st.integers(1, 300)
ARGS = {
    "idefics3": [
        {},
        {"do_image_splitting": False},
        {"do_resize": False, "max_image_size": {"longest_edge": 64}},
        {"size": {"longest_edge": 45}, "max_image_size": {"longest_edge": 8}},
        {"size": {"height": 20, "width": 40}},
    ],
    "qwen_vl": [{}, {"max_pixels": 300}, {"size": {"shortest_edge": 3000, "longest_edge": 9000}}],
}


def test_any_size_gets_the_processors_tokens_or_is_refused_by_both(oracle):
    family = "idefics3" if oracle.processor.image_token == "<image>" else "qwen_vl"
    config = AutoConfig.from_pretrained(oracle.folder)
    processors = [image_processor(oracle.folder, args) for args in ARGS[family]]

    @settings(max_examples=60)
    @given(SIDES, SIDES, st.sampled_from(processors))
    @example(1, 250, processors[0])
    def check(width, height, processor):
        spec, options = vision_spec(config, processor), {"return_row_col_info": True} if family == "idefics3" else {}
        try:
            pixels = processor([Image.new("RGB", (width, height))], **options)
        except ValueError:
            with pytest.raises(ValueError, match="too narrow"):
                layout(spec, width, height)
            return
        ours = layout(spec, width, height)
        if family == "idefics3":
            # Patches of 4 pixels, merged 2 by 2.
            reference.image_seq_len = (pixels["pixel_values"].shape[-1] // 8) ** 2
            assert ours.text == reference.replace_image_token(pixels, 0)
        else:
            assert [1, 2 * ours.rows, 2 * ours.columns] == pixels["image_grid_thw"][0].tolist()
        assert ours.tokens == ours.text.count(oracle.processor.image_token)

    reference = Oracle(oracle.folder).processor
    check()


def test_a_conversation_has_the_ids_that_the_processor_gives(oracle):
    messages = [user([image(ONE), text("a"), image(TALL)]), assistant("b"), user([text("c"), image(ONE)])]
    prompt = oracle.processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=True)
    images = [Image.open(io.BytesIO(file)) for file in (ONE, TALL, ONE)]
    expected = oracle.processor(text=[prompt], images=[images]).input_ids[0]
    assert ChatFormat(read_chat_spec(oracle.folder)).prompt_ids(messages) == list(expected)


@cache
def smolvlm():
    processor = smolvlm_processor()
    chat = ChatFormat(read_chat_spec(SMOLVLM, {"size": {"longest_edge": 1024}}))
    return Model(processor.tokenizer, chat, processor.tokenizer.convert_tokens_to_ids("<end_of_utterance>"))


def test_smolvlm_takes_plain_strings_and_split_images_and_reuses_its_tokens():
    m, processor = smolvlm(), smolvlm_processor()
    messages = [{"role": "system", "content": "Be brief."}, user([image(TALL), text("Where?")])]

    async def agent(policy, example):
        reply = await policy.chat(messages)
        await policy.chat([*messages, reply.message, user("And now?")], choices=["Left", "Right"])

    first, second = turns(m, agent, Script([m.says(" Up."), m.says(" Left")]))
    as_parts = [{"role": "system", "content": [text("Be brief.")]}, user([{"type": "image"}, text("Where?")])]
    as_parts += [assistant([text("Up.")]), user([text("And now?")])]
    prompt = processor.apply_chat_template(as_parts, add_generation_prompt=True)
    expected = processor(text=prompt, images=[Image.open(io.BytesIO(TALL))], size={"longest_edge": 1024})
    assert (second.parent, second.prompt_ids) == (0, list(expected.input_ids[0]))
    assert first.images == second.images and [each.tokens for each in first.images] == [3 * 64]
    # The template writes "Assistant: Left", so that is what the model is asked to choose.
    assert (second.text, second.choice_ids) == ("Left", [m.says(" Left"), m.says(" Right")])


@IDEFICS
def test_a_smaller_tile_has_fewer_tokens_here_and_in_the_saved_model(oracle, tmp_path):
    args = {"do_image_splitting": False, "max_image_size": {"longest_edge": 8}}
    policy_model = load_policy_model(oracle.folder, vision=VisionOptions(args))
    save_model(policy_model, oracle.folder, tmp_path / "model")
    saved = Oracle(tmp_path / "model")
    prompt = saved.prompt([5], ONE, [6])
    assert prompt.images[0].tokens == 1
    assert read_chat_spec(saved.folder).vision == read_chat_spec(oracle.folder, args).vision
    (got,) = Sampler(policy_model, str, cache_tokens=64).run_now([prompt.request()])
    expected = saved.logprobs(saved.model(), prompt.turn(got.token_ids), prompt.files)
    assert got.logprobs == pytest.approx(expected.tolist(), abs=1e-4)


@IDEFICS
def test_the_processors_template_comes_before_the_tokenizers(oracle, tmp_path):
    shutil.copytree(oracle.folder, tmp_path, dirs_exist_ok=True)
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": "of the processor"}))
    assert read_chat_spec(str(tmp_path)).template == "of the processor"


@pytest.mark.parametrize("oracle", ["qwen2_5_vl"], indirect=True)
def test_size_is_not_overruled_by_the_older_names_in_a_models_files(oracle):
    spec = read_chat_spec(oracle.folder, {"size": {"shortest_edge": 64, "longest_edge": 256}})
    assert layout(spec.vision, 64, 64).tokens == 4


@pytest.mark.parametrize(
    ("oracle", "args", "cause"),
    [
        ("idefics3", {"split": False}, "'split', which is not one of.*do_image_splitting"),
        ("idefics3", {"max_image_size": {"longest_edge": 12}}, "a multiple of 8"),
        ("idefics3", {"max_image_size": 16}, "must be {longest_edge = N}"),
        ("idefics3", {"size": {"edge": 3}}, "Check `image_args`"),
        ("qwen3_vl", {"patch_size": 8}, "need a `patch_size` of 4"),
        ("qwen3_vl", {"max_pixels": 0}, "whole numbers above 0"),
    ],
    indirect=["oracle"],
)
def test_bad_image_args_are_refused_before_the_weights_are_read(oracle, args, cause):
    with pytest.raises(SettingsError, match=cause):
        read_chat_spec(oracle.folder, args)


def test_a_text_model_has_no_image_args(tiny):
    with pytest.raises(SettingsError, match="`image_args` is set"):
        load_policy_model(tiny(), vision=VisionOptions({"max_pixels": 64}))
