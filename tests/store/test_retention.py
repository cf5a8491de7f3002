import pytest

import unghost

from support import DAY, contents, copy_of, put_back, sql
from support.reader import recoverable


@pytest.fixture(autouse=True)
def two_records(memory):
    memory.write("k", "brief", ttl="1d")
    memory.write("kept", "bystander")


def test_an_expired_record_is_invisible_at_once_and_nothing_renews_it(memory, clock):
    clock.advance(DAY - 1)
    assert memory.read("k") == "brief"
    clock.advance(1)
    assert (memory.read("k"), memory.get("k"), contents(memory)) == (None, None, {"kept": "bystander"})
    assert (memory.renew("k", "1d"), memory.renew("k", None)) == (False, False)
    with pytest.raises(unghost.VersionConflict):
        memory.write("k", "again", if_version=1)
    assert memory.read("k") is None


def test_an_update_keeps_the_expiry_unless_given_one(memory, clock):
    expiry = memory.get("k").expires_at
    clock.advance(100)
    memory.write("k", "updated")
    assert memory.get("k").expires_at == expiry
    memory.write("k", "updated", ttl="1s")
    assert memory.get("k").expires_at == clock() + 1


def test_renew(memory, clock):
    clock.advance(100)
    assert memory.renew("k", "2d")
    assert memory.get("k").expires_at == clock() + 2 * DAY
    assert memory.renew("k", None)
    clock.advance(1000 * DAY)
    assert (memory.sweep().expired, memory.read("k")) == (0, "brief")
    memory.forget("k")
    assert not memory.renew("k", "1d")


def test_a_clock_set_back_revives_nothing_that_was_swept(home, memory, clock):
    memory.close()
    old = copy_of(home / "data")
    clock.advance(DAY)
    with unghost.open(home, clock=clock) as memory:
        swept = memory.sweep()
    assert (swept.expired, [receipt.status for receipt in swept.receipts]) == (1, ["erased"])
    assert recoverable(old, home / "keys") == ["bystander"]
    clock.advance(-DAY)
    put_back(old, home / "data")
    with unghost.open(home, clock=clock) as memory:
        assert contents(memory) == {"kept": "bystander"}


def test_a_forget_finds_an_expired_record_until_it_is_swept(memory, clock):
    memory.write("other", 1, ttl="1d")
    clock.advance(DAY)
    assert memory.forget("k").status == "erased"
    memory.sweep()
    assert memory.forget("other").status == "absent"


def test_a_write_over_an_expired_record_is_new_and_a_forget_takes_both(home, memory, clock):
    first, old = memory.get("k").ref, copy_of(home / "data")
    clock.advance(DAY)
    assert memory.write("k", "new").id != first.id
    assert memory.get("k").expires_at is None
    assert memory.forget("k").count == 2
    assert recoverable(old, home / "keys") == ["bystander"]


def test_a_sweep_spares_the_record_that_replaced_an_expired_one(memory, clock):
    clock.advance(DAY)
    mark = memory.mark()
    memory.write("k", "new")
    assert (memory.sweep().expired, memory.read("k")) == (1, "new")
    assert memory.write("k", "expiry is not a forget", since=mark).version == 2


def test_a_sweep_goes_in_batches(memory, clock, monkeypatch):
    monkeypatch.setattr("unghost.store.retention.sweep._BATCH", 4)
    memory.write_many([(str(n), n) for n in range(9)], ttl="1d")
    clock.advance(DAY)
    assert [receipt.count for receipt in memory.sweep().receipts] == [4, 4, 2]
    assert contents(memory) == {"kept": "bystander"}


def test_a_damaged_expiry_does_not_sweep_a_live_record_away(home, memory):
    sql(home, "UPDATE records SET expires_at = 1.0 WHERE expires_at IS NULL")
    swept = memory.sweep()
    assert (swept.expired, swept.waiting) == (0, 1)
    sql(home, "UPDATE records SET expires_at = NULL WHERE expires_at = 1.0")
    assert memory.read("kept") == "bystander"
