"""A reward from a sequence classifier: its options, what it reads of an episode, and how its output becomes a score.

Making one reads nothing, since the driver and the agent workers make it too. Only a process that scores loads it.
"""

import asyncio
import math
import os
import re
import threading
from dataclasses import dataclass
from functools import partial
from typing import TYPE_CHECKING, Any, Literal, get_args

from rollwright.rollout.attempt import Attempt, current
from rollwright.rollout.messages import content_with_calls, inline_reasoning, normalise
from rollwright.rollout.parsing import THINK
from rollwright.rollout.tokenizer import DEFUSER
from rollwright.rollout.tools import read_tools
from rollwright.types.episode import Episode, text_of
from rollwright.types.errors import ContextFull, SettingsError, ToolUnavailable
from rollwright.types.turn import Message
from rollwright.utils.checks import brief, check_count, check_switch, suggest
from rollwright.utils.hub import is_clearly_path
from rollwright.utils.model_source import ModelSource, pin_model
from rollwright.utils.threads import in_daemon_thread

if TYPE_CHECKING:
    from rollwright.model.classifier import Encoded
    from rollwright.rewards.model_batches import Batcher

Reads = Literal["chat", "pair", "text", "reply"]

LOAD_SECONDS = 4 * 3600.0
"""Loading may include a download."""
_COMMIT = re.compile("[0-9a-f]{40}")

_loaded: "dict[tuple[str, str | None, bool], Batcher]" = {}
"""Tasks that name the same model share it."""
_loading = threading.Lock()


def reward_model(
    model: str | os.PathLike[str],
    *,
    label: str | int | None = None,
    reads: Reads | None = None,
    reasoning: bool = False,
    max_tokens: int | None = None,
    revision: str | None = None,
    trust_remote_code: bool | None = None,
) -> "RewardModel":
    """Makes a reward of a sequence classifier: a folder written by save_pretrained, or a Hugging Face name.

    Args:
        label: For a model with several labels, the one whose probability is the reward.
        reads: The conversation in its "chat" template, the prompt and the reply as a "pair" or as one "text", or the
            "reply" alone. Unset: the first of these that its tokenizer is made for.
        reasoning: Whether it is shown the replies' reasoning.
        max_tokens: The longest input. A longer one fails its episode. Unset: the model's limit.
        trust_remote_code: Unset: as the run's setting.
    """
    if not isinstance(model, str | os.PathLike) or not os.fspath(model).strip():
        raise SettingsError(f"`model` must be a folder or a Hugging Face name, but it is {brief(model)}.")
    if type(label) not in (str, int, type(None)):
        raise SettingsError(f"`label` must be the name or the index of a label, but it is {brief(label)}.")
    if reads is not None and reads not in get_args(Reads):
        raise SettingsError(f"`reads` is {brief(reads)}. {suggest(str(reads), get_args(Reads))}")
    if not isinstance(revision, str | None):
        raise SettingsError(f"`revision` must be a branch, a tag or a commit, as text, but it is {brief(revision)}.")
    check_switch("reasoning", reasoning)
    if trust_remote_code is not None:
        check_switch("trust_remote_code", trust_remote_code)
    if max_tokens is not None:
        check_count("max_tokens", max_tokens)
    path = os.path.expanduser(model)
    # Only "owner/name" is looked for on the Hub, so a mistyped folder such as "rm" is not.
    is_local = isinstance(model, os.PathLike) or os.path.exists(path) or "/" not in path
    name = os.path.abspath(path) if is_local else path
    return RewardModel(name, label, reads, reasoning, max_tokens, revision, trust_remote_code)


@dataclass(frozen=True)
class RewardModel:
    model: str
    label: str | int | None
    reads: Reads | None
    reasoning: bool
    max_tokens: int | None
    revision: str | None
    trust_remote_code: bool | None

    __name__ = "reward_model"

    async def __call__(self, episode: Episode) -> float | None:
        own = [index for index, turn in enumerate(episode.turns) if turn.train]
        if not own:
            return None
        # Loading, and the wait behind other episodes, are not the policy's doing, and have deadlines of their own.
        with (current.get() or Attempt()).queueing():
            batcher = _loaded.get(self._key) or await self._load_late()
            logits = await batcher.logits(partial(self._encode_episode, batcher, episode, own))
        index = self._label_index(batcher)
        if len(logits) == 1 or batcher.classifier.problem_type == "regression":
            return logits[index]
        if batcher.classifier.problem_type == "multi_label_classification":
            logits, index = [logits[index], 0.0], 0  # Their softmax is its sigmoid.
        weights = [math.exp(logit - max(logits)) for logit in logits]
        return weights[index] / sum(weights)

    def source(self) -> ModelSource:
        """Its folder, or its name at a commit. Raises SettingsError if there is no such model."""
        if self.revision and _COMMIT.fullmatch(self.revision) and not is_clearly_path(self.model):
            source = ModelSource(self.model).with_fields(commit=self.revision)
        else:
            source = pin_model(self.model, revision=self.revision)
        if source.base:
            raise SettingsError(f"{self.model!r} is an adapter. Merge it into its base with peft, and name the result.")
        return source.with_fields(trust_remote_code=bool(self.trust_remote_code), text_only=True)

    def load(self) -> "Batcher":
        """Blocks. Raises SettingsError if the model cannot be loaded, or does not fit the options."""
        from rollwright.model.classifier import Classifier  # imports torch
        from rollwright.rewards.model_batches import Batcher

        try:
            with _loading:
                if self._key not in _loaded:
                    _loaded[self._key] = Batcher(Classifier(self.source()))
            batcher = _loaded[self._key]
            self._label_index(batcher)
            if self.reads == "chat" and not batcher.chat:
                raise SettingsError('`reads` is "chat", but its tokenizer has no chat template. Remove `reads`.')
        except Exception as error:
            raise SettingsError(f"The reward model {self.model!r} cannot be used. {error}") from error
        return batcher

    @property
    def _key(self) -> tuple[str, str | None, bool]:
        return self.model, self.revision, bool(self.trust_remote_code)

    async def _load_late(self) -> "Batcher":
        """For one that a function of the user's calls, which the worker could not know of at its start."""
        try:
            return await asyncio.wait_for(in_daemon_thread(self.load), LOAD_SECONDS)
        except (SettingsError, TimeoutError) as error:
            raise ToolUnavailable(str(error) or f"The reward model {self.model!r} did not load in time.") from None

    def _label_index(self, batcher: "Batcher") -> int:
        labels = batcher.classifier.labels
        if self.label is None and len(labels) == 1:
            return 0
        if isinstance(self.label, str) and self.label in labels:
            return labels.index(self.label)
        if isinstance(self.label, int) and 0 <= self.label < len(labels):
            return self.label
        cause = "It has several labels" if self.label is None else f"It has no label {self.label!r}"
        raise SettingsError(f"{cause}. Set `label` to the one to reward: {', '.join(map(repr, labels))}.")

    def _encode_episode(self, batcher: "Batcher", episode: Episode, own: list[int]) -> "Encoded":
        """Nothing is cut to fit: whatever was cut off, the policy could fill with anything."""
        limit = min(self.max_tokens or batcher.classifier.limit, batcher.classifier.limit)
        last = episode.turns[own[-1]]
        reply = {"content": last.text, "reasoning_content": last.reasoning, "tool_calls": last.tool_calls}
        encoded = self._encode(batcher, [*last.messages, {"role": "assistant"} | reply], _tools(episode, own[-1]))
        length = len(encoded["input_ids"])
        if not length:
            raise ValueError("The reply is empty, so the reward model has nothing to read.")
        if length <= limit:
            return encoded
        prompt = [*episode.turns[own[0]].messages, {"role": "assistant", "content": ""}]
        if len(self._encode(batcher, prompt, _tools(episode, own[0]))["input_ids"]) >= limit:
            raise ToolUnavailable(
                f"The prompt alone fills the {limit} tokens that the reward model reads. Shorten or remove the "
                "example, or use a model that reads more."
            )
        raise ContextFull(
            f"The episode has {length} tokens, and the reward model reads at most {limit}. Lower the task's "
            "`max_tokens`, or use a model that reads more."
        )

    def _encode(self, batcher: "Batcher", messages: list[Message], tools: list[Any] | None) -> "Encoded":
        classifier, chat = batcher.classifier, batcher.chat
        reads = self.reads or ("chat" if chat else "pair" if classifier.reads_pairs else "text")
        if chat and reads == "chat":
            shown = [self._shown(message, {*THINK, *chat.think_tags}) for message in messages]
            return {"input_ids": chat.encode(chat.render(shown, read_tools(tools), {}, header=False))}
        *earlier, reply = (content_with_calls(inline_reasoning(self._shown(message, set()))) for message in messages)
        if reads == "reply":
            return classifier.encode(reply)
        prompt = "\n".join(earlier)
        return classifier.encode(prompt, reply) if reads == "pair" else classifier.encode(prompt + reply)

    def _shown(self, message: Message, tags: set[str]) -> Message:
        """Without images. A template hides what precedes a closing tag, so a reply's own text may spell none."""
        shown = normalise(message | {"content": text_of(message)})
        if message["role"] != "assistant":
            return shown
        reasoning = shown.get("reasoning_content", "") if self.reasoning else ""
        texts = {"content": shown["content"], "reasoning_content": reasoning}
        for tag in tags:
            texts = {key: text.replace(tag, tag[0] + DEFUSER + tag[1:]) for key, text in texts.items()}
        calls = {"tool_calls": shown["tool_calls"]} if "tool_calls" in shown else {}
        return {"role": "assistant"} | calls | {key: text for key, text in texts.items() if text or key == "content"}


def _tools(episode: Episode, index: int) -> list[Any] | None:
    """The schemas that a turn's prompt showed. They are recorded for the turn that began its branch."""
    while (parent := episode.turns[index].parent) is not None:
        index = parent
    tools: list[Any] | None = episode.info.get("tool_schemas", {}).get(str(index))
    return tools
