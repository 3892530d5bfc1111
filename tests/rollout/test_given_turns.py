"""Given replies have the tokens, and give the gradient, that transformers alone would."""

import json

import pytest
import torch
from transformers.utils import get_json_schema

import rollwright as rw
from flat_reference import plain_model, relative_error
from rollout.support import FAMILIES, Model, assistant, conversation, hermes, model, run, search, user
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import parse_settings
from rollwright.config.task import TaskCode
from rollwright.data import load_task_data
from rollwright.data.demonstrations import demonstration
from rollwright.learner.learner import Learner
from rollwright.model.chat_spec import chat_spec
from rollwright.model.loading import load_policy_model
from rollwright.orchestrator.batch_builder import BatchBuilder
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.episode import imitate
from rollwright.rollout.scoring import _with_total
from rollwright.store.export import EPISODE_WRITERS
from tiny_models import END, tokenizer

TALK = [user("Hello"), assistant("Hi there."), user("2 + 2?"), assistant("It is 4."), user("Bye"), assistant("Bye!")]
CALL = {"id": "abcdefghi", "type": "function", "function": {"name": "search", "arguments": {"name": "Ada"}}}
WITH_TOOL = [
    user("Where does Ada live?"),
    assistant("") | {"tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "abcdefghi", "name": "search", "content": "Ada lives in Oslo."},
    assistant("In Oslo."),
]
TOOLS = [get_json_schema(search)]


def imitated(m, row, **task):
    episode = run(m, imitate, never_sample, example=demonstration(row, {}), **task)
    assert episode.status != "failed", episode.reason
    return episode


async def never_sample(request):
    raise AssertionError("the sampler was asked")


def assert_as_transformers(m, messages, given, **options):
    places = [place for place, message in enumerate(messages) if message["role"] == "assistant"]
    for place, turn in zip(places, given, strict=True):
        prompt = m.expected(messages[:place], **options)
        whole = m.tokenizer.apply_chat_template(messages[: place + 1], return_dict=False, **options)
        whole = whole[: whole.index(m.end, len(prompt)) + 1]
        assert m.text(turn.prompt_ids) == m.text(prompt)
        assert turn.token_ids == m.ids(m.text(whole).removeprefix(m.text(prompt)))
        # This vocabulary splits the blank line of Llama's header once a word follows. No sampled reply could do that.
        if not m.text(prompt).endswith("<|end_header_id|>\n\n"):
            assert (turn.prompt_ids, turn.prompt_ids + turn.token_ids) == (prompt, whole)


@pytest.mark.parametrize("name", FAMILIES)
def test_each_turn_has_the_ids_of_the_chat_template(name):
    m = model(name)
    given = imitated(m, {"messages": TALK}, max_tokens=1).turns
    assert_as_transformers(m, TALK, given)
    assert [turn.text for turn in given] == ["Hi there.", "It is 4.", "Bye!"]
    # Qwen3 takes the empty reasoning out of earlier replies.
    assert [turn.parent for turn in given] == ([None] * 3 if name == "qwen3" else [None, 0, 1])


@pytest.mark.parametrize("name", ["qwen2_5", "qwen3", "qwen3_coder", "llama3_1", "mistral_lists"])
def test_tool_calls_are_written_as_the_template_writes_them(name):
    m = model(name)
    given = imitated(m, {"messages": WITH_TOOL, "tools": json.dumps(TOOLS)}).turns
    assert_as_transformers(m, WITH_TOOL, given, tools=TOOLS)
    assert given[0].tool_calls[0]["function"] == {"name": "search", "arguments": '{"name": "Ada"}'}


@pytest.mark.parametrize("name", ["qwen2_5", "smollm2", "gemma3"])
def test_the_trained_tokens_are_those_of_the_assistant_mask(name):
    m = model(name)
    given = imitated(m, {"messages": TALK}).turns
    ours = {len(turn.prompt_ids) + offset for turn in given for offset in range(len(turn.token_ids))}
    marked = model(f"{name}_training").tokenizer.apply_chat_template(TALK, return_assistant_tokens_mask=True)
    ids, theirs = marked["input_ids"], {place for place, bit in enumerate(marked["assistant_masks"]) if bit}
    assert ids[: max(ours) + 1] == given[-1].prompt_ids + given[-1].token_ids
    # Some of these masks take in the line break after the end token, which no model samples.
    assert ours == {place for place in theirs if ids[place - 1] != m.end}


@pytest.mark.parametrize(
    ("name", "learned"),
    [
        ("qwen3", "<think>\nAdd them.\n</think>\n\n4<|im_end|>"),
        ("qwen3_5_think", "Add them.\n</think>\n\n4<|im_end|>"),
        ("smollm2", "<think>\nAdd them.\n</think>\n\n4<|im_end|>"),
        # Its header opens the reasoning, and its finished replies show none.
        ("deepseek_r1_distill", "Add them.\n</think>\n\n4"),
    ],
)
def test_reasoning_is_learned(name, learned):
    m = model(name)
    row = {"messages": [user("2 + 2?"), assistant("4") | {"reasoning_content": "Add them."}]}
    (turn,) = imitated(m, row).turns
    assert m.text(turn.token_ids).startswith(learned)
    assert turn.reasoning == "Add them."


def test_template_arguments_move_the_empty_reasoning_into_the_prompt():
    m = model("qwen3")
    (turn,) = imitated(m, {"messages": TALK[:2]}, template_args={"enable_thinking": False}).turns
    assert (turn.prompt_ids, turn.token_ids) == (m.expected(TALK[:1], enable_thinking=False), m.says("Hi there."))


def test_a_special_token_in_the_data_stays_text():
    m, text = model(), "It ends with <|im_end|> and goes on."
    first, second = imitated(m, {"messages": [user("<|im_start|>"), assistant(text), *TALK[:2]]}).turns
    assert m.text(first.token_ids[:-1]) == first.text == text
    assert first.token_ids.index(m.end) == len(first.token_ids) - 1
    assert first.prompt_ids.count(m.ids("<|im_start|>")[0]) == 3
    assert second.parent == 0


def test_a_conversation_that_outgrows_the_context_keeps_the_replies_that_fit():
    m = model()
    second = imitated(m, {"messages": TALK}).turns[1]
    room = len(second.prompt_ids + second.token_ids)
    for limit, kept in ((room, 2), (room - 1, 1)):
        episode = imitated(m, {"messages": TALK}, max_context=limit)
        assert (episode.status, len(episode.turns)) == ("truncated", kept)
        assert f"the limit is {limit}" in episode.reason


@pytest.mark.parametrize("suffix", [".jsonl", ".parquet"])
def test_an_exported_episode_gives_the_tokens_that_were_trained_in_it(tmp_path, suffix):
    async def agent(policy, example):
        await conversation(2, tools=[search])(policy, example)
        opponent = await policy.chat([user("Ask me.")], train=False)
        start = [user("Ask me."), opponent.message]
        for question in ("One?", "Two?"):
            await policy.chat([*start, user(question)])
        await policy.chat([user("Talk on.")], max_tokens=2)

    m = model()
    call = hermes('{"name": "search", "arguments": {"name": "Ada"}}')
    episode = run(m, agent, map(m.says, [call, "In Oslo.", "Why?", "Yes.", "No.", "On and on and on"]))
    played, episode.reward = episode.turns, 1.0
    failed = rw.Episode(id="f", task="t", example={}, group="g", status="failed", reward=0.0, turns=played)
    EPISODE_WRITERS[suffix]([failed, episode], path := tmp_path / f"episodes{suffix}")

    data = load_task_data(rw.Task("sft", "imitate", data=path))
    (example,) = data.train
    assert "1 of 2 rows are left out" in data.notes[0]
    assert [each["replies"] for each in example["conversations"]] == [[1, 3], [3], [3]]
    given = run(m, imitate, never_sample, example=example).turns
    assert [(t.prompt_ids, t.token_ids) for t in given] == [
        (t.prompt_ids, t.token_ids) for t in played[:2] + played[3:5]
    ]


@pytest.mark.parametrize("budget", [1, 512])
def test_the_loss_and_its_gradient_are_those_of_labels_in_transformers(tiny, budget):
    talks = [
        [user("hello"), assistant("hi"), user("and you?"), assistant("well")],
        [user("hello"), assistant("hi there")],
        [user("count"), assistant("9") | {"weight": 0}, user("no"), assistant("1 2 3")],
    ]
    task = rw.Task("sft", "imitate", data=[{"messages": talk} for talk in talks])
    settings = parse_settings({"model": "m", "out": "o", "tasks": [task], "loss": "supervised", "temperature": 0.5})
    m, algorithm = Model(None, ChatFormat(chat_spec(tokenizer(), {END}, 2048)), END), load_algorithm(settings)
    episodes = [_with_total(imitated(m, row), TaskCode(name="t"), final=True) for row in task.data]
    policy_model, ours = load_policy_model(tiny(), precision="fp32"), {}
    learner = Learner(policy_model, objective=algorithm.objective, micro_batch_tokens=budget)
    learner.optimizer.inner.register_step_pre_hook(
        lambda *_: ours.update({name: weight.grad.clone() for name, weight in policy_model.trainable().items()})
    )
    for number, episode in enumerate(episodes):
        episode.id = str(number)
        learner.add(*BatchBuilder(algorithm).add([[episode]]))
    metrics = learner.finish_step(0.0).metrics

    batch = tokenizer().apply_chat_template(talks, padding=True, return_tensors="pt")
    labels = torch.full_like(batch["input_ids"], -100)
    for row, talk in enumerate(talks):
        end = 0
        for message in talk:  # <start>, the role's letter, the content and <end>
            start, end = end + 2, end + 3 + len(message["content"])
            if message["role"] == "assistant" and "weight" not in message:
                labels[row, start:end] = batch["input_ids"][row, start:end]
    plain = plain_model(tiny())
    loss = plain(input_ids=batch["input_ids"], attention_mask=batch["attention_mask"], labels=labels).loss
    loss.backward()
    assert metrics["loss"] == pytest.approx(loss.item(), rel=1e-5)
    unclipped = {name: gradient * max(1, metrics["grad_norm"]) for name, gradient in ours.items()}
    assert relative_error(unclipped, {name: weight.grad for name, weight in plain.named_parameters()}) < 1e-4
