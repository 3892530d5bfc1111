"""`rollwright eval`."""

import json
from typing import Annotated, Any

import typer

from rollwright.cli.options import Config, Overrides


def evaluate(
    config: Config,
    overrides: Overrides = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Only the first so many examples of each task.")] = None,
    pass_reward: Annotated[float, typer.Option(help="The reward from which an episode counts as a pass.")] = 1.0,
    base_url: Annotated[str | None, typer.Option(help="An OpenAI-compatible server that has `model`.")] = None,
    api_key: Annotated[str | None, typer.Option(envvar="OPENAI_API_KEY", help="The key for that server.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print the scores as JSON.")] = False,
) -> None:
    """Score a model or an endpoint on the tasks of a config file."""
    from rollwright.config.loading import read_config
    from rollwright.config.settings import parse_settings
    from rollwright.driver import evaluation
    from rollwright.types.turn import TokenFilter

    values = {"out": "."} | read_config(config, overrides or [], local_model=not base_url)
    name = values.get("model") if base_url else None
    settings = parse_settings(values | ({"model": "endpoint"} if name else {}))
    token_filter = settings.held_out_token_filter or TokenFilter()
    scores = evaluation.evaluate(
        model=str(name or settings.model),
        tasks=settings.tasks,
        samples=settings.eval_samples,
        temperature=settings.held_out_temperature,
        top_k=token_filter.top_k,
        top_p=token_filter.top_p,
        min_p=token_filter.min_p,
        limit=limit,
        pass_reward=pass_reward,
        seed=settings.seed,
        precision=settings.precision,
        trust_remote_code=settings.trust_remote_code,
        image_args=settings.image_args,
        runtime=settings.runtime,
        pools=settings.pools,
        base_url=base_url,
        api_key=api_key,
    ).scores
    print(json.dumps(scores, indent=2) if as_json else "\n".join(_score_line(*item) for item in scores.items()))


def _score_line(task: str, scores: dict[str, Any]) -> str:
    interval = " (95%: {:.3f} to {:.3f})".format(*scores["interval"]) if scores["interval"] else ""
    passes = [f"{key} {value:.3f}" for key, value in scores.items() if key.startswith("pass@") and value is not None]
    parts = [f"{key} {value:.3f}" for key, value in scores["parts"].items() if len(scores["parts"]) > 1]
    logged = [f"log/{key} {value:.3g}" for key, value in scores["logged"].items()]
    counted = ("examples", "episodes", "failed", "left_out", "truncated")
    counts = [f"{key} {scores[key]}" for key in counted if scores[key]]
    return "  ".join([f"{task}: reward {scores['reward']:.3f}{interval}", *passes, *parts, *logged, *counts])
