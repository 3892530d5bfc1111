"""The real loop and journal in virtual time. Batches must be those of an unbroken run, whatever dies and when."""

import pytest
from msgspec import to_builtins

import rollwright as rw
from rollwright.config.algorithm import load_algorithm
from rollwright.config.settings import Settings
from rollwright.config.task import TaskData
from rollwright.learner.learner import OpenStep
from rollwright.orchestrator.loop import TrainingLoop
from rollwright.store.folder import RunFolder
from rollwright.store.journal import JournalWriter
from rollwright.store.resume import read_history
from rollwright.store.segments import read_frames
from rollwright.types.step import StepResult
from rollwright.types.turn import turn_fields
from rollwright.types.values import derive_seed
from simulation.virtual import Disk, Machines, Script, VirtualRuntime

STEPS = 8
DATA = [TaskData(name="t", train=[{"id": n} for n in range(3)])]
STATEFUL = [
    {"shaping": "exploration"},
    {"replay": {"name": "rollout_replay", "max_age": 2}, "minibatches": 2},
    {"replay": {"name": "rorecomp", "share": 0.5, "decay_steps": 8}, "shaping": "exploration", "advantage": "gdpo"},
]


class Killed(BaseException):
    pass


class Quiet:
    def note(self, _):
        pass

    status = step = evaluation = observation = note


def script(job):
    seed = job.info.seed
    return Script([(1 + seed % 5, 1.0), (1, 0.0)], None if seed % 11 == 0 else float(derive_seed(seed) % 2))


class Runtime(VirtualRuntime):
    """Notes each step's episodes every time that it is learned, and reports advantages as the real learner does."""

    def __init__(self, version, disk, taught, objective, fault, at):
        super().__init__(Machines(update_seconds=0.5, start_seconds=0.2), script, {"t": 99}, disk, version)
        self._taught, self._objective, self._groups = taught, objective, []
        if fault:
            self.agenda.after(at, getattr(self, fault))

    def kill_driver(self):
        raise Killed

    def replace_learner(self):
        self._groups = []
        super().replace_learner()

    def learn(self, groups):
        self._groups += groups if self.learner.listening else []
        super().learn(groups)

    def finish_step(self, batch):
        if self.learner.listening:
            self._taught.setdefault(batch.step, []).append(self._groups)
        self._groups = []
        super().finish_step(batch)

    def _from_learner(self, event):
        if isinstance(event, StepResult):
            step = OpenStep(self._objective)
            for group in self._taught[event.metrics["step"]][-1]:
                step.add(group)
            event = StepResult(event.metrics, step.advantages())
        super()._from_learner(event)


def train(out, fault=None, at=0.0, **settings):
    """Returns the run, and for each step the episodes of each time that it was learned."""
    fixed = {"steps": STEPS, "groups_per_step": 2, "group_size": 5, "max_lag": 0, "lr": 1e-3, "checkpoint_every": 3}
    settings = Settings.model_construct(tasks=[rw.Task("t", data=[], reward=len)], **fixed | settings)
    algorithm, disk, taught, path = load_algorithm(settings), Disk(), {}, RunFolder(out).journal_path
    path.mkdir(parents=True)
    while True:
        resume_state = read_history(read_frames(path)).resume_state
        runtime = Runtime(resume_state.position.step, disk, taught, algorithm.objective, fault, at)
        journal = JournalWriter(path, runtime.now)
        try:
            assert TrainingLoop(settings, DATA, runtime, journal, Quiet(), resume_state, algorithm).run()
            return rw.Run(out), taught
        except Killed:
            fault = None
        finally:
            journal.close()


def kept(run):
    return [[each.get(key) for key in ("replayed", "replay_lag_max", "shaped_reward")] for each in run.metrics()]


@pytest.mark.parametrize("settings", STATEFUL, ids=["exploration", "rollout_replay", "rorecomp"])
@pytest.mark.parametrize("fault", ["kill_driver", "replace_learner"])
def test_state_survives(settings, fault, tmp_path):
    unbroken, expected = train(tmp_path / "unbroken", **settings)
    assert expected != train(tmp_path / "plain")[1]
    # While episodes are played, in an update, and just after a checkpoint.
    for at in (6.5, 7.2, 9.1):
        run, taught = train(tmp_path / str(at), fault, at, **settings)
        assert taught.keys() == expected.keys()
        for step, times in taught.items():
            assert to_builtins(times, enc_hook=turn_fields) == to_builtins(expected[step], enc_hook=turn_fields) * len(
                times
            )
        assert kept(run) == kept(unbroken)
        assert at > 9 or len(taught[4]) == 2


def test_no_replayed_token_is_older_than_max_lag_plus_max_age(tmp_path):
    replay = {"name": "rollout_replay", "max_age": 2, "ratio": 2}
    run, taught = train(tmp_path, replay=replay, max_lag=2)
    lags = [
        max(step - 1 - min(train_episode.turns[0].versions) for group in groups for train_episode in group)
        for step, (groups,) in taught.items()
    ]
    assert max(lags) == 4
    assert [each["replay_lag_max"] for each in run.metrics()] == [None, *lags[1:]]
    assert max(each["lag_max"] for each in run.metrics()) == 2


@pytest.mark.parametrize("settings", [{"advantage": "mc_grpo"}, *STATEFUL[1:]], ids=["left out", "again", "later"])
def test_an_episode_shows_the_first_step_that_trained_on_it_or_none(settings, tmp_path):
    run, taught = train(tmp_path, **settings)
    uses = {}
    for step, (groups,) in taught.items():
        for train_episode in (
            train_episode for group in groups for train_episode in group if train_episode.advantages[0] is not None
        ):
            uses.setdefault(train_episode.id, []).append((step, train_episode.advantages[0]))
    scored = [episode for episode in run.episodes() if episode.reward is not None]
    for episode in run.episodes():
        assert (episode.step, episode.turns[0].advantage) == uses.get(episode.id, [(None, None)])[0]
    assert {episode.reward for episode in scored} == {0, 1}
    if "replay" not in settings:
        assert any(episode.step is None for episode in scored)
    elif settings["replay"]["name"] == "rorecomp":
        assert any((episode.step or 0) > episode.turns[0].versions[0] + 1 for episode in scored)
    else:
        assert max(map(len, uses.values())) > 1
