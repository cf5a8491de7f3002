"""A long conversation in UnghostSaver and in LangGraph's SqliteSaver. They take turns, so a slow moment hits both."""

import argparse
import os
import random
import sqlite3
import statistics
import tempfile
from contextlib import closing
from pathlib import Path

os.environ.update(LANGSMITH_TRACING="false")

from langgraph.checkpoint.sqlite import SqliteSaver
from langgraph.graph import START, MessagesState, StateGraph
from measuring import timed

import unghost
from unghost.integrations.langgraph import UnghostSaver

WORDS = "the a order refund parcel Tuesday please thanks address delivery card morning".split()  # noqa: SIM905
CONFIG = {"configurable": {"thread_id": "chat"}}
LAST = 20  # Turns, whose median counts.


def chat(saver):
    builder = StateGraph(MessagesState).add_node(
        "reply", lambda state: {"messages": [("ai", said(len(state["messages"])))]}
    )
    return builder.add_edge(START, "reply").compile(checkpointer=saver)


def said(seed):
    return " ".join(random.Random(seed).choices(WORDS, k=30))


def size(folder):
    """Count a folder's bytes, with SQLite's log emptied."""
    for database in folder.rglob("*.db"):
        with closing(sqlite3.connect(database)) as connection:
            connection.execute("PRAGMA wal_checkpoint(TRUNCATE)")
    return sum(path.stat().st_size for path in folder.rglob("*") if path.is_file())


def compare(folder, turns):
    ours, theirs = folder / "unghost", folder / "sqlite"
    theirs.mkdir()
    with unghost.open(ours) as memory, SqliteSaver.from_conn_string(str(theirs / "threads.db")) as peer:
        graphs, times = (chat(UnghostSaver(memory, subjects=lambda config: ["alice"])), chat(peer)), ([], [])
        for turn in range(1, turns + 1):
            for graph, taken in zip(graphs, times, strict=True):
                taken.append(timed(graph.invoke, {"messages": [("user", said(-turn))]}, CONFIG)[0])
            if turn in (LAST, turns // 4, turns // 2, turns):
                show(f"{turn}", size(ours), size(theirs), times)
        for turn in range(LAST):
            memory.forget("anything")  # The saver then reads every message again.
            for graph, taken in zip(graphs, times, strict=True):
                taken.append(timed(graph.invoke, {"messages": [("user", said(turn))]}, CONFIG)[0])
        show(f"{turns + LAST}, each after a forget", size(ours), size(theirs), times)


def show(title, ours, theirs, times):
    here, there = (statistics.median(each[-LAST:]) * 1000 for each in times)
    sizes = f"{ours / 1e6:.1f} MB | {theirs / 1e6:.1f} MB | {ours / theirs:.2f}"
    print(f"| {title} | {sizes} | {here:.1f} ms | {there:.1f} ms | {here / there:.2f} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--turns", type=int, default=400)
    parser.add_argument("--dir", help="where to work; use a disk, since a sync on tmpfs is free")
    options = parser.parse_args()
    print("| turns | size | SqliteSaver | ratio | a turn | SqliteSaver | ratio |\n" + "|---" * 7 + "|")
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="bench-") as folder:
        compare(Path(folder), options.turns)


if __name__ == "__main__":
    main()
