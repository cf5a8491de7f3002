"""Posting receipts to the policy's webhook: those of open cases and those that close one, or all.

The body is the receipt's JSON, so the receiver verifies it with the home's public key. A cursor
in the home says how far delivery got, so every receipt arrives in order and at least once.
"""

from collections.abc import Callable
from contextlib import closing, suppress
from urllib.parse import urlsplit

from msgspec import Struct

from unghost.guard import case_store
from unghost.ledger.chain import Operation
from unghost.ledger.receipts import Receipt, statement_of, without_parts
from unghost.store.guard_port import GuardPort, HomeState
from unghost.store.memory import Memory

_AREA, _KEY = ("webhook",), "cursor"
_TIMEOUT = 3.0
_PAUSES = (0.1, 0.4)
_REST = 60.0  # After a failure, forgets leave the next try to a sweep for this long.


class _Cursor(Struct):
    position: int = 0
    failed_at: float = 0.0


def deliver(memory: Memory, sleep: Callable[[float], None], *, insist: bool) -> int:
    """Post what is due. Returns how many are still undelivered, or 1 without counting while it rests."""
    port = GuardPort(memory)
    url, now, cursor = port.read(lambda home: (home.policy.webhook, home.clock(), _cursor(home)))
    wants_all = port.policy.webhook_all
    if url is None:
        return 0
    if not insist and cursor.failed_at <= now < cursor.failed_at + _REST:
        return 1
    after = port.read(lambda home: home.receipts_after(cursor.position))
    requests = {receipt.id for receipt in after if wants_all and statement_of(receipt).operation != Operation.EXPIRE}
    due = [each for each in without_parts(after) if not each.complete or each.supersedes or each.id in requests]
    while due and _post(url, due[0], sleep):
        due.pop(0)
    if after:
        reached = statement_of(due[0]).ledger.position - 1 if due else statement_of(after[-1]).ledger.position
        with port.locked() as home, home.transaction():
            moved = _Cursor(max(reached, _cursor(home).position), now if due else 0.0)
            home.put({(_AREA, _KEY): case_store.encode(moved)})
    return len(due)


def _cursor(home: HomeState) -> _Cursor:
    return case_store.load(home, _AREA, _KEY, _Cursor) or _Cursor()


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
