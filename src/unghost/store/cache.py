"""What a process remembers about namespaces and subjects between calls.

Records and their own keys are never cached. What is here lasts only while the keyring's head
stays the same, and every forget moves the head before it returns.
"""

from typing import NamedTuple, TypeVar

from unghost.keyring.slots import Kind
from unghost.store.sql.tables import ScopeRow

_K = TypeVar("_K")
_V = TypeVar("_V")
_LIMIT = 10_000

ScopeName = tuple[Kind, tuple[str, ...]]
Address = tuple[tuple[str, ...], tuple[str, ...]]  # A write's namespace and subjects.


class ScopeKey(NamedTuple):
    row: ScopeRow
    key: bytes


class Placement(NamedTuple):
    """All that a new record needs from its namespace and subjects."""

    tag_key: bytes
    slots: list[int]
    keys: list[bytes]
    packed: bytes


class Gate(NamedTuple):
    blocked: bool
    forgotten_at: int


class Space(NamedTuple):
    """Vectors can be compared if they have one size and, as far as is known, come from one model."""

    dimensions: int
    model: bytes | None


class ScopeCache:
    def __init__(self) -> None:
        self.head = b""
        self.paths: dict[ScopeName, list[ScopeKey]] = {}
        self.keys: dict[bytes, list[bytes]] = {}  # By a row's packed scopes.
        self.placements: dict[Address, Placement] = {}
        self.gates: dict[Address, Gate] = {}
        self.spaces: dict[tuple[str, ...], Space] = {}  # By top-level namespace.

    def require(self, head: bytes) -> None:
        if head != self.head:
            self.clear()
            self.head = head

    def clear(self) -> None:
        for known in (self.paths, self.keys, self.placements, self.gates, self.spaces):
            known.clear()


def keep(known: dict[_K, _V], name: _K, value: _V) -> _V:
    if len(known) >= _LIMIT:
        known.clear()
    known[name] = value
    return value
