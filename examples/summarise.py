"""SUPO: an agent reads more than its context holds, by summarising and starting afresh. Usage: summarise.py OUT [STEPS]

The summaries are replies like any other, so the final reward trains them too.
"""

import random
import sys
from statistics import fmean, stdev

import rollwright as rw

NAMES, CITIES = ["Anna", "Ben", "Clara"], ["Paris", "Tokyo", "Cairo"]
THRESHOLD, MAX_STEPS, MAX_SUMMARIES = 165, 8, 2
WORKED_EXAMPLE = [
    {"role": "system", "content": "Say next to read the next page. After the last page, name the city."},
    {"role": "user", "content": "Where does Tom live in the end?"},
    {"role": "assistant", "content": "next"},
    {"role": "user", "content": "Tom moved to Rome."},
    {"role": "assistant", "content": "next"},
    {"role": "user", "content": "There are no more pages."},
    {"role": "assistant", "content": "Rome"},
]


def diary(seed: int) -> dict:
    rng = random.Random(seed)
    moves = [(rng.choice(NAMES), rng.choice(CITIES)) for _ in range(5)]
    name = rng.choice(moves)[0]
    pages = [f"{who} moved to {city}." for who, city in moves]
    return {"task": f"Where does {name} live in the end?", "pages": pages, "city": dict(moves)[name]}


def user(text: str) -> dict:
    return {"role": "user", "content": text}


async def read(policy: rw.Policy, example: dict) -> float:
    pages, summaries = iter(example["pages"]), 0
    messages = [*WORKED_EXAMPLE, user(example["task"])]
    for step in range(1, MAX_STEPS + 1):
        reply = await policy.chat(messages, choices=["next", *CITIES])
        if reply.text != "next":
            return float(reply.text == example["city"])
        messages += [reply.message, user(next(pages, "There are no more pages."))]
        if reply.usage["total_tokens"] >= THRESHOLD:
            if summaries == MAX_SUMMARIES or step == MAX_STEPS:
                break
            request = user(f"{messages[-1]['content']}\nSummarise what matters so far.")
            summary = await policy.chat([*messages[:-1], request])
            messages = [*WORKED_EXAMPLE, user(f"{example['task']}\nSo far: {summary.text}")]
            summaries += 1
    policy.notes["overlong"] = True
    return 0.0


def masked_grpo(group: list[rw.Episode]) -> list[float]:
    """An episode that hit a limit counts in the baseline but is not pushed down, which would teach answering early."""
    rewards = [episode.reward for episode in group]
    mean, sd = fmean(rewards), stdev(rewards) if len(rewards) > 1 else 0.0
    masked = [episode.info.get("overlong") or episode.status == "truncated" for episode in group]
    return [0.0 if mask else (reward - mean) / (sd + 1e-6) for reward, mask in zip(rewards, masked, strict=True)]


TASK = rw.Task("diary", read, data=diary, max_tokens=16, max_context=256)

if __name__ == "__main__":
    rw.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        tasks=[TASK],
        advantage=masked_grpo,
        steps=int(sys.argv[2]) if sys.argv[2:] else 30,
        groups_per_step=2,
        group_size=4,
        lr=1e-5,
        out=sys.argv[1],
    )
