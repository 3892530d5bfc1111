"""Trains on the cipher task in one process, with the real batch builder and learner and none of the workers."""

import json
from collections.abc import Callable, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch

import cipher
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import Settings
from rollwright.config.task import Task
from rollwright.learner.batching import text_samples
from rollwright.learner.forward import score_samples
from rollwright.learner.learner import Learner
from rollwright.model.model import PolicyModel
from rollwright.orchestrator.batch_builder import BatchBuilder
from rollwright.types.episode import Episode, Example, Metrics
from tiny_sampler import TinySampler


class SmallRun:
    """The caller is the loop: it decides what is played, and when that is learned."""

    def __init__(self, policy_model: PolicyModel, **settings: Any) -> None:
        """Takes the settings of `rollwright.train` that concern the algorithm, and trains a copy of `policy_model`."""
        task = Task(
            cipher.NAME, data=[], reward=len, max_tokens=cipher.MAX_TOKENS, reward_weights=cipher.REWARD_WEIGHTS
        )
        self.settings = Settings.model_construct(tasks=[task], **settings)
        self.algorithm = load_algorithm(self.settings)
        self.episodes_played = 0
        self._policy_model = deepcopy(policy_model)
        self._batch_builder = BatchBuilder(self.algorithm)
        self._learner = Learner(self._policy_model, objective=self.algorithm.objective, micro_batch_tokens=4096)
        self._sampler = TinySampler(
            self._policy_model.module,
            seed=self.settings.seed,
            end=cipher.END,
            max_tokens=cipher.MAX_TOKENS,
            top_k=self.algorithm.objective.top_k,
        )

    def play(self, examples: Sequence[Example]) -> list[list[Episode]]:
        """A scored group for each example, from the weights as they are now."""
        groups, size = [], self.settings.group_size
        for example in examples:
            name = f"g{self.episodes_played}"
            groups.append(
                [Episode(id=f"{name}.{n}", task=cipher.NAME, example=example, group=name) for n in range(size)]
            )
            self.episodes_played += size
        episodes = [episode for group in groups for episode in group]
        for _ in range(2):
            self._take_turn(episodes)
        for episode in episodes:
            cipher.score(episode)
        return groups

    def learn(self, groups: Sequence[Sequence[Episode]]) -> Metrics:
        """One step."""
        for train_episodes in self._batch_builder.add(groups) + self._batch_builder.close_step():
            self._learner.add(train_episodes)
        result = self._learner.finish_step(self.settings.lr)
        self._sampler.version = self._learner.version
        return result.metrics

    @torch.no_grad()
    def success(self, examples: Sequence[Example] = cipher.HELD_OUT) -> float:
        """The chance that an episode succeeds. It is that of the one right path, so it needs no sampling."""
        total = 0.0
        for some in (examples[start : start + 32] for start in range(0, len(examples), 32)):
            samples = text_samples(turn for example in some for turn in cipher.solved_turns(example))
            sizes = [sum(len(word) + 1 for word in example["words"]) for example in some]
            total += sum(
                float(each.sum().exp()) for each in score_samples(self._policy_model, samples).logprobs.split(sizes)
            )
        return total / len(examples)

    def _take_turn(self, episodes: list[Episode]) -> None:
        asked = [(episode.example, [turn.token_ids for turn in episode.turns]) for episode in episodes]
        turns = self._sampler.sample([cipher.prompt(*each) for each in asked])
        for episode, each, turn in zip(episodes, asked, turns, strict=True):
            turn.parent = 0 if episode.turns else None
            turn.messages = [{"role": "user", "content": str(cipher.observation(*each))}]
            episode.turns.append(turn)


def stored(folder: Path, name: str, compute: Callable[[], Any]) -> Any:
    """Computes a result unless the folder has it, so that a benchmark goes on where it was stopped."""
    if not (path := folder / f"{name}.json").exists():
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps(compute()))
        draft.replace(path)
    return json.loads(path.read_text())
