"""Shows episodes as the model saw them."""

import math
import re
from collections.abc import Sequence

from rich.text import Text
from tokenizers import Tokenizer

from rollwright._records.episode import Episode
from rollwright._runtime.reporting.progress import printable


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
