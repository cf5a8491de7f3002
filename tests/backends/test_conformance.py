"""Every real store, through the guard, the probe and the command line."""

import json
from contextlib import closing

import pytest

import unghost
from unghost.guard import probe
from unghost.guard.client import BackendClient
from unghost.testing import check_backend

from support.residue import OF_PEOPLE, STORES, measure, measure_people, start

each_store = pytest.mark.parametrize("name", STORES)


@each_store
def test_it_conforms_and_a_probe_finds_what_its_own_delete_leaves(name, tmp_path, cli):
    with start(name, tmp_path) as store:
        with closing(unghost.connect(store.url)) as backend:
            check_backend(backend, records=25)
            [bystander] = probe.make_canaries(site := BackendClient(backend), ("bystander",), 1)
            site.write(bystander.name, bystander.value)
            before = site.read(bystander.name)
        ran = cli("probe", store.url, "--json")
        assert (ran.code, ran.json["seen_before"], ran.json["undeleted"], ran.json["gaps"]) == (1, 20, 0, [])
        assert ran.json["left"] > 0
        assert None not in ran.json["lag_ms"].values()
        with closing(unghost.connect(store.url)) as backend:
            assert BackendClient(backend).read(bystander.name) == before


@each_store
def test_the_residue_table(name, tmp_path):
    row = measure(name, tmp_path, count=8, fillers=16)
    assert row.after_delete > 0
    assert (row.status, row.after_purge, row.bystanders_lost) == ("erased", 0, 0)


@pytest.mark.parametrize("name", [name for name in OF_PEOPLE if name not in ("chats", "sessions")])
def test_the_residue_table_of_the_stores_that_are_only_forgotten_in(name, tmp_path):
    row = measure_people(name, tmp_path, count=3, fillers=4)
    assert (row.after_delete, row.status, row.after_purge, row.bystanders_lost) == (3, "erased", 0, 0)


def test_one_receipt_over_several_back_ends(tmp_path, cli):
    for folder in "ab":
        (tmp_path / folder).mkdir()
    with start("redis", tmp_path / "a") as one, start("langgraph_sqlite", tmp_path / "b") as other:
        for url in (one.url, other.url):
            with closing(unghost.connect(url)) as backend:
                backend.write(
                    "address",
                    {"text": "12 Alder Lane, Denver"} if url == other.url else "12 Alder Lane, Denver",
                    namespace=("users", "alice"),
                )
                backend.write("address", backend.canary("7 Birch Road, Oslo"), namespace=("users", "bob"))
        both = ["--backend", one.url, "--backend", other.url]
        assert cli("forget", "--ns", "users/alice", *both).code == 2  # Two records, and no --yes.
        first = cli("forget", "--ns", "users/alice", *both, "--yes", "--json")
        assert (first.code, first.json["status"], first.json["count"]) == (1, "ghost", 2)
        assert not any(secret in first.out for secret in ("alice", "Alder", str(tmp_path)))

        assert cli("sweep", "--backend", one.url, "--purge", "--no-backups").code == 1
        assert [case["status"] for case in cli("cases", "--json").json] == ["ghost"]
        swept = cli("sweep", *both, "--purge", "--no-backups", "--json")
        assert (swept.code, [(each["status"], each["count"]) for each in swept.json["receipts"]]) == (
            0,
            [("erased", 2)],
        )
        receipt = json.dumps(swept.json["receipts"][0]).encode()
        assert cli("verify", "-", "--require", "erased", stdin=receipt).code == 0
        assert cli("forget", "--ns", "users", *both, "--dry-run", "--json").json["count"] == 2
