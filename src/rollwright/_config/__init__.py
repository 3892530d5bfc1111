"""Validated settings, and the files that they name."""
