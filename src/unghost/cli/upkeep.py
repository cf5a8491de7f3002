"""Commands that look after a home."""

from dataclasses import asdict
from typing import Annotated

import typer

import unghost
from unghost import Finding, admin
from unghost.cli import options, output
from unghost.cli.options import home_folder, is_url, open_memory, read_file
from unghost.wording import counted


def doctor(
    stores_file: options.StoresFile = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Check every key, record, ledger entry and receipt.

    It also destroys again any key that the ledger calls destroyed, and heals a damaged slot from a key mirror.
    With --stores it checks each entry of that file instead, and says what status a request can reach there.
    A problem exits with 1; advice does not.

    Examples:
      unghost doctor
      unghost doctor --stores stores.toml
    """
    file = options.only(stores_file)
    checked = open_memory(home, keys) if file is None else unghost.Stores(file, home=home_folder(home), keys=keys)
    with checked, output.working("Checking"):
        findings = checked.doctor()
    ok = all(finding.ok for finding in findings)
    if as_json:
        fields = ({name: value for name, value in asdict(each).items() if value is not None} for each in findings)
        output.print_json({"ok": ok, "findings": list(fields)})
    elif file is not None:
        output.table(("Store", "Result", "At best", "Why"), [(f.check, _result(f), f.best, f.detail) for f in findings])
    else:
        rows = [(finding.check, _result(finding), finding.detail) for finding in findings]
        output.table(("Check", "Result", "Detail"), rows)
    output.finish(ok)


def policy(
    file: Annotated[str | None, typer.Argument(metavar="[FILE]", help="The new policy, as in unghost.toml.")] = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Print the policy, or check a file and put it in force.

    Running processes follow it from their next call. A home in PostgreSQL keeps its policy in the database.

    Examples:
      unghost policy > unghost.toml
      unghost policy unghost.toml
    """
    if file is not None:
        admin.set_policy(home_folder(home), keys, read_file(file, admin.MAX_POLICY_BYTES), file)
    text = admin.policy(home_folder(home), keys)
    if as_json:
        output.print_json({"policy": text})
    elif file is None:
        print(text, end="")
    else:
        print("The policy is in force. To see what it would expire, run: unghost sweep --dry-run")


def _result(finding: Finding) -> str:
    return "PROBLEM" if not finding.ok else "advice" if finding.advice else "ok"


def move(
    target: Annotated[
        str | None,
        typer.Argument(metavar="[DIR|URL]", help="The new home: a new or empty folder, or a postgresql:// URL."),
    ] = None,
    to_keys: Annotated[
        str | None, typer.Option("--to-keys", metavar="URL", help="The keys' new place, in a bucket or in Vault.")
    ] = None,
    undo: Annotated[
        bool, typer.Option("--undo", help="Give up this move to a server, if it is still copying.")
    ] = False,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Move the home or its keys, and leave no keyring behind.

    --home and --keys name the home as it is now. If the move is interrupted, run it again.

    On a move to a folder, mirrors and keys that lie outside the home stay where they are. With --to-keys, the keys'
    old place is destroyed: a key folder and all its mirrors, or a path on another server.

    Examples:
      unghost move /srv/agent/memory
      unghost move --to-keys 's3://agent-keys/memory?snapshots=none'
      unghost move postgresql://db/agent --to-keys 'vault+https://vault:8200/secret/unghost?snapshots=7d'
    """
    with output.working("Undoing the move" if undo else "Moving"):
        moved = admin.move(home_folder(home), target, keys=keys, to_keys=to_keys, undo=undo)
    if as_json:
        to_cluster = {"keys": moved.keys} if is_url(moved.home) or moved.keys else {}
        output.print_json({"home": moved.home, "keys_moved": moved.keys_moved, **to_cluster})
    elif moved.undone:
        print(f"The move is undone, and the home is at {moved.home}.{' It left no key behind.' if to_keys else ''}")
    elif moved.keys:
        mirrors = f", and {counted(moved.mirrors_overwritten, 'mirror')}" if moved.mirrors_overwritten else ""
        print(f"The home is now at {moved.home}, with its keys at {moved.keys}.")
        print(f"Overwritten and read back: the old keyring{mirrors}.")
        both = "UNGHOST_HOME and UNGHOST_KEYS to the two URLs, as you gave them"
        print(f"Set {both if to_keys and is_url(target) else 'UNGHOST_KEYS to that URL, as you gave it'}.")
    else:
        fate = "The old keyring was overwritten." if moved.keys_moved else "The keys stay where they were."
        print(f"The home is now at {moved.home}. {fate} Point --home or UNGHOST_HOME there.")
    for warning in moved.warnings:
        output.note(warning)
    output.finish(moved.complete)
