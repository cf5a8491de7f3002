"""What is particular to keys in Vault."""

import io
import subprocess
import time
from collections import Counter
from types import SimpleNamespace

import pytest

import unghost
from unghost.keyring.vault import address, client
from unghost.keyring.vault.client import Client

from support import ROOT, codes, contents, everything_in, posix_only, problems
from support.raft import raft
from support.reader import recoverable
from support.sides.vault import Secrets
from support.stores.langgraph_postgres import free_port, wait_for
from support.vault import TOKEN, environment, program

pytestmark = posix_only
POLICY = (ROOT / "deploy/policy.hcl").read_text()


def opened(urls, snapshots="snapshots=none", **options):
    return unghost.open(urls.home, keys=urls.keys.replace("snapshots=none", snapshots), **options)


def test_a_bulk_forget_writes_each_page_once_and_leaves_no_older_version(cluster_home, vault, monkeypatch):
    written, real = Counter(), Client.write
    with opened(cluster_home) as memory:
        memory.write_many(((str(n), n) for n in range(1000)), subjects=["alice"])
        memory.doctor()  # It sends the labels.
        monkeypatch.setattr(
            Client, "write", lambda self, name, *rest: written.update([name]) or real(self, name, *rest)
        )
        assert (memory.forget_subject("alice").count, memory.cases()) == (1000, [])
    pages = Counter(name.partition("@")[0] for name in Secrets(vault, cluster_home.name).dump() if "pages" in name)
    assert written == {"head": 1} | {f"pages/{number}": 1 for number in range(4)}
    assert set(pages.values()) == {1}


def test_no_client_can_use_a_cached_key_after_a_forget(cluster_home, monkeypatch):
    monkeypatch.setattr(Client, "timing", Client.timing._replace(trust=3600))
    with opened(cluster_home) as one, opened(cluster_home) as other:
        one.write("k", "secret")
        assert other.read("k") == "secret"
        [row] = other._home.read(lambda sides: list(sides.tables.all_current(None)))
        one.forget("k")
        assert other._home.read(lambda sides: sides.keyring.key(row.slot)) is None


def test_a_vault_that_keeps_older_versions_earns_no_erased(cluster_home, monkeypatch):
    real = Client._call

    def deaf(self, method, part, *rest, **options):
        return None if part == "destroy" else real(self, method, part, *rest, **options)

    with opened(cluster_home) as memory:
        memory.write("k", "secret")
        with monkeypatch.context() as patch:
            patch.setattr(Client, "_call", deaf)
            receipt = memory.forget("k")
        assert (receipt.status, codes(receipt)) == ("ghost", ["key-retained"])
        assert [each.status for each in memory.sweep().receipts] == ["erased"]


@pytest.mark.parametrize("part", ["data", "destroy"])
def test_a_call_that_names_a_version_is_not_repeated_after_an_outage(cluster_home, monkeypatch, part):
    """The outage may be a restore, after which that number is another version's, or the current one's."""
    methods, real = [], Client._request

    def flaky(self, method, path, *rest):
        if methods:
            methods.append(method)
        elif method == "post" and f"/{part}/" in path:
            methods.append("failed")
            raise client._Outage("does not answer")
        return real(self, method, path, *rest)

    with opened(cluster_home) as memory:
        memory.write("k", "secret")
        memory.doctor()
        monkeypatch.setattr(Client, "_request", flaky)
        assert (memory.forget("k").status, methods[:2]) == ("erased", ["failed", "get"])


@pytest.fixture
def mount(vault, cluster_home):
    """One of its own, with a slash in its path. `stored` is what Vault's storage holds of it, whatever it lists."""
    path, root = f"team/{cluster_home.name}", vault.client
    root.sys.enable_secrets_engine("kv", path=path, options={"version": "2"})
    wait_for(lambda: isinstance(root.adapter.get(f"/v1/{path}/config", raise_exception=False), dict))
    top = f"sys/raw/logical/{root.sys.list_mounted_secrets_engines()['data'][f'{path}/']['uuid']}/"

    def walk(folder):
        for name in root.list(folder)["data"]["keys"]:
            yield from walk(folder + name) if name.endswith("/") else [folder + name]

    def stored():
        names = [name for name in walk(top) if "/versions/" in name]
        return {name: root.adapter.get(f"/v1/{name}?encoding=base64")["data"]["value"] for name in names}

    def configure(**settings):
        root.write_data(f"{path}/config", data=settings)

    keys = cluster_home.keys.replace("/secret/", f"/{path.replace('/', '%2F')}/")
    return SimpleNamespace(path=path, urls=cluster_home._replace(keys=keys), stored=stored, configure=configure)


def pages_in(mount):
    return {name: value for name, value in mount.stored().items() if len(value) > 20_000}


@pytest.mark.parametrize(
    ("part", "failure"), [("destroy", "outage"), ("destroy", "lasting"), ("data", "outage"), ("data", "warning")]
)
def test_a_version_that_is_gone_only_from_the_metadata_is_destroyed_again(mount, vault, monkeypatch, part, failure):
    """Vault writes the metadata first and then deletes, both when it destroys and when it prunes."""
    real, failed = Client._request, []

    def halfway(self, method, path, *rest):
        if failed and failure == "lasting":
            raise self.error("does not answer")
        if failed or method != "post" or f"/{part}/" not in path or "/pages/" not in path:
            return real(self, method, path, *rest)
        before, answer = pages_in(mount), real(self, method, path, *rest)
        if part == "destroy" and rest[0]["versions"] == [2]:  # The one before the current is always named.
            return answer
        failed.extend(before.keys() - pages_in(mount).keys())
        for name in failed:
            vault.client.write_data(name, data={"value": before[name], "encoding": "base64"})
        if failure == "warning":
            return answer | {"warnings": ["error occurred when cleaning up old versions"]}
        raise client._Outage("does not answer")

    mount.configure(max_versions=2 if part == "data" else 10, cas_required=True)
    with opened(mount.urls) as memory:
        memory.write_many([("k", "secret"), ("other", 1)])
        memory.doctor()
        with monkeypatch.context() as patch:
            patch.setattr(Client, "_request", halfway)
            assert memory.forget("k").complete == (failure != "lasting")
    with opened(mount.urls) as memory:
        assert (memory.cases(), memory.receipts()[-1].status, memory.read("other")) == ([], "erased", 1)
    assert (len(failed), len(pages_in(mount))) == (1, 1)


def test_a_rate_limit_is_waited_out(mount, vault):
    with opened(mount.urls) as memory:
        memory.write("k", "secret")
        memory.doctor()
        vault.client.write_data("sys/quotas/rate-limit/slow", data={"path": mount.path, "rate": 1, "interval": "1s"})
        keyring = memory._home.read(lambda sides: sides.keyring)
        version, head = keyring.store.read("head")
        assert keyring.store.write("head", head, version) == version + 1


def answering(monkeypatch, status, headers):
    """Every request gets this answer, and none is sent. Returns their URLs."""
    requests, asked = pytest.importorskip("requests"), []

    def send(self, request, **_):
        asked.append(request.url)
        answer = requests.Response()
        answer.status_code, answer.url, answer.request, answer.raw = status, request.url, request, io.BytesIO(b"<p>")
        answer.headers.update(headers)
        return answer

    monkeypatch.setattr(requests.adapters.HTTPAdapter, "send", send)
    monkeypatch.setenv("VAULT_TOKEN", TOKEN)
    return asked


@pytest.mark.parametrize(
    ("scheme", "status", "to", "told"),
    [
        ("https", 307, "http://127.0.0.1:1/", "unencrypted"),
        ("http", 307, "http://vault.invalid/", "unencrypted"),
        ("https", 302, "https://127.0.0.1:1/", "not as Vault does"),
        ("https", 404, "", "not as Vault does"),
        ("https", 200, "", "not as Vault does"),
    ],
)
def test_an_unsafe_redirect_or_a_proxys_page_is_an_error(vault, tmp_path, monkeypatch, scheme, status, to, told):
    asked = answering(monkeypatch, status, {"Location": to})
    with pytest.raises(unghost.KeyringError, match=told):
        unghost.open(tmp_path / "home", keys=f"vault+{scheme}://{vault.address}/secret/a?timeout=1s")
    assert all(vault.address in url for url in asked)


def test_a_restored_snapshot_and_a_seal(tmp_path, cluster_home):
    def copy(name, dump):
        (tmp_path / name).mkdir()
        for file, content in dump.items():
            (tmp_path / name / file).write_bytes(content)
        return tmp_path / name

    with raft(tmp_path) as server:
        [node] = server.nodes
        keys, secrets = node.url("unghost", "snapshots=none&timeout=1s&reserve=1024"), Secrets(node, "unghost")
        with unghost.open(tmp_path / "home", keys=keys) as memory:
            memory.write_many([("k", "secret"), ("other", "bystander")])
            old = copy("data", {file.name: file.read_bytes() for file in (tmp_path / "home/data").iterdir()})
            snapshot = server.snapshot()
            memory.forget("k")
            memory.write_many((str(n), n) for n in range(400))
            server.restore(snapshot)
            assert recoverable(old, copy("revived", secrets.dump())) == ["bystander", "secret"]
            assert memory.read("399") == 399  # Its key was made ahead.
            assert recoverable(old, copy("again", secrets.dump())) == ["bystander"]
            server.seal()
            for call in (memory.read, memory.forget):
                with pytest.raises(unghost.KeyringError, match="is sealed"):
                    call("other")
            server.unseal(node)
            server.await_serving()
            time.sleep(client._REST)
            assert (len(contents(memory)), problems(memory)) == (401, [])


def token_for(vault, policy, name, **options):
    vault.client.sys.create_or_update_policy(name, policy.replace("/unghost/", f"/{name}/"))
    return vault.client.auth.token.create(policies=[name], no_default_policy=True, **options)["auth"]["client_token"]


def test_the_written_policy_is_enough_and_the_token_is_renewed(cluster_home, vault, cli, monkeypatch):
    monkeypatch.setenv("VAULT_TOKEN", token := token_for(vault, POLICY, cluster_home.name, period="2s"))
    with opened(cluster_home) as memory:
        memory.write("k", "secret")
        first = vault.client.auth.token.lookup(token)["data"]["creation_time"]
        wait_for(lambda: vault.client.auth.token.lookup(token)["data"].get("last_renewal_time", 0) > first + 2)
        assert cli("keys", "rotate", "--home", cluster_home.home, "--keys", cluster_home.keys).code == 0
        assert (memory.forget("k").status, problems(memory)) == ("erased", [])


@pytest.mark.parametrize(
    "without",
    [('"create", ', ""), ('"read", ', ""), (', "update"', "")],
)
def test_every_right_in_the_policy_is_needed(cluster_home, vault, monkeypatch, without):
    monkeypatch.setenv("VAULT_TOKEN", token_for(vault, POLICY.replace(*without), cluster_home.name))

    def forget():
        with opened(cluster_home) as memory:
            memory.write("k", "secret")
            assert not memory.forget("k").complete
            memory.doctor()

    with pytest.raises(unghost.KeyringError, match="its policy may lack"):
        forget()


@pytest.mark.parametrize("without", ["secret/destroy", "secret/metadata"])
def test_without_the_rights_on_versions_it_serves_but_earns_no_erased(cluster_home, vault, monkeypatch, without):
    monkeypatch.setenv("VAULT_TOKEN", token_for(vault, POLICY.replace(without, "x"), cluster_home.name))
    with opened(cluster_home) as memory:
        memory.write("k", "secret")
        assert codes(memory.forget("k")) == ["key-retained"]
        assert problems(memory) == ["cases"]


def test_tls_is_verified(tmp_path, monkeypatch):
    listen, authority = f"127.0.0.1:{free_port()}", tmp_path / "vault-ca.pem"
    options = [f"-dev-root-token-id={TOKEN}", f"-dev-listen-address={listen}", "-dev-no-store-token"]
    command = [program(), "server", "-dev-tls", f"-dev-tls-cert-dir={tmp_path}", *options]
    keys, quiet = f"vault+https://{listen}/secret/unghost?snapshots=none&reserve=0", subprocess.DEVNULL
    monkeypatch.setenv("VAULT_TOKEN", TOKEN)
    monkeypatch.delenv("VAULT_CACERT", raising=False)
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE, stderr=quiet) as process:
        try:
            next(line for line in process.stdout if b"Root Token" in line)
            with pytest.raises(unghost.KeyringError, match="cannot be verified"):
                unghost.open(tmp_path / "home", keys=keys)
            monkeypatch.setenv("VAULT_CACERT", str(authority))
            with unghost.open(tmp_path / "home", keys=keys) as memory:
                memory.write("k", 1)
                assert memory.forget("k").status == "erased"
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("url", "told"),
    [
        ("vault+http://vault.invalid/secret/unghost", "loopback only"),
        ("vault+http://me:hunter2@{address}/secret/unghost", "VAULT_TOKEN"),
        ("vault+http://{address}/secret", "a mount and a path"),
        ("vault+http://{address}/secret/../sys", "a mount and a path"),
        ("vault+http://{address}/secret/a?snapshot=7d", "snapshots"),
        ("vault+http://{address}/secret/a?snapshots=7", "'snapshots'"),
        ("vault+http://{address}/secret/a?token=hunter2", "unknown option"),
        ("vault+http://{address}/nothing/a", "no KV version 2 mount.*%2F"),
    ],
)
def test_a_bad_url_is_explained_without_its_secret(tmp_path, vault, monkeypatch, url, told):
    monkeypatch.setenv("VAULT_TOKEN", TOKEN)
    with pytest.raises(unghost.Error, match=told) as raised:
        unghost.open(tmp_path / "home", keys=url.format(address=vault.address))
    assert ("hunter2" in everything_in(raised.value), (tmp_path / "home").exists()) == (False, False)


@pytest.mark.parametrize(
    "url",
    [
        "vault+ftp://host/secret/a",
        "vault+https:///secret/a",
        "vault+https://host/secret/a#snapshots=7d",
        "vault+https://host/secret/a?snapshots=7d&Snapshots=none",
        "vault+https://host/secret/a?snapshots=",
        "vault+https://host/secret/a?reserve=-1",
        "vault+https://host/secret/a?reserve=999999999",
    ],
)
def test_a_url_that_is_unclear_about_its_options_is_refused(url):
    with pytest.raises(unghost.InvalidInput):
        address.parse(url)


def test_each_option_is_read_and_none_stands_in_for_snapshots():
    parsed = address.parse("vault+https://host/secret/a?timeout=9s&reserve=5")
    assert (parsed.snapshots, parsed.timeout, parsed.reserve) == (None, 9, 5)


@pytest.mark.parametrize(
    ("to", "private"), [("https://leader/", True), ("http://localhost:1/", True), ("ftp://localhost/", False)]
)
def test_where_a_redirect_may_lead(to, private):
    assert address.is_private(to, address.parse("vault+http://localhost/secret/a")) == private
