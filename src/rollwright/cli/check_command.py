"""`rollwright check`."""

from typing import TYPE_CHECKING, Annotated

import typer

from rollwright.cli.options import Config, Overrides
from rollwright.types.errors import SettingsError

if TYPE_CHECKING:
    from rollwright.config.settings import Settings


def check(
    config: Config,
    overrides: Overrides = None,
    examples: Annotated[int, typer.Option(min=1, help="How many examples of each task to play a group on.")] = 2,
    task: Annotated[str | None, typer.Option(metavar="NAME", help="Only this task.")] = None,
    debug: Annotated[
        bool, typer.Option("--debug", help="Play one episode in this process, so that breakpoint() works.")
    ] = False,
    example: Annotated[
        int | None, typer.Option(min=1, metavar="N", help="The example that --debug plays, counted from 1.")
    ] = None,
) -> None:
    """Play a few episodes, show what would be trained, and warn of what would keep a run from learning."""
    from msgspec.structs import replace
    from rich.console import Console
    from tokenizers import Tokenizer

    from rollwright.cli.check import faults, transcript
    from rollwright.config.algorithm import load_algorithm
    from rollwright.config.loading import read_config
    from rollwright.config.settings import parse_settings
    from rollwright.config.task import imitates
    from rollwright.driver.evaluation import run_trial

    if example and not debug:
        raise SettingsError("--example chooses the episode of --debug. Add that, or play the first N with --examples.")
    settings = parse_settings({"out": "."} | read_config(config, overrides or []))
    load_algorithm(settings)  # A trial has no steps or epochs, and so would pass some components that a run refuses.
    settings.optimizer.load_own()
    if task is not None or debug:
        settings = _with_only(settings.tasks[0].name if task is None else task, settings)
    if debug:
        from rollwright.driver.debugging import run_debug_trial

        played, spec = run_debug_trial(settings, example=example or 1, as_in_training=True)
        episodes = [replace(played, output="")]  # It has just gone by.
    else:
        episodes, spec = run_trial(settings, limit=examples, as_in_training=True)
    assert spec
    tokenizer = Tokenizer.from_str(spec.tokenizer_json)
    console = Console(soft_wrap=True, markup=False, highlight=False)
    which = "" if debug else " Each group's best and worst episodes are shown."
    console.print(f"Trained tokens stand between ⟦ and ⟧.{which}")
    found: list[str] = []
    for each in settings.tasks:
        of_task = [episode for episode in episodes if episode.task == each.name]
        for name in dict.fromkeys(episode.group for episode in of_task):
            console.print(transcript([episode for episode in of_task if episode.group == name], tokenizer))
        found += faults(of_task, given=imitates(each))
    console.print(
        "\n".join(f"Warning: {text}" for text in found) or "No warnings.", style="bold yellow" if found else ""
    )
    if debug and episodes[0].status == "failed":
        raise typer.Exit(1)


def _with_only(name: str, settings: "Settings") -> "Settings":
    from rollwright.utils.checks import suggest

    tasks = {task.name: task for task in settings.tasks}
    if name not in tasks:
        raise SettingsError(f"--task names {name!r}, which is none of the tasks. {suggest(name, list(tasks))}")
    return settings.model_copy(update={"tasks": [tasks[name]]})
