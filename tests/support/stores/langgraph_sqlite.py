"""A real SqliteStore with a vector index, held open as an application would, with secure_delete off."""

import hashlib
import json
import random
import sqlite3
import struct
import subprocess
from contextlib import closing, contextmanager
from importlib.metadata import version
from pathlib import Path

import pytest

from support.stores import Store

DIMENSIONS = 16


def embed(texts):
    generators = [random.Random(hashlib.sha256(text.encode()).digest()) for text in texts]
    return [[generator.uniform(-1, 1) for _ in range(DIMENSIONS)] for generator in generators]


class WithoutExtensions(sqlite3.Connection):
    """Only a search needs sqlite-vec. So the store's own setup and put also run on a Python that cannot load it."""

    def enable_load_extension(self, enabled):
        pass

    def load_extension(self, path):
        pass


@contextmanager
def application(path, *, journal="WAL", indexed=True, ttl=None):
    module = pytest.importorskip("langgraph.store.sqlite")
    with closing(sqlite3.connect(path, isolation_level=None, check_same_thread=False, factory=WithoutExtensions)) as db:
        db.executescript(f"PRAGMA secure_delete = OFF; PRAGMA journal_mode = {journal}; PRAGMA synchronous = OFF")
        index = {"dims": DIMENSIONS, "embed": embed, "text_fields": ["text"]} if indexed else None
        store = module.SqliteStore(db, index=index, ttl=ttl)
        store.setup()
        yield store


def stored_bytes(path):
    """Read by a child, since closing a file here would drop this process's SQLite locks."""
    files = sorted(Path(path).parent.glob(f"{Path(path).name}*"))
    return subprocess.run(["cat", *files], capture_output=True, check=True).stdout


def is_left(data, text, vector=()):
    # A long value is split over pages, so either end of it counts.
    escaped = json.dumps(text, ensure_ascii=False)[1:-1].encode()
    patterns = [escaped[:200], escaped[-200:]] + ([struct.pack(f"{len(vector)}f", *vector)] if vector else [])
    return any(pattern in data for pattern in patterns)


@contextmanager
def start(folder):
    path = Path(folder) / "store.db"
    path.parent.mkdir(parents=True, exist_ok=True)

    def count_left(canaries):
        data = stored_bytes(path)
        return sum(is_left(data, text, getattr(value, "vector", ())) for text, value in canaries)

    with application(path) as store:
        store.put(("application",), "first", {"text": "An item that shows the size of the vectors"})
        label = f"LangGraph SqliteStore {version('langgraph-checkpoint-sqlite')}, SQLite {sqlite3.sqlite_version}"
        yield Store(f"langgraph+sqlite://{path}?secure_delete=off", label, count_left, store)
