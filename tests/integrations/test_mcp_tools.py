"""The tools on unghost's own store, through the SDK's client in this process."""

import json
import logging

import pytest

pytest.importorskip("mcp")

from mcp import MCPError

import unghost
from unghost.integrations.mcp.stores import OwnStore
from unghost.integrations.tools import Arguments, Tool

from support import DAY, all_bytes, contents, copy_of, put_back
from support.mcp import in_process


@pytest.fixture
def alice(memory):
    with in_process(OwnStore(memory, max_records=3), "users/alice", ["alice"]) as agent:
        yield agent


def test_the_tools_their_arguments_and_their_annotations(alice):
    tools = alice.tools()
    assert {
        name: (list(tool.input_schema["properties"]), tool.input_schema["required"], tool.annotations.read_only_hint)
        for name, tool in tools.items()
    } == {
        "memory_write": (["key", "value", "ttl"], ["key", "value"], False),
        "memory_read": (["key"], ["key"], True),
        "memory_search": (["query", "filter"], ["query"], True),
        "memory_list": (["cursor"], [], True),
        "memory_forget": (["key"], ["key"], False),
        "memory_forget_status": (["receipt_id"], ["receipt_id"], True),
        "memory_find": (["description", "accepted", "rejected"], ["description"], True),
        "memory_forget_found": (["ids", "texts"], [], False),
        "memory_forget_mentions": (["texts"], ["texts"], False),
        "memory_forget_everything": ([], [], False),
        "memory_about_me": (["page"], [], True),
    }
    assert tools["memory_forget"].annotations.destructive_hint
    assert all(tool.output_schema["type"] == "object" for tool in tools.values())
    assert "$ref" not in json.dumps([[tool.input_schema, tool.output_schema] for tool in tools.values()])


@pytest.mark.parametrize("namespace", ["users/alice", None])
def test_mentions_go_from_the_tenants_own_namespace_alone(memory, namespace):
    others = {"users/bob": "call 555 0100", "users/alice/below": "call 555 0100"}
    for place, value in others.items():
        memory.write("k", value, namespace=place)
    with in_process(OwnStore(memory, max_records=3), namespace) as agent:
        agent("write", key="note", value="call 555-0100 at noon")
        agent("write", key="5550100", value="her number")
        answer = agent("forget_mentions", texts=["555 0100"])
        assert (answer["status"], answer["count"], agent.keys()) == ("erased", 2, ["note"])
        assert agent("read", key="note")["value"] == "call [redacted] at noon"
        assert agent("forget_status", receipt_id=answer["receipt_id"])["status"] == "erased"
        assert agent("forget_mentions", texts=["555 0100"])["status"] == "absent"
    assert {place: memory.read("k", namespace=place) for place in others} == others


def test_a_forget_of_mentions_is_capped_and_takes_no_short_text(alice, memory):
    for number in range(4):
        alice("write", key=str(number), value="in Denver")
    assert "the limit is 3" in alice.refusal("forget_mentions", texts=["Denver"])
    assert "Denver" not in alice.refusal("forget_mentions", texts=["in"])
    assert "takes only" in alice.refusal("forget_mentions", texts=["Denver"], max_records=10)
    assert set(contents(memory).values()) == {"in Denver"}
    with in_process(OwnStore(memory, max_records=0), "users/alice") as agent:
        assert "memory_forget_mentions" not in agent.tools()


def test_values_come_back_as_they_were_given(alice):
    for value in ["007", '["text"]', "null", "", 0, False, 1.5, 2**70, [], {"a": [None, "ü😀"]}]:
        alice("write", key="k", value=value)
        answer = alice("read", key="k")
        assert (answer["found"], answer["value"], type(answer["value"])) == (True, value, type(value))


def test_a_write_has_the_servers_subjects_and_its_ttl(alice, memory, clock):
    alice("write", key="trip", value="Lisbon", ttl="1d")
    assert memory.get("trip", namespace="users/alice").subjects == ("alice",)
    assert alice("read", key="trip")["expires_at"] == "2027-01-16T08:00:00.000Z"
    clock.advance(DAY)
    assert (alice("read", key="trip")["found"], alice.keys(), alice.keys("search", query="Lisbon")) == (False, [], [])


def test_no_argument_reaches_another_namespace(alice, memory):
    for namespace in [(), "users", "users/bob", "users/alice-2", "users/alice/below"]:
        memory.write("tz", "Europe/Oslo", namespace=namespace, subjects=["alice"])
    before = contents(memory)
    assert alice.keys() == alice.keys("search", query="Oslo") == []
    for key in ["tz", "../bob/tz", "/users/bob/tz", "below/tz", "*"]:
        assert not alice("read", key=key)["found"]
        assert alice("forget", key=key)["status"] == "absent"
    assert "takes only: key." in alice.refusal("forget", key="tz", namespace="users/bob")
    assert contents(memory) == before


def test_the_root_shows_no_namespace(memory):
    memory.write_many([("tz", "UTC"), {"key": "tz", "value": "UTC+1", "namespace": "users/bob"}])
    with in_process(OwnStore(memory, max_records=3), None) as agent:
        assert [item["value"] for item in agent("search", query="utc")["items"]] == ["UTC"]
        assert agent("forget", key="tz")["status"] == "erased"
    assert contents(memory) == {"users/bob/tz": "UTC+1"}


def test_records_below_do_not_crowd_out_a_search(alice, memory):
    memory.write_many([(f"tea{n}", "tea tea tea") for n in range(30)], namespace="users/alice/below")
    alice("write", key="drink", value="Now and then she has a cup of tea")
    assert (alice.keys("search", query="tea"), alice("search", query="tea")["more"]) == (["drink"], False)


def test_all_that_is_listed_can_be_forgotten_page_by_page(alice, memory):
    keys = [*(f"note {n:02}" for n in range(50)), "a/b", "é", " "]
    memory.write_many([(key, "tea") for key in keys], namespace="users/alice")
    matches = alice("search", query="tea")
    assert (len(matches["items"]), matches["more"]) == (10, True)
    first = alice("list")
    statuses = [alice("forget", key=item["key"])["status"] for item in first["items"]]
    last = alice("list", cursor=first["next_cursor"])
    statuses += [alice("forget", key=item["key"])["status"] for item in last["items"]]
    assert (first["more"], last["more"], last["next_cursor"]) == (True, False, None)
    assert (statuses, contents(memory)) == (["erased"] * 53, {})


def test_a_long_value_is_cut_and_says_so(alice):
    alice("write", key="long", value="tea " * 1000)
    [listed], [match] = alice("list")["items"], alice("search", query="tea")["items"]
    assert [(len(item["value"]), item["truncated"]) for item in (listed, match)] == [(200, True), (2000, True)]
    assert alice("read", key="long")["value"] == "tea " * 1000


def test_a_search_shows_scores_and_the_passage_and_takes_a_filter(alice):
    alice("write", key="long", value={"text": "Nothing of note. " * 200 + "The locker code is 4821.", "stars": 1})
    alice("write", key="short", value={"text": "Has a locker", "stars": 5})
    best, other = alice("search", query="locker code")["items"]
    assert best["score"] > other["score"] > 0
    assert {each["key"]: "4821" in (each["passage"] or "") for each in (best, other)} == {"long": True, "short": False}
    for wanted in ({"stars": {"$gte": 4}}, '{"stars": 5}'):
        assert alice.keys("search", query="locker", filter=wanted) == ["short"]
    assert "unknown" in alice.refusal("search", query="locker", filter={"stars": {"$near": 4}})


def test_search_uses_the_embedder(home):
    def embed(texts):
        return [[1.0, 0.0] if "tea" in text or "drink" in text else [0.0, 1.0] for text in texts]

    with unghost.open(home, embed=embed) as memory, in_process(OwnStore(memory, max_records=3), "users/alice") as agent:
        agent("write", key="a", value="Lives in Denver")
        agent("write", key="b", value="Likes green tea")
        assert agent.keys("search", query="drink")[0] == "b"


def test_a_receipt_is_its_tenants_alone(alice, memory, home):
    alice("write", key="mcp", value="Denver")
    first, second = alice("forget", key="mcp"), alice("forget", key="mcp1")
    other = memory.forget("tz", namespace="users/alice", reference="DSR-ü")
    assert alice("forget_status", receipt_id=first["receipt_id"]) == first
    unknown = alice.refusal("forget_status", receipt_id="0" * 32)
    assert alice.refusal("forget_status", receipt_id=other.id) == unknown
    for namespace in ["users/bob", "users", "users/alice/below", ("users/alice",), None]:
        with in_process(OwnStore(memory, max_records=3), namespace) as agent:
            assert agent.refusal("forget_status", receipt_id=first["receipt_id"]) == unknown
    one, two, _ = memory.receipts()
    assert (one.id, two.id) == (first["receipt_id"], second["receipt_id"])
    assert one.reference[-20:] != two.reference[-20:]
    assert b"alice" not in all_bytes(home)


def test_an_incomplete_forget_says_so_until_it_is_complete(home):
    with unghost.open(home) as memory:
        memory.write("tz", "America/Denver", namespace="users/alice")
    backup = copy_of(home / "data")
    with unghost.open(home) as memory:
        memory.forget("other")
    put_back(backup, home / "data")
    with unghost.open(home) as memory, in_process(OwnStore(memory, max_records=3), "users/alice") as agent:
        first = agent("forget", key="tz")
        assert (first["status"], first["complete"]) == ("unverified", False)
        assert [signal["code"] for signal in first["signals"]] == ["restore-pending"]
        assert first["guidance"].startswith("NOT COMPLETE")
        assert "erased" not in json.dumps(first)
        memory.finish_restore()
        later = agent("forget_status", receipt_id=first["receipt_id"])
        assert (later["status"], later["receipt_id"]) == ("erased", memory.receipts()[-1].id)


def test_bad_arguments_are_refused_without_being_repeated(alice, memory, caplog):
    memory.forget_subject("alice", block=True)
    for tool, arguments, cause in [
        ("write", {"key": "Denver"}, "`value`"),
        ("write", {"key": "Denver", "value": None}, "got `null`"),
        ("write", {"key": ["Denver"], "value": "Denver"}, "`$.key`"),
        ("write", {"key": "Denver" * 1000, "value": 1}, "4,096 bytes"),
        ("write", {"key": "k", "value": 1, "ttl": "Denver"}, "a number and a unit"),
        ("write", {"key": "k", "value": 1, "Denver": "1d"}, "takes only: key, value, ttl"),
        ("write", {"key": "Denver", "value": "Denver"}, "block"),
        ("forget", {"key": ""}, "must not be empty"),
        ("search", {"query": "Denver " * 2000}, "10000"),
        ("forget_status", {"receipt_id": "Denver"}, "no receipt"),
    ]:
        refusal = alice.refusal(tool, **arguments)
        assert cause in refusal
        assert "denver" not in (refusal + caplog.text).lower()
    with pytest.raises(MCPError, match="The tools are"):
        alice("shred")
    assert contents(memory) == {}


def test_a_crash_is_reported_without_its_text(alice, memory, monkeypatch, caplog):
    def crash(key, **options):
        raise KeyError(key)

    monkeypatch.setattr(memory, "forget", crash)
    with caplog.at_level(logging.ERROR):
        refusal = alice.refusal("forget", key="Denver")
    assert "KeyError" in refusal
    assert "KeyError" in caplog.text
    assert "Denver" not in refusal + caplog.text


# Arguments as clients send them


@pytest.mark.parametrize("nothing", [None, "", "null", "None", "undefined"])
def test_an_optional_argument_that_says_nothing_is_left_out(alice, nothing):
    alice("write", key="A", value="tea", ttl=nothing)
    assert alice("read", key="A")["expires_at"] is None
    assert alice.keys(cursor=nothing) == ["A"]
    assert alice("about_me", page=nothing)["total"] == 1


def test_a_cursor_that_was_made_up_is_refused(alice):
    assert "not a next_cursor" in alice.refusal("list", cursor="start")


def test_a_key_is_a_cursor_even_if_its_page_was_forgotten(alice, memory):
    memory.write_many([(f"k{n:02}", 1) for n in range(52)], namespace="users/alice")
    assert alice.keys(cursor="k50") == ["k51"]
    last = alice.keys()[-1]
    alice("forget", key=last)
    assert alice.keys(cursor=last) == ["k50", "k51"]


@pytest.mark.parametrize(("text", "cause"), [('{"n": {"$gt": 1}, "n": {"$lt": 3}}', "twice"), ("{'n': 1}", "JSON")])
def test_a_filter_as_text_is_refused_as_on_the_command_line(alice, text, cause):
    assert cause in alice.refusal("search", query="tea", filter=text)


def test_a_wildcard_is_not_answered_as_if_nothing_were_stored(alice):
    alice("write", key="k", value={"n": 1})
    assert "memory_list" in alice.refusal("search", query="*", filter={"n": 1})


def test_a_page_may_end_on_a_key_named_null(alice, memory):
    memory.write_many([(key, 1) for key in [*map(str, range(49)), "null", "z"]], namespace="users/alice")
    assert alice.keys(cursor=alice("list")["next_cursor"]) == ["z"]


def test_a_list_or_a_number_may_come_as_json_in_a_string(alice):
    alice("write", key="null", value="Lives in Denver", toolCallId="call_1")
    assert alice("about_me", page="2")["memories"] == []
    assert alice("forget_mentions", texts='["Denver"]', toolCallId="call_2")["status"] == "erased"
    assert alice("read", key="null")["value"] == "Lives in [redacted]"


def test_a_text_to_forget_that_looks_like_json_stays_that_text(alice):
    alice("write", key='"home"', value="quoted")
    alice("write", key="home", value="Lives in Denver")
    assert alice("forget", key='"home"')["status"] == "erased"
    assert alice("forget_mentions", texts=['["Denver", "Oslo"]'])["status"] == "absent"
    assert alice("read", key="home")["value"] == "Lives in Denver"


@pytest.mark.parametrize("texts", ["Denver", '["Denver"', "5550100", "[5550100]", "null"])
def test_a_string_that_is_no_list_of_texts_is_refused(alice, texts):
    assert "Expected" in alice.refusal("forget_mentions", texts=texts)


def test_half_a_character_in_such_a_list_is_refused(alice):
    assert "not valid Unicode" in alice.refusal("forget_mentions", texts='["\\ud83d"]')


@pytest.mark.parametrize("extra", [{"dry_run": "true"}, {"sessionId": "7"}, {"before": ""}])
def test_an_unknown_argument_beside_a_call_id_still_stops_a_forget(alice, extra):
    alice("write", key="k", value="tea")
    assert "takes only" in alice.refusal("forget_everything", toolCallId="call_1", **extra)
    assert alice.keys() == ["k"]


@pytest.mark.parametrize("text", ["true", "false"])
def test_a_boolean_and_an_object_as_text_mean_what_they_say(text):
    class Takes(Arguments):
        dry_run: bool = False
        where: dict[str, int] | None = None

    echo = Tool("echo", "", "", lambda bound, given: given, Takes, Takes)
    answer, _ = echo.call(lambda: None, {"dry_run": text, "where": '{"n": 1}'})
    assert json.loads(answer) == {"dry_run": text == "true", "where": {"n": 1}}


def test_every_part_of_an_input_schema_has_a_type(alice):
    def is_typed(part):
        inner = [*part.get("anyOf", ()), *part.get("properties", {}).values()]
        inner += [part.get("items", {})] if part.get("type") == "array" else []
        return ("type" in part or "anyOf" in part) and all(map(is_typed, inner))

    assert [name for name, tool in alice.tools().items() if not is_typed(tool.input_schema)] == []
