"""Earlier versions, deleted records and ordinary values on Redis and both LangGraph stores, with real backups."""

import json
import random
import shutil
import sqlite3
from contextlib import ExitStack, closing, contextmanager

import pytest

import unghost
from unghost.backends import langgraph_names
from unghost.scan.scanner import scan

from support import codes
from support.stores import langgraph_postgres, redis
from support.stores.langgraph_sqlite import application

RACHEL, RACHEL2 = ("users", "rachel"), ("users", "rachel2")
DIAGNOSIS, COLD = "Rachel has type 1 diabetes.", "The other Rachel has a cold."


class Redis:
    """A store as its application uses it."""

    def __init__(self, folder, stack):
        self.server = stack.enter_context(redis.Server(folder, *redis.PERSISTENT))
        self.url, self.client = self.server.url, self.server.client

    def put(self, namespace, key, text):
        self.client.set(":".join((*namespace, key)), text)

    def get(self, namespace, key):
        return (self.client.get(":".join((*namespace, key))) or b"").decode()

    def delete(self, namespace, key):
        self.client.delete(":".join((*namespace, key)))

    def clear(self):
        self.client.flushall()

    def back_up(self, folder):
        self.client.save()
        shutil.copy(self.server.folder / "dump.rdb", folder)


class LangGraph:
    def put(self, namespace, key, text):
        self.store.put(namespace, key, {"text": text})

    def get(self, namespace, key):
        return item.value["text"] if (item := self.store.get(namespace, key)) else ""

    def delete(self, namespace, key):
        self.store.delete(namespace, key)

    def clear(self):
        self.store.conn.execute("DELETE FROM store")


class Sqlite(LangGraph):
    def __init__(self, folder, stack):
        self.store = stack.enter_context(application(folder / "store.db", indexed=False))
        self.url = f"langgraph+sqlite://{folder / 'store.db'}?secure_delete=off"

    def back_up(self, folder):
        (folder / "copy.db").unlink(missing_ok=True)
        with closing(sqlite3.connect(folder / "copy.db")) as copy:
            self.store.conn.backup(copy)


class Postgres(LangGraph):
    def __init__(self, folder, stack):
        self.server = stack.enter_context(langgraph_postgres.cluster(folder)).primary
        self.store, self.url = stack.enter_context(self.server.store()), self.server.url
        self.server.sql("ALTER DATABASE template1 IS_TEMPLATE false")
        self.server.sql("DROP DATABASE template1")  # It is a third of what each scan reads.

    def back_up(self, folder):
        """Copy the table's own file, which is all that a base backup would add to the test but time."""
        self.server.sql("CHECKPOINT")
        ((path,),) = self.server.sql("SELECT pg_relation_filepath('store')")
        shutil.copy(self.server.folder / path, folder / "16400")


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    stores = {}
    with ExitStack() as stack:
        yield lambda kind: stores.get(kind) or stores.setdefault(kind, kind(tmp_path_factory.mktemp("store"), stack))


@pytest.fixture
def app(request, started):
    app = started(request.param)
    app.clear()
    app.put(RACHEL2, "health", COLD)
    yield app
    assert app.get(RACHEL2, "health") == COLD


@pytest.fixture
def backup(tmp_path):
    (tmp_path / "backup").mkdir()
    return tmp_path / "backup"


@contextmanager
def guarding(app, backup):
    with (
        closing(unghost.connect(app.url)) as backend,
        unghost.Guard(backend, home=backup.parent / "guard", backups=[backup]) as guard,
    ):
        yield guard


def on(*kinds):
    return pytest.mark.parametrize("app", kinds, indirect=True)


@on(Redis, Sqlite, Postgres)
def test_a_backup_with_an_earlier_version(app, backup):
    app.put(RACHEL, "health", DIAGNOSIS)
    app.put(("users", "bob"), "contact", "users:rachel:health users.rachel")
    app.back_up(backup)
    app.put(RACHEL, "health", f"{DIAGNOSIS} She takes insulin.")
    with guarding(app, backup) as guard:
        receipt = guard.forget("health", namespace=RACHEL, purge=True)
        assert (receipt.status, codes(receipt)) == ("ghost", ["backup-retained"])
        app.back_up(backup)
        assert [(receipt.status, receipt.cautions) for receipt in guard.sweep()] == [("erased", ())]


@on(Redis, Sqlite, Postgres)
def test_a_record_that_the_application_deleted(app, backup, cli):
    key = "0b1f6c1e-5f0a-4c55-9d3e-7a9a3c1d2e4f"  # Its length is written as a letter or a digit.
    app.put((*RACHEL, "notes"), key, DIAGNOSIS)
    app.back_up(backup)
    app.delete((*RACHEL, "notes"), key)
    store = ("--backend", app.url, "--backup", backup, "--json")
    receipt = cli("forget", "--ns", "users/rachel", "--yes", "--purge", *store).json
    assert (receipt["status"], [signal["code"] for signal in receipt["signals"]]) == ("ghost", ["backup-retained"])
    app.back_up(backup)
    assert [receipt["status"] for receipt in cli("sweep", *store).json["receipts"]] == ["erased"]


@on(Redis, Sqlite)
def test_another_key_of_hers_does_not_make_it_erased(app, backup):
    app.put(RACHEL, "health", DIAGNOSIS)
    app.back_up(backup)
    app.delete(RACHEL, "health")
    app.put(RACHEL, "home", "12 Alder Lane, Denver")
    with guarding(app, backup) as guard:
        receipt = guard.forget_namespace(RACHEL, purge=True)
    assert (receipt.status, receipt.count, codes(receipt)) == ("ghost", 1, ["backup-retained"])


@on(Redis, Sqlite, Postgres)
def test_a_longer_name_is_somebody_elses_also_when_it_is_deleted(app, backup):
    others = [("users", label) for label in ("anna2", "anna-smith", "anna b", "annabel")] + [("old", "users", "anna")]
    for namespace in others:
        app.put(namespace, "health", COLD)
    app.back_up(backup)
    for namespace in others:
        app.delete(namespace, "health")
    with guarding(app, backup) as guard:
        receipt = guard.forget_namespace("users/anna")
    assert (receipt.status, receipt.cautions) == ("absent", ())


def envelope(content):
    fields = {"additional_kwargs": {}, "response_metadata": {}, "type": "human", "name": None, "id": None}
    return json.dumps({"type": "human", "data": {"content": content, **fields, "example": False}})


@on(Redis, Sqlite, Postgres)
def test_ordinary_values_reach_erased(app, backup):
    shared = {"tz": "America/Denver", "lang": "en", "reply": "Thank you!", "spoken": "portuguese"}
    for namespace, content in ((RACHEL, "I have diabetes"), (RACHEL2, "I keep bees")):
        for key, text in (shared | {"message": envelope(content)}).items():
            app.put(namespace, key, text)
    app.delete(RACHEL2, "spoken")
    with guarding(app, backup) as guard:
        receipt = guard.forget_many([*shared, "message"], namespace=RACHEL, purge=True)
    assert (receipt.status, receipt.count, receipt.cautions) == ("erased", 5, ())
    assert (app.get(RACHEL2, "tz"), app.get(RACHEL2, "message")) == ("America/Denver", envelope("I keep bees"))


@on(Redis, Sqlite)
def test_the_record_with_the_namespaces_own_name(app, backup):
    app.put(("user",), "42", "Rachel Adler, born in 1985")
    app.put(("user", "42"), "home", "12 Alder Lane, Denver")
    with guarding(app, backup) as guard:
        plan, receipt = guard.forget_namespace("user/42", dry_run=True), guard.forget_namespace("user/42", purge=True)
        assert (receipt.status, [caution.code for caution in receipt.cautions]) == ("erased", ["outside-scope"])
        assert plan.cautions == receipt.cautions
        assert app.get(("user",), "42") == "Rachel Adler, born in 1985"
        app.back_up(backup)
        app.delete(("user",), "42")
        assert codes(guard.forget_namespace("user/42", purge=True)) == ["backup-retained"]


@on(Redis)
def test_on_redis_an_index_of_keys_neither_hides_a_backup_nor_keeps_the_case_open(app, backup):
    app.client.set("users:rachel:health", DIAGNOSIS, px=600_000)
    app.client.sadd("all-keys", "users:rachel:health")
    app.client.hset("last-seen", "users:rachel:health", 1)
    with closing(type(app.client)("127.0.0.1", app.server.port, db=1, protocol=2)) as other:
        other.set("users:rachel:health", "Another program's")
    app.back_up(backup)
    app.client.pexpire("users:rachel:health", -1)
    with guarding(app, backup) as guard:
        assert codes(guard.forget_namespace(RACHEL, purge=True)) == ["backup-retained"]
        app.back_up(backup)
        assert [receipt.status for receipt in guard.sweep()] == ["erased"]


@on(Redis)
def test_on_redis_the_guards_own_reads_in_the_slow_log_are_no_trace(app, backup):
    app.client.config_set("slowlog-log-slower-than", 0)
    with guarding(app, backup) as guard:
        status = guard.forget("health", namespace=("users", "hannah")).status
    app.client.config_set("slowlog-log-slower-than", -1)
    app.client.slowlog_reset()
    assert status == "absent"


@on(Postgres)
def test_a_server_whose_files_cannot_be_read(app, cli):
    app.server.sql("CREATE ROLE app LOGIN; GRANT ALL ON store, store_migrations TO app; GRANT pg_monitor TO app")
    url = app.url.replace("postgres@", "app@")
    assert "could not look" in cli("probe", url).out.splitlines()[0]
    receipt = cli("forget", "--ns", "users/hannah", "--yes", "--backend", url, "--no-backups", "--json").json
    assert (receipt["status"], [caution["code"] for caution in receipt["cautions"]]) == ("absent", ["not-searched"])


@on(Sqlite)
def test_a_dump_and_a_mention_in_another_table(app, backup):
    app.put(RACHEL, "health", DIAGNOSIS)
    app.store.conn.execute("CREATE TABLE IF NOT EXISTS visits AS SELECT '/users/rachel' AS path, 'users.rachel' AS at")

    def dump():
        (backup / "dump.sql").write_text("\n".join(app.store.conn.iterdump()))

    dump()
    app.delete(RACHEL, "health")
    with guarding(app, backup) as guard:
        assert codes(guard.forget_namespace(RACHEL, purge=True)) == ["backup-retained"]
        dump()
        assert [receipt.status for receipt in guard.sweep()] == ["erased"]
    app.store.conn.execute("DROP TABLE visits")


@on(Redis, Sqlite)
def test_a_live_record_that_lists_the_name_does_not_hide_an_export(app, backup):
    name = "users:rachel:health"
    app.put(("users", "bob"), "last-seen", name)
    (backup / "export.json").write_text(json.dumps({name: DIAGNOSIS, "users:bob:last-seen": name}))
    with guarding(app, backup) as guard:
        receipt = guard.forget("health", namespace=RACHEL, purge=True)
    assert [caution.code for caution in receipt.cautions] == ["not-searched"]


@on(Postgres)
def test_an_earlier_version_in_the_servers_log(app, backup):
    namespace = ("users", "miriam")
    app.store.conn.execute("SET log_statement = 'all'")
    app.put(namespace, "health", DIAGNOSIS)
    app.store.conn.execute("RESET log_statement")
    app.put(namespace, "health", "Nothing is known of her health.")
    with guarding(app, backup) as guard:
        assert DIAGNOSIS in app.server.log.read_text()
        assert codes(guard.forget("health", namespace=namespace, purge=True)) == ["residue"]
        app.server.log.write_text("")
        assert [receipt.status for receipt in guard.sweep()] == ["erased"]


@on(Postgres)
def test_a_namespace_that_is_a_small_number(app, backup):
    app.put(("1",), "health", DIAGNOSIS)
    with guarding(app, backup) as guard:
        assert guard.forget_namespace("1", purge=True).status == "erased"


@on(Postgres)
def test_a_row_is_known_however_its_value_is_stored(app, backup):
    noise = random.Random(0).randbytes(3000).hex()
    texts = {
        "short": "en",
        "plain": noise[:300],
        "compressed": "bees " * 1000,
        "toasted": noise,
        "k" * 130: noise[:301],
    }
    for key, text in texts.items():
        app.put(("users", "ruth"), key, text)
    app.back_up(backup)
    names = [langgraph_names.tokens(key, ("users", "ruth"), "")[0] for key in texts]
    assert {hit.needle for hit in scan([backup], names).hits} == set(range(len(texts)))
