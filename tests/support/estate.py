"""The stores that a team really has, each filled by its own client, with a stores file for them all.

`counts` asks those clients what each person has, and `bytes_of` reads the files. Neither uses anything of unghost.
"""

import asyncio
import json
import sqlite3
import subprocess
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import pytest

import unghost

from .reader import payloads
from .stores import langgraph_postgres, langgraph_sqlite, redis

SQLITE = ("notes", "threads", "tickets", "sessions")
POSTGRES = ("memories", "chats", "crm")
ON_DISK = (*SQLITE, "traces")
EVERY = (*ON_DISK, "cache", *POSTGRES)
GREETING = "Hello! I am the assistant. How can I help you today?"


def secret(person, store, number=0):
    """A text that only this record has. It holds no id, so it is found by itself or not at all."""
    code = "".join(chr(97 + int(digit)) if digit.isdigit() else digit for digit in person)
    return f"The {store} entry {number} of {code}: parcel {code[::-1]}{number}{store[::-1]} went to Zürich"


def email(person):
    return f"{person}@example.com"


def rows(receipt):
    return {each.name: (each.status, each.count) for each in receipt.stores}


def chat(saver, thread, user, *texts):
    """Run a real graph, which answers each text."""
    from langgraph.graph import START, MessagesState, StateGraph

    builder = StateGraph(MessagesState).add_node("agent", lambda state: {"messages": [("assistant", GREETING)]})
    graph = builder.add_edge(START, "agent").compile(checkpointer=saver)
    config = {"configurable": {"thread_id": thread} | ({"user_id": user} if user else {})}
    for text in texts:
        graph.invoke({"messages": [("user", text)]}, config)
    return [message.content for message in graph.get_state(config).values.get("messages", [])]


@contextmanager
def sqlite_saver(path):
    with closing(sqlite3.connect(path, check_same_thread=False)) as db:
        db.executescript("PRAGMA secure_delete = OFF; PRAGMA synchronous = OFF")
        saver = pytest.importorskip("langgraph.checkpoint.sqlite").SqliteSaver(db)
        saver.setup()
        yield saver


@contextmanager
def postgres_saver(dsn):
    with pytest.importorskip("langgraph.checkpoint.postgres").PostgresSaver.from_conn_string(dsn) as saver:
        saver.setup()
        yield saver


def session(path, name, *texts):
    """Add a turn for each text, and return what the session has."""
    opened = pytest.importorskip("agents").SQLiteSession(name, path)

    async def run():
        for text in texts:
            await opened.add_items([{"role": "user", "content": text}, {"role": "assistant", "content": GREETING}])
        return [item["content"] for item in await opened.get_items()]

    try:
        return asyncio.run(run())
    finally:
        opened.close()


def sql(path, *statements):
    """Run statements, each a text or a text with its values, and return the rows of the last."""
    with closing(sqlite3.connect(path)) as db, db:
        db.executescript("PRAGMA secure_delete = OFF; PRAGMA synchronous = OFF")
        return [db.execute(*([each] if isinstance(each, str) else each)).fetchall() for each in statements][-1]


def stores_file(path, **entries):
    """Write a stores file. Each entry is a dict of its settings, and has no backups unless it says otherwise."""
    lines = []
    for name, settings in entries.items():
        given = {"backups": "none"} | settings
        lines += [
            f"[stores.{name}]",
            *(f"{key} = {json.dumps(value)}" for key, value in given.items() if value is not None),
            "",
        ]
    Path(path).write_text("\n".join(lines))
    return path


class Estate:
    def __init__(self, folder, stack, names):
        self.folder, self.names = Path(folder), names
        self.data, self.file, self.home = self.folder / "data", self.folder / "stores.toml", self.folder / "home"
        self.traces = self.data / "traces"
        self.traces.mkdir(parents=True)
        self.entries = {
            "notes": {"url": f"langgraph+sqlite://{self.data}/notes.db?secure_delete=off", "namespace": "notes/{id}"},
            "threads": {"url": f"checkpoints+sqlite://{self.data}/threads.db?secure_delete=off", "field": "user_id"},
            "tickets": {
                "url": f"sql+sqlite://{self.data}/tickets.db?table=tickets&secure_delete=off",
                "field": "sender",
                "value": "{email}",
            },
            "sessions": {
                "url": f"openai-sessions+sqlite://{self.data}/sessions.db?secure_delete=off",
                "keys": ["{id}"],
            },
            "traces": {"url": f"jsonl://{self.traces}", "field": "user"},
        }
        if "cache" in names:
            self.redis = stack.enter_context(redis.Server(self.data / "redis", *redis.PERSISTENT))
            self.entries["cache"] = {"url": self.redis.url, "keys": ["message_store:{id}:*"]}
        if set(POSTGRES) & set(names):
            self.cluster = stack.enter_context(langgraph_postgres.cluster(self.folder))
            self.cluster.drop_templates("template0", "template1")
            self.postgres = self.cluster.primary
            self.postgres.sql(
                "CREATE TABLE messages (id serial PRIMARY KEY, user_id text, body text, at timestamptz DEFAULT now())"
            )
            self.entries["memories"] = {"url": self.postgres.url, "namespace": "memories/{id}"}
            self.entries["chats"] = {"url": f"checkpoints+{self.postgres.dsn}", "field": "user_id"}
            self.entries["crm"] = {"url": f"sql+{self.postgres.dsn}?table=messages", "field": "user_id"}
        self.write()

    def write(self, **changes):
        """Write the stores file, with these settings changed, by store."""
        return stores_file(self.file, **{name: self.entries[name] | changes.get(name, {}) for name in self.names})

    def open(self, **options):
        return unghost.Stores(self.file, home=self.home, **options)

    def forget(self, person, clock=None, **options):
        with self.open(**({"clock": clock} if clock else {})) as stores:
            return stores.forget_subject(person, **{"ids": {"email": email(person)}, "purge": True} | options)

    def fill(self, *people, numbers=(0, 1), names=None):
        """Give each person a record for each number, in every store. They take turns, as real users do."""
        for name in names or self.names:
            self.add(name, [(person, number, secret(person, name, number)) for number in numbers for person in people])
        return self

    def add(self, name, records):
        """Store records, each as a person, a number and a text."""
        if name in ("notes", "memories"):
            with self._store(name) as store:
                for person, number, text in records:
                    store.put((name, person), f"fact-{number}", {"text": text, "tz": "America/Denver"})
        elif name in ("threads", "chats"):
            with self._saver(name) as saver:
                for person, number, text in records:
                    chat(saver, f"{name}-{person[::-1]}-{number}", person, text)
        elif name == "tickets":
            table = "CREATE TABLE IF NOT EXISTS tickets (id INTEGER PRIMARY KEY, sender TEXT, body TEXT, state TEXT)"
            insert = "INSERT INTO tickets VALUES (NULL, ?, ?, 'waiting for the customer')"
            sql(self.data / "tickets.db", table, *((insert, [email(person), text]) for person, _, text in records))
        elif name == "sessions":
            for person, _, text in records:
                session(self.data / "sessions.db", person, text)
        elif name == "traces":
            for person, number, text in records:
                with (self.traces / f"day-{number}.jsonl").open("a") as log:
                    print(json.dumps({"user": person, "input": text, "output": GREETING}), file=log)
        elif name == "cache":
            for person, number, text in records:
                said = (json.dumps({"type": "human", "data": {"content": each}}) for each in (text, GREETING))
                self.redis.client.lpush(f"message_store:{person}:s{number}", *said)
        else:
            with self.postgres.connect() as connection:
                for person, _, text in records:
                    connection.execute("INSERT INTO messages (user_id, body) VALUES (%s, %s)", [person, text])

    def delete(self, name, person):
        """Delete a person's first record as the application would. A log has no delete."""
        if name in ("threads", "chats"):
            with self._saver(name) as saver:
                saver.delete_thread(f"{name}-{person[::-1]}-0")
        elif name == "sessions":
            with closing(pytest.importorskip("agents").SQLiteSession(person, self.data / "sessions.db")) as opened:
                asyncio.run(opened.clear_session())
        elif name == "tickets":
            sql(self.data / "tickets.db", ("DELETE FROM tickets WHERE sender = ?", [email(person)]))
        elif name == "crm":
            self.postgres.sql("DELETE FROM messages WHERE user_id = %s", person)

    def counts(self, person):
        return {name: self._count(name, person) for name in self.names}

    def _count(self, name, person):
        if name in ("notes", "memories"):
            with self._store(name) as store:
                return sum(item.namespace == (name, person) for item in store.search((name, person), limit=999))
        if name in ("threads", "chats"):
            with self._saver(name) as saver:
                return len(list(saver.list(None, filter={"user_id": person})))
        if name == "tickets":
            return len(sql(self.data / "tickets.db", ("SELECT 1 FROM tickets WHERE sender = ?", [email(person)])))
        if name == "sessions":
            return len(session(self.data / "sessions.db", person))
        if name == "traces":
            lines = (line for log in self.traces.glob("*.jsonl") for line in log.read_text().splitlines())
            return sum(json.loads(line).get("user") == person for line in lines)
        if name == "cache":
            return len(self.redis.client.keys(f"message_store:{person}:*"))
        return len(self.postgres.sql("SELECT 1 FROM messages WHERE user_id = %s", person))

    def bytes_of(self):
        """Read by a child, since closing a file here would drop this process's SQLite locks."""
        folders = [self.data, self.home, *([self.cluster.root] if hasattr(self, "cluster") else [])]
        if hasattr(self, "cluster"):
            self.postgres.sql("CHECKPOINT")
        command = ["find", *filter(Path.exists, folders), "-type", "f", "-exec", "cat", "{}", "+"]
        return subprocess.run(command, capture_output=True).stdout

    def in_home(self):
        """All that the home's keys still open, the guard's own state too."""
        return repr(list(payloads(self.home / "data", self.home / "keys", try_every_key=False)))

    def left_of(self, person, numbers=(0, 1)):
        """Name the stores whose texts of this person a plain search still finds. The part in ASCII stands for each."""
        data = self.bytes_of()
        texts = {
            name: [secret(person, name, number).removesuffix("ürich") for number in numbers] for name in self.names
        }
        return {name for name in self.names if any(text.encode() in data for text in texts[name])}

    def _store(self, name):
        if name == "memories":
            return self.postgres.store()
        return langgraph_sqlite.application(self.data / "notes.db", indexed=False)

    def _saver(self, name):
        return postgres_saver(self.postgres.dsn) if name == "chats" else sqlite_saver(self.data / "threads.db")


@contextmanager
def estate(folder, names=ON_DISK):
    with ExitStack() as stack:
        yield Estate(folder, stack, names)
