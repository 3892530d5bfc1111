"""MemSearcher: an agent sees only the question and a note that it rewrites. Usage: rewritten_memory.py OUT [STEPS]

Each call is a context of its own, and all get their episode's advantage. That takes no setting.
"""

import random
import sys

import rollwright as rw

NAMES, CITIES = ["Anna", "Ben", "Clara", "David"], ["Paris", "Tokyo", "Cairo"]
MAX_ACTIONS, MEMORY_TOKENS = 4, 20
ACTIONS = [f"search {name}" for name in NAMES] + [f"answer {city}" for city in CITIES]


def friends(seed: int) -> dict:
    rng = random.Random(seed)
    ring, city = rng.sample(NAMES, len(NAMES)), {name: rng.choice(CITIES) for name in NAMES}
    facts = {name: f"{name} lives in {city[name]}. {name}'s friend is {ring[n - 1]}." for n, name in enumerate(ring)}
    return {"task": f"Where does {ring[1]}'s friend live?", "facts": facts, "city": city[ring[0]]}


async def search(policy: rw.Policy, example: dict) -> float:
    memory = "Nothing yet."

    def context(request: str) -> list[dict]:
        return [{"role": "user", "content": f"Question: {example['task']}\nMemory: {memory}\n{request}"}]

    for left in reversed(range(MAX_ACTIONS)):
        action = await policy.chat(context('Say "search NAME" or "answer CITY".'), choices=ACTIONS)
        verb, word = action.text.split()
        if verb == "answer":
            return float(word == example["city"])
        if left:
            request = f"Result of {action.text}: {example['facts'][word]}\nWrite the new memory."
            memory = (await policy.chat(context(request), max_tokens=MEMORY_TOKENS)).text
    return 0.0


TASK = rw.Task("friends", search, data=friends, max_context=160)

if __name__ == "__main__":
    rw.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        tasks=[TASK],
        steps=int(sys.argv[2]) if sys.argv[2:] else 30,
        groups_per_step=2,
        group_size=4,
        lr=1e-5,
        out=sys.argv[1],
    )
