"""Which models see, and how their vision side is set up and saved."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any

from transformers import AutoConfig

from rollwright._model.vision.cache import FeatureCache
from rollwright._model.vision.tower import Vision
from rollwright._records.errors import SettingsError

if TYPE_CHECKING:
    from rollwright._config.settings import Settings

_MODEL_TYPES = ("idefics3", "smolvlm", "qwen2_5_vl", "qwen3_vl")


@dataclass(frozen=True)
class VisionOptions:
    image_args: Mapping[str, Any] = field(default_factory=dict)
    train: bool = False
    scratch: Path | None = None
    """A folder through which processes share the features of a frozen tower."""

    @classmethod
    def of(cls, settings: "Settings", scratch: Path | None = None) -> "VisionOptions":
        return cls(settings.image_args, settings.train_vision, scratch)


def sees(config: Any) -> bool:
    """Other models with a vision side load as language models, or not at all."""
    return config.model_type in _MODEL_TYPES


def refuse_vision_model(model: str, reason: str) -> None:
    try:
        config = AutoConfig.from_pretrained(model)
    except (OSError, ValueError):
        return  # Loading the model says what is wrong with it.
    if sees(config):
        raise SettingsError(f"{model!r} is a vision model, and {reason}")


def open_vision(module: Any, model: str, options: VisionOptions, *, lora: bool) -> Vision | None:
    """Freezes the tower, unless it is to be trained."""
    if not sees(module.config):
        if options.train or options.image_args:
            name = "train_vision" if options.train else "image_args"
            raise SettingsError(f"`{name}` is set, but {model!r} is not a supported vision model. Remove it.")
        return None
    if options.train and lora:
        raise SettingsError("A LoRA goes on the language model only. Remove `lora` or `train_vision`.")
    vision = Vision(module, image_processor(model, options.image_args), None)
    if not options.train:
        vision.tower.requires_grad_(False)
    if not vision.trained:
        vision.cache = FeatureCache(options.scratch / "features" if options.scratch and not options.train else None)
    return vision


def image_processor(model: str, image_args: Mapping[str, Any]) -> Any:
    """The one on Pillow, so that pixels do not depend on whether a machine has torchvision."""
    from transformers import AutoImageProcessor  # slow to import

    # Qwen2.5-VL's files have these older names, which would win over the user's `size`.
    older: dict[str, Any] = dict.fromkeys(("min_pixels", "max_pixels")) if "size" in image_args else {}
    try:
        processor = AutoImageProcessor.from_pretrained(model, backend="pil", **(older | dict(image_args)))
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

    return ProcessorMixin.get_processor_dict(model)[0].get("chat_template")


def lora_targets(module: Any) -> str:
    if not sees(module.config):
        return "all-linear"
    name = next(name for name, part in module.named_modules() if part is module.get_decoder())
    return rf"{name}\.layers\..*_proj"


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
