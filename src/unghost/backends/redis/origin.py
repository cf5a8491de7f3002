"""How a home knows a Redis server again.

A run id lasts until a restart, and so does a replication id, unless a snapshot carries it over. A promoted replica
keeps its primary's as its second one. Only the folder outlasts both, and nothing is written to mark the store.
"""

import socket
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial

from unghost import extras
from unghost.backends.redis import residue
from unghost.backends.redis.node import Node
from unghost.guard.protocol import Origin


def of_replica(node: Node, run: str) -> Origin:
    folder, files = residue.own_folder(node)
    return Origin(address=node.name, run=run, folder=folder, files=files)


def of_primary(node: Node) -> Origin:
    info = node.info()
    history = [info[name] for name in ("master_replid2", "master_replid") if info.get(name, "").strip("0")]
    return replace(
        of_replica(node, run := info.get("run_id", "")),
        kind="redis://",
        part=f"/{node.settings['db']}",
        history=history,
        promoted=len(history) > 1,
        occupant=partial(_occupant, node, run),
    )


def _occupant(ours: Node, run: str, address: str) -> str | None:
    """Ask who serves at an address. It may be a stranger, so it is not given the password."""
    host, _, port = address.rpartition(":")
    if not port.isdecimal():
        return None
    host, redis = host.strip("[]"), extras.require("redis", "redis")
    if address == ours.name or _resolved(host, int(port)) & _resolved(ours.host, ours.port):
        return run
    with closing(Node(host, int(port), ours.settings | {"db": 0, "username": None, "password": None})) as node:
        try:
            info = node.info()
        except (redis.AuthenticationError, redis.ResponseError):
            return "unknown"
        except redis.RedisError:
            return None
    return info.get("run_id") if info.get("role") == "master" else None


def _resolved(host: str, port: int) -> set[object]:
    with suppress(OSError, UnicodeError):
        return {found[4] for found in socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)}
    return set()
