"""Rewriting a cluster's files without what was deleted.

Each step is one of the server's own atomic commands, so a purge that is cut short loses nothing.
"""

import time
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing
from typing import Any

from unghost.backends.postgres.node import Node, refusals
from unghost.backends.postgres.options import Options, driver
from unghost.backends.postgres.standbys import Standby
from unghost.errors import BackendError
from unghost.guard.protocol import PartialPurge

# A rewrite takes as long as the table needs. Its commits must not hang on a synchronous standby.
# Others queue behind it while it waits for a lock, so it waits just long enough for autovacuum to give way.
_SESSION = {"statement_timeout": "0", "transaction_timeout": "0", "lock_timeout": "2s", "synchronous_commit": "local"}
_STATISTICS = "pg_catalog.pg_statistic, pg_catalog.pg_statistic_ext_data"
_RELATIONS = (
    "SELECT unnest(%(t)s::regclass[]) UNION SELECT indexrelid FROM pg_index WHERE indrelid = ANY(%(t)s::regclass[])"
)
# A running transaction in any database holds back the snapshot of VACUUM itself. An old snapshot counts only in ours.
_HOLDER = """
    SELECT kind FROM (
        SELECT 'a transaction' AS kind, backend_xid AS xid FROM pg_stat_activity
        UNION ALL SELECT CASE WHEN datid IS NULL THEN 'a query on a standby' ELSE 'a transaction' END, backend_xmin
            FROM pg_stat_activity WHERE (datid IS NULL OR datname = current_database()) AND pid <> pg_backend_pid()
        UNION ALL SELECT 'a prepared transaction', transaction FROM pg_prepared_xacts
        UNION ALL SELECT 'the slot ' || slot_name, unnest(ARRAY[xmin, catalog_xmin]) FROM pg_replication_slots
    ) AS holders WHERE age(xid) >= age(%s::xid8::xid) LIMIT 1
"""
# A segment's name is its timeline, then its number.
_SEGMENTS = "SELECT substr(name, 9, 16) FROM pg_ls_waldir() WHERE name ~ '^[0-9A-F]{24}(\\.partial)?$'"


_AS_THE_OWNER = PartialPurge(
    done="the tables and their indexes were rewritten, and their statistics taken again",
    left="without a superuser, the WAL and the old statistics were not rewritten",
)
_NOT_OURS = "SELECT count(*) FROM pg_class WHERE oid = ANY(%s::regclass[]) AND NOT pg_has_role(relowner, 'USAGE')"


def check(primary: Node, standbys: Sequence[Standby], tables: Sequence[str], options: Options) -> PartialPurge | None:
    """Raise if a purge would be refused now, and say what it would leave."""
    try:
        return _Purge(_nodes(primary, standbys), tables, options).check()
    except refusals() as error:
        raise BackendError(f"Cannot purge: {primary.explained(error)}.") from None


def _nodes(primary: Node, standbys: Sequence[Standby]) -> list[Node]:
    for standby in standbys:
        if standby.is_archiver:
            raise BackendError(f"Cannot purge: the {standby.name} is a WAL archiver, which keeps a copy of the WAL.")
        if standby.node is None:
            raise BackendError(
                f"Cannot purge: the {standby.name} is stopped, or its address is unknown."
                " Start it, give its address with ?replica=HOST:PORT, or drop its slot."
            )
    return list(dict.fromkeys([primary, *(standby.node for standby in standbys if standby.node)]))


def purge(primary: Node, standbys: Sequence[Standby], tables: Sequence[str], options: Options) -> PartialPurge | None:
    """Purge these tables. Without a superuser, do all that their owner may, and say what that leaves."""
    with ExitStack() as stack:
        nodes = [stack.enter_context(closing(node.twin(**_SESSION))) for node in _nodes(primary, standbys)]
        try:
            return _Purge(nodes, tables, options).run()
        except driver().errors.LockNotAvailable:
            raise BackendError("Cannot purge: another session holds a lock on the store or its statistics.") from None
        except refusals() as error:
            raise BackendError(f"Cannot purge: {primary.explained(error)}.") from None


class _Purge:
    def __init__(self, nodes: Sequence[Node], tables: Sequence[str], options: Options) -> None:
        self._nodes, self._primary, self._tables, self._options = nodes, nodes[0], tables, options

    def run(self) -> PartialPurge | None:
        if partial := self.check():
            self._await_old_snapshots()
            # ANALYZE replaces the samples that `pg_stats` shows, but only if a row is left to sample.
            self._primary.execute(f"VACUUM (FULL, ANALYZE) {', '.join(self._tables)}")
            return partial
        self._primary.run(self._renew_statistics)
        self._await_old_snapshots()
        self._primary.execute(f"VACUUM FULL {', '.join(self._tables)}, {_STATISTICS}")
        self._retire_log()
        self._overwrite_recycled_log()
        self._check_archives()
        return None

    def _archivers(self) -> list[Node]:
        modes = ((node, node.setting("archive_mode")) for node in self._nodes)
        return [node for node, mode in modes if mode == "always" or (mode == "on" and node is self._primary)]

    def check(self) -> PartialPurge | None:
        if self._primary.is_pooled():
            raise BackendError("Cannot purge through a pooler. Name the server's own port in the URL.")
        if not self._primary.is_superuser():
            if self._primary.one(_NOT_OURS, list(self._tables)):  # VACUUM would skip them, with only a warning.
                raise BackendError("Cannot purge: that needs a superuser, or at least the owner of the tables.")
            return _AS_THE_OWNER
        keeping = [(self._primary, "vacuum_defer_cleanup_age"), *((node, "wal_keep_size") for node in self._nodes)]
        for node, name in keeping:
            if int(node.setting(name) or 0):
                raise BackendError(f"Cannot purge: {name} keeps deleted data. Set it to 0 for the purge.")
        if self._options.archives is None and self._archivers():
            raise BackendError(
                "Cannot purge: the server archives its WAL, which holds deleted values."
                " Name the archive with ?archive=FOLDER, so that it is scanned."
            )
        return None

    def _renew_statistics(self, connection: Any) -> None:
        """Delete the tables' statistics and take them again.

        ANALYZE alone would keep the old samples of a table that is now empty.
        """
        tables, values = ", ".join(self._tables), {"t": list(self._tables)}
        with connection.transaction():
            # This waits out an automatic ANALYZE that sampled the rows before they were deleted.
            connection.execute(f"LOCK TABLE {tables} IN SHARE UPDATE EXCLUSIVE MODE")
            connection.execute(f"DELETE FROM pg_statistic WHERE starelid IN ({_RELATIONS})", values)
            connection.execute(
                "DELETE FROM pg_statistic_ext_data WHERE stxoid IN"
                " (SELECT oid FROM pg_statistic_ext WHERE stxrelid = ANY(%(t)s::regclass[]))",
                values,
            )
            connection.execute(f"ANALYZE {tables}")

    def _await_old_snapshots(self) -> None:
        """Wait until no older transaction, query or slot can see the deleted rows.

        VACUUM FULL copies a dead row that anybody might still see, and reports success.
        """
        now = self._primary.one("SELECT pg_current_xact_id()::text")

        def obstacle() -> str | None:
            holder = self._primary.one(_HOLDER, now)
            return holder and f"{holder} is older than the purge, and keeps deleted rows."

        self._until_clear(obstacle)

    def _retire_log(self) -> None:
        """Checkpoint until no node has a segment from before now. That also removes the tables' old files."""
        last = self._switch()

        def obstacle() -> str | None:
            self._primary.execute("CHECKPOINT")
            self._await_replay()
            for standby in self._nodes[1:]:
                standby.execute("CHECKPOINT")
            kept = min(self._segments()) <= last
            return "a replication slot, a backup or a failing archiver keeps old WAL." if kept else None

        self._until_clear(obstacle)

    def _overwrite_recycled_log(self) -> None:
        """Switch segments until each recycled one has been overwritten.

        A retired segment is only renamed, to be used later. A switch fills the rest of a segment with zeros.
        """
        last = max(self._segments())
        while self._switch() < last:
            pass
        self._await_replay()

    def _check_archives(self) -> None:
        """Raise unless the URL's archive folders have the segment that each node archived last.

        A wrong folder would scan clean.
        """
        for node in self._archivers() if self._options.archives else ():
            name = node.one("SELECT left(last_archived_wal, 24) FROM pg_stat_archiver")
            if not name or not any(any(folder.rglob(f"{name}*")) for folder in self._options.archives or ()):
                raise BackendError("Cannot finish the purge: what the server archives is not in the URL's 'archive'.")

    def _segments(self) -> list[str]:
        return [number for node in self._nodes for (number,) in node.rows(_SEGMENTS)]

    def _switch(self) -> str:
        """End the current segment and return its number. An empty one would not be ended, so write to it first."""
        position = self._primary.one("SELECT pg_logical_emit_message(false, 'unghost', ''::text)::text")
        self._primary.execute("SELECT pg_switch_wal()")
        return str(self._primary.one("SELECT substr(pg_walfile_name(%s::pg_lsn), 9)", position))

    def _await_replay(self) -> None:
        if (position := self._primary.flushed()) is None:
            raise BackendError(f"Cannot purge: {'; '.join(self._primary.refused())}.")

        def obstacle() -> str | None:
            done = all(standby.has_replayed(position) for standby in self._nodes[1:])
            return None if done else "a standby has not replayed it in time. Try again, or raise ?purge_timeout."

        self._until_clear(obstacle)

    def _until_clear(self, obstacle: Callable[[], str | None]) -> None:
        deadline, pause = time.monotonic() + self._options.purge_timeout, 0.01
        while reason := obstacle():
            if time.monotonic() >= deadline:
                raise BackendError(f"Cannot purge: {reason}")
            time.sleep(max(0, min(pause, deadline - time.monotonic())))
            pause = min(pause * 1.5, 2)
