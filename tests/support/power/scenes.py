"""Each operation that writes, on one home that has something for all of them, and the ways to look at the result."""

import io
import shutil
import sqlite3
from collections.abc import Callable
from contextlib import closing, suppress
from typing import NamedTuple

import unghost
from unghost.store import locations
from unghost.store.backups import backup
from unghost.store.backups import restore as restoring
from unghost.store.key_admin import folder_move, mirrors, rotation
from unghost.store.retention import policy_text

from support import DAY, Clock, contents, problems, reader, sql
from support.journal_store import Journaled

PEOPLE = ("alice", "bob", "carol")


class Place:
    """`root` is on the drive. `aside` is not."""

    def __init__(self, root, aside):
        self.root, self.aside, self.clock, self._memory = root, aside, Clock(Clock()() + DAY), None

    @property
    def home(self):
        return self.root / ("new" if (self.root / "home/moved-to.json").exists() else "home")

    @property
    def where(self):
        return locations.locate(self.root / "home", None)

    @property
    def memory(self):
        self._memory = self._memory or unghost.open(self.home, clock=self.clock)
        return self._memory

    def close(self):
        if self._memory:
            self._memory.close()
        self._memory = None

    def fill(self):
        with unghost.open(self.home, clock=Clock()) as memory:
            source = memory.write("a", "secret", namespace="alice", subjects=["alice"])
            memory.write("summary", "derived", derived_from=[source])
            memory.write("card", {"name": "Bob Jones", "phone": "1"}, namespace="bob", subjects=["bob"])
            memory.write("brief", "expired", ttl="1h")
            memory.write_many([("held", "waiting"), ("kept", "covered")], namespace="case")
            memory.hold(namespace="case", reference="T-1")
            memory.forget("held", namespace="case")
            memory.forget_namespace("blocked", block=True)
            memory._home.read(lambda sides: backup.write(sides, self.root / "old.db"))
            memory.write("late", "after the backup")
        shutil.copytree(self.home / "data", self.aside / "data")


class Scene(NamedTuple):
    act: Callable
    prepare: Callable = lambda place: place.memory
    shuts: bool = False  # Until it is run again, the home may refuse to open.
    filled: bool = True
    command: bool = False  # No library call does it, and the command line reports an OSError itself.


def warm(place):
    place.memory.write("first", 1, namespace="bob", subjects=["bob"])


def with_a_log(place):
    """Or SQLite would begin one, with a sync of its own."""
    place.memory.renew("late", None)


def unsynced_label(place):
    place.memory.write("unsynced", 1)


def mirror(place):
    mirrors.add(place.memory._home, place.root / "mirror")


def warm_mirror(place):
    mirror(place)
    warm(place)


def stale_mirror(place):
    mirror(place)
    place.close()
    (place.root / "mirror").rename(place.aside / "away")
    place.memory.forget_subject("alice")
    place.close()
    (place.aside / "away").rename(place.root / "mirror")


def emptied_mirror(place):
    mirror(place)
    place.close()
    (place.root / "mirror/keyring").unlink()


def rolled_back(place):
    place.memory.write("new", "value", subjects=["carol"])
    place.memory.forget_subject("alice")
    place.close()
    _put_data_back(place)


def older_keyring(place):
    warm(place)
    old = (place.home / "keys/keyring").read_bytes()
    place.memory.write("new", "value", subjects=["carol"])
    place.memory.forget_subject("alice")
    place.close()
    (place.home / "keys/keyring").write_bytes(old)


def damaged(place):
    """It stays open, so that its log is still there."""
    place.memory.redact("card", ["phone"], namespace="bob")
    sql(place.home, "DELETE FROM state")


def set_owner(place):
    policy_text.replace(place.where, b'owner = "privacy"', "The policy")


def write_and_close(place):
    """After a failed commit, the next to open the data finds that commit in the log."""
    with closing(Place(place.root, place.aside)) as brief:
        with_a_log(brief)
        brief.memory.write("new", "value")


def restore(place):
    with restoring.checked(place.where, place.root / "old.db", place.clock) as source:
        restoring.restore(source, may_undo=True)


def back_up(place):
    if not (place.root / "new.db").exists():
        place.memory._home.read(lambda sides: backup.write(sides, place.root / "new.db"))


def drop_mirror(place):
    with place.memory._home.exclusive() as sides:
        due = any(each.number == 1 and each.state != "destroyed" for each in mirrors.folders(sides))
    return due and mirrors.drop(place.memory._home, "1", gone=False) and None


def release(place):
    holds = place.memory.holds()
    return place.memory.release(holds[0].id) if holds else list(place.memory.sweep().receipts)


def guarded(place):
    store = Journaled(place.aside / "store")
    if not store.log.read_text():
        store.write("k", "12 Alder Lane, Denver")
    with unghost.Guard(store, home=place.home, backups=[], clock=place.clock) as guard:
        return [guard.forget("k", purge=True), *guard.sweep()][-1]


def _call(name, *arguments, **options):
    return lambda place: getattr(place.memory, name)(*arguments, **options)


def _move(place):
    place.close()
    folder_move.move(place.where, place.root / "new", place.clock)


WRITE = _call("write", "new", "value", namespace="bob", subjects=["bob"])
SCENES = {
    "create": Scene(WRITE, lambda place: None, filled=False),
    "first write": Scene(_call("write", "new", "value", namespace="carol", subjects=["carol"]), with_a_log),
    "write": Scene(WRITE, warm),
    "update": Scene(_call("write", "late", "changed", subjects=["carol"]), warm),
    "derive": Scene(lambda p: p.memory.write("new", 1, derived_from=[p.memory.get("card", namespace="bob").ref]), warm),
    "import": Scene(
        lambda p: p.memory.import_file(io.BytesIO(b'{"key":"i","value":1}\n{"key":"j","value":2}')), with_a_log
    ),
    "renew": Scene(_call("renew", "late", "9d")),
    "write, as the only process": Scene(write_and_close, lambda place: None),
    "forget": Scene(_call("forget", "late"), with_a_log),
    "forget a subject": Scene(_call("forget_subject", "alice", block=True), warm),
    "forget under a hold": Scene(_call("forget", "kept", namespace="case")),
    "redact": Scene(_call("redact", "card", ["phone"], namespace="bob"), warm),
    "mentions": Scene(_call("forget_mentions", "Jones", namespace="bob"), warm),
    "sweep": Scene(lambda place: list(place.memory.sweep().receipts)),
    "hold": Scene(_call("hold", subject="bob"), warm),
    "release": Scene(release),
    "unblock": Scene(_call("unblock", namespace="blocked")),
    "policy": Scene(set_owner, command=True),
    "backup": Scene(back_up, unsynced_label),
    "restore": Scene(restore, lambda place: None, command=True),
    "restore over damage": Scene(restore, damaged, shuts=True, command=True),
    "open older data": Scene(_call("mark"), rolled_back),
    "open older keys": Scene(_call("mark"), older_keyring),
    "rotate": Scene(lambda place: rotation.rotate(place.where, place.clock) and None),
    "add a mirror": Scene(mirror),
    "write, mirrored": Scene(_call("write", "new", "value", namespace="carol", subjects=["carol"]), mirror),
    "forget, mirrored": Scene(_call("forget_subject", "alice"), warm_mirror),
    "a mirror returns": Scene(_call("mark"), stale_mirror),
    "a mirror is refilled": Scene(_call("mark"), emptied_mirror),
    "drop a mirror": Scene(drop_mirror, mirror),
    "move": Scene(_move, mirror, shuts=True, command=True),
    "move, without a mirror": Scene(_move, set_owner, shuts=True, command=True),
    "guarded forget": Scene(guarded),
}


# Views. Each may change the files, so each gets its own copy.


def stolen(place):
    """Without opening the home: what any keyring on the drive opens in the older data, and the copies of keys."""
    files, found = [file.read_bytes() for file in place.root.rglob("*") if file.is_file()], set()
    keyrings = [raw for raw in files if raw.startswith(b"unghost keyring\n")]
    for raw in keyrings if (place.aside / "data").exists() else ():
        (place.aside / "keyring").write_bytes(raw)
        payloads = reader.payloads(place.aside / "data", place.aside, try_every_key=False)
        found |= {payload["value"] for payload in payloads}
    return sorted(found), len(keyrings), len({raw for raw in files if b"PRIVATE KEY" in raw})


def served(place):
    memory = place.memory
    exported = [(line["key"], line["value"], line.get("expires_at"), "held" in line) for line in memory.export()]
    blocked = []
    for name in ({"namespace": "blocked"}, {"subjects": ["alice"]}):
        with suppress(unghost.VersionConflict):
            try:
                memory.write("probe", 1, **name, if_version=9)
            except unghost.WriteRefused as error:
                blocked += [name] * (type(error) is unghost.WriteRefused)
    return exported, len(memory.holds()), blocked, policy_text.read(locations.locate(place.home, None))


def audited(place):
    """For an operation that was acknowledged, straight from the database: recovery would issue a receipt anew."""
    with closing(sqlite3.connect(place.home / "data/memory.db")) as db:
        receipts = db.execute("SELECT count(*) FROM receipts").fetchone()
    saved = [*place.root.glob("*.db"), *place.home.glob("replaced/*.db"), *place.home.glob("replaced/*/*.db")]
    marks = [folder / "CACHEDIR.TAG" for folder in (place.home / "keys", place.root / "mirror")]
    files = [file.exists() and file.stat().st_size > 0 for file in (*saved, *marks, place.root / "mirror/keyring")]
    signers = place.memory.public_key().count("BEGIN")
    lists = {
        file.read_bytes()
        for file in (place.home / "keys/mirrors.json", place.root / "mirror/mirrors.json")
        if file.exists()
    }
    return receipts, files, signers, len(lists), problems(place.memory)


def after_a_rollback(place):
    """Older data must learn from the keyring alone what it lacks."""
    if not (place.aside / "data").exists():
        return None
    shutil.rmtree(newer := place.aside / "newer", ignore_errors=True)
    shutil.copytree(place.home / "data", newer)
    _put_data_back(place)
    memory = place.memory
    seen = contents(memory), len(memory.holds())
    for hold in memory.holds():
        memory.release(hold.id)
    for name in ("bob", "alice"):
        memory.forget_namespace(name)
    for person in PEOPLE:
        memory.forget_subject(person)
    if (place.root / "new.db").exists():
        memory.forget("unsynced")
    return seen, reader.recoverable(newer, place.home / "keys", try_every_key=False)


def from_the_mirror(place):
    with suppress(unghost.Error):
        shutil.rmtree(place.home / "keys")
        with unghost.open(place.home, keys=place.root / "mirror", clock=place.clock, create=False) as memory:
            return contents(memory), memory.public_key().count("BEGIN")
    return None


def from_the_mirror_after_a_rollback(place):
    if (place.root / "mirror/keyring").exists():
        shutil.rmtree(place.home / "keys")
        (place.root / "mirror").rename(place.home / "keys")
        return after_a_rollback(place)
    return None


def _put_data_back(place):
    shutil.rmtree(place.home / "data")
    shutil.copytree(place.aside / "data", place.home / "data")


VIEWS = (stolen, served, audited, after_a_rollback, from_the_mirror, from_the_mirror_after_a_rollback)
