"""`rollwright check`: shows episodes as the model saw them, and what in them would keep a run from learning."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.text import Text
from tokenizers import Tokenizer

from rollwright.algorithms.selection import dapo
from rollwright.monitor.progress import printable
from rollwright.orchestrator.metrics import has_unparsed_call, tool_errors
from rollwright.types.episode import Episode

# Says what in a few episodes would keep a run from learning.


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


# Shows episodes as the model saw them.


def transcript(group: Sequence[Episode], tokenizer: Tokenizer) -> Text:
    rewards = ", ".join(map(_reward, group))
    text = Text().append(printable(f"\n=== Task {group[0].task}, a group with the rewards {rewards}\n"), "bold")
    ranked = sorted(group, key=lambda episode: -math.inf if episode.reward is None else episode.reward)
    for episode in ranked[-1:] + ranked[:-1][:1]:
        outcome = f"{episode.status}, reward {episode.reward}, parts {episode.rewards}"
        text.append(
            printable(f"\n--- Episode: {outcome}\n" + (f"{episode.reason}\n" if episode.reason else "")), "bold"
        )
        for index, turn in enumerate(episode.turns):
            known = 0
            if turn.parent is not None:
                known = len(episode.turns[turn.parent].prompt_ids + episode.turns[turn.parent].token_ids)
            if index and turn.parent != index - 1:
                start = "a new branch" if turn.parent is None else f"going on from turn {turn.parent + 1}"
                text.append(f"\n--- Turn {index + 1}, {start}\n", "bold")
            prompt, reply = (
                printable(tokenizer.decode(ids, skip_special_tokens=False))
                for ids in (turn.prompt_ids[known:], turn.token_ids)
            )
            if turn.images and (placeholder := tokenizer.id_to_token(turn.prompt_ids[turn.images[0].start])):
                prompt = _with_counts(prompt, placeholder)
            text.append(prompt).append(f"⟦{reply}⟧" if turn.train else reply, "green" if turn.train else None)
        text.append("\n")
    return text


def _reward(episode: Episode) -> str:
    if episode.reward is None:
        return "left out"
    return f"{episode.reward:g} (failed)" if episode.status == "failed" else f"{episode.reward:g}"


def _with_counts(prompt: str, placeholder: str) -> str:
    """A screenshot's placeholders would fill the screen."""
    run = re.compile(f"(?:{re.escape(placeholder)}){{2,}}")
    return run.sub(lambda found: f"{placeholder}*{len(found[0]) // len(placeholder)}", prompt)
