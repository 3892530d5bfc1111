"""A workspace's shell: one process that runs command after command, and is replaced, with its state, if it must end."""

import asyncio
import re
import secrets
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import NamedTuple

from rollwright.sandbox.backend import Child, WorkspaceBackend, WorkspaceLost
from rollwright.sandbox.bubblewrap import SandboxError
from rollwright.sandbox.run import KILLED
from rollwright.utils.kept_output import KeptOutput

FLOOD_BYTES = 64 * 2**20
"""A command that prints more is stopped."""
_MAX_STATE_BYTES = 4 * 2**20
_CONTROL_SECONDS = 30.0
_START_SECONDS = 60.0
_DRAIN_SECONDS = 0.2

_START = "command -v bash >/dev/null && exec bash --noprofile --norc; exec sh"
# Commands write both streams to our stdout. 8 is a copy of it that they cannot redirect, and 9 takes the reports.
_SET_UP = 'exec 9>&2 2>&1 8>&1; [ -z "$BASH_VERSION" ] || shopt -s expand_aliases\n'
# Builtins alone, so that it works at the cap on processes.
_REPORT = """{{
\\command printf '%s\\n' "$?" "$$" >&9
\\command set +e
case $- in
*f*) \\command set +f; \\command printf '%s ' /proc/[0-9]*; \\command set -f ;;
*) \\command printf '%s ' /proc/[0-9]* ;;
esac >&9
\\command printf '\\n%s\\n' "${{PWD-}}" >&9
\\command printf '\\0umask ' >&9; \\command umask >&9
if [ -n "${{BASH_VERSION-}}" ]; then \\shopt -p; \\declare -p; \\declare -f; \\alias -p; else \\set; \\export -p; fi >&9
\\command printf '%s%s' {first} {second} >&8
\\command printf '%s%s' {first} {second} >&9
}} 2>/dev/null
"""
# A variable that was unset must not come back with a new shell's environment.
_UNSET_ALL = b"""[ -z "$BASH_VERSION" ] || for _name in $(compgen -e); do
case $_name in PWD | SHLVL) ;; *) unset "$_name" ;; esac; done; unset _name
"""
_LIST_PROCESSES = 'for file in /proc/[0-9]*/stat; do read -r line <"$file" && printf "%s\\n" "$line"; done 2>/dev/null'
_STAT = re.compile(r"^(\d+) \(.*\) \S (\d+) ", re.MULTILINE)
# Bash keeps these itself.
_OWN_VARIABLES = re.compile(
    rb"^declare -\S+ (BASH\w*|COMP_\w+|DIRSTACK|EPOCH\w+|FUNCNAME|GROUPS|LINENO|PIPESTATUS|PWD|S?RANDOM|SHLVL)(=.*)?\n",
    re.MULTILINE,
)


@dataclass(frozen=True)
class CommandResult:
    output: str
    """Standard output and standard error, as they came. The middle of a long one is left out."""
    exit_code: int
    """Never 0 after a timeout. Death by a signal is 128 plus its number."""
    timed_out: bool = False


class ShellState(NamedTuple):
    folder: bytes = b"."
    variables: bytes = b""
    """A script that sets them, and the functions and aliases."""


async def control(backend: WorkspaceBackend, script: str) -> str:
    try:
        async with asyncio.timeout(_CONTROL_SECONDS):
            return await backend.control(script)
    except TimeoutError:
        raise WorkspaceLost("The workspace no longer answers.") from None


async def kill_all_but(backend: WorkspaceBackend, kept: set[int]) -> None:
    """Spares these processes and their descendants. All are stopped meanwhile, so that none can outrun it."""
    listing = await control(backend, f"kill -STOP -1 2>/dev/null; {_LIST_PROCESSES}")
    parents = {int(pid): int(parent) for pid, parent in _STAT.findall(listing)}
    spared = kept - {1}
    while children := {pid for pid, parent in parents.items() if parent in spared} - spared:
        spared |= children
    doomed = " ".join(map(str, parents.keys() - spared - {1}))
    await control(backend, f"{{ kill -KILL {doomed}; kill -CONT -1; }} 2>/dev/null")


class _Stream:
    """Reads a pipe of the shell for as long as anything holds it, and notices the mark that ends a command."""

    def __init__(self, pipe: asyncio.StreamReader, take: Callable[[bytes], None], changed: asyncio.Event) -> None:
        self.marked = False
        self.count = 0
        """Bytes since the latest command began."""
        self._pipe, self._take, self._changed = pipe, take, changed
        self._mark = self._held = b""
        self._wanted = asyncio.Event()
        self.reading = asyncio.create_task(self._read())

    def expect(self, mark: bytes) -> None:
        self._mark, self.marked, self.count = mark, False, 0
        self._wanted.set()

    def flush(self) -> None:
        self._take(self._held)
        self._mark = self._held = b""

    async def _read(self) -> None:
        while chunk := await self._pipe.read(2**16):
            self.count += len(chunk)
            data = self._held + chunk
            if self._mark and self._mark in data:
                data = data.replace(self._mark, b"")
                self._mark, self.marked = b"", True
            certain = max(0, len(data) - len(self._mark))  # The rest may be the start of the mark.
            self._take(data[:certain])
            self._held = data[certain:]
            self._changed.set()
            if self.count > FLOOD_BYTES:  # Whatever writes is blocked until the next command.
                self._wanted.clear()
                await self._wanted.wait()


class Shell:
    """Its methods are called one at a time."""

    def __init__(self, backend: WorkspaceBackend, max_output: int) -> None:
        self.state = ShellState()
        """What the latest finished command left, for a new shell to take over."""
        self.processes: set[int] = set()
        """Those that there were when the latest command ended."""
        self.pid = 0
        self._backend, self._max_output = backend, max_output
        self._output = KeptOutput(max_output)
        self._report = bytearray()
        self._changed = asyncio.Event()
        self._child: Child | None = None
        self._tasks: set[asyncio.Task[None]] = set()

    async def start(self) -> None:
        """Raises `WorkspaceLost`."""
        child = self._child = await self._backend.spawn(["sh", "-c", _START])
        self._exit = asyncio.ensure_future(child.wait())
        self._exit.add_done_callback(lambda _: self._changed.set())
        self._stdout = _Stream(child.stdout, lambda data: self._output.add(data), self._changed)
        self._stderr = _Stream(child.stderr, self._add_to_report, self._changed)
        closing = asyncio.create_task(_close_when_unused(child, self._exit, self._stdout, self._stderr))
        self._tasks.add(closing)
        closing.add_done_callback(self._tasks.discard)
        child.stdin.write(_SET_UP.encode())
        await self.restore(self.state)

    async def restore(self, state: ShellState) -> None:
        self.state = ShellState()  # A state that breaks a shell is not tried twice.
        script = b"cd " + _quoted(state.folder) + b"\n" + (_UNSET_ALL + state.variables if state.variables else b"")
        restore = b"command eval " + _quoted(script) + b" >/dev/null 2>&1"
        if await self._execute(restore, _START_SECONDS) is None:
            self._child = None
            cause = self._report.decode(errors="replace")[-500:].strip()
            raise WorkspaceLost(f"The workspace's shell did not start. {cause}".strip())

    async def run(self, command: bytes, seconds: float) -> CommandResult:
        notices, timed_out = [], False
        try:
            if not self._child or self._exit.done():
                await self.start()
            code = await self._execute(command, seconds)
            if code is None and self._exit.done():
                code = self._exit.result()
                await self._retire()
            elif code is None:
                code, timed_out = KILLED, self._stdout.count <= FLOOD_BYTES
                notices.append(stop_notice(seconds if timed_out else None))
                await self._interrupt()
        except asyncio.CancelledError:
            with suppress(WorkspaceLost, SandboxError):
                await self._interrupt()
            self._output = KeptOutput(self._max_output)
            raise
        except WorkspaceLost as error:
            code = KILLED
            notices.append(str(error))
        output, self._output = self._output.text(), KeptOutput(self._max_output)
        return CommandResult(with_notices(output, self._backend.take_notices() + notices), code, timed_out)

    def close(self) -> None:
        for task in self._tasks:
            task.cancel()

    async def _execute(self, command: bytes, seconds: float) -> int | None:
        """Its exit code. None if the shell has ended, or if the command has run or printed too much."""
        assert self._child
        first, second = secrets.token_hex(8), secrets.token_hex(8)  # Apart, so that `set -v` does not print the mark.
        self._report.clear()
        for stream in (self._stdout, self._stderr):
            stream.expect(f"{first}{second}".encode())
        # `command` keeps a syntax error from ending a POSIX shell. The braces make it read all before it runs any.
        # Bash misreads the first line after an unclosed quote, so that line is empty.
        line = b"\n{ \\command eval " + _quoted(command) + b" </dev/null 8>&- 9>&-\n"
        self._child.stdin.write(line + _REPORT.format(first=first, second=second).encode() + b"}\n")
        with suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while not (self._stdout.marked and self._stderr.marked):
                    if self._exit.done() or self._stdout.count > FLOOD_BYTES:
                        return None
                    self._changed.clear()
                    await self._changed.wait()
                return self._read_report()
        return None

    def _add_to_report(self, data: bytes) -> None:
        if len(self._report) <= _MAX_STATE_BYTES:
            self._report += data

    def _read_report(self) -> int:
        head, _, state = bytes(self._report).partition(b"\0")
        found = re.search(rb"(\d+)\n(\d+)\n(.*?)\n(.*)\n", head, re.DOTALL)
        if not found:
            raise WorkspaceLost("A command has broken the workspace's shell.")
        self.pid = int(found[2])
        self.processes = {int(pid) for pid in re.findall(rb"/proc/(\d+)", found[3])} | {self.pid}
        fits = len(self._report) <= _MAX_STATE_BYTES
        self.state = ShellState(found[4], _OWN_VARIABLES.sub(b"", state) if fits else self.state.variables)
        return int(found[1])

    async def _interrupt(self) -> None:
        """Ends the shell, which may itself be what loops, and what its latest command started. Earlier jobs go on."""
        if self._child:
            try:
                await kill_all_but(self._backend, self.processes - {self.pid})
            finally:
                await self._retire()

    async def _retire(self) -> None:
        self._child = None
        self._stdout.expect(b"")  # After a flood, it has stopped reading.
        await asyncio.wait([self._stdout.reading], timeout=_DRAIN_SECONDS)  # A background job may hold the pipe.
        self._stdout.flush()


async def _close_when_unused(child: Child, exited: asyncio.Future[int], stdout: _Stream, stderr: _Stream) -> None:
    """The background jobs of a shell that has ended still write to its output, and would die if that were closed."""
    try:
        with suppress(WorkspaceLost, SandboxError):
            await asyncio.shield(exited)
        await stdout.reading
    finally:
        for waiting in (exited, stdout.reading, stderr.reading):
            waiting.cancel()
        child.close()


def stop_notice(seconds: float | None) -> str:
    why = f"for printing over {FLOOD_BYTES >> 20} MiB" if seconds is None else f"after {seconds:g} s"
    return f"The command was stopped {why}."


def with_notices(output: str, notices: list[str]) -> str:
    if notices and output and not output.endswith("\n"):
        output += "\n"
    return output + "".join(f"[{notice}]\n" for notice in notices)


def _quoted(text: bytes) -> bytes:
    return shlex.quote(text.decode("latin-1")).encode("latin-1")
