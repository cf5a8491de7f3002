"""Opening a home's two sides together, and making a new home."""

from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

from unghost import disk
from unghost.errors import NO_HOME, KeyringError, StorageError
from unghost.keyring import folder, signing_key
from unghost.keyring.file import FileKeyring
from unghost.keyring.mirrored import MirroredKeyring
from unghost.keyring.protocol import Keyring, locked
from unghost.ledger import chain, dsse
from unghost.store import move_markers, servers
from unghost.store.custody import mirror_log
from unghost.store.engines import sqlite
from unghost.store.engines.protocol import Engine
from unghost.store.engines.sqlite import SqliteEngine
from unghost.store.locations import Layout
from unghost.store.policy_source import PolicyFile
from unghost.store.sql.journal import Journal
from unghost.store.sql.tables import Tables
from unghost.store.storage import Sides


def create_if_new(where: Layout, clock: Callable[[], float]) -> None:
    """Keys come first, so data without a keyring always means a lost keyring, and gets no new one."""
    if has_data(where):
        return
    if isinstance(where.data_at, Path):
        move_markers.refuse_moved(where.home)
    if not _has_keys(where):
        _refuse_leftover_data(where)
        folder.create_folder(where.keys) if isinstance(where.keys_at, Path) else servers.create_keys(where.keys_at)
    with ExitStack() as stack:
        keyring, signer = key_side(where, stack, None)
        if isinstance(where.data_at, Path):
            _create_folder_data(where, keyring, signer, clock)
        elif keyring.head().position == 0:  # Or these keys' data is elsewhere, or about to be restored.
            servers.create_data(where.data_at, lambda engine: _begin(engine, keyring, signer, clock))


def has_data(where: Layout) -> bool:
    return where.database.exists() if isinstance(where.data_at, Path) else servers.has_data(where.data_at)


def _has_keys(where: Layout) -> bool:
    if isinstance(where.keys_at, Path):
        return (where.keys / folder.KEYRING).exists()
    return servers.has_keys(where.keys_at)


def _refuse_leftover_data(where: Layout) -> None:
    left = isinstance(where.data_at, Path) and any(where.database.parent.rglob(f"{sqlite.FILE}*"))
    # The keyring is asked about last, since another process may be making this home right now.
    if left and not _has_keys(where):
        raise KeyringError(f"{where.database.parent} holds part of a home, but there is no keyring in {where.keys_at}.")


def _create_folder_data(where: Layout, keyring: Keyring, signer: dsse.Signer, clock: Callable[[], float]) -> None:
    with locked(keyring):
        move_markers.refuse_moved(where.home)  # A move may have held the lock.
        if where.database.exists() or keyring.head().position:
            return
        disk.make_folder(where.database.parent)
        draft = where.database.with_name(f"{sqlite.FILE}.new")
        for leftover in where.database.parent.glob(f"{draft.name}*"):
            leftover.unlink()
        with closing(SqliteEngine(draft, new=True)) as engine:
            _begin(engine, keyring, signer, clock)
            engine.one("PRAGMA journal_mode = WAL")
        disk.publish(draft, where.database)


def _begin(engine: Engine, keyring: Keyring, signer: dsse.Signer, clock: Callable[[], float]) -> None:
    engine.begin()
    Journal(engine, clock, signer).begin_home(keyring.home, keyring.stamp())
    engine.commit()


def attach(where: Layout, clock: Callable[[], float]) -> Sides:
    """Open both sides, and check that they belong together."""
    with ExitStack() as on_failure:
        data = _data_side(where, on_failure)
        keyring, signer = key_side(where, on_failure, data)
        engine = data.engine
        sides = Sides(engine, Tables(engine), Journal(engine, clock, signer), keyring, signer, data.policy, clock)
        _require_same_home(where, sides)
        if isinstance(keyring, MirroredKeyring):
            keyring.copies.logged = lambda: mirror_log.highest(engine)
            _keep_public_key(where, signer)
        on_failure.pop_all()
    return sides


def _data_side(where: Layout, stack: ExitStack) -> servers.DataSide:
    if not isinstance(where.data_at, Path):
        return servers.data_side(where.data_at, stack) or _no_data(where)
    move_markers.refuse_moved(where.home)
    if not where.database.exists():
        _no_data(where)
    return servers.DataSide(stack.enter_context(closing(SqliteEngine(where.database))), PolicyFile(where.home), None)


def key_side(where: Layout, stack: ExitStack, data: servers.DataSide | None) -> tuple[Keyring, dsse.Signer]:
    """Without `data`, a key folder's mirrors are left alone, and a cluster's lock cannot be taken."""
    if not isinstance(where.keys_at, Path):
        return servers.key_side(where, where.keys_at, stack, data)
    keyring = stack.enter_context(closing((MirroredKeyring if data else FileKeyring)(where.keys)))
    return keyring, signer_of(where)


def signer_of(where: Layout) -> dsse.Signer:
    if not isinstance(where.keys_at, Path):
        return servers.signer_of(where.keys_at)
    if isinstance(where.data_at, Path) and not where.keys.exists():
        move_markers.refuse_moved(where.home)
        if not where.database.exists():
            _no_data(where)
    keys = where.keys
    return dsse.Signer(
        lambda: dsse.SigningKeys(signing_key.load(keys), tuple(signing_key.public_keys(keys).values())),
        partial(signing_key.edition, str(keys)),
    )


def _keep_public_key(where: Layout, signer: dsse.Signer) -> None:
    """The first releases kept only the private key, and its loss would leave their receipts unverifiable."""
    if not signer.keys.published:
        with suppress(OSError):
            signing_key.publish(where.keys, signer.public_key)


def _no_data(where: Layout) -> NoReturn:
    if not _has_keys(where):
        raise StorageError(NO_HOME.format(where.data_at))
    missing = where.database if isinstance(where.data_at, Path) else f"The data in {where.data_at}"
    raise StorageError(
        f"{missing} is missing, but {where.keys_at} holds a home's keys. Run `unghost restore BACKUP`. "
        "To start anew, use another place for the keys."
    )


def _require_same_home(where: Layout, sides: Sides) -> None:
    if sides.journal.standing().home != sides.keyring.home:
        raise KeyringError(f"The keyring in {where.keys_at} belongs to another home. Put this home's keyring back.")
    first = sides.journal.link(1)
    created = chain.parse(first) if first else None
    if created and created.signer != sides.signer.fingerprint and not _was_rotated(sides, created):
        raise KeyringError(f"The signing key in {where.keys_at} belongs to another home.")


def _was_rotated(sides: Sides, created: chain.Entry) -> bool:
    """Older data does not know the current key at all."""
    if not sides.keyring.traits.on_server:
        return sides.signer.public_key in sides.signer.keys.published
    # There the public keys are in the same secret, so another home's would vouch for itself.
    named = {entry.signer for entry in (created, *sides.journal.entries(chain.Event.SIGNER_CHANGED))}
    return not named.isdisjoint(map(dsse.fingerprint, sides.signer.trusted()))
