"""Which tests `--sides` selects, and the servers that they get."""

from contextlib import closing

import pytest

from unghost.keyring.vault.client import Client

from support import bucket
from support.sides import TRUST, serving, sides_on_servers
from support.vault import TOKEN


def pytest_configure(config):
    config.addinivalue_line("markers", "place(side, on_server, reason): see needs_folder and needs_server")


def pytest_collection_modifyitems(config, items):
    servers = sides_on_servers(config.getoption("sides"))

    def fits(item):
        places = all((mark.args[0] in servers) == mark.kwargs["on_server"] for mark in item.iter_markers("place"))
        return places and (not servers or "home" in item.fixturenames)  # Any other would only run a second time.

    config.hook.pytest_deselected(items=[item for item in items if not fits(item)])
    items[:] = filter(fits, items)


@pytest.fixture(scope="session")
def data_server(postgres):
    from support.sides.postgres import Database

    database = Database(postgres)
    with closing(database.connection):
        yield database


@pytest.fixture(scope="session")
def keys_server(request):
    from support.sides.bucket import Bucket
    from support.sides.vault import Vault

    in_bucket = request.config.getoption("sides").endswith("bucket")
    return Bucket(request.getfixturevalue("s3")) if in_bucket else Vault(request.getfixturevalue("vault"))


@pytest.fixture
def pair(request, tmp_path, monkeypatch):
    sides = sides_on_servers(request.config.getoption("sides"))
    if not sides:
        yield
        return
    monkeypatch.setenv("VAULT_TOKEN", TOKEN)
    # The wait is for other clients' caches and labels. The command line is a second client beside `memory`.
    takeover = 0.3 if "cli" in request.fixturenames else 0
    monkeypatch.setattr(Client, "timing", Client.timing._replace(takeover=takeover))
    if request.config.getoption("sides").endswith("bucket"):
        bucket.use(request.getfixturevalue("s3").port, monkeypatch, trust=TRUST, labels=TRUST, takeover=takeover)
    with serving({side: request.getfixturevalue(f"{side}_server") for side in sides}, tmp_path):
        yield
