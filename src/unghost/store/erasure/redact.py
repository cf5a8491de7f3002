"""Redaction: replacing records so that nothing of what they were survives.

Versions share a key, so an update leaves the old text readable in every backup. Here the new text
gets a new key, in the first step of the forget that destroys the old one.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import cast

import msgspec
from msgspec.structs import replace

from unghost.errors import InvalidInput, VersionConflict
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Event, Gap, LoggedKey, Operation
from unghost.ledger.receipts import Receipt, Ref
from unghost.rules import fields as paths
from unghost.rules import names
from unghost.rules.verdict import ORDINARY, Circumstances
from unghost.store import read, write
from unghost.store.crypto import Row
from unghost.store.drafts import NEVER_EMBEDDED, Draft
from unghost.store.erasure import circumstances, forget, late_writes, layouts, lineage, select
from unghost.store.erasure.forget import Intent, Token, erasing
from unghost.store.erasure.select import Area, Selection, Target, gather, key_target
from unghost.store.read import Opened
from unghost.store.records import Plan, Record
from unghost.store.sql.journal import logged_records
from unghost.store.sql.tables import GroupRow
from unghost.store.storage import KeyAllocation, Storage

Change = tuple[Opened, Draft]

_ORPHAN = "another copy of the data has a record of this name, which only forgetting the key reaches"


@dataclass(frozen=True)
class Revision:
    """The records that one redaction changes.

    One that cannot be read, or that was derived from one that changes, gets no successor.
    """

    operation: Operation
    remove: Sequence[Row] = ()
    rewrite: Sequence[Change] = ()
    emptied: Collection[int] = ()  # The slots of those that are rewritten without a whole message or passage.
    rekey: Sequence[Opened] = ()  # Not counted, and nothing cascades from them.
    rename: Sequence[Change] = ()  # Likewise.
    names: Sequence[Target] = ()  # Everything of these names goes too.
    # By reason: what could not be searched or cleaned. The case stays open until those keys are destroyed.
    gaps: Mapping[str, Sequence[Row | GroupRow]] = field(default_factory=dict)
    near_misses: Sequence[Row] = ()
    unread_files: int = 0  # Records that stay with an attached document which could not be searched.
    searched: Area | None = None  # A write to it that is under way may have what was looked for.
    reached: Collection[Area] = ()  # Where a search of everywhere changed something.


class History:
    """Tells which records may have had a text in another version under their present key, in some copy of the data."""

    def __init__(self, storage: Storage, needles: Collection[str]) -> None:
        """`needles` are squeezed texts, one of which such a version must have had. An empty one is in any."""
        from unghost.rules.earlier_words import Question  # Its patterns are slow to load.

        self._question = Question(needles) if all(needles) else None
        # `restore FILE` sees what it undoes, and marks those records. A rollback by hand leaves no such trace.
        unseen = [entry for entry in storage.journal.entries(Event.RESTORED) if entry.keyring_at]
        self._rollback = unseen[-1] if unseen else None

    def may_have_had(self, opened: Opened, *, encoded: bool = False) -> bool:
        """`encoded` is for a record whose JSON does not show what it says, so that any change may hide a text."""
        payload = opened.payload
        if not payload.earlier and write.is_bookkeeping(payload):
            return False
        if self._was_rolled_back(opened):
            return True
        if payload.earlier is None:
            return payload.first_version < opened.row.version
        if encoded or self._question is None:
            return bool(payload.earlier)
        return self._question.perhaps(payload.earlier, payload.value)

    def _was_rolled_back(self, opened: Opened) -> bool:
        rollback = self._rollback
        if rollback is None or opened.payload.rekeyed_after >= rollback.position:
            return False
        return rollback.slots is None or opened.row.slot < rollback.slots  # Not by time: clocks can be set back.


def remainder(old: Opened, value: bytes) -> Draft:
    """Draft what remains of a record. The vector is dropped, since it was made from the old value."""
    payload = old.payload
    vector = NEVER_EMBEDDED if payload.vector == NEVER_EMBEDDED else None
    rest = Draft(payload.key, value, payload.namespace, (), None, None, None, vector, None, None)
    return _successor(old, replace(rest, written_at=payload.written_at or payload.updated_at))


def _unchanged(old: Opened) -> Draft:
    """Draft the same record, for a new key."""
    kept = replace(remainder(old, old.payload.value), vector=old.payload.vector, model=old.payload.model)
    return replace(kept, pieces=old.payload.pieces, first_version=old.row.version, updated_at=old.payload.updated_at)


def _successor(old: Opened, draft: Draft) -> Draft:
    """Give a draft the subjects, the times and the version count of the record that it replaces."""
    return replace(
        draft,
        subjects=names.subjects(old.payload.subjects + draft.subjects),
        created_at=old.payload.created_at,
        expires_at=old.row.expires_at if draft.expires_at is None else draft.expires_at,
        exact_expiry=True,
        lifetime=old.payload.lifetime,
        first_version=old.row.version + 1,
        layout=draft.layout or old.payload.layout,
    )


def plan(storage: Storage, revision: Revision) -> Plan:
    """Say what a revision would do."""
    selection = _gather(storage, revision)
    redacted = {old.row.slot for old, _ in _surviving(storage, selection, revision.rewrite)}
    around = _circumstances(storage, revision, selection, _changes(storage, revision, selection))
    return select.plan(storage, selection, around, redacted, logged_records(revision.near_misses))


def apply(storage: Storage, revision: Revision, reference: str | None, token: Token) -> Receipt:
    """Carry out a revision as one forget, whose first step also writes the successors."""
    with erasing(storage, Intent(revision.operation, reference, token)) as erasure:
        selection = _gather(storage, revision)
        changes = _changes(storage, revision, selection)
        erasure.intent.circumstances = _circumstances(storage, revision, selection, changes)
        selection.succeeded = {old.row.slot for old, _ in changes}
        erasure.remove(selection)
        successors = _put(storage, erasure.allocation, selection, changes)
        erasure.intent.remainders = logged_records(successors.values())
        erasure.intent.near_misses = logged_records(successors.get(row.id, row) for row in revision.near_misses)
        erasure.intent.reached = tuple(sorted(late_writes.area_tag(storage, area) for area in revision.reached))
        erasure.intent.gaps = tuple(Gap(reason, _keys(rows)) for reason, rows in revision.gaps.items() if rows)
    return erasure.receipt


def _changes(storage: Storage, revision: Revision, selection: Selection) -> list[Change]:
    """Pair each record that stays, under a new key, with its successor."""
    kept = [*((old, _unchanged(old)) for old in revision.rekey), *revision.rename]
    return [
        *_surviving(storage, selection, revision.rewrite),
        *_surviving(storage, selection, [change for change in kept if change[0].row.slot in selection.rekeyed]),
    ]


def _circumstances(
    storage: Storage, revision: Revision, selection: Selection, changes: list[Change]
) -> Circumstances | None:
    staying = {old.row.slot for old, _ in changes}
    around = circumstances.of_revision(
        storage,
        selection,
        revision.searched,
        staying,
        revision.emptied,
        len(revision.near_misses),
        revision.unread_files,
    )
    return replace(around or ORDINARY, judged=True) if revision.operation is Operation.FORGET_ABOUT else around


def _keys(rows: Sequence[Row | GroupRow]) -> tuple[LoggedKey, ...]:
    return tuple([LoggedKey(row.slot, row.id.hex()) for row in rows])


def _gather(storage: Storage, revision: Revision) -> Selection:
    rows = [*revision.remove, *(old.row for old, _ in revision.rewrite)]
    rekeyed = [*(old.row for old in revision.rekey), *(old.row for old, _ in revision.rename)]
    selection = gather(storage, revision.names, rows, rekeyed)
    selection.searched = revision.searched
    selection.found |= bool(revision.rename)  # The old name is erased.
    return selection


def _surviving(storage: Storage, selection: Selection, changes: Sequence[Change]) -> list[Change]:
    """Keep the changes that get a successor: those to live records that were not derived from another that goes."""
    now = storage.clock()
    return [
        (old, new) for old, new in changes if old.row.slot not in selection.follows and read.is_live(storage, old, now)
    ]


def _put(storage: Storage, allocation: KeyAllocation, selection: Selection, changes: list[Change]) -> dict[bytes, Row]:
    """Write the successors and pass their lineage on. Returns the new rows, by the id of the old."""
    _require_free(storage, changes)
    now, restored_at = storage.clock(), storage.journal.state().restored_at
    drafts = [replace(draft, rekeyed_after=restored_at) for _, draft in changes]
    rows = [
        row._replace(sealed=None)
        for batch in write.batches(drafts)
        for row in write.put(storage, allocation, batch, now)
    ]
    successors = {old.row.id: row for (old, _), row in zip(changes, rows, strict=True)}
    if selection.features.edges:
        rekeyed = list(selection.rekeyed.values())
        # What was derived from a changed record is forgotten, but while a hold keeps it the next forget must see it.
        sources = successors if selection.held & selection.follows.keys() else (row.id for row in rekeyed)
        lineage.pass_on(storage, allocation, successors, [each for each in sources if each in successors])
        lineage.outlive(storage, [row for row in rekeyed if row.id not in successors])
    return successors


def _require_free(storage: Storage, changes: list[Change]) -> None:
    """Refuse a rename onto a live record, which would keep that record's key and its text with it."""
    wanted = [(new.key, new.namespace) for _, new in changes]
    moved = [
        name for name, (old, _) in zip(wanted, changes, strict=True) if name != (old.payload.key, old.payload.namespace)
    ]
    if len(set(wanted)) < len(wanted) or any(read.find(storage, *name) for name in moved):
        raise VersionConflict("A record already has the new name. Nothing was written.")


def revise(storage: Storage, targets: Sequence[Target], rewrite: Sequence[tuple[Record, Draft]]) -> Receipt:
    """Forget and rewrite an integration's records. A draft with another name than its record is a rename."""
    olds, news = [_as_read(storage, record) for record, _ in rewrite], layouts.claimed([new for _, new in rewrite])
    changes = [(old, _successor(old, new)) for old, new in zip(olds, news, strict=True)]
    for batch in write.batches([draft for _, draft in changes]):
        write.admit(storage, batch)
    edits = [(old, new) for old, new in changes if not _is_rename(old, new)]
    revision = Revision(
        Operation.REDACT if rewrite else Operation.FORGET_KEY,
        rewrite=edits,
        rename=[change for change in changes if _is_rename(*change)],
        names=[*targets, *(Target(Kind.RECORD, old.payload.namespace, old.payload.key) for old, _ in edits)],
    )
    return apply(storage, revision, None, Token())


def start_over(storage: Storage, target: Target, drafts: list[Draft]) -> Receipt:
    """Forget a name and write anew in one transaction, so that no crash falls between the two."""
    with erasing(storage, Intent(target.operation)) as erasure:
        erasure.remove(gather(storage, [target]))
        storage.cache.clear()  # It has the keys that are about to go.
        write.put_all(storage, erasure.allocation, layouts.claimed(drafts))
    return erasure.receipt


def forget_exactly(storage: Storage, namespace: names.Namespace, reference: str | None) -> Receipt:
    """Forget the records of a namespace, and none below it. With none there, the namespace's own key goes too."""
    if namespace:
        target = select.namespace_target(namespace)
        match = select.find_matches(storage, target, held_too=True)
        if not any(storage.tables.has_members(group.slot) for group in match.groups if group.tag not in match.tags):
            return cast(Receipt, forget.forget(storage, forget.Request(target, reference, None, False)))
    rows = match.rows if namespace else list(storage.tables.sealed_in(None))
    opened = select.opened(storage, [row.slot for row in rows])
    own = [each.row for each in opened if each.payload.namespace == namespace]
    area = Area(Kind.NAMESPACE, namespace, exact=True)
    return apply(storage, Revision(Operation.FORGET_KEY, remove=own, searched=area), reference, Token())


def _is_rename(old: Opened, new: Draft) -> bool:
    return old.payload.value == new.value and (old.payload.key, old.payload.namespace) != (new.key, new.namespace)


def _as_read(storage: Storage, record: Record) -> Opened:
    """Open a record again, and refuse if it has changed since it was read."""
    old = read.find(storage, record.key, record.namespace)
    if old is None or Ref(old.row.id.hex(), old.row.version) != record.ref:
        raise VersionConflict("The record changed after it was read. Nothing was written.")
    return old


# Removing fields from a record, and with them every version that had them.


@dataclass(frozen=True, repr=False)
class FieldRequest:
    target: Target
    fields: tuple[paths.Field, ...]
    reference: str | None
    token: str | None


def field_request(key: object, fields: object, namespace: object, reference: object, token: object) -> FieldRequest:
    asked = forget.request(key_target(key, namespace), reference, token)
    return FieldRequest(asked.target, paths.fields(fields), asked.reference, asked.token)


def redact_fields(storage: Storage, asked: FieldRequest, dry_run: bool) -> Receipt | Plan:
    """Remove fields from every version of a record, or with `dry_run` say what would change."""
    token = forget.tagged_token(storage, asked.token, ["redact", *asked.target, sorted(asked.fields, key=repr)])
    if answer := forget.earlier_answer(storage, token, dry_run):
        return answer
    revision = _revision(storage, asked)
    return plan(storage, revision) if dry_run else apply(storage, revision, asked.reference, token)


def _revision(storage: Storage, asked: FieldRequest) -> Revision:
    """Work out the change for each record of the name. Besides a live one, some may have expired or be held."""
    rows = select.find_matches(storage, asked.target, held_too=True).rows
    sealed = storage.tables.whole([row.slot for row in rows if not row.is_orphan])
    kept = [opened for row in sealed if (opened := read.open_kept(storage, row))]
    values = [(opened, _without(storage, opened, asked.fields)) for opened in kept]
    spared = [opened for opened, value in values if value is None]
    history = History(storage, paths.needles(asked.fields)) if spared else None
    return Revision(
        Operation.REDACT,
        rewrite=[(opened, remainder(opened, value)) for opened, value in values if value],
        # An earlier version may have had them. It is not counted, or a misspelt field would be `erased`.
        rekey=[opened for opened in spared if history and history.may_have_had(opened)],
        names=[] if spared else [asked.target],
        gaps={_ORPHAN: [row for row in rows if row.is_orphan]} if spared else {},
        searched=Area(Kind.RECORD, (*asked.target.parents, asked.target.name)),
    )


def _without(storage: Storage, opened: Opened, fields: tuple[paths.Field, ...]) -> bytes | None:
    """Return the value without these fields, or None if it has none of them."""
    value = msgspec.json.decode(opened.payload.value)
    live = read.is_live(storage, opened, storage.clock())
    if isinstance(value, dict):
        rest = paths.without(value, fields)
        if rest is not None and live:
            paths.refuse_slips(value, rest, fields)  # The receipt would say `erased`, with that field still there.
        return None if rest is None else msgspec.json.encode(rest)
    if live:
        raise InvalidInput(
            "The record's value is not an object, so it has no fields. Forget the record, or the mentions of a text."
        )
    return None
