"""`rollwright check`."""

from typing import Annotated

import typer

from rollwright.cli.options import Config, Overrides


def check(
    config: Config,
    overrides: Overrides = None,
    examples: Annotated[int, typer.Option(min=1, help="How many examples of each task to play a group on.")] = 2,
) -> None:
    """Play a few episodes, show what would be trained, and warn of what would keep a run from learning."""
    from rich.console import Console
    from tokenizers import Tokenizer

    from rollwright.cli.check import faults, transcript
    from rollwright.config.algorithm import load_algorithm
    from rollwright.config.loading import read_config
    from rollwright.config.settings import parse_settings
    from rollwright.config.task import imitates
    from rollwright.driver.evaluation import run_trial

    settings = parse_settings({"out": "."} | read_config(config, overrides or []))
    load_algorithm(settings)  # A trial has no steps or epochs, and so would pass some components that a run refuses.
    episodes, spec = run_trial(settings, limit=examples, as_in_training=True)
    assert spec
    tokenizer = Tokenizer.from_str(spec.tokenizer_json)
    console = Console(soft_wrap=True, markup=False, highlight=False)
    console.print("Trained tokens stand between ⟦ and ⟧. Each group's best and worst episodes are shown.")
    found: list[str] = []
    for task in settings.tasks:
        of_task = [episode for episode in episodes if episode.task == task.name]
        for name in dict.fromkeys(episode.group for episode in of_task):
            console.print(transcript([episode for episode in of_task if episode.group == name], tokenizer))
        found += faults(of_task, given=imitates(task))
    console.print(
        "\n".join(f"Warning: {text}" for text in found) or "No warnings.", style="bold yellow" if found else ""
    )
