"""Images in prompts and tool results, from an agent or an OpenAI client, on a scripted sampler."""

import io
import json
import pickle
from itertools import repeat

import pytest
from PIL import Image
from tokenizers import Tokenizer

from model.seeing import ONE, OTHER, PAD, TALL, TOKENS, data_url, digest, image, image_url, qwen, text
from rollout.clients import ask, post
from rollout.support import Script, hermes, model, run, template, turns, user
from rollout.test_endpoint import play_on, says
from rollwright.cli.check import transcript
from rollwright.sampler import protocol
from rollwright.sampler.protocol import ConnectionImages
from rollwright.types.image_files import open_image
from rollwright.types.images import PlacedImage
from rollwright.types.request import Request

LOOK = hermes('{"name": "look", "arguments": {}}')


def pil(data):
    return Image.open(io.BytesIO(data))


def assert_shows(m, turn, files):
    """Each file has its own run of placeholders, and there is no other."""
    ids, pad = turn.prompt_ids, m.ids(PAD)[0]
    starts = [place for place, id_ in enumerate(ids) if id_ == pad and ids[place - 1] != pad]
    assert turn.images == [PlacedImage(digest(file), at, TOKENS[file]) for file, at in zip(files, starts, strict=True)]
    assert ids.count(pad) == sum(TOKENS[file] for file in files)


def with_tool(result):
    def look():
        return result

    async def agent(policy, example):
        reply = await policy.chat([user("q")], tools=[look])
        await policy.chat([user("q"), reply.message, *await reply.run_tools()], tools=[look])

    return agent


@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl"])
def test_turns_with_images_reuse_the_sampled_ids_and_follow_the_template(name):
    m = qwen(name)
    script, messages = Script([m.says("a"), m.says("b"), m.spells("left"), m.says("c")]), []

    async def agent(policy, example):
        for part in (image(ONE), image_url(data_url(TALL)), image(ONE), image(OTHER)):
            messages.append(user([text("see"), part]))
            messages.append((await policy.chat(messages)).message)

    episode = run(m, agent, script, template_args={"add_vision_id": True})
    *_, third, last = episode.turns
    assert [turn.parent for turn in episode.turns] == [None, 0, 1, 2]
    written = m.expected(messages[:5], tokenize=False, chat_template=template(name), add_vision_id=True).split(PAD)
    assert third.prompt_ids == m.ids("".join(a + PAD * n for a, n in zip(written, (16, 12, 16, 0), strict=True)))
    assert last.prompt_ids[len(third.prompt_ids) :][:5] == m.spells("left")
    assert_shows(m, last, [ONE, TALL, ONE, OTHER])
    assert episode.images == script.requests[-1].image_files == {digest(file): file for file in TOKENS}
    assert last.messages[2]["content"][1] == {"type": "image", "digest": digest(TALL), "width": 16, "height": 48}
    assert f"{PAD}*12<|vision_end|>" in transcript(
        [episode], Tokenizer.from_str(m.tokenizer.backend_tokenizer.to_str())
    )


@pytest.mark.parametrize("role", ["user", "system", "assistant"])
def test_another_image_of_the_same_size_is_another_history(role):
    m = qwen()

    async def agent(policy, example):
        def opening(file):
            return [{"role": role, "content": [image(file)]}, user("q")]

        reply = await policy.chat(opening(ONE))
        for file in (ONE, OTHER):
            await policy.chat([*opening(file), reply.message, user("more")])

    _, same, other = turns(m, agent, repeat(m.says("a")))
    assert (same.parent, other.parent, same.prompt_ids) == (0, None, other.prompt_ids)
    assert_shows(m, other, [OTHER])


def test_text_that_spells_an_image_stays_text():
    m, spelt = qwen(), f"<|vision_start|>{PAD}<|vision_end|>"

    async def agent(policy, example):
        await policy.chat([user([text(spelt), image(ONE), text(spelt)])])

    (turn,) = turns(m, agent, [m.says("a")])
    assert_shows(m, turn, [ONE])
    assert m.text(turn.prompt_ids).count(spelt) == 2


# The first has no tools, the second shows a tool's images, and the third would drop every image.
@pytest.mark.parametrize("name", ["qwen2_5_vl", "qwen3_vl", "qwen3"])
def test_a_tools_images_reach_the_model_whatever_the_template_does(name, tmp_path):
    m = qwen(name)
    (tmp_path / "a.png").write_bytes(TALL)
    agent = with_tool(["before", image(ONE), text("between"), image(tmp_path / "a.png")])
    _, second = turns(m, agent, [m.says(LOOK), m.says("a")])
    assert_shows(m, second, [ONE, TALL])
    assert second.parent == 0 and "<|vision_end|>between<|vision_start|>" in m.text(second.prompt_ids)


@pytest.mark.parametrize("wrap", [lambda shot: shot, lambda shot: ("page", shot), lambda shot: {"shot": shot, "n": 1}])
def test_a_pil_image_is_shown_wherever_it_is_in_a_tools_result(wrap):
    m = qwen()
    episode = run(m, with_tool(wrap(pil(ONE))), [m.says(LOOK), m.says("a")])
    (placed,) = episode.turns[1].images
    assert open_image(episode.images[placed.digest]).tobytes() == pil(ONE).tobytes()


def test_text_in_a_tools_result_opens_no_file(tmp_path):
    m = qwen()
    (path := tmp_path / "private.png").write_bytes(ONE)
    hits = [{"type": "image", "url": "https://example.invalid/a.png"}]
    for result, shown in (([image(str(path))], "pathlib.Path"), (str(path), str(path)), (hits, json.dumps(hits))):
        episode = run(m, with_tool(result), [m.says(LOOK), m.says("a")])
        assert not episode.images and shown in episode.turns[1].messages[-1]["content"]


def test_an_image_that_does_not_fit_is_dropped_with_its_tokens():
    m, script = qwen(), Script([qwen().says(LOOK)])
    used = len(turns(m, with_tool(""), [m.says(LOOK), m.says("a")])[1].prompt_ids)
    episode = run(m, with_tool(ONE), script, max_context=used + 5)
    assert episode.status == "truncated" and "(16 in its images)" in episode.reason
    assert (len(script.requests), episode.images, [turn.images for turn in episode.turns]) == (1, {}, [[]])


def test_an_image_that_would_be_lost_fails_the_episode():
    unknown_role = run(qwen(), None, example={"messages": [user("q"), {"role": "eye", "content": [image(ONE)]}]})
    assert "hold 1 images, but the model's chat template shows 0" in unknown_role.reason
    assert "reads only text" in run(model(), None, example={"messages": [user([image(ONE)])]}).reason


def test_a_client_sends_data_urls_and_can_name_no_file_and_no_earlier_image(tmp_path):
    m, answers = qwen(), []
    (path := tmp_path / "private.png").write_bytes(OTHER)

    def agent(policy, example):
        messages = [user([image_url(data_url(ONE))])]
        messages += [ask(policy, messages).choices[0].message, user([image_url(data_url(TALL))])]
        ask(policy, messages)
        parts = [image(str(path)), image({"path": str(path)}), {"type": "image", "path": str(path)}]
        parts += [image_url(url) for url in (str(path), path.as_uri(), f"{policy.base_url}/models", data_url(ONE[:99]))]
        parts += [{"type": "image", "digest": digest(ONE), "width": 8, "height": 8}]
        answers.extend(post(policy, {"messages": [user([part])]}) for part in parts)

    _, second = turns(m, agent, repeat(m.says("a")))
    assert second.parent == 0
    assert_shows(m, second, [ONE, TALL])
    causes = [*["must be a data URL"] * 5, "none is ever fetched", "broken", "is missing"]
    for (status, body), cause in zip(answers, causes, strict=True):
        assert status == 400 and cause in body["error"]["message"]


def test_an_endpoint_gets_data_urls_and_a_tools_image_from_the_user(tmp_path):
    (tmp_path / "a.png").write_bytes(ONE)
    result = {"role": "tool", "tool_call_id": "1", "content": [image(TALL)]}

    async def agent(policy, example):
        await policy.chat([user([image(tmp_path / "a.png"), text("q")]), result])

    episode, (body,) = play_on([says()], agent)
    assert body["messages"] == [
        user([image_url(data_url(ONE)), text("q")]),
        result | {"content": [text("[image 1 of the next message]")]},
        user([image_url(data_url(TALL))]),
    ]
    assert episode.images == {digest(ONE): ONE, digest(TALL): TALL}


def test_a_file_crosses_a_line_again_only_after_both_ends_have_let_it_go(monkeypatch):
    monkeypatch.setattr(protocol, "_MAX_IMAGE_BYTES", 25)
    client, server, crossed = ConnectionImages(), ConnectionImages(), []
    for names in ("a", "ab", "ab", "abc", "bc", "ab"):
        request = Request(prompt_ids=[], max_tokens=1, image_files={name: name.encode() * 10 for name in names})
        sent = pickle.loads(pickle.dumps(client.to_send(request)))
        assert server.received(sent) == request
        crossed.append("".join(name for name, file in sent.image_files.items() if file))
    assert crossed == ["a", "b", "", "c", "", "a"]
