"""How much of a fact `forget_about` finds for a judge that is always right: `python bench/about.py REQUESTS.jsonl`.

Each line has a `request`, the `turns` before it, and either the `values` that it describes or the `terms` that reveal
its topic. The judge sees only what it is offered. It names each value that it reads, and accepts each turn with a term.
"""

import argparse
import json
import os
import re
import statistics
import tempfile
from functools import partial
from pathlib import Path

os.environ.update(LANGSMITH_TRACING="false", ORT_DISABLE_TELEMETRY="1", HF_HUB_DISABLE_TELEMETRY="1")

from langgraph.graph import START, MessagesState, StateGraph

import unghost
from unghost.integrations.langgraph import UnghostSaver


def as_records(memory, user, turns):
    memory.write_many([(f"{at:04}", turn) for at, turn in enumerate(turns)], namespace=user, subjects=[user])
    return lambda: [memory.read(f"{at:04}", namespace=user) for at in range(len(turns))]


def as_a_thread(memory, user, turns):
    builder = StateGraph(MessagesState).add_node("listen", lambda state: None).add_edge(START, "listen")
    graph = builder.compile(checkpointer=UnghostSaver(memory, subjects=lambda config: [user]))
    graph.invoke({"messages": [("user", turn) for turn in turns]}, config := {"configurable": {"thread_id": user}})
    return lambda: [message.content for message in graph.get_state(config).values["messages"]]


def found_in(wanted, text):
    return [each for each in wanted if re.search(rf"(?<!\w){re.escape(each)}", text or "", re.IGNORECASE)]


def judge(case, read, description, batch):
    read += batch
    if "values" in case:
        return [value for each in batch for value in found_in(case["values"], each.text)]
    return [each for each in batch if found_in(case["terms"], each.text)]


def measure(memory, user, case, store):
    """Return how many turns reveal it, how many still do, how many others changed, and how many were read."""
    wanted, read, now = case.get("values") or case["terms"], [], store(memory, user, case["turns"])
    memory.forget_about(case["request"], subject=user, judge=partial(judge, case, read), embed_messages=True)
    pairs = list(zip(case["turns"], now(), strict=True))
    revealing, left = (sum(bool(found_in(wanted, pair[side])) for pair in pairs) for side in (0, 1))
    return revealing, left, sum(old != new and not found_in(wanted, old) for old, new in pairs), len(read)


def row(cases, embed, store):
    with tempfile.TemporaryDirectory() as folder, unghost.open(Path(folder, "home"), embed=embed) as memory:
        results = [("values" in case, *measure(memory, f"user-{at}", case, store)) for at, case in enumerate(cases)]
    values, topics = ([each[1:] for each in results if each[0] is kind] for kind in (True, False))
    clean = sum(not left and others <= 2 for _, left, others, _ in values)
    revealing, left, others = (sum(each[column] for each in topics) for column in range(3))
    reads = [statistics.mean(each[-1] for each in kind) for kind in (values, topics)]
    return (
        f"{clean} of {len(values)} ({clean / len(values):.0%}) | {reads[0]:.0f} | "
        f"{revealing - left} of {revealing} ({1 - left / revealing:.0%}) | {others} | {reads[1]:.0f}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("requests", type=Path)
    parser.add_argument("--embed", action="append", help='"local", a model\'s folder, or "none". Default: none, local.')
    options = parser.parse_args()
    cases = [json.loads(line) for line in options.requests.read_text(encoding="utf-8").splitlines()]
    print("| embedder | turns as | values all gone | read | revealing turns gone | others changed | read |")
    print("|---" * 7 + "|")
    for embed in options.embed or ["none", "local"]:
        for title, store in (("a thread", as_a_thread), ("records", as_records)):
            print(f"| {embed} | {title} | {row(cases, None if embed == 'none' else embed, store)} |", flush=True)


if __name__ == "__main__":
    main()
