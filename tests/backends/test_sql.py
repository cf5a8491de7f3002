"""The SQL back end on both databases: tables of every shape, foreign keys, checkpoints and sessions."""

import asyncio
import json
import os
import pickle
import random
import struct
import uuid
from contextlib import closing
from pathlib import Path
from types import SimpleNamespace

import pytest

import unghost
from unghost.guard.protocol import Refused

from support.estate import GREETING, chat, postgres_saver, rows, session, sql, sqlite_saver, stores_file
from support.stores import langgraph_postgres, missing


@pytest.fixture(params=["sqlite", "postgresql"])
def database(request, tmp_path):
    """`run` takes SQL, with %s for a value. `connect` gives the back end for a table and a field."""
    if request.param == "sqlite":
        where, path = f"sqlite://{tmp_path}/app.db?", tmp_path / "app.db"
        run = lambda query, *values: sql(path, (query.replace("%s", "?"), values))  # noqa: E731
        saver = lambda: sqlite_saver(path)  # noqa: E731
    else:
        server, schema = request.getfixturevalue("postgres"), f"app_{os.urandom(4).hex()}"
        server.sql(f"CREATE SCHEMA {schema}")
        where = f"{server.dsn}?options=-csearch_path%3D{schema}&"
        saver = lambda: postgres_saver(where[:-1])  # noqa: E731

        def run(query, *values):
            with server.connect(options=f"-csearch_path={schema}") as connection:
                cursor = connection.execute(query, values or None)
                return cursor.fetchall() if cursor.description else None

    def connect(table, field="user_id", more=""):
        opened = unghost.connect(f"sql+{where}table={table}&subject={field}{more}")
        request.addfinalizer(opened.close)
        return opened

    return SimpleNamespace(run=run, connect=connect, where=where, saver=saver, is_sqlite=request.param == "sqlite")


def forget(backend, subject):
    names = backend.keys_of(subject)
    backend.forget_many([*names, ((), subject)])  # As a key too, which must be as exact.
    return len(names)


@pytest.mark.parametrize(
    ("kind", "hers", "others", "misspelt"),
    [
        ("text", "u1041", ["u10410", "U1041", "u1041 ", "xu1041"], ["u104_", "u104%", "u1041' OR '1'='1", "u1041\0"]),
        ("integer", 7, [70, 17], ["007", "7.0", " 7", "+7", "7e0", "seven", "99999999999999999999"]),
        ("uuid", "0f8fad5b-d9cb-469f-a165-70867728950e", [str(uuid.UUID(int=7))], ["0f8fad5bd9cb469fa16570867728950e"]),
        ("varchar(20) COLLATE NOCASE", "ann", ["Ann"], ["ANN"]),
    ],
)
def test_an_id_is_matched_whole_and_exactly(database, kind, hers, others, misspelt):
    database.run(f"CREATE TABLE notes (user_id {kind if database.is_sqlite else kind.partition(' ')[0]}, body text)")
    for owner in (hers, *others, hers, None):
        database.run("INSERT INTO notes VALUES (%s, 'A note')", owner)
    backend = database.connect("notes")
    assert [forget(backend, each) for each in misspelt] == [0] * len(misspelt)
    assert backend.read(str(hers)) == {"notes": [{"user_id": hers, "body": "A note"}] * 2}
    assert (forget(backend, str(hers)), backend.read(str(hers))) == (1, None)
    assert database.run("SELECT count(*) FROM notes") == [(len(others) + 1,)]


def test_a_field_inside_json_and_names_that_need_quotes(database):
    database.run(f'CREATE TABLE "Odd ""one""" ("meta data" {"text" if database.is_sqlite else "jsonb"}, "a;b" text)')
    for meta in ({"user": {"id": "u1"}}, {"user": {"id": 12}}, {"user": {"id": "u12"}}, {"user": "u1"}, {}):
        database.run('INSERT INTO "Odd ""one""" VALUES (%s, \'x\')', json.dumps(meta))
    backend = database.connect("Odd %22one%22", "meta data.user.id")
    assert sorted(backend.subjects()) == [["12"], ["u1"], ["u12"]]
    assert (forget(backend, "u1"), forget(backend, "12"), backend.keys(())) == (1, 1, [((), "u12")])


def test_one_row_is_forgotten_by_its_digest_with_or_without_a_primary_key(database):
    for table, key in (("keyed", "PRIMARY KEY"), ("bare", "")):
        database.run(f"CREATE TABLE {table} (n integer {key}, user_id text)")
        database.run(f"INSERT INTO {table} VALUES (1, 'ann'), (2, 'ann'), (3, 'bob')")
        backend = database.connect(table)
        first, _ = backend.parts(((), "ann"))
        backend.forget_many([first.name, (("bob",), first.name[1])])
        assert database.run(f"SELECT n FROM {table} ORDER BY n") == [(2,), (3,)]


@pytest.fixture
def forum(database):
    database.run("CREATE TABLE users (id text PRIMARY KEY)")
    database.run("CREATE TABLE posts (id integer PRIMARY KEY, user_id text REFERENCES users, body text)")
    database.run(
        "CREATE TABLE files (id integer PRIMARY KEY, post integer REFERENCES posts ON DELETE CASCADE, name text)"
    )
    database.run("CREATE TABLE pages (file integer REFERENCES files ON DELETE CASCADE, words text)")
    database.run("CREATE TABLE replies (post integer REFERENCES posts ON DELETE CASCADE, author text REFERENCES users)")
    database.run("INSERT INTO users VALUES ('ann'), ('bob')")
    database.run("INSERT INTO posts VALUES (1, 'ann', 'Hers'), (2, 'bob', 'His')")
    database.run("INSERT INTO files VALUES (1, 1, 'her scan.pdf'), (2, 2, 'his scan.pdf')")
    database.run("INSERT INTO pages VALUES (1, 'Her diagnosis'), (1, 'Her address'), (2, 'His diagnosis')")
    return database


def test_a_cascade_shows_in_the_dry_run_and_its_rows_are_part_of_the_record(forum, cli, tmp_path):
    stores_file(tmp_path / "stores.toml", forum={"url": f"sql+{forum.where}table=posts", "field": "user_id"})
    shown = cli("forget", "--subject", "ann", "--stores", "stores.toml", "--dry-run").out
    assert "would cascade to 1 row of the table files" in shown
    assert "would cascade to 2 rows of the table pages" in shown
    backend = forum.connect("posts")
    assert "Her diagnosis" in backend.traces("ann", ()).texts
    forget(backend, "ann")
    assert forum.run("SELECT words FROM pages") == [("His diagnosis",)]


def test_a_cascade_to_another_persons_row_is_refused_unless_it_is_allowed(forum):
    forum.run("INSERT INTO replies VALUES (1, 'ann'), (1, 'bob')")
    backend = forum.connect("posts")
    assert backend.read("ann")["replies"] == [{"post": 1, "author": "ann"}]
    with pytest.raises(Refused, match="2 rows of the table replies, 1 of them another person's"):
        forget(backend, "ann")
    assert forum.run("SELECT count(*) FROM pages") == [(3,)]
    forget(forum.connect("posts", more="&cascade=all"), "ann")
    assert forum.run("SELECT count(*) FROM replies") == [(0,)]


@pytest.mark.parametrize(
    ("column", "hers", "his"), [("author_id", "ann", "bob"), ("owner_email", "Ann@example.com", "bob@example.com")]
)
def test_a_column_that_is_named_for_a_person_says_whose_a_cascading_row_is(database, column, hers, his):
    database.run("CREATE TABLE teams (id integer PRIMARY KEY, user_id text, contact text)")
    database.run(f"CREATE TABLE docs (team integer REFERENCES teams ON DELETE CASCADE, {column} text)")
    database.run("INSERT INTO teams VALUES (1, 'ann', 'ann@example.com')")
    database.run("INSERT INTO docs VALUES (1, %s), (1, %s)", hers, his)
    with pytest.raises(Refused, match="2 rows of the table docs, 1 of them another person's"):
        forget(database.connect("teams"), "ann")
    database.run(f"DELETE FROM docs WHERE {column} = %s", his)
    assert forget(database.connect("teams"), "ann") == 1


@pytest.mark.parametrize(("action", "problem"), [("SET NULL", "take the owner off"), ("NO ACTION", "forbids")])
def test_rows_that_are_hers_only_by_a_foreign_key_go_when_their_table_is_named(database, action, problem):
    database.run("CREATE TABLE chats (id integer PRIMARY KEY, user_id text)")
    database.run(f"CREATE TABLE lines (chat integer REFERENCES chats ON DELETE {action}, body text)")
    database.run("INSERT INTO chats VALUES (1, 'ann'), (2, 'bob')")
    database.run("INSERT INTO lines VALUES (1, 'Hers'), (2, 'His')")
    with pytest.raises(Refused, match=f"{problem}.*cascade=lines"):
        forget(database.connect("chats"), "ann")
    backend = database.connect("chats", more="&cascade=lines")
    assert backend.read("ann")["lines"] == [{"chat": 1, "body": "Hers"}]
    forget(backend, "ann")
    assert database.run("SELECT * FROM lines") == [(2, "His")]


def test_a_reply_in_the_same_table_is_another_persons_too(database):
    database.run(
        "CREATE TABLE posts (id integer PRIMARY KEY, user_id text, up integer REFERENCES posts ON DELETE CASCADE)"
    )
    database.run(
        "INSERT INTO posts VALUES (1, 'ann', NULL), (2, 'ann', 1), (3, 'bob', 2), (4, 'cy', NULL), (5, 'cy', 4)"
    )
    backend = database.connect("posts")
    assert (backend.side_effects("cy", ()), forget(backend, "cy")) == ([], 1)
    with pytest.raises(Refused, match="another person's"):
        forget(backend, "ann")


def test_tables_that_depend_on_each_other_go_in_the_order_that_works(forum, tmp_path, monkeypatch):
    monkeypatch.setattr(
        "unghost.guard.evidence.names.sought_for", lambda *_: []
    )  # No scan of a server that tests share.
    monkeypatch.setattr("unghost.guard.evidence.needles", lambda witness: [])
    forum.run("CREATE TABLE orders (user_id text REFERENCES users ON DELETE SET NULL, item text)")
    forum.run("INSERT INTO orders VALUES ('ann', 'Insulin pens'), ('bob', 'Tea')")
    with pytest.raises(Refused, match="take the owner off 1 row of the table orders"):
        forget(forum.connect("users", "id"), "ann")
    fields = {"users": "id", "orders": "user_id", "posts": "user_id"}
    entries = {name: {"url": f"sql+{forum.where}table={name}", "field": field} for name, field in fields.items()}
    with unghost.Stores(stores_file(tmp_path / "stores.toml", **entries), home=tmp_path / "home") as stores:
        assert "forbids the delete while there is 1 row of the table posts" in " ".join(
            stores.forget_subject("ann", dry_run=True).stores[0].notes
        )
        stores.forget_subject("ann")
    assert forum.run("SELECT id, item FROM users, orders") == [("bob", "Tea")]


def test_a_thread_goes_whole_from_every_table_though_only_one_step_says_whose_it_is(database):
    with database.saver() as saver:
        chat(saver, "hers", "u1041", "My address is 12 Alder Lane")
        chat(saver, "hers", None, "And my door is blue")
        chat(saver, "hers-2", "u10410", "Mine is 7 Birch Road")
        with closing(unghost.connect(f"checkpoints+{database.where}subject=user_id")) as backend:
            said = [(each["role"], each["text"]) for each in backend.read("hers")["messages"]]
            assert sorted(said) == sorted(
                [
                    ("user", "My address is 12 Alder Lane"),
                    ("user", "And my door is blue"),
                    *[("assistant", GREETING)] * 2,
                ]
            )
            assert said[0][1].startswith("My address")
            assert forget(backend, "u1041") == 1
            assert backend.keys(()) == [((), "hers-2")]
        assert (chat(saver, "hers", None), chat(saver, "hers-2", None)) == ([], ["Mine is 7 Birch Road", GREETING])


def test_a_pickled_step_is_never_loaded_and_its_thread_still_goes(tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "loaded"),)

    with sqlite_saver(path := tmp_path / "app.db") as saver:
        chat(saver, "her-thread", "u1041", "My address is 12 Alder Lane")
    sql(path, ("UPDATE checkpoints SET type = 'pickle', checkpoint = ?", [pickle.dumps(Trap())]), "DELETE FROM writes")
    file = stores_file(tmp_path / "stores.toml", threads={"url": f"checkpoints+sqlite://{path}", "field": "user_id"})
    with unghost.Stores(file, home=tmp_path / "home") as stores:
        assert "pickled" in stores.export("u1041")[0]["value"]["unreadable"]
        assert stores.forget_subject("u1041", purge=True).status == "erased"
    assert not (tmp_path / "loaded").exists()


def test_sessions_in_other_tables_and_with_the_advanced_sessions_own(tmp_path):
    from agents.extensions.memory import AdvancedSQLiteSession

    for name in ("u1041", "u10410"):
        opened = AdvancedSQLiteSession(session_id=name, db_path=tmp_path / "app.db", create_tables=True)
        asyncio.run(opened.add_items([{"role": "user", "content": f"I am number {len(name)}"}]))
        opened.close()
    with closing(unghost.connect(f"openai-sessions+sqlite://{tmp_path}/app.db")) as backend:
        backend.forget("u1041")
    assert sql(tmp_path / "app.db", "SELECT session_id FROM message_structure") == [("u10410",)]
    assert (session(tmp_path / "app.db", "u1041"), session(tmp_path / "app.db", "u10410")) == ([], ["I am number 6"])
    with pytest.raises(unghost.InvalidInput, match="no OpenAI sessions"):
        unghost.connect(f"openai-sessions+sqlite://{tmp_path}/app.db?sessions_table=others")


def test_a_full_text_index_beside_the_table_is_purged_too(tmp_path):
    sql(
        path := tmp_path / "app.db",
        "CREATE TABLE notes (id INTEGER PRIMARY KEY, user_id TEXT, body TEXT)",
        "CREATE VIRTUAL TABLE search USING fts5(body, content=notes, content_rowid=id)",
        "CREATE TRIGGER gone AFTER DELETE ON notes"
        " BEGIN INSERT INTO search (search, rowid, body) VALUES ('delete', old.id, old.body); END",
        "INSERT INTO notes VALUES (1, 'u1041', 'She has xylophobia'), (2, 'u2000', 'He has a cold')",
        "INSERT INTO search (search) VALUES ('rebuild')",
    )
    file = stores_file(tmp_path / "stores.toml", notes={"url": f"sql+sqlite://{path}?table=notes", "field": "user_id"})
    with unghost.Stores(file, home=tmp_path / "home") as stores:
        assert stores.forget_subject("u1041", purge=True).status == "erased"
    assert (b"ylophobia" in path.read_bytes(), sql(path, "SELECT rowid FROM search('cold')")) == (False, [(2,)])


def test_pgvector_with_partitions_a_uuid_and_a_standby(tmp_path):
    if not (programs := os.environ.get("UNGHOST_TEST_PGVECTOR")):
        missing("UNGHOST_TEST_PGVECTOR, the programs of a PostgreSQL with pgvector")
    ann, bob, generator = str(uuid.uuid4()), str(uuid.uuid4()), random.Random(7)
    vectors = {each: [generator.uniform(-1, 1) for _ in range(16)] for each in (ann, bob)}
    with langgraph_postgres.built_in(Path(programs)), langgraph_postgres.cluster(tmp_path) as made:
        made.drop_templates("template0", "template1")
        server = made.primary
        server.sql("CREATE EXTENSION vector")
        server.sql("CREATE TABLE chunks (owner uuid, body text, embedding vector(16)) PARTITION BY HASH (owner)")
        server.sql("CREATE TABLE chunks_0 PARTITION OF chunks FOR VALUES WITH (MODULUS 1, REMAINDER 0)")
        server.sql("CREATE INDEX ON chunks USING hnsw (embedding vector_cosine_ops)")
        for owner, vector in vectors.items():
            server.sql("INSERT INTO chunks VALUES (%s, %s, %s)", owner, f"The passage {owner[::-1]}", str(vector))
        server.sql("ANALYZE chunks")
        standby = made.add_standby()
        url = f"sql+{server.dsn}?table=chunks&replica={standby.address}"
        with unghost.Stores(
            stores_file(tmp_path / "s.toml", chunks={"url": url, "field": "owner"}), home=tmp_path / "home"
        ) as stores:
            assert stores.forget_subject(ann, max_wait_ms=20_000).status == "ghost"
            assert rows(stores.forget_subject(ann, purge=True, max_wait_ms=20_000))["chunks"] == ("erased", 1)
        files = b"".join(langgraph_postgres._contents([server, standby]))
        for owner, vector in vectors.items():
            traces = [struct.pack("<16f", *vector), uuid.UUID(owner).bytes, owner[::-1].encode()]
            assert [each in files for each in traces] == [owner == bob] * 3
        assert standby.sql("SELECT owner::text FROM chunks ORDER BY embedding <=> %s", str(vectors[ann])) == [(bob,)]


@pytest.mark.parametrize(
    ("url", "problem"),
    [
        ("sql+sqlite://{0}/app.db", "Name the table"),
        ("sql+sqlite://{0}/app.db?table=notes&subject=picture", "holds bytes"),
        ("sql+sqlite://{0}/app.db?table=notes&subject=user_id&cascade=yes", "no such table"),
        ("sql+sqlite://{0}/app.db?table=notes&subject=user_id&cascade=notes", "has no foreign key"),
        ("sql+sqlite://{0}/app.db?table=notes&subject=user_id.a'b", "quotation mark"),
        ("sql+sqlite://{0}/notes.txt?table=notes&subject=user_id", "as a SQLite file"),
        ("checkpoints+sqlite://{0}/app.db", "no LangGraph checkpoints"),
    ],
)
def test_a_url_that_names_no_such_store_is_refused(tmp_path, url, problem):
    sql(tmp_path / "app.db", "CREATE TABLE notes (user_id TEXT, picture BLOB)")
    (tmp_path / "notes.txt").write_text("This is no database, however long one looks at it.")
    with pytest.raises(unghost.InvalidInput, match=problem):
        unghost.connect(url.format(tmp_path)).keys(())
