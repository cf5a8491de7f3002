"""The back end. The namespace `("a", "b")` and the key `c` are the Redis key `a:b:c`."""

import ipaddress
import math
import threading
import time
from collections.abc import Iterator, Sequence
from contextlib import closing
from functools import partial
from typing import Any
from urllib.parse import SplitResult, unquote, urlsplit

from unghost.backends.redis import origin, residue, spellings, values
from unghost.backends.redis.node import PAGE, Node, wait
from unghost.backends.urls import Location
from unghost.errors import BackendError, InvalidInput
from unghost.guard.protocol import Name, Namespace, Origin, Replica, Traces
from unghost.rules.contract import Contract
from unghost.scan.model import RecordName, Source, Token

Address = tuple[str, int]

_GONE = -2  # From PTTL.
_TLS_OPTIONS = ("ssl_ca_certs", "ssl_certfile", "ssl_keyfile")


class Redis:
    # Expiry only ever deletes. Nothing bounds how long the files keep a deleted value.
    contract = Contract(sync_tombstone=True, tombstone_aware_sweeper=True)
    forms = ("key", "append-only file", "snapshot", "slow log", "replication backlog")

    def __init__(self, primary: Node, declared: Sequence[Address], purge_seconds: float) -> None:
        self._primary, self._declared, self._purge_seconds = primary, declared, purge_seconds
        self._replicas: dict[Address, Node] = {}
        self._lock = threading.Lock()
        database = primary.settings["db"]
        self.name = f"redis://{primary.name}/{database}"
        host = "127.0.0.1" if primary.host == "localhost" else primary.host
        self.identity = f"redis://{host}:{primary.port}/{database}"

    def read(self, key: str, *, namespace: Namespace = ()) -> Any:
        return self._primary.read(key, namespace=namespace)

    def write(self, key: str, value: Any, *, namespace: Namespace = ()) -> None:
        if isinstance(value, str | bytes):
            self._primary.call("SET", values.full_key(key, namespace), value, "KEEPTTL")
        else:
            self._primary.replace(values.full_key(key, namespace), *values.writing(value))

    def forget(self, key: str, *, namespace: Namespace = ()) -> None:
        self.forget_many([(namespace, key)])

    def forget_many(self, names: Sequence[Name]) -> None:
        keys = [values.full_key(key, namespace) for namespace, key in names]
        for start in range(0, len(keys), PAGE):
            self._primary.call("DEL", *keys[start : start + PAGE])

    def native_forget(self, key: str, namespace: Namespace) -> None:
        self.forget(key, namespace=namespace)

    def stop_expiry(self, key: str, namespace: Namespace) -> None:
        self._primary.persist(values.full_key(key, namespace))

    def canonical(self, key: str, namespace: Namespace) -> Name:
        return values.name_of(values.full_key(key, namespace))

    def keys(self, namespace: Namespace) -> list[Name]:
        found = {key for page in self._primary.pages(values.pattern(namespace)) for key in page}  # SCAN can repeat.
        return [values.name_of(key) for key in sorted(found)]

    def keys_matching(self, pieces: Sequence[str]) -> list[Name]:
        """List the keys that are these pieces with anything between them."""
        if len(pieces) == 1:
            return [self.canonical(pieces[0], ())] if self.remains(pieces[0], ()) else []
        found = {key for page in self._primary.pages(values.glob(pieces)) for key in page}
        return [values.name_of(key) for key in sorted(found)]

    def flat_key(self, key: str, namespace: Namespace) -> str:
        return ":".join((*namespace, key))

    def export_records(self, namespace: Namespace) -> Iterator[dict[str, Any]]:
        seen: set[bytes] = set()  # SCAN can repeat.
        for page in self._primary.pages(values.pattern(namespace)):
            keys = [key for key in dict.fromkeys(page) if key not in seen]
            seen.update(keys)
            # The expiry is read last, so a value that expires in between does not become a lasting one.
            for key, (kind, value), left in zip(keys, self._primary.typed(keys), self._primary.ttls(keys), strict=True):
                if value is not None and left != _GONE:
                    labels, name = values.name_of(key)
                    expires_at = time.time() + left / 1000 if left >= 0 else None
                    yield {"namespace": labels, "key": name, "expires_at": expires_at, **values.exported(kind, value)}

    def origin(self) -> Origin:
        return origin.of_primary(self._primary)

    def replicas(self) -> list[Replica]:
        history, offset, nodes = self._topology()
        return [_replica(node, history, offset) if up else Replica(node.name, None) for node, up in nodes]

    def files(self) -> list[Source] | None:
        return residue.sources(self._primary)

    def traces(self, key: str, namespace: Namespace) -> Traces:
        return values.traces(*self._primary.typed([values.full_key(key, namespace)])[0])

    def tokens(self, key: str, namespace: Namespace, subject: str) -> list[Token | RecordName] | None:
        return None if subject else spellings.tokens(self._primary.settings["db"], key, namespace)

    def live_traces(self) -> Iterator[Traces]:
        """Yield the traces of the live keys in every database, since the databases share the files."""
        for database in self._primary.info("keyspace"):
            settings = self._primary.settings | {"db": int(database.removeprefix("db"))}
            with closing(Node(self._primary.host, self._primary.port, settings)) as node:
                for keys in node.pages(b"*"):
                    yield Traces([key.decode(errors="replace") for key in keys])
                    for kind, value in node.typed(keys):
                        yield values.traces(kind, value)
                        yield Traces(values.field_names(kind, value))

    def remains(self, key: str, namespace: Namespace) -> list[str]:
        return ["key"] if self._primary.call("EXISTS", values.full_key(key, namespace)) else []

    def purge(self) -> None:
        """Clear the replication backlog, and have the primary and each replica rewrite their files.

        Redis writes each new file beside the old one and then renames it, so an interruption loses nothing.
        """
        deadline = time.monotonic() + self._purge_seconds
        history, offset, nodes = self._topology()
        if down := [node.name for node, up in nodes if not up]:
            raise BackendError(f"Cannot purge while the replica {down[0]} is down or is loading its first copy.")
        replicas = [node for node, _ in nodes]
        for node in replicas:  # One that is behind would write the value into its new files.
            wait(partial(node.has_applied, history, offset), deadline, f"the replica {node.name} to catch up")
        residue.clear_backlog(self._primary, replicas, offset, deadline)
        for node in (self._primary, *replicas):
            residue.purge(node, deadline)

    def canary(self, text: str) -> str:
        return text

    def close(self) -> None:
        for node in (self._primary, *self._replicas.values()):
            node.close()

    def _topology(self) -> tuple[str, int, list[tuple[Node, bool]]]:
        """Return the primary's replication id and offset, and each replica with whether it answers as one of ours."""
        top = self._primary.info()
        if top.get("role") != "master":
            raise BackendError("The server is no longer the primary. Connect to the one that is.")
        waiting = [*self._declared, *_followers(self._primary, top)]
        nodes: dict[str, tuple[Node, bool]] = {}
        for address in waiting:
            node = self._node(address)
            info = node.info_if_up()
            if info and info.get("run_id") == top.get("run_id"):
                continue  # It was declared as a replica, and has since been promoted.
            # An address that a server reports can lead somewhere else from here.
            up = info.get("role") == "slave" and info.get("master_replid") == top["master_replid"]
            nodes.setdefault(info["run_id"] if up else node.name, (node, up))
            waiting += [each for each in _followers(node, info) if each not in waiting] if up else []
        return top["master_replid"], int(top["master_repl_offset"]), list(nodes.values())

    def _node(self, address: Address) -> Node:
        with self._lock:
            if address not in self._replicas:
                self._replicas[address] = Node(*address, self._primary.settings)
            return self._replicas[address]


def _replica(node: Node, history: str, offset: int) -> Replica:
    applied = partial(node.has_applied, history, offset)
    # INFO's own `lag` is the age of the last acknowledgement, in whole seconds. Only offsets say who is behind.
    lag_ms, itself = 0 if applied() else None, origin.of_replica(node, node.info("server").get("run_id", ""))
    return Replica(node.name, node.read, lag_ms, residue.sources(node), applied, itself)


def _followers(node: Node, info: dict[str, str]) -> Iterator[Address]:
    for number in range(int(info.get("connected_slaves", 0))):
        fields = dict(part.partition("=")[::2] for part in info.get(f"slave{number}", "").split(","))
        host = fields.get("ip", "")
        if not host:
            raise BackendError(f"{node.name} counts a replica that it does not name.")
        # Another machine's loopback is that machine, and not ours.
        yield node.host if _is_loopback(host) and not _is_loopback(node.host) else host, int(fields["port"])


def _is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def _split(text: str) -> tuple[SplitResult, Address]:
    try:
        parts = urlsplit(f"//{text}")
        if parts.hostname and parts.port != 0 and "#" not in text:
            return parts, (parts.hostname, parts.port or 6379)
    except ValueError:
        pass
    raise InvalidInput("A Redis address is HOST or HOST:PORT. Percent-encode any of '/?#@' in a password.")


def _seconds(location: Location, option: str, default: float) -> float:
    text = location.option(option)
    try:
        if 0 < (seconds := default if text is None else float(text)) < math.inf:
            return seconds
    except ValueError:
        pass
    raise InvalidInput(f"The option '{option}' is a positive number of seconds.")


def _settings(location: Location, parts: SplitResult) -> dict[str, Any]:
    database, timeout = parts.path.removeprefix("/") or "0", _seconds(location, "timeout", 5)
    if not database.isdecimal():
        raise InvalidInput("The path of a Redis URL is the number of a database.")
    return {
        "db": int(database),
        "username": unquote(parts.username or "") or None,
        "password": unquote(parts.password or "") or None,
        "socket_timeout": timeout,
        "socket_connect_timeout": timeout,
        "ssl": location.scheme == "rediss",
        "ssl_check_hostname": True,
        **{option: location.option(option) for option in _TLS_OPTIONS},
    }


def connect(location: Location) -> Redis:
    location.allow_only(["replica", "timeout", "purge_timeout", *(_TLS_OPTIONS if location.scheme == "rediss" else ())])
    parts, address = _split(location.rest)
    declared = [_split(text)[1] for text in location.options.get("replica", [])]
    primary = Node(*address, _settings(location, parts))
    backend = Redis(primary, declared, _seconds(location, "purge_timeout", 600))
    info = primary.info()
    if info.get("role") != "master" or info.get("cluster_enabled") == "1":
        backend.close()
        raise InvalidInput("The Redis URL must name a primary, and not a replica, a sentinel or a node of a cluster.")
    return backend
