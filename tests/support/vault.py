"""Vault on loopback."""

import os
import shutil
import subprocess
from contextlib import contextmanager, suppress

import pytest

from . import ROOT
from .stores import missing
from .stores.langgraph_postgres import free_port, wait_for

TOKEN = "test-root"


def program():
    """On the path, or where `.ci/run` puts it."""
    return shutil.which("vault") or shutil.which("vault", path=ROOT / ".servers" / "bin") or missing("Vault")


def environment():
    return {name: value for name, value in os.environ.items() if not name.startswith("VAULT_")}


class DevServer:
    """In memory and unsealed, with KV v2 at secret/."""

    def __init__(self, port):
        self.address = f"127.0.0.1:{port}"
        self.client = pytest.importorskip("hvac").Client(f"http://{self.address}", TOKEN)
        self.client.adapter.session.trust_env = False

    def url(self, path, options="snapshots=none&reserve=0"):
        return f"vault+http://{self.address}/secret/{path}?{options}"

    def is_ready(self):
        with suppress(OSError, pytest.importorskip("hvac").exceptions.VaultError):
            return self.client.secrets.kv.v2.create_or_update_secret("ready", {"ready": True})
        return False


@contextmanager
def dev_server():
    server = DevServer(free_port())
    options = [f"-dev-root-token-id={TOKEN}", f"-dev-listen-address={server.address}", "-dev-no-store-token"]
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    with subprocess.Popen([program(), "server", "-dev", *options], env=environment(), **quiet) as process:
        try:
            wait_for(server.is_ready)
            yield server
        finally:
            process.kill()
