"""`forget --mentions`: reading the texts, and showing where something close to them is left."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

from unghost import documents
from unghost.cli import output, plans
from unghost.cli.options import read_file
from unghost.cli.targets import Stores
from unghost.errors import DamagedRecord, InvalidInput
from unghost.ledger.receipts import Receipt, Ref
from unghost.store.memory import Memory

_MAX_INPUT = 1 << 20
_SHOWN = 20


@dataclass(frozen=True)
class Mentions:
    texts: list[str]
    ns: str | None
    subject: str | None
    everywhere: bool
    whole: bool
    max_records: int | None
    allow_short: bool

    def forget(self, stores: Stores, reference: str | None, token: str | None, asking: plans.Asking) -> Receipt:
        if [self.ns is not None, self.subject is not None, self.everywhere].count(True) != 1:
            raise InvalidInput("Say where to look for --mentions, with one of --ns, --subject and --everywhere.")
        texts = [text for text in self.texts if text != "-"] + (_input_lines() if "-" in self.texts else [])
        where = {"namespace": self.ns, "subject": self.subject, "everywhere": self.everywhere}
        how = {"redact": not self.whole, "max_records": self.max_records, "allow_short": self.allow_short}
        with stores.opened() as (memory, _):
            call: Callable[..., Any] = memory.forget_mentions
            run = partial(call, texts, **where, **how, reference=reference, idempotency_token=token)
            return plans.carry_out(partial(run, dry_run=True), run, asking, partial(self._show_near_misses, memory))

    def _show_near_misses(self, memory: Memory, refs: Sequence[Ref]) -> None:
        if not refs:
            return
        try:
            records = memory.records(self.ns)
        except DamagedRecord as error:
            records = error.whole
        named = {record.ref.id: "/".join((*record.namespace, record.key)) for record in records}
        output.note(f"Near misses, which keep something close to a text: {output.counted(len(refs), 'record')}.")
        for ref in refs[:_SHOWN]:
            output.note(f"  {output.harmless(named.get(ref.id, ref.id))}")
        if len(refs) > _SHOWN:
            output.note(f"  ... and {len(refs) - _SHOWN:,} more. --dry-run --json has all their ids.")


def _input_lines() -> list[str]:
    try:
        lines = documents.decode(read_file("-", _MAX_INPUT)).splitlines()
    except UnicodeError:
        lines = []
    if texts := [line.strip() for line in lines if line.strip()]:
        return texts
    raise InvalidInput("Standard input must be UTF-8, with a text on each line.")
