"""The model of any step of a run, and forks. Both start from what the run's folder still has of that step."""

from collections.abc import Callable
from pathlib import Path

from rollwright.driver.relearning import Assignments, relearn
from rollwright.orchestrator.life import best_of
from rollwright.store.export import check_outside, new_path
from rollwright.store.folder import RunFolder
from rollwright.store.fork import RunAtStep, fork_record
from rollwright.store.run import Run
from rollwright.types.errors import RunError, SettingsError
from rollwright.types.life import HeldOutScore

Convert = Callable[[Path, Path], object]
"""Writes a checkpoint, or the best model, as a model in a new folder."""


def export_step(run: Run, dest: Path, step: int, convert: Convert, given: Assignments) -> None:
    at_step = RunAtStep(RunFolder(run.path), step)
    check_outside(dest, at_step.folder.checkpoints_path)
    with new_path(dest) as draft:
        if at_step.is_saved:
            with at_step.reading_checkpoint() as checkpoint:
                convert(checkpoint, draft)
            return
        fork = RunFolder(draft.with_name("fork"))
        at_step.copy_to(fork.path, fork.path)
        relearn(fork, given, runs_recorded_code=False)
        with RunAtStep(fork, step).reading_checkpoint() as checkpoint:
            convert(checkpoint, draft)


def export_best(run: Run, dest: Path, convert: Convert, given: Assignments) -> int:
    """The model in best/ or, if none was kept, that of the best evaluation. Returns its step."""
    if kept := run.best_evaluation():
        check_outside(dest, run.best_model_path)
        with new_path(dest) as draft:
            convert(run.best_model_path, draft)
            if run.best_evaluation() != kept:
                raise RunError(f"The run has replaced {run.best_model_path} while it was being read. Try again.")
        return int(kept["step"])
    first = (fork_record(run.path) or {}).get("step", 0)
    best = best_of([HeldOutScore(each["step"], each["reward"]) for each in run.evaluations() if each["step"] >= first])
    if not best:
        raise SettingsError(f"The run in {run.path} has no held-out reward, so no step is the best. Give a number.")
    if not best.step:
        raise SettingsError("No step has beaten the held-out reward of the `model` that the run began with. Use that.")
    export_step(run, dest, best.step, convert, given)
    return best.step


def fork_run(run: Run, new: Path, step: int) -> bool:
    """False if `new` is that fork already."""
    if fork_record(new) == {"parent": str(run.path), "step": step}:
        return False
    check_outside(new, run.path)
    at_step = RunAtStep(RunFolder(run.path), step)
    with new_path(new) as draft:
        at_step.copy_to(draft, new)
    return True
