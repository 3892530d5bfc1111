"""Trains an agent that is written on the official OpenAI client. Usage: openai_agent.py OUT [STEPS]"""

import re
import sys

from openai import OpenAI

import rollwright as rw


def ask_twice(client: OpenAI, question: str) -> str:
    """The existing agent, which knows nothing of training: it drafts an answer and then shortens it."""
    messages = [{"role": "user", "content": question}]
    draft = client.chat.completions.create(model="any", messages=messages, max_tokens=16)
    messages += [draft.choices[0].message, {"role": "user", "content": f"Again, briefly: {question}"}]
    return client.chat.completions.create(model="any", messages=messages, max_tokens=16).choices[0].message.content


def agent(policy: rw.Policy, example: dict) -> dict:
    with OpenAI(base_url=policy.base_url, api_key=policy.api_key) as client:
        answer = ask_twice(client, f"What is {example['a']} + {example['b']}?")
    correct = re.findall(r"\d+", answer)[-1:] == [str(example["a"] + example["b"])]
    return {"correct": correct, "brevity": -len(answer) / 200}


sums = [{"a": a, "b": b} for a in range(1, 10) for b in range(1, 10)]
run = rw.train(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks=[rw.Task("sums", agent, data=sums)],
    steps=int(sys.argv[2]) if sys.argv[2:] else 20,
    groups_per_step=2,
    lr=1e-5,
    out=sys.argv[1],
)
print("Reward by step:", *(f"{row['reward']:.2f}" for row in run.metrics()))
