"""Whether a write comes too late: its name is blocked, or was forgotten."""

from unghost.errors import WriteRefused
from unghost.keyring.slots import Kind
from unghost.store import groups
from unghost.store.cache import Gate, keep
from unghost.store.drafts import Draft
from unghost.store.storage import Sides


def admit(sides: Sides, drafts: list[Draft]) -> None:
    if any(_gate(sides, draft).blocked for draft in drafts):
        raise WriteRefused("The namespace or a subject was forgotten and is blocked. Unblock it to write again.")
    marked = [draft for draft in drafts if draft.since is not None]
    if not marked:
        return
    standing = sides.journal.standing()
    for draft, position in zip(marked, _forgotten_at(sides, marked), strict=True):
        mark = draft.since or 0
        if not standing.restored_at <= mark <= standing.position:
            raise WriteRefused("The mark is from before the data was restored, or from another home.")
        if position > mark:
            raise WriteRefused("The key, its namespace or a subject was forgotten after the write's mark.")


def never_forgotten(sides: Sides, drafts: list[Draft]) -> list[Draft]:
    passed = [draft for draft in drafts if _gate(sides, draft) == (False, 0)]
    if not sides.tables.has_tombstones():
        return passed
    return [draft for draft, position in zip(passed, _forgotten_at(sides, passed), strict=True) if not position]


def _forgotten_at(sides: Sides, drafts: list[Draft]) -> list[int]:
    """For each, the ledger position at which its key, namespace or a subject was last forgotten; or 0."""
    tags = [groups.record_tag(sides, draft.namespace, draft.key) or b"" for draft in drafts]
    found = sides.tables.forgotten_at(tags)
    return [max(_gate(sides, draft).forgotten_at, found.get(tag, 0)) for draft, tag in zip(drafts, tags, strict=True)]


def _gate(sides: Sides, draft: Draft) -> Gate:
    address = (draft.namespace, draft.subjects)
    if known := sides.cache.gates.get(address):
        return known
    named = [(Kind.NAMESPACE, draft.namespace)] + [(Kind.SUBJECT, (subject,)) for subject in draft.subjects]
    blocked = any(groups.is_blocked(sides, *name) for name in named)
    return keep(sides.cache.gates, address, Gate(blocked, max(groups.forgotten_at(sides, *name) for name in named)))
