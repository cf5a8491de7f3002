"""Reading a stores file, and `doctor --stores`."""

import sys

import pytest

import unghost
from unghost.inventory import file

from support.estate import rows, sql, stores_file
from support.journal_store import Journaled
from support.stores import redis

GOOD = """\
# Where people are.
[stores.crm]
url = "sql+sqlite://crm.db?table=messages"
field = "user_id"
backups = [
  "dumps",
  "35d",
]

[stores.chats]
url = "redis://127.0.0.1:1"
keys = ["message_store:{id}:*"]
backups = "none"
"""


@pytest.mark.parametrize(
    ("old", "new", "line", "problem"),
    [
        ("field =", "feild =", 4, "Did you mean 'field'"),
        ('backups = "none"', 'backup = "none"', 13, "Did you mean 'backups'"),
        ('"none"', '"nnoe"', 13, 'Write "none"'),
        ('"none"', '"35"', 13, "a number and a unit"),
        ('"none"', "false", 13, 'Write "none"'),
        ('"35d"', '"35M"', 5, "minutes or months"),
        ('"user_id"', '"user_id', 4, "not valid TOML"),
        ('"user_id"', "7", 4, "text in quotes"),
        ("[stores.chats]", "[store.chats]", 10, "[stores.NAME]"),
        ("[stores.chats]", "[stores.crm]", 10, "not valid TOML"),
        ("[stores.chats]", "[stores.CRM]", 10, "name is taken"),
        ("[stores.chats]", "[stores.home]", 10, "name is taken"),
        ("redis://", "reddis://", 11, "starts with one of"),
        ("redis://", "redis://:${NO_SUCH_SECRET}@", 11, "NO_SUCH_SECRET is not set"),
        ('url = "redis://127.0.0.1:1"', "", 10, "no url"),
        ("{id}:*", "{id}*", 12, "longer ids"),
        (":{id}:*", ":*{id}", 12, "longer ids"),
        ("{id}:*", "id:*", 12, "no {id}"),
        ("{id}:*", "{id:*", 12, "not closed"),
        ("{id}:*", "{id.__class__}", 12, "name of an id"),
        ('keys = ["message_store:{id}:*"]', "", 10, "Say where a person is"),
        ('keys = ["message_store:{id}:*"]', 'field = "user"', 12, "takes no 'field'"),
        ('keys = ["message_store:{id}:*"]', 'namespace = "a/*/{id}"', 12, "takes no *"),
        ("table=messages", "table=mesages", 3, "Did you mean 'messages'"),
        ("table=messages", "tabel=messages", 3, "Did you mean 'table'"),
        ('"user_id"', '"userid"', 4, "Did you mean 'user_id'"),
        ('"dumps"', '"dumsp"', 5, "does not exist"),
        ("redis://127.0.0.1:1", "redis://:hunter2@127.0.0.1:1?timeuot=1", 11, "Did you mean 'timeout'"),
    ],
)
def test_a_typo_is_an_error_that_names_its_line(cli, tmp_path, old, new, line, problem):
    (tmp_path / "dumps").mkdir()
    sql(tmp_path / "crm.db", "CREATE TABLE messages AS SELECT 'u1041' AS user_id")
    (tmp_path / "stores.toml").write_text(GOOD.replace(old, new))
    ran = cli("forget", "--subject", "u1041", "--stores", "stores.toml", "--yes")
    assert (ran.code, f"stores.toml, line {line}:" in ran.err, problem in ran.err) == (2, True, True), ran.err
    assert "hunter2" not in ran.err
    assert sql(tmp_path / "crm.db", "SELECT * FROM messages") == [("u1041",)]


@pytest.mark.parametrize(
    "saved",
    [
        GOOD.replace("\n", "\r\n").encode("utf-8-sig"),
        GOOD.encode("utf-16"),
        GOOD.replace("url =", "URL =").replace("[stores", "[Stores").replace('"none"', '"None"').encode(),
    ],
    ids=["bom and crlf", "utf-16", "capitals"],
)
def test_a_file_as_users_save_it_reads_the_same(tmp_path, saved):
    (tmp_path / "clean.toml").write_text(GOOD)
    (tmp_path / "saved.toml").write_bytes(saved)
    clean, other = (
        [(each.entry, each.url) for each in file.read(tmp_path / name)] for name in ("clean.toml", "saved.toml")
    )
    assert other == clean
    assert (clean[0][0].backups, clean[0][0].kept_for) == ((tmp_path / "dumps",), 35 * 86400)


@pytest.mark.parametrize(
    ("content", "problem"), [(b"", "names no store"), (b"\xe9", "UTF-8"), (b"#" * 300_000, "larger")]
)
def test_a_file_that_cannot_be_one_is_refused_before_a_home_is_made(tmp_path, content, problem):
    (tmp_path / "stores.toml").write_bytes(content)
    with pytest.raises(unghost.InvalidInput, match=problem):
        unghost.Stores(tmp_path / "stores.toml", home=tmp_path / "home")
    assert not (tmp_path / "home").exists()


def test_a_password_from_the_environment_stays_a_password(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "p@ss/w?rd")
    monkeypatch.setenv("CACHE", "127.0.0.1:1")
    (tmp_path / "stores.toml").write_text(GOOD.replace("127.0.0.1:1", ":${SECRET}@${CACHE}"))
    assert file.read(tmp_path / "stores.toml")[1].url == "redis://:p%40ss%2Fw%3Frd@127.0.0.1:1"


def test_doctor_says_what_each_store_can_reach_and_why(made, cli, tmp_path):
    estate = made("notes", "threads", "tickets", "sessions", "traces")
    ran = cli("doctor", "--stores", "stores.toml", "--json")
    assert (ran.code, {each["best"] for each in ran.json["findings"]}) == (0, {"erased"})
    (tmp_path / "dumps").mkdir()
    (tmp_path / "dumps/monday.7z").write_bytes(b"7z\xbc\xaf\x27\x1c" + bytes(99))
    estate.write(notes={"namespace": "note/{id}"}, threads={"field": "user"}, tickets={"backups": ["dumps"]})
    (estate.data / "sessions.db").unlink()
    with (estate.traces / "day-0.jsonl").open("a"):
        ran = cli("doctor", "--stores", "stores.toml", "--json")
    found = {each["check"]: each for each in ran.json["findings"]}
    assert ran.code == 1
    for name, ok, best, why in [
        ("notes", False, "absent", "line 4: No record fits"),
        ("threads", False, "unverified", "line 9: No record has this field"),
        ("tickets", True, "unverified", "7z archive"),
        ("sessions", False, "quarantined", "does not exist"),
        ("traces", False, "quarantined", "open in another program"),
    ]:
        assert (found[name]["ok"], found[name]["best"], why in found[name]["detail"]) == (ok, best, True), found[name]


def test_doctor_names_a_store_without_files_and_a_table_that_can_stop_a_delete(made, tmp_path):
    estate = made("tickets")
    sql(estate.data / "tickets.db", "CREATE TABLE invoices (ticket REFERENCES tickets)")
    with redis.Server(tmp_path / "redis") as server:
        server.client.set("u1041", "Hers")
        stores_file(estate.file, tickets=estate.entries["tickets"], cache={"url": server.url, "keys": ["{id}"]})
        with estate.open() as stores:
            tickets, cache = stores.doctor()
    assert "Rows of invoices can stop a delete" in tickets.detail
    assert (cache.best, "keeps no files" in cache.detail) == ("unverified", True)


def test_another_package_registers_its_scheme_by_an_entry_point(tmp_path, monkeypatch):
    store = Journaled(tmp_path / "journal")
    for person in ("u1041", "u10410"):
        store.write("address", f"{len(person)} Alder Lane, Denver", namespace=("people", person))
    (tmp_path / "acme_memory.py").write_text("urls = []\ndef connect(url):\n    urls.append(url)\n    return store\n")
    (info := tmp_path / "acme_memory-1.dist-info").mkdir()
    (info / "METADATA").write_text("Name: acme-memory\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[unghost.backends]\nacme = acme_memory:connect\nredis = acme_memory:connect\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "acme_memory", raising=False)
    plugin = __import__("acme_memory")
    plugin.store = store
    (tmp_path / "stores.toml").write_text(
        '[stores.own]\nurl = "acme://here?x=1"\nnamespace = "people/{id}"\nbackups = []'
    )
    with unghost.Stores(tmp_path / "stores.toml", home=tmp_path / "home") as stores:
        assert rows(stores.forget_subject("u1041", purge=True))["own"] == ("erased", 1)
    assert store.read("address", namespace=("people", "u10410"))
    with pytest.raises(unghost.InvalidInput, match="number of a database"):  # No package takes a scheme of ours.
        unghost.connect("redis://127.0.0.1:1/x")
    assert plugin.urls == ["acme://here?x=1"]
