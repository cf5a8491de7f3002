"""Where a row's request is carried out, and how a second run knows it.

A request is a subject with a reference. Its forgets use a series of idempotency tokens, so the ledger is the only
record of progress, and no crash can leave the two apart. The last token is used again only if its forget covers all
that the subject has now. Otherwise the next one makes a new forget.
"""

from collections.abc import Hashable
from dataclasses import dataclass
from itertools import count
from typing import NamedTuple

from unghost.cli.bulk.sheet import Row
from unghost.guard import requests
from unghost.guard.workflow import Workflow, receipt_of
from unghost.keyring.slots import Kind
from unghost.ledger.chain import Entry
from unghost.ledger.receipts import Receipt
from unghost.rules import names
from unghost.rules.vocabulary import Status
from unghost.store import groups
from unghost.store.crypto import token_tag
from unghost.store.erasure.forget import tagged_token
from unghost.store.memory import Memory
from unghost.store.sql.journal import logged_groups
from unghost.store.storage import Storage


class Turn(NamedTuple):
    token: str
    earlier: bool  # Whether the token's forget was already made.
    found: bool = False  # And whether it had matched anything.


@dataclass(frozen=True)
class HomeRequests:
    memory: Memory
    block: bool

    def matches(self, subject: str) -> set[Hashable]:
        return set(self.memory.forget_subject(subject, dry_run=True).records)

    def turn(self, row: Row) -> Turn:
        subject = names.name(row.subject, "The subject")
        last, unused = _series(self.memory, [subject, row.reference, self.block])
        return _again(self.memory, *last) if last and self._covers(*last, subject) else Turn(unused, False)

    def forget(self, row: Row, token: str) -> Receipt:
        return self.memory.forget_subject(
            row.subject, reference=row.reference, idempotency_token=token, block=self.block
        )

    def _covers(self, token: str, intent: Entry, subject: str) -> bool:
        then = self.memory.forget_subject(subject, idempotency_token=token, block=self.block, dry_run=True)
        if not self.matches(subject) <= set(then.records):
            return False
        with self.memory._home.exclusive() as storage:
            # A newer key of the subject may seal records that only some other copy of the data has.
            keys = logged_groups(storage.tables.groups(groups.tag_below(storage, [], Kind.SUBJECT, subject)))
            unblocked = self.block and not groups.is_blocked(storage, Kind.SUBJECT, (subject,))
        return {key.id for key in keys} <= {key.id for key in intent.groups} and not unblocked


@dataclass(frozen=True)
class GuardedRequests:
    memory: Memory
    work: Workflow
    max_wait: float

    def matches(self, subject: str) -> set[Hashable]:
        selected = self.work._select(requests.for_subject(subject))
        return {(each.client.identity, item.name) for each in selected for item in each.items if item.matched}

    def turn(self, row: Row) -> Turn:
        stores = sorted(client.identity for client in self.work._clients)
        last, unused = _series(self.memory, [row.subject, row.reference, stores])
        return _again(self.memory, *last) if last and self._covers(last[1], row.subject) else Turn(unused, False)

    def forget(self, row: Row, token: str) -> Receipt:
        request = requests.signed_as(requests.for_subject(row.subject), row.reference, token)
        return receipt_of(lambda: self.work.forget(request, self.max_wait, purge=False))  # All rows share one purge.

    def _covers(self, intent: Entry, subject: str) -> bool:
        selected = self.work._select(requests.for_subject(subject))
        return all(intent.transaction in item.cases for each in selected for item in each.items if item.matched)


Requests = HomeRequests | GuardedRequests


def _series(memory: Memory, request: list[object]) -> tuple[tuple[str, Entry] | None, str]:
    """The request's last token with its forget, and its next token."""
    last = None
    with memory._home.exclusive() as storage:
        for number in count():
            token = token_tag(storage.keyring.root_key, ["forget --from", 1, number, *request]).hex()
            if (intent := _forget_of(storage, token)) is None:
                break
            last = token, intent
    return last, token


def _again(memory: Memory, token: str, intent: Entry) -> Turn:
    receipt = memory._home.read(lambda storage: storage.journal.newest_receipt(intent.position))
    return Turn(token, True, found=receipt is None or receipt.status is not Status.ABSENT)


def _forget_of(storage: Storage, token: str) -> Entry | None:
    return storage.journal.intent_of(tagged_token(storage, token, ()).tag or b"")
