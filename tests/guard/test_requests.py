"""Namespaces, subjects, batches, tokens, and telling the owner."""

import http.server
import json
import threading

import pytest

import unghost
from unghost.guard import inspection
from unghost.testing import LaggingShard, check_backend

from support import everything_in, set_policy
from support.journal_store import Bare, Journaled


def test_a_namespace(guarding, store):
    for namespace in (("acme",), ("acme", "below"), ("acme-corp",)):
        store.write("k", f"a value in {' '.join(namespace)}.", namespace=namespace)
    guard = guarding(store)
    assert guard.forget_namespace("acme", dry_run=True).count == 2
    assert (len(store.state()), guard.cases()) == (5, [])
    assert guard.forget_namespace("acme").status == "ghost"
    again = guard.forget_namespace("acme", purge=True)  # Its records are no longer listed, yet it is not absent.
    assert (again.status, again.count, len(store.state()), guard.cases()) == ("erased", 2, 3, [])
    assert guard.forget_namespace("acme").status == "absent"


def test_asking_again_for_a_subject_spares_a_key_that_is_now_someone_elses(guarding, store):
    store.write("seat", {"about": "alice", "text": "Alice's own words"})
    guard = guarding(store)
    guard.forget_subject("alice")
    guard.write("seat", {"about": "bob", "text": "Bob sits here now"})
    receipt = guard.forget_subject("alice", purge=True)
    assert (receipt.status, receipt.count, guard.read("seat")["about"]) == ("erased", 1, "bob")


def test_one_ghost_among_many_decides(guarding, store):
    store.remains = lambda key, namespace: ["history"] if key == "kept" else []
    guard = guarding(store)
    receipt = guard.forget_many(["k", "kept", "never written"], purge=True)
    assert (receipt.status, receipt.count) == ("ghost", 2)
    del store.remains
    assert [(receipt.status, receipt.count) for receipt in guard.sweep()] == [("erased", 2)]


def test_a_thousand_forgets_share_one_wait_one_purge_and_one_scan(guarding, clock, monkeypatch):
    shard, calls, scan_copy = LaggingShard(clock=clock), [], inspection._note
    for number in range(1001):
        shard.write(str(number), f"value {number * 7919:09d}.")
    clock.sleep(1)
    shard.purge = lambda: calls.append("purge") or LaggingShard.purge(shard)
    monkeypatch.setattr(inspection, "_note", lambda copy, *rest: calls.append(copy.label) or scan_copy(copy, *rest))
    began = clock()
    receipt = guarding(shard).forget_many(map(str, range(1000)), purge=True)
    assert (receipt.status, receipt.count, clock() - began < 0.25) == ("erased", 1000, True)
    one_pass = ["LaggingShard", *(f"replica {n} of LaggingShard" for n in range(3))]
    assert calls == [*one_pass, "purge", *one_pass]
    assert shard.keys(()) == [((), "1000")]


def test_separate_forgets_share_a_purge(guarding, store):
    guard = guarding(store)
    guard.forget("k"), guard.forget("kept")
    assert ([receipt.status for receipt in guard.purge()], guard.purge(), store.purges) == (["erased"] * 2, [], 1)


def test_the_same_token_returns_the_same_receipt_and_spares_a_new_record(guarding, store):
    guard = guarding(store)
    receipt = guard.forget("k", purge=True, idempotency_token="t")
    guard.write("k", "a new record")
    assert (guard.forget("k", idempotency_token="t"), guard.read("k")) == (receipt, "a new record")
    with pytest.raises(unghost.InvalidInput):
        guard.forget("kept", idempotency_token="t")


@pytest.mark.parametrize(
    "call",
    [
        lambda guard: guard.forget(""),
        lambda guard: guard.forget("k", namespace=""),
        lambda guard: guard.forget("k", reference="about k"),
        lambda guard: guard.forget("k", max_wait_ms=-1),
        lambda guard: guard.forget_many("k"),
        lambda guard: guard.forget_many([]),
        lambda guard: guard.forget_namespace(()),
        lambda guard: guard.forget_subject(""),
        lambda guard: guard.write("k", None),
    ],
)
def test_bad_input_changes_nothing(guarding, store, call):
    guard = guarding(store)
    with pytest.raises(unghost.InvalidInput):
        call(guard)
    assert (len(store.state()), guard.cases()) == (2, [])


def test_what_a_back_end_cannot_do_is_an_error_and_not_absent(guarding):
    guard = guarding(Bare())
    for call in (guard.forget_namespace, guard.forget_subject, lambda name: guard.forget("k", namespace=name)):
        with pytest.raises(unghost.InvalidInput):
            call("alice")
    for options in ({"backend": "redis://"}, {"backend": Bare(), "backups": "one"}, {"backend": Bare(), "contract": 1}):
        with pytest.raises(unghost.InvalidInput):
            guarding(**options)


def test_a_stores_own_error_is_not_passed_on(guarding, store):
    store.read = {}.__getitem__
    with pytest.raises(unghost.BackendError, match="KeyError") as caught:
        guarding(store).read("canary")
    assert "canary" not in everything_in(caught.value)


@pytest.mark.parametrize("url", ["", "mysql://user:hunter2@localhost", "chroma:///no/such/hunter2?collection=c", None])
def test_a_bad_url_is_not_repeated(url):
    with pytest.raises(unghost.Error) as caught:
        unghost.connect(url)
    assert "hunter2" not in everything_in(caught.value)


def test_the_callback_hears_of_each_open_case_once(guarding, store, home):
    home.mkdir()
    set_policy(home, 'owner = "privacy-team"')
    heard = []
    guard = guarding(store, on_case=heard.append)
    guard.forget("k"), guard.sweep(), guard.purge()
    assert [(case.status, case.owner) for case in heard] == [("ghost", "privacy-team")]
    with pytest.warns(UserWarning, match="callback"):
        assert guarding(store, on_case=lambda case: 1 / 0).forget("kept").status == "ghost"


@pytest.fixture
def receiver(home):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            status = server.refusals.pop() if server.refusals else 204
            if status == 204:
                server.bodies.append(body)
            self.send_response(status)
            self.end_headers()

        def log_message(self, *arguments):
            pass

    server = http.server.HTTPServer(("127.0.0.1", 0), Handler)
    server.refusals, server.bodies = [], []
    threading.Thread(target=server.serve_forever, args=[0.01]).start()
    home.mkdir()
    set_policy(home, f'webhook = "http://127.0.0.1:{server.server_port}/cases"')
    yield server
    server.shutdown(), server.server_close()


def test_the_webhook_gets_signed_receipts_and_is_retried(guarding, store, receiver):
    receiver.refusals = [500, 302]
    guard = guarding(store)
    guard.forget("never written"), guard.forget("k"), guard.sweep(), guard.purge()
    assert [unghost.verify_receipt(body, guard.public_key()).status for body in receiver.bodies] == ["ghost", "erased"]


def test_the_webhook_gets_first_time_erasures_if_the_policy_asks(guarding, store, receiver, home, cli):
    set_policy(home, f'webhook = "http://127.0.0.1:{receiver.server_port}/cases"\nwebhook_all = true')
    sent = [guarding(store).forget("k", purge=True).id]
    cli("write", "note", "A value")
    sent.append(cli("forget", "note", "--json").json["id"])
    cli("sweep")
    assert [(body["id"], body["status"]) for body in map(json.loads, receiver.bodies)] == [
        (each, "erased") for each in sent
    ]


def test_what_the_webhook_missed_is_sent_by_a_later_sweep(guarding, store, receiver, cli):
    receiver.refusals = [503] * 6
    with guarding(store) as guard:
        sent = [guard.forget("k").id, guard.forget("kept").id]
    assert (cli("sweep", "--json").json["undelivered"], receiver.bodies) == (2, [])
    assert cli("sweep", "--json").json["undelivered"] == 0
    assert [json.loads(body)["id"] for body in receiver.bodies] == sent


@pytest.mark.parametrize("backend", [LaggingShard, lambda: LaggingShard(opaque=True)], ids=["replicas", "opaque"])
def test_the_shard_conforms(backend):
    assert check_backend(backend()) is None


@pytest.mark.parametrize(
    ("fault", "problem"),
    [
        ({}, None),
        ({"purge": lambda self: None}, "still ghost"),
        ({"files": lambda self: [b"nothing"]}, "never saw"),
        ({"keys": lambda self, namespace: Journaled.keys(self, namespace)[:10]}, "lists 10 records"),
        ({"keys": lambda self, ns: [n for n in self.state() if "/".join(n[0]).startswith("/".join(ns))]}, "'acme'"),
        ({"remains": lambda self, key, namespace: ["history"] if key == "canary-1" else []}, "history"),
        ({"purge": lambda self: self.log.write_text("")}, "not forgotten"),
    ],
    ids=["sound", "no purge", "wrong files", "one page", "prefixes", "leaves history", "loses bystanders"],
)
def test_the_conformance_test_finds_a_faulty_adapter(tmp_path, fault, problem):
    backend = type("Adapter", (Journaled,), fault)(tmp_path)
    if problem is None:
        assert check_backend(backend, records=12) is None
    else:
        with pytest.raises(AssertionError, match=problem):
            check_backend(backend, records=12)


def test_a_subject_is_not_absent_while_its_record_is_half_forgotten(guarding, store):
    store.write("seat", {"about": "alice", "text": "Alice's own words"})
    guard = guarding(store)
    guard.forget("seat")
    assert (guard.forget_subject("alice").status, guard.forget_subject("bob").status) == ("ghost", "absent")


def test_a_key_that_changes_hands_after_the_listing_is_spared(guarding, store):
    listings = iter([[((), "kept")], []])
    store.keys_of = lambda subject: next(listings)
    assert (guarding(store).forget_subject("alice").status, len(store.state())) == ("absent", 2)


def test_a_key_that_cannot_be_deleted_does_not_hold_up_the_others(guarding, store):
    store.forget = lambda key: {}[key] if key == "k" else Journaled.forget(store, key)
    with pytest.raises(unghost.ErasureRetentionViolation):
        guarding(store).forget_many(["k", "kept"], max_wait_ms=0)
    assert store.read("kept") is None


def test_a_listed_key_that_is_not_utf_8(guarding, store):
    store.write("caf\udce9", "a value under a Latin-1 key", namespace=("a",))
    assert guarding(store).forget_namespace("a", purge=True).status == "erased"


@pytest.mark.parametrize(
    "part", [{"keys": lambda ns: [(("a",), 7)]}, {"keys": lambda ns: ["k"]}, {"traces": lambda key, ns: ["text"]}]
)
def test_a_malformed_answer_is_an_error_that_leaves_no_case(guarding, store, part):
    store.write("k", 1, namespace=("a",))
    vars(store).update(part)
    guard = guarding(store)
    with pytest.raises(unghost.BackendError):
        guard.forget_namespace("a")
    assert (guard.cases(), guard.sweep()) == ([], [])


def test_one_path_in_place_of_a_list_is_that_path(guarding, store):
    store.files = lambda: str(store.folder)
    assert guarding(store).forget("k", purge=True).status == "erased"


def test_a_back_end_may_call_another_guard_on_the_same_home(guarding, store):
    inner, outer = guarding(store), Bare()
    outer.read = inner.read
    assert guarding(outer).read("k") == store.read("k")


@pytest.fixture
def two(tmp_path):
    stores = [Journaled(tmp_path / name) for name in ("one", "two")]
    for store in stores:
        store.write("k", f"12 Alder Lane, in {store.log.parent.name}")
        store.write("kept", "7 Birch Road, Oslo")
    return stores


def test_one_forget_covers_several_back_ends(guarding, two):
    receipt = guarding(two).forget("k", purge=True)
    assert receipt.status == "erased"
    assert receipt.count == 2
    assert ["Alder" in store.log.read_text() for store in two] == [False, False]
    assert [store.read("kept") for store in two] == ["7 Birch Road, Oslo"] * 2


def test_one_back_end_that_keeps_the_value_keeps_the_whole_request_open(guarding, two, monkeypatch):
    monkeypatch.setattr(two[1], "purge", lambda: None)
    assert guarding(two).forget("k", purge=True).status == "ghost"


def test_several_back_ends_cannot_be_read_or_written_as_one(guarding, two):
    guard = guarding(two)
    for call in (lambda: guard.read("k"), lambda: guard.write("k", 1), lambda: guard.reconcile("k")):
        with pytest.raises(unghost.InvalidInput, match="several back ends"):
            call()
    assert guarding(two[:1]).read("kept") == "7 Birch Road, Oslo"


def test_a_list_of_back_ends_is_checked_before_a_home_is_made(guarding, two, home):
    for backends, options in (([], {}), ([two[0], "redis://"], {}), (two, {"contract": unghost.Contract()})):
        with pytest.raises(unghost.InvalidInput):
            guarding(backends, **options)
    assert not home.exists()
