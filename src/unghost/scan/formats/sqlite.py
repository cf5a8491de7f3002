"""SQLite databases, write-ahead logs and journals.

SQLite itself shows only what is live, and opening a database can change it. So this reads the pages.
It has `read` in place of a format's `decode`: only the scan's `Opener` may open a file on which SQLite holds locks.

Values that are split over overflow pages are joined, whether a row still owns them or not. A deleted cell loses its
header, so cells are not parsed for this. Any page that looks like the start of a chain is joined to the bytes before
each place where its number is written.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, suppress
from itertools import chain
from pathlib import Path
from typing import BinaryIO

import numpy as np
from numpy.typing import NDArray

from unghost.scan.files import SQLITE, Opener
from unghost.scan.formats import sqlite_fulltext
from unghost.scan.formats.sqlite_pages import JOURNAL, WAL, Database, Journal, Log, Pages, overflow_chain, u32
from unghost.scan.model import IndexedTerms, IndexedText, Piece

_PIECE = 1 << 22
_OVERLAP = 1 << 20
_WHOLE = 4  # A small number is also written by chance. After this many, only the seam is searched again.
_SEAM = 1024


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
            yield from _overflow_values(database)
            yield from sqlite_fulltext.of_database(database, Log(log, database).current() if log else database.page)
            return
        main = beside(name.rpartition("-")[0] or name, (SQLITE,))
        behind = Database(main) if main else None
        pages: Pages = Log(file, behind) if head.startswith(WAL) else Journal(file, behind)
        for slot, page in pages.all():
            yield Piece(pages.form, pages.where(slot), page)
        yield from _overflow_values(pages)
        current = (pages.current() if isinstance(pages, Log) else behind.page) if behind else None
        yield from sqlite_fulltext.of_log(pages, current)


def _free_pages(database: Database) -> Iterator[Piece]:
    """Yield the pages on the free list. The raw bytes have them too, but a hit here says that no row holds it."""
    for trunk, leaves in database.trunks():
        for number in (trunk, *leaves):
            yield Piece("SQLite free page", f"page {number:,}", database.page(number))
        if leaves:
            yield _across_trunk(database, trunk, leaves[0])


def _across_trunk(database: Database, trunk: int, leaf: int) -> Piece:
    """Join the end of a free list's trunk to the start of its first leaf.

    A freed page that becomes a trunk loses the number of its next. That one is freed next, so it is listed first.
    """
    seam = database.page(trunk)[-_SEAM:] + database.page(leaf)[4 : 4 + _SEAM]
    return Piece(f"{database.form} overflow pages", database.where(trunk - 1), seam)


def _overflow_values(pages: Pages) -> Iterator[Piece]:
    form = f"{pages.form} overflow pages"
    # An overflow page starts with the number of the next. Any other starts with a byte that makes that too large.
    limit = max(max(pages.numbers, default=0), len(pages.behind.numbers) if pages.behind else 0)
    limit = min(limit, 1 << 25)
    following = {slot: u32(page) for slot, page in pages.all() if u32(page) <= limit and page.strip(b"\0")}
    if not following:
        return
    led = {pages.slot_of(number, slot) for slot, number in following.items()}
    for slot in following.keys() - led:
        if following[slot]:
            parts = chain([pages.at(slot)[4:]], overflow_chain(pages.lookup(slot), following[slot]))
            yield from _pieces(form, pages.where(slot), parts)
    # A page that another seems to lead to can be a start too, since freed pages keep stale numbers.
    starts = np.zeros(limit + 1, bool)
    starts[[pages.numbers[slot] for slot in following if 1 < pages.numbers[slot] <= limit]] = True
    joins: Counter[int | None] = Counter()
    for slot, page in pages.all():
        if slot in following and not _may_have_cells(page):
            continue
        for at, number in _pointers(page, starts):
            target = pages.slot_of(number, slot)
            joins[target] += 1
            rest = overflow_chain(pages.lookup(slot), number)
            if joins[target] <= _WHOLE and target not in led:
                yield from _pieces(form, pages.where(slot), chain([page[:at]], rest))
            else:
                yield Piece(form, pages.where(slot), page[max(at - _SEAM, 0) : at] + next(rest, b"")[:_SEAM])


def _may_have_cells(page: bytes) -> bool:
    """Whether a page that looks like an overflow page may still have cells.

    A trunk of the free list looks like an overflow page, and may have been a leaf before.
    """
    return u32(page, 4) < len(page) // 4


def _pointers(page: bytes, starts: NDArray[np.bool_]) -> list[tuple[int, int]]:
    if len(page) < 16:
        return []
    numbers = np.ndarray(len(page) - 3, ">u4", page, 0, (1,)).astype(np.uint32)
    places = np.flatnonzero((numbers > 1) & (numbers < len(starts)))
    places = places[starts[numbers[places]] & (places > 8)]
    return list(zip(places.tolist(), numbers[places].tolist(), strict=True))


def _pieces(form: str, where: str, parts: Iterable[bytes]) -> Iterator[Piece]:
    waiting = bytearray()
    for part in parts:
        waiting += part
        if len(waiting) >= _PIECE:
            yield Piece(form, where, bytes(waiting))
            del waiting[:-_OVERLAP]
    yield Piece(form, where, bytes(waiting))
