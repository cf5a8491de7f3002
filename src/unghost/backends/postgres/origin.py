"""How a home knows a PostgreSQL server again.

Standbys and base backups all have their primary's system identifier, so that shows descent and no more.
A server itself is known by its data folder, or where that cannot be seen, by the moment at which it started.
"""

from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path

from unghost.backends.postgres.node import Node, data_folder, is_loopback, spelled
from unghost.backends.postgres.options import driver
from unghost.backends.postgres.standbys import application_name
from unghost.guard.protocol import Origin

_TIMELINE = "SELECT left(pg_walfile_name(pg_current_wal_flush_lsn()), 8)"
_FIRST_TIMELINE = "00000001"


def address_of(node: Node) -> str:
    host, port = node.address()
    return spelled(("localhost" if is_loopback(host) else host.lower(), port))


def of_standby(node: Node, declared: Sequence[Path]) -> Origin:
    folder, (host, port) = data_folder(node, declared), node.address()
    hosts = ("localhost", "127.0.0.1", "::1") if is_loopback(host) else (host,)
    return Origin(
        address=address_of(node),
        run=f"{folder.stat().st_ino} {folder}" if folder else node.started(),
        folder=folder,
        former_names=[f"standby at {spelled((each, port))}" for each in hosts],
    )


def of_primary(node: Node, declared: Sequence[Path], kind: str, part: str) -> Origin:
    itself, timeline = of_standby(node, declared), node.one_if_allowed(_TIMELINE) or _FIRST_TIMELINE
    promoted = timeline != _FIRST_TIMELINE
    return replace(
        itself,
        former_names=[*itself.former_names, *(_names_as_a_standby(node) if promoted else ())],
        kind=kind,
        part=f"/{part}",
        history=(kind, f"{kind}{timeline}"),
        promoted=promoted,
        occupant=partial(_occupant, node, itself.run),
    )


def _names_as_a_standby(node: Node) -> Iterator[str]:
    """Yield what its primary called it, from the settings that a promotion leaves."""
    if slot := node.setting("primary_slot_name"):
        yield f"standby on slot {slot}"
    elif link := node.setting("primary_conninfo"):
        yield f"standby {application_name(node, link)}"


def _occupant(ours: Node, run: str, address: str) -> str | None:
    """Ask which primary of this cluster serves at an address at which one did."""
    host, _, port = address.rpartition(":")
    if address == address_of(ours):
        return run
    if not port.isdecimal():
        return None
    own_host = ours.address()[0]  # On this machine it may be the folder of the sockets.
    host = own_host if host == "localhost" and is_loopback(own_host) else host.strip("[]")
    with closing(ours.at((host, int(port)))) as node, suppress(driver().OperationalError):
        if node.system() == ours.system() and not node.is_standby():
            return run if node.started() == ours.started() else "another"
    return None
