"""The bytes that deltas save on real updates. Usage: weight_deltas.py [--steps N] [--lr RATE ...]

Each step samples a group of replies to a word problem, rewards every other one, and takes one step of the project's
optimizer on fp32 weights. Every version is published as a bf16 sampler holds it, pulled, and compared bit for bit.
"""

import argparse
import statistics
import tempfile

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import workloads
from rollwright.learner.optimizer import Optimizer
from rollwright.weights.store import FolderWeightStore
from rollwright.weights.sync import Publisher, Subscriber

REPLIES, REPLY_TOKENS = 4, 16


def accumulate_gradient(model, tokenizer, example: workloads.Example) -> int:
    """On fresh replies the default loss is the plain policy gradient. Returns the tokens trained."""
    prompt = tokenizer.apply_chat_template(example.prompt, add_generation_prompt=True, return_tensors="pt")
    options = {"do_sample": True, "top_k": 0, "min_new_tokens": REPLY_TOKENS, "max_new_tokens": REPLY_TOKENS}
    ids = model.generate(**prompt, num_return_sequences=REPLIES, **options)
    logits = model(ids[:, :-1], logits_to_keep=REPLY_TOKENS).logits
    logprobs = logits.log_softmax(-1).gather(-1, ids[:, -REPLY_TOKENS:, None]).squeeze(-1)
    rewards = torch.tensor([workloads.reward(index) for index in range(REPLIES)])
    (-((rewards - rewards.mean()) / rewards.std())[:, None] * logprobs).sum().backward()
    return logprobs.numel()


def measure(lr: float, steps: int, folder: str) -> None:
    torch.manual_seed(0)
    tokenizer = AutoTokenizer.from_pretrained(workloads.MODEL)
    model = AutoModelForCausalLM.from_pretrained(workloads.MODEL, dtype=torch.float32).eval()
    optimizer, problems = Optimizer(dict(model.named_parameters())), workloads.load("maths")
    publisher, subscriber = Publisher(FolderWeightStore(folder)), Subscriber(FolderWeightStore(folder))
    previous, shares = {}, []
    for version in range(steps + 1):
        if version:
            optimizer.update(lr, accumulate_gradient(model, tokenizer, problems.example(version)))
        weights = {
            name: weight.detach().to(torch.bfloat16 if weight.ndim > 1 else weight.dtype, copy=True)
            for name, weight in model.named_parameters()
        }
        full, before = sum(weight.nbytes for weight in weights.values()), subscriber.bytes_pulled
        written = publisher.publish(version, weights.items())
        pulled = subscriber.pull(version, timeout=600)
        assert all(torch.equal(pulled[name].view(torch.uint8), weights[name].view(torch.uint8)) for name in weights)
        changed = sum(int((weights[name] != old).sum()) for name, old in previous.items()) / model.num_parameters()
        shares.append((subscriber.bytes_pulled - before) / full)
        print(
            f"lr {lr:g}, version {version}: {changed:.1%} of the weights changed, {written / 1e6:.1f} MB written, "
            f"{shares[-1]:.1%} of {full / 1e6:.1f} MB pulled",
            flush=True,
        )
        previous = weights
    print(f"lr {lr:g}: a delta is {statistics.mean(shares[1:]):.1%} of a full copy on average")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=8)
    parser.add_argument("--lr", type=float, nargs="+", default=[1e-6, 1e-5])
    arguments = parser.parse_args()
    for rate in arguments.lr:
        with tempfile.TemporaryDirectory() as scratch:
            measure(rate, arguments.steps, scratch)
