"""Writing records, inside a transaction and under the keyring's lock."""

import re
from collections.abc import Sequence

from unghost.errors import VersionConflict, WriteRefused
from unghost.keyring.slots import Kind, link_tag
from unghost.ledger.receipts import Ref
from unghost.rules import names
from unghost.store import groups, lifetimes, read, vector_spaces
from unghost.store.crypto import Payload, Row, name_tag, pack_refs, seal
from unghost.store.drafts import Draft
from unghost.store.read import Opened
from unghost.store.storage import Gate, KeyAllocation, Placement, Storage, keep

BATCH = 500  # A batch's tags are the arguments of one query.

_CHECKPOINT_ID = rb'"[0-9a-f]{8}(?:-[0-9a-f]{4}){3}-[0-9a-f]{12}"'
_TALLY = rb'\[[0-9]{1,12},"[0-9a-f]{32}"\]'
_SESSION_HEAD = rb'\{"v":1,"length":[0-9]{1,6},"epoch":[0-9]+(?:,"updated":[0-9.]+)?\}'

_New = tuple[Draft, Placement, bytes]


def batches(drafts: list[Draft]) -> list[list[Draft]]:
    if 0 < len(drafts) <= BATCH:
        return [drafts]
    return [drafts[start : start + BATCH] for start in range(0, len(drafts), BATCH)]


def prefetch(drafts: Sequence[Draft], storage: Storage) -> None:
    """Queue a write's first query before the lock is taken. The cache may be stale, which costs a query."""
    if len(drafts) == 1 and (place := storage.cache.placements.get((drafts[0].namespace, drafts[0].subjects))):
        storage.tables.prefetch_current(name_tag(place.tag_key, Kind.RECORD, drafts[0].key))


def put_all(storage: Storage, allocation: KeyAllocation, drafts: list[Draft]) -> list[Ref]:
    now = storage.clock()
    return [Ref(row.id.hex(), row.version) for batch in batches(drafts) for row in put(storage, allocation, batch, now)]


def put(storage: Storage, allocation: KeyAllocation, drafts: list[Draft], now: float) -> list[Row]:
    """Write one batch. New names go in together; the rest follow one by one, in their order."""
    vector_spaces.admit(storage, drafts)
    if len(drafts) == 1:  # One query tells whether it is new, and fetches it if not.
        place = _placement(storage, allocation, draft := drafts[0])
        return [_replace(storage, allocation, (draft, place, name_tag(place.tag_key, Kind.RECORD, draft.key)), now)]
    places = [_placement(storage, allocation, draft) for draft in drafts]
    tags = [name_tag(place.tag_key, Kind.RECORD, draft.key) for draft, place in zip(drafts, places, strict=True)]
    items = list(zip(drafts, places, tags, strict=True))
    used, new = storage.tables.in_use(tags), {}
    for index, item in enumerate(items):
        if item[2] not in used and item[0].if_version is None:
            new[index] = item
        used.add(item[2])
    inserted = dict(zip(new, _insert(storage, allocation, list(new.values()), now), strict=True))
    return [inserted.get(index) or _replace(storage, allocation, item, now) for index, item in enumerate(items)]


def _placement(storage: Storage, allocation: KeyAllocation, draft: Draft) -> Placement:
    address = (draft.namespace, draft.subjects)
    if known := storage.cache.placements.get(address):
        return known
    path = groups.ensure(storage, allocation, Kind.NAMESPACE, draft.namespace)
    within = path + [groups.ensure(storage, allocation, Kind.SUBJECT, (subject,))[0] for subject in draft.subjects]
    place = Placement(
        path[-1].key if path else storage.keyring.root_key,
        [group.row.slot for group in within],
        [group.key for group in within],
        pack_refs(group.row.key_ref for group in within),
    )
    return keep(storage.cache.placements, address, place)


def _insert(storage: Storage, allocation: KeyAllocation, items: list[_New], now: float) -> list[Row]:
    if not items:
        return []
    rows, memberships = [], []
    taken = allocation.take(Kind.RECORD, [tag for _, _, tag in items])
    for (draft, place, tag), (slot, identity, key) in zip(items, taken, strict=True):
        created_at = now if draft.created_at is None else draft.created_at
        payload = _payload(draft, draft.subjects, created_at, draft.updated_at or now)
        expires_at = lifetimes.first_expiry(storage.policy, draft, created_at, now)
        sealed = seal([key, *place.keys], identity, tag, draft.first_version, expires_at, payload)
        rows.append(Row(slot, identity, tag, draft.first_version, expires_at, place.packed, sealed))
        memberships += [(group, slot) for group in place.slots]
    storage.tables.insert(rows)
    storage.tables.add_members(memberships)
    return rows


def _replace(storage: Storage, allocation: KeyAllocation, item: _New, now: float) -> Row:
    draft, _, tag = item
    row = storage.tables.current(tag)
    old = read.live(storage, row, now)
    if draft.if_version is not None and (old is None or old.row.version != draft.if_version):
        found = f"version {old.row.version}" if old else "no live record"
        raise VersionConflict(f"The write expected version {draft.if_version}, but found {found}.")
    if old:
        return _update(storage, allocation, old, draft, now)
    if row:
        # Nothing renews an expired record. It stays, unreadable, for a sweep or a forget to find.
        _retire(storage, row, now)
    return _insert(storage, allocation, [item], now)[0]


def _retire(storage: Storage, row: Row, now: float) -> None:
    if not row.expired(now) and (aged := read.open_row(storage, row)):  # Only the policy's `max_age` hides it.
        storage.tables.update(row._replace(expires_at=now).resealed(aged.keys, aged.payload))
    storage.tables.retire(row.slot)


def _update(storage: Storage, allocation: KeyAllocation, old: Opened, draft: Draft, now: float) -> Row:
    (slot, identity, tag, version, _, within, _), keys, subjects = old.row, old.keys, old.payload.subjects
    added = []
    if draft.subjects != subjects:  # They only accumulate, because earlier versions survive in backups.
        had = set(subjects)
        joining = tuple(subject for subject in draft.subjects if subject not in had)
        subjects += joining
        names.require_few_subjects(len(subjects))
        added = [groups.ensure(storage, allocation, Kind.SUBJECT, (subject,))[0] for subject in joining]
        within, keys = within + pack_refs(group.row.key_ref for group in added), keys + [group.key for group in added]
    payload = _payload(draft, subjects, old.payload.created_at, now, old)
    expires_at = lifetimes.next_expiry(storage.policy, draft, old.row, old.payload, now)
    sealed = seal(keys, identity, tag, version + 1, expires_at, payload)
    storage.tables.update(row := Row(slot, identity, tag, version + 1, expires_at, within, sealed))
    if added:
        storage.tables.add_members([(group.row.slot, slot) for group in added])
        # Earlier versions are sealed without these keys, so restored data must learn whose they became.
        allocation.take(Kind.LINK, [link_tag(group.row.slot, slot) for group in added])
    return row


def _payload(
    draft: Draft, subjects: tuple[str, ...], created_at: float, now: float, old: Opened | None = None
) -> Payload:
    content = (draft.key, draft.namespace, subjects, draft.value, created_at, now, draft.vector, draft.model)
    rest = (draft.written_at, draft.pieces if draft.vector and draft.model else None)
    if old is None:
        return Payload(*content, draft.first_version, draft.lifetime, draft.rekeyed_after, 0, None, draft.layout, *rest)
    was = old.payload
    history = (was.reads, _earlier(old, draft.value), draft.layout or was.layout)
    return Payload(*content, was.first_version, draft.lifetime, draft.rekeyed_after, *history, *rest)


def _earlier(old: Opened, value: bytes) -> bytes | None:
    """Return the filter of what a record's earlier versions said, now that it gets this value."""
    import unghost.rules.earlier_words as earlier_words  # Only an update pays for loading its patterns.

    was = old.payload
    if old.reserved:  # No forget of mentions looks at it.
        return None
    earlier = earlier_words.UNCHANGED if was.first_version == old.row.version else was.earlier
    if was.value == value or (not earlier and is_bookkeeping(was)):
        return earlier
    return earlier_words.UNKNOWN if earlier is None else earlier_words.after_update(earlier, was.value, value)


def is_bookkeeping(payload: Payload) -> bool:
    """Whether a record is a thread's pointer to its latest checkpoint, or a conversation's count of messages.

    They change with every turn and say nothing. Without them a backup would lose the conversation.
    """
    if payload.key == "head" and payload.namespace[-2:-1] in (("openai-sessions",), ("adk-sessions",)):
        return bool(re.fullmatch(_SESSION_HEAD, payload.value))
    if payload.namespace[-2:-1] != ("langgraph",):
        return False
    shape = _TALLY if payload.key == "tally" else _CHECKPOINT_ID if payload.key.startswith("latest/") else None
    return bool(shape and re.fullmatch(shape, payload.value))


# Whether a write comes too late: its name is blocked, or was forgotten.


def admit(storage: Storage, drafts: list[Draft]) -> None:
    """Refuse these drafts if a name is blocked, or was forgotten after its draft's mark."""
    marked = []
    for draft in drafts:
        if _gate(storage, draft).blocked:
            raise WriteRefused("The namespace or a subject was forgotten and is blocked. Unblock it to write again.")
        if draft.since is not None:
            marked.append(draft)
    if not marked:
        return
    state = storage.journal.state()
    marked = [draft for draft in marked if draft.since != state.position]  # Nothing has been forgotten since.
    for draft, position in zip(marked, _forgotten_at(storage, marked), strict=True):
        mark = draft.since or 0
        if not state.restored_at <= mark <= state.position:
            raise WriteRefused("The mark is from before the data was restored, or from another home.")
        if position > mark:
            raise WriteRefused("The key, its namespace or a subject was forgotten after the write's mark.")


def never_forgotten(storage: Storage, drafts: list[Draft]) -> list[Draft]:
    passed = [draft for draft in drafts if _gate(storage, draft) == (False, 0)]
    if not storage.tables.has_tombstones():
        return passed
    return [draft for draft, position in zip(passed, _forgotten_at(storage, passed), strict=True) if not position]


def _forgotten_at(storage: Storage, drafts: list[Draft]) -> list[int]:
    """Return for each draft the ledger position at which one of its names was last forgotten, or 0."""
    tags = [groups.record_tag(storage, draft.namespace, draft.key) or b"" for draft in drafts]
    found = storage.tables.forgotten_at(tags)
    return [max(_gate(storage, draft).forgotten_at, found.get(tag, 0)) for draft, tag in zip(drafts, tags, strict=True)]


def _gate(storage: Storage, draft: Draft) -> Gate:
    address = (draft.namespace, draft.subjects)
    if known := storage.cache.gates.get(address):
        return known
    named = [(Kind.NAMESPACE, draft.namespace)] + [(Kind.SUBJECT, (subject,)) for subject in draft.subjects]
    blocked = any(groups.is_blocked(storage, *name) for name in named)
    return keep(storage.cache.gates, address, Gate(blocked, max(groups.forgotten_at(storage, *name) for name in named)))
