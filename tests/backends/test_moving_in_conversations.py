"""Moving threads and sessions in, with the frameworks' own clients on both sides."""

import asyncio
import operator
import shlex
import sys
from contextlib import closing, contextmanager
from dataclasses import dataclass
from typing import Annotated, TypedDict

import pytest

import unghost

from support.estate import GREETING, chat, postgres_saver, session, sql, sqlite_saver
from support.stores import langgraph_postgres

pytest.importorskip("langgraph")

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.serde.jsonplus import JsonPlusSerializer
from langgraph.graph import START, StateGraph, add_messages
from langgraph.types import Command, Send, interrupt

from unghost.integrations.langgraph import UnghostSaver

HOME = "12 Alder Lane, Denver"


@pytest.fixture
def memory(home):
    with unghost.open(home) as opened:
        yield opened


@pytest.fixture
def old(tmp_path):
    """A SqliteSaver, with its file in `path` and its URL in `url`."""
    with sqlite_saver(path := tmp_path / "threads.db") as saver:
        saver.path, saver.url = path, f"checkpoints+sqlite://{path}?subject=user_id"
        yield saver


def move_in(memory, url, **options):
    with closing(unghost.connect(url)) as backend:
        return memory.import_backend(backend, **options)


def saver_on(memory, namespace=()):
    return UnghostSaver(memory, namespace=namespace, subjects=lambda config: [config["configurable"]["user_id"]])


def said(saver, thread):
    return [text for text in chat(saver, thread, None) if text != GREETING]


def advised(ran):
    [line] = [line for line in ran.err.splitlines() if line.startswith("  unghost ")]
    return shlex.split(line)[1:]


def cautions(receipt):
    return [each.code for each in receipt.cautions]


# A graph with most of what a thread can hold


class State(TypedDict, total=False):
    messages: Annotated[list, add_messages]
    log: Annotated[list, DeltaChannel(lambda had, new: had + [x for part in new for x in part], snapshot_frequency=3)]
    parts: Annotated[list, operator.add]
    document: dict
    note: str | None


def rich_graph(saver):
    def ask(state):
        return {"messages": [("assistant", f"You said {interrupt({'ask': 'Sure?'})}")]}

    def answer(state):
        document = {"text": "long " * 500, "raw": b"\xff", "tags": {1: {"a"}}, "ratio": 0.5}
        return {"messages": [("assistant", GREETING)], "log": ["answered"], "document": document, "note": None}

    class Inner(TypedDict):
        messages: Annotated[list, add_messages]

    inner = StateGraph(Inner).add_node(ask).add_edge(START, "ask").compile()
    builder = StateGraph(State).add_node(answer).add_node("inner", inner).add_node("part", lambda n: {"parts": [n]})
    builder.add_conditional_edges("answer", lambda state: [Send("part", 1), Send("part", 2), "inner"])
    return builder.add_edge(START, "answer").compile(checkpointer=saver)


def config_of(user):
    return {"configurable": {"thread_id": f"{user}/é", "user_id": user}}


def everything(saver, user):
    config = {"configurable": {"thread_id": f"{user}/é"}}
    return list(saver.list(config)), list(rich_graph(saver).get_state_history(config))


@contextmanager
def source(kind, folder):
    if kind == "sqlite":
        with sqlite_saver(folder / "threads.db") as saver:
            yield saver, f"checkpoints+sqlite://{folder / 'threads.db'}?subject=user_id"
    else:
        with langgraph_postgres.cluster(folder) as made, postgres_saver(made.primary.dsn) as saver:
            yield saver, f"checkpoints+{made.primary.dsn}?subject=user_id"


@pytest.mark.parametrize("kind", ["sqlite", "postgres"])
def test_a_thread_goes_on_where_it_stopped(kind, memory, tmp_path, cli):
    alice, new = config_of("alice"), saver_on(memory)
    with source(kind, tmp_path) as (saver, url):
        graph = rich_graph(saver)
        graph.invoke({"messages": [("user", "Hello")]}, config_of("bob"))
        graph.invoke({"messages": [("user", HOME)], "log": ["first"]}, alice)
        ran = cli("import", "--backend", url)
        assert ran.out == "Imported 2 threads.\n"
        assert ("$SOURCE_URL" in advised(ran)) == (kind == "postgres")  # A server's URL may hold a password.
        graph.invoke(Command(resume="yes"), alice)
        graph.invoke({"messages": [("user", "yes")], "log": ["second"]}, alice)
        result = move_in(memory, url)
        assert (result.imported, result.present, result.unfit) == (1, 1, {})
        assert everything(new, "alice") == everything(saver, "alice")
        assert rich_graph(new).get_state(alice, subgraphs=True) == graph.get_state(alice, subgraphs=True)
        assert sum(HOME in str(record.value) for record in memory.records()) == 1

        state = rich_graph(new).invoke(Command(resume="no"), alice)
        assert [each.content for each in state["messages"]][-4:] == ["You said yes", "yes", GREETING, "You said no"]
        assert (state["log"], state["parts"]) == (["first", "answered", "second", "answered"], [1, 2, 1, 2])
        assert move_in(memory, url).present == 2
        assert cli("purge-source", "--backend", url, "--dry-run", "--json").json["kept"] == 0

        receipt = memory.forget_subject("alice")
        assert (receipt.status, cautions(receipt)) == ("erased", [])
        assert {record.subjects for record in memory.records()} == {("bob",)}
        assert everything(new, "bob") == everything(saver, "bob")
        assert move_in(memory, url).skipped == 1
        assert everything(new, "alice") == ([], [])
        if kind == "postgres":  # Before version 4, a checkpoint's sends were only among its parent's writes.
            saver.conn.execute("UPDATE checkpoints SET checkpoint = jsonb_set(checkpoint, '{v}', '3')")
            move_in(memory, url, namespace="v3")
            assert saver_on(memory, "v3").get_tuple(config_of("bob"))[1] == saver.get_tuple(config_of("bob"))[1]


def test_purge_source_takes_only_whole_copies(old, memory, cli):
    for name in ("same", "later-at-home", "later-in-source", "both", "redacted", "pruned", "deleted"):
        chat(old, name, name, f"The secret of the thread {name}")
    ran, new = cli("import", "--backend", old.url), saver_on(memory)
    assert (ran.code, ran.out) == (0, "Imported 7 threads.\n")
    for saver, name in ((new, "later-at-home"), (old, "later-in-source"), (new, "both"), (old, "both")):
        chat(saver, name, name, f"Said to {type(saver).__name__}")
    memory.forget_mentions(["The secret of the thread redacted"], subject="redacted")
    new.prune(["pruned"])
    new.delete_thread("deleted")

    purged = cli(*advised(ran), "--yes", "--json")
    assert (purged.code, purged.json["status"], purged.json["count"]) == (1, "erased", 3)
    left = sql(old.path, "SELECT DISTINCT thread_id FROM checkpoints ORDER BY 1")
    assert left == [("both",), ("later-in-source",), ("pruned",), ("redacted",)]

    again = cli("import", "--backend", old.url)
    assert (again.code, again.out, "Left out 3 threads" in again.err) == (1, "Imported 1 thread.\n", True)
    assert said(new, "both")[1:] == ["Said to UnghostSaver"]
    assert said(new, "later-in-source")[1:] == ["Said to SqliteSaver"]
    assert "secret" not in said(new, "redacted")[0]


def test_a_thread_without_an_owner_is_unattributed_until_an_import_names_one(old, memory, cli):
    chat(old, "t1", "alice", HOME)
    chat(old, "t2", "bob", "7 Birch Road, Oslo")
    url = old.url.partition("?")[0]
    assert "2 threads of this store without a subject" in cli("import", "--backend", url).err
    assert "unattributed" in cautions(memory.forget_subject("bob"))
    result = move_in(memory, url, id_from="field=user_id")
    assert (result.imported, result.skipped, result.unattributed) == (1, 1, 1)  # Bob's copy is still nobody's.
    assert memory.forget_subject("alice").status == "erased"
    assert {record.namespace[-1] for record in memory.records()} == {"t2"}


def test_a_namespace_for_each_user_takes_only_threads_with_one_owner(old, memory):
    chat(old, "hers", "a/b", HOME)
    chat(old, "nobodys", None, "Hello")
    chat(old, "shared", "carol", "Hello")
    chat(old, "shared", 7, "Hello")
    result = move_in(memory, old.url, namespace="users/{id}")
    assert (result.imported, sorted(result.unfit.values())) == (1, [1, 1])
    assert said(saver_on(memory, ("users", "a/b")), "hers") == [HOME]
    assert {record.namespace for record in memory.records()} == {("users", "a/b", "langgraph", "hers")}
    with pytest.raises(unghost.InvalidInput, match="selects nothing"):
        move_in(memory, old.url, namespace="users/carol")
    assert move_in(memory, old.url, namespace="all").unattributed == 1
    assert memory.get("thread", namespace="all/langgraph/shared").subjects == ("carol", "7")


@dataclass
class Parcel:
    to: str


def test_no_class_is_called_and_what_cannot_be_read_is_counted(old, memory, monkeypatch):
    graph = StateGraph(State).add_node("n", lambda state: {}).add_edge(START, "n").compile(checkpointer=old)
    old.serde = JsonPlusSerializer(pickle_fallback=True)
    for name, value in (("object", Parcel(HOME)), ("pickled", 2**70), ("encrypted", 1), ("damaged", 1)):
        graph.invoke({"document": {"value": value}}, {"configurable": {"thread_id": name, "user_id": "alice"}})
    sql(
        old.path,
        "UPDATE writes SET type = 'msgpack+aes' WHERE thread_id = 'encrypted'",
        "UPDATE checkpoints SET checkpoint = x'c1' WHERE thread_id = 'damaged'",
    )
    made = []
    monkeypatch.setattr(sys.modules[__name__], "Parcel", lambda **fields: made.append(fields))
    result = move_in(memory, old.url)
    assert (result.imported, made) == (1, [])
    assert {"pickled or encrypted" in reason: count for reason, count in result.unfit.items()} == {True: 2, False: 1}
    assert {record.namespace[-1] for record in memory.records()} == {"object"}


def test_a_failure_imports_nothing_and_an_open_case_is_skipped(old, memory, cli):
    for user in ("alice", "bob"):
        chat(old, user, user, f"{HOME}, says {user}")
    with pytest.raises(ZeroDivisionError):
        move_in(memory, old.url, subjects=lambda namespace, key, value: [] if key == "alice" else 1 / 0)
    assert memory.records() == []
    sql(old.path, f"VACUUM INTO '{old.path}.copy'")
    assert cli("forget", "--subject", "alice", "--backend", old.url, "--yes").code == 1
    result = move_in(memory, old.url.replace("?", ".copy?"))
    assert (result.imported, result.guarded) == (1, 1)


# Sessions


def items_of(memory, name, *texts, namespace=()):
    opened = pytest.importorskip("unghost.integrations.openai").UnghostSession(
        name, memory, namespace=namespace, subjects=[]
    )
    asyncio.run(opened.add_items([{"role": "user", "content": text} for text in texts]))
    return [item["content"] for item in asyncio.run(opened.get_items(99))]


def test_sessions_go_on_in_their_users_namespace(memory, tmp_path, cli):
    path = tmp_path / "sessions.db"
    for name in ("alice", "bob", "carol", "dan"):
        session(path, name, *(f"Turn {number} of {name}" for number in range(6)))
    command = ["import", "--backend", f"openai-sessions+sqlite://{path}", "--id-from", "key={id}", "--ns", "users/{id}"]
    ran = cli(*command)
    assert (ran.code, ran.out) == (0, "Imported 4 sessions.\n")
    assert items_of(memory, "alice", "Next", namespace="users/alice") == [*session(path, "alice"), "Next"]
    session(path, "bob", "Later in the source")
    session(path, "carol", "Later in the source")
    items_of(memory, "carol", "Later at home", namespace="users/carol")
    assert cli(*advised(ran), "--dry-run", "--json").json == {"dry_run": True, "count": 2, "kept": 2}

    again = cli(*command, "--json").json
    assert (again["imported"], again["present"], again["diverged"]) == (1, 2, 1)
    assert items_of(memory, "bob", namespace="users/bob") == session(path, "bob")
    assert items_of(memory, "carol", namespace="users/carol")[-2:] == [GREETING, "Later at home"]
    assert cli(*advised(ran), "--yes", "--json").json["status"] == "erased"
    assert sql(path, "SELECT DISTINCT session_id FROM agent_messages") == [("carol",)]

    receipt = memory.forget_subject("alice")
    assert (receipt.status, cautions(receipt)) == ("erased", [])
    assert {record.namespace[1] for record in memory.records()} == {"bob", "carol", "dan"}


def test_a_session_with_a_damaged_item_is_left_out_and_one_without_a_user_is_unattributed(memory, tmp_path):
    path = tmp_path / "sessions.db"
    session(path, "whole", HOME)
    session(path, "damaged", HOME)
    sql(path, "UPDATE agent_messages SET message_data = '{' WHERE id = 4")
    result = move_in(memory, f"openai-sessions+sqlite://{path}")
    assert (result.imported, result.unattributed, list(result.unfit.values())) == (1, 1, [1])
    assert items_of(memory, "whole") == [HOME, GREETING]
    assert "unattributed" in cautions(memory.forget_subject("alice"))


@pytest.mark.parametrize("options", ["--only users", "--id-from namespace={id}", "--id-from field=user_id"])
def test_what_a_session_lacks_is_refused_before_a_home_is_made(options, tmp_path, cli, home):
    session(tmp_path / "sessions.db", "alice", HOME)
    ran = cli("import", "--backend", f"openai-sessions+sqlite://{tmp_path / 'sessions.db'}", *options.split())
    assert (ran.code, "A session has no" in ran.err, home.exists()) == (2, True, False)
