"""What the sandbox holds and allows: its limits, bubblewrap's arguments and a system-call filter."""

import errno
import os
import platform
import shutil
import site
import socket
import struct
import sys
from dataclasses import dataclass
from pathlib import Path

# What goes into a run, and what comes out.


class SandboxError(RuntimeError):
    """The sandbox is missing or broken. This says nothing about the code, which never ran."""


@dataclass(frozen=True)
class Result:
    stdout: str
    stderr: str
    exit_code: int
    """Never 0 after a timeout. Death by a signal is 128 plus its number."""
    timed_out: bool


@dataclass(frozen=True)
class Limits:
    seconds: float
    memory_bytes: int
    processes: int
    scratch_bytes: int
    output_bytes: int


# What the sandbox holds, as arguments of bubblewrap.


NOBODY = 65534
# A virtual environment's own interpreter would bring the user's packages with it.
INTERPRETER = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
# Not all of /usr: containers keep their application, and so its answers, in /usr/src.
_SYSTEM_LIBRARIES = ("/usr/lib", "/usr/lib64", "/usr/local/lib", "/lib", "/lib64", "/etc/ld.so.cache")


def find_bubblewrap() -> str:
    if path := shutil.which("bwrap"):
        return path
    raise SandboxError(
        "Code that a model wrote runs in a sandbox, which needs Linux and bubblewrap, and `bwrap` is not on the PATH. "
        "Install it (apt install bubblewrap), or pass unsafe_no_sandbox=True to give that code your files and network."
    )


def arguments(scratch_bytes: int) -> list[str]:
    words = ["--unshare-all", "--unshare-user", "--die-with-parent", "--cap-drop", "ALL", "--hostname", "sandbox"]
    words += ["--proc", "/proc", "--dev", "/dev"]
    for folder in ("/tmp", "/dev/shm"):  # First, since the interpreter may live in one of them.
        words += ["--perms", "1777", "--size", str(scratch_bytes), "--tmpfs", folder]
    # Only these parts of the interpreter's prefix, which can be a home folder.
    prefixes = sorted({sys.base_prefix, os.path.realpath(sys.base_prefix), os.path.realpath(sys.base_exec_prefix)})
    libraries = [os.path.join(prefix, name) for prefix in prefixes for name in ("lib", sys.platlibdir)]
    for path in dict.fromkeys([*_SYSTEM_LIBRARIES, *libraries, INTERPRETER]):
        if os.path.exists(path):  # Without --dir, bubblewrap would make the parents for their owner alone.
            words += ["--dir", os.path.dirname(path), "--ro-bind", path, path]
    for folder in site.getsitepackages(prefixes):
        if os.path.isdir(folder) and not os.path.islink(folder):
            words += ["--tmpfs", folder, "--remount-ro", folder]
    for folder in ("/proc", "/dev", "/"):
        words += ["--remount-ro", folder]
    return [*words, "--chdir", "/tmp"]


def must_change_user() -> bool:
    """Root is exempt from the limit on processes, so its sandboxes run as nobody, if there is such a user."""
    if os.getuid() != 0:
        return False
    ranges = (map(int, line.split()) for line in Path("/proc/self/uid_map").read_text().splitlines())
    return any(first <= NOBODY < first + count for first, _, count in ranges)


def map_users(pid: int) -> None:
    """Root builds the sandbox, as nobody could not reach an interpreter in root's home. The launcher then changes."""
    for name, own in (("uid_map", 0), ("gid_map", os.getgid())):
        Path(f"/proc/{pid}/{name}").write_text("".join(f"{id_} {id_} 1\n" for id_ in {own, NOBODY}))


# A system-call filter for what namespaces and resource limits leave open.


_MACHINES = {"x86_64": (0, 0xC000003E), "aarch64": (1, 0xC00000B7)}
"""The column in the tables below, and the kernel's AUDIT_ARCH value."""
_SOCKET, _CLONE, _UNSHARE = (41, 198), (56, 220), (272, 97)
_ABSENT = {
    # Memory that counts against no limit.
    "memfd_create": (319, 279),
    "memfd_secret": (447, 447),
    "shmget": (29, 194),
    "semget": (64, 190),
    "msgget": (68, 186),
    # The user's keys, which no namespace hides.
    "add_key": (248, 217),
    "request_key": (249, 218),
    "keyctl": (250, 219),
    # Control of bubblewrap's own process, which has no limits.
    "ptrace": (101, 117),
    "process_vm_writev": (311, 271),
    "pidfd_getfd": (438, 438),
    # A filter cannot read their arguments. The C library falls back on clone.
    "clone3": (435, 435),
    "io_uring_setup": (425, 425),
}
_LOAD, _IF_EQUAL, _IF_AT_LEAST, _IF_ANY_BIT, _RETURN = 0x20, 0x15, 0x35, 0x45, 0x06
_NUMBER, _ARCHITECTURE, _FIRST_ARGUMENT = 0, 4, 16
_X32_CALLS, _CLONE_NEWUSER = 0x40000000, 0x10000000


def program() -> bytes:
    """Classic BPF, as bubblewrap's --seccomp reads it."""
    if platform.machine() not in _MACHINES:
        raise SandboxError(f"The sandbox runs on {' and '.join(_MACHINES)}, and this machine is {platform.machine()}.")
    column, architecture = _MACHINES[platform.machine()]
    allow = _step(_RETURN, 0x7FFF0000)
    absent, refuse = (_step(_RETURN, 0x50000 | code) for code in (errno.ENOSYS, errno.EPERM))
    argument = _step(_LOAD, _FIRST_ARGUMENT)

    steps = [_step(_LOAD, _ARCHITECTURE), _step(_IF_EQUAL, architecture, skip_if_so=1), absent]
    steps += [_step(_LOAD, _NUMBER), *_when(_IF_AT_LEAST, _X32_CALLS, absent)]
    for numbers in _ABSENT.values():
        steps += _when(_IF_EQUAL, numbers[column], absent)
    # In a user namespace of its own, code could mount a scratch folder of any size.
    for numbers in (_CLONE, _UNSHARE):
        steps += _when(_IF_EQUAL, numbers[column], argument, *_when(_IF_ANY_BIT, _CLONE_NEWUSER, refuse), allow)
    # Some other families, such as a virtual machine's line to its host, ignore network namespaces.
    families = (socket.AF_UNIX, socket.AF_INET, socket.AF_INET6)
    known = [step for family in families for step in _when(_IF_EQUAL, family, allow)]
    steps += _when(_IF_EQUAL, _SOCKET[column], argument, *known, refuse)
    return b"".join([*steps, allow])


def _when(test: int, value: int, *body: bytes) -> list[bytes]:
    return [_step(test, value, skip_if_not=len(body)), *body]


def _step(operation: int, value: int, skip_if_so: int = 0, skip_if_not: int = 0) -> bytes:
    return struct.pack("=HBBI", operation, skip_if_so, skip_if_not, value)
