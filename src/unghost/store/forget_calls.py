"""The half of `Memory` that forgets, and that stops a forget."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, Literal, overload

from unghost.errors import InvalidInput
from unghost.ledger.receipts import Receipt
from unghost.rules import names
from unghost.rules.names import NamespaceLike
from unghost.store import drafts
from unghost.store.erasure import forget as forgetting
from unghost.store.erasure import holds, select
from unghost.store.erasure.redact import field_request, redact_fields, revise
from unghost.store.home import Home
from unghost.store.records import Hold, Plan, Record
from unghost.store.retention import sweep
from unghost.store.storage import Storage

if TYPE_CHECKING:
    from unghost.store.search.searcher import Searcher

Fields = str | Iterable[str | Sequence[str | int]]


class ForgetCalls:
    """The overloads tell a type checker that only a dry run returns a `Plan`."""

    _home: Home
    _searcher: "Searcher | None"

    # fmt: off
    @overload
    def forget(self, key: str, *, namespace: NamespaceLike = ..., reference: str | None = ...,
               idempotency_token: str | None = ..., dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget(self, key: str, *, namespace: NamespaceLike = ..., reference: str | None = ...,
               idempotency_token: str | None = ..., dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget(
        self,
        key: str,
        *,
        namespace: NamespaceLike = (),
        reference: str | None = None,
        idempotency_token: str | None = None,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Forget every version of one record. Only a receipt whose status is `erased` means erasure.

        `reference`, a ticket number, goes into the receipt. The same `idempotency_token` returns the
        same forget's receipt. `dry_run` changes nothing.
        """
        target = select.key_target(key, namespace)
        return self._forget(forgetting.request(target, reference, idempotency_token), dry_run)

    # fmt: off
    @overload
    def forget_namespace(self, namespace: str | Sequence[str], *, reference: str | None = ...,
                         idempotency_token: str | None = ..., block: bool = ...,
                         dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget_namespace(self, namespace: str | Sequence[str], *, reference: str | None = ...,
                         idempotency_token: str | None = ..., block: bool = ...,
                         dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget_namespace(
        self,
        namespace: str | Sequence[str],
        *,
        reference: str | None = None,
        idempotency_token: str | None = None,
        block: bool = False,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Forget everything at or below a namespace. `block` refuses writes there until `unblock`."""
        target = select.namespace_target(namespace)
        return self._forget(forgetting.request(target, reference, idempotency_token, block), dry_run)

    # fmt: off
    @overload
    def forget_subject(self, subject: str, *, reference: str | None = ...,
                       idempotency_token: str | None = ..., block: bool = ...,
                       dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget_subject(self, subject: str, *, reference: str | None = ...,
                       idempotency_token: str | None = ..., block: bool = ...,
                       dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget_subject(
        self,
        subject: str,
        *,
        reference: str | None = None,
        idempotency_token: str | None = None,
        block: bool = False,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Forget every record that ever named a subject. `block` refuses new ones until `unblock`."""
        target = select.subject_target(subject)
        return self._forget(forgetting.request(target, reference, idempotency_token, block), dry_run)

    # fmt: off
    @overload
    def redact(self, key: str, fields: Fields, *, namespace: NamespaceLike = ..., reference: str | None = ...,
               idempotency_token: str | None = ..., dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def redact(self, key: str, fields: Fields, *, namespace: NamespaceLike = ..., reference: str | None = ...,
               idempotency_token: str | None = ..., dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def redact(
        self,
        key: str,
        fields: Fields,
        *,
        namespace: NamespaceLike = (),
        reference: str | None = None,
        idempotency_token: str | None = None,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Remove fields, such as "address.street", from every version of a record. What was derived from it goes."""
        request = field_request(key, fields, namespace, reference, idempotency_token)
        with self._removing() as storage:
            return redact_fields(storage, request, dry_run)

    # fmt: off
    @overload
    def forget_mentions(self, texts: str | Iterable[str], *, namespace: NamespaceLike = ..., subject: str | None = ...,
                        everywhere: bool = ..., redact: bool = ..., max_records: int | None = ...,
                        allow_short: bool = ..., reference: str | None = ..., idempotency_token: str | None = ...,
                        dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget_mentions(self, texts: str | Iterable[str], *, namespace: NamespaceLike = ..., subject: str | None = ...,
                        everywhere: bool = ..., redact: bool = ..., max_records: int | None = ...,
                        allow_short: bool = ..., reference: str | None = ..., idempotency_token: str | None = ...,
                        dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget_mentions(
        self,
        texts: str | Iterable[str],
        *,
        namespace: NamespaceLike = None,
        subject: str | None = None,
        everywhere: bool = False,
        redact: bool = True,
        max_records: int | None = None,
        allow_short: bool = False,
        reference: str | None = None,
        idempotency_token: str | None = None,
        dry_run: bool = False,
    ) -> Receipt | Plan:
        """Replace each mention of these texts with a marker, in a namespace, a subject's records or everywhere.

        `redact=False` forgets whole records. More than `max_records` are refused. Paraphrases are not found.
        """
        from unghost.store.erasure import mentions  # Its patterns take a tenth of a command's start.

        request = mentions.request(
            texts,
            namespace=namespace,
            subject=subject,
            everywhere=everywhere,
            redact=redact,
            max_records=max_records,
            allow_short=allow_short,
            reference=reference,
            token=idempotency_token,
        )
        with self._removing() as storage:
            return mentions.forget_mentions(storage, request, dry_run)

    def hold(
        self,
        *,
        subject: str | None = None,
        namespace: NamespaceLike = None,
        key: str | None = None,
        reference: str | None = None,
    ) -> str:
        """Place a legal hold and return its id. Until its release, a forget or an expiry only hides what it covers."""
        target = select.hold_target(subject, namespace, key)
        checked = names.checked_reference(reference, [target.name], target.parents)
        with self._home.exclusive() as storage:
            return holds.place(storage, *target, checked)

    def holds(self) -> list[Hold]:
        """The legal holds in force, oldest first."""
        with self._home.exclusive() as storage:
            return holds.listed(storage)

    def release(self, hold_id: str) -> list[Receipt]:
        """End a hold, and destroy what it alone had kept. Returns the receipts of what that finishes."""
        wanted = names.name(hold_id, "The hold's id")
        with self._removing() as storage:
            return sweep.release_hold(storage, wanted)

    def unblock(self, *, namespace: NamespaceLike = None, subject: str | None = None) -> bool:
        """Allow writes again. Returns whether exactly this name was blocked."""
        if (namespace is None) == (subject is None):
            raise InvalidInput("Name either a namespace or a subject to unblock.")
        target = select.namespace_target(namespace) if subject is None else select.subject_target(subject)
        with self._home.exclusive() as storage:
            return forgetting.unblock(storage, target)

    def _forget(self, request: forgetting.Request, dry_run: bool) -> Receipt | Plan:
        with self._removing() as storage:
            return forgetting.forget(storage, request, dry_run)

    def _revise(
        self, forget: Iterable[tuple[NamespaceLike, str]] = (), rewrite: Sequence[tuple[Record, drafts.Draft]] = ()
    ) -> Receipt:
        targets = [select.key_target(key, namespace) for namespace, key in forget]
        with self._removing() as storage:
            return revise(storage, targets, rewrite)

    @contextmanager
    def _removing(self) -> Iterator[Storage]:
        """No search would serve what was removed, but it should not wait in memory for the next one either."""
        with self._home.exclusive() as storage:
            yield storage
            if self._searcher:
                self._searcher.drop_forgotten(storage)
