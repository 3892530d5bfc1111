"""Models with random weights that are small, but whose heads and matrices have the sizes that GPU kernels take."""

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tiny_models import END, VOCABULARY, tokenizer

_COMMON = {
    "vocab_size": len(VOCABULARY),
    "hidden_size": 256,
    "intermediate_size": 384,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 64,
    "max_position_embeddings": 4096,
    "initializer_range": 0.05,
    "tie_word_embeddings": False,
    "bos_token_id": None,
    "eos_token_id": END,
    "pad_token_id": END,
}
_WINDOWS = {"sliding_window": 40, "layer_types": ["sliding_attention", "full_attention"]}
_LINEAR = {
    "linear_key_head_dim": 32,
    "linear_value_head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 2,
}
MODELS = {
    "dense": ("qwen3", {"head_dim": 128}),
    "window_and_cap": ("gemma2", _WINDOWS | {"attn_logit_softcapping": 1.0, "query_pre_attn_scalar": 48}),
    "sinks": ("gpt_oss", _WINDOWS | {"num_local_experts": 4, "num_experts_per_tok": 2}),
    "mixture": ("qwen3_moe", {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}),
    "hybrid": ("qwen3_5_text", _LINEAR | {"layer_types": ["linear_attention", "full_attention"]}),
}


def save_model(name, folder, precision):
    kind, options = MODELS[name]
    if precision != "fp32" and "num_experts_per_tok" in options:
        # With a choice, rounding sends some tokens to other experts, and a tolerance for that would let faults pass.
        options = options | {"num_experts_per_tok": 4}
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **_COMMON | options)).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return str(folder)
