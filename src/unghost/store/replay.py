"""Bringing the keyring up to the ledger: destroying every key that the entries past the keyring's head name.

This is for entries that get no receipt, such as a hold's release, and for a keyring that was rolled back.
"""

import itertools
from collections.abc import Iterator

from unghost.errors import KeyringError
from unghost.keyring.protocol import Destruction
from unghost.keyring.slots import Cause, State
from unghost.ledger import chain
from unghost.ledger.chain import Event
from unghost.store.sql import journal
from unghost.store.sql.journal import LedgerState
from unghost.store.storage import Storage


def advance(storage: Storage) -> None:
    """Carry out the entries past the keyring's head, and move the head to the last of them."""
    head, state = storage.keyring.head(), storage.journal.state()
    if state.position > head.position:
        destroy(storage, undestroyed(storage, head.position, []), state)


def undestroyed(
    storage: Storage, after: int, revived: list[int], needed_after: int | None = 0
) -> Iterator[Destruction]:
    """Yield the keys that the ledger calls destroyed and the keyring does not.

    Adds to `revived` the forgets that have a live one. A damaged entry is an error only past
    `needed_after`; before that the keyring has carried it out, and `doctor` reports it.
    """
    for link in storage.journal.links(after):
        needed = needed_after is not None and link.position > needed_after
        entry = chain.require(link, link.position) if needed else chain.parse(link)
        if entry is None:
            continue
        if not after:  # A process that died may have left them, and they revive nothing.
            yield from (
                key for key in journal.left_for_later(entry) if storage.keyring.slot(key.ref.slot).is_live(key.ref)
            )
        for key in journal.destructions(entry):
            slot = storage.keyring.slot(key.ref.slot)
            if slot.is_live(key.ref) and entry.event in (Event.INTENT, Event.CARRIED_OVER):
                revived.append(entry.position)
            # Past the head, a marker may not be the whole of it: a key server also keeps older versions.
            if (
                (after and slot.id == key.ref.id)
                or slot.is_live(key.ref)
                or slot.state is State.DAMAGED
                or (key.cause is not Cause.HELD and slot.is_held(key.ref))
            ):
                yield key


def destroy(storage: Storage, to_destroy: Iterator[Destruction], reached: LedgerState | None) -> None:
    """Destroy keys, and only then move the head. A power cut could keep the head alone, and nothing would retry."""
    try:
        if first := next(to_destroy, None):
            storage.keyring.destroy(itertools.chain([first], to_destroy))
        if reached:
            storage.keyring.destroy((), (reached.position, reached.hash))
    except OSError as error:
        raise KeyringError(f"Cannot bring the keyring up to date with the ledger: {error.strerror}.") from None
