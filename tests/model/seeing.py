"""Real vision templates on SmolVLM's tokenizer, and images to put in their messages."""

import base64
from functools import cache
from hashlib import sha256

from transformers import AutoProcessor, AutoTokenizer

from rollout.support import Model, template
from rollwright.model.chat_spec import chat_spec
from rollwright.rollout.chat import ChatFormat
from rollwright.types.images import VisionSpec
from tiny_vision_models import noise_image

SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"
PAD = "<|image_pad|>"
ONE, OTHER, TALL = noise_image(0, 32, 32), noise_image(1, 32, 32), noise_image(2, 16, 48)
TOKENS = {ONE: 16, OTHER: 16, TALL: 12}


def image(source):
    return {"type": "image", "image": source}


def text(words):
    return {"type": "text", "text": words}


def data_url(data):
    return f"data:image/png;base64,{base64.b64encode(data).decode()}"


def image_url(url):
    return {"type": "image_url", "image_url": {"url": url}}


def digest(data):
    return sha256(data).hexdigest()


@cache
def smolvlm_processor():
    try:
        return AutoProcessor.from_pretrained(SMOLVLM, local_files_only=True)
    except OSError:
        return AutoProcessor.from_pretrained(SMOLVLM)


@cache
def qwen(name="qwen3_vl"):
    """A token is 8 by 8 pixels."""
    tokenizer = _tokenizer()
    tokenizer.chat_template = template(name)
    geometry = {"resize": True, "cell": 8, "least_pixels": 64, "most_pixels": 4096}
    vision = VisionSpec(family="qwen_vl", placeholder_id=tokenizer.convert_tokens_to_ids(PAD), geometry=geometry)
    end = tokenizer.convert_tokens_to_ids("<|im_end|>")
    return Model(tokenizer, ChatFormat(chat_spec(tokenizer, {end}, 4096, vision)), end)


@cache
def _tokenizer():
    tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer.add_tokens(["<|vision_start|>", "<|vision_end|>"], special_tokens=True)
    tokenizer.add_tokens([PAD])  # Not marked as special, and still no text may spell it.
    return tokenizer
