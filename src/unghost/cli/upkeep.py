"""Commands that look after a home."""

from dataclasses import asdict
from typing import Annotated

import typer

from unghost import documents
from unghost.cli import output
from unghost.cli.options import HomeOption, JsonOption, KeysOption, home_folder, open_memory, read_file
from unghost.store import locations, policy_source
from unghost.store.records import Finding
from unghost.store.retention import policy_text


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


def policy(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="The new policy, as in unghost.toml.")] = None,
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Print the policy, or check a file and put it in force.

    Running processes follow it from their next call. A home in PostgreSQL keeps its policy in the database.

    Examples:
      unghost policy > unghost.toml
      unghost policy unghost.toml
    """
    where = locations.locate(home_folder(home), keys)
    if file is not None:
        policy_text.replace(where, read_file(file, policy_source.MAX_BYTES), file)
    text = documents.decode(policy_text.read(where))
    if as_json:
        output.print_json({"policy": text})
    elif file is None:
        print(text, end="")
    else:
        print("The policy is in force. To see what it would expire, run: unghost sweep --dry-run")


def _result(finding: Finding) -> str:
    return "PROBLEM" if not finding.ok else "advice" if finding.advice else "ok"
