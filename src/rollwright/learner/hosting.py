"""What a worker calls to host a learner: building it from the settings, and taking its weights out."""

from collections import deque
from collections.abc import Iterator, Sequence
from functools import partial
from pathlib import Path

from torch import Tensor

from rollwright.algorithms.algorithm import Objective
from rollwright.config.settings import Settings
from rollwright.learner.learner import Learner
from rollwright.learner.memory_plan import recomputes_activations
from rollwright.learner.messages import TaskTemplate
from rollwright.learner.optimizer_factory import OptimizerFactory
from rollwright.learner.optimizer_trial import check_optimizer
from rollwright.model.chat_spec import PLAIN_TEMPLATE, read_chat_spec
from rollwright.model.loading import default_device, load_policy_model, sampling_dtype
from rollwright.model.model import PolicyModel
from rollwright.model.parallelize import ProcessGroup, local
from rollwright.model.saving import TrainedChat, save_model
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
    """All ranks call this together. `offload` keeps the optimizer's state in the host's memory."""
    load = partial(
        load_policy_model,
        settings.model,
        precision=settings.precision,
        vision=VisionOptions.of(settings, scratch),
        process_group=process_group,
        flex=settings.compile is not False,
    )
    recompute = recomputes_activations(settings, default_device())
    policy_model = load(lora=settings.lora, seed=settings.seed, activation_checkpointing=recompute)
    reference = None
    if objective.kl:
        reference = policy_model if settings.lora else load(frozen=True)
        if reference.vision and policy_model.vision and not settings.train_vision:
            reference.vision.cache = policy_model.vision.cache
    factory = OptimizerFactory.of(settings, policy_model.module)
    with process_group.together():
        check_optimizer(factory, policy_model.trainable(), ranks=process_group.size, offload=offload)
    return Learner(
        policy_model,
        objective=objective,
        reference=reference,
        micro_batch_tokens=settings.micro_batch_tokens,
        optimizer=factory,
        offload_optimizer=offload,
        compile=settings.compile,
        steps=settings.steps,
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


def export_model(learner: Learner, source: str, path: Path, adapter_path: Path, chat: TrainedChat | None) -> None:
    """Writes the final model, unless the run learned nothing."""
    learner.check_learned()
    save_model(learner.policy_model, source, path, adapter_path, chat)


def weights_to_publish(learner: Learner) -> Iterator[tuple[str, Tensor]]:
    """This rank's share of the trained weights, as whole tensors in the sampler's precision.

    All ranks call this together. Reading the result needs no other rank.
    """
    share = own_share(learner.policy_model)
    if learner.process_group.size == 1:
        return share
    # A rank that stopped to compress a tensor would hold up the others' gathering.
    waiting = deque((name, tensor.cpu()) for name, tensor in share)
    return (waiting.popleft() for _ in range(len(waiting)))


def own_share(policy_model: PolicyModel) -> Iterator[tuple[str, Tensor]]:
    """Gathers the share as it is read, so all ranks must read it to its end."""
    weights, process_group = policy_model.trainable(), policy_model.process_group
    owner_of = process_group.owners(weights)  # The same at each version, so that a rank's share has deltas.
    for name, weight in weights.items():
        rows = local(weight).to(sampling_dtype(weight, policy_model.dtype))
        whole = process_group.collect(rows, len(weight), owner_of[name])
        if whole is not None:
            yield name, whole
