"""A home's keys as a prefix in a versioned bucket. A copy has every version, as NAME@VERSION."""

import json
import os
from dataclasses import dataclass

from .vault import Secrets


class Bucket:
    def __init__(self, server):
        self.server, self.name = server, server.new_bucket(versioned=True)

    def place(self, name):
        return Objects(self.server, name, self.name)

    def clear(self):
        """No two tests share a prefix."""


@dataclass(frozen=True)
class Objects(Secrets):
    bucket: str

    @property
    def url(self):
        return f"s3://{self.bucket}/{self.name}?snapshots=none"

    def _at(self, name):
        return {"Bucket": self.bucket, "Key": f"{self.name}/{name}.json"}

    def _stored(self, name):
        try:
            return json.load(self.server.s3.get_object(**self._at(name))["Body"])
        except self.server.s3.exceptions.NoSuchKey:
            return {"version": 0}

    def read(self, name):
        return self._stored(name)["data"]

    def write(self, name, data):
        stored = {"format": 1, "version": self._stored(name)["version"] + 1, "nonce": os.urandom(8).hex(), "data": data}
        self.server.s3.put_object(**self._at(name), Body=json.dumps(stored))

    def delete(self, name):
        """It leaves a delete marker."""
        self.server.s3.delete_object(**self._at(name))

    def remove(self, *names):
        for prefix in [self._at(name)["Key"] for name in names] or [f"{self.name}/"]:
            for page in self.server.s3.get_paginator("list_object_versions").paginate(
                Bucket=self.bucket, Prefix=prefix
            ):
                for each in (*page.get("Versions", ()), *page.get("DeleteMarkers", ())):
                    self.server.s3.delete_object(Bucket=self.bucket, Key=each["Key"], VersionId=each["VersionId"])

    def dump(self):
        """Only of the head, whose versions all have the same key, the last one will do."""
        below = (self.server.versions(self.bucket, f"{self.name}/{start}") for start in ("pages/", "signing"))
        found = [
            (key[len(self.name) + 1 : -5], json.loads(content)) for each in below for (key, _), content in each.items()
        ]
        found += [("head", head)] if (head := self._stored("head"))["version"] else []
        return {
            f"{name.replace('/', '-')}@{each['version']:06}": json.dumps(each["data"]).encode() for name, each in found
        }
