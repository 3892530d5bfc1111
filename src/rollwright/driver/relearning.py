"""Gets the checkpoint of a step that has none: a learner alone learns the journal's batches again, as in a resume.

No sampler, agent or reward runs, so it needs no more of the user's code than the algorithm's own components.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import replace
from typing import Any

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
from rollwright.store.identity import identify, upgrade_identity
from rollwright.store.journal import JournalWriter
from rollwright.store.manifest import read_manifest
from rollwright.store.origin import changed_keys
from rollwright.store.resume import JournalState, read_history
from rollwright.store.segments import read_frames
from rollwright.store.storage import Storage
from rollwright.types.episode import Metrics, TrainEpisode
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
# Rounding differs with the micro-batches and the device. Other code or other weights differ by far more.
_NORM_TOLERANCE = 0.1
_NEGLIGIBLE_NORM = 1e-6
_WAIT_SECONDS = 120.0


def relearn(folder: RunFolder, given: Assignments, *, runs_recorded_code: bool) -> None:
    """Writes the checkpoint of the last step of a fork that has not started.

    Without `runs_recorded_code`, no file is imported just because run.json names it: the folder may be a stranger's.
    """
    manifest = read_manifest(folder.path)
    assert manifest
    history = read_history(read_frames(folder.journal_path), ImageIndex(folder.journal_path).reader())
    start = _storage(folder, history, history.forked_at).newest_step
    metrics: dict[int, Metrics] = {}
    stretches = [each for each in _stretches(folder, manifest["settings"], metrics) if each[0] > start]
    plan = [_settings(folder, manifest, recorded, step, given, runs_recorded_code) for step, recorded in stretches]
    for settings in plan:
        check_whole(history, start, load_algorithm(settings), settings.tasks)
    for settings in plan:
        _learn_through(settings, folder, history, metrics)


def from_a_fork(settings: Settings, changed: Collection[str]) -> Assignments:
    """A fork says where the learner runs, and has the code of each component that is still its parent's."""
    keys = [*_PLACEMENT, *(key for key in COMPONENTS if key not in changed)]
    given: list[tuple[Sequence[str], Any]] = [([key], getattr(settings, key)) for key in keys]
    given.append((["pools"], {name: pool.model_dump(exclude_unset=True) for name, pool in settings.pools.items()}))
    if "optimizer" not in changed:
        given += [(["optimizer", key], getattr(settings.optimizer, key)) for key in ("name", "args")]
    return given


def _stretches(
    folder: RunFolder, settings: dict[str, Any], metrics: dict[int, Metrics]
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The last step and the settings of each stretch of steps that learned in one way. It fills `metrics`."""
    latest: tuple[int, dict[str, Any]] | None = None
    for kind, entry in read_entries(folder.journal_path, Kind.START, Kind.STEP):
        if kind is Kind.START:
            settings = entry.get("settings", settings)
            continue
        if latest and _way_of_learning(latest[1]) != _way_of_learning(settings):
            yield latest
        latest = entry["metrics"]["step"], settings
        metrics[latest[0]] = {key: entry["metrics"].get(key) for key in ("grad_norm", "skipped")}
    if latest:
        yield latest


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
    named_code = {} if runs_recorded_code else {key: _files_in(values.get(key)) for key in (*COMPONENTS, "optimizer")}
    values["trust_remote_code"] = False
    for keys, value in given:
        assign(values, list(keys), value)
    given_keys = {keys[0] for keys, _ in given}
    # With no pool for the model, its learner is placed as in training, beside a sampler and by the same memory plan.
    pools = {name: pool for name, pool in values.get("pools", {}).items() if pool.get("kind") == "learner"}
    if not pools and any(pool.get("kind") == "sampler" for pool in values.get("pools", {}).values()):
        pools = {"learner": {"kind": "learner"}}
    values |= {"pools": pools, "steps": step, "out": folder.path, "tasks": list(map(_task, values.get("tasks", ())))}
    for key in (*COMPONENTS, "optimizer", "lora", "model", "image_args", "pools"):
        if is_only_described(values.get(key)) or (named_code.get(key) and key not in given_keys):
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


def _files_in(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_files_in, value.values() if isinstance(value, dict) else value))
    return bool(split_reference(value))


def _task(recorded: Mapping[str, Any]) -> Task:
    """Only what the algorithm and the saved chat format read of a task."""
    fields = {key: recorded[key] for key in _TASK_FIELDS if key in recorded}
    agent: Any = "imitate" if recorded.get("agent") == "imitate" else print
    return Task(recorded["name"], agent, data=[], **fields)


def _storage(folder: RunFolder, history: JournalState, step: int) -> Storage:
    return Storage(folder, history, LrSchedule(peak=0.0, steps=step), 1, Progress(None, 0).note)


def _learn_through(settings: Settings, folder: RunFolder, history: JournalState, metrics: dict[int, Metrics]) -> None:
    step, algorithm = settings.steps or 0, load_algorithm(settings)
    storage = _storage(folder, history, step)
    storage.resumes_at = step + 1  # Versions before that one are not published, and no sampler needs any.
    # Such a step had a gap that stopped the run, and changed no weights.
    skipped = {number for number, each in metrics.items() if each["skipped"] and not each["grad_norm"]}
    with ExitStack() as stack:
        progress = stack.enter_context(Progress(None, 0))
        start = f"the checkpoint of step {storage.newest_step}" if storage.newest else "the initial weights"
        progress.note(f"Step {step} has no checkpoint, so it is learned again from {start} and the journal.")
        stack.callback(storage.discard_drafts)
        runtime = stack.enter_context(_LearnerAlone(settings, [], storage, objective=algorithm.objective))
        runtime.skipped = skipped
        algorithm = replace(algorithm, run=replace(algorithm.run, decode=decoder(runtime.load())))
        journal = stack.enter_context(closing(JournalWriter(folder.journal_path)))
        state = ResumeState(position=history.positions[step], origin=history.resume_state.origin)
        sync, worst = LearnerSync(runtime, journal, state, algorithm, step, None), 0.0
        while sync.saved < step:
            event = runtime.next_event(_WAIT_SECONDS)
            if isinstance(event, StepResult):
                worst = max(worst, _deviation(event.metrics, metrics[event.metrics["step"]]))
                progress.inform(f"Learned step {event.metrics['step']} of {step} again.")
            elif isinstance(event, ports.Restarted):
                progress.note(event.cause)
            elif event is None:
                progress.note(f"Still waiting for the learner, on its way to step {step}.")
            if isinstance(event, ports.LearnerEvent):
                sync.on_event(event)
        progress.note(f"Each step's gradient norm is within {worst:.2%} of what the run recorded.")


def _deviation(again: Metrics, first: Metrics) -> float:
    """Raises if the step was plainly not learned as it was the first time."""
    norm, recorded = again["grad_norm"], first["grad_norm"]
    if not math.isfinite(norm) and not math.isfinite(recorded):
        return 0.0
    deviation: float = abs(norm - recorded) / max(recorded, _NEGLIGIBLE_NORM)
    if not deviation <= _NORM_TOLERANCE:
        raise RunError(
            f"Step {again['step']} cannot be learned again as the run learned it: its gradient's norm was "
            f"{recorded:.4g}, and is now {norm:.4g}. Has the code of a component changed, or the precision, which "
            "by default depends on the device? Undo that, or choose a step that has a checkpoint."
        )
    return deviation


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
