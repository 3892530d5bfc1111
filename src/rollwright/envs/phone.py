"""MobileGym's simulated phone, in the shared browser. Its judge's progress is the reward, turn by turn."""

import asyncio
import importlib
import importlib.util
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from types import SimpleNamespace
from typing import Any

from rollwright import Policy, SettingsError
from rollwright.envs.chromium import check_chromium, close, wait
from rollwright.envs.dialogue import INVALID_ACTION_TEXT, Agent, Dialogue, Outcome, View, checking_setup, instance_seed
from rollwright.envs.screen import (
    COMMON_VERBS,
    Action,
    Allowlist,
    Tab,
    UrlOrPath,
    Verb,
    allowed_urls,
    as_url,
    caption_of,
    loading_lock,
    open_tab,
    read_action,
    rules_of,
)

VERBS = {
    **COMMON_VERBS,
    "press": Verb("press this key", words=("enter", "back", "home", "recent")),
    "hold": Verb("press long at this point", points=1),
    "swipe": Verb("swipe from the first point to the second", points=2),
    "open": Verb("open the app of this name"),
}
# As in MobileGym's benchmark: questions are answered in the phone's answer sheet, which a list of guesses cannot fool.
_EVAL_MODE = "grounded"
_SETUP_SECONDS = 300.0


def mobilegym(
    url: str,
    *,
    task: str | Callable[[dict[str, Any]], str],
    options: Mapping[str, Any] | None = None,
    allow: Sequence[UrlOrPath] = (),
    captions: bool = True,
    rules: bool | str = True,
    keep_images: int | None = None,
    system: str | None = None,
    history: int | None = None,
    max_turns: int = 30,
) -> Agent:
    """An agent that does a MobileGym task. A turn's reward is the change in the share of goals that are met.

    Args:
        url: Where the simulator is served, such as "http://127.0.0.1:4173".
        task: An id such as "wechat.ReadMyWxid", or a function that gives one from the example.
        options: Keyword arguments for `MobileGymEnv`, such as `delay_after_action`.
        allow: Origins that the phone may load from, besides that of `url`.
        captions: Whether each screenshot comes with a list of its controls and texts.
        rules: Whether the first message explains the actions, or your own text to do that.
        keep_images: How many of the latest screenshots the model sees. None is all.
        system: The system message.
        history: How many earlier turns the model sees. None is all.
        max_turns: The episode ends after this many replies.
    """
    dialogue = Dialogue(
        system=system, history=history, max_turns=max_turns, captions=captions, rules=rules, keep_images=keep_images
    )
    allowlist = Allowlist([as_url(url, "url"), *allowed_urls(allow)])
    if not callable(task) and not isinstance(task, str):
        raise SettingsError(f"`task` must be a task's id or a function of the example, but it is {task!r:.80}.")
    check_chromium()
    if not importlib.util.find_spec("bench_env"):
        raise SettingsError(
            "MobileGym's bench_env was not found. Put a clone of Purewhiter/mobilegym on PYTHONPATH, and install its "
            "bench_env/requirements.txt."
        )
    with checking_setup("MobileGym", task):
        # Our points are always on this scale. Made and not started, an environment opens nothing.
        arguments = {"verbose": False, **(options or {}), "url": url, "coord_space": "norm_0_1000"}
        sample = _module("env.mobile_gym").MobileGymEnv(**arguments)
        screen = sample.get_context_args(sample.css_width, sample.css_height, sample.dpr)
        if isinstance(task, str):
            _module("task.registry").TaskRegistry().get_by_id(task)

    def play(policy: Policy, example: dict[str, Any]) -> None:
        seed = instance_seed(policy, example)
        job = _module("task.registry").TaskRegistry().create_task(task(example) if callable(task) else task, _seed=seed)
        with open_tab(allowlist, screen, policy.notes) as tab:
            env = _module("env.mobile_gym").MobileGymEnv(**arguments, context=tab.context)
            env.env_seed = seed  # For randomness within the apps. Not every version takes it as an argument.
            try:
                phone = _Phone(tab, env, job, captions)
                dialogue.play(policy, phone.observe(), phone.step, rules=rules_of(VERBS), goal=job.description)
                if phone.verdict.judge_error:
                    raise RuntimeError(f"MobileGym's judge failed: {phone.verdict.judge_error}")
                policy.notes.update(success=bool(phone.verdict.success), clean=bool(phone.verdict.clean))
            finally:
                try:
                    job.teardown(env)
                finally:
                    close(env.close())

    return play


class _Phone:
    """Of what MobileGym gives, only screenshots go on to the model: its states and verdicts hold the answers."""

    def __init__(self, tab: Tab, env: Any, task: Any, captions: bool) -> None:
        self._tab = tab
        self._env = env
        self._task = task
        self._captions = captions
        self._progress = 0.0
        self.verdict: Any = None
        with loading_lock():
            wait(env.start(), "load MobileGym")
            setup = _module("runner.base").Controller.setup(env, task, eval_mode=_EVAL_MODE)
            self._first = self._latest = wait(setup, "set the task up", _SETUP_SECONDS)[0]

    def observe(self) -> View:
        caption = wait(caption_of(self._env.page), "list what is on the screen") if self._captions else ""
        return self._tab.view(self._latest.get_screenshot_bytes(), caption)

    def step(self, reply: str) -> Outcome:
        if (action := read_action(reply, VERBS)) is None:
            return Outcome(replace(self.observe(), text=INVALID_ACTION_TEXT), self._new_progress(), False)
        kind, data = _to_mobilegym(action)
        base = _module("env.base")
        result = wait(self._env.step(base.Action(base.ActionType(kind), data)), f"finish a `{action.name}`")
        self._latest = result.observation
        done = action.name == "answer"
        return Outcome("" if done else self.observe(), self._new_progress(), done)

    def _new_progress(self) -> float:
        """Asks the judge, and returns how much the share of met goals has changed."""
        # A step's observation comes without the state.
        state = wait(self._env.get_state(required_apps=list(self._task.apps) or None), "read the phone's state")
        self._tab.check_server()
        evaluator = _module("runner.base").Evaluator(judge_mode="state", eval_mode=_EVAL_MODE)
        so_far = SimpleNamespace(agent_answer=self._env.agent_answer)
        # It only computes, so it runs in this thread and leaves the browser's loop free.
        self.verdict = asyncio.run(
            evaluator.evaluate(self._task, self._first, replace(self._latest, state=state), so_far)
        )
        if self.verdict.judge_error:  # Judges are written for final states. Only an error there fails the episode.
            return 0.0
        before, self._progress = self._progress, float(self.verdict.progress)
        return self._progress - before


def _to_mobilegym(action: Action) -> tuple[str, dict[str, Any]]:
    """MobileGym's name and data for an action."""
    numbers = [round(number) for number in action.numbers]
    match action.name:
        case "click" | "hold":
            return "CLICK" if action.name == "click" else "LONG_PRESS", {"point": numbers}
        case "swipe":
            return "SWIPE", {"point1": numbers[:2], "point2": numbers[2:]}
        case "scroll":
            start, end = (250, 750) if action.text == "up" else (750, 250)
            return "SWIPE", {"point1": [500, start], "point2": [500, end]}
        case "press":
            return action.text.upper(), {}
    return {"type": "TYPE", "open": "AWAKE", "answer": "ANSWER"}[action.name], {"value": action.text}


def _module(name: str) -> Any:
    return importlib.import_module(f"bench_env.{name}")
