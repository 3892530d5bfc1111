"""A run for the viewer's tests, which a tiny vision model writes through `train`.

It has 4 steps of two groups of 4, one for each task, and evaluations at steps 0, 2 and 4 with 2 samples each.

| Task | An episode |
|---|---|
| `repair` | Reasons and calls `run_tests`, whose output is long; calls `screenshot`; then says whether it is fixed |
| `recall` | Six turns of an agent that keeps its first message and its last three. A group reward scores it |

The example's `trouble` says what befalls the episode in place 1 of its group.

| `trouble` | Task | What happens |
|---|---|---|
| `retried` | repair | The first attempt raises, and the second ends well |
| `timeout` | repair | Two attempts hang until their timeout, and the third ends well |
| `broken` | repair | It raises a TypeError after its replies, so it fails for good and counts as 0 |
| `unplayed` | repair | It raises a TypeError before its first reply, so its step leaves it out |
| `judge` | recall | The group reward raises on it |
"""

import asyncio
import io
import json

import pytest
from PIL import Image

import rollwright as rw

STEPS, GROUP_SIZE, EVALUATED = 4, 4, [0, 2, 4]
TIMEOUT_SECONDS = 3.0
SCREEN_COLOUR = (0x12, 0xA4, 0xB6)
TICKET = 12345678901234567891
HOSTILE = "</script><img src=x id=injected onerror=alert(1)><b>bold</b>"
TEMPLATE = (
    "{% for m in messages %}<start>{{ m.role }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for part in m.content %}"
    "{% if part.type == 'image' %}<|vision_start|><|image_pad|><|vision_end|>{% else %}{{ part.text }}{% endif %}"
    "{% endfor %}{% endif %}<end>{% endfor %}{% if add_generation_prompt %}<start>assistant\n{% endif %}"
)


def save_model(folder):
    """A random Qwen3-VL whose tokenizer has every byte, so that it can write calls."""
    import torch
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers
    from transformers import AutoConfig, AutoModelForImageTextToText, PreTrainedTokenizerFast

    from tiny_vision_models import save_tiny_vision_model

    save_tiny_vision_model("qwen3_vl", folder)
    marks = ["<|image_pad|>", "<|video_pad|>", "<|vision_start|>", "<|vision_end|>"]
    special = ["<unk>", "<start>", "<end>", *marks]
    backend = Tokenizer(models.BPE())
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(special_tokens=special, initial_alphabet=alphabet, show_progress=False)
    with open(__file__) as source:
        backend.train_from_iterator([source.read(), run_tests("tests")], trainer)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="<end>", chat_template=TEMPLATE)
    tokenizer.save_pretrained(folder)
    config = AutoConfig.from_pretrained(folder)
    config.text_config.vocab_size = backend.get_vocab_size()
    ids = map(backend.token_to_id, marks)
    config.image_token_id, config.video_token_id, config.vision_start_token_id, config.vision_end_token_id = ids
    torch.manual_seed(0)
    AutoModelForImageTextToText.from_config(config).save_pretrained(folder)
    return str(folder)


def run_tests(path: str) -> str:
    """Runs the tests in a folder."""
    passed = [f"{path}/test_dates.py::test_{number} PASSED" for number in range(14)]
    return "\n".join(["collected 15 items", *passed, "AssertionError: 2100 is no leap year", "1 failed, 14 passed"])


def screenshot() -> list:
    """Shows the screen."""
    Image.new("RGB", (32, 24), SCREEN_COLOUR).save(file := io.BytesIO(), "PNG")
    return [{"type": "text", "text": "the screen"}, {"type": "image", "image": file.getvalue()}]


def call(name, **arguments):
    return f"<tool_call>\n{json.dumps({'name': name, 'arguments': arguments})}\n</tool_call>"


async def repair(policy, example):
    trouble = example["trouble"] if policy.info.index == 1 else None
    if trouble == "unplayed":
        raise TypeError("the workspace has no such folder")
    messages, tools = list(example["messages"]), [run_tests, screenshot]
    plans = [f"<think>{plan}\nThen I will know more.</think>" for plan in ("Run the tests first.", "See what fails.")]
    for choices in ([plan + call("run_tests", path="tests") for plan in plans], [call("screenshot")]):
        reply = await policy.chat(messages, tools=tools, choices=choices)
        messages += [reply.message, *await reply.run_tools()]
        if trouble == "retried" and policy.info.attempt == 0:
            raise RuntimeError("the build server hung up")
        if trouble == "timeout" and policy.info.attempt < 2:
            await asyncio.sleep(3600)
    reply.reward(0.25)
    reply.info["screen"] = "unchanged"
    verdict = await policy.chat(messages, tools=tools, choices=["It is fixed.", f"I give up. {HOSTILE}"])
    policy.notes["files"] = ["dates.py"]
    policy.log("edits", 3)
    print(f"wrote the patch for {example['messages'][-1]['content']}")
    if trouble == "broken":
        raise TypeError("a patch must be text")
    return {"fixed": float(verdict.text == "It is fixed."), "tidy": 0.5}


async def recall(policy, example):
    first, later = example["messages"][0], []
    for number in range(1, 7):
        later.append({"role": "user", "content": f"Is card {number} red?"})
        choices = [f"Card {number} is {colour}." for colour in ("red", "black")]
        later.append((await policy.chat([first, *later[-3:]], choices=choices)).message)
    policy.notes["unreadable"] = example["trouble"] == "judge" and policy.info.index == 1


def judge(episodes):
    if any(episode.info["unreadable"] for episode in episodes):
        raise TypeError("the judge cannot read this")
    return [sum("red" in turn.text for turn in episode.turns) / 6 for episode in episodes]


def ticket(number, trouble=None):
    asked = [{"role": "system", "content": "You mend code."}, {"role": "user", "content": f"Mend ticket {number}."}]
    return {"messages": asked, "ticket": TICKET + number, "trouble": trouble}


def deck(number, trouble=None):
    return {
        "messages": [{"role": "system", "content": f"Recall deck {number}."}],
        "deck": 7000 + number,
        "trouble": trouble,
    }


def write_run(folder):
    tickets = [ticket(number, trouble) for number, trouble in enumerate(["retried", "timeout", "broken", "unplayed"])]
    decks = [deck(0, "judge"), deck(1), deck(2), deck(3)]
    tasks = [
        rw.Task("repair", repair, data=tickets, eval_data=[ticket(10), ticket(11)], timeout=TIMEOUT_SECONDS),
        rw.Task("recall", recall, data=decks, eval_data=[deck(10)], group_reward=judge),
    ]
    sizes = {"steps": STEPS, "groups_per_step": 2, "group_size": GROUP_SIZE, "eval_every": 2, "eval_samples": 2}
    # With a lag, which groups a step takes would depend on how fast they were played.
    return rw.train(model=save_model(folder / "model"), tasks=tasks, out=folder / "viewed", lr=1e-3, max_lag=0, **sizes)


@pytest.fixture(scope="session")
def viewed_run(tmp_path_factory):
    """Tests share it, and must not write into it."""
    return write_run(tmp_path_factory.mktemp("viewed"))
