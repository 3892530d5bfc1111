"""Sets each comparison of the RollArt paper (arXiv 2512.22560) beside the same one, simulated.

The loops and the router are real code, and the GPUs are the planner's roofline with its default efficiencies. No
constant here or in rollart_tasks.py was fitted to the paper's results.
"""

import argparse
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, replace
from functools import cache, partial
from statistics import fmean

import baselines
from rollart_runtimes import JudgedRuntime, LockstepRuntime
from rollart_tasks import GROUP_SIZE, GROUPS, SHAPES, script
from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskData
from rollwright.planner.costs import Cluster, LearnerCosts, ModelledPool, Roofline
from rollwright.planner.inputs import Hardware, Model
from rollwright.planner.simulation import ModelledRuntime, Steps
from rollwright.types.episode import Metrics
from rollwright.types.step import Position

# The networks are the paper's: 400 Gbit/s within a cluster, taken to be for each GPU, and 200 between the two clusters.
GPUS = {
    "H800": Hardware(count=128, tflops=989, bandwidth_gb=3350, memory_gb=80, link_gb=200, network_gb=50),
    "H20": Hardware(count=208, tflops=148, bandwidth_gb=4000, memory_gb=96, link_gb=450, network_gb=50),
}
_BETWEEN_CLUSTERS = 25e9
MODELS = {
    "8B": Model(parameters=8.2e9, layers=36, width=4096, heads=32),
    "32B": Model(parameters=32.8e9, layers=64, width=5120, heads=64),
}
_TENSOR_PARALLEL = {"8B": 1, "32B": 4}
_JUDGE = Model(parameters=7.6e9, layers=28, width=3584, heads=28, kv_heads=4)
_FIRST_TIMED_STEP = 10
_PAIR = [("2 H800", 2, 0), ("6 H20", 0, 6)]


@dataclass(frozen=True, kw_only=True)
class Run:
    """By default the paper's main experiment."""

    model: str
    tree: bool
    system: str = "Rollwright"
    h800: int = 64
    h20: int = 32
    learner: int = 32
    """H800s besides those that sample. With 0 the samplers' take turns, and with -1 only the rollout is timed."""
    task: str | None = None
    groups: int = GROUPS
    max_lag: int = 1
    spares: int = 0
    stragglers: str = "wait"
    pulled: bool = True
    spread: float | None = None
    judges: int | None = None
    steps: int = 10
    """Ten have exactly one environment that fails to start. Shorter runs have none, or it would weigh too much."""


def cluster(run: Run) -> Cluster:
    model, size = MODELS[run.model], _TENSOR_PARALLEL[run.model]
    counts = {name: count for name, count in (("H800", run.h800), ("H20", run.h20)) if count}
    pools = {name: ModelledPool(n // size, Roofline(model, GPUS[name]).sampler(size)) for name, n in counts.items()}
    if run.learner < 0:
        pools = {n: replace(p, costs=replace(p.costs, pull_seconds=0.0, swap_seconds=0.0)) for n, p in pools.items()}
        return Cluster(learner=LearnerCosts(), pools=pools, tree=run.tree)
    learner = Roofline(model, GPUS["H800"]).learner(run.learner or run.h800)
    return Cluster(
        learner=replace(learner, publish_seconds=2 * model.parameters / _BETWEEN_CLUSTERS) if run.h20 else learner,
        pools=pools,
        devices="apart" if run.learner else "turns",
        pulled_weights=run.pulled,
        tree=run.tree,
    )


@cache
def timed_steps(run: Run) -> list[Metrics]:
    """Those after the pipeline has filled."""
    # The paper trains only its largest model on SWE-bench.
    names = [run.task] if run.task else [name for name in SHAPES if run.model == "32B" or name != "SWE-bench"]
    workload = partial(script, failures=run.steps == 10, spread=run.spread)
    if run.judges is not None:
        runtime = JudgedRuntime(cluster(run), workload, Roofline(_JUDGE, GPUS["H800"]).sampler(1), run.judges)
    else:
        runtime = (LockstepRuntime if run.system == "Sync" else ModelledRuntime)(cluster(run), workload)
    settings = Settings.model_construct(
        tasks=[Task(name, data=[], reward=len) for name in names],
        steps=baselines.ENDLESS,
        groups_per_step=run.groups,
        group_size=GROUP_SIZE,
        max_lag=run.max_lag,
        spare_episodes=run.spares,
        stragglers=run.stragglers,
        lr=0.0,
    )
    warm_up, data = baselines.warm_up_steps(run.system, run.max_lag), [TaskData(name=n, train=[{}]) for n in names]
    start = Position(reached=(_FIRST_TIMED_STEP - baselines.lead(run.system, run.max_lag)) * run.groups)
    steps = baselines.run(run.system, settings, data, runtime, Steps(warm_up + run.steps), start)
    return steps[warm_up:]


def seconds(run: Run) -> float:
    return fmean(step["seconds"] for step in timed_steps(run))


Row = tuple[str, str, str]
"""The comparison, the paper's figure and ours."""


def gain(slow: Run, fast: Run) -> str:
    return f"{seconds(slow) / seconds(fast):.2f}x"


def whole_system(ours: Run) -> Iterator[Row]:
    """The baselines have 128 H800s, as in the paper."""
    sync, plus = (replace(ours, system=name, h800=128, h20=0, learner=0) for name in ("Sync", "Sync+"))
    alike = replace(ours, h800=96, h20=0)
    one_off, areal = (replace(alike, system=name) for name in ("One-off", "AReaL-style"))
    yield "Rollwright's seconds a step", "", f"{seconds(ours):.0f}"
    yield "Over Sync", "2.65-4.58x", gain(sync, ours)
    yield "Over Sync+", "2.05x", gain(plus, ours)
    yield "Over One-off", "1.35x", gain(one_off, ours)
    yield "Over AReaL-style", "1.31x", gain(areal, ours)
    yield "Over AReaL-style, both on 128 H800", "", gain(areal, alike)
    lags = (max(step["lag_max"] for step in timed_steps(run)) for run in (areal, ours))
    yield "Oldest trained token: AReaL-style, Rollwright", "", "lag {}, lag {}".format(*lags)
    yield "Aborting at the bound, as the paper does, over waiting", "", gain(ours, replace(ours, stragglers="abort"))
    yield "Sync+ over Sync", "1.40-2.40x", gain(sync, plus)
    yield "One-off over Sync+", "1.31-1.47x", gain(plus, one_off)
    mixed = replace(ours, h20=24, steps=4)
    yield "64 H800 + 24 H20 over 72 H800", "1.12-1.37x", gain(replace(mixed, h800=72, h20=0), mixed)
    yield "64 H800 + 24 H20 over 208 H20", "1.30-1.68x", gain(replace(mixed, h800=0, h20=208), mixed)
    yield "Pulled over pushed weights", "1.10-1.16x", gain(replace(ours, pulled=False), ours)
    costs = cluster(ours)
    sampler = costs.pools["H20"].costs
    whole = costs.learner.publish_seconds + sampler.pull_seconds + sampler.swap_seconds
    yield "Seconds of transfer exposed, and in all", "1.4-9.6, 38.6-157", f"{sampler.swap_seconds:.1f}, {whole:.1f}"
    hidden = sampler.pull_seconds / (sampler.pull_seconds + sampler.swap_seconds)
    yield "Share of a sampler's pull and load that is hidden", "67-78%", f"{hidden:.0%}"
    yield "Lag 6 over lag 1", "up to 1.22x", gain(ours, replace(ours, max_lag=6))


def parts(ours: Run) -> Iterator[Row]:
    """The paper has these for its smallest model only."""
    for spread, paper in ((1, "1.23x"), (10, "2.27x")):
        free = replace(ours, system="Sync+", h800=128, h20=0, learner=0, task="WebShop", spread=spread, steps=2)
        yield f"Trajectory-level over lockstep, sd {spread} s", paper, gain(replace(free, system="Sync"), free)
    rollout = replace(ours, system="Sync+", h20=0, learner=-1, steps=5)
    for task, paper, pools in (("FrozenLake", "down to 0.53x", _PAIR), ("GEM-math", "0.49-0.79x", _PAIR[::-1])):
        batches = ([replace(rollout, task=task, groups=n, h800=a, h20=b) for _, a, b in pools] for n in (2, 6, 12))
        label = f"{task}'s rollout time on {pools[0][0]} against {pools[1][0]}: 16, 48 and 96 episodes"
        yield label, paper, ", ".join(gain(*runs) for runs in batches)
    # The paper runs three jobs with batches of 84. Here one job has about as many episodes.
    local = replace(rollout, task="GEM-math", groups=32, h800=4, judges=4)
    times = f"{seconds(local):.0f} to {seconds(replace(local, h800=8, judges=0)):.0f} s"
    yield "Rollout with a serverless judge in place of 4 of 8 GPUs", "158 to 77 s", times
    exact = replace(rollout, system="Rollwright", max_lag=0, task="GEM-math", h800=32)
    gains = ", ".join(gain(exact, replace(exact, spares=spares)) for spares in (1, 4))
    yield "Rollout with 1 and 4 spare episodes", "up to 1.62x", gains


def column(rows: Callable[[Run], Iterator[Row]], run: Run) -> list[Row]:
    return list(rows(run))


def table(columns: dict[Run, Future[list[Row]]]) -> None:
    heads = " | ".join(f"{run.model}, {'tree' if run.tree else 'no tree'}" for run in columns)
    print(f"\n| Comparison | Paper | {heads} |\n|---{'|--:' * (len(columns) + 1)}|")
    for row in zip(*(future.result() for future in columns.values()), strict=True):
        print(f"| {row[0][0]} | {row[0][1]} | {' | '.join(ours for _, _, ours in row)} |", flush=True)


def main() -> None:
    argparse.ArgumentParser(description=__doc__).parse_args()
    print("Simulated: no GPU was used.")
    small, large = ([Run(model=model, tree=tree) for tree in (True, False)] for model in MODELS)
    with ProcessPoolExecutor(5) as pool:  # One for each column.
        tables = [(whole_system, [small[0], *large]), (parts, small)]
        for columns in [{run: pool.submit(column, rows, run) for run in runs} for rows, runs in tables]:
            table(columns)


if __name__ == "__main__":
    main()
