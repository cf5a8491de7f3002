"""For how long the key server's snapshots are kept. That belongs to the home, and not to one client's URL.

The longest declaration holds until the owner shortens it. It is in the ledger and in the keyring's head, so that it
outlives the rollback of either.
"""

import re

from unghost.errors import InvalidInput
from unghost.keyring.paged.head import FOREVER, longest
from unghost.keyring.paged.keyring import PagedKeyring
from unghost.ledger.chain import Event
from unghost.ledger.receipts import statement_of
from unghost.store import replay
from unghost.store.storage import Storage

_IN_A_RECEIPT = re.compile(r"declared to be kept for ([0-9.e+-]+) days")


def recall(storage: Storage) -> None:
    """Put the ledger's declaration into a head that lacks it, as must be done before any forget is judged."""
    if isinstance(keyring := storage.keyring, PagedKeyring):
        logged = _logged(storage)
        keyring.declare(_in_open_cases(storage) if logged is None else logged)


def look_for_replica(storage: Storage) -> None:
    """Note in the head if the key server's settings show a replica, which counts as a snapshot without an end."""
    if isinstance(keyring := storage.keyring, PagedKeyring):
        keyring.look_for_copies()


def settle(storage: Storage) -> None:
    """Bring the head and the ledger up to the longest declaration. The caller holds the lock."""
    recall(storage)
    if (kept := storage.keyring.traits.snapshots) and kept != _logged(storage):
        _log(storage, kept)


def shorten(storage: Storage, kept: float) -> None:
    """Put the owner's word in the place of every earlier one. A crash in between leaves the longer in force."""
    keyring = paged(storage)
    if (in_url := keyring.store.address.snapshots) and in_url > kept:
        raise InvalidInput(f"The keys' URL still says {described(in_url)}. Change it first, for every client.")
    if keyring.store.copies().replicated:
        raise InvalidInput("The bucket still replicates the keys. End that, and destroy the replica, first.")
    _log(storage, kept)
    keyring.follower.declare_only(kept)


def paged(storage: Storage) -> PagedKeyring:
    if not isinstance(storage.keyring, PagedKeyring):
        raise InvalidInput("Snapshots are declared only for keys in a bucket or in Vault.")
    return storage.keyring


def described(kept: float | None) -> str:
    if kept is None:
        return "not declared"
    if kept >= FOREVER:
        return "kept without an end, since the bucket was replicated"
    return f"declared to be kept for {kept / 86400:g} days" if kept else "declared as none"


def _logged(storage: Storage) -> float | None:
    return next((entry.snapshots for entry in storage.journal.entries(Event.SNAPSHOTS_DECLARED)[-1:]), None)


def _log(storage: Storage, kept: float) -> None:
    with storage.transaction():
        storage.journal.append(Event.SNAPSHOTS_DECLARED, snapshots=kept)
    replay.advance(storage)


def _in_open_cases(storage: Storage) -> float | None:
    """Find the longest declaration in the open cases' receipts.

    A home from before the ledger kept declarations has them only there.
    """
    statements = (statement_of(receipt) for _, receipt in storage.journal.open_intents() if receipt)
    found = (_IN_A_RECEIPT.fullmatch(check.result) for each in statements for check in each.checked)
    return longest(*(float(match[1]) * 86400 for match in found if match))
