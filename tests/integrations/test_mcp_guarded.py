"""The same tools on a foreign store."""

import json
from contextlib import closing

import pytest

pytest.importorskip("mcp")

import unghost
from unghost.integrations.mcp.stores import GuardedStore
from unghost.integrations.mcp.tenants import tenant
from unghost.testing import LaggingShard

from support import all_bytes
from support.mcp import in_process
from support.stores.redis import PERSISTENT, Server


@pytest.fixture
def shard():
    return LaggingShard()


@pytest.fixture
def guard(shard, home):
    with unghost.Guard(shard, home=home, backups=[], clock=shard.clock) as opened:
        yield opened


def codes(outcome):
    return {signal["code"] for signal in outcome["signals"]}


def test_a_forget_at_its_deadline_is_an_incomplete_answer_that_status_carries_on(guard, shard):
    with in_process(GuardedStore(guard, purge=True, max_wait_ms=50), None) as agent:
        agent("write", key="tz", value="America/Denver")
        agent("write", key="drink", value="Green tea from Denver")
        shard.clock.sleep(1)
        assert agent.keys("search", query="america") == ["tz"]

        first = agent("forget", key="tz")
        assert (first["complete"], "within-lag" in codes(first)) == (False, True)
        assert first["guidance"].startswith("NOT COMPLETE")
        assert "not complete" in first["summary"]
        assert shard.read("tz", replica=2) == "America/Denver"
        assert (agent("read", key="tz")["found"], agent.keys()) == (False, ["drink"])
        assert agent.keys("search", query="Denver") == ["drink"]
        assert "not yet verified" in agent.refusal("write", key="tz", value="UTC")

        shard.clock.sleep(1)
        later = agent("forget_status", receipt_id=first["receipt_id"])
        assert (later["status"], later["receipt_id"]) == ("erased", guard.receipts()[-1].id)
        assert not agent.tools()["memory_forget_status"].annotations.read_only_hint


def test_without_purge_a_ghost_stays_a_ghost(guard):
    with in_process(GuardedStore(guard, purge=False, max_wait_ms=2000), None) as agent:
        agent("write", key="tz", value="America/Denver")
        first = agent("forget", key="tz")
        assert (first["status"], first["complete"], "residue" in codes(first)) == ("ghost", False, True)
        assert agent("forget_status", receipt_id=first["receipt_id"]) == first


def test_a_purge_that_is_refused_leaves_the_status_incomplete(guard, shard, monkeypatch):
    def refuse():
        raise OSError("America/Denver")

    monkeypatch.setattr(shard, "purge", refuse)
    with in_process(GuardedStore(guard, purge=True, max_wait_ms=2000), None) as agent:
        agent("write", key="tz", value="America/Denver")
        later = agent("forget_status", receipt_id=agent("forget", key="tz")["receipt_id"])
    assert (later["complete"], "Denver" in json.dumps(later)) == (False, False)


def test_what_a_foreign_store_cannot_do_is_refused(guard):
    store = GuardedStore(guard, purge=False, max_wait_ms=0)
    with in_process(store, None) as agent:
        assert "takes no ttl" in agent.refusal("write", key="tz", value="UTC", ttl="1d")
        assert agent.keys() == []
    with pytest.raises(unghost.InvalidInput, match="subjects"):
        store.check(tenant(None, ["alice"]))
    with pytest.raises(unghost.InvalidInput, match="no namespaces"):
        store.check(tenant("users/alice"))


def test_on_redis_a_key_does_not_lead_into_another_namespace(tmp_path, home):
    with (
        Server(tmp_path / "redis", *PERSISTENT) as redis,
        closing(unghost.connect(redis.url)) as backend,
        unghost.Guard(backend, home=home, backups=[]) as guard,
        in_process(GuardedStore(guard, purge=True, max_wait_ms=10_000), "users") as agent,
    ):
        redis.client.mset({"users:bob:tz": "Europe/Oslo", b"users:\xff": "unnamed", "users:raw": b"\xff\x00"})
        redis.client.sadd("users:tags", "tea")
        for tool, more in [("read", {}), ("forget", {}), ("write", {"value": "UTC"})]:
            assert "another namespace" in agent.refusal(tool, key="bob:tz", **more)
        agent("write", key="tz", value="America/Denver")
        listed = {item["key"]: item["value"] for item in agent("list")["items"]}
        assert listed == {"raw": "/wA=", "tags": ["tea"], "tz": "America/Denver"}

        assert agent("forget", key="tz")["status"] == "erased"
        assert agent.keys("search", query="Denver Oslo") == []
        assert b"Denver" not in all_bytes(redis.folder)
        assert redis.client.get("users:bob:tz") == b"Europe/Oslo"
