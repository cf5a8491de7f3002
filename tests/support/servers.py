"""Fixtures: PostgreSQL, Vault and an S3 server, each started once for all the tests of a process."""

import os
from contextlib import suppress
from typing import NamedTuple

import pytest

import unghost

from .bucket import starting_seaweedfs
from .pooler import pgbouncer
from .stores.langgraph_postgres import cluster
from .vault import TOKEN, dev_server


class Urls(NamedTuple):
    home: str
    keys: str
    name: str  # Of the schema, and of the path in Vault.

    def open(self, options="", **arguments):
        return unghost.open(self.home + options, keys=self.keys, **arguments)


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("postgres"), max_connections=100) as started:
        yield started.primary


@pytest.fixture(scope="session")
def vault():
    with dev_server() as started:
        yield started


@pytest.fixture(scope="session")
def starting_s3(tmp_path_factory):
    with starting_seaweedfs(tmp_path_factory.mktemp("s3")) as when_ready:
        yield when_ready


@pytest.fixture(scope="session", autouse=True)
def start_s3_early(request):
    """Start the S3 server before the first test, since it refuses writes for 15 s and no setting shortens that."""
    if any("s3" in item.fixturenames for item in request.session.items):
        with suppress(pytest.skip.Exception, pytest.fail.Exception):  # Pytest raises it again for the tests that ask.
            request.getfixturevalue("starting_s3")


@pytest.fixture(scope="session")
def s3(starting_s3):
    return starting_s3()


@pytest.fixture
def cluster_home(postgres, vault, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN", TOKEN)
    name = f"home_{os.urandom(6).hex()}"
    return Urls(f"{postgres.dsn}?schema={name}", vault.url(name), name)


@pytest.fixture(scope="session")
def pooler(postgres):
    with pgbouncer(postgres.folder.parent, postgres, "transaction") as url:
        yield url


@pytest.fixture(params=["direct", "pooled"])
def either_way(request, cluster_home):
    """A cluster's home, reached directly and through a pooler in transaction mode."""
    if request.param == "direct":
        return cluster_home
    return cluster_home._replace(home=f"{request.getfixturevalue('pooler')}?schema={cluster_home.name}")
