"""Posting receipts to the policy's webhook: those of open cases, and those that close one.

The body is the receipt's JSON, so the receiver verifies it with the home's public key. A cursor
in the home says how far delivery got, so every receipt arrives in order and at least once.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from urllib.parse import urlsplit

from msgspec import Struct

from unghost.guard import case_store
from unghost.ledger.receipts import Receipt
from unghost.store import reserved
from unghost.store.home import Home
from unghost.store.storage import Storage

_AREA, _KEY = ("webhook",), "cursor"
_TIMEOUT = 3.0
_PAUSES = (0.1, 0.4)
_REST = 60.0  # After a failure, forgets leave the next try to a sweep for this long.


class _Cursor(Struct):
    position: int = 0
    failed_at: float = 0.0


def deliver(home: Home, sleep: Callable[[float], None], *, insist: bool) -> int:
    """Returns how many receipts are still undelivered, or 1 without counting while it rests after a failure."""
    url, now, cursor = home.read(lambda storage: (storage.policy.webhook, storage.clock(), _cursor(storage)))
    if url is None:
        return 0
    if not insist and cursor.failed_at <= now < cursor.failed_at + _REST:
        return 1
    after = home.read(lambda storage: list(storage.journal.receipts_after(cursor.position)))
    due = [receipt for receipt in after if not receipt.complete or receipt.supersedes]
    while due and _post(url, due[0], sleep):
        due.pop(0)
    if after:
        reached = _position(due[0]) - 1 if due else _position(after[-1])
        with home.exclusive() as storage, storage.transaction() as claims:
            moved = _Cursor(max(reached, _cursor(storage).position), now if due else 0.0)
            reserved.put(storage, claims, {(_AREA, _KEY): case_store.encode(moved)})
    return len(due)


def _position(receipt: Receipt) -> int:
    return receipt._statement.ledger.position


def _cursor(storage: Storage) -> _Cursor:
    raw = reserved.get(storage, _AREA, _KEY)
    return case_store.decode(raw, _Cursor) if raw else _Cursor()


def _post(url: str, receipt: Receipt, sleep: Callable[[float], None]) -> bool:
    import http.client  # It follows no redirect, so a receipt goes only where the policy says.

    parts = urlsplit(url)
    connect = http.client.HTTPSConnection if parts.scheme == "https" else http.client.HTTPConnection
    target = f"{parts.path or '/'}{'?' if parts.query else ''}{parts.query}"
    headers = {"Content-Type": "application/json", "Idempotency-Key": receipt.id}
    for pause in (*_PAUSES, None):
        with suppress(OSError, http.client.HTTPException), closing(connect(parts.netloc, timeout=_TIMEOUT)) as link:
            link.request("POST", target, receipt.to_json(), headers)
            if 200 <= link.getresponse().status < 300:
                return True
        if pause:
            sleep(pause)
    return False
