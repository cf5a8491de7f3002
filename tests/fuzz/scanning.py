"""The scanner's decoders, each reached as a scan reaches it: through a file on disk."""

import atexit
import gzip
from functools import cache
from unittest.mock import patch

from unghost.scan import containers
from unghost.scan.files import Opener
from unghost.scan.scanner import Examination, Place
from unghost.scan.search import Search
from unghost.scan.spellings import PLAIN

from . import checksums, scan_seeds
from .mutations import in_place
from .oracle import SECRET, Target, require

_LIMIT = 4 << 20  # Unpacking the real gigabyte is allowed, and would pass for a hang.
_SEGMENT = "000000010000000000000001"


@cache
def _opener():
    """One for all inputs, since starting its process takes longer than most scans."""
    atexit.register((opener := Opener()).close)
    return opener


def examine(data, path):
    """The hits and the skips."""
    path.write_bytes(data)
    search = Search([SECRET, SECRET.upper()])
    with patch.object(containers, "LIMIT", _LIMIT):
        examination = Examination(search, _opener(), len(data), lambda count: None)
        examination.file(path, Place(path.name))
    hits, reasons = search.hits(), " ".join(skip.reason for skip in examination.skipped)
    require(SECRET.encode() not in data or any(hit.form == PLAIN for hit in hits), "Plain bytes are always found.")
    require("MemoryError" not in reasons, "No decoder asks for all memory.")
    require(SECRET not in reasons, "A reason quotes no value.")
    return hits, examination.skipped


def sqlite_database(data, folder):
    return examine(data, folder / "db")


def sqlite_log(data, folder):
    """Two bytes count the pages of the database. The rest is its WAL or its journal."""
    border = 2 + 512 * int.from_bytes(data[:2])
    path = folder / ("db-wal" if data[border:].startswith(b"\x37") else "db-journal")
    try:
        (folder / "db").write_bytes(data[2:border])
        found = examine(data[border:], path)
        examine(data[2:border], folder / "db")
        return found
    finally:
        path.unlink()


def _log_seeds(folder):
    return [(len(main) // 512).to_bytes(2) + main + log for main, log in scan_seeds.sqlite_logs(folder)]


def postgres_table(data, folder):
    return examine(data, folder / "16384")


def postgres_wal(data, folder):
    """What follows the second page is the next segment, into which records run on."""
    (folder / f"{_SEGMENT[:-1]}2").write_bytes(_as_first_page(data[:40], data[2 * 8192 :]))
    return examine(data[: 2 * 8192], folder / _SEGMENT)


def _as_first_page(first, pages):
    return pages and pages[:2] + b"\x03\x00" + pages[4:24] + first[24:] + pages[24:]


def redis_file(data, folder):
    return examine(data, folder / "redis")


def lance_file(data, folder):
    return examine(data, folder / "data.lance")


def compressed(data, folder):
    """These give their bytes before they compare a checksum, so none needs repair."""
    return examine(data, folder / "packed")


def tar(data, folder):
    data = checksums.tar(data)
    return examine(gzip.compress(data, 1, mtime=0) if sum(data) % 4 == 0 else data, folder / "packed")


def zip_file(data, folder):
    return examine(checksums.zip_members(data), folder / "packed")


def _shared(make):
    """Seeds for several targets from one start of a server."""
    made = {}

    def seeds_of(kind):
        def seeds(folder):
            made.update(made or make(folder))
            return made[kind]

        return seeds

    return seeds_of


_postgres, _redis = _shared(scan_seeds.postgres), _shared(scan_seeds.redis)

TARGETS = {
    "sqlite-pages": Target(sqlite_database, scan_seeds.sqlite_pages, in_place),
    "sqlite-log": Target(sqlite_log, _log_seeds, in_place),
    "sqlite-fulltext": Target(sqlite_database, scan_seeds.sqlite_fulltext, in_place),
    "postgres-heap": Target(postgres_table, _postgres("heap"), in_place),
    "postgres-toast": Target(postgres_table, _postgres("toast"), in_place),
    "postgres-wal": Target(postgres_wal, _postgres("wal"), in_place),
    "redis-rdb": Target(redis_file, _redis("rdb"), in_place),
    "redis-aof": Target(redis_file, _redis("aof"), in_place),
    "lance": Target(lance_file, scan_seeds.lance, in_place),
    "compressed": Target(compressed, scan_seeds.compressed, in_place),
    "tar": Target(tar, scan_seeds.tars, in_place),
    "zip": Target(zip_file, scan_seeds.zips, in_place),
}
