"""The planner's question: what the latest part of a run's journal shows, then a plan's file, then the overrides."""

import os
from collections import Counter, defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean, median
from typing import Any

from pydantic import BaseModel, ValidationError

from rollwright.config.loading import assign, parse_override, read_toml
from rollwright.config.optimizer import BUILT_IN_OPTIMIZERS
from rollwright.config.settings import Settings, is_supervised
from rollwright.config.validation import demand_of
from rollwright.planner.costs import CHUNK_TOKENS, Cluster, LearnerCosts, ModelledPool, SamplerCosts
from rollwright.planner.inputs import USUAL_CONTEXT, Batching, Hardware, Model, PlanFile, TaskShape, model_size
from rollwright.planner.workload import MAX_TURNS
from rollwright.sampler.balancing import distinct_tokens
from rollwright.store.entries import Kind, episode_from_entry, read_entries
from rollwright.store.folder import RunFolder
from rollwright.store.manifest import read_manifest
from rollwright.store.run import open_run
from rollwright.types.episode import Episode, Metrics
from rollwright.types.errors import SettingsError
from rollwright.types.tokens import common_length
from rollwright.types.turn import Turn, sequence_length
from rollwright.utils.checks import brief, suggest
from rollwright.utils.hub import is_clearly_path

# Only the end of a run is measured: so many groups of each task, and so many steps.
MAX_GROUPS = 100
MAX_STEPS = 50
_MAX_VALUES = 1000
_MAX_CACHE_TOKENS = 1 << 21
_NOT_MODELLED = ("selection", "group_filter", "replay", "minibatches", "passes", "kl", "entropy_bonus", "lora")

_Entry = dict[str, Any]
_TrainedGroup = tuple[list[_Entry], bool]
"""Its scored episodes, and whether it was flat."""

_TABLES: dict[object, type[BaseModel]] = {"hardware": Hardware, "model": Model, "tasks": TaskShape}
_MAX_PROBLEMS = 8


@dataclass(frozen=True)
class Measured:
    values: dict[str, Any]
    """As a plan's file would have them."""
    model: str
    cluster: Cluster | None
    """Only if the run's sampler and learner shared a process, which records its speeds."""
    not_modelled: list[str]
    """Settings of the run that change a step's work."""


def measure(path: Path) -> Measured:
    folder = RunFolder(open_run(path).path)
    settings = (read_manifest(folder.path) or {})["settings"]
    if is_supervised(settings.get("loss")):
        raise SettingsError(f"The run in {folder.path} is a warm start, which samples nothing. Measure another run.")
    groups, steps = _read_latest(folder.journal_path)
    if not steps:
        raise SettingsError(f"The run in {folder.path} has finished no step, so there is nothing to measure yet.")
    retries = sum(step["retries"] for step in steps)
    failures = min(retries / (retries + sum(step["episodes"] for step in steps)), 0.5)
    tasks, tokens, weights = [], [], []
    in_detail = ", or none in the steps that `keep_detail` has left whole" if settings.get("keep_detail") else ""
    for task in settings["tasks"]:
        if not groups[task["name"]]:
            raise SettingsError(
                f"The run in {folder.path} has trained on no group of task {task['name']!r} yet{in_detail}. "
                "Let it run for longer."
            )
        shape, learned = _shape(groups[task["name"]])
        given = {key: task[key] for key in ("name", "weight", "max_context") if task.get(key)}
        tasks.append(shape | {"failures": failures} | given)
        tokens.append(learned)
        weights.append(task["weight"])
    values = {key: settings[key] for key in (*Batching.model_fields, "model")} | {"tasks": tasks}
    values["max_lag"] = sorted({0, 1, 2, settings["max_lag"]})
    optimizer = settings.get("optimizer", {}).get("name", "adamw")
    values["optimizer"] = "muon" if optimizer == "muon" else "adamw"
    timed = [step for step in steps if "sampler/seconds" in step]
    step_tokens = settings["groups_per_step"] * fmean(tokens, weights)
    cluster = _cluster(timed, step_tokens, settings["cache_tokens"]) if timed and step_tokens else None
    changed = [
        key for key in _NOT_MODELLED if settings.get(key) and settings[key] != Settings.model_fields[key].default
    ]
    if any("value_error" in step for step in steps):  # It trains a critic.
        changed.append("advantage")
    if optimizer not in BUILT_IN_OPTIMIZERS:
        changed.append("optimizer")
    return Measured(values, settings["model"], cluster, changed)


def _read_latest(journal: Path) -> tuple[dict[str, deque[_TrainedGroup]], deque[Metrics]]:
    """Each task's latest trained groups, and the latest steps."""
    groups: dict[str, deque[_TrainedGroup]] = defaultdict(lambda: deque(maxlen=MAX_GROUPS))
    steps: deque[Metrics] = deque(maxlen=MAX_STEPS)
    unsettled: dict[str, _Entry] = {}
    untrained: dict[str, list[_Entry]] = {}
    for kind, entry in read_entries(journal, Kind.TRAIN_EPISODE, Kind.GROUP, Kind.STEP):
        if kind is Kind.STEP:
            steps.append(entry["metrics"])
            advantages = entry["advantages"]
            for name, scored in list(untrained.items()):
                if given := [advantages[each["id"]] for each in scored if each["id"] in advantages]:
                    is_flat = not any(map(any, given))
                    groups[scored[0]["task"]].append((untrained.pop(name), is_flat))
        elif kind is Kind.TRAIN_EPISODE:
            unsettled[entry["id"]] = entry
        else:
            ended = [unsettled.pop(score["id"]) | score for score in entry["scores"] if score["id"] in unsettled]
            scored = [episode for episode in ended if episode["reward"] is not None and episode["turns"]]
            untrained.pop(entry["id"], None)
            if scored and not entry["dropped"] and not any(episode.get("stripped") for episode in ended):
                untrained[entry["id"]] = scored
    return groups, steps


def _shape(groups: Sequence[_TrainedGroup]) -> tuple[dict[str, Any], float]:
    """The fields of a `TaskShape`, and the mean tokens that the learner computes for a group."""
    seen: defaultdict[str, list[float]] = defaultdict(list)
    first_prompts = []
    learned = later_turns = extending_turns = 0
    longest = USUAL_CONTEXT
    # The tokens after the prompt that an earlier episode of the group has too, and the most that could be so.
    repeated = repeatable = 0.0
    for entries, is_flat in groups:
        episodes = [episode_from_entry(entry) for entry in entries]
        prompt = round(fmean(len(episode.turns[0].prompt) for episode in episodes))
        first_prompts.append(episodes[0].turns[0].prompt_ids)
        seen["prompt_tokens"].append(prompt)
        distinct = sum(distinct_tokens(episodes))
        own = [max(sum(distinct_tokens([episode])) - prompt, 0) for episode in episodes]
        repeated += prompt + sum(own) - distinct
        repeatable += sum(own) - fmean(own)
        if not is_flat:
            learned += distinct
        for episode in episodes:
            _note_episode(episode, seen)
            longest = max(longest, *map(sequence_length, episode.turns))
            later_turns += len(episode.turns) - 1
            extending_turns += sum(turn.parent is not None for turn in episode.turns)
    shape: dict[str, Any] = {key: _quantiles(values) for key, values in seen.items() if values}
    shape |= {
        "preamble_tokens": min(common_length(first_prompts[0], other) for other in first_prompts),
        "keeps_history": 2 * extending_turns >= later_turns,
        "max_context": longest,
        "overlap": min(max(repeated / (repeatable or 1), 0), 1),
        "flat_groups": fmean(is_flat for _, is_flat in groups),
    }
    return shape, learned / len(groups)


def _note_episode(episode: Episode, seen: defaultdict[str, list[float]]) -> None:
    """Adds its lengths and its waits to `seen`."""
    turns = episode.turns
    seen["turns"].append(len(turns))
    seen["reply_tokens"] += [len(turn.reply) for turn in turns]
    for index, turn in enumerate(turns[1:], 1):
        known = _shared_tokens(turns[index - 1], turn) if turn.parent is None else sequence_length(turns[turn.parent])
        seen["observation_tokens"].append(len(turn.prompt) - known)
    pauses = [span.end - span.start for span in episode.timeline if span.phase == "environment"]
    if len(pauses) > 1:
        seen["setup_seconds"].append(pauses[0])
        # Calls that overlapped have no pause between them.
        seen["environment_seconds"] += pauses[1:-1] + [0.0] * (len(turns) + 1 - len(pauses))
        scoring = sum(span.end - span.start for span in episode.timeline if span.phase == "reward")
        seen["reward_seconds"].append(pauses[-1] + scoring)


def _shared_tokens(earlier: Turn, turn: Turn) -> int:
    """How much of the earlier turn's prompt and reply begins this turn's prompt."""
    known = turn.prompt.shared_by_tree(earlier.prompt)
    return known + common_length(earlier.prompt.tolist(known) + earlier.token_ids, turn.prompt.tolist(known))


def _quantiles(values: list[float]) -> list[float]:
    ordered = sorted(values)
    count = min(len(values), _MAX_VALUES)
    return [ordered[int((index + 0.5) * len(ordered) / count)] for index in range(count)]


def _cluster(steps: Sequence[Metrics], step_tokens: float, cache_tokens: int | None) -> Cluster:
    """The run's own device, with the speeds that its steps recorded."""

    def mean(name: str) -> float:
        return fmean(step[name] for step in steps)

    # One step's fit is noisy. Take the typical proportions, and scale them to the time that was really spent.
    counters = {"pass": "passes", "prefill_token": "prefill_tokens", "decode_token": "decode_tokens"}
    fit = {unit: max(median(step[f"sampler/{unit}_seconds"] for step in steps), 1e-9) for unit in counters}
    predicted = sum(fit[unit] * mean(f"sampler/{counter}") for unit, counter in counters.items())
    scale = mean("sampler/seconds") / (predicted or 1)
    micro_batch_tokens = steps[-1]["micro_batch_tokens"]
    sampler = SamplerCosts(
        cache_tokens=cache_tokens or _MAX_CACHE_TOKENS,
        pass_seconds=scale * fit["pass"],
        prefill_token_seconds=scale * fit["prefill_token"],
        decode_token_seconds=scale * fit["decode_token"],
        chunk_tokens=min(micro_batch_tokens, CHUNK_TOKENS),
    )
    learner = LearnerCosts(
        token_seconds=max(mean("learner_seconds") - mean("update_seconds"), 0) / step_tokens,
        micro_batch_tokens=micro_batch_tokens,
        update_seconds=mean("update_seconds") + mean("sync_seconds"),
        # Four replies of two tokens to a prompt of eight are sampled, and then read in one pass.
        probe_seconds=sampler.seconds(4, 0, prefill=4) + sampler.seconds(4, 0) + sampler.seconds(8, 0, prefill=4),
    )
    return Cluster(learner=learner, pools={"device": ModelledPool(1, sampler)}, devices="process")


@dataclass(frozen=True)
class Question:
    file: PlanFile
    run: Path | None = None
    measured: Cluster | None = None
    """The run's own device, where no hardware is given."""
    not_modelled: Sequence[str] = ()


def read_question(path: Path | None, overrides: Sequence[str] = (), run: Path | None = None) -> Question:
    if not path and not run:
        raise SettingsError("Give a TOML file of hardware, a model and tasks, or a run to measure with --from RUN.")
    measured = measure(run) if run else None
    values = measured.values if measured else {}
    if path:
        path = Path(os.path.abspath(os.path.expanduser(path)))
        values = _merge(values, _resolve_model_path(read_toml(path), path.parent))
    for keys, value in map(parse_override, overrides):
        if keys[0] == "model" and keys[1:] and isinstance(values.get("model"), str):
            values["model"] = {}
        assign(values, keys, value)
    if not values.get("hardware"):
        if not measured:
            raise SettingsError("There is no hardware. Add a table such as [hardware.h100], or measure --from RUN.")
        if not measured.cluster:
            raise SettingsError(
                f"The run in {run} does not show its own speeds: that takes a run with no sampler or learner pools, "
                "whose rewards differ within some group. Give a file with a table such as [hardware.h100]."
            )
        if values.pop("model", None) != measured.model:
            raise SettingsError("The run's speeds hold for its own model only. Remove `model`, or give hardware too.")
        return Question(_parse(values), run, measured.cluster, measured.not_modelled)
    model = _resolve_model_path(values, Path.cwd()).get("model")
    if isinstance(model, str):
        values["model"] = model_size(model)
    file = _parse(values)
    if not file.model:
        raise SettingsError("`model` is missing. Give its folder, or a [model] table with `parameters = 8e9`.")
    if (file.model.active_parameters or 0) > file.model.parameters:
        raise SettingsError("`model.active_parameters` is above `model.parameters`, which counts all experts too.")
    return Question(file, run, not_modelled=measured.not_modelled if measured else ())


def _resolve_model_path(values: dict[str, Any], base: Path) -> dict[str, Any]:
    model = values.get("model")
    if isinstance(model, str) and model and (is_clearly_path(model) or os.path.exists(base / model)):
        values["model"] = str(base / os.path.expanduser(model))
    return values


def _merge(measured: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """A task that the run has too is changed, and any other is added."""
    tasks = given.get("tasks", [])
    if not measured or not isinstance(tasks, list) or not all(isinstance(task, dict) for task in tasks):
        return measured | given
    by_name = {task["name"]: task for task in measured["tasks"]}
    for task in tasks:
        by_name.setdefault(str(task.get("name")), {}).update(task)
    return measured | given | {"tasks": list(by_name.values())}


def _parse(values: dict[str, Any]) -> PlanFile:
    if not isinstance(values.get("max_lag", []), list):
        values["max_lag"] = [values["max_lag"]]
    try:
        file = PlanFile.model_validate(values)
    except ValidationError as error:
        raise SettingsError("\n".join(map(_explain, error.errors()[:_MAX_PROBLEMS]))) from None
    for name, count in Counter(task.name for task in file.tasks).items():
        if count > 1:
            raise SettingsError(f"{count} tasks are named {name!r}. Give each task its own `name`.")
    for task in file.tasks:
        if task.turns.mean > MAX_TURNS:
            raise SettingsError(f"Task {task.name!r}: `turns` must be at most {MAX_TURNS}. More are not simulated.")
    return file


def _explain(problem: Any) -> str:
    """One of pydantic's errors, in the words of a plan's file."""
    location = problem["loc"]
    context = problem.get("ctx", {})
    key = ".".join(map(str, location))
    table = _TABLES.get(location[0], PlanFile) if len(location) > 1 else PlanFile
    fields = table.model_fields
    meaning = f" ({fields[location[-1]].description})" if location[-1] in fields else ""
    match problem["type"]:
        case "extra_forbidden":
            return f"Unknown setting `{key}`. {suggest(str(location[-1]), fields)}"
        case "missing" | "too_short":
            return f"`{key}` is missing. Set it.{meaning}"
        case "too_long":
            return f"`{key}` has {context['actual_length']} entries, and at most {context['max_length']} are allowed."
        case "less_than_equal":
            demand = f"must be at most {context['le']:g}"
        case "list_type":
            demand = "must be a list"
        case _:
            demand = demand_of(problem)
    return f"`{key}` {demand}, but it is {brief(problem['input'])}.{meaning}"
