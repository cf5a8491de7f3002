import os
import signal
import subprocess
import sys
import threading
import zipfile
from concurrent.futures import ThreadPoolExecutor

import pytest

import unghost
from unghost import Contract, ErasureRetentionViolation, Quarantined
from unghost.testing import LaggingShard

from support import DAY, ROOT, codes, copy_of, everything_in, exit_code, posix_only, put_back, start_child
from support.journal_store import Bare

KEY, OLD, NEW = "user_pref:tz", "America/Denver", "UTC"
WHOLE = Contract(sync_tombstone=True, tombstone_aware_sweeper=True, timely_purge=True)


@pytest.fixture(params=["replicas", "opaque"])
def shard(request, clock):
    shard = LaggingShard(clock=clock, opaque=request.param == "opaque")
    shard.write(KEY, OLD)
    shard.write("kept", "a bystander's value")
    clock.sleep(20 * DAY)
    return shard


def everywhere(shard, key=KEY):
    return [shard.read(key, replica=n) for n in range(3)]


def violation(call, *arguments, **options):
    with pytest.raises(ErasureRetentionViolation) as caught:
        call(*arguments, **options)
    assert not any(secret in everything_in(caught.value) for secret in (KEY, OLD))
    assert caught.value.receipt.verdict == caught.value.verdict
    return caught.value.verdict


def damage(shard):
    shard.forget(KEY)
    shard.clock.sleep(0.18)
    shard.write(KEY, NEW)
    shard.clock.sleep(0.25)


def test_unguarded_it_gives_the_reference_incident(shard, clock):
    shard.forget(KEY)
    clock.sleep(0.18)
    assert everywhere(shard) == [None, None, OLD]
    shard.write(KEY, NEW)
    clock.sleep(0.25)
    shard.sweep()
    assert everywhere(shard) == [[OLD, NEW]] * 3
    assert shard.expires_at(KEY, replica=2) == clock() + 30 * DAY


def test_a_sweeper_that_is_not_blind_does_not_renew_the_ghost(clock):
    shard = LaggingShard(clock=clock, blind_sweeper=False)
    shard.write(KEY, OLD)
    expiry = shard.expires_at(KEY, replica=0)
    clock.sleep(DAY)
    damage(shard)
    shard.sweep()
    assert shard.expires_at(KEY, replica=2) == expiry


def test_guarded_it_ends_with_the_lag(guarding, shard, clock):
    guard, began = guarding(shard), clock()
    assert guard.forget(KEY, purge=True).status == "erased"
    assert clock() - began == pytest.approx(0.24, abs=0.001)
    guard.write(KEY, NEW)
    clock.sleep(0.25)
    assert everywhere(shard) == [NEW] * 3


def test_the_quarantine_and_its_token_outlive_a_restart(guarding, shard, clock):
    tokens, forget = [], shard.forget
    shard.forget = lambda key, idempotency_token=None: (
        tokens.append(idempotency_token) or forget(key, idempotency_token)
    )
    with guarding(shard) as guard:
        began = clock()
        verdict = violation(guard.forget, KEY, max_wait_ms=180)
    assert (verdict.status, "readable" in codes(verdict), clock() - began < 0.181) == ("quarantined", True, True)

    guard = guarding(shard)
    assert [guard.read(KEY) for _ in range(6)] == [None] * 6
    with pytest.raises(Quarantined):
        guard.write(KEY, NEW)
    guard.write("kept", "other keys are free")
    guard.sweep()
    guard.write(KEY, NEW)
    assert len(tokens) > 2
    assert len(set(tokens)) == 1


def test_no_sweep_of_an_old_case_forgets_a_new_record(guarding, shard, clock):
    guard = guarding(shard)
    guard.forget(KEY)
    guard.write(KEY, "a new record")
    clock.sleep(1)
    assert [receipt.status for receipt in guard.purge()] == ["erased"]
    assert everywhere(shard) == ["a new record"] * 3


def test_a_value_that_comes_back_after_its_release_is_a_ghost_again(guarding, store):
    guard = guarding(store)
    guard.forget("k")
    store.write("k", "12 Alder Lane, Denver")
    [receipt] = guard.purge()
    assert (receipt.status, "readable" in codes(receipt)) == ("ghost", True)
    assert (guard.forget("k", purge=True).status, guard.cases()) == ("erased", [])


def test_a_node_that_is_away_is_named_until_it_is_back(guarding, clock):
    shard = LaggingShard(clock=clock)
    shard.write(KEY, OLD)
    clock.sleep(1)
    shard.stop(2)
    guard = guarding(shard)
    verdict = violation(guard.forget, KEY, purge=True)
    assert (verdict.status, "replica 2" in verdict.signals[0].reason) == ("quarantined", True)
    assert violation(guard.forget, "never written").status == "quarantined"
    shard.start(2)
    assert [receipt.status for receipt in guard.purge()] == ["erased", "absent"]


def test_a_replica_that_is_no_longer_listed_counts_until_it_is_retired(guarding, store):
    store.replicas = lambda: [unghost.Replica("standby", store.read, 0, [])]
    guarding(store)
    store.replicas = list
    guard = guarding(store)
    assert "standby" in violation(guard.forget, "k").signals[0].reason
    assert violation(guard.forget_namespace, "empty").status == "quarantined"
    assert (guard.retire("other"), guard.retire("standby")) == (False, True)
    assert [receipt.status for receipt in guard.purge()] == ["erased", "absent"]


def test_a_replica_that_misses_because_it_is_behind_proves_nothing(guarding, store, clock):
    caught_up = clock() + 0.5
    store.replicas = lambda: [unghost.Replica("standby", lambda key: None, 0, [], lambda: clock() >= caught_up)]
    guarding(store).forget("k")
    assert 0 <= clock() - caught_up <= 0.1


def test_a_bare_back_end_has_an_unknown_lag(guarding, clock):
    bare, began = Bare(), clock()
    bare.write("k", OLD)
    receipt = guarding(bare).forget("k")
    assert (receipt.status, clock() - began) == ("unverified", pytest.approx(1.95, abs=0.001))
    assert bare.calls[-22:] == ["forget"] * 2 + ["read"] * 20
    assert guarding(bare).forget("other").status == "absent"


def test_the_fast_path_is_one_forget_and_one_read(guarding, clock):
    bare, began = Bare(), clock()
    bare.forget = lambda key: Bare.forget(bare, key) or {"shard_lag_ms": 0}
    bare.write("k", OLD)
    guard = guarding(bare, contract=WHOLE)
    assert guard.forget("k").status == "unverified"
    assert (bare.calls[bare.calls.index("forget") :], clock()) == (["forget", "read"], began)
    guard.write("k", NEW)


def test_a_false_contract_is_a_ghost_at_once_and_is_not_trusted_again(guarding, clock):
    bare, began = Bare(), clock()
    bare.forget = lambda key: {"shard_lag_ms": 0}
    bare.write(KEY, OLD)
    guard = guarding(bare, contract=WHOLE)
    assert (violation(guard.forget, KEY).status, clock(), guard.read(KEY)) == ("ghost", began, None)

    bare.forget = lambda key: Bare.forget(bare, key) or {"shard_lag_ms": 0}
    bare.write("other", OLD)
    guarding(bare, contract=WHOLE).forget("other")
    assert bare.calls[-21:] == ["forget"] + ["read"] * 20


def test_a_forget_that_fails_stays_quarantined_and_is_sent_again(guarding, store):
    store.forget = lambda key: {}[KEY]
    guard = guarding(store)
    assert violation(guard.forget, "k", max_wait_ms=100).status == "quarantined"
    del store.forget
    assert [receipt.status for receipt in guard.purge()] == ["erased"]


def test_no_spelling_gets_around_a_quarantine(guarding, shard):
    shard.canonical = lambda key, namespace: (namespace, key.lower())
    guard = guarding(shard)
    violation(guard.forget, KEY, max_wait_ms=0)
    with pytest.raises(Quarantined):
        guard.write(KEY.upper(), NEW)


@posix_only
def test_a_process_killed_after_the_case_is_opened(guarding, store, home):
    def die():
        store.forget = lambda key: os.kill(os.getpid(), signal.SIGKILL)
        guarding(store).forget("k")

    assert exit_code(start_child(die)) == -signal.SIGKILL
    guard = guarding(store)
    assert [(case.status, case.receipt) for case in guard.cases()] == [("quarantined", None)]
    code = f"import unghost, pathlib, support.journal_store as j; unghost.Guard(j.Journaled(pathlib.Path({str(store.folder)!r})), home={str(home)!r}).write('k', 1)"  # noqa: E501
    assert (
        b"Quarantined" in subprocess.run([sys.executable, "-c", code], cwd=ROOT / "tests", capture_output=True).stderr
    )
    assert [receipt.status for receipt in guard.purge()] == ["erased"]


def test_a_forget_waits_for_a_write_that_has_passed_the_check(guarding, store):
    writing, finish, write = threading.Event(), threading.Event(), store.write

    def slow_write(key, value, **options):
        if value is not None:
            writing.set(), finish.wait(30)
        write(key, value, **options)

    store.write = slow_write
    first, second = guarding(store), guarding(store)
    with ThreadPoolExecutor() as pool:
        pool.submit(first.write, "k", "a write that was under way")
        writing.wait(30)
        forgetting = pool.submit(second.forget, "k", purge=True)
        with pytest.raises(TimeoutError):
            forgetting.result(0.2)
        finish.set()
    assert (forgetting.result().status, store.read("k")) == ("erased", None)


@pytest.mark.parametrize("ghost", ["tombstone-payload", "key-retained", "ttl-shadow", "backup-retained"])
def test_each_other_ghost_keeps_the_case_open_until_it_is_mended(guarding, clock, ghost):
    shard = LaggingShard(clock=clock, ghosts={ghost} - {"backup-retained"})
    shard.write(KEY, OLD)
    if ghost == "backup-retained":
        shard.backup()
    clock.sleep(31 * DAY if ghost == "ttl-shadow" else 1)
    guard = guarding(shard)
    receipt = guard.forget(KEY, purge=True)
    assert (receipt.status, ghost in codes(receipt)) == ("ghost", True)
    shard.ghosts.clear(), shard.drop_backups()
    assert [receipt.status for receipt in guard.purge()] == ["erased"]


# Reconciliation


def test_another_forget_alone_does_not_repair_a_merge(guarding, shard):
    damage(shard)
    assert violation(guarding(shard).forget, KEY).status == "ghost"


@pytest.mark.parametrize(("keep", "left"), [(True, NEW), (False, None)])
def test_a_shard_that_is_already_damaged(guarding, shard, keep, left):
    damage(shard)
    guard = guarding(shard)
    assert guard.reconcile(KEY, keep=keep, purge=True).status == "erased"
    assert (everywhere(shard), guard.read(KEY), guard.cases()) == ([left] * 3, left, [])
    assert OLD.encode() not in b"".join(node.image() for node in shard._nodes)


def merged_behind_the_guards_back(guard, shard, *values):
    shard.unmerge = None
    violation(guard.forget, KEY, max_wait_ms=100)
    for value in values:
        shard.write(KEY, value)
    shard.clock.sleep(1)


def test_by_default_the_parts_that_equal_the_witness_go(guarding, shard):
    guard = guarding(shard)
    merged_behind_the_guards_back(guard, shard, NEW)
    assert guard.reconcile(KEY, keep=True, purge=True).status == "erased"
    assert (everywhere(shard), guard.cases()) == ([NEW] * 3, [])


def test_the_clean_value_survives_a_restart_in_the_middle(guarding, shard):
    with guarding(shard) as guard:
        merged_behind_the_guards_back(guard, shard, NEW)
        violation(guard.reconcile, KEY, keep=True, max_wait_ms=100)
    assert shard.read(KEY, replica=0) is None
    guarding(shard).purge()
    assert everywhere(shard) == [NEW] * 3


def test_a_forget_overrides_a_pending_write_back(guarding, shard):
    damage(shard)
    guard = guarding(shard)
    violation(guard.reconcile, KEY, keep=True, max_wait_ms=300)
    guard.forget(KEY)
    shard.clock.sleep(1)
    guard.sweep()
    assert everywhere(shard) == [None] * 3


class OfPeople(LaggingShard):
    def keys_of(self, subject):
        values = {name: self.read(name[1]) for name in self.keys(())}
        return [name for name, value in values.items() if isinstance(value, dict) and value["about"] == subject]


@pytest.mark.parametrize(("subject", "stays"), [("alice", True), ("bob", False)])
def test_a_pending_write_back_goes_with_its_own_subject_and_not_with_the_old_values(guarding, clock, subject, stays):
    shard, bobs = OfPeople(clock=clock), {"about": "bob", "tz": NEW}
    shard.write(KEY, {"about": "alice", "tz": OLD})
    clock.sleep(20 * DAY)
    guard = guarding(shard)
    merged_behind_the_guards_back(guard, shard, bobs)
    violation(guard.reconcile, KEY, keep=True, max_wait_ms=100)
    assert guard.forget_subject(subject, purge=True).status == "erased"
    guard.sweep()
    assert everywhere(shard) == [bobs if stays else None] * 3


def test_parts_that_cannot_be_told_apart_are_left_to_the_owner(guarding, store):
    guard = guarding(store)
    with pytest.raises(unghost.InvalidInput, match="Nothing was changed"):
        guard.reconcile("k", keep=True)
    guard.forget("k")
    store.write("k", "12 Alder Lane, Denver; then 3 Cedar Way")
    assert not guard.reconcile("k", keep=True).complete
    assert store.read("k") == "12 Alder Lane, Denver; then 3 Cedar Way"


def test_a_retry_can_still_ask_to_keep(guarding, shard):
    damage(shard)
    guard = guarding(shard)
    violation(guard.reconcile, KEY, keep=False, max_wait_ms=100)
    guard.reconcile(KEY, keep=True)
    assert everywhere(shard) == [NEW] * 3


def test_a_value_written_around_a_quarantine_gets_its_own_witness_and_token(guarding, shard, clock):
    guard = guarding(shard)
    violation(guard.forget, KEY, max_wait_ms=0)
    clock.sleep(1)
    shard.write(KEY, "written around the guard")
    receipt = guard.forget(KEY, purge=True)
    assert (receipt.status, receipt.count, everywhere(shard), guard.cases()) == ("erased", 2, [None] * 3, [])


def test_a_restored_home_does_not_forget_a_record_written_since(guarding, shard, home, clock):
    with guarding(shard) as guard:
        violation(guard.forget, KEY, max_wait_ms=0)
        old = copy_of(home / "data")
        guard.sweep()
        guard.write(KEY, "a new record")
    put_back(old, home / "data")
    shard._tokens.clear()  # Most stores take no token.
    clock.sleep(1)
    guard = guarding(shard)
    guard.sweep()
    assert guard.read(KEY) == "a new record"


def test_another_keys_purge_does_not_soften_a_ghost(guarding, store):
    store.forget = lambda key: key == "k" or store.write(key, None)
    guard = guarding(store)
    assert violation(guard.forget, "k", max_wait_ms=10).status == "ghost"
    guard.forget("kept", purge=True)
    assert [case.status for case in guard.cases()] == ["ghost"]


def test_a_replica_that_appears_during_the_wait_is_read(guarding, store, clock):
    late, began = unghost.Replica("late", lambda key: "12 Alder Lane, Denver", 0, []), clock()
    store.replicas = lambda: [unghost.Replica("slow", store.read, 100, [])] + [late] * (clock() > began)
    assert "readable" in codes(guarding(store).forget("k"))


def test_a_clock_that_stands_still_does_not_hang_the_wait(guarding, shard):
    assert violation(guarding(shard, clock=lambda: 1.8e9).forget, KEY, max_wait_ms=5).status == "quarantined"


def test_a_case_in_format_1_carries_on(guarding, home):
    """The archive is never made again. Its forget timed out at once, with `America/Denver` as the witness."""
    zipfile.ZipFile(ROOT / "tests/fixtures/format-1-guard.zip").extractall(home)
    shard = LaggingShard()
    shard.identity = "fixture"
    shard.write(KEY, OLD)
    guard = guarding(shard, clock=shard.clock)
    assert (guard.read(KEY), [case.reference for case in guard.cases()]) == (None, ["DSR-1"])
    assert [(receipt.status, receipt.count) for receipt in guard.purge()] == [("erased", 1)]


def test_a_sweep_of_a_store_without_an_identity_forgets_only_the_witness(guarding):
    one, other = Bare(), Bare()
    one.write(KEY, OLD), other.write(KEY, "a bystander in another store")
    one.forget = lambda key: {}[key]
    violation(guarding(one).forget, KEY, max_wait_ms=0)
    guarding(other).sweep(max_wait_ms=0)
    assert other.read(KEY) == "a bystander in another store"
    del one.forget
    guarding(one).sweep()
    assert one.read(KEY) is None


def test_without_its_witness_such_a_sweep_neither_forgets_nor_releases(guarding, clock):
    bare = Bare()
    bare.write(KEY, OLD)
    bare.forget = lambda key: {}[key]
    violation(guarding(bare).forget, KEY, max_wait_ms=0)
    del bare.forget
    clock.sleep(31 * DAY)
    guard = guarding(bare)
    assert ([receipt.status for receipt in guard.sweep()], bare.read(KEY), guard.read(KEY)) == (["ghost"], OLD, None)
    guard.forget(KEY)
    assert bare.read(KEY) is None
