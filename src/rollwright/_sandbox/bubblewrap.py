"""What the sandbox holds, as arguments of bubblewrap."""

import os
import shutil
import site
import sys
from pathlib import Path

from rollwright._sandbox.records import SandboxError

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
