"""What the driver decides about reward models, without loading any: their commits, and the pool that holds them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from rollwright.config.pools import Pool, pools_of
from rollwright.config.settings import Settings
from rollwright.config.task import Task, TaskCode
from rollwright.rollout.task_code import named_rewards, reward_models
from rollwright.types.errors import SettingsError

_POOL = "(reward model)"


def find_commits(settings: Settings, code: Sequence[TaskCode], recorded: Mapping[str, str]) -> dict[str, str]:
    """The commit of each reward model on the Hub, by "name@revision". A resumed run keeps those that it `recorded`.

    Raises SettingsError for a name or a folder that holds no model.
    """
    commits: dict[str, str] = {}
    for task in _scored_here(settings, code):
        for model in reward_models(task).values():
            key = _key(model.model, model.revision)
            try:
                commit = commits.get(key) or recorded.get(key) or model.source().commit
            except SettingsError as error:
                raise SettingsError(f"Task {task.name!r}: its reward model cannot be used. {error}") from None
            if commit:
                commits[key] = commit
    return commits


def with_reward_models(settings: Settings, code: Sequence[TaskCode], commits: Mapping[str, str] | None) -> Settings:
    """The settings as the workers get them: all load the same commit, and by default only one loads anything.

    The default reward pool has up to eight workers, each of which would hold a copy.
    """
    commits = find_commits(settings, code, {}) if commits is None else commits
    given_pools = pools_of(settings.tasks, settings.pools, "reward")
    tasks, pools = {task.name: task for task in settings.tasks}, dict(settings.pools)
    for loaded in _scored_here(settings, code):
        task = tasks[loaded.name]
        rewards = named_rewards(task.reward)
        for name, model in reward_models(loaded).items():
            trusted = settings.trust_remote_code if model.trust_remote_code is None else model.trust_remote_code
            commit = commits.get(_key(model.model, model.revision))
            rewards[name] = replace(model, revision=commit, trust_remote_code=trusted)
        task = replace(task, reward=rewards)
        if not given_pools[task.name]:
            pools[_POOL] = Pool(kind="reward")
            task = _pinned_to(task, _POOL)
        tasks[task.name] = task
    return settings.model_copy(update={"tasks": list(tasks.values()), "pools": pools})


def device_notes(pools: Mapping[str, Pool]) -> list[str]:
    """`pools` are the launcher's, which say whether the run has GPUs."""
    if _POOL not in pools or not any(pool.gpus for pool in pools.values()):
        return []
    return ['The reward model runs on the CPU. For a GPU, add a pool with kind = "reward" and gpus = 1.']


def _scored_here(settings: Settings, code: Sequence[TaskCode]) -> list[TaskCode]:
    """The tasks that have a reward model. A handler at a `url` has its own settings, and its own files."""
    pools = pools_of(settings.tasks, settings.pools, "reward")
    remote = {task for task, names in pools.items() if names and all(settings.pools[name].url for name in names)}
    return [task for task in code if reward_models(task) and task.name not in remote]


def _pinned_to(task: Task, pool: str) -> Task:
    others = [task.pool] if isinstance(task.pool, str) else task.pool or ()
    return replace(task, pool=[*others, pool])


def _key(name: str, revision: str | None) -> str:
    return f"{name}@{revision or 'main'}"
