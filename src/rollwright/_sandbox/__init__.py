"""Runs Python that a model wrote, cut off from the network and from the host's files."""

from rollwright._sandbox.bubblewrap import find_bubblewrap
from rollwright._sandbox.records import Result, SandboxError
from rollwright._sandbox.running import run_python

__all__ = ["Result", "SandboxError", "find_bubblewrap", "run_python"]
