"""Knowing which records an integration stored without being told whose they are.

No forget of a person reaches those, so each must say that they exist. Their namespace gets a note, which goes with it.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress

from unghost.errors import InvalidInput, StorageError
from unghost.keyring.slots import Kind
from unghost.ledger import chain
from unghost.rules.names import Namespace
from unghost.store import groups
from unghost.store.crypto import unpack_refs
from unghost.store.erasure import layouts, select
from unghost.store.sql.tables import Alike
from unghost.store.storage import KeyAllocation, Storage

_UNATTRIBUTED = ("unattributed",)
_CAUGHT_UP = ("noted",)
_ENOUGH = 1000  # Counting stops here, so a caution says "at least".
_PAGE = 256


def note(storage: Storage, allocation: KeyAllocation, namespaces: Iterable[Namespace]) -> None:
    """Note that these namespaces, which exist, have such records."""
    for namespace in namespaces:
        for slot in groups.slots_of(storage, Kind.NAMESPACE, namespace) if namespace else [None]:
            groups.add_note(storage, allocation, Kind.NAMESPACE, slot, _UNATTRIBUTED)


def count(storage: Storage, *, unplaced: bool = False) -> int:
    """Count such records. `unplaced` takes only the conversations that are in nobody's namespace either."""
    noted, total = groups.noted(storage, _UNATTRIBUTED), 0
    if None in noted and not unplaced:
        total += sum(alike.size for alike in storage.tables.alike(None) if not alike.groups)
    slots = sorted(slot for slot in noted if slot is not None)
    tops = _top_level(storage) if unplaced and slots else None
    if tops == set():
        return 0
    for start in range(0, len(slots), _PAGE):
        page = slots[start : start + _PAGE]
        for alike in storage.tables.alike(page):
            refs = unpack_refs(alike.groups)  # Its subjects, if it had any, would follow its namespace.
            total += alike.size if refs[-1].slot in page and (tops is None or refs[0].slot in tops) else 0
        if total >= _ENOUGH:
            break
    return total


def integration_labels() -> set[str]:
    """Return the namespace labels that integrations add. A broken package must not stop a forget by name."""
    with suppress(InvalidInput):
        return {layout.label for layout in layouts.known()} - {""}
    return {"langgraph", "openai-sessions", "anthropic-memory"}


def _top_level(storage: Storage) -> set[int]:
    return {slot for label in integration_labels() for slot in groups.slots_of(storage, Kind.NAMESPACE, (label,))}


def names_of(storage: Storage, kinds: Iterable[Alike]) -> Iterator[tuple[Namespace, tuple[str, ...]]]:
    """Open one record of each kind for its namespace and subjects. Another's damage must not stop a forget."""
    with suppress(StorageError):
        for each in select.opened(storage, [kind.sample for kind in kinds]):
            yield each.payload.namespace, each.payload.subjects


def catch_up(storage: Storage) -> None:
    """Give a home from before notes its notes, once. This opens one record of each namespace and set of subjects.

    An item of LangGraph's store or of MCP looks like any record, so only a later write gets its namespace noted.
    """
    created = (link := storage.journal.link(1)) and chain.parse(link)
    if not created or created.notes or groups.noted(storage, _CAUGHT_UP):
        return
    labels, names = integration_labels(), list(names_of(storage, storage.tables.alike(None)))
    with storage.transaction() as allocation:
        note(storage, allocation, {path for path, subjects in names if not subjects and labels.intersection(path)})
        for subject in {subject for _, subjects in names for subject in subjects}:
            for slot in groups.slots_of(storage, Kind.SUBJECT, (subject,)):
                groups.note_spelling(storage, allocation, slot, subject)
        groups.add_note(storage, allocation, Kind.NAMESPACE, None, _CAUGHT_UP)
