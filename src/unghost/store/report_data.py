"""Copying what a report needs out of a home. Signatures are checked afterwards, so that writers need not wait."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple, TypeVar

from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PublicKey
from msgspec import Struct

from unghost.errors import StorageError
from unghost.ledger import chain
from unghost.ledger.chain import Link
from unghost.ledger.receipts import Signer
from unghost.store import records
from unghost.store.engines.sqlite import SqliteEngine
from unghost.store.erasure import holds
from unghost.store.erasure.cases import case_of
from unghost.store.home import in_snapshot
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


class Terms(Struct, frozen=True):
    """Who answers for an open case, and by when."""

    owner: str | None
    deadline: float | None


class State(Struct, frozen=True):
    """What a report needs and the ledger does not show. An evidence file holds it, so field names are a format."""

    now: float
    owner: str | None
    cases: dict[int, Terms | None]  # The open ones, by their intent's position. None where that is damaged.
    holds: list[Hold] | None
    shadows: records.Shadows | None
    restore_pending: bool
    errors: list[str]


@dataclass(frozen=True)
class Snapshot:
    home: str
    signer: str  # The fingerprint of the key that vouches for it.
    trusted: list[Ed25519PublicKey]
    links: list[Link]
    receipts: list[StoredReceipt]
    state: State


def signer_of(memory: Memory) -> Signer:
    return home_of(memory).read(lambda storage: storage.signer)


def take(memory: Memory) -> Snapshot:
    home = home_of(memory)
    try:
        return home.read_settled(lambda storage: _copy(storage, []))
    except StorageError as error:
        errors = [str(error)]
    # Damage can stop every change to a home, and that is when its owner most needs to see what is left.
    return home.read(partial(in_snapshot, lambda storage: _copy(storage, errors)))


def _copy(storage: Storage, errors: list[str]) -> Snapshot:
    def readable(part: Callable[[Storage], _T]) -> _T | None:
        try:
            return part(storage)
        except StorageError as error:
            errors.append(str(error))
            return None

    links, receipts = list(storage.journal.links()), _stored_receipts(storage)
    state = State(
        now=storage.clock(),
        owner=storage.policy.owner,
        cases={position: _terms(storage, position) for position in storage.journal.open_cases()},
        holds=readable(holds.listed),
        shadows=readable(sweep.due_shadows),
        restore_pending=bool(readable(lambda storage: storage.journal.state().restore_pending)),
        errors=errors,
    )
    signer = storage.signer
    return Snapshot(storage.keyring.home.hex(), signer.fingerprint, signer.trusted(), links, receipts, state)


def _stored_receipts(storage: Storage) -> list[StoredReceipt]:
    """Read every receipt unchecked, since the journal's own reader stops at the first that is damaged."""
    # In SQLite, damage can turn it into text that does not decode.
    column = "CAST(envelope AS BLOB)" if isinstance(storage.engine, SqliteEngine) else "envelope"
    rows = storage.engine.rows(f"SELECT position, intent, {column} FROM receipts ORDER BY position")
    return list(map(StoredReceipt._make, rows))


def _terms(storage: Storage, position: int) -> Terms | None:
    link = storage.journal.link(position)
    intent = chain.parse(link) if link else None
    case = case_of(storage, intent, None) if intent else None
    return Terms(case.owner, case.deadline) if case else None
