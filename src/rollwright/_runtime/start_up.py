"""Brings the workers up, in an order that finds mistakes before any long work."""

import heapq
from collections.abc import Sequence
from itertools import islice

from msgspec.structs import replace

from rollwright._agent.chat_format import ChatFormat
from rollwright._agent.play import tools_of
from rollwright._config.loaded import TaskCode, TaskData
from rollwright._config.settings import Settings
from rollwright._records.errors import SettingsError
from rollwright._records.sampling import ChatSpec
from rollwright._runtime.runtime import WorkerRuntime

# Tokenising a whole data set would be long work itself. A prompt that slips through ends as a truncated episode.
_MOST_READ, _LONGEST_CHECKED = 100_000, 64


def start_up(
    runtime: WorkerRuntime, settings: Settings, code: Sequence[TaskCode], data: Sequence[TaskData]
) -> tuple[ChatSpec, list[str]]:
    """Returns the model's chat format, and what the user should be told."""
    spec = runtime.wait_for_tokenizer()
    spec = replace(spec, context=min(spec.context, settings.cache_tokens or spec.context))
    chat = ChatFormat(spec)
    for task, examples in zip(code, data, strict=True):
        _check_prompts(task, examples, chat)
    capacity = runtime.wait_for_model()
    notes = [*runtime.notes, *(note for examples in data for note in examples.notes)]
    if capacity < spec.context:
        spec = replace(spec, context=capacity)
        notes.append(f"The context is limited to {capacity} tokens. `cache_tokens` or `engine_args` can raise that.")
    runtime.load_tasks(spec)
    return spec, notes


def _check_prompts(task: TaskCode, data: TaskData, chat: ChatFormat) -> None:
    """An agent's prompts are known only once it runs."""
    if task.agent is not None:
        return
    limit = min(task.max_context or chat.context, chat.context)
    for source, examples in (("data", data.train), ("eval_data", data.held_out)):
        if callable(examples):
            continue
        numbered = enumerate(islice(examples, _MOST_READ), start=1)
        for number, example in heapq.nlargest(
            _LONGEST_CHECKED, numbered, key=lambda item: len(str(item[1]["messages"]))
        ):
            where = f"Example {number} in the {source} of task {task.name!r}"
            try:
                length = len(
                    chat.prompt_ids(example["messages"], tools=tools_of(example), template_args=task.template_args)
                )
            except ValueError as error:
                raise SettingsError(f"{where} cannot be made into a prompt. {error}") from error
            if length >= limit:
                remedy = (
                    "raise the task's `max_context`"
                    if limit < chat.context
                    else "use a model, or a `cache_tokens`, that holds more"
                )
                raise SettingsError(
                    f"{where} has a prompt of {length} tokens, which leaves no room for a reply in a context of "
                    f"{limit}. Shorten or remove the example, or {remedy}."
                )
