"""`forget_mentions` over what each integration stores: the text goes, and the integration reads on."""

import base64
import json
import operator
import random
from asyncio import run
from typing import Annotated, TypedDict

import pytest

from support import codes, contents

NAME = "José Marchetti"


@pytest.fixture
def tool(memory):
    pytest.importorskip("anthropic")
    from unghost.integrations.anthropic import UnghostMemoryTool

    return UnghostMemoryTool(memory, namespace="u", subjects=[])


@pytest.fixture
def session(memory):
    pytest.importorskip("agents")
    from unghost.integrations.openai import UnghostSession

    return UnghostSession("chat", memory, namespace="u", subjects=[])


@pytest.fixture
def langgraph():
    pytest.importorskip("langgraph")
    return pytest.importorskip("unghost.integrations.langgraph")


class State(TypedDict):
    log: Annotated[list, operator.add]


def chat(saver):
    from langgraph.graph import START, StateGraph

    graph = StateGraph(State).add_node("reply", lambda state: {"log": ["ok"]})
    return graph.add_edge(START, "reply").compile(checkpointer=saver)


def thread(name):
    return {"configurable": {"thread_id": name}}


def test_files_stay_files(memory, tool):
    tool.call({"command": "create", "path": "/memories/notes.md", "file_text": f"a text by {NAME}\nkept"})
    tool.call({"command": "create", "path": "/memories/josé_marchetti.md", "file_text": "likes tea"})
    tool.call({"command": "create", "path": "/memories/other.md", "file_text": "bystander"})
    receipt = memory.forget_mentions([NAME, "text", "memory"], namespace="u")
    assert (receipt.status, receipt.count) == ("erased", 2)
    assert "a [redacted] by [redacted]" in tool.call({"command": "view", "path": "/memories/notes.md"})
    assert [record.key for record in memory.records()] == ["notes.md", "other.md"]


def test_a_folder_named_after_the_text_is_not_called_erased(memory, tool):
    tool.call({"command": "create", "path": "/memories/marchetti/notes.md", "file_text": "tea"})
    assert "scan-inconclusive" in codes(memory.forget_mentions("Marchetti", namespace="u"))


def test_a_session_reads_on_and_its_arguments_stay_json(memory, session):
    arguments = json.dumps({"to": NAME, "tel": 3035550142})
    call = {"type": "function_call", "call_id": "c", "name": "ring", "arguments": arguments}
    run(session.add_items([{"role": "user", "content": f"ring {NAME}"}]))
    run(session.add_items([call]))
    receipt = memory.forget_mentions([NAME, "303 555 0142", "head", "item", "length"], namespace="u")
    assert (receipt.status, receipt.count) == ("erased", 2)
    run(session.add_items([{"role": "user", "content": "thanks"}]))
    first, second, third = run(session.get_items(limit=5))
    assert (first["content"], third["content"]) == ("ring [redacted]", "thanks")
    assert json.loads(second["arguments"]) == {"to": "[redacted]", "tel": "[redacted]"}


def test_an_items_role_and_model_are_not_what_it_says(memory, session):
    brief = {"role": "developer", "content": "be brief", "provider_data": {"model": "claude-sonnet"}}
    run(session.add_items([brief, {"role": "user", "content": "Claude is a developer"}]))
    receipt = memory.forget_mentions(["developer", "Claude"], namespace="u")
    assert (receipt.count, len(receipt.near_misses)) == (1, 1)
    assert run(session.get_items()) == [brief, {"role": "user", "content": "[redacted] is a [redacted]"}]


@pytest.mark.parametrize("fields", [{"provider_data": {"user": "ann@example.com"}}, {"ann@example.com": 1}])
def test_an_item_that_no_model_would_accept_redacted_goes_whole(memory, session, fields):
    run(session.add_items([{"role": "user", "content": "hello", **fields}, {"role": "user", "content": "kept"}]))
    assert memory.forget_mentions("ann@example.com", namespace="u").count == 1
    assert run(session.get_items()) == [{"role": "user", "content": "kept"}]


def test_a_stores_item_is_redacted_in_place(memory, langgraph):
    store = langgraph.UnghostStore(memory, subjects=[])
    store.put(("u",), "k", {"note": f"met {NAME}"}, ttl=10)
    assert memory.forget_mentions([NAME, "seconds"], everywhere=True).count == 1
    assert [item.value for item in store.search(("u",), query="met")] == [{"note": "met [redacted]"}]


def test_a_threads_bookkeeping_mentions_nobody(memory, langgraph):
    graph = chat(langgraph.UnghostSaver(memory, subjects=[]))
    graph.invoke({"log": ["0a0a0a0a-4821-4000-8000-0a0a0a0a0a0a"]}, thread("one"))
    year = graph.get_state(thread("one")).created_at[:4]
    assert memory.forget_mentions(["4821", year, "life", "checkpoint", "msgpack"], everywhere=True).status == "absent"
    assert memory.forget_mentions("0a0a0a0a-4821-4000-8000-0a0a0a0a0a0a", everywhere=True).status == "erased"


def test_a_strangers_thread_that_names_its_model_stays(memory, langgraph):
    from langchain_core.messages import AIMessage, HumanMessage

    graph = chat(langgraph.UnghostSaver(memory, subjects=[]))
    answer = AIMessage([{"type": "text", "text": "hello"}], response_metadata={"model_name": "claude-sonnet-4"})
    log = [answer, {"role": "assistant", "content": "hello", "model": "claude-sonnet-4"}]
    graph.invoke({"log": log}, {"configurable": {"thread_id": "stranger", "model": "claude-sonnet-4"}})
    graph.invoke({"log": [HumanMessage("hello", name="Claude")]}, thread("his"))
    assert memory.forget_mentions(["content", "kwargs"], namespace="langgraph/stranger").near_misses == ()
    receipt = memory.forget_mentions("Claude", everywhere=True)
    assert (receipt.status, graph.get_state(thread("his")).values["log"][0].name) == ("erased", "[redacted]")
    assert graph.get_state(thread("stranger")).values["log"] == [*log, "ok"]
    assert "near-misses" in [caution.code for caution in receipt.cautions]


@pytest.mark.parametrize(
    ("text", "fields", "config"),
    [
        ("ann@example.com", {"response_metadata": {"user": "ann@example.com"}}, {}),
        (NAME, {"additional_kwargs": {"user": NAME}}, {}),
        (NAME, {"tool_calls": [{"name": "ring", "args": {"id": NAME}, "id": "1"}]}, {}),
        (NAME, {}, {"user_id": NAME}),
    ],
)
def test_what_a_user_put_beside_a_message_is_a_mention(memory, langgraph, text, fields, config):
    from langchain_core.messages import AIMessage

    graph = chat(langgraph.UnghostSaver(memory, subjects=[]))
    graph.invoke({"log": [AIMessage("hello", **fields)]}, {"configurable": {"thread_id": "one", **config}})
    assert memory.forget_mentions(text, everywhere=True).status == "erased"
    assert text not in repr(list(graph.checkpointer.list(None)))
    assert len(graph.get_state(thread("one")).values["log"]) == 2


def test_an_image_in_a_strangers_thread_or_session_is_left_alone(memory, langgraph, session):
    noise = base64.b64encode(random.Random(0).randbytes(3000)).decode()
    url = f"data:image/png;base64,{noise}AAA+Tom/{noise}"
    picture = {"role": "user", "content": [{"type": "input_image", "image_url": url}]}
    chat(langgraph.UnghostSaver(memory, subjects=[])).invoke({"log": [picture]}, thread("stranger"))
    run(session.add_items([picture]))
    before = contents(memory)
    memory.write("note", "met Tom")
    assert memory.forget_mentions("Tom", everywhere=True).count == 1
    assert contents(memory) == before | {"note": "met [redacted]"}


def test_a_bystanders_thread_and_session_keep_their_keys(memory, langgraph, session):
    graph = chat(langgraph.UnghostSaver(memory, subjects=lambda config: config["configurable"]["people"]))
    for people in (["bob"], ["bob", "carol"]):
        graph.invoke({"log": ["hello"]}, {"configurable": {"thread_id": "bob", "people": people}})
        run(session.add_items([{"role": "user", "content": "hello"}]))
    before = [record.ref for record in memory.records()]
    receipt = memory.forget_mentions(["Zelda Nobody", "303 555 0142", "4242"], everywhere=True)
    assert (receipt.status, receipt.cautions) == ("absent", ())
    assert [record.ref for record in memory.records()] == before


def test_a_name_of_two_chinese_characters_goes_over_mcp(memory):
    pytest.importorskip("mcp")
    from unghost.integrations.mcp.stores import OwnStore

    from support.mcp import in_process

    with in_process(OwnStore(memory, max_records=3), "u") as agent:
        agent("write", key="note", value="请给王伟和王芳打电话")
        assert agent("forget_mentions", texts=["王伟"])["status"] == "erased"
        assert agent("read", key="note")["value"] == "请给[redacted]和王芳打电话"


def test_a_thread_that_cannot_be_searched_is_not_called_erased(memory, langgraph):
    from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer

    class Reversing(JsonPlusSerializer):
        def dumps_typed(self, obj):
            return "reversed", super().dumps_typed([obj])[1][::-1]

        def loads_typed(self, data):
            return super().loads_typed(("msgpack", data[1][::-1]))[0]

    saver = langgraph.UnghostSaver(memory, subjects=[])
    saver.serde = Reversing()
    graph = chat(saver)
    graph.invoke({"log": [NAME]}, thread("one"))
    memory.write("note", NAME)
    receipt = memory.forget_mentions(NAME, everywhere=True)
    assert (receipt.status, receipt.count, "scan-inconclusive" in codes(receipt)) == ("unverified", 1, True)
    assert graph.get_state(thread("one")).values["log"] == [NAME, "ok"]
    saver.delete_thread("one")
    assert memory.sweep().cases == ()


def test_what_an_mcp_client_wrote_reads_back_redacted(memory):
    pytest.importorskip("mcp")
    from unghost.integrations.mcp.stores import OwnStore

    from support.mcp import in_process

    with in_process(OwnStore(memory, max_records=3), "u") as agent:
        agent("write", key="note", value=f"met {NAME}")
        assert memory.forget_mentions(NAME, namespace="u").status == "erased"
        assert agent("read", key="note")["value"] == "met [redacted]"


ENCODED = base64.b64encode(f"Signed, {NAME}".encode()).decode()
PDF = f"data:application/pdf;base64,{ENCODED}"


@pytest.mark.parametrize(
    ("block", "is_unread"),
    [
        ({"type": "file", "base64": ENCODED, "mime_type": "text/plain"}, True),
        ({"type": "file", "source_type": "base64", "data": ENCODED, "mime_type": "application/pdf"}, True),
        ({"type": "file", "file": {"filename": "a.pdf", "file_data": PDF}}, True),
        ({"type": "input_file", "filename": "a.pdf", "file_data": PDF}, True),
        ({"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": ENCODED}}, True),
        ({"type": "document", "source": {"type": "text", "media_type": "text/plain", "data": "Unsigned"}}, False),
        ({"type": "input_file", "file_id": "file-1"}, False),
        ({"type": "media", "mime_type": "image/png", "data": ENCODED}, False),
    ],
)
def test_an_attached_document_that_cannot_be_searched_is_a_caution(memory, session, langgraph, block, is_unread):
    from langgraph.graph import START, MessagesState, StateGraph

    message = {"role": "user", "content": [{"type": "text", "text": f"From {NAME}"}, block]}
    run(session.add_items([message]))
    graph = StateGraph(MessagesState).add_node("reply", lambda state: {}).add_edge(START, "reply")
    saver = langgraph.UnghostSaver(memory, subjects=lambda config: ["ann"])
    graph.compile(checkpointer=saver).invoke({"messages": [message]}, thread("t"))
    for where in ({"namespace": "u"}, {"subject": "ann"}):
        for status in ("erased", "absent"):
            receipt = memory.forget_mentions(NAME, **where)
            assert receipt.status == status
            assert ("not-searched" in [each.code for each in receipt.cautions]) == is_unread
