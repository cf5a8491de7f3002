"""What the checkpointer forgets is gone from earlier copies too, and stays gone."""

import asyncio
import base64
import logging
import operator
import random
import uuid
from contextlib import ExitStack, suppress
from typing import Annotated, TypedDict

import pytest

import unghost

from support import copy_of, everything_in, problems, put_back
from support.reader import recoverable

pytest.importorskip("langgraph")

from langgraph.channels.delta import DeltaChannel
from langgraph.checkpoint.base import empty_checkpoint
from langgraph.graph import START, StateGraph
from langgraph.runtime import RunControl
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command, interrupt

from unghost.integrations.langgraph import GuardedStore, UnghostSaver, UnghostStore

PADDING = "." * 2000  # Enough to make a blob.


class State(TypedDict):
    log: Annotated[list, operator.add]


def config(thread, user=None, **fields):
    return {"configurable": {"thread_id": thread, **({"user_id": user} if user else {}), **fields}}


def chain(state, *nodes, saver=None):
    graph = StateGraph(state).add_sequence([(f"node{number}", node) for number, node in enumerate(nodes)])
    return graph.add_edge(START, "node0").compile(checkpointer=saver)


def echo(state):
    return {"log": [state["log"][0]]}


def ask(state):
    return {"log": [interrupt(state["log"][0])]}


def decoded(value):
    if isinstance(value, dict | list):
        return b" ".join(map(decoded, value.values() if isinstance(value, dict) else value))
    with suppress(ValueError):
        return str(value).encode() + base64.b64decode(str(value), validate=True)
    return str(value).encode()


@pytest.fixture
def left(home):
    """All that the live keys yield from the data, and from the copies of it that are given."""

    def read(*copies):
        found = [recoverable(data, home / "keys", try_every_key=False) for data in (home / "data", *copies)]
        return decoded(found).decode("latin-1")

    return read


@pytest.fixture
def saver(memory):
    """With a bystander's thread, which must be the same after each test."""
    made = UnghostSaver(memory, subjects=lambda config: [config["configurable"]["user_id"]])
    chain(State, echo, saver=made).invoke({"log": ["Oslo" + PADDING]}, config("other", "bystander", run_id="other"))
    before = list(made.list(config("other")))
    yield made
    assert len(before) == 3
    assert list(made.list(config("other"))) == before
    assert problems(memory) == []


def threads(saver):
    return {each.config["configurable"]["thread_id"] for each in saver.list(None)} - {"other"}


def nothing_else_in(memory):
    return {record.namespace for record in memory.records()} == {("langgraph", "other")}


def test_one_forget_takes_every_thread_whole(memory, saver, home, left):
    graph = chain(State, echo, chain(State, echo, ask), saver=saver)
    graph.invoke({"log": ["Denver" + PADDING]}, config("one", "alice"))
    graph.invoke({"log": ["Denver"]}, config(2, "alice"))
    snapshot = graph.get_state(config("one"), subgraphs=True)
    assert "user_id" not in snapshot.config["configurable"]
    graph.update_state(snapshot.tasks[0].state.config, {"log": ["inner edit"]})
    graph.invoke(None, graph.update_state(snapshot.config, {"log": ["outer edit"]}))
    graph.invoke(None, snapshot.parent_config)
    graph.invoke(Command(resume="the answer"), config("one"))
    saver.copy_thread("one", "copy")
    graph.invoke({"log": ["in the copy"]}, config("copy"))
    secrets = ["Denver", "inner edit", "outer edit", "the answer", "in the copy", "alice"]
    backup, listing = copy_of(home / "data"), saver.list(config("one"))
    assert [secret for secret in secrets if secret in left(backup)] == secrets
    assert next(listing)

    assert memory.forget_subject("alice").status == "erased"

    assert nothing_else_in(memory)
    assert (threads(saver), list(listing), graph.get_state(config("one")).values) == (set(), [], {})
    assert [secret for secret in [*secrets, "Oslo"] if secret in left(backup)] == ["Oslo"]


def test_delete_thread_is_a_forget_with_a_receipt(memory, saver, home, left):
    graph = chain(State, chain(State, ask), saver=saver)
    graph.invoke({"log": ["Denver" + PADDING]}, config("a", "alice"))
    graph.invoke({"log": ["Boulder"]}, config("a/b", "alice"))
    backup = copy_of(home / "data")
    saver.delete_thread("a")
    assert [receipt.status for receipt in memory.receipts()] == ["erased"]
    assert ("Denver" in left(backup), "Boulder" in left(backup), threads(saver)) == (False, True, {"a/b"})


@pytest.mark.parametrize("forgotten", ["alice", "bob"])
def test_a_shared_thread_goes_whole_with_either_person(memory, saver, home, left, forgotten):
    graph = chain(State, echo, saver=saver)
    graph.invoke({"log": ["Denver" + PADDING]}, config("shared", "alice"))
    before_bob = copy_of(home / "data")
    graph.invoke({"log": ["Boulder"]}, config("shared", "bob"))
    graph.invoke({"log": ["Aspen"]}, config("shared", "alice"))
    assert memory.forget_subject(forgotten).status == "erased"
    assert nothing_else_in(memory)
    assert "Denver" not in left(before_bob)


def test_whoever_joins_a_thread_is_not_added_to_its_earlier_copy(memory, saver):
    graph = chain(State, echo, saver=saver)
    graph.invoke({"log": ["Denver"]}, config("t", "alice"))
    saver.copy_thread("t", "copy")
    graph.invoke({"log": ["Boulder"]}, config("t", "bob"))
    memory.forget_subject("bob")
    assert threads(saver) == {"copy"}


def test_what_is_left_of_a_thread_after_a_restore_never_loads(memory, saver, home, left):
    graph = chain(State, echo, saver=saver)
    graph.invoke({"log": ["Denver" + PADDING]}, config("t", "alice"))
    before_bob = copy_of(home / "data")
    graph.invoke({"log": ["Boulder"]}, config("t", "bob"))
    put_back(before_bob, home / "data")
    memory.finish_restore()
    graph.invoke({"log": ["Aspen"]}, config("t", "alice"))
    memory.forget_subject("bob")
    assert (threads(saver), saver.get_tuple(config("t"))) == (set(), None)
    assert graph.invoke({"log": ["new"]}, config("t", "alice")) == {"log": ["new", "new"]}
    assert len(list(saver.list(config("t")))) == 3
    assert "Aspen" not in left()


@pytest.mark.parametrize(
    "subjects", [lambda config: [config["configurable"]["usr"]], lambda config: [None], lambda config: None]
)
def test_a_new_thread_of_nobody_by_accident_is_refused(memory, subjects):
    with pytest.raises(unghost.InvalidInput, match="found nobody"):
        chain(State, echo, saver=UnghostSaver(memory, subjects=subjects)).invoke({"log": ["a"]}, config("t", "alice"))
    assert memory.records() == []


@pytest.mark.parametrize("user", [7, uuid.UUID(int=7)])
def test_a_number_or_a_uuid_is_a_subject_as_text(memory, saver, user):
    chain(State, echo, saver=saver).invoke({"log": ["a"]}, config("t", user))
    assert memory.forget_subject(str(user)).status == "erased"
    assert nothing_else_in(memory)


FORGETS = {
    "subject": lambda memory, saver: memory.forget_subject("alice"),
    "thread": lambda memory, saver: saver.delete_thread(7),
}


@pytest.mark.parametrize("durability", ["sync", "async", "exit"])
@pytest.mark.parametrize("resumed", [False, True], ids=["new", "resumed"])
@pytest.mark.parametrize("forget", FORGETS)
def test_a_run_in_flight_writes_nothing_back(memory, saver, left, durability, resumed, forget):
    """The subgraph's first checkpoint has the whole conversation and no parent."""

    def overtaken(state):
        FORGETS[forget](memory, saver)
        return echo(state)

    if resumed:
        chain(State, echo, saver=saver).invoke({"log": ["Denver"]}, config(7, "alice"))
    graph = chain(State, echo, overtaken, chain(State, echo, ask), saver=saver)
    with pytest.raises(unghost.WriteRefused, match="not saved") as refused:
        graph.invoke({"log": ["Denver"]}, config(7, None if resumed else "alice"), durability=durability)
    assert nothing_else_in(memory)
    assert "Denver" not in left()
    assert not any(name in everything_in(refused.value) for name in ("Denver", "alice"))
    assert chain(State, echo, saver=saver).invoke({"log": ["new"]}, config(7, "alice")) == {"log": ["new", "new"]}


@pytest.mark.parametrize("durability", ["sync", "exit"])
@pytest.mark.parametrize("resumed", [False, True], ids=["new", "resumed"])
@pytest.mark.parametrize("forget", FORGETS)
def test_a_run_in_flight_puts_nothing_in_the_store(memory, saver, left, durability, resumed, forget):
    store = UnghostStore(memory, subjects=lambda namespace, key, value: [namespace[1]])

    def remember(state):
        FORGETS[forget](memory, saver)
        store.put(("users", "alice"), "home", {"text": state["log"][0]})

    if resumed:
        chain(State, echo, saver=saver).invoke({"log": ["Denver"]}, config(7, "alice"))
    at = config(7, None if resumed else "alice")
    with pytest.raises(unghost.WriteRefused, match="not saved"):
        chain(State, remember, saver=saver).invoke({"log": ["Denver"]}, at, durability=durability)
    assert nothing_else_in(memory)
    assert "Denver" not in left()


@pytest.mark.parametrize("kind", ["one home", "two homes", "guarded"])
def test_a_subgraphs_async_put_is_refused_only_once_its_thread_is_forgotten(memory, saver, home, kind):
    async def remember(state):
        await store.aput(("users", "alice"), "home", {"text": "Denver"})
        await store.adelete(("users", "alice"), "home")
        memory.forget_subject("carol")
        await store.aput(("users", "alice"), "home", {"text": "Lisbon"})
        memory.forget_subject("alice")
        await store.aput(("users", "alice"), "home", {"text": "Denver"})

    with ExitStack() as stack:
        if kind == "guarded":
            store = stack.enter_context(GuardedStore(InMemoryStore(), home=home.with_name("guard")))
        else:
            store = UnghostStore(memory if kind == "one home" else stack.enter_context(unghost.open(f"{home}2")))
        graph = chain(State, chain(State, remember), saver=saver)
        with pytest.raises(unghost.WriteRefused):
            asyncio.run(graph.ainvoke({"log": ["Denver"]}, config("t", "alice")))
        assert store.get(("users", "alice"), "home").value == {"text": "Lisbon"}


@pytest.mark.parametrize("control", [None, RunControl()], ids=["own control", "shared control"])
def test_an_overtaken_run_does_not_write_into_the_fresh_one(memory, saver, left, control):
    async def both():
        paused, resume = asyncio.Event(), asyncio.Event()

        async def slow(state):
            paused.set()
            await resume.wait()
            return await chain(State, echo).ainvoke(state)

        def run(node, text):
            graph = chain(State, node, saver=saver)
            return graph.ainvoke({"log": [text]}, config("t", "alice"), durability="sync", control=control)

        old = asyncio.create_task(run(slow, "Denver"))
        await paused.wait()
        memory.forget_subject("alice")
        await run(echo, "new")
        resume.set()
        with pytest.raises(unghost.WriteRefused):
            await old

    asyncio.run(both())
    assert saver.get(config("t"))["channel_values"]["log"] == ["new", "new"]
    assert "Denver" not in left()


def test_a_paused_stream_does_not_write_into_the_fresh_run(memory, saver, left):
    graph = chain(State, echo, chain(State, echo), saver=saver)
    old = graph.stream({"log": ["Denver"]}, config("t", "alice"), stream_mode="tasks", durability="sync")
    assert next(task for task in old if task["name"] == "node1")
    memory.forget_subject("alice")
    graph.invoke({"log": ["new"]}, config("t", "alice"))
    with pytest.raises(unghost.WriteRefused):
        list(old)
    assert "Denver" not in left()


def test_other_forgets_do_not_stop_a_run(memory, saver):
    def tidy(state):
        memory.forget_subject("bob")
        saver.delete_thread("elsewhere")
        saver.prune(["t"])
        return echo(state)

    graph = chain(State, echo, tidy, echo, saver=saver)
    graph.invoke({"log": ["a"]}, config("t", "alice"))
    assert graph.get_state(config("t")).values == {"log": ["a"] * 4}


def test_late_calls_outside_a_run_store_nothing(memory, saver):
    at = saver.put(config("t", "alice"), empty_checkpoint(), {}, {})
    early = empty_checkpoint()
    saver.put_writes(config("u", "alice", checkpoint_id=early["id"]), [("log", "Denver")], "task")
    memory.forget_subject("alice")
    saver.put_writes(at, [("log", "Denver")], "task")
    with pytest.raises(unghost.WriteRefused):
        saver.put(at, empty_checkpoint(), {}, {})
    with pytest.raises(unghost.WriteRefused):
        saver.put(config("u", "alice"), early, {}, {})
    assert nothing_else_in(memory)


def test_a_blocked_subject_starts_no_thread(memory, saver):
    memory.forget_subject("alice", block=True)
    with pytest.raises(unghost.WriteRefused, match="blocked"):
        chain(State, echo, saver=saver).invoke({"log": ["Denver"]}, config("t", "alice"))
    assert nothing_else_in(memory)


def extend(state, batches):
    return [*state, *(item for batch in batches for item in batch)]


class Notes(TypedDict):
    notes: Annotated[list, DeltaChannel(extend, snapshot_frequency=5)]
    draft: str
    fixed: str


def turn(graph, number, **fields):
    given = {"notes": [f"note-{number}" + PADDING * (number % 2)], "draft": f"draft-{number}-{PADDING}"}
    return graph.invoke(given | fields, config("t", "alice", run_id=f"run-{number}"))


def orphans(memory):
    records = memory.records("langgraph/t")
    used = str([record.value for record in records if not record.key.startswith("blob/")])
    return [record.key for record in records if record.key.startswith("blob/") and record.key not in used]


def test_prune_forgets_old_values_and_keeps_what_the_latest_needs(memory, saver, home, left):
    graph = chain(Notes, lambda state: {"notes": ["ok"]}, saver=saver)
    turn(graph, 0, fixed="unchanged" + PADDING)
    for number in range(1, 8):
        state = turn(graph, number)
        backup = copy_of(home / "data")
        saver.prune(["t"])
        assert [each.values for each in graph.get_state_history(config("t"))] == [state]
        assert len(state["notes"]) == 2 * (number + 1)
        assert f"draft-{number - 1}" not in left(backup)
        assert orphans(memory) == []
    assert graph.get_state(graph.update_state(config("t"), None, as_node="__copy__")).values == state
    saver.copy_thread("t", "copy")
    assert graph.get_state(config("copy")).values == state
    assert {receipt.status for receipt in memory.receipts()} == {"erased"}
    memory.forget_subject("alice")
    assert nothing_else_in(memory)


def test_deleting_the_last_run_takes_its_input_and_goes_back(memory, saver, home, left):
    graph = chain(Notes, lambda state: {"notes": ["ok"]}, saver=saver)
    first = turn(graph, 0)
    turn(graph, 1)
    backup = copy_of(home / "data")
    assert "note-1" in left(backup)
    saver.delete_for_runs(["run-1"])
    assert graph.get_state(config("t")).values == first
    assert ("note-1" in left(backup), "draft-1" in left(backup), orphans(memory)) == (False, False, [])
    assert turn(graph, 2)["notes"] == ["note-0", "ok", "note-2", "ok"]
    saver.delete_for_runs(["run-0", "run-2"])
    assert nothing_else_in(memory)


def test_deleting_a_run_takes_its_resume_value(saver, home, left):
    graph = chain(State, ask, saver=saver)
    graph.invoke({"log": ["where?"]}, config("t", "alice", run_id="first"))
    graph.invoke(Command(resume="Denver"), config("t", "alice", run_id="second"))
    backup = copy_of(home / "data")
    saver.delete_for_runs(["second"])
    assert "Denver" not in left(backup)
    assert graph.invoke(Command(resume="Aspen"), config("t")) == {"log": ["where?", "Aspen"]}


@pytest.mark.parametrize("seed", range(3))
def test_no_kept_checkpoint_changes_whichever_runs_go(memory, saver, seed):
    graph, chance = chain(Notes, lambda state: {"notes": ["ok"]}, saver=saver), random.Random(seed)

    def states():
        return {each.config["configurable"]["checkpoint_id"]: each for each in graph.get_state_history(config("t"))}

    for number in range(6):
        turn(graph, number)
        if chance.random() < 0.4:
            start = chance.choice(list(states()))
            graph.invoke({"notes": ["branch"]}, config("t", checkpoint_id=start, run_id=f"run-{number}"))
    before = states()
    for number in chance.sample(range(6), 5):
        saver.delete_for_runs([f"run-{number}"])
        before = {key: each for key, each in before.items() if each.metadata["run_id"] != f"run-{number}"}
        assert {key: each.values for key, each in states().items()} == {k: each.values for k, each in before.items()}
        assert orphans(memory) == []


@pytest.mark.parametrize("call", [lambda saver: saver.delete_thread("t"), lambda saver: saver.prune(["t"])])
def test_an_incomplete_forget_is_logged(memory, saver, home, caplog, call):
    chain(State, echo, saver=saver).invoke({"log": ["Denver"]}, config("t", "alice"))
    backup = copy_of(home / "data")
    memory.forget("anything")
    put_back(backup, home / "data")
    with caplog.at_level(logging.WARNING, "unghost"):
        call(saver)
    assert "unverified" in caplog.text
    memory.finish_restore()
