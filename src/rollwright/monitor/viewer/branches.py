"""How the prompts of an episode's turns relate: what each keeps of an earlier one, what it drops and what is new.

The journal stores a prompt as a prefix of an earlier one and the rest, and `Turn.parent` follows tokens. Neither says
that an agent dropped its oldest messages, or that a template took the reasoning out. So messages are aligned here.
"""

from collections import defaultdict
from collections.abc import Sequence
from difflib import SequenceMatcher
from typing import NamedTuple

from msgspec import Struct

from rollwright.types.tokens import common_length

_REPLIERS_TRIED = 4
"""Of the turns whose replies read the same, only the latest few are tried."""


class MessageOrigin(Struct, frozen=True):
    """Where a message was first shown."""

    turn: int
    message: int | None
    """None for the turn's reply."""


class NewMessage(Struct):
    message: int
    inserted: bool
    """Whether it stands before messages that were kept, as a summary or a shortened result does."""
    repeats: int | None
    """An earlier turn that showed a message which reads the same."""


class Lineage(Struct):
    follows: int | None
    """The latest turn whose reply the prompt holds."""
    source: int | None
    """The turn that the prompt has most in common with."""
    kept: int
    """How many messages it has of that turn's prompt and reply."""
    dropped: list[MessageOrigin]
    new: list[NewMessage]


class _Run(NamedTuple):
    """Messages that an earlier conversation and a prompt have in common."""

    earlier: int
    later: int
    size: int


class Branches:
    """Takes the turns of an episode in order. A message is a number, which is the same for those that read the same."""

    def __init__(self) -> None:
        self.conversations: list[list[int]] = []
        """Each turn's prompt, and then its reply."""
        self._origins: list[list[MessageOrigin]] = []
        self._repliers = defaultdict[int, list[int]](list)
        self._first_shown: dict[int, int] = {}

    def add(self, prompt: list[int], reply: int, hints: Sequence[int]) -> Lineage:
        """`hints` are earlier turns that its tokens go on from, the surest first."""
        turn = len(self.conversations)
        source, runs = self._closest(prompt, hints)
        earlier = [] if source is None else self._origins[source]
        origins: list[MessageOrigin] = []
        dropped: list[MessageOrigin] = []
        new: list[NewMessage] = []
        passed = 0
        for run in [*runs, _Run(len(earlier), len(prompt), 0)]:
            dropped += earlier[passed : run.earlier]
            for message in prompt[len(origins) : run.later]:
                first = self._first_shown.setdefault(message, turn)
                new.append(NewMessage(message, inserted=run.size > 0, repeats=first if first < turn else None))
                origins.append(MessageOrigin(turn, message))
            passed = run.earlier + run.size
            origins += earlier[run.earlier : passed]
        if source is not None and dropped == [
            MessageOrigin(source, None)
        ]:  # Another reply to the same prompt drops nothing.
            dropped = []
        follows = next((origin.turn for origin in reversed(origins) if origin.message is None), None)
        self.conversations.append([*prompt, reply])
        self._origins.append([*origins, MessageOrigin(turn, None)])
        self._repliers[reply].append(turn)
        self._first_shown.setdefault(reply, turn)
        return Lineage(follows, source, sum(run.size for run in runs), dropped, new)

    def _closest(self, prompt: list[int], hints: Sequence[int]) -> tuple[int | None, list[_Run]]:
        """The turn that has most messages in common with the prompt, and at a tie one whose reply is among them."""
        last_reply = next((message for message in reversed(prompt) if message in self._repliers), None)
        repliers = [] if last_reply is None else self._repliers[last_reply][-_REPLIERS_TRIED:]
        previous = [len(self.conversations) - 1] if self.conversations else []
        closest: tuple[int | None, list[_Run]] = None, []
        best = 0, False
        for turn in dict.fromkeys([*hints, *reversed(repliers), *previous]):
            runs = _align(self.conversations[turn], prompt)
            has_reply = bool(runs) and runs[-1].earlier + runs[-1].size == len(self.conversations[turn])
            if (fit := (sum(run.size for run in runs), has_reply)) > best:
                closest, best = (turn, runs), fit
        return closest


def _align(earlier: list[int], prompt: list[int]) -> list[_Run]:
    """What is common to both, in order. `earlier` ends with a reply."""
    head = common_length(earlier, prompt)
    earlier_end = len(earlier)
    # The last message is what the model answers, so it is new even if an older one reads the same. So is all that
    # follows the earlier reply.
    end = max(len(prompt) - 1, head)
    tail = 0
    if head < len(earlier) and earlier[-1] in prompt[head:]:
        end = len(prompt) - prompt[::-1].index(earlier[-1])
        tail = common_length(earlier[head:][::-1], prompt[head:end][::-1])
        earlier_end, end = earlier_end - tail, end - tail
    runs = [_Run(0, 0, head)]
    if head < earlier_end and head < end:
        matcher = SequenceMatcher(None, earlier[head:earlier_end], prompt[head:end], autojunk=False)
        runs += [_Run(head + block.a, head + block.b, block.size) for block in matcher.get_matching_blocks()]
    runs.append(_Run(earlier_end, end, tail))
    return [run for run in runs if run.size]
