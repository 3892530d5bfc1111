"""The limits of containers, read from folders laid out as the kernel's cgroup documentation describes."""

import os
from types import SimpleNamespace

import psutil
import pytest

from rollwright.utils import machine

GB = 10**9


@pytest.fixture
def container(tmp_path, monkeypatch):
    """On a host with 64 cores and 100 GB, of which 80 are free."""
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(64)), raising=False)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(total=100 * GB, available=80 * GB))
    monkeypatch.setattr(machine, "_PROC", tmp_path / "proc")

    def lay_out(version, path, files, root="/"):
        if version == 2:
            groups = f"0::{path}\n"
            mounts = f"30 25 0:26 {root} {tmp_path} rw shared:4 - cgroup2 cgroup2 rw,nsdelegate\n"
        else:
            groups = f"5:cpuset:/\n4:memory:{path}\n3:cpu,cpuacct:{path}\n0::/\n"
            mounts = "".join(
                f"31 25 0:27 {root} {tmp_path}/{name} rw - cgroup cgroup rw,{name}\n"
                for name in ("cpuset", "memory", "cpu,cpuacct")
            )
        for name, text in {"proc/self/cgroup": groups, "proc/self/mountinfo": mounts, **files}.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / name).write_text(str(text))

    return lay_out


def quota(folder, microseconds):
    return {f"cpu,cpuacct/{folder}/cpu.cfs_quota_us": microseconds, f"cpu,cpuacct/{folder}/cpu.cfs_period_us": 100000}


@pytest.mark.parametrize(
    ("version", "path", "root", "files", "cpus"),
    [
        (2, "/", "/", {"cpu.max": "400000 100000\n"}, 4),
        (2, "/", "/", {"cpu.max": "max 100000\n"}, 64),
        (2, "/", "/", {"cpu.max": "25000 50000\n"}, 1),
        (2, "/", "/", {"cpu.max": "12800000 100000\n"}, 64),
        (2, "/pod/job", "/", {"pod/cpu.max": "250000 100000\n", "pod/job/cpu.max": "800000 100000\n"}, 2),
        (1, "/slurm/job", "/", quota("slurm", 600000) | quota("slurm/job", -1), 6),
        (1, "/docker/abc", "/docker/abc", quota(".", 300000), 3),
        (1, "/docker/abc/inner", "/docker/abc", quota(".", 800000) | quota("inner", 500000), 5),
    ],
)
def test_cpus_are_the_lowest_quota_or_the_affinity(container, version, path, root, files, cpus):
    container(version, path, files, root)
    assert machine.usable_cpus() == cpus


def test_memory_is_what_the_tightest_ancestor_has_left_with_its_page_cache(container):
    files = {
        "pod/memory.max": 16 * GB,
        "pod/memory.current": 15 * GB,
        "pod/memory.stat": f"anon {12 * GB}\nactive_file {GB}\ninactive_file {2 * GB}\n",
        "pod/job/memory.max": 8 * GB,
        "pod/job/memory.high": "max\n",
        "pod/job/memory.current": GB,
    }
    container(2, "/pod/job", files)
    assert (machine.usable_memory(), machine.available_memory()) == (8 * GB, 4 * GB)


def test_memory_in_cgroup_v1_counts_child_groups(container):
    files = {
        "memory/memory.limit_in_bytes": 9223372036854771712,
        "memory/job/memory.limit_in_bytes": 10 * GB,
        "memory/job/memory.usage_in_bytes": 9 * GB,
        "memory/job/memory.stat": f"inactive_file 0\ntotal_inactive_file {5 * GB}\ntotal_active_file 0\n",
    }
    container(1, "/job/step", files)
    assert (machine.usable_memory(), machine.available_memory()) == (10 * GB, 6 * GB)


def test_without_cgroups_the_host_is_the_limit(container):
    assert (machine.usable_cpus(), machine.usable_memory(), machine.available_memory()) == (64, 100 * GB, 80 * GB)


def test_a_quota_limits_the_threads_of_child_processes(container, monkeypatch):
    monkeypatch.setattr(os, "cpu_count", lambda: 64)
    assert machine.thread_defaults() == {}
    container(2, "/", {"cpu.max": "400000 100000\n"})
    assert machine.thread_defaults() == {"OMP_NUM_THREADS": "4"}


@pytest.mark.parametrize(
    ("version", "files", "kills"),
    [
        (2, {"memory.events": "oom_kill 7\n", "job/memory.events": "max 9\noom 3\noom_kill 2\n"}, 2),
        (1, {"memory/job/memory.oom_control": "oom_kill_disable 0\nunder_oom 0\noom_kill 0\n"}, 0),
        (2, {}, 40),
    ],
)
def test_kills_for_memory_are_those_of_the_nearest_cgroup_or_else_the_machines(container, version, files, kills):
    container(version, "/job", {"proc/vmstat": "pgfault 1\noom_kill 40\n", **files})
    assert machine.oom_kills() == kills
