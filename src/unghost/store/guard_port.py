"""All that the guard may use of a home: sealed state, the ledger's side of a case, the holds, and imports.

The guard gathers evidence. Destroying its witnesses, waiting out snapshots, judging and signing are the store's.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from functools import partial
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from unghost.keyring.slots import Kind
from unghost.ledger import chain
from unghost.ledger.chain import Entry, Event, Operation
from unghost.ledger.receipts import Case, Receipt
from unghost.rules.names import Namespace
from unghost.rules.policy import Policy
from unghost.rules.verdict import Evidence, Verdict
from unghost.store import groups, imports, read, replay, reserved, write
from unghost.store.crypto import hold_tags, token_tag
from unghost.store.drafts import Draft
from unghost.store.erasure import cases, forget, holds, select
from unghost.store.erasure.cases import Findings
from unghost.store.erasure.forget import Intent, Token
from unghost.store.key_locks import AdvisoryLocks, FileLocks
from unghost.store.memory import Memory, home_of
from unghost.store.records import ImportResult, Record
from unghost.store.reserved import Area
from unghost.store.sql.journal import CaseRow, destructions
from unghost.store.storage import KeyAllocation, Storage

__all__ = ["Area", "Findings", "GuardPort", "HoldInForce", "HomeState", "Token"]

_T = TypeVar("_T")


class HoldInForce(NamedTuple):
    id: str
    tag: bytes
    of_a_name: bool  # Known to be on a key or a namespace.
    subject: str | None


class GuardPort:
    """A guard's way into an open memory."""

    def __init__(self, memory: Memory) -> None:
        self.memory, self._home = memory, home_of(memory)
        self.clock, data_at = self._home.clock, self._home.where.data_at
        self.key_locks = FileLocks(data_at / "locks") if isinstance(data_at, Path) else AdvisoryLocks(data_at)

    @property
    def policy(self) -> Policy:
        return self._home.policy

    def require_key_locks(self) -> None:
        """Raise if this thread has lost a key's lock, as one in a database is lost with its session."""
        if self.key_locks.at_risk:
            self._home.read(lambda storage: self.key_locks.require(storage.engine))

    def read(self, work: Callable[["HomeState"], _T]) -> _T:
        """Run a function that changes nothing. It waits for no other process."""
        return self._home.read(lambda storage: work(HomeState(storage)))

    def forget_subject(self, subject: str, token: str, part_of: str) -> int:
        """Forget a subject in the home, for the request that this is part of. Returns the position of its intent."""
        target = select.subject_target(subject)
        with self.memory._removing() as storage:  # noqa: SLF001 - It also drops the records from the search indexes.
            forget.forget(storage, forget.Request(target, None, self._part_token(subject, token), False, part_of))
            intent = self._part(storage, subject, token)
            assert intent
            return intent.position

    def has_forgotten(self, subject: str, token: str) -> bool:
        return self._home.read(lambda storage: self._part(storage, subject, token)) is not None

    def _part_token(self, subject: str, token: str) -> str:
        return f"{token} {sha256(subject.encode()).hexdigest()}"  # The ledger keeps only a keyed hash of this.

    def _part(self, storage: Storage, subject: str, token: str) -> Entry | None:
        return storage.journal.intent_of(forget.tagged_token(storage, self._part_token(subject, token), ()).tag or b"")

    @contextmanager
    def locked(self, *, under_key_locks: bool = False) -> Iterator["HomeState"]:
        """Take the home's lock, for a change. With `under_key_locks`, check that those are still ours."""
        with self._home.exclusive() as storage:
            if under_key_locks:
                self.key_locks.require(storage.engine)
            yield HomeState(storage)


class HomeState:
    """The home during one call of the port."""

    _allocation: KeyAllocation  # Only inside a transaction.

    def __init__(self, storage: Storage) -> None:
        self._storage, self._logged = storage, False
        self.clock, self.policy = storage.clock, storage.policy

    @contextmanager
    def transaction(self) -> Iterator[None]:
        """Commit the block's changes together. Then destroy what it discarded, and move the keyring's head."""
        with self._storage.transaction() as self._allocation:
            yield
        if self._logged:
            self._logged = False
            replay.advance(self._storage)

    def keyed_hash(self, parts: list[object]) -> str:
        return token_tag(self._storage.keyring.root_key, parts).hex()

    def restored_at(self) -> int:
        return self._storage.journal.state().restored_at

    # Sealed state

    def get(self, area: Area, key: str) -> bytes | None:
        return reserved.get(self._storage, area, key)

    def everything(self, area: Area) -> list[bytes]:
        return reserved.everything(self._storage, area)

    def names(self, area: Area) -> list[str]:
        return reserved.names(self._storage, area)

    def put(self, values: Mapping[tuple[Area, str], bytes], ttl: float | None = None) -> None:
        reserved.put(self._storage, self._allocation, values, ttl)

    def discard(self, names: Iterable[tuple[Area, str]], areas: Sequence[Area] = ()) -> None:
        reserved.discard(self._storage, names, areas)
        self._logged = True

    def last_position(self) -> int:
        return self._storage.journal.tip()[0]

    def confirm_discard(self, position: int) -> Evidence:
        """Destroy what is left of the keys that this ledger entry discards, and say where they may still be."""
        if not (keys := destructions(self._storage.journal.entry(position))):
            return Evidence()
        slots = self._storage.keyring.read_back([key.ref for key in keys])
        left = [key for key, slot in zip(keys, slots, strict=True) if not slot.is_destroyed(key.ref)]
        # With none left this still syncs, since whoever wrote the markers may have died or failed before that.
        seen = forget.destroy_and_read_back(self._storage, left, {position: keys})[position]
        if seen.failure:
            raise seen.failure
        own = ("the guard's own witness",) if seen.destroyed < seen.keys else ()
        return cases.with_copies_behind(self._storage, Evidence(retained_keys=own), seen)

    # Cases

    def token(self, given: str | None, asked: Sequence[object]) -> Token:
        return forget.tagged_token(self._storage, given, asked)

    def earlier_intent(self, token: Token) -> Entry | None:
        return forget.earlier_intent(self._storage, token)

    def token_series(self, request: list[object]) -> tuple[tuple[str, Entry] | None, str]:
        """Derive tokens from a request. Returns the last that was used, with its intent, and the first that was not."""
        last = None
        for number in count():
            token = self.keyed_hash(["forget --from", 1, number, *request])
            if (intent := self._storage.journal.intent_of(self.token(token, ()).tag or b"")) is None:
                break
            last = token, intent
        return last, token

    def open_case(self, operation: Operation, reference: str | None, token: Token, within: set[Namespace]) -> Entry:
        """Log a guarded forget under the terms of these namespaces. A restore that loses it will be noticed."""
        intent = Intent(operation, reference, token)
        intent.take_terms(self.policy, within)
        logged, self._logged = intent.log(self._storage, Event.GUARDED), True
        self._storage.journal.put_case(CaseRow(logged.position, open=True, retry=False, interrupted=False))
        return logged

    def note_rewrite(self) -> None:
        """Log that a key with an open case gets a new record, so that a restore to before now is noticed."""
        self._storage.journal.append(Event.REWRITTEN)
        self._logged = True

    def open_intents(self, *, guarded: bool = True) -> list[Entry]:
        """List those of the guard's open cases, or else of all."""
        journal = self._storage.journal
        return [each for each in map(journal.entry, journal.open_cases()) if each.event is Event.GUARDED or not guarded]

    def restore_pending(self) -> bool:
        return bool(self._storage.journal.state().restore_pending)

    def findings_of(self, position: int) -> Findings:
        """Gather the evidence on one of the home's own forgets."""
        return forget.findings_now(self._storage, self.intent(position))

    def records_of(self, position: int) -> int:
        return chain.count(self.intent(position).records)

    def waive(self, intent: Entry, reason: str) -> None:
        """Sign one of the home's own forgets with a waiver. Keys that are not confirmed gone are still tried again."""
        found, journal = self.findings_of(intent.position), self._storage.journal
        found = replace(found, evidence=replace(found.evidence, waived=True), waiver=reason)
        with self.transaction():
            verdict, _ = self.conclude(intent, found)
            journal.put_case(
                CaseRow(intent.position, not verdict.complete, intent.position in journal.retries(), False)
            )

    def intent(self, position: int) -> Entry:
        return self._storage.journal.entry(position)

    def has_snapshots(self) -> bool:
        """Whether the keys' storage keeps snapshots, or may."""
        return self._storage.keyring.traits.on_server

    def with_snapshots(self, evidence: Evidence, gone_at: float | None) -> Evidence:
        return cases.with_snapshots(self._storage, evidence, gone_at)

    def conclude(self, intent: Entry, found: Findings) -> tuple[Verdict, Case | None]:
        """Judge a case. If that signs a new receipt, also return the case with it."""
        earlier = self.newest_receipt(intent.position)
        verdict, receipt = cases.conclude(self._storage, intent, found, earlier, self.restore_pending())
        return verdict, cases.case_of(self._storage, intent, receipt) if receipt else None

    def close_case(self, position: int) -> None:
        self._storage.journal.put_case(CaseRow(position, open=False, retry=False, interrupted=False))

    def reopen_case(self, position: int) -> None:
        self._storage.journal.put_case(CaseRow(position, open=True, retry=False, interrupted=False))

    def newest_receipt(self, intent: int) -> Receipt | None:
        return self._storage.journal.newest_receipt(intent)

    def receipt_for(self, intent: int) -> Receipt:
        return self._storage.journal.receipt_for(intent)

    def receipts_after(self, position: int) -> list[Receipt]:
        return list(self._storage.journal.receipts_after(position))

    # Legal holds

    def holds(self) -> tuple[list[HoldInForce], Callable[[Namespace, str | None], list[bytes]]]:
        """Return the holds in force, and the function that gives the tags of those that would cover a name."""
        found = []
        for row in self._storage.tables.holds():
            entry, subject = self._storage.journal.intent_of(row.id), self.get(holds.HELD_SUBJECTS, row.id.hex())
            of_a_name = entry is not None and entry.covers != "subject"
            found.append(HoldInForce(row.id.hex(), row.tag, of_a_name, subject.decode() if subject else None))
        return found, partial(hold_tags, self._storage.keyring.root_key)

    # The home's own records

    def import_drafts(self, drafts: Iterable[Draft], *, attributed: bool) -> tuple[ImportResult, int]:
        return imports.import_drafts(self._storage, drafts, attributed=attributed)

    def records_in(self, namespace: Namespace) -> list[Record]:
        """List those in exactly this namespace. It does not count as a read, so nothing is renewed."""
        found = (read.live(self._storage, row, self.clock()) for row in read.rows_below(self._storage, namespace))
        return [read.to_record(own.row, own.payload) for own in found if own and own.payload.namespace == namespace]

    def count_records(self, namespace: Namespace, keys: Sequence[str], subject: str) -> int:
        """Count those with these keys in the namespace, or else the subject's, or else all at or below it."""
        targets = [select.key_target(key, namespace) for key in keys]
        targets = targets or [select.subject_target(subject) if subject else select.namespace_target(namespace)]
        matches = (select.find_matches(self._storage, target, held_too=False) for target in targets)
        return len({row.slot for match in matches for row in match.rows})

    def stored_value(self, draft: Draft) -> bytes | None:
        opened = read.find(self._storage, draft.key, draft.namespace)
        return opened.payload.value if opened else None

    def was_forgotten(self, draft: Draft) -> bool:
        return not write.never_forgotten(self._storage, [draft])

    def still_covers(self, intent: Entry, subject: str, block: bool) -> bool:
        """Whether a subject has no key that this forget lacks, and is still blocked if it is to be."""
        rows = self._storage.tables.groups(groups.tag_below(self._storage, [], Kind.SUBJECT, subject))
        unblocked = block and not groups.is_blocked(self._storage, Kind.SUBJECT, (subject,))
        return {row.id.hex() for row in rows} <= {key.id for key in intent.groups} and not unblocked
