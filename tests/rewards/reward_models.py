"""Tiny random sequence classifiers, and their scores in plain transformers."""

import torch
from transformers import AutoConfig, AutoModelForSequenceClassification, AutoTokenizer

import tiny_models

SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 2, "num_attention_heads": 4}


def save_classifier(folder, tokenizer=None, kind="llama", seed=0, **options):
    tokenizer = tokenizer or tiny_models.tokenizer()
    defaults = {"vocab_size": len(tokenizer), "initializer_range": 0.2, "bos_token_id": None, "eos_token_id": None}
    defaults |= {"pad_token_id": tokenizer.pad_token_id} | ({} if "id2label" in options else {"num_labels": 1})
    config = AutoConfig.for_model(kind, **({} if kind == "xlnet" else SIZES) | defaults | options)
    torch.manual_seed(seed)
    AutoModelForSequenceClassification.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def plain(folder):
    """The tokenizer, and a function from what it gives for one input to the logits."""
    model = AutoModelForSequenceClassification.from_pretrained(folder).eval()

    def logits(encoded):
        with torch.no_grad():
            return model(**{name: torch.tensor([values]) for name, values in encoded.items()}).logits[0]

    return AutoTokenizer.from_pretrained(folder), logits
