"""What `doctor` finds about the keys: their state, their mirrors and where they lie."""

import stat
import sys
from pathlib import Path

from unghost import times
from unghost.keyring.slots import State
from unghost.ledger import chain
from unghost.ledger.chain import Event
from unghost.store.key_admin import mirrors, places, rotation
from unghost.store.key_scan import chunks
from unghost.store.records import Finding
from unghost.store.storage import Sides


def slots(sides: Sides) -> Finding:
    """The ledger was just replayed, so a slot that is still damaged hides no forget, and may be healed."""
    count, found = sides.keyring.head().slots, _damaged(sides)
    if not sides.keyring.traits.on_server:
        mirrors.mirrored(sides).copies.compare()
    damaged = found and _damaged(sides)
    detail = f"{damaged:,} of {count:,} slots are damaged."
    if found > damaged:
        detail += f" A mirror healed {found - damaged:,}; check this disk."
    if when := _last(sides, Event.KEYS_REVIVED):
        detail += f" An older copy was put in its place {when}; destroy any other copy, as it undoes forgets."
    if when := _last(sides, Event.KEYS_LOST):
        detail += f" A loss of keys was accepted {when}."
    return Finding("keyring", damaged == 0, detail)


def folder(sides: Sides, path: Path) -> list[Finding]:
    return [_privacy(sides, path), _mirrors(sides, path), _location(sides, path)]


def _privacy(sides: Sides, folder: Path) -> Finding:
    if sys.platform == "win32":
        return Finding("key folder", True, "Its access list is not checked on Windows.")
    for each in (folder, *_present(sides).values()):
        if stat.S_IMODE(each.stat().st_mode) & 0o077:
            return Finding("key folder", False, f"Other users can enter it. Run: chmod 700 {each}")
    return Finding("key folder", True, "Only its owner can enter it.")


def _mirrors(sides: Sides, folder: Path) -> Finding:
    present = _present(sides)
    if away := sides.keyring.unconfirmed([]):
        detail = f"{'; '.join(away).capitalize()}, so no forget is complete. See: unghost keys list"
        return Finding("key mirrors", False, detail)
    advice = []
    if not present:
        advice.append("None. If the keys' disk is lost, so is every record and backup. Run: unghost keys mirror DIR")
    elif all(places.same_disk(folder, each) for each in present.values()):
        advice.append(f"{len(present):,} in step, but on the keys' own disk. Add one on another disk.")
    if count := sides.keyring.abandoned():
        advice.append(f"({count:,} declared gone; if one turns up, destroy its keys with: unghost keys drop N)")
    detail = " ".join(advice) if advice else f"{len(present):,} in step."
    return Finding("key mirrors", True, detail, advice=bool(advice))


def _location(sides: Sides, folder: Path) -> Finding:
    named = {"The key folder": folder} | {f"Key mirror {n}": each for n, each in _present(sides).items()}
    risks = [
        f"{name} lies in {' and '.join(found)}." for name, each in named.items() if (found := places.copiers(each))
    ]
    if not risks:
        return Finding("key location", True, "No sign of git, a sync tool or snapshots.")
    step = "A copy of the keys undoes later forgets. Exclude the folder, or move it: unghost move DIR"
    return Finding("key location", True, " ".join([*risks, step]), advice=True)


def signing_key(sides: Sides) -> Finding:
    if rotation.is_retired(sides):
        return Finding("signing key", False, "A key that was retired is in use. Run: unghost keys rotate")
    if missing := rotation.missing_public_keys(sides):
        where = "Vault" if sides.keyring.traits.on_server else "The key folder"
        detail = f"{where} lacks {len(missing):,} of the ledger's public keys. See: unghost keys accept-loss"
        return Finding("signing key", False, detail)
    earlier = len(sides.signer.trusted()) - 1
    return Finding("signing key", True, f"Its id starts with {sides.signer.fingerprint[:16]}; {earlier:,} earlier.")


def _damaged(sides: Sides) -> int:
    parts = chunks(sides.keyring.head().slots)
    return sum(slot.state is State.DAMAGED for part in parts for slot in sides.keyring.slots(part))


def _present(sides: Sides) -> dict[int | None, Path]:
    return {each.number: Path(each.path or "") for each in mirrors.folders(sides) if each.state == "present"}


def _last(sides: Sides, event: Event) -> str | None:
    if not (position := sides.journal.last(event)):
        return None
    entry = chain.parse(sides.journal.link(position) or chain.Link(0, b"", b""))
    return f"at {times.iso(entry.at)}" if entry else "once"
