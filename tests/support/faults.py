"""Faults at the points where the store touches the disk."""

import errno
import os
from contextlib import contextmanager

import pytest

from unghost import StorageError, disk
from unghost.store.engines.sqlite import SqliteEngine

STEPS = ((disk.File, "write"), (disk.File, "sync"), (SqliteEngine, "commit"), (disk, "publish"))


@contextmanager
def watched(before, after=lambda name: None):
    """Call back around every keyring write, keyring sync, commit and rename."""

    def wrap(name, real):
        def step(*arguments):
            before(name)
            real(*arguments)
            after(name)

        return step

    with pytest.MonkeyPatch.context() as patch:
        for owner, name in STEPS:
            patch.setattr(owner, name, wrap(name, getattr(owner, name)))
        yield


def failing(*names, after=0):
    """Make these steps fail, once `after` of them have passed."""
    passed = []

    def before(name):
        if name in names:
            passed.append(name)
            if len(passed) > after:
                raise (
                    StorageError("The disk is full.")
                    if name == "commit"
                    else OSError(errno.EIO, os.strerror(errno.EIO))
                )

    return watched(before)
