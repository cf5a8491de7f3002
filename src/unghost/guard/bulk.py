"""Carrying out one of many requests, in the home or through a guard, so that a second run knows it.

A request is a subject with a reference. Its forgets use a series of idempotency tokens, so the ledger is the only
record of progress, and no crash can leave the two apart. The last token is used again only if its forget covers all
that the subject has now. Otherwise the next one makes a new forget.
"""

from collections.abc import Callable, Hashable
from typing import NamedTuple

from unghost.errors import receipt_of
from unghost.guard import requests
from unghost.guard.case_store import Item
from unghost.guard.guard import Guard, workflow_of
from unghost.ledger.chain import Entry
from unghost.ledger.receipts import Receipt
from unghost.rules import names
from unghost.rules.vocabulary import Status
from unghost.store.guard_port import GuardPort
from unghost.store.memory import Memory


class Turn(NamedTuple):
    token: str
    earlier: bool  # Whether the token's forget was already made.
    found: bool = False  # And whether it had matched anything.


class HomeRequests:
    def __init__(self, memory: Memory, block: bool) -> None:
        self.memory, self._port, self._block = memory, GuardPort(memory), block

    def matches(self, subject: str) -> set[Hashable]:
        return set(self.memory.forget_subject(subject, dry_run=True).records)

    def turn(self, subject: str, reference: str | None) -> Turn:
        name = names.name(subject, "The subject")
        return _turn(
            self._port, [name, reference, self._block], lambda token, intent: self._covers(token, intent, name)
        )

    def forget(self, subject: str, reference: str | None, token: str) -> Receipt:
        return self.memory.forget_subject(subject, reference=reference, idempotency_token=token, block=self._block)

    def _covers(self, token: str, intent: Entry, subject: str) -> bool:
        then = self.memory.forget_subject(subject, idempotency_token=token, block=self._block, dry_run=True)
        if not self.matches(subject) <= set(then.records):
            return False
        with self._port.locked() as home:  # A newer key of the subject may seal records that only another copy has.
            return home.still_covers(intent, subject, self._block)


class GuardedRequests:
    """No forget purges here, since all requests share one purge."""

    def __init__(self, guard: Guard, max_wait_ms: float) -> None:
        self.guard, self.max_wait_ms, self._workflow = guard, max_wait_ms, workflow_of(guard)
        self.memory = self._workflow.store.port.memory

    def matches(self, subject: str) -> set[Hashable]:
        return {(identity, item.name) for identity, item in self._matched(subject)}

    def turn(self, subject: str, reference: str | None) -> Turn:
        def covers(token: str, intent: Entry) -> bool:
            return all(intent.transaction in item.cases for _, item in self._matched(subject))

        stores = sorted(client.identity for client in self._workflow.clients)
        return _turn(self._workflow.store.port, [subject, reference, stores], covers)

    def forget(self, subject: str, reference: str | None, token: str) -> Receipt:
        forget, wait = self.guard.forget_subject, self.max_wait_ms
        return receipt_of(lambda: forget(subject, reference=reference, idempotency_token=token, max_wait_ms=wait))

    def _matched(self, subject: str) -> list[tuple[str, Item]]:
        selected = self._workflow.selected(requests.for_subject(subject))
        return [(each.client.identity, item) for each in selected for item in each.items if item.matched]


Requests = HomeRequests | GuardedRequests


def _turn(port: GuardPort, request: list[object], covers: Callable[[str, Entry], bool]) -> Turn:
    """Pick the request's last token if its forget still `covers` the subject, and otherwise its next one."""
    with port.locked() as home:
        last, unused = home.token_series(request)
    if not (last and covers(*last)):
        return Turn(unused, False)
    receipt = port.read(lambda home: home.newest_receipt(last[1].position))
    return Turn(last[0], True, found=receipt is None or receipt.status is not Status.ABSENT)
