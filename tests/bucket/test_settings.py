"""A bucket's settings. SeaweedFS has no replication, so the proxy answers for that."""

import json

import pytest

import unghost
from unghost import KeyringError

from support import DAY, ROOT, codes, contents, posix_only, problems
from support.bucket import GUEST, error, replicating
from support.journal_store import Journaled

pytestmark = posix_only


def finding(memory, check):
    return next(each for each in memory.doctor() if each.check == check)


@pytest.mark.parametrize(
    ("rule", "refused"),
    [
        ("<Status>Enabled</Status><Prefix></Prefix>", True),
        ("<Status>Enabled</Status><Filter><Prefix>ke</Prefix></Filter>", True),
        ("<Status>Enabled</Status><Filter><And><Prefix>keys/pages/7</Prefix></And></Filter>", True),
        ("<Status>Enabled</Status><Filter><Prefix>keys2/</Prefix></Filter>", False),
        ("<Status>Enabled</Status><Filter><Tag><Key>a</Key><Value>b</Value></Tag></Filter>", False),
        ("<Status>Disabled</Status><Prefix></Prefix>", False),
    ],
)
def test_a_new_home_is_refused_if_its_keys_would_be_replicated(place, proxy, rule, refused):
    with replicating(proxy, rule):
        if refused:
            with pytest.raises(KeyringError, match="replicates"):
                place.open()
        else:
            place.open().close()
    assert bool(place.objects.dump()) != refused


def test_a_replica_that_came_later_counts_until_the_owner_says_that_it_is_gone(place, filled, proxy, cli, clock):
    with replicating(proxy):
        assert codes(filled.forget_subject("alice")) == ["backup-retained"]
        assert "bucket" in problems(filled)
        assert "still replicates" in cli("keys", "snapshots", "none", "--keys", place.keys).err
    clock.advance(9000 * DAY)
    assert filled.sweep().receipts == ()
    assert "replica" in filled.forget("b").signals[0].reason
    assert cli("keys", "snapshots", "none", "--keys", place.keys).code == 0
    assert [receipt.status for receipt in filled.sweep().receipts] == ["erased", "erased"]


@pytest.mark.parametrize("seen_by", ["open", "sweep"])
def test_a_replica_that_no_forget_saw_counts_too(place, filled, proxy, seen_by):
    with replicating(proxy):
        place.open().close() if seen_by == "open" else filled.sweep()
    assert codes(filled.forget("a")) == ["backup-retained"]


def test_a_guards_witness_is_in_the_replica_too(place, proxy, tmp_path):
    store = Journaled(tmp_path / "store")
    store.write("k", "12 Alder Lane, Denver")
    with unghost.Guard(store, home=place.home, keys=place.keys, backups=[]) as guard, replicating(proxy):
        assert codes(guard.forget("k", purge=True)) == ["backup-retained"]


def test_object_lock_is_refused(home, proxy, s3):
    with pytest.raises(KeyringError, match="object lock"):
        unghost.open(home, keys=f"s3://{s3.new_bucket(ObjectLockEnabledForBucket=True)}/keys?snapshots=none")


def test_object_lock_that_came_later_leaves_a_ghost(place, filled, s3):
    lock = {"ObjectLockEnabled": "Enabled", "Rule": {"DefaultRetention": {"Mode": "COMPLIANCE", "Days": 1}}}
    s3.s3.put_object_lock_configuration(Bucket=place.bucket, ObjectLockConfiguration=lock)
    filled.write("c", "locked", subjects=["carol"])
    assert codes(filled.forget_subject("carol")) == ["key-retained"]
    assert "object lock" in finding(filled, "bucket").detail
    assert contents(filled) == {"a": "secret", "b": "bystander"}


@pytest.mark.parametrize(
    ("prefix", "action", "refused"),
    [
        ("", {"Expiration": {"Days": 3650}}, True),
        ("keys/", {"Expiration": {"Days": 1}}, True),
        ("keys/", {"NoncurrentVersionExpiration": {"NoncurrentDays": 1}}, False),
        ("backups/", {"Expiration": {"Days": 30}}, False),
    ],
)
def test_a_rule_that_would_take_the_pages_away_is_refused(place, filled, s3, tmp_path, prefix, action, refused):
    rules = [{"ID": "rule", "Status": "Enabled", "Filter": {"Prefix": prefix}, **action}]
    s3.s3.put_bucket_lifecycle_configuration(Bucket=place.bucket, LifecycleConfiguration={"Rules": rules})
    if not refused:
        with place.open() as memory:
            assert problems(memory) == []
        return
    assert "lifecycle rule" in finding(filled, "bucket").detail
    for home, keys in ((place.home, place.keys), (tmp_path / "new", place.keys.replace("/keys", "/keys/new"))):
        with pytest.raises(KeyringError, match="lifecycle rule"):
            unghost.open(home, keys=keys)


@pytest.mark.parametrize(("storage", "refused"), [("GLACIER", True), ("STANDARD_IA", False)])
def test_so_is_one_that_archives_them(filled, proxy, storage, refused):
    rule = f"<Status>Enabled</Status><Transition><Days>9</Days><StorageClass>{storage}</StorageClass></Transition>"
    body = f"<LifecycleConfiguration><Rule>{rule}</Rule></LifecycleConfiguration>".encode()
    with proxy.answering("GET", "?lifecycle", (200, {}, body)):
        assert problems(filled) == ["bucket"] * refused


@pytest.mark.parametrize("setting", ["replication", "object-lock", "lifecycle"])
def test_a_setting_that_cannot_be_read_fires_a_signal_and_stops_nothing(place, proxy, setting):
    with proxy.answering("GET", f"?{setting}", error(403, "AccessDenied")), place.open() as memory:
        memory.write_many([("a", "secret"), ("b", "bystander")])
        [signal] = memory.forget("a").signals
        assert signal.code == "backups-unknown"
        assert setting.replace("-", " ") in signal.reason
        assert problems(memory) == ["bucket", "cases"]
    with place.open() as memory:
        assert [receipt.status for receipt in memory.sweep().receipts] == ["erased"]


def test_a_server_without_the_feature_has_not_switched_it_on(filled, proxy):
    with proxy.answering("GET", "?replication", error(501, "NotImplemented")):
        assert filled.forget("a").status == "erased"


def test_doctor_warns_of_a_public_bucket(place, filled, proxy, s3):
    assert not finding(filled, "bucket access").advice
    with proxy.answering("GET", "?policyStatus", (200, {}, b"<PolicyStatus><IsPublic>true</IsPublic></PolicyStatus>")):
        assert finding(filled, "bucket access").advice
    statement = f'"Effect":"Allow","Principal":"*","Action":"s3:GetObject","Resource":"arn:aws:s3:::{place.bucket}/*"'
    s3.s3.put_bucket_policy(Bucket=place.bucket, Policy=f'{{"Version":"2012-10-17","Statement":[{{{statement}}}]}}')
    assert "It is public" in finding(filled, "bucket access").detail


@pytest.mark.parametrize(
    ("without", "signals"),
    [
        (None, []),
        ("s3:DeleteObjectVersion", ["key-retained"]),
        ("s3:GetLifecycleConfiguration", ["backups-unknown"]),
    ],
)
def test_the_smallest_policy_is_enough(place, s3, monkeypatch, without, signals):
    text = (ROOT / "deploy/bucket-policy.json").read_text().replace("agent-keys", place.bucket)
    policy = json.loads(text.replace("/memory/", "/keys/"))
    for statement in policy["Statement"]:
        statement.update(Principal="*", Action=[each for each in statement["Action"] if each != without])
    s3.s3.put_bucket_policy(Bucket=place.bucket, Policy=json.dumps(policy))
    monkeypatch.setenv("AWS_ACCESS_KEY_ID", GUEST)
    with place.open() as memory:
        memory.write("a", "secret", subjects=["alice"])
        assert codes(memory.forget_subject("alice")) == signals
