import io
import json

import pytest

import unghost

from support import DAY, contents, everything_in

TEXT = '{"key": "a", "value": "Grüße\u2028", "namespace": "n/m", "subjects": ["alice"]}\n{"key": "007", "value": 7}\n'
EXPECTED = {"n/m/a": "Grüße\u2028", "007": 7}


def run(memory, *lines):
    return memory.import_file(io.BytesIO("\n".join(map(json.dumps, lines)).encode()))


@pytest.mark.parametrize(
    "saved",
    [
        TEXT.encode(),
        TEXT.encode("utf-8-sig"),
        TEXT.encode("utf-16"),
        TEXT.replace("\n", "\r\n").encode(),
        TEXT.replace("\n", "\r").encode(),
        ("\n" + TEXT.replace("\n", "\n \n")).encode(),
        TEXT.rstrip("\n").encode(),
        TEXT.replace("\n{", "\n\ufeff{").encode(),
        TEXT.replace('"key"', '"Key"').replace('"subjects"', '"SUBJECTS"').encode(),
    ],
    ids=["clean", "bom", "utf-16", "crlf", "cr", "blank lines", "no last newline", "files joined", "letter case"],
)
def test_a_file_as_it_is_really_saved(memory, tmp_path, saved):
    (tmp_path / "lines.jsonl").write_bytes(saved)
    assert memory.import_file(tmp_path / "lines.jsonl").imported == 2
    assert contents(memory) == EXPECTED
    assert memory.forget_subject("alice").count == 1


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b"canary export", "not valid JSON"),
        (b'{"key": "canary", "value": 1', "not valid JSON"),
        (b'["canary"]', "one object on each line"),
        (b"[", "one object on each line"),
        (b'{"key": "canary"}', "no 'value'"),
        (b'{"key": "canary", "value": null}', "null"),
        (b'{"key": "canary", "value": NaN}', "NaN"),
        (b'{"key": "", "value": "canary"}', "empty"),
        (b'{"key": "canary", "value": 1, "namespace": ""}', "empty"),
        (b'{"key": "canary", "value": 1, "subject": "x"}', "mean 'subjects'"),
        (b'{"key": "k", "value": 1, "canary": 1}', "unknown field"),
        (b'{"key": "canary", "value": 1, "subjects": ["a"], "subjects": []}', "twice"),
        (b'{"key": "canary\xe9", "value": 1}', "UTF-8"),
        (b'{"key": "canary", "value": "\\ud800"}', "Unicode"),
        (b'{"key": "canary", "value": 1, "ttl": 30}', "unit"),
        (b'{"key": "canary", "value": 1, "expires_at": "2030-01-01 09:00"}', "time zone"),
        (b'{"key": "canary", "value": 1, "expires_at": 1900000000000}', "milliseconds"),
        (b'{"key": "canary", "value": 1, "created_at": "canary"}', "must be a time"),
        (b'{"key": "canary", "value": 1, "ttl": "1d", "expires_at": 1}', "not both"),
        pytest.param(b'{"key": "canary", "value": ' + b"[" * 100_000 + b"]" * 100_000 + b"}", "nested", id="deep"),
    ],
)
def test_a_bad_line_is_named_but_not_quoted_and_nothing_is_imported(memory, line, cause):
    good = b"".join(b'{"key": "%d", "value": 1}\n' % number for number in range(600))
    with pytest.raises(unghost.InvalidInput, match=f"^Line 602: .*{cause}.*Nothing was imported") as caught:
        memory.import_file(io.BytesIO(good + b"\n" + line))
    assert "canary" not in everything_in(caught.value)
    assert contents(memory) == {}


def test_an_endless_line_is_refused(memory):
    class Endless(io.RawIOBase):
        def readable(self):
            return True

        def readinto(self, buffer):
            buffer[:] = b"x" * len(buffer)
            return len(buffer)

    with pytest.raises(unghost.InvalidInput, match="Line 1: It is larger than 64 MiB"):
        memory.import_file(Endless())


def test_what_was_forgotten_is_skipped_and_counted(memory):
    lines = [
        {"key": "by key", "value": 1},
        {"key": "k", "value": 2, "namespace": "gone/below"},
        {"key": "by subject", "value": 3, "subjects": ["bob", "alice"]},
        {"key": "kept", "value": 4, "subjects": ["bob"]},
    ]
    run(memory, *lines)
    memory.forget("by key"), memory.forget_namespace("gone"), memory.forget_subject("alice")
    result = run(memory, *lines, {"key": "new", "value": 5, "subjects": ["alice"]})
    assert (result.imported, result.skipped, contents(memory)) == (1, 4, {"kept": 4})


def test_times(memory, clock):
    result = run(
        memory,
        {"key": "ttl", "value": 1, "ttl": "1d", "created_at": "2001-09-09T03:46:40+02:00"},
        {"key": "until", "value": 1, "expires_at": clock() + 5},
        {"key": "past", "value": 1, "expires_at": "2001-01-01T00:00:00Z"},
    )
    assert (result.imported, result.expired) == (2, 1)
    assert [(r.created_at, r.expires_at) for r in memory.records()] == [(1e9, clock() + DAY), (clock(), clock() + 5)]


def test_the_source_stays_open_and_may_be_empty(memory):
    source = io.BytesIO()
    assert (memory.import_file(source).imported, source.closed) == (0, False)


def test_a_source_that_is_no_file_of_bytes(memory, tmp_path):
    for source in (tmp_path / "missing", tmp_path, io.StringIO(TEXT), [{"key": "k", "value": 1}]):
        with pytest.raises(unghost.InvalidInput):
            memory.import_file(source)
