"""Moving in from each real store and from one's own, and purging what was left behind."""

import json
import shlex
import shutil
import time
import uuid
from contextlib import closing, contextmanager
from datetime import UTC, datetime
from decimal import Decimal

import numpy as np
import pytest

import unghost
from unghost.cli.imports import _how_to_purge
from unghost.guard import probe
from unghost.guard.client import BackendClient
from unghost.guard.protocol import texts_in

from support import DAY, contents, copy_of, everything_in
from support.reader import payloads, recoverable
from support.residue import STORES, start
from support.stores import Store, chroma, lancedb, langgraph_postgres, langgraph_sqlite, redis

MANY = 1100
ALICE, BOB = ("users", "alice"), ("users", "bob")


@pytest.fixture
def memory(home):
    """On the real clock, as the stores are."""
    with unghost.open(home) as opened:
        yield opened


def move_in(memory, url, **options):
    with closing(unghost.connect(url)) as backend:
        return memory.import_backend(backend, **options)


def nearest(memory, vector, namespace=()):
    [found] = memory.search(vector=vector, namespace=namespace, limit=1)
    return found.key, round(found.score, 3)


def advised(ran):
    [line] = [line for line in ran.err.splitlines() if line.startswith("  unghost ")]
    return shlex.split(line)[1:]


# Each store


def test_redis(memory, tmp_path):
    vector = np.linspace(0.1, 1, 16, dtype="<f4")
    with redis.Server(tmp_path / "redis") as server:
        client = server.client
        client.mset({f"many:{n}": f"Note {n}" for n in range(MANY)} | {"": "no key", "blob": b"\xff\xfe", b"\xff": "x"})
        client.set("users:alice:tz", "America/Denver", ex=DAY)
        client.hset("users:alice:note", mapping={"text": "Drinks oolong", "embedding": vector.tobytes()})
        client.sadd("set", "b", "a"), client.rpush("list", "b", "a"), client.zadd("ranks", {"a": 1.5})
        client.xadd("stream", {"said": "hello"}, id="1-1")
        before = client.info("persistence")["rdb_changes_since_last_save"]
        result = move_in(memory, server.url)
        assert client.info("persistence")["rdb_changes_since_last_save"] == before
        assert move_in(memory, server.url, only="users/alice", namespace="again").imported == 2
        by_user = {"only": "users", "namespace": "people/{id}", "id_from": "namespace=users/{id}"}
        assert move_in(memory, server.url, **by_user).imported == 2
    assert memory.get("tz", namespace="people/alice").subjects == ("alice",)
    assert (result.imported, sorted(result.unfit.values())) == (MANY + 6, [1, 1, 1])
    assert memory.get("tz", namespace=ALICE).expires_at == pytest.approx(time.time() + DAY, abs=600)
    assert memory.read("note", namespace=ALICE) == {"text": "Drinks oolong"}
    assert nearest(memory, vector, ALICE) == ("note", 1)
    assert [memory.read(key) for key in ("set", "list", "ranks", "stream")] == [
        ["a", "b"],
        ["b", "a"],
        [["a", 1.5]],
        [{"id": "1-1", "fields": [{"said": "hello"}]}],
    ]


def fill_langgraph(store):
    put = pytest.importorskip("langgraph.store.base").PutOp
    store.batch([put(("many", str(n % 3)), str(n), {"n": n}) for n in range(MANY)])
    store.put(ALICE, "tz", {"text": "America/Denver"}, ttl=60)
    store.put(ALICE, "old", {"text": "An expired item"}, ttl=-1)
    store.put(("users", "alice-smith"), "a/b", {"text": "Europe/Oslo"})


def check_langgraph(memory, url, original):
    assert move_in(memory, url, only=ALICE, namespace="part").imported == 1
    result = move_in(memory, url)
    assert (result.imported, result.expired, result.unfit) == (MANY + 2, 1, {})
    record = memory.get("tz", namespace=ALICE)
    assert record.expires_at == pytest.approx(time.time() + 3600, abs=600)
    assert record.created_at == datetime(2020, 1, 2, 3, 4, 5, tzinfo=UTC).timestamp()
    served = pytest.importorskip("unghost.integrations.langgraph").UnghostStore(memory)
    for name in ((ALICE, "tz"), (("users", "alice-smith"), "a/b"), (("many", "1"), "1099")):
        assert served.get(*name).value == original.get(*name).value


def test_langgraph_sqlite(memory, tmp_path):
    with langgraph_sqlite.application(path := tmp_path / "store.db", ttl={"refresh_on_read": False}) as store:
        fill_langgraph(store)
        store.conn.execute("UPDATE store SET created_at = '2020-01-02 03:04:05' WHERE key = 'tz'")
        before = langgraph_sqlite.stored_bytes(path)[: path.stat().st_size], list(store.conn.iterdump())
        check_langgraph(memory, f"langgraph+sqlite://{path}", store)
        assert (langgraph_sqlite.stored_bytes(path)[: path.stat().st_size], list(store.conn.iterdump())) == before
    assert nearest(memory, langgraph_sqlite.embed(["America/Denver"])[0], ALICE) == ("tz", 1)


def test_an_items_vectors_become_one_and_those_of_a_deleted_value_stay_behind(memory, tmp_path):
    with langgraph_sqlite.application(path := tmp_path / "store.db") as store:
        store.put(ALICE, "two", {"a": "first", "b": "second"}, index=["a", "b"])
        store.put(BOB, "k", {"text": "A deleted secret"})
        store.delete(BOB, "k")
        store.conn.execute("UPDATE store_vectors SET created_at = '2020-01-01 00:00:00' WHERE key = 'k'")
        store.put(BOB, "k", {"text": "Something else"}, index=False)
        move_in(memory, f"langgraph+sqlite://{path}")
    mean = sum(np.array(vector) / np.linalg.norm(vector) for vector in langgraph_sqlite.embed(["first", "second"]))
    assert [(found.key, round(found.score, 3)) for found in memory.search(vector=mean, namespace="users")] == [
        ("two", 1)
    ]


def test_langgraph_postgres(memory, tmp_path):
    with langgraph_postgres.cluster(tmp_path) as made, made.primary.store() as store:
        fill_langgraph(store)
        sql = made.primary.sql
        sql("UPDATE store SET created_at = '2020-01-02 03:04:05Z' WHERE key = 'tz'")
        # An array stands in for pgvector's type, which casts to the same.
        sql("CREATE TABLE store_vectors (prefix text, key text, field_name text, embedding real[])")
        sql("INSERT INTO store_vectors VALUES ('users.alice', 'tz', 'text', '{1, 2, 3}')")
        before = sql("SELECT xmin::text, * FROM store ORDER BY prefix, key")
        move_in(memory, made.primary.url, namespace="first")
        assert sql("SELECT xmin::text, * FROM store ORDER BY prefix, key") == before
        check_langgraph(memory, made.primary.url, store)
    assert nearest(memory, [1, 2, 3], ALICE) == ("tz", 1)


def test_mem0(memory, tmp_path, monkeypatch):
    monkeypatch.setattr("unghost.backends.mem0.vectors._PAGE", 400)
    with start("mem0", tmp_path) as store:
        with store.handles.app() as app:

            def add(text, **options):
                return app.add(text, infer=False, **options)["results"][0]["id"]

            kept = add("Drinks oolong", user_id="alice", metadata={"topic": "tea", "expiration_date": "2099-01-01"})
            add("An expired memory", user_id="alice", metadata={"expiration_date": "2001-01-01"})
            app.delete(add("A deleted memory", user_id="alice"))
            created = datetime.fromisoformat(app.get(kept)["created_at"]).timestamp()
            app.vector_store.client._client.collections["mem0"].storage.storage.execute("PRAGMA synchronous = OFF")
            app.vector_store.client.upload_collection(
                "mem0",
                [{"": vector} for vector in np.random.default_rng(0).normal(size=(MANY, 32)).tolist()],
                [{"data": f"Note {n}", "user_id": "bob", "created_at": "last week"} for n in range(MANY)],
                [str(uuid.UUID(int=n)) for n in range(MANY)],
            )
        before = len(store.handles.calls), (store.handles.data / "history.db").read_bytes()
        with pytest.raises(unghost.InvalidInput, match="selects nothing"):
            move_in(memory, store.url, namespace=ALICE)
        result = move_in(memory, store.url)
        assert (len(store.handles.calls), (store.handles.data / "history.db").read_bytes()) == before
    assert (result.imported, result.expired, result.unfit) == (MANY + 1, 1, {})
    record = memory.get(kept)
    assert (record.value["memory"], record.value["metadata"]["topic"]) == ("Drinks oolong", "tea")
    assert (record.subjects, record.created_at) == (("alice",), created)
    assert record.expires_at == pytest.approx(datetime(2099, 1, 2, tzinfo=UTC).timestamp(), abs=0.01)
    assert nearest(memory, pytest.importorskip("support.stores.mem0").embed("Drinks oolong", 32)) == (kept, 1)
    assert memory.read(str(uuid.UUID(int=7)))["metadata"] == {"created_at": "last week"}
    assert (memory.forget_subject("alice").count, len(memory.records())) == (1, MANY)


def test_chroma(memory, tmp_path):
    vectors = np.random.default_rng(1).normal(size=(MANY, chroma.SIZE))
    with start("chroma", tmp_path) as store:
        with chroma.client(store.handles) as client:
            collection = client.get_collection("memories", embedding_function=None)
            owners = [{"user": user} for user in ("alice", 7, ["alice", "bob"], 1.5)] + [None] * (MANY - 4)
            ids = [f"notes/{n}" for n in range(MANY)]
            collection.add(ids, vectors, owners, [f"Note {n}" for n in range(MANY)])
        result = move_in(memory, store.url, namespace="chroma")
        assert move_in(memory, store.url, only="notes", vectors=False).imported == MANY - 1
    assert (result.imported, result.unfit) == (MANY + 199, {"A subject must be text, not float.": 1})
    assert memory.read("0", namespace="chroma/notes") == {"document": "Note 0", "metadata": {"user": "alice"}}
    assert [memory.get(key, namespace="notes").subjects for key in "012"] == [("alice",), ("7",), ("alice", "bob")]
    assert nearest(memory, vectors[-1], "chroma") == (str(MANY - 1), 1)
    assert memory.search(vector=vectors[-1], namespace="notes") == []


def test_lancedb(memory, tmp_path):
    with start("lancedb", tmp_path) as store:
        table = pytest.importorskip("lancedb").connect(store.handles).open_table("memories")
        rows = [row | {"id": f"notes/{n}", "user": "alice"} for n, row in enumerate(lancedb.fillers(MANY))]
        table.add([*rows, rows[0] | {"text": "The same key"}, rows[0] | {"id": None}])
        table.delete("id = 'notes/5'")
        version = table.version
        result = move_in(memory, store.url)
        table.checkout_latest()
        assert table.version == version
    assert (result.imported, sorted(result.unfit.values())) == (MANY + 199, [1, 1])
    assert memory.read("1", namespace="notes") == {"user": "alice", "text": "Filler number 1"}
    assert nearest(memory, rows[-1]["vector"], "notes") == (str(MANY - 1), 1)
    assert memory.forget_subject("alice").count == MANY - 1


def test_lancedb_types_that_json_lacks(memory, tmp_path):
    row = {"id": 1, "about": {"user": 7}, "at": datetime(2020, 1, 2), "price": Decimal("1.10"), "photo": None}
    table = pytest.importorskip("pyarrow").Table.from_pylist([row, row | {"id": 2, "photo": b"\xff"}])
    pytest.importorskip("lancedb").connect(tmp_path / "lance").create_table("t", table)
    result = move_in(memory, f"lancedb://{tmp_path / 'lance'}?table=t&key=id&subject=about.user")
    assert list(result.unfit.values()) == [1]
    assert contents(memory) == {"1": {"about": {"user": 7}, "at": "2020-01-02T00:00:00", "price": "1.10"}}
    assert memory.get("1").subjects == ("7",)


@contextmanager
def alone(name, folder):
    """Without PostgreSQL's late standby, for which a purge waits many times."""
    if name != "langgraph_postgres":
        with start(name, folder) as store:
            yield store
        return
    with langgraph_postgres.cluster(folder) as made:
        yield Store(made.primary.url, "", lambda planted: langgraph_postgres.count_left([made.primary], planted))


@pytest.mark.parametrize("name", STORES)
def test_the_advised_command_erases_the_source_and_a_forget_then_erases_the_copy(name, tmp_path, cli, home):
    with alone(name, tmp_path) as store:
        with closing(unghost.connect(store.url)) as backend:
            backend.forget_many(list(backend.keys(()))[2:])  # The fixture's fillers only take time.
            site = BackendClient(backend)
            planted = [*probe.make_canaries(site, ALICE, 2), *probe.make_canaries(site, BOB, 1)]
            for canary in planted:
                site.write(canary.name, canary.value)
        looked_for = [(canary.text, canary.value) for canary in planted]
        ran = cli("import", "--backend", store.url)
        assert (ran.code, store.count_left(looked_for)) == (0, 3)
        command = [store.url if word == "$SOURCE_URL" else word for word in advised(ran)]
        assert cli(*command).code == 2  # No terminal, and no --yes.
        purged = cli(*command, "--yes", "--json")
        assert (purged.json["signals"], purged.json["status"], purged.code) == ([], "erased", 0)
        assert store.count_left(looked_for) == 0
        with closing(unghost.connect(store.url)) as backend:
            assert list(backend.keys(())) == []
    with unghost.open(home) as memory:
        assert memory.search(planted[0].text, namespace=ALICE)[0].key == planted[0].name[1]
        before = copy_of(home / "data")
        assert memory.forget_namespace(ALICE).status == "erased"
        assert (memory.records(ALICE), memory.search(planted[0].text, namespace=ALICE)) == ([], [])
        assert len(memory.records(BOB)) == 1
    opened = payloads(before, home / "keys", try_every_key=False)  # With the guard's notes, which are not JSON.
    left = texts_in([json.loads(each["value"]) for each in opened if list(each["namespace"][:1]) != [""]])
    assert [canary.text in left for canary in planted] == [False, False, True]


# A store of one's own


class Own:
    def __init__(self, records):
        self.records = records

    def read(self, key):
        return self.records.get(key)

    def write(self, key, value):
        self.records[key] = value

    def forget(self, key):
        self.records.pop(key, None)

    def replicas(self):
        return []

    def keys(self, namespace):
        return [((), key) for key in self.records]


class Exporting(Own):
    def export_records(self, namespace):
        for line in self.records:
            if isinstance(line, Exception):
                raise line
            yield line


def test_keys_and_read_are_enough_and_everything_is_counted(memory, home):
    memory.forget("forgotten", namespace="old")
    records = {"zero": 0, "forgotten": 1, "gone": None, "": 1, "bytes": b"canary", "é": 1, "e\u0301": 2, "hers": "x"}
    about = lambda namespace, key, value: ["alice"] if value == "x" else []  # noqa: E731
    result = memory.import_backend(Own(dict(records)), namespace="old", subjects=about)
    assert (result.imported, result.skipped, result.expired, sum(result.unfit.values())) == (3, 1, 1, 3)
    assert "canary" not in repr(result)
    before = copy_of(home / "data")
    assert memory.forget_subject("alice").count == 1
    assert (contents(memory), recoverable(before, home / "keys")) == ({"old/zero": 0, "old/é": 1}, [0, 1])


@pytest.mark.parametrize(
    ("last", "error"),
    [
        (OSError("canary"), unghost.BackendError),
        ("canary", unghost.BackendError),
        ({"key": "canary", "value": 1, "subject": "alice"}, unghost.BackendError),
        ({"key": "canary", "value": 1, "vector": [1, 2, 3]}, unghost.InvalidInput),
    ],
)
def test_a_store_that_fails_midway_imports_nothing(memory, last, error):
    memory.write("0", "the bystander")
    lines = [{"key": str(n), "value": n, "vector": [1, n]} for n in range(600)]
    with pytest.raises(error, match="Nothing was imported") as caught:
        memory.import_backend(Exporting([*lines, last]))
    assert "canary" not in everything_in(caught.value)
    assert contents(memory) == {"0": "the bystander"}


def test_what_cannot_be_listed_is_refused(memory):
    for backend in ("redis://localhost", memory):
        with pytest.raises(unghost.InvalidInput, match=r"unghost\.connect|cannot list"):
            memory.import_backend(backend)


# Ghosts


def test_a_quarantined_ghost_does_not_move_in(memory, home):
    store = Own({"tz": "America/Denver", "other": "Europe/Oslo"})
    store.forget = lambda key: None
    with unghost.Guard(store, home=home) as guard, pytest.raises(unghost.ErasureRetentionViolation):
        guard.forget("tz", max_wait_ms=0)
    result = memory.import_backend(store, namespace="old")
    assert (result.guarded, contents(memory)) == (1, {"old/other": "Europe/Oslo"})


@contextmanager
def two_users(tmp_path):
    with langgraph_sqlite.application(path := tmp_path / "store.db", journal="DELETE") as store:
        store.put(ALICE, "home", {"text": "12 Alder Lane, Denver"})
        store.put(BOB, "home", {"text": "7 Birch Road, Oslo"})
        yield store, ("--backend", f"langgraph+sqlite://{path}")


def test_nor_does_one_with_an_open_case_from_the_store_or_a_copy_of_it(cli, tmp_path):
    with two_users(tmp_path) as (store, source):
        shutil.copy(tmp_path / "store.db", tmp_path / "copy.db")
        assert cli("forget", "--ns", "users/alice", *source).code == 1
        store.put(ALICE, "home", {"text": "12 Alder Lane, Denver"})
        for url in (source[1], f"langgraph+sqlite://{tmp_path / 'copy.db'}"):
            ran = cli("import", "--backend", url)
            assert ran.out == "Imported 1 record.\nSkipped 1 record that the guard has an open case on.\n"
    with langgraph_sqlite.application(tmp_path / "another.db") as another:
        another.put(ALICE, "home", {"text": "The same name, and no ghost"})
        assert cli("import", "--backend", f"langgraph+sqlite://{tmp_path / 'another.db'}", "--json").json["imported"]


# Purging the source


def test_what_the_home_has_no_copy_of_stays_until_it_is_given_up(cli, tmp_path):
    with two_users(tmp_path) as (store, source):
        store.put(ALICE, "forgotten", {"text": "Forgotten since the import"})
        purge = [*advised(cli("import", *source, "--ns", "old home")), "--yes"]
        cli("forget", "forgotten", "--ns", "old home/users/alice")
        store.put(BOB, "home", {"text": "Changed since the import"})
        store.put(BOB, "new", {"text": "Written since the import"})

        assert cli("purge-source", *source, "--yes").code == 2  # Without the import's --ns.
        assert cli(*purge, "--dry-run", "--json").json == {"dry_run": True, "count": 2, "kept": 2}
        ran = cli(*purge)
        assert (ran.code, "keeps 2 records" in ran.err, "2 records, receipt" in ran.out) == (1, True, True)
        assert {(item.namespace, item.key) for item in store.search(("users",))} == {(BOB, "home"), (BOB, "new")}
        ran = cli(*purge, "--all", "--json")
        assert (ran.code, ran.json["status"], ran.json["count"]) == (0, "erased", 2)
        assert cli(*purge, "--json").json["status"] == "absent"


def test_mem0s_users_do_not_share_a_namespace_unnoticed(cli, tmp_path, caplog):
    with start("mem0", tmp_path) as store:
        with store.handles.app() as app:
            app.add("Drinks oolong", user_id="alice", infer=False)
            app.add("Keeps bees", user_id="bob", infer=False)
        assert cli("import", "--backend", store.url, "--ns", "users/{id}", "--json").json["mixed"] == 0
        assert [each["value"]["memory"] for each in cli("list", "--ns", "users/bob", "--json").json] == ["Keeps bees"]
        assert "share a namespace" not in caplog.text
        ran = cli("import", "--backend", store.url, "--ns", "notes", "--json")
        assert (ran.code, ran.json["mixed"]) == (0, 1)
        assert "share a namespace" in caplog.text


def test_mem0s_history_and_messages_go_last(cli, tmp_path):
    with start("mem0", tmp_path) as store:
        with store.handles.app() as app:
            app.add("Drinks oolong every day", user_id="alice", infer=False)
            app.delete(app.add("A memory that was deleted", user_id="alice", infer=False)["results"][0]["id"])
            app.db.save_messages([{"role": "user", "content": "Something that bob said"}], "user_id=bob")
        command = ["import", "--backend", store.url, "--ns", "users/{id}"]
        ran = cli(*command)
        assert (ran.out, "messages are not copied" in ran.err) == ("Imported 1 record.\n", True)
        assert "oolong" in cli("list", "--ns", "users/alice", "--json").out
        with store.handles.app() as app:
            app.add("Written since the import", user_id="bob", infer=False)
        assert cli(*advised(ran), "--dry-run", "--json").json["count"] == 1
        cli(*command)
        purged = cli(*advised(ran), "--yes", "--json")
        assert (purged.code, purged.json["count"]) == (0, 4)
        assert store.count_left([("A memory that was deleted", None), ("Something that bob said", None)]) == 0


def test_an_unfinished_purge_is_not_called_absent_and_the_rest_of_the_store_stays(cli, tmp_path):
    with two_users(tmp_path) as (store, source):
        cli("import", *source)
        purge = ["purge-source", *source, "--only", "users/alice", "--yes", "--json"]
        runs = [cli(*purge), cli(*purge), cli(*purge, "--no-backups")]
        assert [(ran.code, ran.json["status"]) for ran in runs] == [(1, "unverified"), (1, "unverified"), (0, "erased")]
        assert (cli("cases", "--json").json, store.get(BOB, "home").value) == ([], {"text": "7 Birch Road, Oslo"})


def test_an_id_that_only_starts_like_the_namespace_is_neither_copied_nor_purged(cli, tmp_path):
    outside = "notes/https://example.org"  # The empty label makes it a key in the root.
    with start("chroma", tmp_path) as store:
        with chroma.client(store.handles) as client:
            vectors = np.random.default_rng(1).normal(size=(2, chroma.SIZE))
            collection = client.get_collection("memories", embedding_function=None)
            collection.add(["notes/1", outside], vectors, documents=["12 Alder Lane, Denver", "7 Birch Road, Oslo"])
        ran = cli("import", "--backend", store.url, "--only", "notes")
        purged = cli(*advised(ran), "--yes", "--json")
        with closing(unghost.connect(store.url)) as backend:
            assert backend.read(outside)
    assert (ran.out, purged.json["status"], purged.json["count"]) == ("Imported 1 record.\n", "erased", 1)


def test_no_password_is_echoed_and_a_record_that_was_left_out_is_reported_and_kept(cli, tmp_path):
    with redis.Server(tmp_path / "redis", *redis.PERSISTENT, password="hunter2") as server:
        server.client.mset({"home": "12 Alder Lane, Denver", "photo": b"\xff\xd8"})
        url = f"redis://:hunter2@{server.name}"
        ran = cli("import", "--backend", url, "--json")
        assert (ran.code, ran.json["imported"], "Left out 1 record" in ran.err) == (1, 1, True)
        purged = cli(*(url if word == "$SOURCE_URL" else word for word in advised(ran)), "--yes")
        assert (purged.code, purged.out.startswith("erased"), server.client.keys()) == (1, True, [b"photo"])
    assert "hunter2" not in ran.out + ran.err + purged.out + purged.err


@pytest.mark.parametrize(
    "arguments",
    [
        "import",
        "import - --backend langgraph+sqlite://missing.db",
        "import --backend langgraph+sqlite://missing.db",
        "import - --only users",
        "import - --id-from key={id}",
        "import - --ns a//b",
        "purge-source",
        "purge-source --backend langgraph+sqlite://missing.db",
    ],
)
def test_a_refused_command_makes_no_home(cli, home, arguments):
    assert (cli(*arguments.split()).code, home.exists()) == (2, False)


def test_the_advice_shows_no_password_of_the_home_or_of_a_plugins_store():
    options = {
        "--ns": "ann@example.org",
        "--home": "postgresql://app:hunter2@db/memory",
        "--keys": "s3://keys/a?snapshots=none",
    }
    advice = _how_to_purge("mysql://app:hunter2@db/old", options)
    assert "hunter2" not in advice
    assert '--backend "$SOURCE_URL" --ns ann@example.org --home "$UNGHOST_HOME"' in advice
    assert "s3://keys/a?snapshots=none" in advice
