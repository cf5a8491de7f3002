"""Forgetting quarantined keys, and releasing each once every node is shown to miss it.

1. Forget under the item's token. Unless the fast path applies, do it once more.
2. If the contract says that reads see the tombstone, hold the back end to that at once.
3. Wait for the lag, then read every node. A value means another forget, with back-off.
   Before each forget, ask whether a legal hold covers the record by now.
4. At the deadline, what is not released stays quarantined, for a sweep in any process.

Every step loads its items under their keys' locks, so none can forget a record that was
written after another process released the key. Nothing sleeps with a lock.
"""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from time import sleep
from typing import Any

import msgspec
from msgspec.structs import replace

from unghost.errors import BackendError, InvalidInput
from unghost.guard import holds, verification
from unghost.guard.case_store import CaseStore, Item, Phase, Witness, discover
from unghost.guard.client import BackendClient, Nodes
from unghost.guard.evidence import ReadCheck, is_behind, look
from unghost.guard.protocol import latest_claims, read_answer
from unghost.guard.witness import capture, fingerprint, is_ghost_of
from unghost.rules.contract import Contract, allows_fast_path
from unghost.rules.verdict import Attestation, Places

DEFAULT_WAIT = 2.0

_FIRST_PAUSE, _LONGEST_PAUSE = 0.005, 0.04


@dataclass(frozen=True)
class Time:
    now: Callable[[], float]
    sleep: Callable[[float], None]

    @classmethod
    def of(cls, clock: Callable[[], float]) -> "Time":
        """Wait with the clock's own `sleep`, if it has one."""
        return cls(clock, getattr(clock, "sleep", sleep))


class Quarantine:
    def __init__(self, store: CaseStore, client: BackendClient, time: Time) -> None:
        self._store, self._client, self._time = store, client, time
        self._distrusted = store.notes(client).distrusted
        self._restored_at = store.restored_at()
        self._contract = Contract()
        self._nodes = Nodes((), balanced=True)
        self._pending: list[Item] = []
        self._pause = _FIRST_PAUSE
        self._broken = False
        self.read_checks: dict[str, ReadCheck] = {}

    def begin(self, items: list[Item], max_wait: float) -> None:
        with self._store.locked(self._client, (item.name for item in items)):
            self._pending = [item for item in self._store.reload(self._client, items) if item.in_progress]
            for item in self._pending:
                item.patience = item.patience or max_wait or DEFAULT_WAIT
            self._send(self._pending)  # 1
            fast = all(allows_fast_path(self._contract, self._lag(item, observed=True)) for item in self._pending)
            if not fast:
                self._send([item for item in self._pending if item.sent_at is not None], barrier=False)
            self._store.save(self._client, self._pending)
            self._pending = [item for item in self._pending if item.in_progress]
            if self._contract.sync_tombstone:
                self._test_contract(release=fast and self._nodes.balanced)  # 2

    def poll(self, *, last: bool) -> None:
        """Read the keys whose lag has passed. At the deadline read all, for the evidence."""
        with self._store.locked(self._client, (item.name for item in self._pending)):
            self._pending = [item for item in self._store.reload(self._client, self._pending) if item.in_progress]
            if any(read_check.silent for read_check in self.read_checks.values()):
                self._nodes = discover(self._store, self._client)  # A node may be back.
            behind = tuple(
                f"{self._client.label(each)} has not applied it" for each in self._nodes.replicas if is_behind(each)
            )
            changed = [item for item in self._pending if self._check(item, behind, last)]  # 3
            self._store.save(self._client, changed)  # Before any write-back, which must not be taken for a ghost.
            again = [item for item in changed if item.quarantined]
            self._send(again)
            self._store.save(self._client, again)
            self._pending = [item for item in self._pending if item.in_progress]

    def next_poll(self) -> float | None:
        """Return when to poll again, or None if there is no more to do."""
        if not self.may_poll:
            return None
        now, soonest = self._time.now(), min(map(self._settles_at, self._pending))
        if soonest > now:
            return soonest
        pause, self._pause = self._pause, min(2 * self._pause, _LONGEST_PAUSE)
        return now + pause

    @property
    def may_poll(self) -> bool:
        return bool(self._pending) and not self._broken

    def _check(self, item: Item, behind: Places, last: bool) -> bool:
        """Read one item on every node. Returns whether it moved on, or needs sending again."""
        if item.sent_at is None:
            why = f" ({refusal.rstrip('.')})" if (refusal := self._client.refusals.get(item.name)) else ""
            silent = (f"{self._client.label()} did not take the forget{why}",)
            self.read_checks[item.id] = ReadCheck(silent=silent, within_lag=True)
            return True
        early = bool(behind) or self._time.now() < self._settles_at(item)
        if early and not last:
            return False
        if item.phase is Phase.WRITE_BACK:
            clean = fingerprint(_clean(item))
            seen = look(self._client, self._nodes, item, lambda value: fingerprint(value) != clean)
            seen = ReadCheck((), seen.silent + tuple(f"{node} lacks the clean value" for node in seen.readable))
        else:
            seen = look(self._client, self._nodes, item, self._is_old(item))
        self.read_checks[item.id] = read_check = ReadCheck(
            seen.readable, seen.silent + behind, early, self._nodes.names
        )
        item.matched |= bool(read_check.readable)
        if read_check.clear:
            self._advance(item)
        return read_check.clear or bool(read_check.readable)

    def _is_certain(self, item: Item) -> bool:
        """Whether any value on the key must be the forgotten one. If not, only the witness may be forgotten.

        After a restore of the home, the key may have been released and written again. And after a failover, a
        restart or a move, the back end may have other data than the item was opened on.
        """
        return not item.replaced and (item.restored_at, item.opener) == (self._restored_at, self._client.opener)

    def _is_old(self, item: Item) -> Callable[[Any], bool]:
        # In other data, another value may be a bystander's or an earlier version. It is neither deleted nor cleared.
        same_data = item.opener == self._client.opener
        if same_data and not self._is_certain(item) and ((witness := self._witness(item)) or not item.matched):
            return partial(is_ghost_of, witness)
        return lambda value: value is not None  # With the witness past its limit, no value can be cleared.

    def _witness(self, item: Item) -> Witness | None:
        return self._store.witnesses(self._client, [item]).get(item.id)

    def _may_forget(self, item: Item) -> bool:
        if self._is_certain(item):
            return True
        is_ghost = partial(is_ghost_of, self._witness(item))
        if item.opener != self._client.opener:
            try:  # The delete goes to the primary, so what that has decides.
                there = capture(self._client, Nodes((), self._nodes.balanced), item.name)
                if not there or holds.is_witnessed(self._store, self._client, item, there):
                    return True
                if is_ghost(self._client.read(item.name)):
                    return True
            except BackendError:
                return False
        elif look(self._client, self._nodes, item, is_ghost).readable:
            return True
        item.sent_at = self._time.now() if item.sent_at is None else item.sent_at
        return False

    def _advance(self, item: Item) -> None:
        if item.phase is Phase.FORGET and item.keep and item.clean is not None:
            item.phase, item.sent_at, item.rewritten = Phase.WRITE_BACK, None, True
            self.read_checks[item.id] = ReadCheck(within_lag=True)
        else:
            item.phase, item.clean = Phase.RELEASED, None

    def _send(self, items: list[Item], *, barrier: bool = True) -> None:
        spared = holds.review(self._store, self._client, items)
        items = [item for item in items if item.in_progress]
        for item in items:
            with suppress(BackendError, InvalidInput):
                self._write_clean(item)
            if item.id in spared and not item.matched and item.sent_at is None:
                item.sent_at = self._time.now()  # No node showed a record. Reading them all again needs no delete.
        due = [item for item in items if item.phase is Phase.FORGET and item.id not in spared]
        forgetting = [item for item in due if self._may_forget(item)]
        self._store.port.require_key_locks()
        # Of several items on one key the newest has the token that is not spent.
        answers = self._client.forget({item.name: item.token for item in forgetting})
        for item in forgetting:
            if item.name in answers:
                self._note(item, answers[item.name])
        if items and barrier:
            self._nodes = discover(self._store, self._client)  # After the forget, so that `applied` covers it.

    def _write_clean(self, item: Item) -> None:
        if item.phase is Phase.OVERWRITE:
            self._client.write(item.name, _clean(item))
            item.restart(Phase.FORGET)  # After a crash, the earlier token may have been spent.
        elif item.phase is Phase.WRITE_BACK and item.sent_at is None:
            if self._client.read(item.name) is None:  # Otherwise it was written just before a crash.
                self._client.write(item.name, _clean(item))
            item.sent_at = self._time.now()

    def _note(self, item: Item, returned: Any) -> None:
        answer = read_answer(returned)
        if not self._distrusted:
            self._contract = self._client.contract or answer.contract
        item.sent_at = self._time.now() if item.sent_at is None else item.sent_at
        item.lag = max((lag for lag in (item.lag, answer.lag) if lag is not None), default=None)
        item.claims = latest_claims([item.claims or answer.claims, answer.claims])
        item.record_id = answer.record_id or item.record_id
        item.matched |= answer.claims.attestation is not Attestation.NONE

    def _test_contract(self, *, release: bool) -> None:
        sent = [item for item in self._pending if item.phase is Phase.FORGET and item.sent_at is not None]
        witnesses = self._store.witnesses(self._client, sent)
        for item in sent:
            values: list[Any] = []
            with suppress(BackendError):
                values.append(self._client.read(item.name))
            if values and is_ghost_of(witnesses.get(item.id), values[0]):
                self.read_checks[item.id], self._broken = ReadCheck(readable=(self._client.label(),)), True
            elif release and values and values[0] is None:
                self.read_checks[item.id] = ReadCheck()
                self._advance(item)
        if self._broken:
            self._store.change_notes(self._client, lambda notes: replace(notes, distrusted=True))
        if release:
            self._store.save(self._client, sent)
            self._pending = [item for item in self._pending if item.quarantined]

    def _lag(self, item: Item, *, observed: bool = False) -> float | None:
        """Return the lag to wait out, or None if unknown. A replica that says when it has caught up adds none."""
        if self._nodes.balanced:
            return item.lag
        asked = [each for each in self._nodes.replicas if observed or (each.read and not each.applied)]
        lags = [each.lag_ms for each in asked]
        return None if None in lags else max([item.lag or 0.0, *(lag / 1000 for lag in lags if lag)])

    def _settles_at(self, item: Item) -> float:
        lag = self._lag(item)
        wait = item.patience - verification.last_run_margin(item.patience) if lag is None else lag
        return 0.0 if item.sent_at is None else item.sent_at + wait


def wait_out(quarantines: list[Quarantine], time: Time, max_wait: float) -> None:
    """Poll until every key is released or the deadline has come. All back ends share this one wait."""
    deadline, slept = time.now() + max_wait, 0.0
    while True:
        last = time.now() >= deadline or slept > max_wait  # The clock may stand still, or be set back.
        for quarantine in quarantines:
            if quarantine.may_poll:
                quarantine.poll(last=last)
        moments = [moment for quarantine in quarantines if (moment := quarantine.next_poll()) is not None]
        if last or not moments:
            return  # 4
        # A hair more, so that rounding cannot leave the clock just short of the moment for ever.
        pause = max(min(*moments, deadline) - time.now(), 1e-6)
        time.sleep(pause)
        slept += pause


def _clean(item: Item) -> Any:
    return msgspec.msgpack.decode(item.clean or b"\xc0")
