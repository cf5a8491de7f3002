"""Commands that look after a home."""

from dataclasses import asdict

from unghost.cli import output
from unghost.cli.options import HomeOption, JsonOption, KeysOption, open_memory
from unghost.store.records import Finding


def doctor(home: HomeOption = None, keys: KeysOption = None, as_json: JsonOption = False) -> None:
    """Check every key, record, ledger entry and receipt.

    It also destroys again any key that the ledger calls destroyed, and heals a damaged slot from a key mirror.
    A problem exits with 1; advice does not.

    Examples:
      unghost doctor
    """
    with open_memory(home, keys) as memory, output.working("Checking"):
        findings = memory.doctor()
    ok = all(finding.ok for finding in findings)
    if as_json:
        output.print_json({"ok": ok, "findings": [asdict(finding) for finding in findings]})
    else:
        rows = [(finding.check, _result(finding), finding.detail) for finding in findings]
        output.table(("Check", "Result", "Detail"), rows)
    output.finish(ok)


def _result(finding: Finding) -> str:
    return "PROBLEM" if not finding.ok else "advice" if finding.advice else "ok"
