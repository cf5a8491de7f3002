"""A replicated store that misbehaves in the ways that real ones do, on an injected clock."""

import itertools
import json
import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from unghost.disk import Location
from unghost.errors import BackendError, InvalidInput
from unghost.guard.protocol import Name, Namespace, Origin, Replica, Traces, texts_in
from unghost.rules.durations import Duration, seconds
from unghost.testing.clock import FakeClock

GHOSTS = frozenset({"tombstone-payload", "key-retained", "ttl-shadow"})


@dataclass(frozen=True)
class Stored:
    new: Any
    expires_at: float
    old: tuple[Any, ...] = ()  # Forgotten values that a write was merged with.

    @property
    def value(self) -> Any:
        return [*self.old, self.new] if self.old else self.new


@dataclass
class Node:
    """One replica: an inbox of changes, the records they gave, and a log on "disk"."""

    name: str
    lag: float
    up: bool = True
    detached: bool = False  # It was down at a failover, so the new leader does not know it.
    inbox: deque[tuple[float, str, Stored | None]] = field(default_factory=deque)  # None is a tombstone.
    records: dict[str, Stored] = field(default_factory=dict)
    log: list[tuple[str, Stored]] = field(default_factory=list)

    def catch_up(self, now: float, *, keep_expired: bool) -> None:
        while self.up and self.inbox and self.inbox[0][0] <= now:
            _, key, change = self.inbox.popleft()
            current = self.records.get(key)
            if change:
                self.records[key] = change
                self.log.append((key, change))
            # A tombstone does not resolve a merge; only a write does.
            elif current and not current.old and not (keep_expired and current.expires_at <= now):
                del self.records[key]

    def live(self, key: str, now: float) -> Stored | None:
        stored = self.records.get(key)
        return stored if stored and stored.expires_at > now else None

    def awaits_tombstone(self, key: str) -> bool:
        return any(name == key and change is None for _, name, change in self.inbox)

    def renew(self, key: str, until: float) -> None:
        self.records[key] = replace(self.records[key], expires_at=until)

    def compact(self) -> None:
        self.log = list(self.records.items())

    def image(self) -> bytes:
        queued = [(key, change) for _, key, change in self.inbox if change]
        return _dump([*self.log, *queued])

    def copy_from(self, leader: "Node") -> None:
        """Take a new leader's records in place of its own. The log keeps both."""
        self.inbox.clear()
        self.records, self.detached = dict(leader.records), False
        self.log += self.records.items()


def _dump(records: Iterable[tuple[str, Stored]]) -> bytes:
    return json.dumps([[key, stored.value] for key, stored in records]).encode()


class LaggingShard:
    """Three replicas behind a load balancer: a leader, one at a quarter of `lag_ms`, and one at all of it.

    A forget returns at once and spreads with the lag. A write made meanwhile is merged with the
    value that a replica still has. `ghosts` adds the faults named by those signals, and `backup()`
    an old backup. `fail_over()` promotes a replica. With `opaque`, a guard cannot read them one by one.
    """

    name = "LaggingShard"
    forms = ("record", "log")

    def __init__(
        self,
        *,
        lag_ms: float = 240,
        retention: Duration = "30d",
        blind_sweeper: bool = True,
        ghosts: Iterable[str] = (),
        opaque: bool = False,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.ghosts = set(ghosts)
        if not self.ghosts <= GHOSTS:
            raise InvalidInput(f"The ghosts are: {', '.join(sorted(GHOSTS))}.")
        self.clock: Any = clock or FakeClock()
        self.identity = self._kind = f"LaggingShard {os.urandom(8).hex()}"
        self.replicas = None if opaque else self._replicas
        self._lag_ms, self._retention, self._blind = lag_ms, seconds(retention), blind_sweeper
        self._nodes = [Node(f"replica {n}", lag_ms * share / 1000) for n, share in enumerate((0, 0.25, 1))]
        self._leader, self._failovers = 0, 0
        self._turns = itertools.cycle(self._nodes)
        self._tokens: set[str] = set()
        self._payloads: dict[str, Any] = {}
        self._backups: list[set[str]] = []

    # As an agent sees it

    def read(self, key: str, *, replica: int | None = None) -> Any:
        """Read a value from the next replica in turn, or from replica 0, 1 or 2."""
        stored = self._node(replica).live(key, self.clock())
        return stored.value if stored else None

    def write(self, key: str, value: Any) -> None:
        now, nodes = self.clock(), self._caught_up()
        stale = next((s for n in nodes if n.up and n.awaits_tombstone(key) and (s := n.live(key, now))), None)
        current = stale or nodes[self._leader].live(key, now)
        old = (*stale.old, stale.new) if stale else ()
        self._send(
            key, Stored(json.loads(json.dumps(value)), current.expires_at if current else now + self._retention, old)
        )

    def forget(self, key: str, idempotency_token: str | None = None) -> dict[str, Any]:
        if idempotency_token is None or idempotency_token not in self._tokens:
            self._tokens.add(idempotency_token or "")
            if "tombstone-payload" in self.ghosts and (value := self.read(key, replica=self._leader)) is not None:
                self._payloads[key] = value
            self._send(key, None)
        return self.forget_status(key, ())

    # For the test's author

    def sweep(self) -> None:
        """Have each replica reclaim what has expired and renew the rest.

        A blind sweeper renews forgotten values too.
        """
        now = self.clock()
        for node in (node for node in self._caught_up() if node.up):
            for key, stored in list(node.records.items()):
                if stored.expires_at <= now:
                    if "ttl-shadow" not in self.ghosts:
                        del node.records[key]
                elif self._blind or not (stored.old or node.awaits_tombstone(key)):
                    node.renew(key, now + self._retention)

    def expires_at(self, key: str, *, replica: int) -> float | None:
        stored = self._node(replica).records.get(key)
        return stored.expires_at if stored else None

    def stop(self, replica: int) -> None:
        self._follower(replica).up = False

    def start(self, replica: int) -> None:
        """Start a replica. A leader that was stopped by a failover comes back as one."""
        node = self._follower(replica)
        if node.detached:
            node.copy_from(self._node(self._leader))
        node.up = True

    def fail_over(self, replica: int) -> None:
        """Stop the leader and promote a replica, which loses what it had not applied. `identity` changes too.

        The other replica follows the new leader if it is up, and otherwise when it is started.
        """
        old, new = self._node(self._leader), self._follower(replica)
        self._leader, self._failovers = replica, self._failovers + 1
        self.identity = f"{self._kind} at {new.name}"
        old.up, old.lag, new.up, new.lag, new.detached = False, new.lag, True, 0, False
        new.inbox.clear()
        self._tokens.clear()
        for node in (node for node in self._nodes if node is not new):
            if node.up:
                node.copy_from(new)
            node.detached = not node.up

    def backup(self, file: Location | None = None) -> None:
        """Back the leader up. The shard owns up to it in `forget_status`, unless it is written to a `file`."""
        records = self._node(self._leader).records
        if file is None:
            self._backups.append(set(records))
        else:
            Path(file).write_bytes(_dump(records.items()))
            os.utime(file, (self.clock(), self.clock()))

    def drop_backups(self) -> None:
        self._backups.clear()

    # For a guard

    def origin(self) -> Origin:
        history = [f"{self._kind} {number}" for number in range(self._failovers + 1)]
        leader = self._origin(self._nodes[self._leader])
        return replace(leader, kind=self._kind, history=history, promoted=self._failovers > 0, occupant=lambda _: None)

    def forget_status(self, key: str, namespace: Namespace) -> dict[str, Any]:
        shadow = self._node(self._leader).records.get(key)
        return {
            "status": "forgotten",
            "shard_lag_ms": self._lag_ms,
            "contract_guarantees_tombstone_aware_sweeper": not self._blind,
            "tombstone": {"original_value": self._payloads.get(key)},
            "retention": {"expired_at": shadow.expires_at if shadow and shadow.expires_at <= self.clock() else None},
            "backups": [{"name": "backup", "purged_at": None} for keys in self._backups if key in keys],
        }

    def stop_expiry(self, key: str, namespace: Namespace) -> None:
        for node in self._caught_up():
            if node.up and node.live(key, self.clock()):
                node.renew(key, float("inf"))

    def audit_trail(self, key: str, namespace: Namespace) -> list[dict[str, Any]]:
        redaction = {"event": "redaction", "transaction_id": "t1"}
        return [redaction] if "key-retained" in self.ghosts else [redaction, redaction | {"event": "key_destruction"}]

    def keys(self, namespace: Namespace) -> list[Name]:
        return [] if namespace else [((), key) for key in self._node(self._leader).records]

    def traces(self, key: str, namespace: Namespace) -> Traces:
        return Traces(
            texts_in([node.records[key].value for node in self._caught_up() if node.up and key in node.records])
        )

    def live_traces(self) -> Iterator[Traces]:
        leader = self._node(self._leader)
        return (Traces(texts_in(stored.new)) for key in leader.records if (stored := leader.live(key, self.clock())))

    def unmerge(self, key: str, namespace: Namespace) -> tuple[tuple[Any, ...], Any] | None:
        stored = self._node(self._leader).live(key, self.clock())
        return (stored.old, stored.new) if stored else None

    def files(self) -> list[bytes]:
        nodes = [] if self.replicas else self._members()
        return [*(node.image() for node in nodes), json.dumps(list(self._payloads.values())).encode()]

    def purge(self) -> None:
        """Compact every replica's log. It also clears what a ghost left, once that ghost is taken out of `ghosts`."""
        nodes = self._members()
        if not all(node.up for node in nodes):
            raise BackendError("A replica is down.")
        if "tombstone-payload" not in self.ghosts:
            self._payloads.clear()
        for node in nodes:
            if "ttl-shadow" not in self.ghosts:
                node.records = {key: stored for key in node.records if (stored := node.live(key, self.clock()))}
            node.compact()

    def _replicas(self) -> list[Replica]:
        """List the replicas and the leader too, since `read` is balanced and may never ask it."""
        return [
            Replica(node.name, partial(self._read_on, node), node.lag * 1000, [node.image()], origin=self._origin(node))
            if node.up
            else Replica(node.name, None)
            for node in self._members()
        ]

    def _read_on(self, node: Node, key: str) -> Any:
        return self.read(key, replica=self._nodes.index(node))

    def _origin(self, node: Node) -> Origin:
        return Origin(address=node.name, run=f"{self._kind} {node.name}")

    def _members(self) -> list[Node]:
        return [node for node in self._caught_up() if not node.detached]

    def _send(self, key: str, change: Stored | None) -> None:
        for node in self._members():
            node.inbox.append((self.clock() + node.lag, key, change))
        self._caught_up()

    def _caught_up(self) -> list[Node]:
        for node in self._nodes:
            node.catch_up(self.clock(), keep_expired="ttl-shadow" in self.ghosts)
        return self._nodes

    def _node(self, replica: int | None) -> Node:
        nodes = self._caught_up()
        node = next(node for node in self._turns if node.up) if replica is None else nodes[replica]
        if not node.up:
            raise BackendError(f"{node.name} is down.")
        return node

    def _follower(self, replica: int) -> Node:
        if replica not in (0, 1, 2) or replica == self._leader:
            raise InvalidInput("Only a replica that does not lead can be stopped, started or promoted.")
        return self._caught_up()[replica]
