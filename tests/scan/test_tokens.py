"""A name is found as a whole token, however a file joins and frames it, and never inside a longer one."""

import gzip
import json
import pickle
import random
import sqlite3
from contextlib import closing

import pytest

from unghost.backends import langgraph_names
from unghost.scan.model import UNFRAMED, Token
from unghost.scan.scanner import scan, searchable
from unghost.scan.search import CHUNK

from support.stores.langgraph_sqlite import application

RECORD, NAMESPACE, SUBJECT = Token(("users", "rachel", "health")), Token(("users", "rachel"), True), Token(("rachel",))


def found(token, data, folder):
    (folder / "file").write_bytes(data.encode() if isinstance(data, str) else data)
    return [hit.form for hit in scan([folder / "file"], [token]).hits]


@pytest.mark.parametrize(
    "spelling",
    [
        "users/{}/health",
        "$19\r\nusers:{}:health\r\n",
        "\nusers.{}\thealth\t",
        "('users.{}', 'health', ",
        '[["users", "{}"], "health", null]',
        '{{"namespace":["users","{}"],"key":"health"}}',
    ],
)
@pytest.mark.parametrize("token", [RECORD, NAMESPACE])
def test_a_name_is_found_however_it_is_joined_and_a_longer_one_is_not(tmp_path, token, spelling):
    assert found(token, spelling.format("rachel"), tmp_path) == ["name"]
    for other in ("rachel2", "rachel_b", "rachel-smith", "rachel@example.com", "rachelé", "rachel\\u00e9", "rachel b"):
        assert found(token, spelling.format(other), tmp_path) == []


@pytest.mark.parametrize(
    "other", ["users/rachel/health2", "users/rachel/health/2024", "superusers/rachel/health", "old:users:rachel:health"]
)
def test_a_record_is_not_the_one_beside_below_or_above_it(tmp_path, other):
    assert found(RECORD, other, tmp_path) == []


def test_a_namespace_goes_on_only_after_its_own_separator(tmp_path):
    assert found(NAMESPACE, "users:rachel:smith", tmp_path) == ["name"]
    assert found(NAMESPACE, "users:rachel.smith:tz", tmp_path) == []


def test_a_word_in_a_text_is_told_from_a_field(tmp_path):
    assert found(SUBJECT, '{"text": "I met rachel today"}', tmp_path) == ["name, fragment"]
    assert found(SUBJECT, '{"user": "rachel"}', tmp_path) == ["name"]


@pytest.mark.parametrize("name", ["zoë.o'neil", "王伟", "x" * 49])
@pytest.mark.parametrize("encode", [json.dumps, pickle.dumps, lambda value: gzip.compress(json.dumps(value).encode())])
def test_escapes_lengths_and_containers(tmp_path, name, encode):
    assert found(Token((name,)), encode({"user": name}), tmp_path)
    assert not found(Token((name,)), encode({"user": f"{name}2"}), tmp_path)


def test_a_short_name_must_be_in_quotes_or_the_like(tmp_path):
    assert found(Token(("bob",)), b"\x01\x00bob\x00\x9c", tmp_path) == []
    assert found(Token(("bob",)), '["bob"]', tmp_path) == ["name"]
    assert found(Token(("bob",)), pickle.dumps("bob"), tmp_path) == ["name"]
    assert not searchable(Token(("42",)))


@pytest.mark.parametrize("shift", [-600, -520, -513, -6, -5, -1, 0, 1])
def test_the_border_between_two_chunks_is_no_end_of_a_name(tmp_path, shift):
    before = bytes(CHUNK + shift)
    assert found(SUBJECT, before + b"rachel" + bytes(2000), tmp_path) == [UNFRAMED]
    assert found(SUBJECT, before + b"rachel", tmp_path) == [UNFRAMED]
    assert found(SUBJECT, before + b'"rachel"', tmp_path) == ["name"]
    assert found(SUBJECT, before + b"rachel2\0xrachel" + bytes(2000), tmp_path) == []


def test_sqlites_header_says_where_a_field_ends(tmp_path):
    rows = [("1f3a" * 9, "rachel", "note"), ("2b4c" * 9, "hannah2", "note"), ("3d5e" * 9, "mar", "iannetta")]
    with closing(sqlite3.connect(tmp_path / "db")) as db, db:
        db.execute("CREATE TABLE notes (id TEXT, owner TEXT, key TEXT)")
        db.executemany("INSERT INTO notes VALUES (?, ?, ?)", rows)
    tokens = [SUBJECT, Token(("rachel", "note")), Token(("hannah",)), Token(("hannah", "2note")), Token(("marian",))]
    assert [(hit.needle, hit.form) for hit in scan([tmp_path / "db"], tokens).hits] == [(0, "name"), (1, "name")]


def test_lances_symbol_table_is_not_taken_for_a_name(tmp_path):
    lance, arrow = pytest.importorskip("lance"), pytest.importorskip("pyarrow")
    owners = [f"rachel{letter}{number}" for number in range(800) for letter in "abcdefgh"]
    lance.write_dataset(arrow.table({"owner": [*owners, "hannah"]}), tmp_path / "t.lance")
    assert [hit.needle for hit in scan([tmp_path], [SUBJECT, Token(("hannah",))]).hits] == [1]


def test_a_langgraph_row_is_known_by_its_name_also_in_a_freed_cell(tmp_path):
    """Every text that is still in the file has its name found, and no name that was never written is found."""
    chance, path = random.Random(7), tmp_path / "store.db"
    rows = [(("users", f"u{n}x"), "k" * chance.choice([1, 6, 36, 60, 200]), f"text {n:04}.") for n in range(120)]
    with application(path, journal="DELETE", indexed=False) as store:
        for namespace, key, text in rows:
            store.put(namespace, key, {"text": text, "more": "m" * chance.choice([0, 0, 90])})
        for namespace, key, _ in chance.sample(rows, 50):
            store.delete(namespace, key)
    left = [row for row in rows if row[2].encode() in path.read_bytes()]
    assert len(left) > 100

    def hits(names):
        exact = [langgraph_names.tokens(key, namespace, "")[0] for namespace, key in names]
        return len({hit.needle for hit in scan([path], exact).hits})

    assert hits((namespace, key) for namespace, key, _ in left) == len(left)
    assert hits((namespace, "") for namespace, _, _ in left) == len(left)
    assert hits((("users", label[:-1]), key) for (_, label), own, _ in rows for key in ("", f"x{own}")) == 0


@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"indent": "\t", "sort_keys": True}, {"sort_keys": True}])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("namespace", [("users", "rachel"), ("app", "users", "rachel"), ("rachel",)])
def test_a_name_in_a_json_export(tmp_path, namespace, layout, newline):
    def export(labels, key):
        items = [{"namespace": labels, "key": key, "value": {"text": "en"}}]
        return json.dumps(items, **layout).replace("\n", newline).encode()

    record, person = Token((*namespace, "health")), Token(namespace, below=True)
    assert found(record, export(namespace, "health"), tmp_path)
    assert found(person, export((*namespace, "notes"), "health"), tmp_path)
    assert not found(record, export(namespace, "health2"), tmp_path)
    assert not found(person, export((*namespace[:-1], "rachel2"), "health"), tmp_path)
