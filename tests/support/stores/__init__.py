"""Real stores for the tests and the residue table.

Each module has `start(folder)`, a context manager that makes the store under that folder, starts
its servers on loopback, yields a `Store`, and stops them.
"""

import os
from collections.abc import Callable
from dataclasses import dataclass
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


def missing(what):
    """A missing server is a skip for users, and a failure in CI."""
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")
