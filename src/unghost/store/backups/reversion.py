"""Setting the records back to a backup's, inside one transaction on the home's own data.

Only records go back. The ledger, cases, holds, tombstones and lineage stay as they are, and no key
is destroyed: a record that the backup lacks becomes an orphan, which a newer backup can fill again.
"""

from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import NamedTuple

from msgspec.structs import replace

from unghost.keyring.slots import Cause, KeyRef, Kind, Slot, State
from unghost.ledger import chain
from unghost.ledger.chain import Entry, Event, LoggedKey
from unghost.store.backups import soundness
from unghost.store.crypto import Row, pack_refs
from unghost.store.erasure.holds import ActiveHolds
from unghost.store.key_scan import all_slots
from unghost.store.read import Opened
from unghost.store.sql import dump, journal
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import Storage

# As a payload's `first_version`: another copy may hold other values under this key, so a forget of mentions rekeys it.
_OTHER_VALUES = 0


@dataclass
class Counts:
    """Of records. Those that unghost keeps for itself are left out."""

    restored: int = 0  # Have the backup's value.
    changes_undone: int = 0  # Among those: had another.
    renewals_kept: int = 0  # Among those: keep a later expiry.
    removed: int = 0  # The backup lacks them.
    kept_for_holds: int = 0
    kept_redacted: int = 0  # Or only given a new key.
    still_forgotten: int = 0  # Or swept, or discarded.
    remainders_lost: int = 0  # The backup's row is dead, and no successor could be read.
    unreadable: int = 0  # Damaged in both copies, or the keyring lacks a key.

    @property
    def undone(self) -> int:
        return self.changes_undone + self.removed


class _Stored(NamedTuple):
    row: Row
    current: int


def revert(storage: Storage, backup: Storage) -> Counts:
    _take_groups(storage, backup)
    for page in dump.pages(backup.engine, dump.TOMBSTONES):
        storage.tables.add_tombstones((tag, position) for tag, position in page)
    ids = {stored.row.id.hex() for stored in _sealed(backup)}
    unsure = bool(storage.journal.state().restore_pending)
    work = _Reverting(storage, ActiveHolds(storage), ids, _succession(storage, ids), unsure)
    for stored in _sealed(storage):
        work.weigh(stored)
    for stored in _sealed(backup):
        work.bring_back(stored)
    _take_edges(storage, backup)
    _take_from_branch(storage, backup)
    return work.counts


def _sealed(storage: Storage) -> Iterator[_Stored]:
    return (_Stored(Row(*row[:-1]), row[-1]) for row in dump.rows(storage.engine, dump.RECORDS) if row[3])


# Which record took the place of which, when a redaction or a forget of mentions gave it a new key.


class Succession(NamedTuple):
    heirs: dict[str, LoggedKey]  # By the id of a record that was asked about: its last successor.
    descendants: set[str]  # Of those records. A hold can keep the ones in between.
    logged: set[str]  # Every successor that the ledger names.
    ended: set[str]  # By an intent that the ledger still has. One that has no heir was forgotten, or had expired.


def _succession(storage: Storage, ids: Collection[str]) -> Succession:
    found, origins = Succession({}, set(), set(), set()), {identity: identity for identity in ids}
    for link in storage.journal.links():
        entry = chain.require(link, link.position)
        if entry.event is Event.INTENT:
            found.ended.update(key.id for key in (*entry.records, *entry.rekeyed))
        for olds, new in _pairs(storage, entry):
            found.logged.add(new.id)
            for origin in [origins[old.id] for old in olds if old.id in origins]:
                origins.setdefault(new.id, origin)
                found.heirs[origin] = new
                found.descendants.add(new.id)
    return found


def _pairs(storage: Storage, entry: Entry) -> Iterator[tuple[list[LoggedKey], LoggedKey]]:
    """Yield each successor, with the records that it may stand for. Their names' tags outlive the keys."""
    if not entry.remainders:
        return
    olds: dict[bytes, list[LoggedKey]] = {}
    for old in (*entry.records, *entry.rekeyed):
        olds.setdefault(_tag(storage, old), []).append(old)
    tags = [_tag(storage, new) for new in entry.remainders]
    named = set(tags)
    renamed = [old for old in entry.rekeyed if _tag(storage, old) not in named] + olds.get(b"", [])
    for tag, new in zip(tags, entry.remainders, strict=True):
        yield (olds.get(tag) if tag else None) or renamed or [*entry.records, *entry.rekeyed], new


def _tag(storage: Storage, key: LoggedKey) -> bytes:
    label = storage.keyring.slot(key.slot).label
    return label.tag if label else b""


@dataclass(repr=False)
class _Reverting:
    storage: Storage
    active_holds: ActiveHolds
    in_backup: set[str]
    succession: Succession
    unsure: bool  # Whether there may have been later writes that the data does not show.
    counts: Counts = field(default_factory=Counts)
    kept: set[bytes] = field(default_factory=set)  # By id.
    written_anew: set[bytes] = field(default_factory=set)  # By id: removed, and seen to be nobody's successor.
    taken: set[bytes] = field(default_factory=set)  # The tags of those that are current.

    def weigh(self, newer: _Stored) -> None:
        """Keep a record of the newer data, make an orphan of it, or leave it for the backup's to replace."""
        row, in_backup = newer.row, newer.row.id.hex() in self.in_backup
        opened = soundness.opened(self.storage, row)
        if opened is None and in_backup:
            return
        if self._stays(row, opened):
            self.kept.add(row.id)
            if newer.current:
                self.taken.add(row.tag)
        elif not in_backup:
            # It keeps its groups, so that a forget of any of them still destroys its key.
            self._put(row._replace(version=0, expires_at=None, sealed=None), current=0)
            self.counts.removed += 1
            if opened:
                self.written_anew.add(row.id)

    def _stays(self, row: Row, opened: Opened | None) -> bool:
        if opened and opened.reserved:
            return True
        payload = opened.payload if opened else None
        covered = (
            self.active_holds.covers(payload.namespace, payload.key, payload.subjects) if payload else self.active_holds
        )
        if covered or self.storage.tables.waiting.get(row.slot):
            self.counts.kept_for_holds += 1
            return True
        identity = row.id.hex()
        if payload is None or identity in self.in_backup:
            return False
        unlogged = payload.first_version > 1 and identity not in self.succession.logged  # Its entry was lost.
        self.counts.kept_redacted += (succeeds := identity in self.succession.descendants or unlogged)
        return succeeds

    def bring_back(self, older: _Stored) -> None:
        row = older.row
        if row.id in self.kept:
            return
        old = soundness.opened(self.storage, row)
        if old is None and self._is_dead(row):
            self._count_dead(row)
            return
        there = self._at(row.slot)
        new = old if there and there.row == row else there and soundness.opened(self.storage, there.row)
        if old is None:
            self.counts.unreadable += not new  # What the home has stays.
            return
        waits, displaced = self.storage.tables.waiting.get(row.slot), older.current and row.tag in self.taken
        if displaced and not waits:
            self._give_way(there)
            return
        merged = _merged(old, new, self.unsure)
        if there != (merged, current := 0 if waits else older.current):
            self._put(merged, current)
        self.storage.tables.add_members([(ref.slot, row.slot) for ref in merged.group_refs()])
        if not old.reserved:
            self._count_back(old, new, merged, bool(waits))

    def _give_way(self, there: _Stored | None) -> None:
        """Retire this record, since one that stays has its name."""
        if there and there.current:
            self.storage.tables.retire(there.row.slot)

    def _count_back(self, old: Opened, new: Opened | None, merged: Row, waits: bool) -> None:
        self.counts.kept_for_holds += waits
        self.counts.restored += not waits
        self.counts.renewals_kept += merged.expires_at != old.row.expires_at
        self.counts.changes_undone += bool(new and _content(new) != _content(old))

    def _is_dead(self, row: Row) -> bool:
        return any(self.storage.keyring.slot(ref.slot).is_destroyed(ref) for ref in (row.key_ref, *row.group_refs()))

    def _count_dead(self, row: Row) -> None:
        heir = self.succession.heirs.get(row.id.hex())
        last = KeyRef(heir.slot, bytes.fromhex(heir.id)) if heir else row.key_ref
        slot = self.storage.keyring.slot(last.slot)
        if last.id in self.kept or (heir and heir.id in self.in_backup):
            return
        if self._lived_on(last, slot, row.tag) or (heir and not slot.is_destroyed(last)):
            self.counts.remainders_lost += row.tag not in self.taken
        else:
            self.counts.still_forgotten += slot.cause != Cause.DISCARDED

    def _lived_on(self, key: KeyRef, marker: Slot, tag: bytes) -> bool:
        """Whether a record went on under a new key, by a ledger entry that is lost.

        Only the keyring can tell then. A redaction leaves the same marker as a forget, but a later key has the name.
        """
        if marker.cause not in (Cause.FORGOTTEN, Cause.REKEYED) or key.id.hex() in self.succession.ended:
            return False
        keys = self._keys_by_name.get(marker.label.tag if marker.label else tag, [])
        others = [other for other in keys if other.id.hex() not in self.succession.ended]
        if any(other.state is not State.DESTROYED and other.id not in self.written_anew for other in others):
            return True
        ended_later = any(other.cause in (Cause.FORGOTTEN, Cause.EXPIRED) for other in others)
        return marker.cause == Cause.REKEYED and not ended_later  # It has another name now.

    @cached_property
    def _keys_by_name(self) -> dict[bytes, list[Slot]]:
        """Every key that a record has or had, by its tag."""
        found: dict[bytes, list[Slot]] = {}
        for slot in all_slots(self.storage.keyring):
            if slot.label and slot.label.kind is Kind.RECORD and slot.state is not State.DAMAGED:
                found.setdefault(slot.label.tag, []).append(slot)
        return found

    def _at(self, slot: int) -> _Stored | None:
        found = self.storage.engine.one(f"{dump.RECORDS.select} WHERE slot = ?", (slot,))
        return _Stored(Row(*found[:-1]), found[-1]) if found else None

    def _put(self, row: Row, current: int) -> None:
        dump.put(self.storage.engine, dump.RECORDS, [(*row, current)])


def _content(opened: Opened) -> tuple[object, ...]:
    return opened.row.version, opened.payload.value, opened.payload.updated_at


def _merged(old: Opened, new: Opened | None, unsure: bool) -> Row:
    """Return the backup's record, with the subjects of both and the later expiry.

    Subjects only accumulate, and a sweep must not follow from an undone renewal.
    """
    row, payload, keys = old.row, old.payload, old.keys
    if new and new is not old:
        within = {
            ref: key for each in (old, new) for ref, key in zip(each.row.group_refs(), each.keys[1:], strict=True)
        }
        expiries = [each.row.expires_at for each in (old, new) if each.row.expires_at is not None]
        row = row._replace(groups=pack_refs(within), expires_at=max(expiries) if len(expiries) == 2 else None)
        subjects = tuple(dict.fromkeys(payload.subjects + new.payload.subjects))
        payload = replace(payload, subjects=subjects, reads=max(payload.reads, new.payload.reads))
        keys = [keys[0], *within.values()]
    if payload.first_version == row.version and (unsure or not new or new.payload.first_version < new.row.version):
        payload = replace(payload, first_version=_OTHER_VALUES)
    if unsure or not new or (new.payload.value, new.payload.earlier) != (payload.value, payload.earlier):
        payload = replace(payload, earlier=None)  # It does not know what the versions that are undone said.
    return row if (row, payload) == (old.row, old.payload) else row.resealed(keys, payload)


def _take_groups(storage: Storage, backup: Storage) -> None:
    """Store the backup's groups whose keys exist. The home has each, but perhaps only as an orphan, or damaged."""
    for group in map(GroupRow._make, dump.rows(backup.engine, dump.SCOPES)):
        exists = storage.keyring.slot(group.slot).state is not State.DESTROYED
        if exists and not group.orphan and soundness.agrees(storage, group):
            dump.put(storage.engine, dump.SCOPES, [group])


def _take_edges(storage: Storage, backup: Storage) -> None:
    for page in dump.pages(backup.engine, dump.EDGES):
        wanted = [edge for edge in page if storage.keyring.slot(edge[3]).cause != Cause.FORGOTTEN]
        dump.put(storage.engine, dump.EDGES, wanted)


def _take_from_branch(storage: Storage, backup: Storage) -> None:
    """Log anew what the entries that an earlier rollback lost still demand, since they cannot rejoin the chain."""
    holds = {hold.id.hex(): hold.id for hold in storage.tables.holds() if not storage.journal.intent_of(hold.id)}
    for link in backup.journal.links():
        if storage.journal.link(link.position) == link:
            continue
        entry = chain.require(link, link.position)
        if entry.event is Event.HELD and (token := holds.pop(entry.hold, None)):
            storage.journal.append(
                Event.HELD, token=token, hold=entry.hold, covers=entry.covers, reference=entry.reference
            )
        if any(storage.keyring.slot(key.ref.slot).is_live(key.ref) for key in journal.destructions(entry)):
            keys = {name: getattr(entry, name) for name in ("records", "groups", "rekeyed", "held", "cause")}
            storage.journal.append(Event.CARRIED_OVER, **keys)
