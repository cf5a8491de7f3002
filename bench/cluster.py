"""unghost on PostgreSQL and Vault beside LangGraph's PostgresStore, in one run, on servers that it starts.

Both stores use one PostgreSQL server with fsync on, and Vault keeps its data in Raft. They take
turns in short rounds, so that a slow moment hits both. Run it with PYTHONPATH=tests.
"""

import argparse
import base64
import multiprocessing
import os
import platform
import random
import statistics
import tempfile
import time
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from urllib.parse import urlsplit

from contenders import USERS, langgraph, ours, record
from measuring import timed
from store import medians

import unghost
from unghost.keyring.vault import pages

from support.latency import delayed
from support.raft import raft
from support.stores.langgraph_postgres import cluster

CLIENTS = (1, 2, 4)
ROUND_TRIP = 0.01
# The tests' servers cut corners. These are PostgreSQL's own defaults.
SETTINGS = {"fsync": "on", "autovacuum": "on", "shared_buffers": "128MB", "min_wal_size": "80MB", "max_wal_size": "1GB"}


def bare_vault(client):
    """The least that destroys a key: check-and-set of its page, destroy the old version, read the metadata."""
    kv, page = client.secrets.kv.v2, {"slots": base64.b64encode(os.urandom(pages.BYTES)).decode()}
    current = kv.create_or_update_secret("bare", page, cas=0)["data"]["version"]

    def forget(namespace, key, value):
        nonlocal current
        old, current = current, kv.create_or_update_secret("bare", page, cas=current)["data"]["version"]
        kv.destroy_secret_versions("bare", [old])
        assert kv.read_secret_metadata("bare")["data"]["versions"][str(old)]["destroyed"]

    return forget


def compare(home, keys, server, client, count):
    shuffled = random.Random(0).sample(range(count), count)
    print(f"| median at {count:,} records | unghost | beside | which takes | ratio |")
    print("|---" * 5 + "|")
    with unghost.open(home, keys=keys) as memory, server.store() as store:
        mine, theirs = ours(memory), langgraph(store)
        for name, calls, numbers, other in (
            ("write", (mine["write"], theirs["write"]), range(count), "PostgresStore"),
            ("warm read", (mine["read"], theirs["read"]), shuffled, "PostgresStore"),
            ("forget", (mine["forget"], bare_vault(client)), shuffled[: count // 20], "the bare Vault calls"),
        ):
            taken, beside = medians([(call, numbers) for call in calls])
            print(f"| {name} | {taken:,.0f} µs | {other} | {beside:,.0f} µs | {taken / beside:.2f} |")
    ((size,),) = server.sql(
        "SELECT sum(pg_total_relation_size(relid)) FROM pg_stat_user_tables WHERE schemaname = 'unghost'"
    )
    print(f"\nunghost's tables and indexes: {size / count:,.0f} bytes a record")


def client_process(home, keys, dsn, orders):
    """Does as it is told for some seconds, and answers with its rate."""
    from langgraph.store.postgres import PostgresStore

    first = orders.recv()
    with unghost.open(home, keys=keys) as memory, PostgresStore.from_conn_string(dsn) as store:
        stores, written = {"unghost": ours(memory), "PostgresStore": langgraph(store)}, {}
        for name, calls in stores.items():
            written[name] = USERS
            for number in range(USERS):
                calls["write"](*record(first + number))
        orders.send("ready")
        for name, call, seconds in iter(orders.recv, None):
            began, done = time.perf_counter(), 0
            while (taken := time.perf_counter() - began) < seconds:
                number = written[name] if call == "write" else random.randrange(written[name])
                stores[name][call](*record(first + number))
                written[name] += call == "write"
                done += 1
            orders.send(done / taken)


@contextmanager
def client_processes(*where):
    spawning, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for number in range(max(CLIENTS)):
        pipe, theirs = spawning.Pipe()
        processes.append(spawning.Process(target=client_process, args=(*where, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipe.send((number + 1) * 10**7)
        pipes.append(pipe)
    assert all(pipe.recv() == "ready" for pipe in pipes)
    yield pipes
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()


def rate(pipes, *order):
    for pipe in pipes:
        pipe.send(order)
    return sum(pipe.recv() for pipe in pipes)


def throughput(home, keys, server, seconds, rounds=3):
    columns = [(name, call) for call in ("write", "read") for name in ("unghost", "PostgresStore")]
    print("\n| client processes | " + " | ".join(f"{name} {call}s a second" for name, call in columns) + " |")
    print("|---" * 5 + "|")
    with client_processes(home, keys, server.dsn) as pipes:
        for count in CLIENTS:
            rates = [[rate(pipes[:count], *column, seconds / rounds) for column in columns] for _ in range(rounds)]
            print(
                f"| {count} | " + " | ".join(f"{sum(each) / rounds:,.0f}" for each in zip(*rates, strict=True)) + " |"
            )


def spread_out(server, client, records=200, rounds=3):
    """Forget a person whose keys are on one page, and one who has a key on each of many, behind a 10 ms round trip."""
    data, keys = f"{server.dsn}?schema=spread", f"vault+{client.url}/secret/spread?snapshots=none"
    with unghost.open(data, keys=keys) as memory:
        people = [f"spread-{number}" for number in range(rounds)] + ["everyone else"] * pages.SLOTS
        for page in range(records):
            memory.write_many({"key": f"{page}-{n}", "value": n, "subjects": [who]} for n, who in enumerate(people))
        for number in range(rounds):
            memory.write_many([(f"own-{number}-{n}", n) for n in range(records)], subjects=[f"together-{number}"])
    ports = urlsplit(server.dsn).port, urlsplit(client.url).port
    with delayed(ports[0], ROUND_TRIP) as data_port, delayed(ports[1], ROUND_TRIP) as keys_port:
        far = data.replace(f":{ports[0]}", f":{data_port}"), keys.replace(f":{ports[1]}", f":{keys_port}")
        with unghost.open(far[0], keys=far[1]) as memory:
            together, spread = (
                statistics.median(timed(memory.forget_subject, f"{how}-{number}")[0] for number in range(rounds))
                for how in ("together", "spread")
            )
            assert [(each.status, each.count) for each in memory.receipts()] == [("erased", records)] * 2 * rounds
    print(
        f"\nForgetting {records} records behind {1000 * ROUND_TRIP:.0f} ms: {together:.2f} s if written together, "
        f"and {spread:.2f} s if spread out, which is {spread / together:.1f} times as long."
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--seconds", type=float, default=3, help="for each figure of throughput")
    parser.add_argument("--dir", default=".", help="where to work; use a disk, since a sync on tmpfs is free")
    options = parser.parse_args()
    with (
        tempfile.TemporaryDirectory(dir=Path(options.dir).resolve(), prefix="bench-") as folder,
        raft(Path(folder)) as vault,
        cluster(folder, **SETTINGS) as servers,
    ):
        client, server = vault.leader().client, servers.primary
        os.environ["VAULT_TOKEN"] = client.token
        keys = f"vault+{client.url}/secret/unghost?snapshots=none"
        print(
            f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, "
            f"PostgreSQL {server.sql('SHOW server_version')[0][0].split()[0]}, "
            f"Vault {client.sys.read_seal_status()['version']}, "
            f"langgraph-checkpoint-postgres {version('langgraph-checkpoint-postgres')}\n"
        )
        compare(server.dsn, keys, server, client, options.records)
        throughput(server.dsn, keys, server, options.seconds)
        spread_out(server, client)


if __name__ == "__main__":
    main()
