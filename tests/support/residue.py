"""How many canaries a store has left after its own delete, and after a guarded forget with a purge."""

import importlib
from contextlib import closing
from dataclasses import dataclass
from importlib.metadata import version

import unghost
from unghost.guard import probe
from unghost.guard.client import BackendClient
from unghost.guard.protocol import texts_in

from .estate import email, estate, secret

STORES = ("redis", "langgraph_sqlite", "langgraph_postgres", "mem0", "chroma", "lancedb")


def start(name, folder):
    return importlib.import_module(f"support.stores.{name}").start(folder)


@dataclass
class Row:
    version: str
    after_delete: int
    status: str
    after_purge: int
    bystanders_lost: int


def measure(name, folder, count=20, fillers=200):
    """The counts come from the store's own helper, which uses nothing from unghost."""
    with (
        start(name, folder) as store,
        closing(unghost.connect(store.url)) as backend,
        unghost.Guard(backend, home=folder / "home", backups=[]) as guard,
    ):
        site = BackendClient(backend)
        kept, deleted, guarded = (
            probe.make_canaries(site, probe.scratch_namespace(), n) for n in (fillers, count, count)
        )
        for canary in (*kept[::2], *deleted, *guarded, *kept[1::2]):
            site.write(canary.name, canary.value)
        guard.forget("never written", namespace=kept[0].name[0])  # Waits for the replicas.
        for canary in deleted:
            backend.native_forget(canary.name[1], canary.name[0])
        after_delete = store.count_left([(canary.text, canary.value) for canary in deleted])
        receipt = guard.forget_many([c.name[1] for c in guarded], namespace=guarded[0].name[0], purge=True)
        after_purge = store.count_left([(canary.text, canary.value) for canary in guarded])
        lost = sum(canary.text not in texts_in(site.read(canary.name)) for canary in kept)
        told = " ".join([receipt.status, *(signal.reason for signal in receipt.signals)])
        return Row(store.version, after_delete, told, after_purge, lost)


# The back ends that only forget, by the name of their store in the estate: what it is, and its client's package.
OF_PEOPLE = {
    "threads": ("LangGraph SqliteSaver", "langgraph-checkpoint-sqlite"),
    "chats": ("LangGraph PostgresSaver", "langgraph-checkpoint-postgres"),
    "sessions": ("OpenAI SQLiteSession", "openai-agents"),
    "tickets": ("A table in SQLite", None),
    "crm": ("A table in PostgreSQL", None),
    "traces": ("JSON lines, which have no delete", None),
}


def measure_people(name, folder, count=20, fillers=200):
    """Each canary is one person's only record. The store's own client writes, deletes and counts."""
    kept, deleted, guarded = (
        [f"u{first + n}" for n in range(size)] for first, size in ((1000, fillers), (3000, count), (5000, count))
    )
    with estate(folder, (name,)) as made:
        made.fill(*kept[::2], *deleted, *guarded, *kept[1::2], numbers=[0])
        for person in deleted:
            made.delete(name, person)
        after_delete = _left(made, deleted)
        with made.open() as stores:
            receipts = stores.forget_subjects(
                [{"subject": each, "ids": {"email": email(each)}} for each in guarded], purge=True
            )
        after_purge, lost = _left(made, guarded), sum(not made.counts(each)[name] for each in kept)
    title, package = OF_PEOPLE[name]
    told = " ".join(dict.fromkeys(each.status for each in receipts))
    return Row(f"{title} {version(package)}" if package else title, after_delete, told, after_purge, lost)


def _left(made, people):
    data = made.bytes_of()
    return sum(secret(each, made.names[0]).removesuffix("ürich").encode() in data for each in people)
