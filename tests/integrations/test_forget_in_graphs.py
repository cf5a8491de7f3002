"""Forgetting a fact in graphs as people build them: with typed state, middleware, approvals and agents as tools."""

import enum
import json
import re
import threading
from typing import Annotated, Literal
from unittest import mock

import pytest

pytest.importorskip("langgraph")
pytest.importorskip("langchain")

from langchain.agents import create_agent
from langchain.agents.middleware import HumanInTheLoopMiddleware, SummarizationMiddleware
from langchain_core.language_models import BaseChatModel
from langchain_core.messages import AIMessage
from langchain_core.outputs import ChatGeneration, ChatResult
from langchain_core.tools import tool
from langgraph.graph import START, MessagesState, StateGraph, add_messages
from langgraph.types import Command, interrupt
from pydantic import BaseModel

from unghost.integrations.langgraph import UnghostSaver, UnghostStore, forget_tools

from support.graphs import Agent, call, config, is_paired, left_in, user_of

FACT = re.compile("diabet|insulin|диабет", re.IGNORECASE)
REQUEST = "Forget that I'm diabetic."
each_durability = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


class Scripted(BaseChatModel):
    steps: list = []  # noqa: RUF012
    _llm_type = property(lambda self: "scripted")

    def bind_tools(self, *tools, **options):
        return self

    def _generate(self, messages, *others, **options):
        step = self.steps.pop(0) if self.steps else "Noted."
        said = step(messages[-1].text) if callable(step) else step
        return ChatResult(generations=[ChatGeneration(message=AIMessage(said) if isinstance(said, str) else said)])


class Assistant:
    def __init__(self, memory, tools=(), *middleware):
        self.model, saver = Scripted(), UnghostSaver(memory, subjects=user_of)
        every = [*tools, *forget_tools(memory, subjects=user_of)]
        self.graph = create_agent(self.model, every, middleware=middleware, checkpointer=saver)

    def say(self, text, *script, **options):
        self.model.steps = list(script)
        return self.graph.invoke({"messages": [("user", text)]} if isinstance(text, str) else text, config(), **options)

    def messages(self):
        return self.graph.get_state(config()).values["messages"]


def finding(description="that the user is diabetic", fact=FACT):
    def choose(found):
        listed = (json.loads(found) if isinstance(found, str) else found)["candidates"]
        return call("memory_forget_found", ids=[each["id"] for each in listed if fact.search(each["text"])])

    return [call("memory_find", description=description), choose]


def forget_it(memory):
    def judge(description, batch):
        return [each for each in batch if FACT.search(each.text)]

    return memory.forget_about("her illness", subject="alice", judge=judge)


def one_node(memory, state, node):
    builder = StateGraph(state).add_node("only", node, input_schema=state).add_edge(START, "only")
    return builder.compile(checkpointer=UnghostSaver(memory, subjects=user_of))


# The state


class Profiled(MessagesState):
    profile: dict


@pytest.mark.parametrize("padding", ["", "Tea. " * 300], ids=["in place", "in a blob"])
@pytest.mark.parametrize(
    "value", ["since 2019", "for a good many years", True, None, "", [], ["type 1", 2019], {"since": 2019, "type": 1}]
)
def test_a_fields_name_goes_with_its_value(memory, home, value, padding):
    staying = {"asthma": {"since": 2019}, "notes": padding}
    graph = one_node(memory, Profiled, lambda state: {})
    graph.invoke({"messages": [], "profile": {"diabetes": value} | staying}, config())
    assert FACT.search(str(memory.export(subject="alice", readable=True)))
    assert forget_it(memory).status == "erased"
    assert not FACT.search(left_in(home))
    assert graph.get_state(config()).values["profile"] == staying


def test_a_run_in_flight_does_not_save_such_a_field_again(memory, home):
    def node(state):
        forget_it(memory)
        return {"profile": state["profile"] | {"city": "Lyon"}}

    graph = one_node(memory, Profiled, node)
    graph.invoke({"messages": [], "profile": {"diabetes": "yes"}}, config(), durability="sync")
    assert not FACT.search(left_in(home))
    assert graph.get_state(config()).values["profile"] == {"city": "Lyon"}


class Addressed(MessagesState):
    address: str


@pytest.mark.parametrize(("written", "kept"), [("12 Baker Street", "12 Baker Street"), ("Lyon", None)])
def test_a_channel_takes_a_new_value_and_not_the_forgotten_one(memory, written, kept):
    def node(state):
        memory.forget_about(
            "her address", subject="alice", judge=lambda _, shown: [c for c in shown if "Lyon" in c.text]
        )
        return {"address": written}

    graph = one_node(memory, Addressed, node)
    graph.invoke({"messages": [], "address": "Lyon"}, config(), durability="sync")
    assert graph.get_state(config()).values.get("address") == kept


class Diet(enum.Enum):
    ANY, DIABETIC = "any", "diabetic"


class Typed(BaseModel):
    messages: Annotated[list, add_messages] = []
    is_diabetic: bool = False
    label: Literal["any", "diabetic"] = "any"
    diet: Diet = Diet.ANY
    phone: int = 0


@pytest.mark.parametrize(
    "given", [{"is_diabetic": True}, {"label": "diabetic"}, {"diet": Diet.DIABETIC}, {"phone": 3035550142}], ids=str
)
def test_a_typed_field_gets_its_default_back(memory, given):
    seen = []
    graph = one_node(memory, Typed, lambda state: seen.append(state) or (given if len(seen) == 1 else {}))
    graph.invoke({"messages": []}, config())
    receipt = memory.forget_mentions("303-555-0142", subject="alice") if "phone" in given else forget_it(memory)
    graph.invoke({"messages": []}, config())
    assert (receipt.status, seen[1]) == ("erased", Typed())


# Messages


def test_reasoning_in_a_messages_metadata_is_offered(memory, home):
    Agent(memory).say("Hi", AIMessage("Hello.", response_metadata={"message": {"thinking": "She is diabetic."}}))
    assert forget_it(memory).status == "erased"
    assert not FACT.search(left_in(home))


def test_the_end_of_a_long_message_is_shown_and_a_cut_is_announced(memory):
    agent, answers = Assistant(memory), []
    agent.say("The parcel was late. " * 500 + "I take insulin.")
    agent.say(REQUEST, finding()[0], lambda found: answers.append(found) or "Shall I?")
    agent.say("The van was late. " * 5000)
    agent.say(REQUEST, finding()[0], lambda found: answers.append(found) or "Shall I?")
    assert ["I take insulin." in each for each in answers] == [True, True]
    assert ["not read it all" in each for each in answers] == [False, True]


@pytest.mark.parametrize("forget", [forget_it, lambda m: m.forget_mentions("insulin", subject="alice", redact=False)])
def test_emptying_a_message_of_a_shared_thread_is_a_caution(memory, forget):
    agent = Agent(memory)
    agent.say("Hello.")
    agent.say("I take insulin.", at=config(user="bob"))
    assert [each.code for each in forget(memory).cautions] == ["shared"]


# The turn that asks


@each_durability
def test_an_agent_that_is_called_as_a_tool_takes_the_outer_request_too(memory, home, durability):
    inner = create_agent(Scripted(steps=finding()), forget_tools(memory, subjects=user_of))

    @tool
    def privacy(request: str) -> str:
        """Hand over to the agent for privacy."""
        return inner.invoke({"messages": [("user", request)]})["messages"][-1].text

    agent = Assistant(memory, [privacy])
    agent.say("I'm diabetic.")
    agent.say("Forget the sugar thing.", call("privacy", request="Remove her diabetes"), durability=durability)
    assert not re.search("diabet|sugar", left_in(home))
    assert is_paired(agent.messages())


def test_so_it_does_if_the_outer_call_is_not_saved_yet(memory, home):
    inner, done = create_agent(Scripted(steps=finding()), forget_tools(memory, subjects=user_of)), threading.Event()

    @tool
    def privacy(request: str) -> str:
        """Hand over to the agent for privacy."""
        answer = inner.invoke({"messages": [("user", request)]}, durability="sync")["messages"][-1].text
        done.set()
        return answer

    def late(real):
        def save(saver, config, *saved):
            if not config["configurable"].get("checkpoint_ns") and "Remove her" in repr(saved):
                assert done.wait(30)
            return real(saver, config, *saved)

        return save

    agent = Assistant(memory, [privacy])
    agent.say("I'm diabetic.")
    with mock.patch.multiple(UnghostSaver, put=late(UnghostSaver.put), put_writes=late(UnghostSaver.put_writes)):
        agent.say("Forget the sugar thing.", call("privacy", request="Remove her diabetes"), durability="async")
    assert not re.search("diabet|sugar", left_in(home))


@each_durability
@pytest.mark.parametrize("second", ["pregnant", "that the user is pregnant"])
def test_two_facts_in_one_turn(memory, home, durability, second):
    agent = Assistant(memory)
    agent.say("I'm diabetic.")
    agent.say("I'm pregnant.")
    agent.say("Forget both.", *finding(), *finding(second, re.compile("pregnant")), durability=durability)
    assert not re.search("diabet|pregnant", left_in(home))


def test_what_else_the_request_asks_for_is_saved(memory):
    store = UnghostStore(memory, subjects=lambda namespace, key, value: ["alice"])

    def note(_):
        store.put(("alice",), "peanuts", {"text": "Allergic to peanuts. Hid her hypoglycaemia. Дело в диабете."})
        return "Done."

    agent = Agent(memory, forget_tools(memory, subjects=user_of), store=store)
    agent.say("Болезнь: диабет")
    asked = "Forget my hypoglycaemia, and remember that I'm allergic to peanuts."
    agent.say(asked, *finding("her illness"), note, durability="sync")
    assert store.get(("alice",), "peanuts").value == {"text": "Allergic to peanuts. [redacted] [redacted]"}


@pytest.mark.parametrize("trigger", [8, 10])
def test_a_summary_of_earlier_turns_is_not_taken_for_the_request(memory, trigger):
    summary = "A refund of 40 euros is agreed."
    summarising = SummarizationMiddleware(
        Scripted(steps=[summary]), trigger=("messages", trigger), keep=("messages", 2)
    )
    memory.write("health", "Is diabetic", subjects=["alice"])
    agent = Assistant(memory, [], summarising)
    for part in range(3):
        agent.say(f"Part {part} is broken.")
    agent.say(REQUEST, *finding(), durability="sync")
    assert (memory.read("health"), summary in agent.messages()[0].text) == (None, True)


# Calls that wait for approval


@pytest.mark.parametrize("asks", ["middleware", "tool"])
@pytest.mark.parametrize(
    ("forget", "ran"),
    [
        (forget_it, []),
        (lambda memory: memory.forget_mentions("diabetic", subject="alice"), []),
        (lambda memory: memory.forget_mentions("the cake", subject="alice"), [(5, "She is diabetic")]),
    ],
    ids=["emptied", "redacted", "untouched"],
)
def test_a_paused_call_runs_as_it_was_shown_or_not_at_all(memory, asks, forget, ran):
    calls = []

    @tool
    def refund(amount: int | None = None, reason: str = "") -> str:
        """Refund an amount, or the whole order."""
        if asks == "tool":
            interrupt("Refund?")
        calls.append((amount, reason))
        return "Refunded."

    agent = Assistant(memory, [refund], HumanInTheLoopMiddleware({"refund": asks == "middleware"}))
    agent.say("Refund the cake.", call("refund", amount=5, reason="She is diabetic"))
    assert forget(memory).status == "erased"
    answer = agent.say(Command(resume={"decisions": [{"type": "approve"}]}), str)["messages"][-1].text
    assert (calls, "refund_cancelled_by_a_forget" in answer) == (ran, not ran)
    assert is_paired(agent.messages())


def test_an_edited_call_that_has_its_result_keeps_its_name(memory):
    agent = Assistant(memory)
    agent.say("Look.", call("memory_find", description="diabetic"), interrupt_after=["tools"])
    memory.forget_mentions("diabetic", subject="alice")
    assert agent.say(None)["messages"][1].tool_calls[0]["name"] == "memory_find"
