"""Web pages, seen as screenshots and judged by their state."""

import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rollwright import Policy, SettingsError
from rollwright.envs.chromium import check_chromium, wait
from rollwright.envs.dialogue import INVALID_ACTION, Dialogue, Outcome, View, instance_seed, join
from rollwright.envs.screen import (
    COMMON_VERBS,
    SCALE,
    Action,
    Allowlist,
    Tab,
    UrlOrPath,
    Verb,
    allowed_urls,
    as_url,
    caption_of,
    checked_choices,
    loading_lock,
    open_tab,
    origin,
    read_action,
    rules_of,
)
from rollwright.types.errors import ToolUnavailable
from rollwright.utils.checks import check_count

if TYPE_CHECKING:
    from playwright.async_api import Page

_KEYS = {key.lower(): key for key in ("Enter", "Tab", "Backspace", "Escape")}
_KEYS |= {side.lower(): f"Arrow{side}" for side in ("Up", "Down", "Left", "Right")}
VERBS = {**COMMON_VERBS, "press": Verb("press this key", words=tuple(_KEYS))}
_MAX_PAUSE_SECONDS = 30

Score = float | Mapping[str, float]


def browser(
    page: UrlOrPath | Callable[[dict[str, Any]], UrlOrPath],
    *,
    state: str,
    judge: Callable[[Any, str | None, dict[str, Any]], Score],
    goal: str | Callable[[dict[str, Any]], str] = "",
    setup: str | None = None,
    done: str | None = None,
    allow: Sequence[UrlOrPath] = (),
    size: tuple[int, int] = (1024, 768),
    pause: float = 0.2,
    actions: Sequence[str] | None = None,
    captions: bool = True,
    rules: bool | str = True,
    keep_images: int | None = None,
    system: str | None = None,
    history: int | None = None,
    max_turns: int = 20,
) -> Callable[[Policy, dict[str, Any]], Score]:
    """An agent that works a web page in Chromium, by screenshots. The judge's result is the episode's reward.

    Args:
        page: The start page's URL or path, or a function that gives it from the example.
        state: A JavaScript expression. Its value at the episode's end goes to the judge, through JSON.
        judge: Gives the reward from the state, the model's answer (None if it never answered) and the example.
        goal: What the model is asked to do, or a function that gives it from the example.
        setup: A JavaScript function, called with `{seed, example}` once the page has loaded. It may return `{goal}`.
        done: A JavaScript expression that ends the episode when it is true after an action.
        allow: Origins and folders that pages may load from, besides the start page's.
        size: The screen's width and height in pixels.
        pause: Seconds to wait after each action, for the page's timers and animations.
        actions: The only replies allowed, such as a grid of clicks.
        captions: Whether each screenshot comes with a list of its controls and texts.
        rules: Whether the first message explains the actions, or your own text to do that.
        keep_images: How many of the latest screenshots the model sees. None is all.
        system: The system message.
        history: How many earlier turns the model sees. None is all.
        max_turns: The episode ends after this many replies.
    """
    dialogue = Dialogue(
        system=system,
        history=history,
        max_turns=max_turns,
        choices=checked_choices(actions, VERBS),
        captions=captions,
        rules=rules,
        keep_images=keep_images,
    )
    driver = _PageDriver(state=state, setup=setup, done=done, size=size, pause=pause, captions=captions)
    start = page if callable(page) else as_url(page, "page")
    allowed = allowed_urls(allow)
    if not callable(judge):
        raise SettingsError(f"`judge` must be a function of the state, the answer and the example, not {judge!r:.80}.")
    if not callable(goal) and not isinstance(goal, str):
        raise SettingsError(f"`goal` must be some text or a function of the example, but it is {goal!r:.80}.")
    check_chromium()

    def play(policy: Policy, example: dict[str, Any]) -> Score:
        url = start if isinstance(start, str) else as_url(start(example), "page")
        inputs = {"seed": instance_seed(policy, example), "example": example}
        answer: str | None = None
        screen = {"viewport": {"width": size[0], "height": size[1]}}
        with open_tab(Allowlist([url, *allowed]), screen, policy.notes) as tab:
            with loading_lock():
                opened, pages_goal = wait(driver.load(tab, url, inputs), "load the start page and run `setup`")

            def observe() -> View:
                return tab.view(*wait(driver.observe(opened), "take a screenshot"))

            def step(reply: str) -> Outcome:
                nonlocal answer
                if (action := read_action(reply, VERBS)) is None:
                    return INVALID_ACTION
                if action.name == "answer":
                    answer = action.text
                elif not wait(driver.act(tab, opened, action), f"finish a `{action.name}`"):
                    return Outcome(observe(), 0.0, False)
                return Outcome("", 0.0, True)

            asked = join(goal(example) if callable(goal) else goal, pages_goal)
            dialogue.play(policy, observe(), step, rules=rules_of(VERBS), goal=asked)
            final = wait(driver.read_state(opened), "evaluate `state`")
            tab.check_server()
        policy.notes.update(state=json.loads(final), answer=answer)
        if (score := judge(json.loads(final), answer, example)) is None:
            raise TypeError("`judge` returned None, so the episode could not be scored.")
        return score

    return play


@dataclass(frozen=True, kw_only=True)
class _PageDriver:
    """What is done in the page. The only scripts are the user's and ours: the model has the mouse and the keyboard."""

    state: str
    setup: str | None
    done: str | None
    size: tuple[int, int]
    pause: float
    captions: bool

    def __post_init__(self) -> None:
        for name, script in (("state", self.state), ("setup", self.setup), ("done", self.done)):
            if script is None and name != "state":
                continue
            if not isinstance(script, str) or not script.strip():
                raise SettingsError(f"`{name}` must be JavaScript in a string, but it is {script!r:.80}.")
        if not isinstance(self.size, tuple | list) or len(self.size) != 2:
            raise SettingsError(f"`size` must be a width and a height, but it is {self.size!r:.80}.")
        for side in self.size:
            check_count("size", side)
        if not isinstance(self.pause, int | float) or not 0 <= self.pause <= _MAX_PAUSE_SECONDS:
            raise SettingsError(f"`pause` must be 0 to {_MAX_PAUSE_SECONDS} seconds, not {self.pause!r:.80}.")

    async def load(self, tab: Tab, url: str, inputs: dict[str, Any]) -> tuple["Page", str]:
        """Gives the page, and the goal that `setup` returned."""
        from playwright.async_api import Error

        page = await tab.context.new_page()
        try:
            response = await page.goto(url)
        except Error as error:
            fix = f"Add {min(tab.blocked)} to `allow`." if tab.blocked else "Check that its server is running."
            raise ToolUnavailable(f"The start page did not load. {fix} {error.message.splitlines()[0]}") from None
        if response and response.status >= 400:
            raise ToolUnavailable(f"The start page's server, {origin(url)}, answered HTTP {response.status}.")
        result = await page.evaluate(self.setup, inputs) if self.setup else None
        await tab.settle(page, self.pause)
        return page, str(result.get("goal") or "") if isinstance(result, dict) else ""

    async def observe(self, page: "Page") -> tuple[bytes, str]:
        return await page.screenshot(), await caption_of(page) if self.captions else ""

    async def act(self, tab: Tab, page: "Page", action: Action) -> bool:
        """Gives whether the episode is done."""
        match action.name:
            case "click":
                x, y = (min(n * side / SCALE, side - 1) for n, side in zip(action.numbers, self.size, strict=True))
                await page.mouse.click(x, y)
            case "type":
                await page.keyboard.type(action.text)
            case "press":
                await page.keyboard.press(_KEYS[action.text])
            case "scroll":
                await page.mouse.wheel(0, self.size[1] * (-0.5 if action.text == "up" else 0.5))
        await tab.settle(page, self.pause)
        return bool(self.done and await page.evaluate(self.done))

    async def read_state(self, page: "Page") -> str:
        value = await page.evaluate_handle(self.state)
        return str(await value.evaluate("value => JSON.stringify(value) ?? 'null'"))
