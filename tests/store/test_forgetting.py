"""Each test has a bystander. "Gone" means that old data cannot be decrypted with any key that is left."""

import pytest

import unghost

from support import all_bytes, codes, contents, copy_of, problems, put_back, reader, set_policy
from support.faults import dropping_overwrites, failing, watched
from support.reader import recoverable
from support.sides import on_server

FORGETS = {
    "key": lambda memory, **options: memory.forget("k", namespace="alice", **options),
    "namespace": lambda memory, **options: memory.forget_namespace("alice", **options),
    "subject": lambda memory, **options: memory.forget_subject("alice", **options),
}


@pytest.fixture(params=FORGETS)
def forget(request, memory):
    memory.write("k", "secret", namespace="alice", subjects=["alice"])
    memory.write("k", "bystander", namespace="bob", subjects=["bob"])
    return lambda **options: FORGETS[request.param](memory, **options)


def test_no_version_survives_in_any_copy(home, memory, forget):
    first = copy_of(home / "data")
    memory.write("k", "secret 2", namespace="alice")
    second = copy_of(home / "data")
    assert recoverable(first, home / "keys") == ["bystander", "secret"]  # The reader is not blind.
    receipt = forget()
    assert (receipt.status, receipt.count, receipt.complete, receipt.signals) == ("erased", 1, True, ())
    for data in (first, second, home / "data"):
        assert recoverable(data, home / "keys") == ["bystander"]
    assert contents(memory) == {"bob/k": "bystander"}
    assert forget().status == "absent"


def test_a_subject_added_later_takes_the_earlier_versions(home, memory):
    memory.write("k", "first")
    old = copy_of(home / "data")
    memory.write("k", "second", subjects=["alice"])
    memory.write("k", "third")
    assert memory.forget_subject("alice").count == 1
    assert recoverable(old, home / "keys") == []


def test_a_shared_record_goes_with_either_subject(memory):
    memory.write_many(
        [{"key": "both", "value": 1, "subjects": ["a", "b"]}, {"key": "own", "value": 2, "subjects": ["b"]}]
    )
    assert memory.forget_subject("a").count == 1
    assert contents(memory) == {"own": 2}
    assert memory.forget_subject("b").count == 1


def test_a_namespace_takes_the_keys_of_those_below_it(home, memory):
    memory.write("k", 1, namespace="a/b/c")
    memory.write("k", 2, namespace="z")
    before = reader.live_keys(home / "keys")
    memory.forget_namespace("a")
    assert len(before) - len(reader.live_keys(home / "keys")) == 4
    assert contents(memory) == {"z/k": 2}


@pytest.mark.parametrize("by", ["namespace", "subject"])
def test_paging(home, memory, by):
    memory.write_many([(str(n), n) for n in range(1001)], namespace="alice", subjects=["alice"])
    memory.write("k", "bystander")
    old, before = copy_of(home / "data"), reader.live_keys(home / "keys")
    assert len(memory.records("alice")) == FORGETS[by](memory).count == 1001
    assert contents(memory) == {"k": "bystander"}
    left = all_bytes(home / "keys") + all_bytes(home / "data")
    assert sum(before[row[0]] in left for row in reader.rows(old)) == 1


def test_false_success(memory):
    memory.write("Alice", 1, namespace="Alice", subjects=["Alice"])
    for receipt in (
        memory.forget("Alise", namespace="Alice"),
        memory.forget("Alice"),
        memory.forget_namespace("Alise"),
        memory.forget_subject("alice"),
    ):
        assert (receipt.status, receipt.count, receipt.complete) == ("absent", 0, True)
    assert contents(memory) == {"Alice/Alice": 1}


def test_a_subject_with_nothing_left_is_absent(memory):
    memory.write("k", 1, subjects=["alice"])
    memory.forget("k")
    assert memory.forget_subject("alice").status == "absent"


def test_wildcards_and_prefixes(memory):
    names = ["%", "*", "a_b", "a-b", "a.b", "acme", "acme-corp", "acme\0", "'; DROP TABLE records; --"]
    for name in names:
        memory.write("k", name, namespace=name)
    for done, name in enumerate(names, 1):
        assert memory.forget_namespace(name).count == 1
        assert sorted(contents(memory).values()) == sorted(names[done:])


@pytest.mark.parametrize("nothing", ["", (), [], None, [""]])
@pytest.mark.parametrize("call", ["forget", "forget_namespace", "forget_subject"])
def test_root_by_accident(memory, call, nothing):
    memory.write("k", 1)
    with pytest.raises(unghost.InvalidInput):
        getattr(memory, call)(nothing)
    assert (contents(memory), memory.receipts()) == ({"k": 1}, [])


@pytest.mark.parametrize("namespace", ["", "/", "a/", "/a"])
def test_an_empty_label_is_not_the_root(memory, namespace):
    for call in (memory.records, memory.forget_namespace):
        with pytest.raises(unghost.InvalidInput):
            call(namespace)


def test_late_write(memory, forget):
    mark = memory.mark()
    forget()
    with pytest.raises(unghost.WriteRefused):
        memory.write("k", "late", namespace="alice", since=mark)
    with pytest.raises(unghost.WriteRefused):
        memory.write_many([("k", "late")], namespace="alice", since=mark)
    memory.write("k", "on time", namespace="bob", since=mark)
    memory.write("k", "new", namespace="alice", subjects=["alice"], since=memory.mark())
    assert contents(memory) == {"alice/k": "new", "bob/k": "on time"}


@pytest.mark.parametrize("by", FORGETS)
def test_a_late_first_write(memory, by):
    mark = memory.mark()
    assert FORGETS[by](memory).status == "absent"
    with pytest.raises(unghost.WriteRefused):
        memory.write("k", "late", namespace="alice", subjects=["alice"], since=mark)


def test_a_late_write_below_a_namespace_that_was_written_again(memory):
    mark = memory.mark()
    memory.forget("k", namespace="a/b")
    memory.forget_namespace("a")
    memory.write("other", 1, namespace="a/b")
    with pytest.raises(unghost.WriteRefused):
        memory.write("k", "late", namespace="a/b", since=mark)


def test_a_mark_from_the_future_is_refused(memory):
    with pytest.raises(unghost.WriteRefused):
        memory.write("k", 1, since=memory.mark() + 1000)


def test_block_and_unblock(memory):
    memory.write("k", 1, namespace="a/b", subjects=["alice"])
    memory.forget_subject("alice", block=True)
    memory.forget_namespace("a/b", block=True)
    memory.forget_namespace("a")  # The parent's key goes, and the block must not go with it.
    for where in ({"subjects": ["bob", "alice"]}, {"namespace": "a/b"}, {"namespace": "a/b/c"}):
        with pytest.raises(unghost.WriteRefused):
            memory.write("k", 2, **where)
    memory.write("k", 3, namespace="a/bc", subjects=["a"])
    assert memory.unblock(subject="alice")
    assert memory.unblock(namespace="a/b")
    assert not memory.unblock(subject="alice")
    memory.write("k", 4, namespace="a/b", subjects=["alice"])
    assert contents(memory) == {"a/b/k": 4, "a/bc/k": 3}


def test_a_dry_run_touches_no_file(memory, forget):
    ref, steps = memory.get("k", namespace="alice").ref, []
    with watched(steps.append):
        plan = forget(dry_run=True, idempotency_token="t")
    assert (plan, steps) == (unghost.Plan(1, (ref,)), [])
    assert forget(idempotency_token="t").status == "erased"


def test_the_same_token_returns_the_same_receipt_and_spares_a_new_record(memory, forget):
    receipt = forget(idempotency_token="t")
    memory.write("k", "new", namespace="alice", subjects=["alice"])
    assert forget(idempotency_token="t").to_json() == receipt.to_json()
    assert memory.read("k", namespace="alice") == "new"


def test_a_token_cannot_vouch_for_another_name(memory, forget):
    forget(idempotency_token="t")
    with pytest.raises(unghost.InvalidInput, match="different forget"):
        memory.forget("k", namespace="bob", idempotency_token="t")


def test_references(memory, forget):
    with pytest.raises(unghost.InvalidInput, match="reference"):
        forget(reference="asked by Alice")
    with pytest.raises(unghost.InvalidInput, match="reference"):
        memory.forget("x", namespace="users/al", reference="for Al")
    receipt = forget(reference="DSR-7")
    other = memory.forget("x", namespace="office/1", reference="DSR-1")
    assert (receipt.count, receipt.reference) == (1, "DSR-7")
    assert (memory.receipts("DSR-7"), memory.receipts()) == ([receipt], [receipt, other])


def test_under_scope_visibility_the_best_status_is_hidden(home):
    set_policy(home, b'\xef\xbb\xbfscope = "visibility"\r\n')
    with unghost.open(home) as memory:
        memory.write("k", 1)
        receipt = memory.forget("k")
        assert (receipt.status, receipt.complete, memory.cases()) == ("hidden", True, [])


def test_survivors(memory):
    memory.write_many({"key": str(n), "value": n, "subjects": ["even" if n % 2 == 0 else "odd"]} for n in range(4000))
    assert memory.forget_subject("even").count == 2000
    memory.write_many((str(n), -n) for n in range(1, 4000, 4))
    assert contents(memory) == {str(n): -n if n % 4 == 1 else n for n in range(1, 4000, 2)}


# What earns `erased` is a synced overwrite, read back. Each of these takes one part of that away.


@pytest.mark.parametrize(("step", "status"), [("write", "ghost"), ("sync", "unverified")])
def test_fails_midway_then_completes(home, memory, forget, step, status):
    old = copy_of(home / "data")
    with failing(step):
        first = forget(reference="DSR-7")
        assert (first.status, first.complete) == (status, False)
        assert contents(memory) == {"bob/k": "bystander"}
        assert [(case.status, case.reference) for case in memory.cases()] == [(status, "DSR-7")]
        assert not forget().complete
        assert not memory.forget_subject("perhaps theirs").complete
    again = forget()
    assert (again.status, again.count, memory.cases()) == ("erased", 1, [])
    assert [(r.status, r.supersedes) for r in memory.receipts("DSR-7")] == [(status, None), ("erased", first.id)]
    assert recoverable(old, home / "keys") == ["bystander"]
    assert forget().status == "absent"
    assert problems(memory) == []


def test_storage_that_drops_the_overwrite_is_caught_by_reading_back(memory, forget):
    with dropping_overwrites():
        receipt = forget()
    assert (receipt.status, "key-retained" in codes(receipt)) == ("ghost", True)


@pytest.mark.skipif("sys.platform == 'win32'", reason="replaces a file that is open")
def test_the_read_back_is_from_the_file_now_at_the_path(home, memory, forget):
    old = copy_of(home / "keys")
    with watched(lambda step: step == "sync" and put_back(old, home / "keys")):
        assert forget().status in (("ghost", "unverified") if on_server("keys") else ("ghost",))
    assert (memory.cases(), memory.receipts()[-1].status) == ([], "erased")


def test_a_failure_before_the_intent_changes_nothing(memory, forget):
    with failing("commit"), pytest.raises(unghost.StorageError):
        forget()
    assert memory.read("k", namespace="alice") == "secret"


def test_a_failure_before_the_receipt_is_finished_by_the_next_call(memory, forget):
    with failing("commit", after=1), pytest.raises(unghost.StorageError, match="next call will finish"):
        forget(idempotency_token="t")
    receipt = forget(idempotency_token="t")
    assert (receipt.status, receipt.count, memory.receipts()) == ("erased", 1, [receipt])
