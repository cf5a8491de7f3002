"""A home's keys as a path in Vault. A copy has every version that is not destroyed, as NAME@VERSION."""

import base64
import json
from contextlib import suppress
from dataclasses import dataclass

from hvac.exceptions import InvalidPath

SLOTS = 256


class Vault:
    def __init__(self, server):
        self.server = server

    def place(self, name):
        return Secrets(self.server, name)

    def clear(self):
        """No two tests share a path, and Vault's memory goes with it."""


@dataclass(frozen=True)
class Secrets:
    server: object
    name: str

    @property
    def url(self):
        return self.server.url(self.name)

    @property
    def _kv(self):
        return self.server.client.secrets.kv.v2

    def read(self, name, version=None):
        return self._kv.read_secret_version(f"{self.name}/{name}", version, raise_on_deleted_version=True)["data"][
            "data"
        ]

    def write(self, name, data):
        self._kv.create_or_update_secret(f"{self.name}/{name}", data)

    def change(self, name, **fields):
        self.write(name, self.read(name) | fields)

    def delete(self, name):
        """As `vault kv delete` does, so it can be undeleted."""
        self._kv.delete_latest_version_of_secret(f"{self.name}/{name}")

    def remove(self, *names):
        for name in names or self._names():
            self._kv.delete_metadata_and_all_versions(f"{self.name}/{name}")

    def slot(self, number):
        return base64.b64decode(self.read(f"pages/{number // SLOTS}")["slots"])[number % SLOTS * 64 :][:64]

    def put_slot(self, number, content):
        name, at = f"pages/{number // SLOTS}", number % SLOTS * 64
        raw = base64.b64decode(self.read(name)["slots"])
        self.change(name, slots=base64.b64encode(raw[:at] + content + raw[at + 64 :]).decode())

    def dump(self):
        """Only of the head, whose versions all have the same key, the last one will do."""
        found = {}
        for name in self._names():
            versions = self._kv.read_secret_metadata(f"{self.name}/{name}")["data"]["versions"]
            kept = sorted(int(number) for number, about in versions.items() if not about["destroyed"])
            for number in kept[-1:] if name == "head" else kept:
                found[f"{name.replace('/', '-')}@{number:06}"] = self._content(name, number, versions[str(number)])
        return found

    def load(self, dump):
        """As with a snapshot, the version numbers go back."""
        self.remove()
        for file, content in sorted(dump.items()):
            self.write(file.partition("@")[0].replace("-", "/"), json.loads(content))

    def _content(self, name, number, about):
        if not about["deletion_time"]:
            return json.dumps(self.read(name, number)).encode()
        self._kv.undelete_secret_versions(f"{self.name}/{name}", [number])
        content = json.dumps(self.read(name, number)).encode()
        self._kv.delete_secret_versions(f"{self.name}/{name}", [number])
        return content

    def _names(self, folder=""):
        with suppress(InvalidPath):
            listed = self._kv.list_secrets(f"{self.name}/{folder}")["data"]["keys"]
            below = (self._names(folder + each) if each.endswith("/") else [folder + each] for each in listed)
            return [name for names in below for name in names]
        return []
