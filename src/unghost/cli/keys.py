"""Commands that look after the keys."""

from collections.abc import Callable
from dataclasses import asdict
from typing import Annotated

import typer

from unghost import admin
from unghost.cli import add_command, options, output
from unghost.cli.options import home_folder
from unghost.wording import counted

keys = typer.Typer(
    help="Mirror the keys, rotate the signing key, recover from a loss.", no_args_is_help=True, rich_markup_mode=None
)


def mirror(
    folder: Annotated[str, typer.Argument(metavar="DIR", help="A new or empty folder on another disk.")],
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Keep a second live copy of the keys.

    Every process writes to it from now on, and a forget is complete only once it has reached it. If the key folder
    is lost, open the home with --keys DIR.

    Examples:
      unghost keys mirror /mnt/second-disk/unghost-keys
    """
    with output.working("Copying the keys"):
        added = admin.mirror(home_folder(home), folder, keys=keys)
    told = f"Key mirror {added.folder.number} is in step at {added.folder.path}. Keep it out of backups."
    _print_change(added, told, as_json)


def list_folders(home: options.Home = None, keys: options.Keys = None, as_json: options.Json = False) -> None:
    """List the key folder and its mirrors.

    If a mirror is away, or there is a stray keyring, it exits with 1.

    Examples:
      unghost keys list
    """
    found = admin.key_folders(home_folder(home), keys=keys)
    away = any(each.problem for each in found)
    if as_json:
        output.print_json([asdict(each) for each in found])
    else:
        rows = [(each.number, (each.problem or each.state).removeprefix("is "), each.path) for each in found]
        output.table(("Number", "State", "Folder"), rows)
        if any(each.state == "stray" for each in found):
            output.note("Destroy the stray copy with `unghost keys drop DIR`, or take it up: unghost keys mirror DIR")
        if any(each.state == "away" for each in found):
            output.note("Bring it back and run `unghost keys mirror DIR`, or give it up: unghost keys drop N --gone")
    output.finish(not away)


def drop(
    which: Annotated[str, typer.Argument(metavar="NUMBER|DIR", help="The mirror, as `keys list` shows it.")],
    gone: Annotated[bool, typer.Option("--gone", help="Give it up even if it cannot be reached.")] = False,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Destroy a mirror's keys, and stop using it.

    With --gone, a mirror that is away is given up on your word. Forgets then complete without it, and their
    receipts say that it was not read. It also destroys a stray keyring that was left in HOME/keys.

    Examples:
      unghost keys drop 1
      unghost keys drop 0 --gone --keys /mnt/second-disk/unghost-keys
    """
    with output.working("Checking the keys"):
        change = admin.drop_mirror(home_folder(home), which, keys=keys, gone=gone)
    dropped = change.folder
    if dropped.number is None:
        told = f"The stray keys in {dropped.path} were overwritten, read back and removed."
    elif dropped.state == "destroyed":
        told = f"Key mirror {dropped.number} is dropped. Its keys were overwritten, read back and removed."
    else:
        told = (
            f"Key mirror {dropped.number} is given up, and its keys were not destroyed. "
            f"If it turns up, run: unghost keys drop {dropped.number}"
        )
    _print_change(change, told, as_json)


def rotate(home: options.Home = None, keys: options.Keys = None, as_json: options.Json = False) -> None:
    """Sign receipts with a new key, and destroy the old one.

    Earlier receipts stay valid. In a key folder it also replaces a signing key that is lost. If a mirror that is
    away still has the old key, it exits with 1.

    Examples:
      unghost keys rotate && unghost pubkey > public.pem
    """
    rotated = admin.rotate(home_folder(home), keys=keys)
    identity, away = rotated.key_id, rotated.old_key_remains
    if as_json:
        output.print_json({"key_id": identity, "old_key_remains": away})
    else:
        print(f"Receipts are now signed by key {identity[:16]}. Give those who verify them a new `unghost pubkey`.")
        for phrase in away:
            print(f"The old key is not destroyed everywhere: {phrase}.")
    output.finish(not away)


def accept_loss(
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Remove the records whose keys are lost.")] = False,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Go on with an older keyring, after a loss.

    Without --yes it only counts what would be lost, and exits with 1 if anything would. Lost records are not
    erased: whoever finds the lost keyring can read them in a backup.

    Examples:
      unghost keys accept-loss
      unghost keys accept-loss --yes
    """
    with output.working("Looking for every key"):
        loss = admin.lost_keys(home_folder(home), keys, accept=yes)
    if as_json:
        output.print_json({"accepted": bool(loss and yes), "lost": asdict(loss)})
    else:
        print(*_describe(loss, yes), sep="\n")
    output.finish(yes or not loss)


def snapshots(
    kept: Annotated[str | None, typer.Argument(metavar="[TIME]", help="Such as 7d, or none.")] = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Show or set how long the key server's snapshots are kept.

    The longest time in any client's URL holds for the whole home. This shortens it, on your word that no older
    snapshot or replica is left, and the ledger notes that. The next sweep closes the cases that no longer wait.

    Examples:
      unghost keys snapshots
      unghost keys snapshots none
    """
    seconds = admin.key_snapshots(home_folder(home), keys, kept)
    if as_json:
        output.print_json({"seconds": seconds})
    else:
        print(f"Snapshots of the key server are {admin.described_snapshots(seconds)}.")


def _print_change(change: admin.Mirror, told: str, as_json: bool) -> None:
    for warning in change.warnings:
        output.note(warning)
    if as_json:
        output.print_json(asdict(change.folder) | {"receipts": list(map(output.receipt_json, change.receipts))})
        return
    print(told)
    for receipt in change.receipts:
        output.print_receipt(receipt)


def _describe(loss: admin.Loss, accepted: bool) -> list[str]:
    if not loss:
        return ["No key is missing, so nothing was changed."]
    lines = [f"{'Lost' if accepted else 'Would be lost'}: {counted(loss.records, 'record')}."]
    if loss.records:
        lines.append("That is no erasure: the lost keyring can still open them in any backup.")
    if loss.public_keys:
        lines.append(f"{counted(loss.public_keys, 'public key')} for receipts must be taken on trust from the data.")
    if loss.mirrors_away and not accepted:
        lines.append("A mirror is away, and may have these keys. Bring it back first if you can.")
    return lines if accepted else [*lines, "Nothing was removed. To accept this, add --yes."]


COMMANDS: dict[str, Callable[..., None]] = {
    "mirror": mirror,
    "list": list_folders,
    "drop": drop,
    "rotate": rotate,
    "snapshots": snapshots,
    "accept-loss": accept_loss,
}
for _name, _command in COMMANDS.items():
    add_command(keys, _name, _command)
