"""What earns a foreign store `erased`. Each test takes one observation away and sees the status drop."""

import shutil

import pytest

import unghost

from support import DAY, all_bytes, codes, contents, copy_of, everything_in, problems, put_back, reader, set_policy
from support.faults import failing
from support.journal_store import Journaled

SECRET, BYSTANDER = "12 Alder Lane, Denver", "7 Birch Road, Oslo"


def reasons(judged):
    return " ".join(signal.reason for signal in judged.signals)


def sealed_in(data, home):
    return b"".join(
        payload["value"] + payload["key"].encode()
        for payload in reader.payloads(data, home / "keys", try_every_key=False)
    )


def test_a_forget_is_a_ghost_until_the_purge(guarding, store, home):
    guard = guarding(store)
    first = guard.forget("k", reference="DSR-7")
    assert (first.status, first.count, store.purges, guard.read("k")) == ("ghost", 1, 0, None)
    assert "residue" in codes(first)
    assert [case.receipt for case in guard.cases()] == [first]
    assert guard.sweep() == []

    [second] = guarding(store).purge()
    assert (second.status, second.count, second.supersedes, second.reference) == ("erased", 1, first.id, "DSR-7")
    assert unghost.verify_receipt(second, guard.public_key()) == second
    assert (guard.cases(), guard.read("kept"), guard.forget("k").status) == ([], BYSTANDER, "absent")
    assert SECRET.encode() not in all_bytes(store.folder)


def test_the_witness_is_sealed_and_then_destroyed(guarding, store, home):
    store.write("key-canary", SECRET + " canary", namespace=("ns-canary",))
    guard = guarding(store)
    guard.forget("key-canary", namespace="ns-canary")
    old = copy_of(home / "data")
    assert b"canary" not in all_bytes(home)
    assert SECRET.encode() in sealed_in(old, home)
    [receipt] = guard.purge()
    assert receipt.status == "erased"
    assert b"canary" not in sealed_in(old, home) + sealed_in(home / "data", home) + receipt._envelope.payload


def test_no_receipt_says_erased_while_the_witness_has_its_key(guarding, store, monkeypatch):
    guard = guarding(store)
    guard.forget("k")
    with monkeypatch.context() as patch:
        patch.setattr("unghost.keyring.slots.marker", lambda *arguments: b"")
        assert [codes(receipt) for receipt in guard.purge()] == [["key-retained"]]
        assert guard.sweep() == []
    assert [receipt.status for receipt in guard.sweep()] == ["erased"]


def test_no_receipt_says_erased_before_the_witness_key_is_known_to_be_synced(guarding, store):
    guard = guarding(store)
    guard.forget("k")
    with failing("sync", after=2), pytest.raises(unghost.StorageError):  # The overwrite and the head come first.
        guard.purge()
    assert [case.status for case in guard.cases()] == ["ghost"]
    assert [receipt.status for receipt in guard.sweep()] == ["erased"]


def test_a_guard_shares_a_home_with_a_store(guarding, store, home, clock):
    guarding(store).forget("k")
    with unghost.open(home, clock=clock) as memory:
        memory.write("own", 1)
        memory.sweep()
        assert (contents(memory), [case.status for case in memory.cases()]) == ({"own": 1}, ["ghost"])
        assert problems(memory) == ["cases"]


def test_a_guards_sweep_leaves_the_stores_own_cases_open(guarding, store, home, clock):
    with unghost.open(home, clock=clock) as memory:
        memory.write("own", 1)
        memory.hold(key="own", reference="matter 7")
        memory.forget("own")
        guarding(store).sweep()
        assert [case.status for case in memory.cases()] == ["held"]


def test_a_purge_that_does_nothing(guarding, store):
    store.purge = lambda: None
    assert guarding(store).forget("k", purge=True).status == "ghost"


def test_no_purge_although_the_bytes_are_gone(guarding, store):
    store.forget = lambda key: (Journaled.forget(store, key), store.purge())
    receipt = guarding(store).forget("k")
    assert (receipt.status, codes(receipt)) == ("unverified", ["no-attestation", "weak-status"])


def test_a_stores_own_attestation_is_not_enough(guarding, store):
    def forget(key):
        Journaled.forget(store, key), store.purge()
        return {"record_id": "r", "record_version": 1, "status": "erased", "destroyed_at": "now"}

    store.forget = forget
    assert codes(guarding(store).forget("k")) == ["scan-inconclusive"]


def test_a_scan_that_never_saw_the_value(guarding, store, tmp_path):
    (tmp_path / "elsewhere").mkdir()
    store.files = lambda: [tmp_path / "elsewhere"]
    receipt = guarding(store).forget("k", purge=True)
    assert (receipt.status, codes(receipt), "never saw" in reasons(receipt)) == (
        "unverified",
        ["scan-inconclusive"],
        True,
    )


def test_a_scan_that_saw_the_text_but_not_the_vector(guarding, store):
    store.traces = lambda key, namespace: unghost.Traces([SECRET], [[n / 7 for n in range(1, 33)]])
    assert "never saw the vector" in reasons(guarding(store).forget("k", purge=True))


def test_a_skipped_file(guarding, store):
    (store.folder / "alice.gz").write_bytes(b"\x1f\x8b\x08" + b"\xff" * 40)
    receipt = guarding(store).forget("k", purge=True)
    assert (receipt.status, "skipped" in reasons(receipt), "alice" in receipt.to_json()) == ("unverified", True, False)


def test_a_remote_store_says_what_would_change_that(guarding, store):
    store.files = lambda: None
    receipt = guarding(store).forget("k", purge=True)
    assert (receipt.status, "run the guard where they can" in reasons(receipt)) == ("unverified", True)


def test_a_replica_whose_files_keep_the_value_or_cannot_be_read(guarding, store):
    files = [SECRET.encode()]
    store.replicas = lambda: [unghost.Replica("standby", store.read, 0, files)]
    guard = guarding(store)
    receipt = guard.forget("k", purge=True)
    assert (receipt.status, "standby" in reasons(receipt)) == ("ghost", True)
    files = None
    assert [receipt.status for receipt in guard.sweep()] == ["unverified"]
    files = [b"clean"]
    assert [receipt.status for receipt in guard.sweep()] == ["erased"]


def test_backups_must_be_declared_and_clean(guarding, store, tmp_path):
    backup = shutil.copytree(store.folder, tmp_path / "backup")
    assert codes(guarding(store, backups=None).forget("k", purge=True)) == ["backups-unknown"]
    guard = guarding(store, backups=[backup])
    assert [(receipt.status, codes(receipt)) for receipt in guard.sweep()] == [("ghost", ["backup-retained"])]
    shutil.rmtree(backup)
    assert [codes(receipt) for receipt in guard.sweep()] == [["scan-inconclusive"]]
    shutil.copytree(store.folder, backup)
    assert [receipt.status for receipt in guard.sweep()] == ["erased"]


def test_a_value_that_a_live_record_also_has(guarding, store):
    store.write("twin", SECRET)
    guard = guarding(store)
    receipt = guard.forget("k", purge=True)
    assert (receipt.status, codes(receipt), guard.read("twin")) == ("unverified", ["scan-inconclusive"], SECRET)
    guard.forget("twin", purge=True)
    assert guard.cases() == []


def test_a_part_that_live_records_share_does_not_stand_in_the_way(guarding, store):
    for key in "ab":
        store.write(key, {"kind": "conversation turn", "text": f"the words of {key * 9}"})
    assert guarding(store).forget("a", purge=True).status == "erased"


@pytest.mark.parametrize("value", [0, False, "", "UTC"])
@pytest.mark.parametrize(("key", "status"), [("short", "erased"), ("s", "unverified")])
def test_a_value_too_short_to_look_for_is_shown_gone_only_by_its_name(guarding, store, value, key, status):
    store.write(key, value)
    receipt = guarding(store).forget(key, purge=True)
    assert (receipt.status, receipt.count, store.read(key)) == (status, 1, None)


def test_a_form_that_a_query_still_finds(guarding, store):
    store.remains = lambda key, namespace: ["history"]
    receipt = guarding(store).forget("k", purge=True)
    assert (receipt.status, "history" in reasons(receipt)) == ("ghost", True)


def test_a_purge_that_is_refused(guarding, store):
    def refuse():
        raise OSError(SECRET)

    store.purge = refuse
    guard = guarding(store)
    assert "purge did not run" in reasons(guard.forget("k", purge=True))
    with pytest.raises(unghost.BackendError, match="not purged") as caught:
        guard.purge()
    assert SECRET not in everything_in(caught.value)
    assert [case.status for case in guard.cases()] == ["ghost"]


def test_an_audit_trail_that_cannot_be_had(guarding, store):
    store.audit_trail = lambda key, namespace: {}[key]
    assert guarding(store).forget("k", purge=True).status == "unverified"


def test_what_the_forgets_answer_admitted_stands(guarding, store):
    store.forget = lambda key: Journaled.forget(store, key) or {"tombstone": {"original_value": SECRET}}
    guard = guarding(store)
    assert (codes(guard.forget("k", purge=True)), guard.sweep()) == (["tombstone-payload"], [])


def test_past_the_policys_limit_the_witness_goes_and_erasure_cannot_be_shown(guarding, store, home, clock):
    home.mkdir()
    set_policy(home, 'witness_limit = "2d"')
    guard = guarding(store)
    guard.forget("k")
    old = copy_of(home / "data")
    clock.sleep(2 * DAY)
    [receipt] = guard.purge()
    assert (receipt.status, "no witness" in reasons(receipt)) == ("unverified", True)
    assert SECRET.encode() not in sealed_in(old, home)


def test_a_home_that_lost_a_case_to_a_restore(guarding, store, home, clock):
    guarding(store).close()
    old = copy_of(home / "data")
    with guarding(store) as guard:
        guard.forget("kept")
    put_back(old, home / "data")
    guard = guarding(store)
    assert codes(guard.forget("k", purge=True)) == ["restore-pending"]
    with unghost.open(home, clock=clock) as memory:
        memory.finish_restore()
    assert [receipt.status for receipt in guard.sweep()] == ["erased"]


def test_data_put_back_right_after_a_forgotten_key_is_written_again_is_noticed(guarding, store, home):
    with guarding(store) as guard:
        guard.forget("k")
        old = copy_of(home / "data")
        store.write = lambda *arguments, **options: 1 / 0  # So that nothing follows the note of the write.
        with pytest.raises(unghost.BackendError):
            guard.write("k", "a new record")
    del store.write
    put_back(old, home / "data")
    assert "restore-pending" in codes(guarding(store).forget("kept"))


def test_under_scope_visibility_a_verified_miss_is_hidden(guarding, store, home):
    home.mkdir()
    set_policy(home, 'scope = "visibility"')
    guard = guarding(store, backups=None)
    assert (guard.forget("k").status, guard.cases()) == ("hidden", [])


def test_another_store_in_the_same_home_cannot_close_or_repeat_the_case(guarding, store, tmp_path):
    other = Journaled(tmp_path / "other")
    other.write("k", "a bystander with the same key")
    guarding(store).forget("k")
    assert (guarding(other).purge(), other.read("k")) == ([], "a bystander with the same key")


def test_nothing_is_forgotten_before_the_case_is_on_disk(guarding, store):
    guard = guarding(store)
    with failing("commit"), pytest.raises(unghost.StorageError):
        guard.forget("k")
    assert guard.read("k") == SECRET


@pytest.mark.parametrize(("kept_elsewhere", "status"), [(True, "ghost"), (False, "erased")])
def test_boilerplate_shared_with_a_live_record_does_not_excuse_the_rest(guarding, store, kept_elsewhere, status):
    opening = " ".join(f"clause {number} of the standard intake form applies;" for number in range(8))
    store.write("alice", {"id": "record-000001", "text": f"{opening} Alice's diagnosis"})
    store.write("bob", {"id": "record-000002", "text": f"{opening} Bob has a cold"})
    if kept_elsewhere:
        (store.folder / "checkpoint").write_text(f"{opening} Alice's diagnosis")
    assert guarding(store).forget("alice", purge=True).status == status


def test_a_record_that_comes_back_with_a_new_timestamp_is_no_bystander(guarding, store):
    store.write("k", {"address": SECRET, "touched": "2030-01-01T10:00"})
    guard = guarding(store)
    guard.forget("k")
    store.write("k", {"address": SECRET, "touched": "2030-02-02T11:11"})
    assert [receipt.status for receipt in guard.purge()] == ["unverified"]


def test_a_backup_that_was_once_declared_counts_until_it_is_retired(guarding, store, tmp_path):
    backup = shutil.copytree(store.folder, tmp_path / "backup")
    assert guarding(store, backups=[backup]).forget("k", purge=True).status == "ghost"
    guard = guarding(store, backups=[])
    assert (guard.purge(), guard.retire(backup)) == ([], True)
    assert [receipt.status for receipt in guard.sweep()] == ["erased"]


def test_a_listed_record_that_cannot_be_read_is_not_absent(guarding, store):
    store.keys = lambda namespace: [(("a",), "expired")]
    receipt = guarding(store).forget_namespace("a", purge=True)
    assert (receipt.status, receipt.count) == ("unverified", 1)


def test_a_history_without_its_record_is_not_absent(guarding, store):
    store.remains = lambda key, namespace: ["history"]
    guard = guarding(store)
    assert guard.forget("deleted earlier").status == "ghost"
    store.remains = lambda key, namespace: {}[key]
    assert not guard.forget("never written").complete


def test_what_a_query_still_finds_is_not_hidden(guarding, store, home):
    home.mkdir()
    set_policy(home, 'scope = "visibility"')
    store.remains = lambda key, namespace: ["vector"]
    assert guarding(store).forget("k").status == "ghost"


def test_a_witness_that_only_a_newer_copy_of_the_home_has_goes_too(guarding, store, home, clock):
    guarding(store).close()
    old = copy_of(home / "data")
    with guarding(store) as guard:
        guard.forget("k")
    newer = copy_of(home / "data")
    put_back(old, home / "data")
    with unghost.open(home, clock=clock) as memory:
        memory.finish_restore()
    store.write("k", SECRET)
    assert guarding(store).forget("k", purge=True).status == "erased"
    assert SECRET.encode() not in sealed_in(newer, home)


def test_a_restored_home_drops_a_case_that_had_closed(guarding, store, home):
    with guarding(store) as guard:
        guard.forget("k")
        old = copy_of(home / "data")
        guard.purge()
    put_back(old, home / "data")
    guard = guarding(store)
    assert (guard.sweep(), guard.cases()) == ([], [])
