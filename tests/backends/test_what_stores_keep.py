"""One person's forget on mem0, Chroma, LanceDB and SqliteStore, each filled and then read by its own client."""

import shutil
import sqlite3
from contextlib import closing, contextmanager
from functools import partial

import numpy as np
import pytest

import unghost
from unghost.backends.lancedb import purge

from support.stores import chroma, lancedb, langgraph_sqlite, mem0

SECRET, KEPT = "Was treated for an ulcer in the spring", "Keeps bees on the roof of the garage"

pytestmark = pytest.mark.filterwarnings("ignore:Payload indexes have no effect", "ignore:legacy embedding function")


def vector(text):
    return mem0.embed(text, 16)


class App:
    """An application with one record for each user and key. `forget` is how it names a person to the guard."""

    forget = staticmethod(lambda guard, user, **options: guard.forget_subject(user, **options))

    def __init__(self, store, folder):
        self.store, self.folder = store, folder

    @contextmanager
    def guard(self, *backups):
        with (
            closing(unghost.connect(self.store.url)) as backend,
            unghost.Guard(backend, home=self.folder.parent / "home", backups=list(backups)) as guard,
        ):
            yield guard

    def back_up(self):
        return shutil.copytree(self.folder, self.folder.parent / "backup")

    def in_files(self, text):
        return any(text.encode() in path.read_bytes() for path in self.folder.rglob("*") if path.is_file())


class Mem0App(App):
    def __init__(self, store, folder):
        super().__init__(store, folder / "data")
        self.ids = {}

    def put(self, *records):
        with self.store.handles.app() as app:
            for user, key, text in records:
                if (user, key) in self.ids:
                    app.update(self.ids[user, key], text)
                else:
                    self.ids[user, key] = app.add(text, user_id=user, infer=False)["results"][0]["id"]

    def delete(self, user, key):
        with self.store.handles.app() as app:
            app.delete(self.ids[user, key])

    def texts(self):
        with self.store.handles.app() as app:
            return {row["new_memory"] for key in self.ids.values() for row in app.history(key)}


class ChromaApp(App):
    def __init__(self, store, folder):
        super().__init__(store, store.handles)

    @contextmanager
    def collection(self):
        with chroma.client(self.folder) as client:
            yield client.get_collection("memories")

    def put(self, *records):
        with self.collection() as collection:
            for user, key, text in records:
                collection.upsert([f"users/{user}/{key}"], [vector(text)], [{"user": user}], [text])

    def delete(self, user, key):
        with self.collection() as collection:
            collection.delete([f"users/{user}/{key}"])

    def trim_log(self):
        with self.collection() as collection:
            collection.modify(configuration={"hnsw": {"sync_threshold": 2}})
        with self.collection() as collection:
            collection.add(["later-1", "later-2", "later-3"], np.eye(3, chroma.SIZE))
        with closing(sqlite3.connect(self.folder / "chroma.sqlite3")) as database:
            assert database.execute("SELECT id FROM embeddings_queue WHERE id LIKE 'users%'").fetchall() == []

    def texts(self):
        with self.collection() as collection:
            return set(collection.get()["documents"])

    def in_files(self, text):
        return chroma.count_left(self.folder, [(text, {"embedding": vector(text)})]) > 0


class LanceApp(App):
    def __init__(self, store, folder):
        super().__init__(store, store.handles)

    @property
    def table(self):
        return pytest.importorskip("lancedb").connect(self.folder).open_table("memories")

    @staticmethod
    def rows(*records):
        return [{"id": f"users/{u}/{key}", "user": u, "text": text, "vector": vector(text)} for u, key, text in records]

    def put(self, *records):
        merge = self.table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
        merge.execute(self.rows(*records))

    def delete(self, user, key):
        self.table.delete(f"id = 'users/{user}/{key}'")

    def texts(self):
        return set(self.table.to_arrow()["text"].to_pylist())

    def in_files(self, text):
        return lancedb.count_left(self.folder, [(text, {"vector": vector(text)})]) > 0


class SqliteApp(App):
    forget = staticmethod(lambda guard, user, **options: guard.forget_namespace(("users", user), **options))

    def put(self, *records):
        for user, key, text in records:
            self.store.handles.put(("users", user), key, {"text": text})

    def delete(self, user, key):
        self.store.handles.delete(("users", user), key)
        self.store.handles.conn.execute(
            "DELETE FROM store_vectors WHERE prefix = ? AND key = ?", (f"users.{user}", key)
        )

    def texts(self):
        return {item.value["text"] for item in self.store.handles.search(("users",))}

    def back_up(self):
        (backup := self.folder.parent / "backup").mkdir()
        with closing(sqlite3.connect(backup / "store.db")) as copy:
            self.store.handles.conn.backup(copy)
        return backup

    def in_files(self, text):
        return langgraph_sqlite.is_left(langgraph_sqlite.stored_bytes(self.folder / "store.db"), text)


APPS = {
    "mem0": (mem0.start, Mem0App),
    "chroma": (partial(chroma.start, count=3), ChromaApp),
    "lancedb": (partial(lancedb.start, filled=False), LanceApp),
    "sqlite": (langgraph_sqlite.start, SqliteApp),
}


@pytest.fixture
def app(request, tmp_path, monkeypatch):
    monkeypatch.setattr(purge, "GRACE_SECONDS", 0)
    start, kind = APPS[request.param]
    with start(tmp_path / "store") as store:
        yield kind(store, tmp_path / "store")


def on(*stores):
    return pytest.mark.parametrize("app", stores or APPS, indirect=True)


def by_name(guard, how, user="rachel", **options):
    if how == "key":
        return guard.forget("health", namespace=("users", user), **options)
    return (
        guard.forget_subject(user, **options)
        if how == "subject"
        else guard.forget_namespace(("users", user), **options)
    )


def codes(receipt):
    return {signal.code for signal in receipt.signals}


def statuses(receipts):
    return [receipt.status for receipt in receipts]


@on()
def test_a_backup_with_an_earlier_version_is_a_ghost_until_it_goes(app):
    app.put(("rachel", "health", SECRET), ("bob", "hobby", KEPT))
    backup = app.back_up()
    app.put(("rachel", "health", "Is well again, and runs every morning"))
    with app.guard() as guard:
        guard.forget("never-stored", purge=True)  # Or the store's own history would tell what the earlier text was.
    with app.guard(backup) as guard:
        receipt = app.forget(guard, "rachel", purge=True)
        assert receipt.status == "ghost"
        assert codes(receipt) == {"backup-retained"}
        shutil.rmtree(backup)
        backup.mkdir()
        assert statuses(guard.sweep()) == ["erased"]
    assert KEPT in app.texts()


@on()
def test_values_that_others_have_too_are_erased(app):
    app.put(*((user, key, text) for user in ("rachel", "bob") for key, text in [("lang", "en"), ("bye", "Thank you!")]))
    with app.guard() as guard:
        receipt = app.forget(guard, "rachel", purge=True)
    assert (receipt.status, receipt.count) == ("erased", 2)
    assert receipt.cautions == ()
    assert app.texts() >= {"en", "Thank you!"}
    assert not app.in_files("rachel")


@pytest.mark.parametrize(
    ("app", "how"),
    [
        ("chroma", "namespace"),
        ("chroma", "subject"),
        ("lancedb", "namespace"),
        ("lancedb", "subject"),
        ("sqlite", "namespace"),
    ],
    indirect=["app"],
)
def test_what_the_application_deleted_is_a_ghost_until_a_purge_and_while_a_backup_has_it(app, how):
    app.put(("rachel", "health", SECRET), ("bob", "hobby", KEPT))
    backup = app.back_up()
    app.delete("rachel", "health")
    with app.guard(backup) as guard:
        assert "residue" in codes(by_name(guard, how))
        assert app.in_files(SECRET)
        [receipt] = guard.purge()
        assert codes(receipt) == {"backup-retained"}
        assert not app.in_files(SECRET)
        shutil.rmtree(backup)
        backup.mkdir()
        assert statuses(guard.sweep()) == ["erased"]
    assert KEPT in app.texts()


@on("chroma")
def test_a_record_that_chromas_log_no_longer_names_is_not_absent_until_a_purge(app):
    app.put(("bob", "hobby", KEPT))
    app.trim_log()
    with app.guard() as guard:
        assert guard.forget_subject("nobody").status == "absent"
    app.put(("rachel", "health", SECRET))
    app.delete("rachel", "health")
    app.trim_log()
    assert app.in_files(SECRET)
    with app.guard() as guard:
        assert not any(by_name(guard, how).status.complete for how in ("key", "namespace", "subject"))
        assert guard.forget_subject("nobody").status == "unverified"  # It could have been theirs.
        guard.purge()
        assert guard.cases() == []
        assert guard.forget_subject("nobody").status == "absent"
    assert not app.in_files(SECRET)
    assert KEPT in app.texts()


@on("chroma", "lancedb")
def test_a_record_whose_key_passed_to_somebody_else_is_not_absent_until_a_purge(app):
    app.put(("7", "health", SECRET))
    with app.guard() as guard:
        theirs = guard.read("users/7/health")
        text, whose = ("document", {"metadata": {"user": "8"}}) if "document" in theirs else ("text", {"user": "8"})
        vectors = {field: vector(KEPT) for field in ("embedding", "vector") if field in theirs}
        guard.write("users/7/health", {text: KEPT, **whose, **vectors})
        assert guard.forget_subject("7").status == "unverified"
        guard.purge()
        assert guard.cases() == []
    assert not app.in_files(SECRET)
    assert KEPT in app.texts()


@on("lancedb")
@pytest.mark.parametrize("how", ["key", "namespace", "subject"])
@pytest.mark.parametrize("pin", ["branch", "tag"])
def test_a_row_that_only_a_branch_or_a_tag_has_is_a_ghost_until_that_goes(app, how, pin):
    app.put(("bob", "hobby", KEPT))
    if pin == "branch":
        app.table.branches.create("try/one").add(app.rows(("rachel", "health", SECRET)))
    else:
        app.put(("rachel", "health", SECRET))
        app.table.tags.create("one", app.table.version)
        app.delete("rachel", "health")
    with app.guard() as guard:
        receipt = by_name(guard, how, purge=True)
        assert receipt.status == "ghost"
        assert "tags or branches" in str(receipt.signals)
        assert (pin == "branch") == ("row on a branch" in str(receipt.signals))
        app.table.branches.delete("try/one") if pin == "branch" else app.table.tags.delete("one")
        assert statuses(guard.purge()) == ["erased"]
    assert not app.in_files(SECRET)
    assert KEPT in app.texts()


@on("lancedb")
def test_a_deleted_row_from_before_its_column_was_renamed_is_not_absent_until_a_purge(app):
    app.table.alter_columns({"path": "user", "rename": "owner"})
    app.table.add([{"id": "k", "owner": "7", "text": SECRET}, {"id": "b", "owner": "8", "text": KEPT}])
    app.table.delete("id = 'k'")
    app.table.alter_columns({"path": "owner", "rename": "user"})
    with app.guard() as guard:
        assert guard.forget_subject("7").status == "unverified"
        guard.purge()
        assert guard.cases() == []
    assert not app.in_files(SECRET)
    assert KEPT in app.texts()


@on("lancedb")
def test_a_forget_that_is_repeated_while_its_case_is_open_counts_once(app):
    app.put(("rachel", "health", SECRET), ("bob", "hobby", KEPT))
    with app.guard() as guard:
        assert [guard.forget_subject("rachel").count for _ in range(2)] == [1, 1]
        assert len(guard.cases()) == 1
        assert [(receipt.status, receipt.count) for receipt in guard.purge()] == [("erased", 1)]


@on("lancedb")
def test_a_name_with_a_slash_in_a_label_is_found_in_a_backup(app):
    with app.guard() as guard, closing(unghost.connect(app.store.url)) as backend:
        guard.write("health", backend.canary(SECRET), namespace=("users", "eu/rachel"))
    backup = app.back_up()
    with app.guard() as guard:
        guard.forget("health", namespace=("users", "eu/rachel"), purge=True)
    with app.guard(backup) as guard:
        assert [by_name(guard, how, "eu/rachel").status for how in ("key", "namespace")] == ["ghost", "ghost"]


@on("mem0", "chroma", "lancedb")
def test_a_store_that_was_moved_keeps_its_open_case(app):
    app.put(("rachel", "health", SECRET))
    with app.guard() as guard:
        assert not guard.forget_subject("rachel").status.complete
    old, app.folder = str(app.folder), app.folder.rename(app.folder.with_name("moved"))
    app.store.url = app.store.url.replace(old, str(app.folder))
    for configuration in app.folder.parent.glob("mem0.json"):
        configuration.write_text(configuration.read_text().replace(old, str(app.folder)))
    with app.guard() as guard:
        assert statuses(guard.purge()) == ["erased"]
