"""The full sync of macOS, with an injected `fcntl`."""

import errno
import os
from contextlib import closing
from types import SimpleNamespace

import pytest

from unghost import disk

from support import posix_only

pytestmark = posix_only


def synced_on_macos(monkeypatch, path, failure, calls):
    def fcntl(fd, command):
        calls.append(command)
        if failure:
            raise OSError(failure, os.strerror(failure))

    with closing(disk.File(str(path), os.O_RDWR | os.O_CREAT)) as file, monkeypatch.context() as patch:
        patch.setattr(disk, "sys", SimpleNamespace(platform="darwin"))
        patch.setattr(disk, "fcntl", SimpleNamespace(fcntl=fcntl, F_FULLFSYNC="full"))
        patch.setattr(os, "fsync", lambda fd: calls.append("plain"))
        file.sync()
    return calls


def test_a_full_sync_is_enough(monkeypatch, tmp_path):
    assert synced_on_macos(monkeypatch, tmp_path / "file", None, []) == ["full"]


@pytest.mark.parametrize("refusal", [errno.ENOTSUP, errno.EINVAL, errno.ENOTTY])
def test_a_file_system_without_a_full_sync_gets_a_plain_one(monkeypatch, tmp_path, refusal):
    assert synced_on_macos(monkeypatch, tmp_path / "file", refusal, []) == ["full", "plain"]


@pytest.mark.parametrize("failure", [errno.EIO, errno.ENOSPC])
def test_a_full_sync_that_fails_is_not_hidden_by_a_plain_one(monkeypatch, tmp_path, failure):
    calls = []
    with pytest.raises(OSError, match=os.strerror(failure)):
        synced_on_macos(monkeypatch, tmp_path / "file", failure, calls)
    assert calls == ["full"]
