"""Runs Python that a model wrote, cut off from the network and from the host's files."""

from rollwright.sandbox.bubblewrap import Result, SandboxError, find_bubblewrap
from rollwright.sandbox.run import run_python

__all__ = ["Result", "SandboxError", "find_bubblewrap", "run_python"]
