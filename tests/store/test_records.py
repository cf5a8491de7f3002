import enum
import itertools
import json
import struct
from datetime import datetime

import pytest
from hypothesis import given
from hypothesis import strategies as st

import unghost

from support import all_bytes, contents, everything_in, reader

VALUES = st.recursive(
    st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner | st.none(), max_size=3) | st.dictionaries(st.text(), inner | st.none(), max_size=3),
    max_leaves=8,
)
NAMES = st.text(min_size=1, max_size=8)


def nested(depth):
    return json.loads("[" * depth + "]" * depth)


@given(key=NAMES, namespace=st.lists(NAMES, max_size=3), value=VALUES)
def test_any_json_value_reads_back_exactly(memory, key, namespace, value):
    memory.write(key, value, namespace=namespace)
    assert json.dumps(memory.read(key, namespace=namespace)) == json.dumps(value)


def test_a_record_survives_reopening(home, clock):
    with unghost.open(home, clock=clock) as memory:
        ref = memory.write("tz", "UTC", namespace="users/alice", subjects=["alice"], ttl="1m")
    with unghost.open(home, clock=clock, create=False) as memory:
        record = memory.get("tz", namespace=("users", "alice"))
    assert record == unghost.Record("tz", ("users", "alice"), "UTC", ("alice",), ref, clock(), clock(), clock() + 60)


def test_a_write_replaces_the_value_and_adds_to_the_subjects(memory, clock):
    first, created = memory.write("k", {"a": 1}, subjects=["alice"]), clock()
    clock.advance(5)
    second = memory.write("k", {"b": 2}, subjects="bob")
    record = memory.get("k")
    assert (second.id, first.version, second.version) == (first.id, 1, 2)
    assert (record.value, record.subjects) == ({"b": 2}, ("alice", "bob"))
    assert (record.created_at, record.updated_at) == (created, created + 5)


def test_a_key_written_again_after_a_forget_is_a_new_record(memory):
    first = memory.write("k", 1, subjects=["alice"])
    memory.forget("k")
    second = memory.write("k", 2)
    assert (second.id != first.id, second.version, memory.get("k").subjects) == (True, 1, ())


def test_names_compare_exactly_after_nfc(memory):
    memory.write("caf\u00e9", 1, namespace="\u00c5", subjects=["Ren\u00e9"])
    assert memory.read("cafe\u0301", namespace="A\u030a") == 1
    assert memory.read("Caf\u00e9", namespace="\u00c5") is None
    assert memory.read("caf\u00e9 ", namespace="\u00c5") is None
    assert memory.forget_subject("Rene\u0301").count == 1


def test_records_are_those_at_or_below_whole_labels(memory):
    for namespace in [(), "a", "a/b", "ab", ("a/b",)]:
        memory.write("k", 1, namespace=namespace)
    assert [record.namespace for record in memory.records("a")] == [("a",), ("a", "b")]
    assert len(memory.records()) == 5
    assert memory.records("nowhere/b") == []


def test_if_version(memory):
    with pytest.raises(unghost.VersionConflict):
        memory.write("k", 0, if_version=0)
    ref = memory.write("k", 1)
    assert memory.write("k", 2, if_version=ref.version).version == 2
    with pytest.raises(unghost.VersionConflict):
        memory.write("k", 3, if_version=ref.version)
    assert memory.read("k") == 2
    memory.forget("k")
    with pytest.raises(unghost.VersionConflict):
        memory.write("k", 3, if_version=2)


def test_write_many_keeps_order_and_shares_arguments(memory):
    items = [("a", 1), {"key": "b", "value": 2, "namespace": "other", "subjects": ["bob"]}, ("a", 3)]
    refs = memory.write_many(items, namespace="n", subjects=["alice"])
    assert [ref.version for ref in refs] == [1, 1, 2]
    assert contents(memory) == {"n/a": 3, "other/b": 2}
    assert memory.get("b", namespace="other").subjects == ("alice", "bob")


@pytest.mark.parametrize("last", [{"key": "z", "value": None}, {"key": "z", "value": 1, "if_version": 9}, "junk"])
def test_write_many_is_all_or_nothing(memory, last):
    memory.write("0", "before")
    with pytest.raises(unghost.Error):
        memory.write_many([*({"key": str(n), "value": n, "subjects": ["alice"]} for n in range(600)), last])
    assert contents(memory) == {"0": "before"}
    assert memory.forget("1").status == memory.forget_subject("alice").status == "absent"


def test_write_many_may_read_the_same_memory(memory):
    memory.write("a", 1)
    memory.write_many((key, memory.read("a") + 1) for key in "bc")
    assert contents(memory) == {"a": 1, "b": 2, "c": 2}


def test_no_file_holds_a_value_or_a_name(home, memory):
    memory.write("key-canary", {"field-canary": "value-canary"}, namespace="ns-canary", subjects=["subject-canary"])
    memory.forget("absent-canary", namespace="other-canary", idempotency_token="token-canary")
    memory.forget_subject("subject-canary", block=True, reference="TICKET-1")
    assert b"TICKET-1" in all_bytes(home)  # The search can see plain text.
    assert b"canary" not in all_bytes(home)


def test_a_vector_is_sealed_with_its_record(home, memory):
    memory.write("k", 1, vector=[0.5, 2])
    [payload] = reader.payloads(home / "data", home / "keys")
    assert payload["vector"] == struct.pack("<2f", 0.5, 2)


def test_values_at_the_limits(memory):
    class Colour(enum.StrEnum):
        RED = "red"

    class Real(float):
        pass

    for value in ("x" * ((16 << 20) - 2), nested(100), 10**999, [Colour.RED, Real(1.5)], {Colour.RED: 1}):
        memory.write("k" * 4096, value)
        assert memory.read("k" * 4096) == value


def _circular():
    value = []
    value.append(value)
    return value


def _explosive():
    value = ["canary" * 100]
    for _ in range(60):
        value = [value, value]
    return value


BAD_WRITES = {
    "null": lambda: {"value": None},
    "nan": lambda: {"value": {"canary": float("nan")}},
    "bytes": lambda: {"value": b"canary"},
    "set": lambda: {"value": [{"canary"}]},
    "date": lambda: {"value": datetime(2030, 1, 1)},
    "number as field": lambda: {"value": {1: "canary"}},
    "surrogate": lambda: {"value": "canary\ud800"},
    "surrogate in field": lambda: {"value": {"canary\ud800": 1}},
    "huge integer": lambda: {"value": 10**5000},
    "deep": lambda: {"value": nested(101)},
    "circular": lambda: {"value": _circular()},
    "explosive": lambda: {"value": _explosive()},
    "large": lambda: {"value": "x" * (16 << 20)},
    "large once encoded": lambda: {"value": "\u20ac" * (6 << 20)},
    "empty key": lambda: {"key": ""},
    "number as key": lambda: {"key": 7},
    "long key": lambda: {"key": "canary" * 700},
    "surrogate in key": lambda: {"key": "canary\udc80"},
    "empty namespace": lambda: {"namespace": ""},
    "empty label": lambda: {"namespace": "canary//b"},
    "unordered namespace": lambda: {"namespace": {"canary"}},
    "deep namespace": lambda: {"namespace": "a/" * 100 + "a"},
    "empty subject": lambda: {"subjects": ["canary", ""]},
    "endless subjects": lambda: {"subjects": map(str, itertools.count())},
    "ttl without unit": lambda: {"ttl": 30},
    "vector": lambda: {"vector": [1, float("inf")]},
    "vector too large for float32": lambda: {"vector": [1e300]},
    "version": lambda: {"if_version": "1"},
    "mark": lambda: {"since": True},
}


@pytest.mark.parametrize("name", BAD_WRITES)
def test_bad_input_is_refused_without_being_quoted(memory, name):
    memory.write("k", "kept")
    with pytest.raises(unghost.InvalidInput) as caught:
        memory.write(**{"key": "k", "value": 1} | BAD_WRITES[name]())
    assert "canary" not in everything_in(caught.value)
    assert contents(memory) == {"k": "kept"}


def test_a_closed_memory_says_so(memory):
    memory.close()
    with pytest.raises(unghost.StorageError, match="closed"):
        memory.read("k")
