"""Moving the keys alone to a bucket, from a folder and from Vault."""

import itertools
import os
import shutil
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from pathlib import Path

import pytest

import unghost
from unghost import admin
from unghost.keyring.paged import arrival
from unghost.keyring.vault.client import Client
from unghost.store.key_admin import key_move

from support import DAY, codes, posix_only
from support.bucket import error, replicating
from support.crashes import killed_at
from support.moves import assert_arrived, fill
from support.sides.vault import Secrets
from support.threads import stopped

pytestmark = posix_only


@pytest.fixture(params=["sqlite+folder", "sqlite+vault", "postgres+folder", "postgres+vault"])
def old(request, home, cluster_home, monkeypatch):
    monkeypatch.setattr(Client, "timing", Client.timing._replace(trust=0.05, labels=0.05, takeover=0.1))
    data, keys = request.param.split("+")
    return str(home) if data == "sqlite" else cluster_home.home, str(
        home / "keys"
    ) if keys == "folder" else cluster_home.keys


def has_keys(found):
    return any(b'"slots"' in content or b'"private"' in content for content in found.values())


def every_version(vault, name):
    """With all of the head's, which `dump` leaves out."""
    secrets, kv = Secrets(vault, name), vault.client.secrets.kv.v2
    versions = kv.read_secret_metadata(f"{name}/head")["data"]["versions"]
    heads = {
        n: repr(secrets.read("head", n)).replace("'", '"').encode() for n in versions if not versions[n]["destroyed"]
    }
    return secrets.dump() | heads


def test_they_arrive_and_none_stays_behind(old, place, cli, vault, cluster_home):
    receipts, at = fill(*old), ("--home", old[0], "--keys", old[1])
    in_folder = not old[1].startswith("vault")
    if in_folder:
        cli("keys", "mirror", "mirror", *at)
        for number, folder in enumerate((old[1], "mirror")):
            os.link(Path(folder, "keyring"), f"blocks{number}")
    cli("backup", "before.db", *at)
    with unghost.open(old[0], keys=old[1]) as running:
        assert running.read("b")
        assert [cli("move", "--to-keys", place.keys, *at).code for _ in range(2)] == [0, 0]
        for call in (running.read, running.forget):
            with pytest.raises(unghost.KeyringError, match=f"were moved to s3://{place.bucket}/keys"):
                call("b")
    if in_folder:
        assert set(Path("blocks0").read_bytes() + Path("blocks1").read_bytes()) == {0}
        assert os.listdir(old[1]) == ["keys-moved-to.json"]
    else:
        assert not has_keys(every_version(vault, cluster_home.name))
    assert "were moved" in cli("write", "k", "v", "--home", "another", "--keys", old[1]).err
    assert cli("restore", "before.db", "--home", old[0], "--keys", place.keys).code == 0
    assert_arrived(old[0], place.keys, receipts)


def test_an_undone_move_leaves_no_key_in_the_bucket(old, place, cli, s3, monkeypatch):
    fill(*old)
    at = ("--home", old[0], "--keys", old[1])
    move = ("move", "--to-keys", place.keys, *at)
    with monkeypatch.context() as patch:
        patch.setattr(arrival, "holds", lambda *arguments: False)
        assert "--undo" in cli(*move).err
    assert "are being moved" in cli("read", "b", *at).err
    assert "are being moved" in cli("move", "--to-keys", place.keys.replace("/keys", "/other"), *at).err
    assert has_keys(s3.versions(place.bucket))
    assert cli(*move, "--undo").code == 0
    assert not has_keys(s3.versions(place.bucket))
    assert "move that was undone" in cli("write", "k", "v", "--home", "new", "--keys", place.keys).err
    assert "no unghost home" in cli("move", "--to-keys", place.keys, "--home", "typo", "--keys", old[1]).err
    assert (cli("forget", "b", *at).code, cli("read", "c", *at).out, cli(*move).code) == (0, "later\n", 0)
    assert "too late" in cli(*move, "--undo").err


@pytest.mark.parametrize("old", ["sqlite+folder", "sqlite+vault"], indirect=True)
def test_it_goes_on_after_a_kill_at_any_point_and_never_opens_on_both_sides(old, place, tmp_path, thorough):
    def opens(home, keys):
        with suppress(unghost.Error), unghost.open(home, keys=keys, create=False):
            return True

    for point in itertools.count(0, 1 if thorough else 3):
        home, new = tmp_path / str(point), place.keys.replace("/keys", f"/{point}")
        keys = old[1].replace("?", f"_{point}?") if "?" in old[1] else home / "keys"
        receipts = fill(home, keys)
        died = killed_at(point, lambda home=home, keys=keys, new=new: admin.move(home, keys=keys, to_keys=new))
        assert not (opens(home, new) and opens(home, keys))
        admin.move(home, keys=keys, to_keys=new)
        assert_arrived(home, new, receipts)
        if not died:
            assert point > 10
            break


def test_vaults_snapshots_still_count_after_the_move(home, place, cluster_home, cli, clock):
    undeclared = cluster_home.keys.replace("snapshots=none&", "")
    cli("write", "a", "secret", "--keys", undeclared)
    assert "nobody has said" in cli("move", place.keys, "--keys", undeclared).err
    assert "unghost keys snapshots" in cli("move", place.keys, "--keys", f"{undeclared}&snapshots=7d").err
    with place.open(clock=clock) as memory:
        assert codes(memory.forget("a")) == ["backup-retained"]
        clock.advance(7 * DAY)
        assert [receipt.status for receipt in memory.sweep().receipts] == ["erased"]


def test_they_go_back_to_vault_and_leave_no_version_in_the_bucket(place, cluster_home, s3, proxy):
    receipts = fill(place.home, place.keys)
    assert admin.move(place.home, place.home, keys=place.keys, to_keys=cluster_home.keys).keys_moved
    assert not has_keys(s3.versions(place.bucket))
    assert_arrived(place.home, cluster_home.keys, receipts)


def test_the_data_and_the_keys_go_to_a_cluster_together(home, place, cluster_home):
    receipts = fill(home, None)
    admin.move(home, cluster_home.home, to_keys=place.keys)
    assert_arrived(cluster_home.home, place.keys, receipts)


def test_a_place_that_is_taken_or_unfit_is_refused_and_the_home_serves(home, place, cli, s3):
    fill(home, None)
    unghost.open(home.with_name("other"), keys=place.keys).close()
    assert "is not empty" in cli("move", "--to-keys", place.keys).err
    assert "object lock" in cli("move", "--to-keys", f"s3://{s3.new_bucket(ObjectLockEnabledForBucket=True)}").err
    assert "two steps" in cli("move", "elsewhere", "--to-keys", place.keys).err
    assert "--to-keys" in cli("move").err
    assert cli("read", "b").out == "bystander\n"


@pytest.mark.parametrize("declared_by", ["the old place", "the new place"])
def test_the_declaration_is_in_the_new_head_at_once(home, place, cluster_home, cli, declared_by):
    old, new = cluster_home.keys, place.keys
    cli("write", "a", "secret", "--keys", old)
    cli("backup", "before.db", "--keys", old)
    old, new = (old.replace("none", "7d"), new) if declared_by == "the old place" else (old, new.replace("none", "7d"))
    admin.move(home, keys=old, to_keys=new)
    shutil.rmtree(home)
    cli("restore", "before.db", "--finish", "--keys", place.keys)
    with place.open() as memory:
        assert codes(memory.forget("a")) == ["backup-retained"]


def test_the_replica_of_a_bucket_that_was_left_still_counts(place, filled, proxy, s3):
    new = f"s3://{s3.new_bucket()}/keys?snapshots=none"
    denied = proxy.answering("GET", f"{place.bucket}?replication", error(403, "AccessDenied"))
    with denied, pytest.raises(unghost.InvalidInput, match="does not show its replication"):
        admin.move(place.home, keys=place.keys, to_keys=new)
    with replicating(proxy, bucket=place.bucket):
        assert "replicated" in admin.move(place.home, keys=place.keys, to_keys=new).warnings[0]
    with unghost.open(place.home, keys=new) as memory:
        assert codes(memory.forget("a")) == ["backup-retained"]


@pytest.mark.parametrize("undo", [False, True])
def test_a_second_move_waits_for_the_first(home, place, undo):
    receipts = fill(home, None)
    with ThreadPoolExecutor() as pool:
        with stopped(lambda: admin.move(home, to_keys=place.keys), key_move.FromFolder, "fence"):
            second = pool.submit(admin.move, home, to_keys=place.keys, undo=undo)
            assert wait([second], timeout=0.5).not_done
        assert "too late" in str(second.exception()) if undo else second.result().keys_moved
    assert_arrived(home, place.keys, receipts)
