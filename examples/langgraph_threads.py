"""Threads on UnghostSaver: resume one after a restart, then forget a person, also from an earlier backup.

It needs the extra `langgraph`, and works in a temporary folder. A rule stands in for the model.
"""

import operator
import os
import shutil
import tempfile
from pathlib import Path
from typing import Annotated, TypedDict

from langgraph.graph import START, StateGraph
from langgraph.types import Command, interrupt

import unghost
from unghost.integrations.langgraph import UnghostSaver

os.environ.update(LANGSMITH_TRACING="false", LANGSMITH_TRACING_V2="false", LANGCHAIN_TRACING_V2="false")


class Order(TypedDict):
    messages: Annotated[list[str], operator.add]


def ship(state: Order):
    return {"messages": [f"Sending it to {interrupt('Which address?')}."]}


def build(memory):
    saver = UnghostSaver(memory, subjects=lambda config: [config["configurable"]["user_id"]])
    return StateGraph(Order).add_node(ship).add_edge(START, "ship").compile(checkpointer=saver)


def thread(name, **fields):
    return {"configurable": {"thread_id": name, **fields}}


def checkpoints(graph):
    return {name: len(list(graph.get_state_history(thread(name)))) for name in ("order-1", "order-2")}


with tempfile.TemporaryDirectory() as folder:
    home, backup = Path(folder) / "memory", Path(folder) / "backup"

    with unghost.open(home) as memory:
        graph = build(memory)
        graph.invoke({"messages": ["One teapot."]}, thread("order-1", user_id="alice"))
        graph.invoke({"messages": ["Two cups."]}, thread("order-2", user_id="bob"))

    with unghost.open(home) as memory:
        graph = build(memory)
        # This config names nobody. The thread knows whose it is.
        print("After a restart:", graph.invoke(Command(resume="12 Alder Lane"), thread("order-1"))["messages"])
    shutil.copytree(home / "data", backup)

    with unghost.open(home) as memory:
        graph = build(memory)
        print("Checkpoints:", checkpoints(graph))
        receipt = memory.forget_subject("alice")
        print(f"Forgetting alice: {receipt.status}. Checkpoints:", checkpoints(graph))
        assert receipt.status == "erased"

    shutil.rmtree(home / "data")
    shutil.copytree(backup, home / "data")
    with unghost.open(home) as memory:
        left = checkpoints(build(memory))
        print("With the backup from before the forget:", left)
        assert left == {"order-1": 0, "order-2": 2}
