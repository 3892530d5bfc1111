"""llama.cpp's rate of decoding with fp32 weights and an fp32 cache. Its benchmark draws no token from the logits.

Build it for the processor, as CMake does by default. conda-forge's build uses no AVX, and is much slower.
"""

import json
import subprocess
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM

CACHE_LAYOUTS = ("--kv-unified", "--no-kv-unified")
"""Which is faster depends on the batch, so both are timed."""


def write_gguf(model: str, path: Path) -> None:
    """Of a Llama, for timing only: it has no tokenizer, and its heads keep transformers' order of rotary pairs."""
    import gguf

    module = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32)
    config, writer = module.config, gguf.GGUFWriter(path, "llama")
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, weight in module.named_parameters():
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), weight.detach().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def decoding(program: Path, gguf_file: Path, layout: str, batch: int, prompt: int, tokens: int) -> float:
    """The seconds of the decoding passes. The work is done twice, and the first time warms the new process up."""
    options = {"-m": gguf_file, "-t": torch.get_num_threads(), "-ngl": 0, "-ctk": "f32", "-ctv": "f32"}
    options["-fa"] = "off"  # Its flash attention may narrow the cache to 16 bits.
    options |= {"-c": batch * (prompt + tokens), "-npp": prompt, "-ntg": tokens, "-npl": f"{batch},{batch}"}
    words = [str(word) for option in options.items() for word in option]
    command = [program, *words, layout, "--output-format", "jsonl"]
    done = subprocess.run(command, capture_output=True, text=True, check=False)
    rows = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
    if done.returncode or not rows:
        raise SystemExit(f"{done.stderr[-2000:]}\n{program} failed; its last output is above.")
    return rows[-1]["t_tg"]
