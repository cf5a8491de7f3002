"""The two servers that a home moves to, and the filling of its schema in PostgreSQL. Every step can be repeated.

Until `admit_data`, the row that names the home holds a claim. No keyring fits it, and nobody makes a home there.
"""

from collections.abc import Iterator
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import zip_longest

from unghost.errors import Error, InvalidInput, StorageError
from unghost.keyring.vault import arrival
from unghost.keyring.vault.arrival import Found
from unghost.keyring.vault.client import Client
from unghost.store import connections
from unghost.store.engines.postgres import sessions
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.postgres.engine import Missing, PostgresEngine
from unghost.store.engines.protocol import Engine
from unghost.store.move_markers import CLAIMED, Departure
from unghost.store.sql import dump
from unghost.store.sql.dump import STATE, TABLES, Table, Values
from unghost.store.sql.tables import Tables


@dataclass(frozen=True)
class Destination:
    data: PostgresAddress
    vault: Client | None  # None if the keys are in Vault already.

    @property
    def names(self) -> tuple[str, str | None]:
        """For a note or a message, so without a user or a password."""
        schema = "" if self.data.schema == PostgresAddress.schema else f"?schema={self.data.schema}"
        return f"{self.data}{schema}", f"vault+{self.vault.address}" if self.vault else None

    def data_found(self, plan: Departure) -> Found:
        return _look_data(self.data, plan.claim, bytes.fromhex(plan.home))

    def keys_found(self, plan: Departure) -> Found | None:
        return arrival.look(self.vault, plan.claim, bytes.fromhex(plan.home)) if self.vault else None

    def is_that_of(self, plan: Departure) -> bool:
        """After a failover a server may have another name. The claim then shows that it is the same."""
        (data, keys), ours = self.names, (Found.CLAIM, Found.HOME)
        same_keys = keys == plan.target_keys or (plan.target_keys is not None and self.keys_found(plan) in ours)
        return same_keys and (data == plan.target or self.data_found(plan) in ours)

    def require_free(self, plan: Departure) -> None:
        for name, found in zip(self.names, (self.data_found(plan), self.keys_found(plan)), strict=True):
            if found in (Found.HOME, Found.OTHER):
                what = "a copy of this home" if found is Found.HOME else "another home, or something else"
                raise InvalidInput(f"{name} is not empty: it holds {what}. Name another schema or path.")

    def stake(self, plan: Departure) -> None:
        stake_data(self.data, plan.claim)
        if self.vault:
            arrival.stake(self.vault, plan.claim)

    def vacate_keys(self, plan: Departure) -> None:
        if self.vault:
            arrival.vacate(self.vault, plan.claim)

    def vacate_data(self, plan: Departure) -> bool:
        """Whether it could. The rows are only ciphertext, so a database that is lost need not keep a home shut."""
        with suppress(Error):
            if self.data_found(plan) is Found.CLAIM:
                _vacate_data(self.data, plan.claim)
            return True
        return False


def _look_data(address: PostgresAddress, claim: str, home: bytes) -> Found:
    try:
        engine = PostgresEngine(address)
    except Missing:
        return Found.OTHER if _has_tables(address) else Found.NOTHING
    with closing(engine):
        if state := engine.one("SELECT home FROM state"):
            return {_id(claim): Found.CLAIM, home: Found.HOME}.get(state[0], Found.OTHER)
        return Found.OTHER if any(engine.one(f"{table.select} LIMIT 1") for table in TABLES) else Found.NOTHING


def _has_tables(address: PostgresAddress) -> bool:
    with closing(sessions.connect(address)) as connection:
        return bool(connection.execute("SELECT 1 FROM pg_tables WHERE schemaname = %s", (address.schema,)).fetchone())


def stake_data(address: PostgresAddress, claim: str) -> None:
    connections.create_server_data(address, lambda engine: dump.insert(engine, STATE, [(_id(claim), b"", 0, 0)]))
    with closing(PostgresEngine(address)) as engine:
        _require_claimed(engine, claim)


def fill_data(address: PostgresAddress, claim: str, source: Engine, policy: str) -> None:
    """In one transaction, unless it is all there. Then every row is read back."""
    with closing(PostgresEngine(address)) as engine:
        if _holds(engine, claim, source, policy):
            return
        _empty(engine, claim)
        for table in TABLES:
            dump.insert(engine, table, _rows(source, table, claim))
        engine.rows("UPDATE policy SET text = ?", (policy,))
        engine.rows("UPDATE leases SET leased = ?", (Tables(source).slots_needed(),))
        engine.commit()
        if not _holds(engine, claim, source, policy):
            raise StorageError(f"The data in {address} does not read back as it was written.")


def admit_data(address: PostgresAddress, claim: str, home: bytes) -> None:
    with closing(PostgresEngine(address)) as engine:
        engine.begin()
        engine.rows("UPDATE state SET home = ? WHERE home = ?", (home, _id(claim)))
        engine.commit()


def _vacate_data(address: PostgresAddress, claim: str) -> None:
    """The empty tables stay, and any home can be made in them."""
    with closing(PostgresEngine(address)) as engine:
        _empty(engine, claim)
        engine.commit()


def _empty(engine: PostgresEngine, claim: str) -> None:
    """Begins a transaction, once that of a move which was killed has ended."""
    engine.begin()
    engine.one("SELECT pg_advisory_xact_lock(?)::text", (engine.lock_number,))
    _require_claimed(engine, claim)
    for table in TABLES:
        engine.rows(f"DELETE FROM {table.name}")
    engine.rows("UPDATE policy SET text = ''")
    engine.rows("UPDATE leases SET leased = 0")


def _holds(engine: Engine, claim: str, source: Engine, policy: str) -> bool:
    pairs = (zip_longest(_rows(source, table, claim), dump.rows(engine, table)) for table in TABLES)
    same = all(ours == theirs for table in pairs for ours, theirs in table)
    return same and engine.rows("SELECT text FROM policy") == [(policy,)]


def _rows(source: Engine, table: Table, claim: str) -> Iterator[Values]:
    """As PostgreSQL will have them."""
    for row in dump.rows(source, table):
        if table is STATE:
            yield (_id(claim), *row[1:])
        elif table is dump.RECEIPTS:  # Its text has no NUL. The signed envelope keeps the reference as it was.
            yield tuple(each.replace("\0", "\ufffd") if isinstance(each, str) else each for each in row)
        else:
            yield row


def _require_claimed(engine: PostgresEngine, claim: str) -> None:
    if engine.rows("SELECT home FROM state") != [(_id(claim),)]:
        raise StorageError(f"{engine.address} was taken for another home in the middle of the move.")


def _id(claim: str) -> bytes:
    return CLAIMED + claim.encode()
