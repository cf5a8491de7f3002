"""Names as traces, on an adapter that knows nothing of them, and the cautions of a guarded forget."""

import os
import random
import shutil
import time

import pytest

import unghost
from unghost.testing import LaggingShard

from support import all_bytes, codes, copy_of, reader, set_policy
from support.journal_store import Bare, Journaled

RACHEL, RACHEL2 = ("users", "rachel"), ("users", "rachel2")
DIAGNOSIS = "Rachel has type 1 diabetes"


def cautions(judged):
    return [caution.code for caution in judged.cautions]


@pytest.fixture
def people(store):
    store.write("health", DIAGNOSIS, namespace=RACHEL)
    store.write("health", "The other Rachel has a cold", namespace=RACHEL2)
    yield store
    assert store.read("health", namespace=RACHEL2) == "The other Rachel has a cold"


@pytest.fixture
def back_up(people, tmp_path):
    def copy():
        shutil.rmtree(tmp_path / "backup", ignore_errors=True)
        return shutil.copytree(people.folder, tmp_path / "backup", copy_function=shutil.copy)

    return copy


FORGETS = {
    "key": lambda guard, **options: guard.forget("health", namespace=RACHEL, **options),
    "namespace": lambda guard, **options: guard.forget_namespace(RACHEL, **options),
    "subject": lambda guard, **options: guard.forget_subject("rachel", **options),
}
each_forget = pytest.mark.parametrize("forget", FORGETS.values(), ids=FORGETS)


@each_forget
def test_what_the_application_deleted_is_found_and_purged(guarding, people, forget):
    people.forget("health", namespace=RACHEL)
    guard = guarding(people)
    first = forget(guard)
    assert (first.status, first.count) == ("ghost", 1)
    second = forget(guard, purge=True)
    assert (second.status, second.count, cautions(second), guard.cases()) == ("erased", 1, [], [])
    assert DIAGNOSIS.encode() not in all_bytes(people.folder)
    assert forget(guard).status == "absent"


@each_forget
def test_what_only_a_backup_has_is_a_ghost_until_that_is_replaced(guarding, people, back_up, forget):
    guard = guarding(people, backups=[back_up()])
    people.forget("health", namespace=RACHEL)
    people.purge()
    receipt = forget(guard, purge=True)
    assert (receipt.status, codes(receipt)) == ("ghost", ["backup-retained"])
    back_up()
    assert [receipt.status for receipt in guard.sweep()] == ["erased"]


def test_a_purge_that_was_asked_for_runs_when_nothing_matches(guarding, store):
    receipt = guarding(store).forget_namespace(RACHEL, purge=True)
    assert (receipt.status, receipt.count, cautions(receipt), store.purges) == ("absent", 0, [], 1)


def test_so_does_the_next_one_after_a_forget_that_matched_nothing(guarding, store):
    guard = guarding(store)
    guard.forget_namespace(RACHEL)
    assert (guard.purge(), guard.purge(), store.purges) == ([], [], 1)


def test_the_guards_own_tombstone_is_no_trace(guarding, store):
    assert guarding(store).forget("health", namespace=RACHEL).status == "absent"
    assert "rachel" in store.log.read_text()


def test_a_purge_that_keeps_the_name_is_no_erasure(guarding, people):
    people.purge = lambda: None
    people.forget("health", namespace=RACHEL)
    assert guarding(people).forget_namespace(RACHEL, purge=True).status == "ghost"


def test_a_namespace_that_only_a_diverged_replica_has(guarding, store):
    files = [b'[["users", "rachel"], "health", "diabetes"]']
    store.replicas = lambda: [unghost.Replica("standby", store.read, 0, files)]
    assert guarding(store).forget_namespace(RACHEL, purge=True).status == "ghost"


def test_a_record_that_returns_with_a_node_is_not_taken_for_a_new_one(guarding, store):
    store.replicas = lambda: [unghost.Replica("old primary", None)]
    guard = guarding(store)
    with pytest.raises(unghost.ErasureRetentionViolation):
        guard.forget_namespace(RACHEL, max_wait_ms=0)
    store.replicas = lambda: [unghost.Replica("old primary", store.read, 0, [store.folder])]
    store.write("health", DIAGNOSIS, namespace=RACHEL)
    assert [receipt.status for receipt in guard.purge()] == ["unverified"]
    assert guard.forget_namespace(RACHEL, purge=True).status == "erased"
    assert guard.cases() == []


@pytest.mark.parametrize("mention", ["ask users/rachel/health", "users/rachel/health", {"users/rachel/health": 1}])
def test_a_mention_by_a_live_record_keeps_no_case_open(guarding, people, mention):
    people.write("friend", mention, namespace=("users", "bob"))
    guard = guarding(people)
    assert guard.forget_namespace(RACHEL, purge=True).status == "erased"
    assert guard.forget_namespace(RACHEL).status == "absent"
    assert people.read("friend", namespace=("users", "bob")) == mention


def test_a_mention_is_not_taken_for_proof(guarding, store, tmp_path):
    store.write("lang", "en", namespace=RACHEL)
    store.write("friend", "see users/rachel/lang")
    (tmp_path / "other").write_text("see users/rachel/lang")
    store.files = lambda: [tmp_path / "other"]
    assert guarding(store).forget("lang", namespace=RACHEL, purge=True).status == "unverified"


def test_a_mention_in_a_sentence_does_not_hide_a_backup(guarding, people, back_up):
    people.write("friend", "Bob told rachel about it")
    guard = guarding(people, backups=[back_up()])
    people.forget("health", namespace=RACHEL)
    assert codes(guard.forget_subject("rachel", purge=True)) == ["backup-retained"]


def test_a_name_that_a_live_record_has_as_a_field_leaves_a_caution(guarding, people, back_up):
    people.write("friend", {"about": "bob", "sister": "rachel"})
    guard = guarding(people, backups=[back_up()])
    people.forget("health", namespace=RACHEL)
    assert cautions(guard.forget_subject("rachel", purge=True)) == ["not-searched"]


def test_a_key_that_is_also_one_of_the_stores_own_words(guarding, store):
    (store.folder / "schema").write_text('"address" text')
    for namespace, forget in (((), guarding(store).forget), (("address",), guarding(store).forget_namespace)):
        store.write("address", "3 Cedar Close, Leeds", namespace=namespace)
        receipt = forget("address", purge=True)
        assert (receipt.status, cautions(receipt)) == ("erased", ["not-searched"])


def test_a_name_that_is_in_use_again_before_the_purge_shows_nothing(guarding, people):
    people.forget("health", namespace=RACHEL)
    guard = guarding(people)
    guard.forget_namespace(RACHEL)
    guard.write("tz", "America/Denver", namespace=RACHEL)
    assert [receipt.status for receipt in guard.purge()] == ["unverified"]
    guard.forget_namespace(RACHEL, purge=True)
    assert guard.cases() == []


def test_but_then_the_texts_of_her_records_do(guarding, people):
    guard = guarding(people)
    guard.forget_namespace(RACHEL)
    guard.write("health", "a new record", namespace=RACHEL)
    assert [receipt.status for receipt in guard.purge()] == ["erased"]


def test_a_person_who_comes_back_neither_closes_the_case_nor_keeps_it_open(guarding, people, back_up):
    people.write("health", "en", namespace=RACHEL)
    guard = guarding(people, backups=[back_up()])
    assert guard.forget_namespace(RACHEL, purge=True).status == "ghost"
    guard.write("health", "a new record", namespace=RACHEL)
    assert guard.sweep() == []
    later = time.time() + 60
    with (people.folder.parent / "backup" / people.log.name).open("a") as old:
        old.write("\n")
    os.utime(old.name, (later, later))
    assert guard.sweep() == []
    os.utime(back_up() / people.log.name, (later, later))
    [receipt] = guard.sweep()
    assert (receipt.status, cautions(receipt)) == ("erased", ["not-searched"])
    assert "an old one that was packed again" in receipt.checked[-1].result
    assert guard.read("health", namespace=RACHEL) == "a new record"


def test_a_number_need_not_be_in_a_backup_as_text(guarding, store, tmp_path):
    (tmp_path / "backup").write_bytes((4711).to_bytes(8, "little") + DIAGNOSIS.encode())
    receipt = guarding(store, backups=[tmp_path / "backup"]).forget_subject("4711", purge=True)
    assert (receipt.status, cautions(receipt)) == ("absent", ["not-searched"])


def test_a_store_without_files_says_that_it_could_not_look(guarding):
    receipt = guarding(Bare()).forget("health")
    assert (receipt.status, cautions(receipt)) == ("absent", ["not-searched"])
    assert "may still be there" in receipt.summary
    assert "its files cannot be read" in receipt.checked[-1].result


@pytest.mark.parametrize(("key", "why"), [("tz", "too short"), ("timezone", "do not show the record's name")])
def test_a_backup_that_cannot_be_searched_by_name_leaves_a_caution(guarding, store, tmp_path, key, why):
    (values := tmp_path / "values").write_text("America/Denver")
    (tmp_path / "backup").mkdir()
    store.write(key, "America/Denver")
    store.files, store.purge = lambda: [values], lambda: values.write_text("")
    receipt = guarding(store, backups=[tmp_path / "backup"]).forget(key, purge=True)
    assert (receipt.status, cautions(receipt)) == ("erased", ["not-searched"])
    assert why in receipt.checked[-1].result


def test_undeclared_backups_were_not_searched(guarding, store):
    receipt = guarding(store, backups=None).forget_namespace(RACHEL)
    assert (receipt.status, cautions(receipt)) == ("absent", ["not-searched"])


def test_a_backup_that_is_encrypted_without_a_header_is_not_clean(guarding, people, tmp_path):
    (tmp_path / "backup").write_bytes(random.Random(1).randbytes(8192))
    receipt = guarding(people, backups=[tmp_path / "backup"]).forget_namespace(RACHEL, purge=True)
    assert (receipt.status, codes(receipt)) == ("unverified", ["scan-inconclusive"])


def test_nor_is_a_store(guarding, store):
    store.files = lambda: [random.Random(1).randbytes(8192)]
    assert cautions(guarding(store).forget_namespace(RACHEL)) == ["not-searched"]


def test_a_case_whose_name_no_scan_has_looked_for_gets_one_before_its_purge(guarding, people):
    people.write("lang", "en", namespace=RACHEL)
    people.files = lambda: None
    guard = guarding(people)
    guard.forget("lang", namespace=RACHEL)
    del people.files
    assert [receipt.status for receipt in guard.purge()] == ["erased"]


def test_nothing_is_absent_while_a_declared_backup_cannot_be_read(guarding, store, tmp_path):
    guard = guarding(store, backups=[tmp_path / "unmounted"])
    receipt = guard.forget_namespace(RACHEL)
    assert (receipt.status, receipt.count, codes(receipt)) == ("unverified", 0, ["scan-inconclusive"])
    (tmp_path / "unmounted").mkdir()
    assert [receipt.status for receipt in guard.sweep()] == ["absent"]


def test_a_back_ends_own_doubt_keeps_the_case_open(guarding, store):
    doubts = ["the history names nobody"]
    store.doubts = lambda key, namespace, subject: doubts if subject == "rachel" else []
    guard = guarding(store)
    assert guard.forget_subject("rachel").status == "unverified"
    assert guard.forget_subject("hannah").status == "absent"
    doubts.clear()
    assert [receipt.status for receipt in guard.sweep()] == ["absent"]


def test_a_back_end_may_spell_names_its_own_way(guarding, store):
    (store.folder / "history").write_text("55534552535f52414348454c")
    store.tokens = lambda key, namespace, subject: [unghost.Token(("_".join(namespace).upper().encode().hex(),))]
    assert guarding(store).forget_namespace(RACHEL).status == "ghost"
    store.tokens = lambda key, namespace, subject: "rachel"
    with pytest.raises(unghost.BackendError, match="not a list of Token"):
        guarding(store).forget_namespace(RACHEL)


def test_an_adapters_own_method_called_tokens_is_left_alone(guarding, people):
    people.tokens = lambda text: len(text.split())
    assert guarding(people).forget_namespace(RACHEL, purge=True).status == "erased"


def test_a_name_is_kept_only_sealed_and_only_while_the_case_is_open(guarding, people, home):
    people.forget("health", namespace=RACHEL)
    guard = guarding(people)
    receipts = [guard.forget_namespace(RACHEL)]
    old = copy_of(home / "data")

    def sealed():
        return b"".join(each["value"] for each in reader.payloads(old, home / "keys", try_every_key=False))

    assert b"rachel" in sealed()
    assert b"rachel" not in all_bytes(home)
    receipts += guard.purge()
    assert b"rachel" not in sealed() + b"".join(receipt._envelope.payload for receipt in receipts)


@pytest.mark.parametrize("forget", [FORGETS["key"], FORGETS["namespace"]], ids=["key", "namespace"])
def test_a_hold_keeps_the_remains_of_a_deleted_record(guarding, people, forget):
    people.forget("health", namespace=RACHEL)
    guard = guarding(people)
    hold_id = guard.hold(namespace=RACHEL)
    assert (forget(guard, purge=True).status, people.purges) == ("held", 0)
    assert [receipt.status for receipt in guard.release(hold_id)] == ["erased"]


def test_a_held_record_does_not_hide_a_deleted_one_of_its_namespace(guarding, people, back_up):
    guard = guarding(people, backups=[back_up()])
    people.forget("health", namespace=RACHEL)
    people.write("contract", "Signed in Denver on 4 May", namespace=RACHEL)
    hold_id = guard.hold(key="contract", namespace=RACHEL)
    assert guard.forget_namespace(RACHEL, purge=True).status == "held"
    assert [codes(receipt) for receipt in guard.release(hold_id)] == [["backup-retained"]]


def test_under_scope_visibility_the_files_do_not_count(guarding, people, home):
    home.mkdir()
    set_policy(home, 'scope = "visibility"')
    people.forget("health", namespace=RACHEL)
    receipt = guarding(people).forget_namespace(RACHEL)
    assert (receipt.status, cautions(receipt)) == ("absent", [])


def test_what_was_only_declared_is_marked(guarding, people):
    receipt = guarding(people).forget_namespace(RACHEL, purge=True)
    assert [check.result for check in receipt.checked if "declared" in check.how] == ["there are no backups"]
    silent = guarding(people, backups=None).forget("k", purge=True)
    assert [check for check in silent.checked if "declared" in check.how] == []


def test_so_is_a_copy_that_was_retired(guarding, people, back_up):
    guarding(people, backups=[backup := back_up()]).forget_namespace(RACHEL, purge=True)
    guard = guarding(people)
    guard.retire(backup)
    [receipt] = guard.sweep()
    assert "1 gone for good" in [check.result for check in receipt.checked if "declared" in check.how]


def test_a_repeated_request_is_one_request_unless_it_has_another_reference_or_record(guarding, people):
    guard = guarding(people)
    first = guard.forget_namespace(RACHEL, reference="DSR-1")
    assert guard.forget_namespace(RACHEL, reference="DSR-1") == first
    assert len(guard.cases()) == 1
    assert guard.forget_namespace(RACHEL, reference="DSR-2").count == 1
    guard.write("tz", "America/Denver", namespace=RACHEL)
    assert guard.forget_namespace(RACHEL, reference="DSR-1").count == 2
    assert len(guard.cases()) == 3


def test_a_replica_that_lost_its_tombstone_is_mended_by_the_next_step(guarding, clock):
    shard = LaggingShard(clock=clock)
    shard.write("tz", "America/Denver")
    clock.sleep(1)
    guard = guarding(shard)
    with pytest.raises(unghost.ErasureRetentionViolation):
        guard.forget("tz", max_wait_ms=0)
    shard._nodes[2].inbox.clear()
    clock.sleep(1)
    [receipt] = guard.sweep(max_wait_ms=100)
    assert receipt.status == "ghost"
    assert "reconcile" in next(signal.next_step for signal in receipt.signals if signal.code == "readable")
    assert guard.reconcile("tz", purge=True).status == "erased"


# Cautions


def both(forget, *arguments):
    """Return the cautions of a forget, having checked that its dry run gave the same."""
    plan, receipt = forget(*arguments, dry_run=True), forget(*arguments, purge=True)
    assert receipt.complete
    assert plan.cautions == receipt.cautions
    return receipt.cautions


def test_a_store_that_matched_nothing_is_named(guarding, people, tmp_path):
    guard = guarding([people, Journaled(tmp_path / "other")])
    [caution] = both(guard.forget_namespace, RACHEL)
    assert caution.code == "nothing-in-store"
    assert "Journaled (back end 2)" in caution.reason
    assert both(guard.forget_namespace, RACHEL) == ()


def test_a_namespace_that_differs_only_in_its_capitals(guarding, people):
    assert [caution.code for caution in both(guarding(people).forget_namespace, "users/Rachel")] == ["similar-name"]
    assert people.read("health", namespace=RACHEL) == DIAGNOSIS


def test_subjects_that_are_similar_or_share_a_record(guarding, store):
    store.write("call", {"about": "rachel", "text": "Rachel rang Bob about the roof"})
    store.subjects = lambda: [["rachel", "bob"], ["Rachél"], ["rachel2"]]
    found = both(guarding(store).forget_subject, "rachel")
    assert [(caution.code, caution.count) for caution in found] == [("similar-name", 1), ("shared", 1)]


def test_the_copy_that_an_import_made_in_the_home(guarding, people, home, clock):
    with unghost.open(home, clock=clock) as memory:
        memory.import_backend(people, subjects=lambda namespace, key, value: namespace[1:])
    guard = guarding(people)
    assert [(each.code, each.count) for each in both(guard.forget_namespace, RACHEL)] == [("outside-scope", 1)]
    assert [each.code for each in both(guard.forget, "k")] == ["outside-scope"]
