"""Inputs that once broke a reader. The scanner's are in tests/scan/test_damage.py."""

import json
import sys

import pytest

import unghost
from fuzz import documents, homes, keys
from fuzz.oracle import accepts
from fuzz.targets import TARGETS
from unghost.keyring import mirror_list
from unghost.rules import claims, policy

from support.sides import needs_folder

pytestmark = [needs_folder(side, "the inputs are a folder's files") for side in ("data", "keys")]

# What a parser just accepts, the next function down may not.
DEPTHS = range(sys.getrecursionlimit() - 150, sys.getrecursionlimit())


def nested(depth):
    return b"[" * depth + b"1" + b"]" * depth


def test_a_deeply_nested_signed_statement(tmp_path):
    with pytest.raises(unghost.InvalidReceipt):
        documents.statement(b'{"format": 1, "unknown": %s}' % nested(20_000), tmp_path)


def test_a_deeply_nested_record_id(tmp_path):
    for depth in DEPTHS:
        accepts(TARGETS["check"], b'{"forget_response": {"record_id": %s}}' % nested(depth), tmp_path)
    with pytest.raises(unghost.InvalidInput, match="'record_id'"):
        claims.claimed_evidence({"record_id": 10**5000}, [])


def test_a_large_record_id_is_spelled_once_for_all_events():
    spelled = []

    class Large:
        def __str__(self):
            spelled.append(self)
            return "r1"

    claims.claimed_evidence({"record_id": Large()}, [{"event": "destruction", "record_id": "r1"}] * 50)
    assert len(spelled) == 1


@pytest.mark.parametrize(
    ("field", "value"), [("number", 256), ("number", 1 << 40), ("number", -1), ("path", "\0"), ("path", "\ud800")]
)
def test_an_impossible_entry_makes_the_list_of_mirrors_a_damaged_one(tmp_path, field, value):
    folder = homes.reset(tmp_path, mirrored=True)
    listed = json.loads((folder / mirror_list.LIST).read_bytes())
    listed["copies"][1][field] = value
    (folder / mirror_list.LIST).write_text(json.dumps(listed))
    with homes.opened(tmp_path) as memory:
        assert not memory.forget("next").complete
    assert mirror_list.read(folder) is None


def test_a_deeply_nested_list_of_mirrors(tmp_path):
    keys.mirror_list(nested(20_000), tmp_path)


@pytest.mark.parametrize(
    ("text", "problem"),
    [
        ("a." * 200_000 + "a = 1", "nested too deeply"),
        ("[" + "'a' . \"b\"." * 50_000 + "a]", "nested too deeply"),
        ("x = {y = 1, " + "a." * 200_000 + "a = 1}", "nested too deeply"),
        ('[namespaces."' + "a/" * 200_000 + 'a"]', "at most 100 labels"),
        ("promote_after_reads = " + "9" * 5000, "too many digits"),
    ],
    ids=["key", "table", "inline", "labels", "digits"],
)
def test_a_policy_with_an_endless_name_or_number(tmp_path, text, problem):
    with pytest.raises(unghost.InvalidInput, match=problem):
        documents.policy(text.encode(), tmp_path)


def test_tables_that_renew_by_their_own_or_an_inherited_ttl_are_not_compared_in_pairs(monkeypatch):
    monkeypatch.delattr(policy, "overlap")
    tables = {"a": {"ttl": "1d", "renew_on_read": True}, "a/b": {"renew_on_read": True}}
    assert policy.parse_policy({"namespaces": tables}).follows_reads
