"""A LangGraph support agent whose customer says "forget that I'm diabetic".

    python examples/support_agent.py                   a script stands in for the model
    python examples/support_agent.py PROVIDER:MODEL    a real one, which is sent this invented conversation

It needs the extra `langgraph`. A real model also needs `langchain`, its provider's package and its API key.
"""

import json
import os
import re
import sys
import tempfile
import uuid
from pathlib import Path

from langchain_core.messages import AIMessage, SystemMessage
from langchain_core.runnables import RunnableConfig, RunnableLambda
from langchain_core.tools import tool
from langgraph.config import get_store
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition
from langgraph.types import Command

import unghost
from unghost.integrations.langgraph import UnghostSaver, UnghostStore, forget_tools

os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false", LANGCHAIN_TRACING_V2="false")

PROMPT = SystemMessage(
    "You support a grocer's customers. Note what they tell you of themselves, and forget on request."
)
REVEALS = re.compile("diabet|insulin|blood sugar", re.IGNORECASE)


def user_of(config):
    return config["configurable"]["user_id"]


@tool
def remember(note: str, config: RunnableConfig) -> str:
    """Keep a note about the customer."""
    get_store().put(("users", user_of(config)), uuid.uuid4().hex, {"text": note})
    return "Saved."


def build(memory, model_name):
    tools = [remember, *forget_tools(memory, subjects=lambda config: [user_of(config)], needs_approval=True)]
    if model_name:
        from langchain.chat_models import init_chat_model

        model = init_chat_model(model_name).bind_tools(tools)
    else:
        model = RunnableLambda(script)

    builder = StateGraph(MessagesState)
    builder.add_node("model", lambda state: {"messages": [model.invoke([PROMPT, *state["messages"]])]})
    builder.add_node("tools", ToolNode(tools))
    builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
    return builder.compile(
        checkpointer=UnghostSaver(memory, subjects=lambda config: [user_of(config)]),
        store=UnghostStore(memory, subjects=lambda namespace, key, value: [namespace[1]]),
    )


def script(messages):
    """Do what a model would. Like one, it sees only the conversation."""

    def call(name, **arguments):
        return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": uuid.uuid4().hex}])

    last = messages[-1]
    if last.name == "memory_find":
        found = json.loads(last.text)["candidates"]
        return call("memory_forget_found", ids=[each["id"] for each in found if REVEALS.search(each["text"])])
    if last.name == "remember":
        return AIMessage("I'll suggest food that is kind to your blood sugar.")
    if last.type == "tool":
        return AIMessage(json.loads(last.text)["summary"])
    if "everything" in last.text:
        return call("memory_forget_everything")
    if "Forget" in last.text:
        return call("memory_find", description="that the customer is diabetic")
    if "refund" in last.text:
        return AIMessage("Sorry about that. A refund of 40 euros is agreed.")
    return call("remember", note="Takes insulin")


def say(graph, text):
    config = {"configurable": {"thread_id": "chat-1", "user_id": "alice"}}
    print(f"Alice: {text}")
    state = graph.invoke({"messages": [("user", text)]}, config)
    for asked in state.get("__interrupt__", ()):
        print(f"  [{asked.value['question']}] Alice presses Yes.")
        state = graph.invoke(Command(resume=True), config)
    print(f"Agent: {state['messages'][-1].text}")


def show_what_is_stored(memory):
    print("\nStored about Alice:")
    items = memory.export(subject="alice", readable=True)
    for item in items:
        for message in item.get("messages", [{"role": "note", "text": item.get("value")}]):
            print(f"  {message['role']:9} {str(message['text'])[:90]}")
    print(f"Does it reveal her condition? {'Yes' if REVEALS.search(json.dumps(items)) else 'No'}.\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, unghost.open(Path(folder, "memory")) as memory:
        graph = build(memory, sys.argv[1] if len(sys.argv) > 1 else None)
        say(graph, "I'm diabetic, by the way.")
        say(graph, "My order 7 came broken. Can I have a refund?")
        show_what_is_stored(memory)
        say(graph, "Forget that I'm diabetic.")
        show_what_is_stored(memory)
        say(graph, "Now forget everything about me.")
        show_what_is_stored(memory)
        print("Receipts:", *(receipt.status for receipt in memory.receipts()))
