"""The limit on open files. Every connection counts, and a few hundred episodes pass the usual 256 or 1,024."""

import errno
import logging
import resource
from contextlib import suppress
from functools import cache

# Not the hard limit, which may be a billion: some programs close every possible descriptor when they start.
# The second is for macOS, which refuses more than its own maximum whatever the hard limit says.
_WANTED = (65536, 10240)

_log = logging.getLogger("rollwright")


def allow_many_open_files() -> None:
    """Raises the soft limit, which child processes inherit. If it is still reached, the process says so once."""
    logging.getLogger("asyncio").addFilter(_keep_record)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in _WANTED:
        limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
        if soft == resource.RLIM_INFINITY or soft >= limit:
            return
        with suppress(ValueError, OSError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (limit, hard))
            return


def report_if_out_of_files(error: BaseException | None) -> bool:
    """Whether that is what the error means."""
    if not isinstance(error, OSError) or error.errno not in (errno.EMFILE, errno.ENFILE):
        return False
    _report(error.errno)
    return True


@cache
def _report(code: int) -> None:
    if code == errno.ENFILE:
        cause = "This machine has reached its limit on open files. Raise `fs.file-max`"
    else:
        limit, _ = resource.getrlimit(resource.RLIMIT_NOFILE)
        cause = f"A process of this run has reached its limit of {limit} open files. Raise it with `ulimit -n`"
    _log.warning("%s, or play fewer episodes at once in each worker. Until then, connections wait or fail.", cause)


def _keep_record(record: logging.LogRecord) -> bool:
    """asyncio logs a traceback for each connection that it cannot accept, hundreds of times a second."""
    return not (record.exc_info and report_if_out_of_files(record.exc_info[1]))
