"""Every probe is bounded, and touches only files and servers that the test made."""

import asyncio
import os
import socket
import uuid

import psutil
import pytest

from rollwright.rollout.attempt import Attempt, Clock, current
from rollwright.sandbox import Result, SandboxError, run_python
from rollwright.sandbox.run import CONCURRENCY

pytestmark = pytest.mark.usefixtures("bubblewrap")


def run(code, timeout=20, **options):
    return asyncio.run(run_python(code, timeout=timeout, **options))


def sleeper(marker, leaves_group=True):
    """Starts a child that can be found by `marker`."""
    command = f"[sys.executable, '-c', 'import time; time.sleep(20)', {marker!r}]"
    return f"import subprocess, sys, time\nsubprocess.Popen({command}, start_new_session={leaves_group})\n"


def count(marker):
    return sum(marker in (process.info["cmdline"] or ()) for process in psutil.process_iter(["cmdline"]))


async def until(condition):
    async with asyncio.timeout(10):
        while not condition():
            await asyncio.sleep(0.02)


@pytest.mark.parametrize("unsafe", [False, True])
@pytest.mark.parametrize(
    ("code", "expected"),
    [
        ("import sys; print('é', __name__, repr(sys.stdin.read()))", Result("é __main__ ''\n", "", 0, False)),
        ("exit('no')", Result("", "no\n", 1, False)),
        ("import os; os.write(1, b'\\xff'); os.kill(os.getpid(), 9)", Result("\ufffd", "", 137, False)),
    ],
)
def test_a_program_gives_its_output_and_exit_code(code, expected, unsafe):
    assert run(code, unsafe_no_sandbox=unsafe) == expected


def test_the_standard_library_works_and_installed_packages_are_absent():
    code = """
import decimal, importlib.util, multiprocessing, sqlite3, zlib
if __name__ == "__main__":
    with multiprocessing.Pool(2) as pool:
        print(pool.map(abs, [-1, -2]), importlib.util.find_spec("pip"), importlib.util.find_spec("pytest"))
"""
    assert run(code) == Result("[1, 2] None None\n", "", 0, False)


def test_host_files_and_environment_are_hidden(tmp_path, monkeypatch):
    monkeypatch.setenv("ROLLWRIGHT_TEST_VALUE", "x")
    (tmp_path / "answer").write_text("42")
    code = f"import os; print(os.path.exists({str(tmp_path / 'answer')!r}), os.path.exists({__file__!r}), "
    code += "os.getenv('ROLLWRIGHT_TEST_VALUE'))"
    assert run(code).stdout == "False False None\n"
    assert run(code, unsafe_no_sandbox=True).stdout == "True True None\n"


def test_only_scratch_folders_can_be_written_and_they_are_not_kept():
    code = """
import os
devices = {"/dev/" + name for name in ("null", "zero", "full", "random", "urandom", "tty", "pts")}
mounts = {line.split()[1] for line in open("/proc/self/mounts")} - devices
print(sorted(path for path in mounts if not os.statvfs(path).f_flag & os.ST_RDONLY), os.listdir())
open("left", "w")
"""
    assert run(code).stdout == run(code).stdout == "['/dev/shm', '/tmp'] ['main.py']\n"


def test_a_server_on_the_host_is_out_of_reach():
    with socket.create_server(("127.0.0.1", 0)) as server:
        code = f"import socket; socket.create_connection({server.getsockname()}, timeout=5)"
        assert "ConnectionRefusedError" in run(code).stderr
        assert run(code, unsafe_no_sandbox=True).exit_code == 0


def test_the_code_has_no_capabilities_and_no_way_round_its_limits():
    code = """
import ctypes, os, resource, socket
status = dict(line.split(":", 1) for line in open("/proc/self/status"))
print(*(int(status[key], 16) for key in ("CapEff", "CapPrm", "CapAmb", "NoNewPrivs")), len(os.listdir("/proc/self/fd")))
print(ctypes.CDLL(None).unshare(0x10000000))
for attempt in (
    lambda: resource.setrlimit(resource.RLIMIT_NPROC, (1000, 1000)),
    lambda: os.memfd_create("x"),
    lambda: socket.socket(socket.AF_NETLINK, socket.SOCK_RAW),
):
    try:
        attempt()
    except (OSError, ValueError):
        print("refused")
"""
    assert run(code).stdout == "0 0 0 1 4\n-1\n" + "refused\n" * 3


def test_memory_is_capped():
    code = "bytearray(200 << 20)"
    assert "MemoryError" in run(code, memory_mb=100).stderr
    assert run(code, memory_mb=300).exit_code == 0


def test_processes_are_capped_for_each_run_alone():
    code = """
import os, time
made = 0
for _ in range(12):
    try:
        if os.fork() == 0:
            time.sleep(5)
            os._exit(0)
        made += 1
    except BlockingIOError:
        pass
time.sleep(0.3)
print(made)
"""

    async def both():
        return await asyncio.gather(*(run_python(code, timeout=20, processes=5) for _ in range(2)))

    assert [result.stdout for result in asyncio.run(both())] == ["4\n", "4\n"]


@pytest.mark.parametrize("folder", ["/tmp", "/dev/shm"])
def test_scratch_space_is_capped(folder):
    code = f"for n in range(8):\n    with open(f'{folder}/{{n}}', 'wb') as file: file.write(bytes(1 << 20))"
    assert "No space left" in run(code, scratch_mb=2).stderr


def test_long_output_keeps_its_two_ends():
    assert (
        run("print('first' + 'x' * 10**6 + 'last')", max_output=10).stdout == "first\n[1000000 bytes left out]\nlast\n"
    )


@pytest.mark.parametrize("unsafe", [False, True])
@pytest.mark.parametrize("ending", ["", "import os; os.close(1); os.close(2); time.sleep(20)"])
def test_no_child_outlives_a_run_that_ends_or_times_out(ending, unsafe):
    marker = uuid.uuid4().hex
    code = sleeper(marker, leaves_group=not unsafe) + ending
    result = run(code, timeout=0.5 if ending else 15, unsafe_no_sandbox=unsafe)
    assert (result.timed_out, result.exit_code) == ((True, 137) if ending else (False, 0))
    asyncio.run(until(lambda: not count(marker)))


def test_runs_wait_for_a_slot_and_cancelling_kills_them():
    marker = uuid.uuid4().hex

    async def main():
        code = sleeper(marker) + "time.sleep(20)"
        runs = [asyncio.create_task(run_python(code, timeout=30)) for _ in range(CONCURRENCY)]
        waiting = asyncio.create_task(run_python("print(1)", timeout=20))
        await until(lambda: count(marker) == CONCURRENCY)
        await asyncio.sleep(0.2)
        assert not waiting.done()
        for each in runs:
            each.cancel()
        await until(lambda: not count(marker))
        assert (await waiting).stdout == "1\n"

    asyncio.run(main())


def test_the_wait_behind_other_episodes_does_not_use_up_a_timeout():
    class Stepped(Attempt):
        time = 0

        def now(self):
            return self.time

    async def main():
        slow = "import time; time.sleep(20)"
        others = [asyncio.create_task(run_python(slow, timeout=30)) for _ in range(CONCURRENCY)]
        current.set(attempt := Stepped())
        clock = Clock(attempt, 100, lambda: None)
        marker = uuid.uuid4().hex
        own = asyncio.create_task(run_python(sleeper(marker) + "time.sleep(20)", timeout=30))
        await asyncio.sleep(0)
        attempt.time += 50
        for each in others:
            each.cancel()
        await until(lambda: count(marker))
        attempt.time += 7
        own.cancel()
        return clock.left

    assert asyncio.run(main()) == 93


def test_a_run_leaves_no_file_open():
    before = len(os.listdir("/proc/self/fd"))
    run("")
    assert len(os.listdir("/proc/self/fd")) <= before


def test_without_bubblewrap_nothing_runs_unless_the_user_opts_out(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", str(tmp_path))
    code = f"open({str(tmp_path / 'ran')!r}, 'w')"
    with pytest.raises(SandboxError, match=r"install bubblewrap.*unsafe_no_sandbox=True"):
        run(code)
    assert not (tmp_path / "ran").exists()
    run(code, unsafe_no_sandbox=True)
    assert (tmp_path / "ran").exists()


def test_a_broken_sandbox_is_told_from_code_that_fails_alike(request):
    assert run("exit('bwrap: No permissions to create a new namespace')").exit_code == 1
    request.getfixturevalue("broken_bubblewrap")
    with pytest.raises(SandboxError, match="No permissions"):
        run("")
