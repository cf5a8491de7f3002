"""One replica of the simulated shard: an inbox of changes, the records they gave, and a log on "disk"."""

import json
from collections import deque
from dataclasses import dataclass, field, replace
from typing import Any


@dataclass(frozen=True)
class Stored:
    new: Any
    expires_at: float
    old: tuple[Any, ...] = ()  # Forgotten values that a write was merged with.

    @property
    def value(self) -> Any:
        return [*self.old, self.new] if self.old else self.new


@dataclass
class Node:
    name: str
    lag: float
    up: bool = True
    inbox: deque[tuple[float, str, Stored | None]] = field(default_factory=deque)  # None is a tombstone.
    records: dict[str, Stored] = field(default_factory=dict)
    log: list[Stored] = field(default_factory=list)

    def catch_up(self, now: float, *, keep_expired: bool) -> None:
        while self.up and self.inbox and self.inbox[0][0] <= now:
            _, key, change = self.inbox.popleft()
            current = self.records.get(key)
            if change:
                self.records[key] = change
                self.log.append(change)
            # A tombstone does not resolve a merge; only a write does.
            elif current and not current.old and not (keep_expired and current.expires_at <= now):
                del self.records[key]

    def live(self, key: str, now: float) -> Stored | None:
        stored = self.records.get(key)
        return stored if stored and stored.expires_at > now else None

    def awaits_tombstone(self, key: str) -> bool:
        return any(name == key and change is None for _, name, change in self.inbox)

    def renew(self, key: str, until: float) -> None:
        self.records[key] = replace(self.records[key], expires_at=until)

    def compact(self) -> None:
        self.log = list(self.records.values())

    def image(self) -> bytes:
        queued = [change for _, _, change in self.inbox if change]
        return json.dumps([stored.value for stored in (*self.log, *queued)]).encode()
