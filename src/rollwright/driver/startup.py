"""Brings the workers up, in an order that finds mistakes before any long work."""

import heapq
from collections.abc import Iterator, Sequence
from itertools import islice

from msgspec.structs import replace

from rollwright.config.settings import Settings
from rollwright.config.task import TaskCode, TaskData
from rollwright.data.sources import place_of
from rollwright.driver.runtime import WorkerRuntime
from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.endpoint import NO_PREFIX, NO_TEMPLATE
from rollwright.rollout.episode import imitate, tools_of
from rollwright.rollout.messages import split_prefill
from rollwright.rollout.tokenizer import TooManyTokens
from rollwright.types.episode import Example
from rollwright.types.errors import SettingsError
from rollwright.types.request import RAW_TEMPLATE, ChatSpec

# Tokenising a whole data set would be long work itself. A prompt that slips through ends as a truncated episode.
_MAX_READ = 100_000
_LONGEST_CHECKED = 64


def start_up(
    runtime: WorkerRuntime, settings: Settings, code: Sequence[TaskCode], data: Sequence[TaskData]
) -> tuple[ChatSpec, list[str]]:
    """Returns the model's chat format, and what the user should be told."""
    spec = runtime.wait_for_tokenizer()
    spec = replace(spec, context=min(spec.context, settings.cache_tokens or spec.context))
    spec = check_tasks(spec, code, data)
    capacity = runtime.wait_for_model()
    notes = [*runtime.notes, *(note for examples in data for note in examples.notes)]
    if capacity < spec.context:
        spec = replace(spec, context=capacity)
        notes.append(f"The context is limited to {capacity} tokens. `cache_tokens` or `engine_args` can raise that.")
    runtime.load_tasks(spec)
    return spec, notes


def check_tasks(spec: ChatSpec, code: Sequence[TaskCode], data: Sequence[TaskData]) -> ChatSpec:
    """Refuses templates and prompts that cannot work. Returns the spec with the end tokens of the tasks' templates."""
    try:
        model_chat = ChatFormat(spec)
    except ValueError as error:
        if any(task.chat_template is None for task in code):
            raise SettingsError(f"{error} It is the model's own. Give each task a `chat_template`.") from None
        spec = replace(spec, template=RAW_TEMPLATE, tool_template=None)
        model_chat = ChatFormat(spec)
    end_ids: set[int] = set()
    for task, examples in zip(code, data, strict=True):
        try:
            chat = model_chat.for_task(task.chat_template, task.template_args)
        except ValueError as error:
            raise SettingsError(f"Task {task.name!r}: `chat_template` cannot be used. {error}") from None
        end_ids |= chat.end_ids
        _check_prompts(task, examples, chat)
    return replace(spec, task_end_ids=frozenset(end_ids - model_chat.end_ids))


def check_for_endpoint(code: Sequence[TaskCode], data: Sequence[TaskData]) -> None:
    for task, examples in zip(code, data, strict=True):
        if task.chat_template is not None:
            raise SettingsError(f"Task {task.name!r} has a `chat_template`. {NO_TEMPLATE}")
        if task.agent is not None:
            continue
        for where, example in _examples(task, examples):
            if example["messages"][-1]["role"] == "assistant":
                raise SettingsError(f"{where} ends with the start of a reply, its prefix. {NO_PREFIX}")


def _examples(task: TaskCode, data: TaskData) -> Iterator[tuple[str, Example]]:
    for source, examples in (("data", data.train), ("eval_data", data.held_out)):
        if not callable(examples):
            for index, example in enumerate(islice(examples, _MAX_READ)):
                place = place_of(examples, index)
                yield f"{place[0].upper()}{place[1:]} in the {source} of task {task.name!r}", example


def _check_prompts(task: TaskCode, data: TaskData, chat: ChatFormat) -> None:
    """An agent's prompts are known only once it runs."""
    if task.agent is None or task.agent is imitate:
        _check_not_rendered(task, data, chat)
    if task.agent is None:
        _check_longest(task, data, chat)


def _check_not_rendered(task: TaskCode, data: TaskData, chat: ChatFormat) -> None:
    for where, example in _examples(task, data):
        try:
            for conversation in example["conversations"] if task.agent is imitate else [example]:
                chat.check_not_rendered(conversation["messages"])
        except ValueError as error:
            raise SettingsError(f"{where} cannot be made into a prompt. {error}") from None


def _check_longest(task: TaskCode, data: TaskData, chat: ChatFormat) -> None:
    limit = min(task.max_context or chat.context, chat.context)
    examples = _examples(task, data)
    for where, example in heapq.nlargest(_LONGEST_CHECKED, examples, key=lambda item: len(str(item[1]["messages"]))):
        try:
            messages, prefix = split_prefill(example["messages"])
            ids = chat.prompt_ids(
                messages, tools=tools_of(example), template_args=task.template_args, prefix=prefix, limit=limit
            )
        except ValueError as error:
            raise SettingsError(f"{where} cannot be made into a prompt. {error}") from error
        except TooManyTokens:
            raise _too_long(where, f"far more than {limit}", limit, chat) from None
        if len(ids) >= limit:
            raise _too_long(where, str(len(ids)), limit, chat)


def _too_long(where: str, tokens: str, limit: int, chat: ChatFormat) -> SettingsError:
    own_limit = limit < chat.context
    remedy = "raise the task's `max_context`" if own_limit else "use a model, or a `cache_tokens`, that holds more"
    return SettingsError(
        f"{where} has a prompt of {tokens} tokens, which leaves no room for a reply in a context of {limit}. "
        f"Shorten or remove the example, or {remedy}."
    )
