from typing import NamedTuple

import pytest

import unghost

from support import bucket
from support.sides.bucket import Objects


class Place(NamedTuple):
    """A home in a folder, whose keys are in a bucket of its own."""

    home: object
    objects: Objects

    @property
    def bucket(self):
        return self.objects.bucket

    @property
    def keys(self):
        return self.objects.url

    def open(self, options="snapshots=none", **arguments):
        return unghost.open(self.home, keys=self.keys.replace("snapshots=none", options), **arguments)


@pytest.fixture
def proxy(s3, monkeypatch):
    with bucket.proxied(s3.port) as started:
        bucket.use(started.port, monkeypatch, takeover=0)
        yield started


@pytest.fixture
def place(s3, proxy, home):
    return Place(home, Objects(s3, "keys", s3.new_bucket(versioned=True)))


@pytest.fixture
def filled(place, clock):
    with place.open(clock=clock) as memory:
        memory.write("a", "secret", subjects=["alice"])
        memory.write("b", "bystander", subjects=["bob"])
        yield memory
