"""The guard's public face."""

import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, Self, TypedDict, Unpack, cast

from unghost.disk import Location
from unghost.errors import InvalidInput
from unghost.guard import requests
from unghost.guard.client import BackendClient
from unghost.guard.protocol import Backend
from unghost.guard.quarantine import Time
from unghost.guard.requests import Request
from unghost.guard.workflow import Workflow
from unghost.ledger.chain import Operation
from unghost.ledger.receipts import Case, Receipt
from unghost.rules.contract import Contract
from unghost.rules.durations import wait_in_seconds
from unghost.rules.names import NamespaceLike
from unghost.store import memory
from unghost.store.records import Hold


class ForgetOptions(TypedDict, total=False):
    max_wait_ms: float
    purge: bool
    reference: str | None
    idempotency_token: str | None
    dry_run: bool


class Guard:
    """Verified forgetting on a store that you already run. Threads, processes and machines may share a home.

    Given a list of back ends, each forget covers them all, with one wait and one receipt.
    `backups` lists the store's backup folders, and `[]` declares that it has none. `on_case` is called
    with each case that is left open. If `clock` has a `sleep` method, that is used for waiting.
    """

    def __init__(
        self,
        backend: Backend | Sequence[Backend],
        *,
        home: Location,
        contract: Contract | None = None,
        backups: Iterable[Location] | None = None,
        keys: Location | None = None,
        on_case: Callable[[Case], object] | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        if on_case is not None and not callable(on_case):
            raise InvalidInput("'on_case' must be a function that takes a case.")
        self._several = isinstance(backend, list | tuple) and not hasattr(backend, "forget")
        listed = list(cast(Sequence[Backend], backend)) if self._several else [backend]
        if not listed or (contract and len(listed) > 1):
            raise InvalidInput("Give at least one back end, and a 'contract' only with exactly one.")
        clients = [BackendClient(each, contract, backups) for each in listed]
        self._memory = memory.open(home, keys=keys, clock=clock)
        try:
            self._workflow = Workflow(self._memory, clients, Time.of(clock), on_case)
        except BaseException:
            self._memory.close()
            raise

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the home. The back end is its owner's to close."""
        self._memory.close()
        self._workflow.store.port.key_locks.close()

    def read(self, key: str, *, namespace: NamespaceLike = ()) -> Any:
        """Return the back end's value, or None. A quarantined key misses."""
        client = self._workflow.only_client
        name = requests.name_in(client, key, namespace)
        with self._workflow.reading(client, [name]) as free:
            return client.read(name) if free else None

    def write(self, key: str, value: Any, *, namespace: NamespaceLike = ()) -> Any:
        """Write to the back end, or raise `Quarantined`. The check and the write share the key's lock."""
        client = self._workflow.only_client
        name = requests.name_in(client, key, namespace)
        if value is None:
            raise InvalidInput("The value must not be None, which is what a miss reads as.")
        with self._workflow.writing(client, [name]):
            return client.write(name, value)

    def forget(self, key: str, *, namespace: NamespaceLike = (), **options: Unpack[ForgetOptions]) -> Any:
        """Forget a key, and return a `Receipt` once every node misses it. See `forget_many` for the options."""
        return self.forget_many([key], namespace=namespace, **options)

    def forget_many(
        self, keys: Iterable[str], *, namespace: NamespaceLike = (), **options: Unpack[ForgetOptions]
    ) -> Any:
        """Forget keys with one wait, one purge and one receipt.

        The options are `max_wait_ms=2000`, `purge=False`, `reference`, `idempotency_token` and `dry_run`.
        At the deadline it raises `ErasureRetentionViolation`, and the case stays open.
        """
        return self._forget(requests.for_keys(keys, namespace), **options)

    def forget_namespace(self, namespace: NamespaceLike, **options: Unpack[ForgetOptions]) -> Any:
        return self._forget(requests.for_namespace(namespace), **options)

    def forget_subject(self, subject: str, **options: Unpack[ForgetOptions]) -> Any:
        return self._forget(requests.for_subject(subject), **options)

    def reconcile(
        self,
        key: str,
        *,
        keep: bool = False,
        namespace: NamespaceLike = (),
        max_wait_ms: float = 2000,
        purge: bool = False,
    ) -> Receipt:
        """Repair a record into which a forgotten value was merged. With `keep`, its new parts are written back."""
        request = requests.for_keys([key], namespace, Operation.RECONCILE)
        return self._workflow.reconcile(request, wait_in_seconds(max_wait_ms), keep=bool(keep), purge=purge)

    def sweep(self, *, max_wait_ms: float = 2000) -> list[Receipt]:
        """Carry on with every open case, and return the receipts of those that changed."""
        return self._workflow.sweep(wait_in_seconds(max_wait_ms), purge=False)

    def purge(self, *, max_wait_ms: float = 2000) -> list[Receipt]:
        """Sweep, with one purge for all open cases. Raises `BackendError` if the store refuses it."""
        return self._workflow.sweep(wait_in_seconds(max_wait_ms), purge=True)

    def hold(
        self,
        *,
        subject: str | None = None,
        namespace: NamespaceLike = None,
        key: str | None = None,
        reference: str | None = None,
    ) -> str:
        """Place a legal hold on the home and return its id. Until its release, a forget only hides what it covers."""
        if subject is None and not self._several:  # Several may spell it differently, and each matches its own way.
            client = self._workflow.only_client
            if key is not None:
                namespace, key = requests.name_in(client, key, namespace)
            elif namespace and not client.has_namespaces:
                raise InvalidInput(f"{client.name} has no namespaces.")
        place = partial(self._memory.hold, subject=subject, namespace=namespace, key=key, reference=reference)
        return self._workflow.hold(place)

    def holds(self) -> list[Hold]:
        return self._memory.holds()

    def release(self, hold_id: str, *, max_wait_ms: float = 2000) -> list[Receipt]:
        """End a hold, and sweep: forget what was waiting, and purge if that was asked for. Returns the new receipts."""
        max_wait = wait_in_seconds(max_wait_ms)
        return [*self._memory.release(hold_id), *self._workflow.sweep(max_wait, purge=False)]

    def retire(self, copy: Location) -> bool:
        """Declare that a replica with its disk, or a backup folder, is gone for good. Returns whether it was known."""
        return self._workflow.retire(str(copy))

    def cases(self) -> list[Case]:
        return self._memory.cases()

    def receipts(self, reference: str | None = None) -> list[Receipt]:
        return self._memory.receipts(reference)

    def public_key(self) -> str:
        return self._memory.public_key()

    def _forget(
        self,
        request: Request,
        *,
        max_wait_ms: float = 2000,
        purge: bool = False,
        reference: str | None = None,
        idempotency_token: str | None = None,
        dry_run: bool = False,
    ) -> Any:
        request, max_wait = requests.signed_as(request, reference, idempotency_token), wait_in_seconds(max_wait_ms)
        return self._workflow.plan(request) if dry_run else self._workflow.forget(request, max_wait, purge=purge)


def workflow_of(guard: Guard) -> Workflow:
    """Return what is behind a guard, for `extension` and for requests in bulk."""
    return guard._workflow  # noqa: SLF001
