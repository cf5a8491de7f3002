"""Move a LangGraph store and its threads into unghost, erase the old files' contents, and then forget one person.

Run it in an empty folder, with the extras `langgraph` and `langgraph-sqlite`.
"""

import os
import subprocess
import sys
from pathlib import Path

os.environ["LANGSMITH_TRACING"] = "false"

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.sqlite import SqliteStore

import unghost
from unghost.integrations.langgraph import UnghostSaver, UnghostStore

HOMES = {"alice": "12 Alder Lane, Denver", "bob": "7 Birch Road, Oslo"}

builder = StateGraph(MessagesState).add_node("agent", lambda state: {"messages": [("assistant", "Noted.")]})
builder.add_edge(START, "agent")


def config(user):
    return {"configurable": {"thread_id": f"chat-{user}", "user_id": user}}


def command(*arguments):
    subprocess.run([sys.executable, "-m", "unghost", *arguments, "--home", "memory"], check=True)


with SqliteStore.from_conn_string("store.db") as old_store, SqliteSaver.from_conn_string("threads.db") as old_saver:
    old_store.setup()
    for user, home in HOMES.items():
        old_store.put(("users", user), "home", {"text": home})
        builder.compile(checkpointer=old_saver).invoke({"messages": [("user", f"I live at {home}")]}, config(user))

# An item's namespace says whose it is, and a thread's metadata does.
for source in (
    ["--backend", "langgraph+sqlite://store.db", "--id-from", "namespace=users/{id}"],
    ["--backend", "checkpoints+sqlite://threads.db?subject=user_id"],
):
    command("import", *source)
    command("purge-source", *source, "--no-backups", "--yes")
assert b"Alder Lane" not in Path("store.db").read_bytes() + Path("threads.db").read_bytes()

with unghost.open("memory") as memory:
    store = UnghostStore(memory, subjects=lambda namespace, key, value: [namespace[1]])
    saver = UnghostSaver(memory, subjects=lambda config: [config["configurable"]["user_id"]])
    graph = builder.compile(checkpointer=saver, store=store)
    state = graph.invoke({"messages": [("user", "Where do I live?")]}, config("alice"))
    print([message.content for message in state["messages"]])

    print(memory.forget_subject("alice").summary)
    assert store.get(("users", "alice"), "home") is None
    assert graph.get_state(config("alice")).values == {}
    assert store.get(("users", "bob"), "home").value == {"text": HOMES["bob"]}
    assert len(graph.get_state(config("bob")).values["messages"]) == 2
