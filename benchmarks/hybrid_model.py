"""Makes the models of the hybrid workloads: Qwen3.5's architecture at about 100M weights, with SmolLM2's tokenizer.

No such model is published. One keeps its random weights. The other is taught the agent's calls, so that a group's
episodes mostly agree, as those of a real model do on the agent workload.
"""

import tempfile

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

import rollwright as rw
import workloads

# Qwen3.5-0.8B, at half the width and two thirds of the depth. Three layers in four have linear attention.
SHAPE = {
    "hidden_size": 512,
    "intermediate_size": 1792,
    "num_hidden_layers": 16,
    "num_attention_heads": 4,
    "num_key_value_heads": 1,
    "head_dim": 256,
    "linear_num_key_heads": 8,
    "linear_num_value_heads": 8,
    "tie_word_embeddings": True,
}
TEACHING_STEPS = 40


def main() -> None:
    random, taught = (workloads.load(name) for name in ("hybrid-scattered", "hybrid"))
    tokenizer = AutoTokenizer.from_pretrained(workloads.MODEL)
    ids = {f"{name}_token_id": getattr(tokenizer, f"{name}_token_id") for name in ("bos", "eos", "pad")}
    torch.manual_seed(0)
    config = AutoConfig.for_model("qwen3_5_text", vocab_size=len(tokenizer), **SHAPE, **ids)
    AutoModelForCausalLM.from_config(config).save_pretrained(random.model)
    tokenizer.save_pretrained(random.model)

    rows = []
    for example in taught.examples:
        city = example.result["content"].split()[-1].rstrip(".")
        context = [message | {"weight": 0} for message in example.prompt]
        answer = {"role": "assistant", "content": f"answer({city})"}
        rows.append({"messages": [*context, example.call, example.result, answer]})
    with tempfile.TemporaryDirectory(prefix="rollwright-benchmark-") as out:
        tasks = [rw.Task("calls", "imitate", data=rows)]
        options = {"steps": TEACHING_STEPS, "groups_per_step": len(rows), "lr": 5e-4, "precision": "fp32"}
        run = rw.train(model=random.model, tasks=tasks, loss="supervised", out=out, **options)
        AutoModelForCausalLM.from_pretrained(run.model_path).save_pretrained(taught.model)
    tokenizer.save_pretrained(taught.model)


if __name__ == "__main__":
    main()
