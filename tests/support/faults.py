"""Faults at the points where the store touches the disk or a server."""

import base64
import errno
import os
import threading
from contextlib import contextmanager

import pytest

from unghost import KeyringError, StorageError, disk
from unghost.keyring.vault.client import Client
from unghost.store.engines.sqlite import SqliteEngine

from support.reader import slot_offset
from support.sides import on_server


def _page_store():
    if "AWS_ENDPOINT_URL" not in os.environ:
        return Client
    from unghost.keyring.bucket.client import Bucket

    return Bucket


def _steps():
    """On a server an overwrite becomes final when the older versions are destroyed, so that is its "sync"."""
    if not on_server("keys"):
        yield from ((disk.File, "write", "write"), (disk.File, "sync", "sync"))
    yield disk, "publish", "publish"
    yield SqliteEngine, "commit", "commit"
    yield from ((_page_store(), "write", "write"), (_page_store(), "destroy_before", "sync"))
    if on_server("data"):
        from unghost.store.engines.postgres.engine import PostgresEngine

        yield PostgresEngine, "commit", "commit"


@contextmanager
def watched(before, after=lambda name: None):
    """Call back around every keyring write, keyring sync, commit and rename."""

    def wrap(name, real):
        def step(*arguments, **options):
            if threading.current_thread().name == "unghost-keys-labels":  # It is no part of the call.
                return real(*arguments, **options)
            before(name)
            result = real(*arguments, **options)
            after(name)
            return result

        return step

    with pytest.MonkeyPatch.context() as patch:
        for owner, method, name in _steps():
            patch.setattr(owner, method, wrap(name, getattr(owner, method)))
        yield


def failing(*names, after=0):
    """Make these steps fail, once `after` of them have passed."""
    passed = []

    def before(name):
        if name in names:
            passed.append(name)
            if len(passed) > after:
                raise _failure(name)

    return watched(before)


def _failure(step):
    if step == "commit":
        return StorageError("The disk is full.")
    return KeyringError("Vault does not answer.") if on_server("keys") else OSError(errno.EIO, os.strerror(errno.EIO))


@contextmanager
def dropping_overwrites(slot=None):
    """The keyring's storage says yes, and keeps that slot, or every slot, as it was."""
    real_file, real_vault = disk.File.write, _page_store().write

    def to_file(file, data, at):
        if slot is not None and at != slot_offset(slot):
            real_file(file, data, at)

    def to_vault(client, name, data, after):
        if name.startswith("pages/") and after and (slot is None or name == f"pages/{slot // 256}"):
            old, new = (base64.b64decode(each["slots"]) for each in (client.read(name).data, data))
            at = (slot or 0) % 256 * 64
            kept = old if slot is None else new[:at] + old[at : at + 64] + new[at + 64 :]
            data = data | {"slots": base64.b64encode(kept).decode()}
        return real_vault(client, name, data, after)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(disk.File, "write", to_file)
        patch.setattr(_page_store(), "write", to_vault)
        yield
