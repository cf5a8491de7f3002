"""The same delete in plain SQLite and in unghost. Every result is observed as it is printed."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict
from pathlib import Path

import typer

from unghost.cli import incident, output
from unghost.cli.incident import Step, shown
from unghost.cli.options import JsonOption
from unghost.errors import InvalidReceipt
from unghost.ledger.receipts import verify_receipt
from unghost.rules.vocabulary import Status
from unghost.store import memory

ALICE, BOB = "12 Alder Lane, Denver", "7 Birch Road, Oslo"


def demo(as_json: JsonOption = False) -> None:
    """See what a delete leaves, and what a forget does not.

    It works in a temporary folder and touches no home.

    Examples:
      unghost demo
    """
    with tempfile.TemporaryDirectory(prefix="unghost-demo-") as folder:
        acts = {
            f"SQLite {sqlite3.sqlite_version}, with secure_delete off as upstream ships it": list(_plain(Path(folder))),
            "unghost": list(_sealed(Path(folder))),
            "A simulated shard whose slowest replica lags 240 ms": list(incident.unguarded(Path(folder, "guard"))),
            "The same shard under the guard": list(incident.guarded(Path(folder, "guard"))),
        }
    if as_json:
        output.print_json({title: [asdict(step) for step in steps] for title, steps in acts.items()})
    else:
        for title, steps in acts.items():
            _print_act(title, steps)
    output.finish(all(step.as_expected for steps in acts.values() for step in steps))


def _print_act(title: str, steps: list[Step]) -> None:
    typer.secho(title, bold=True)
    for step in steps:
        print(f"  {step.action:<40}{step.observed}{'' if step.as_expected else '   <- not as expected'}")
    print()


def _plain(folder: Path) -> Iterator[Step]:
    live, backup = folder / "plain", folder / "plain-backup"
    live.mkdir()
    with closing(sqlite3.connect(live / "memory.db", isolation_level=None)) as db:
        db.execute("PRAGMA secure_delete = OFF")
        db.execute("CREATE TABLE memory (person TEXT, address TEXT)")
        db.executemany("INSERT INTO memory VALUES (?, ?)", [("alice", ALICE), ("bob", BOB)])
        yield _read("Store Alice's address, read it", _select(live), ALICE)
        shutil.copytree(live, backup)
        deleted = db.execute("DELETE FROM memory WHERE person = 'alice'").rowcount
        yield Step("Back up, then delete Alice", f"{output.counted(deleted, 'row')} deleted", deleted == 1)
    yield _read("Read it", _select(live), None)
    yield _search("Search the files", live, expected=True)
    yield _search("Search the backup", backup, expected=True)
    _put_back(backup, live)
    yield _read("Put the backup back, read it", _select(live), ALICE)


def _sealed(folder: Path) -> Iterator[Step]:
    home, backup = folder / "home", folder / "home-backup"
    with memory.open(home) as store:
        store.write("address", ALICE, namespace="users/alice", subjects=["alice"])
        store.write("address", BOB, namespace="users/bob", subjects=["bob"])
        yield _read("Store Alice's address, read it", store.read("address", namespace="users/alice"), ALICE)
    shutil.copytree(home / "data", backup)
    with memory.open(home) as store:
        receipt, public_key = store.forget_subject("alice"), store.public_key()
        yield Step(
            "Back up, then forget Alice",
            f"{output.counted(receipt.count, 'record')} {receipt.status}",
            receipt.count == 1,
        )
        yield _read("Read it", store.read("address", namespace="users/alice"), None)
    yield _search("Search the files", home, expected=False)
    yield _search("Search the backup", backup, expected=False)
    _put_back(backup, home / "data")
    with memory.open(home) as store:
        yield _read("Put the backup back, read it", store.read("address", namespace="users/alice"), None)
        yield _read("Read Bob's from the same backup", store.read("address", namespace="users/bob"), BOB)
    genuine = _verified(receipt.to_json(), public_key)
    yield Step("Verify the receipt", f"signed: {genuine}" if genuine else "invalid", genuine is Status.ERASED)
    forged = _verified(receipt.to_json().replace('"count": 1', '"count": 2'), public_key)
    yield Step("Change its count, verify again", f"signed: {forged}" if forged else "invalid", forged is None)


def _select(folder: Path) -> object:
    with closing(sqlite3.connect(folder / "memory.db")) as db:
        row = db.execute("SELECT address FROM memory WHERE person = 'alice'").fetchone()
    return row[0] if row else None


def _read(action: str, value: object, expected: str | None) -> Step:
    return Step(action, shown(value), value == expected)


def _search(action: str, folder: Path, *, expected: bool) -> Step:
    files = {path.name: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    hits = [f"{name} at byte {at:,}" for name, raw in files.items() if (at := raw.find(ALICE.encode())) >= 0]
    observed = f"found in {', '.join(hits)}" if hits else f"not found in {output.counted(len(files), 'file')}"
    return Step(action, observed, bool(hits) == expected)


def _put_back(backup: Path, live: Path) -> None:
    shutil.rmtree(live)
    shutil.copytree(backup, live)


def _verified(receipt: str, public_key: str) -> Status | None:
    try:
        return verify_receipt(receipt, public_key).status
    except InvalidReceipt:
        return None
