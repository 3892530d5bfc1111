"""Starts one run, and leaves nothing of it behind."""

import json
import os
import select
import signal
import subprocess
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import IO

from rollwright._sandbox import bubblewrap, seccomp
from rollwright._sandbox.records import Limits

START_SECONDS = 30.0
_LAUNCHER = Path(__file__).with_name("launcher.py").read_text(encoding="utf-8")
# A fixed hash seed makes sets print alike each time. Each malloc arena would take 64 MiB of the address space.
_ENVIRONMENT = {"PYTHONUTF8": "1", "PYTHONHASHSEED": "0", "MALLOC_ARENA_MAX": "1"}


@contextmanager
def started(
    code: bytes, limits: Limits, sandboxed: bool
) -> Iterator[tuple[subprocess.Popen[bytes], IO[bytes], IO[bytes]]]:
    """The process, the code's output, and the pipe on which the launcher says that it is ready."""
    with ExitStack() as ours, ExitStack() as theirs:
        (status, status_end), (output, output_end) = _pipe(ours, theirs), _pipe(ours, theirs)
        passed = [status_end, _file(theirs, code), output_end]
        for_launcher = [file.fileno() for file in passed]
        command, user, processes = [], 0, 0
        if sandboxed:
            passed.append(_file(theirs, seccomp.program()))
            command = [bubblewrap.find_bubblewrap(), *bubblewrap.arguments(limits.scratch_bytes)]
            command += ["--seccomp", str(passed[-1].fileno())]
            processes = limits.processes + 1  # bubblewrap's own first process counts, unless it is another user's.
            if bubblewrap.must_change_user():
                user, processes = bubblewrap.NOBODY, limits.processes
                (info, info_end), (hold_end, hold) = _pipe(ours, theirs), _pipe(theirs, ours)
                passed += [info_end, hold_end]
                command += ["--info-fd", str(info_end.fileno()), "--userns-block-fd", str(hold_end.fileno())]
                command += ["--cap-add", "CAP_SETUID", "--cap-add", "CAP_SETGID"]  # Lost with the change of user.
        home = "/tmp" if sandboxed else ours.enter_context(tempfile.TemporaryDirectory(ignore_cleanup_errors=True))
        numbers = (*for_launcher, user, limits.memory_bytes, limits.scratch_bytes, processes)
        process = subprocess.Popen(
            [*command, bubblewrap.INTERPRETER, "-I", "-S", "-c", _LAUNCHER, *map(str, numbers)],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE,
            pass_fds=[file.fileno() for file in passed],
            cwd=home,
            env={**_ENVIRONMENT, "HOME": home, "TMPDIR": home},
            # No terminal to type into, and one process group to kill. bubblewrap's --new-session would split that.
            start_new_session=True,
        )
        ours.enter_context(process)
        ours.callback(kill, process)
        theirs.close()
        if user and (report := _read_report(info)):
            bubblewrap.map_users(json.loads(report)["child-pid"])
            hold.close()
        yield process, output, status


def kill(process: subprocess.Popen[bytes]) -> None:
    """The group holds the sandbox's first process, and the kernel ends all the others with that one."""
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)


def _pipe(reader: ExitStack, writer: ExitStack) -> tuple[IO[bytes], IO[bytes]]:
    read, write = os.pipe()
    return reader.enter_context(open(read, "rb", buffering=0)), writer.enter_context(open(write, "wb", buffering=0))


def _file(owner: ExitStack, content: bytes) -> IO[bytes]:
    file = owner.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
    file.write(content)
    file.seek(0)
    return file


def _read_report(pipe: IO[bytes]) -> bytes:
    """Reads bubblewrap's one JSON object. The pipe stays open after it, in the child that is waiting for us."""
    poller, data = select.poll(), b""
    poller.register(pipe, select.POLLIN)
    while b"}" not in data and poller.poll(START_SECONDS * 1000) and (chunk := pipe.read(4096)):
        data += chunk
    return data if b"}" in data else b""
