"""Missing, foreign and damaged files: an error or the right value, and never a miss."""

import os
import shutil
import sys

import pytest

import unghost
from unghost.keyring import slots

from support import contents, copy_of, exit_code, flip, overwrite, posix_only, problems, put_back, sql, start_child
from support.reader import recoverable, slot_offset


@pytest.fixture
def filled(home):
    with unghost.open(home) as memory:
        memory.write_many([("a", "first"), ("b", "second"), ("c", "third")])
        memory.forget("c")
    return home


def foreign(home, name):
    unghost.open(home.parent / "other").close()
    shutil.copyfile(home.parent / "other/keys" / name, home / "keys" / name)


def newer_format(home):
    body = (home / "keys/keyring").read_bytes()[:68]
    overwrite(home / "keys/keyring", 0, slots.checked(body[:16] + b"\2" + body[17:]))


KEYRING_FAULTS = {
    "no folder": lambda home: shutil.rmtree(home / "keys"),
    "no keyring": lambda home: (home / "keys/keyring").unlink(),
    "empty": lambda home: os.truncate(home / "keys/keyring", 0),
    "cut in the header": lambda home: os.truncate(home / "keys/keyring", 4100),
    "one byte short": lambda home: os.truncate(home / "keys/keyring", slot_offset(32) - 1),
    "zeroed identity": lambda home: overwrite(home / "keys/keyring", 0, bytes(4096)),
    "zeroed head": lambda home: overwrite(home / "keys/keyring", 4096, bytes(4096)),
    "foreign": lambda home: foreign(home, "keyring"),
    "newer format": newer_format,
    "no signing key": lambda home: (home / "keys/signing-key.pem").unlink(),
    "damaged signing key": lambda home: os.truncate(home / "keys/signing-key.pem", 40),
    "foreign signing key": lambda home: foreign(home, "signing-key.pem"),
}


@pytest.mark.parametrize("fault", KEYRING_FAULTS)
def test_a_bad_keyring_is_an_error_and_is_never_replaced(filled, fault):
    def files():
        return {path: path.read_bytes() for path in (filled / "keys").glob("*")}

    good = copy_of(filled / "keys")
    KEYRING_FAULTS[fault](filled)
    before = files()
    with pytest.raises(unghost.KeyringError):
        unghost.open(filled)
    assert files() == before
    shutil.copytree(good, filled / "keys", dirs_exist_ok=True)
    with unghost.open(filled) as memory:
        assert contents(memory) == {"a": "first", "b": "second"}


@posix_only
@pytest.mark.parametrize("fault", ["no folder", "empty", "zeroed head", "foreign"])
def test_a_keyring_that_goes_bad_under_an_open_memory(filled, fault):
    with unghost.open(filled) as memory:
        KEYRING_FAULTS[fault](filled)
        for call in (memory.read, memory.forget, lambda key: memory.write(key, 1)):
            with pytest.raises(unghost.KeyringError):
                call("a")


@pytest.mark.parametrize("offset", [40, 4096 + 20])
def test_the_header_survives_the_loss_of_one_copy(filled, offset):
    flip(filled / "keys/keyring", offset)
    with unghost.open(filled) as memory:
        assert memory.read("a") == "first"


@pytest.mark.parametrize(
    "damage",
    [
        lambda path: flip(path, slot_offset(0) + 10),
        lambda path: overwrite(path, slot_offset(0), bytes(64)),
        lambda path: overwrite(path, slot_offset(0), b"\3"),
        lambda path: overwrite(path, slot_offset(0), path.read_bytes()[slot_offset(2) : slot_offset(3)]),
    ],
    ids=["a bit", "zeroes", "the state", "a misplaced marker"],
)
def test_one_damaged_slot_fails_its_own_record(filled, damage):
    old = copy_of(filled / "data")
    damage(filled / "keys/keyring")
    with unghost.open(filled) as memory:
        with pytest.raises(unghost.DamagedRecord):
            memory.read("a")
        with pytest.raises(unghost.DamagedRecord) as caught:
            memory.records()
        assert [record.key for record in caught.value.whole] == ["b"]
        assert memory.read("b") == "second"
        assert problems(memory) == ["keyring", "records"]
        assert memory.forget("a").status == "erased"
        assert problems(memory) == []
    assert recoverable(old, filled / "keys") == ["second"]


def test_a_slot_that_was_caught_mid_write_is_read_again(filled, monkeypatch):
    with unghost.open(filled) as memory:
        real, torn = unghost.disk.File.read, [b"\1" * 64]
        monkeypatch.setattr(
            unghost.disk.File, "read", lambda f, n, at: torn.pop() if torn and n == 64 else real(f, n, at)
        )
        assert (memory.read("a"), torn) == ("first", [])


@pytest.mark.parametrize(
    "change",
    ["sealed = (SELECT sealed FROM records WHERE slot = 1)", "version = 2", "expires_at = 9e9", "sealed = x'01'"],
)
def test_a_changed_row_does_not_open(filled, change):
    sql(filled, f"UPDATE records SET {change} WHERE slot = 0")
    with unghost.open(filled) as memory, pytest.raises(unghost.DamagedRecord):
        memory.read("a")


@pytest.mark.parametrize(
    "damage",
    [
        lambda home: shutil.rmtree(home / "data"),
        lambda home: os.truncate(home / "data/memory.db", 0),
        lambda home: overwrite(home / "data/memory.db", 0, b"junk" * 1024),
        lambda home: sql(home, "PRAGMA user_version = 99"),
        lambda home: sql(home, "DELETE FROM ledger"),
    ],
)
def test_lost_data_is_an_error_and_costs_no_key(filled, damage):
    old = copy_of(filled / "data")
    damage(filled)
    with pytest.raises(unghost.StorageError):
        unghost.open(filled)
    assert recoverable(old, filled / "keys") == ["first", "second"]


@pytest.mark.parametrize(
    ("change", "found"),
    [
        ("UPDATE ledger SET body = replace(body, 'forget-key', 'expire') WHERE position = 2", ["ledger"]),
        ("DELETE FROM ledger WHERE position = 1", ["ledger"]),
        ("DELETE FROM receipts", ["receipts"]),
        ("UPDATE receipts SET envelope = CAST(replace(envelope, 'erased', 'hidden') AS BLOB)", ["receipts"]),
    ],
)
def test_doctor_finds_a_changed_ledger(filled, change, found):
    sql(filled, change)
    with unghost.open(filled) as memory:
        assert problems(memory) == found


def test_doctor_finds_a_damaged_index(filled):
    [(page,)] = sql(filled, "SELECT rootpage FROM sqlite_master WHERE name = 'records_by_tag'")
    flip(filled / "data/memory.db", page * 4096 - 3)
    with unghost.open(filled) as memory:
        assert "database" in problems(memory)


def test_doctor_replays_the_whole_ledger(home):
    with unghost.open(home) as memory:
        memory.write("k", "secret")
        old, slot = copy_of(home / "data"), (home / "keys/keyring").read_bytes()[slot_offset(0) : slot_offset(1)]
        memory.forget("k")
        overwrite(home / "keys/keyring", slot_offset(0), slot)
        assert recoverable(old, home / "keys") == ["secret"]
        memory.doctor()
    assert recoverable(old, home / "keys") == []


@posix_only
def test_a_file_size_limit_is_a_clear_error_and_loses_nothing(filled):
    import resource
    import signal

    def fill():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        with unghost.open(filled) as memory:
            memory.write("acknowledged", 1)
            resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, resource.RLIM_INFINITY))
            for items in ([("big", "x" * 200_000)], [(str(n), n) for n in range(3000)]):  # The data, then the keyring.
                with pytest.raises(unghost.StorageError, match="Cannot use"):
                    memory.write_many(items)
            assert memory.read("a") == "first"
            resource.setrlimit(resource.RLIMIT_FSIZE, (resource.RLIM_INFINITY,) * 2)
            memory.write("afterwards", 2)

    assert exit_code(start_child(fill)) == 0
    with unghost.open(filled) as memory:
        assert contents(memory) == {"a": "first", "b": "second", "acknowledged": 1, "afterwards": 2}
        assert problems(memory) == []


@posix_only
@pytest.mark.parametrize("side", ["data", "keys"])
def test_a_read_only_folder_is_a_clear_error(filled, side):
    import tempfile

    def as_ordinary_user():
        with tempfile.TemporaryDirectory() as folder:
            home = shutil.copytree(filled, f"{folder}/home")
            if os.geteuid() == 0:  # Permissions do not bind root.
                for parent, _, files in os.walk(folder):
                    for path in (parent, *(f"{parent}/{name}" for name in files)):
                        os.chown(path, 65534, 65534)
                os.setuid(65534)
            for name in (*os.listdir(f"{home}/{side}"), "."):
                os.chmod(f"{home}/{side}/{name}", 0o500)
            with pytest.raises(unghost.StorageError, match=r"writable|writing"):
                unghost.open(home).forget("a")

    assert exit_code(start_child(as_ordinary_user)) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
def test_doctor_finds_an_open_key_folder(filled):
    (filled / "keys").chmod(0o755)
    with unghost.open(filled) as memory:
        assert problems(memory) == ["key folder"]


def test_a_damaged_entry_does_not_stop_a_restore(filled):
    sql(filled, "UPDATE ledger SET body = x'00' WHERE position = 2")
    old = copy_of(filled / "data")
    with unghost.open(filled) as memory:
        memory.forget("a")
    put_back(old, filled / "data")
    with unghost.open(filled) as memory:
        assert contents(memory) == {"b": "second"}
