"""Removing fields from a record, and with them every version that had them."""

from dataclasses import dataclass

import msgspec

from unghost.errors import InvalidInput
from unghost.ledger.chain import Operation
from unghost.ledger.receipts import Receipt
from unghost.rules import fields as paths
from unghost.store import read
from unghost.store.erasing import matching, planning, tokens
from unghost.store.erasing.matching import Target, key_target
from unghost.store.erasure import forget
from unghost.store.erasure.redact import History, Revision, apply, plan, remainder
from unghost.store.read import Opened
from unghost.store.records import Plan
from unghost.store.storage import Sides

_STRAY = "another copy of the data has a record of this name, which only forgetting the key reaches"


@dataclass(frozen=True, repr=False)
class Request:
    target: Target
    fields: tuple[paths.Field, ...]
    reference: str | None
    token: str | None


def request(key: object, fields: object, namespace: object, reference: object, token: object) -> Request:
    asked = forget.request(key_target(key, namespace), reference, token)
    return Request(asked.target, paths.fields(fields), asked.reference, asked.token)


def redact(sides: Sides, asked: Request, dry_run: bool) -> Receipt | Plan:
    token = tokens.tagged(sides, asked.token, ["redact", *asked.target, sorted(asked.fields, key=repr)])
    if answer := forget.repeated(sides, token, dry_run):
        return answer
    revision = _revision(sides, asked)
    return plan(sides, revision) if dry_run else apply(sides, revision, asked.reference, token)


def _revision(sides: Sides, asked: Request) -> Revision:
    """A name can have several records: a live one, and those that have expired or wait for a release."""
    rows = matching.match(sides, asked.target, held_too=True).rows
    sealed = sides.tables.whole([row.slot for row in rows if row.version])
    kept = [opened for row in sealed if (opened := read.open_kept(sides, row))]
    values = [(opened, _without(sides, opened, asked.fields)) for opened in kept]
    spared = [opened for opened, value in values if value is None]
    return Revision(
        Operation.REDACT,
        rewrite=[(opened, remainder(opened, value)) for opened, value in values if value],
        # Nothing shows what its earlier versions held. It is not counted, or a misspelt field would be `erased`.
        rekey=[opened for opened in spared if History(sides).had_others(opened)],
        names=[] if spared else [asked.target],
        gaps={_STRAY: [row for row in rows if not row.version]} if spared else {},
    )


def _without(sides: Sides, opened: Opened, fields: tuple[paths.Field, ...]) -> bytes | None:
    value = msgspec.json.decode(opened.payload.value)
    live = planning.is_live(sides, opened, sides.clock())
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
