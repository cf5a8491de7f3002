import hashlib
import json
import os
import signal
import sqlite3
import subprocess
import sys
import traceback
from contextlib import closing, contextmanager, suppress

import pytest

import unghost
from unghost.backends.mem0 import wrap
from unghost.backends.mem0.vectors import QdrantCollection
from unghost.errors import BackendError, InvalidInput

from support.stores.mem0 import API_KEY, application, converse, embed, start

SECRET = 'Alice is "allergic" to pénicilline'
OTHER = "Bob keeps bees on the roof"
MESSAGES = ("mem0-messages",)

pytestmark = pytest.mark.filterwarnings("ignore:Payload indexes have no effect")


@pytest.fixture(autouse=True)
def no_secure_delete(monkeypatch):
    """Debian's SQLite zeroes what it deletes, which would hide a purge that does nothing."""
    connect = sqlite3.connect

    def plain(*arguments, **options):
        db = connect(*arguments, **options)
        db.execute("PRAGMA secure_delete=OFF")
        with suppress(sqlite3.OperationalError):  # Only for speed, and it needs a lock.
            db.execute("PRAGMA synchronous=OFF")
        return db

    monkeypatch.setattr(sqlite3, "connect", plain)


@pytest.fixture
def store(tmp_path):
    with start(tmp_path / "store") as started:
        yield started


@contextmanager
def guarded(store, options=""):
    home = store.handles.path.parent / "home"
    with (
        closing(unghost.connect(store.url + options)) as backend,
        unghost.Guard(backend, home=home, backups=[]) as guard,
    ):
        yield guard, backend


def add(app, text, user="alice", **options):
    return app.add(text, user_id=user, infer=False, **options)["results"][0]["id"]


def on_disk(store, text):
    return any(text.encode() in path.read_bytes() for path in store.handles.data.rglob("*") if path.is_file())


def entities(app):
    return {row.payload["data"]: row.payload["linked_memory_ids"] for row in app.entity_store.list()[0]}


def rewrite(store, change):
    config = json.loads(json.dumps(store.handles.config))
    change(config)
    store.handles.path.write_text(json.dumps(config))


def codes(receipt):
    return {signal.code for signal in receipt.signals}


@pytest.mark.parametrize("dimensions", [32, 1536])
def test_a_memory_is_erased_with_its_versions_hashes_metadata_and_vector(tmp_path, dimensions):
    first, long = "Alice lives at 12 Rue Gît-le-Cœur", " ".join(f"symptom-{n}" for n in range(900))
    with start(tmp_path, dimensions) as store:
        with store.handles.app() as app:
            key, bystander = add(app, first, metadata={"email": "alice@example.org"}), add(app, OTHER, "bob")
            app.update(key, long)
            app.update(key, SECRET)
            app.update(bystander, OTHER + " in Leeds")
        canaries = [(text, {"vector": embed(text, dimensions)}) for text in (first, long, SECRET)]
        assert store.count_left(canaries) == 3
        store.handles.calls.clear()
        with guarded(store) as (guard, _):
            assert guard.read(key) == SECRET
            assert guard.forget(key).status == "ghost"
            assert store.count_left(canaries) > 0
            assert [receipt.status for receipt in guard.purge()] == ["erased"]
        assert store.handles.calls == []
        assert store.count_left(canaries) == 0
        assert not any(on_disk(store, text) for text in (key, "alice", hashlib.md5(first.encode()).hexdigest()))
        with store.handles.app() as app:
            assert (app.get(key), app.history(key)) == (None, [])
            assert [row["id"] for row in app.search(OTHER + " in Leeds", filters={"user_id": "bob"})["results"]] == [
                bystander
            ]
            assert len(app.history(bystander)) == 2


def test_the_native_forget_is_mem0s_delete_and_the_guard_finishes_it(store):
    with store.handles.app() as app:
        theirs, ours, bystander = add(app, SECRET), add(app, "Alice owes the bank a lot"), add(app, OTHER, "bob")
        app.delete(theirs)
    with guarded(store) as (guard, backend):
        backend.native_forget(ours, ())
        backend.native_forget(ours, ())
        assert [backend.read(ours), backend.remains(ours, ())] == [None, ["history"]]
        assert {key for _, key in backend.keys(())} == {theirs, ours, bystander}
        with closing(sqlite3.connect(store.handles.data / "history.db")) as db:
            rows = (
                "SELECT event, is_deleted, role, old_memory IS NULL, new_memory IS NULL FROM history WHERE memory_id=?"
            )
            assert db.execute(rows, (ours,)).fetchall() == db.execute(rows, (theirs,)).fetchall()
        assert guard.forget_many([theirs, ours], purge=True).status == "erased"
        assert guard.forget(ours, purge=True).status == "absent"
        assert guard.read(bystander) == OTHER
    assert not on_disk(store, SECRET)


def test_only_writing_plain_text_needs_the_embedder_or_a_key(store, monkeypatch):
    with guarded(store) as (guard, _):
        guard.write("note", {"memory": OTHER, "user_id": "bob", "metadata": {"topic": "bees"}})
        guard.write("note", OTHER + " still")
    assert store.handles.calls == [[OTHER], [OTHER + " still"]]
    with store.handles.app() as app:
        [found] = app.search(OTHER + " still", filters={"user_id": "bob"})["results"]
        assert (found["metadata"]["topic"], len(app.history(found["id"]))) == ("bees", 2)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    for section in ("llm", "embedder"):
        del store.handles.config[section]["config"]["api_key"]
    rewrite(store, lambda config: None)
    store.handles.calls.clear()
    with guarded(store) as (guard, backend):
        guard.write("c", backend.canary(SECRET), namespace="unghost-probe/1f")
        assert guard.read("c", namespace="unghost-probe/1f") == SECRET
        assert guard.forget_namespace("unghost-probe", purge=True).status == "erased"
        with pytest.raises(BackendError, match="embed"):
            guard.write("plain", "needs a key")
    assert store.handles.calls == []
    assert not on_disk(store, "unghost-probe")


def test_names_are_text_and_labels_match_whole(store):
    spaces = [(), ("a_b",), ("a-b",), ("%",), ("*",), ("a/b",), ("a", "b"), ("a",), ('a", "b',), ("acme",), ("acme-x",)]
    with guarded(store) as (_, backend):
        for number, namespace in enumerate(spaces):
            backend.write("k'[", backend.canary(str(number) * number), namespace=namespace)
        assert [backend.read("k'[", namespace=each) for each in spaces] == [str(n) * n for n in range(len(spaces))]
        assert {namespace for namespace, _ in backend.keys(("a",))} == {("a",), ("a", "b")}
        assert backend.keys(("%",)) == [(("%",), "k'[")]
        backend.forget("k'[", namespace=("acme",))
        assert {namespace for namespace, _ in backend.keys(())} == set(spaces) - {("acme",)}


def test_no_spelling_of_an_id_is_another_record(store):
    with guarded(store) as (guard, _):
        guard.write("tz", {"memory": SECRET, "user_id": "alice"}, namespace="users/alice")
    with store.handles.app() as app:
        [row] = app.get_all(filters={"user_id": "alice"})["results"]
        copy = add(app, OTHER, "bob", metadata=row["metadata"])
    with guarded(store) as (guard, backend):
        assert backend.canonical(row["id"].upper(), ()) == (("users", "alice"), "tz")
        assert backend.canonical(copy.upper(), ()) == ((), copy)
        guard.forget(row["id"])
        assert backend.read("tz", namespace=("users", "alice")) is None
        with pytest.raises(InvalidInput):
            guard.write(row["id"], SECRET)
        assert guard.read(copy) == OTHER


def test_a_subject_is_forgotten_past_every_page(store, monkeypatch):
    monkeypatch.setattr("unghost.backends.mem0.vectors._PAGE", 7)
    with store.handles.app() as app:
        for number in range(25):
            add(app, f"Fact number {number} about the first user", "a&b")
        bystanders = [add(app, f"{OTHER} for {user}", user) for user in ("a&bc", "a", "*")]
        for scope in ("user_id=a%26b", "run_id=7&user_id=a%26b", "user_id=a"):
            app.db.save_messages(
                [{"role": "user", "content": text} for text in (f"Chat in <{scope}>", "Good morning")], scope
            )
    with guarded(store) as (guard, backend):
        assert backend.keys_of("*") == [((), bystanders[2])]
        receipt = guard.forget_subject("a&b", purge=True)
        assert (receipt.status, receipt.count) == ("erased", 27)
        assert set(backend.keys(())) == {*(((), key) for key in bystanders), (MESSAGES, "user_id=a")}
    assert not any(on_disk(store, text) for text in ("first user", "a%26b", "a&b>"))


def test_an_expired_memory_misses_but_is_still_forgotten(store):
    with store.handles.app() as app:
        key, again = (add(app, text, expiration_date="2020-01-01") for text in (SECRET, "An offer that ran out"))
        bystander = add(app, OTHER, expiration_date="2999-01-01")
    with guarded(store) as (guard, backend):
        assert (guard.read(key), guard.read(bystander)) == (None, OTHER)
        assert ((), key) in backend.keys_of("alice")
        assert guard.forget(key, purge=True).status == "erased"
        guard.write(again, "A new offer")
        assert guard.read(again) == "A new offer"


def test_its_own_messages_and_entities_go_and_a_bystanders_stay(store):
    with store.handles.app() as app:
        [before] = converse(app, ["I work in Denver"], ["Works in Denver"], entities=["Denver"], run_id="1")
        said = [f"Since the rash in Denver, {SECRET}", f"Noted: {SECRET.lower()}."]
        [key] = converse(app, said, [SECRET], entities=["Denver", "Pénicilline"])
        converse(app, ["I took up rowing"], ["Rows"], run_id="1")
        converse(app, ["My bees are well"], [OTHER], "bob")
    with guarded(store) as (guard, backend):
        assert backend.remains(key, ()) == ["row", "vector", "history", "entity"]
        assert guard.forget(key, purge=True).status == "erased"
        assert guard.read("run_id=1&user_id=alice", namespace=MESSAGES) == ["I work in Denver", "I took up rowing"]
        assert guard.read("user_id=bob", namespace=MESSAGES) == ["My bees are well"]
    assert not any(on_disk(store, text) for text in ("rash", "nicilline", key))
    with store.handles.app() as app:
        assert entities(app) == {"Denver": [before]}


def test_one_add_is_divided_when_each_message_quotes_its_memory(store):
    with store.handles.app() as app:
        key, _ = converse(app, [f"Note: {SECRET.upper()}.", OTHER], [SECRET, OTHER])
        tea = add(app, "tea")
        converse(app, ["My team won"], [])
    with guarded(store) as (guard, _):
        assert guard.forget(key, purge=True).status == "unverified"  # The others may say it in other words.
        assert guard.forget(tea, purge=True).status == "erased"
        assert guard.read("user_id=alice", namespace=MESSAGES) == [OTHER, "My team won"]


@pytest.mark.parametrize("said", [f"{SECRET}, and {OTHER}", f"{SECRET}, and my friend has hives"])
def test_a_message_that_a_bystander_needs_stays_and_is_a_ghost(store, said):
    with store.handles.app() as app:
        key, bystander = converse(app, [said], [SECRET, OTHER])
    with guarded(store) as (guard, backend):
        receipt = guard.forget(key, purge=True)
        assert (receipt.status, backend.remains(key, ())) == ("ghost", ["message"])
        assert (guard.read(bystander), guard.read("user_id=alice", namespace=MESSAGES)) == (OTHER, [said])
        assert guard.forget(key, purge=True).status == "ghost"
        assert guard.forget("user_id=alice", namespace=MESSAGES, purge=True).status == "erased"
        assert (guard.cases(), guard.read(bystander)) == ([], OTHER)
    assert not on_disk(store, key)


def test_a_shared_entity_that_holds_the_text_is_a_ghost_even_behind_a_live_memory(store):
    with store.handles.app() as app:
        key, bystander = converse(app, [], ["Mayo Clinic", "Parks near Mayo Clinic"], entities=["Mayo Clinic"])
    with guarded(store) as (guard, backend):
        assert guard.forget(key, purge=True).status == "ghost"
        assert backend.remains(key, ()) == ["entity"]
    with store.handles.app() as app:
        assert entities(app) == {"Mayo Clinic": [bystander]}
    with guarded(store) as (guard, _):
        assert guard.forget(bystander, purge=True).status == "erased"
        assert guard.cases() == []


def test_another_users_message_is_never_deleted(store):
    with store.handles.app() as app:
        key = add(app, SECRET)
        converse(app, [f"I heard that {SECRET}"], [], "bob")
    with guarded(store) as (guard, _):
        assert guard.forget(key, purge=True).status == "ghost"
        assert guard.read("user_id=bob", namespace=MESSAGES) == [f"I heard that {SECRET}"]


def test_what_mem0s_delete_orphaned_is_found_by_subject(store):
    with store.handles.app() as app:
        [key] = converse(app, ["penicillin gave me a rash"], [SECRET], entities=["Pénicilline"])
        bystander = add(app, OTHER, "bob")
    with store.handles.app() as app:
        app.delete(key)
        assert entities(app) == {"Pénicilline": [key]}
    with guarded(store) as (guard, backend):
        assert backend.keys_of("alice") == [((), key), (MESSAGES, "user_id=alice")]
        assert guard.forget(key, purge=True).status == "unverified"  # The reworded message stays.
        assert guard.forget_subject("alice", purge=True).status == "erased"
        assert (guard.cases(), guard.read(bystander)) == ([], OTHER)
    assert not any(on_disk(store, text) for text in ("rash", "nicilline"))


@pytest.mark.parametrize("failing", ["relink", "delete"])
def test_a_forget_that_fails_midway_can_be_run_again(store, monkeypatch, failing):
    with store.handles.app() as app:
        key, bystander = converse(app, [], [SECRET, OTHER], entities=["Denver"])
    with guarded(store) as (_, backend):
        with monkeypatch.context() as patch:
            patch.setattr(QdrantCollection, failing, lambda *_: 1 / 0)
            with pytest.raises(ZeroDivisionError):
                backend.forget(key)
        assert ((), key) in backend.keys_of("alice")
        backend.forget(key)
        assert (backend.remains(key, ()), backend.read(bystander)) == ([], OTHER)


def test_a_history_and_a_vector_store_that_do_not_belong_together_are_refused(store, tmp_path):
    with store.handles.app() as app, start(tmp_path / "other") as other, other.handles.app() as elsewhere:
        here, there = add(app, SECRET), add(elsewhere, OTHER)
    rewrite(store, lambda config: config.update(history_db_path=other.handles.config["history_db_path"]))
    with guarded(store) as (guard, backend):
        for key in (here, there):
            with pytest.raises(BackendError, match="trust_history"):
                guard.forget(key, purge=True)
            assert backend.remains(key, ())
    with guarded(store, "?trust_history=yes") as (guard, _):
        assert guard.forget(here, purge=True).status == "erased"


def test_opening_without_on_disk_wipes_nothing(store):
    assert "on_disk" not in store.handles.config["vector_store"]["config"]
    with store.handles.app() as app:
        key = add(app, OTHER)
    files = {path: path.read_bytes() for path in store.handles.data.rglob("*") if path.is_file()}
    with closing(unghost.connect(store.url)) as first:
        with closing(unghost.connect(store.url)) as second:
            assert second.identity == first.identity
        assert first.read(key) == OTHER
    assert {path: path.read_bytes() for path in store.handles.data.rglob("*") if path.is_file()} == files


def test_a_running_application_is_guarded_from_inside_only(store, tmp_path):
    with store.handles.app() as app:
        key, bystander = add(app, SECRET), add(app, OTHER, "bob")
        with pytest.raises(BackendError, match="wrap") as refusal:
            unghost.connect(store.url)
        assert str(tmp_path) not in "".join(traceback.format_exception(refusal.value))
        with closing(wrap(app)) as backend, unghost.Guard(backend, home=tmp_path / "home", backups=[]) as guard:
            assert guard.forget(key, purge=True).status == "erased"
        assert (app.get(key), app.get(bystander)["memory"]) == (None, OTHER)
        later = add(app, "Written after the purge")
    with closing(unghost.connect(store.url)) as again:
        assert (again.identity, again.read(later)) == (backend.identity, "Written after the purge")
    assert not on_disk(store, SECRET)


READER = """
import sqlite3, sys
db = sqlite3.connect(sys.argv[1])
db.execute("BEGIN")
print(db.execute("SELECT count(*) FROM history").fetchone(), flush=True)
sys.stdin.read()
"""


@pytest.mark.parametrize("journal", ["DELETE", "WAL"])
def test_a_purge_refuses_while_another_process_reads_the_history(store, journal, monkeypatch):
    monkeypatch.setattr("unghost.backends.vacuum._WAIT_SECONDS", 0.05)
    history = store.handles.data / "history.db"
    with closing(sqlite3.connect(history)) as db:
        db.execute(f"PRAGMA journal_mode={journal}")
    with guarded(store) as (guard, backend):
        guard.write("k", backend.canary(SECRET))
        guard.write("other", backend.canary(OTHER))
        guard.forget("k")
        command = [sys.executable, "-c", READER, history]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as reader:
            assert reader.stdout.readline()
            with pytest.raises(BackendError):
                backend.purge()
        assert [receipt.status for receipt in guard.purge()] == ["erased"]
        assert guard.read("other") == OTHER


def purge_until_killed(store, step):
    """In a child, which is killed at that step of SQLite's work."""
    connect, steps = sqlite3.connect, iter(range(step))

    def progress():
        if next(steps, None) is None:
            os.kill(os.getpid(), signal.SIGKILL)

    def doomed(*arguments, **options):
        db = connect(*arguments, **options)
        db.set_progress_handler(progress, 1)
        return db

    try:
        backend = unghost.connect(store.url)
        sqlite3.connect = doomed
        backend.purge()
        os._exit(0)
    finally:
        os._exit(1)


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_killed_purge_loses_nothing(store):
    texts = {f"k{number}": f"Bystander number {number} " * 40 for number in range(20)}
    with closing(unghost.connect(store.url)) as backend:
        for key, text in {**texts, "gone": SECRET}.items():
            backend.write(key, backend.canary(text))
        backend.forget("gone")
    for step in range(1, 100_000, 150):
        if not (child := os.fork()):
            purge_until_killed(store, step)
        code = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        with closing(unghost.connect(store.url)) as backend:
            assert {key: backend.read(key) for _, key in backend.keys(())} == texts
            assert all("history" in backend.remains(key, ()) for key in texts)
        if code != -signal.SIGKILL:
            break
    assert (code, step > 300, on_disk(store, SECRET)) == (0, True, False)


def test_another_vector_store_is_forgotten_from_but_never_erased(tmp_path):
    pytest.importorskip("chromadb")
    with start(tmp_path, provider="chroma") as store:
        with store.handles.app() as app:
            key, bystander = converse(app, [], [SECRET, OTHER], entities=["Denver"])
            many = [f"00000000-0000-4000-8000-{number:012}" for number in range(1001)]
            app.vector_store.insert([embed(each, 32) for each in many], [{"user_id": "carol"}] * 1001, many)
        with guarded(store) as (guard, backend):
            assert (backend.files(), hasattr(backend, "replicas")) == (None, False)
            assert len(backend.keys_of("carol")) == 1001
            guard.write("k", backend.canary("A first text"))
            guard.write("k", "A second text")
            receipt = guard.forget(key, purge=True, max_wait_ms=500)
            assert (receipt.status, "scan-inconclusive" in codes(receipt)) == ("unverified", True)
            assert (backend.remains(key, ()), guard.read(bystander), guard.read("k")) == ([], OTHER, "A second text")
        assert SECRET.encode() not in (store.handles.data / "history.db").read_bytes()


def test_a_server_is_never_mistaken_for_the_folder_that_is_also_named(store, monkeypatch):
    import qdrant_client

    asked, server = [], qdrant_client.QdrantClient(":memory:")
    server.create_collection("mem0", qdrant_client.models.VectorParams(size=32, distance="Cosine"))
    monkeypatch.setattr(qdrant_client, "QdrantClient", lambda **options: asked.append(options) or server)
    rewrite(store, lambda config: config["vector_store"]["config"].update(host="127.0.0.1", port=1))
    with closing(unghost.connect(store.url)) as backend:
        backend.write("k", backend.canary(SECRET))
        assert (backend.read("k"), backend.files(), backend.contract.sync_tombstone) == (SECRET, None, False)
    assert asked == [{"host": "127.0.0.1", "port": 1, "timeout": 10, "check_compatibility": False}]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_the_configuration_may_come_from_windows(store, encoding):
    store.handles.path.write_text(json.dumps(store.handles.config, indent=2), encoding, newline="\r\n")
    with closing(unghost.connect(store.url)) as backend:
        assert backend.keys(()) == []


def test_a_wrong_configuration_is_refused_makes_nothing_and_shows_no_secret(store, tmp_path):
    def vectors(**settings):
        return lambda config: config["vector_store"]["config"].update(settings)

    def refused(url=store.url):
        before = set(tmp_path.rglob("*"))
        with pytest.raises(InvalidInput) as raised:
            unghost.connect(url)
        assert raised.value.__context__ is None
        assert not any(secret in str(raised.value) for secret in (API_KEY, str(tmp_path)))
        assert set(tmp_path.rglob("*")) == before

    for url in (f"mem0://{tmp_path}", f"{store.url}?trust_history=maybe", f"{store.url}?collection=x"):
        refused(url)
    for change in (
        vectors(path=str(tmp_path / "typo")),
        vectors(path=str(tmp_path)),
        vectors(collection_name="typo"),
        vectors(password=API_KEY),
        lambda config: config["embedder"].update(provider=API_KEY),
        lambda config: config.update(history_db_path=str(tmp_path / "typo.db")),
        lambda config: config.update(history_db_path=":memory:"),
        lambda config: config.update(graph_store={"provider": "neo4j"}),
    ):
        rewrite(store, change)
        refused()
    for text in (f'{{"api_key": "{API_KEY}"', f'["{API_KEY}"]'):
        store.handles.path.write_text(text)
        refused()
    with store.handles.app():  # No refusal kept the folder's lock.
        pass


def test_a_wrong_value_changes_nothing(store):
    with guarded(store) as (_, backend):
        vectors = ([1.0], [float("nan")] * 32, "1" * 32, None)
        wrong = [0, False, [], {"text": "x"}, {"memory": 1}, {"memory": "x", "user_id": "a b"}]
        wrong += [{"memory": "x", "metadata": {"user_id": "a"}}, *({"memory": "x", "vector": v} for v in vectors)]
        for value in wrong:
            with pytest.raises(InvalidInput):
                backend.write("k", value)
        with pytest.raises(InvalidInput):
            backend.write("user_id=a", "x", namespace=MESSAGES)
        assert backend.keys(()) == []


def test_a_new_process_has_telemetry_off_and_finds_the_default_history(store, tmp_path):
    rewrite(store, lambda config: config.pop("history_db_path"))
    script = (
        "import sys, unghost; backend = unghost.connect(sys.argv[1]); from mem0.memory import telemetry;"
        "print(telemetry.MEM0_TELEMETRY, backend.files()[1]); backend.close()"
    )
    environment = {name: value for name, value in os.environ.items() if name != "MEM0_TELEMETRY"}
    environment["MEM0_DIR"] = str(store.handles.data)
    result = subprocess.run([sys.executable, "-c", script, store.url], env=environment, capture_output=True, text=True)
    assert (result.stdout, result.stderr) == (f"False {store.handles.data / 'history.db'}\n", "")


def test_a_procedural_memory_takes_no_message_of_a_later_add(store):
    with store.handles.app() as app:
        app.llm.generate_response = lambda **_: SECRET
        [made] = app.add("Do it", agent_id="a", user_id="alice", memory_type="procedural_memory")["results"]
        app.db.save_messages([{"role": "user", "content": "Unrelated"}], "agent_id=a&user_id=alice")
    with guarded(store) as (guard, _):
        assert guard.forget(made["id"], purge=True).status == "erased"
        assert guard.read("agent_id=a&user_id=alice", namespace=MESSAGES) == ["Unrelated"]


def test_a_provider_that_caps_a_listing_or_swallows_an_error_hides_nobody(tmp_path, monkeypatch):
    """As mem0's wrappers for Supabase and for MongoDB do."""
    pytest.importorskip("chromadb")
    with start(tmp_path, provider="chroma") as store, store.handles.app() as app:
        add(app, OTHER, "bob")
        key, listing = add(app, SECRET), app.vector_store.list
        app.delete(add(app, "Deleted long ago"))
        with closing(wrap(app)) as backend, closing(wrap(app, trust_history=True)) as trusting:
            for broken in (lambda filters, top_k: listing(filters, 1), lambda **_: [[]], lambda **_: None):
                monkeypatch.setattr(app.vector_store, "list", broken)
                assert backend.keys_of("alice") == [((), key)]
            monkeypatch.setattr(app.vector_store, "get", lambda vector_id: None)
            with pytest.raises(BackendError, match="shows none"):
                backend.keys_of("alice")
            assert trusting.keys_of("alice") == []


def said_by(store, user="alice"):
    with store.handles.app() as app:
        return [message["content"] for message in app.db.get_last_messages(f"user_id={user}")]


def test_a_memory_is_not_erased_while_a_message_that_it_may_come_from_stays(store):
    said = ["Was the biopsy malignant?", "Yes"]
    with store.handles.app() as app:
        converse(app, said[:1])
        [key] = converse(app, said[1:], ["Has a cancer diagnosis"])
        converse(app, ["My bees are well"], [OTHER], "bob")
    with guarded(store) as (guard, _):
        receipt = guard.forget(key, purge=True)
    assert (receipt.status, codes(receipt)) == ("unverified", {"scan-inconclusive"})
    assert "mem0-messages" in receipt.signals[0].reason
    assert said_by(store) == said
    with guarded(store) as (guard, _):
        assert guard.forget("user_id=alice", namespace=MESSAGES, purge=True).status == "erased"
        assert guard.cases() == []
    assert not on_disk(store, "biopsy")
    assert said_by(store, "bob") == ["My bees are well"]


def test_no_message_goes_in_place_of_an_evicted_source_and_eviction_is_no_erasure(store):
    later = [f"Small talk number {number}" for number in range(10)]
    with store.handles.app() as app:
        [key] = converse(app, ["The biopsy was malignant"], ["Has a cancer diagnosis"])
        for text in later:
            converse(app, [text])
    with guarded(store) as (guard, _):
        assert guard.forget(key, purge=True).status == "unverified"  # mem0 drops a fact that is said again.
    assert said_by(store) == later
    with store.handles.app() as app:
        converse(app, ["More talk"] * 10)
    with guarded(store) as (guard, _):
        guard.sweep()
        assert [case.status for case in guard.cases()] == ["unverified"]
        assert [receipt.status for receipt in guard.purge()] == ["erased"]
    assert not on_disk(store, "Small talk")


def test_an_ordinary_text_takes_no_message_and_others_may_say_it_too(store):
    with store.handles.app() as app:
        word, thanks = add(app, "en"), add(app, "Thank you!")
        converse(app, ["Je suis en France"])
        converse(app, ["Thank you! Is it en route?"], user="bob")
    with guarded(store) as (guard, _):
        assert guard.forget(thanks, purge=True).status == "erased"
        assert guard.forget(word, purge=True).status == "unverified"  # Her own message has the word.
        assert guard.read("user_id=alice", namespace=MESSAGES) == ["Je suis en France"]
        assert guard.forget_subject("alice", purge=True).status == "erased"
        assert guard.cases() == []
    assert said_by(store, "bob") == ["Thank you! Is it en route?"]


@pytest.mark.parametrize("everything", [False, True], ids=["delete", "delete_all"])
def test_a_user_is_not_gone_while_the_history_has_deleted_memories_without_an_owner(store, everything):
    with store.handles.app() as app:
        key, _ = add(app, SECRET), add(app, "Alice owes the bank a lot")
        bystander, dropped = add(app, OTHER, "bob"), add(app, "Bob once kept hens", "bob")
        app.update(bystander, OTHER + " in Leeds")
        app.delete(dropped)
        app.delete_all(user_id="alice") if everything else app.delete(key)
    with guarded(store) as (guard, _):
        receipt = guard.forget_subject("alice", purge=True)
    assert receipt.status == "unverified"
    assert "mem0-deleted" in receipt.signals[0].reason
    with store.handles.app() as app:
        assert len(app.history(dropped)) == 2
    with guarded(store) as (guard, _):
        assert guard.forget_namespace("mem0-deleted").count == 2 + everything
        guard.sweep()
        assert len(guard.cases()) == 2  # Her text is still in the file's free pages.
        guard.purge()
        assert guard.cases() == []
    assert not on_disk(store, "allergic")
    with store.handles.app() as app:
        assert len(app.history(bystander)) == 2


def test_a_deleted_memory_that_is_known_to_be_anothers_leaves_no_doubt(store):
    with store.handles.app() as app:
        add(app, SECRET)
        [theirs] = converse(app, ["I keep bees"], [OTHER], "bob", entities=["Bees"])
    with store.handles.app() as app:
        app.delete(theirs)  # A new process has not opened the entities, so Bob's still links to it.
    with guarded(store) as (guard, backend):
        assert guard.forget_subject("alice", purge=True).status == "erased"
        assert backend.remains(theirs, ()) == ["history", "entity"]


def test_a_namespace_is_not_absent_while_the_history_has_a_named_memory_that_mem0_deleted(store):
    with guarded(store) as (guard, backend):
        guard.write("health", backend.canary(SECRET), namespace="users/alice")
        backend.native_forget("health", ("users", "alice"))
        assert guard.forget_namespace("users/alice", purge=True).status == "unverified"
        assert guard.forget("health", namespace="users/alice", purge=True).status == "erased"
        assert guard.cases() == []


def test_a_history_that_other_collections_share_or_that_outlived_its_vectors(store):
    config = json.loads(json.dumps(store.handles.config))
    config["vector_store"]["config"]["collection_name"] = "second"
    with application(config) as app:
        theirs, lost = add(app, OTHER, "bob"), add(app, SECRET)
    with guarded(store) as (guard, _):
        assert guard.forget_subject("carol", purge=True).status == "absent"
        assert "another collection" in str(guard.forget_subject("alice", purge=True).signals)
    with application(config) as app:
        app.vector_store.delete(lost)
    with guarded(store) as (guard, _):
        assert "mem0-missing" in str(guard.forget_subject("alice", purge=True).signals)
        with pytest.raises(BackendError, match="trust_history"):
            guard.forget_namespace("mem0-missing")
    with guarded(store, "?trust_history=yes") as (guard, backend):
        assert guard.forget_namespace("mem0-missing", purge=True).count == 1
        assert guard.cases() == []
        assert backend.remains(theirs, ()) == ["history"]
    assert not on_disk(store, "allergic")


def test_a_note_with_a_plain_id_still_keeps_its_forget_a_ghost(store):
    with store.handles.app() as app:
        converse(app, [f"I heard that {SECRET}"], user="bob")
        key = add(app, SECRET)
    with guarded(store) as (guard, backend):
        guard.forget(key)
        with closing(sqlite3.connect(store.handles.data / "history.db")) as db, db:
            db.execute("UPDATE unghost_kept SET memory_id = ?", (key,))  # As earlier releases wrote it.
        assert backend.remains(key, ()) == ["message"]
        guard.forget_subject("bob", purge=True)
        assert guard.cases() == []
    assert not on_disk(store, key)
