"""Loads the learner that the settings describe, and says what is saved with its weights."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

from rollwright.algorithms.algorithm import Objective
from rollwright.config.settings import Settings
from rollwright.learner.learner import Learner
from rollwright.learner.messages import TaskTemplate
from rollwright.model.chat_spec import PLAIN_TEMPLATE, read_chat_spec
from rollwright.model.loading import default_device, load_policy_model
from rollwright.model.parallelize import ProcessGroup
from rollwright.model.saving import TrainedChat
from rollwright.model.vision import VisionOptions
from rollwright.rollout.chat import ChatFormat


def build_learner(
    settings: Settings,
    objective: Objective,
    process_group: ProcessGroup,
    *,
    scratch: Path | None = None,
    offload: bool = False,
) -> Learner:
    """All ranks call this together. `offload` keeps the optimizer in the host's memory."""
    load = partial(
        load_policy_model,
        settings.model,
        precision=settings.precision,
        vision=VisionOptions.of(settings, scratch),
        process_group=process_group,
    )
    recompute = settings.activation_checkpointing
    if recompute is None:
        recompute = default_device().type == "cuda"
    policy_model = load(lora=settings.lora, seed=settings.seed, activation_checkpointing=recompute)
    reference = None
    if objective.kl:
        reference = policy_model if settings.lora else load(frozen=True)
        if reference.vision and policy_model.vision and not settings.train_vision:
            reference.vision.cache = policy_model.vision.cache
    return Learner(
        policy_model,
        objective=objective,
        reference=reference,
        micro_batch_tokens=settings.micro_batch_tokens,
        offload_optimizer=offload,
    )


def trained_chat(settings: Settings, templates: Sequence[TaskTemplate]) -> TrainedChat:
    """A task's template is saved with the model only if all tasks use it."""
    spec = read_chat_spec(settings.model, settings.image_args)
    # The model's own template may be broken, so it is compiled only for a task that uses it.
    first = ChatFormat(spec, *templates[0]) if templates else ChatFormat(spec)
    formats = [first, *(ChatFormat(spec, template, args, first.codec) for template, args in templates[1:])]
    end_ids = frozenset(token for each in formats for token in each.end_ids)
    sources = {template for template, _ in templates}
    shared = sources.pop() if len(sources) == 1 else None
    if shared == "raw":
        return TrainedChat(end_ids, first.raw_as_jinja() if spec.template == PLAIN_TEMPLATE else None)
    # A template that prints `eos_token` elsewhere would change with it.
    return TrainedChat(end_ids, shared, first.end_token if shared and "eos_token" not in shared else "")
