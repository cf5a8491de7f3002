"""unghost on PostgreSQL and Vault beside LangGraph's PostgresStore and PostgresSaver, on servers that it starts.

All use one PostgreSQL server with fsync on, and Vault keeps its data in Raft. A proxy adds a round trip to each server.
They take turns in short rounds, so that a slow moment hits both. Run it with PYTHONPATH=tests.
"""

import argparse
import base64
import itertools
import multiprocessing
import os
import platform
import random
import statistics
import tempfile
from contextlib import contextmanager
from importlib.metadata import version
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

import hvac
from contenders import USERS, as_imported, langgraph, ours, record
from langgraph.checkpoint.postgres import PostgresSaver
from langgraph.store.base import PutOp
from langgraph.store.postgres import PostgresStore
from measuring import timed
from store import medians
from threads import chat, said

import unghost
from unghost.integrations.langgraph import UnghostSaver
from unghost.keyring.paged import pages

from support.latency import delayed
from support.raft import raft
from support.stores.langgraph_postgres import cluster

CLIENTS = 4
TURNS = 20
JOBS = {  # With the number of calls in a round.
    f"a LangGraph turn, in threads of {TURNS}": 4 * TURNS,
    "the first turn of a thread": 20,
    "a write": 200,
    "a write for a new person": 40,
}
ROUND_TRIP = 0.01
# The tests' servers cut corners. These are PostgreSQL's own defaults.
SETTINGS = {"fsync": "on", "autovacuum": "on", "shared_buffers": "128MB", "min_wal_size": "80MB", "max_wal_size": "1GB"}


class Addresses(NamedTuple):
    home: str
    keys: str
    vault: hvac.Client | None


class Servers(NamedTuple):
    near: Addresses
    far: Addresses  # Through the proxies.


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


def compare(servers, count):
    """The peer connects through the same proxy. Both are filled without it."""
    shuffled, timing = random.Random(0).sample(range(count), 200), range(count, count + 200)
    with unghost.open(servers.near.home, keys=servers.near.keys) as memory, peer(servers.near) as store:
        memory.write_many(map(as_imported, range(count)))
        store.setup()
        store.batch(PutOp(*record(number)) for number in range(count))
    print(f"| median at {count:,} records | unghost | beside | which takes | ratio |")
    print("|---" * 5 + "|")
    with unghost.open(servers.far.home, keys=servers.far.keys) as memory, peer(servers.far) as store:
        mine, theirs = ours(memory), langgraph(store)
        for number in range(USERS):  # So that each user's keys are cached.
            mine["write"](*record(number))
        for name, calls, numbers, other in (
            ("write", (mine["write"], theirs["write"]), timing, "PostgresStore"),
            ("warm read", (mine["read"], theirs["read"]), shuffled, "PostgresStore"),
            ("forget", (mine["forget"], bare_vault(servers.far.vault)), shuffled[:40], "the bare Vault calls"),
        ):
            taken, beside = medians([(call, numbers) for call in calls])
            print(f"| {name} | {taken / 1e3:.1f} ms | {other} | {beside / 1e3:.1f} ms | {taken / beside:.2f} |")


def peer(at):
    return PostgresStore.from_conn_string(at.home)


def turns(saver, length):
    """Return a function that makes one turn. After so many, it starts another thread."""
    graph, numbers, me = chat(saver), itertools.count(), os.urandom(4).hex()

    def turn():
        number = next(numbers)
        config = {"configurable": {"thread_id": f"{me}-{number // length}", "user_id": me}}
        assert len(graph.invoke({"messages": [("user", said(number))]}, config)["messages"]) == 2 + number % length * 2

    return turn


def writes(store, *, new_people):
    numbers, me = itertools.count(), os.urandom(4).hex()

    def write():
        number = next(numbers)
        store["write"](("users", f"{me}-{number if new_people else 0}"), *record(number)[1:])

    return write


def client_process(at, orders):
    """Make as many calls as it is told to, and answer when they are done."""
    with (
        unghost.open(at.home, keys=at.keys) as memory,
        peer(at) as store,
        PostgresSaver.from_conn_string(at.home) as their_saver,
    ):
        our_saver = UnghostSaver(memory, subjects=lambda config: [config["configurable"]["user_id"]])
        jobs = {}
        for side, (saver, calls) in enumerate([(our_saver, ours(memory)), (their_saver, langgraph(store))]):
            made = [*(turns(saver, n) for n in (TURNS, 1)), *(writes(calls, new_people=new) for new in (False, True))]
            jobs |= {(name, side): job for name, job in zip(JOBS, made, strict=True)}
        for job, count in iter(orders.recv, None):
            for _ in range(count):
                jobs[job]()
            orders.send("done")


@contextmanager
def client_processes(at):
    spawning, pipes, processes = multiprocessing.get_context("spawn"), [], []
    for _ in range(CLIENTS):
        pipe, theirs = spawning.Pipe()
        processes.append(spawning.Process(target=client_process, args=(at, theirs), daemon=True))
        processes[-1].start()
        theirs.close()
        pipes.append(pipe)
    yield pipes
    for pipe, process in zip(pipes, processes, strict=True):
        pipe.send(None)
        process.join()


def shared(pipes, job, count):
    """Have these clients share the calls between them."""
    for pipe in pipes:
        pipe.send((job, count // len(pipes)))
    assert all(pipe.recv() == "done" for pipe in pipes)


def many_clients(servers, rounds):
    with PostgresSaver.from_conn_string(servers.near.home) as saver, peer(servers.near) as store:
        saver.setup()
        store.setup()
    print(
        f"\n| time for each | 1 client | the peer | ratio | {CLIENTS} clients | the peer | ratio | {CLIENTS} beside 1 |"
    )
    print("|---" * 8 + "|")
    with client_processes(servers.far._replace(vault=None)) as pipes:
        for name, count in JOBS.items():
            cases = [(some, (name, side)) for some in (pipes[:1], pipes) for side in (0, 1)]
            for _, job in cases[2:]:
                shared(pipes, job, count)  # To connect, and to load the code.
            taken = [[timed(shared, *case, count)[0] / count * 1e3 for case in cases] for _ in range(rounds)]
            one, theirs, many, their_many = map(statistics.median, zip(*taken, strict=True))
            cells = [f"{a:.1f} ms | {b:.1f} ms | {a / b:.2f}" for a, b in ((one, theirs), (many, their_many))]
            print(f"| {name} | {' | '.join(cells)} | {many / one:.2f} |", flush=True)


def spread_out(servers, records=200, rounds=3):
    """Forget a person whose keys are on one page, and one who has a key on each of many."""
    near, far = ((f"{at.home}?schema=spread", at.keys.replace("/unghost?", "/spread?")) for at in servers)
    with unghost.open(near[0], keys=near[1]) as memory:
        people = [f"spread-{number}" for number in range(rounds)] + ["everyone else"] * pages.SLOTS
        for page in range(records):
            memory.write_many({"key": f"{page}-{n}", "value": n, "subjects": [who]} for n, who in enumerate(people))
        for number in range(rounds):
            memory.write_many([(f"own-{number}-{n}", n) for n in range(records)], subjects=[f"together-{number}"])
    with unghost.open(far[0], keys=far[1]) as memory:
        together, spread = (
            statistics.median(timed(memory.forget_subject, f"{how}-{number}")[0] for number in range(rounds))
            for how in ("together", "spread")
        )
        assert [(each.status, each.count) for each in memory.receipts()] == [("erased", records)] * 2 * rounds
    print(
        f"\nForgetting {records} records: {together:.2f} s if written together, "
        f"and {spread:.2f} s if spread out, which is {spread / together:.1f} times as long."
    )


def reached(data_port, keys_port, token):
    vault = hvac.Client(f"http://127.0.0.1:{keys_port}", token)
    keys = f"vault+{vault.url}/secret/unghost?snapshots=none"
    return Addresses(f"postgresql://postgres@127.0.0.1:{data_port}/postgres", keys, vault)


@contextmanager
def started(within):
    with (
        tempfile.TemporaryDirectory(dir=Path(within).resolve(), prefix="bench-") as folder,
        raft(Path(folder)) as vault,
        cluster(folder, **SETTINGS) as postgres,
        delayed(postgres.primary.port, ROUND_TRIP) as data_port,
        delayed(vault_port := urlsplit(vault.leader().client.url).port, ROUND_TRIP) as keys_port,
    ):
        client, server = vault.leader().client, postgres.primary
        os.environ["VAULT_TOKEN"] = client.token
        servers = Servers(reached(server.port, vault_port, client.token), reached(data_port, keys_port, client.token))
        print(
            f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()}, "
            f"PostgreSQL {server.sql('SHOW server_version')[0][0].split()[0]}, "
            f"Vault {client.sys.read_seal_status()['version']}, "
            f"langgraph-checkpoint-postgres {version('langgraph-checkpoint-postgres')}\n"
        )
        yield servers


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--only", choices=["compare", "clients", "spread"])
    parser.add_argument("--dir", default=".", help="where to work; use a disk, since a sync on tmpfs is free")
    options = parser.parse_args()
    with started(options.dir) as servers:
        if options.only in (None, "compare"):
            compare(servers, options.records)
        if options.only in (None, "clients"):
            many_clients(servers, options.rounds)
        if options.only in (None, "spread"):
            spread_out(servers)


if __name__ == "__main__":
    main()
