"""A system-call filter for what namespaces and resource limits leave open."""

import errno
import platform
import socket
import struct

from rollwright._sandbox.records import SandboxError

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
