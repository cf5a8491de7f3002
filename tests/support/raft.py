"""Vault on its own Raft storage, on loopback: one node or several, which can be sealed, killed and restored."""

import json
import subprocess
from contextlib import ExitStack, contextmanager, suppress

import pytest

from .stores.langgraph_postgres import free_port, wait_for
from .vault import TOKEN, environment, program


class Node:
    def __init__(self, folder):
        self.folder, self.address, self._process = folder, f"127.0.0.1:{free_port()}", None
        self.client = pytest.importorskip("hvac").Client(f"http://{self.address}", TOKEN)
        self.client.adapter.session.trust_env = False
        peers = f"127.0.0.1:{free_port()}"
        settings = {
            "storage": {"raft": {"path": str(folder), "node_id": folder.name, "performance_multiplier": "1"}},
            "listener": {"tcp": {"address": self.address, "cluster_address": peers, "tls_disable": True}},
            "api_addr": f"http://{self.address}",
            "cluster_addr": f"https://{peers}",
            "disable_mlock": True,
        }
        folder.mkdir(parents=True)
        (folder / "config.json").write_text(json.dumps(settings))

    def url(self, path, options="snapshots=none&reserve=0"):
        return f"vault+http://{self.address}/secret/{path}?{options}"

    def start(self):
        with (self.folder / "log").open("ab") as log:
            command = [program(), "server", f"-config={self.folder / 'config.json'}"]
            self._process = subprocess.Popen(command, env=environment(), stdout=log, stderr=log)

    def kill(self):
        if self._process:
            self._process.kill()
            self._process.wait()

    def ask(self, question):
        """None while the node cannot answer."""
        with suppress(OSError, pytest.importorskip("hvac").exceptions.VaultError):
            return question(self.client)
        return None

    def await_listening(self):
        wait_for(lambda: self.ask(lambda client: client.sys.read_seal_status()))

    def is_leader(self):
        return self.ask(lambda client: client.sys.read_leader_status()["is_self"])


class Raft:
    """Unsealed, with KV v2 at secret/, and `TOKEN` as a root token."""

    def __init__(self, nodes):
        self.nodes, first = nodes, nodes[0]
        for node in nodes:
            node.await_listening()
        made = first.client.sys.initialize(1, 1)
        self._key, first.client.token = made["keys"][0], made["root_token"]
        self.unseal(first)
        self.leader().client.auth.token.create(id=TOKEN, no_parent=True)
        first.client.token = TOKEN
        first.client.write_data("sys/storage/raft/autopilot/configuration", data={"server_stabilization_time": "1s"})
        first.client.sys.enable_secrets_engine("kv", path="secret", options={"version": "2"})
        for node in nodes[1:]:
            node.client.sys.join_raft_cluster(f"http://{first.address}")
            self.unseal(node)
        self.await_serving()

    def leader(self):
        found = []
        wait_for(lambda: found.extend(node for node in self.nodes if node.is_leader()) or found)
        return found[0]

    def await_serving(self, node=None):
        def write(client):
            return client.secrets.kv.v2.create_or_update_secret("ready", {"ready": True})

        wait_for(lambda: (node or self.leader()).ask(write))

    def await_voters(self):
        """A node that has joined gets its vote some seconds later. Until then the leader cannot be replaced."""

        def servers(client):
            return client.sys.read_raft_config()["data"]["config"]["servers"]

        wait_for(lambda: sum(each["voter"] for each in self.leader().ask(servers) or ()) == len(self.nodes))

    def seal(self):
        """Returns the node. Of several, another takes over."""
        (node := self.leader()).client.sys.seal()
        return node

    def unseal(self, node):
        node.await_listening()
        node.client.sys.submit_unseal_key(self._key)

    def snapshot(self):
        return self.leader().client.sys.take_raft_snapshot().content

    def restore(self, snapshot):
        """Vault answers before it has restored, so this waits until a secret that is newer has gone."""
        self.leader().client.secrets.kv.v2.create_or_update_secret("newer", {"newer": True})
        self.leader().client.sys.restore_raft_snapshot(snapshot)
        wait_for(lambda: "newer" not in (self.leader().ask(_listed) or ["newer"]))
        self.await_serving()


def _listed(client):
    return client.secrets.kv.v2.list_secrets("")["data"]["keys"]


@contextmanager
def raft(folder, count=1):
    with ExitStack() as stack:
        nodes = [Node(folder / f"vault{number}") for number in range(count)]
        for node in nodes:
            stack.callback(node.kill)
            node.start()
        yield Raft(nodes)
