"""The checkpointer does what LangGraph's own do."""

import asyncio
import gc
import operator
import threading
import time
import uuid
from functools import partial
from typing import Annotated, TypedDict

import pytest

import unghost
from unghost.extension import Extension

pytest.importorskip("langgraph")

from langchain_core.messages import AIMessage, HumanMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.channels.transcript import TranscriptChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.types import Command, Send, interrupt

from unghost.integrations.langgraph.saver import UnghostSaver


def config(thread="t", **fields):
    return {"configurable": {"thread_id": thread, **fields}}


def put(saver, at, **values):
    versions = dict.fromkeys(values, 1)
    return saver.put(at, empty_checkpoint() | {"channel_values": values, "channel_versions": versions}, {}, versions)


def conformance(saver):
    suite = pytest.importorskip("langgraph.checkpoint.conformance")

    @suite.checkpointer_test(name="unghost")
    async def factory():
        yield saver

    return asyncio.run(suite.validate(factory)).results


def test_the_conformance_suite_passes_with_every_capability(memory):
    results = conformance(UnghostSaver(memory, subjects=lambda config: ["alice"]))
    assert [failure for result in results.values() for failure in result.failures] == []
    assert {"put", "delete_thread", "copy_thread", "prune", "delete_for_runs"} <= results.keys()
    assert all(result.detected and result.tests_passed and not result.tests_skipped for result in results.values())
    assert sum(result.tests_passed for result in results.values()) >= 81


def extend(state, batches):
    return [*state, *(item for batch in batches for item in batch)]


class State(TypedDict):
    log: Annotated[list, operator.add]
    deltas: Annotated[list, DeltaChannel(extend, snapshot_frequency=7)]
    document: str


def say(text):
    return {"log": [text], "deltas": [text]}


def review_graph(saver):
    """A fan-out, then a subgraph that asks twice."""
    inner = StateGraph(State).add_sequence(
        [("draft", lambda state: say("draft")), ("ask", lambda state: say(f"{interrupt('a?')} {interrupt('b?')}"))]
    )
    outer = StateGraph(State).add_node("work", lambda number: say(f"work {number}"))
    outer.add_node("review", inner.add_edge(START, "draft").compile()).add_node("end", lambda state: say("end"))
    outer.add_conditional_edges(START, lambda state: [Send("work", number) for number in range(5)])
    return outer.add_edge("work", "review").add_edge("review", "end").compile(checkpointer=saver)


def plain(snapshot):
    """Without the ids and times, which are random."""
    tasks = [
        (
            task.name,
            [each.value for each in task.interrupts],
            task.result,
            hasattr(task.state, "next") and plain(task.state),
        )
        for task in snapshot.tasks
    ]
    metadata = {name: value for name, value in snapshot.metadata.items() if name != "parents"}
    return snapshot.values, snapshot.next, metadata, tasks, snapshot.parent_config is None


def story(saver, durability, asynchronous):
    graph, at, seen = review_graph(saver), config(7), []

    def call(name, *arguments, **options):
        if asynchronous:
            return asyncio.run(getattr(graph, f"a{name}")(*arguments, **options))
        return getattr(graph, name)(*arguments, **options)

    def run(given, where):
        result = call("invoke", given, where, durability=durability)
        seen.append([[each.value for each in result.pop("__interrupt__", [])], result])
        seen.append(plain(call("get_state", at, subgraphs=True)))

    run(say("hello") | {"document": "long " * 1000}, at)
    paused = graph.get_state(at).config
    run(Command(resume="yes"), at)
    run(Command(resume="no"), at)
    run(None, paused)
    run(None, call("update_state", paused, say("edited"), as_node="work"))
    run(Command(resume="maybe"), at)
    call("update_state", paused, None, as_node="__copy__")
    run(say("again"), at)
    seen.append([plain(each) for each in graph.get_state_history(at)])
    seen.append([plain(each) for each in graph.get_state_history(at, before=paused, limit=2)])
    seen.append([plain(each) for each in graph.get_state_history(at, filter={"source": "update"})])
    return seen


@pytest.mark.parametrize(
    ("durability", "asynchronous"), [("sync", False), ("async", False), ("async", True), ("exit", False)]
)
def test_a_graph_gives_the_same_as_in_memory(memory, durability, asynchronous):
    ours = story(UnghostSaver(memory), durability, asynchronous)
    assert ours == story(InMemorySaver(), durability, asynchronous)
    assert ours[4][1]["log"][-2:] == ["yes no", "end"]


def chat_graph(saver, state=MessagesState):
    graph = StateGraph(state).add_node("reply", lambda state: {"messages": [AIMessage("noted")]})
    return graph.add_edge(START, "reply").compile(checkpointer=saver)


def test_messages_survive_a_restart_with_either_kind_of_memory(home):
    async def first():
        async with unghost.aopen(home) as memory:
            await chat_graph(UnghostSaver(memory)).ainvoke({"messages": [HumanMessage("hi")]}, config())

    asyncio.run(first())
    with unghost.open(home) as memory:
        messages = chat_graph(UnghostSaver(memory)).invoke({"messages": ["more"]}, config())["messages"]
    assert [(each.type, each.content) for each in messages[:3]] == [("human", "hi"), ("ai", "noted"), ("human", "more")]


def test_any_thread_id_and_namespace_is_its_own(memory):
    saver = UnghostSaver(memory)
    threads = ["", "%", "a", "a/b", "a%2Fb", "\0", "\u00e9", "e\u0301", 0, 7, uuid.UUID(int=1), "x" * 9000, "x" * 9001]
    spaces = ["", "a/b", "|".join(f"node:{uuid.UUID(int=depth)}" for depth in range(200))]
    for number, thread in enumerate(threads):
        for ns in spaces:
            put(saver, config(thread, checkpoint_ns=ns), mine=[number, ns])
    assert {(each.namespace[0], len(each.namespace)) for each in memory.records()} == {("langgraph", 2)}
    assert {each.config["configurable"]["thread_id"] for each in saver.list(None)} == set(map(str, threads))
    for number, thread in enumerate(threads):
        for ns in spaces:
            assert saver.get(config(thread, checkpoint_ns=ns))["channel_values"] == {"mine": [number, ns]}
        saver.delete_thread(thread)
    assert memory.records() == []


def test_a_thread_moves_in_from_another_checkpointer(memory):
    old, new = InMemorySaver(), UnghostSaver(memory)
    chat_graph(old).invoke({"messages": ["hi"]}, config())
    for each in reversed(list(old.list(config()))):
        new.put(each.parent_config or config(), each.checkpoint, each.metadata, each.checkpoint["channel_versions"])
    assert len(chat_graph(new).invoke({"messages": ["more"]}, config())["messages"]) == 4


def test_writes_may_come_before_their_checkpoint(memory):
    saver, checkpoint = UnghostSaver(memory), empty_checkpoint()
    at = config(checkpoint_id=checkpoint["id"])
    saver.put_writes(at, [("a", "early " * 1000)], "task-1")
    assert saver.get_tuple(config()) is None
    saver.put(config(), checkpoint, {}, {})
    saver.put_writes(at, [("a", "ignored"), ("b", None)], "task-1")
    assert UnghostSaver(memory).get_tuple(at).pending_writes == [
        ("task-1", "a", "early " * 1000),
        ("task-1", "b", None),
    ]


def test_a_wide_fan_out_keeps_every_write(memory):
    saver = UnghostSaver(memory)
    at = put(saver, config())
    for number in range(35):
        saver.put_writes(at, [("a", number)], f"task-{number:02}")
    assert [value for _, _, value in saver.get_tuple(at).pending_writes] == list(range(35))


def test_a_step_touches_no_more_of_a_long_thread_than_of_a_short_one(memory, monkeypatch):
    saver, calls = UnghostSaver(memory, subjects=lambda config: ["alice"]), []

    def spy(name):
        real = getattr(owner := Extension if name == "get_many" else unghost.Memory, name)

        def counted(self, *arguments, **options):
            calls.append((name, len(arguments[0]) if name in ("_put", "get_many") else None))
            return real(self, *arguments, **options)

        monkeypatch.setattr(owner, name, counted)

    def step():
        calls.clear()
        saver.put_writes(put(saver, saver.get_tuple(config()).config, n=1), [("n", 2)], "task")
        return list(calls)

    put(saver, config(), n=0)
    for name in ("read", "get", "records", "search", "get_many", "_put"):
        spy(name)
    steps = [step() for _ in range(40)]
    assert steps[1] == steps[-1]
    assert [name for name, _ in steps[-1]] == ["get_many", "get_many", "get_many", "_put", "get_many", "_put"]


def test_a_large_value_is_stored_once_and_nothing_is_embedded(home):
    embedded = []
    with unghost.open(home, embed=lambda texts: embedded.extend(texts) or [[1.0, 0.0]] * len(texts)) as memory:
        graph = StateGraph(State).add_sequence([(name, lambda state: say("x")) for name in "abc"]).add_edge(START, "a")
        graph.compile(checkpointer=UnghostSaver(memory)).invoke({"document": "long " * 1000}, config())
        # As the input, as the write of it, and as the channel's value.
        assert sum(record.key.startswith("blob/") for record in memory.records()) == 3
        assert embedded == []
        memory.search("question")
    assert "question" in embedded
    assert not any("msgpack" in text for text in embedded)


def test_a_finished_run_leaves_nothing_in_the_process(memory):
    saver = UnghostSaver(memory)
    review_graph(saver).invoke(say("hello"), config())
    gc.collect()
    gc.collect()
    assert (len(saver._runs._by_writer), len(saver._runs._by_control), saver._runs._outside.waiting) == (0, 0, {})


def test_a_value_past_the_limit_fails_its_step_and_leaves_the_thread(memory):
    saver = UnghostSaver(memory)
    at = put(saver, config(), fits=bytes((12 << 20) - 1024))
    with pytest.raises(unghost.InvalidInput, match="16 MiB"):
        put(saver, at, small="a", large=bytes(12 << 20))
    with pytest.raises(unghost.InvalidInput, match="16 MiB"):
        saver.put_writes(at, [("small", "a"), ("large", bytes(12 << 20))], "task")
    found = saver.get_tuple(config())
    assert (found.config, found.pending_writes, list(found.checkpoint["channel_values"])) == (at, [], ["fits"])


def test_a_transcript_channel_is_refused_in_langgraphs_words(memory):
    class Transcript(TypedDict):
        messages: Annotated[list, TranscriptChannel]

    with pytest.raises(Exception, match="get_transcript"):
        chat_graph(UnghostSaver(memory), Transcript).invoke({"messages": ["hi"]}, config())


def test_a_newer_format_is_refused_but_can_be_deleted(memory):
    saver = UnghostSaver(memory)
    at = put(saver, config(), n=1)
    memory.write("thread", {"format": 3}, namespace="langgraph/t")
    calls = [saver.get_tuple, lambda at: list(saver.list(at)), lambda at: put(saver, at), lambda _: saver.prune(["t"])]
    for call in calls:
        with pytest.raises(unghost.StorageError, match="format 3"):
            call(at)
    saver.delete_thread("t")
    assert memory.records() == []


@pytest.mark.parametrize(
    "call",
    [
        lambda memory: UnghostSaver("./memory"),
        lambda memory: UnghostSaver(memory, subjects=["alice"]),
        lambda memory: UnghostSaver(memory).get_tuple({}),
        lambda memory: UnghostSaver(memory).get_tuple("t"),
        lambda memory: UnghostSaver(memory).get_tuple(config("\ud800")),
        lambda memory: UnghostSaver(memory).put_writes(config(), [("a", 1)], "task"),
        lambda memory: UnghostSaver(memory).delete_thread(None),
        lambda memory: UnghostSaver(memory).prune("ta", strategy="delete"),
        lambda memory: UnghostSaver(memory).prune(["t"], strategy="all"),
        lambda memory: UnghostSaver(memory).delete_for_runs("run"),
        lambda memory: UnghostSaver(memory).copy_thread("t", "t"),
        lambda memory: put(UnghostSaver(memory, subjects=lambda config: 7), config()),
        lambda memory: put(UnghostSaver(memory, subjects=lambda config: [""]), config()),
    ],
)
def test_bad_input_changes_nothing(memory, call):
    put(UnghostSaver(memory), config(), n=1)
    before = memory.records()
    with pytest.raises(unghost.InvalidInput):
        call(memory)
    assert memory.records() == before


def test_the_newest_checkpoints_are_those_that_the_whole_history_begins_with(memory):
    def check():
        whole = [each.config for each in saver.list(config())]
        assert [[each.config for each in saver.list(config(), limit=n)] for n in range(6)] == [
            whole[:n] for n in range(6)
        ]
        return whole

    saver = UnghostSaver(memory, subjects=[])
    first = put(saver, config(checkpoint_ns=""))
    second = put(saver, put(saver, first))
    check()
    put(saver, config(checkpoint_ns="sub"))
    check()
    third = put(saver, second)
    fork = put(saver, first)
    check()
    put(saver, put(saver, third))
    saver.put(fork, empty_checkpoint() | {"id": "0-older"}, {}, {})
    check()
    put(saver, config(checkpoint_ns="sub"))
    saver.prune(["t"])
    assert check()[0]["configurable"]["checkpoint_ns"] == "sub"


def test_the_newest_checkpoints_need_no_listing(memory, monkeypatch):
    saver, at = UnghostSaver(memory, subjects=[]), config(checkpoint_ns="")
    for _ in range(5):
        at = put(saver, at)
    monkeypatch.delattr(unghost.Memory, "records")
    assert [each.config == at for each in saver.list(config(), limit=3)] == [True, False, False]


def test_a_node_may_read_its_thread_with_the_home_locked_while_a_step_is_being_saved(memory):
    def node(state, config):
        with Extension(memory).locked():
            time.sleep(0.02)  # The step before is saved in the background, and now waits.
            return {"messages": [("ai", str(saver.get_tuple(config) is None))]}

    saver = UnghostSaver(memory, subjects=[])
    graph = StateGraph(MessagesState).add_sequence([("a", node), ("b", node)]).add_edge(START, "a")
    run = partial(graph.compile(checkpointer=saver).invoke, {"messages": []})
    (thread := threading.Thread(target=lambda: [run(config(str(n))) for n in range(5)], daemon=True)).start()
    thread.join(30)
    assert not thread.is_alive()
