"""Ledger entries and the chain that links them. An entry holds random ids, never a name."""

from collections.abc import Collection, Iterable
from enum import StrEnum
from hashlib import sha256
from typing import NamedTuple

import msgspec
from msgspec import Struct, field

from unghost.errors import RESTORE_ADVICE, StorageError
from unghost.rules.verdict import Circumstances
from unghost.rules.vocabulary import Scope, Status

FORMAT = 1
NO_HASH = bytes(32)


class Event(StrEnum):
    CREATED = "created"
    INTENT = "intent"  # Step 1 of a forget or an expiry.
    OUTCOME = "outcome"  # Step 3, and each later change of a case's status.
    GUARDED = "guarded"  # A forget on a foreign store. Its outcomes follow later.
    REWRITTEN = "rewritten"  # A key with an open case is about to get a new record.
    DISCARDED = "discarded"  # A guard is done with a witness, a name or a case.
    ORPHANS_DISCARDED = "strays-discarded"  # The owner gave up the records that only a newer copy has.
    UNBLOCKED = "unblocked"
    HELD = "held"  # A legal hold was placed.
    RELEASED = "released"  # One was released, or keys that waited for one are free.
    SIGNER_CHANGED = "signer-changed"
    MIRROR_ADDED = "mirror-added"
    MIRROR_DROPPED = "mirror-dropped"  # Its keys were destroyed.
    MIRROR_ABANDONED = "mirror-abandoned"  # The owner declared it gone. Nobody checked its keys.
    SNAPSHOTS_DECLARED = "snapshots-declared"  # A client lengthened their time, or the owner set it.
    KEYS_LOST = "keys-lost"  # The owner accepted an older keyring. The records were not erased.
    RESTORED = "restored"
    RESTORE_FINISHED = "restore-finished"
    KEYS_REVIVED = "keys-revived"  # An older keyring held destroyed keys; they were destroyed again.
    CARRIED_OVER = "carried-over"  # Keys that the lost part of the ledger had destroyed.
    REMAINS_REMOVED = "remains-removed"  # Of a forgotten group in restored data, or of a write that failed.


class Operation(StrEnum):
    FORGET_KEY = "forget-key"
    FORGET_NAMESPACE = "forget-namespace"
    FORGET_SUBJECT = "forget-subject"
    FORGET_MATCHING = "forget-matching"
    REDACT = "redact"  # What remains of each record is sealed under a new key.
    FORGET_MENTIONS = "forget-mentions"
    FORGET_ABOUT = "forget-about"
    EXPIRE = "expire"
    HELD_OVER = "held-over"  # Restored data lacks a forget whose keys a hold or the key server still keeps.
    RECONCILE = "reconcile"


class LoggedKey(Struct, frozen=True, array_like=True, gc=False):
    slot: int
    id: str
    version: int = 0  # 0 for a namespace or subject, and for a record that only another copy has.


class Gap(Struct, frozen=True):
    """What a forget of mentions could not search or clean. It counts until these keys are destroyed."""

    reason: str
    keys: tuple[LoggedKey, ...]


class Entry(Struct, frozen=True, kw_only=True, omit_defaults=True):
    format: int
    position: int
    previous: str
    event: Event
    at: float
    # Keys that must be destroyed once this entry is in the ledger.
    records: tuple[LoggedKey, ...] = ()
    groups: tuple[LoggedKey, ...] = field(name="scopes", default=())
    cause: int = 1  # For their markers: forgotten, unless stated.
    rekeyed: tuple[LoggedKey, ...] = ()  # Of records that only get a new key. They are not counted.
    held: tuple[int, ...] = ()  # The slots among all those that a hold keeps: they are marked, not destroyed.
    left: tuple[int, ...] = ()  # The slots of records whose keys open nothing without its groups'. They may go later.
    # intent and outcome
    transaction: str = ""
    # intent
    operation: Operation | None = None
    matched: bool = False
    scope: Scope = Scope.ERASURE
    block: bool = False
    reference: str | None = None
    request: str = ""
    resumes: int = 0
    part_of: str = ""  # The transaction of a request across stores, whose receipt speaks for this forget too.
    remainders: tuple[LoggedKey, ...] = ()  # The new records that take the place of redacted and rekeyed ones.
    gaps: tuple[Gap, ...] = ()
    near_misses: tuple[LoggedKey, ...] = ()
    circumstances: Circumstances | None = None  # What its cautions follow from. None if they were ordinary.
    searched: str = ""  # A keyed hash of the area in which it looked for mentions.
    reached: tuple[str, ...] = ()  # If that was everywhere, those of the subjects and namespaces that it changed.
    took: float = 0.0  # With `searched`: the seconds from its call to this entry.
    owner: str | None = None  # From the policy, where a namespace has its own.
    deadline: float | None = None  # Likewise, in seconds.
    # held and released
    hold: str = ""
    covers: str = ""  # key, namespace or subject
    # outcome
    status: Status | None = None
    receipt: str = ""
    # created and signer-changed
    home: str = ""
    signer: str = ""
    notes: bool = False  # Its namespaces and subjects have had their notes from the start.
    public_key: str = ""  # The new one, in PEM form.
    mirror: int | None = None  # The number of a key mirror.
    snapshots: float | None = None  # For how many seconds the key server's are kept.
    lost: int = 0  # keys-lost: how many records
    # restored: the keyring's head, which this ledger lacks. keys-revived: the older keyring's.
    keyring_at: tuple[int, str] | None = None
    slots: int | None = None  # restored: how many the keyring had handed out. No newer copy has a later one.


def count(records: Collection[LoggedKey]) -> int:
    """Count records. An orphan may be a write that a crash cut short, so it counts only where nothing else does."""
    return sum(key.version > 0 for key in records) or len(records)


class Link(NamedTuple):
    """An entry as it is stored."""

    position: int
    hash: bytes
    body: bytes


_encode = msgspec.json.Encoder().encode
_decode = msgspec.json.Decoder(Entry).decode


def link(entry: Entry) -> Link:
    body = _encode(entry)
    return Link(entry.position, sha256(body).digest(), body)


def link_of(body: bytes) -> Link | None:
    """Hash an entry that comes without its row, or return None if it is no entry."""
    try:
        return Link(_decode(body).position, sha256(body).digest(), body)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return None


def parse(stored: Link) -> Entry | None:
    """Decode an entry, or return None if it is damaged."""
    if not isinstance(stored.body, bytes) or sha256(stored.body).digest() != stored.hash:
        return None
    try:
        entry = _decode(stored.body)
    except msgspec.DecodeError:
        return None
    return entry if (entry.format, entry.position) == (FORMAT, stored.position) else None


def require(stored: Link | None, position: int) -> Entry:
    entry = parse(stored) if stored else None
    if entry is None:
        raise StorageError(f"Ledger entry {position} is damaged. {RESTORE_ADVICE}")
    return entry


def first_break(links: Iterable[Link]) -> int | None:
    """Return the position of the first entry that is damaged or does not follow the one before."""
    previous = NO_HASH
    for stored in links:
        entry = parse(stored)
        if entry is None or entry.previous != previous.hex():
            return stored.position
        previous = stored.hash
    return 1 if previous == NO_HASH else None
