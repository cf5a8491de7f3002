"""A home from before cautions has no notes of what was stored without a subject, and must get them."""

import zipfile

import pytest

import unghost
from unghost.testing import FakeClock

from support import ROOT, cautions, problems
from support.sides import needs_folder

pytestmark = [needs_folder(side, "The archive holds a folder.") for side in ("data", "keys")]


@pytest.fixture
def old(home):
    with zipfile.ZipFile(ROOT / "tests/fixtures/release-557aa81.zip") as archive:
        archive.extractall(home.parent)
    (home / "keys").chmod(0o700)
    with unghost.open(home, clock=FakeClock(1_700_000_000 + 3 * 86400)) as opened:
        yield opened


def test_its_conversations_without_a_subject_are_counted_until_they_go(old):
    visitors = [record for record in old.records() if "visitor" in "/".join(record.namespace)]
    assert len({record.namespace for record in visitors}) == 2
    assert cautions(old.forget_subject("nobody", dry_run=True)) == {"unattributed": len(visitors)}
    for namespace in {record.namespace for record in visitors}:
        old.forget_namespace(namespace)
    assert old.forget_subject("nobody").cautions == ()
    assert problems(old) == ["cases"]  # The archive has open ones.


def test_its_items_without_a_subject_count_for_whom_their_namespace_names(old):
    old.write("phone", {"text": "555 0100"}, namespace=("zoe", "memories"))
    others = cautions(old.forget_subject("nobody"))["unattributed"]
    assert cautions(old.forget_subject("zoe")) == {"unattributed": others + 1}
    old.forget_namespace("zoe")
    assert cautions(old.forget_subject("zoe")) == {"unattributed": others}


def test_its_unusual_spellings_are_found(old, monkeypatch):
    with monkeypatch.context() as as_before:
        as_before.setattr("unghost.store.groups.note_spelling", lambda *arguments: None)
        old.write("tz", "UTC", namespace="users/McDonald", subjects=["McDonald"])
    assert cautions(old.forget_namespace("users/mcdonald"))["similar-name"] == 1
    assert cautions(old.forget_subject("mcdonald"))["similar-name"] == 1
