"""Commands that show and check evidence: receipts, cases and the report."""

import time
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated, Any, NoReturn

import msgspec
import typer

from unghost import documents, times
from unghost.cli import options, output
from unghost.cli.options import home_folder, open_memory, read_file
from unghost.errors import InvalidInput, InvalidReceipt
from unghost.ledger.answers import judge_answer
from unghost.ledger.receipts import (
    MAX_BYTES,
    Case,
    Receipt,
    envelope_of,
    fingerprint,
    from_pem,
    signer_among,
    statement_of,
    verify_all,
)
from unghost.rules.claims import fields
from unghost.rules.policy import parse_scope
from unghost.rules.vocabulary import Status
from unghost.wording import counted, when

if TYPE_CHECKING:
    from unghost.report import Forget, Report

_MAX_PEM = 1 << 20
_MAX_ANSWER = 64 << 20

# By a receipt's provenance.
_IN_LEDGER = {
    "listed": "The home's ledger has it.",
    "reopened": "The home's ledger has it, but the case was opened again: the data may be back. See `unghost cases`.",
    "lost-in-restore": "The home's ledger lost it in a restore, and none of its records has a live key there.",
    "unchecked": "Its home is not at hand, so a copy of that home could have signed it.",
}
_NOT_IN_LEDGER = (
    "The signature matches, but this home's ledger does not have the receipt, so the data may still be here. A copy of"
    " the home signed it, or the data and the keys were both rolled back, or the signing key leaked."
)


def verify(
    receipt: Annotated[
        str, typer.Argument(help="A receipt or a list of them in JSON, an evidence .zip, or - for input.")
    ],
    key: Annotated[str | None, typer.Option(metavar="PEM", help="A public key file. Default: the home's key.")] = None,
    require: Annotated[Status | None, typer.Option(case_sensitive=False, help="Fail on any other status.")] = None,
    strict: Annotated[bool, typer.Option("--strict", help="Fail on a caution.")] = False,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Check a receipt or an evidence file, and show what it covers.

    If the home that it names is at hand, its ledger must have the receipt. A valid receipt can still say that the
    forget is incomplete, or less than was meant, so scripts should use --require and --strict. In a list, those
    two pass over a receipt that another one supersedes.

    An evidence file from `unghost report` needs only the key. It exits with 1 if anything in it needs attention.
    --require and --strict apply to each request, and --strict also fails on a warning about the ledger.

    Examples:
      unghost verify receipt.json --require erased --strict
      unghost verify receipt.json --key public.pem
      unghost verify evidence.zip --key public.pem
    """
    from unghost import admin

    pem = _home_key(home, keys) if key is None else read_file(key, _MAX_PEM)
    try:
        content = None if receipt.lower().endswith(".zip") else read_file(receipt, MAX_BYTES)
        if content is None or content.startswith(b"PK"):
            _verify_evidence(content or receipt, pem, require, strict, as_json)
        verified, in_a_list = verify_all(content, pem)
        found = admin.provenance_of(home_folder(home), keys, verified)
        if admin.Provenance.MISSING in found:
            raise InvalidReceipt(f"Item {found.index(admin.Provenance.MISSING) + 1}: " * in_a_list + _NOT_IN_LEDGER)
    except InvalidReceipt as error:
        if as_json:
            output.print_json({"valid": False, "ok": False, "error": str(error)})
        else:
            print(f"Invalid. {error}")
        output.finish(ok=False)
    superseded, trusted = {signed.supersedes for signed in verified}, from_pem(pem)
    results: list[dict[str, Any]] = []
    for signed, provenance in zip(verified, found, strict=True):
        lacks = [] if signed.id in superseded else _shortcomings(signed, require, strict)
        if provenance is admin.Provenance.REOPENED and (require or strict) and signed.id not in superseded:
            lacks.append("it no longer holds")
        signer = signer_among(envelope_of(signed), trusted)
        if signer != trusted[0] and provenance not in (admin.Provenance.LISTED, admin.Provenance.REOPENED):
            output.note(
                "An earlier key signed it. If that key leaked, check that `unghost receipts` lists this receipt."
            )
        if not as_json:
            print("\n" if results else "", end="")
            _print_verified(signed, lacks, _IN_LEDGER[provenance])
        how = {"key_id": fingerprint(signer), "earlier_key": signer != trusted[0], "in_ledger": provenance}
        results.append(
            {"valid": True, "ok": not lacks, **how, "cautions": [], **msgspec.to_builtins(statement_of(signed))}
        )
    ok = all(result["ok"] for result in results)
    if as_json:
        output.print_json({"valid": True, "ok": ok, "receipts": results} if in_a_list else results[0])
    output.finish(ok)


def _shortcomings(receipt: Receipt, require: Status | None, strict: bool) -> list[str]:
    wrong_status = [f"the status is not {require}"] if require not in (None, receipt.status) else []
    if require and statement_of(receipt).part_of:
        wrong_status.append("it is not a whole request's")
    return wrong_status + (
        [f"it has {counted(len(receipt.cautions), 'caution')}"] if strict and receipt.cautions else []
    )


def _print_verified(receipt: Receipt, shortcomings: list[str], in_ledger: str) -> None:
    print(f"The signature is valid{', but ' * bool(shortcomings)}{' and '.join(shortcomings)}.", in_ledger, sep="\n")
    if statement_of(receipt).part_of:
        print("It is only for the home's share of a request across stores, which has a receipt of its own.")
    output.print_receipt(receipt)
    print("Checked:", *(f"{check.copy}: {check.how}; {check.result}" for check in receipt.checked), sep="\n  ")
    print("Not covered:", *receipt.not_covered, sep="\n  ")


def _verify_evidence(
    file: str | bytes, pem: str | bytes, require: Status | None, strict: bool, as_json: bool
) -> NoReturn:
    from unghost.report import verify

    with output.working("Verifying"):
        shown = verify(file, pem)
    unmet = list(_unmet(shown, require, strict))
    ok, earlier_key = shown.complete and not unmet, shown.ledger.signer != fingerprint(from_pem(pem)[0])
    if earlier_key:
        output.note("An earlier key signed it. If that key leaked, ask for a new file.")
    if as_json:
        how = {"key_id": shown.ledger.signer, "earlier_key": earlier_key, "complete": shown.complete, "unmet": unmet}
        output.print_json({"valid": True, "ok": ok, **how, "report": msgspec.to_builtins(shown, str_keys=True)})
    else:
        _print_evidence(shown, unmet)
    output.finish(ok)


def _unmet(shown: "Report", require: Status | None, strict: bool) -> Iterator[str]:
    if require and not shown.requests:
        yield f"It holds no request, so none is {require}."
    if require and (others := sum(each.status is not require for each in shown.requests)):
        yield f"{counted(others, 'request is', 'requests are')} not {require}."
    if strict and (cautioned := sum(bool(each.cautions) for each in shown.requests)):
        yield f"{counted(cautioned, 'request has', 'requests have')} a caution."
    if strict and (warnings := sum(check.result == "warning" for check in shown.ledger.checks)):
        yield f"The ledger has {counted(warnings, 'warning')}."


def _print_evidence(shown: "Report", unmet: list[str]) -> None:
    outstanding = [*shown.attention, *unmet]
    print(f"The evidence is valid{', but:' if outstanding else '.'}", *outstanding, sep="\n  ")
    print(f"It shows the home {shown.home} on {when(shown.made_at)} UTC, and nothing that happened later.")
    print(f"The ledger ends at entry {shown.ledger.position}, with the hash {shown.ledger.hash}.")
    for check in shown.ledger.checks:
        print(f"  {check.name}, {check.result}: {output.harmless(check.detail)}")
    print(f"Requests: {_totals(shown)}.")
    if declared := sum(each.rests_on_declarations for each in shown.requests):
        print(f"{counted(declared, 'request rests', 'requests rest')} in part on what was only declared.")
    notable = [each for each in (*shown.requests, *shown.expiries) if _remarks(each) or not each.outcome.complete]
    if notable:
        print()
    rows = [
        (each.reference or f"(entry {each.position})", each.outcome, each.status, "; ".join(_remarks(each)))
        for each in sorted(notable, key=lambda each: each.outcome.complete)
    ]
    output.short_table(("Reference", "Outcome", "Status", "Why"), rows)
    print("The page in the file, report.html, has each ticket's stores and declarations, and what is not covered.")


def _remarks(forget: "Forget") -> list[str]:
    return [
        *filter(None, (forget.problem, "overdue" * forget.overdue, "opened again" * forget.reopened)),
        *(signal.code for signal in forget.signals),
        *(f"waiver: {reason}" for reason in forget.waivers),
        *(f"caution {caution.code}" for caution in forget.cautions),
    ]


def _totals(shown: "Report") -> str:
    return (
        ", ".join(f"{total.forgets:,} {name}" for name, total in shown.request_totals.items() if total.forgets)
        or "none"
    )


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
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Show only the first N.")] = None,
    after: Annotated[str | None, typer.Option(metavar="ID", help="Go on after this receipt.")] = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """List the receipts, oldest first, or print one again.

    Examples:
      unghost receipts --reference DSR-1042
      unghost receipts 6f1c0e5b9a7d4c38b2e1f0a9d8c7b6a5 --json > receipt.json
    """
    if receipt_id is not None and (limit, after) != (None, None):
        raise InvalidInput("An ID takes no --limit or --after.")
    with open_memory(home, keys) as memory, output.working("Verifying"):
        listed = memory.receipts(reference, limit=limit and limit + 1, after=after)
    found = listed[:limit]
    if receipt_id is not None:
        _print_one(next((receipt for receipt in found if receipt.id == receipt_id), None), as_json)
    elif as_json:
        output.print_json([output.receipt_json(receipt) for receipt in found])
    elif found:
        output.table(("Issued", "Operation", "Status", "Count", "Reference", "Receipt"), map(_receipt_row, found))
    else:
        print("No receipts.")
    if len(found) < len(listed):
        output.go_on_after(found[-1].id)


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
        headings = ("Opened", "Deadline", "Status", "Signals", "Reference", "Owner", "Next step", "Case")
        output.table(headings, map(_case_row, found))
    else:
        print("No open cases.")
    output.finish(not found)


def waive(
    case: Annotated[str, typer.Argument(help="Its id from `unghost cases`, or its reference.")],
    reason: Annotated[str, typer.Option(metavar="TEXT", help="Why it cannot be verified. It must hold no name.")],
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Close an unverified case, with a signed reason.

    It is never counted as erased. A case with any other status is refused, and records that come back reopen it.

    Examples:
      unghost waive DSR-1042 --reason 'The provider gives no access to its files. Its contract covers them.'
    """
    from unghost import admin

    receipt = admin.waive(home_folder(home), case, reason=reason, keys=keys)
    output.print_receipt(receipt, as_json)
    output.finish(receipt.complete)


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
    verdict = judge_answer(answer["forget_response"], answer.get("audit_trail"), parse_scope(answer.get("scope")))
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
        "cautions": msgspec.to_builtins(case.receipt.cautions if case.receipt else ()),
        "reference": case.reference,
        "opened_at": times.iso(case.opened_at),
        "deadline": None if case.deadline is None else times.iso(case.deadline),
        "overdue": _is_overdue(case),
        "owner": case.owner,
        "receipt": case.receipt.id if case.receipt else None,
        **({"stores": msgspec.to_builtins(case.receipt.stores)} if case.receipt and case.receipt.stores else {}),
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
    status = _with_cautions(receipt.status, receipt)
    return issued, statement_of(receipt).operation, status, receipt.count, receipt.reference, receipt.id


def _with_cautions(status: Status, receipt: Receipt | None) -> str:
    codes = dict.fromkeys(caution.code for caution in (receipt.cautions if receipt else ()))
    return f"{status} (caution: {', '.join(codes)})" if codes else status


def _case_row(case: Case) -> tuple[object, ...]:
    codes = ", ".join(signal.code for signal in case.signals)
    deadline = None if case.deadline is None else times.short(case.deadline) + " OVERDUE" * _is_overdue(case)
    opened, step = times.short(case.opened_at), case.signals[0].next_step
    return opened, deadline, _with_cautions(case.status, case.receipt), codes, case.reference, case.owner, step, case.id


def _is_overdue(case: Case) -> bool:
    return case.deadline is not None and time.time() > case.deadline


def evidence_json(receipts: Sequence[Receipt], cases: Sequence[Case]) -> dict[str, Any]:
    return {"receipts": list(map(output.receipt_json, receipts)), "cases": list(map(case_json, cases))}


def report(
    file: Annotated[str, typer.Argument(help="Where to write it: a name that ends in .html, .csv, .json or .zip.")],
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Write a report on every forget, for the policy's owner.

    It verifies the ledger and every receipt, and holds no stored value or name. If anything needs attention, the
    file is still written and it exits with 1. A .zip file is for an auditor: it has the page, the receipts, the
    ledger and a signed manifest, and `unghost verify` checks it with the public key alone.

    Examples:
      unghost report erasure.html
      unghost report erasure.csv
      unghost report evidence.zip
    """
    from unghost.report import write

    with open_memory(home, keys) as memory, output.working("Verifying"):
        made = write(memory, file)
    if as_json:
        summary = {name: getattr(made, name) for name in ("complete", "attention", "request_totals", "expiry_totals")}
        output.print_json({"file": file, **msgspec.to_builtins(summary, str_keys=True)})
    else:
        print(f"Wrote {file}. Requests: {_totals(made)}.")
        for sentence in made.attention:
            print(f"  {sentence}")
        for warning in (check for check in made.ledger.checks if check.result == "warning"):
            print(f"  {warning.detail}")
    output.finish(made.complete)
