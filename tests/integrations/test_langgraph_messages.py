"""A thread stores each message once, gives it back as it was, and goes on after one is redacted."""

import base64
import operator
import random
import threading
from datetime import date
from typing import Annotated, Any, TypedDict

import pytest

import unghost

from support import contents, copy_of, problems, put_back, set_policy

pytest.importorskip("langgraph")

from langchain_core.messages import AIMessage, HumanMessage, RemoveMessage, ToolMessage
from langchain_core.tools import tool
from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, Send, interrupt
from pydantic import BaseModel

from unghost.integrations.langgraph import UnghostSaver, UnghostStore

from support.graphs import Agent, call, config, decoded, is_paired, left_in, user_of

PHONE = "303-555-0142"
each_durability = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


@tool
def find_order(phone: str) -> str:
    """Find an order."""
    return f"Order 7 belongs to {phone}."


@pytest.fixture
def agent(memory):
    """With a bystander's thread, which must be the same after each test."""
    made = Agent(memory, [find_order])
    made.say("My number is 303-555-0199", at=config("other", "bob"))
    before = list(made.saver.list(config("other")))
    yield made
    assert list(made.saver.list(config("other"))) == before
    assert problems(memory) == []


def stored(memory, thread="chat"):
    return decoded(list(contents(memory, ("langgraph", thread)).values())).decode(errors="replace")


def chain(state, *nodes, saver=None):
    graph = StateGraph(state).add_sequence([(f"node{number}", node) for number, node in enumerate(nodes)])
    return graph.add_edge(START, "node0").compile(checkpointer=saver)


def append(state, batches):
    return add_messages(state, [each for batch in batches for each in batch])


class Modelled(BaseModel):
    messages: Annotated[list, add_messages]


class Plain(TypedDict):
    messages: Annotated[list, operator.add]


class Delta(TypedDict):
    messages: Annotated[list, DeltaChannel(append, snapshot_frequency=5)]


def answer(state):
    return {"messages": [AIMessage(f"answer-{len(dict(state)['messages'])}.")]}


def fan_out(saver):
    graph = StateGraph(MessagesState).add_node("reply", answer)
    return graph.add_conditional_edges(START, lambda state: [Send("reply", state)]).compile(checkpointer=saver)


GRAPHS = {
    "messages": lambda saver: chain(MessagesState, answer, saver=saver),
    "a subgraph": lambda saver: chain(MessagesState, chain(MessagesState, answer), saver=saver),
    "a Pydantic subgraph": lambda saver: chain(Modelled, chain(Modelled, answer), saver=saver),
    "no reducer of messages": lambda saver: chain(Plain, answer, saver=saver),
    "a delta channel": lambda saver: chain(Delta, answer, saver=saver),
    "a Send": fan_out,
}
FORMS = [lambda text: ("user", text), lambda text: {"role": "user", "content": text}, HumanMessage, str]


@each_durability
@pytest.mark.parametrize("kind", GRAPHS)
def test_each_message_is_stored_once_and_a_turn_adds_as_much_as_the_one_before(memory, kind, durability):
    graph, sizes = GRAPHS[kind](UnghostSaver(memory, subjects=user_of)), []
    for number in range(12):
        state = graph.invoke({"messages": [FORMS[number % 4](f"question-{number}.")]}, config(), durability=durability)
        sizes.append(len(stored(memory)))
    if kind != "a delta channel":  # That gives a bare text a new id at each read.
        assert graph.get_state(config()).values == state
    texts = [f"question-{number}." for number in range(12)] + [f"answer-{2 * number + 1}." for number in range(12)]
    assert {stored(memory).count(text) for text in texts} == {1}
    assert sizes[11] - sizes[7] < 1.15 * (sizes[7] - sizes[3])


@pytest.mark.parametrize("form", FORMS)
def test_a_subgraphs_input_may_be_saved_before_its_parents_state(memory, form):
    subgraph_saved = threading.Event()

    class Overtaken(UnghostSaver):
        def put(self, config, checkpoint, metadata, new_versions):
            if not (within := config["configurable"]["checkpoint_ns"]):
                assert subgraph_saved.wait(30)
            saved = super().put(config, checkpoint, metadata, new_versions)
            if within:
                subgraph_saved.set()
            return saved

        def put_writes(self, *arguments, **named):
            assert subgraph_saved.wait(30)
            super().put_writes(*arguments, **named)

    GRAPHS["a Pydantic subgraph"](Overtaken(memory, subjects=user_of)).invoke({"messages": [form("Hello.")]}, config())
    assert stored(memory).count("Hello.") == 1


def test_a_history_reads_as_it_does_from_langgraphs_own_checkpointer(memory):
    odd = [
        ("user", "a pair"),
        "a bare text",
        {"role": "user", "content": "twice"},
        {"role": "user", "content": "twice"},
        {"role": "user", "content": b"\xff bytes", 7: None},
        HumanMessage([{"type": "text", "text": "blocks"}], id="1", name="Ann"),
        ToolMessage("a result", tool_call_id="c", id="2", artifact={"on": date(2020, 1, 2), 3: b"\0", "x": {1.5}}),
        AIMessage("", id="3", additional_kwargs={"p": float("inf")}),
        {"type": "ai", "content": None},
        ["assistant", None],
        7,
    ]

    class State(Plain):
        other: Any

    def history(saver):
        graph = chain(State, lambda state: {"messages": odd[::-1], "other": {"one": odd[5], "all": odd}}, saver=saver)
        for _ in range(2):
            graph.invoke({"messages": odd}, config())
        graph.update_state(config(), {"messages": odd[:3]})
        return [
            (each.checkpoint["channel_values"], [w[1:] for w in each.pending_writes]) for each in saver.list(config())
        ]

    assert history(UnghostSaver(memory, subjects=user_of)) == history(InMemorySaver())


@pytest.mark.parametrize("field", ["content", "additional_kwargs", "mood"])
def test_a_message_that_a_node_changes_in_place_is_saved_so(memory, field):
    def edit(state):
        first = state["messages"][0]
        if len(state["messages"]) > 1:
            first.additional_kwargs.update(seen=True) if field == "additional_kwargs" else setattr(first, field, "new")
        return answer(state)

    graph = chain(MessagesState, edit, saver=UnghostSaver(memory, subjects=user_of))
    first, second = (graph.invoke({"messages": "hello"}, config(), durability="sync") for _ in range(2))
    assert graph.get_state(config()).values == second
    assert first["messages"][0] != second["messages"][0]


def test_five_large_images_fit_and_are_stored_once(memory, agent):
    def image(seed):
        return {"type": "image", "base64": base64.b64encode(random.Random(seed).randbytes(2 << 20)).decode()}

    agent.say([image(seed) for seed in range(5)])
    agent.say([image(5)])
    assert agent.texts() == [[image(seed) for seed in range(5)], "Noted.", [image(5)], "Noted."]
    assert len(str(contents(memory))) < 6.1 * len(image(0)["base64"])


def test_a_message_that_is_too_large_fails_its_step(agent):
    with pytest.raises(unghost.InvalidInput, match="message is too large"):
        agent.say("x" * (17 << 20))


@each_durability
@pytest.mark.parametrize("redact", [True, False])
def test_a_mention_goes_from_every_step_and_backup_and_the_thread_goes_on(memory, home, agent, redact, durability):
    agent.say("A refund is agreed.", durability=durability)
    agent.say(f"My number is {PHONE}.", call("find_order", phone=PHONE), "Found it.", durability=durability)
    steps, backup = len(list(agent.saver.list(config()))), copy_of(home / "data")

    assert memory.forget_mentions(PHONE, subject="alice", redact=redact).status == "erased"

    assert PHONE not in left_in(home, backup)
    assert len(list(agent.saver.list(config()))) == steps
    agent.say("Thanks.")
    said = (
        ["My number is [redacted].", "", "Order 7 belongs to [redacted]."]
        if redact
        else ["[redacted]", "", "[redacted]"]
    )
    assert agent.texts() == ["A refund is agreed.", "Noted.", *said, "Found it.", "Thanks.", "Noted."]
    assert is_paired(agent.messages())


def test_a_mention_goes_from_a_subgraph_an_interrupt_the_state_and_the_config(memory, home):
    class State(MessagesState):
        profile: Any
        notes: str

    def ask(state):
        return {"messages": [AIMessage(interrupt(f"Is {PHONE} right?"))]}

    graph = chain(State, chain(State, ask), saver=UnghostSaver(memory, subjects=user_of))
    at = {"configurable": {**config()["configurable"], "caller": PHONE}}
    profile = {PHONE: {3035550142: [PHONE.encode()]}, "born": date(1985, 3, 4)}
    graph.invoke({"messages": "hello", "profile": profile, "notes": f"{PHONE} {'.' * 2000}"}, at)

    assert memory.forget_mentions(PHONE, subject="alice").status == "erased"

    assert "555-0142" not in left_in(home)
    assert graph.get_state(config()).interrupts[0].value == "Is [redacted] right?"
    state = graph.invoke(Command(resume="Yes"), config())
    assert state["profile"] == {"[redacted]": {"[redacted]": [b"[redacted]"]}, "born": date(1985, 3, 4)}
    assert [message.content for message in state["messages"]] == ["hello", "Yes"]


def test_edited_reasoning_loses_what_its_provider_could_read(memory, agent):
    thinking = {"type": "thinking", "thinking": f"It is {PHONE}.", "signature": "sealed"}
    agent.say("hello", AIMessage([thinking, {"type": "text", "text": "Hello."}]))
    memory.forget_mentions(PHONE, subject="alice")
    assert agent.texts() == ["hello", [{"type": "text", "text": "Hello."}]]


def test_a_thread_whose_id_is_the_mention_goes_whole(memory, agent):
    agent.say("hello", at=config(PHONE))
    assert memory.forget_mentions(PHONE, subject="alice").status == "erased"
    assert {record.namespace[1] for record in memory.records()} == {"other"}


@pytest.mark.parametrize("gone", [[1], [2], [1, 2], [2, 3]])
def test_an_old_backup_lacks_the_redacted_messages_and_its_calls_still_have_results(memory, home, agent, gone):
    agent.say("hello", call("find_order", phone="x"), "Found it.")
    backup = copy_of(home / "data")
    for number in gone:
        memory.forget(f"message/{number:012}", namespace="langgraph/chat")
    put_back(backup, home / "data")
    memory.finish_restore()
    agent.say("Thanks.")
    assert is_paired(agent.messages())
    assert (agent.texts()[0], agent.texts()[-2:]) == ("hello", ["Thanks.", "Noted."])
    assert ("Order 7" in repr(agent.texts())) is False


def test_a_reader_sees_another_processs_redaction_and_data_that_was_put_back(memory, home, agent):
    agent.say(f"It is {PHONE}.")
    backup = copy_of(home / "data")
    agent.say("This turn is lost.")
    assert len(agent.texts()) == 4
    put_back(backup, home / "data")
    with unghost.open(home) as other:
        Agent(other).say("Another turn.")
        assert agent.texts()[2] == "Another turn."
        other.forget_mentions(PHONE, subject="alice")
    assert agent.texts()[0] == "It is [redacted]."


def test_a_prune_forgets_the_messages_that_were_removed(memory, home, agent):
    agent.say("In Denver.")
    agent.say("In Oslo.")
    agent.graph.update_state(config(), {"messages": [RemoveMessage(agent.messages()[0].id)]})
    agent.saver.prune(["chat"])
    assert "Denver" not in left_in(home)
    agent.saver.copy_thread("chat", "copy")
    agent.say("In Lima.", at=config("copy"))
    assert agent.texts(config("copy")) == ["Noted.", "In Oslo.", "Noted.", "In Lima.", "Noted."]


def test_a_thread_in_use_keeps_its_messages_under_a_ttl(memory, home, clock):
    set_policy(home, 'ttl = "1d"\nrenew_on_read = true\n')
    agent = Agent(memory)
    for number in range(4):
        agent.say(f"Turn {number}")
        clock.advance(0.7 * 86400)
    assert agent.texts()[::2] == [f"Turn {number}" for number in range(4)]


def test_a_search_finds_messages_and_no_bookkeeping(memory, agent):
    agent.say("I live in Denver.")
    memory.write("thread", "Sewing", namespace="docs/langgraph/notes")
    assert [record.value["message"]["content"] for record in memory.search("Denver")] == ["I live in Denver."]
    assert memory.search("checkpoint latest human tally", subject="alice") == []
    assert {record.key.partition("/")[0] for record in memory.search(limit=None, subject="alice")} == {"message"}
    assert len(memory.search("Sewing")) == 1


def test_a_tenants_threads_are_its_own_and_go_with_its_namespace(memory):
    acme, globex = (Agent(memory, saver=UnghostSaver(memory, namespace=("t", name), subjects=[])) for name in "ag")
    store = UnghostStore(memory, subjects=[])
    acme.say(f"Acme's is {PHONE}")
    globex.say("Globex's")
    store.put(("t", "a", "memories"), "k", {"text": "Acme's"})
    assert [item.key for item in store.search(("t", "a"))] == ["k"]
    assert store.list_namespaces() == [("t", "a", "memories")]
    assert (len(list(acme.saver.list(None))), list(UnghostSaver(memory, subjects=[]).list(None))) == (3, [])
    memory.forget_mentions(PHONE, namespace="t/a")
    assert acme.texts() == ["Acme's is [redacted]", "Noted."]
    receipt = memory.forget_namespace("t/a")
    assert (receipt.status, receipt.cautions, acme.texts()) == ("erased", (), [])
    assert globex.texts() == ["Globex's", "Noted."]


def test_a_fact_goes_with_the_message_that_it_came_from(memory, agent):
    store = UnghostStore(memory, subjects=[])
    agent.say(f"Ring me on {PHONE}")
    agent.say("I keep bees")
    sources = [agent.saver.refs(config(), [message]) for message in agent.messages()[::2]]
    for key, refs in zip(("contact", "hobby"), sources, strict=True):
        store.derived_from(refs).put(("facts",), key, {"text": "in other words"})
    memory.forget_mentions(PHONE, subject="alice")
    assert [item.key for item in store.search(("facts",))] == ["hobby"]
    with pytest.raises(unghost.WriteRefused):
        store.derived_from(sources[0]).put(("facts",), "late", {"text": "extracted too late"})
    with pytest.raises(unghost.InvalidInput, match="not saved in this thread"):
        agent.saver.refs(config(), [HumanMessage("new", id="new")])


@pytest.mark.parametrize("redact", [True, False])
def test_nothing_is_derived_from_a_message_that_was_read_before_its_redaction(memory, agent, redact):
    agent.say([{"type": "text", "text": "Hello"}], call("find_order", phone=PHONE), "Found it.")
    read = agent.messages()
    assert len(agent.saver.refs(config(), read)) == 4
    memory.forget_mentions(PHONE, subject="alice", redact=redact)
    assert len(agent.saver.refs(config(), agent.messages())) == 4
    with pytest.raises(unghost.WriteRefused, match="Read the thread again"):
        agent.saver.refs(config(), read[:2])


def test_an_export_has_the_messages_in_order(memory, agent):
    agent.say([{"type": "text", "text": "My parcel"}, {"type": "image", "base64": "QUJD" * 100}])
    agent.say("Where is it?", call("find_order", phone=PHONE), "Noted.")
    memory.write("tz", "UTC", subjects=["alice"])
    record, chat = memory.export(subject="alice", readable=True)
    assert (record["key"], record["value"], chat["conversation"]) == ("tz", "UTC", "chat")
    assert [(each["role"], each["text"]) for each in chat["messages"]] == [
        ("user", 'My parcel\n{"base64":"[attachment]"}'),
        ("assistant", "Noted."),
        ("user", "Where is it?"),
        ("assistant", f'{{"phone":"{PHONE}"}}'),
        ("tool", f"Order 7 belongs to {PHONE}."),
        ("assistant", "Noted."),
    ]
