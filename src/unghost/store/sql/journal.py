"""The ledger, its receipts and its cases as the database keeps them."""

from collections.abc import Callable, Container, Iterable, Iterator
from typing import Any, NamedTuple

import msgspec

from unghost.errors import RESTORE_ADVICE, StorageError
from unghost.keyring.protocol import Destruction, Head
from unghost.keyring.slots import Cause, KeyRef
from unghost.ledger import chain, receipts
from unghost.ledger.chain import Entry, Event, Link, LoggedKey
from unghost.ledger.receipts import Receipt, Ref, Signer, envelope_of
from unghost.store.crypto import Row
from unghost.store.engines.protocol import Engine
from unghost.store.sql.tables import GroupRow

STATE = """
SELECT home, stamp, restored_at, restore_pending, position, hash,
    (SELECT event FROM ledger ORDER BY position DESC LIMIT 1), EXISTS (SELECT 1 FROM cases WHERE retry = 1)
FROM state, ledger
WHERE position = (SELECT position FROM ledger WHERE event != 'outcome' ORDER BY position DESC LIMIT 1)
"""
_PAGE = 64

# Every forget asks for the highest mirror, so those entries carry a token, which has an index.
_MIRROR = b"unghost-mirror-"


class LedgerState(msgspec.Struct, frozen=True, gc=False):
    """Where the data stands, in the terms in which it is compared with the keyring."""

    home: bytes
    stamp: bytes
    restored_at: int
    restore_pending: int
    position: int  # Of the anchor: the last entry that the keyring's head should name.
    hash: bytes
    tip_event: str
    has_retries: int


class CaseRow(NamedTuple):
    """Kept only for a forget whose own call did not see it through."""

    intent: int
    open: int
    retry: int  # Its keys are not yet confirmed destroyed.
    interrupted: int  # They were not when its own call ended.


class Journal:
    def __init__(self, engine: Engine, clock: Callable[[], float], signer: Signer) -> None:
        self._engine, self._clock, self._signer = engine, clock, signer

    # State

    def begin_home(self, home: bytes, stamp: bytes) -> None:
        self._engine.rows("INSERT INTO state VALUES (?, ?, 0, 0)", (home, stamp))
        self.append(Event.CREATED, home=home.hex(), signer=self._signer.fingerprint, notes=True)

    def state(self) -> LedgerState:
        found = self._engine.one(STATE)
        if found is None:
            raise StorageError(f"The database has lost its ledger. {RESTORE_ADVICE}")
        return LedgerState(*found)

    def prefetch_state(self) -> None:
        self._engine.expect(STATE)

    def set_stamp(self, stamp: bytes) -> None:
        self._engine.rows("UPDATE state SET stamp = ?", (stamp,))

    def set_restored(self, position: int, *, pending: bool) -> None:
        self._engine.rows("UPDATE state SET restored_at = ?, restore_pending = ?", (position, int(pending)))

    # The chain

    def tip(self) -> tuple[int, bytes]:
        found = self._engine.one("SELECT position, hash FROM ledger ORDER BY position DESC LIMIT 1")
        if found and not isinstance(found[1], bytes):
            raise StorageError(f"Ledger entry {found[0]} is damaged. {RESTORE_ADVICE}")
        return found or (0, chain.NO_HASH)

    def append(
        self, event: Event, *, beyond: int = 0, token: bytes | None = None, **fields: Any
    ) -> tuple[Entry, bytes]:
        """Add an entry and return it with its hash. `beyond` skips positions that a lost ledger used."""
        position, previous = self.tip()
        entry = Entry(
            format=chain.FORMAT,
            position=max(position, beyond) + 1,
            previous=previous.hex(),
            event=event,
            at=self._clock(),
            **fields,
        )
        link = chain.link(entry)
        sql = "INSERT INTO ledger VALUES (?, ?, ?, ?, ?)"
        self._engine.rows(sql, (link.position, event.value, token, link.hash, link.body))
        return entry, link.hash

    def link(self, position: int) -> Link | None:
        found = self._engine.one("SELECT position, hash, body FROM ledger WHERE position = ?", (position,))
        return Link(*found) if found else None

    def reaches(self, head: Head) -> bool:
        """Whether it has the entry that the keyring names. If not, the data was rolled back."""
        link = self.link(head.position)
        return head.position == 0 or (link is not None and link.hash == head.hash)

    def entry(self, position: int) -> Entry:
        return chain.require(self.link(position), position)

    def links(self, after: int = 0) -> Iterator[Link]:
        sql = f"SELECT position, hash, body FROM ledger WHERE position > ? ORDER BY position LIMIT {_PAGE}"
        while page := self._engine.rows(sql, (after,)):
            yield from map(Link._make, page)
            after = page[-1][0]

    def anchors_after(self, position: int) -> list[int]:
        return self._column("SELECT position FROM ledger WHERE position > ? AND event != 'outcome'", position)

    def last(self, event: Event) -> int | None:
        return self._column("SELECT max(position) FROM ledger WHERE event = ?", event.value)[0]  # type: ignore[no-any-return]

    def entries(self, event: Event) -> list[Entry]:
        """List the entries of one event. The index leaves out intents and outcomes, so it is not for those."""
        sql = "SELECT position FROM ledger WHERE event = ? AND event NOT IN ('intent', 'outcome') ORDER BY position"
        return list(map(self.entry, self._column(sql, event.value)))

    def intent_of(self, token: bytes) -> Entry | None:
        found = self._column("SELECT position FROM ledger WHERE token = ?", token)
        return self.entry(found[0]) if found else None

    # Key mirrors. Their numbers outlive a key folder that is rolled back.

    def highest_mirror(self) -> int:
        sql = "SELECT token FROM ledger WHERE token BETWEEN ? AND ? ORDER BY token DESC LIMIT 1"
        found = self._engine.one(sql, (_MIRROR, _MIRROR + b"\xff"))
        return int(found[0][-1]) if found else 0

    def add_mirror(self, number: int) -> None:
        token = _MIRROR + bytes([number]) if number > self.highest_mirror() else None
        self.append(Event.MIRROR_ADDED, token=token, mirror=number)

    # Receipts

    def add_receipt(self, position: int, intent: int, receipt: Receipt) -> None:
        row = (position, intent, receipt.id, receipt.reference, msgspec.msgpack.encode(envelope_of(receipt)))
        self._engine.rows("INSERT INTO receipts VALUES (?, ?, ?, ?, ?)", row)

    def newest_receipt(self, intent: int) -> Receipt | None:
        return next(self._receipts("WHERE intent = ? ORDER BY position DESC LIMIT 1", intent), None)

    def receipt_for(self, intent: int) -> Receipt:
        receipt = self.newest_receipt(intent)
        if receipt is None:
            raise StorageError(f"The receipt for ledger entry {intent} is missing from the database.")
        return receipt

    def successor_of(self, receipt_id: str) -> Receipt | None:
        found = self._column("SELECT intent FROM receipts WHERE id = ? ORDER BY position DESC LIMIT 1", receipt_id)
        return self.newest_receipt(found[0]) if found else None

    def receipts(self, reference: str | None = None) -> Iterator[Receipt]:
        if reference is None:
            return self._receipts("ORDER BY position")
        return self._receipts("WHERE reference = ? ORDER BY position", reference)

    def position_of(self, receipt_id: str) -> int | None:
        return self._column("SELECT max(position) FROM receipts WHERE id = ?", receipt_id)[0]  # type: ignore[no-any-return]

    def whole_receipts(self, reference: str | None, after: int) -> Iterator[Receipt]:
        """Yield the receipts after a position, but for those of a part of a request. Each is verified in turn."""
        among, given = ("", ()) if reference is None else ("AND reference = ?", (reference,))
        sql = f"SELECT position, envelope FROM receipts WHERE position > ? {among} ORDER BY position LIMIT {_PAGE}"
        while page := self._engine.rows(sql, (after, *given)):
            for _, stored in page:
                yield from receipts.without_parts([self._verified(stored)])
            after = page[-1][0]

    def receipts_after(self, position: int) -> Iterator[Receipt]:
        return self._receipts("WHERE position > ? ORDER BY position", position)

    def _receipts(self, clause: str, *arguments: object) -> Iterator[Receipt]:
        yield from map(self._verified, self._column(f"SELECT envelope FROM receipts {clause}", *arguments))

    def _verified(self, stored: bytes) -> Receipt:
        if (receipt := receipts.from_stored(stored, self._signer)) is None:
            raise StorageError("A stored receipt is damaged or was changed.")
        return receipt

    # Cases

    def case_of_last_forget(self, tag: bytes) -> CaseRow | None:
        found = self._engine.one(
            "SELECT intent, open, retry, interrupted FROM tombstones JOIN cases ON intent = position WHERE tag = ?",
            (tag,),
        )
        return CaseRow(*found) if found else None

    def open_cases(self) -> list[int]:
        return self._column("SELECT intent FROM cases WHERE open = 1 ORDER BY intent")

    def open_intents(self) -> Iterator[tuple[Entry, Receipt | None]]:
        """Yield each open case's intent and newest receipt, from one query."""
        sql = """
        SELECT intent, hash, body,
            (SELECT envelope FROM receipts WHERE receipts.intent = cases.intent ORDER BY receipts.position DESC LIMIT 1)
        FROM cases LEFT JOIN ledger ON position = intent WHERE open = 1 ORDER BY intent
        """
        for position, digest, body, stored in self._engine.rows(sql):
            intent = chain.require(None if body is None else Link(position, digest, body), position)
            yield intent, None if stored is None else self._verified(stored)

    def retries(self) -> list[int]:
        return self._column("SELECT intent FROM cases WHERE retry = 1 ORDER BY intent")

    def put_case(self, case: CaseRow) -> None:
        self._engine.rows(
            "INSERT INTO cases VALUES (?, ?, ?, ?) "
            "ON CONFLICT (intent) DO UPDATE SET open = excluded.open, retry = excluded.retry",
            [int(field) for field in case],
        )

    def _column(self, sql: str, *arguments: object) -> list[Any]:
        return [value for (value,) in self._engine.rows(sql, arguments)]


# Between rows and the keys that an entry names


def logged_records(rows: Iterable[Row]) -> tuple[LoggedKey, ...]:
    return tuple([LoggedKey(row.slot, row.id.hex(), row.version) for row in rows])


def logged_groups(rows: Iterable[GroupRow]) -> tuple[LoggedKey, ...]:
    return tuple([LoggedKey(row.slot, row.id.hex()) for row in rows])


def destructions(entry: Entry, held: Container[int] | None = None) -> list[Destruction]:
    """List the keys that an entry destroys or marks as held. `held` replaces the entry's own list of those."""
    held, left = set(entry.held) if held is None else held, set(entry.left)
    causes = ((Cause(entry.cause), entry.groups + entry.records), (Cause.REKEYED, entry.rekeyed))
    return [
        Destruction(key_ref(key), Cause.HELD if key.slot in held else cause, entry.position)
        for cause, keys in causes
        for key in keys
        if key.slot not in left
    ]


def left_for_later(entry: Entry) -> list[Destruction]:
    left = set(entry.left)
    return [Destruction(key_ref(key), Cause(entry.cause), entry.position) for key in entry.records if key.slot in left]


def refs_of(keys: Iterable[LoggedKey]) -> tuple[Ref, ...]:
    return tuple([Ref(key.id, key.version) for key in keys])


def key_ref(key: LoggedKey) -> KeyRef:
    return KeyRef(key.slot, bytes.fromhex(key.id))
