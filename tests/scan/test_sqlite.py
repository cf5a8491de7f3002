import random
import sqlite3
import subprocess
import sys
from contextlib import closing

import pytest

from unghost.scan.formats import sqlite_fulltext
from unghost.scan.scanner import scan

INDEXES = ["fts3(body)", "fts4(body, tokenize=unicode61)", "fts5(body)", "fts5(body, tokenize='trigram')"]


def sentence(seed, count=9):
    draw = random.Random(seed)
    return "The " + ", ".join("".join(draw.choices("abcdefghiklmnÉö", k=6)).title() for _ in range(count)) + "."


@pytest.fixture
def db(tmp_path):
    with closing(sqlite3.connect(tmp_path / "db", isolation_level=None)) as connection:
        connection.executescript("PRAGMA secure_delete=OFF; PRAGMA synchronous=OFF; PRAGMA auto_vacuum=0")
        yield connection


def found(source, texts, form=""):
    result = scan([source], texts)
    assert result.skipped == ()
    return {hit.needle for hit in result.hits if form in hit.form and "fragment" not in hit.form}


def split_values(db):
    """Each marker lies across a border between pages. Together they cover the first border and a later one."""
    db.execute("CREATE TABLE t(body)")
    markers = [f"<marker {n:04} of the test>" for n in range(40)]
    db.execute("BEGIN")
    for n, marker in enumerate(markers):
        # Of 489 + 2 * 4092 bytes, the first 489 stay in the cell.
        at = 489 - 4 - 1 - n % 20 + 4092 * (n // 20)
        db.execute("INSERT INTO t VALUES (?)", [("." * at + marker).ljust(489 + 2 * 4092 - 4, ".")])
    db.execute("COMMIT")
    return markers


@pytest.mark.parametrize("mode", ["DELETE", "WAL"])
def test_live_values_over_overflow_pages(db, tmp_path, mode):
    db.execute(f"PRAGMA journal_mode={mode}")
    markers = split_values(db)
    assert found(tmp_path, markers, "UTF-8") == set()
    assert found(tmp_path, [*markers, "<marker 9999 of the test>"], "overflow pages") == set(range(40))


def test_deleted_values_over_freed_overflow_pages(db, tmp_path):
    markers = split_values(db)
    db.executescript("CREATE TABLE first(x); DROP TABLE first")  # The free list's trunk overwrites a page's start.
    db.execute("DELETE FROM t WHERE rowid % 2")
    assert found(tmp_path, markers, "overflow pages") == set(range(40))
    assert found((tmp_path / "db").read_bytes(), markers, "overflow pages") == set(range(40))
    db.execute("VACUUM")
    assert found(tmp_path, markers) == set(range(1, 40, 2))


@pytest.mark.parametrize(("mode", "form"), [("WAL", "SQLite WAL"), ("PERSIST", "SQLite journal")])
def test_a_log_keeps_what_secure_delete_wiped(db, tmp_path, mode, form):
    db.executescript(f"PRAGMA journal_mode={mode}; PRAGMA secure_delete=ON")
    markers = split_values(db)
    db.execute("DELETE FROM t WHERE rowid > 0")
    assert found(tmp_path / "db", markers, f"{form} overflow pages") == set(range(40))


def test_a_free_page_is_named(db, tmp_path):
    db.execute("CREATE TABLE t(body)")
    db.executemany("INSERT INTO t VALUES (?)", [[sentence(n)] for n in range(300)])
    db.execute("DELETE FROM t")
    assert found(tmp_path, [sentence(150), sentence(999)], "SQLite free page") == {0}


def indexed(db, module, texts):
    db.execute(f"CREATE VIRTUAL TABLE f USING {module}")
    for n, text in enumerate(texts):
        db.execute("INSERT INTO f(rowid, body) VALUES (?, ?)", [n + 1, text])


@pytest.mark.parametrize("module", [*INDEXES, "fts4(body, order=desc, prefix='2,3')", "fts5(x, body, prefix=2)"])
def test_an_index_gives_back_deleted_texts_until_it_is_rebuilt(db, tmp_path, module):
    texts = [sentence(n, 600 if n % 100 == 0 else 9) for n in range(200)]
    indexed(db, module, texts)
    for rowid in range(1, 200, 10):
        db.execute("DELETE FROM f WHERE rowid = ?", [rowid])
    db.execute("VACUUM")
    assert found(tmp_path, texts[::10], "UTF-8") == set()
    assert found(tmp_path, texts, "FTS") == set(range(0, 200, 10))
    db.executescript("INSERT INTO f(f) VALUES ('rebuild'); VACUUM")
    assert scan([tmp_path], texts[::10]).clean
    assert len(found(tmp_path, texts)) == 180


@pytest.mark.parametrize("module", INDEXES)
def test_an_updated_row_keeps_its_old_text_in_the_index(db, tmp_path, module):
    db.executescript("PRAGMA journal_mode=WAL; PRAGMA secure_delete=ON")
    indexed(db, module, [sentence(1), sentence(4)])
    db.execute("UPDATE f SET body = ? WHERE rowid = 1", [sentence(2)])
    assert found(tmp_path, [sentence(1), sentence(3)], "SQLite FTS") == {0}
    assert found(tmp_path, [sentence(1), sentence(3)], "SQLite WAL FTS") == {0}


@pytest.mark.parametrize("module", INDEXES[2:])
def test_markers_alone_still_name_a_deleted_texts_terms(db, tmp_path, module):
    indexed(db, module, [sentence(500), sentence(1)])
    db.execute("DELETE FROM f WHERE rowid = 1")
    db.executescript("DELETE FROM f_data WHERE id >> 37 = 1; VACUUM")  # The segment with the positions.
    assert found(tmp_path, [sentence(500), sentence(501)], "terms of a deleted row") == {0}


@pytest.mark.parametrize("module", INDEXES)
def test_segments_that_were_merged_away_stay_in_free_space(db, tmp_path, module):
    texts = [sentence(n) for n in range(600)]
    db.execute(f"CREATE VIRTUAL TABLE f USING {module}")
    db.execute("BEGIN")
    db.executemany("INSERT INTO f(body) VALUES (?)", [[text] for text in texts])
    db.execute("COMMIT")
    db.executescript("PRAGMA secure_delete=ON; DELETE FROM f WHERE rowid % 50 = 0; PRAGMA secure_delete=OFF")
    db.execute("INSERT INTO f(f) VALUES ('optimize')")
    # The merged segment is written over some of the freed leaves, so fragments count.
    assert len({hit.needle for hit in scan([tmp_path], texts[49::50]).hits if "FTS" in hit.form}) >= 10
    assert found(tmp_path, [sentence(999)]) == set()


@pytest.mark.parametrize("module", INDEXES)
def test_live_rows_do_not_add_up_to_a_text(db, tmp_path, module):
    indexed(db, module, ["Alice lives in Boston", "Bob lives in Denver", "in Denver Alice lives in", "ALICE SMITH"])
    assert scan([tmp_path], ["Alice lives in Denver", "Alice Smith"]).clean


@pytest.mark.parametrize("module", ["fts5(body, content='')", "fts5(body, content='', tokenize='trigram')"])
def test_an_index_without_rows_read_in_shares_over_tiny_leaves(db, tmp_path, module, monkeypatch):
    monkeypatch.setattr(sqlite_fulltext, "_SHARE", 4000)
    texts = [f"{'again and ' * 60}{sentence(n)}" for n in range(20)]
    indexed(db, module, [])
    db.execute("INSERT INTO f(f, rank) VALUES ('pgsz', 64)")
    db.executemany("INSERT INTO f(body) VALUES (?)", [[text] for text in texts])
    db.execute("VACUUM")
    assert found(tmp_path, [*texts, sentence(99)], "FTS5") == set(range(20))


@pytest.mark.parametrize("module", ["fts5(body, tokenize='porter')", "fts5(body, detail=none)"])
def test_an_index_that_cannot_be_turned_back_is_a_skip(db, tmp_path, module):
    indexed(db, module, ["running quickly"])
    assert "full-text index" in scan([tmp_path], ["anything else"]).skipped[0].reason


def test_a_damaged_database_is_a_skip_and_its_bytes_are_still_searched(db, tmp_path):
    indexed(db, "fts5(body)", ["America/Denver"])
    image = bytearray((tmp_path / "db").read_bytes())
    image[4096] = 99
    result = scan([bytes(image)], ["America/Denver"])
    assert result.hits
    assert "damaged" in result.skipped[0].reason


@pytest.mark.parametrize("mode", ["DELETE", "WAL"])
def test_a_scan_keeps_this_processs_locks_and_changes_nothing(db, tmp_path, mode):
    def another_can_write():
        code = "import sqlite3, sys; sqlite3.connect(sys.argv[1], timeout=0).execute('BEGIN IMMEDIATE')"
        return subprocess.run([sys.executable, "-c", code, tmp_path / "db"], capture_output=True).returncode == 0

    def state():
        return {path.name: (path.stat().st_size, path.stat().st_mtime_ns) for path in tmp_path.iterdir()}

    db.execute(f"PRAGMA journal_mode={mode}")
    indexed(db, "fts5(body)", ["America/Denver"])
    db.execute("BEGIN IMMEDIATE")
    before = state()
    assert found(tmp_path, ["America/Denver"]) == {0}
    assert state() == before
    assert not another_can_write()
    if sys.platform != "win32":  # This is what reading them here would have done.
        for path in tmp_path.iterdir():
            path.read_bytes()
        assert another_can_write()
