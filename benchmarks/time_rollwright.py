"""Trains a workload with Rollwright and records each step."""

import itertools
from pathlib import Path
from typing import Any

import numpy as np

import rollwright as rw
from rollwright.store.entries import Kind, read_entries
from rollwright.store.folder import RunFolder
from rollwright.types.images import keyed
from rollwright.types.token_tree import TokenTree
from timing import Job, Step, serve
from workloads import LR, Workload, reward


def distinct_work(episodes: list[rw.Episode]) -> dict[str, int]:
    turns = [turn for episode in episodes for turn in episode.turns]
    tree = TokenTree([np.array(keyed(turn.prompt_ids, turn.images) + turn.token_ids[:-1]) for turn in turns])
    rows = {node for turn, path in zip(turns, tree.paths, strict=True) for node in path[-len(turn.token_ids) :]}
    images = {image.digest for turn in turns for image in turn.images}
    return {"tokens": len(tree), "head_rows": len(rows), "pairs": int(sum(tree.positions + 1)), "images": len(images)}


def count_rows(episode: rw.Episode) -> int:
    extended = {turn.parent for turn in episode.turns}
    return sum(index not in extended for index in range(len(episode.turns)))


def train(job: Job, workload: Workload, out: Path) -> list[Step]:
    positions = itertools.count(-1)  # Rollwright calls the function once as a trial, before it loads the model.

    def next_example(_seed: int) -> dict[str, Any]:
        # A list would be shuffled, and TRL would see other prompts at the same step.
        example = workload.example(next(positions))
        return {"messages": example.prompt, "result": example.result, "observations": example.observations}

    # Plain values, so that the worker that runs the agent needs no module of this folder.
    rewards = [reward(index) for index in range(workload.group_size)]

    async def play(policy: rw.Policy, example: dict[str, Any]) -> float:
        messages = list(example["messages"])
        if example["observations"]:
            for observation in example["observations"][policy.info.index]:
                reply = await policy.chat(messages)
                messages += [reply.message, observation]
        else:
            reply = await policy.chat(messages)
            if example["result"]:
                await policy.chat([*messages, reply.message, example["result"]])
        return rewards[policy.info.index]

    run = rw.train(
        model=workload.model,
        image_args=workload.image_args,
        tasks=[rw.Task(workload.name, play, data=next_example, max_tokens=workload.max_tokens)],
        out=out,
        steps=job.steps,
        groups_per_step=workload.groups_per_step,
        group_size=workload.group_size,
        max_lag=job.max_lag,
        lr=LR,
        temperature=1.0,
        precision="fp32",
        compile=job.compile,
    )
    episodes, steps = list(run.episodes()), []
    # The journal has each step's time of day, which the metrics leave out.
    for _, entry in read_entries(RunFolder(run.path).journal_path, Kind.STEP):
        metrics = entry["metrics"]
        trained = [episode for episode in episodes if episode.step == metrics["step"]]
        step = Step(
            seconds=metrics["seconds"],
            ended_at=entry["at"],
            flat_tokens=int(metrics["tokens"]),
            sampled_tokens=int(metrics["tokens_trained"]),
            any_flat_group=metrics["flat_groups"] > 0,
            distinct=distinct_work(trained),
            rows=sum(map(count_rows, trained)),
        )
        steps.append(step)
    return steps


if __name__ == "__main__":
    serve(train)
