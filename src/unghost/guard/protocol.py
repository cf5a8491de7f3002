"""What a guard asks of a back end, and how it reads the answer to a forget.

`namespace` is passed only when it is not the root, and `idempotency_token` only if `forget` takes it.
"""

import inspect
import math
import re
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import msgspec

from unghost.errors import BackendError, InvalidInput
from unghost.rules.claims import claimed_evidence, fields, identifier
from unghost.rules.contract import Contract
from unghost.rules.messages import leaves
from unghost.rules.verdict import Evidence, judge
from unghost.rules.vocabulary import Status
from unghost.scan.model import Source

Namespace = tuple[str, ...]
Name = tuple[Namespace, str]

_TIME = re.compile(r"\d{4}-\d\d-\d\d[T ]\d\d:\d\d[\d:.,]* ?(Z|UTC|[-+][\d:]+)?")
_SILENCE = claimed_evidence(None, None)


@dataclass(frozen=True)
class Traces:
    """What a store keeps of one record, for a scan to look for."""

    texts: Sequence[str] = ()
    vectors: Sequence[Sequence[float]] = ()


class Named(NamedTuple):
    """A record, a namespace or a subject. Those three fields are the arguments of a back end's `tokens` and `doubts`.

    With `pieces` it is every key that has those, with anything between them. `key` is then the one with an id in it.
    """

    key: str
    namespace: Namespace
    subject: str
    pieces: tuple[str, ...] = ()


class Part(NamedTuple):
    """A record, or one of the rows or lines that it consists of."""

    name: Name  # The narrowest by which it can be read and forgotten.
    record: Name
    value: Any
    texts: Sequence[str]
    subjects: Sequence[str] = ()
    ownerless: bool = False  # The store says whose its records are, but not of this one.
    created_at: float | None = None
    serial: str = ""  # It keeps this through every update, and no later one is given it.
    place: str = ""  # It keeps this too, but a later one may take it.
    give_or_take: float = 1.0  # How many seconds `created_at` may be off.


class OtherTable(NamedTuple):
    """A table that shares a store's files. Its traces are None if they cannot be read."""

    name: str
    traces: Iterable[Traces] | None


class PartialPurge(NamedTuple):
    """What a purge returns if it could do only some of its work."""

    done: str
    left: str


class Refused(BackendError):
    """A store answers, and will not forget some record. The others of its batch may still go."""


class UnknownField(InvalidInput):
    """A store has no such column or field, or it cannot hold an id."""


class Missing(InvalidInput):
    """The path of a store does not exist. It may be mistyped, or on a disk that is not there now."""


@dataclass(frozen=True, kw_only=True)
class Origin:
    """What a node says of itself, by which a home knows it and its store again at another address."""

    address: str  # HOST:PORT, or the path of a store that has no server.
    run: str = ""  # An id that no other server has. It may change at a restart.
    folder: Path | None = None  # Its data, if that is on this machine. It may be one file.
    files: Sequence[str] = ()  # The names of its own files and folders there, if it may share `folder`.
    former_names: Sequence[str] = ()  # What else `replicas` may have called it.
    # The rest is asked only of the primary.
    kind: str = ""  # Stores of different kinds are never the same.
    part: str = ""  # Which of a server's or folder's stores this is, such as a database.
    history: Sequence[str] = ()  # Ids that a primary hands down to its replicas and its backups.
    promoted: bool = False  # Whether it may once have been a replica.
    # The `run` of the primary at an address: any other text if it will not say, and None if no primary answers.
    occupant: Callable[[str], str | None] | None = None  # A store without a server has none.


@dataclass(frozen=True)
class Replica:
    """A node other than the primary. If the back end's own `read` is balanced, the primary must be one too."""

    name: str  # It goes into receipts, and must stay the same when the node restarts.
    read: Callable[..., Any] | None  # Like the back end's. None if the node cannot be reached.
    lag_ms: float | None = None  # None is unknown.
    files: Sequence[Source] | None = None  # None if they cannot be read from here.
    # Whether it has now applied all that the primary had when `replicas` was called. This beats a lag.
    applied: Callable[[], bool] | None = None
    origin: Origin | None = None  # So that it is known again when it is promoted, or under another name.


class Backend(Protocol):
    """The least that a guard needs of a store. docs/how-to/adapters.md has the parts that it may add."""

    def read(self, key: str, /) -> Any:
        """Return the value, or None. It must not renew a TTL."""

    def write(self, key: str, value: Any, /) -> Any: ...

    def forget(self, key: str, /) -> Any:
        """Remove the record from every table that holds it. It may return what `forget_and_verify` reads."""


def words_in(value: Any) -> list[str]:
    """List the texts in a value with its field names. A live record can mention a name in either."""
    return texts_in(value, field_names=True)


def strings_in(value: Any) -> list[str]:
    """Return the texts in a value, with those of any JSON that one of them holds in its place, and without times."""
    found = []
    for text in (leaf for leaf in leaves(value) if isinstance(leaf, str)):
        try:
            found += strings_in(msgspec.json.decode(text)) if text[:1] in ("{", "[") else [text]
        except (ValueError, RecursionError):
            found.append(text)
    return [text for text in found if text and not _TIME.fullmatch(text)]


def texts_in(value: Any, *, field_names: bool = False) -> list[str]:
    """List the texts and long numbers in a value.

    Field names are left out unless asked for, since records share them.
    """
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
            waiting += [*item.values(), *(item if field_names else ())] if isinstance(item, dict) else item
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


# What a foreign forget returned, read as a contract, a lag and evidence.


@dataclass(frozen=True)
class Answer:
    contract: Contract
    lag: float | None  # In seconds.
    claims: Evidence
    record_id: str | None = None  # To tell its events in an audit trail from other records'.


def read_answer(returned: object) -> Answer:
    refuse_async(returned)
    try:
        response = fields(returned, "The answer") if isinstance(returned, Mapping) else None
        claims = claimed_evidence(response, None, time.time())
    except InvalidInput:
        # The forget has been made, so it must still be verified. What we cannot read shows nothing.
        return Answer(Contract(), None, Evidence(hearsay=True))

    def stated(name: str) -> object:
        return getattr(returned, name, None) if response is None else response.get(name)

    contract = Contract(
        sync_tombstone=stated("contract_guarantees_sync_tombstone") is True,
        tombstone_aware_sweeper=stated("contract_guarantees_tombstone_aware_sweeper") is True,
        timely_purge=stated("contract_guarantees_timely_purge") is True,
    )
    return Answer(contract, _lag(stated("shard_lag_ms")), claims, identifier(response or {}, "record_id"))


def refuse_async(returned: object) -> None:
    if inspect.isawaitable(returned):
        if inspect.iscoroutine(returned):
            returned.close()
        raise InvalidInput("The memory's read and forget must be plain functions, not async ones.")


def _lag(milliseconds: object) -> float | None:
    if isinstance(milliseconds, bool) or not isinstance(milliseconds, Real):
        return None
    lag = float(milliseconds) / 1000
    return None if not math.isfinite(lag) or lag < 0 else lag


def latest_claims(in_order: list[Evidence]) -> Evidence:
    """Return the claims of the newest answer that says anything, except that an admission in any of them stands."""
    claims = [each for each in reversed(in_order) if each != _SILENCE]
    admitted = [each for each in claims if judge(each).status is Status.GHOST]
    return (admitted or claims or [_SILENCE])[0]
