"""Commands that show and check evidence: receipts, cases and the report."""

import time
from collections.abc import Sequence
from typing import Annotated, Any

import msgspec
import typer

from unghost import documents, times
from unghost.cli import options, output
from unghost.cli.options import home_folder, open_memory, read_file
from unghost.errors import InvalidInput, InvalidReceipt
from unghost.ledger.receipts import (
    MAX_BYTES,
    Case,
    Receipt,
    envelope_of,
    fingerprint,
    from_pem,
    signer_among,
    statement_of,
    verify_receipt,
)
from unghost.rules.claims import claimed_evidence, fields
from unghost.rules.policy import parse_scope
from unghost.rules.verdict import judge
from unghost.rules.vocabulary import Status

_MAX_PEM = 1 << 20
_MAX_ANSWER = 64 << 20


def verify(
    receipt: Annotated[str, typer.Argument(help="A receipt's JSON file, or - for standard input.")],
    key: Annotated[str | None, typer.Option(metavar="PEM", help="A public key file. Default: the home's key.")] = None,
    require: Annotated[Status | None, typer.Option(case_sensitive=False, help="Fail on any other status.")] = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Check a receipt's signature.

    A valid receipt can still say that the forget is incomplete, so scripts should use --require.

    Examples:
      unghost verify receipt.json --require erased
      unghost verify receipt.json --key public.pem
    """
    pem = _home_key(home, keys) if key is None else read_file(key, _MAX_PEM)
    try:
        signed = verify_receipt(read_file(receipt, MAX_BYTES), pem)
    except InvalidReceipt as error:
        if as_json:
            output.print_json({"valid": False, "ok": False, "error": str(error)})
        else:
            print(f"Invalid. {error}")
        output.finish(ok=False)
    ok = require in (None, signed.status)
    trusted = from_pem(pem)
    signer = signer_among(envelope_of(signed), trusted)
    if signer != trusted[0]:
        output.note("An earlier key signed it. If that key leaked, check that `unghost receipts` lists this receipt.")
    if as_json:
        by = {"key_id": fingerprint(signer), "earlier_key": signer != trusted[0]}
        output.print_json({"valid": True, "ok": ok, **by, **msgspec.to_builtins(statement_of(signed))})
    else:
        print("The signature is valid." if ok else f"The signature is valid, but the status is not {require}.")
        output.print_receipt(signed)
        print("Not covered:", *signed.not_covered, sep="\n  ")
    output.finish(ok)


def pubkey(home: options.Home = None, keys: options.Keys = None, as_json: options.Json = False) -> None:
    """Print the public key that verifies this home's receipts.

    After a rotation the earlier keys follow it, so that the one file verifies every receipt.

    Examples:
      unghost pubkey > public.pem
    """
    pem = _home_key(home, keys)
    if as_json:
        output.print_json({"public_key": pem})
    else:
        print(pem, end="")


def receipts(
    receipt_id: Annotated[str | None, typer.Argument(metavar="[ID]", help="Only this receipt.")] = None,
    reference: Annotated[str | None, typer.Option(metavar="TICKET", help="Only those with this reference.")] = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """List the receipts, oldest first, or print one again.

    Examples:
      unghost receipts --reference DSR-1042
      unghost receipts 6f1c0e5b9a7d4c38b2e1f0a9d8c7b6a5 --json > receipt.json
    """
    with open_memory(home, keys) as memory, output.working("Verifying"):
        found = memory.receipts(reference)
    if receipt_id is not None:
        _print_one(next((receipt for receipt in found if receipt.id == receipt_id), None), as_json)
    elif as_json:
        output.print_json([output.receipt_json(receipt) for receipt in found])
    elif found:
        output.table(("Issued", "Operation", "Status", "Count", "Reference", "Receipt"), map(_receipt_row, found))
    else:
        print("No receipts.")


def cases(home: options.Home = None, keys: options.Keys = None, as_json: options.Json = False) -> None:
    """List the forgets that are not complete, with their deadlines.

    If there are any, it exits with 1.

    Examples:
      unghost cases
    """
    with open_memory(home, keys) as memory:
        found = memory.cases()
    if as_json:
        output.print_json([case_json(case) for case in found])
    elif found:
        headings = ("Opened", "Deadline", "Status", "Signals", "Reference", "Owner", "Next step")
        output.table(headings, map(_case_row, found))
    else:
        print("No open cases.")
    output.finish(not found)


def check(
    file: Annotated[str, typer.Argument(help="A JSON file, or - for standard input.")], as_json: options.Json = False
) -> None:
    """Judge another system's answer to a forget.

    FILE is a JSON object with forget_response, audit_trail and optionally scope. This judges what that system
    claims, and observes nothing itself.

    Examples:
      unghost check answer.json
    """
    answer = fields(documents.parse(read_file(file, _MAX_ANSWER), "The file", _MAX_ANSWER), "The file")
    # A misspelt audit trail would otherwise pass for an empty one, and hide what it admits.
    if "forget_response" not in answer or (
        "audit_trail" not in answer and answer.keys() - {"forget_response", "scope"}
    ):
        raise InvalidInput("The file must have the fields 'forget_response' and 'audit_trail'.")
    evidence = claimed_evidence(answer["forget_response"], answer.get("audit_trail"))
    verdict = judge(evidence, parse_scope(answer.get("scope")))
    if as_json:
        output.print_json(msgspec.to_builtins(verdict) | {"complete": verdict.complete})
    else:
        output.print_verdict(verdict)
    output.finish(verdict.complete)


def case_json(case: Case) -> dict[str, Any]:
    return {
        "id": case.id,
        "status": case.status,
        "signals": msgspec.to_builtins(case.signals),
        "reference": case.reference,
        "opened_at": times.iso(case.opened_at),
        "deadline": None if case.deadline is None else times.iso(case.deadline),
        "overdue": _is_overdue(case),
        "owner": case.owner,
        "receipt": case.receipt.id if case.receipt else None,
    }


def _home_key(home: str | None, keys: str | None) -> str:
    from unghost import admin

    return admin.public_key(home_folder(home), keys)


def _print_one(receipt: Receipt | None, as_json: bool) -> None:
    if receipt is None:
        output.note("No such receipt.")
    else:
        output.print_receipt(receipt, as_json)
    output.finish(receipt is not None)


def _receipt_row(receipt: Receipt) -> tuple[object, ...]:
    issued = times.short(times.parse(receipt.issued_at, "The receipt's time"))
    return issued, statement_of(receipt).operation, receipt.status, receipt.count, receipt.reference, receipt.id


def _case_row(case: Case) -> tuple[object, ...]:
    codes = ", ".join(signal.code for signal in case.signals)
    deadline = None if case.deadline is None else times.short(case.deadline) + " OVERDUE" * _is_overdue(case)
    opened, step = times.short(case.opened_at), case.signals[0].next_step
    return opened, deadline, case.status, codes, case.reference, case.owner, step


def _is_overdue(case: Case) -> bool:
    return case.deadline is not None and time.time() > case.deadline


def evidence_json(receipts: Sequence[Receipt], cases: Sequence[Case]) -> dict[str, Any]:
    return {"receipts": list(map(output.receipt_json, receipts)), "cases": list(map(case_json, cases))}


def report(
    file: Annotated[str, typer.Argument(help="Where to write it: a name that ends in .html, .csv or .json.")],
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Write a report on every forget, for the policy's owner.

    It verifies the ledger and every receipt, and holds no stored value or name. If anything needs attention, the
    file is still written and it exits with 1.

    Examples:
      unghost report erasure.html
      unghost report erasure.csv
    """
    from unghost.report import write

    with open_memory(home, keys) as memory, output.working("Verifying"):
        made = write(memory, file)
    if as_json:
        summary = {name: getattr(made, name) for name in ("complete", "attention", "request_totals", "expiry_totals")}
        output.print_json({"file": file, **msgspec.to_builtins(summary, str_keys=True)})
    else:
        totals = ", ".join(f"{total.forgets:,} {name}" for name, total in made.request_totals.items() if total.forgets)
        print(f"Wrote {file}. Requests: {totals or 'none'}.")
        for sentence in made.attention:
            print(f"  {sentence}")
        for warning in (check for check in made.ledger.checks if check.result == "warning"):
            print(f"  {warning.detail}")
    output.finish(made.complete)
