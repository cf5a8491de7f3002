"""A LangGraph agent with long-term memories and threads, and one forget that reaches both.

It needs the extra `langgraph`. A rule stands in for the model.
"""

import operator
import os
import tempfile
import uuid
from pathlib import Path
from typing import Annotated, TypedDict

from langchain_core.runnables import RunnableConfig
from langgraph.graph import START, StateGraph
from langgraph.store.base import BaseStore

import unghost
from unghost.integrations.langgraph import UnghostSaver, UnghostStore

os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false", LANGCHAIN_TRACING_V2="false")


class Chat(TypedDict):
    messages: Annotated[list[str], operator.add]


def reply(state: Chat, config: RunnableConfig, store: BaseStore):
    namespace, said = ("users", config["configurable"]["user_id"]), state["messages"][-1]
    if not said.endswith("?"):
        store.put(namespace, uuid.uuid4().hex, {"text": said})
        return {"messages": ["Noted."]}
    found = store.search(namespace, query=said, limit=1)
    return {"messages": [f"You told me: {found[0].value['text']}" if found else "I don't know."]}


def build(memory):
    store = UnghostStore(memory, subjects=lambda namespace, key, value: [namespace[1]])
    saver = UnghostSaver(memory, subjects=lambda config: [config["configurable"]["user_id"]])
    return StateGraph(Chat).add_node(reply).add_edge(START, "reply").compile(store=store, checkpointer=saver)


def say(agent, user, thread, text):
    config = {"configurable": {"user_id": user, "thread_id": thread}}
    answer = agent.invoke({"messages": [text]}, config)["messages"][-1]
    print(f"  {user} in {thread}: {text} -> {answer}")
    return answer


def history(agent, thread):
    return list(agent.get_state_history({"configurable": {"thread_id": thread}}))


with tempfile.TemporaryDirectory() as folder, unghost.open(Path(folder) / "memory") as memory:
    agent = build(memory)
    print("A fact goes into the store, and into every thread that mentions it:")
    say(agent, "alice", "thread-1", "I live on Alder Lane.")
    say(agent, "bob", "thread-2", "I live by the harbour.")
    assert "Alder Lane" in say(agent, "alice", "thread-3", "Where do I live?")
    assert history(agent, "thread-1")
    assert history(agent, "thread-3")

    receipt = memory.forget_subject("alice")
    print(f"Forgetting alice: {receipt.status}, {receipt.count} records.")
    assert receipt.status == "erased"
    assert history(agent, "thread-1") == history(agent, "thread-3") == []
    assert agent.store.list_namespaces() == [("users", "bob")]

    assert say(agent, "alice", "thread-4", "Where do I live?") == "I don't know."
    assert "harbour" in say(agent, "bob", "thread-2", "Where do I live?")
