"""The calls to Vault, and a move's claim on a path, without a keyring above them."""

from contextlib import closing
from unittest import mock

import pytest

from unghost import KeyringError
from unghost.keyring.paged import arrival, keyring
from unghost.keyring.paged.arrival import Found
from unghost.keyring.paged.store import Conflict, WentBack
from unghost.keyring.vault import address
from unghost.keyring.vault.client import Client

from support import posix_only
from support.sides.vault import Secrets
from support.vault import TOKEN

pytestmark = posix_only


@pytest.fixture
def client(cluster_home):
    with closing(Client(address.parse(cluster_home.keys))) as opened:
        yield opened


@pytest.fixture
def secrets(cluster_home, vault):
    return Secrets(vault, cluster_home.name)


def written(client, times):
    for after in range(times):
        client.write("page", {"n": after}, after)


@pytest.mark.parametrize("first_try", [False, True])
def test_every_older_version_is_destroyed_and_the_current_one_stays(client, secrets, first_try):
    written(client, 1)
    secrets.delete("page")
    secrets.write("page", {}), secrets.write("page", {}), secrets.write("page", {})
    assert client.destroy_before("page", 4, first_try=first_try)
    assert list(secrets.dump()) == ["page@000004"]


def test_a_later_try_names_again_every_version_that_is_listed_as_destroyed(client):
    written(client, 7)
    client.destroy_before("page", 7)
    with mock.patch.object(client, "_call", wraps=client._call) as call:
        assert client.destroy_before("page", 7)
    assert mock.call("post", "destroy", "page", {"versions": [1, 2, 3, 4, 5, 6]}, repeat=False) in call.mock_calls


@pytest.mark.parametrize(("versions", "destroyed", "emptied"), [(0, False, None), (2, False, None), (2, True, 2)])
def test_a_secret_that_went_back_is_not_called_clean(client, vault, cluster_home, versions, destroyed, emptied):
    written(client, versions)
    if destroyed:
        vault.client.secrets.kv.v2.destroy_secret_versions(f"{cluster_home.name}/page", [versions])
    with pytest.raises(WentBack) as raised:
        client.destroy_before("page", 5)
    assert raised.value.emptied == emptied


def test_a_deleted_secret_is_not_a_missing_one(client, secrets):
    written(client, 1)
    secrets.delete("page")
    with pytest.raises(KeyringError, match="undelete"):
        client.read("page")


def test_a_path_that_deletes_by_itself_is_refused(client, vault, cluster_home):
    vault.client.secrets.kv.v2.update_metadata(f"{cluster_home.name}/page", delete_version_after="1h")
    for call in (lambda: written(client, 1), lambda: client.read("page")):
        with pytest.raises(KeyringError, match="delete_version_after"):
            call()


def test_only_a_lost_race_is_a_conflict(client):
    written(client, 1)
    with pytest.raises(Conflict):
        written(client, 1)
    with pytest.raises(KeyringError, match="as invalid"):
        client.write("page", "no object", 1)


def test_a_new_token_is_picked_up_and_no_proxy_is_used(cluster_home, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN", "expired")
    with closing(Client(address.parse(cluster_home.keys))) as client:
        monkeypatch.setenv("VAULT_TOKEN", TOKEN)
        monkeypatch.setenv("http_proxy", "http://")  # No request could be sent through this.
        monkeypatch.setenv("no_proxy", "none.invalid")
        assert client.read("page") is None


def test_pages_without_a_head_get_no_new_one(client, secrets):
    secrets.write("pages/0", {})
    with pytest.raises(KeyringError, match="part of a keyring"):
        keyring.create_keyring(client)


@pytest.mark.parametrize("name", ["head", "signing", "pages/0"])
def test_a_move_takes_no_path_with_any_part_of_another_keyring(client, secrets, name):
    secrets.write(name, {"home": "another"})
    assert arrival.look(client, "ours", b"h" * 16) is Found.OTHER


@pytest.mark.parametrize("taken_by", [keyring.create_keyring, lambda client: arrival.stake(client, "theirs")])
def test_and_changes_nothing_on_one_that_was_taken_meanwhile(client, secrets, taken_by):
    taken_by(client)
    before = secrets.dump()
    for step in (arrival.stake, arrival.admit, lambda *arguments: arrival.fill(*arguments, None)):
        with pytest.raises(KeyringError, match="taken for another home"):
            step(client, "ours")
    arrival.vacate(client, "ours")
    assert secrets.dump() == before


def test_a_claim_that_is_given_up_leaves_the_path_free(client):
    arrival.vacate(client, "ours")
    arrival.stake(client, "ours")
    assert not arrival.holds(client, "ours", "a digest")
    arrival.vacate(client, "ours")
    assert arrival.look(client, "another", b"h" * 16) is Found.NOTHING
