"""Missing, foreign and damaged files, secrets and rows: an error or the right value, and never a miss."""

import os
import shutil
import sqlite3
import sys
from contextlib import suppress

import pytest

import unghost
from unghost.keyring import slots

from support import (
    contents,
    copy_of,
    damage_slot,
    exit_code,
    flip,
    lose,
    overwrite,
    posix_only,
    problems,
    put_back,
    put_slot,
    slot_of,
    sql,
    start_child,
)
from support.reader import recoverable, slot_offset
from support.sides import await_trust, files, needs_folder, needs_server, on_server, remote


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


def secrets(home):
    return remote(home / "keys")


def foreign_secret(home, name):
    with unghost.open(home.parent / "other") as other:
        other.write("k", 1)
    secrets(home).write(name, secrets(home.parent / "other").read(name))


VAULT_FAULTS = {
    "no path": lambda home: secrets(home).remove(),
    "no head": lambda home: secrets(home).remove("head"),
    "deleted head": lambda home: secrets(home).delete("head"),
    "damaged head": lambda home: secrets(home).change("head", root_key="AAAA"),
    "foreign head": lambda home: foreign_secret(home, "head"),
    "head of a newer format": lambda home: secrets(home).change("head", format=2),
    "no signing secret": lambda home: secrets(home).remove("signing"),
    "damaged signing secret": lambda home: secrets(home).change("signing", private="AAAA"),
    "foreign signing secret": lambda home: foreign_secret(home, "signing"),
}
PAGE_FAULTS = {
    "no page": lambda home: secrets(home).remove("pages/0"),
    "deleted page": lambda home: secrets(home).delete("pages/0"),
    "short page": lambda home: secrets(home).change("pages/0", slots="AAAA"),
    "foreign page": lambda home: foreign_secret(home, "pages/0"),
}
FAULTS = KEYRING_FAULTS | VAULT_FAULTS
OF_FILES = needs_folder("keys", "a fault of the key folder's files")
OF_SECRETS = needs_server("keys", "a fault of Vault's secrets")
OF_SQLITE = needs_folder("data", "a fault of SQLite's file")
OF_POSTGRES = needs_server("data", "a fault of PostgreSQL's tables")


def faults(*names):
    return [pytest.param(name, marks=OF_FILES if name in KEYRING_FAULTS else OF_SECRETS) for name in names]


@pytest.mark.parametrize("fault", faults(*FAULTS))
def test_a_bad_keyring_is_an_error_and_is_never_replaced(filled, fault):
    good = copy_of(filled / "keys")
    FAULTS[fault](filled)
    before = files(filled / "keys")
    with pytest.raises(unghost.KeyringError):
        unghost.open(filled)
    assert files(filled / "keys") == before
    put_back(good, filled / "keys")
    with unghost.open(filled) as memory:
        assert contents(memory) == {"a": "first", "b": "second"}


@posix_only
@pytest.mark.parametrize(
    "fault",
    faults("no folder", "empty", "zeroed head", "foreign", "no path", "deleted head", "damaged head", "foreign head"),
)
def test_a_keyring_that_goes_bad_under_an_open_memory(filled, fault):
    with unghost.open(filled) as memory:
        FAULTS[fault](filled)
        await_trust()
        for call in (memory.read, memory.forget, lambda key: memory.write(key, 1)):
            with pytest.raises(unghost.KeyringError):
                call("a")


@OF_SECRETS
@pytest.mark.parametrize("fault", PAGE_FAULTS)
def test_a_bad_page_is_an_error_and_no_forget(filled, fault):
    good, old = copy_of(filled / "keys"), copy_of(filled / "data")
    PAGE_FAULTS[fault](filled)
    before = {name: content for name, content in files(filled / "keys").items() if name.startswith("pages")}
    for call in (lambda memory: memory.read("b"), lambda memory: memory.records(), lambda memory: memory.search("b")):
        with pytest.raises(unghost.KeyringError), unghost.open(filled) as memory:
            call(memory)
    with suppress(unghost.KeyringError), unghost.open(filled) as memory:
        assert not memory.forget("a").complete
    assert {name: content for name, content in files(filled / "keys").items() if name.startswith("pages")} == before
    put_back(good, filled / "keys")
    with unghost.open(filled) as memory:
        assert (memory.forget("a").status, contents(memory)) == ("erased", {"b": "second"})
    assert recoverable(old, filled / "keys") == ["second"]


@OF_SECRETS
@pytest.mark.parametrize("deleted", [False, True])
def test_a_key_in_an_older_version_of_its_page_survives_until_the_doctor_comes(home, deleted):
    with unghost.open(home) as memory:
        memory.write("k", "secret")
        old, slot = copy_of(home / "data"), slot_of(home, 0)
        memory.forget("k")
        page = secrets(home).read("pages/0")
        put_slot(home, 0, slot)
        if deleted:
            secrets(home).delete("pages/0")
        secrets(home).write("pages/0", page)
        assert recoverable(old, home / "keys") == ["secret"]
        memory.doctor()
    assert recoverable(old, home / "keys") == []


@OF_FILES
@pytest.mark.parametrize("offset", [40, 4096 + 20])
def test_the_header_survives_the_loss_of_one_copy(filled, offset):
    flip(filled / "keys/keyring", offset)
    with unghost.open(filled) as memory:
        assert memory.read("a") == "first"


@pytest.mark.parametrize(
    "damage",
    [
        lambda home: damage_slot(home, 0),
        lambda home: put_slot(home, 0, bytes(64)),
        lambda home: put_slot(home, 0, b"\3" + slot_of(home, 0)[1:]),
        lambda home: put_slot(home, 0, slot_of(home, 2)),
    ],
    ids=["a bit", "zeroes", "the state", "a misplaced marker"],
)
def test_one_damaged_slot_fails_its_own_record(filled, damage):
    old = copy_of(filled / "data")
    damage(filled)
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


@OF_FILES
def test_a_slot_that_was_caught_mid_write_is_read_again(filled, monkeypatch):
    with unghost.open(filled) as memory:
        real, torn = unghost.disk.File.read, [b"\1" * 64]
        monkeypatch.setattr(
            unghost.disk.File, "read", lambda f, n, at: torn.pop() if torn and n == 64 else real(f, n, at)
        )
        assert (memory.read("a"), torn) == ("first", [])


@pytest.mark.parametrize(
    "change",
    [
        "sealed = (SELECT sealed FROM records WHERE slot = 1)",
        "version = 2",
        "expires_at = 9e9",
        "sealed = substr(sealed, 1, 1)",
    ],
)
def test_a_changed_row_does_not_open(filled, change):
    sql(filled, f"UPDATE records SET {change} WHERE slot = 0")
    with unghost.open(filled) as memory, pytest.raises(unghost.DamagedRecord):
        memory.read("a")


@pytest.mark.parametrize(
    "damage",
    [
        lambda home: lose(home / "data"),
        pytest.param(lambda home: os.truncate(home / "data/memory.db", 0), marks=OF_SQLITE),
        pytest.param(lambda home: overwrite(home / "data/memory.db", 0, b"junk" * 1024), marks=OF_SQLITE),
        pytest.param(lambda home: sql(home, "PRAGMA user_version = 99"), marks=OF_SQLITE),
        pytest.param(lambda home: sql(home, "INSERT INTO unghost_format VALUES (99)"), marks=OF_POSTGRES),
        pytest.param(lambda home: sql(home, "DROP TABLE records"), marks=OF_POSTGRES),
        pytest.param(lambda home: sql(home, "DROP TABLE unghost_format"), marks=OF_POSTGRES),
        pytest.param(lambda home: sql(home, "DELETE FROM state"), marks=OF_POSTGRES),
        lambda home: sql(home, "DELETE FROM ledger"),
    ],
)
def test_lost_data_is_an_error_and_costs_no_key(filled, damage):
    old = copy_of(filled / "data")
    damage(filled)
    with pytest.raises(unghost.StorageError):
        unghost.open(filled)
    assert recoverable(old, filled / "keys") == ["first", "second"]


def replace_in(home, table, column, old, new):
    position, content = next(row for row in sql(home, f"SELECT position, {column} FROM {table}") if old in row[1])
    sql(home, f"UPDATE {table} SET {column} = ? WHERE position = ?", content.replace(old, new), position)


@pytest.mark.parametrize(
    ("change", "found"),
    [
        (lambda home: replace_in(home, "ledger", "body", b"forget-key", b"expire"), ["ledger"]),
        (lambda home: sql(home, "DELETE FROM ledger WHERE position = 1"), ["ledger"]),
        (lambda home: sql(home, "DELETE FROM receipts"), ["receipts"]),
        (lambda home: replace_in(home, "receipts", "envelope", b"erased", b"hidden"), ["receipts"]),
    ],
)
def test_doctor_finds_a_changed_ledger(filled, change, found):
    change(filled)
    with unghost.open(filled) as memory:
        assert problems(memory) == found


def test_doctor_finds_a_damaged_index(filled):
    if on_server("data"):
        sql(filled, "UPDATE pg_index SET indisvalid = false WHERE indexrelid = 'records_by_tag'::regclass")
    else:
        [(page,)] = sql(filled, "SELECT rootpage FROM sqlite_master WHERE name = 'records_by_tag'")
        flip(filled / "data/memory.db", page * 4096 - 3)
    with unghost.open(filled) as memory:
        assert "database" in problems(memory)


def test_doctor_replays_the_whole_ledger(home):
    with unghost.open(home) as memory:
        memory.write("k", "secret")
        old, slot = copy_of(home / "data"), slot_of(home, 0)
        memory.forget("k")
        put_slot(home, 0, slot)
        assert recoverable(old, home / "keys") == ["secret"]
        memory.doctor()
    assert recoverable(old, home / "keys") == []


@posix_only
@OF_FILES
@OF_SQLITE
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
@OF_FILES
@OF_SQLITE
def test_a_read_only_folder_is_a_clear_error(filled, side):
    import tempfile

    def as_ordinary_user():
        with tempfile.TemporaryDirectory() as folder:
            home = shutil.copytree(filled, f"{folder}/home")
            if os.geteuid() == 0:  # Permissions do not bind root.
                for parent, _, names in os.walk(folder):
                    for path in (parent, *(f"{parent}/{name}" for name in names)):
                        os.chown(path, 65534, 65534)
                os.setuid(65534)
            for name in (*os.listdir(f"{home}/{side}"), "."):
                os.chmod(f"{home}/{side}/{name}", 0o500)
            with pytest.raises(unghost.StorageError, match=r"writable|writing"):
                unghost.open(home).forget("a")

    assert exit_code(start_child(as_ordinary_user)) == 0


@pytest.mark.skipif(sys.platform == "win32", reason="POSIX permissions")
@OF_FILES
def test_doctor_finds_an_open_key_folder(filled):
    (filled / "keys").chmod(0o755)
    with unghost.open(filled) as memory:
        assert problems(memory) == ["key folder"]


def test_a_damaged_entry_does_not_stop_a_restore(filled):
    sql(filled, "UPDATE ledger SET body = ? WHERE position = 2", b"\0")
    old = copy_of(filled / "data")
    with unghost.open(filled) as memory:
        memory.forget("a")
    put_back(old, filled / "data")
    with unghost.open(filled) as memory:
        assert contents(memory) == {"b": "second"}


@OF_SQLITE
def test_a_limit_of_sqlites_is_not_taken_for_damage(memory):
    """A restore would drop the rows of a damaged database."""
    memory._home.read(lambda sides: sides.engine._db.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 1000))
    with pytest.raises(unghost.StorageError, match="more than SQLite takes") as raised:
        memory.write("k", "x" * 2000)
    assert type(raised.value) is unghost.StorageError
