"""What the modelled runtime needs only for the paper's baselines."""

from functools import partial

from rollwright.planner.costs import Cluster, SamplerCosts
from rollwright.planner.devices import ModelledSampler, ModelledSequence
from rollwright.planner.simulation import ModelledEpisode, ModelledRuntime
from rollwright.planner.workload import Workload
from rollwright.types.episode import EpisodeJob

_VERDICT_TOKENS = 256


class LockstepRuntime(ModelledRuntime):
    """Sync: all episodes reply, then all environments step, and rewards begin when the last episode has ended.

    A retry is spared the lockstep, and all rewards run at once. Both are in Sync's favour.
    """

    def __init__(self, cluster: Cluster, workload: Workload) -> None:
        super().__init__(cluster, workload)
        self._in_step = 0
        self._replied_to: list[tuple[ModelledEpisode, float]] = []
        self._ended: list[ModelledEpisode] = []

    def start_rollouts(self, jobs: list[EpisodeJob]) -> None:
        self._in_step += sum(not job.info.attempt for job in jobs)
        super().start_rollouts(jobs)

    def wait_for_environment(self, play: ModelledEpisode, seconds: float) -> None:
        if play.job.info.attempt:
            super().wait_for_environment(play, seconds)
            return
        self._replied_to.append((play, seconds))
        if len(self._replied_to) == self._in_step:
            self.agenda.after(0.0, self._step_all)  # By then the rest of a batch has been started.

    def _step_all(self) -> None:
        if self._replied_to and len(self._replied_to) == self._in_step:
            waiting, self._replied_to = self._replied_to, []
            plays = [play for play, _ in waiting]
            self.agenda.after(max(seconds for _, seconds in waiting), partial(self._go_on, plays))

    def _go_on(self, plays: list[ModelledEpisode]) -> None:
        self._in_step -= sum(play.turn == len(play.script.turns) for play in plays)
        for play in plays:
            self.next_turn(play)
        self._score_if_over()

    def wait_for_reward(self, play: ModelledEpisode) -> None:
        self._ended.append(play)
        self._score_if_over()

    def _score_if_over(self) -> None:
        while self._ended and not self._in_step:
            super().wait_for_reward(self._ended.pop())


class JudgedRuntime(ModelledRuntime):
    """A model reads each episode and gives a verdict: on `gpus` of its own or, with none, on a fresh one each time."""

    def __init__(self, cluster: Cluster, workload: Workload, judge: SamplerCosts, gpus: int) -> None:
        super().__init__(cluster, workload)
        self._costs, self._judged = judge, 0
        self._judges = [ModelledSampler(self.agenda, judge) for _ in range(gpus)]

    def wait_for_reward(self, play: ModelledEpisode) -> None:
        self._judged += 1
        judge = (
            self._judges[self._judged % len(self._judges)]
            if self._judges
            else ModelledSampler(self.agenda, self._costs)
        )
        length = play.script.prompt + play.history + _VERDICT_TOKENS
        judge.add(ModelledSequence([(play, length)], length, _VERDICT_TOKENS, partial(self.end, play)))
