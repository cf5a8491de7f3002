"""Two key folders: either one is enough to read, and a forget is complete only on both."""

import errno
import itertools
import os
import shutil
from contextlib import closing

import pytest

import unghost
from unghost import disk
from unghost.keyring import merge as merging
from unghost.keyring.file import FileKeyring
from unghost.keyring.protocol import Destruction
from unghost.keyring.slots import Cause, KeyRef
from unghost.store.key_admin import mirrors

from support import codes, contents, copy_of, exit_code, flip, overwrite, posix_only, problems, put_back, start_child
from support.crashes import killed_at
from support.faults import watched
from support.reader import live_keys, recoverable, slot_offset
from support.sides import address, needs_folder

pytestmark = [posix_only, needs_folder("keys", "only a key folder has mirrors")]

OF_DATA_FOLDER = needs_folder("data", "the data goes with the home's folder")
BOTH = {"a": "secret", "b": "bystander"}


class BackendClient:
    def __init__(self, home):
        self.home, self.data, self.keys = home, home / "data", home / "keys"
        self.disk = home.parent / "disk"
        self.mirror = self.disk / "mirror"
        self.memory = unghost.open(home)
        self.memory.write_many(BOTH.items())
        self.backup = copy_of(self.data)
        self.unmirrored = copy_of(self.keys)

    def open(self, keys):
        return unghost.open(address(self.home)[0], keys=keys)

    def add(self, folder=None):
        with unghost.open(self.home) as other:
            return mirrors.add(other._home, folder or self.mirror)

    def unmount(self):
        self.disk.rename(self.disk.with_name("unplugged"))
        self.mirror.mkdir(parents=True)

    def mount(self):
        shutil.rmtree(self.disk)
        self.disk.with_name("unplugged").rename(self.disk)

    def states(self):
        with self.memory._home.exclusive() as sides:
            return [(each.number, each.state) for each in mirrors.folders(sides)]


@pytest.fixture
def plain(home):
    site = BackendClient(home)
    yield site
    site.memory.close()


@pytest.fixture
def site(plain):
    """Its memory was open before the mirror was added."""
    plain.add()
    return plain


def is_retained(receipt):
    return (receipt.status, codes(receipt)) == ("ghost", ["backup-retained"])


def test_losing_the_key_disk_loses_nothing(site):
    site.memory.write_many((str(n), n) for n in range(200))
    site.memory.write("c", "carol's", namespace="users/carol", subjects=["carol"])
    erased = site.memory.forget_subject("dave", block=True)
    site.memory.hold(subject="carol")
    before = contents(site.memory)
    shutil.rmtree(site.keys)
    with site.open(site.mirror) as memory:
        assert (contents(memory), memory.receipts()) == (before, [erased])
        assert memory.forget_subject("carol").status == "held"
        with pytest.raises(unghost.WriteRefused):
            memory.write("d", 1, subjects=["dave"])


def test_a_forget_reaches_the_mirror(site):
    receipt = site.memory.forget("a")
    assert receipt.status == "erased"
    assert "1 of 1 agree" in [check.result for check in receipt.checked]
    assert recoverable(site.backup, site.mirror) == ["bystander"]


def test_a_receipt_does_not_say_that_mirrors_agree_if_they_were_not_compared(site, monkeypatch):
    def unreadable(keyring, refs):
        raise OSError(errno.EIO, "Input/output error")

    monkeypatch.setattr(FileKeyring, "read_back", unreadable)
    receipt = site.memory.forget("a")
    results = {check.copy: check.result for check in receipt.checked}
    assert codes(receipt) == ["no-attestation", "weak-status"]
    assert results["key mirrors"] == "failed; they could not be compared"


@pytest.mark.parametrize("fault", ["unplugged", "unreadable"])
def test_a_mirror_that_goes_before_it_is_read_back_is_away(site, monkeypatch, fault):
    real = FileKeyring.read_back

    def read_back(keyring, refs):
        if keyring.folder != site.mirror:
            return real(keyring, refs)
        if fault == "unreadable":
            raise OSError(errno.EIO, "Input/output error")
        found = real(keyring, refs)
        site.unmount()
        return found

    monkeypatch.setattr(FileKeyring, "read_back", read_back)
    receipt = site.memory.forget("a")
    assert is_retained(receipt)
    assert "key mirror 1 is away" in [check.result for check in receipt.checked]


def test_the_lock_is_not_had_while_another_holds_a_mirrors(site):
    site.memory.forget("a")
    lock = site.memory._home.read(lambda sides: sides.keyring.lock)
    with closing(FileKeyring(site.mirror)) as mirror, closing(FileKeyring(site.keys)) as main:
        mirror.lock.acquire(wait=True)
        assert (lock.acquire(wait=False), main.lock.acquire(wait=False)) == (False, True)


def test_a_hold_is_marked_on_the_mirror_and_its_release_destroys_there(site):
    hold = site.memory.hold(key="a")
    site.memory.forget("a")
    assert (site.mirror / "keyring").read_bytes()[slot_offset(0)] == 2
    assert [receipt.status for receipt in site.memory.release(hold)] == ["erased"]
    assert (site.mirror / "keyring").read_bytes()[slot_offset(0)] == 3


def test_what_is_synced_on_which_copy(site, monkeypatch):
    site.memory.read("a")
    mirror, synced, real = disk.file_id(str(site.mirror / "keyring")), [], disk.File.sync
    monkeypatch.setattr(disk.File, "sync", lambda file: (synced.append(file.id() == mirror), real(file)))

    def on_mirror(call, *arguments, **options):
        synced.clear()
        call(*arguments, **options)
        return list(synced)

    site.memory.write("warm", 1)
    assert on_mirror(site.memory.write, "c", 1) == []
    assert on_mirror(site.memory.write, "d", 1, subjects=["new"]) == [False, True]
    assert on_mirror(site.memory.forget, "c") == [False, True]
    assert on_mirror(site.memory.write_many, [(str(n), n) for n in range(40)]) == [False, False, True, True]


def test_labels_that_the_mirror_never_synced_are_put_back(site):
    site.memory.write("c", "newer")
    newer = copy_of(site.data)
    overwrite(site.mirror / "keyring", slot_offset(2) + 40, bytes(24))
    shutil.rmtree(site.keys)
    site.open(site.mirror).close()
    put_back(site.backup, site.data)
    with site.open(site.mirror) as memory:
        memory.forget("c")
    assert recoverable(newer, site.mirror) == ["bystander", "secret"]


def test_an_empty_mount_point_keeps_the_case_open_until_the_disk_is_back(site):
    site.unmount()
    site.memory.write_many((str(n), n) for n in range(100))
    receipt = site.memory.forget("a")
    assert is_retained(receipt)
    assert "key mirror 1 is away" in receipt.signals[0].reason
    assert str(site.disk) not in receipt.to_json()
    assert (site.memory.read("99"), problems(site.memory)) == (99, ["key mirrors", "cases"])
    with pytest.raises(unghost.InvalidInput, match="Mount its disk"):
        site.add()
    assert (site.memory.sweep().receipts, os.listdir(site.mirror)) == ((), [])
    site.mount()
    assert [(each.status, each.supersedes) for each in site.memory.sweep().receipts] == [("erased", receipt.id)]
    assert live_keys(site.mirror) == live_keys(site.keys)
    assert (recoverable(site.backup, site.mirror), problems(site.memory)) == (["bystander"], [])


def test_a_mirror_that_fails_stops_nothing(site, monkeypatch):
    mirror, real = disk.file_id(str(site.mirror / "keyring")), disk.File.sync

    def sync(file):
        if file.id() == mirror:
            raise OSError(5, "Input/output error")
        real(file)

    site.memory.write("warm", 1)
    with monkeypatch.context() as patch:
        patch.setattr(disk.File, "sync", sync)
        assert is_retained(site.memory.forget("a"))
        site.memory.write_many((str(n), n) for n in range(100))
        assert len(site.memory.sweep().cases) == 1
    assert site.memory.sweep().cases == ()
    assert live_keys(site.mirror) == live_keys(site.keys)


def test_a_mirror_that_cannot_be_overwritten_is_never_called_destroyed(site, monkeypatch):
    mirror, real = disk.file_id(str(site.mirror / "keyring")), disk.File.write
    monkeypatch.setattr(disk.File, "write", lambda file, *what: file.id() == mirror or real(file, *what))
    with pytest.raises(unghost.StorageError, match="Cannot destroy"):
        mirrors.drop(site.memory._home, "1", gone=False)
    assert mirrors.drop(site.memory._home, "1", gone=True)[0].state == "abandoned"


def test_a_mirror_that_drops_writes_is_not_believed(site, monkeypatch):
    mirror, real = disk.file_id(str(site.mirror / "keyring")), disk.File.write
    site.memory.write("warm", 1)
    monkeypatch.setattr(disk.File, "write", lambda file, *what: file.id() == mirror or real(file, *what))
    assert "key mirror 1 still holds a key" in site.memory.forget("a").signals[0].reason


def test_a_foreign_keyring_at_the_mirrors_path_is_left_alone(site, tmp_path):
    unghost.open(tmp_path / "other").close()
    (site.mirror / "keyring").unlink()
    foreign = shutil.copyfile(tmp_path / "other/keys/keyring", site.mirror / "keyring").read_bytes()
    receipt = site.memory.forget("a")
    assert is_retained(receipt)
    assert "another home's keyring" in receipt.signals[0].reason
    assert mirrors.drop(site.memory._home, "1", gone=True)[0].state == "abandoned"
    assert (site.mirror / "keyring").read_bytes() == foreign


def test_a_link_to_the_keyring_is_no_mirror(site):
    (site.mirror / "keyring").unlink()
    (site.mirror / "keyring").symlink_to(site.keys / "keyring")
    assert is_retained(site.memory.forget("a"))
    mirrors.drop(site.memory._home, "1", gone=True)
    assert site.memory.read("b") == "bystander"


def test_a_mirror_that_is_opened_as_the_keyring_knows_of_the_other(site):
    with site.open(site.mirror) as memory:
        assert memory.forget("a").status == "erased"
        assert (recoverable(site.backup, site.keys), site.memory.read("a")) == (["bystander"], None)
        aside = site.keys.rename(site.home / "aside")
        assert is_retained(memory.forget("b"))
        memory.write_many((str(n), n) for n in range(100))
    aside.rename(site.keys)
    site.memory.sweep()
    assert (site.memory.read("99"), recoverable(site.backup, site.keys)) == (99, [])


def test_processes_that_open_different_copies_take_turns(site):
    def work(keys, name):
        with site.open(keys) as memory:
            for n in range(15):
                memory.write_many([(f"{name}{n}", n), (f"{name}-gone", n)])
                assert memory.forget(f"{name}-gone").status == "erased"

    children = [start_child(lambda k=keys: work(k, k.name)) for keys in (site.keys, site.mirror)]
    assert list(map(exit_code, children)) == [0, 0]
    assert (len(contents(site.memory)), problems(site.memory)) == (32, [])
    assert live_keys(site.mirror) == live_keys(site.keys)


@pytest.mark.parametrize("how", ["replaced", "overwritten"])
def test_a_key_folder_from_before_the_mirror_still_asks_for_it(site, how):
    if how == "replaced":
        put_back(site.unmirrored, site.keys)
    else:
        shutil.copyfile(site.unmirrored / "keyring", site.keys / "keyring")
        for name in ("mirrors.json", "mirror-id"):
            (site.keys / name).unlink()
    assert is_retained(site.memory.forget("a"))
    assert [receipt.status for receipt in site.add()[1]] == ["erased"]
    assert recoverable(site.backup, site.mirror) == ["bystander"]
    assert site.states() == [(0, "open"), (1, "present")]


@pytest.mark.parametrize("damage", [os.unlink, lambda path: os.truncate(path, 30)], ids=["lost", "cut"])
def test_losing_the_list_hides_no_mirror_even_with_older_data(site, damage):
    site.memory.close()
    damage(site.keys / "mirrors.json")
    put_back(site.backup, site.data)
    with unghost.open(site.home) as memory:
        memory.finish_restore()
        assert is_retained(memory.forget("a"))
        assert [receipt.status for receipt in site.add()[1]] == ["erased"]


def test_an_older_keyring_catches_up_from_its_mirror(site):
    old = copy_of(site.keys)
    site.memory.forget("a")
    site.memory.write_many((str(n), n) for n in range(100))
    put_back(old, site.keys)
    assert (site.memory.read("99"), problems(site.memory)) == (99, [])
    assert recoverable(site.backup, site.keys) == ["bystander"]


def test_a_mirror_copied_into_the_key_folders_place_is_not_taken_for_that_mirror(site):
    put_back(site.mirror, site.keys)
    assert is_retained(site.memory.forget("a"))
    site.add()
    assert recoverable(site.backup, site.mirror) == ["bystander"]
    assert site.states() == [(2, "open"), (0, "away"), (1, "present")]


@OF_DATA_FOLDER
def test_a_copy_of_the_whole_home_cannot_touch_the_original(site, tmp_path):
    with unghost.open(shutil.copytree(site.home, tmp_path / "scratch")) as scratch:
        assert is_retained(scratch.forget("b"))
        for number in "01":
            mirrors.drop(scratch._home, number, gone=True)
    assert recoverable(site.backup, site.mirror) == recoverable(site.backup, site.keys) == ["bystander", "secret"]


@OF_DATA_FOLDER
def test_a_home_that_was_renamed_keeps_its_mirror(site):
    site.memory.close()
    with unghost.open(site.home.rename(site.home.with_name("renamed"))) as memory:
        assert memory.forget("a").status == "erased"
    assert recoverable(site.backup, site.mirror) == ["bystander"]


def test_copies_that_were_used_apart_do_not_overwrite_each_others_keys(site):
    early, keys = copy_of(site.data), copy_of(site.keys)
    site.memory.write_many((str(n), n) for n in range(100))
    late = copy_of(site.data)
    site.unmount()
    put_back(early, site.data)
    put_back(keys, site.keys)
    site.memory.write_many((str(n), "other") for n in range(100))
    site.mount()
    assert "used apart" in site.memory.forget("a").signals[0].reason
    assert site.memory.read("99") == "other"
    assert 99 in recoverable(late, site.mirror, try_every_key=False)
    with pytest.raises(unghost.InvalidInput, match="--gone"):
        mirrors.drop(site.memory._home, "1", gone=False)


@pytest.mark.parametrize("side", ["keys", "mirror"])
def test_a_damaged_slot_is_healed_from_the_other_copy(site, side):
    site.memory.write("warm", 1)
    whole = live_keys(site.keys)
    flip(getattr(site, side) / "keyring", slot_offset(0) + 10)
    assert (site.memory.read("a"), problems(site.memory)) == ("secret", [])
    assert live_keys(site.keys) == live_keys(site.mirror) == whole


def test_damage_is_not_healed_from_a_mirror_that_missed_a_forget(site):
    site.unmount()
    site.memory.forget("a")
    flip(site.keys / "keyring", slot_offset(0) + 10)
    site.mount()
    site.memory.write("c", 1)
    assert recoverable(site.backup, site.keys) == ["bystander"]
    assert (site.memory.sweep().cases, recoverable(site.backup, site.mirror)) == ((), ["bystander"])


def test_nor_is_it_read_from_one_that_has_not_caught_up_yet(site):
    site.memory.write("warm", 1)
    keyring = site.memory._home.read(lambda sides: sides.keyring)
    with closing(FileKeyring(site.keys)) as main:  # As a process does that cannot reach the mirror.
        main.destroy([Destruction(KeyRef(0, main.slot(0).id), Cause.FORGOTTEN, 9)], (9, b"h" * 32))
    flip(site.keys / "keyring", slot_offset(0) + 10)
    assert (keyring.mirrors(), keyring.key(0)) == (1, None)


def test_a_mirror_that_cannot_catch_up_is_not_counted(site, monkeypatch):
    def merge(main, mirror):
        raise OSError(errno.EIO, "Input/output error")

    site.unmount()
    site.memory.forget("a")
    site.mount()
    monkeypatch.setattr(merging, "merge", merge)
    receipt = site.memory.forget("b")
    assert is_retained(receipt)
    assert "key mirror 1 cannot be written" in receipt.signals[0].reason


def test_a_mirror_that_is_unplugged_while_open_is_not_written_to(site):
    site.memory.write("warm", 1)
    site.unmount()
    assert is_retained(site.memory.forget("a"))
    assert "secret" in recoverable(site.backup, site.disk.with_name("unplugged") / "mirror")


@pytest.mark.parametrize(
    "damage", [os.unlink, lambda path: os.truncate(path, 8300), lambda path: overwrite(path, 0, bytes(8192))]
)
def test_a_mirrors_damaged_keyring_is_filled_again(site, damage):
    damage(site.mirror / "keyring")
    assert site.memory.forget("a").status == "erased"
    assert recoverable(site.backup, site.mirror) == ["bystander"]


def test_two_mirrors_and_what_only_one_of_them_has(site, tmp_path):
    site.add(tmp_path / "third")
    old = copy_of(site.keys)
    site.unmount()
    site.memory.write_many((str(n), n) for n in range(100))
    site.memory.forget("a")
    site.mount()
    put_back(old, site.keys)
    assert site.memory.sweep().cases == ()
    assert live_keys(site.keys) == live_keys(site.mirror) == live_keys(tmp_path / "third")
    assert site.memory.read("99") == 99


def test_dropping_a_mirror_overwrites_its_keys(site, tmp_path):
    listed = copy_of(site.keys)
    os.link(site.mirror / "keyring", tmp_path / "blocks")
    assert mirrors.drop(site.memory._home, str(site.mirror), gone=False)[0].state == "destroyed"
    assert set((tmp_path / "blocks").read_bytes()) == {0}
    assert not (site.mirror / "signing-key.pem").exists()
    put_back(listed, site.keys)
    assert (site.memory.forget("a").status, (site.mirror / "keyring").exists()) == ("erased", False)
    assert site.add()[0].number == 2


def test_a_mirror_is_given_up_only_on_the_owners_word_and_receipts_say_so(site):
    site.unmount()
    site.memory.forget("a")
    with pytest.raises(unghost.InvalidInput, match="--gone"):
        mirrors.drop(site.memory._home, "1", gone=False)
    _, [closed] = mirrors.drop(site.memory._home, "1", gone=True)
    for receipt in (closed, site.memory.forget("b")):
        checked = {check.copy: check.how for check in receipt.checked if "mirror" in check.copy}
        assert (receipt.status, checked) == ("erased", {"abandoned key mirrors": "not read"})
    site.mount()
    assert mirrors.drop(site.memory._home, "1", gone=False)[0].state == "destroyed"
    assert not (site.mirror / "keyring").exists()


@pytest.mark.parametrize(
    "place",
    [
        "home/keys",
        "home/keys/in",
        pytest.param("home/data/in", marks=OF_DATA_FOLDER),
        "home",
        "file",
        "file/in",
        "papers",
        "other/keys",
    ],
)
def test_a_place_that_will_not_do_is_refused_and_not_registered(plain, tmp_path, place):
    (tmp_path / "file").write_text("mine")
    (tmp_path / "papers").mkdir()
    (tmp_path / "papers/thesis.txt").write_text("mine")
    unghost.open(tmp_path / "other").close()
    with pytest.raises(unghost.Error):
        plain.add(tmp_path / place)
    assert plain.memory.forget("a").status == "erased"


def test_another_homes_mirror_is_not_taken_over_even_without_its_keyring(site, tmp_path):
    (site.mirror / "keyring").unlink()
    with unghost.open(tmp_path / "other") as other, pytest.raises(unghost.InvalidInput, match="another home"):
        mirrors.add(other._home, site.mirror)


def each_crash(site, work):
    """The mirror is known by its path, so every round starts again in the same place."""
    site.memory.close()
    site.disk.mkdir(exist_ok=True)
    saved = [(copy_of(folder), folder) for folder in (site.data, site.keys, site.disk)]
    for point in itertools.count(step=2):  # Before each step is after the last.
        died = killed_at(point, work)
        yield
        if not died:
            return
        for copy, folder in saved:
            put_back(copy, folder)


def test_a_crash_while_adding_leaves_no_keys_that_a_forget_would_miss(plain):
    for _ in each_crash(plain, plain.add):
        with unghost.open(plain.home) as memory:
            if memory.forget("a").complete and (plain.mirror / "keyring").exists():
                assert "secret" not in recoverable(plain.backup, plain.mirror, try_every_key=False)
            mirrors.add(memory._home, plain.mirror)
            assert problems(memory) == []
        assert recoverable(plain.backup, plain.mirror, try_every_key=False) == ["bystander"]


def test_a_crash_in_a_forget_is_finished_on_both(site):
    for _ in each_crash(site, lambda: unghost.open(site.home).forget("a")):
        with unghost.open(site.home) as memory:
            left = ["bystander"] if memory.receipts() else ["bystander", "secret"]
            assert (recoverable(site.backup, site.mirror), memory.cases()) == (left, [])


def test_keys_of_a_write_that_was_rolled_back_die_on_a_mirror_that_was_away(site):
    site.memory.write("warm", 1)
    site.unmount()
    with pytest.raises(unghost.VersionConflict):
        site.memory.write_many([{"key": "c", "value": 1}, {"key": "b", "value": 2, "if_version": 9}])
    site.mount()
    site.memory.cases()
    assert live_keys(site.mirror) == live_keys(site.keys)


def test_a_home_without_a_mirror_has_no_new_step(plain):
    steps = []
    with watched(steps.append):
        plain.memory.forget("a")
    assert steps == ["commit", "write", "write", "sync", "commit"]
