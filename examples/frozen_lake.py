"""A small model learns to cross Gymnasium's FrozenLake. Usage: python frozen_lake.py OUT [SEED]"""

import random
import sys

import gymnasium

import rollwright as rw
from rollwright import envs

MOVES = {"left": (0, -1), "down": (1, 0), "right": (0, 1), "up": (-1, 0)}  # In the order of Gymnasium's actions.

# Distinct 4x4 maps, each with a start, a goal and three holes anywhere. The first 200 are held out.
shuffler = random.Random(0)
maps = dict.fromkeys("".join(shuffler.sample("SGHHH" + "F" * 11, 16)) for _ in range(2000))
lakes = [{"map": [tiles[start : start + 4] for start in range(0, 16, 4)]} for tiles in maps]


def make_lake(example: dict) -> gymnasium.Env:
    return gymnasium.make("FrozenLake-v1", desc=example["map"], is_slippery=False)


def look_around(position: int, env: gymnasium.Env) -> str:
    """Which neighbours are holes, and which way the goal lies."""
    row, column = divmod(position, 4)
    tiles = {(r - row, c - column): env.unwrapped.desc[r, c] for r in range(4) for c in range(4)}
    down, right = next(offset for offset, tile in tiles.items() if tile == b"G")
    holes = [name for name, move in MOVES.items() if tiles.get(move) == b"H"]
    goal = [name for name, (r, c) in MOVES.items() if r * down + c * right > 0]
    return f"Holes: {', '.join(holes) or 'none'}. Goal: {', '.join(goal)}."


walk = envs.gymnasium(
    make_lake,
    actions=list(MOVES),
    view=look_around,
    system="Move towards the goal, never into a hole.",
    history=0,
    max_turns=6,
)

if __name__ == "__main__":
    run = rw.train(
        model="HuggingFaceTB/SmolLM2-135M-Instruct",
        tasks=[rw.Task("lake", walk, data=lakes[200:], eval_data=lakes[:200])],
        steps=20,
        lr=1e-5,
        seed=int(sys.argv[2]) if len(sys.argv) > 2 else 0,
        out=sys.argv[1],
    )
    before, after = run.evaluations()
    print(f"Held-out maps crossed: {before['reward']:.1%} before, {after['reward']:.1%} after")
