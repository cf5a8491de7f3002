"""The keyring file's own promises, slot by slot, and what two copies of a slot merge to."""

import os
import shutil
from contextlib import closing

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from unghost import KeyringError, StorageError, disk
from unghost.keyring import file, folder, merge, mirror_list, protocol, signing_key, slots
from unghost.keyring.file import FileKeyring
from unghost.keyring.protocol import Destruction, locked
from unghost.keyring.slots import Cause, KeyRef, Kind, State

from support import flip, overwrite, posix_only
from support.reader import slot_offset

KEY, OTHER = b"k" * 32, b"o" * 32
REF, STRANGER = (KeyRef(0, slots.key_id(key)) for key in (KEY, OTHER))
LABEL, NO_LABEL = slots.label_bytes(0, Kind.RECORD, b"t" * 16), bytes(24)
HALVES = {
    "live": slots.checked(b"\1\0\0\0" + KEY),
    "held": slots.held(0, KEY),
    "destroyed": slots.marker(REF, Cause.FORGOTTEN, 7),
    "damaged": bytes(40),
    "another": slots.checked(b"\1\0\0\0" + OTHER),
    "another, held": slots.held(0, OTHER),
    "another, destroyed": slots.marker(STRANGER, Cause.FORGOTTEN, 7),
}


def made(path):
    folder.create_folder(path)
    return closing(FileKeyring(path))


@pytest.fixture
def keyring(tmp_path):
    with made(tmp_path / "keys") as opened:
        opened.take(4)
        yield opened


def put(keyring, name):
    keyring.put_raw(0, HALVES[name] + LABEL)


@pytest.mark.parametrize(
    ("before", "cause", "after"),
    [
        *((name, Cause.FORGOTTEN, "destroyed") for name in ("live", "held", "damaged", "destroyed")),
        *((name, Cause.FORGOTTEN, name) for name in ("another", "another, destroyed")),
        ("live", Cause.HELD, "held"),
        *((name, Cause.HELD, name) for name in ("held", "destroyed", "damaged", "another")),
    ],
)
def test_only_the_named_key_is_overwritten_and_a_hold_revives_none(keyring, before, cause, after):
    put(keyring, before)
    keyring.destroy([Destruction(REF, cause, 7)])
    assert keyring.raw(range(1)) == HALVES[after] + LABEL


def test_a_key_whose_mark_was_torn_is_marked_again(keyring):
    keyring.put_raw(0, HALVES["held"][:20] + HALVES["live"][20:])
    keyring.destroy([Destruction(REF, Cause.HELD, 7)])
    assert keyring.kept_key(0) == KEY


@pytest.mark.parametrize(
    ("name", "live", "held", "destroyed"),
    [
        ("live", True, False, False),
        ("held", False, True, False),
        ("destroyed", False, False, True),
        *((name, False, False, False) for name in ("damaged", "another", "another, held", "another, destroyed")),
    ],
)
def test_a_slot_speaks_only_for_the_key_that_it_had(name, live, held, destroyed):
    slot = slots.decode(0, HALVES[name] + LABEL)
    assert (slot.is_live(REF), slot.is_held(REF), slot.is_destroyed(REF)) == (live, held, destroyed)
    assert slot.is_forgotten(REF) == (held or destroyed)


@pytest.mark.parametrize("name", ["live", "held"])
def test_a_key_that_is_damaged_or_cut_short_is_not_handed_back(name):
    raw = HALVES[name] + LABEL
    assert [slots.kept_key(0, each) for each in (raw, raw[:9] + b"?" + raw[10:], raw[:40])] == [KEY, None, None]


@pytest.mark.parametrize("numbers", [[], [3], [2, 0, 3], [31, 0], [1, 99]])
def test_many_keys_are_read_as_one_is(keyring, numbers):
    put(keyring, "held")
    assert keyring.keys(numbers) == [keyring.key(number) for number in numbers]


@pytest.mark.parametrize(
    ("read", "expected"),
    [
        (lambda keyring: keyring.slot(0).state, State.LIVE),
        (lambda keyring: keyring.kept_key(0), KEY),
        (lambda keyring: keyring.keys([0]), [KEY]),
        (lambda keyring: keyring.head().slots, 32),
    ],
)
def test_a_read_that_met_a_write_is_repeated(keyring, monkeypatch, read, expected):
    put(keyring, "live")
    real, torn = disk.File.read, [True]
    monkeypatch.setattr(disk.File, "read", lambda f, n, at: bytes(n) if torn and torn.pop() else real(f, n, at))
    assert read(keyring) == expected


def test_a_slot_that_is_in_use_or_damaged_is_not_handed_out(keyring):
    keyring.label(4, Kind.RECORD, [b"t" * 16])
    flip(keyring.folder / "keyring", slot_offset(5) + 9)
    start, keys = keyring.take(2)
    assert (start, len(keys), keyring.take(1)[0]) == (6, 2, 8)


def test_nor_is_one_that_a_lost_keyring_handed_out(keyring):
    keyring.pass_over(40)
    assert keyring.take(1)[0] >= 40


def test_another_homes_head_written_in_place_is_noticed(keyring, tmp_path):
    with made(tmp_path / "other"):
        overwrite(keyring.folder / "keyring", 4096, (tmp_path / "other/keyring").read_bytes()[4096:8192])
    with pytest.raises(KeyringError, match="another home"):
        keyring.head()
    with pytest.raises(merge.Foreign):
        merge.require_ours(keyring.folder, keyring.home)


def test_making_the_keys_again_keeps_those_that_are_there(keyring):
    before = keyring.key(0)
    with made(keyring.folder) as again:
        assert (again.home, again.key(0)) == (keyring.home, before)


def test_a_folder_that_others_could_read_is_closed_and_marked(tmp_path):
    (tmp_path / "keys/lost+found").mkdir(parents=True)
    (tmp_path / "keys").chmod(0o755)
    with made(tmp_path / "keys") as keyring:
        assert (keyring.folder / "CACHEDIR.TAG").exists()
        assert os.name == "nt" or keyring.folder.stat().st_mode & 0o777 == 0o700


@pytest.mark.parametrize("name", ["server.pem", "public-notes.txt", mirror_list.ID])
def test_no_keys_are_made_among_a_strangers_files(tmp_path, name):
    (tmp_path / name).write_text("theirs")
    with pytest.raises(StorageError, match="folder"):
        folder.create_folder(tmp_path)


@pytest.mark.parametrize(
    ("moved", "original_stays", "is_it"), [(True, False, True), (False, True, False), (False, False, False)]
)
def test_a_listed_folder_is_known_after_a_rename_and_a_copy_never_is(tmp_path, moved, original_stays, is_it):
    (first := tmp_path / "first").mkdir()
    listed = mirror_list.assign_id(first, 0)
    (shutil.move if moved else shutil.copytree)(first, tmp_path / "second")
    if not (moved or original_stays):
        shutil.rmtree(first)
    assert listed.is_in(tmp_path / "second") == is_it


@pytest.mark.parametrize("label", [LABEL[:9] + b"?" + LABEL[10:], slots.label_bytes(1, Kind.RECORD, b"t" * 16)])
def test_a_label_that_is_damaged_or_another_slots_names_nothing(label):
    assert slots.decode(0, HALVES["live"] + label).label is None


@posix_only
def test_a_signing_key_that_is_replaced_is_overwritten(keyring, tmp_path):
    os.link(keyring.folder / signing_key.SIGNING_KEY, tmp_path / "blocks")
    signing_key.install(keyring.folder, Ed25519PrivateKey.generate())
    assert set((tmp_path / "blocks").read_bytes()) == {0}


def test_locked_holds_the_lock_and_gives_it_back(keyring):
    with closing(FileKeyring(keyring.folder)) as other:
        with locked(keyring):
            assert not other.lock.acquire(wait=False)
        assert other.lock.acquire(wait=False)


@posix_only
def test_markers_are_read_back_from_the_file_that_is_there_now(keyring, tmp_path):
    put(keyring, "live")
    older = shutil.copy(keyring.folder / "keyring", tmp_path / "older")
    keyring.destroy([Destruction(REF, Cause.FORGOTTEN, 7)])
    os.replace(older, keyring.folder / "keyring")
    assert [slot.state for slot in keyring.read_back([REF])] == [State.LIVE]


def test_a_number_that_no_keyring_reaches_is_damage_whatever_its_checksum_says():
    huge = 1 << 63
    heads = [protocol.Head(bytes(16), *numbers, bytes(32)) for numbers in [(huge, 0), (0, huge)]]
    assert [file.parse_head(file.head_bytes(head)) for head in heads] == [None, None]
    assert slots.decode(0, slots.marker(REF, Cause.FORGOTTEN, huge) + LABEL).state is State.DAMAGED
    assert slots.decode(0, HALVES["live"] + slots.label_bytes(0, Kind.LINK, b"\xff" * 16)).label is None


def test_shredding_takes_the_files_that_a_crash_left_half_made(tmp_path):
    folder.create_folder(tmp_path)
    secrets = ["keyring", "signing-key.pem"]
    secrets += [shutil.copy(tmp_path / name, tmp_path / f"{name}.new") for name in secrets]
    folder.shred_keys(tmp_path)
    assert not any((tmp_path / name).exists() for name in secrets)


@pytest.fixture
def mirror(keyring, tmp_path):
    (tmp_path / "mirror").mkdir()
    with closing(merge.open_mirror(tmp_path / "mirror", keyring)) as opened:
        merge.merge(keyring, opened)
        yield opened


@pytest.mark.parametrize(
    ("ours", "theirs", "merged"),
    [
        ("live", "held", "held"),
        ("held", "live", "held"),
        ("held", "destroyed", "destroyed"),
        ("destroyed", "live", "destroyed"),
        ("damaged", "live", "live"),
        ("live", "damaged", "live"),
        ("live", "another, destroyed", "live"),
    ],
)
def test_the_more_forgotten_copy_wins_and_a_label_is_kept(keyring, mirror, ours, theirs, merged):
    keyring.put_raw(0, HALVES[ours] + NO_LABEL)
    put(mirror, theirs)
    stamp, before = keyring.stamp(), keyring.raw(range(1))
    merge.merge(keyring, mirror)
    after = HALVES[merged] + (NO_LABEL if "another" in theirs else LABEL)
    assert (keyring.raw(range(1)), mirror.raw(range(1))) == (after, after)
    assert (keyring.stamp() != stamp) == (after != before)


def test_a_mirror_with_an_older_head_is_not_in_step(keyring, mirror):
    mirror.set_stamp(merge.mirrored_stamp(keyring.stamp()))
    assert merge.in_step(keyring, mirror)
    keyring.destroy((), (5, b"h" * 32))
    assert not merge.in_step(keyring, mirror)


def test_a_key_that_the_mirror_never_used_gives_way(keyring, mirror):
    put(keyring, "live")
    mirror.put_raw(0, HALVES["another"] + NO_LABEL)
    merge.merge(keyring, mirror)
    assert mirror.key(0) == KEY


@pytest.mark.parametrize(("theirs", "merged"), [("live", "damaged"), ("destroyed", "destroyed")])
def test_a_mirror_that_is_behind_heals_damage_only_with_a_marker(keyring, mirror, theirs, merged):
    keyring.destroy((), (5, b"h" * 32))
    put(keyring, "damaged"), put(mirror, theirs)
    merge.merge(keyring, mirror)
    assert (keyring.raw(range(1)), mirror.head().position) == (HALVES[merged] + LABEL, 5)


@pytest.mark.parametrize(
    ("here", "there", "retained"),
    [
        ("destroyed", "destroyed", False),
        ("destroyed", "held", True),
        ("destroyed", "live", True),
        ("destroyed", "damaged", True),
        ("destroyed", "another", False),
        ("held", "held", False),
        ("held", "live", True),
        ("another", "live", True),
        ("another", "destroyed", False),
    ],
)
def test_when_a_mirror_still_holds_a_key(here, there, retained):
    assert merge.retains(REF, *(slots.decode(0, HALVES[name] + LABEL) for name in (here, there))) == retained
