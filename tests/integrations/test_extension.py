"""An outsider's integration: the one in the manual, installed as a package with its record layout."""

import os
import re
import subprocess
import sys
from importlib import import_module

import pytest

import unghost
from unghost import admin
from unghost.extension import Extension, GuardExtension, draft
from unghost.store.erasure import layouts
from unghost.testing import LaggingShard

from support import ROOT, codes

PHONE = "555 0142 998"


def install(folder, target):
    (folder / "zipchat-1.dist-info").mkdir(exist_ok=True)
    (folder / "zipchat-1.dist-info/METADATA").write_text("Name: zipchat\nVersion: 1\n")
    (folder / "zipchat-1.dist-info/entry_points.txt").write_text(f"[unghost.layouts]\nzipchat = {target}\n")
    layouts.installed.cache_clear()


@pytest.fixture
def zipchat(tmp_path, monkeypatch):
    page = (ROOT / "docs/how-to/integrations.md").read_text(encoding="utf-8")
    first, second = re.findall(r"^```python\n(.*?)^```", page, re.DOTALL | re.MULTILINE)
    (tmp_path / "zipchat.py").write_text(first.partition("with unghost.open")[0] + second)
    install(tmp_path, "zipchat:ChatLayout")
    monkeypatch.syspath_prepend(tmp_path)
    yield import_module("zipchat")
    del sys.modules["zipchat"]
    layouts.installed.cache_clear()


@pytest.fixture
def chat(zipchat, memory):
    chat = zipchat.Chat(memory, "1", ["alice"])
    chat.append(f"Call me on {PHONE}.")
    chat.append("Thanks.")
    return chat


def test_a_mention_is_redacted_inside_its_encoding_and_in_a_backup(chat, memory, home, tmp_path):
    saved = admin.backup(home, tmp_path / "before.db")
    assert memory.forget_mentions(PHONE, subject="alice").status == "erased"
    admin.restore(home, saved.file)
    assert chat.turns() == ["Call me on [redacted].", "Thanks."]


def test_the_command_finds_the_layout_too(chat, tmp_path):
    env = os.environ | {"PYTHONPATH": os.pathsep.join([str(tmp_path), *sys.path])}
    command = [sys.executable, "-m", "unghost", "forget", "--mentions", PHONE, "--everywhere"]
    assert subprocess.run(command, env=env, capture_output=True, text=True).stdout.startswith("erased")
    assert PHONE not in chat.turns()[0]


@pytest.mark.parametrize("door", ["extension", "write", "redaction"])
def test_a_process_without_the_package_does_not_answer_absent(chat, zipchat, memory, tmp_path, door):
    if door == "write":
        memory.forget_namespace(chat.namespace)
        memory.write("000000", zipchat.pack(PHONE), namespace=chat.namespace)
    elif door == "redaction":
        memory.forget_mentions(["Call", "Thanks"], everywhere=True)
    memory.write("note", PHONE, namespace="notes")
    (tmp_path / "zipchat-1.dist-info/entry_points.txt").unlink()
    layouts.installed.cache_clear()
    assert memory.forget_mentions(PHONE, namespace="notes").status == "erased"
    receipt = memory.forget_mentions(PHONE, everywhere=True)
    assert (receipt.status, codes(receipt)) == ("unverified", ["scan-inconclusive"])
    memory.forget_namespace(chat.namespace)
    assert memory.sweep().cases == ()


def test_an_encoded_earlier_version_goes(chat, zipchat, memory):
    ref = memory.write("000000", zipchat.pack("Hello."), namespace=chat.namespace)
    memory.forget_mentions(PHONE, everywhere=True)
    assert memory.get("000000", namespace=chat.namespace).ref.id != ref.id


def test_the_integrations_own_label_and_keys_mention_nobody(chat, memory):
    assert memory.forget_mentions(["zipchat", "zipped", "000001"], everywhere=True).status == "absent"
    assert len(chat.turns()) == 2


def test_what_the_layout_cannot_decode_keeps_the_case_open(chat, memory):
    memory.write("000002", {"v": 2, "zipped": "?"}, namespace=chat.namespace)
    assert codes(memory.forget_mentions(PHONE, everywhere=True)) == ["scan-inconclusive"]


def test_a_layout_that_leaves_the_mention_loses_the_record(chat, zipchat, memory, monkeypatch):
    monkeypatch.setattr(zipchat.ChatLayout, "redacted", lambda self, key, value, clean: value)
    assert memory.forget_mentions(PHONE, everywhere=True).status == "erased"
    assert chat.turns() == ["Thanks."]


@pytest.mark.parametrize("target", ["nowhere:Layout", "zipchat:Missing", "builtins:dict"])
def test_a_layout_that_does_not_load_is_an_error_and_no_absent(chat, memory, tmp_path, target):
    install(tmp_path, target)
    with pytest.raises(unghost.InvalidInput, match="cannot be searched"):
        memory.forget_mentions(PHONE, everywhere=True)
    assert memory.receipts() == []
    chat.append("A write goes on.")


def test_a_late_draft_is_refused(memory):
    home, late = Extension(memory), draft("k", 1, subjects=["alice"]).changed(since=memory.mark())
    home.admit(late)
    memory.forget_subject("alice")
    for call in (home.admit, lambda each: home.put([each]), lambda each: home.start_over("chat", [each])):
        with pytest.raises(unghost.WriteRefused):
            call(late)
    assert memory.records() == []


@pytest.mark.parametrize(
    "call",
    [
        lambda home: Extension("./memory"),
        lambda home: home.put([{"key": "k", "value": 1}]),
        lambda home: home.put(draft("k", 1)),
        lambda home: home.embed([draft("k", 1)], ["one", "two"]),
        lambda home: home.revise(rewrite=[(home.peek("k"), "new")]),
        lambda home: home.revise(rewrite=[(home.peek("missing"), draft("k", 2))]),
        lambda home: home.revise(forget=["k1"]),
        lambda home: home.start_over((), []),
        lambda home: draft("k", 1).changed(key=""),
        lambda home: draft("k", 1).changed(subjects=[7]),
        lambda home: GuardExtension(home.memory),
    ],
)
def test_bad_input_is_refused(memory, call):
    memory.write("k", 0)
    memory.write("1", 0, namespace="k")
    with pytest.raises(unghost.InvalidInput):
        call(Extension(memory))
    assert [record.value for record in memory.records()] == [0, 0]


def test_a_guards_door_honours_its_quarantine(home):
    shard = LaggingShard(lag_ms=5000)
    with unghost.Guard(shard, home=home, clock=shard.clock) as guard:
        keys = GuardExtension(guard)
        forgotten, kept = keys.name("tz"), keys.name("city")
        guard.write("tz", "America/Denver")
        with pytest.raises(unghost.ErasureRetentionViolation):
            guard.forget("tz", max_wait_ms=10)
        with keys.reading([forgotten, kept]) as free:
            assert free == [kept]
        with pytest.raises(unghost.Quarantined), keys.writing([forgotten]):
            pytest.fail("The block ran.")
