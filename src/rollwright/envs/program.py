"""A command-line program as an agent."""

import asyncio
import errno
import json
import math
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
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from rollwright import Policy, SettingsError
from rollwright.types.errors import ToolUnavailable
from rollwright.utils.redaction import Secrets, harmless_environment

if TYPE_CHECKING:
    from rollwright.sandbox.workspace import Workspace

# Linux refuses to start a program if one variable passes 128 KiB.
_MAX_VARIABLE_BYTES = 100_000
_KEPT_OUTPUT_BYTES = 8192
# An agent framework in Python takes about half of this, and it starts programs of its own.
_MEMORY_BYTES = 512 * 2**20
_INSTRUCTION = "{instruction}"
_EXAMPLE_IN_WORKSPACE = "/tmp/rollwright-example.json"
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

    The program's environment has `OPENAI_BASE_URL`, `OPENAI_API_KEY`, their like for Anthropic, `ROLLWRIGHT_SEED`, and
    the example as JSON in the file `ROLLWRIGHT_EXAMPLE_FILE` and, if it is at most 100 kB, in `ROLLWRIGHT_EXAMPLE`. To
    give a reward, the program writes a JSON number or object to the file `ROLLWRIGHT_REWARD_FILE`. Without one, an exit
    code other than 0 fails the episode.

    As the agent of `harbor`, it runs inside the workspace, with the task's text in place of `{instruction}` in `argv`.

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
    return ProgramAgent(words, None if cwd is None else os.path.abspath(cwd), dict(env), Secrets.of_command(words, env))


class ProgramFailed(subprocess.CalledProcessError):
    def __str__(self) -> str:
        return f"{super().__str__()} Its stderr ends:\n{self.stderr}" if self.stderr else super().__str__()


@dataclass(frozen=True)
class ProgramAgent:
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
                policy._log.write_file(folder / "stdout")
                policy._log.write_file(folder / "stderr")
            if not code:
                return _read_reward(folder / "reward.json")
            failure = ProgramFailed(code, self.argv[0], stderr=self.secrets.hide(_tail(folder / "stderr")))
            # A reward stands even so, or the model could escape a low one by making the program crash.
            with suppress(ValueError):
                if (reward := _read_reward(folder / "reward.json")) is not None:
                    policy.notes["exit"] = str(failure)
                    return reward
            raise failure

    def memory_bytes(self, example: dict[str, Any]) -> int:
        """What one episode may need."""
        return _MEMORY_BYTES

    async def run_in(self, workspace: "Workspace", policy: Policy, example: dict[str, Any], instruction: str) -> None:
        """Runs the program in a workspace, until it ends or this is cancelled. It gives no reward there."""
        argv = [word.replace(_INSTRUCTION, instruction.replace("\0", "")) for word in self.argv]
        if max(len(word.encode(errors="replace")) for word in argv) > _MAX_VARIABLE_BYTES:
            raise SettingsError(
                f"With {_INSTRUCTION}, an argument of the command passes {_MAX_VARIABLE_BYTES:,} bytes. Have the "
                "program read `messages` in the file ROLLWRIGHT_EXAMPLE_FILE."
            )
        text = json.dumps(example, default=str)
        with policy._recorder.lifetime.paused():
            await workspace.write(_EXAMPLE_IN_WORKSPACE, text)
            await workspace.forward(urlsplit(policy.base_url).port or 80)
        variables = _with_episode(self.env, policy, text, _EXAMPLE_IN_WORKSPACE)
        result = await workspace.run_program(argv, env=variables, timeout=math.inf)
        policy.notes["stdout"] = output = _end_of(result.output.encode(errors="replace"))
        policy._log.write(result.output)
        if not result.exit_code:
            return
        failure = ProgramFailed(result.exit_code, self.argv[0], stderr=self.secrets.hide(output))
        if policy._recorder.turns():  # Its work is graded, or a crash would hide what the model did.
            policy.notes["exit"] = f"{self.argv[0]} ended with the exit code {result.exit_code}."
        elif result.exit_code in (126, 127):
            raise ToolUnavailable(f"{failure}\nThe program must be in the task's image, or in `mounts`.")
        else:
            raise failure

    def _environment(self, policy: Policy, example: dict[str, Any], folder: Path) -> dict[str, str]:
        text = json.dumps(example, default=str)
        (folder / "example.json").write_text(text)
        variables = _with_episode(harmless_environment() | self.env, policy, text, str(folder / "example.json"))
        return variables | {"ROLLWRIGHT_REWARD_FILE": str(folder / "reward.json")}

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


def _with_episode(given: dict[str, str], policy: Policy, example: str, example_file: str) -> dict[str, str]:
    variables = dict(given)
    # The program must reach the policy's endpoint without a proxy.
    exempt = variables.get("no_proxy") or variables.get("NO_PROXY")
    direct = f"{exempt},127.0.0.1" if exempt else "127.0.0.1"
    variables["no_proxy"] = variables["NO_PROXY"] = "*" if direct.startswith("*,") else direct
    variables |= {
        "OPENAI_BASE_URL": policy.base_url,
        "OPENAI_API_BASE": policy.base_url,  # The older name
        "OPENAI_API_KEY": policy.api_key,
        "ROLLWRIGHT_SEED": str(policy.info.seed),
        "ROLLWRIGHT_EXAMPLE": example,
        "ROLLWRIGHT_EXAMPLE_FILE": example_file,
    }
    # A program that is given a key of its own asks Anthropic's models, as a judge may. Its client adds /v1 itself.
    if not variables.keys() & {"ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "ANTHROPIC_BASE_URL"}:
        variables |= {"ANTHROPIC_BASE_URL": policy.base_url.removesuffix("/v1"), "ANTHROPIC_API_KEY": policy.api_key}
    if len(example) > _MAX_VARIABLE_BYTES:
        del variables["ROLLWRIGHT_EXAMPLE"]
    return variables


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
        file.seek(max(0, path.stat().st_size - _KEPT_OUTPUT_BYTES - 1))
        return _end_of(file.read(_KEPT_OUTPUT_BYTES + 1))
    return ""


def _end_of(output: bytes) -> str:
    text = output[-_KEPT_OUTPUT_BYTES:].decode(errors="replace")
    # The cut may fall inside a key, whose rest could not be recognised and hidden.
    return re.sub(r"\A\S{1,512}(?=\s)", "", text) if len(output) > _KEPT_OUTPUT_BYTES else text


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
