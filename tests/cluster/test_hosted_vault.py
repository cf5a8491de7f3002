"""Vault as a hosted service has it: tokens that end, and standbys whose reads lag."""

import re
import threading
import time
from contextlib import ExitStack, closing

import pytest

import unghost
from unghost.keyring.vault import address
from unghost.keyring.vault.client import Client
from unghost.ledger.chain import Event

from support import ROOT, posix_only, problems
from support.bucket import proxied
from support.sides.vault import Secrets
from support.stores.langgraph_postgres import wait_for

pytestmark = posix_only
POLICY = (ROOT / "deploy/policy.hcl").read_text()
LAG = 0.2


# The token's end


@pytest.fixture
def use_token(vault, cluster_home, monkeypatch):
    def use(*, lookup, role=None, **options):
        name, root = cluster_home.name, vault.client
        policy = POLICY if lookup else re.sub(".*lookup-self.*", "", POLICY)
        root.sys.create_or_update_policy(name, policy.replace("/unghost/", f"/{name}/"))
        if role:
            root.sys.enable_auth_method("approle", path=name)
            root.write_data(
                f"auth/{name}/role/app", data={"token_policies": name, "token_no_default_policy": True, **role}
            )
            ids = root.read(f"auth/{name}/role/app/role-id")["data"]
            secret = root.write_data(f"auth/{name}/role/app/secret-id")["data"]["secret_id"]
            made = root.write_data(f"auth/{name}/login", data=ids | {"secret_id": secret})
        else:
            made = root.auth.token.create(policies=[name], no_default_policy=True, **options)
        monkeypatch.setenv("VAULT_TOKEN", made["auth"]["client_token"])
        return made["auth"]["client_token"]

    return use


def remark(urls):
    with closing(Client(address.parse(urls.keys))) as client:
        [found] = client.remarks()
    return found


@pytest.mark.parametrize(
    ("token", "lookup", "told"),
    [
        ({"role": {"token_ttl": "1h", "token_max_ttl": "60h"}}, False, "maximum TTL in 2 days"),
        ({"role": {"token_ttl": "1h", "token_max_ttl": "60h"}}, True, "maximum TTL in 2 days"),
        ({"ttl": "1h", "explicit_max_ttl": "60h"}, False, "maximum TTL in 2 days"),
        ({"period": "1h", "explicit_max_ttl": "60h"}, True, "maximum TTL in 2 days"),
        ({"ttl": "90m", "type": "batch"}, True, "cannot be renewed, and ends in 1 hour"),
        ({"ttl": "90m", "renewable": False}, True, "cannot be renewed, and ends in 1 hour"),
        ({"ttl": "90m", "type": "batch"}, False, "cannot be renewed.*lookup-self"),
    ],
)
def test_a_token_that_will_end_earns_advice(cluster_home, use_token, token, lookup, told):
    use_token(lookup=lookup, **token)
    found = remark(cluster_home)
    assert found.ok
    assert found.advice
    assert re.search(f"{told}.*Use a periodic token", found.detail)


@pytest.mark.parametrize("token", [None, {"period": "1h"}, {"role": {"token_period": "1h"}}])
def test_a_root_or_periodic_token_earns_none(cluster_home, use_token, token):
    if token:
        use_token(lookup=False, **token)
    assert not remark(cluster_home).advice


def test_asking_for_the_end_leaves_the_lease_as_short_as_it_was(cluster_home, vault, use_token):
    token = use_token(lookup=False, ttl="1h")
    remark(cluster_home)
    assert 3500 < vault.client.auth.token.lookup(token)["data"]["ttl"] <= 3600


def test_a_near_end_is_logged_once_and_doctor_names_it(cluster_home, use_token, caplog):
    use_token(lookup=False, role={"token_max_ttl": "10s"})
    with cluster_home.open() as memory, cluster_home.open():
        [finding] = [each for each in memory.doctor() if each.check == "key token"]
        wait_for(lambda: caplog.records)
    assert re.search(r"maximum TTL in \d+ seconds", finding.detail)
    assert [(each.name, "token ends in" in each.message) for each in caplog.records] == [("unghost", True)]


# Stale standbys


class Standby:
    """A proxy's rule that answers reads as Vault would have `lag` seconds ago, whatever their headers say."""

    def __init__(self):
        self.lag, self._lock, self._before = LAG, threading.Lock(), {}

    def hold_back(self, name):
        """Let the last write of this secret arrive only `lag` seconds from now."""
        for path, older in self._before.items():
            if path.endswith(f"/{name}"):
                older[:] = [(time.monotonic(), older[-1][1])]

    def __call__(self, request, forward):
        if not (found := re.fullmatch("/v1/secret/(?:data|metadata|destroy)/(.*)", request.path)):
            return forward(request)
        with self._lock:
            if request.method == "GET":
                since = time.monotonic() - self.lag
                older = (answer for until, answer in self._before.get(request.path, ()) if until > since)
                return next(older, None) or forward(request)
            paths = [f"/v1/secret/{part}/{found[1]}" for part in ("data", "metadata")]
            headers = {"X-Vault-Token": request.headers["X-Vault-Token"]}
            before = {p: forward(request._replace(method="GET", path=p, headers=headers, body=b"")) for p in paths}
            answer = forward(request)
            for path, old in before.items():
                self._before.setdefault(path, []).append((time.monotonic(), old))
            return answer


@pytest.fixture
def standby():
    return Standby()


@pytest.fixture(params=["sqlite", "postgres"])
def connect(request, cluster_home, vault, standby, tmp_path):
    """Each client has an address of its own, so that it knows as little of the others as another process would."""

    def connect():
        proxy = stack.enter_context(proxied(int(vault.address.rpartition(":")[2])))
        proxy.rule = standby
        keys = cluster_home.keys.replace(vault.address, f"127.0.0.1:{proxy.port}")
        home = tmp_path / "home" if request.param == "sqlite" else cluster_home.home
        return stack.enter_context(unghost.open(home, keys=keys))

    with ExitStack() as stack:
        yield connect


def alarms(memory):
    def count(storage):
        return storage.engine.rows("SELECT event FROM ledger WHERE event IN ('keys-revived', 'restored')")

    return [event for (event,) in memory._home.read(count)]


def test_clients_work_through_a_standby_that_lags(connect):
    one, other = connect(), connect()
    one.write("a", "secret", subjects=["alice"])
    other.write("b", {"text": "Bob met Carol"}, subjects=["bob"])
    one.write_many((str(n), n) for n in range(300))
    assert other.read("299") == 299
    assert other.read("a") == "secret"
    assert one.forget_subject("alice").status == "erased"
    assert other.forget("1").status == "erased"
    assert one.forget_mentions("Carol", subject="bob").status == "erased"
    one.close()
    again = connect()
    assert "Carol" not in again.read("b")["text"]
    assert problems(again) == []
    assert alarms(again) == []


@pytest.mark.parametrize("meanwhile", ["nothing", "another entry"])
def test_no_client_keeps_the_key_of_a_forget_that_returned(connect, standby, meanwhile):
    standby.lag = 0
    one, other = connect(), connect()
    one.write("k", "secret")
    [row] = other._home.read(lambda sides: list(sides.tables.all_current(None)))
    assert other._home.read(lambda sides: sides.keyring.key(row.slot))
    standby.lag = LAG
    one.forget("k")
    with one._home.exclusive() as storage:  # So the other cannot recover.
        if meanwhile == "another entry":
            with storage.transaction():
                storage.journal.append(Event.RESTORE_FINISHED)
        standby.hold_back("head")
        assert other._home.read(lambda sides: sides.keyring.key(row.slot)) is None


def test_a_restored_snapshot_is_still_noticed(connect, standby, vault, cluster_home):
    standby.lag = 0
    memory, secrets = connect(), Secrets(vault, cluster_home.name)
    memory.write_many([("k", "secret"), ("other", "bystander")])
    memory.doctor()
    snapshot = secrets.dump()
    memory.forget("k")
    secrets.load(snapshot)
    standby.lag = LAG
    time.sleep(Client.timing.trust)
    assert memory.read("other") == "bystander"
    assert alarms(memory) == ["keys-revived"]


@pytest.mark.parametrize("connect", ["postgres"], indirect=True)
def test_a_lag_beyond_the_bound_is_an_error_and_no_alarm(connect, standby):
    standby.lag = 0
    one, other = connect(), connect()
    one.write_many([("k", "secret"), ("other", "bystander")])
    one.doctor()
    assert other.read("k") == "secret"
    one.forget("k")
    standby.lag = 3600
    standby.hold_back("head")
    with pytest.raises(unghost.KeyringError, match="out of date"):
        other.forget("other")
    standby.lag = 0
    assert alarms(other) == []
