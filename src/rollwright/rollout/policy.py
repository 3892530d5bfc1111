"""The model as an agent sees it."""

from collections.abc import Iterable, Mapping, Sequence
from functools import cached_property
from numbers import Integral
from typing import Any

from rollwright.rollout.episode_log import EpisodeLog
from rollwright.rollout.recorder import ChatCall, Recorder, choices_after
from rollwright.rollout.schemas import read_response_format
from rollwright.rollout.tools import ToolChoice, ToolLike, chosen_tools, read_tools
from rollwright.types.episode import EpisodeInfo
from rollwright.types.memory import read_only_memory
from rollwright.types.turn import Message
from rollwright.utils.redaction import new_api_key
from rollwright.utils.user_code import json_copy


class Policy:
    """The model in training, for one episode. Every call is recorded, token for token."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._notes: dict[str, Any] = {}
        self._log = EpisodeLog()
        self._key = new_api_key()

    @property
    def info(self) -> EpisodeInfo:
        """Which episode this is: `episode_id`, `seed`, `group_seed`, `index`, `split` and `attempt`."""
        return self._recorder.job.info

    @property
    def notes(self) -> dict[str, Any]:
        """A JSON dict for the agent to fill. It becomes `Episode.info`, which rewards can read."""
        return self._notes

    @cached_property
    def memory(self) -> Mapping[Any, Any]:
        """The task's memory as it was when the episode's group started. It is read-only, and its lists are tuples."""
        return read_only_memory(self._recorder.job.memory)

    @property
    def base_url(self) -> str:
        """Where an OpenAI or Anthropic client reaches this policy, given `api_key`. Its calls are recorded too."""
        from rollwright.rollout import gateway  # Most agents never need a web server.

        return gateway.base_url()

    @property
    def api_key(self) -> str:
        """The key for `base_url`. It stands for this episode, and ends with it."""
        from rollwright.rollout import gateway

        gateway.admit(self._key, self._recorder)
        return self._key

    def log(self, name: str, value: Any) -> None:
        """Records a metric of your own: a number, a bool, or a numpy or torch scalar. It is not awaited.

        `Episode.logged` has the mean of each name's values, and the step's metric `log/TASK/NAME` the mean of those.
        NaN is left out.
        """
        self._log.log(name, value)

    def chat(
        self,
        messages: Sequence[Message],
        *,
        tools: Sequence[ToolLike] | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] | None = None,
        choices: Sequence[str] | None = None,
        response_format: Mapping[str, Any] | type | None = None,
        tool_choice: ToolChoice | None = None,
        prefix: str | None = None,
        player: str | None = None,
        train: bool = True,
    ) -> Any:
        """Samples a `Reply`. Await it in async code; in a plain `def` it blocks and returns the reply.

        Args:
            messages: OpenAI-style messages, of text and images. They may extend, fork or rewrite earlier ones.
            tools: Typed functions, or OpenAI tool schemas.
            max_tokens: The limit for this reply, in place of the task's.
            stop: Strings that end the reply. `text` is cut before them.
            choices: The only replies allowed.
            response_format: A pydantic class, or OpenAI's `json_schema` or `json_object`. `text` is then such JSON.
            tool_choice: "auto", "none", "required", or a named function as in OpenAI's API.
            prefix: The reply begins with this text, which is not trained.
            player: The side that this turn belongs to, in a game or a team.
            train: False for opponents and simulated users.

        Raises:
            ContextFull: No reply fits in the context.
        """
        if max_tokens is not None and (not isinstance(max_tokens, Integral) or max_tokens < 1):
            raise ValueError(f"max_tokens must be a whole number of at least 1, not {max_tokens!r}.")
        if player is not None and not isinstance(player, str):
            raise ValueError(f"player must be a string, not {player!r}.")
        if prefix is not None and not isinstance(prefix, str):
            raise ValueError(f"prefix must be a string, not {prefix!r:.80}.")
        start: str = json_copy(prefix or "", "prefix")
        stops = _strings([stop] if isinstance(stop, str) else stop, "stop")
        if "" in stops:
            raise ValueError("A stop string cannot be empty.")
        options = _strings(choices, "choices")
        if choices is not None and not options:
            raise ValueError("choices is empty. Give at least one, or None for a free reply.")
        described = read_tools(tools)
        tool_choice = "auto" if tool_choice is None else tool_choice
        chosen_tools(tool_choice, described)
        # Copied now, because the agent may change its list before the call is awaited.
        call = ChatCall(
            messages=self._recorder.messages.snapshot(messages),
            originals=list(messages),
            tools=described,
            max_tokens=None if max_tokens is None else int(max_tokens),
            stop=() if options else stops,
            choices=choices_after(start, options),
            response_format=read_response_format(response_format),
            tool_choice=json_copy(tool_choice, "tool_choice"),
            prefix=start,
            player=json_copy(player, "player"),
            train=bool(train),
            number=next(self._recorder.numbers),
        )
        return self._recorder.lifetime.call(lambda: self._recorder.answer(call))


def _strings(values: Any, name: str) -> tuple[str, ...]:
    if values is None:
        return ()
    items = list(values) if isinstance(values, Iterable) and not isinstance(values, str) else None
    if items is None or not all(isinstance(item, str) for item in items):
        raise ValueError(f"{name} must be a list of strings, not {values!r:.80}.")
    return tuple(dict.fromkeys(json_copy(items, name)))
