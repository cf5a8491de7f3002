"""Four client processes go through one fault after another, and then their history is judged.

Two reach the database through a pooler in transaction mode. One of each kind is behind a cable that can be cut.
"""

import random
import signal
import threading
import time
from collections import Counter
from contextlib import ExitStack, closing, suppress
from functools import partial
from types import SimpleNamespace
from urllib.parse import urlsplit

import pytest

import unghost

from support import posix_only, problems
from support.history import Call, Clients, faults
from support.latency import delayed
from support.pooler import pgbouncer
from support.raft import raft
from support.reader import recoverable
from support.sides.postgres import Database
from support.sides.vault import Secrets
from support.stores.langgraph_postgres import _run, cluster, own_folder, wait_for
from support.vault import TOKEN

_SILENT_HOLDER = """
SELECT 1 FROM pg_locks JOIN pg_stat_activity USING (pid) WHERE locktype = 'advisory' AND granted
    AND mode = 'ExclusiveLock' AND state = 'idle in transaction' AND state_change < now() - interval '90 ms'
"""


class Ordeal:
    def __init__(self, folder, stack):
        self.folder, self.copies, self.dropped = folder, [], []
        self.vault = stack.enter_context(raft(folder, 3))
        self.servers = stack.enter_context(cluster(folder, max_connections=40))
        self.primary, self.standby = self.servers.primary, self.servers.add_standby()
        self.door = self.vault.nodes[1]  # It passes requests on to the leader, as a load balancer would.
        self.cut, direct = threading.Event(), [self.primary.port, self.standby.port]
        # The pooler's clients stay connected while its server changes, as with a hosted service.
        current = SimpleNamespace(port=stack.enter_context(delayed(lambda: self.primary.port, 0)))
        pooled = [urlsplit(stack.enter_context(pgbouncer(self.servers.root, current, "transaction"))).port]
        cabled = [[stack.enter_context(delayed(port, 0, self.cut)) for port in ports] for ports in (direct, pooled)]
        hosts = (",".join(f"127.0.0.1:{port}" for port in ports) for ports in (direct, pooled, *cabled))
        homes = [f"postgresql://postgres@{each}/postgres?timeout=3s" for each in hosts]
        self.home, self.cabled = homes[0], homes[2:]
        self.keys = self.door.url("unghost", "snapshots=none&timeout=2s&reserve=4096")
        unghost.open(self.home, keys=self.keys).close()
        self.clients = stack.enter_context(closing(Clients(folder, homes, self.keys)))

    def await_calls(self, fits, count=1, but=()):
        since = time.monotonic()
        wait_for(lambda: time.sleep(0.1) or self.clients.each_has(count, since, fits, but=but))

    def await_erasures(self, but=()):
        self.await_calls(lambda call: call.result == "erased", 2, but)

    def await_errors(self):
        self.await_calls(lambda call: call.failed and call.result is not None)

    def finish_restore(self):
        self.await_calls(lambda call: call.name == "forget" and call.result == "unverified")
        with unghost.open(self.home, keys=self.keys) as memory:
            memory.finish_restore()

    def copy(self, place):
        (folder := self.folder / f"copy-{time.monotonic_ns()}").mkdir()
        for name, content in place.dump().items():
            (folder / name).write_bytes(content)
        return folder

    def copy_data(self):
        with closing((database := Database(self.primary)).connection):
            self.copies.append(self.copy(database.place("unghost")))

    def recovered(self):
        began, found = time.monotonic(), []

        def copied():
            with suppress(pytest.importorskip("hvac").exceptions.InvalidPath):  # A version went as it was read.
                found.append(self.copy(Secrets(self.door, "unghost")))
            return found

        wait_for(copied)
        return {value for data in self.copies for value in recoverable(data, found[0], try_every_key=False)}, began

    # The faults

    def kill_a_client(self):
        for _ in range(3):
            self.clients.kill_one()
            self.await_erasures()

    def stall_in_a_turn(self, processes, stall, resume):
        """Stall some clients again and again, until one is caught with the turn. The others must then go on."""

        def is_caught():
            stall()
            time.sleep(0.1)
            if not (caught := bool(self.primary.sql(_SILENT_HOLDER))):
                resume()
                time.sleep(random.uniform(0, 0.1))
            return caught

        wait_for(is_caught)
        self.await_erasures(but=processes)
        resume()

    def pause_clients(self):
        for process in list(self.clients.running.values())[:2]:
            stop, go = (partial(process.send_signal, each) for each in (signal.SIGSTOP, signal.SIGCONT))
            self.stall_in_a_turn([process], stop, go)
            self.await_erasures()

    def cut_the_network(self):
        behind = [process for process in self.clients.running.values() if process.args[-3] in self.cabled]
        self.stall_in_a_turn(behind, self.cut.set, self.cut.clear)

    def kill_postgres(self):
        self.primary.stop("immediate")
        self.await_errors()
        self.primary.start()

    def promote_a_lagging_standby(self):
        began = time.monotonic()
        self.servers.catch_up(self.standby)
        self.standby.sql("ALTER SYSTEM SET primary_conninfo = ''")
        self.standby.sql("SELECT pg_reload_conf()")
        wait_for(lambda: not self.primary.sql("SELECT 1 FROM pg_stat_replication"))
        self.await_erasures()
        self.copy_data()
        self.primary.stop("immediate")
        self.dropped.append((began, time.monotonic()))
        self.standby.sql("SELECT pg_promote()")
        self.primary = self.standby
        self.finish_restore()

    def stop_vaults_leader(self):
        self.vault.await_voters()
        (leader := self.vault.leader()).kill()
        assert leader is not self.door

    def seal_vault(self):
        node = self.vault.seal()  # The one that is left has no quorum.
        self.await_errors()
        self.vault.unseal(node)

    def restore_a_dump(self):
        began, dump = time.monotonic(), own_folder(self.servers.root / "dumps") / "old"
        _run("pg_dump", "-Fc", "-nunghost", "-f", dump, self.primary.dsn)
        self.await_erasures()
        self.copy_data()

        def restored():
            with suppress(AssertionError):  # It can deadlock with a client, and then changes nothing.
                return _run("pg_restore", "--clean", "--single-transaction", "-d", self.primary.dsn, dump) == ""

        wait_for(restored)
        self.dropped.append((began, time.monotonic()))
        self.finish_restore()

    def restore_a_snapshot(self):
        snapshot = self.vault.snapshot()
        self.await_erasures()
        self.copy_data()
        self.vault.restore(snapshot)


FAULTS = (
    Ordeal.pause_clients,
    Ordeal.cut_the_network,
    Ordeal.kill_a_client,
    Ordeal.kill_postgres,
    Ordeal.promote_a_lagging_standby,
    Ordeal.stop_vaults_leader,
    Ordeal.seal_vault,
    Ordeal.restore_a_dump,
    Ordeal.restore_a_snapshot,
)


@posix_only
def test_nine_faults_under_four_clients(tmp_path, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN", TOKEN)
    with ExitStack() as stack:
        ordeal = Ordeal(tmp_path, stack)
        ordeal.await_erasures()
        for fault in FAULTS:
            ordeal.copy_data()
            fault(ordeal)
            ordeal.await_erasures()
            recovered = ordeal.recovered()
            assert recovered[0], "The reader is blind."
            assert list(faults(ordeal.clients.calls(), recovered, ordeal.dropped)) == [], fault.__name__
        ordeal.clients.close()
        calls = ordeal.clients.calls()
        with unghost.open(ordeal.home, keys=ordeal.keys) as memory:
            for hold in memory.holds():
                memory.release(hold.id)
            memory.sweep()
            now, left = time.monotonic(), {record.key: record.value for record in memory.records()}
            last_reads = [Call("read", c.keys, now, now, left.get(*c.keys), False) for c in calls if c.name == "write"]
            assert list(faults(calls + last_reads, ordeal.recovered(), ordeal.dropped)) == []
            assert (memory.cases(), problems(memory)) == ([], [])
        print(Counter((c.name, "error" if c.failed else c.result if c.name == "forget" else "ok") for c in calls))
        print(f"Longest call: {max(c.ended - c.began for c in calls if c.result):.1f} s")


WRITE, FORGET = Call("write", ["k"], 1, 2, 1, False), Call("forget", ["k"], 3, 4, "erased", False)


@pytest.mark.parametrize(
    ("calls", "values", "found"),
    [
        ([WRITE, FORGET], {"k"}, "false erased"),
        ([WRITE, FORGET, Call("read", ["k"], 5, 6, "k", False)], (), "read again"),
        ([WRITE, Call("read", ["k"], 5, 6, None, False)], (), "lost write"),
        ([WRITE, Call("read", ["k"], 5, 6, "other", False)], (), "wrong value"),
        ([Call("read", ["k"], 5, 600, "Vault is sealed.")], (), "unbounded wait"),
    ],
)
def test_the_judge_finds_each_fault(calls, values, found):
    assert list(faults(calls, (values, 9), [(2.5, 8)])) == [(found, "k")]


def call(name, began, result=None, key="@ann"):
    return Call(name, [key], began, began + 1, result, False)


HERS = "c0-1-@ann"


@pytest.mark.parametrize(
    ("calls", "found"),
    [
        ([call("write", 1, key=HERS), call("forget", 3, "erased"), call("read", 5, HERS, HERS)], "read again"),
        ([call("forget", 1, "erased"), call("write", 3, key=HERS), call("read", 5, None, HERS)], "lost write"),
        ([call("block", 1, "absent"), call("write", 3, key=HERS)], "written despite a block"),
        ([call("update", 1, "v2"), call("update", 1.5, "v2")], "one version twice"),
        ([call("hold", 1), call("forget", 3, "erased"), call("release", 5)], "erased under a hold"),
    ],
)
def test_the_judge_finds_each_lost_race(calls, found):
    assert [fault for fault, _ in faults(calls, ((), 9), [])] == [found]
