"""Damaged and crafted files. None is clean while it hides the text, and none takes unbounded time or memory."""

import bz2
import gzip
import lzma
import sqlite3
import struct
import tarfile
import tempfile
import tracemalloc
import zipfile
from contextlib import closing

import pytest
from fuzz import checksums
from fuzz.oracle import SECRET
from fuzz.scan_seeds import SQUEEZED, tar_of, zip_of

from unghost.scan import containers
from unghost.scan.scanner import scan
from unghost.scan.search import CHUNK

HIDDEN = gzip.compress(SQUEEZED.encode(), mtime=0)
METHODS = [zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA]


def reasons(data):
    return " ".join(skip.reason for skip in scan([bytes(data)], [SECRET]).skipped)


def is_found(data):
    result = scan([bytes(data)], [SECRET])
    return bool(result.hits) and not result.skipped


def with_peak(work):
    tracemalloc.start()
    try:
        return work(), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


def database(script, page_size=4096):
    with closing(sqlite3.connect(":memory:")) as db:
        db.executescript(f"PRAGMA page_size={page_size}; PRAGMA secure_delete=OFF; {script}")
        return bytearray(db.serialize())


@pytest.fixture
def small_limit(monkeypatch):
    monkeypatch.setattr(containers, "LIMIT", 1 << 20)


@pytest.mark.parametrize("squeeze", [gzip.compress, bz2.compress, lzma.compress])
def test_no_damage_to_a_second_stream_is_clean(squeeze):
    first, second = squeeze(b"a bystander"), squeeze(SQUEEZED.encode())
    assert is_found(first + second)
    for at in range(len(second)):
        assert not scan([first + second[:at] + bytes([second[at] ^ 16]) + second[at + 1 :]], [SECRET]).clean


@pytest.mark.parametrize("padding", [16, CHUNK + 16])
def test_xz_streams_with_padding_between_them(padding):
    assert is_found(lzma.compress(b"a bystander") + bytes(padding) + lzma.compress(SQUEEZED.encode()) + bytes(4))


def test_a_damaged_tar_header_is_not_clean_and_later_members_are_searched():
    data = bytearray(tar_of({"a": b"a bystander", "b": b"", "c.gz": HIDDEN}))
    assert is_found(data + bytes(700))
    for header, found in ((1024, True), (1536, False)):
        result = scan([bytes(data[:header] + b"?" + data[header + 1 :])], [SECRET])
        assert (bool(result.hits), len(result.skipped)) == (found, 1)


def test_a_tar_member_of_an_unknown_type_is_searched():
    data = bytearray(tar_of({"a.gz": HIDDEN}))
    data[156] = ord("M")  # GNU's rest of a file from the last volume.
    assert is_found(checksums.tar(bytes(data)))


@pytest.mark.parametrize(("kind", "size"), [(b"V", -512), (b"0", -512), (b"x", 1 << 50), (b"L", 1 << 50)])
def test_a_tar_size_that_leads_backwards_or_beyond_memory(tmp_path, kind, size):
    entry = tarfile.TarInfo("b")
    entry.type, entry.size = kind, size
    (tmp_path / "a.tar").write_bytes(tar_of({"a": b"x"})[:1024] + entry.tobuf(tarfile.GNU_FORMAT) + bytes(1024))
    assert "damaged header" in scan([tmp_path], [SECRET]).skipped[0].reason


def test_a_negative_size_in_an_extended_tar_header():
    entry = tarfile.TarInfo("b")
    entry.type, entry.pax_headers = b"V", {"size": "-1536"}
    assert "damaged" in reasons(tar_of({"a": b"x"})[:1024] + entry.tobuf() + bytes(1024))


def test_very_deep_names_leave_no_plaintext_behind(tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    found = is_found(zip_of({"a/" * depth + "b": SQUEEZED for depth in (600, 1200)}))
    assert (found, list(tmp_path.iterdir())) == (True, [])


def test_a_zip_member_that_its_directory_leaves_out_or_calls_empty():
    data = zip_of({"a": b"a bystander", "b": SQUEEZED})
    first, second = data.index(b"PK\x01\x02"), data.rindex(b"PK\x01\x02")
    assert "does not list" in reasons(data[: first + 32] + b"\xff" + data[first + 33 :])  # A comment covers the rest.
    assert "does not list" in reasons(data + zip_of({"c": b"appended"}))
    assert "damaged" in reasons(data[: second + 24] + bytes(4) + data[second + 28 :])


@pytest.mark.parametrize("method", METHODS)
def test_a_zip_member_is_unpacked_a_little_at_a_time(method, small_limit):
    data = zip_of({"a": SQUEEZED.encode() + bytes(24 << 20)}, method)
    result, peak = with_peak(lambda: scan([data], [SECRET]))
    assert result.hits
    assert "limit" in result.skipped[0].reason
    assert peak < 20 << 20


@pytest.mark.parametrize("method", METHODS)
def test_a_zip_member_is_held_against_its_checksum(method):
    data = bytearray(zip_of({"empty": b"", "a": SQUEEZED}, method))
    assert is_found(data)
    data[data.rindex(b"PK\x01\x02") + 16] ^= 1
    assert "damaged" in reasons(data)


def test_a_free_list_that_names_one_page_over_and_over(small_limit):
    data = database("CREATE TABLE t(x)") + struct.pack(">1024I", 0, 1022, *[2] * 1022)
    data[32:36] = (3).to_bytes(4)
    assert "limit" in reasons(data)


def test_compressed_values_that_overlap_in_a_postgres_page(small_limit):
    """Each is an LZ4 block whose literals are the headers after it, and all end in one long repeat."""
    header = struct.pack("<II", 4000 << 2 | 2, 1 << 30 | 1_000_000) + b"\xff"
    values = b"".join(header + bytes([10 * later]) for later in range(20, -1, -1)) + b"a" * 15 + b"\x01\x00"
    page = struct.pack("<10x5H4x", 0, 24, 24, 8192, 8192 | 4) + values
    assert "limit" in reasons(page.ljust(8192, b"\xff"))


def test_cells_that_overlap_in_a_sqlite_page():
    data = database("CREATE TABLE t(x)")
    cell = b"\x8f\x52\x01" + b"\x8f\x52" + bytes(2000)  # 2,000 columns of null.
    data[100:4096] = (struct.pack(">BHHHB", 13, 0, 900, 2000, 0) + b"\x07\xd0" * 900).ljust(1900, b"\0") + cell.ljust(
        2096
    )
    assert "damaged" in reasons(data)


def test_one_long_term_for_very_many_rows():
    """An index spells a term once, however many rows have it."""
    leaf = b"\x00\xb0\xea\x01" + b"a" * 30_000 + b"\xb0\xea\x01" + b"\x01\x02\x00" * 10_000
    script = f"CREATE VIRTUAL TABLE t USING fts3(x); INSERT INTO t_segdir VALUES (0, 0, 0, 0, 0, x'{leaf.hex()}')"
    said, peak = with_peak(lambda: reasons(database(script)))
    assert "long terms" in said
    assert peak < 100 << 20


def test_a_deleted_value_whose_page_became_the_free_lists_trunk():
    """That overwrites the number of the value's next page."""
    value = ("." * 530 + SECRET).ljust(1051, ".")
    data = database(f"CREATE TABLE t(x); INSERT INTO t VALUES ('{value}'); DELETE FROM t WHERE rowid = 1", 512)
    assert SECRET.encode() not in data
    assert is_found(data)
