"""The demo: a fact is forgotten, a delete is compared with a forget, and a shard lags. Every result is observed."""

import shutil
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import closing
from dataclasses import asdict, dataclass
from pathlib import Path

import typer

import unghost
from unghost import Candidate, Guard, verify_receipt
from unghost.cli import options, output
from unghost.errors import ErasureRetentionViolation, InvalidReceipt, Quarantined
from unghost.rules.vocabulary import Status
from unghost.testing import LaggingShard
from unghost.wording import counted

ALICE, BOB = "12 Alder Lane, Denver", "7 Birch Road, Oslo"

_FACT, _REFUND = ("Is diabetic", "Takes insulin"), "Gets a refund"
_KEY, _OLD, _NEW = "user_pref:tz", "America/Denver", "UTC"
_DAY = 86400


@dataclass(frozen=True)
class Step:
    action: str
    observed: str
    as_expected: bool


def demo(as_json: options.Json = False) -> None:
    """See what a delete leaves, and what a forget does not.

    It works in a temporary folder and touches no home.

    Examples:
      unghost demo
    """
    with tempfile.TemporaryDirectory(prefix="unghost-demo-") as folder:
        acts = {
            '"Forget that I\'m diabetic"': list(_fact(Path(folder))),
            f"SQLite {sqlite3.sqlite_version}, with secure_delete off as upstream ships it": list(_plain(Path(folder))),
            "unghost": list(_sealed(Path(folder))),
            "A simulated shard whose slowest replica lags 240 ms": list(unguarded(Path(folder, "guard"))),
            "The same shard under the guard": list(guarded(Path(folder, "guard"))),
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


def _fact(folder: Path) -> Iterator[Step]:
    home, backup = folder / "fact", folder / "fact-backup"
    shown_to_judge: list[Candidate] = []

    def choose(description: str, candidates: list[Candidate]) -> list[Candidate]:
        shown_to_judge.extend(candidates)
        return [each for each in candidates if each.text in _FACT]  # A person or a model does this.

    def known() -> list[str]:
        with unghost.open(home) as store:
            return [record.value for record in store.records()]

    with unghost.open(home) as store:
        store.write_many(zip("abc", [*_FACT, _REFUND], strict=True), namespace="users/alice", subjects=["alice"])
    yield Step("The agent knows", _listed(known()), known() == [*_FACT, _REFUND])
    shutil.copytree(home / "data", backup)
    with unghost.open(home) as store:
        by_word = store.forget_mentions("diabetic", subject="alice", dry_run=True).count
        yield Step("A search for the word would reach", counted(by_word, "record"), by_word == 1)
        receipt = store.forget_about("that I am diabetic", subject="alice", judge=choose)
    chosen = f"{receipt.count} of {len(shown_to_judge)} chosen: {receipt.status}"
    yield Step("Back up, then let a judge choose", chosen, (receipt.count, receipt.status) == (2, Status.ERASED))
    yield Step("The agent knows", _listed(known()), known() == [_REFUND])
    _put_back(backup, home / "data")
    yield Step("Put the backup back; it knows", _listed(known()), known() == [_REFUND])


def _listed(texts: list[str]) -> str:
    return ", ".join(map(repr, texts))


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
        yield Step("Back up, then delete Alice", f"{counted(deleted, 'row')} deleted", deleted == 1)
    yield _read("Read it", _select(live), None)
    yield _search("Search the files", live, expected=True)
    yield _search("Search the backup", backup, expected=True)
    _put_back(backup, live)
    yield _read("Put the backup back, read it", _select(live), ALICE)


def _sealed(folder: Path) -> Iterator[Step]:
    home, backup = folder / "home", folder / "home-backup"
    with unghost.open(home) as store:
        store.write("address", ALICE, namespace="users/alice", subjects=["alice"])
        store.write("address", BOB, namespace="users/bob", subjects=["bob"])
        yield _read("Store Alice's address, read it", store.read("address", namespace="users/alice"), ALICE)
    shutil.copytree(home / "data", backup)
    with unghost.open(home) as store:
        receipt, public_key = store.forget_subject("alice"), store.public_key()
        yield Step(
            "Back up, then forget Alice",
            f"{counted(receipt.count, 'record')} {receipt.status}",
            receipt.count == 1,
        )
        yield _read("Read it", store.read("address", namespace="users/alice"), None)
    yield _search("Search the files", home, expected=False)
    yield _search("Search the backup", backup, expected=False)
    _put_back(backup, home / "data")
    with unghost.open(home) as store:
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
    observed = f"found in {', '.join(hits)}" if hits else f"not found in {counted(len(files), 'file')}"
    return Step(action, observed, bool(hits) == expected)


def _put_back(backup: Path, live: Path) -> None:
    shutil.rmtree(live)
    shutil.copytree(backup, live)


def _verified(receipt: str, public_key: str) -> Status | None:
    try:
        return verify_receipt(receipt, public_key).status
    except InvalidReceipt:
        return None


# A forget on a lagging shard, unguarded and guarded


class _Timeline:
    """A shard that has held the value for 20 of its 30 days."""

    def __init__(self) -> None:
        self.shard = LaggingShard(lag_ms=240)
        self.shard.write(_KEY, _OLD)
        self.shard.clock.sleep(20 * _DAY)
        self._began = self.shard.clock()

    def step(self, action: str, observed: str, as_expected: bool) -> Step:
        return Step(f"{(self.shard.clock() - self._began) * 1000:3.0f} ms  {action}", observed, as_expected)

    def read(self, action: str, value: object, expected: object) -> Step:
        return self.step(action, shown(value), value == expected)

    def days_left(self) -> int:
        return int(((self.shard.expires_at(_KEY, replica=2) or 0) - self.shard.clock()) / _DAY + 0.5)


def shown(value: object) -> str:
    return "nothing" if value is None else repr(value)


def unguarded(home: Path) -> Iterator[Step]:
    line = _Timeline()
    shard = line.shard
    status = shard.forget(_KEY)["status"]
    yield line.step("Forget the time zone", f"the shard says {status!r}", status == "forgotten")
    yield line.read("Read the leader", shard.read(_KEY, replica=0), None)
    shard.clock.sleep(0.18)
    yield line.read("Read the slow replica", shard.read(_KEY, replica=2), _OLD)
    shard.write(_KEY, _NEW)
    shard.clock.sleep(0.25)
    yield line.read(f"Read, after writing {_NEW!r}", shard.read(_KEY, replica=2), [_OLD, _NEW])
    before = line.days_left()
    shard.sweep()
    yield line.step("Run the sweeper", f"{before} days to live became {line.days_left()}", line.days_left() > before)
    with Guard(shard, home=home, backups=[], clock=shard.clock) as guard:
        repaired = guard.reconcile(_KEY, keep=True, purge=True).status
    yield line.step("Reconcile with unghost", repaired, repaired is Status.ERASED)
    yield line.read("Read the slow replica", shard.read(_KEY, replica=2), _NEW)


def guarded(home: Path) -> Iterator[Step]:
    line = _Timeline()
    with Guard(line.shard, home=home, backups=[], clock=line.shard.clock) as guard:
        try:
            status = guard.forget(_KEY, max_wait_ms=180).status
        except ErasureRetentionViolation as violation:
            status = violation.verdict.status
        yield line.step("Forget, and wait only so long", status, status is Status.QUARANTINED)
        yield line.read("Read", guard.read(_KEY), None)
        yield _write(line, guard, expected=False)
        [receipt] = guard.sweep()
        yield line.step(
            "Sweep: every replica misses", f"{receipt.status}: {receipt.signals[0].code}", not receipt.complete
        )
        [receipt] = guard.purge()
        yield line.step("Purge, and scan again", receipt.status, receipt.status is Status.ERASED)
        yield _write(line, guard, expected=True)
        line.shard.clock.sleep(0.25)
        yield line.read("Read the slow replica", line.shard.read(_KEY, replica=2), _NEW)


def _write(line: _Timeline, guard: Guard, *, expected: bool) -> Step:
    try:
        guard.write(_KEY, _NEW)
    except Quarantined:
        return line.step(f"Write {_NEW!r}", "refused", not expected)
    return line.step(f"Write {_NEW!r}", "accepted", expected)
