"""From the names on a command line to the one forget that they ask for."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

from unghost.cli import output, plans
from unghost.cli.backends import guarded, require_backend
from unghost.cli.options import open_memory
from unghost.errors import InvalidInput
from unghost.guard import requests
from unghost.guard.workflow import Casework, receipt_of
from unghost.ledger.receipts import Receipt
from unghost.rules.vocabulary import Status
from unghost.store.memory import Memory


class Stores(NamedTuple):
    """The options that say where: in the home, or through its guard in back ends."""

    home: str | None
    keys: str | None
    backends: list[str] | None
    purge: bool
    backup: list[str] | None
    no_backups: bool
    max_wait: float

    @contextmanager
    def opened(self) -> Iterator[tuple[Memory, Casework | None]]:
        if self.backends:
            with guarded(self.backends, self.backup, self.no_backups, self.home, self.keys) as both:
                yield both
        else:
            require_backend(self.purge, self.backup, self.no_backups)
            with open_memory(self.home, self.keys) as memory:
                yield memory, None


class Target(NamedTuple):
    """Compared with None throughout: an empty KEY must be refused, not read as "the whole namespace"."""

    key: str | None
    ns: str | None
    subject: str | None

    def forget(
        self, stores: Stores, reference: str | None, token: str | None, block: bool, asking: plans.Asking
    ) -> Receipt:
        self._check(block, foreign=bool(stores.backends))
        request = requests.signed_as(self._request(), reference, token) if stores.backends else None
        with stores.opened() as (memory, work):
            if work and request:
                run = partial(receipt_of, partial(work.forget, request, stores.max_wait, purge=stores.purge))
                receipt = plans.carry_out(partial(work.plan, request), run, asking)
            else:
                call = partial(self.call(memory, block), reference=reference, idempotency_token=token)
                receipt = plans.carry_out(partial(call, dry_run=True), call, asking)
        if receipt.status is Status.ABSENT and self.key is not None and self.ns is None:
            output.note("Only the root namespace was searched. Name another with --ns.")
        return receipt

    def _check(self, block: bool, foreign: bool) -> None:
        if self == (None, None, None):
            raise InvalidInput("Name what to forget: a KEY, --ns, --subject, --mentions or --from.")
        if self.subject is not None and (self.key, self.ns) != (None, None):
            raise InvalidInput("--subject forgets that subject everywhere, so it takes no KEY and no --ns.")
        if block and (foreign or self.key is not None):
            raise InvalidInput("--block goes with a namespace or a subject, not with a KEY or --backend.")

    def call(self, memory: Memory, block: bool) -> Callable[..., Any]:
        if self.subject is not None:
            return partial(memory.forget_subject, self.subject, block=block)
        if self.key is not None:
            return partial(memory.forget, self.key, namespace=self.ns)
        return partial(memory.forget_namespace, self.ns, block=block)

    def _request(self) -> requests.Request:
        if self.subject is not None:
            return requests.for_subject(self.subject)
        return requests.for_namespace(self.ns) if self.key is None else requests.for_keys([self.key], self.ns)
