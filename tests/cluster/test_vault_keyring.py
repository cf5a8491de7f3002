"""The keyring in Vault on its own: what one client may go on believing after another client's change."""

import threading
from collections import Counter
from contextlib import ExitStack, closing
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import pytest
from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

from unghost import KeyringError
from unghost.keyring import slots
from unghost.keyring.paged import freshness, pages, parallel, signing_key
from unghost.keyring.paged.freshness import View
from unghost.keyring.paged.keyring import OLDER_VERSION, PagedKeyring, create_keyring
from unghost.keyring.protocol import Destruction, locked
from unghost.keyring.slots import Cause, KeyRef, Kind, Label, State
from unghost.keyring.vault import address
from unghost.keyring.vault.client import Client

from support import posix_only
from support.sides.vault import Secrets

pytestmark = posix_only
TRUST = Client.timing.trust
TAG = b"t" * 16
LABEL = Label(Kind.RECORD, TAG)


class Database:
    """Where the data stands, as a test sets it."""

    shared = True

    def __init__(self, server=b"one"):
        self.tip, self.server, self.leased, self.taken, self.frees_on_commit = 0, server, 0, False, False

    def look(self):
        return View(self.tip, self.server, self.leased)

    def acquire(self, wait):
        was_taken, self.taken = self.taken, True
        return None if was_taken else self.look()

    def release(self, *, look):
        assert self.taken
        self.taken = False
        return self.look() if look else None

    def release_on_commit(self):
        self.frees_on_commit = True

    def note_leased(self, lease):
        self.leased = lease.stop
        return True


@pytest.fixture
def time(monkeypatch):
    time = SimpleNamespace(now=100.0, slept=[])
    time.monotonic, time.sleep = lambda: time.now, time.slept.append
    monkeypatch.setattr(freshness, "time", time)
    monkeypatch.setattr(Client, "timing", Client.timing._replace(labels=3600))
    return time


@pytest.fixture
def secrets(cluster_home, vault):
    return Secrets(vault, cluster_home.name)


@pytest.fixture
def data():
    return Database()


@pytest.fixture
def connect(cluster_home, data, time):
    def connect(data=data):
        client = Client(replace(address.parse(cluster_home.keys), reserve=0))
        create_keyring(client)
        return stack.enter_context(closing(PagedKeyring(client, data)))

    with ExitStack() as stack:
        yield connect


@pytest.fixture
def one(connect):
    return connect()


@pytest.fixture
def refs(one):
    with locked(one):
        return taken(one, 4)


@pytest.fixture
def other(connect, refs):
    """It has the first page in its cache."""
    other = connect()
    other.poll_head()
    assert other.key(0)
    return other


@pytest.fixture
def calls(monkeypatch):
    """Of Vault, as "post data pages/0"."""
    counted, real = Counter(), Client._call

    def counting(self, method, part, name, *rest, **options):
        counted[f"{method} {part} {name}"] += 1
        return real(self, method, part, name, *rest, **options)

    monkeypatch.setattr(Client, "_call", counting)
    return counted


def emptied():
    return mock.patch.object(Client, "read", return_value=None)


def taken(keyring, count):
    start, keys = keyring.take(count)
    return [KeyRef(number, slots.key_id(key)) for number, key in enumerate(keys, start)]


def destroy(keyring, *refs, cause=Cause.FORGOTTEN, reached=None):
    with locked(keyring):
        keyring.destroy([Destruction(ref, cause, 7) for ref in refs], reached)


def states(found):
    return [slot.state for slot in found]


# The cache


@pytest.mark.parametrize("cause", [Cause.FORGOTTEN, Cause.HELD])
@pytest.mark.parametrize("sign", ["tip", "time", "server", "distrust"])
def test_each_sign_of_a_change_drops_the_page(one, other, refs, data, time, sign, cause):
    before = other.poll_head()
    destroy(one, refs[0], cause=cause)
    assert (other.poll_head(), bool(other.key(0))) == (before, True), "Without a sign, nothing is asked."
    match sign:
        case "tip":
            data.tip += 1
        case "time":
            time.now += TRUST
        case "server":
            data.server = b"two"
        case "distrust":
            other.lock.distrust()
    assert (other.poll_head() != before, other.key(0), bool(other.key(1))) == (True, None, True)


@pytest.mark.parametrize("meanwhile", ["nothing", "distrust", "a change of its own"])
def test_a_head_that_was_read_ahead_counts_from_when_it_was_asked_for(one, other, refs, time, meanwhile):
    destroy(one, refs[0])
    time.now += 0.8 * TRUST
    assert other.lock.is_trusted()
    other.lock._reader.join()
    if meanwhile == "distrust":
        other.lock.distrust()
    elif meanwhile != "nothing":
        other.set_stamp(b"s" * 16)
    time.now += 0.5 * TRUST
    assert other.lock.is_trusted() == (meanwhile == "nothing")
    assert (other.key(0) is None) == (meanwhile != "distrust")
    time.now += 0.6 * TRUST
    assert not other.lock.is_trusted()


@pytest.mark.parametrize("later", [0, 30, 31, 40])
def test_a_client_that_missed_many_changes_drops_it_too(one, other, refs, data, later):
    destroy(one, refs[0])
    for _ in range(later):
        one.set_stamp(b"s" * 16)
    data.tip += 1
    other.poll_head()
    assert other.key(0) is None


def test_more_pages_than_the_head_lists_stand_for_all(one, other, refs, data):
    with locked(one):
        many = [ref for _ in range(2) for ref in taken(one, 17 * pages.SLOTS)][:: pages.SLOTS]
    destroy(one, refs[0], *many)
    assert one.follower.head.recent[-1].pages is None
    data.tip += 1
    other.poll_head()
    assert other.key(0) is None


def test_a_change_elsewhere_costs_one_look_at_the_head_and_no_page(one, other, data, calls):
    with locked(one):
        far = [ref for _ in range(2) for ref in taken(one, 300)][-1]
    destroy(one, far)
    data.tip += 1
    calls.clear()
    for _ in range(2):
        other.poll_head()
        assert other.key(0)
    assert calls == {"get data head": 1}


def test_a_look_at_the_head_that_failed_is_made_again(one, other, refs, data):
    destroy(one, refs[0])
    data.tip += 1
    with emptied(), pytest.raises(KeyringError):
        other.lock.acquire(True)
    data.tip -= 1
    other.poll_head()
    assert (data.taken, other.key(0)) == (False, None)


def test_a_page_that_is_newer_than_the_call_is_found(one, other):
    with locked(one):
        far = [ref for _ in range(2) for ref in taken(one, 300)][-1]
    assert other.slot(far.slot).is_live(far)


def test_the_cache_is_bounded(one, refs, calls, monkeypatch):
    monkeypatch.setattr(pages, "_MOST_CACHED", 1)
    with locked(one):
        one.pass_over(300)
    assert all(one.key(number) for number in (0, 256, 0))
    assert calls["get data pages/0"] == 1


# Reading back


def test_a_read_back_passes_the_cache_in_every_turn_and_outside_one(one, refs, secrets):
    live = secrets.slot(0)
    with locked(one):
        one.destroy([Destruction(refs[0], Cause.FORGOTTEN, 7)])
        assert states(one.read_back(refs[:1])) == [State.DESTROYED]
    marker = secrets.slot(0)
    secrets.put_slot(0, live)
    with locked(one):
        assert states(one.read_back(refs[:1])) == [State.LIVE]
    for content, state in [(marker, State.DESTROYED), (live, State.LIVE)]:
        secrets.put_slot(0, content)
        assert states(one.read_back(refs[:1])) == [state]


def test_within_a_turn_a_page_is_read_back_once_for_each_change(one, refs, calls):
    with locked(one):
        one.read_back(refs)
        one.destroy([Destruction(refs[0], Cause.FORGOTTEN, 7)])
        assert one.key(0) is None
        calls.clear()
        for _ in range(2):
            assert (states(one.read_back(refs[:2])), one.unconfirmed(refs)) == ([State.DESTROYED, State.LIVE], ())
    assert calls == {"get data pages/0": 1}


@pytest.mark.parametrize("slot", [256, 9999])
def test_a_key_beyond_the_last_page_is_missing_and_not_destroyed(one, refs, slot):
    beyond = KeyRef(slot, refs[0].id)
    destroy(one, beyond)
    with locked(one):
        assert (states(one.read_back([beyond])), one.unconfirmed([beyond])) == ([State.MISSING], ())


def test_an_older_version_that_stays_is_never_confirmed(one, refs, secrets, monkeypatch):
    real = Client._call

    def deaf(self, method, part, *rest, **options):
        return None if part == "destroy" else real(self, method, part, *rest, **options)

    with locked(one):
        one.destroy([Destruction(refs[1], Cause.FORGOTTEN, 7)])
        with monkeypatch.context() as patch:
            patch.setattr(Client, "_call", deaf)
            one.destroy([Destruction(refs[0], Cause.FORGOTTEN, 8)])
            assert one.unconfirmed(refs[:1]) == (OLDER_VERSION,)
        assert one.unconfirmed(refs[:1]) == ()
    secrets.put_slot(2, secrets.slot(2))
    assert one.unconfirmed(refs[:1]) == ()
    assert sum(name.startswith("pages-0") for name in secrets.dump()) == 1


def test_a_thorough_check_sees_a_change_by_hand(one, refs, secrets):
    secrets.put_slot(0, bytes(64))
    one.drop_cache()
    assert one.slot(0).state is State.DAMAGED


@pytest.mark.parametrize(
    ("fields", "told"),
    [
        (None, "has lost page 0"),
        ({"home": "00"}, "another home's"),
        ({"format": 2}, "another home's"),
        ({"slots": "AAAA"}, "damaged"),
        ({"slots": 7}, "damaged"),
    ],
)
def test_a_bad_page_is_an_error_and_its_cached_copy_goes(one, refs, secrets, fields, told):
    secrets.change("pages/0", **fields) if fields else secrets.remove("pages/0")
    for call in (lambda: one.read_back(refs), lambda: one.key(0)):
        with pytest.raises(KeyringError, match=told):
            call()


# Destroying


@pytest.mark.parametrize(("cause", "after"), [(Cause.FORGOTTEN, State.DESTROYED), (Cause.HELD, State.HELD)])
def test_only_the_named_key_is_overwritten(one, refs, cause, after):
    destroy(one, refs[0], refs[1]._replace(id=refs[2].id), cause=cause)
    assert states(one.read_back(refs[:2])) == [after, State.LIVE]


def test_a_marker_is_final_and_a_damaged_slot_gets_one(one, refs, secrets):
    destroy(one, refs[0], cause=Cause.EXPIRED)
    secrets.put_slot(1, secrets.slot(1)[:36] + bytes(28))
    destroy(one, *refs[:2], cause=Cause.HELD)
    assert states(one.read_back(refs[:2])) == [State.DESTROYED, State.DAMAGED]
    destroy(one, *refs[:2])
    assert [slot.cause for slot in one.read_back(refs[:2])] == [Cause.EXPIRED, Cause.FORGOTTEN]


def test_the_position_moves_without_a_key_and_never_backwards(one, refs):
    for reached, after in [((5, b"a"), (5, b"a")), ((4, b"b"), (5, b"a")), ((5, b"c"), (5, b"c")), (None, (5, b"c"))]:
        destroy(one, reached=reached)
        assert one.head()[2:] == after


def test_a_change_that_lost_a_race_is_made_on_top_of_the_winner(one, other, refs):
    destroy(one, refs[0], reached=(5, b"a"))
    other.set_stamp(b"s" * 16)
    assert (other.head().position, other.stamp(), other.key(0)) == (5, b"s" * 16, None)


@pytest.mark.parametrize("event", ["restore", "takeover"])
def test_a_change_does_not_go_on_across(event, one, refs, secrets, connect):
    if event == "restore":
        snapshot = secrets.dump()
        one.set_stamp(b"a" * 16)
        secrets.load(snapshot)
    else:
        destroy(connect(Database(b"two")))
    with pytest.raises(KeyringError, match="restored, or taken over"):
        one.set_stamp(b"b" * 16)


# Handing out slots


def test_no_slot_is_handed_out_twice(one, other, refs):
    numbers = [ref.slot for ref in refs]
    for keyring, count in [(other, 1), (one, 40), (other, 300), (one, 300), (other, 300)]:
        with locked(keyring):
            numbers += [ref.slot for ref in taken(keyring, count)]
    assert len(set(numbers)) == len(numbers) > 600


def test_used_slots_within_a_lease_are_skipped(one, refs, secrets):
    secrets.put_slot(4, bytes(64))
    secrets.put_slot(6, slots.marker(KeyRef(6, bytes(16)), Cause.FORGOTTEN, 1) + bytes(24))
    one.drop_cache()
    with locked(one):
        assert [ref.slot for _ in range(2) for ref in taken(one, 2)] == [5, 7, 8]


def test_slots_of_a_lost_keyring_are_passed_over(one, refs):
    with locked(one):
        one.pass_over(100)
        assert taken(one, 1)[0].slot == 100
        one.pass_over(50)
        assert taken(one, 1)[0].slot > 100


def test_after_a_restored_snapshot_the_data_says_which_slots_are_in_use(one, other, secrets, data):
    snapshot, stamp = secrets.dump(), one.stamp()
    with locked(other):
        last = taken(other, 8)[-1].slot
    secrets.load(snapshot)
    data.tip += 1
    with locked(other):
        assert (other.head().slots, other.stamp() != stamp) == (data.leased, True)
        assert taken(other, 1)[0].slot == 64 > last


def test_a_restored_page_that_was_taken_for_an_older_version_is_written_again(one, refs, secrets, monkeypatch):
    real, bystander = Client.destroy_before, one.key(1)

    def after_a_restore(client, name, version, **options):
        secrets.remove(name)
        for _ in range(version - 1):
            secrets.write(name, {})
        return real(client, name, version, **options)

    with monkeypatch.context() as patch:
        patch.setattr(Client, "destroy_before", after_a_restore)
        with pytest.raises(KeyringError, match="went back"):
            destroy(one, refs[0])
    assert [slots.live_key(number, secrets.slot(number)) for number in (0, 1)] == [None, bystander]


def test_a_signing_key_whose_older_version_stays_is_an_error(one):
    kept = mock.patch.object(Client, "destroy_before", return_value=False)
    with locked(one), kept, pytest.raises(KeyringError, match="older version of the signing key"):
        signing_key.install(one.store, one.follower, Ed25519PrivateKey.generate())


@pytest.mark.parametrize("field", [{"position": 1 << 63}, {"slots": -1}, {"recent": []}])
def test_a_head_that_cannot_be_is_damaged(one, connect, secrets, field):
    secrets.change("head", **field)
    with pytest.raises(KeyringError, match="head is damaged"):
        connect().poll_head()


# Labels


@pytest.mark.parametrize("occasion", ["sync", "close", "slots", "destroy", "time"])
def test_a_label_reaches_vault(one, other, refs, occasion, monkeypatch):
    monkeypatch.setattr(one._labels, "_delay", 0.05 if occasion == "time" else 3600)
    one.label(0, Kind.RECORD, [TAG])
    {
        "sync": one.sync,
        "close": one.close,
        "slots": lambda: one.slots(range(1)),
        "destroy": lambda: destroy(one, refs[1]),
        "time": lambda: (timer := one._labels._timer) and timer.join(),
    }[occasion]()
    assert [slot.label for slot in other.slots(range(2))] == [LABEL, None]


def test_a_label_that_could_not_be_sent_is_kept(one, refs):
    one.label(0, Kind.RECORD, [TAG])
    with emptied(), pytest.raises(KeyringError):
        one.sync()
    assert one.slots(range(1))[0].label == LABEL


def test_a_late_label_is_not_put_on_another_key(one, refs, secrets):
    one.label(0, Kind.RECORD, [TAG])
    secrets.put_slot(0, slots.fresh(range(1)))
    assert one.slots(range(1))[0].label is None


# The lock


def test_the_lock_is_the_datas(one, other, data):
    with locked(one):
        assert (one.lock.acquire(False), other.lock.acquire(False)) == (True, False)
    one.lock.release()
    assert (data.taken, other.lock.acquire(False), data.taken) == (False, True, True)


@pytest.mark.parametrize("changed", [False, True])
def test_the_lock_outlasts_the_commit_if_the_head_moved(one, refs, data, changed):
    with locked(one):
        if changed:
            one.set_stamp(b"s" * 16)
        one.lock.release_on_commit()
    assert data.frees_on_commit != changed


def test_a_tip_that_was_seen_in_the_middle_of_a_change_is_not_trusted_under_the_lock(one, other, refs, data):
    destroy(other)
    data.tip += 1
    other.poll_head()
    destroy(one, refs[0])
    with locked(other):
        assert other.key(0) is None


def test_another_database_waits_out_every_cache_and_starts_a_key_scan(one, refs, connect, time):
    stamp, heir, seen = one.stamp(), connect(Database(b"two")), []
    assert time.slept == [], "The first one has nobody to wait for."
    time.sleep = lambda seconds: seen.append((seconds > TRUST, connect().follower.head.server))
    destroy(heir)
    destroy(heir)
    assert (seen, heir.follower.head.server, heir.stamp() != stamp) == ([(True, b"")], b"two", True)


def test_pages_are_destroyed_and_read_back_together(one, secrets, monkeypatch):
    with locked(one):
        refs = taken(one, 3 * pages.SLOTS)[:: pages.SLOTS]
        together, real = threading.Barrier(3, timeout=10), pages.Pages.fetch
        monkeypatch.setattr(pages.Pages, "fetch", lambda *page: (together.wait(), real(*page))[1])
        one.destroy([Destruction(ref, Cause.FORGOTTEN, 1) for ref in refs])
        assert [slot.state for slot in one.read_back(refs)] == [State.DESTROYED] * 3
        assert one.unconfirmed(refs) == ()
        monkeypatch.undo()


def test_a_page_that_fails_is_reported_once_the_others_are_at_rest():
    begun, ended, failed = [], [], threading.Event()

    def work(number):
        begun.append(number)
        if number == parallel.AT_ONCE - 1:
            failed.set()
            raise KeyringError("Vault is sealed.")
        assert failed.wait(10)
        ended.append(number)

    with pytest.raises(KeyringError, match="sealed"):
        parallel.each(work, range(parallel.AT_ONCE))
    assert len(ended) == len(begun) - 1 == parallel.AT_ONCE - 1
