"""Joining values that are split over overflow pages, whether a row still owns them or not.

A deleted cell loses its header, so cells are not parsed. Any page that looks like the start of a
chain is joined to the bytes before each place where its number is written.
"""

from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import chain as concatenated

import numpy as np
from numpy.typing import NDArray

from unghost.scan.formats.sqlite.rows import chain
from unghost.scan.formats.sqlite_pages import Database, Pages, u32
from unghost.scan.model import Piece

_PIECE = 1 << 22
_OVERLAP = 1 << 20
_WHOLE = 4  # A small number is also written by chance. After this many, only the seam is searched again.
_SEAM = 1024


def values(pages: Pages) -> Iterator[Piece]:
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
            parts = concatenated([pages.at(slot)[4:]], chain(pages.lookup(slot), following[slot]))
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
            rest = chain(pages.lookup(slot), number)
            if joins[target] <= _WHOLE and target not in led:
                yield from _pieces(form, pages.where(slot), concatenated([page[:at]], rest))
            else:
                yield Piece(form, pages.where(slot), page[max(at - _SEAM, 0) : at] + next(rest, b"")[:_SEAM])


def across_trunk(database: Database, trunk: int, leaf: int) -> Piece:
    """A freed page that becomes a trunk loses the number of its next. That one is freed next, so it is listed first."""
    seam = database.page(trunk)[-_SEAM:] + database.page(leaf)[4 : 4 + _SEAM]
    return Piece(f"{database.form} overflow pages", database.where(trunk - 1), seam)


def _may_have_cells(page: bytes) -> bool:
    """A trunk of the free list looks like an overflow page, and may have been a leaf before."""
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
