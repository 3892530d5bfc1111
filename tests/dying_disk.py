"""Simulates a kill: from one change to the file system on, none happens, so no clean-up runs either."""

import os
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest


class Killed(BaseException):
    pass


class _Fuse:
    def __init__(self, changes):
        self.left = changes

    @property
    def blown(self):
        return self.left < 0

    def guard(self, real):
        def guarded(*args, **options):
            self.left -= 1
            if self.blown:
                raise Killed
            return real(*args, **options)

        return guarded


@contextmanager
def killed_after(changes):
    fuse = _Fuse(changes)
    with pytest.MonkeyPatch.context() as patch, suppress(Killed):
        for name in ("mkdir", "rename", "unlink", "rmdir", "fsync"):
            patch.setattr(os, name, fuse.guard(getattr(os, name)))
        write = fuse.guard(Path.write_text)
        patch.setattr(Path, "write_text", lambda path, text: [write(path, part) for part in (text[:1], text)])
        yield fuse
