"""Moving a home from its folder to PostgreSQL and Vault."""

import itertools
import os
import time
from contextlib import suppress
from pathlib import Path

import pytest

import unghost
from unghost.keyring.paged import arrival
from unghost.keyring.vault import address as vault_address
from unghost.store import locations
from unghost.store.engines.postgres import address as postgres_address
from unghost.store.key_admin import cluster_move

from support import posix_only
from support.crashes import killed_at
from support.moves import assert_arrived, fill
from support.sides.vault import Secrets

pytestmark = posix_only


def test_everything_arrives_and_every_old_keyring_is_overwritten(cli, home, cluster_home):
    receipts, there = fill(home), ("--home", cluster_home.home, "--keys", cluster_home.keys)
    (home / "unghost.toml").write_text('owner = "privacy"')
    cli("keys", "mirror", "mirror")
    cli("backup", "before.db")
    for number, folder in enumerate((home / "keys", Path("mirror"))):
        os.link(folder / "keyring", f"blocks{number}")
    with unghost.open(home) as running:
        assert [cli("move", cluster_home.home, "--to-keys", cluster_home.keys).code for _ in range(2)] == [0, 0]
        with pytest.raises(unghost.StorageError, match="was moved to"):
            running.read("b")
    assert set(Path("blocks0").read_bytes() + Path("blocks1").read_bytes()) == {0}
    assert set(os.listdir(home)) == {"move.lock", "moved-to.json"}
    assert cli("policy", *there).out == 'owner = "privacy"'
    assert cli("restore", "before.db", *there).code == 0
    assert_arrived(cluster_home.home, cluster_home.keys, receipts)


def test_a_place_that_is_taken_is_refused(cli, home, cluster_home):
    fill(home)
    unghost.open(cluster_home.home, keys=cluster_home.keys).close()
    assert "is not empty" in cli("move", cluster_home.home, "--to-keys", cluster_home.keys).err
    assert "--to-keys" in cli("move", cluster_home.home).err
    assert cli("read", "b").out == "bystander\n"


def test_an_undone_move_leaves_no_key_in_vault(cli, home, cluster_home, vault, monkeypatch):
    fill(home)
    move, secrets = ("move", cluster_home.home, "--to-keys", cluster_home.keys), Secrets(vault, cluster_home.name)
    with monkeypatch.context() as patch:
        patch.setattr(arrival, "holds", lambda *arguments: False)
        assert "--undo" in cli(*move).err
    assert "is being moved" in cli("read", "b").err
    assert any(b"slots" in content for content in secrets.dump().values())
    assert cli(*move, "--undo").code == 0
    assert [content for content in secrets.dump().values() if len(content) > 99] == []
    assert (cli("forget", "b").code, cli("read", "c").out, cli(*move).code) == (0, "later\n", 0)


def test_it_goes_on_after_a_kill_at_any_point_and_never_opens_on_both_sides(tmp_path, cluster_home):
    def opens(home, keys=None):
        with suppress(unghost.Error), unghost.open(home, keys=keys, create=False):
            return True

    for point in itertools.count(0, 2):  # Before each step, which is also after the one before.
        old, receipts = (old := tmp_path / str(point)), fill(old)
        home, keys = (url.replace(cluster_home.name, f"{cluster_home.name}_{point}") for url in cluster_home[:2])
        arguments = (locations.locate(old, None), postgres_address.parse(home), vault_address.parse(keys), time.time)
        died = killed_at(point, lambda arguments=arguments: cluster_move.move(*arguments))
        if opens(home, keys):
            assert (opens(old), any(any(file.read_bytes()) for file in old.glob("keys/keyring*"))) == (None, False)
        cluster_move.move(*arguments)
        assert_arrived(home, keys, receipts)
        assert not (old / "keys").exists()
        if not died:
            assert point > 20
            break
