"""What goes into a run, and what comes out."""

from dataclasses import dataclass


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
