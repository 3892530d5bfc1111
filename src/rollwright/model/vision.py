"""The vision side of a model: loading it, encoding images, and caching their features."""

import json
from collections import OrderedDict, deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path
from secrets import token_hex
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from rollwright.model.architectures import has_towers
from rollwright.model.files import TEMPLATE_FILES, folder_with, local_model, read_config, read_tokenizer
from rollwright.model.images import (
    BatchImages,
    ImageInput,
    ImageMismatch,
    SequenceImages,
    make_sequence_images,
    vision_spec,
)
from rollwright.types.errors import SettingsError
from rollwright.types.image_files import open_image
from rollwright.types.images import PLACEHOLDERS, PlacedImage, VisionSpec, first_key, layout
from rollwright.types.token_tree import Ids
from rollwright.utils.hub import PROCESSOR_FILES

if TYPE_CHECKING:
    from rollwright.config.settings import Settings


_MODEL_TYPES = ("idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl")
# These are text models as much as vision models, so where they cannot see they still run.
_OPTIONAL_TYPES = ("qwen3_5", "qwen3_5_moe")
_MEMORY_BYTES = 2 << 30
_DISK_BYTES = 4 << 30
_MAX_LAYOUTS = 4096


class FeatureCache:
    """The features of images that were encoded lately: in memory and, for other processes, in a shared folder.

    It only saves work. Whatever is missing, or cannot be read or written, is encoded again.
    """

    def __init__(self, folder: Path | None = None) -> None:
        self._folder = folder
        self._held: OrderedDict[str, Tensor] = OrderedDict()
        self._written: deque[tuple[Path, int]] = deque()
        self._held_bytes = self._written_bytes = 0

    def get(self, digest: str, encode: Callable[[], Tensor]) -> Tensor:
        if digest in self._held:
            self._held.move_to_end(digest)
            return self._held[digest]
        if (features := self._read(digest)) is None:
            features = encode().cpu()
            self._write(digest, features)
        self._held[digest] = features
        self._held_bytes += features.nbytes
        while self._held_bytes > _MEMORY_BYTES and len(self._held) > 1:
            self._held_bytes -= self._held.popitem(last=False)[1].nbytes
        return features

    def _read(self, digest: str) -> Tensor | None:
        if self._folder:
            with suppress(OSError, SafetensorError):
                return load((self._folder / digest).read_bytes())["features"]
        return None

    def _write(self, digest: str, features: Tensor) -> None:
        if not self._folder:
            return
        draft = self._folder / f".{token_hex(8)}"
        with suppress(OSError):
            self._folder.mkdir(exist_ok=True)
            try:
                size = draft.write_bytes(save({"features": features}))
                self._written.append((draft.replace(self._folder / digest), size))
            finally:
                draft.unlink(missing_ok=True)
            self._written_bytes += size
            while self._written_bytes > _DISK_BYTES:
                path, size = self._written.popleft()
                self._written_bytes -= size
                path.unlink(missing_ok=True)


@dataclass
class Vision:
    """Calls a vision model's modules one by one, so that an image's features can be kept and put anywhere in a tree.

    The tower is all that comes before the language model, the connector included.
    """

    module: Any
    processor: Any
    cache: FeatureCache | None
    """None on a learner that trains the tower, whose features need gradients and change with each update."""
    layouts: OrderedDict[str, tuple[int, Ids | None]] = field(default_factory=OrderedDict)

    @cached_property
    def spec(self) -> VisionSpec:
        return vision_spec(self.module.config, self.processor)

    @property
    def language_model(self) -> Any:
        return self.module.get_decoder()

    @property
    def tower(self) -> torch.nn.Module:
        language_model = self.language_model
        return torch.nn.ModuleList(child for child in self.module.base_model.children() if child is not language_model)

    @property
    def trained(self) -> bool:
        return next(self.tower.parameters()).requires_grad

    @property
    def is_optional(self) -> bool:
        """Whether the model runs on as a text model where it cannot see."""
        return self.module.config.model_type in _OPTIONAL_TYPES and not self.trained

    @property
    def placeholder_ids(self) -> list[int]:
        ids = (getattr(self.module.config, name, None) for name in ("image_token_id", "video_token_id"))
        return [id_ for id_ in ids if id_ is not None]

    @property
    def _has_axes(self) -> bool:
        return hasattr(self.module.base_model, "get_rope_index")

    def sequence_images(
        self, ids: Sequence[int], images: Sequence[PlacedImage], files: Mapping[str, bytes]
    ) -> SequenceImages:
        """Checks that the prompt has a placeholder for each feature, and no other. It does not run the tower."""
        inputs = [self._image_input(image.digest, files) for image in images]
        positions = np.flatnonzero(np.array(ids) == self.module.config.image_token_id)
        counts = [image.tokens for image in inputs]
        if len(positions) != sum(counts):
            raise ImageMismatch(
                f"A prompt has {len(positions)} image placeholders, but its {len(images)} images give {sum(counts)} "
                "features. An image and its placeholders must be kept or dropped together."
            )
        for number, (image, own) in enumerate(zip(images, np.split(positions, np.cumsum(counts)), strict=False), 1):
            if (image.start, image.tokens) != (own[0], len(own)):
                raise ImageMismatch(
                    f"Image {number} of a prompt is recorded with {image.tokens} placeholders from token "
                    f"{image.start} on, but its {len(own)} features would start at token {own[0]}."
                )
        return make_sequence_images(images, inputs)

    def inputs(self, keys: Tensor, depths: Tensor, batch_images: BatchImages | None) -> dict[str, Any]:
        """The language model's arguments. Keys below 0 stand for features."""
        inputs = {"inputs_embeds": self.module.get_input_embeddings()(keys.clamp(min=0))[None]}
        inputs["position_ids"] = depths[None]
        if not batch_images:
            return inputs
        if self._has_axes:
            inputs["position_ids"] = (depths + torch.as_tensor(batch_images.shifts, device=depths.device))[:, None]
        if batch_images.images and (seen := keys < 0).any():
            first, *deeper = self._rows(keys[seen], batch_images).to(inputs["inputs_embeds"].dtype)
            inputs["inputs_embeds"] = inputs["inputs_embeds"].index_put((seen[None],), first)
            if deeper:
                inputs |= {"visual_pos_masks": seen[None], "deepstack_visual_embeds": deeper}
        return inputs

    def encode(self, file: bytes) -> Tensor:
        """[layers, tokens, width]: the embeddings, then what is added after each of the first layers, if anything."""
        pixels = self.processor(images=[open_image(file)], return_tensors="pt").to(self.module.device)
        output = self.module.base_model.get_image_features(**pixels, return_dict=True)
        layers = [output.pooler_output, *(output.get("deepstack_features") or ())]
        return torch.stack([parts[0] for parts in layers])

    def _rows(self, keys: Tensor, batch_images: BatchImages) -> Tensor:
        """The features [layers, keys, width]. An image whose tokens are all in the key-value cache is not encoded."""
        wanted = keys.cpu()
        present = set(wanted.tolist())
        known, features = [], []
        for first, image in sorted((first_key(digest), image) for digest, image in batch_images.images.items()):
            if not present.isdisjoint(range(first, first + image.tokens)):
                encode = partial(self.encode, image.file)
                features.append((self.cache.get(image.digest, encode) if self.cache else encode()).to(keys.device))
                known.append(first + torch.arange(image.tokens))
                assert features[-1].shape[1] == image.tokens
        return torch.cat(features, dim=1)[:, torch.searchsorted(torch.cat(known), wanted)]

    def _image_input(self, digest: str, files: Mapping[str, bytes]) -> ImageInput:
        if digest not in files:
            raise ImageMismatch(f"A prompt holds the image {digest}, but its file did not come with it.")
        known = self.layouts.pop(digest, None) or self._layout(files[digest])
        self.layouts[digest] = known  # At the end, as the one used last.
        if len(self.layouts) > _MAX_LAYOUTS:
            self.layouts.popitem(last=False)
        return ImageInput(digest, files[digest], *known)

    def _layout(self, file: bytes) -> tuple[int, Ids | None]:
        """Decodes the whole file, so that a broken one fails its own request and not a pass of many."""
        spec, model = self.spec, self.module.base_model
        try:
            laid_out = layout(spec, *open_image(file).size)
        except ValueError as error:
            raise ImageMismatch(f"The model cannot read an image: {error}") from error
        if not self._has_axes:
            return laid_out.tokens, None
        merged = model.config.vision_config.spatial_merge_size
        patches = torch.tensor([1, laid_out.rows * merged, laid_out.columns * merged])
        return laid_out.tokens, model.get_vision_position_ids(0, patches, spatial_merge_size=merged).numpy()


@dataclass(frozen=True)
class VisionOptions:
    image_args: Mapping[str, Any] = field(default_factory=dict)
    train: bool = False
    scratch: Path | None = None
    """A folder through which processes share the features of a frozen tower."""

    @classmethod
    def of(cls, settings: "Settings", scratch: Path | None = None) -> "VisionOptions":
        return cls(settings.image_args, settings.train_vision, scratch)


def why_blind(model: str) -> str | None:
    """None if the model takes images. Otherwise it runs as a text model, and any towers that it has are only kept."""
    source, config = local_model(model), read_config(model)
    if config.model_type in _MODEL_TYPES:
        return None
    if config.model_type not in _OPTIONAL_TYPES:
        return "is not a supported vision model"
    if source.text_only:
        return "takes no images on vLLM or SGLang, on a learner of several ranks, or in a run that began without them"
    if not any(Path(folder_with(source, name), name).is_file() for name in PROCESSOR_FILES[:2]):
        return "has no preprocessor_config.json, and so takes no images"
    if read_tokenizer(source).get_added_vocab().get(PLACEHOLDERS["qwen_vl"]) != config.image_token_id:
        return "has no image token in its tokenizer, and so takes no images"
    return None


def refuse_vision_model(model: str, reason: str) -> None:
    """For where there are no images. A model that is as much a text model passes."""
    if read_config(model).model_type in _MODEL_TYPES:
        raise SettingsError(f"{model!r} is a vision model, and {reason}")


def open_vision(module: Any, model: str, options: VisionOptions, *, lora: bool, frozen: bool) -> Vision | None:
    """The tower stays frozen, unless it is to be trained."""
    cause = why_blind(model)
    if not cause and not has_towers(module):
        cause = "has no weights for its vision tower"
    if cause:
        if options.train or options.image_args:
            name = "train_vision" if options.train else "image_args"
            raise SettingsError(f"`{name}` is set, but {model!r} {cause}. Remove it.")
        return None
    if options.train and lora:
        raise SettingsError("A LoRA goes on the language model only. Remove `lora` or `train_vision`.")
    vision = Vision(module, image_processor(model, options.image_args), None)
    vision.tower.requires_grad_(options.train and not frozen)
    if not vision.trained:
        vision.cache = FeatureCache(options.scratch / "features" if options.scratch and not options.train else None)
    return vision


def image_processor(model: str, image_args: Mapping[str, Any]) -> Any:
    """The one on Pillow, so that pixels do not depend on whether a machine has torchvision."""
    from transformers import AutoImageProcessor  # slow to import

    # Qwen2.5-VL's files have these older names, which would win over the user's `size`.
    older: dict[str, Any] = dict.fromkeys(("min_pixels", "max_pixels")) if "size" in image_args else {}
    folder, trusted = folder_with(model, *PROCESSOR_FILES), local_model(model).trust_remote_code
    if "trust_remote_code" in image_args:
        raise SettingsError("`trust_remote_code` is a setting of the run. Move it out of `image_args`.")
    try:
        processor = AutoImageProcessor.from_pretrained(
            folder, backend="pil", trust_remote_code=trusted, **(older | dict(image_args))
        )
    except (OSError, ValueError, TypeError) as error:
        raise SettingsError(
            f"Cannot load the image processor of {model!r}. Check `image_args`, and that the folder has the "
            f"processor's files. transformers says: {str(error).strip().splitlines()[0]}"
        ) from error
    known = processor.valid_kwargs.__annotations__
    if unknown := [name for name in image_args if name not in known]:
        raise SettingsError(f"`image_args` has {unknown[0]!r}, which is not one of: {', '.join(sorted(known))}.")
    return processor


def processor_template(model: str) -> Any:
    """The tokenizer's may be that of a text model, which knows no images."""
    from transformers import ProcessorMixin  # slow to import

    return ProcessorMixin.get_processor_dict(folder_with(model, *TEMPLATE_FILES))[0].get("chat_template")


def write_processor(vision: Vision, source: str, folder: Path, template: str | None) -> None:
    """So that the saved model sees images as it did in training. A `template` replaces the model's."""
    vision.processor.save_pretrained(folder)
    if (path := folder / "processor_config.json").exists():
        whole = json.loads(path.read_text())
        if "image_processor" in whole:  # These settings come before those in the image processor's own file.
            whole["image_processor"] = json.loads(vision.processor.to_json_string())
        if vision.spec.family == "idefics3":
            whole["image_seq_len"] = vision.spec.geometry["tile_tokens"]
        path.write_text(json.dumps(whole))
    if isinstance(template := template or processor_template(source), str):
        (folder / "chat_template.jinja").write_text(template, encoding="utf-8")
