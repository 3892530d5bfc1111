"""A tiny random model of any architecture that transformers registers, made by shrinking its default config."""

import dataclasses

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from tiny_models import END, VOCABULARY, tokenizer

LAYERS = 4
_MAX_WEIGHTS = 5_000_000
# Each size, and the names under which configs have it.
_SIZES = {
    len(VOCABULARY): "vocab_size vocab_size_per_layer_input unpadded_vocab_size",
    512: "max_position_embeddings n_positions n_ctx max_seq_len max_target_positions context_length",
    32: "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width "
    "input_embedding_size output_embedding_size dim_model_base "
    # With few heads, many of a sparse layer's scores are exactly 0, and which of them it keeps is arbitrary.
    "index_n_heads indexer_n_heads",
    48: "intermediate_size ffn_dim encoder_ffn_dim decoder_ffn_dim ffn_hidden_size dim_ff dff d_inner "
    "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size mlp_only_intermediate_size",
    16: "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size expert_ffn_hidden_size "
    "shared_experts_intermediate_size moe_shared_expert_intermediate_size kv_lora_rank q_lora_rank o_lora_rank "
    "index_head_dim indexer_head_dim mamba_d_head mamba_head_dim mamba_headdim router_hidden_size ple_embed_dim",
    8: "head_dim dim_head kv_channels qk_rope_head_dim qk_nope_head_dim v_head_dim swa_head_dim global_head_dim "
    "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_state state_size ssm_state_size "
    "mamba_chunk_size chunk_size hidden_size_per_layer_input laurel_rank hc_lowrank adapter_rank "
    "query_pre_attn_scalar",
    4: "num_experts n_routed_experts num_local_experts moe_num_experts zero_expert_num num_attention_heads n_head "
    "n_heads num_heads attention_heads encoder_attention_heads decoder_attention_heads swa_num_attention_heads "
    "num_decoder_attention_heads num_encoder_attention_heads linear_num_value_heads linear_num_heads mamba_n_heads "
    "mamba_num_heads rotary_dim index_num_heads "
    "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_blocks num_decoder_layers "
    "num_encoder_layers",
    2: "num_key_value_heads swa_num_key_value_heads linear_num_key_heads num_experts_per_tok moe_topk moe_k",
    1: "n_group topk_group n_groups mamba_n_groups scale_emb first_k_dense_replace num_dense_layers",
}
_SIZE_OF = {name: size for size, names in _SIZES.items() for name in names.split()}
# What changes a model's behaviour only past some length.
_REACHES = {
    *("sliding_window", "sliding_window_size", "window_size", "attention_window_size", "attention_chunk_size"),
    *("local_attention", "floor_scale", "log_scaling_n_floor", "index_topk", "indexer_budget"),
    *("rel_extent", "local_attention_window_len"),
}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
_OWN = {
    "dbrx": {"attn_config": {"rope_theta": 1e4, "kv_n_heads": 2, "clip_qkv": 8}},
    "dots1": {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]]},
    "ministral": {"head_dim": 8},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_text": {"num_kv_shared_layers": 2, "global_head_dim": 16},
    "gemma4_unified_text": {"global_head_dim": 16},
    "cohere_compass_text": {"rope_parameters": dict.fromkeys(("full_attention", "sliding_attention"), _ROPE)},
    "dots3_note_text": {"per_layer_config": {}, "head_dim": 16},
    "qwen4_exp_text": {
        "indexer_n_heads": 32,
        "indexer_kv_heads": 1,
        "indexer_head_dim": 16,
        "indexer_budget": 64,
        "indexer_compress_ratio": 4,
        "ngram_vocab_size_base": 256,
    },
    "granitemoehybrid": {"layer_types": ["mamba", "attention"] * 2},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "bamba": {"attn_layer_indices": [1, 3]},
    "kolibri1_1": {"head_dim": 16, "index_num_heads": 2},
    "lfm2": {"layer_types": ["conv", "full_attention"] * 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mamba2": {"head_dim": 16},
    "nemotron": {"num_key_value_heads": 2},
    "reformer": {"axial_pos_embds_dim": [16, 16], "axial_pos_shape": [16, 32]},
    "roc_bert": {"pronunciation_embed_dim": 8, "shape_embed_dim": 8},
    "rwkv": {"rescale_every": 2},
    "xlstm": {"hidden_size": 128, "embedding_dim": 128},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def tiny_config(kind, reach):
    """`reach` is the size of windows, chunks and the like."""
    return AutoConfig.for_model(kind, **_shrunk(AutoConfig.for_model(kind), reach) | _OWN.get(kind, {}))


def _shrunk(config, reach):
    values = config.to_dict()
    depth = getattr(config, "num_hidden_layers", None)
    changes = {}
    for name in (field.name for field in dataclasses.fields(config)):
        value = values.get(name)
        if name in config.sub_configs and value:
            inner = getattr(config, name)
            changes[name] = {"model_type": inner.model_type} | _shrunk(inner, reach) | _OWN.get(inner.model_type, {})
        elif name in _SIZE_OF and type(value) is int:
            changes[name] = _SIZE_OF[name]
        elif name in _REACHES and value:
            changes[name] = reach
        elif isinstance(value, list | tuple) and len(value) == depth:
            changes[name] = [_SIZE_OF[name]] * LAYERS if name in _SIZE_OF else _one_of_each(value)
        elif name in ("pad_token_id", "bos_token_id", "eos_token_id", "decoder_start_token_id"):
            changes[name] = END
        elif name in ("initializer_range", "init_std"):
            changes[name] = 0.1
        elif name == "is_decoder":
            changes[name] = True
    if "qk_nope_head_dim" in values:  # Latent attention has a key for each head.
        changes["num_key_value_heads"] = 4
    return changes


def _one_of_each(per_layer):
    """Keeps every kind of layer, in the order in which they first come."""
    kinds = [kind for index, kind in enumerate(per_layer) if kind not in per_layer[:index]]
    return (kinds * LAYERS)[:LAYERS]


def save_tiny_architecture(kind, folder, reach=5):
    config = tiny_config(kind, reach)
    with torch.device("meta"):
        weights = AutoModelForCausalLM.from_config(config).num_parameters()
    if weights > _MAX_WEIGHTS:
        raise ValueError(f"It still has {weights:,} weights.")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for weight in model.parameters():  # Gates, sinks and biases start at 0, where a fault would not show.
            weight.add_(0.05 * torch.randn_like(weight))
    model.save_pretrained(folder)
    if type(model.config) is not type(config):  # It is the text model of a checkpoint with other towers.
        config.save_pretrained(folder)
    tokenizer().save_pretrained(folder)
