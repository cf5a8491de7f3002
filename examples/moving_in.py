"""Move a LangGraph SqliteStore into unghost, erase the old file's contents, and then forget one person.

Run it in an empty folder, with the extras `langgraph` and `langgraph-sqlite`.
"""

import os
import subprocess
import sys
from contextlib import closing
from pathlib import Path

os.environ["LANGSMITH_TRACING"] = "false"

from langgraph.store.sqlite import SqliteStore

import unghost
from unghost.integrations.langgraph import UnghostStore

URL = "langgraph+sqlite://old.db"

with SqliteStore.from_conn_string("old.db") as old:
    old.setup()
    old.put(("users", "alice"), "home", {"text": "12 Alder Lane, Denver"})
    old.put(("users", "bob"), "home", {"text": "7 Birch Road, Oslo"})


def whose(namespace, key, value):
    """LangGraph does not know whom an item is about. Here its namespace says so."""
    return [namespace[1]]


with unghost.open("memory") as memory, closing(unghost.connect(URL)) as source:
    print(memory.import_backend(source, subjects=whose))

purge = ["purge-source", "--backend", URL, "--home", "memory", "--no-backups", "--yes"]
subprocess.run([sys.executable, "-m", "unghost", *purge], check=True)
assert b"Alder Lane" not in Path("old.db").read_bytes()

with unghost.open("memory") as memory:
    store = UnghostStore(memory, subjects=whose)
    print(store.get(("users", "alice"), "home").value)
    print(memory.forget_subject("alice").summary)
    assert store.get(("users", "alice"), "home") is None
    assert store.get(("users", "bob"), "home").value == {"text": "7 Birch Road, Oslo"}
