"""mem0's SQLite file: every version of every memory, and the last messages of each conversation."""

import hashlib
import json
import sqlite3
import uuid
from collections import defaultdict
from collections.abc import Collection, Iterable
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple

# Once a memory is gone, nothing else could tell that a message or an entity which stays still gives it away.
_KEPT = "CREATE TABLE IF NOT EXISTS unghost_kept (memory_id, form, holder_id, PRIMARY KEY (memory_id, holder_id))"
# The forms of a note there.
MESSAGE, ENTITY = "message", "entity"  # It has the memory's text.
SOURCE = "source"  # A message that may have it in other words.
OWNERLESS = "ownerless"  # The memory may have been anybody's, and its history is not yet purged.


class Change(NamedTuple):
    old: str | None
    new: str | None
    deleted: bool
    created_at: str | None
    role: str | None


class Message(NamedTuple):
    id: str
    content: str
    created_at: str | None  # The same for all messages of one `add`.


class Kept(NamedTuple):
    memory_id: str
    form: str
    holder_id: str


class History:
    def __init__(self, path: Path) -> None:
        self.path = path
        self._db = sqlite3.connect(f"{path.as_uri()}?mode=rw", uri=True, check_same_thread=False)

    def has_table(self, name: str) -> bool:
        return self._db.execute("SELECT 1 FROM sqlite_master WHERE name = ?", (name,)).fetchone() is not None

    def changes(self, ids: Collection[str]) -> dict[str, list[Change]]:
        """Return each memory's changes, oldest first. mem0 has no index on the id, so many are read in one pass."""
        query = "SELECT memory_id, old_memory, new_memory, is_deleted, created_at, role FROM history"
        where, values = ("WHERE memory_id = ?", list(ids)) if len(ids) == 1 else ("", [])
        found: dict[str, list[Change]] = {memory_id: [] for memory_id in ids}
        for memory_id, *change in self._db.execute(f"{query} {where} ORDER BY rowid", values):
            if memory_id in found:
                found[memory_id].append(Change(*change))
        return found

    def deleted_ids(self) -> list[str]:
        return [row[0] for row in self._db.execute("SELECT DISTINCT memory_id FROM history WHERE is_deleted")]

    def ids_with_text(self) -> set[str]:
        query = "SELECT DISTINCT memory_id FROM history WHERE old_memory <> '' OR new_memory <> ''"
        return {row[0] for row in self._db.execute(query)}

    def live_ids(self) -> set[str]:
        """Return the ids of the memories whose last change was not a delete."""
        query = "SELECT memory_id, is_deleted, max(rowid) FROM history GROUP BY memory_id"
        return {memory_id for memory_id, deleted, _ in self._db.execute(query) if not deleted}

    def add_history(self, memory_id: str, old: str | None, new: str | None, event: str, /, **columns: Any) -> None:
        """Add a row to the history. It is named and called like mem0's own, so that mem0's delete can use it."""
        with self._db:
            self._insert(memory_id, old, new, event, **columns)

    def conversations(self) -> dict[str, list[Message]]:
        found = defaultdict(list)
        if self.has_table("messages"):
            query = "SELECT session_scope, id, coalesce(content, ''), created_at FROM messages ORDER BY rowid"
            for scope, *message in self._db.execute(query):
                found[scope].append(Message(*message))
        return dict(found)

    def message(self, message_id: str) -> str | None:
        query = "SELECT coalesce(content, '') FROM messages WHERE id = ?"
        row = self._db.execute(query, (message_id,)).fetchone() if self.has_table("messages") else None
        return str(row[0]) if row else None

    def kept(self, memory_id: str | None = None) -> list[Kept]:
        """Return the notes on one memory, or all. Older notes have the id itself, and newer ones its digest."""
        if not self.has_table("unghost_kept"):
            return []
        where, ids = ("WHERE memory_id IN (?, ?)", [memory_id, _digest(memory_id)]) if memory_id else ("", [])
        return [Kept(*row) for row in self._db.execute(f"SELECT * FROM unghost_kept {where}", ids)]

    def begin_forget(self, ids: Collection[str], messages: Iterable[str], kept: Collection[Kept]) -> None:
        """Delete these memories' history and these messages, and store the notes on what stays.

        One row without text stays for each id, so that an interrupted forget can be listed and run again.
        """
        with self._db:
            self._remove(ids)
            for memory_id in ids:
                self._insert(memory_id, None, None, "DELETE", is_deleted=1, created_at=datetime.now(UTC).isoformat())
            for message in messages:
                self._db.execute("DELETE FROM messages WHERE id = ?", (message,))
            if kept:
                self._db.execute(_KEPT)
                notes = (note._replace(memory_id=_digest(note.memory_id)) for note in kept)
                self._db.executemany("INSERT OR IGNORE INTO unghost_kept VALUES (?, ?, ?)", notes)

    def end_forget(self, ids: Collection[str]) -> None:
        with self._db:
            self._remove(ids)

    def release(self, gone: Iterable[Kept]) -> None:
        with self._db:
            for kept in gone:
                self._db.execute("DELETE FROM unghost_kept WHERE (memory_id, form, holder_id) = (?, ?, ?)", kept)

    def close(self) -> None:
        self._db.close()

    def _remove(self, ids: Collection[str]) -> None:
        listed = json.dumps(list(ids))
        self._db.execute("DELETE FROM history WHERE memory_id IN (SELECT value FROM json_each(?))", (listed,))

    def _insert(self, memory_id: str, old: str | None, new: str | None, event: str, /, **columns: Any) -> None:
        row: dict[str, Any] = {"id": str(uuid.uuid4()), "memory_id": memory_id, "event": event, "is_deleted": 0}
        row |= {"old_memory": old, "new_memory": new, **columns}
        self._db.execute(
            f"INSERT INTO history ({', '.join(row)}) VALUES ({', '.join('?' * len(row))})", [*row.values()]
        )


def _digest(memory_id: str) -> str:
    """Stand in for an id, which a scan would take for a trace of the memory."""
    return hashlib.sha256(memory_id.encode()).hexdigest()
