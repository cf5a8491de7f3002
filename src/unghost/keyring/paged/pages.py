"""Slots in pages of 256, each one secret, and a process's cache of them."""

import base64
import binascii
import random
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from typing import NamedTuple, TypeVar

from unghost.errors import KeyringError
from unghost.keyring import slots
from unghost.keyring.paged import parallel
from unghost.keyring.paged.store import Conflict, PageStore, WentBack, caught_up

FORMAT = 1
SLOTS = 256
BYTES = SLOTS * slots.SIZE

_MOST_CACHED = 4096  # 64 MiB
_TRIES = 24

_T = TypeVar("_T")


class Page(NamedTuple):
    version: int
    raw: bytes

    def slot(self, number: int) -> bytes:
        return get(self.raw, number)


def by_page(items: Iterable[_T], slot: Callable[[_T], int]) -> dict[int, list[_T]]:
    grouped = defaultdict(list)
    for item in items:
        grouped[slot(item) // SLOTS].append(item)
    return grouped


def get(raw: bytes | bytearray, number: int) -> bytes:
    at = number % SLOTS * slots.SIZE
    return bytes(raw[at : at + slots.SIZE])


def put(raw: bytearray, number: int, content: bytes, offset: int = 0) -> None:
    at = number % SLOTS * slots.SIZE + offset
    raw[at : at + len(content)] = content


class Pages:
    """Without a cache, so any thread may use it."""

    def __init__(self, store: PageStore, home: bytes) -> None:
        self._store, self._home = store, home.hex()

    def fetch(self, number: int) -> Page:
        secret = caught_up(self._store.timing, partial(self._store.read, page_name(number)))
        if secret is None:
            raise self._store.error(f"has lost page {number} of the keyring. Nothing was forgotten by that")
        if (secret.data.get("format"), secret.data.get("home")) != (FORMAT, self._home):
            raise self._store.error(f"has a page {number} that is damaged, or is another home's")
        try:
            raw = base64.b64decode(secret.data["slots"], validate=True)
        except (KeyError, TypeError, ValueError, binascii.Error):
            raw = b""
        if len(raw) != BYTES:
            raise self._store.error(f"has a page {number} that is damaged")
        return Page(secret.version, raw)

    def create(self, number: int, raw: bytes) -> Page:
        """Make a page. One that a crash left behind is kept, since a key must never be replaced."""
        try:
            return self.write(number, raw, 0)
        except Conflict:
            return self.fetch(number)

    def change(self, number: int, edit: Callable[[Page, bytearray], object]) -> Page:
        """Edit a page by check-and-set.

        It is never taken from a cache, since a restored snapshot uses the same version numbers again.
        """
        for tried in range(_TRIES):
            page = self.fetch(number)
            edit(page, raw := bytearray(page.raw))
            try:
                return page if raw == page.raw else self.write(number, bytes(raw), page.version)
            except Conflict:  # Clients that have just started share a page.
                time.sleep(random.uniform(0, 0.005 * tried))
        raise self._store.error(f"has a page {number} that keeps changing")

    def destroy_older(self, number: int, page: Page, *, first_try: bool) -> bool:
        try:
            return self._store.destroy_before(page_name(number), page.version, first_try=first_try)
        except WentBack as error:
            if error.emptied:  # We took the restored page for an older version, and ours is the only copy left.
                with suppress(Conflict):
                    self.write(number, page.raw, error.emptied)
            raise

    def write(self, number: int, raw: bytes, after: int) -> Page:
        data = {"format": FORMAT, "home": self._home, "slots": base64.b64encode(raw).decode()}
        return Page(self._store.write(page_name(number), data, after), raw)


class Cache:
    def __init__(self, pages: Pages) -> None:
        self._pages = pages
        self._known: dict[int, Page] = {}

    def get(self, number: int) -> Page:
        return self._known.get(number) or self.fetch(number)

    def fetch(self, number: int) -> Page:
        self._known.pop(number, None)
        return self.keep(number, self._pages.fetch(number))

    def fill(self, numbers: Iterable[int]) -> None:
        """Fetch those of the pages that are not cached, together."""
        if lacking := [number for number in numbers if number not in self._known]:
            for number, page in parallel.each(self._pages.fetch, lacking[:_MOST_CACHED]).items():
                self.keep(number, page)

    def keep(self, number: int, page: Page) -> Page:
        if len(self._known) >= _MOST_CACHED:
            del self._known[next(iter(self._known))]
        self._known[number] = page
        return page

    def drop(self, numbers: Iterable[int] | None) -> None:
        """Drop these pages, or for None all of them."""
        for number in list(self._known) if numbers is None else numbers:
            self._known.pop(number, None)


def page_name(number: int) -> str:
    return f"pages/{number}"


# Labels on their way to the server. A write does not wait for its record's.


class Pending(NamedTuple):
    slot: int
    id: bytes  # Of the key. After a restored snapshot the slot may have another.
    label: bytes


class Labels:
    def __init__(self, store: Pages, delay: float) -> None:
        self._store, self._delay, self._closed = store, delay, threading.Event()
        self._pending: dict[int, list[Pending]] = {}  # By page.
        self._adding, self._sending = threading.Lock(), threading.Lock()
        self._timer: threading.Thread | None = None

    def add(self, labels: list[Pending]) -> None:
        with self._adding:
            for number, some in by_page(labels, lambda label: label.slot).items():
                self._pending.setdefault(number, []).extend(some)

    def send_soon(self) -> None:
        with self._adding:
            if self._timer is None:
                # No daemon, so that a program which ends without closing its memory still sends them.
                timer = threading.Thread(target=self._on_time, name="unghost-keys-labels", daemon=False)
                with suppress(RuntimeError):  # No thread starts once the program is ending.
                    timer.start()
                    self._timer = timer

    def send(self) -> None:
        """Write the pending labels to their pages. Those that fail stay for the next time."""
        with self._sending:
            for number in list(self._pending):
                with self._adding:
                    labels = self._pending.pop(number)
                try:
                    self._store.change(number, partial(_apply, labels))
                except BaseException:
                    self.add(labels)
                    raise

    def take_along(self, number: int, page: Page, raw: bytearray) -> None:
        """Add the pending labels to a page that is being written anyway.

        They stay pending, and sending them then changes nothing.
        """
        _apply(list(self._pending.get(number, ())), page, raw)

    def close(self) -> None:
        self._closed.set()
        with suppress(KeyringError):  # A key scan puts them back.
            self.send()

    def _on_time(self) -> None:
        due = time.monotonic() + self._delay
        while threading.main_thread().is_alive() and (left := due - time.monotonic()) > 0:
            if self._closed.wait(min(left, 0.1)):
                return
        with self._adding:
            self._timer = None
        with suppress(KeyringError):
            self.send()


def _apply(labels: list[Pending], page: Page, raw: bytearray) -> None:
    for number, identity, label in labels:
        if slots.decode(number, page.slot(number)).id == identity:
            put(raw, number, label, slots.LABEL_AT)
