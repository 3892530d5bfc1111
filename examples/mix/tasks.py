import random

from rollwright import Episode, rewards


def sums(seed: int) -> dict:
    a, b = random.Random(seed).choices(range(2, 50), k=2)
    return {"question": f"What is {a} + {b}?", "answer": a + b}


city = rewards.regex(r" is (?P<answer>[A-Z]\w+)")


def brief(episode: Episode) -> float:
    return float(episode.turns[-1].finish_reason == "stop")
