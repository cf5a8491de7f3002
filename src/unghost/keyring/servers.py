"""Choosing the server for the keys by their URL."""

from unghost.keyring.bucket import address as bucket
from unghost.keyring.paged.store import Address, PageStore
from unghost.keyring.vault import address as vault
from unghost.keyring.vault.client import Client


def is_url(location: object) -> bool:
    return vault.is_vault_url(location) or bucket.is_bucket_url(location)


def parse(url: str) -> Address:
    return bucket.parse(url) if bucket.is_bucket_url(url) else vault.parse(url)


def connect(address: Address) -> PageStore:
    if isinstance(address, vault.VaultAddress):
        return Client(address)
    from unghost.keyring.bucket.client import Bucket  # It needs an extra, which parsing the URL has asked for.

    assert isinstance(address, bucket.BucketAddress)
    return Bucket(address)
