"""Legal holds: what they keep in a foreign store, and what the release finishes."""

import shutil

import pytest

import unghost
from unghost.testing import LaggingShard

from support import set_policy
from support.journal_store import Bare, Journaled

ADDRESS, YEAR = "12 Alder Lane, Denver", 365 * 86400
ALICE = {"about": "alice", "text": "Alice's own words"}
BOB = {"about": "bob", "text": "Bob said something else"}
HOLDS = {
    "key": {"key": "note", "namespace": "users/one"},
    "namespace": {"namespace": "users/one"},
    "subject": {"subject": "alice"},
}
FORGETS = {
    "key": lambda guard, **options: guard.forget("note", namespace="users/one", **options),
    "namespace": lambda guard, **options: guard.forget_namespace("users", **options),
    "subject": lambda guard, **options: guard.forget_subject("alice", **options),
}


@pytest.fixture
def people(store):
    store.write("note", ALICE, namespace=("users", "one"))
    store.write("note", BOB, namespace=("users", "one more"))
    return store


def statuses(receipts):
    return [receipt.status for receipt in receipts]


def reasons(receipt):
    return " ".join(signal.reason for signal in receipt.signals)


def witnesses(guard):
    book = guard._workflow.store
    return book.witnesses(guard._workflow.only_client, book.items(guard._workflow.only_client))


@pytest.mark.parametrize("forget", FORGETS)
@pytest.mark.parametrize("hold", HOLDS)
def test_however_a_hold_and_a_forget_overlap(guarding, people, memory, hold, forget):
    hold_id, guard = memory.hold(**HOLDS[hold], reference="CASE-1"), guarding(people)
    assert [step.namespace for step in FORGETS[forget](guard, dry_run=True).steps if step.held] == [("users", "one")]
    held = FORGETS[forget](guard, purge=True, reference="DSR-1")
    assert (held.status, [signal.code for signal in held.signals]) == ("held", ["legal-hold"])
    assert (people.read("note", namespace=("users", "one")), guard.read("note", namespace="users/one")) == (ALICE, None)
    assert (BOB["text"] in people.log.read_text()) == (forget != "namespace")
    assert "alice" not in held.to_json().lower()
    with pytest.raises(unghost.Quarantined, match="legal hold"):
        guard.write("note", "something new", namespace="users/one")
    assert guard.sweep() == []

    [done] = guard.release(hold_id)
    assert (done.status, done.count, done.reference) == ("erased", held.count, "DSR-1")
    assert (done.supersedes, guard.cases(), guard.holds()) == (held.id, [], [])
    assert (ALICE["text"] in people.log.read_text(), guard.read("kept")) == (False, "7 Birch Road, Oslo")


@pytest.mark.parametrize("hold", HOLDS)
def test_a_hold_stops_nothing_else(guarding, people, hold):
    guard = guarding(people)
    guard.hold(**HOLDS[hold], reference="CASE-1")
    assert guard.read("note", namespace="users/one") == ALICE
    assert [(each.covers, each.reference) for each in guard.holds()] == [(hold, "CASE-1")]
    assert guard.forget_subject("bob", purge=True).status == "erased"
    assert guard.forget("never written", namespace="users/one").status == "absent"


def test_the_release_purges_only_if_that_was_asked_for(guarding, store):
    guard = guarding(store)
    hold_id = guard.hold(key="k")
    guard.forget("k")
    assert (statuses(guard.release(hold_id)), store.read("k"), store.purges) == (["ghost"], None, 0)


def test_the_last_of_two_holds_decides_and_a_sweep_finishes_a_release_made_elsewhere(guarding, people, memory):
    guard, first, second = guarding(people), memory.hold(subject="alice"), memory.hold(namespace="users")
    guard.forget_subject("alice", purge=True)
    assert (guard.release(second), memory.release(first)) == ([], [])
    assert (statuses(guard.cases()), guard.read("note", namespace="users/one")) == (["held"], None)
    assert statuses(guarding(people).sweep()) == ["erased"]


def test_after_years_without_a_witness_it_still_ends_erased(guarding, store, clock):
    guard = guarding(store)
    hold_id = guard.hold(key="k")
    guard.forget("k", purge=True)
    clock.sleep(3 * YEAR)
    assert (guard.sweep(), witnesses(guard)) == ([], {})
    assert guard.forget("k").count == 1
    assert [(receipt.status, receipt.count) for receipt in guard.release(hold_id)] == [("erased", 1)] * 2


@pytest.mark.parametrize("years", [0, 3])
def test_a_value_that_vanished_unseen_is_never_erased(guarding, store, clock, years):
    guard = guarding(store)
    hold_id = guard.hold(key="k")
    guard.forget("k", purge=True)
    clock.sleep(years * YEAR)
    store.forget("k"), store.purge()
    [told] = guard.sweep()
    assert (told.status, "deleted or changed" in reasons(told)) == ("held", True)
    assert statuses(guard.release(hold_id)) == ["unverified"]


@pytest.mark.parametrize(("years", "status"), [(0, "erased"), (3, "ghost")])
def test_the_release_spares_what_another_client_has_since_written(guarding, store, clock, years, status):
    guard = guarding(store)
    hold_id = guard.hold(key="k")
    guard.forget("k", purge=True)
    clock.sleep(years * YEAR)
    store.write("k", "somebody else's record")
    assert (statuses(guard.release(hold_id)), store.read("k")) == ([status], "somebody else's record")


@pytest.mark.parametrize("hold", HOLDS)
def test_a_hold_on_an_open_case_stops_the_purge_of_what_is_left(guarding, people, clock, hold):
    guard = guarding(people)
    assert guard.forget("note", namespace="users/one").status == "ghost"
    hold_id = guard.hold(**HOLDS[hold])
    assert statuses(guard.cases()) == ["held"]
    other = guard.forget("k", purge=True)
    assert (other.status, "legal hold" in reasons(other), people.read("k")) == ("ghost", True, None)
    with pytest.raises(unghost.BackendError, match="legal hold"):
        guard.purge()
    clock.sleep(20 * 86400), guard.sweep()
    assert (people.purges, ALICE["text"] in people.log.read_text()) == (0, True)
    assert (statuses(guard.release(hold_id)), people.purges) == (["erased"] * 2, 1)


def test_the_witness_of_remains_outlives_the_limit_and_no_longer_than_the_hold(guarding, store, clock):
    guard = guarding(store)
    guard.forget("k")
    hold_id = guard.hold(key="k")
    clock.sleep(3 * YEAR), guard.sweep(), guard._memory.sweep()
    assert (statuses(guard.release(hold_id)), len(witnesses(guard))) == (["ghost"], 1)
    clock.sleep(YEAR)
    assert witnesses(guard) == {}


def test_a_hold_placed_during_the_wait_stops_the_next_forget(guarding, store, memory):
    calls = []
    store.forget = lambda key: calls.append(memory.hold(key="k"))  # The delete does not take.
    guard = guarding(store)
    assert (guard.forget("k").status, guard.sweep(), len(calls), store.read("k")) == ("held", [], 1, ADDRESS)
    del store.forget
    guard.release(calls[0])
    assert statuses(guard.purge()) == ["erased"]


def test_a_store_that_knows_no_subjects_keeps_everything_and_says_why(guarding):
    bare = Bare()
    bare.write("k", ADDRESS)
    guard = guarding(bare)
    hold_id = guard.hold(subject="alice")
    receipt = guard.forget("k")
    assert (receipt.status, "knows no subjects" in reasons(receipt), "TTL" in reasons(receipt)) == ("held", True, True)
    assert (guard.forget("never written").status, "forget" in bare.calls) == ("absent", False)
    assert (statuses(guarding(bare).release(hold_id)), bare.values) == (["unverified"], {})


def test_a_store_that_cannot_answer_keeps_the_record_until_it_can(guarding, people):
    guard = guarding(people)
    guard.hold(subject="alice")
    people.keys_of = {}.__getitem__
    assert (guard.forget("k", purge=True).status, people.read("k")) == ("held", ADDRESS)
    del people.keys_of
    assert statuses(guard.sweep()) == ["erased"]


def test_a_release_while_the_store_is_down(guarding, store):
    guard = guarding(store)
    hold_id = guard.hold(key="k")
    guard.forget("k", purge=True)
    store.read = {}.__getitem__
    assert "did not answer" in reasons(*guard.release(hold_id))
    del store.read
    assert statuses(guard.sweep()) == ["erased"]


def test_names_compare_as_in_a_home(guarding, store):
    store.write("caf\udce9", "a value under a Latin-1 key", namespace=("zoe\u0308",))
    store.write("seat", {"about": "zoe\u0308", "text": "Her own words"})
    guard = guarding(store)
    guard.hold(namespace="zo\xeb"), guard.hold(subject="zo\xeb")
    assert (guard.forget_namespace("zoe\u0308").status, guard.forget("seat").status) == ("held", "held")


def test_several_back_ends(guarding, people, tmp_path):
    other, guard = Journaled(tmp_path / "other"), guarding(people)
    other.write("draft", {"about": "alice", "text": "A draft of hers"})
    both = guarding([people, other])
    hold_id = guard.hold(namespace="users")
    receipt = both.forget_subject("alice", max_wait_ms=1000, purge=True)
    assert (receipt.status, receipt.count, other.log.read_text(), len(people.state())) == ("held", 2, "", 4)
    assert [(receipt.status, receipt.count) for receipt in guard.release(hold_id)] == [("erased", 2)]


def test_a_reconciliation_waits_for_the_release(guarding, clock):
    shard = LaggingShard(clock=clock)
    shard.write("tz", "America/Denver"), clock.sleep(1)
    shard.forget("tz"), clock.sleep(0.18), shard.write("tz", "UTC"), clock.sleep(1)
    guard = guarding(shard)
    hold_id = guard.hold(key="tz")
    assert guard.reconcile("tz", keep=True, purge=True).status == "held"
    clock.sleep(1)
    assert (shard.read("tz"), guard.read("tz")) == (["America/Denver", "UTC"], None)
    assert (statuses(guard.release(hold_id)), guard.read("tz")) == (["erased"], "UTC")


def test_a_held_record_does_not_expire(guarding, clock):
    shard = LaggingShard(clock=clock)
    shard.write("k", ADDRESS), clock.sleep(1)
    guard = guarding(shard)
    hold_id = guard.hold(key="k")
    assert "TTL" not in reasons(guard.forget("k", purge=True))
    clock.sleep(3 * YEAR)
    assert (shard.read("k"), statuses(guard.release(hold_id))) == (ADDRESS, ["erased"])


def test_a_held_record_is_not_hidden_and_each_namespace_has_its_terms(guarding, people, home):
    home.mkdir()
    set_policy(home, '[namespaces.users]\nscope = "visibility"\nowner = "people"\ndeadline = "2d"')
    guard = guarding(people)
    hold_id = guard.hold(namespace="users/one")
    receipts = [guard.forget_subject("alice"), guard.forget_subject("bob"), guard.forget("k")]
    assert statuses(receipts) == ["held", "hidden", "ghost"]
    terms = [(case.owner, case.deadline and case.deadline - case.opened_at) for case in guard.cases()]
    assert terms == [("people", 2 * 86400), (None, None)]
    assert statuses(guard.release(hold_id)) == ["hidden"]


@pytest.mark.parametrize(
    "call",
    [
        lambda guard: guard.hold(),
        lambda guard: guard.hold(subject="alice", key="k"),
        lambda guard: guard.hold(key=""),
        lambda guard: guard.hold(namespace="users"),
        lambda guard: guard.hold(subject="alice", reference="about alice"),
        lambda guard: guard.release("no such hold"),
    ],
)
def test_bad_input_places_no_hold(guarding, call):
    guard = guarding(Bare())
    with pytest.raises(unghost.InvalidInput):
        call(guard)
    assert guard.holds() == []


def test_a_key_mirror_that_is_away_may_still_have_the_witness(guarding, store, cli, tmp_path):
    guarding(store).close()
    assert cli("keys", "mirror", tmp_path / "mirror").code == 0
    with guarding(store) as guard:
        guard.forget("k")
    (tmp_path / "mirror").rename(tmp_path / "unplugged")
    with guarding(store) as guard:
        [receipt] = guard.purge()
        assert (receipt.status, [signal.code for signal in receipt.signals]) == ("ghost", ["backup-retained"])
        assert (guard.sweep(), guard.forget("never written").status) == ([], "absent")
    (tmp_path / "unplugged").rename(tmp_path / "mirror")
    guard = guarding(store)
    assert (statuses(guard.sweep()), guard.cases()) == (["erased"], [])


def test_a_home_restored_to_before_a_hold_still_keeps_the_record(guarding, people, home, tmp_path):
    guarding(people).close()
    shutil.copytree(home / "data", tmp_path / "old")
    with guarding(people) as guard:
        guard.hold(subject="alice")
    shutil.rmtree(home / "data"), shutil.copytree(tmp_path / "old", home / "data")
    receipt = guarding(people).forget("note", namespace="users/one", purge=True)
    assert (receipt.status, "restored data" in reasons(receipt), len(people.state())) == ("held", True, 4)
