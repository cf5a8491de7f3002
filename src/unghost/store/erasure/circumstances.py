"""What lies around a forget: whatever the person may have meant too, and whoever else it touches.

Nothing here changes anything. It only counts, and `rules.verdict` turns the counts into cautions.
"""

from collections import Counter
from collections.abc import Collection, Iterable

from msgspec.structs import replace

from unghost.keyring.slots import Kind
from unghost.ledger import chain
from unghost.rules.verdict import ORDINARY, Circumstances
from unghost.store import groups
from unghost.store.crypto import Row, unpack_refs
from unghost.store.erasure import attribution, last_backup
from unghost.store.erasure.select import EVERYWHERE, Area, Selection, Target
from unghost.store.storage import Storage


def of_forget(storage: Storage, target: Target, selection: Selection) -> Circumstances | None:
    """Look around a forget by name, before its rows go. Returns None if all is ordinary."""
    area = None if target.kind is Kind.RECORD else Area(target.kind, (*target.parents, target.name))
    found = _around(storage, selection, area, selection.rows.values())
    if not selection.found and target.kind is not Kind.SUBJECT:
        found = replace(found, still_open=_is_in_open_case(storage, target))
    if target.kind is Kind.NAMESPACE and (tag := groups.record_tag(storage, target.parents, target.name)):
        found = replace(found, namesakes=len({row.slot for row in storage.tables.tagged(tag)} - selection.rows.keys()))
    return None if found == ORDINARY else found


def of_keys(storage: Storage, selection: Selection) -> Circumstances | None:
    """Look around a forget of a list of keys. Returns None if all is ordinary."""
    tags = {row.tag for row in selection.rows.values()}
    missed = [each for each in selection.targets if groups.record_tag(storage, each.parents, each.name) not in tags]
    still_open = not selection.resumes and any(_is_in_open_case(storage, target) for target in missed)
    # If all keys miss, the status says so. Those of a forget that this one resumes have gone already.
    unmatched = len(missed) if selection.found and not selection.resumes else 0
    found = replace(_around(storage, selection, None, ()), still_open=still_open, unmatched_keys=unmatched)
    return None if found == ORDINARY else found


def of_matching(
    storage: Storage, selection: Selection, namespace: tuple[str, ...], subject: str | None, near: int, unknown: int
) -> Circumstances | None:
    """Look around a forget by condition. Returns None if all is ordinary."""
    going = selection.rows.values()
    found = _around(storage, selection, None if subject is None else Area(Kind.SUBJECT, (subject,)), going)
    if not selection.found:  # The records of an open case can no longer be compared with a condition.
        intents = map(storage.journal.entry, storage.journal.open_cases())
        own = (each for each in intents if each.event is chain.Event.INTENT)
        found = replace(found, still_open=any({key.slot for key in each.records} - set(each.held) for each in own))
    # The records that had the field may be those of a forget that is not complete.
    found = replace(found, near_matches=near, unknown_fields=0 if found.still_open or selection.resumes else unknown)
    if subject is None:
        found = replace(found, shared=_shared(storage, selection, going, None))
    if namespace:
        found = replace(found, similar_names=found.similar_names + _similar(storage, Area(Kind.NAMESPACE, namespace)))
    return None if found == ORDINARY else found


def of_revision(
    storage: Storage,
    selection: Selection,
    searched: Area | None,
    staying: Collection[int],
    emptied: Collection[int],
    near_misses: int,
    unread_files: int,
) -> Circumstances | None:
    """Look around a redaction, in which the rows `staying` get successors. Returns None if all is ordinary."""
    going = [row for slot, row in selection.rows.items() if slot not in staying or slot in emptied]
    # That a redacted record has left the backups is what was asked for, unless the home is known to have some.
    outdated = any(slot in selection.rekeyed for slot in staying) or (staying and last_backup.is_known(storage))
    found = replace(
        _around(storage, selection, searched, going),
        near_misses=near_misses,
        unread_files=unread_files,
        rekeyed=len(staying) if outdated else 0,
        earlier_versions=len(selection.rekeyed),
    )
    if searched and searched.kind is Kind.NAMESPACE and len(_people(storage, selection.rows.values())) > 1:
        # Nobody was named, and the text is in several people's records. Those that go whole cannot all be the asker's.
        found = replace(found, shared=_shared(storage, selection, going, set()))
    elif searched == EVERYWHERE and not found.shared:
        found = replace(found, anybodys=_shared(storage, selection, going, set()))
    return None if found == ORDINARY else found


def _around(storage: Storage, selection: Selection, area: Area | None, going: Collection[Row]) -> Circumstances:
    if not (selection.found or selection.rekeyed) and _never_held_a_record(storage):
        return Circumstances(empty_home=True)
    if area is None or area.kind is Kind.RECORD:
        return ORDINARY
    if area.kind is Kind.SUBJECT:
        own = groups.slots_of(storage, Kind.SUBJECT, area.labels)
        return Circumstances(
            unattributed=attribution.count(storage, area.labels[0]),
            similar_names=_similar(storage, area),
            shared=_shared(storage, selection, going, own),
        )
    if attribution.integration_labels().intersection(area.labels):  # Whoever names a conversation means just that.
        return Circumstances(unattributed=attribution.count_app_state(storage, area.labels))
    found = Circumstances(shared=_shared(storage, selection, going, None))
    if not (area.labels or area.exact):
        return found
    return replace(
        found,
        unattributed=attribution.count_unplaced(storage),
        outside=_conversations_outside(storage, area, selection),
        similar_names=_similar(storage, area),
    )


def _is_in_open_case(storage: Storage, target: Target) -> bool:
    """Whether a forget that is not complete took this record by another name, or a namespace above this name."""
    if not (open_cases := storage.journal.open_cases()):
        return False
    path = groups.find(storage, Kind.NAMESPACE, target.parents)
    steps = [*((Kind.NAMESPACE, label) for label in target.parents), (target.kind, target.name)]
    tags = [groups.tag_below(storage, path[:depth], *step) for depth, step in enumerate(steps[: len(path) + 1])]
    links = filter(None, map(storage.journal.link, storage.tables.forgotten_at(tags).values()))
    last = filter(None, map(chain.parse, links))  # A rollback can have lost the entry of a tombstone.
    # Asking again takes the tombstone over from that forget, and so inherits the doubt.
    return any(e.position in open_cases if e.matched else (e.circumstances or ORDINARY).still_open for e in last)


def _never_held_a_record(storage: Storage) -> bool:
    """Whether the home has none but unghost's own, such as a guard's, and none was ever forgotten or swept."""
    reserved = groups.slots_of(storage, Kind.NAMESPACE, ("",))
    if storage.tables.has_records(outside=min(reserved, default=None)):
        return False
    entries = (chain.parse(link) for link in storage.journal.links())
    return not any(entry is None or entry.matched or entry.lost or entry.keyring_at for entry in entries)


def _shared(storage: Storage, selection: Selection, going: Collection[Row], own: set[int] | None) -> int:
    """Count the rows that name a subject besides `own`. Where nobody was named, those that name several."""
    others, allowed = _people(storage, going) - (own or set()), 1 if own is None else 0
    kinds = Counter(row.groups for row in going) if others else {}
    shared = sum(n for packed, n in kinds.items() if sum(ref.slot in others for ref in unpack_refs(packed)) > allowed)
    # The rows of a forget that this one resumes have gone already.
    return max([shared, *((entry.circumstances or ORDINARY).shared for entry in selection.resumes.values())])


def _people(storage: Storage, rows: Iterable[Row]) -> set[int]:
    slots = {ref.slot for packed in {row.groups for row in rows} for ref in unpack_refs(packed)}
    return storage.tables.subjects_among(list(slots))


def _similar(storage: Storage, area: Area) -> int:
    """Count the names with records that are spelt like this one, or like its first label that has none."""

    def in_use(slots: set[int]) -> int:
        return sum(map(storage.tables.has_members, slots))

    prefixes = [area.labels[:depth] for depth in range(1, len(area.labels) + 1)]
    doubtful = next((path for path in prefixes if not in_use(groups.slots_of(storage, area.kind, path))), area.labels)
    return in_use(groups.spelt_alike(storage, area.kind, doubtful)) if doubtful else 0


def _conversations_outside(storage: Storage, area: Area, selection: Selection) -> int:
    """Count the integrations' namespaces outside an area that have records of its people, and that stay."""
    inside = storage.tables.alike(list(groups.slots_of(storage, Kind.NAMESPACE, area.labels)) if area.labels else None)
    named = {ref.slot for kind in inside for ref in unpack_refs(kind.groups)[len(area.labels) :]}
    # In `users/alice`, Alice is meant even if no record there has her as its subject.
    by_label = {slot for label in area.labels for slot in groups.slots_of(storage, Kind.SUBJECT, (label,))}
    theirs = storage.tables.alike(sorted(storage.tables.subjects_among(list(named)) | by_label))
    staying = [kind for kind in theirs if kind.sample not in selection.rows]
    namespaces, labels = {path for path, _ in attribution.names_of(storage, staying)}, attribution.integration_labels()
    outside = (path for path in namespaces if area.exact or path[: len(area.labels)] != area.labels)
    return sum(not labels.isdisjoint(path) for path in outside)
