"""One Vault node on Raft. Its unseal key and root token lie beside it, which is fit only for a trial."""

import json
import signal
from contextlib import suppress
from pathlib import Path
from shlex import quote

import hvac
from processes import Server, find, from_conda, write_private

POLICY = Path(__file__).with_name("policy.hcl")
PORTS = ("vault", "raft")


def program():
    return find("vault", advice=f"Get it with `{from_conda('vault')}`, or put HashiCorp's on the PATH.")


def server(folder):
    return Server(folder, "vault", folder / "vault" / "config.json", signal.SIGTERM)


def start(folder, ports):
    """Returns the keys' URL."""
    node, address = server(folder), f"127.0.0.1:{ports['vault']}"
    _configure(node.mark, address, f"127.0.0.1:{ports['raft']}")
    client = hvac.Client(f"http://{address}", token="")
    client.adapter.session.trust_env = False
    command = [program(), "server", "-config", node.mark]
    node.start(command, ports["vault"], lambda: _is_open(client, node.mark.parent), {})
    if "secret/" not in client.sys.list_mounted_secrets_engines()["data"]:
        client.sys.enable_secrets_engine("kv", "secret", options={"version": "2"})
    client.sys.create_or_update_policy("unghost", POLICY.read_text())
    _provide_token(client, folder / "token")
    return f"vault+http://{address}/secret/unghost?snapshots=none"


def exports(folder, ports):
    return [f'export VAULT_TOKEN="$(cat {quote(str(folder / "token"))})"']


def _configure(path, address, raft):
    path.parent.mkdir(mode=0o700, exist_ok=True)
    config = {
        "storage": {"raft": {"path": str(path.parent), "node_id": "local", "performance_multiplier": "1"}},
        "listener": [{"tcp": {"address": address, "cluster_address": raft, "tls_disable": True}}],
        "api_addr": f"http://{address}",
        "cluster_addr": f"https://{raft}",
        "disable_mlock": True,
    }
    path.write_text(json.dumps(config, indent=2))


def _is_open(client, folder):
    """Takes the next step towards an unsealed leader."""
    with suppress(OSError, hvac.exceptions.VaultError):
        if not client.sys.is_initialized():
            made = client.sys.initialize(secret_shares=1, secret_threshold=1)
            write_private(folder / "unseal-key", made["keys"][0])
            write_private(folder / "root-token", made["root_token"])
        if client.sys.is_sealed():
            client.sys.submit_unseal_key((folder / "unseal-key").read_text())
        client.token = (folder / "root-token").read_text()
        return client.sys.read_leader_status()["is_self"] and client.is_authenticated()
    return False


def _provide_token(client, path):
    """The same one as before, unless it has expired."""
    with suppress(FileNotFoundError, hvac.exceptions.VaultError):
        client.auth.token.renew(path.read_text())
        return
    made = client.auth.token.create(policies=["unghost"], no_default_policy=True, no_parent=True, period="768h")
    write_private(path, made["auth"]["client_token"])
