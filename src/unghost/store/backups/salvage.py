"""A sound database from a backup, and from whatever can still be read of the home's own.

Nothing is taken on trust: an entry must follow the one before, a receipt must verify and a record
must open. The result is marked as restored, so the next call compares it with the keyring.
"""

from collections.abc import Iterator
from contextlib import suppress
from itertools import count

from unghost.keyring.slots import Cause, State
from unghost.ledger import chain
from unghost.ledger.chain import Entry, Event
from unghost.store.backups import soundness
from unghost.store.crypto import Row
from unghost.store.engines.protocol import Engine
from unghost.store.engines.sqlite import Damaged
from unghost.store.erasure.holds import ANY_HOLD
from unghost.store.key_scan import JUST_RESTORED
from unghost.store.sql import dump
from unghost.store.sql.dump import PAGE, Table, Values
from unghost.store.sql.journal import CaseRow
from unghost.store.sql.tables import GroupRow, Waiting
from unghost.store.storage import Storage


def rebuild(draft: Storage, backup: Storage, wreck: Engine | None) -> None:
    """Fill the empty `draft` from the backup and the wreck. The keyring is only read."""
    with draft.transaction():
        for table in (dump.STATE, dump.RECORDS, dump.SCOPES, dump.MEMBERS, dump.EDGES):
            dump.insert(draft.engine, table, dump.rows(backup.engine, table))
        draft.tables.add_tombstones(dump.rows(backup.engine, dump.TOMBSTONES))  # type: ignore[arg-type]
        if wreck:
            _take_rows(draft, wreck)
        # The last has the say. A backup that is as far as the keyring has the true ledger.
        sources = [backup.engine, wreck] if wreck else [backup.engine]
        if backup.journal.reaches(draft.keyring.head()):
            sources.reverse()
        entries = _take_ledger(draft, sources)
        _take_cases(draft, sources, entries)
        _take_waiting(draft, sources, entries)
        restores = [entry.position for entry in entries if entry.event is Event.RESTORED]
        draft.journal.set_restored(max(restores, default=0), pending=True)
        draft.journal.set_stamp(JUST_RESTORED)


def _take_rows(draft: Storage, wreck: Engine) -> None:
    slots = draft.keyring.head().slots
    for values in _numbered(wreck, dump.RECORDS, slots):
        if soundness.opened(draft, row := Row(*values[:-1])):
            dump.put(draft.engine, dump.RECORDS, [values])
            draft.tables.add_members([(ref.slot, row.slot) for ref in row.group_refs()])
    groups = map(GroupRow._make, _numbered(wreck, dump.SCOPES, slots))
    dump.put(draft.engine, dump.SCOPES, [row for row in groups if not row.orphan and soundness.agrees(draft, row)])
    for page in _leading(wreck, dump.TOMBSTONES):
        draft.tables.add_tombstones((tag, position) for tag, position in page)
    for page in _leading(wreck, dump.EDGES):
        dump.put(draft.engine, dump.EDGES, page)


def _take_ledger(draft: Storage, sources: list[Engine]) -> list[Entry]:
    """Copy the ledger as far as its chain holds and it has its receipts."""
    following: dict[str, tuple[Entry, Values]] = {}
    for source in sources:
        for row in _numbered(source, dump.LEDGER, draft.keyring.head().position):
            if entry := soundness.entry_in(row):
                following[entry.previous] = entry, row
    entries, previous = [], chain.NO_HASH
    while found := following.get(previous.hex()):
        entry, row = found
        if entry.receipt and not _take_receipt(draft, sources, row):
            break
        dump.insert(draft.engine, dump.LEDGER, [row])
        entries.append(entry)
        previous = row[3]
    return entries


def _take_receipt(draft: Storage, sources: list[Engine], outcome: Values) -> bool:
    for source in sources:
        if (row := soundness.receipt_at(source, outcome[0])) and soundness.is_receipt_of(draft, outcome, row):
            dump.insert(draft.engine, dump.RECEIPTS, [row])
            return True
    return False


def _take_cases(draft: Storage, sources: list[Engine], entries: list[Entry]) -> None:
    """Rebuild the cases. The ledger says which are open, so that no case is closed by an outcome that was lost."""
    last = entries[-1].position
    stored = {row[0]: CaseRow(*row) for source in sources for row in _numbered(source, dump.CASES, last)}
    for entry in entries:
        if entry.event in (Event.INTENT, Event.GUARDED):
            receipt, case = draft.journal.newest_receipt(entry.position), stored.get(entry.position)
            is_open = receipt is None or not receipt.complete
            if is_open or case:
                retry = is_open and entry.event is Event.INTENT
                interrupted = case.interrupted if case else retry
                draft.journal.put_case(CaseRow(entry.position, is_open, retry, interrupted))


def _take_waiting(draft: Storage, sources: list[Engine], entries: list[Entry]) -> None:
    """Make every held key wait, or a case would destroy it.

    One whose forget is lost gets a new case in the key scan.
    """
    slots = draft.keyring.head().slots
    stored = {row[0]: Waiting(*row) for source in sources for row in _numbered(source, dump.WAITING, slots)}
    causes: dict[int, int] = {}
    for entry in entries:
        rekeyed = {key.slot for key in entry.rekeyed}
        causes |= {slot: Cause.REKEYED if slot in rekeyed else Cause.FORGOTTEN for slot in entry.held}
    left = [slot for slot in causes if draft.keyring.slot(slot).state is not State.DESTROYED]
    draft.tables.waiting.put([stored.get(slot) or Waiting(slot, int(causes[slot]), ANY_HOLD) for slot in left])


def _numbered(engine: Engine, table: Table, at_least: int) -> Iterator[Values]:
    """Yield the readable rows of a table with a number for its key, also those beyond a damaged page."""
    for start in count(0, PAGE):
        found = _between(engine, table, start, start + PAGE)
        if found is None:
            found = [row for key in range(start, start + PAGE) for row in _between(engine, table, key, key + 1) or ()]
        yield from found
        if start > at_least and not found and not _goes_on(engine, table, start):
            return


def _between(engine: Engine, table: Table, start: int, stop: int) -> list[Values] | None:
    try:
        found = engine.rows(f"{table.select} WHERE {table.key} >= ? AND {table.key} < ?", (start, stop))
    except Damaged:
        return None
    return [row for row in found if table.fits(row) and start <= row[0] < stop]


def _goes_on(engine: Engine, table: Table, start: int) -> bool:
    """Whether the table has later rows, as after a restore. The bound keeps a damaged key from being counted up to."""
    with suppress(Damaged):
        sql = f"SELECT 1 FROM {table.name} WHERE {table.key} BETWEEN ? AND ? LIMIT 1"
        return engine.one(sql, (start, start + (1 << 20))) is not None
    return False


def _leading(engine: Engine, table: Table) -> Iterator[list[Values]]:
    """Yield a table's pages up to the first damage. The keyring's labels give the rest."""
    with suppress(Damaged):
        yield from dump.pages(engine, table)
