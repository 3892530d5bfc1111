"""Finds prompts that cannot be answered, before any long work. An agent's prompts are known only once it runs."""

import heapq

from rollwright._agent.chat_format import ChatFormat
from rollwright._config.loaded import TaskCode, TaskData
from rollwright._records.errors import SettingsError

# Tokenising a whole data set would be long work itself. One that slips through ends as a truncated episode.
_LONGEST_CHECKED = 64


def check_prompts(task: TaskCode, data: TaskData, chat: ChatFormat) -> None:
    if task.agent is not None:
        return
    limit = min(task.max_context or chat.context, chat.context)
    for source, examples in (("data", data.train), ("eval_data", data.held_out)):
        if callable(examples):
            continue
        numbered = enumerate((example["messages"] for example in examples), start=1)
        for number, messages in heapq.nlargest(_LONGEST_CHECKED, numbered, key=lambda item: len(str(item[1]))):
            where = f"Example {number} in the {source} of task {task.name!r}"
            try:
                length = len(chat.prompt_ids(messages, template_args=task.template_args))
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
