"""The replication backlog: recent writes, kept in memory and sent to any client that asks to resume from there."""

import secrets
from collections.abc import Sequence
from functools import partial

from unghost.backends.redis.node import Node, wait
from unghost.errors import BackendError

_SIZE = "repl-backlog-size"
_SMALLEST = 16 << 10


def clear(primary: Node, replicas: Sequence[Node], offset: int, deadline: float) -> None:
    """Drop all up to `offset`. Without CONFIG the files cannot be checked either, so nothing will be called erased."""
    nodes = [node for node in (primary, *replicas) if node.call_if_allowed("CONFIG", "GET", _SIZE)]

    def cleared() -> bool:
        holding = [node for node in nodes if not _trim(node, offset)]
        if holding:
            _push_filler(primary, replicas, deadline)
        return not holding

    wait(cleared, deadline, "the replication backlog to move on")


def _trim(node: Node, offset: int) -> bool:
    """Shrinking drops the oldest blocks, a few at a time. In one transaction, so that the setting is never lost."""
    previous = None
    while (first := _first_offset(node)) is not None and first <= offset:
        if first == previous:
            return False
        previous, size = first, node.call("CONFIG", "GET", _SIZE)[1]
        if not node.atomically(("CONFIG", "SET", _SIZE, _SMALLEST), ("CONFIG", "SET", _SIZE, size)):
            raise BackendError(f"{node.name} refused CONFIG SET, so its replication backlog cannot be cleared.")
    return True


def _push_filler(primary: Node, replicas: Sequence[Node], deadline: float) -> None:
    """Even the smallest backlog keeps the newest bytes. No client can ever read this key."""
    key = f"unghost-purge:{secrets.token_hex(16)}"
    if not primary.atomically(("SET", key, bytes(3 * _SMALLEST)), ("DEL", key)):
        raise BackendError(f"{primary.name} refused a write, so its replication backlog cannot be cleared.")
    info = primary.info("replication")
    for node in replicas:
        applied = partial(node.has_applied, info["master_replid"], int(info["master_repl_offset"]))
        wait(applied, deadline, f"the replica {node.name} to catch up")


def _first_offset(node: Node) -> int | None:
    info = node.info("replication")
    return int(info["repl_backlog_first_byte_offset"]) if info["repl_backlog_active"] == "1" else None
