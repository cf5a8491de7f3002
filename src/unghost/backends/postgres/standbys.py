"""Which standbys there are, and where each can be read.

A server knows who follows it, but not where they listen. So each follower that it lists is matched with a server
that we can reach, declared or running on this machine, and that says it is that follower. One that stays unmatched
counts as down.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass

from unghost.backends.postgres.node import PID_FILE, PROCESSES, Node, data_folder, is_loopback, spelled
from unghost.backends.postgres.options import Address, Options, driver
from unghost.errors import InvalidInput

# A base backup is not a standby, and a sender that is starting up has not yet taken its slot.
# An archiver reports what it has written, and never that it has replayed any. Not every role sees those reports.
_FOLLOWERS = """
    SELECT s.slot_name::text, r.application_name, host(r.client_addr), r.pid IS NOT NULL,
           extract(epoch FROM r.replay_lag)::float8 * 1000, s.slot_type = 'logical',
           s.slot_type IS DISTINCT FROM 'logical' AND r.replay_lsn IS NULL
               AND (r.write_lsn IS NOT NULL OR r.application_name IN ('pg_receivewal', 'barman_receive_wal'))
    FROM pg_stat_replication r
    FULL JOIN (SELECT * FROM pg_replication_slots WHERE NOT temporary) s ON s.active_pid = r.pid
    WHERE (s.database IS NULL OR s.database = current_database())
      AND (s.slot_name IS NOT NULL OR r.application_name <> 'pg_basebackup'
           AND coalesce(r.state, '') NOT IN ('startup', 'backup'))
    ORDER BY 1, 2, r.backend_start
"""
_ITSELF = """
    SELECT pg_postmaster_start_time()::text, current_setting('primary_slot_name'), r.conninfo, r.sender_port,
           host(inet_server_addr())
    FROM (SELECT) AS one LEFT JOIN pg_stat_wal_receiver r ON true WHERE pg_is_in_recovery()
"""


@dataclass(frozen=True)
class Standby:
    name: str
    node: Node | None
    lag_ms: float | None = None
    is_archiver: bool = False


@dataclass(frozen=True)
class _Follower:
    """A follower, as its upstream lists it."""

    slot: str | None
    application: str | None
    host: str | None
    connected: bool
    lag_ms: float | None
    logical: bool | None
    is_archiver: bool | None

    @property
    def name(self) -> str:
        """Return the follower's lasting name.

        A slot does not say whose it is once its follower has gone, so an archiver's is named as a standby's.
        """
        if self.slot:
            return f"{'subscriber' if self.logical else 'standby'} on slot {self.slot}"
        return f"standby {self.application}"


@dataclass(frozen=True)
class _Server:
    """A standby server, as it describes itself."""

    node: Node
    started: str  # Tells two addresses of one server from two servers.
    slot: str
    application: str | None
    upstream_port: int | None
    host: str | None
    delay_ms: float

    def is_(self, follower: _Follower, ports: set[int]) -> bool:
        if (
            follower.logical
            or follower.is_archiver
            or (self.upstream_port is not None and self.upstream_port not in ports)
        ):
            return False
        if follower.slot or self.slot:
            return follower.slot == self.slot and follower.connected == (self.upstream_port is not None)
        same_host = follower.host == self.host or (is_loopback(follower.host) and is_loopback(self.host))
        return same_host and self.application == follower.application


class Standbys:
    def __init__(self, primary: Node, options: Options) -> None:
        self._primary, self._options, self._system = primary, options, primary.system()
        self._nodes: dict[Address, Node] = {}

    def check_declared(self) -> None:
        for address in self._options.replicas:
            try:
                foreign = self._node(address).system() != self._system
            except driver().OperationalError:
                continue
            if foreign:
                raise InvalidInput(f"The replica at {spelled(address)} belongs to another cluster.")

    def find(self) -> list[Standby]:
        """List the standbys, whether they are up or down.

        Their names never depend on that, since the guard takes a vanished name for a lost node.
        """
        declared = self._declared()
        unmatched = {server.started: server for server in declared.values() if server}
        found = list(self._followers(self._primary, "", unmatched, set(unmatched)))
        some_are_down = any(standby.node is None for standby in found)
        for address, server in declared.items():
            name = f"standby at {spelled(address)}"
            if server is None and not some_are_down:  # Otherwise it may be one of those, under its lasting name.
                found.append(Standby(name, None))
            elif server and (not server.slot or server.started in unmatched):
                # Without a slot, only its address is left of it when it stops.
                found.append(Standby(name, server.node, server.delay_ms))
                if unmatched.pop(server.started, None):
                    found += self._followers(server.node, f" behind {name}", unmatched, set(unmatched))
        return found

    def _declared(self) -> dict[Address, _Server | None]:
        """Describe the URL's standbys, but for one that has since become the primary."""
        found: dict[Address, _Server | None] = {}
        for address in self._options.replicas:
            try:
                if self._node(address).started() != self._primary.started():
                    found[address] = self._describe(address)
            except driver().OperationalError:
                found[address] = None
        return found

    def _followers(self, node: Node, behind: str, unmatched: dict[str, _Server], met: set[str]) -> Iterator[Standby]:
        ports, names = {node.address()[1], int(node.setting("port") or 0)}, Counter[str]()
        for follower in (_Follower(*row) for row in node.check(_FOLLOWERS) or ()):
            if behind and self._is_the_primary_s_old_slot(follower):
                continue
            names[follower.name] += 1
            name = follower.name + (f" ({names[follower.name]})" if names[follower.name] > 1 else "") + behind
            server = _match(follower, ports, unmatched.values())
            if server is None and follower.connected and not (follower.logical or follower.is_archiver):
                server = _match(follower, ports, (local for local in self._local() if local.started not in met))
            if server is None:
                yield Standby(name, None, follower.lag_ms, bool(follower.is_archiver))
                continue
            unmatched.pop(server.started, None)
            met.add(server.started)
            yield Standby(name, server.node, max(server.delay_ms, follower.lag_ms or 0))
            yield from self._followers(server.node, f" behind {name}", unmatched, met)

    def _is_the_primary_s_old_slot(self, follower: _Follower) -> bool:
        """Whether this is the idle slot that the present primary once used.

        An old primary that is now a standby can still have the slot through which its successor followed it.
        """
        return not follower.connected and follower.slot == self._primary.setting("primary_slot_name")

    def _local(self) -> Iterator[_Server]:
        if folder := data_folder(self._primary, self._options.data):
            yield from filter(None, map(self._describe, _local_standbys(self._system, folder.stat().st_uid)))

    def _node(self, address: Address) -> Node:
        return self._nodes.setdefault(address, self._primary.at(address))

    def _describe(self, address: Address) -> _Server | None:
        """Describe the standby at an address.

        It returns None if that is down, of another cluster, or promoted: none of those will apply a forget.
        """
        node, psycopg = self._node(address), driver()
        try:
            rows = node.check(_ITSELF)
            if not rows or node.system() != self._system:
                return None
            delay_ms = float(node.setting("recovery_min_apply_delay") or 0)
            started, slot, conninfo, upstream_port, host = rows[0]
            application = application_name(node, conninfo) if conninfo else None
        except psycopg.OperationalError:
            return None
        return _Server(node, started, slot, application, upstream_port, host, delay_ms)

    def refused(self) -> list[str]:
        """List the checks that a standby refused when it was last asked."""
        return [refusal for node in list(self._nodes.values()) for refusal in node.refused()]

    def close(self) -> None:
        for node in self._nodes.values():
            node.close()


def application_name(node: Node, conninfo: str) -> str:
    """Return the name that a standby gives its upstream. After a change of timeline, `conninfo` omits the default."""
    link = driver().conninfo.conninfo_to_dict(conninfo)
    given = link.get("application_name") or link.get("fallback_application_name")
    return str(given or node.setting("cluster_name") or "walreceiver")


def _match(follower: _Follower, ports: set[int], servers: Iterable[_Server]) -> _Server | None:
    return next((server for server in servers if server.is_(follower, ports)), None)


def _local_standbys(system: int, owner: int) -> Iterator[Address]:
    """Yield where this cluster's standbys on this machine listen.

    Only the owner's count, as they will get the password.
    """
    for process in PROCESSES.glob("[0-9]*"):
        with suppress(OSError, ValueError, IndexError):
            if process.stat().st_uid != owner or b"walreceiver" not in (process / "cmdline").read_bytes():
                continue
            folder = process / "cwd"
            with (folder / "global" / "pg_control").open("rb") as control:
                if int.from_bytes(control.read(8), "little") != system:
                    continue
            port, sockets, host = (folder / PID_FILE).read_text().split("\n")[3:6]
            # A process in a container has its own ports, and the same number here is somebody else's.
            if (process / "ns" / "net").samefile(PROCESSES / "self" / "ns" / "net"):
                yield {"*": "localhost", "0.0.0.0": "127.0.0.1", "::": "::1", "": sockets}.get(host, host), int(port)
