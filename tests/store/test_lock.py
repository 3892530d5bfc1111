"""On a file system that has no flock."""

import errno
import fcntl
import os
import subprocess
import sys
from contextlib import contextmanager

import pytest

from rollwright.store import lock
from rollwright.types.errors import SettingsError
from store.folders import attempt, claim

HOLDER = """
import fcntl, socket, sys, time
from pathlib import Path
from rollwright.store import lock

def no_flock(*_):
    raise OSError(38, "Function not implemented")

fcntl.flock, lock._LEASE_SECONDS, lock._HEARTBEAT_SECONDS = no_flock, float(sys.argv[3]), 0.05
if sys.argv[2]:
    socket.gethostname = lambda: sys.argv[2]
held = lock.FolderLock(Path(sys.argv[1]))
held.acquire()
print("held", flush=True)
time.sleep(600)
"""


def take_flock_away(monkeypatch, code):
    def flock(*_):
        raise OSError(code, os.strerror(code))

    monkeypatch.setattr(fcntl, "flock", flock)


@contextmanager
def held_by_another_process(path, host=""):
    command = [sys.executable, "-c", HOLDER, path, host, str(lock._LEASE_SECONDS)]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as holder:
        try:
            assert holder.stdout.readline() == b"held\n"
            yield
        finally:
            holder.kill()


def test_a_live_run_keeps_others_out_and_a_killed_one_does_not(tmp_path, monkeypatch):
    attempt(tmp_path, steps=1)
    with held_by_another_process(tmp_path):
        for code in (None, errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP):  # At first, this mount does have flock.
            if code:
                take_flock_away(monkeypatch, code)
            with pytest.raises(SettingsError, match="still going"):
                claim(tmp_path)
    folder, history = claim(tmp_path)
    folder.close()
    assert history.resume_state.position.step == 1
    assert not list(tmp_path.glob(".rollwright.lease*"))


def test_the_lease_of_a_run_killed_on_another_machine_runs_out(tmp_path, monkeypatch):
    take_flock_away(monkeypatch, errno.ENOLCK)
    monkeypatch.setattr(lock, "_LEASE_SECONDS", 1.0)
    monkeypatch.setattr(lock, "_HEARTBEAT_SECONDS", 0.05)
    with held_by_another_process(tmp_path, host="elsewhere"), pytest.raises(SettingsError, match="still going"):
        claim(tmp_path)
    attempt(tmp_path, steps=1)
    assert not list(tmp_path.glob(".rollwright.lease*"))
