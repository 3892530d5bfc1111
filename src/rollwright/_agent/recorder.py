"""Turns each call of an episode into a request, and each completion into a turn."""

import asyncio
import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal, NoReturn

from rollwright._agent.chat_format import ChatFormat
from rollwright._agent.history import History, Prompt
from rollwright._agent.lifetime import Lifetime
from rollwright._agent.messages import Album, digests_in
from rollwright._agent.parsing import Parsed
from rollwright._agent.reply import Reply
from rollwright._agent.timeline import Timeline
from rollwright._agent.tools import Tool
from rollwright._agent.values import user_traceback
from rollwright._config.loaded import TaskCode
from rollwright._records.episode import Cause, EpisodeJob, Message, Turn
from rollwright._records.errors import ContextFull
from rollwright._records.sampling import Completion, Generate, Request
from rollwright._records.seeds import derive_seed


@dataclass(frozen=True, kw_only=True)
class ChatCall:
    """The checked arguments of `Policy.chat`."""

    number: int
    messages: list[Message]
    originals: list[Any]
    tools: Mapping[str, Tool]
    max_tokens: int | None
    stop: tuple[str, ...]
    choices: tuple[str, ...]
    player: str | None
    train: bool


class Recorder(ABC):
    """Answers the calls of one episode, and keeps them as turns."""

    def __init__(self, job: EpisodeJob, task: TaskCode) -> None:
        self.job = job
        self.task = task
        self.lifetime = Lifetime(task.timeout)
        self.timeline = Timeline()
        self.numbers = itertools.count()
        self._calls = 0
        self.album: Album = {}
        self.overflow: str | None = None
        """The message of the latest `ContextFull` that the gateway turned into an HTTP error."""
        self.overflow_is_last = False
        """Whether the gateway has had no request since."""

    async def answer(self, call: ChatCall) -> Reply:
        # Waits for the sampler stop the episode's clock, so `timeout` would never end an agent that only asks again.
        self._calls += 1
        if self._calls > self.task.max_calls:
            self._give_up(
                f"The agent called the policy more than {self.task.max_calls} times. End its loop sooner or, if it "
                "needs more calls, raise the task's `max_calls`.",
                "max_calls",
            )
        reply = await self._answer(call)
        if save := self.lifetime.attempt.save_turn:
            save(reply._turn, self.image_files([reply._turn]))
        return reply

    @abstractmethod
    async def _answer(self, call: ChatCall) -> Reply: ...

    @abstractmethod
    def turns(self) -> list[Turn]:
        """In the order of the calls."""

    def notes(self) -> dict[str, Any]:
        """What `Episode.info` holds besides the agent's notes."""
        return {}

    def image_files(self, turns: list[Turn]) -> dict[str, bytes]:
        """An image whose call was refused is in no turn, and goes with its tokens."""
        digests = (digest for turn in turns for digest in digests_in(turn.messages)) if self.album else ()
        return {digest: self.album[digest].data for digest in digests}

    def _give_up(self, fault: str, cause: Cause = "unavailable") -> NoReturn:
        """Ends the episode. The agent is not told, since it might catch the error and return a reward."""
        self.lifetime.end(fault, cause)
        raise asyncio.CancelledError


class TokenRecorder(Recorder):
    def __init__(self, job: EpisodeJob, task: TaskCode, chat: ChatFormat, generate: Generate) -> None:
        super().__init__(job, task)
        self.history = History(chat, task.template_args)
        self.chat = chat
        self.context = min(task.max_context or chat.context, chat.context)
        self._generate = generate

    def turns(self) -> list[Turn]:
        return self.history.turns()

    def notes(self) -> dict[str, Any]:
        # Turns keep their messages but not their tools, and a warm start needs both to write the prompts again.
        return {"tool_schemas": schemas} if (schemas := self.history.tool_schemas()) else {}

    async def _answer(self, call: ChatCall) -> Reply:
        messages = self.history.share(call.messages)
        prompt = self.history.prompt(messages, call.originals, call.tools)
        request = self._request(call, prompt)
        completion = await self._sample(request)

        ids = list(completion.token_ids)
        cut_off = completion.finish_reason == "length" and self.chat.end_ids.isdisjoint(ids[-1:])
        if request.choice_ids and ids in request.choice_ids:
            parsed = Parsed(call.choices[request.choice_ids.index(ids)])
        else:
            parsed = self.chat.parse(ids, stop=call.stop, thinking=prompt.thinking, tools=call.tools, cut_off=cut_off)
        finish: Literal["stop", "tool_calls"] = "tool_calls" if parsed.calls else "stop"
        turn = Turn(
            messages=messages,
            text=parsed.text,
            reasoning=parsed.reasoning,
            tool_calls=tool_calls(call.number, parsed),
            finish_reason="length" if cut_off else finish,
            prompt_ids=prompt.ids,
            images=prompt.images,
            token_ids=ids,
            logprobs=list(completion.logprobs),
            versions=list(completion.versions),
            top_logprobs=list(completion.top_logprobs) or None,
            temperature=request.temperature,
            choice_ids=request.choice_ids,
            train=call.train,
            player=call.player,
        )
        reply = Reply(turn, parsed.calls, call.tools, self.lifetime)
        self.history.add(call.number, prompt, turn, parsed, reply.message)
        return reply

    def _request(self, call: ChatCall, prompt: Prompt) -> Request:
        prompt_ids, max_tokens = prompt.ids, call.max_tokens or self.task.max_tokens
        choice_ids = [self.chat.choice_ids(choice) for choice in call.choices]
        needed = max(map(len, choice_ids), default=1)
        if needed > max_tokens:
            raise ValueError(
                f"The longest choice takes {needed} tokens with its end token, but `max_tokens` is {max_tokens}. "
                "Raise it or shorten the choice."
            )
        limit = self.context
        if len(prompt_ids) + needed > limit:
            fix = "raise the task's `max_context`" if limit < self.chat.context else "use a model with a longer context"
            seen = f" ({sum(image.tokens for image in prompt.images)} in its images)" if prompt.images else ""
            raise ContextFull(
                f"The prompt has {len(prompt_ids)} tokens{seen} and the limit is {limit}, which leaves no room for "
                f"{'the longest choice' if choice_ids else 'a reply'}. Shorten the messages, or {fix}."
            )
        return Request(
            prompt_ids=prompt_ids,
            images=prompt.images,
            image_files={image.digest: self.album[image.digest].data for image in prompt.images},
            max_tokens=min(max_tokens, limit - len(prompt_ids)),
            temperature=self.job.temperature,
            seed=derive_seed(self.job.info.seed, "call", call.number),
            end_ids=self.chat.end_ids,
            stop=call.stop,
            choice_ids=choice_ids or None,
            top_k=self.job.top_k if call.train else 0,
        )

    async def _sample(self, request: Request) -> Completion:
        try:
            with self.lifetime.paused(), self.timeline.call() as call:
                completion = await self._generate(request)
                call.sampling_seconds = completion.seconds
            return completion
        except Exception as error:
            self._give_up(f"The sampler failed:\n{user_traceback(error)}")


def tool_calls(number: int, parsed: Parsed) -> list[dict[str, Any]]:
    """In OpenAI's form. The ids are not random, because some templates print them."""
    return [
        {"id": f"call_{number}_{index}", "type": "function", "function": {"name": c.name, "arguments": c.arguments}}
        for index, c in enumerate(parsed.calls)
    ]
