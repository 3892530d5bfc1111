"""Tiny checkpoints in the forms that people have them, and what a model is compared with plain transformers by."""

import json
import shutil
import warnings

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from flat_reference import flat_logprobs, plain_model, random_groups, train_episodes
from rollwright.learner.learner import Learner
from rollwright.model.loading import sampling_copy
from rollwright.sampler.engine import Sampler
from rollwright.types.request import Request
from tiny_models import END, VOCABULARY, tokenizer
from tiny_vision_models import save_tiny_vision_model

PROMPT = list(range(3, 20))


@torch.no_grad()
def gap(policy_model, reference):
    """The largest difference between the log-probabilities that our sampler records and the reference's."""
    sampler = Sampler(sampling_copy(policy_model), str, cache_tokens=64)
    (reply,) = sampler.run_now([Request(prompt_ids=PROMPT, max_tokens=4)])
    expected = flat_logprobs(reference, PROMPT, reply.token_ids, vocabulary=policy_model.vocabulary)
    return float((torch.tensor(reply.logprobs) - expected).abs().max())


def trained(policy_model, lr=1e-2):
    learner = policy_model if isinstance(policy_model, Learner) else Learner(policy_model)
    for group in random_groups(learner.version):
        learner.add(train_episodes(group))
    learner.finish_step(lr)
    return learner


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def save_adapter(base, folder, model=None, **options):
    """Returns peft's own model, with every weight of the adapter moved off its initial value."""
    torch.manual_seed(1)
    with warnings.catch_warnings(action="ignore"):
        config = LoraConfig(**{"r": 3, "lora_alpha": 5, "target_modules": "all-linear"} | options)
        adapted = get_peft_model(model or plain_model(base), config).eval()
        with torch.no_grad():
            for weight in adapted.parameters():
                if weight.requires_grad:
                    weight += 0.1 * torch.randn(weight.shape)
        adapted.save_pretrained(folder)
    edit(folder / "adapter_config.json", base_model_name_or_path=str(base))
    return adapted


def peft_model(base, adapter):
    with warnings.catch_warnings(action="ignore"):
        return PeftModel.from_pretrained(base, adapter, strict_adapter_check="error").eval()


def quantize(source, folder, quantization, convert):
    """`convert` gives a weight's tensors in the file and the values that they stand for, or None to leave it.

    Returns the plain model that has those values.
    """
    stored, exact = {}, load_file(f"{source}/model.safetensors")
    for name, weight in exact.items():
        tensors, exact[name] = convert(name, weight) or ({name: weight}, weight)
        stored |= tensors
    for target, weights in ((folder, stored), (folder.with_name(f"{folder.name}-exact"), exact)):
        shutil.copytree(source, target)
        save_file({name: each.contiguous() for name, each in weights.items()}, target / "model.safetensors")
    edit(folder / "config.json", quantization_config=quantization)
    return target


def fp8_blocks(block, suffix="_scale_inv"):
    """One scale for each block, of which the last may be partial. A side of None is the weight's own."""

    def convert(name, weight):
        if not name.endswith("_proj.weight") or "visual" in name:
            return None
        sides = [side or whole for side, whole in zip(block, weight.shape, strict=True)]
        scales = torch.nn.functional.max_pool2d(weight.abs()[None], sides, ceil_mode=True)[0] / 448
        each = scales.repeat_interleave(sides[0], 0).repeat_interleave(sides[1], 1)[: len(weight), : weight.shape[1]]
        codes = (weight / each).to(torch.float8_e4m3fn)
        return {name: codes, name + suffix: scales if any(block) else scales.squeeze()}, codes.float() * each

    return convert


def save_fp8(source, folder, block=(16, 16)):
    quantization = {"quant_method": "fp8", "activation_scheme": "dynamic", "fmt": "e4m3", "weight_block_size": block}
    return quantize(source, folder, quantization, fp8_blocks(block))


_TEXT = {
    "vocab_size": len(VOCABULARY) + 4,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "initializer_range": 0.15,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": END,
}
_TOWER = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "patch_size": 4}
_WINDOWS = {"sliding_window": 5, "layer_types": ["sliding_attention", "full_attention"]}
_MULTIMODAL = {
    "gemma3": (_WINDOWS, {"image_size": 8}, {"mm_tokens_per_image": 1}),
    "gemma4": (
        _WINDOWS | {"global_head_dim": 8, "vocab_size_per_layer_input": 64, "hidden_size_per_layer_input": 8},
        {"num_key_value_heads": 2, "head_dim": 8, "position_embedding_size": 16},
        {},
    ),
    "llama4": (
        {"intermediate_size_mlp": 48, "num_local_experts": 2, "attention_chunk_size": 8},
        {"image_size": 8, "vision_output_dim": 16, "projector_input_dim": 16, "projector_output_dim": 16},
        {},
    ),
    "mistral3": ({"model_type": "mistral"}, {"model_type": "pixtral", "image_size": 8, "head_dim": 8}, {}),
}


def save_multimodal(name, folder):
    if name.startswith("qwen"):
        save_tiny_vision_model(name, folder)
        return str(folder)
    text, tower, options = _MULTIMODAL[name]
    torch.manual_seed(0)
    config = AutoConfig.for_model(name, text_config=_TEXT | text, vision_config=_TOWER | tower, **options)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    (folder / "preprocessor_config.json").write_text("{}")
    return str(folder)


def whole_model(folder):
    return AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")


_CONFIGURATION = """
import pathlib
from transformers import LlamaConfig

pathlib.Path({witness!r}).touch()


class OwnConfig(LlamaConfig):
    model_type = {model_type!r}
"""
_TOKENIZATION = """
import pathlib
from transformers import PreTrainedTokenizerFast

pathlib.Path({witness!r}).touch()


class OwnTokenizer(PreTrainedTokenizerFast):
    pass
"""
_MODELING = """
from transformers import LlamaForCausalLM

from .configuration_own import OwnConfig
from .layers_own import double


class OwnForCausalLM(LlamaForCausalLM):
    config_class = OwnConfig

    def __init__(self, config):
        super().__init__(config)
        self.model.layers[0].mlp.register_forward_hook(double)
"""


def save_with_code(llama, folder, model_type):
    """A Llama whose own code changes its outputs. Returns the file that appears when any of that code runs."""
    shutil.copytree(llama, folder)
    witness = folder.parent / "code-ran"
    (folder / "configuration_own.py").write_text(_CONFIGURATION.format(witness=str(witness), model_type=model_type))
    (folder / "modeling_own.py").write_text(_MODELING)
    (folder / "layers_own.py").write_text("def double(module, inputs, output):\n    return 2 * output\n")
    auto_map = {"AutoConfig": "configuration_own.OwnConfig", "AutoModelForCausalLM": "modeling_own.OwnForCausalLM"}
    auto_map["AutoModel"] = auto_map["AutoModelForCausalLM"]
    (folder / "tokenization_own.py").write_text(_TOKENIZATION.format(witness=str(witness)))
    edit(folder / "tokenizer_config.json", auto_map={"AutoTokenizer": [None, "tokenization_own.OwnTokenizer"]})
    edit(folder / "config.json", model_type=model_type, auto_map=auto_map, architectures=["OwnForCausalLM"])
    return witness
