import os
import signal
import subprocess
import sys
import time

import pytest

import unghost
from unghost.backends.lancedb import purge
from unghost.backends.urls import connect
from unghost.errors import BackendError, InvalidInput
from unghost.scan.scanner import scan

from support.stores import lancedb as stores
from support.stores.lancedb import SIZE, fillers, schema

lancedb = pytest.importorskip("lancedb")
lance = pytest.importorskip("lance")
pa = pytest.importorskip("pyarrow")

SECRET = 'Alice\'s "diagnosis" is Ménière, since 2019'


@pytest.fixture(autouse=True)
def no_grace(monkeypatch):
    monkeypatch.setattr(purge, "GRACE_SECONDS", 0)


@pytest.fixture
def store(tmp_path):
    with stores.start(tmp_path) as started:
        yield started


@pytest.fixture
def path(store):
    return store.handles / "memories.lance"


@pytest.fixture
def backend(store):
    return connect(store.url)


@pytest.fixture
def forgotten(backend):
    value = backend.canary(SECRET)
    backend.write("secret-key", value)
    backend.forget("secret-key")
    return [(SECRET, value)]


def make(folder, rows, options="key=id", **how):
    lance.write_dataset(rows, folder / "t.lance", **how)
    return connect(f"lancedb://{folder}?table=t&{options}")


def settings(path):
    dataset = lance.dataset(path)
    described = {index.name: (index.index_type, index.fields, index.details) for index in dataset.describe_indices()}
    for _, _, details in described.values():
        details.pop("runtime_hints", None)
    return dataset.schema, dataset.schema.metadata, dataset.has_stable_row_ids, described


def test_a_write_replaces_the_row(backend, path):
    for value in (backend.canary(SECRET) | {"user": "al"}, {"text": ""}, {}):
        backend.write("k", value)
        assert backend.read("k") == value
    lance.dataset(path).insert(pa.Table.from_pylist([{"id": "k", "text": "twin"}], schema()))
    assert backend.read("k") == [{}, {"text": "twin"}]
    assert set(backend.traces("k", ()).texts) == {SECRET, "al", "", "twin"}
    assert backend.remains("k", ()) == ["row"]
    backend.forget("k")
    assert (backend.read("k"), backend.remains("k", ()), len(backend.keys(()))) == (None, [], 200)


def test_many_reads_of_one_version_never_hide_the_next(backend, store, path):
    def texts():
        return [(backend.read(f"filler-{number}") or {}).get("text") for number in range(20, 0, -1)]

    assert texts() == [f"Filler number {number}" for number in range(20, 0, -1)]
    other = connect(store.url)
    other.forget("filler-2")
    other.write("filler-1", {"text": "changed"})
    assert texts()[-3:] == ["Filler number 3", None, "changed"]
    other.forget_many(other.keys(()))
    assert texts() == [None] * 20


def test_bad_values_and_urls_change_nothing(backend, store, path):
    version = lance.dataset(path).version
    for value in (SECRET, {"id": "other"}, {"nope": 1}, {"vector": [1.0]}, {"vector": SECRET}, {"text": 3}):
        with pytest.raises(InvalidInput) as raised:
            backend.write("k", value)
        assert raised.value.__context__ is None
    for options in ("table=memories", "table=other&key=id", "table=../lancedb/memories&key=id"):
        with pytest.raises(InvalidInput):
            connect(f"lancedb://{store.handles}?{options}")
    for options in ("key=vector", "key=nope", "key=id&subject=a.b", "key=id&subject=vector"):
        with pytest.raises(InvalidInput):
            connect(f"lancedb://{store.handles}?table=memories&{options}")
    assert lance.dataset(path).version == version


def test_names_are_text(tmp_path):
    keys = ["a'b", "a''b", "a\\", "a\\'b", "' OR '1'='1", "a%", "a_", "ab", "AB", "a\0b", 'a"b']
    (folder := tmp_path / "odd %41 #").mkdir()
    backend = make(folder, pa.table({"My Key": keys, "text": keys}), "key=My Key")
    backend.write("ab", {"text": "ab"})
    for number, key in enumerate(keys):
        assert backend.read(key) == {"text": key}
        backend.forget(key)
        assert backend.traces(key, ()).texts == [key]
        assert {name for _, name in backend.keys(())} == set(keys[number + 1 :])
    backend.purge()
    assert scan(backend.files(), ["'1'='1", 'a"b']).clean


def test_namespaces_and_subjects_match_exactly(backend, store):
    for namespace, user in {("acme",): "al", ("acme", "x"): "al", ("acme-corp",): "alice", ("%",): "%"}.items():
        backend.write("k", {"user": user}, namespace=namespace)
    assert backend.keys(("acme",)) == backend.keys_of("al") == [(("acme",), "k"), (("acme", "x"), "k")]
    assert backend.keys(("%",)) == backend.keys_of("%") == [(("%",), "k")]
    with pytest.raises(InvalidInput):
        connect(store.url.replace("&subject=user", "")).keys_of("al")


def test_integer_keys_and_nested_subjects(tmp_path):
    about = [{"Users": [7, 8]}, {"Users": [77]}, None, {"Users": [9]}]
    backend = make(tmp_path, pa.table({"id": [0, -1, 2, None], "about": about}), "key=id&subject=about.Users")
    assert (backend.keys_of("7"), backend.keys_of("al")) == ([((), "0")], [])
    with pytest.raises(BackendError, match="no key"):
        backend.keys_of("9")
    backend.forget_many([((), "-1"), ((), "02"), ((), "9" * 20), (("a",), "2")])
    assert backend.keys(()) == [((), "0"), ((), "2")]
    with pytest.raises(InvalidInput):
        backend.write("x", {})


def test_a_canary_fills_required_columns(tmp_path):
    kinds = [pa.int8(), pa.bool_(), pa.timestamp("ms"), pa.list_(pa.string()), pa.struct([("a", pa.string())])]
    kinds += [pa.list_(pa.float16(), 8), pa.binary(), pa.string()]
    fields = [("id", pa.string()), *(pa.field(f"c{n}", kind, nullable=False) for n, kind in enumerate(kinds))]
    backend = make(tmp_path, pa.schema(fields).empty_table())
    backend.write("k", backend.canary(SECRET))
    assert backend.read("k")["c7"] == SECRET
    assert backend.traces("k", ()).vectors == [tuple(backend.canary(SECRET)["c5"])]


def test_thousands_are_forgotten_in_a_few_commits(tmp_path):
    backend = make(tmp_path, pa.table({"id": [f"u/{number}" for number in range(6000)] + ["other"]}))
    backend.forget_many(backend.keys(("u",)))
    assert backend.keys(()) == [((), "other")]
    assert lance.dataset(tmp_path / "t.lance").version == 3


def test_the_scan_sees_every_version_until_the_purge(backend, store, path):
    canaries = [(text, backend.canary(text)) for text in ("an earlier version", SECRET)]
    before, rows = settings(path), lance.dataset(path).to_table()
    for _, value in canaries:
        backend.write("secret-key", value)
        lance.dataset(path).optimize.optimize_indices()
    backend.native_forget("secret-key", ())
    traces = backend.traces("secret-key", ())
    needles = [*traces.texts, *traces.vectors, "secret-key"]
    assert store.count_left(canaries) == 2
    assert {hit.needle for hit in scan(backend.files(), needles).hits} == set(range(5))
    backend.purge()
    backend.forget("secret-key")
    assert store.count_left(canaries) == 0
    assert scan(backend.files(), needles).clean
    assert (settings(path), lance.dataset(path).to_table()) == (before, rows)
    assert sum("Filler number 7" in traces.texts for traces in backend.live_traces()) == 1
    table = lancedb.connect(store.handles).open_table("memories")
    assert table.search("199", query_type="fts").to_list()[0]["id"] == "filler-199"
    assert table.search(fillers(8)[7]["vector"]).limit(1).to_list()[0]["id"] == "filler-7"
    assert all(table.index_stats(index.name).num_unindexed_rows == 0 for index in table.list_indices())


@pytest.mark.parametrize("stable", [False, True], ids=["row addresses", "stable row ids"])
@pytest.mark.parametrize("survivors", [0, 3, 299])
def test_indexes_keep_their_settings_and_lose_the_rows(tmp_path, survivors, stable):
    rows = [row | {"tags": [row["text"]], "inner": {"word": row["id"]}} for row in fillers(300)]
    table = pa.Table.from_pylist(rows)
    vectors = table["vector"].cast(pa.list_(pa.float32(), SIZE))
    table = table.set_column(2, "vector", vectors).append_column("v2", vectors)
    backend = make(tmp_path, table, enable_stable_row_ids=stable)
    dataset = lance.dataset(path := tmp_path / "t.lance")
    for kind in ("BTREE", "BITMAP", "NGRAM", "ZONEMAP"):
        dataset.create_scalar_index("text", kind, name=kind)
    dataset.create_scalar_index("tags", "LABEL_LIST")
    dataset.create_scalar_index("inner.word", "INVERTED", name="words", base_tokenizer="raw", stem=False)
    dataset.create_index("vector", "IVF_PQ", metric="cosine", target_partition_size=500, num_sub_vectors=2)
    dataset.create_index("v2", "IVF_HNSW_SQ", target_partition_size=500, m=7)
    before = settings(path)
    backend.forget_many(backend.keys(())[survivors:])
    backend.purge()
    assert settings(path) == before
    assert scan([path], ["Filler number 299", "filler-299"]).clean
    words = sum(lance.file.LanceFileReader(str(file)).num_rows() for file in path.glob("_indices/*/*invert.lance"))
    assert words == survivors  # A scan cannot see these.
    backend.write("new", {"vector": rows[0]["vector"]})
    nearest = {"column": "vector", "q": rows[0]["vector"], "k": 2, "refine_factor": 50}
    assert "new" in lance.dataset(path).to_table(["id"], nearest=nearest)["id"].to_pylist()


def test_dropped_columns_and_blobs(tmp_path):
    blobs = lance.blob_array([b"keep" * 50_000, SECRET.encode() * 5000])
    backend = make(tmp_path, pa.table({"id": ["a", "b"], "blob": blobs, "old": ["a dropped column", ""]}))
    lance.dataset(tmp_path / "t.lance").drop_columns(["old"])
    assert SECRET * 5000 in backend.traces("b", ()).texts
    backend.forget("b")
    connect(f"lancedb://{tmp_path}?table=t&key=id&abandoned_after=0s").purge()
    assert scan(backend.files(), [SECRET, "a dropped column"]).clean
    assert backend.read("a") == {"blob": b"keep" * 50_000}


@pytest.mark.parametrize("pin", ["tag", "branch"])
def test_it_will_not_purge_a_pinned_table(backend, store, path, forgotten, pin):
    dataset = lance.dataset(path)
    dataset.tags.create("pin", dataset.version - 1) if pin == "tag" else dataset.create_branch("pin")
    with pytest.raises(BackendError, match="tags or branches"):
        backend.purge()
    assert lance.dataset(path).version == dataset.version
    (dataset.tags if pin == "tag" else dataset.branches).delete("pin")
    backend.purge()
    assert store.count_left(forgotten) == 0


def test_a_shallow_clone_is_neither_scanned_nor_purged(path, tmp_path):
    dataset = lance.dataset(path)
    dataset.shallow_clone(str(tmp_path / "clone.lance"), dataset.version)
    clone = connect(f"lancedb://{tmp_path}?table=clone&key=id")
    assert clone.files() is None
    with pytest.raises(BackendError, match="outside"):
        clone.purge()


def test_a_table_is_not_purged_under_its_shallow_clone(backend, store):
    database = lancedb.connect(store.handles)
    lance.dataset(store.handles / "memories.lance").shallow_clone(str(store.handles / "clone.lance"), 2)
    (store.handles / "no table.lance").mkdir()
    with pytest.raises(BackendError, match="shallow clone of this one"):
        backend.purge()
    assert len(database.open_table("clone").to_arrow()) == 200
    database.drop_table("clone")
    backend.purge()


def test_a_subject_is_refused_whose_key_somebody_else_has_too(tmp_path):
    backend = make(tmp_path, pa.table({"id": ["tz", "tz"], "of": ["alice", "bob"]}), "key=id&subject=of")
    with unghost.Guard(backend, home=tmp_path / "home") as guard, pytest.raises(BackendError, match="same key"):
        guard.forget_subject("alice")
    assert backend.read("tz") == [{"of": "alice"}, {"of": "bob"}]


def test_an_index_that_was_not_rebuilt_fails_the_purge(backend, monkeypatch):
    monkeypatch.setattr(purge, "_rebuild_indexes", lambda *_: None)
    with pytest.raises(BackendError, match="files from before"):
        backend.purge()


def test_a_write_that_began_before_the_purge_commits_after_it(backend, store, path):
    stale, slow = lancedb.connect(store.handles).open_table("memories"), lance.dataset(path)

    def batches():
        yield from pa.Table.from_pylist(fillers(2, "slow"), schema()).to_batches()
        while not set(path.glob("data/*.lance")) - before:  # Until the first of its files is whole.
            time.sleep(0.01)
        backend.purge()

    before = set(path.glob("data/*.lance"))
    slow.insert(pa.RecordBatchReader.from_batches(schema(), batches()), max_rows_per_file=1)
    assert backend.read("slow-0")
    assert backend.read("slow-1")
    stale.add(fillers(1, "stale"))
    assert backend.read("stale-0")


def test_an_update_that_began_before_the_forget_cannot_bring_the_row_back(backend, path):
    dataset, row = lance.dataset(path), pa.Table.from_pylist(fillers(1), schema())
    transaction, _ = dataset.merge_insert("id").when_matched_update_all().execute_uncommitted(row)
    backend.forget("filler-0")
    backend.purge()
    with pytest.raises(Exception, match="conflict"):
        lance.LanceDataset.commit(dataset, transaction)
    assert backend.read("filler-0") is None


def test_abandoned_files_are_found_until_they_are_old_enough_to_go(backend, path):
    [fragment] = lance.fragment.write_fragments(pa.Table.from_pylist([{"id": "k", "text": SECRET}], schema()), path)
    (path / "data" / ".tmpAb12Cd").write_text(SECRET)
    (path / "_transactions" / "9-failed.txn").write_text(SECRET)
    backend.purge()
    stray = path / "data" / fragment.files[0].path
    assert {hit.path for hit in scan(backend.files(), [SECRET]).hits} == {str(stray)}
    os.utime(stray, (time.time() - 7200,) * 2)
    backend.purge()
    assert scan(backend.files(), [SECRET]).clean


def test_an_abandoned_index_fails_the_purge(backend, store, path):
    lance.dataset(path).create_index_uncommitted("text", "INVERTED", name="unfinished", fragment_ids=[0])
    with pytest.raises(BackendError, match="abandoned"):
        backend.purge()
    connect(f"{store.url}&abandoned_after=0s").purge()
    assert len({file.parent for file in path.glob("_indices/*/*")}) == 3


WRITER = """
import lancedb, select, sys
table, count = lancedb.connect(sys.argv[1]).open_table("memories"), 0
print(flush=True)
while not select.select([sys.stdin], [], [], 0.03)[0]:
    table.add([{"id": f"live-{count}", "text": "added"}])
    if count % 5 == 0:
        table.update(f"id = 'filler-{count // 5}'", {"user": "updated"})
    count += 1
print(count)
"""


def purge_as_advised(backend):
    """A commit that races the rewrite can keep an old file in use. The purge then refuses, and says to run it again."""
    for _ in range(3):
        try:
            return backend.purge()
        except unghost.BackendError as refusal:
            if "still uses files from before" not in str(refusal):
                raise
    return backend.purge()


def test_nothing_that_another_process_commits_meanwhile_is_lost(backend, store, path, forgotten, monkeypatch):
    monkeypatch.undo()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", WRITER, store.handles], **pipes) as writer:
        writer.stdout.readline()
        purge_as_advised(backend)
        purge_as_advised(backend)
        count = int(writer.communicate(b"stop")[0])
    expected = [f"live-{number}" for number in range(count)] + [row["id"] for row in fillers(200)]
    assert count > 0
    assert sorted(lance.dataset(path).to_table()["id"].to_pylist()) == sorted(expected)
    assert len(backend.keys_of("updated")) == (count + 4) // 5
    assert scan(backend.files(), [SECRET]).clean


KILLED = """
import os, signal, sys
from unghost.backends.lancedb import purge
from unghost.backends.urls import connect
setattr(purge, sys.argv[2], lambda *_: os.kill(os.getpid(), signal.SIGKILL))
connect(sys.argv[1]).purge()
"""


@pytest.mark.parametrize("step", ["_rebuild_indexes", "_files"])
def test_a_killed_purge_leaves_a_whole_table(backend, store, path, forgotten, step):
    before = settings(path), lance.dataset(path).to_table()
    assert subprocess.run([sys.executable, "-c", KILLED, store.url, step]).returncode == -signal.SIGKILL
    assert (settings(path), lance.dataset(path).to_table()) == before
    backend.purge()
    assert (settings(path), lance.dataset(path).to_table()) == before
    assert store.count_left(forgotten) == 0


def two_people(**columns):
    return pa.table({"id": ["a", "b"], "text": [SECRET, "Bob keeps bees"], **columns})


@pytest.mark.parametrize(
    ("subject", "column"),
    [("of", ["alice", "bob"]), ("of", [["alice"], None]), ("of.user", [{"user": "alice"}, {"user": "bob"}])],
)
def test_a_subject_that_the_application_deleted_is_still_erased(tmp_path, subject, column):
    table = two_people(of=column)
    backend = make(tmp_path, table, f"key=id&subject={subject}")
    backend.write("passed-on", {"of": column[0]})
    backend.write("passed-on", {"of": column[1], "text": "Now Bob's"})
    lance.dataset(tmp_path / "t.lance").delete("id = 'a'")
    with unghost.Guard(backend, home=tmp_path / "home", backups=[]) as guard:
        receipt = guard.forget_subject("alice", purge=True)
        assert (receipt.status, receipt.count) == ("erased", 1)
        assert guard.forget_subject("alice").status == "absent"
    assert sorted(backend.keys(())) == [((), "b"), ((), "passed-on")]
    assert not scan([tmp_path / "t.lance"], [SECRET]).hits


@pytest.mark.parametrize("nested", [False, True])
def test_a_blob_outside_the_table_is_not_erased_until_its_file_is_gone(tmp_path, nested):
    files = [tmp_path / "alice's scan.txt", tmp_path / "bob.txt"]
    for file in files:
        file.write_text(f"The contents of {file.name}")
    blobs = lance.blob_array([file.as_uri() for file in files])
    table = two_people(blob=pa.StructArray.from_arrays([blobs], ["inner"]) if nested else blobs)
    backend = make(tmp_path, table, data_storage_version="2.2", allow_external_blob_outside_bases=True)
    with unghost.Guard(backend, home=tmp_path / "home", backups=[]) as guard:
        assert guard.forget("a", purge=True).status == "ghost"
        with pytest.raises(BackendError, match="outside the table"):
            guard.purge()
        files[0].unlink()
        assert [receipt.status for receipt in guard.purge()] == ["erased"]
    assert "contents of bob.txt" in str(backend.read("b"))


@pytest.mark.parametrize(
    "column",
    [
        pa.array([1, 1700000000123456789], pa.timestamp("ns", "UTC")),
        pa.array([{"at": [1]}, {"at": [2]}], pa.struct([("at", pa.list_(pa.timestamp("ns")))])),
        pa.array([10**12, 1], pa.timestamp("s")),
        pa.array(["Alice's own category", "Bob's category"]).dictionary_encode(),
    ],
    ids=["nanoseconds", "nested", "far future", "dictionary"],
)
def test_columns_that_python_cannot_hold_or_lance_copies_whole(tmp_path, column):
    table = two_people(odd=column)
    with unghost.Guard(make(tmp_path, table), home=tmp_path / "home", backups=[]) as guard:
        assert guard.forget("a", purge=True).status == "erased"
    left = lance.dataset(tmp_path / "t.lance").to_table()
    assert (left.schema, len(left)) == (table.schema, 1)
    assert getattr(left["odd"][0], "value", left["odd"][0]) == getattr(column[1], "value", column[1])
