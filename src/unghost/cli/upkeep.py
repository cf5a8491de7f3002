"""Commands that look after a home."""

from dataclasses import asdict

from unghost.cli import output
from unghost.cli.options import HomeOption, JsonOption, KeysOption, open_memory


def doctor(home: HomeOption = None, keys: KeysOption = None, as_json: JsonOption = False) -> None:
    """Check every key, record, ledger entry and receipt.

    It also destroys again any key that the ledger calls destroyed. A problem exits with 1.

    Examples:
      unghost doctor
    """
    with open_memory(home, keys) as memory, output.working("Checking"):
        findings = memory.doctor()
    ok = all(finding.ok for finding in findings)
    if as_json:
        output.print_json({"ok": ok, "findings": [asdict(finding) for finding in findings]})
    else:
        rows = [(finding.check, "ok" if finding.ok else "PROBLEM", finding.detail) for finding in findings]
        output.table(("Check", "Result", "Detail"), rows)
    output.finish(ok)
