"""One flipped bit in each kind of file. The home may refuse, but never lies and never destroys a bystander's key."""

import random
import shutil
from contextlib import suppress

import pytest

import unghost
from unghost.store import locations
from unghost.store.backups import backup, restore
from unghost.store.key_admin import mirrors

from support import DAY, Clock, flip, posix_only
from support.reader import recoverable

pytestmark = posix_only
VALUES = {"a": "secret", "b": "bystander", "c": "in the log"}
KINDS = [
    *("home/data/memory.db", "home/data/memory.db-wal", "home/unghost.toml", "backup.db", "receipt.json"),
    *("home/keys/keyring", "home/keys/signing-key.pem", "home/keys/public-*", "home/keys/mirrors.json"),
    *("home/keys/mirror-id", "mirror/keyring", "mirror/mirrors.json"),
]


def fill(root):
    """Returns the files as a crash would leave them."""
    (root / "home").mkdir(parents=True)
    (root / "home/unghost.toml").write_text('owner = "privacy"\ndeadline = "30d"\n')
    with unghost.open(root / "home", clock=Clock()) as memory:
        for key in ("a", "b", "gone"):
            memory.write(key, VALUES.get(key, "erased"), namespace=key, subjects=[key], ttl="9d")
        mirrors.add(memory._home, root / "mirror")
        memory._home.read(lambda sides: backup.write(sides, root / "backup.db"))
        (root / "receipt.json").write_text(memory.forget_subject("gone").to_json())
    with unghost.open(root / "home", clock=Clock()) as memory:
        memory.write("c", VALUES["c"], namespace="c")
        return {file: file.read_bytes() for file in root.rglob("*") if file.is_file() and file.suffix != ".db-shm"}


def use(root, old, kind):
    clock = Clock(Clock()() + DAY)
    if kind == "backup.db":
        with restore.checked(locations.locate(root / "home", None), root / kind, clock) as source:
            restore.restore(source, may_undo=True)
    with unghost.open(root / "home", clock=clock) as memory:
        for key in (*VALUES, "gone"):
            with suppress(unghost.Error):
                assert memory.read(key, namespace=key) in (VALUES.get(key), None)
        with suppress(unghost.Error):
            receipt = unghost.verify_receipt((root / "receipt.json").read_bytes(), memory.public_key())
            assert (receipt.status, receipt.count) == ("erased", 1)
        memory.sweep()
        if memory.forget_subject("a").status == "erased":
            for keys in (root / "home/keys", root / "mirror"):
                assert "secret" not in recoverable(old, keys, try_every_key=False)
        memory.doctor()


@pytest.mark.parametrize("kind", KINDS)
def test_a_flipped_bit(tmp_path, thorough, kind):
    root, chance = tmp_path / "root", random.Random(kind)
    files = fill(root)
    [target], old = [file for file in files if file.match(str(root / kind))], tmp_path / "old"
    old.mkdir()
    shutil.copy(root / "backup.db", old / "memory.db")
    used = [at for at, byte in enumerate(files[target]) if byte]
    for at in chance.choices(used, k=250 if thorough else 4):
        shutil.rmtree(root)
        for file, content in files.items():
            file.parent.mkdir(0o700, parents=True, exist_ok=True)
            file.write_bytes(content)
        flip(target, at, chance.randrange(8))
        with suppress(unghost.Error):
            use(root, old, kind)
        kept = {
            value for keys in ("home/keys", "mirror") for value in recoverable(old, root / keys, try_every_key=False)
        }
        assert ("bystander" in kept, "erased" in kept) == (True, False), at
