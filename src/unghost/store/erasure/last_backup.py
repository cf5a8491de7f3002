"""What a home knows of its backups, which lose every record that gets a new key after them.

The note is a row among the tombstones, under a tag that no name can have. That table keeps the highest position for
a tag, and travels with every backup, restore and move. A ledger entry would move the keyring's head, and so make
the backup itself look rolled back.
"""

from contextlib import suppress

from unghost.errors import StorageError
from unghost.ledger import chain
from unghost.store.storage import Storage

_TAG = b"backed-up"  # The tag of a name has 16 bytes.
_PATIENCE = 2.0  # Seconds that the note waits for another writer.


def note(storage: Storage, position: int) -> None:
    """Note, inside a transaction, that a backup has the ledger up to this position."""
    storage.tables.add_tombstones([(_TAG, position)])


def try_to_note(storage: Storage, position: int) -> None:
    """Note a backup without the home's lock. On a full disk or a locked database the backup matters more."""
    with suppress(StorageError, OSError), storage.engine.impatient(_PATIENCE), storage.transaction():
        note(storage, position)


def position(storage: Storage) -> int | None:
    """Return how far the ledger goes in the newest backup that was noted, if any was."""
    return storage.tables.forgotten_at([_TAG]).get(_TAG)


def is_known(storage: Storage) -> bool:
    """Whether this home is known to have been backed up. One that was ever restored was."""
    return position(storage) is not None or storage.journal.state().restored_at > 0


def lacking(storage: Storage) -> int:
    """Count the records that got a new key since the last backup that was noted, and still have it."""
    entries = (chain.parse(link) for link in storage.journal.links(after=position(storage) or 0))
    keys = (key for entry in entries if entry for key in entry.remainders)
    return sum(storage.keyring.kept_key(key.slot) is not None for key in keys)
