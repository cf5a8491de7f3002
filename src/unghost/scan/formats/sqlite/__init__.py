"""SQLite databases, write-ahead logs and journals.

SQLite itself shows only what is live, and opening a database can change it. So this reads the pages.
It has `read` in place of a format's `decode`: only the scan's `Opener` may open a file on which SQLite holds locks.
"""

from collections.abc import Iterator
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import BinaryIO

from unghost.scan.formats import sqlite_fulltext
from unghost.scan.formats.sqlite import overflow
from unghost.scan.formats.sqlite_pages import JOURNAL, WAL, Database, Journal, Log, Pages
from unghost.scan.model import IndexedTerms, IndexedText, Piece
from unghost.scan.reading import SQLITE, Opener


def recognises(path: Path, head: bytes) -> bool:
    # With journal_mode=PERSIST a commit zeroes the journal's header and leaves its pages.
    return head.startswith((SQLITE, JOURNAL, *WAL)) or (path.name.endswith("-journal") and head[:28] == bytes(28))


def read(file: BinaryIO, path: Path | None, opener: Opener) -> Iterator[Piece | IndexedText | IndexedTerms]:
    head = file.read(16)
    with ExitStack() as stack:

        def beside(name: str, magic: tuple[bytes, ...]) -> BinaryIO | None:
            with suppress(FileNotFoundError):
                if path and name != path.name and path.with_name(name).is_file():
                    other = stack.enter_context(opener.open(path.with_name(name)))
                    return other if other.read(16).startswith(magic) else None
            return None

        name = path.name if path else ""
        if head == SQLITE:
            database, log = Database(file), beside(f"{name}-wal", WAL)
            yield from _free_pages(database)
            yield from overflow.values(database)
            yield from sqlite_fulltext.of_database(database, Log(log, database).current() if log else database.page)
            return
        main = beside(name.rpartition("-")[0] or name, (SQLITE,))
        behind = Database(main) if main else None
        pages: Pages = Log(file, behind) if head.startswith(WAL) else Journal(file, behind)
        for slot, page in pages.all():
            yield Piece(pages.form, pages.where(slot), page)
        yield from overflow.values(pages)
        current = (pages.current() if isinstance(pages, Log) else behind.page) if behind else None
        yield from sqlite_fulltext.of_log(pages, current)


def _free_pages(database: Database) -> Iterator[Piece]:
    """The raw bytes have these too. This says that no row holds them."""
    for trunk, leaves in database.trunks():
        for number in (trunk, *leaves):
            yield Piece("SQLite free page", f"page {number:,}", database.page(number))
        if leaves:
            yield overflow.across_trunk(database, trunk, leaves[0])
