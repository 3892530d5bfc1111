"""Episodes to score, with no model behind them."""

import asyncio

import rollwright as rw
from rollwright.rollout.scoring import score, score_group
from rollwright.rollout.task_code import load_code

QUESTION = [{"role": "user", "content": "What is six times seven?"}]


def turn(text, **fields):
    tokens = {"prompt_ids": [1], "token_ids": [2, 3], "logprobs": [-1.0, -1.0], "versions": [4, 4]}
    return rw.Turn(text=text, **{"messages": QUESTION} | tokens | fields)


def episode(*turns, status="ok", **example):
    turns = [turn(each) if isinstance(each, str) else each for each in turns]
    return rw.Episode(id="e", task="t", example=example, group="g", turns=turns, status=status)


def scored(*group, decode=None, **task):
    """The way of a group through a reward worker."""
    code = load_code(rw.Task("t", data=(), **task))

    async def run():
        return await score_group(await asyncio.gather(*(score(each, code, decode) for each in group)), code, decode)

    return asyncio.run(run())


def rewards(*group, **task):
    return [each.reward for each in scored(*group, **task)]
