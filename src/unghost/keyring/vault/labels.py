"""Labels on their way to Vault. A write does not wait for its record's."""

import threading
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from unghost.errors import KeyringError
from unghost.keyring import slots
from unghost.keyring.vault import pages
from unghost.keyring.vault.pages import Page, Pages

DELAY = 0.25


class Pending(NamedTuple):
    slot: int
    id: bytes  # Of the key. After a restored snapshot the slot may have another.
    label: bytes


class Labels:
    def __init__(self, store: Pages) -> None:
        self._store = store
        self._pending: dict[int, list[Pending]] = {}  # By page.
        self._adding, self._sending = threading.Lock(), threading.Lock()
        self._timer: threading.Timer | None = None

    def add(self, labels: list[Pending]) -> None:
        with self._adding:
            for number, some in pages.by_page(labels, lambda label: label.slot).items():
                self._pending.setdefault(number, []).extend(some)

    def send_soon(self) -> None:
        with self._adding:
            if self._timer is None:
                # No daemon, so that a program which ends without closing its memory still sends them.
                self._timer = threading.Timer(DELAY, self._on_time)
                self._timer.name, self._timer.daemon = "unghost-vault-labels", False
                self._timer.start()

    def send(self) -> None:
        """What fails stays for the next time."""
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
        """For a page that is being written anyway. They stay pending, and sending them then changes nothing."""
        _apply(list(self._pending.get(number, ())), page, raw)

    def close(self) -> None:
        if timer := self._timer:
            timer.cancel()
        with suppress(KeyringError):  # A survey puts them back.
            self.send()

    def _on_time(self) -> None:
        with self._adding:
            self._timer = None
        with suppress(KeyringError):
            self.send()


def _apply(labels: list[Pending], page: Page, raw: bytearray) -> None:
    for number, identity, label in labels:
        if slots.decode(number, page.slot(number)).id == identity:
            pages.put(raw, number, label, slots.LABEL_AT)
