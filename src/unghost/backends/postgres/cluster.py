"""A primary and its standbys, as every back end whose tables are in PostgreSQL shows them to the guard."""

import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

from unghost.backends.postgres import catalog, origin, purge
from unghost.backends.postgres.node import Node, data_folder, logs_values_out_of_sight, server_files
from unghost.backends.postgres.options import Options, driver
from unghost.backends.postgres.standbys import Standby, Standbys
from unghost.errors import BackendError, InvalidInput
from unghost.guard.protocol import Origin, PartialPurge, Replica

_RELATION_FILE = re.compile(r"/(?:base|pg_tblspc/(\d+)/[^/]+)/(\d+)/(\d+)(?:\.\d+)?\Z")
# The table that a file belongs to, which may be that of its index, its TOAST table or the index of that.
_OWNER = """
    SELECT coalesce(owner.oid, relation.oid)::regclass::text
    FROM (SELECT pg_filenode_relation(%s, %s) AS oid) AS file
    LEFT JOIN pg_index ON indexrelid = file.oid
    JOIN pg_class relation ON relation.oid = coalesce(indrelid, file.oid)
    LEFT JOIN pg_class owner ON owner.reltoastrelid = relation.oid
"""


class Cluster:
    def __init__(self, scheme: str, options: Options, session: dict[str, str] | None = None) -> None:
        self.primary, self._options = Node(options.libpq, session), options
        self._standbys: Standbys | None = None
        self._own_words: list[str] = []
        self._listed: list[Standby] = []
        try:
            self._open(scheme)
        except BaseException:
            self.close()
            raise

    def _open(self, scheme: str) -> None:
        try:
            self.address = origin.address_of(self.primary)
        except driver().OperationalError:
            raise BackendError("Cannot connect to PostgreSQL: it is not running there, or refused the login.") from None
        if self.primary.is_standby():
            raise InvalidInput("The URL names a standby. Name the primary, and the standby with ?replica=HOST:PORT.")
        self.kind = f"{scheme}:{self.primary.system()}@"
        self._standbys = Standbys(self.primary, self._options)
        self._standbys.check_declared()

    def identity(self, part: str) -> str:
        """Return a name for one part of this cluster, from its system identifier and its address.

        A restored copy has the same system identifier, so the address counts too.
        """
        return f"{self.kind}{self.address}/{part}"

    def origin(self, part: str) -> Origin:
        return origin.of_primary(self.primary, self._options.data, self.kind, part)

    def standbys(self) -> list[Standby]:
        """List the standbys that a forget waits for. The provider's own, on a hosted server, are only a doubt."""
        return [standby for standby in self._all_standbys() if not self._is_the_providers(standby)]

    def replicas(self, read: Callable[..., Any]) -> list[Replica]:
        """List the standbys. `read` takes one of them first, and then a record's name."""
        standbys = self.standbys()
        position = self.primary.flushed() if any(standby.node for standby in standbys) else None
        return [self._replica(standby, position, read) for standby in standbys]

    def files(self) -> list[Path] | None:
        found = server_files(self.primary, self._options.data)
        return None if found is None else [*found, *(self._options.archives or ())]

    def doubts(self, name: str) -> Iterator[str]:
        if logs_values_out_of_sight(self.primary, self._options.data):
            yield f"{name} logs every write to a place that cannot be scanned, such as syslog"
        for standby in self._listed if self.primary.is_superuser() else self._all_standbys():
            if standby.is_archiver:
                yield (
                    f"what {name} lists as the {standby.name} is a WAL archiver, which keeps a copy of all that"
                    " was written and which no purge reaches"
                )
            elif self._is_the_providers(standby):
                yield f"the {standby.name} of {name} cannot be read from here"
        for refusal in dict.fromkeys([*self.primary.refused(), *(self._standbys.refused() if self._standbys else ())]):
            yield f"{name} refused a check: {refusal}"

    def own_words(self) -> list[str]:
        """Return the texts that every cluster has in its files."""
        if not self._own_words and (data := data_folder(self.primary, self._options.data)):
            self._own_words = catalog.own_words(self.primary, data)
        return self._own_words

    def table_at(self, file: str) -> str | None:
        """Name the table that one of the cluster's files belongs to."""
        if not (found := _RELATION_FILE.search(file)):
            return None
        space, database, number = (int(part or 0) for part in found.groups())
        for name, ours in self.primary.rows(
            "SELECT datname, datname = current_database() FROM pg_database WHERE oid = %s AND datallowconn", database
        ):
            with self.primary.in_database(name) as node:
                table = node.one(_OWNER, space, number)
            return table and (table if ours else f"{name}.{table}")
        return None

    def purge(self, tables: Sequence[str]) -> PartialPurge | None:
        return purge.purge(self.primary, self.standbys(), tables, self._options)

    def check_purge(self, tables: Sequence[str]) -> PartialPurge | None:
        return purge.check(self.primary, self.standbys(), tables, self._options)

    def close(self) -> None:
        self.primary.close()
        if self._standbys:
            self._standbys.close()

    def _all_standbys(self) -> list[Standby]:
        self._listed = found = self._standbys.find() if self._standbys else []
        return found

    def _is_the_providers(self, standby: Standby) -> bool:
        """Whether a standby is out of an ordinary user's reach.

        One that the URL names is the user's, and may be down.
        """
        return standby.node is None and not self._options.replicas and not self.primary.is_superuser()

    def _replica(self, standby: Standby, position: str | None, read: Callable[..., Any]) -> Replica:
        if (node := standby.node) is None:
            return Replica(standby.name, None, standby.lag_ms)
        files, itself = server_files(node, self._options.data), origin.of_standby(node, self._options.data)
        # Without a position only reads can tell, and the refusal is among the doubts.
        applied = partial(node.has_replayed, position) if position and node.shows_replay() else None
        return Replica(standby.name, partial(read, node), standby.lag_ms, files, applied, itself)
