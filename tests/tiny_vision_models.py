"""Tiny random vision models, laid out like the published folders, with a tokenizer of single characters."""

import io
import json
import string

import numpy as np
import torch
from PIL import Image
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForImageTextToText, AutoProcessor, PreTrainedTokenizerFast
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import Qwen2VLImageProcessorPil

VISION_MODELS = ["idefics3", "qwen2_5_vl", "qwen3_vl"]

_TILES = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
_IDEFICS_TOKENS = ["<image>", "<fake_token_around_image>", "<end_of_utterance>", "<global-img>", *_TILES]
_QWEN_TOKENS = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
_PLAIN = ["<unk>", "<start>", "<end>", *string.ascii_lowercase, *string.digits, *" \n.:?"]
END = _PLAIN.index("<end>")
PLACEHOLDER = len(_PLAIN)
_TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role[0] }}{% if m.content is string %}{{ m.content }}{% else %}"
    "{% for part in m.content %}{% if part.type == 'image' %}IMAGE{% else %}{{ part.text }}{% endif %}{% endfor %}"
    "{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<start>a{% endif %}"
)
_TEXT = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "num_key_value_heads": 1,
    "max_position_embeddings": 2048,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": END,
}
_HYBRID = {
    "head_dim": 16,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
    "linear_key_head_dim": 8,
    "linear_value_head_dim": 8,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
_MIXTURE = {
    "num_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 16,
    "shared_expert_intermediate_size": 16,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 24, "patch_size": 4, "initializer_range": 0.15}
_NORMALISED = {"image_mean": [0.5] * 3, "image_std": [0.5] * 3}


def noise_image(seed, width=24, height=16):
    """The bytes of a PNG file of noise."""
    file = io.BytesIO()
    Image.fromarray(np.random.default_rng(seed).integers(0, 256, (height, width, 3), dtype=np.uint8)).save(file, "PNG")
    return file.getvalue()


def save_tiny_vision_model(name, folder):
    """Idefics3 makes up to 2 by 2 tiles and an overview, of 4 tokens each. Qwen's token is 8 by 8 pixels."""
    special = _IDEFICS_TOKENS if name == "idefics3" else _QWEN_TOKENS
    text = _TEXT | {"vocab_size": len(_PLAIN) + len(special)}
    options, image, files = _idefics(text) if name == "idefics3" else _qwen(name, text)
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, image_token_id=PLACEHOLDER, **options)
    config.initializer_range = 0.15
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    _tokenizer(special, _TEMPLATE.replace("IMAGE", image)).save_pretrained(folder)
    for file, content in files.items():
        (folder / file).write_text(json.dumps(content))


def reference_processor(folder):
    """transformers' own. Qwen's insists on a video processor, which needs torchvision, so it is made without."""
    kind = AutoConfig.from_pretrained(folder).model_type
    if kind == "idefics3":
        return AutoProcessor.from_pretrained(folder)
    from transformers.models.qwen2_5_vl.processing_qwen2_5_vl import Qwen2_5_VLProcessor
    from transformers.models.qwen3_vl.processing_qwen3_vl import Qwen3VLProcessor

    class WithoutVideo(Qwen3VLProcessor if kind.startswith("qwen3") else Qwen2_5_VLProcessor):
        def check_argument_for_proper_class(self, name, argument):
            pass

    tokenizer = PreTrainedTokenizerFast.from_pretrained(folder)
    images = Qwen2VLImageProcessorPil.from_pretrained(folder)
    return WithoutVideo(images, tokenizer, None, chat_template=tokenizer.chat_template)


def _idefics(text):
    options = {
        "text_config": text | {"model_type": "llama"},
        "vision_config": _TOWER | {"image_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2},
        "scale_factor": 2,
        "pad_token_id": END,
    }
    processor = {"processor_class": "Idefics3Processor"}
    sizes = {"size": {"longest_edge": 32}, "max_image_size": {"longest_edge": 16}, "do_image_splitting": True}
    images = processor | _NORMALISED | sizes | {"image_processor_type": "Idefics3ImageProcessor"}
    return (
        options,
        "<image>",
        {"preprocessor_config.json": images, "processor_config.json": processor | {"image_seq_len": 4}},
    )


def _qwen(name, text):
    rope = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [4, 2, 2]}
    tower = _TOWER | {"depth": 2, "num_heads": 2, "out_hidden_size": 32, "spatial_merge_size": 2}
    if name.startswith("qwen3_5"):
        text = text | _HYBRID | (_MIXTURE if name.endswith("moe") else {})
        rope |= {"mrope_interleaved": True, "mrope_section": [2, 1, 1], "partial_rotary_factor": 0.5}
        tower |= {"num_position_embeddings": 16}
    elif name == "qwen3_vl":
        text, rope = text | {"head_dim": 16}, rope | {"mrope_interleaved": True}
        tower |= {"deepstack_visual_indexes": [0, 1], "num_position_embeddings": 16}
    else:
        windows = ["sliding_attention", "full_attention", "full_attention"]
        text = text | {"use_sliding_window": True, "sliding_window": 9, "layer_types": windows}
        tower |= {"window_size": 16, "fullatt_block_indexes": [1]}
    names = ["video_token_id", "vision_start_token_id", "vision_end_token_id"]
    options = {"text_config": text | {"rope_parameters": rope}, "vision_config": tower}
    options |= {name: PLACEHOLDER + offset for offset, name in enumerate(names, 1)}
    images = _NORMALISED | {
        "image_processor_type": "Qwen2VLImageProcessor",
        "processor_class": "Qwen3VLProcessor" if name.startswith("qwen3") else "Qwen2_5_VLProcessor",
        "patch_size": 4,
        "merge_size": 2,
        "temporal_patch_size": 2,
    }
    sizes = {"size": {"shortest_edge": 128, "longest_edge": 2048}}
    images |= sizes if name.startswith("qwen3") else {"min_pixels": 128, "max_pixels": 2048}
    return options, "<|vision_start|><|image_pad|><|vision_end|>", {"preprocessor_config.json": images}


def _tokenizer(special, template):
    vocabulary = {text: index for index, text in enumerate(_PLAIN + special)}
    backend = Tokenizer(models.BPE(vocabulary, [], unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.Split(Regex("."), "isolated")
    backend.decoder = decoders.Fuse()
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        unk_token="<unk>",
        eos_token="<end>",
        pad_token="<end>",
        extra_special_tokens=["<start>", *special],
        chat_template=template,
    )
