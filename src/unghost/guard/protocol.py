"""What a guard asks of a back end. Only `read`, `write` and `forget` are required.

`namespace` is passed only when it is not the root, and `idempotency_token` only if `forget` takes it.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from unghost.rules.contract import Contract
from unghost.scan.model import Source

Namespace = tuple[str, ...]
Name = tuple[Namespace, str]


@dataclass(frozen=True)
class Traces:
    """What a store keeps of one record, for a scan to look for."""

    texts: Sequence[str] = ()
    vectors: Sequence[Sequence[float]] = ()


@dataclass(frozen=True)
class Replica:
    """A node other than the primary. If the back end's own `read` is balanced, the primary must be one too."""

    name: str  # It goes into receipts, and must stay the same when the node restarts.
    read: Callable[..., Any] | None  # Like the back end's. None if the node cannot be reached.
    lag_ms: float | None = None  # None is unknown.
    files: Sequence[Source] | None = None  # None if they cannot be read from here.
    # Whether it has now applied all that the primary had when `replicas` was called. This beats a lag.
    applied: Callable[[], bool] | None = None


class Backend(Protocol):
    """The least that a guard needs of a store. docs/how-to/adapters.md has the parts that it may add."""

    def read(self, key: str, /) -> Any:
        """The value, or None. It must not renew a TTL."""

    def write(self, key: str, value: Any, /) -> Any: ...

    def forget(self, key: str, /) -> Any:
        """Remove the record from every table that holds it. It may return what `forget_and_verify` reads."""


class OptionalParts(Protocol):
    """A back end may have any of these."""

    name: str  # For receipts: the kind of store, and a server's address. No password and no path.
    identity: str  # The same in every process for the same store, and different for any other.
    contract: Contract
    forms: Sequence[str]  # In which the store keeps a value, such as "row", "history" or "vector".

    def keys(self, namespace: Namespace) -> Iterable[Name]:
        """Every record at or below the namespace, also expired ones that are still stored."""

    def keys_of(self, subject: str) -> Iterable[Name]: ...

    def export_records(self, namespace: Namespace) -> Iterable[dict[str, Any]]:
        """Every record at or below the namespace, once, as an import line. It changes and renews nothing.

        Expired records, and those that a home cannot hold, come too: the import counts them.
        """

    def canonical(self, key: str, namespace: Namespace) -> Name:
        """One name for a record that has several, so that no spelling gets around a quarantine."""

    def forget_many(self, names: Sequence[Name]) -> None: ...

    def replicas(self) -> Sequence[Replica]:
        """Having this means that there are no others. Without it, the guard assumes a load balancer."""

    def files(self) -> Sequence[Source] | None:
        """All that the primary keeps on disk, or without `replicas` every node. None if that cannot be read here."""

    def traces(self, key: str, namespace: Namespace) -> Traces:
        """With earlier versions, vectors and expired rows. Without this, the texts in the value are used."""

    def live_traces(self) -> Iterable[Traces]:
        """Those of all that rightly stays in these files, to tell residue from a bystander."""

    def remains(self, key: str, namespace: Namespace) -> Sequence[str]:
        """The `forms` in which a query still finds the record."""

    def purge(self) -> None:
        """Rewrite the files of every node without what was deleted, or raise `BackendError`."""

    def stop_expiry(self, key: str, namespace: Namespace) -> None:
        """Take the TTL off a forgotten record that a legal hold keeps."""

    def audit_trail(self, key: str, namespace: Namespace) -> Iterable[dict[str, Any]]: ...

    def forget_status(self, key: str, namespace: Namespace) -> dict[str, Any]:
        """What `forget` would answer now, without forgetting. With it, an admission can be taken back."""

    def unmerge(self, key: str, namespace: Namespace) -> tuple[Sequence[Any], Any] | None:
        """A resurrected record's parts from before the tombstone, and its clean value. None if unknown."""

    def canary(self, text: str) -> Any:
        """A value for `write` that holds this text, and a vector made from it if the store needs one."""

    def native_forget(self, key: str, namespace: Namespace) -> None:
        """The store's own delete and no more, which is what a probe measures."""

    def close(self) -> None: ...


def texts_in(value: Any) -> list[str]:
    """The texts and long numbers in a value. Field names are left out, since records share them."""
    found, waiting, met = [], [value], set()
    while waiting:
        item = waiting.pop()
        if isinstance(item, str):
            found.append(item)
        elif isinstance(item, bytes):
            found += item.decode(errors="replace").split("\ufffd")
        elif isinstance(item, int) and 10**7 <= abs(item) < 10**100:
            found.append(str(item))
        elif isinstance(item, dict | list | tuple | set) and id(item) not in met:
            met.add(id(item))
            waiting += item.values() if isinstance(item, dict) else item
    return found


@dataclass(frozen=True)
class ForgetResult:
    """What a back end's forget can return to describe itself. A lag of None is unknown."""

    key: str
    tombstone_seq: int
    returned_at: float
    shard_lag_ms: float | None
    contract_guarantees_sync_tombstone: bool
    contract_guarantees_tombstone_aware_sweeper: bool = False
    contract_guarantees_timely_purge: bool = False
