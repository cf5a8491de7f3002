"""A record that only looks like an integration's is searched whole, and an integration's own never in part."""

import pytest

from support import codes, contents

ID = "0" * 32
ITEM = "0" * 12
NAME = "Odile"


def searched(memory, namespace, key, value, text=NAME):
    memory.write(key, value, namespace=namespace)
    return memory.forget_mentions(text, everywhere=True)


@pytest.mark.parametrize(
    ("namespace", "key", "value"),
    [
        ("notes", "k", {"v": NAME, "text": ""}),
        ("anthropic-memory", "k", {"v": 1, "text": "", "by": NAME}),
        ("anthropic-memory", "k", NAME),
        ("anthropic-memory", "k", {"v": NAME, "text": ""}),
        ("openai-sessions/chat", "head", {"v": 1, "length": NAME, "epoch": 1}),
        ("notes/chat", ITEM, {"v": NAME, "item": ""}),
        ("openai-sessions/chat", "k", {"v": NAME, "item": ""}),
        ("openai-sessions/chat", ITEM, {"v": 1, "item": "", "by": NAME}),
        ("openai-sessions/chat", ITEM, NAME),
        ("notes/one", "thread", {"format": 1, "thread_id": "one", "by": NAME}),
        ("langgraph/one", "k", {"by": NAME}),
    ],
)
def test_a_look_alike_is_redacted_like_any_record(memory, namespace, key, value):
    receipt = searched(memory, namespace, key, value)
    [rest] = contents(memory).values()
    assert (receipt.status, receipt.count, NAME in str(rest), "[redacted]" in str(rest)) == ("erased", 1, False, True)


CHECKPOINT = {"ns": "", "id": ID, "run_id": None, "metadata": ["msgpack", "gA=="], "values": {}}


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("thread", {"format": 1, "thread_id": "one", "life": ID, "by": NAME}),
        ("thread", {"format": 1, "thread_id": "one", "life": NAME}),
        (f"checkpoint/{ID}", CHECKPOINT | {NAME: 1}),
        (f"checkpoint/{ID}", CHECKPOINT | {"rest": ["msgpack", "gaJieaVPZGlsZQ=="]}),  # {"by": NAME}
        (f"checkpoint/{ID}", CHECKPOINT | {"values": {"log": NAME}}),
        (f"checkpoint/{ID}", CHECKPOINT | {"values": {"log": {"by": NAME}}}),
        (f"writes/{ID}/0", {"run_id": None, "writes": [], "by": NAME}),
        (f"writes/{ID}/0", {"run_id": None, "writes": [[0, "log", ["null", ""], NAME]]}),
        (f"past/{ID}", {"log": {"seed": None, "writes": [], "by": NAME}}),
        (f"blob/{ID}", ["bytes", f"met {NAME}!"]),
    ],
)
def test_what_a_threads_layout_does_not_understand_is_searched(memory, key, value):
    memory.write(key, value, namespace="langgraph/two")
    assert searched(memory, "langgraph/one", "thread", {"format": 1, "thread_id": "one"}).status == "erased"
    assert list(contents(memory)) == ["langgraph/one/thread"]


def test_a_thread_goes_without_the_other_records_in_its_namespace(memory):
    memory.write("note", "bystander", namespace="langgraph/one")
    assert searched(memory, "langgraph/one", f"latest/{ID}", NAME).count == 1
    assert contents(memory) == {"langgraph/one/note": "bystander"}


@pytest.mark.parametrize("value", [{"a": {"writes": []}, "b": 1}, {"a": ["writes"]}, {"a": {}}, "of a later version"])
def test_an_unknown_layout_in_a_thread_is_a_gap(memory, value):
    assert codes(searched(memory, "langgraph/one", f"past/{ID}", value)) == ["scan-inconclusive"]


def test_but_what_can_be_read_of_it_is_searched(memory):
    assert searched(memory, "langgraph/one", f"past/{ID}", {"a": NAME}).status == "erased"
    assert contents(memory) == {}


def test_the_longest_group_of_a_messages_id_mentions_nobody(memory):
    identity = "0a0a0a0a-4821-4000-8000-303555014277"
    assert searched(memory, "langgraph/one", f"latest/{ID}", identity, "303555014277").status == "absent"


def test_an_item_goes_whole_if_a_type_within_a_list_would_change(memory):
    value = {"v": 1, "item": {"content": [{"type": "refusal"}]}}
    assert searched(memory, "openai-sessions/chat", ITEM, value, "refusal").count == 1
    assert contents(memory) == {}
