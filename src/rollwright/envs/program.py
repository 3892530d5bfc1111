"""A command-line program as an agent."""

import asyncio
import errno
import json
import os
import re
import signal
import subprocess
import tempfile
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rollwright import Policy, SettingsError
from rollwright.types.errors import ToolUnavailable
from rollwright.utils.redaction import Secrets, harmless_environment

# Linux refuses to start a program if one variable passes 128 KiB.
_MAX_VARIABLE_BYTES = 100_000
_KEPT_OUTPUT_BYTES = 8192
_MAX_REWARD_BYTES = 65536
# Leads the program's process group, and ends it when its input closes: that happens however the worker dies.
_GUARD = 'trap "" HUP INT TERM; read -r _; rm -rf -- "$1"; kill -s KILL 0'


def command(
    argv: Sequence[str | os.PathLike[str]],
    *,
    cwd: str | os.PathLike[str] | None = None,
    env: Mapping[str, str] | None = None,
) -> Callable[[Policy, dict[str, Any]], Awaitable[Any]]:
    """An agent that runs a program once for each episode.

    The program's environment has `OPENAI_BASE_URL`, `OPENAI_API_KEY`, `ROLLWRIGHT_SEED`, and the example as JSON in the
    file `ROLLWRIGHT_EXAMPLE_FILE` and, if it is at most 100 kB, in `ROLLWRIGHT_EXAMPLE`. To give a reward, the program
    writes a JSON number or object to the file `ROLLWRIGHT_REWARD_FILE`. Without one, an exit code other than 0 fails
    the episode.

    Args:
        argv: The program and its arguments. No shell reads them.
        cwd: The folder that it runs in.
        env: Its other variables. It inherits only a few, such as PATH and HOME, since it may run what the model writes.
    """
    listed = isinstance(argv, Sequence) and not isinstance(argv, str)
    if not listed or not argv or not all(isinstance(word, str | os.PathLike) for word in argv):
        given = [type(word).__name__ for word in argv] if listed else type(argv).__name__  # The words may hold a key.
        raise SettingsError(f'command() takes a list of strings, such as ["python", "agent.py"], not {given}.')
    env = {} if env is None else env
    if not isinstance(env, Mapping) or not all(isinstance(text, str) for pair in env.items() for text in pair):
        raise SettingsError("The `env` of command() must be a dict whose names and values are all strings.")
    words = [os.fspath(word) for word in argv]
    return _Command(words, None if cwd is None else os.path.abspath(cwd), dict(env), Secrets.of_command(words, env))


class ProgramFailed(subprocess.CalledProcessError):
    def __str__(self) -> str:
        return f"{super().__str__()} Its stderr ends:\n{self.stderr}" if self.stderr else super().__str__()


@dataclass(frozen=True)
class _Command:
    argv: list[str] = field(repr=False)
    cwd: str | None
    env: dict[str, str] = field(repr=False)
    secrets: Secrets = field(repr=False, compare=False)

    async def __call__(self, policy: Policy, example: dict[str, Any]) -> Any:
        with tempfile.TemporaryDirectory(prefix="rollwright-", ignore_cleanup_errors=True) as name:
            folder = Path(name)
            try:
                with _process_group(folder) as group:
                    code = await _wait(self._start(self._environment(policy, example, folder), folder, group))
            finally:
                policy.notes["stdout"] = _tail(folder / "stdout")
            if not code:
                return _read_reward(folder / "reward.json")
            failure = ProgramFailed(code, self.argv[0], stderr=self.secrets.hide(_tail(folder / "stderr")))
            # A reward stands even so, or the model could escape a low one by making the program crash.
            with suppress(ValueError):
                if (reward := _read_reward(folder / "reward.json")) is not None:
                    policy.notes["exit"] = str(failure)
                    return reward
            raise failure

    def _environment(self, policy: Policy, example: dict[str, Any], folder: Path) -> dict[str, str]:
        text = json.dumps(example, default=str)
        (folder / "example.json").write_text(text)
        variables = harmless_environment() | self.env
        # The program must reach the policy's endpoint without a proxy.
        exempt = variables.get("no_proxy") or variables.get("NO_PROXY")
        direct = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"
        variables["no_proxy"] = variables["NO_PROXY"] = "*" if direct.startswith("*,") else direct
        variables |= {
            "OPENAI_BASE_URL": policy.base_url,
            "OPENAI_API_BASE": policy.base_url,  # The older name
            "OPENAI_API_KEY": policy.api_key,
            "ROLLWRIGHT_SEED": str(policy.info.seed),
            "ROLLWRIGHT_EXAMPLE": text,
            "ROLLWRIGHT_EXAMPLE_FILE": str(folder / "example.json"),
            "ROLLWRIGHT_REWARD_FILE": str(folder / "reward.json"),
        }
        if len(text) > _MAX_VARIABLE_BYTES:
            del variables["ROLLWRIGHT_EXAMPLE"]
        return variables

    def _start(self, variables: dict[str, str], folder: Path, group: int) -> subprocess.Popen[bytes]:
        # Files, because a child that outlives the program would hold a pipe open.
        with open(folder / "stdout", "wb") as out, open(folder / "stderr", "wb") as err:
            try:
                return subprocess.Popen(
                    self.argv,
                    cwd=self.cwd,
                    env=variables,
                    stdin=subprocess.DEVNULL,
                    stdout=out,
                    stderr=err,
                    process_group=group,
                )
            except OSError as error:
                # An agent may put a reply among the arguments, so their length can be the model's doing.
                kind = RuntimeError if error.errno == errno.E2BIG else ToolUnavailable
                raise kind(f"Cannot start {self.argv[0]!r}: {error}. Check the command and `cwd`.") from None


@contextmanager
def _process_group(folder: Path) -> Iterator[int]:
    """A group for one episode, so that children that have lost their parent can still be found."""
    with subprocess.Popen(["/bin/sh", "-c", _GUARD, "sh", folder], stdin=subprocess.PIPE, process_group=0) as guard:
        try:
            yield guard.pid
        finally:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(guard.pid, signal.SIGKILL)


async def _wait(program: subprocess.Popen[bytes]) -> int:
    waiter = ThreadPoolExecutor(1)  # The loop's own pool is small, and a program would hold its thread for long.
    exited = waiter.submit(program.wait)
    try:
        return await asyncio.shield(asyncio.wrap_future(exited))
    finally:
        waiter.shutdown(wait=False)
        if not exited.done():
            _kill_tree(program.pid)


def _kill_tree(pid: int) -> None:
    """Reaches the children that have left the process group too."""
    import psutil

    with suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.Error):
                process.kill()


def _tail(path: Path) -> str:
    with suppress(FileNotFoundError), path.open("rb") as file:
        start = max(0, path.stat().st_size - _KEPT_OUTPUT_BYTES)
        file.seek(start)
        text = file.read(_KEPT_OUTPUT_BYTES).decode(errors="replace")
        # The cut may fall inside a key, whose rest could not be recognised and hidden.
        return re.sub(r"\A\S{1,512}(?=\s)", "", text) if start else text
    return ""


def _read_reward(path: Path) -> Any:
    if not path.is_file():  # Opening a pipe would block the worker.
        return None
    with path.open("rb") as file:
        text = file.read(_MAX_REWARD_BYTES + 1)
    if text.strip() == b"null":
        raise ToolUnavailable("The program wrote null to ROLLWRIGHT_REWARD_FILE: it could not score the episode.")
    with suppress(ValueError, RecursionError):
        reward = json.loads(text) if len(text) <= _MAX_REWARD_BYTES else None
        if isinstance(reward, int | float | dict):
            return reward
    raise ValueError(
        f"The program wrote {text.decode(errors='replace')!r:.80} to ROLLWRIGHT_REWARD_FILE. Write one JSON number, or "
        'an object of named parts such as {"correct": 1}, in at most 64 KiB.'
    )
