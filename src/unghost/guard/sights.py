"""Finding a back end's nodes, and reading a key on each."""

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from unghost.errors import BackendError
from unghost.guard.calls import translated
from unghost.guard.case_store import Casebook
from unghost.guard.client import Nodes, Site
from unghost.guard.protocol import Replica
from unghost.guard.state import Item, Notes
from unghost.rules.verdict import Places


@dataclass(frozen=True)
class Sight:
    """What reading one key on every node showed."""

    readable: Places = ()
    silent: Places = ()
    within_lag: bool = False
    replicas: frozenset[str] = frozenset()  # Those that were asked.

    @property
    def clear(self) -> bool:
        return not (self.readable or self.silent or self.within_lag)


def discover(book: Casebook, site: Site) -> Nodes:
    """Also remembers each copy: a store stops listing a replica that is down, and a caller can omit a backup."""
    known = book.notes(site)
    nodes = site.nodes(known.replicas)

    def learn(notes: Notes) -> Notes:
        replicas = sorted(nodes.names.union(notes.replicas) - {""})
        return replace(
            notes, replicas=replicas, backups=[*dict.fromkeys([*notes.backups, *map(str, site.backups or ())])]
        )

    if learn(known) != known:
        book.change_notes(site, learn)
    return Nodes(nodes.replicas, nodes.balanced, [Path(folder) for folder in learn(known).backups])


def look(site: Site, nodes: Nodes, item: Item, wrong: Callable[[Any], bool]) -> Sight:
    """Read the key on every node. `wrong` says which answers count against the forget."""
    readable, silent = [], []
    for replica in (None, *nodes.replicas):
        try:
            if any(wrong(site.read(item.name, replica)) for _ in range(nodes.reads)):
                readable.append(site.label(replica))
        except BackendError:
            silent.append(f"{site.label(replica)} did not answer")
    return Sight(tuple(readable), tuple(silent))


def is_behind(replica: Replica) -> bool:
    if replica.applied is None or replica.read is None:
        return False
    try:
        return not translated("ask a replica", replica.applied)
    except BackendError:
        return True
