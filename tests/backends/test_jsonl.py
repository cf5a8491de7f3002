"""Logs in JSON lines."""

import gzip
import json
import os
import subprocess
import sys

import pytest

import unghost
from unghost import disk
from unghost.backends import jsonl

from support.estate import rows, stores_file

HERS = b'{"user": "u1041", "input": "My address is 12 Alder Lane"}\n'
OTHERS = [
    b'\xef\xbb\xbf{ "user":"u10410",  "input": "caf\\u00e9"}\r\n',
    b"Server started, and this is no JSON\n",
    b"\n",
    b'{"user": "u2000", "input": "caf\xe9"}\n',
    b'["u1", {"user": 5}]\n',
    b'{"user": "u3000", "cut sh',
]


@pytest.fixture
def logs(tmp_path):
    (folder := tmp_path / "logs").mkdir()
    (folder / "today.jsonl").write_bytes(OTHERS[0] + HERS + b"".join(OTHERS[1:-1]) + HERS + OTHERS[-1])
    return folder


def forget(logs, field="user", **options):
    file = stores_file(logs.parent / "stores.toml", logs={"url": f"jsonl://{logs}", "field": field})
    with unghost.Stores(file, home=logs.parent / "home") as stores:
        return stores.forget_subject("u1041", **{"purge": True, "max_wait_ms": 0} | options)


def test_every_other_line_stays_byte_for_byte_and_the_log_keeps_its_mode_and_time(logs):
    (logs / "old").mkdir()
    (logs / "old/monday.jsonl.gz").write_bytes(gzip.compress(b"\xef\xbb\xbf" + HERS + OTHERS[3]))
    (logs / "his.jsonl").write_bytes(OTHERS[3])
    (logs / "latest").symlink_to("today.jsonl")
    (logs / "today.jsonl").chmod(0o640)
    os.utime(logs / "today.jsonl", (1000, 2000))
    untouched = (logs / "his.jsonl").stat().st_ino
    assert rows(forget(logs))["logs"] == ("erased", 3)
    status = (logs / "today.jsonl").stat()
    assert ((logs / "latest").read_bytes(), (logs / "latest").is_symlink()) == (b"".join(OTHERS), True)
    assert (status.st_mode & 0o777, status.st_mtime, (logs / "his.jsonl").stat().st_ino) == (0o640, 2000, untouched)
    assert gzip.decompress((logs / "old/monday.jsonl.gz").read_bytes()) == OTHERS[3]
    assert sorted(path.name for path in logs.iterdir()) == ["his.jsonl", "latest", "old", "today.jsonl"]


@pytest.mark.parametrize(
    "line", [{"attributes": {"user.id": "u1041"}}, {"attributes": {"user": {"id": ["u7", "u1041"]}}}]
)
def test_a_field_may_be_nested_and_have_periods(logs, line):
    (logs / "today.jsonl").write_text(json.dumps(line | {"input": "My address is 12 Alder Lane"}))
    assert (forget(logs, "attributes.user.id").status, (logs / "today.jsonl").read_text()) == ("erased", "")


def test_a_log_is_refused_while_its_writer_has_it_open(logs):
    (logs / "yesterday.jsonl").write_bytes(HERS)
    before = (logs / "today.jsonl").read_bytes()
    script = "import sys; log = open(sys.argv[1], 'a'); print(flush=True); sys.stdin.read()"
    with subprocess.Popen([sys.executable, "-c", script, logs / "today.jsonl"], stdin=-1, stdout=-1) as writer:
        writer.stdout.readline()
        receipt = forget(logs)
    assert (receipt.status, "open in another program" in receipt.signals[0].reason) == ("quarantined", True)
    assert ((logs / "today.jsonl").read_bytes(), (logs / "yesterday.jsonl").read_bytes()) == (before, b"")
    assert rows(forget(logs))["logs"] == ("erased", 3)


@pytest.mark.parametrize(("owner", "moment"), [(jsonl, "_like"), (disk, "publish")])
def test_a_line_that_is_added_during_the_rewrite_is_not_lost(logs, monkeypatch, owner, moment):
    log, real = logs / "today.jsonl", getattr(owner, moment)
    log.write_bytes(HERS)

    def adding_first(*arguments):
        monkeypatch.setattr(owner, moment, real)
        with log.open("ab") as file:
            file.write(OTHERS[3] + HERS)
        real(*arguments)

    backend = unghost.connect(f"jsonl://{log}?subject=user")
    monkeypatch.setattr(owner, moment, adding_first)
    for _ in range(2):
        try:
            backend.forget("u1041")
        except unghost.BackendError:
            assert moment == "_like"
    assert log.read_bytes() == OTHERS[3]


def test_what_cannot_be_rewritten_keeps_the_request_from_erased(logs):
    (logs / "crash.log").write_bytes(b"Traceback while answering u1041: My address is 12 Alder Lane\n")
    (logs / "cut.jsonl.gz").write_bytes(gzip.compress(HERS + OTHERS[3] * 50)[:-8])
    os.link(logs / "today.jsonl", logs.parent / "copy.jsonl")
    cut = (logs / "cut.jsonl.gz").read_bytes()
    assert "cut short" in forget(logs).signals[0].reason
    assert (logs / "cut.jsonl.gz").read_bytes() == cut
    (logs / "cut.jsonl.gz").unlink()
    assert "hard link" in forget(logs).signals[0].reason
    (logs.parent / "copy.jsonl").unlink()
    assert "logs (the file crash.log)" in forget(logs).signals[0].reason


def test_a_log_that_is_named_after_her_goes_if_it_is_empty_and_is_reported_if_not(logs):
    (logs / "u1041.jsonl").write_bytes(HERS)
    (logs / "u1041.log.1").write_bytes(HERS + OTHERS[1])
    assert forget(logs).status == "unverified"
    assert sorted(each.name for each in logs.iterdir()) == ["today.jsonl", "u1041.log.1"]
    (logs / "u1041.log.1").rename(logs / "server.log")
    assert forget(logs).status == "erased"
