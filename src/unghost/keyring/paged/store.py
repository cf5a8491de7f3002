"""What the paged keyring needs of a server: read a page, write it by check-and-set, and destroy its older versions."""

import ipaddress
import re
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

from unghost.errors import InvalidInput, KeyringError
from unghost.rules.durations import seconds
from unghost.rules.policy import suggest
from unghost.rules.vocabulary import word

MOST_RESERVE = 1 << 24

_OPTIONS = ("snapshots", "reserve", "timeout")

_T = TypeVar("_T")


class Secret(NamedTuple):
    version: int
    data: dict[str, Any]


class Conflict(Exception):
    """The secret must be read again: check-and-set found another version, or the server was away for a moment."""


class WentBack(KeyringError):
    """A snapshot was restored in the middle of a change."""

    emptied: int | None = None  # The version that is now the current one, if it is destroyed.


class Timing(NamedTuple):
    """Seconds."""

    trust: float  # For which a client goes by the head that it has read.
    labels: float  # For which it collects records' labels before it sends them.
    takeover: float  # Longer than both.
    linger: float = 0.0  # For which it goes on reading the head in the background after its last call.
    lag: float = 0.0  # By which a read may be out of date, if a standby answers it.


class Copies(NamedTuple):
    """What a server's settings say about copies of the pages."""

    replicated: bool = False
    unread: tuple[str, ...] = ()  # The settings that could not be read.


class Remark(NamedTuple):
    """What `doctor` says about one thing that is particular to a server."""

    check: str
    ok: bool
    detail: str
    advice: bool = False


@dataclass(frozen=True, kw_only=True)
class Address:
    """A place on a server. As text it is a URL without its options."""

    snapshots: float | None = None  # How long they are kept. None if the URL does not say.
    reserve: int = 0  # Keys made ahead of their use, so that a restored snapshot still has them.
    timeout: float = 10.0

    @property
    def url(self) -> str:
        return str(self)


class PageStore(Protocol):
    """Threads may share it. Each call has a bounded wait, and fails with a `KeyringError`."""

    timing: Timing
    is_far: bool  # A request takes many times as long as a write to a folder, so no ordinary write may wait for one.
    name: str  # These three are for receipts.
    how: str
    not_covered: str

    @property
    def address(self) -> Address: ...
    def close(self) -> None: ...
    def error(self, problem: str) -> KeyringError: ...
    def read(self, name: str) -> Secret | None: ...

    def write(self, name: str, data: dict[str, Any], after: int) -> int:
        """Write only if the current version is `after`, or for 0 if there is none. Returns the new version."""

    def destroy_before(self, name: str, version: int, *, first_try: bool = False) -> bool:
        """Destroy every older version, and return whether the server then shows none. A refusal is no error."""

    def require_fit(self, *, new: bool) -> Copies:
        """Refuse settings under which the keys would be lost, and for a `new` keyring those that would keep them."""

    def copies(self) -> Copies: ...
    def remarks(self) -> list[Remark]: ...


def caught_up(timing: Timing, read: Callable[[], _T], is_current: Callable[[_T], object] = bool) -> _T:
    """Read until the answer is current, or a standby has had its time to catch up. Return the last answer."""
    deadline, pause = time.monotonic() + timing.lag, 0.005
    while True:
        is_last = time.monotonic() >= deadline
        if is_current(found := read()) or is_last:
            return found
        time.sleep(pause := min(2 * pause, 0.05))


def is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def snapshot_time(text: str, what: str) -> float:
    return 0.0 if word(text) == "none" else seconds(text, f"{what}, unless it is 'none',")


def options(given: Iterable[tuple[str, str]]) -> dict[str, Any]:
    """Check the options in the keys' URL, and return them as the fields of an `Address`."""
    found: dict[str, float] = {}
    for name, value in ((word(name), value) for name, value in given):
        if name not in _OPTIONS:
            raise InvalidInput(f"The keys' URL has an unknown option. {suggest(name, _OPTIONS)}")
        if name in found:
            raise InvalidInput(f"The keys' URL has '{name}' twice.")
        if name == "reserve":
            if not (re.fullmatch("[0-9]{1,9}", value) and int(value) <= MOST_RESERVE):
                raise InvalidInput(f"'reserve' must be a number of keys, up to {MOST_RESERVE:,}.")
            found[name] = int(value)
        else:
            found[name] = snapshot_time(value, "'snapshots'") if name == "snapshots" else seconds(value, "'timeout'")
    return found
