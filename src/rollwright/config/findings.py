"""The kinds of finding that the diagnosis has, and the setting `silence`, which names them."""

from collections.abc import Collection, Iterable

from rollwright.types.errors import SettingsError

TASK_KINDS = (
    "failing_task",
    "filtered_groups",
    "flat_groups",
    "held_out_fall",
    "retries",
    "same_answer",
    "solved",
    "task_mix",
    "truncated_episodes",
    "truncated_replies",
    "unparsed_tool_calls",
)
RUN_KINDS = ("bottleneck", "entropy_collapse", "growing_gap", "long_wait", "low_ess", "restarts")


def check_silence(silence: Iterable[str], tasks: Collection[str]) -> None:
    """Each is a kind, or "KIND/TASK"."""
    kinds = sorted(TASK_KINDS + RUN_KINDS)
    for name in silence:
        kind, for_one_task, task = name.partition("/")
        if kind not in kinds:
            raise SettingsError(
                f'`silence` has {name!r}, which is no kind of finding. Give a kind, or "KIND/TASK" for one task. '
                f"The kinds are: {', '.join(kinds)}."
            )
        if for_one_task and kind in RUN_KINDS:
            raise SettingsError(f"`silence` has {name!r}, but that finding is about the whole run. Write {kind!r}.")
        if for_one_task and task not in tasks:
            raise SettingsError(
                f"`silence` has {name!r}, but no task is named {task!r}. The tasks are: {', '.join(tasks)}."
            )
