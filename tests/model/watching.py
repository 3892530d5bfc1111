"""An agent that looks at several images over several turns, and the check of its episodes against transformers."""

import pytest

import rollwright as rw
from tiny_vision_models import noise_image

FRAMES = [noise_image(10, 32, 16), noise_image(11, 32, 16), noise_image(12, 16, 40)]
ROWS = [{"prompt": "<image>what?", "images": [{"bytes": noise_image(number)}]} for number in range(2)]


def watching_task(data):
    frames = FRAMES

    async def agent(policy, example):
        messages = example["messages"]
        for frame in (frames[policy.info.index % 2], frames[2]):
            reply = await policy.chat(messages)
            messages += [reply.message, {"role": "user", "content": [{"type": "image", "image": frame}]}]
        await policy.chat([messages[0], messages[-1]])  # It forgets the middle, which starts a branch.
        return policy.info.index / 10

    def images(episode):
        return len(episode.images) * (episode.example["images"][0]["bytes"] in episode.images.values())

    return rw.Task("watch", agent, data=data, reward=images, max_tokens=3)


def assert_sampled_as_transformers_would(oracle, episodes):
    model = oracle.model()
    for episode in episodes:
        assert (episode.status, episode.rewards["images"]) == ("ok", 3), episode.reason
        assert [(turn.parent, len(turn.images)) for turn in episode.turns] == [(None, 1), (0, 2), (None, 2)]
        for turn in episode.turns:
            assert turn.logprobs == pytest.approx(oracle.logprobs(model, turn, episode.images).tolist(), abs=1e-4)
