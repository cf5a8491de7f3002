"""Replacing records so that nothing of what they were survives.

Versions share a key, so an update leaves the old text readable in every backup. Here the new text
gets a new key, in the transaction that dooms the old one.
"""

from collections.abc import Sequence

from msgspec.structs import replace

from unghost.errors import VersionConflict
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Operation
from unghost.ledger.receipts import Receipt, Ref
from unghost.store import admission, forgetting, names, reading, writing
from unghost.store.drafts import Draft
from unghost.store.forgetting import Target
from unghost.store.records import Record
from unghost.store.sides import Sides


def revise(sides: Sides, forget: Sequence[Target], rewrite: Sequence[tuple[Record, Draft]]) -> Receipt:
    """One transaction and one receipt. A draft with another name than its record is a rename."""
    remainders = [_remainder(sides, record, draft) for record, draft in rewrite]
    replaced = [Target(Kind.RECORD, record.namespace, record.key) for record, _ in rewrite]
    with sides.transaction() as claims:
        for batch in writing.batches(remainders):
            admission.admit(sides, batch)
        operation = Operation.REDACT if rewrite else Operation.FORGET_KEY
        intent = forgetting.remove(sides, claims, [*forget, *replaced], operation)
        _require_free(sides, remainders)
        writing.put_all(sides, claims, remainders)
    return forgetting.finish(sides, intent)


def _remainder(sides: Sides, record: Record, draft: Draft) -> Draft:
    old = reading.find(sides, record.key, record.namespace)
    if old is None or Ref(old.row.id.hex(), old.row.version) != record.ref:
        raise VersionConflict("The record changed after it was read. Nothing was written.")
    return replace(
        draft,
        subjects=names.subjects(old.payload.subjects + draft.subjects),
        created_at=old.payload.created_at,
        expires_at=old.row.expires_at if draft.expires_at is None else draft.expires_at,
        first_version=old.row.version + 1,
    )


def _require_free(sides: Sides, drafts: list[Draft]) -> None:
    """A rename onto a live record would keep that record's key, and its text with it."""
    wanted = {(draft.key, draft.namespace) for draft in drafts}
    if len(wanted) < len(drafts) or any(reading.find(sides, *name) for name in wanted):
        raise VersionConflict("A record already has the new name. Nothing was written.")
