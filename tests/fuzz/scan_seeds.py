"""Small files for the scanner, each written by the real program. Most hide `SECRET` from a plain search."""

import bz2
import gzip
import io
import lzma
import random
import sqlite3
import tarfile
import zipfile
import zlib
from contextlib import closing

import pytest

from .oracle import SECRET
from support.stores.langgraph_postgres import cluster
from support.stores.redis import Server

SQUEEZED = f"{SECRET[:20]} {SECRET[10:]} {SECRET} " * 2  # A compressor refers back, so the whole is never spelled out.
_INDEXES = ("fts3(body)", "fts4(body, prefix=2, order=desc)", "fts5(body)", "fts5(body, tokenize=trigram)")


def _connect(path, *pragmas):
    path.unlink(missing_ok=True)
    db = sqlite3.connect(path, isolation_level=None)
    for pragma in ("page_size=512", "secure_delete=OFF", "synchronous=OFF", *pragmas):
        db.execute(f"PRAGMA {pragma}")
    return closing(db)


def _fill(db, table):
    db.execute(f"CREATE VIRTUAL TABLE t USING {table}" if table else "CREATE TABLE t(body)")
    if "fts5" in table:
        db.execute("INSERT INTO t(t, rank) VALUES ('pgsz', 64)")
    long = "." * 530 + SECRET + "." * 488  # The secret crosses from one overflow page to the next.
    for text in (SECRET.upper() if table else long, "a bystander " * 90, "another one"):
        db.execute("INSERT INTO t(body) VALUES (?)", [text])
    db.execute("DELETE FROM t WHERE rowid = 1")


def _database(folder, table, *pragmas):
    with _connect(folder / "seed", *pragmas) as db:
        _fill(db, table)
    return (folder / "seed").read_bytes()


def sqlite_pages(folder):
    return [_database(folder, "", pragma) for pragma in ("auto_vacuum=0", "auto_vacuum=2", "encoding='UTF-16be'")]


def sqlite_fulltext(folder):
    return [_database(folder, table) for table in _INDEXES]


def sqlite_logs(folder):
    """Each with the database that belongs beside it."""
    pairs = []
    for table in ("", _INDEXES[0], _INDEXES[2]):
        for mode, suffix in (("WAL", "wal"), ("PERSIST", "journal")):
            with _connect(folder / "seed", f"journal_mode={mode}") as db:
                _fill(db, table)
                pairs.append(((folder / "seed").read_bytes(), (folder / f"seed-{suffix}").read_bytes()))
            (folder / f"seed-{suffix}").unlink(missing_ok=True)
    return pairs


def postgres(folder):
    """A table's files, its TOAST table's and the WAL, for each compression."""
    draw, found = random.Random(1), {"heap": [], "toast": [], "wal": []}
    words = [draw.randbytes(4).hex() for _ in range(60)]
    texts = [SQUEEZED * 20, " ".join(draw.choices(words, k=2000)) + SQUEEZED]
    with cluster(folder, wal_keep_size="64MB") as made:
        sql, data = made.primary.sql, made.primary.folder
        for method, images in (("pglz", "pglz"), ("lz4", "lz4"), ("pglz", "zstd")):
            sql(f"DROP TABLE IF EXISTS t; CREATE TABLE t (v text COMPRESSION {method})")
            sql("INSERT INTO t SELECT unnest(%s::text[])", texts)
            sql("SELECT pg_switch_wal(); CHECKPOINT")
            sql(f"SET wal_compression = {images}; INSERT INTO t SELECT v || '.' FROM t")
            segment = data / "pg_wal" / sql("SELECT pg_walfile_name(pg_switch_wal())")[0][0]
            found["wal"].append(segment.read_bytes()[: 3 * 8192])
            paths = "SELECT pg_relation_filepath(oid), pg_relation_filepath(reltoastrelid) FROM pg_class"
            for kind, path in zip(("heap", "toast"), sql(f"{paths} WHERE relname = 't'")[0], strict=True):
                found[kind].append((data / path).read_bytes())
    return found


def redis(folder):
    """A snapshot of each type, and the commands that made and restored them."""
    writes = [
        ("SET", "k", SQUEEZED, "EX", 1000),
        ("SADD", "k", 7, 1 << 40),
        ("SADD", "k", SQUEEZED, 7),
        ("HSET", "k", "a", -4000, "b", 1 << 20),
        ("HSET", "k", "a", SQUEEZED),
        ("RPUSH", "k", SQUEEZED, 100, 30_000),
        ("ZADD", "k", 1.5, SQUEEZED),
        ("XADD", "k", "1-1", "a", SQUEEZED),
    ]
    snapshots = []
    with Server(folder, "--appendonly", "yes", "--appendfsync", "always", "--aof-timestamp-enabled", "yes") as server:
        client = server.client
        for write in writes:
            client.delete("k")
            client.execute_command(*(str(part).replace(SECRET, SECRET.upper()) for part in write))
            if write[0] == "XADD":
                client.xgroup_create("k", "group", "0")
                client.xreadgroup("group", "consumer", {"k": ">"})
            client.restore("copy", 0, client.dump("k"), replace=True)
            client.save()
            snapshots.append((folder / "dump.rdb").read_bytes())
        commands = next(folder.rglob("*.incr.aof")).read_bytes()
    # Redis 6 wrote ziplists, and a module writes what it likes.
    older = (
        b"REDIS0009\x0a\x01k\x12"
        + bytes(10)
        + b"\x00\x02hi\x04\xfe\x9c\xff\xf7\x01\x02\x07\x05\x01x\x00\xff"
        + bytes(8)
    )
    return {"rdb": [*snapshots, older], "aof": [commands, snapshots[0] + commands[:600]]}


def lance(folder):
    files, arrow = pytest.importorskip("lance.file"), pytest.importorskip("pyarrow")
    squeezed = arrow.field("text", arrow.string(), metadata={"lance-encoding:compression": "zstd"})
    tables = [
        arrow.table({"text": [SQUEEZED * 40, None, "a bystander"]}, arrow.schema([squeezed])),
        arrow.table({"word": ["one", "two"] * 100, "number": range(200)}),
        arrow.table(
            {
                "nested": [{"in": [SECRET]}, {"in": []}],
                "vector": arrow.array([[0.5, 2], None], arrow.list_(arrow.float32(), 2)),
            }
        ),
    ]
    found = []
    for version in ("2.0", "2.1", "2.2"):
        for table in tables:
            with files.LanceFileWriter(str(folder / "seed"), table.schema, version=version) as writer:
                writer.write_batch(table)
            found.append((folder / "seed").read_bytes())
    return found


def compressed(folder):
    squeezers = [gzip.compress, bz2.compress, lzma.compress, zlib.compress, pytest.importorskip("zstandard").compress]
    return [squeeze(b"a bystander " * 9) + squeeze(SQUEEZED.encode()) for squeeze in squeezers]


def tar_of(members, layout=tarfile.PAX_FORMAT):
    with tarfile.open(fileobj=(file := io.BytesIO()), mode="w", format=layout) as archive:
        for name, content in members.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        end = file.tell() + 1024
    return file.getvalue()[:end]


def zip_of(members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content, method)
    return file.getvalue()


def tars(folder):
    members = {"a": b"a bystander", "folder/" * 20 + "é.gz": gzip.compress(SQUEEZED.encode(), mtime=0)}
    return [tar_of(members, layout) for layout in (tarfile.PAX_FORMAT, tarfile.GNU_FORMAT)]


def zips(folder):
    members = {"a": b"a bystander", "folder/é": SQUEEZED.encode(), "zeros": bytes(1 << 16)}
    methods = (zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA)
    return [*(zip_of(members, method) for method in methods), zip_of({"in.zip": zip_of(members)}, zipfile.ZIP_BZIP2)]
