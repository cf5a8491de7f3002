"""Filling a schema in PostgreSQL with a home's rows. Every step can be repeated.

Until `admit`, the row that names the home holds a claim. No keyring fits it, and nobody makes a home in its place.
"""

from collections.abc import Iterator
from contextlib import closing
from itertools import zip_longest

from unghost.errors import StorageError
from unghost.keyring.vault.arrival import Found
from unghost.store import servers
from unghost.store.engines.postgres import sessions
from unghost.store.engines.postgres.address import PostgresAddress
from unghost.store.engines.postgres.engine import Missing, PostgresEngine
from unghost.store.engines.protocol import Engine
from unghost.store.move_markers import CLAIMED
from unghost.store.sql import dump
from unghost.store.sql.dump import STATE, TABLES, Table, Values
from unghost.store.sql.tables import Tables


def look(address: PostgresAddress, claim: str, home: bytes) -> Found:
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


def stake(address: PostgresAddress, claim: str) -> None:
    servers.create_data(address, lambda engine: dump.insert(engine, STATE, [(_id(claim), b"", 0, 0)]))
    with closing(PostgresEngine(address)) as engine:
        _require_claimed(engine, claim)


def fill(address: PostgresAddress, claim: str, source: Engine, policy: str) -> None:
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


def admit(address: PostgresAddress, claim: str, home: bytes) -> None:
    with closing(PostgresEngine(address)) as engine:
        engine.begin()
        engine.rows("UPDATE state SET home = ? WHERE home = ?", (home, _id(claim)))
        engine.commit()


def vacate(address: PostgresAddress, claim: str) -> None:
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
