"""Loads the learner that the settings describe, and says what is saved with its weights."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from rollwright.algorithms.algorithm import Objective
from rollwright.config.settings import Settings
from rollwright.learner.checkpoint import load_learner
from rollwright.learner.distributed import ProcessGroup
from rollwright.learner.forward import checkpoint_activations
from rollwright.learner.learner import Learner
from rollwright.learner.messages import TaskTemplate
from rollwright.learner.optimizer import RowOptimizer
from rollwright.model.chat_spec import PLAIN_TEMPLATE, read_chat_spec
from rollwright.model.loading import load_policy_model
from rollwright.model.model import PolicyModel
from rollwright.model.saving import TrainedChat
from rollwright.model.vision import VisionOptions
from rollwright.rollout.chat import ChatFormat


def build_learner(
    settings: Settings,
    objective: Objective,
    process_group: ProcessGroup,
    policy_model: PolicyModel | None = None,
    scratch: Path | None = None,
    *,
    training: bool = True,
    offload: bool = False,
    checkpoint: Path | None = None,
) -> Learner:
    """All ranks call this together. Without `training` the weights are frozen."""
    vision = VisionOptions.of(settings, scratch)
    load: Callable[..., Any] = partial(load_policy_model, settings.model, precision=settings.precision, vision=vision)
    kind: type[Learner] = Learner
    if process_group.size > 1:
        from rollwright.learner.parallelize import load_sharded
        from rollwright.learner.sharded import ShardedLearner  # slow to import

        load, kind = partial(load_sharded, settings.model, process_group, precision=settings.precision), ShardedLearner
    policy_model = policy_model or load(lora=settings.lora, seed=settings.seed, frozen=not training)
    reference = (policy_model if settings.lora else load(frozen=True)) if objective.kl else None
    if reference and reference.vision and policy_model.vision and not settings.train_vision:
        reference.vision.cache = policy_model.vision.cache
    learner = kind(
        policy_model, objective=objective, reference=reference, micro_batch_tokens=settings.micro_batch_tokens
    )
    recompute = settings.activation_checkpointing
    if recompute or (recompute is None and policy_model.device.type == "cuda"):
        checkpoint_activations(policy_model)
    if offload:
        learner.optimizer = RowOptimizer(policy_model.trainable(), process_group, offload=True)
    if checkpoint:
        load_learner(learner, checkpoint)
    return learner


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
