"""Teaches a model to look a fact up before it answers.

python examples/tool_agent.py OUT [STEPS]
"""

import random
import sys

import rollwright as rw
from rollwright import tools

NAMES = "Ada Ben Cleo Dan Eva Finn Gina Hugo Ida Jon Kim Leo Mia Ned Olga Paul Rosa Sam Tina Vera Will Zoe"
CITIES = ["Oslo", "Lima", "Rome", "Cairo", "Tokyo", "Paris", "Delhi", "Madrid"]
HOMES = {name: random.Random(name).choice(CITIES) for name in NAMES.split()}


def worked_example(name: str, city: str) -> list[dict]:
    return [
        {"role": "user", "content": f"Where does {name} live?"},
        {"role": "assistant", "tool_calls": [{"function": {"name": "search", "arguments": {"query": name}}}]},
        {"role": "tool", "content": f"[1] {name} lives in {city}."},
        {"role": "assistant", "content": city},
    ]


# A model this small was never taught to call tools. After two worked examples it sometimes does.
SHOWN = worked_example("Max", "Berlin") + worked_example("Uma", "Quito")
EXAMPLES = [
    {"messages": [*SHOWN, {"role": "user", "content": f"Where does {name} live?"}], "city": city}
    for name, city in HOMES.items()
]


def found_city(episode: rw.Episode) -> dict[str, float]:
    searched = any(turn.tool_calls and not turn.info.get("tool_errors") for turn in episode.turns[:-1])
    named = [city for city in CITIES if city in episode.answer]
    return {"searched": float(searched), "correct": float(named == [episode.example["city"]])}


search = tools.search([f"{name} lives in {city}." for name, city in HOMES.items()], results=1)
task = rw.Task(
    "cities",
    tools.agent([search], max_turns=2),
    data=EXAMPLES[4:],
    eval_data=EXAMPLES[:4],
    reward=found_city,
    reward_weights={"searched": 0.2, "correct": 0.8},
    max_tokens=40,
)
rw.train(
    model="HuggingFaceTB/SmolLM2-135M-Instruct",
    tasks=[task],
    out=sys.argv[1],
    steps=int(sys.argv[2]) if len(sys.argv) > 2 else 20,
    groups_per_step=2,
    group_size=8,
    lr=1e-5,
)
