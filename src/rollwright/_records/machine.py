"""What this process may use of the machine."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def usable_memory() -> int:
    """In bytes: the machine's memory, or the lowest limit of this process's control groups."""
    limits = [os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")]
    for file in _memory_limit_files():
        with suppress(OSError, ValueError):  # It is absent, or says "max".
            limits.append(int(file.read_text()))
    return min(limits)


def default_memory_limit() -> int:
    """For one worker that runs the user's code, with all that it starts."""
    return usable_memory() // 2


def _memory_limit_files() -> Iterator[Path]:
    with suppress(OSError):
        for line in Path("/proc/self/cgroup").read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            group = Path(path.lstrip("/"))
            for level in (group, *group.parents):
                if not controllers:
                    yield Path("/sys/fs/cgroup", level, "memory.max")
                elif "memory" in controllers.split(","):
                    yield Path("/sys/fs/cgroup/memory", level, "memory.limit_in_bytes")
