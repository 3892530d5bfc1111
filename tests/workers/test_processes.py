"""Workers and all that they start end with the driver, and cannot hold it up."""

import os
import queue
import shutil
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from msgspec.structs import replace

from rollwright.workers import heartbeat
from rollwright.workers.jobs import AGENT_WORKER, REWARD_WORKER, Ready, StartRollout
from rollwright.workers.process import WorkerProcess
from rollwright.workers.reaper import ReapedProcess
from rollwright.workers.rpc import Channel, Closed, connect, own_host, unpickle
from rollwright.workers.worker import Died
from workers.rig import PATIENCE, Sampler, job, setup, task, wait_until

linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux lets a process adopt orphans.")


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    return False


@linux_only
@pytest.mark.parametrize(("ending", "code"), [("exit 5", 5), ("exec sleep 300", -signal.SIGKILL)])
def test_orphans_in_their_own_session_end_with_a_reaped_command(tmp_path, ending, code):
    script = f"(setsid sleep 300 & echo $!); while [ ! -e '{tmp_path}/go' ]; do sleep 0.02; done; {ending}"
    with open(tmp_path / "out", "w") as out:
        reaped = ReapedProcess(["/bin/sh", "-c", script], stdout=out)
    orphan = psutil.Process(int(wait_until((tmp_path / "out").read_text)))
    wait_until(lambda: os.getsid(orphan.pid) == orphan.pid)
    assert reaped.poll() is None
    (tmp_path / "go").touch()
    assert (wait_until(reaped.poll) if code > 0 else reaped.kill()) == code
    assert not alive(orphan) and reaped.kill() == code


def test_a_command_that_cannot_start_says_so(tmp_path):
    with open(tmp_path / "err", "w") as err:
        assert wait_until(ReapedProcess([str(tmp_path / "absent")], stderr=err).poll) == 127
    assert "Cannot start" in (tmp_path / "err").read_text()


def test_a_command_ends_if_its_reaper_is_killed():
    reaped = ReapedProcess(["sleep", "300"])
    command = psutil.Process(reaped.pid)
    os.kill(reaped.reaper_pid, signal.SIGKILL)
    assert wait_until(reaped.poll) == -signal.SIGKILL
    wait_until(lambda: not alive(command))


@linux_only
def test_no_descendant_outlives_a_killed_driver_by_ten_seconds(tmp_path):
    if not shutil.which("bwrap"):
        (pytest.fail if os.environ.get("CI") == "true" else pytest.skip)("Needs bubblewrap: apt install bubblewrap")
    here = Path(__file__).parent
    path = os.pathsep.join([str(here.parent), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path, "TMPDIR": str(tmp_path)}
    command = [sys.executable, here / "driver.py"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, env=environment) as driver:
        try:
            assert driver.stdout.readline() == b"running\n"
            (reaper,) = [child for child in psutil.Process(driver.pid).children() if child.children()]
            family = [reaper, *reaper.children(recursive=True)]
        finally:
            driver.kill()
        assert len(family) >= 8
        wait_until(lambda: not any(map(alive, family)), seconds=10)


def test_a_stopped_worker_does_not_block_its_driver_and_is_killed_with_no_culprit(tmp_path):
    inbox = queue.SimpleQueue()
    worker = WorkerProcess(AGENT_WORKER, inbox.put, pickled=True)
    try:
        worker.send(setup(task("patient", lambda policy, example: os.kill(os.getpid(), signal.SIGSTOP), timeout=0.1)))
        assert unpickle(inbox.get(timeout=PATIENCE)) == Ready()
        process = psutil.Process(worker.pid)
        assert sys.platform != "linux" or Path(f"/proc/{worker.pid}/oom_score_adj").read_text() == "1000\n"
        worker.send(StartRollout(7, job("e"), "model"))
        wait_until(lambda: process.status() == psutil.STATUS_STOPPED)
        worker.send(bytes(20_000_000))
        death = inbox.get(timeout=PATIENCE)
        assert isinstance(death, Died) and (death.stuck, death.suspects, death.culprit) == (True, {7}, None)
        assert not alive(process)
    finally:
        worker.kill()


def test_large_messages_from_several_threads_arrive_whole_and_in_order():
    ours, theirs = (Channel(end.detach()) for end in socket.socketpair())
    inbox = queue.SimpleQueue()

    def send(sender):
        for number in range(20):
            ours.send((sender, number, bytes([number]) * 30_000 * number))

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(send, range(4)))
    theirs.listen(inbox.put)
    received = [inbox.get(timeout=PATIENCE) for _ in range(80)]
    for sender in range(4):
        assert [each[1:] for each in received if each[0] == sender] == [(n, bytes([n]) * 30_000 * n) for n in range(20)]
    theirs.close()
    assert isinstance(inbox.get(timeout=PATIENCE), Closed)
    ours.send("Nobody reads this.")


def test_an_empty_host_means_loopback(monkeypatch):
    monkeypatch.setenv("ROLLWRIGHT_HOST", "")
    assert own_host() == "127.0.0.1"


def test_a_sampler_refuses_a_caller_with_the_wrong_key():
    sampler = Sampler()
    with pytest.raises(ConnectionError, match="Cannot reach the sampler"):
        connect(replace(sampler.address, key=b"of another run"))
    connection = connect(sampler.address)
    connection.send("hello")
    assert sampler.next()[1] == "hello" and len(sampler.connections) == 1


@pytest.mark.parametrize(("before", "after", "out_of_memory"), [(0, 0, False), (3, 3, False), (3, 4, True)])
def test_sigkill_is_put_down_to_memory_only_if_the_kernel_counted_a_kill(monkeypatch, before, after, out_of_memory):
    inbox = queue.SimpleQueue()
    monkeypatch.setattr(heartbeat, "oom_kills", lambda: before)
    worker = WorkerProcess(REWARD_WORKER, inbox.put)
    monkeypatch.setattr(heartbeat, "oom_kills", lambda: after)
    os.kill(worker.pid, signal.SIGKILL)
    death = inbox.get(timeout=PATIENCE)
    assert "SIGKILL" in death.cause and ("memory" in death.cause) == death.out_of_memory == out_of_memory


def test_an_old_kill_for_memory_explains_nothing(monkeypatch):
    monkeypatch.setattr(heartbeat, "_OOM_READING_SECONDS", -1)
    monkeypatch.setattr(heartbeat, "oom_kills", lambda: 0)
    kills = heartbeat.OomKills()
    monkeypatch.setattr(heartbeat, "oom_kills", lambda: 1)
    kills.update()
    assert kills.any_recent()
    for _ in range(heartbeat._OOM_READINGS):
        kills.update()
    assert not kills.any_recent()


def test_a_worker_whose_own_imports_hang_is_killed(tmp_path, monkeypatch):
    (tmp_path / "tokenizers.py").write_text("import time\ntime.sleep(300)")
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(heartbeat, "_START_SECONDS", 1.0)
    inbox = queue.SimpleQueue()
    worker = WorkerProcess(AGENT_WORKER, inbox.put)
    try:
        assert inbox.get(timeout=PATIENCE).stuck
    finally:
        worker.kill()


CROWDED_SERVER = """
import asyncio, os, resource, socket, sys
from rollwright.utils.machine import allow_many_open_files

async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (64, int(sys.argv[1])))
    allow_many_open_files()
    print(resource.getrlimit(resource.RLIMIT_NOFILE)[0])
    accepted = asyncio.Queue()
    server = await asyncio.start_server(lambda _, writer: accepted.put_nowait(writer), "127.0.0.1", 0)
    callers = [socket.create_connection(server.sockets[0].getsockname()) for _ in range(50)]
    await accepted.get()
    await asyncio.sleep(0.1)
    print(accepted.qsize() + 1 == len(callers), flush=True)
    asyncio.get_running_loop().call_exception_handler({"message": "Another error", "exception": OSError(5, "")})
    os._exit(0)

asyncio.run(main())
"""


@pytest.mark.parametrize(("hard", "all_accepted"), [(256, True), (64, False), (80, False)])
def test_the_open_files_limit_is_raised_or_else_named_once(hard, all_accepted):
    command = [sys.executable, "-c", CROWDED_SERVER, str(hard)]
    result = subprocess.run(command, capture_output=True, text=True, timeout=PATIENCE, check=True)
    assert result.stdout.split() == [str(hard), str(all_accepted)]
    assert result.stderr.count(f"limit of {hard} open files") == (not all_accepted)
    assert "socket.accept" not in result.stderr and "Another error" in result.stderr
