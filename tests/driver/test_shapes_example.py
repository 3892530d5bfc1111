"""In the shapes example, only what is seen can tell the right reply. That it learns is an integration test."""

import asyncio
import runpy
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest


@pytest.fixture(scope="module")
def shapes():
    return SimpleNamespace(**runpy.run_path(str(Path(__file__).parents[2] / "examples" / "shapes.py")))


def play(shapes, piece, answer):
    """Gives the reward, the image's pixels, and all else that the model is shown."""
    calls = []

    async def chat(messages, choices):
        image = messages[0]["content"][0].pop("image")
        calls.append((image.tobytes(), repr((messages, choices))))
        return SimpleNamespace(text=answer)

    reward = asyncio.run(shapes.sort(SimpleNamespace(chat=chat), piece))
    ((pixels, text),) = calls
    return reward, pixels, text


def test_every_fixed_reply_is_right_on_a_quarter_and_the_text_never_differs(shapes):
    for answer in shapes.BINS.values():
        rewards, _, texts = zip(*(play(shapes, piece, answer) for piece in shapes.held_out), strict=True)
        assert Counter(rewards) == {1.0: 25, 0.0: 75}
        assert len(set(texts)) == 1


def test_no_image_comes_twice_and_the_blanks_are_all_the_same(shapes):
    pieces = shapes.known + shapes.held_out
    assert len({play(shapes, piece, "")[1] for piece in pieces}) == len(pieces)
    assert len({play(shapes, piece, "")[1] for piece in shapes.blanks}) == 1
    assert [piece["shape"] for piece in shapes.blanks] == [piece["shape"] for piece in shapes.held_out]
