"""Copying what a report needs out of a home. Signatures are checked afterwards, so that writers need not wait."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from unghost.errors import StorageError
from unghost.ledger import chain
from unghost.ledger.chain import Link
from unghost.ledger.receipts import Case, Signer
from unghost.store import records
from unghost.store.engines.sqlite import SqliteEngine
from unghost.store.erasure import holds
from unghost.store.erasure.cases import case_of
from unghost.store.memory import Memory, home_of
from unghost.store.records import Hold
from unghost.store.retention import sweep
from unghost.store.storage import Storage

_T = TypeVar("_T")


class StoredReceipt(NamedTuple):
    """Not yet verified."""

    position: int
    intent: int
    envelope: bytes


@dataclass(frozen=True)
class Snapshot:
    now: float
    home: str
    owner: str | None
    signer: Signer
    links: list[Link]
    receipts: list[StoredReceipt]
    cases: dict[int, Case | None]  # The open ones, by their intent's position. None where that is damaged.
    holds: list[Hold] | None
    shadows: records.Shadows | None
    restore_pending: bool
    errors: list[str]


def take(memory: Memory) -> Snapshot:
    home = home_of(memory)
    try:
        with home.exclusive() as storage:
            return _copy(storage, [])
    except StorageError as error:
        errors = [str(error)]
    # Damage can stop every change to a home, and that is when its owner most needs to see what is left.
    return home.read(lambda storage: _copy(storage, errors))


def _copy(storage: Storage, errors: list[str]) -> Snapshot:
    def readable(part: Callable[[Storage], _T]) -> _T | None:
        try:
            return part(storage)
        except StorageError as error:
            errors.append(str(error))
            return None

    with storage.snapshot():
        return Snapshot(
            now=storage.clock(),
            home=storage.keyring.home.hex(),
            owner=storage.policy.owner,
            signer=storage.signer,
            links=list(storage.journal.links()),
            receipts=_stored_receipts(storage),
            cases={position: _case(storage, position) for position in storage.journal.open_cases()},
            holds=readable(holds.listed),
            shadows=readable(sweep.due_shadows),
            restore_pending=bool(readable(lambda storage: storage.journal.state().restore_pending)),
            errors=errors,
        )


def _stored_receipts(storage: Storage) -> list[StoredReceipt]:
    """The journal's own reader stops at the first that is damaged."""
    # In SQLite, damage can turn it into text that does not decode.
    column = "CAST(envelope AS BLOB)" if isinstance(storage.engine, SqliteEngine) else "envelope"
    rows = storage.engine.rows(f"SELECT position, intent, {column} FROM receipts ORDER BY position")
    return list(map(StoredReceipt._make, rows))


def _case(storage: Storage, position: int) -> Case | None:
    """For its owner and deadline. Its status comes from the audit."""
    link = storage.journal.link(position)
    intent = chain.parse(link) if link else None
    return case_of(storage, intent, None) if intent else None
