"""The PostgreSQL decoders, on files that a real server wrote."""

import base64
import gzip
import random
import shutil
import struct

import pytest

from unghost.scan.formats import postgres_heap, postgres_values, postgres_wal
from unghost.scan.formats.postgres_values import lz4, pglz
from unghost.scan.model import Unreadable
from unghost.scan.scanner import scan

from support.stores.langgraph_postgres import cluster

RANDOM = random.Random(3)
SEGMENT = 1 << 20


def prose(count, vocabulary=40):
    """Compressible, and so unlike any other that no part of it is found by chance."""
    words = [RANDOM.randbytes(4).hex() for _ in range(vocabulary)]
    return " ".join(RANDOM.choices(words, k=count))


def noise(length):
    return RANDOM.randbytes(length // 2).hex()


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("postgres"), wal_keep_size="64MB") as made:
        yield made.primary


@pytest.fixture
def table(server):
    server.sql("DROP TABLE IF EXISTS t; CREATE TABLE t (id serial, v text)")
    return "t"


def put(server, *texts):
    server.sql("INSERT INTO t (v) SELECT unnest(%s::text[])", list(texts))


def files_of(server, table):
    server.sql("CHECKPOINT")
    query = (
        "SELECT pg_relation_filepath(oid), pg_relation_filepath(reltoastrelid) FROM pg_class WHERE oid = %s::regclass"
    )
    return [server.folder / path for path in server.sql(query, table)[0]]


def switch(server):
    """Ends the segment, and returns its file."""
    server.sql("SELECT pg_logical_emit_message(false, '', ''::text)")
    return server.folder / "pg_wal" / server.sql("SELECT pg_walfile_name(pg_switch_wal())")[0][0]


def forms(text, *paths):
    """In which a decoder yields all of the text, which must be hidden from a plain search."""
    found = set()
    for path in paths:
        assert text.encode() not in path.read_bytes()
        for decoder in (postgres_heap, postgres_wal):
            if decoder.recognises(path, path.read_bytes()[:4096]):
                found |= {piece.form for piece in decoder.decode(path) if text.encode() in piece.data}
    return found


@pytest.mark.parametrize("method", ["pglz", "lz4"])
def test_dead_tuples_are_found_in_pages_and_wal(server, table, method):
    server.sql(f"ALTER TABLE t ALTER v SET COMPRESSION {method}")
    inline, external, plain = prose(300), prose(9000), noise(20_000)
    switch(server)
    put(server, inline, external, plain)
    server.sql("DELETE FROM t")
    segment, (heap, toast) = switch(server), files_of(server, table)

    assert forms(inline, heap, segment) == {"PostgreSQL pages, compressed", "PostgreSQL WAL, compressed"}
    assert forms(external, toast, segment) == {"PostgreSQL pages, TOAST", "PostgreSQL WAL, TOAST"}
    assert forms(plain, toast, segment) == {"PostgreSQL pages, TOAST", "PostgreSQL WAL, TOAST"}
    result = scan([heap], [inline, "never stored here"])
    assert ({hit.needle for hit in result.hits}, result.skipped) == ({0}, ())


def test_a_vacuumed_tuple_is_found_in_free_space_until_the_table_is_rewritten(server, table):
    bystander, gone = prose(300), prose(300)
    put(server, bystander, gone)
    server.sql("DELETE FROM t WHERE id = 2")
    server.sql("VACUUM t")
    assert forms(gone, *files_of(server, table))
    server.sql("VACUUM FULL t")
    assert not forms(gone, *files_of(server, table))
    assert forms(bystander, *files_of(server, table))


def test_statistics_are_found(server, table):
    texts = [f"{number} {prose(60, 8)}" for number in range(60)]
    put(server, *texts)
    server.sql("ANALYZE t; TRUNCATE t")
    assert forms(texts[30], *files_of(server, "pg_statistic")) == {"PostgreSQL pages, TOAST"}


@pytest.mark.parametrize("lost", ["first", "last"])
def test_a_value_that_lacks_chunks_is_read_in_part(server, table, tmp_path, lost):
    text = " ".join(f"{base64.b64encode(RANDOM.randbytes(15)).decode()} {'=' * 40}" for _ in range(900))
    put(server, text)
    pages = files_of(server, table)[1].read_bytes()
    (tmp_path / "1").write_bytes(pages[8192:] if lost == "first" else pages[:16384])
    assert forms(text.split()[900 if lost == "first" else 100], tmp_path / "1")


def test_chunks_are_joined_across_the_files_of_a_table(server, table, tmp_path):
    put(server, text := prose(9000))
    pages = files_of(server, table)[1].read_bytes()
    (tmp_path / "16400").write_bytes(pages[:8192])
    assert not forms(text, tmp_path / "16400")
    (tmp_path / "16400.1").write_bytes(pages[8192:])
    assert forms(text, tmp_path / "16400")


def test_a_file_whose_first_page_is_not_yet_flushed_is_read(server, table):
    put(server, text := prose(300))
    heap = files_of(server, table)[0]
    late = heap.with_name("999999")
    late.write_bytes(bytes(8192) + heap.read_bytes())
    assert forms(text, late)


@pytest.mark.parametrize("method", ["off", "pglz", "lz4", "zstd"])
def test_full_page_images_are_found(server, table, method):
    if method == "zstd":
        pytest.importorskip("zstandard")
    plain, compressed = prose(100), prose(300)
    put(server, plain, compressed, "=" * 1500)  # A page must shrink by a quarter.
    server.sql("CHECKPOINT")
    switch(server)
    server.sql(f"SET wal_compression = {method}; DELETE FROM t")
    segment = switch(server)
    assert forms(compressed, segment) == {"PostgreSQL WAL, compressed"}
    if method != "off":
        assert forms(plain, segment) == {"PostgreSQL WAL, compressed page image"}


def test_records_are_joined_across_pages(server, table):
    texts = [noise(1500) for _ in range(30)]
    switch(server)
    put(server, *texts)
    segment = switch(server)
    split = [text for text in texts if text.encode() not in segment.read_bytes()]
    assert split
    assert all(forms(text, segment) == {"PostgreSQL WAL"} for text in split)


def test_a_value_is_joined_across_segments_even_after_they_were_renamed(server, table, tmp_path):
    switch(server)
    server.sql("SELECT pg_logical_emit_message(false, '', repeat('x', %s))", SEGMENT - 20_000)
    ((first,),) = server.sql("SELECT pg_walfile_name(pg_current_wal_insert_lsn())")
    put(server, text := prose(40_000))
    second = switch(server)
    assert second.name != first
    recycled = shutil.copy(second.with_name(first), tmp_path / ("0" * 23 + "9"))
    assert not forms(text, recycled)
    shutil.copy(second, tmp_path / ("0" * 23 + "5"))
    assert forms(text, recycled) == {"PostgreSQL WAL, TOAST"}


@pytest.fixture
def logged(server, table):
    """A text, and a segment that holds it only in a compressed page image, well after its start."""
    put(server, text := prose(100))
    server.sql("CHECKPOINT")
    switch(server)
    server.sql("SELECT pg_logical_emit_message(false, '', repeat('x', 50000))")
    server.sql("SET wal_compression = pglz; DELETE FROM t")
    return text, switch(server)


def test_the_old_part_of_a_reused_segment_is_read(server, logged, tmp_path):
    text, old = logged
    reused = tmp_path / old.name
    reused.write_bytes(switch(server).read_bytes()[:9000] + old.read_bytes()[9000:])
    assert forms(text, reused)


def test_an_archived_segment_is_read_or_named_as_unreadable(logged, tmp_path):
    text, segment = logged
    packed = gzip.compress(segment.read_bytes())
    (whole := tmp_path / f"{segment.name}.gz").write_bytes(packed)
    assert forms(text, whole)
    whole.write_bytes(packed[:-20])
    (encrypted := tmp_path / f"{segment.name}.gpg").write_bytes(RANDOM.randbytes(9000))
    for path in (whole, encrypted):
        with pytest.raises(Unreadable):
            forms(text, path)
    assert not scan([encrypted], [text]).clean


def test_a_value_over_the_limit_is_not_passed_as_read(server, table, monkeypatch):
    put(server, text := prose(9000))
    monkeypatch.setattr(postgres_values, "LIMIT", 50_000)
    with pytest.raises(Unreadable, match="TOAST"):
        forms(text, *files_of(server, table))


def test_another_page_size_is_not_passed_as_read(tmp_path):
    (path := tmp_path / "1").write_bytes(bytes(10) + struct.pack("<5H", 0, 24, 16384, 16384, 16384 | 4) + bytes(16364))
    with pytest.raises(Unreadable, match="8 KB"):
        forms("any text", path)


def test_damaged_files_do_not_break_the_decoders(server, logged, tmp_path):
    for source in (logged[1], *files_of(server, "pg_statistic")):
        for _ in range(5):
            data = bytearray(source.read_bytes()[: RANDOM.randrange(100, 80_000)])
            for _ in range(300):
                data[RANDOM.randrange(40, len(data))] = RANDOM.randrange(256)
            (tmp_path / source.name).write_bytes(data)
            assert not forms("never stored here", tmp_path / source.name)


def test_decompression_stops_near_the_stated_size():
    assert len(pglz(b"\xfea" + b"\x0f\x01\xff" * 7 + (b"\xff" + b"\x0f\x01\xff" * 8) * 999, 100)) < 3000
    assert len(lz4(b"\x1fa\x01\x00" + b"\xff" * 9999, 100)) <= 101
