import os
import shutil
import signal
import sqlite3
import subprocess
import sys
import uuid
from contextlib import closing

import numpy as np
import pytest

import unghost
from unghost.backends.chroma import engine, layout, purge
from unghost.backends.urls import connect
from unghost.errors import BackendError, InvalidInput
from unghost.scan.scanner import scan

from support.stores import chroma
from support.stores.chroma import SIZE, client

chromadb = pytest.importorskip("chromadb")

SECRET = 'Alice\'s "diagnosis" is Ménière, since 2019'
PLACES = [("default_tenant", "default_database"), ("acme", "notes")]


@pytest.fixture
def store(tmp_path):
    with chroma.start(tmp_path, count=40) as started:
        yield started


@pytest.fixture
def backend(store):
    with closing(connect(store.url)) as opened:
        yield opened


@pytest.fixture
def forgotten(backend):
    value = backend.canary(SECRET)
    backend.write("secret-key", value)
    backend.forget("secret-key")
    return [(SECRET, value)]


def add_neighbours(folder):
    """All that a copy through the public API would lose or change."""
    vectors = np.random.default_rng(1).normal(size=(30, 4))
    with client(folder) as default:
        default._admin_client.create_tenant("acme")
        default._admin_client.create_tenant("idle")
        default._admin_client.create_database("notes", "acme")
        default.create_collection("never-used", metadata={"hnsw:space": "ip", "owner": "bob"})
    with client(folder, tenant="acme", database="notes") as acme:
        settings = {"hnsw": {"space": "l2", "ef_construction": 77, "sync_threshold": 20}}
        notes = acme.create_collection("memories", configuration=settings, metadata={"n": 1, "on": True})
        metadata = {"tags": ["b", "a"], "int": 1, "float": 1.0, "bool": True, "empty": ""}
        notes.add([f"n{n}" for n in range(27)], vectors[:27], [metadata] * 27, [f"note {n}" for n in range(27)])
        notes.add(["bare"], vectors[27:28])
        notes.add(["linked", "blank"], vectors[28:], documents=[None, ""], uris=["file:///a.png", None])
        notes.update(["n3"], vectors[:1] * 2)


def contents(folder, places=PLACES[:1]):
    found = {}
    for tenant, database in places:
        with client(folder, tenant=tenant, database=database) as opened:
            for collection in opened.list_collections():
                rows = dict(collection.get(include=["documents", "metadatas", "uris", "embeddings"]))
                rows["embeddings"] = pytest.approx(np.array(rows["embeddings"]), rel=1e-5)
                rows["types"] = [{name: type(part) for name, part in (row or {}).items()} for row in rows["metadatas"]]
                found[collection.id] = collection.name, collection.metadata, collection.configuration_json, rows
    return found


def assert_same(before, after):
    assert before.keys() == after.keys()
    for name, (*settings, rows) in after.items():
        assert (*settings, rows | {"embeddings": rows["embeddings"].expected}) == before[name]


def test_a_write_replaces_the_whole_record(backend):
    vector = [1.0] + [0.0] * (SIZE - 1)
    for value in (
        {"document": "one", "metadata": {"a": 1, "b": ["x"]}, "uri": "file:///a"},
        {"document": "", "metadata": {"c": False, "b": 0}, "uri": "file:///b"},
        {"document": "three", "metadata": {"b": ["y"]}, "uri": "file:///b"},
        {},
    ):
        backend.write("k", value | {"embedding": vector})
        assert backend.read("k") == value | {"embedding": vector}
    assert backend.remains("k", ())
    backend.forget("k")
    backend.forget_many([((), "k"), ((), "k")])
    backend.forget_many([])
    assert (backend.read("k"), backend.remains("k", ()), len(backend.keys(()))) == (None, [], 40)


def test_bad_values_change_nothing(backend):
    good, before = backend.canary("x"), backend.read("filler-1")
    faults = [{"embedding": [1.0]}, {"embedding": [float("nan")] * SIZE}, {"embedding": "x" * SIZE}, {"document": 3}]
    faults += [{"other": 1}, *({"metadata": bad} for bad in ({"chroma:uri": "x"}, {"a": None}, {"a": {}}, [1]))]
    for value in ("text", {"document": "would need a model"}, *(good | fault for fault in faults)):
        with pytest.raises(InvalidInput):
            backend.write("filler-1", value)
    assert backend.read("filler-1") == before


def test_wrong_urls_make_no_store(store, tmp_path):
    (tmp_path / "empty").mkdir()
    for url in (
        f"chroma://{tmp_path}/empty?collection=memories",
        f"chroma://{store.handles}",
        f"chroma://{store.handles}?collection=other",
        f"{store.url}&tenant=other",
    ):
        with pytest.raises(InvalidInput):
            connect(url)
    assert not list((tmp_path / "empty").iterdir())


def test_namespaces_and_subjects_match_exactly(backend, store):
    owners = {("acme",): "al", ("acme", "x"): ["bo", "al"], ("acme-corp",): "alice", ("%",): 7, ("acme/x",): "7"}
    for namespace, user in owners.items():
        backend.write("k", backend.canary("x") | {"metadata": {"user": user}}, namespace=namespace)
    assert backend.keys(("acme",)) == backend.keys_of("al") == [(("acme",), "k"), (("acme", "x"), "k")]
    assert backend.keys(("%",)) == [(("%",), "k")]
    assert backend.keys_of("7") == [(("%",), "k"), (("acme/x",), "k")]
    assert backend.canonical("acme/k", ()) == (("acme",), "k")
    with closing(connect(store.url.replace("&subject=user", ""))) as blind, pytest.raises(InvalidInput):
        blind.keys_of("al")


def test_no_embedding_function_runs(store, monkeypatch):
    add_neighbours(store.handles)  # These collections name the default function, which downloads a model.
    monkeypatch.setattr(chromadb.api.types.DefaultEmbeddingFunction, "__call__", lambda *_: pytest.fail("embedded"))
    with closing(connect(f"{store.url}&tenant=acme&database=notes")) as backend:
        backend.write("k", backend.canary(SECRET))
        backend.purge()
        assert backend.read("k") == backend.canary(SECRET)
    with closing(connect(f"chroma://{store.handles}?collection=never-used")) as backend, pytest.raises(InvalidInput):
        backend.canary(SECRET)


def test_the_scan_sees_every_version_until_the_purge(backend, store):
    canaries = [(text, backend.canary(text)) for text in ("an earlier version", SECRET)]
    for _, value in canaries:
        backend.write("secret-key", value)
    traces = backend.traces("secret-key", ())
    assert set(traces.texts) == {"an earlier version", SECRET}
    needles = [*traces.texts, *(tuple(value["embedding"]) for _, value in canaries), "secret-key"]
    backend.native_forget("secret-key", ())
    assert store.count_left(canaries) == 2
    assert {hit.needle for hit in scan(backend.files(), needles).hits} == set(range(5))
    backend.purge()
    assert backend.read("secret-key") is None
    assert store.count_left(canaries) == 0
    assert scan(backend.files(), needles).clean


def test_the_scan_sees_a_vector_that_only_the_index_holds(backend):
    for number in range(20):
        backend.write(f"k{number}", backend.canary(f"text {number}"))
    backend.write("last", backend.canary("the one that stays in the log"))
    backend.purge()
    vectors = [tuple(backend.traces(f"k{number}", ()).vectors[0]) for number in range(20)]
    assert {hit.needle for hit in scan(backend.files(), vectors).hits} == set(range(20))


def test_a_purge_keeps_everything_else(backend, store, forgotten):
    folder = store.handles
    add_neighbours(folder)
    foreign = [folder / "notes.txt", folder / str(uuid.uuid4()) / "mine", next(layout.indexes(folder)) / "mine"]
    for path in foreign:
        path.parent.mkdir(exist_ok=True)
        path.write_text("not Chroma's")
    (folder / layout.DATABASE).chmod(0o640)
    if os.geteuid() == 0:
        os.chown(folder / layout.DATABASE, 1234, 1234)
    before, status = contents(folder, PLACES), (folder / layout.DATABASE).stat()
    assert any("note 5" in traces.texts for traces in backend.live_traces())
    backend.purge()
    assert store.count_left(forgotten) == 0
    assert_same(before, contents(folder, PLACES))
    assert all(path.read_text() == "not Chroma's" for path in foreign)
    assert ("idle",) in layout.query(folder, "SELECT id FROM tenants")
    now = (folder / layout.DATABASE).stat()
    assert (now.st_mode, now.st_uid, now.st_gid) == (status.st_mode, status.st_uid, status.st_gid)
    with client(folder, tenant="acme", database="notes") as acme:
        notes = acme.get_collection("memories")
        notes.add(["new"], [[9.0] * 4])
        assert notes.query([[9.0] * 4], n_results=1)["ids"] == [["new"]]
        assert len(notes.query([[9.0] * 4], n_results=40)["ids"][0]) == 31
        assert notes.get(where_document={"$contains": "note 26"}, where={"tags": {"$contains": "a"}})["ids"] == ["n26"]


def test_a_deleted_collection_goes_too(backend, store):
    value = backend.canary(SECRET)
    with client(store.handles) as opened:
        gone = opened.create_collection("gone", configuration={"hnsw": {"sync_threshold": 2}})
        gone.add(["a", "b"], [value["embedding"]] * 2, documents=[SECRET] * 2)
        opened.delete_collection("gone")
    assert store.count_left([(SECRET, value)]) == 1
    assert backend.doubts("a", (), "")
    backend.purge()
    assert not backend.doubts("a", (), "")
    assert store.count_left([(SECRET, value)]) == 0


@pytest.mark.parametrize("survivors", [0, 1])
def test_no_memory_of_the_process_reaches_a_small_index(backend, store, survivors):
    backend.forget_many(backend.keys(())[survivors:])
    backend.purge()
    assert len(backend.keys(())) == survivors
    backend.forget("filler-9")
    assert backend.read("filler-9") is None
    indexes = list(layout.indexes(store.handles))
    assert len(indexes) == survivors
    for index in indexes:
        assert not any((index / "data_level0.bin").read_bytes()[300:] + (index / "length.bin").read_bytes()[4:])
    assert scan(backend.files(), ["filler-9"]).clean
    with client(store.handles) as opened:
        collection = opened.get_collection("memories")
        collection.add(["new"], [[1.0] * SIZE])
        assert len(collection.query([[1.0] * SIZE], n_results=5)["ids"][0]) == survivors + 1


def test_more_records_than_a_batch(backend, store):
    with client(store.handles) as opened:
        size = opened.get_max_batch_size()
        many = opened.create_collection("many", configuration={"hnsw": {"ef_construction": 8, "max_neighbors": 4}})
        many.add([f"u/{number}" for number in range(size)], np.random.default_rng(0).random((size, 2)))
        many.add(["u/last", "other"], [[1, 2], [3, 4]])
    with closing(connect(f"chroma://{store.handles}?collection=many")) as second:
        assert backend.read("filler-1")  # Another back end on the folder is no obstacle.
        second.purge()
        names = second.keys(("u",))
        assert len(names) == size + 1
        second.forget_many(names)
        assert second.keys(()) == [((), "other")]


def test_it_sees_what_another_engine_wrote(backend, store):
    assert backend.read("new") is None
    with engine.opened(store.handles) as api:
        records = {f"new{number}": {"embedding": [number + 1.0] * SIZE} for number in range(1001)}
        engine.collection(api, "memories", *PLACES[0]).upsert(records)  # Enough to save the index and trim the log.
    assert backend.read("new0") == {"embedding": [1.0] * SIZE}


def test_it_shares_the_applications_client_but_will_not_purge_under_it(backend, store, forgotten, monkeypatch):
    with client(store.handles) as application:
        collection = application.get_collection("memories")
        vector = backend.read("filler-1")["embedding"]
        assert collection.query([vector], n_results=1)["ids"] == [["filler-1"]]
        backend.forget("filler-1")
        assert collection.query([vector], n_results=1)["ids"] != [["filler-1"]]
        monkeypatch.setattr(purge, "_CLOSING_SECONDS", 0)
        with pytest.raises(BackendError, match="this process"):
            backend.purge()
        monkeypatch.undo()
    backend.purge()
    assert store.count_left(forgotten) == 0


def test_it_will_not_purge_under_another_process(backend, store, monkeypatch):
    """The test above shows that Chroma's client keeps the database open, as this process does."""
    code = "import sqlite3, sys; database = sqlite3.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code, store.handles / layout.DATABASE], **pipes) as child:
        child.stdout.readline()
        with pytest.raises(BackendError, match=f"process {child.pid}"):
            backend.purge()
        if sys.platform == "linux":
            monkeypatch.setattr("psutil.process_iter", list)  # As if it ran in another container.
            with pytest.raises(BackendError, match="another user or container"):
                backend.purge()


def test_a_write_during_the_purge_is_kept_or_refused(backend, store, monkeypatch):
    verify = purge._verify_copy

    def interfere(*folders):
        code = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"
        other = subprocess.run([sys.executable, "-c", code, store.handles / layout.DATABASE], capture_output=True)
        assert b"locked" in other.stderr
        with client(store.handles) as late:
            late.get_collection("memories").add(["late"], [[1.0] * SIZE])
        verify(*folders)

    monkeypatch.setattr(purge, "_verify_copy", interfere)
    with pytest.raises(BackendError, match="meanwhile"):
        backend.purge()
    assert backend.read("late")


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM embeddings WHERE embedding_id = 'filler-39'",
        "UPDATE embedding_metadata SET string_value = 'other' WHERE id = 5",
        "UPDATE collections SET config_json_str = '{ }'",
        None,
    ],
)
def test_a_faulty_copy_replaces_nothing(backend, store, monkeypatch, damage):
    build = purge._build_copy

    def faulty(source, draft):
        build(source, draft)
        if damage:
            with closing(sqlite3.connect(draft / layout.DATABASE)) as database, database:
                database.execute(damage)
        else:
            layout.zero_unused(next(layout.indexes(draft)), normalised=False)  # Every vector loses its length.

    monkeypatch.setattr(purge, "_build_copy", faulty)
    before, files = contents(store.handles), set(store.handles.rglob("*"))
    with pytest.raises(BackendError, match="differ"):
        backend.purge()
    assert set(store.handles.rglob("*")) == files
    assert_same(before, contents(store.handles))


KILLED = """
import chromadb, os, signal, sys
from unghost import disk
from unghost.backends.chroma import purge
from unghost.backends.urls import connect
def purge_until_killed(url, module, name, calls):
    real = getattr(module, name)
    def step(*arguments, **options):
        real(*arguments, **options)
        calls.pop()
        if not calls:
            os.kill(os.getpid(), signal.SIGKILL)
    setattr(module, name, step)
    connect(url).purge()
for url, (module, name, calls) in zip(sys.argv[1:], [(purge, "_fill", 1), (disk, "publish", 1), (disk, "publish", 2)]):
    if not os.fork():
        purge_until_killed(url, module, name, [None] * calls)
        os._exit(0)
    print(os.waitstatus_to_exitcode(os.wait()[1]))
"""


def test_a_killed_purge_leaves_a_whole_store(backend, store, forgotten, tmp_path):
    backend.close()
    steps = ["while copying", "between the renames", "before the old index goes"]
    folders = [shutil.copytree(store.handles, tmp_path / step) for step in steps]
    urls = [f"chroma://{folder}?collection=memories" for folder in folders]
    before = contents(store.handles)
    killed = subprocess.run([sys.executable, "-c", KILLED, *urls], capture_output=True, text=True)
    assert killed.stdout.split() == [str(-signal.SIGKILL)] * len(steps)
    for folder, url in zip(folders, urls, strict=True):
        assert_same(before, contents(folder))  # Chroma's own client, with no repair.
        with closing(connect(url)) as again:
            assert again.files() == [folder]
            again.purge()
        assert chroma.count_left(folder, forgotten) == 0
        assert len(list(folder.iterdir())) == 2
        assert_same(before, contents(folder))


def test_a_database_that_somebody_set_to_wal_mode(backend, store, forgotten):
    with closing(sqlite3.connect(store.handles / layout.DATABASE, timeout=10)) as database:
        assert database.execute("PRAGMA journal_mode = WAL").fetchone() == ("wal",)
    backend.write("late", backend.canary("written to the log"))
    backend.purge()
    assert backend.read("late")["document"] == "written to the log"
    assert store.count_left(forgotten) == 0


@pytest.mark.parametrize("number", [1234567890123456789, 2**63 - 1, -(2**63) + 1])
def test_a_subject_may_be_any_integer_that_chroma_holds(backend, number):
    for key, user in {"one": number, "list": [number], "neighbour": number - 1}.items():
        backend.write(key, backend.canary(key) | {"metadata": {"user": user}})
    assert sorted(backend.keys_of(str(number))) == [((), "list"), ((), "one")]
    assert backend.keys_of(str(2**63)) == []


def test_a_subject_that_the_application_deleted_is_still_erased(backend, store, tmp_path):
    value = backend.canary(SECRET) | {"metadata": {"user": ["alice"]}}
    bystander = backend.canary("Bob keeps bees") | {"metadata": {"user": "bob"}}
    backend.write("deleted", value)
    backend.write("passed-on", backend.canary("A first draft") | {"metadata": {"user": "alice"}})
    backend.write("passed-on", bystander)
    backend.native_forget("deleted", ())
    with unghost.Guard(backend, home=tmp_path / "home", backups=[]) as guard:
        receipt = guard.forget_subject("alice", purge=True)
        assert (receipt.status, receipt.count, store.count_left([(SECRET, value)])) == ("erased", 1, 0)
        assert guard.forget_subject("alice").status == "absent"
    assert backend.read("passed-on")["document"] == bystander["document"]


def test_a_subject_field_that_no_record_ever_had_is_refused(backend, store):
    backend.write("k", backend.canary(SECRET) | {"metadata": {"user_id": ["alice"]}})
    with pytest.raises(InvalidInput, match="spelling"):
        backend.keys_of("alice")
    backend.forget("k")
    backend.write("other", backend.canary("Other") | {"metadata": {"topic": "bees"}})
    backend.purge()
    with closing(connect(store.url + "_id")) as right:
        assert right.keys_of("alice") == []
