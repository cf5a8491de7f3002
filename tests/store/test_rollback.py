"""One side is swapped for another copy of itself, with the home closed and with it open."""

import io
import shutil

import pytest

import unghost

from support import DAY, codes, contents, copy_of, posix_only, problems, put_back
from support.reader import live_keys, recoverable
from support.sides import address, needs_folder, on_server


class BackendClient:
    def __init__(self, home, clock, reopen):
        self.data, self.keys, self.reopen = home / "data", home / "keys", reopen
        self.open = lambda: unghost.open(home, clock=clock)
        self.memory = self.open()

    def swap(self, copy, side):
        if self.reopen:
            self.memory.close()
        put_back(copy, side)
        if self.reopen:
            self.memory = self.open()
        return self.memory


@pytest.fixture(params=["closed", pytest.param("open", marks=posix_only)])
def site(request, home, clock):
    site = BackendClient(home, clock, reopen=request.param == "closed")
    site.memory.write("a", "secret", namespace="alice", subjects=["alice"])
    site.memory.write("b", "bystander", namespace="bob", subjects=["bob"])
    yield site
    site.memory.close()


def rolled_back(site):
    old = copy_of(site.data)
    site.memory.forget_subject("alice", block=True)
    return site.swap(old, site.data)


def test_restored_data_keeps_the_forget_and_the_rest_is_back(site):
    memory = rolled_back(site)
    assert memory.read("a", namespace="alice") is None
    assert contents(memory) == {"bob/b": "bystander"}
    assert problems(memory) == ["restore"]


def test_until_the_restore_is_finished_a_forget_is_an_open_case(site, clock):
    memory = rolled_back(site)
    memory.write("c", "brief", ttl="1d")
    first = memory.forget("b", namespace="bob", reference="DSR-7")
    assert (first.status, codes(first)) == ("unverified", ["restore-pending"])
    clock.advance(DAY)
    swept = memory.sweep()
    assert (swept.expired, swept.waiting, swept.receipts) == (0, 1, ())
    assert [case.receipt for case in memory.cases()] == [first]

    memory.write("b", "written again", namespace="bob")
    [second] = memory.finish_restore()
    assert (second.status, second.count, second.supersedes, second.reference) == ("erased", 1, first.id, "DSR-7")
    assert (memory.cases(), memory.sweep().expired, memory.finish_restore(), problems(memory)) == ([], 1, [], [])
    assert contents(memory) == {"bob/b": "written again"}


def test_asking_again_about_an_open_case_is_not_absent(site):
    memory = rolled_back(site)
    assert [memory.forget_subject("bob").status for _ in range(2)] == ["unverified", "unverified"]


def test_older_marks_are_refused(site):
    old = copy_of(site.data)
    site.memory.forget("x")
    mark = site.memory.mark()
    memory = site.swap(old, site.data)
    with pytest.raises(unghost.WriteRefused, match="restored"):
        memory.write("c", 1, since=mark)
    assert memory.write("c", 1, since=memory.mark()).version == 1


def test_blocks_and_tombstones_outlive_a_restore(site):
    memory = rolled_back(site)
    with pytest.raises(unghost.WriteRefused):
        memory.write("c", 1, subjects=["alice"])
    assert memory.import_file(io.BytesIO(b'{"key": "a", "value": 1, "namespace": "alice"}')).skipped == 1


def test_a_lifted_block_stays_lifted(site):
    site.memory.forget_subject("alice", block=True)
    old = copy_of(site.data)
    site.memory.unblock(subject="alice")
    assert site.swap(old, site.data).write("c", 1, subjects=["alice"]).version == 1


@pytest.mark.parametrize("rewritten", [False, True])
@pytest.mark.parametrize(
    "forget",
    [
        lambda memory: memory.forget("c", namespace="carol"),
        lambda memory: memory.forget_namespace("carol"),
        lambda memory: memory.forget_subject("carol"),
    ],
    ids=["key", "namespace", "subject"],
)
def test_a_forget_reaches_what_only_a_newer_backup_holds(site, forget, rewritten):
    old = copy_of(site.data)
    site.memory.write("c", "only in the newer copy", namespace="carol", subjects=["carol"])
    site.memory.write("d", "so is this")
    newer = copy_of(site.data)
    memory = site.swap(old, site.data)
    if rewritten:
        memory.write("c", "on the other branch", namespace="carol", subjects=["carol"])
    assert forget(memory).status == "erased"
    assert recoverable(newer, site.keys) == ["bystander", "secret", "so is this"]
    assert contents(site.swap(newer, site.data)) == {"alice/a": "secret", "bob/b": "bystander", "d": "so is this"}


def test_no_key_is_destroyed_or_reissued_because_the_data_does_not_know_it(site):
    old = copy_of(site.data)
    site.memory.write("c", "newer", subjects=["carol"])
    site.memory.forget("x")
    newer = copy_of(site.data)
    memory = site.swap(old, site.data)
    memory.finish_restore(), memory.sweep(), memory.doctor()
    memory.write_many([(str(n), n) for n in range(100)], subjects=["dave"])
    memory.forget_subject("dave")
    assert site.swap(newer, site.data).read("c") == "newer"


@pytest.mark.parametrize("known_before", [False, True])
def test_a_subject_that_joined_in_a_lost_version_still_takes_the_record(site, known_before):
    if known_before:
        site.memory.write("gone", 0, subjects=["carol"]), site.memory.forget("gone")
    site.memory.write("c", "first")
    old = copy_of(site.data)
    site.memory.write("c", "second", subjects=["carol"])
    receipt = site.swap(old, site.data).forget_subject("carol")
    assert (receipt.status, receipt.count, site.memory.read("c")) == ("erased", 1, None)
    assert recoverable(old, site.keys) == ["bystander", "secret"]


def test_a_returning_record_of_a_forgotten_subject_loses_its_own_key_too(site):
    old = copy_of(site.data)
    site.memory.write("c", "newer", subjects=["carol"])
    newer = copy_of(site.data)
    site.swap(old, site.data).forget_subject("carol")
    before = len(live_keys(site.keys))
    assert site.swap(newer, site.data).read("c") is None
    assert len(live_keys(site.keys)) == before - 1


def test_a_restore_and_later_an_older_keyring(site):
    data, keys = copy_of(site.data), copy_of(site.keys)
    rolled_back(site).finish_restore()
    assert contents(site.swap(keys, site.keys)) == {"bob/b": "bystander"}
    assert recoverable(data, site.keys) == ["bystander"]


def test_an_older_keyring_and_later_data_of_the_same_age(site):
    data, keys = copy_of(site.data), copy_of(site.keys)
    site.memory.write("c", "newer")
    newer = copy_of(site.data)
    assert site.swap(keys, site.keys).read("c") == "newer"
    if on_server("keys") and (on_server("data") or address(site.data.parent)[1].startswith("s3:")):
        site.memory.doctor()  # There a write moves no stamp, so nothing shows that its label has gone.
    assert site.swap(data, site.data).forget("c").status == "erased"
    assert recoverable(newer, site.keys) == ["bystander", "secret"]


def test_an_older_keyring_has_its_keys_destroyed_again(site):
    data, keys = copy_of(site.data), copy_of(site.keys)
    site.memory.forget_subject("alice", block=True)
    site.memory.write("c", "later", subjects=["carol"])
    memory = site.swap(keys, site.keys)
    assert contents(memory) == {"bob/b": "bystander", "c": "later"}
    assert recoverable(data, site.keys) == ["bystander"]
    assert any("older copy" in finding.detail for finding in memory.doctor())
    # The labels that the older keyring lacked are back, so this survives a restore as well.
    memory = site.swap(data, site.data)
    assert memory.forget_subject("carol").status == "unverified"
    with pytest.raises(unghost.WriteRefused):
        memory.write("c", 1, subjects=["alice"])


def test_an_older_keyring_that_lacks_keys_is_an_error_after_the_destruction(site):
    data, keys = copy_of(site.data), copy_of(site.keys)
    site.memory.forget_subject("alice")
    site.memory.write_many((str(n), n) for n in range(300))
    current = copy_of(site.keys)
    with pytest.raises(unghost.KeyringError, match="older than the data"):
        site.swap(keys, site.keys).read("299")
    assert recoverable(data, site.keys) == ["bystander"]
    assert site.swap(current, site.keys).read("299") == 299


def test_a_block_is_put_into_a_keyring_from_before_its_slot(site):
    keys = copy_of(site.keys)
    with site.open() as other:
        other.forget_subject("alice", block=True)
    with pytest.raises(unghost.WriteRefused):
        site.swap(keys, site.keys).write("c", 1, subjects=["alice"])


def test_a_slot_that_holds_another_key_is_neither_a_forget_nor_a_target(site):
    data, keys = copy_of(site.data), copy_of(site.keys)
    with site.open() as other:
        other.write_many((str(n), n) for n in range(300))  # Past the keys that Vault has made ahead.
        other.write("lost", "its key is in the lost keyring")
    newer = copy_of(site.data)
    site.swap(data, site.data)
    site.swap(keys, site.keys)
    with site.open() as other:
        other.write_many((str(n), n) for n in range(300))
        other.write("heir", "has the same slot")
    heir = copy_of(site.data)
    memory = site.swap(newer, site.data)
    with pytest.raises(unghost.DamagedRecord, match="not in this keyring"):
        memory.read("lost")
    assert memory.forget("lost").status == "unverified"
    assert "has the same slot" in recoverable(heir, site.keys, try_every_key=False)


@needs_folder("keys", "a file that keeps its inode")
def test_a_keyring_overwritten_in_place_is_noticed(site):
    data, keys = copy_of(site.data), copy_of(site.keys)
    site.memory.forget_subject("alice")
    site.memory.records()
    shutil.copyfile(keys / "keyring", site.keys / "keyring")
    assert contents(site.memory) == {"bob/b": "bystander"}
    assert recoverable(data, site.keys) == ["bystander"]
