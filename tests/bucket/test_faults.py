"""A bucket that is busy, away or wrong. No key may be lost, and no `erased` may be false."""

import itertools
import re

import pytest

import unghost
from unghost import InvalidInput, KeyringError, admin

from support import all_bytes, codes, contents, copy_of, everything_in, posix_only, problems, reader
from support.bucket import SECRET, error

pytestmark = posix_only
LEFT = {"b": "bystander"}


def recoverable(place, backup):
    """What a thief gets from a backup and from every version in the bucket."""
    (keys := backup.with_name(f"{backup.name}-keys")).mkdir(exist_ok=True)
    for old in keys.iterdir():
        old.unlink()
    for name, content in place.objects.dump().items():
        (keys / name).write_bytes(content)
    return reader.recoverable(backup, keys)


@pytest.mark.parametrize("history", [[], ["Enabled"], ["Enabled", "Suspended"], ["Enabled", "Suspended", "Enabled"]])
def test_no_version_keeps_the_key_whatever_the_versioning_was(place, s3, history):
    place = place._replace(objects=type(place.objects)(s3, "keys", s3.new_bucket()))
    for status in [None, *history]:
        if status:
            s3.set_versioning(place.bucket, status)
        with place.open() as memory:
            memory.write("a", "secret")
            memory.write(f"other {status}", 0)
    backup = copy_of(place.home / "data")
    assert "secret" in recoverable(place, backup)
    with place.open() as memory:
        assert memory.forget("a").status == "erased"
    assert set(recoverable(place, backup)) == {0}
    assert len(s3.versions(place.bucket, "keys/pages/")) == 1


@pytest.mark.parametrize(
    "answer",
    [error(503, "SlowDown"), error(429, "TooManyRequests"), error(409, "ConditionalRequestConflict"), None],
    ids=["slow down", "too many", "409", "hung up"],
)
def test_every_other_request_may_fail(place, proxy, answer):
    tries = {}

    def rule(request, forward):
        count = tries[request[:2]] = tries.get(request[:2], 0) + 1
        return answer if count % 2 else forward(request)

    with proxy.following(rule), place.open() as memory:
        memory.write_many([("a", "secret"), ("b", "bystander")])
        backup = copy_of(place.home / "data")
        assert memory.forget("a").status == "erased"
    assert recoverable(place, backup) == ["bystander"]


def test_a_put_whose_answer_is_lost_counts_once(place, proxy):
    lost = set()

    def rule(request, forward):
        answer = forward(request)
        if request.method == "PUT" and request.body not in lost:
            return lost.add(request.body)
        return answer

    with proxy.following(rule), place.open() as memory:
        memory.write_many([("a", "secret"), ("b", "bystander")], subjects=["both"])
        backup = copy_of(place.home / "data")
        assert memory.forget("a").status == "erased"
        admin.rotate(place.home, keys=place.keys)
        assert problems(memory) == []
    assert recoverable(place, backup) == ["bystander"]
    assert place.objects.read("head")["slots"] == 32


def test_a_put_that_arrives_late_brings_no_key_back(place, filled, proxy):
    backup, earlier = copy_of(place.home / "data"), [each for each in proxy.requests if each.is_a("PUT", "pages/")]
    assert filled.forget_subject("alice").status == "erased"
    assert {proxy.forward(request)[0] for request in earlier} == {412}
    assert recoverable(place, backup) == ["bystander"]


def test_a_lost_race_keeps_what_the_winner_wrote(place, filled, proxy):
    spare = place.objects.slot(200)[:40] + b"x" * 24

    def rule(request, forward):
        if request.is_a("PUT", "pages/") and place.objects.slot(200) != spare:
            place.objects.put_slot(200, spare)
        return forward(request)

    backup = copy_of(place.home / "data")
    with proxy.following(rule):
        assert filled.forget_subject("alice").status == "erased"
    assert place.objects.slot(200) == spare
    assert recoverable(place, backup) == ["bystander"]


@pytest.mark.parametrize(
    ("answer", "takes_effect"),
    [(error(500, "InternalError"), False), (None, True), (error(400, "ExpiredToken"), False)],
    ids=["outage", "no answer", "expired credentials"],
)
def test_a_failure_from_any_request_of_a_forget_on(place, proxy, monkeypatch, answer, takes_effect):
    monkeypatch.setattr("unghost.keyring.bucket.api._REST", 0)
    statuses = []
    with place.open("snapshots=none&timeout=0.4s") as memory:
        memory.write("b", "bystander")
        for point in itertools.count():
            memory.write("a", "secret")
            backup, sent = copy_of(place.home / "data"), itertools.count()

            def rule(request, forward, point=point, sent=sent):
                if (number := next(sent)) < point:
                    return forward(request)
                if takes_effect and number == point:
                    forward(request)
                return answer

            with proxy.following(rule):
                statuses.append(memory.forget("a").status)
            assert statuses[-1] != "erased" or recoverable(place, backup) == ["bystander"]
            memory.sweep()
            assert (contents(memory), memory.cases()) == (LEFT, [])
            assert recoverable(place, backup) == ["bystander"]
            if statuses[-1] == "erased":
                break
    assert len(statuses) > 8


def test_new_credentials_are_picked_up(place, monkeypatch):
    with place.open() as memory:
        memory.write("a", 1)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", "the-old-secret")
        api = memory._home._storage.keyring.store._api
        api._s3 = api._connect()
        with pytest.raises(KeyringError, match="may have expired") as raised:
            memory.write("b", 2, subjects=["bob"])
        assert "the-old-secret" not in everything_in(raised.value)
        monkeypatch.setenv("AWS_SECRET_ACCESS_KEY", SECRET)
        assert memory.forget("a").status == "erased"


@pytest.mark.parametrize(
    ("method", "part", "answer"),
    [
        ("DELETE POST", "?", error(403, "AccessDenied")),
        ("DELETE POST", "?", (204, {}, b"")),
        ("GET", "versions", error(403, "AccessDenied")),
        ("GET", "versions", error(501, "NotImplemented")),
        ("GET", "versions", (200, {}, b"<ListVersionsResult/>")),
    ],
    ids=["delete refused", "delete ignored", "listing refused", "no listing", "empty listing"],
)
def test_an_older_version_that_may_stay_is_a_ghost_and_stops_nothing(place, filled, proxy, method, part, answer):
    backup = copy_of(place.home / "data")
    with proxy.answering(method, part, answer):
        assert codes(filled.forget_subject("alice")) == ["key-retained"]
        assert filled.forget_subject("alice").status == "ghost"
        assert "secret" in recoverable(place, backup)
        assert "cases" in problems(filled)
        proxy.requests.clear()
        filled.write("b", "bystander", subjects=["bob"])
        assert [each for each in proxy.requests if "version" in each.path] == []
    assert {receipt.status for receipt in filled.sweep().receipts} == {"erased"}
    assert recoverable(place, backup) == ["bystander"]


def test_versions_go_one_by_one_where_they_cannot_go_together(place, filled, proxy, s3):
    with proxy.answering("POST", "?delete", error(400, "MissingContentMD5")):
        assert filled.forget_subject("alice").status == "erased"
    assert len(s3.versions(place.bucket, "keys/pages/")) == 1


def test_a_late_listing_is_not_believed(place, filled, proxy):
    stale = {}

    def rule(request, forward):
        return stale.setdefault("listing", forward(request)) if "versions" in request.path else forward(request)

    filled.write("c", 0)
    with proxy.following(rule):
        filled.forget("c")
        assert filled.forget_subject("alice").status == "ghost"
    assert contents(filled) == LEFT


def test_a_listing_in_several_parts_is_read_to_its_end(place, filled, proxy, s3):
    for _ in range(4):
        place.objects.change("pages/0")
    api = filled._home._storage.keyring.store._api
    api._s3.meta.events.register(
        "provide-client-params.s3.ListObjectVersions", lambda params, **_: params.update(MaxKeys=1)
    )
    assert filled.forget_subject("alice").status == "erased"
    assert len(s3.versions(place.bucket, "keys/pages/")) == 1


def test_a_bucket_that_never_had_versions_needs_no_listing(place, proxy, s3):
    keys = f"s3://{s3.new_bucket()}?snapshots=none"
    with (
        proxy.answering("GET", "?versions", error(501, "NotImplemented")),
        unghost.open(place.home, keys=keys) as memory,
    ):
        memory.write("a", 1)
        assert memory.forget("a").status == "erased"


def test_a_deleted_page_is_an_error_and_its_versions_stay(place, filled, s3):
    filled.doctor()
    place.objects.delete("pages/0")
    before = s3.versions(place.bucket, "keys/pages/")
    assert not filled.forget_subject("alice").complete
    assert s3.versions(place.bucket, "keys/pages/") == before


@pytest.mark.parametrize("header", ["If-Match", "If-None-Match"])
def test_a_server_that_ignores_a_condition_is_refused(place, proxy, monkeypatch, header):
    from unghost.keyring.bucket.api import Api

    real = Api.call

    def call(api, operation, **arguments):
        return real(api, operation, **{k: v for k, v in arguments.items() if k != header.replace("-", "")})

    with monkeypatch.context() as patch:
        patch.setattr(Api, "call", call)
        with pytest.raises(KeyringError, match=f"ignores {header}\\."):
            place.open()
    assert place.objects.dump() == {}
    with place.open() as memory:
        memory.write("a", 1)
    monkeypatch.setattr(Api, "call", call)  # The home's endpoint has become another server.
    with place.open() as memory, pytest.raises(KeyringError, match=f"ignores {header}\\."):
        memory.write("b", 2)


@pytest.mark.parametrize(
    ("method", "answer", "told"),
    [
        ("PUT", error(501, "NotImplemented"), "no conditional writes"),
        ("PUT", error(403, "AccessDenied"), "s3:PutObject"),
        ("GET", error(403, "AccessDenied"), "s3:ListBucket"),
        ("GET", error(404, "NoSuchBucket"), "does not exist"),
        ("GET", (404, {}, b"<html>Not found</html>"), "status 404"),
        ("GET", (200, {}, b"<html>Log in</html>"), "not unghost's"),
    ],
)
def test_a_refusal_names_its_cause_and_makes_no_home(place, proxy, method, answer, told):
    with proxy.answering(method, ".json", answer), pytest.raises(KeyringError, match=told):
        place.open()
    assert not (place.home / "data").exists()


@pytest.mark.parametrize(
    ("name", "value", "told"),
    [
        ("AWS_ENDPOINT_URL", "http://keys.invalid", "unencrypted"),
        ("AWS_ENDPOINT_URL", "no url", "AWS settings"),
        ("AWS_PROFILE", "nobody", "AWS settings"),
        ("AWS_ACCESS_KEY_ID", "", "needs credentials"),
    ],
)
def test_so_does_a_bad_setting(place, proxy, monkeypatch, name, value, told):
    monkeypatch.setenv(name, value)
    with pytest.raises(KeyringError, match=told):
        place.open()
    assert proxy.requests == []


@pytest.mark.parametrize(
    "url",
    ["s3://", "s3:///keys", "s3://id:hunter2@bucket/keys", "s3://bucket/a//b", "s3://bucket/../b", "s3://[", "s3:/b/k"],
)
def test_a_bad_url_is_refused_and_not_repeated(home, url):
    with pytest.raises(InvalidInput) as raised:
        unghost.open(home, keys=url)
    assert not re.search("hunter2", everything_in(raised.value))
    assert not home.exists()


def test_the_bucket_has_no_name_and_no_value(place, filled):
    filled.forget_subject("alice")
    stored = b"".join(place.objects.dump().values()) + all_bytes(place.home)
    assert not re.search(b"alice|secret|bystander", stored)
