"""Gets the checkpoint of a step that has none: a learner alone learns the journal's batches again, as in a resume.

No sampler, agent or reward runs, so it needs no more of the user's code than the algorithm's own components.
"""

import math
from collections.abc import Collection, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from itertools import groupby
from typing import Any, NamedTuple

from rollwright.config.algorithm import load_algorithm
from rollwright.config.loading import assign
from rollwright.config.pools import Pool, learner_pools
from rollwright.config.settings import Settings, parse_settings
from rollwright.config.task import Task, split_reference
from rollwright.driver.runtime import TaskPools, WorkerRuntime
from rollwright.learner.client import LearnerClient
from rollwright.monitor.progress import Progress
from rollwright.orchestrator import ports
from rollwright.orchestrator.learner_sync import LearnerSync, LrSchedule
from rollwright.rollout.scoring import decoder
from rollwright.sampler.pool import SamplerPool
from rollwright.store.command import is_only_described, recorded_values
from rollwright.store.detail import check_whole
from rollwright.store.entries import ImageIndex, Kind, read_entries
from rollwright.store.folder import RunFolder, pin_as_recorded
from rollwright.store.identity import CodeDigests, code_digests, identify, upgrade_identity
from rollwright.store.journal import JournalWriter
from rollwright.store.manifest import read_manifest
from rollwright.store.origin import changed_keys
from rollwright.store.resume import JournalState, read_history
from rollwright.store.segments import read_frames
from rollwright.store.storage import Storage
from rollwright.types.episode import TrainEpisode
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.request import ChatSpec
from rollwright.types.step import Batch, ResumeState, StepResult

Assignments = Sequence[tuple[Sequence[str], Any]]
"""Nested keys and their values, which take the place of the recorded settings'."""

COMPONENTS = ("shaping", "advantage", "replay", "loss", "loss_weights")
_COMPARED = {*COMPONENTS, "optimizer", "model", "lora", "seed", "aggregation", "kl", "entropy_bonus"}
_COMPARED |= {"minibatches", "passes"}
_UNUSED = {"selection", "group_filter", "callbacks", "trackers", "silence", "epochs", "weight_store"}
_PLACEMENT = ("model", "trust_remote_code", "runtime", "micro_batch_tokens", "activation_checkpointing", "compile")
_TASK_FIELDS = ("max_tokens", "max_context", "reward_weights", "chat_template", "template_args")
# What a resume may change, and a step's update depends on.
_VARYING = ("optimizer", "precision", "image_args")
# Rounding differs with the micro-batches and the device. Other weights differ by far more.
_NORM_TOLERANCE = 0.1
# An edit to a component may move the norm very little, so edited code passes only if it plainly changes nothing.
_EDITED_NORM_TOLERANCE = 1e-4
_NEGLIGIBLE_NORM = 1e-6
_WAIT_SECONDS = 120.0


class _RecordedStep(NamedTuple):
    norm: float
    skipped: bool
    """Whether it had a gap that stopped the run, and so changed no weights."""
    settings: dict[str, Any]
    code: CodeDigests


def relearn(folder: RunFolder, given: Assignments, *, runs_recorded_code: bool) -> None:
    """Writes the checkpoint of the last step of a fork that has not started.

    Without `runs_recorded_code`, no file is imported just because run.json names it: the folder may be a stranger's.
    """
    manifest = read_manifest(folder.path)
    assert manifest
    history = read_history(read_frames(folder.journal_path), ImageIndex(folder.journal_path).reader())
    start = _storage(folder, history, history.forked_at).newest_step
    steps = _recorded_steps(folder, manifest["settings"])
    ends = [step for step in _ends_of_stretches(steps) if step > start]
    plan = [_settings(folder, manifest, steps[step].settings, step, given, runs_recorded_code) for step in ends]
    for settings in plan:
        check_whole(history, start, load_algorithm(settings), settings.tasks)
    for settings in plan:
        _learn_through(settings, folder, history, steps)


def from_a_fork(settings: Settings, changed: Collection[str]) -> Assignments:
    """A fork says where the learner runs, and has the code of each component that is still its parent's."""
    keys = [*_PLACEMENT, *(key for key in COMPONENTS if key not in changed)]
    given: list[tuple[Sequence[str], Any]] = [([key], getattr(settings, key)) for key in keys]
    given.append((["pools"], {name: pool.model_dump(exclude_unset=True) for name, pool in settings.pools.items()}))
    if "optimizer" not in changed:
        given += [(["optimizer", key], getattr(settings.optimizer, key)) for key in ("name", "args")]
    return given


def _recorded_steps(folder: RunFolder, settings: dict[str, Any]) -> dict[int, _RecordedStep]:
    """`settings` are for the steps of format 1, which journalled none."""
    steps, code = {}, {}
    for kind, entry in read_entries(folder.journal_path, Kind.START, Kind.STEP):
        if kind is Kind.START:
            settings, code = entry.get("settings", settings), entry["code"]
        else:
            metrics = entry["metrics"]
            skipped = bool(metrics.get("skipped")) and not metrics["grad_norm"]
            steps[metrics["step"]] = _RecordedStep(metrics["grad_norm"], skipped, settings, code)
    return steps


def _ends_of_stretches(steps: Mapping[int, _RecordedStep]) -> list[int]:
    """The last of each stretch of steps that learned in one way."""
    stretches = groupby(steps, key=lambda step: _way_of_learning(steps[step].settings))
    return [max(stretch) for _, stretch in stretches]


def _way_of_learning(settings: Mapping[str, Any]) -> list[Any]:
    tasks = [(task["max_tokens"], task["reward_weights"]) for task in settings.get("tasks", ())]
    return [tasks, *(settings.get(key) for key in _VARYING)]


def _settings(
    folder: RunFolder,
    manifest: Mapping[str, Any],
    recorded: Mapping[str, Any],
    step: int,
    given: Assignments,
    runs_recorded_code: bool,
) -> Settings:
    values = {key: value for key, value in recorded_values(recorded).items() if key not in _UNUSED}
    values["trust_remote_code"] = False
    for keys, value in given:
        # A bare name must not take the run's decay, betas and clipping away.
        is_name = list(keys) == ["optimizer"] and not isinstance(value, dict)
        assign(values, ["optimizer", "name"] if is_name else list(keys), value)
    given_code = _code_in([value for _, value in given])
    # With no pool for the model, its learner is placed as in training, beside a sampler and by the same memory plan.
    pools = {name: pool for name, pool in values.get("pools", {}).items() if pool.get("kind") == "learner"}
    if not pools and any(pool.get("kind") == "sampler" for pool in values.get("pools", {}).values()):
        pools = {"learner": {"kind": "learner"}}
    values |= {"pools": pools, "steps": step, "out": folder.path, "tasks": list(map(_task, values.get("tasks", ())))}
    for key in (*COMPONENTS, "optimizer", "lora", "model", "image_args", "pools"):
        is_allowed = runs_recorded_code or _code_in(values.get(key)) <= given_code
        if is_only_described(values.get(key)) or not is_allowed:
            raise SettingsError(
                f"Step {step} has no checkpoint, and to learn it again takes the run's `{key}`, which run.json "
                f"cannot supply. Choose a step that has a checkpoint, or {_how_to_give(key, runs_recorded_code)}"
            )
    settings = parse_settings(values)
    now = {key: value for key, value in identify(settings, []).items() if key in _COMPARED}
    identity, _ = upgrade_identity(manifest["identity"], now, settings.model, [], folder.journal_path)
    if changed := changed_keys(identity, now):
        raise SettingsError(
            f"Step {step} cannot be learned again as the run learned it, because {'; '.join(changed.values())}. "
            "Give the run's own."
        )
    return pin_as_recorded(settings, identity)


def _how_to_give(key: str, in_a_fork: bool) -> str:
    if in_a_fork:
        return (
            f"first train this fork with the parent's `{key}`, and `steps` set to that step. That writes the "
            "checkpoint. Then fork it at the same step."
        )
    example = f"{key}=file.py:name" if key in (*COMPONENTS, "optimizer") else f"{key}=VALUE"
    return f"add it to the command, as in {example}"


def _code_in(value: Any) -> set[str]:
    """Each "file.py:name"."""
    if isinstance(value, dict | list):
        return set().union(*map(_code_in, value.values() if isinstance(value, dict) else value))
    return {value} if split_reference(value) else set()


def _task(recorded: Mapping[str, Any]) -> Task:
    """Only what the algorithm and the saved chat format read of a task."""
    fields = {key: recorded[key] for key in _TASK_FIELDS if key in recorded}
    agent: Any = "imitate" if recorded.get("agent") == "imitate" else print
    return Task(recorded["name"], agent, data=[], **fields)


def _storage(folder: RunFolder, history: JournalState, step: int) -> Storage:
    return Storage(folder, history, LrSchedule(peak=0.0, steps=step), 1, Progress(None, 0).note)


def _learn_through(
    settings: Settings, folder: RunFolder, history: JournalState, steps: Mapping[int, _RecordedStep]
) -> None:
    step, algorithm = settings.steps or 0, load_algorithm(settings)
    storage = _storage(folder, history, step)
    storage.resumes_at = step + 1  # Versions before that one are not published, and no sampler needs any.
    code = code_digests([], [], [], algorithm, settings.optimizer)
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(None, 0))
        start = f"the checkpoint of step {storage.newest_step}" if storage.newest else "the initial weights"
        progress.note(f"Step {step} has no checkpoint, so it is learned again from {start} and the journal.")
        stack.callback(storage.discard_drafts)
        runtime = stack.enter_context(_LearnerAlone(settings, [], storage, objective=algorithm.objective))
        runtime.skipped = {number for number, each in steps.items() if each.skipped}
        algorithm = replace(algorithm, run=replace(algorithm.run, decode=decoder(runtime.load())))
        journal = stack.enter_context(closing(JournalWriter(folder.journal_path)))
        state = ResumeState(position=history.positions[step], origin=history.resume_state.origin)
        sync, worst = LearnerSync(runtime, journal, state, algorithm, step, None), 0.0
        while sync.saved < step:
            event = runtime.next_event(_WAIT_SECONDS)
            if isinstance(event, StepResult):
                number = event.metrics["step"]
                worst = max(worst, _deviation(number, event.metrics["grad_norm"], steps[number], code))
                progress.inform(f"Learned step {number} of {step} again.")
            elif isinstance(event, ports.Restarted):
                progress.note(event.cause)
            elif event is None:
                progress.note(f"Still waiting for the learner, on its way to step {step}.")
            if isinstance(event, ports.LearnerEvent):
                sync.on_event(event)
        progress.note(f"Each step's gradient norm is within {worst:.2%} of what the run recorded.")


def _deviation(step: int, norm: float, recorded: _RecordedStep, code: CodeDigests) -> float:
    """Raises if the step was plainly not learned as it was the first time."""
    if not math.isfinite(norm) and not math.isfinite(recorded.norm):
        return 0.0
    deviation = abs(norm - recorded.norm) / max(recorded.norm, _NEGLIGIBLE_NORM)
    edited = [f"`{key}`" for key, digest in code.items() if recorded.code.get(key, digest) != digest]
    if deviation <= (_EDITED_NORM_TOLERANCE if edited else _NORM_TOLERANCE):
        return deviation
    cause = (
        f"The code of {' and '.join(edited)} has changed since. Restore it, and put new code under a new name"
        if edited
        else "Has the precision changed, which by default depends on the device? Undo that"
    )
    raise RunError(
        f"Step {step} cannot be learned again as the run learned it: its gradient's norm was {recorded.norm:.5g}, "
        f"and is now {norm:.5g}. {cause}, or choose a step that has a checkpoint."
    )


class _LearnerAlone(WorkerRuntime):
    skipped: set[int]

    def load(self) -> ChatSpec:
        self._open: list[list[TrainEpisode]] = []
        spec = self.wait_for_tokenizer()
        self._wait_for("the learner to load", lambda: self._learner and self._learner.loaded)
        self._run_context.running = True
        return spec

    def learn(self, groups: list[list[TrainEpisode]]) -> None:
        self._open = groups

    def finish_step(self, batch: Batch) -> None:
        groups, self._open = self._open, []
        if groups and batch.step not in self.skipped:
            super().learn(groups)
        super().finish_step(batch)

    def _pools(self) -> dict[str, Pool]:
        return dict(self._settings.pools) or {"(learner)": Pool(kind="learner")}

    def _start_task_pools(self, counts: dict[str, int]) -> TaskPools:
        return TaskPools(self._workers, self._run_context.launcher, counts, [], [], self._run_context.emit)

    def _start_model(self, counts: dict[str, int], files: ExitStack) -> None:
        context = self._run_context
        assert self._storage
        context.scratch = files.enter_context(self._storage.folder.scratch())
        self._samplers = SamplerPool(context, {}, self._make_weight_store(files) if self._settings.pools else None)
        self._learner = LearnerClient(context, next(filter(counts.get, learner_pools(self._pools()))), self._samplers)
