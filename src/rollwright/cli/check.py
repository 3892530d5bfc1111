"""`rollwright check`: shows episodes as the model saw them, and what in them would keep a run from learning."""

import math
import re
import textwrap
from collections import defaultdict
from collections.abc import Iterator, Sequence

from rich.text import Text
from tokenizers import Tokenizer

from rollwright.algorithms.selection import dapo
from rollwright.monitor.progress import printable
from rollwright.orchestrator.metrics import has_unparsed_call, tool_errors
from rollwright.types.episode import Episode
from rollwright.types.turn import sequence_length


def faults(episodes: Sequence[Episode], *, given: bool) -> Iterator[str]:
    """Warnings about one task's episodes. Replies that are `given` are learned as written, so may hold any call."""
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


def transcript(group: Sequence[Episode], tokenizer: Tokenizer) -> Text:
    """The group's rewards, and its best and its worst episode."""
    rewards = ", ".join(map(_reward, group))
    text = Text().append(printable(f"\n=== Task {group[0].task}, a group with the rewards {rewards}\n"), "bold")
    ranked = sorted(group, key=lambda episode: -math.inf if episode.reward is None else episode.reward)
    _append_episode(text, ranked[-1], tokenizer)
    if len(ranked) > 1:
        _append_episode(text, ranked[0], tokenizer)
    return text


def _append_episode(text: Text, episode: Episode, tokenizer: Tokenizer) -> None:
    """Each turn shows only the tokens that its parent has not shown."""
    outcome = f"{episode.status}, reward {episode.reward}, parts {episode.rewards}"
    reason = f"{episode.reason}\n" if episode.reason else ""
    text.append(printable(f"\n--- Episode: {outcome}\n{reason}"), "bold")
    if episode.logged:
        means = ", ".join(f"{name} {value:g}" for name, value in episode.logged.items())
        text.append(printable(f"Logged: {means}\n"))
    if episode.output:
        text.append("Printed:\n")
        text.append(printable(textwrap.indent(episode.output.rstrip("\n"), "  | ", lambda _: True)) + "\n", "dim")
    placeholder = _placeholder(episode, tokenizer)
    for index, turn in enumerate(episode.turns):
        if index and turn.parent != index - 1:
            start = "a new branch" if turn.parent is None else f"going on from turn {turn.parent + 1}"
            text.append(f"\n--- Turn {index + 1}, {start}\n", "bold")
        shown = 0 if turn.parent is None else sequence_length(episode.turns[turn.parent])
        prompt = printable(tokenizer.decode(turn.prompt.tolist(shown), skip_special_tokens=False))
        reply = printable(tokenizer.decode(turn.token_ids, skip_special_tokens=False))
        text.append(_with_counts(prompt, placeholder) if placeholder else prompt)
        if turn.train:
            text.append(f"⟦{reply}⟧", "green")
        else:
            text.append(reply)
    text.append("\n")


def _placeholder(episode: Episode, tokenizer: Tokenizer) -> str | None:
    """The token that stands for a piece of an image, if the episode has any."""
    turn = next((turn for turn in episode.turns if turn.prompt_images), None)
    return tokenizer.id_to_token(turn.prompt[turn.prompt_images[0].start]) if turn else None


def _reward(episode: Episode) -> str:
    if episode.reward is None:
        return "left out"
    return f"{episode.reward:g} (failed)" if episode.status == "failed" else f"{episode.reward:g}"


def _with_counts(prompt: str, placeholder: str) -> str:
    """Writes each run of placeholders once, with its length. Those of one screenshot would fill the screen."""
    run = re.compile(f"(?:{re.escape(placeholder)}){{2,}}")
    return run.sub(lambda found: f"{placeholder}*{len(found[0]) // len(placeholder)}", prompt)
