"""Checking a whole home. Only what may mend something is done under the lock, and the rest on a snapshot."""

import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, cast

from unghost import times
from unghost.errors import RESTORE_ADVICE, DamagedRecord, Error, StorageError
from unghost.keyring import places
from unghost.keyring.paged.keyring import PagedKeyring
from unghost.keyring.paged.pages import SLOTS
from unghost.keyring.slots import State
from unghost.keyring.vault.address import VaultAddress
from unghost.ledger import chain
from unghost.ledger.chain import Event
from unghost.ledger.receipts import statement_of
from unghost.store import lifetimes, read, recovery, snapshots
from unghost.store.engines.postgres import checks
from unghost.store.engines.protocol import Engine
from unghost.store.engines.sqlite import SqliteEngine
from unghost.store.erasure import holds, last_backup
from unghost.store.home import Home
from unghost.store.key_admin import mirrors, rotation
from unghost.store.key_scan import Doubts, chunks, look_ahead
from unghost.store.records import Finding
from unghost.store.retention import sweep
from unghost.store.storage import Storage
from unghost.wording import counted

if TYPE_CHECKING:
    from unghost.store.engines.postgres.engine import PostgresEngine

# `reset_val` is what a session starts with, before unghost sets its own.
_OFF = """
SELECT name::text FROM pg_settings
WHERE name IN ('fsync', 'full_page_writes', 'synchronous_commit') AND reset_val = 'off' ORDER BY name
"""
_RISKS = {
    "fsync": "fsync is off, so a power cut can lose acknowledged writes and damage the database.",
    "full_page_writes": "full_page_writes is off, so a power cut can damage the database.",
    "synchronous_commit": "synchronous_commit is off; unghost turns it on for its own sessions.",
}
_SYNCHRONOUS = """
SELECT 1 WHERE current_setting('synchronous_standby_names') <> '' AND current_setting('synchronous_commit') <> 'local'
"""
# What a client needs to end the session of one that has stalled. No session has a negative id.
_TO_END_A_SESSION = (
    "SELECT pg_stat_clear_snapshot()::text",
    "SELECT count(*) FROM pg_locks",
    "SELECT count(*) FROM pg_stat_activity",
    "SELECT pg_terminate_backend(pid) FROM generate_series(-1, -2) pid",
)


def examine(home: Home) -> list[Finding]:
    keys, doubts, suspect = home.where.keys_at, None, True
    with suppress(Error):  # Under the lock it is mended, or raised in its turn.
        doubts, suspect = home.read_aside(_look_ahead)
    with home.exclusive(thorough=doubts is None) as storage:
        if doubts:
            recovery.recover(storage, thorough=True, doubts=doubts)
        of_keys = [
            _slots(storage, suspect),
            *(_key_folder(storage, keys) if isinstance(keys, Path) else ()),
            *(_key_server(storage, storage.keyring) if isinstance(storage.keyring, PagedKeyring) else ()),
            _signing_key(storage),
        ]
        of_state = [*_backups(storage), _restore(storage), _cases(storage)]

    def on_a_snapshot(storage: Storage) -> list[Finding]:
        storage.keyring.drop_cache()
        with storage.snapshot():
            return [*_database(storage.engine), *of_keys, _ledger(storage), _receipts(storage), _records(storage)]

    return [*home.read_aside(on_a_snapshot), *of_state]


def _look_ahead(storage: Storage) -> tuple[Doubts | None, bool]:
    """Find the doubts, and whether a slot is damaged. Any that is, is among the doubts."""
    doubts = look_ahead(storage)
    return doubts, _damaged(storage, doubts) > 0


def _ledger(storage: Storage) -> Finding:
    if position := chain.first_break(storage.journal.links()):
        return Finding("ledger", False, f"The chain is broken at entry {position}.")
    return Finding("ledger", True, f"The chain is whole up to entry {storage.journal.tip()[0]}, and was replayed.")


def _receipts(storage: Storage) -> Finding:
    """Check the receipts against the ledger. Their signed positions keep anybody from rewriting the whole chain."""
    entries = ((chain.parse(link), link.hash) for link in storage.journal.links())
    outcomes = {(entry.receipt, digest.hex()) for entry, digest in entries if entry and entry.receipt}
    try:
        signed = {(receipt.id, statement_of(receipt).ledger.hash) for receipt in storage.journal.receipts()}
    except StorageError as error:
        return Finding("receipts", False, str(error))
    if signed != outcomes:
        return Finding("receipts", False, "The receipts and the ledger's outcomes do not match.")
    return Finding("receipts", True, f"{len(signed):,} verified against the signing key and the ledger.")


def _records(storage: Storage) -> Finding:
    live, held, damaged = _count_records(storage)
    shadows, holds_in_force = sweep.due_shadows(storage), len(holds.listed(storage))
    parts = [f"{live:,} live"]
    if holds_in_force or held or shadows.held:
        parts.append(f"{held:,} forgotten and {shadows.held:,} expired but kept by a legal hold")
    parts += [f"{shadows.count:,} expired and not yet swept", f"{len(damaged):,} unreadable"]
    detail = ", ".join(parts) + (f" (the first is {damaged[0]})." if damaged else ".")
    if shadows.count:
        since = f" since {times.short(shadows.oldest)}" if shadows.oldest else ""
        step = "unghost restore --finish, then " * bool(storage.journal.state().restore_pending) + "unghost sweep"
        detail += f" The expired ones are TTL shadows{since}: reads miss, but their keys exist. Run: {step}"
    return Finding("records", not damaged, detail, advice=bool(shadows.count) and not damaged)


def _count_records(storage: Storage) -> tuple[int, int, list[str]]:
    """Count the live records and those that were forgotten under a hold, and list the ids of the unreadable."""
    live = held = 0
    damaged, now = [], storage.clock()
    for row in storage.tables.all_sealed():
        try:
            if opened := read.open_row(storage, row):
                over = row.expired(now) or lifetimes.too_old(storage.policy, opened.payload, now)
                live += not (opened.reserved or over)
            elif opened := read.open_kept(storage, row):
                held += not opened.reserved
        except DamagedRecord:
            damaged.append(row.id.hex())
    return live, held, damaged


def _backups(storage: Storage) -> list[Finding]:
    """Advise a backup if the earlier ones have lost records that stay."""
    if not (count := last_backup.lacking(storage)):
        return []
    when = ", and no backup is noted" if last_backup.position(storage) is None else " since the last backup"
    detail = f"{counted(count, 'record')} got a new key{when}. No earlier copy of the data restores such a record."
    return [Finding("backups", True, f"{detail} Run: unghost backup FILE", advice=True)]


def _restore(storage: Storage) -> Finding:
    if storage.journal.state().restore_pending:
        return Finding("restore", False, "The data was rolled back. To accept that, run: unghost restore --finish")
    return Finding("restore", True, "None is pending.")


def _cases(storage: Storage) -> Finding:
    count = len(storage.journal.open_cases())
    return Finding("cases", count == 0, f"{count:,} open." + (" See: unghost cases" if count else ""))


# What `doctor` finds about the database itself.


def _database(engine: Engine) -> list[Finding]:
    if isinstance(engine, SqliteEngine):
        if engine.is_intact():
            return [Finding("database", True, "Passes SQLite's integrity check.")]
        return [Finding("database", False, f"Fails SQLite's integrity check. {RESTORE_ADVICE}")]
    ask, findings = cast("PostgresEngine", engine).ask, []
    for name, check, without in (
        ("database", _indexes, "The indexes were not checked."),
        ("durability", _durability, "Whether commits are synced was not checked."),
        ("standbys", _standbys, "Redactions stay open cases, since a standby may lack what remains of their records."),
    ):
        try:
            findings.append(check(ask))
        except checks.Refusal as error:
            findings.append(_refused(name, without, [str(error)]))
    if refusals := [refusal for sql in _TO_END_A_SESSION if (refusal := checks.refusal(ask, sql))]:
        without = "A client that stops in the middle of a message keeps the home's lock until its connection ends."
        findings.append(_refused("stalled clients", without, refusals))
    return findings


def _refused(check: str, without: str, refusals: list[str]) -> Finding:
    return Finding(check, True, f"{without} The server says: {'; '.join(refusals)}.", advice=True)


def _indexes(ask: checks.Ask) -> Finding:
    if not ask(checks.INVALID_INDEXES):
        return Finding("database", True, "PostgreSQL calls every index valid.")
    return Finding("database", False, "PostgreSQL calls an index invalid. Run REINDEX SCHEMA on the home's schema.")


def _durability(ask: checks.Ask) -> Finding:
    risks = [_RISKS[name] for (name,) in ask(_OFF)]
    return Finding("durability", True, " ".join(risks) or "Every commit is synced.", advice=bool(risks))


def _standbys(ask: checks.Ask) -> Finding:
    if not (standbys := checks.standbys(ask)):
        detail = "None. If the primary is lost, so is all that was written since the last backup."
        return Finding("standbys", True, detail, advice=True)
    checks.wal_position(ask)  # A redaction needs it, so a refusal is the finding.
    connected = sum(each.pid is not None for each in standbys)
    if hidden := sum(each.is_hidden for each in standbys):
        detail = f"This role cannot see how far {hidden:,} without a slot got, so redactions stay open cases. "
        return Finding("standbys", True, f"{detail}Give each a slot, or grant pg_read_all_stats.", advice=True)
    if away := len(standbys) - connected:
        detail = f"{connected:,} connected, and {away:,} with a slot but away. Redactions stay open cases until "
        return Finding("standbys", True, f"{detail}it is back, or its replication slot is dropped.", advice=True)
    mode = "synchronous" if ask(_SYNCHRONOUS) else "asynchronous, so a promotion can lose the latest writes"
    return Finding("standbys", True, f"{connected:,} connected; replication is {mode}.")


# What `doctor` finds about the keys: their state, their mirrors and where they lie.


def _slots(storage: Storage, suspect: bool) -> Finding:
    """Count the damaged slots, and let a mirror heal them.

    The ledger was just replayed, so a slot that is still damaged hides no forget.
    """
    count, found = storage.keyring.head().slots, _damaged(storage) if suspect else 0
    if not storage.keyring.traits.on_server:
        mirrors.mirrored(storage).copies.compare()
    damaged = found and _damaged(storage)
    detail = f"{damaged:,} of {count:,} slots are damaged."
    if found > damaged:
        detail += f" A mirror healed {found - damaged:,}; check this disk."
    if when := _last(storage, Event.KEYS_REVIVED):
        detail += f" An older copy was put in its place {when}; destroy any other copy, as it undoes forgets."
    if when := _last(storage, Event.KEYS_LOST):
        detail += f" A loss of keys was accepted {when}."
    return Finding("keyring", damaged == 0, detail)


def _key_folder(storage: Storage, path: Path) -> list[Finding]:
    return [_privacy(storage, path), _mirrors(storage, path), *_stray(storage), _location(storage, path)]


def _stray(storage: Storage) -> list[Finding]:
    if (folder := storage.keyring.stray_folder()) is None:
        return []
    advice = mirrors.stray_advice(storage, folder)
    detail = f"{folder} has a copy of the keys that no forget reaches, so it undoes them. {advice}"
    return [Finding("stray keyring", False, detail)]


def _privacy(storage: Storage, folder: Path) -> Finding:
    if sys.platform == "win32":
        return Finding("key folder", True, "Its access list is not checked on Windows.")
    for each in (folder, *_present(storage).values()):
        if stat.S_IMODE(each.stat().st_mode) & 0o077:
            return Finding("key folder", False, f"Other users can enter it. Run: chmod 700 {each}")
    return Finding("key folder", True, "Only its owner can enter it.")


def _mirrors(storage: Storage, folder: Path) -> Finding:
    present = _present(storage)
    if away := storage.keyring.unconfirmed([]):
        detail = f"{'; '.join(away).capitalize()}, so no forget is complete. See: unghost keys list"
        return Finding("key mirrors", False, detail)
    advice = []
    if not present:
        advice.append("None. If the keys' disk is lost, so is every record and backup. Run: unghost keys mirror DIR")
    elif all(places.same_disk(folder, each) for each in present.values()):
        advice.append(f"{len(present):,} in step, but on the keys' own disk. Add one on another disk.")
    if count := storage.keyring.abandoned():
        advice.append(f"({count:,} declared gone; if one turns up, destroy its keys with: unghost keys drop N)")
    detail = " ".join(advice) if advice else f"{len(present):,} in step."
    return Finding("key mirrors", True, detail, advice=bool(advice))


def _location(storage: Storage, folder: Path) -> Finding:
    named = {"The key folder": folder} | {f"Key mirror {n}": each for n, each in _present(storage).items()}
    risks = [risk for name, each in named.items() if (risk := places.risk(each, name))]
    if not risks:
        return Finding("key location", True, "No sign of git, a sync tool or snapshots.")
    step = "Exclude the folder, or move it: unghost move DIR"
    return Finding("key location", True, " ".join([*risks, step]), advice=True)


def _signing_key(storage: Storage) -> Finding:
    if rotation.is_retired(storage):
        return Finding("signing key", False, "A key that was retired is in use. Run: unghost keys rotate")
    if missing := rotation.missing_public_keys(storage):
        where = "The key server" if storage.keyring.traits.on_server else "The key folder"
        detail = f"{where} lacks {len(missing):,} of the ledger's public keys. See: unghost keys accept-loss"
        return Finding("signing key", False, detail)
    earlier = len(storage.signer.trusted()) - 1
    return Finding("signing key", True, f"Its id starts with {storage.signer.fingerprint[:16]}; {earlier:,} earlier.")


def _damaged(storage: Storage, doubts: Doubts | None = None) -> int:
    count = storage.keyring.head().slots
    parts = doubts.runs(count) if doubts else chunks(count)
    return sum(slot.state is State.DAMAGED for part in parts for slot in storage.keyring.slots(part))


def _present(storage: Storage) -> dict[int | None, Path]:
    return {each.number: Path(each.path or "") for each in mirrors.folders(storage) if each.state == "present"}


def _last(storage: Storage, event: Event) -> str | None:
    if not (position := storage.journal.last(event)):
        return None
    entry = chain.parse(storage.journal.link(position) or chain.Link(0, b"", b""))
    return f"at {times.iso(entry.at)}" if entry else "once"


# What `doctor` finds about keys on a server: its settings, its snapshots and the reserve.


def _key_server(storage: Storage, keyring: PagedKeyring) -> list[Finding]:
    keyring.look_for_copies()
    remarks = [Finding(each.check, each.ok, each.detail, advice=each.advice) for each in keyring.store.remarks()]
    reserve = [_reserve(keyring)] if isinstance(keyring.store.address, VaultAddress) else []
    return [*remarks, *_stray(storage), _snapshots(keyring), *reserve]


def _snapshots(keyring: PagedKeyring) -> Finding:
    kept = keyring.traits.snapshots
    if kept is None:
        step = "Add ?snapshots=none to the keys' URL, or how long they are kept, such as ?snapshots=7d"
        return Finding("key snapshots", True, f"Not declared, so no forget is complete. {step}", advice=True)
    detail = f"{snapshots.described(kept).capitalize()}."
    if not kept:
        return Finding("key snapshots", True, f"{detail} If the key server's storage is lost, so is every record.")
    detail += " A case stays open so long."
    if keyring.store.address.snapshots not in (None, kept):
        detail += " That holds over this URL's shorter time, until you run: unghost keys snapshots TIME"
        return Finding("key snapshots", True, detail, advice=True)
    return Finding("key snapshots", True, detail)


def _reserve(keyring: PagedKeyring) -> Finding:
    head, wanted = keyring.follower.head, keyring.store.address.reserve
    if not wanted and keyring.traits.snapshots != 0:
        detail = "None is asked for, so restoring a snapshot loses the records written since. Raise ?reserve="
        return Finding("key reserve", True, detail, advice=True)
    ahead = max(head.pages * SLOTS - head.slots, 0)
    return Finding("key reserve", True, f"{ahead:,} keys are made ahead; a snapshot taken now would have them.")
