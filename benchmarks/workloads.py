"""What both trainers are given: the model, the examples and the reward."""

import json
import random
import statistics
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

import tool_agent

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
VISION_MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
HYBRID_MODELS = Path(__file__).resolve().parents[1] / "runs" / "hybrid-models"
"""Made by `hybrid_model.py`."""
LR = 1e-6

_TILE_PIXELS = 512
_UNUSED_TOKEN = "<empty_output>"
"""A special token of SmolLM2 that its chats never hold."""

Message = dict[str, Any]


@dataclass(frozen=True)
class Example:
    prompt: list[Message]
    call: Message | None = None
    """The right first turn of an agent. TRL is handed it; Rollwright samples its own."""
    result: Message | None = None
    """What the agent reads after its first turn, whatever that was."""
    observations: list[list[Message]] = field(default_factory=list)
    """For each episode of the group, what it reads after each turn. Both trainers sample all of those turns."""

    @property
    def history(self) -> list[Message]:
        """Everything before the last turn."""
        return [*self.prompt, self.call, self.result] if self.call and self.result else self.prompt


@dataclass(frozen=True)
class Workload:
    name: str
    groups_per_step: int
    max_tokens: int
    examples: list[Example]
    model: str = MODEL
    image_args: dict[str, Any] = field(default_factory=dict)
    group_size: int = 8
    rows_per_episode: int = 1
    """The sequences that an episode is to a trainer without a tree."""
    timed_steps: int = 3

    @property
    def rows_per_step(self) -> int:
        return self.groups_per_step * self.group_size * self.rows_per_episode

    def example(self, position: int) -> Example:
        return self.examples[position % len(self.examples)]

    def prepared(self, folder: Path) -> "Workload":
        """With any files that it needs written into `folder`."""
        return self


@dataclass(frozen=True)
class ToolWorkload(Workload):
    def example(self, position: int) -> Example:
        prompt = [{"role": "system", "content": tool_agent.system_prompt()}, _user(tool_agent.ticket(position))]
        observations = [
            [_user(tool_agent.observation(position, episode, turn)) for turn in range(tool_agent.TURNS)]
            for episode in range(self.group_size)
        ]
        return Example(prompt, observations=observations)

    def prepared(self, folder: Path) -> Workload:
        """The same weights, with the workload's template and an end token that the model does not write.

        Every reply then has `max_tokens`. Otherwise chance would give one trainer more to do in so small a step.
        """
        from huggingface_hub import snapshot_download
        from transformers import AutoConfig, AutoTokenizer

        source = self.model
        if not Path(source).is_dir():
            source = snapshot_download(source, allow_patterns="model.safetensors")
        tokenizer = AutoTokenizer.from_pretrained(self.model, eos_token=_UNUSED_TOKEN)
        tokenizer.chat_template = tool_agent.TEMPLATE
        tokenizer.save_pretrained(folder)
        AutoConfig.from_pretrained(self.model, eos_token_id=tokenizer.eos_token_id).save_pretrained(folder)
        (folder / "model.safetensors").symlink_to(Path(source, "model.safetensors").resolve())
        return replace(self, model=str(folder))


@dataclass(frozen=True)
class VisionWorkload(Workload):
    def example(self, position: int) -> Example:
        """No picture comes twice, so features that were kept from an earlier step are of no use."""
        (question,) = super().example(position).prompt
        parts = [{"type": "image", "image": _picture(position)}, {"type": "text", "text": question["content"]}]
        return Example([question | {"content": parts}])


def reward(index_in_group: int) -> float:
    """Ignores the text, so that no advantage is zero and neither trainer can skip an episode."""
    return float(index_in_group % 2)


def load(name: str, gsm8k: Path | None = None) -> Workload:
    if name == "vision":
        # One tile of the model's own size. The default, 17 tiles, would leave little to time but the image encoder.
        one_tile = {"do_image_splitting": False, "size": {"longest_edge": _TILE_PIXELS}}
        examples = [Example([_user(_DESCRIBE)])]
        return VisionWorkload(
            name, groups_per_step=1, max_tokens=16, examples=examples, model=VISION_MODEL, image_args=one_tile
        )
    if name == "tool-agent":
        # A step takes TRL minutes, so it is as small as still shows a group's sharing.
        sizes = {"group_size": 4, "rows_per_episode": tool_agent.TURNS, "timed_steps": 1}
        return ToolWorkload(name, groups_per_step=1, max_tokens=24, examples=[], **sizes)
    if name.startswith("hybrid"):
        return replace(load("agent"), name=name, model=str(HYBRID_MODELS / name))
    if name in _LOOKUP_WORDING:
        return Workload(name, groups_per_step=4, max_tokens=8, examples=_lookups(*_LOOKUP_WORDING[name]))
    questions = _typical_questions(gsm8k) if gsm8k else _WORD_PROBLEMS
    examples = [Example([_user(question)]) for question in questions]
    return Workload(name, groups_per_step=2, max_tokens=48, examples=examples)


def _typical_questions(path: Path) -> list[str]:
    """Nearest the median length first: a few steps then stand for the file, and TRL wastes little on padding."""
    questions = [json.loads(line)["question"] for line in path.read_text("utf-8").splitlines() if line.strip()]
    median = statistics.median(map(len, questions))
    return sorted(questions, key=lambda question: abs(len(question) - median))


def _lookups(system: str, question: str) -> list[Example]:
    worked = [
        {"role": "system", "content": system},
        _user(question.format("Tom")),
        _assistant("search(Tom)"),
        _user("Tom lives in Rome."),
        _assistant("answer(Rome)"),
    ]
    return [
        Example(
            [*worked, _user(question.format(name))],
            call=_assistant(f"search({name})"),
            result=_user(f"{name} lives in {_CITIES[position % len(_CITIES)]}."),
        )
        for position, name in enumerate(_NAMES)
    ]


def _picture(seed: int) -> Image.Image:
    chance = random.Random(seed)
    image = Image.new("RGB", (_TILE_PIXELS, _TILE_PIXELS), "white")
    pen = ImageDraw.Draw(image)
    for _ in range(6):
        circle = (chance.randrange(_TILE_PIXELS), chance.randrange(_TILE_PIXELS), chance.randint(30, 90))
        pen.regular_polygon(circle, chance.randint(3, 6), fill=tuple(chance.randbytes(3)))
    return image


def _user(content: str) -> Message:
    return {"role": "user", "content": content}


def _assistant(content: str) -> Message:
    return {"role": "assistant", "content": content}


# How much a tree saves depends on how far a group's episodes agree. Under the first wording most first calls are right,
# as they are once a task is being learned. Under the second few are, and the histories part at once.
_LOOKUP_WORDING = {
    "agent": ("Reply only with search(name) or answer(city).", "search for {}"),
    "agent-scattered": ("Call search(name), then answer(city).", "Where does {} live?"),
}
_DESCRIBE = "Describe this picture in detail: every shape, its colour and its place."
_NAMES = ["Anna", "Ben", "Clara", "David", "Emma", "Frank", "Grace", "Henry", "Iris", "Jack", "Kate", "Leo"]
_CITIES = ["Paris", "London", "Berlin", "Madrid", "Tokyo", "Cairo", "Boston"]
_WORD_PROBLEMS = [
    "A bakery makes 14 trays of rolls each morning, with 12 rolls on every tray. It sells three quarters of the rolls "
    "before noon and gives 15 of the rest to a shelter. How many rolls does the bakery have left for the afternoon?",
    "Priya cycles 6 kilometres to work and the same distance home on five days of the week. On Saturday she rides "
    "twice as far as she does on a whole working day. How many kilometres does Priya cycle in four weeks?",
    "A school hires 3 buses for a trip at $180 each and buys a $7 museum ticket for each of its 96 pupils. The "
    "parents' club pays a third of the total cost of the trip. How much money does the school itself have to pay?",
    "Omar has a tank that holds 240 litres of water and is half full. He uses 18 litres on his garden every day for "
    "five days, and then a storm adds 65 litres. How many more litres does Omar need to fill the tank to the top?",
    "A library had 450 novels on its shelves on Monday. Readers borrowed 38 novels on Tuesday and twice as many on "
    "Wednesday. On Thursday they returned half of all the borrowed novels. How many are on the shelves now?",
    "Lena earns $16 an hour at a garden centre and half as much again for every hour beyond 35 in a week. Last week "
    "she worked 41 hours and spent a quarter of her pay on rent. How much of her pay did Lena have left?",
]
