"""Plays and scores one episode in this process, with a worker's code, for someone who may stop it in a debugger."""

import asyncio
import bdb
import contextvars
import pdb
import signal
import sys
import termios
import threading
from collections.abc import Callable, Coroutine, Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any, TypeVar

from rollwright.config.task import TaskCode
from rollwright.rollout.attempt import current
from rollwright.rollout.episode_log import tap_streams
from rollwright.rollout.loop_watch import LoopWatch, Watched
from rollwright.rollout.scoring import decoder, score, score_group
from rollwright.rollout.service import player_for
from rollwright.types.episode import Episode, EpisodeJob
from rollwright.types.request import ChatSpec, Endpoint, Generate
from rollwright.utils.redaction import without_secrets
from rollwright.utils.user_code import it_was_at, user_traceback

T = TypeVar("T")

_POLL_SECONDS = 0.1
_CLEAN_UP_SECONDS = 10.0


class _DebuggedAttempt(Watched):
    """An attempt that has all the time it wants, and shows each exception where it is caught."""

    def __init__(self) -> None:
        super().__init__(LoopWatch(0.0), 0)
        self.stopped = False
        """The user has quit the debugger, or pressed Ctrl-C."""
        self._in_post_mortem = False

    def now(self) -> float:
        """Every clock of an episode reads this, so no timeout ever comes."""
        return 0.0

    def on_error(self, error: BaseException, *, ends_episode: bool = True) -> None:
        if isinstance(error, KeyboardInterrupt) and not self.stopped:  # It was raised in code that blocks the loop.
            print(f"\n{without_secrets(user_traceback(error))}", file=sys.stderr)
        if isinstance(error, KeyboardInterrupt | bdb.BdbQuit):
            self.stopped = True
        if not self.stopped:
            # In no episode's context, so that the traceback and pdb's answers are not taken for the agent's prints.
            contextvars.Context().run(self._show, error, ends_episode)

    @contextmanager
    def noticing_quit(self) -> Iterator[None]:
        """pdb quits by raising an `Exception`, which an agent's retry loop or a tool's caller would swallow."""
        set_quit = bdb.Bdb.set_quit

        def stop_and_quit(debugger: bdb.Bdb) -> None:
            set_quit(debugger)
            if not self._in_post_mortem:
                self.stopped = True
                raise asyncio.CancelledError

        bdb.Bdb.set_quit = stop_and_quit  # type: ignore[method-assign, assignment]
        try:
            yield
        finally:
            bdb.Bdb.set_quit = set_quit  # type: ignore[method-assign]

    def _show(self, error: BaseException, ends_episode: bool) -> None:
        title = "" if ends_episode else "A tool raised an exception. The model reads its last line.\n"
        print(title + without_secrets(user_traceback(error)), file=sys.stderr, flush=True)
        if ends_episode and _at_a_terminal():
            while isinstance(error, BaseExceptionGroup):
                error = error.exceptions[0]
            print("pdb is now at the line that raised it. `q` goes on.", file=sys.stderr, flush=True)
            self._in_post_mortem = True
            try:
                pdb.post_mortem(error.__traceback__)
            finally:
                self._in_post_mortem = False


async def debug_episode(
    job: EpisodeJob, task: TaskCode, model: ChatSpec | Endpoint, generate: Generate, poll: Callable[[], object]
) -> Episode:
    """Run it with `run_in_terminal`. `poll` is called a few times a second, and what it raises ends the episode.

    Raises:
        bdb.BdbQuit: The user has stopped it.
    """
    attempt = _DebuggedAttempt()

    async def play() -> Episode:
        episode, decode = await player_for(model)(job, task, generate), decoder(model)
        if attempt.stopped:
            return episode
        episode = await score(episode, task, decode)
        return (await score_group([episode], task, decode))[0] if task.group_rewards else episode

    context = contextvars.copy_context()
    context.run(current.set, attempt)
    with tap_streams(), attempt.noticing_quit():
        playing = asyncio.create_task(play(), context=context)
        try:
            while not (playing.done() or attempt.stopped):
                await asyncio.wait([playing], timeout=_POLL_SECONDS)
                poll()
        except (asyncio.CancelledError, KeyboardInterrupt):  # Ctrl-C. With no timeout, that is how a hang is found.
            print(f"\nThe episode is stopped.{it_was_at(attempt.where())}", file=sys.stderr)
            raise
        finally:
            playing.cancel()
            await asyncio.wait([playing], timeout=_CLEAN_UP_SECONDS)
    if attempt.stopped:
        raise bdb.BdbQuit
    return playing.result()


def run_in_terminal(work: Coroutine[Any, Any, T]) -> T:
    """As `asyncio.run`, whose handler for Ctrl-C could not interrupt code that blocks, and which a notebook refuses.

    Quitting the debugger raises `KeyboardInterrupt`, as Ctrl-C does.
    """
    loop = asyncio.new_event_loop()
    with ExitStack() as stack:
        stack.enter_context(_terminal_restored())
        stack.callback(asyncio._set_running_loop, asyncio._get_running_loop())
        stack.callback(loop.close)
        asyncio._set_running_loop(None)
        main = loop.create_task(work)
        try:
            return loop.run_until_complete(main)
        except (bdb.BdbQuit, asyncio.CancelledError):  # The second, if pdb had stopped in the event loop's own code.
            raise KeyboardInterrupt from None
        finally:
            # The episode goes first, so that it can still say where it was. Then whatever else it has left running.
            _cancel(loop, {main})
            _cancel(loop, asyncio.all_tasks(loop))


def _cancel(loop: asyncio.AbstractEventLoop, tasks: set[asyncio.Task[Any]]) -> None:
    if running := [task for task in tasks if task.cancel()]:
        loop.run_until_complete(asyncio.wait(running, timeout=_CLEAN_UP_SECONDS))


def _at_a_terminal() -> bool:
    return sys.stdin is not None and not sys.stdin.closed and sys.stdin.isatty()


@contextmanager
def _terminal_restored() -> Iterator[None]:
    """pdb's `continue` takes Ctrl-C over for good, and a prompt that is left open in a thread leaves the echo off."""
    with ExitStack() as stack:
        handler = signal.getsignal(signal.SIGINT)
        if handler is not None and threading.current_thread() is threading.main_thread():
            stack.callback(signal.signal, signal.SIGINT, handler)
        if _at_a_terminal():
            with suppress(OSError, termios.error):  # An IDE's console may only claim to be one.
                stack.callback(termios.tcsetattr, sys.stdin, termios.TCSANOW, termios.tcgetattr(sys.stdin))
        yield
