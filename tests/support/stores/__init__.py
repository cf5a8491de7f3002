"""Real stores for the tests and the residue table.

Each module has `start(folder)`, a context manager that makes the store under that folder, starts
its servers on loopback, yields a `Store`, and stops them.
"""

import atexit
import os
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pytest


@dataclass
class Store:
    url: str
    version: str  # Such as "Redis 7.0.15, with a replica".
    # How many of these canaries can still be got from any node, by text or by vector. Each is a pair of its
    # text and the value that the back end's `canary` made of it. This uses nothing from unghost.
    count_left: Callable[[list[tuple[str, Any]]], int]
    handles: Any = None  # Whatever else this store's own tests need.


_made = {}


def copy_of(make, target, *settings):
    """Put at `target` what `make(folder, *settings)` makes. A store's client is slow, so it runs once a process."""
    if (make, settings) not in _made:
        folder = Path(tempfile.mkdtemp(prefix="unghost-store-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
        make(folder, *settings)
        _made[make, settings] = folder
    return shutil.copytree(_made[make, settings], target, copy_function=shutil.copy)


def missing(what):
    """A missing server is a skip for users, and a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
