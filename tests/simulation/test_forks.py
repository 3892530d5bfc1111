"""Forks of random runs, at a random step, which then go on through faults of their own."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import chain
from random import Random

from rollwright.store.fork import inherited_frames, through_step
from rollwright.store.journal import JournalWriter
from rollwright.store.origin import new_origin
from rollwright.store.resume import read_history
from simulation import journal_checks
from simulation.harness import Simulation
from simulation.scenario import draw_scenario

_SEEDS = 10


def identity(settings):
    by = "epochs" if settings.epochs else "steps"
    return {"seed": settings.seed, "steps or epochs": by, "selection": "some" if settings.selection else ""}


@cache
def parent_of(seed):
    rng = Random(seed)
    scenario = replace(draw_scenario(rng, saves_in_background=True, limited=False), broken=None)
    scenario.rates["changed settings"] = 0.0
    parent = Simulation(scenario, rng)
    return finish(parent), rng.randint(1, len(parent.lives[-1].after.steps))


def finish(run, checked=False):
    while run.live(checked=checked).ending != "finished":
        assert len(run.lives) < 30
    return run


def fork_of(parent, step, changed=(), data=None, **changes):
    settings = parent.scenario.settings.model_copy(update=changes)
    scenario = replace(parent.scenario, settings=settings, data=data or parent.scenario.data, rates={})
    fork, history = Simulation(scenario, Random(step)), read_history(through_step(parent.frames.read(), step))
    for frame in inherited_frames(parent.frames.read(), history):
        fork.frames.append(*frame)
    journal = JournalWriter(fork.frames)
    journal.add_fork("parent", step)
    state = read_history(fork.frames.read()).resume_state
    assert not state.waiting
    journal.add_start(
        {}, {}, set(), {}, new_origin(state, identity(parent.scenario.settings), identity(settings), changed)
    )
    # Faults begin once the copy is made, and a fork never loses its first checkpoint.
    scenario.rates.update(parent.scenario.rates | {"lost checkpoint": 0.0})
    fork.disk.checkpoints[history.positions[step]] = parent.lives[-1].after.weights()[step]
    return fork


def trained(run):
    ledger = run.lives[-1].after
    return [[ledger.groups[group][0]["example"]["id"] for group in batch["groups"]] for batch in ledger.batches]


def test_an_unchanged_fork_passes_the_checks_of_an_unbroken_run():
    with_components = 0
    for seed in range(_SEEDS):
        parent, step = parent_of(seed)
        settings = parent.scenario.settings
        observes = bool(settings.selection or any(task.memory for task in settings.tasks))
        # The witnesses' answers in the parent depend on such groups, which the fork leaves out.
        waiting = read_history(through_step(parent.frames.read(), step)).resume_state.waiting
        checked = not (observes and any(group.scored for group in waiting.values()))
        with_components += observes and checked
        assert trained(finish(fork_of(parent, step), checked))[:step] == trained(parent)[:step]
    assert with_components


def test_a_fork_with_another_step_size_and_seed_keeps_its_place_in_each_epoch():
    for seed in range(_SEEDS):
        parent, step = parent_of(seed)
        settings, size = parent.scenario.settings, Random(seed).randint(1, 5)
        fork = finish(fork_of(parent, step, ["groups_per_step", "seed"], groups_per_step=size, seed=-1))
        for check in (journal_checks.tokens_are_within_the_lag, journal_checks.episodes_are_accounted_for):
            check(fork, fork.lives[-1])
        steps = trained(fork)
        assert fork.disk.model == fork.lives[-1].after.weights()[-1]
        if settings.epochs:
            examples, order = sorted(e["id"] for t in fork.scenario.data for e in t.train), list(chain(*steps))
            epochs = [sorted(order[start : start + len(examples)]) for start in range(0, len(order), len(examples))]
            assert epochs == [examples] * settings.epochs
            assert sum(len(each) < size for each in steps[step:]) <= settings.epochs
        else:
            assert [len(each) for each in steps[step:]] == [size] * (settings.steps - step)


def test_a_fork_with_other_data_starts_it_afresh_and_so_can_a_fork_of_that():
    for seed in range(_SEEDS // 2):
        run, step = parent_of(seed)
        for generation in ("x", "y"):
            data = [
                replace(t, train=[{"id": f"{generation}{t.name}-{n}"} for n in range(3)]) for t in run.scenario.data
            ]
            length = {"epochs": 2} if run.scenario.settings.epochs else {"steps": step + 3}
            run = finish(fork_of(run, step, ["tasks.t0.data"], data, **length))
            own = Counter(chain(*trained(run)[step:]))
            assert own and all(name.startswith(generation) for name in own)
            assert "steps" in length or own == {e["id"]: 2 for task in data for e in task.train}
            step += 1
            kept = finish(fork_of(run, step))
            assert "steps" in length or Counter(chain(*trained(kept)[step - 1 :])) == own
