"""Fixtures: PostgreSQL and Vault, each started once for all the tests of a process."""

import os
from typing import NamedTuple

import pytest

from .stores.langgraph_postgres import cluster
from .vault import TOKEN, dev_server


class Urls(NamedTuple):
    home: str
    keys: str
    name: str  # Of the schema, and of the path in Vault.


@pytest.fixture(scope="session")
def postgres(tmp_path_factory):
    with cluster(tmp_path_factory.mktemp("postgres"), max_connections=100) as started:
        yield started.primary


@pytest.fixture(scope="session")
def vault():
    with dev_server() as started:
        yield started


@pytest.fixture
def cluster_home(postgres, vault, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN", TOKEN)
    name = f"home_{os.urandom(6).hex()}"
    return Urls(f"{postgres.dsn}?schema={name}", vault.url(name), name)
