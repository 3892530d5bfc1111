"""Builds each prompt of an episode from the ids that were really sampled.

A call continues an earlier turn if its messages hold that turn's reply, and its text begins with that turn's prompt and
still shows the whole reply. Anything else, whether the agent or the template did it, starts a branch.
"""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from rollwright.rollout.chat import ChatFormat
from rollwright.rollout.messages import normalise
from rollwright.rollout.parsing import Parsed, load_json, split_calls, split_reasoning
from rollwright.rollout.tools import Tool
from rollwright.types.images import PlacedImage
from rollwright.types.tokens import TreePath, id_array
from rollwright.types.turn import Message, Turn, replace_turn


@dataclass(frozen=True)
class Prompt:
    ids: TreePath[int]
    images: TreePath[PlacedImage]
    sent: TreePath[Message]
    parent: int | None
    """The turn that this one continues, by the order in which the turns finished."""
    messages: list[Message]
    text_length: int
    text_hash: int
    """In place of the text, which would take memory quadratic in the length of the episode. It ends before a prefix."""
    thinking: bool
    tools: Mapping[str, Tool]


@dataclass(frozen=True)
class _Entry:
    index: int
    number: int
    prompt: Prompt
    turn: Turn
    parsed: Parsed
    message: Message
    """The very dict that the agent got."""
    gist: str


class History:
    def __init__(self, chat: ChatFormat, limit: int) -> None:
        """A prompt that is far past `limit` tokens raises `TooManyTokens`."""
        self._chat = chat
        self._limit = limit
        self._longest_reply = 0
        self._may_quote_template = False
        """Whether the model has written a template's marks, or has called a tool that may have."""
        self._root = Turn()
        """An empty turn, whose paths are the roots of the episode's trees."""
        self._entries: list[_Entry] = []
        self._messages: dict[str, Message] = {}
        self._gists: dict[int, str] = {}
        self._written_ids: dict[str, str] = {}

    def share(self, messages: list[Message]) -> list[Message]:
        """The same messages, stored once however many turns send them."""
        return [self._messages.setdefault(repr(message), message) for message in messages]

    def prompt(
        self,
        messages: list[Message],
        originals: list[Any],
        tools: Mapping[str, Tool],
        args: Mapping[str, Any],
        prefix: str = "",
    ) -> Prompt:
        """`messages` come from `share`, and `originals` are the agent's own objects. `args` are the template's."""
        latest = self._entries[-1].turn if self._entries else self._root
        sent = latest.conversation.branched(messages)
        if not self._may_quote_template:
            self._chat.check_not_rendered(messages)
        self._read_replies(messages)
        candidates = self._candidates(messages, originals)
        # Earlier replies are rendered as they were last time, even if the agent has since trimmed them.
        for entry in candidates:
            earlier = entry.prompt.messages
            if all(map(self._same, earlier, messages)):
                messages = earlier + messages[len(earlier) :]
                break
        text = self._chat.render(messages, tools, args, self._written_ids)
        whole = text + self._chat.prefix_text(text, prefix)
        continued = self._continue(candidates, whole, messages, tools, args)
        parent, ids = continued or (None, latest.prompt.branched(self._chat.encode(whole, self._limit), id_array))
        images = latest.prompt_images.branched(self._chat.images.placed(text, ids))
        return Prompt(
            ids, images, sent, parent, messages, len(text), hash(text), self._chat.opens_reasoning(text), tools
        )

    def add(self, number: int, prompt: Prompt, turn: Turn, parsed: Parsed, message: Message) -> None:
        self._entries.append(_Entry(len(self._entries), number, prompt, turn, parsed, message, self._gist(message)))
        self._longest_reply = max(self._longest_reply, len(repr(message)))
        if parsed.calls or self._chat.has_template_marks(parsed.reasoning + parsed.text):
            self._may_quote_template = True
        for call, written in zip(turn.tool_calls, parsed.calls, strict=True):
            if written.id:
                self._written_ids[call["id"]] = written.id

    def turns(self) -> list[Turn]:
        """In the order of the calls, which does not depend on how fast each was served."""
        entries = sorted(self._entries, key=lambda entry: entry.number)
        places: dict[int | None, int] = {entry.index: place for place, entry in enumerate(entries)}
        return [replace_turn(entry.turn, parent=places.get(entry.prompt.parent)) for entry in entries]

    def tool_schemas(self) -> dict[str, list[Any]]:
        """By the index of each turn that starts a branch with tools. The branch's later prompts show the same."""
        prompts = [entry.prompt for entry in sorted(self._entries, key=lambda entry: entry.number)]
        return {
            str(index): [tool.schema for tool in prompt.tools.values()]
            for index, prompt in enumerate(prompts)
            if prompt.tools and prompt.parent is None
        }

    def _read_replies(self, messages: list[Message]) -> None:
        """Parses no message that is far too long to be one of the episode's replies, however it was re-serialised."""
        longest = 16 * self._longest_reply + 2**16
        for message in messages:
            if message["role"] == "assistant" and id(message) not in self._gists and len(repr(message)) <= longest:
                self._gists[id(message)] = self._gist(message)

    def _candidates(self, messages: list[Message], originals: list[Any]) -> list[_Entry]:
        """The turns whose reply is in its place among `messages`, deepest first."""
        ranked = {}
        for entry in self._entries:
            place = len(entry.prompt.messages)
            if place < len(messages) and self._gists.get(id(messages[place])) == entry.gist:
                # Replies that read the same can differ in their ids, so prefer the one that the agent passed back.
                ranked[place, originals[place] is entry.message, entry.number] = entry
        return [ranked[rank] for rank in sorted(ranked, reverse=True)]

    def _continue(
        self,
        candidates: list[_Entry],
        text: str,
        messages: list[Message],
        tools: Mapping[str, Tool],
        args: Mapping[str, Any],
    ) -> tuple[int, TreePath[int]] | None:
        for entry in candidates:
            length, turn = entry.prompt.text_length, entry.turn
            if hash(text[:length]) == entry.prompt.text_hash:
                place = len(entry.prompt.messages)
                through = self._chat.through_reply(messages[: place + 1], tools, args, self._written_ids)
                cut = len(through) - length if through and len(through) >= length and text.startswith(through) else None
                added = self._chat.ids_after(entry.parsed, turn.token_ids, text[length:], cut, self._limit)
                if added is not None:
                    return entry.index, turn.prompt.extended(turn.reply.ids).extended(id_array(added))
        return None

    def _same(self, one: Message, other: Message) -> bool:
        return self._gists.get(id(one), id(one)) == self._gists.get(id(other), id(other))

    def _gist(self, message: Message) -> str:
        """What a reply says, apart from outer white space and from how its reasoning and its calls are written."""
        message = normalise(message)
        reasoning, text = split_reasoning(message["content"], tags=self._chat.think_tags)
        text, inline = split_calls(text, self._chat.call_style)
        calls = [{"name": call.name, "arguments": load_json(call.arguments)} for call in inline if not call.error]
        calls += [{"name": call.name, "arguments": call.arguments} for call in inline if call.error]
        calls += [call["function"] for call in message.get("tool_calls", ())]
        return json.dumps(
            [message.get("reasoning_content", "").strip() + reasoning, text.strip(), calls], sort_keys=True
        )
