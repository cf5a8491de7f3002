"""What the docs promise, in dicts and sets. It imports nothing from unghost."""

from dataclasses import dataclass, field
from typing import NamedTuple


class Version(NamedTuple):
    """A record as one copy of the data has it."""

    value: dict
    number: int
    subjects: frozenset
    expires_at: float | None
    current: bool = True  # Not so once its name was written anew.


@dataclass(eq=False)
class Record:
    """All that has one key, in any copy."""

    id: str
    namespace: tuple
    key: str
    subjects: set = field(default_factory=set)
    sources: set = field(default_factory=set)
    hidden: bool = False  # Forgotten, swept or replaced. Nothing shows it again.
    replaced: bool = False
    protected: bool = False  # Hidden under a hold that is still in force.
    was_protected: bool = False  # An older copy of the data may lack it, and its key is kept all the same.


class Name(NamedTuple):
    """What a forget, a hold or a block is about."""

    kind: str
    namespace: tuple = ()
    name: str = ""

    def covers(self, namespace, key, subjects):
        if self.kind == "subject":
            return self.name in subjects
        if self.kind == "key":
            return (self.namespace, self.name) == (namespace, key)
        return namespace[: len(self.namespace)] == self.namespace

    @property
    def arguments(self):
        if self.kind == "subject":
            return {"subject": self.name}
        return {"namespace": self.namespace} | ({"key": self.name} if self.kind == "key" else {})


class Model:
    def __init__(self, clock):
        self.clock = clock
        self.records, self.here = {}, {}  # By id; and by record, what the home's data has now.
        self.holds, self.blocks = {}, set()

    def is_expired(self, record):
        expiry = self.here[record].expires_at
        return expiry is not None and expiry <= self.clock()

    def visible(self):
        shown = (r for r, version in self.here.items() if version.current and not (r.hidden or self.is_expired(r)))
        return {(record.namespace, record.key): record for record in shown}

    def expired(self):
        return {record for record in self.here if not record.hidden and self.is_expired(record)}

    def is_held(self, record):
        """By the names that this copy of the data knows."""
        version = self.here.get(record)
        return version and any(n.covers(record.namespace, record.key, version.subjects) for n in self.holds.values())

    def named(self, name):
        return {each for each in self.records.values() if name.covers(each.namespace, each.key, each.subjects)}

    def derived_from(self, origins):
        found = set()
        while more := {r for r in self.records.values() if r.sources & (origins | found)} - found:
            found |= more
        return found

    def put(self, identity, namespace, key, version, sources=()):
        record = self.records.setdefault(identity, Record(identity, namespace, key))
        for other, old in self.here.items():
            if (other.namespace, other.key) == (namespace, key):
                self.here[other] = old._replace(current=False)
        record.subjects |= version.subjects
        record.sources |= set(sources) - {record}
        self.here[record] = version
        return record

    def hide(self, records):
        for record in records:
            if not record.hidden:
                record.hidden, record.protected = True, bool(self.is_held(record))
                record.was_protected = record.protected

    def review_holds(self):
        for record in self.records.values():
            record.protected = record.protected and bool(self.is_held(record))

    def succeed(self, old, identity, version):
        """What remains of a record goes on under a new key."""
        new = self.put(identity, old.namespace, old.key, version, old.sources)
        for record in self.records.values():
            record.sources |= {new} if old in record.sources else set()
        old.replaced = True
        self.hide([old])
