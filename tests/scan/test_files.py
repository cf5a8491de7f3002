import bz2
import errno
import gzip
import io
import lzma
import os
import random
import sqlite3
import sys
import tarfile
import tempfile
import tracemalloc
import zipfile
import zlib
from contextlib import closing
from types import SimpleNamespace

import pytest

from unghost.scan import containers, scanner
from unghost.scan.model import Piece
from unghost.scan.scanner import scan

TEXT = "Alice lives in Denver, Alice lives in Denver"
DATA = b"filler " * 99 + TEXT.encode() + b" filler" * 99
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs POSIX files")


def zstd(data):
    return pytest.importorskip("zstandard").compress(data)


def zipped(data, name="dir/member"):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr(name, data)
    return buffer.getvalue()


def tarred(*members):
    with tarfile.open(fileobj=(buffer := io.BytesIO()), mode="w:gz") as archive:
        for name, data in members:
            entry = tarfile.TarInfo(name)
            entry.size = len(data)
            archive.addfile(entry, io.BytesIO(data))
    return buffer.getvalue()


STREAMS = {"gzip": gzip.compress, "zstd": zstd, "bzip2": bz2.compress, "xz": lzma.compress, "zlib": zlib.compress}


@pytest.fixture(autouse=True)
def nothing_is_left_behind(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("private")
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    yield
    assert list(folder.iterdir()) == []


@pytest.mark.parametrize("kind", STREAMS)
def test_compressed_in_several_members_and_nested(kind):
    pack = STREAMS[kind]
    for data, form in [(pack(DATA[:710]) + pack(DATA[710:]), kind), (gzip.compress(pack(DATA)), f"gzip, {kind}")]:
        result = scan([data], [TEXT, "Bob lives in Boston"])
        assert ([(hit.needle, hit.form) for hit in result.hits], result.skipped) == ([(0, form)], ())


@pytest.mark.parametrize("kind", [*STREAMS, "zip"])
def test_a_cut_off_file_is_a_skip(kind):
    assert "damaged" in scan([STREAMS.get(kind, zipped)(DATA)[:-6]], ["anything"]).skipped[0].reason


def test_what_came_before_the_damage_counts():
    result = scan([gzip.compress(DATA) + b"garbage"], [TEXT])
    assert (len(result.hits), len(result.skipped)) == (1, 1)


@pytest.mark.parametrize("pack", [gzip.compress, zstd, zipped])
def test_past_the_limit_is_a_skip(pack, monkeypatch):
    data = pack(bytes(4 << 20))
    assert scan([data], [TEXT]).clean
    monkeypatch.setattr(containers, "LIMIT", 1 << 20)
    assert "limit" in scan([data], [TEXT]).skipped[0].reason


def test_too_deep_is_a_skip():
    data = DATA
    for _ in range(containers.DEPTH):
        data = gzip.compress(data)
    assert scan([data], [TEXT]).skipped == ()
    assert "deep" in scan([gzip.compress(data)], [TEXT]).skipped[0].reason


def test_zstd_without_its_extra_is_a_skip(monkeypatch):
    data = zstd(DATA)
    monkeypatch.setitem(sys.modules, "zstandard", None)
    assert "'scan'" in scan([data], [TEXT]).skipped[0].reason


def test_a_database_in_a_backup_is_decoded(tmp_path):
    with closing(sqlite3.connect(":memory:")) as db:
        db.execute("CREATE VIRTUAL TABLE f USING fts5(body, content='')")
        db.execute("INSERT INTO f VALUES (?)", [TEXT])
        db.commit()
        (tmp_path / "b.tgz").write_bytes(tarred(("data/db", db.serialize())))
    (hit,) = scan([tmp_path], [TEXT]).hits
    assert (hit.path, hit.form) == (f"{tmp_path / 'b.tgz'}!data/db", "gzip, tar, SQLite FTS5 index")


def test_members_with_odd_or_repeated_names_are_read_and_stay_inside(tmp_path):
    names = ["same", "same", "../up", str(tmp_path / "absolute")]
    result = scan(
        [tarred(*((name, zipped(f"text number {n} " * 9)) for n, name in enumerate(names)))],
        [f"text number {n} " * 2 for n in range(4)],
    )
    assert ({hit.needle for hit in result.hits}, result.skipped) == ({0, 1, 2, 3}, ())
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize("head", [b"7z\xbc\xaf\x27\x1c", b"PAR1\x15", b"Salted__", b"\x04\x22\x4d\x18"])
@pytest.mark.parametrize("pack", [bytes, gzip.compress, zipped])
def test_a_container_that_cannot_be_decoded_is_never_clean(head, pack):
    assert "cannot decode" in scan([pack(head + bytes(99))], [TEXT]).skipped[0].reason


def test_an_encrypted_zip_is_a_skip():
    data = bytearray(zipped(DATA))
    data[data.index(b"PK\x01\x02") + 8] |= 1
    assert "encrypted" in scan([bytes(data)], [TEXT]).skipped[0].reason


def test_a_decoder_that_crashes_is_a_skip_that_quotes_nothing(tmp_path, monkeypatch):
    def decode(path):
        yield Piece("test form", "here", DATA)
        raise KeyError(TEXT)

    monkeypatch.setattr(scanner, "_formats", lambda: [SimpleNamespace(recognises=lambda *_: True, decode=decode)])
    (tmp_path / "file").write_bytes(b"x")
    for source in (tmp_path, b"x"):
        result = scan([source], [TEXT])
        assert ([hit.form for hit in result.hits], len(result.skipped)) == (["test form"], 1)
        assert "Alice" not in repr(result)


def test_a_file_that_changed_under_its_decoder_is_read_again(tmp_path):
    (tmp_path / "file").write_bytes(gzip.compress(DATA)[:-9])
    (tmp_path / "new").write_bytes(gzip.compress(DATA))
    assert not scan([tmp_path / "file"], ["Bob"]).clean
    result = scan([tmp_path / "file"], ["Bob"], progress=lambda _: (tmp_path / "new").replace(tmp_path / "file"))
    assert result.clean


def test_a_missing_source_is_a_skip(tmp_path):
    assert scan([tmp_path / "none"], [TEXT]).skipped == ((str(tmp_path / "none"), "It does not exist."),)


@posix
def test_unreadable_files_and_folders_are_skips(tmp_path):
    (tmp_path / "file").touch(0)
    if os.access(tmp_path / "file", os.R_OK):
        pytest.skip("root reads everything")
    (tmp_path / "folder").mkdir(0)
    reasons = [skip.reason for skip in scan([tmp_path], [TEXT]).skipped]
    (tmp_path / "folder").chmod(0o700)
    assert reasons == [f"It cannot be read: {os.strerror(errno.EACCES)}."] * 2


@posix
def test_links_are_followed_once_and_special_files_are_passed_over(tmp_path):
    (top := tmp_path / "top").mkdir()
    (tmp_path / "elsewhere").write_bytes(DATA)
    for name, target in {"out": tmp_path / "elsewhere", "loop": top, "device": os.devnull}.items():
        (top / name).symlink_to(target)
    os.mkfifo(top / "fifo")
    result = scan([top, top], [TEXT])
    assert (len(result.hits), result.files, result.size, result.skipped) == (1, 1, len(DATA), ())
    (top / "unmounted").symlink_to(tmp_path / "none")
    (top / "self").symlink_to(top / "self")
    assert len(scan([top], [TEXT]).skipped) == 2


@pytest.mark.parametrize("fate", ["removed", "renamed", "appended"])
def test_a_file_that_vanishes_during_the_walk(tmp_path, fate):
    (tmp_path / "a").write_bytes(DATA)
    (tmp_path / "y").write_bytes(b"read second")
    (tmp_path / "z").write_bytes(b"read first")
    counts = []

    def server(count):
        counts.append(count)
        if len(counts) == 2:
            if fate != "removed":
                with open(tmp_path / ("z" if fate == "appended" else "new"), "ab") as file:
                    file.write(DATA)
            (tmp_path / "a").unlink()

    result = scan([tmp_path], [TEXT], progress=server)
    assert (len(result.hits), result.skipped) == (fate != "removed", ())


def test_files_that_never_stop_moving_are_a_skip(tmp_path):
    names = iter(range(99))

    def server(count=0):
        for path in tmp_path.glob("a*"):
            path.unlink()
        for kind in "az":
            (tmp_path / f"{kind}{next(names)}").write_bytes(b"x")

    server()
    assert "kept moving" in scan([tmp_path], [TEXT], progress=server).skipped[0].reason


@pytest.mark.parametrize("pack", [bytes, lambda data: gzip.compress(data, 1)], ids=["plain", "gzip"])
def test_a_large_file_is_streamed_and_its_progress_adds_up(tmp_path, pack):
    (tmp_path / "file").write_bytes(pack((random.Random(1).randbytes(1 << 12) * (1 << 13)) + DATA))
    counts = []
    scan([b""], [TEXT])
    tracemalloc.start()
    result = scan([tmp_path], [TEXT], progress=counts.append)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert (len(result.hits), sum(counts)) == (1, (tmp_path / "file").stat().st_size)
    assert peak < 8 << 20
