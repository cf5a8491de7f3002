"""What a sweep prints."""

import json
import time
from typing import Any

import msgspec

from unghost import times
from unghost.cli import output
from unghost.cli.evidence import evidence_json
from unghost.cli.output import counted
from unghost.cli.watch import Round
from unghost.ledger.receipts import Case
from unghost.rules.vocabulary import SIGNALS, Signal
from unghost.store.records import SweepResult

_SHADOW = Signal("ttl-shadow", f"{SIGNALS['ttl-shadow'][1]}.", "Run `unghost sweep`.")


def print_shadows(count: int, held: int, oldest: float | None, as_json: bool) -> None:
    if as_json:
        signals = msgspec.to_builtins([_SHADOW] if count else [])
        since = None if oldest is None else times.iso(oldest)
        output.print_json({"shadows": count, "held": held, "oldest": since, "signals": signals})
    elif count:
        since = "" if oldest is None else f", the oldest since {times.short(oldest)}"
        print(f"{counted(count, 'expired record')} not yet swept{since}. Nothing was destroyed.")
        print(f"  {_SHADOW.code}: {_SHADOW.reason}\n    Next: {_SHADOW.next_step}")
    else:
        print("No expired record is waiting for a sweep.")
    if held and not as_json:
        print(_held(held))


def print_round(happened: Round, as_json: bool) -> None:
    now, result = times.iso(time.time()), happened.result
    if as_json:
        fields = result_json(result, happened.overdue) if result else {}
        print(json.dumps({"at": now, "problems": happened.problems} | fields))
        return
    for problem in happened.problems:
        output.note(f"{now} {problem}")
    if result:
        print_result(result, happened.overdue, f"{now} {'Working again. ' if happened.recovered else ''}")


def result_json(result: SweepResult, overdue: tuple[Case, ...]) -> dict[str, Any]:
    counts = {"expired": result.expired, "waiting": result.waiting, "held": result.held}
    return counts | {"overdue": [case.id for case in overdue]} | evidence_json(result.receipts, result.cases)


def print_result(result: SweepResult, overdue: tuple[Case, ...], lead: str = "") -> None:
    for receipt in result.receipts:
        output.print_receipt(receipt)
    print(f"{lead}Swept {counted(result.expired, 'expired record')}. {counted(len(result.cases), 'case')} open.")
    if result.waiting:
        print(f"Left {counted(result.waiting, 'expired record')} in place. To see why, run: unghost doctor")
    if result.held:
        print(_held(result.held))
    for case in overdue:
        owner = f", owner {case.owner}" if case.owner else ""
        late = f"Overdue since {times.short(case.deadline or 0)}: case {case.reference or case.id}"
        print(output.harmless(f"{late}, {case.status}{owner}."))


def _held(count: int) -> str:
    return f"A legal hold keeps {counted(count, 'expired record')} until its release."


def not_taken(count: int) -> str:
    return f"The webhook did not take {counted(count, 'receipt')}. The next sweep tries again."
