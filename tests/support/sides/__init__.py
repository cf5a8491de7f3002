"""The same tests on each pair of sides: `pytest --sides=postgres+vault`.

A test knows a home by a path, and its two sides as `home / "data"` and `home / "keys"`. Where the
pair has a server for a side, that path stands for a schema, a path in Vault or a prefix in a bucket, and holds no file.
"""

import os
import threading
import time
from contextlib import contextmanager
from hashlib import sha256
from pathlib import Path

import pytest

PAIRS = ("sqlite+folder", "postgres+vault", "postgres+folder", "sqlite+vault", "sqlite+bucket", "postgres+bucket")
TRUST = 0.25  # Vault's. A bucket's is shortened to it.

_servers = {}  # By side, while a test runs.


def needs_folder(side, reason):
    """For a test that is about the files of "data" or of "keys" as such."""
    return pytest.mark.place(side, on_server=False, reason=reason)


def needs_server(side, reason):
    return pytest.mark.place(side, on_server=True, reason=reason)


def sides_on_servers(pair):
    return [
        side for side, kind in zip(("data", "keys"), pair.split("+"), strict=True) if kind not in ("sqlite", "folder")
    ]


def on_server(side):
    return side in _servers


def remote(folder):
    """The place on a server that this side stands for. None for a real folder."""
    if server := _servers.get(folder.name):
        return server.place(f"home_{sha256(os.fsencode(folder.parent.absolute())).hexdigest()[:16]}")
    return None


def address(home):
    """The home and the keys as a user would give them."""
    data, keys = remote(home / "data"), remote(home / "keys")
    return data.url if data else str(home), keys.url if keys else str(home / "keys")


def options(home):
    data, keys = address(home)
    return ["--home", data, "--keys", keys]


def files(folder):
    """All that a side, a copy of one or a whole home holds, by name."""
    if place := remote(folder):
        return place.dump()
    found = {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*") if path.is_file()}
    for side in _servers:
        found |= {f"{side}/{name}": content for name, content in remote(folder / side).dump().items()}
    return found


def await_labels():
    """A client sends some in the background. The tests' copies and restores are not atomic, as a server's are."""
    for thread in threading.enumerate():
        if thread.name in ("unghost-keys-labels", "unghost-keys-later"):
            thread.join()


def await_trust():
    """A client hears of every forget at once, but of what others do to its key server only within this time."""
    if on_server("keys"):
        time.sleep(TRUST)


def await_dead_clients():
    if database := _servers.get("data"):
        database.await_unlocked()


@contextmanager
def serving(servers, root):
    """Meanwhile every home below `root` has these sides on these servers."""
    from unghost.store import locations  # The reader uses this module, and nothing of unghost.

    def locate(home, keys, real=locations.locate):
        below = isinstance(home, Path) and home.absolute().is_relative_to(root)
        return real(*address(home)) if below and keys is None else real(home, keys)

    _servers.update(servers)
    try:
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(locations, "locate", locate)
            yield
    finally:
        _servers.clear()
        for server in servers.values():
            server.clear()
    made = [side for side, name in (("data", "memory.db"), ("keys", "keyring")) if any(root.glob(f"*/{side}/{name}"))]
    assert not servers.keys() & made, "The test used a folder where this pair has a server."
