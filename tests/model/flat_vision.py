"""The oracle for vision models: transformers' own processor and forward pass, one whole sequence at a time."""

import io
import random
from dataclasses import dataclass, field
from functools import cache
from hashlib import sha256

import pytest
import torch
from PIL import Image
from transformers import AutoModelForImageTextToText

from flat_reference import make_group, make_turn, random_ids
from rollwright.model.vision import Vision
from rollwright.types.images import PlacedImage
from rollwright.types.request import Request
from tiny_vision_models import VISION_MODELS, noise_image, reference_processor, save_tiny_vision_model

WIDE, OTHER_WIDE, TALL, SQUARE = (
    noise_image(0, 32, 16),
    noise_image(1, 32, 16),
    noise_image(2, 16, 40),
    noise_image(3, 24, 24),
)


@dataclass(frozen=True)
class Prompt:
    ids: list = field(default_factory=list)
    images: list = field(default_factory=list)
    files: dict = field(default_factory=dict)

    def request(self, max_tokens=4, **fields):
        return Request(prompt_ids=self.ids, images=self.images, image_files=self.files, max_tokens=max_tokens, **fields)

    def turn(self, reply, **fields):
        return make_turn(self.ids, reply, images=self.images, **fields)


class Oracle:
    def __init__(self, folder):
        self.folder, self.processor = str(folder), reference_processor(folder)
        self.placeholder = self.processor.image_token_id

    def model(self):
        return AutoModelForImageTextToText.from_pretrained(self.folder, dtype=torch.float32).eval()

    def prompt(self, *parts, after=None):
        """Each part is a list of ids or an image's file."""
        after = after or Prompt()
        ids, images, files = list(after.ids), list(after.images), dict(after.files)
        for part in parts:
            if isinstance(part, bytes):
                files[digest := sha256(part).hexdigest()] = part
                part = self._process([part]).input_ids[0].tolist()
                images.append(
                    PlacedImage(digest, len(ids) + part.index(self.placeholder), part.count(self.placeholder))
                )
            ids += part
        return Prompt(ids, images, files)

    def logprobs(self, model, turn, files):
        ids = torch.tensor([turn.prompt_ids + turn.token_ids])
        inputs = dict(self._process([files[image.digest] for image in turn.images])) if turn.images else {}
        inputs |= {"input_ids": ids, "attention_mask": torch.ones_like(ids)}
        if "mm_token_type_ids" in inputs:
            inputs["mm_token_type_ids"] = (ids == self.placeholder).int()
        logits = model(**inputs, use_cache=False).logits[0, len(turn.prompt_ids) - 1 : -1] / turn.temperature
        banned = torch.tensor([self.placeholder, getattr(self.processor, "video_token_id", self.placeholder)])
        return logits.index_fill(1, banned, -torch.inf).log_softmax(-1)[range(len(logits)), turn.token_ids]

    def group(self, seed=0):
        """Episodes of several turns. Two differ only in an image's pixels, and one drops its older images."""
        rng = random.Random(seed)
        system, question, reply = (random_ids(rng, count) for count in (4, 2, 2))
        episodes, files = [], {}
        for shown in ([WIDE, TALL, WIDE], [OTHER_WIDE, TALL], [WIDE, SQUARE, TALL]):
            prompt, turns = self.prompt(system), []
            for number, file in enumerate(shown):
                if number == 2 and SQUARE in shown:
                    prompt = self.prompt(system, SQUARE)
                prompt = self.prompt(file, question, after=prompt)
                turns.append(prompt.turn(said := reply + random_ids(rng, number), temperature=rng.choice([1.0, 0.7])))
                prompt, files = self.prompt(said, after=prompt), files | prompt.files
            episodes.append(turns)
        group = make_group(episodes, [rng.random() for _ in episodes])
        for episode in group:
            episode.images = files
        return group

    def _process(self, files):
        mark = self.processor.image_token
        if mark == "<|image_pad|>":
            mark = f"<|vision_start|>{mark}<|vision_end|>"
        images = [Image.open(io.BytesIO(file)) for file in files]
        return self.processor(text=[mark * len(files)], images=[images], return_tensors="pt")


@pytest.fixture(params=VISION_MODELS)
def oracle(request, tmp_path_factory):
    return _oracle(tmp_path_factory.getbasetemp() / f"oracle-{request.param}", request.param)


@cache
def _oracle(folder, name):
    save_tiny_vision_model(name, folder)
    return Oracle(folder)


@pytest.fixture
def encodings(monkeypatch):
    """The files that went through a tower."""
    files, encode = [], Vision.encode
    monkeypatch.setattr(Vision, "encode", lambda vision, file: files.append(file) or encode(vision, file))
    return files
