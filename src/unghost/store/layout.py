"""Where a home keeps its files, and how a new one is made."""

import os
import re
from collections.abc import Callable
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass
from pathlib import Path

from unghost import disk
from unghost.errors import InvalidInput, KeyringError, StorageError
from unghost.keyring import folder, signing
from unghost.keyring.file import FileKeyring
from unghost.keyring.mirrored import MirroredKeyring
from unghost.ledger import chain, dsse
from unghost.store.aging.policy_file import PolicyFile
from unghost.store.custody import mirror_log, signposts
from unghost.store.engines import sqlite
from unghost.store.engines.sqlite import SqliteEngine
from unghost.store.sides import Sides
from unghost.store.sql.journal import Journal
from unghost.store.sql.tables import Tables

Location = str | os.PathLike[str]

_UNUSABLE = re.compile("[\0\ud800-\udc7f\udd00-\udfff]")  # Surrogates in between stand for a file name's bytes.


@dataclass(frozen=True)
class Layout:
    home: Path
    keys: Path

    @property
    def database(self) -> Path:
        return self.home / "data" / sqlite.FILE


def locate(home: Location, keys: Location | None) -> Layout:
    root = path(home, "The home")
    layout = Layout(root, root / "keys" if keys is None else path(keys, "The key folder"))
    data, key_folder = (Path(os.path.realpath(side)) for side in (layout.database.parent, layout.keys))
    if key_folder.is_relative_to(data) or data.is_relative_to(key_folder):
        raise InvalidInput("The keys must lie apart from the data, or every backup would undo later forgets.")
    return layout


def path(location: object, what: str) -> Path:
    text = os.fspath(location) if isinstance(location, str | os.PathLike) else None
    if not isinstance(text, str) or not text or _UNUSABLE.search(text):
        raise InvalidInput(f"{what} must be a path.")
    if "://" in text:
        raise InvalidInput(f"{what} must be a path. This version of unghost opens no URLs.")
    return Path(os.path.expanduser(text)).absolute()


def create_if_new(layout: Layout, clock: Callable[[], float]) -> None:
    """Keys come first, so data without a keyring always means a lost keyring, and gets no new one."""
    if layout.database.exists():
        return
    signposts.refuse_moved(layout.home)
    if not (layout.keys / folder.KEYRING).exists():
        _refuse_leftover_data(layout)
        folder.create_folder(layout.keys)
    with closing(FileKeyring(layout.keys)) as keyring:
        keyring.lock.acquire(wait=True)
        try:
            signposts.refuse_moved(layout.home)  # A move may have held the lock.
            if not layout.database.exists() and keyring.head().position == 0:
                _create_data(layout, keyring, clock)
        finally:
            keyring.lock.release()


def _refuse_leftover_data(layout: Layout) -> None:
    data = layout.database.parent
    # The keyring is asked about last, since another process may be making this home right now.
    if data.is_dir() and any(data.rglob(f"{sqlite.FILE}*")) and not (layout.keys / folder.KEYRING).exists():
        raise KeyringError(f"{data} holds part of a home, but there is no keyring in {layout.keys}.")


def _create_data(layout: Layout, keyring: FileKeyring, clock: Callable[[], float]) -> None:
    disk.make_folder(layout.database.parent)
    draft = layout.database.with_name(f"{sqlite.FILE}.new")
    for leftover in layout.database.parent.glob(f"{draft.name}*"):
        leftover.unlink()
    with closing(SqliteEngine(draft, new=True)) as engine:
        engine.begin()
        Journal(engine, clock, signer_of(layout)).begin_home(keyring.home, keyring.stamp())
        engine.commit()
        engine.one("PRAGMA journal_mode = WAL")
    disk.publish(draft, layout.database)


def attach(layout: Layout, clock: Callable[[], float]) -> Sides:
    """Open both sides, and check that they belong together."""
    signposts.refuse_moved(layout.home)
    _require_data(layout)
    with ExitStack() as on_failure:
        keyring = on_failure.enter_context(closing(MirroredKeyring(layout.keys)))
        signer = signer_of(layout)
        engine = on_failure.enter_context(closing(SqliteEngine(layout.database)))
        journal = Journal(engine, clock, signer)
        sides = Sides(engine, Tables(engine), journal, keyring, signer, PolicyFile(layout.home), clock)
        _require_same_home(layout, sides)
        keyring.copies.logged = lambda: mirror_log.highest(engine)
        _keep_public_key(layout, signer)
        on_failure.pop_all()
    return sides


def signer_of(layout: Layout) -> dsse.Signer:
    if not layout.keys.exists():
        signposts.refuse_moved(layout.home)
        _require_data(layout)
    return dsse.Signer(
        lambda: dsse.SigningKeys(signing.load(layout.keys), tuple(signing.public_keys(layout.keys).values())),
        lambda: signing.edition(layout.keys),
    )


def _keep_public_key(layout: Layout, signer: dsse.Signer) -> None:
    """The first releases kept only the private key, and its loss would leave their receipts unverifiable."""
    if not signer.keys.published:
        with suppress(OSError):
            signing.publish(layout.keys, signer.public_key)


def _require_data(layout: Layout) -> None:
    if layout.database.exists():
        return
    if not (layout.keys / folder.KEYRING).exists():
        raise StorageError(f"There is no unghost home at {layout.home}. A first write or import makes one.")
    raise StorageError(
        f"{layout.database} is missing, but {layout.keys} holds a home's keys. Run `unghost restore BACKUP`. "
        "To start anew, use another key folder."
    )


def _require_same_home(layout: Layout, sides: Sides) -> None:
    if sides.journal.standing().home != sides.keyring.home:
        raise KeyringError(f"The keyring in {layout.keys} belongs to another home. Put this home's keyring back.")
    first = sides.journal.link(1)
    created = chain.parse(first) if first else None
    rotated = sides.signer.public_key in sides.signer.keys.published
    if created and created.signer != sides.signer.fingerprint and not rotated:
        raise KeyringError(f"The signing key in {layout.keys} belongs to another home.")
