"""The first program in the sandbox. It gives up root, sets the limits, and becomes the code.

It is passed to the interpreter as text, so it can import nothing of ours.
"""

import os
import resource
import sys


def main(status: int, code: int, output: int, user: int, memory: int, scratch: int, processes: int) -> None:
    """`user` and `processes` are 0 where they do not apply. Nothing but "ready" on `status` means a good start.

    `code` and `output` are not the standard streams, because bubblewrap's own process keeps those open, and a program
    of the same user could reach them there through /proc.
    """
    if user:
        os.setgroups([])
        os.setresgid(user, user, user)
        os.setresuid(user, user, user)
    if not os.access(os.__file__, os.R_OK):
        sys.exit(f"User {os.getuid()} cannot read {os.__file__}. Make Python's files readable by everyone.")
    if processes:
        limit_processes(processes)
    with open(code, "rb") as source, open("main.py", "wb") as file:
        file.write(source.read())
    os.dup2(output, 1)
    os.closerange(3, status)
    os.closerange(status + 1, max(map(int, os.listdir("/dev/fd"))) + 1)
    limit(resource.RLIMIT_CORE, 0)
    limit(resource.RLIMIT_NOFILE, 256)
    limit(resource.RLIMIT_FSIZE, scratch)
    if sys.platform == "linux":
        limit(resource.RLIMIT_AS, memory)
    os.set_inheritable(status, False)
    os.write(status, b"ready")
    try:
        os.execv(sys.executable, [sys.executable, "-B", "-s", "-u", "main.py"])
    finally:
        os.write(status, b", but no")


def limit(kind: int, value: int) -> None:
    ceiling = resource.getrlimit(kind)[1]
    value = value if ceiling == resource.RLIM_INFINITY else min(value, ceiling)
    resource.setrlimit(kind, (value, value))


def limit_processes(count: int) -> None:
    """Tries the limit first, because the kernel exempts root from it and some emulated kernels ignore it."""
    resource.setrlimit(resource.RLIMIT_NPROC, (0, resource.getrlimit(resource.RLIMIT_NPROC)[1]))
    try:
        if os.fork() == 0:
            os._exit(0)
    except BlockingIOError:
        limit(resource.RLIMIT_NPROC, count)
    else:
        sys.exit("This system does not enforce the limit on processes. Run as a user other than root.")


if __name__ == "__main__":
    main(*map(int, sys.argv[1:]))
