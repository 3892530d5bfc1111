"""What runs in a workspace apart from its shell: the reading and writing of files, and whole programs."""

import asyncio
import errno
import math
import os
import posixpath
import shlex
import socket
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

from rollwright.sandbox.backend import WorkspaceBackend, WorkspaceLost
from rollwright.sandbox.run import KILLED
from rollwright.sandbox.shell import FLOOD_BYTES, CommandResult, kill_all_but, stop_notice, with_notices
from rollwright.utils.kept_output import KeptOutput

MAX_FILE_BYTES = 64 * 2**20
_FILE_SECONDS = 60.0
_QUIET_SECONDS = 0.2
_MAX_DRAIN_ROUNDS = 50
# Their own exit codes are those of `errno`.
_READ = f'[ -e "$1" ] || exit 2; [ ! -d "$1" ] || exit 21; [ -f "$1" ] || exit 22; head -c {MAX_FILE_BYTES + 1} <"$1"'
_WRITE = '[ ! -d "$1" ] || exit 21; [ ! -p "$1" ] || exit 22; mkdir -p "$2" && cat >"$1"'


@dataclass(frozen=True)
class Programs:
    backend: WorkspaceBackend
    earlier: set[int]
    """The processes that go on if a program has to be stopped."""

    async def read(self, path: str | os.PathLike[str]) -> bytes:
        content = await self._on_file(_READ, os.fspath(path), b"")
        if len(content) > MAX_FILE_BYTES:
            raise OSError(errno.EFBIG, f"The file is larger than {MAX_FILE_BYTES >> 20} MiB", os.fspath(path))
        return content

    async def write(self, path: str | os.PathLike[str], content: bytes) -> None:
        await self._on_file(_WRITE, os.fspath(path), content)

    async def run(
        self, argv: Sequence[str], env: Mapping[str, str], seconds: float, max_output: int, admin: bool
    ) -> CommandResult:
        # Through the input, since other users of the machine can read a command's arguments.
        exports = "".join(f"export {name}={shlex.quote(value)}\n" for name, value in env.items())
        script = f"{exports}exec {shlex.join(argv)} </dev/null 2>&1\n".encode(errors="surrogateescape")
        output, notices, timed_out = KeptOutput(max_output), [], False
        try:
            code = await self._communicate(["sh", "-s"], script, output, output, seconds, admin)
        except WorkspaceLost as error:
            code, notices = KILLED, [str(error)]
        if code is None:
            code, timed_out = KILLED, output.total <= FLOOD_BYTES
            notices = [stop_notice(seconds if timed_out else None)]
        return CommandResult(with_notices(output.text(), self.backend.take_notices() + notices), code, timed_out)

    async def _on_file(self, script: str, name: str, given: bytes) -> bytes:
        """The workspace's own programs open the file, so no link can lead out of it."""
        if not name or "\0" in name or len(name) > 4096:
            raise OSError(errno.EINVAL, "This is not a path", name[:80])
        path = posixpath.join(self.backend.workdir, name)
        output, errors = KeptOutput(MAX_FILE_BYTES + 1), KeptOutput(1000)
        argv = ["sh", "-c", script, "sh", path, posixpath.dirname(path)]
        code = await self._communicate(argv, given, output, errors, _FILE_SECONDS)
        if code is None:
            raise OSError(errno.ETIMEDOUT, f"The file did not answer within {_FILE_SECONDS:g} s", name)
        if not errors.data and code in (errno.ENOENT, errno.EISDIR, errno.EINVAL):
            raise OSError(code, "It is not a regular file" if code == errno.EINVAL else os.strerror(code), name)
        if code:
            cause = errors.text().strip().rpartition(": ")[2] or f"exit code {code}"
            raise OSError(f"{name}: {cause}")
        return bytes(output.data)

    async def _communicate(
        self, argv: list[str], given: bytes, output: KeptOutput, errors: KeptOutput, seconds: float, admin: bool = False
    ) -> int | None:
        """Runs a program and gives its exit code, or None if it had to be stopped."""
        child = await self.backend.spawn(argv, admin=admin)
        exited, code = asyncio.ensure_future(child.wait()), None

        async def read(pipe: asyncio.StreamReader, kept: KeptOutput) -> None:
            while chunk := await pipe.read(2**16):
                kept.add(chunk)
                if kept.dropped and kept.total > FLOOD_BYTES:
                    exited.cancel()
                    return

        readers = [asyncio.create_task(read(child.stdout, output)), asyncio.create_task(read(child.stderr, errors))]
        try:
            child.stdin.write(given)
            child.stdin.close()
            await asyncio.wait([exited], timeout=None if seconds == math.inf else seconds)
            if exited.done() and not exited.cancelled():
                code = exited.result()
                await _drain(readers, output)
            return code
        finally:
            for task in (exited, *readers):
                task.cancel()
            child.close()
            if code is None:
                with suppress(WorkspaceLost):
                    await kill_all_but(self.backend, self.earlier)


async def _drain(readers: list[asyncio.Task[None]], output: KeptOutput) -> None:
    """Waits for the rest of what a program wrote. Its children may hold the pipes, so silence counts as an end."""
    for _ in range(_MAX_DRAIN_ROUNDS):
        before = output.total
        _, pending = await asyncio.wait(readers, timeout=_QUIET_SECONDS)
        if not pending or output.total == before:
            return


async def relay(inside: socket.socket, port: int) -> None:
    """Joins a program's connection to a port of this machine's loopback."""

    async def pass_on(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with suppress(OSError):
            while chunk := await reader.read(2**16):
                writer.write(chunk)
                await writer.drain()
        with suppress(OSError):
            writer.write_eof()

    from_inside, to_inside = await asyncio.open_connection(sock=inside)
    try:
        from_outside, to_outside = await asyncio.open_connection("127.0.0.1", port)
        try:
            await asyncio.gather(pass_on(from_inside, to_outside), pass_on(from_outside, to_inside))
        finally:
            to_outside.close()
    except OSError:
        pass  # The program sees its connection close.
    finally:
        to_inside.close()
