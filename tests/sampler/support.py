"""A tiny model that every sampler can serve, and plain transformers as the oracle for it."""

import asyncio
import time

import torch
from peft import LoraConfig, get_peft_model
from tokenizers import decoders
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from flat_reference import warped
from rollwright.types.request import Request
from rollwright.types.turn import Grammar
from tiny_models import END, VOCABULARY, detokenize, tokenizer

CONTEXT = 1024
PROMPT = [1, 7, 12, 5, 20, 9]
RANK = 4
DEADLINE = 120


def save_served_model(folder, seed=0, **changes):
    """As in Qwen, the head is tied and wider than the tokenizer, and the model asks for truncated sampling."""
    options = {
        "vocab_size": 2 * len(VOCABULARY),
        "hidden_size": 64,
        "intermediate_size": 64,
        "num_hidden_layers": 2,
        "num_attention_heads": 2,
        "num_key_value_heads": 1,
        "head_dim": 32,
        "max_position_embeddings": CONTEXT,
        "initializer_range": 0.15,
        "tie_word_embeddings": True,
        "eos_token_id": END,
    }
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model("qwen3", **options | changes))
    model.generation_config = GenerationConfig(
        do_sample=True, top_p=0.7, top_k=3, temperature=0.3, repetition_penalty=1.5, eos_token_id=END
    )
    model.save_pretrained(folder)
    served = tokenizer()
    served.backend_tokenizer.decoder = decoders.Sequence([decoders.ByteFallback(), decoders.Fuse()])  # vLLM needs it.
    served.save_pretrained(folder)
    return str(folder)


class Oracle:
    """Stands for the learner."""

    def __init__(self, model, lora=None, vocabulary=None):
        self.module = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32).eval()
        self.vocabulary = vocabulary or len(VOCABULARY)
        if lora:
            get_peft_model(self.module, LoraConfig(r=lora, lora_alpha=32, target_modules="all-linear"))

    def weights(self):
        return {name: own.detach().clone() for name, own in self.module.named_parameters() if own.requires_grad}

    @torch.no_grad()
    def update(self, size=0.03, seed=0):
        generator = torch.Generator().manual_seed(seed)
        for weight in self.module.parameters():
            if weight.requires_grad:
                weight += size * torch.randn(weight.shape, generator=generator)
        return self.weights()

    @torch.no_grad()
    def logits(self, request, token_ids):
        """Those from which each of a reply's tokens is drawn."""
        logits = self.module(torch.tensor([request.prompt_ids + token_ids[:-1]])).logits
        return logits[0, len(request.prompt_ids) - 1 :, : self.vocabulary]

    def logprobs(self, request, token_ids):
        return self.distributions(request, token_ids)[range(len(token_ids)), token_ids].tolist()

    def distributions(self, request, token_ids):
        logits = self.logits(request, token_ids) / request.temperature
        for place, row in enumerate(logits if request.choice_ids else []):
            allowed = {ids[place] for ids in request.choice_ids if ids[:place] == token_ids[:place]}
            row[[token for token in range(len(row)) if token not in allowed]] = -torch.inf
        for place, row in enumerate(logits if request.grammar else []):
            allowed = form_allows(detokenize(token_ids[:place]), request.max_tokens)
            row[[token for token in range(len(row)) if token not in allowed]] = -torch.inf
        return warped(logits, **request.token_filter.given() if request.token_filter else {}).log_softmax(-1)


def fill_form(length, **options):
    """A request for `length` tokens under a grammar, with forced ones before and after a long run of letters."""
    grammar = Grammar(f'start: "say:" /[a-t]{{{length - 11}}}/ /[.?]/ " no" /[0-9]{{2}}/ <[{END}]>')
    return ask(grammar=grammar, max_tokens=length, end_ids=frozenset({END}), **options)


def form_allows(text, length):
    """The ids that may follow `text` in `fill_form`, worked out without llguidance."""
    places = [*"say:", *["abcdefghijklmnopqrst"] * (length - 11), ".?", *" no", *["0123456789"] * 2, ["<end>"]]
    return [VOCABULARY.index(letter) for letter in places[len(text)]]


def ask(**options):
    return Request(**{"prompt_ids": PROMPT, "max_tokens": 12} | options)


async def sample(backend, request):
    return await backend.generate(request, lambda _: None)


async def until(condition):
    deadline = time.monotonic() + DEADLINE
    while not condition():
        assert time.monotonic() < deadline, "The condition never came true."
        await asyncio.sleep(0.002)


async def in_flight(backend, request):
    """Starts a reply and waits for its first token. Returns its task, and the list that its progress goes to."""
    reported = []
    task = asyncio.create_task(backend.generate(request, reported.append))
    await until(lambda: reported or task.done())
    return task, reported


def joined(reported, field="token_ids"):
    return [item for tokens in reported for item in getattr(tokens, field)]


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, 5 * DEADLINE))
