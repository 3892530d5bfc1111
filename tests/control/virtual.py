"""The real training loop on virtual time, with modelled episodes and a modelled learner."""

import heapq
from itertools import count

from rollwright._config.settings import Settings
from rollwright._control.loop import TrainingLoop
from rollwright._control.ports import EpisodeScored, GroupScored
from rollwright._records.episode import Episode, Turn
from rollwright._records.step import StepResult


class World:
    """The loop's runtime, journal and reporter in one. An episode samples a token as it starts and one as it ends."""

    def __init__(self, duration, reward):
        self._duration, self._reward = duration, reward
        self._agenda, self._order, self._time, self._version, self._batch = [], count(), 0.0, 0, []
        self.episodes, self.steps, self.evaluations, self.notes = {"train": [], "eval": []}, [], [], []
        self.trained, self.learned_at, self.updated_at = [], [], []

    def _after(self, delay, action):
        heapq.heappush(self._agenda, (self._time + delay, next(self._order), action))

    def play(self, jobs):
        for job in jobs:
            self._after(self._duration(job), lambda job=job, first=self._version: self._end(job, first))

    def _end(self, job, first):
        turn = Turn(prompt_ids=[1], token_ids=[2, 3], logprobs=[0.0, 0.0], versions=[first, self._version])
        episode = Episode(id=job.info.episode_id, task=job.task, example=job.example, group=job.group, turns=[turn])
        episode.reward, episode.info = self._reward(job), {"temperature": job.temperature, "seed": job.info.seed}
        if episode.reward is None:
            episode.status, episode.reason = "failed", "the environment broke"
        return EpisodeScored(episode)

    def score_group(self, episodes):
        self._after(0, lambda: GroupScored(episodes))

    def learn(self, groups):
        self._batch += groups
        self.learned_at += [self._time] * len(groups)

    def finish_step(self, step):
        self.trained.append(self._batch)
        self._batch = []
        self.updated_at.append(self._time)
        self._after(0.5, lambda: self._update(step))

    def _update(self, step):
        self._version = step
        return StepResult({"step": step}, {})

    def next_event(self, timeout):
        assert self._agenda, "the loop waits for something that will never come"
        if self._agenda[0][0] > self._time + timeout:
            self._time += timeout
            return None
        self._time, _, action = heapq.heappop(self._agenda)
        return action()

    def now(self):
        return self._time

    def add_episode(self, episode, split):
        self.episodes[split].append(episode)

    def add_step(self, metrics, _advantages):
        self.steps.append(metrics)

    def add_evaluation(self, metrics):
        self.evaluations.append(metrics)

    def note(self, text):
        self.notes.append(text)

    def status(self, _):
        pass

    step = evaluation = status


def simulate(data, duration=lambda job: 1.0, reward=lambda job: float(job.info.index), **settings):
    world = World(duration, reward)
    TrainingLoop(Settings.model_construct(**{"group_size": 2, "tasks": []} | settings), data, world, world, world).run()
    return world
