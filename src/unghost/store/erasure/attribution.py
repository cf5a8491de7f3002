"""Knowing which records an integration stored without being told whose they are.

No forget of a person reaches those, so each must say that they exist. Their namespace gets a note, which goes with it.
"""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from urllib.parse import unquote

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
_UNOWNED = "unowned"
_CAUGHT_UP = ("noted",)
_ALL_WRITERS = ("all writers",)  # Everybody who has written this namespace's shared record has a note on it.
_ENOUGH = 1000  # Counting stops here, so a caution says "at least".
_PAGE = 256


def note(storage: Storage, allocation: KeyAllocation, namespaces: Iterable[Namespace]) -> None:
    """Note that these namespaces, which exist, have such records."""
    for namespace in namespaces:
        for slot in groups.slots_of(storage, Kind.NAMESPACE, namespace) if namespace else [None]:
            groups.add_note(storage, allocation, Kind.NAMESPACE, slot, _UNATTRIBUTED)


def note_unowned(storage: Storage, allocation: KeyAllocation, namespace: Namespace) -> None:
    """Note that records here have subjects, but not the person whose they are. A label may name that person."""
    for path in _prefixes([namespace]):
        for slot in groups.slots_of(storage, Kind.NAMESPACE, path):
            groups.add_note(storage, allocation, Kind.NAMESPACE, slot, (_UNOWNED, path[-1]))


def has_writers(storage: Storage, namespace: Namespace, subjects: Iterable[str]) -> bool:
    """Whether `note_writers` has nothing to add."""
    slots = groups.slots_of(storage, Kind.NAMESPACE, namespace)
    return all(slots & groups.noted(storage, (*_UNATTRIBUTED, subject)) for subject in subjects)


def note_writers(storage: Storage, namespace: Namespace, key: str, subjects: Iterable[str]) -> None:
    """Note that these people are about to write a record that is nobody's. The notes outlast their own records."""
    with storage.transaction() as allocation:
        slot = groups.ensure(storage, allocation, Kind.NAMESPACE, namespace)[-1].row.slot
        if not _has_record(storage, namespace, key):
            groups.add_note(storage, allocation, Kind.NAMESPACE, slot, _ALL_WRITERS)
        for subject in subjects:
            groups.add_note(storage, allocation, Kind.NAMESPACE, slot, (*_UNATTRIBUTED, subject))


def _has_record(storage: Storage, namespace: Namespace, key: str) -> bool:
    return bool((tag := groups.record_tag(storage, namespace, key)) and storage.tables.tagged(tag))


def _apps_with_unknown_writers(storage: Storage, subject: str) -> set[int]:
    """Find the ADK apps that a person uses and whose state was imported, or written by a release without notes."""
    kinds = storage.tables.alike(sorted(groups.slots_of(storage, Kind.SUBJECT, (subject,))))
    # The shortest path has "adk", the app, the user and the subject. One of a user's sessions stands for them all.
    deep = {tuple(refs[:-2]): kind for kind in kinds if len(refs := unpack_refs(kind.groups)) >= 4}
    paths = [path for path, _ in names_of(storage, deep.values())] if deep else []
    apps = {path[: at + 2] for path in paths for at, label in enumerate(path[:-2]) if label == "adk"}
    shared = (app for app in apps if _has_record(storage, app, "state"))
    slots = {slot for app in shared for slot in groups.slots_of(storage, Kind.NAMESPACE, app)}
    return slots and slots - groups.noted(storage, _ALL_WRITERS)


def count(storage: Storage, subject: str) -> int:
    """Count such records, which may be this person's."""
    noted = groups.noted(storage, _UNATTRIBUTED)
    found = list(_without_subjects(storage, noted))
    if None in noted:
        found += [kind for kind in storage.tables.alike(None) if not kind.groups]
    labelled = groups.noted(storage, (*_UNATTRIBUTED, subject)) | _apps_with_unknown_writers(storage, subject)
    found += _without_subjects(storage, labelled, below=True)
    if unowned := sorted(slot for slot in groups.noted(storage, (_UNOWNED, subject)) if slot is not None):
        own, kinds = groups.slots_of(storage, Kind.SUBJECT, (subject,)), storage.tables.alike(unowned)
        found += [kind for kind in kinds if own.isdisjoint(ref.slot for ref in unpack_refs(kind.groups))]
    return sum({kind.groups: kind.size for kind in found}.values())


def count_app_state(storage: Storage, namespace: Namespace) -> int:
    """Count the shared state that stays above a namespace, if that is an ADK user's and the user wrote some."""
    if namespace[-3:-2] != ("adk",):
        return 0
    written = groups.noted(storage, (*_UNATTRIBUTED, unquote(namespace[-1])))
    app = written & groups.slots_of(storage, Kind.NAMESPACE, namespace[:-1])
    return sum(kind.size for kind in _without_subjects(storage, app))


def count_unplaced(storage: Storage) -> int:
    """Count such records of the conversations that are in nobody's namespace either."""
    tops = {slot for label in integration_labels() for slot in groups.slots_of(storage, Kind.NAMESPACE, (label,))}
    kinds = _without_subjects(storage, groups.noted(storage, _UNATTRIBUTED)) if tops else ()
    return sum(kind.size for kind in kinds if unpack_refs(kind.groups)[0].slot in tops)


def _without_subjects(storage: Storage, noted: set[int | None], *, below: bool = False) -> Iterator[Alike]:
    slots, total = sorted(slot for slot in noted if slot is not None), 0
    for start in range(0, len(slots), _PAGE):
        # A record's subjects, if it has any, follow its namespace.
        last = {kind: unpack_refs(kind.groups)[-1].slot for kind in storage.tables.alike(slots[start : start + _PAGE])}
        people = storage.tables.subjects_among(list(last.values()))
        found = [kind for kind, slot in last.items() if slot not in people and (below or slot in noted)]
        yield from found
        if (total := total + sum(kind.size for kind in found)) >= _ENOUGH:
            return


def integration_labels() -> set[str]:
    """Return the namespace labels that integrations add. A broken package must not stop a forget by name."""
    with suppress(InvalidInput):
        return {layout.label for layout in layouts.known()} - {""}
    return {"langgraph", "openai-sessions", "anthropic-memory"}


def names_of(storage: Storage, kinds: Iterable[Alike]) -> Iterator[tuple[Namespace, tuple[str, ...]]]:
    """Open one record of each kind for its namespace and subjects. Another's damage must not stop a forget."""
    with suppress(StorageError):
        for each in select.opened(storage, [kind.sample for kind in kinds]):
            yield each.payload.namespace, each.payload.subjects


def catch_up(storage: Storage) -> None:
    """Give a home from before notes its notes, once. This opens one record of each namespace and set of subjects.

    An item of LangGraph's store or of MCP looks like any record. So those without a subject count for the people
    whom their namespace's labels name, as `users/alice` does Alice.
    """
    created = (link := storage.journal.link(1)) and chain.parse(link)
    if not created or created.notes or groups.noted(storage, _CAUGHT_UP):
        return
    labels, names = integration_labels(), list(names_of(storage, storage.tables.alike(None)))
    with storage.transaction() as allocation:
        note(storage, allocation, {path for path, subjects in names if not subjects and labels.intersection(path)})
        for path in _prefixes(path for path, subjects in names if not subjects):
            for slot in groups.slots_of(storage, Kind.NAMESPACE, path):
                groups.add_note(storage, allocation, Kind.NAMESPACE, slot, (*_UNATTRIBUTED, path[-1]))
        named = [(Kind.NAMESPACE, path) for path in _prefixes(path for path, _ in names)]
        for kind, path in named + list({(Kind.SUBJECT, (name,)) for _, subjects in names for name in subjects}):
            parent = min(groups.slots_of(storage, kind, path[:-1]), default=None) if path[:-1] else None
            for slot in groups.slots_of(storage, kind, path):
                groups.note_spelling(storage, allocation, kind, parent, slot, path[-1])
        groups.add_note(storage, allocation, Kind.NAMESPACE, None, _CAUGHT_UP)


def _prefixes(paths: Iterable[Namespace]) -> set[Namespace]:
    return {path[:depth] for path in paths for depth in range(1, len(path) + 1) if path[0]}
