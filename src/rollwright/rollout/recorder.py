"""Turns each call of an episode into a request, and each completion into a turn."""

import asyncio
import itertools
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NoReturn

from rollwright.config.task import TaskCode
from rollwright.rollout.attempt import Lifetime
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.grammar import ReplyShape, grammars_of
from rollwright.rollout.history import History, Prompt
from rollwright.rollout.messages import MessageStore, digests_in, split_prefill
from rollwright.rollout.parsing import Parsed
from rollwright.rollout.reply import Reply
from rollwright.rollout.tokenizer import TooManyTokens
from rollwright.rollout.tools import Tool
from rollwright.types.episode import Cause, EpisodeJob, Example, Span
from rollwright.types.errors import ContextFull
from rollwright.types.request import Completion, Generate, OnTokens, Request
from rollwright.types.tokens import Tokens, TreePath
from rollwright.types.turn import Message, Turn
from rollwright.types.values import derive_seed
from rollwright.utils.user_code import user_traceback


@dataclass
class TimedCall:
    sampling_seconds: float | None = None
    """If the sampler does not say, all of the call counts as sampling."""


class Timeline:
    """Where an episode's time goes. Time outside calls to the policy is the environment's. Concurrent calls overlap."""

    def __init__(self) -> None:
        # One reading of the wall clock, so that no span is negative if that clock is set back.
        self._offset = time.time() - time.monotonic()
        self._spans: list[Span] = []
        self._calls, self._idle_since = 0, self._now()

    @contextmanager
    def call(self) -> Iterator[TimedCall]:
        call, began = TimedCall(), self._now()
        if not self._calls:
            self._spans.append(Span("environment", self._idle_since, began))
        self._calls += 1
        try:
            yield call
        finally:
            now = self._idle_since = self._now()
            self._calls -= 1
            admitted = max(began, now - call.sampling_seconds) if call.sampling_seconds is not None else began
            if admitted > began:
                self._spans.append(Span("waiting", began, admitted))
            self._spans.append(Span("sampling", admitted, now))

    def close(self) -> list[Span]:
        last = [] if self._calls else [Span("environment", self._idle_since, self._now())]
        return sorted(self._spans + last, key=lambda span: span.start)

    def _now(self) -> float:
        return time.monotonic() + self._offset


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
    prefix: str = ""
    response_format: Mapping[str, Any] | None = None
    """As in chat completions: `json_object` or `json_schema`. None for free text."""
    tool_choice: str | Mapping[str, Any] = "auto"
    """As in chat completions: "auto", "none", "required" or a named function."""
    # Only the gateway sets these, from OpenAI's and vLLM's fields of the same names.
    chat_template_kwargs: Mapping[str, Any] = field(default_factory=dict)
    reasoning_effort: str | None = None
    parallel_tool_calls: bool = True
    top_logprobs: int = 0
    watch: Callable[["ChatCall", Prompt], OnTokens] | None = None
    """Is called when nothing can refuse the call any more, just before it is sampled."""


def choices_after(prefix: str, choices: tuple[str, ...]) -> tuple[str, ...]:
    """The choices that a reply can still become, once it has begun with `prefix`."""
    left = tuple(choice for choice in choices if choice.startswith(prefix))
    if choices and not left:
        raise ValueError(
            f"None of the choices begins with the prefix {prefix!r:.80}. Choices are whole replies, so put the prefix "
            "before each."
        )
    return left


def _with_prefill(call: ChatCall, example: Example) -> ChatCall:
    """An agent may pass on the example's messages as they are. Their prefill is then no reply of its own."""
    prompt = example.get("messages")
    prefill = prompt[-1] if isinstance(prompt, list) and prompt else None
    if not isinstance(prefill, dict) or prefill.get("role") != "assistant" or prefill not in call.originals:
        return call
    place, prefix = call.originals.index(prefill), call.prefix
    if later := call.messages[place + 1 :]:
        if later[0]["role"] != "assistant":  # No reply took the prefill up, so this is one that only reads the same.
            return call
    elif not prefix:
        text = split_prefill([prefill])[1]
        prefix = text if all(choice.startswith(text) for choice in call.choices) else ""
    originals = call.originals[:place] + call.originals[place + 1 :]
    return replace(call, messages=call.messages[:place] + later, originals=originals, prefix=prefix)


class Recorder(ABC):
    """Answers the calls of one episode, and keeps them as turns."""

    def __init__(self, job: EpisodeJob, task: TaskCode) -> None:
        self.job = job
        self.task = task
        self.lifetime = Lifetime(task.timeout)
        self.timeline = Timeline()
        self.numbers = itertools.count()
        self._calls = 0
        self.messages = MessageStore()
        self.album = self.messages.album
        self.last_call_overflowed = False
        self.overflow: str | None = None
        """The message of the latest `ContextFull` that the gateway turned into an HTTP error."""

    async def answer(self, call: ChatCall) -> Reply:
        # Waits for the sampler stop the episode's clock, so `timeout` would never end an agent that only asks again.
        self._calls += 1
        if self._calls > self.task.max_calls:
            self._give_up(
                f"The agent called the policy more than {self.task.max_calls} times. End its loop sooner or, if it "
                "needs more calls, raise the task's `max_calls`.",
                "max_calls",
            )
        self.last_call_overflowed = False
        if call.response_format or call.tool_choice not in ("auto", "none"):
            if call.choices:
                raise ValueError(
                    "`choices` already says what the reply may be. Remove `response_format` and `tool_choice`."
                )
            call = replace(call, stop=())  # As under `choices`: it could only cut the JSON or the call short.
        try:
            reply = await self._answer(_with_prefill(call, self.job.example))
        except ContextFull:
            self.last_call_overflowed = True
            raise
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
        if not self.album:
            return {}
        files: dict[str, bytes] = {}
        previous = TreePath[Message]()
        for turn in turns:
            new_messages = turn.conversation.tolist(turn.conversation.shared_by_tree(previous))
            files |= {digest: self.album[digest].data for digest in digests_in(new_messages)}
            previous = turn.conversation
        return files

    def _give_up(self, fault: str, cause: Cause = "unavailable") -> NoReturn:
        """Ends the episode. The agent is not told, since it might catch the error and return a reward."""
        self.lifetime.end(fault, cause)
        raise asyncio.CancelledError


class TokenRecorder(Recorder):
    def __init__(self, job: EpisodeJob, task: TaskCode, chat: ChatFormat, generate: Generate) -> None:
        super().__init__(job, task)
        self.chat = chat.for_task(task.chat_template, task.template_args)
        self.context = min(task.max_context or chat.context, chat.context)
        self.history = History(self.chat, self.context)
        self._generate = generate

    def turns(self) -> list[Turn]:
        return self.history.turns()

    def notes(self) -> dict[str, Any]:
        # Turns keep their messages but not their tools, and a warm start needs both to write the prompts again.
        return {"tool_schemas": schemas} if (schemas := self.history.tool_schemas()) else {}

    async def _answer(self, call: ChatCall) -> Reply:
        shape = self._shape(call)
        try:
            self.chat.check_size(self.messages.unseen(call.messages), self.context)
            messages = self.messages.share(call.messages, call.originals)
            prompt = self.history.prompt(messages, call.originals, call.tools, self._template_args(call), call.prefix)
        except TooManyTokens:
            raise self._context_full(f"far more than {self.context} tokens", "a reply") from None
        try:
            request = self._request(call, prompt, shape)
        except (ContextFull, ValueError):
            self.history.forget_latest()
            raise
        on_tokens = call.watch(call, prompt) if call.watch else None
        completion = self._until_stop(await self._sample(request, on_tokens), call)

        if completion.fault and not len(completion):
            raise ValueError(f"`response_format` and `tool_choice` cannot be enforced: {completion.fault}.")
        ids = completion.token_ids
        cut_off = completion.finish_reason == "length" and self.chat.end_ids.isdisjoint(ids[-1:])
        if request.choice_ids and ids in request.choice_ids:
            choice = call.choices[request.choice_ids.index(ids)]
            tools = {} if call.tool_choice == "none" else call.tools
            parsed = self.chat.parse_choice(choice, thinking=prompt.thinking, tools=tools)
        else:
            parsed = self._read(call, prompt, shape, ids, cut_off)
        if not call.parallel_tool_calls:
            parsed = replace(parsed, calls=parsed.calls[:1])
        finish: Literal["stop", "tool_calls"] = "tool_calls" if parsed.calls else "stop"
        turn = Turn(
            parent=prompt.parent,
            messages=prompt.sent,
            prefix=call.prefix,
            text=parsed.text,
            reasoning=parsed.reasoning,
            tool_calls=tool_calls(call.number, parsed),
            finish_reason="length" if cut_off else finish,
            prompt_ids=prompt.ids,
            images=prompt.images,
            reply=self._for_training(completion, call),
            temperature=request.temperature,
            choice_ids=request.choice_ids,
            grammar=request.grammar,
            train=call.train,
            player=call.player,
            info={"grammar_error": completion.fault} if completion.fault else None,
        )
        reply = Reply(turn, parsed.calls, call.tools, self.lifetime)
        if call.top_logprobs:
            reply._top_logprobs = [top[: call.top_logprobs] for top in completion.top_logprobs]
        if call.prefix:
            start = self.chat.in_own_format(call.prefix)
            reply._start = self.chat.parse(start, thinking=prompt.thinking and bool(parsed.reasoning), tools={})
        self.history.add(call.number, prompt, turn, parsed, reply.message)
        return reply

    def _shape(self, call: ChatCall) -> ReplyShape | None:
        if call.choices or (call.response_format is None and call.tool_choice == "auto"):
            return None
        return grammars_of(self.chat).shape(
            call.response_format, call.tool_choice, call.tools, call.parallel_tool_calls
        )

    def _read(self, call: ChatCall, prompt: Prompt, shape: ReplyShape | None, ids: list[int], cut_off: bool) -> Parsed:
        if shape:
            return grammars_of(self.chat).read(
                shape,
                ids,
                prefix=call.prefix,
                stop=call.stop,
                thinking=prompt.thinking,
                tools=call.tools,
                cut_off=cut_off,
            )
        written = self.chat.written(ids, call.stop, call.prefix)[0]
        return self.chat.parse(written, thinking=prompt.thinking, tools=call.tools, cut_off=cut_off)

    def _trained_top_logprobs(self, call: ChatCall) -> int:
        return self.job.top_logprobs if call.train else 0

    def _for_training(self, completion: Completion, call: ChatCall) -> Tokens:
        """Without the likeliest ids that only the client asked for."""
        tokens, trained = Tokens.of(completion.columns), self._trained_top_logprobs(call)
        if call.top_logprobs <= trained:
            return tokens
        return tokens.with_column("top_logprobs", [top[:trained] for top in tokens.top_logprobs] if trained else [])

    def _template_args(self, call: ChatCall) -> dict[str, Any]:
        args = {**call.chat_template_kwargs, **self.task.template_args}
        effort = self.chat.effort_args(call.reasoning_effort) if call.reasoning_effort else {}
        for name, value in effort.items():
            if args.setdefault(name, value) != value:
                raise ValueError(f"`reasoning_effort` contradicts the template's variable {name} = {args[name]!r:.40}.")
        return args

    def _until_stop(self, completion: Completion, call: ChatCall) -> Completion:
        """The sampler does not see a stop string that begins in the prefix, and samples on past it."""
        if not (call.prefix and call.stop):
            return completion
        reach = min(len(completion), max(len(stop.encode()) for stop in call.stop))
        for count in range(1, reach + 1):
            if self.chat.written(completion[:count].token_ids, call.stop, call.prefix)[1]:
                return Completion(completion[:count], finish_reason="stop")
        return completion

    def _context_full(self, size: str, wanted: str) -> ContextFull:
        limit = self.context
        fix = "raise the task's `max_context`" if limit < self.chat.context else "use a model with a longer context"
        return ContextFull(
            f"The prompt has {size} and the limit is {limit}, which leaves no room for {wanted}. "
            f"Shorten the messages, or {fix}."
        )

    def _request(self, call: ChatCall, prompt: Prompt, shape: ReplyShape | None) -> Request:
        prompt_ids, max_tokens = prompt.ids, call.max_tokens or self.task.max_tokens
        try:
            choice_ids = [self.chat.choice_ids(choice, call.prefix, prompt_ids) for choice in call.choices]
        except TooManyTokens:
            raise ValueError("One of the `choices` is far longer than the model's context. Shorten it.") from None
        needed = max(map(len, choice_ids), default=1)
        if needed > max_tokens:
            raise ValueError(
                f"The longest choice takes {needed} tokens with its end token, but `max_tokens` is {max_tokens}. "
                "Raise it or shorten the choice."
            )
        limit = self.context
        if len(prompt_ids) + needed > limit:
            seen = f" ({sum(image.tokens for image in prompt.images)} in its images)" if prompt.images else ""
            wanted = "the longest choice" if choice_ids else "a reply"
            raise self._context_full(f"{len(prompt_ids)} tokens{seen}", wanted)
        return Request(
            prompt_ids=prompt_ids,
            images=prompt.images.tolist(),
            image_files={image.digest: self.album[image.digest].data for image in prompt.images},
            max_tokens=min(max_tokens, limit - len(prompt_ids)),
            temperature=self.job.temperature,
            token_filter=self.job.token_filter,
            record_kept=self.job.token_filter is not None and call.train and self.job.info.split == "train",
            seed=derive_seed(self.job.info.seed, "call", call.number),
            end_ids=self.chat.end_ids,
            stop=call.stop,
            choice_ids=choice_ids or None,
            grammar=grammars_of(self.chat).grammar(shape, prompt.text_end, call.prefix, prompt_ids) if shape else None,
            top_logprobs=max(self._trained_top_logprobs(call), call.top_logprobs),
        )

    async def _sample(self, request: Request, on_tokens: OnTokens | None) -> Completion:
        try:
            with self.lifetime.paused(), self.timeline.call() as call:
                completion = await (self._generate(request, on_tokens) if on_tokens else self._generate(request))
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
