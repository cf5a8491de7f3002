"""A forget of mentions costs a bystander neither a word nor a backup, and no earlier version escapes through that."""

import pytest
from msgspec.structs import replace

import unghost
from unghost import admin
from unghost.store import write

from support import contents, copy_of, lose, put_back
from support.reader import recoverable

UUID = "779c3c12-f7ae-4242-9b1d-0a0a0a0a0a0a"


def cautions(receipt):
    return [caution.code for caution in receipt.cautions]


def test_a_record_that_never_had_the_text_is_still_in_the_backup(home, tmp_path):
    with unghost.open(home) as memory:
        memory.write("tz", "Europe/Oslo", namespace="users/bob")
        memory.write("tz", "Europe/Paris", namespace="users/bob")
        saved = admin.backup(home, tmp_path / "backup.db")
        receipt = memory.forget_mentions("Zelda Nobody", everywhere=True)
    assert (receipt.status, cautions(receipt)) == ("absent", [])
    lose(home / "data")
    admin.restore(home, saved.file)
    with unghost.open(home) as memory:
        assert contents(memory) == {"users/bob/tz": "Europe/Paris"}


def test_only_the_record_that_once_had_it_gets_a_new_key(memory, home):
    memory.write_many([("had", "ring +1 (303) 555-0142"), ("other", "ring +1 (303) 555-0199")])
    copy = copy_of(home / "data")
    for turn in range(3):
        memory.write_many([("had", f"turn {turn}"), ("other", f"turn {turn}")])
        memory.renew("had", "1d")
    receipt = memory.forget_mentions("3035550142", everywhere=True)
    assert "backups-outdated" in cautions(receipt)
    assert recoverable(copy, home / "keys") == ["ring +1 (303) 555-0199"]


def test_a_record_keeps_its_key_if_no_version_had_the_field(memory, home):
    memory.write_many([("had", {"home": {"Téléphone": "1"}}), ("other", {"city": "Lyon"})])
    copy = copy_of(home / "data")
    memory.write_many([("had", {"city": "Oslo"}), ("other", {"city": "Oslo"})])
    for key in ("had", "other"):
        memory.redact(key, ["home.Téléphone"])
    assert recoverable(copy, home / "keys") == [{"city": "Lyon"}]


def test_an_update_by_a_release_without_the_filter_leaves_every_text_possible(memory, home, monkeypatch):
    memory.write("k", "first")
    memory.write("k", "Odile")
    copy, real = copy_of(home / "data"), write._payload
    with monkeypatch.context() as released:
        released.setattr(write, "_payload", lambda *given: replace(real(*given), earlier=None))
        memory.write("k", "third")
    memory.write("k", "fourth")
    memory.forget_mentions("Odile", everywhere=True)
    assert recoverable(copy, home / "keys") == []


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_version_that_a_restore_undid_is_not_in_the_filter_and_goes_all_the_same(memory, home, tmp_path, by_hand):
    memory.write("k", "first")
    memory.write("k", "second")
    saved, older = admin.backup(home, tmp_path / "backup.db"), copy_of(home / "data")
    memory.write("k", "Odile")
    memory.forget("moves the ledger")
    newer = copy_of(home / "data")
    if by_hand:
        put_back(older, home / "data")
        memory.finish_restore()
    else:
        admin.restore(home, saved.file)
    memory.write("k", "fourth")
    memory.forget_mentions("Odile", everywhere=True)
    assert (recoverable(newer, home / "keys"), memory.read("k")) == ([], "fourth")


def test_a_text_that_was_once_written_over_a_threads_pointer_goes(memory, home):
    where = {"key": f"latest/{'0' * 32}", "namespace": "langgraph/one"}
    memory.write(value="Odile", **where)
    copy = copy_of(home / "data")
    memory.write(value=UUID, **where)
    memory.forget_mentions("Odile", everywhere=True)
    assert recoverable(copy, home / "keys") == []


@pytest.mark.parametrize(
    ("text", "look_alike"),
    [
        ("ann@example.com", "mary.ann@example.com"),
        ("1/12/1990", "11/2/1990"),
        ("+44 20 7946 0958", "+1 207-946-0958"),
        ("192.168.1.11", "192.168.11.1"),
        ("Alice Smith", {"first": "Alice", "last": "Smith"}),
    ],
)
def test_a_look_alike_stays_as_a_near_miss(memory, text, look_alike):
    _, bystander = memory.write_many([("mine", f"see {text}."), ("theirs", look_alike)])
    receipt = memory.forget_mentions(text, everywhere=True)
    assert contents(memory) == {"mine": "see [redacted].", "theirs": look_alike}
    assert receipt.near_misses == (bystander,)
    assert cautions(receipt) == ["near-misses"]


def test_an_id_mentions_nobody(memory):
    memory.write(UUID, {"parent": UUID}, namespace=("users", UUID), subjects=[UUID])
    memory.write("card", "ends in 4242")
    receipt = memory.forget_mentions("4242", everywhere=True)
    assert (receipt.status, cautions(receipt)) == ("erased", [])
    assert contents(memory) == {"card": "ends in [redacted]", f"users/{UUID}/{UUID}": {"parent": UUID}}
