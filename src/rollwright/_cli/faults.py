"""Says what in a few episodes would keep a run from learning."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from rollwright._algorithms.filters import dapo
from rollwright._control.metrics.summary import tool_errors
from rollwright._control.metrics.symptoms import has_unparsed_call
from rollwright._records.episode import Episode


def faults(episodes: Sequence[Episode], *, given: bool) -> Iterator[str]:
    """For the episodes of one task. Replies that are `given` are learned as they are written, whatever they hold."""
    task = f"Task {episodes[0].task!r}"
    groups: defaultdict[str, list[Episode]] = defaultdict(list)
    for episode in episodes:
        if episode.reward is not None:
            groups[episode.group].append(episode)
    if flat := sum(not dapo(group) for group in groups.values()):
        yield (
            f"{task}: {flat} of {len(groups)} groups have flat rewards, which teach nothing. Give partial credit, "
            "use examples of another difficulty, or raise `group_size`."
        )
    turns = [turn for episode in episodes for turn in episode.turns if turn.train]
    if cut := sum(turn.finish_reason == "length" for turn in turns):
        yield (
            f"{task}: {cut} of {len(turns)} replies were truncated. Raise `max_tokens` or, if the model thinks at "
            "length, set `enable_thinking` to false in `template_args`."
        )
    if full := sum(episode.status == "truncated" for episode in episodes):
        yield f"{task}: {full} of {len(episodes)} episodes were truncated by the context. Raise `max_context`."
    if not given and (unparsed := sum(has_unparsed_call(turn) or tool_errors(turn) > 0 for turn in turns)):
        yield (
            f"{task}: {unparsed} of {len(turns)} replies have a tool call that was unparsed or failed. Pass `tools` "
            "to `policy.chat`, and show the model a worked call."
        )
    if failed := sum(episode.status == "failed" for episode in episodes):
        yield f"{task}: {failed} of {len(episodes)} episodes failed. Their reasons are above."
