"""Every line that wires an integration names whose data it is, and one that does not is warned of."""

import asyncio
import re
import shlex
import sys
import warnings

import pytest

import unghost

from support import ROOT, cautions, copy_of
from support.reader import recoverable

pytest.importorskip("agents")
from support.threads import busy_writers

pytest.importorskip("anthropic")
pytest.importorskip("langgraph")
pytest.importorskip("mcp")

from langgraph.graph import START, MessagesState, StateGraph
from langgraph.store.base import GetOp, PutOp
from mcp import StdioServerParameters, stdio_client

from unghost.integrations.anthropic import AsyncUnghostMemoryTool, UnghostMemoryTool
from unghost.integrations.langgraph import UnghostSaver, UnghostStore
from unghost.integrations.mcp.stores import OwnStore
from unghost.integrations.openai import UnghostSession

from support.mcp import connected, in_process

PHONE = "555 0142 998"
TEXT = f"My number is {PHONE}"
CREATE = {"command": "create", "path": "/memories/me.md", "file_text": TEXT}
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md")), *sorted((ROOT / "examples").glob("*.py"))]
ITEM = {"role": "user", "content": TEXT}


def chat(saver, user="alice"):
    builder = StateGraph(MessagesState).add_node("reply", lambda state: {"messages": [("ai", "Noted.")]})
    config = {"configurable": {"thread_id": f"chat-{user}", "user_id": user}}
    builder.add_edge(START, "reply").compile(checkpointer=saver).invoke({"messages": [("user", TEXT)]}, config)


def by_user(config):
    return [config["configurable"]["user_id"]]


# How each is made, and how it stores what Alice said.
INTEGRATIONS = {
    "UnghostSaver": (UnghostSaver, chat),
    "UnghostStore": (UnghostStore, lambda store: store.put(("users", "alice"), "phone", {"text": TEXT})),
    "UnghostSession": (
        lambda memory, **options: UnghostSession("chat-1", memory, **options),
        lambda session: asyncio.run(session.add_items([ITEM])),
    ),
    "UnghostMemoryTool": (UnghostMemoryTool, lambda tool: tool.call(CREATE)),
    "AsyncUnghostMemoryTool": (AsyncUnghostMemoryTool, lambda tool: asyncio.run(tool.call(CREATE))),
}
each_integration = pytest.mark.parametrize(("make", "use"), INTEGRATIONS.values(), ids=INTEGRATIONS)


@each_integration
def test_without_subjects_it_warns_once_and_a_forget_says_what_it_left(memory, make, use):
    with pytest.warns(UserWarning, match=r"subjects=\[\]") as warned:
        use([make(memory), make(memory)][1])
    assert [warning.filename for warning in warned] == [__file__]
    stored = len(memory.records())
    memory.write("tz", "UTC", subjects=["alice"])
    receipt = memory.forget_subject("alice")
    assert (receipt.status, cautions(receipt)) == ("erased", {"unattributed": stored})
    memory.forget_namespace(memory.records()[0].namespace)
    assert memory.forget_subject("alice").cautions == ()


@each_integration
def test_an_empty_list_says_that_it_is_nobodys(memory, make, use):
    with warnings.catch_warnings(action="error", category=UserWarning):
        use(make(memory, subjects=[]))
    assert memory.forget_subject("alice").cautions == ()


@pytest.mark.parametrize("make", [UnghostSaver, UnghostStore])
def test_one_persons_name_is_refused_for_everybodys_data(memory, make):
    with pytest.raises(unghost.InvalidInput, match="function"):
        make(memory, subjects=["alice"])


def served(home, errors, *options):
    command = StdioServerParameters(
        command=sys.executable, args=["-m", "unghost", "mcp", "--home", str(home), *options]
    )
    command.env = {"PYTHONPATH": str(ROOT / "src")}
    return connected(stdio_client(command, errlog=errors))


@pytest.mark.parametrize(("options", "expected"), [((), {"unattributed": 1}), (("--no-subjects",), {})])
def test_an_mcp_server_without_subjects(memory, home, tmp_path, options, expected):
    with open(tmp_path / "errors", "w") as errors, served(home, errors, "--ns", "users/alice", *options) as agent:
        agent("write", key="phone", value=TEXT)
    assert (tmp_path / "errors").read_text().count("--subject ID") == len(expected)
    assert cautions(memory.forget_subject("alice")) == expected


# The README and the docs


def wirings():
    """Yield each call in the docs that makes an integration. Those with a bare `*` show its signature."""
    call = re.compile(rf"\b({'|'.join(INTEGRATIONS)})\((?:[^()]|\((?:[^()]|\([^()]*\))*\))*\)")
    for page in PAGES:
        found = (each for each in call.finditer(page.read_text(encoding="utf-8")) if " *," not in each[0])
        yield from (pytest.param(each[1], each[0], id=f"{page.name}-{each[1]}") for each in found)


@pytest.mark.parametrize(("kind", "line"), list(wirings()))
def test_after_each_line_of_the_docs_forgetting_the_person_leaves_nothing(memory, home, kind, line):
    known = {"user_of": lambda config: by_user(config)[0], "whose": lambda namespace, key, value: [namespace[1]]}
    known |= {"tenant": "acme", "user": by_user}
    INTEGRATIONS[kind][1](eval(line, globals() | known | {"memory": memory}))
    backup = copy_of(home / "data")
    receipt = memory.forget_subject("bob" if '"bob"' in line else "alice")
    assert (receipt.status, receipt.cautions) == ("erased", ())
    assert memory.records() == []
    assert not recoverable(backup, home / "keys")


def servers():
    """Yield the options of each command, configuration and token in the docs that serves the memory's own store."""
    for page in PAGES:
        text = page.read_text(encoding="utf-8")
        yield from map(shlex.split, re.findall(r"unghost mcp (--[^`\n]* \S+?)(?:`|$)", text, re.MULTILINE))
        yield from (re.findall(r'[^", ]+', each) for each in re.findall(r'"mcp", (.*)\]', text))
        for namespace, rest in re.findall(r'"token": .*"namespace": "(.*?)"(.*)', text):
            yield ["--ns", namespace, *(f"--subject {name}" for name in re.findall(r'\["(\w+)"\]', rest))]


def test_after_each_mcp_server_of_the_docs_forgetting_the_person_leaves_nothing(memory):
    lines = [line for each in servers() if "--backend" not in (line := " ".join(each)) and "--tokens" not in line]
    assert len(lines) >= 6
    for line in lines:
        namespace, subjects = re.search(r"--ns (\S+)", line)[1], re.findall(r"--subject (\S+)", line)
        with in_process(OwnStore(memory, 50), namespace, subjects) as agent:
            agent("write", key="phone", value=TEXT)
        assert memory.forget_subject(namespace.rpartition("/")[2]).status == "erased", line
        assert memory.records() == []


# A scope that is smaller than the person


@pytest.fixture
def talked(memory):
    """Alice and Bob each have their number in an item and in a thread."""
    store = UnghostStore(memory, subjects=lambda namespace, key, value: [namespace[1]])
    for user in ("alice", "bob"):
        store.put(("users", user), "phone", {"text": TEXT})
        chat(UnghostSaver(memory, subjects=by_user), user)
    return memory


def test_a_namespace_is_less_than_the_person(talked, cli):
    asyncio.run(UnghostSession("chat-1", talked, subjects=["alice"]).add_items([ITEM]))
    asyncio.run(UnghostSession("chat-2", talked, namespace="users/alice", subjects=["alice"]).add_items([ITEM]))
    ran = cli("forget", "--mentions", PHONE, "--ns", "users/alice", "--yes", "--json").json
    assert ran["status"] == "erased"
    assert [(each["code"], each["count"]) for each in ran["cautions"]] == [("outside-scope", 2)]
    assert cautions(talked.forget_namespace("users/alice", dry_run=True)) == {"outside-scope": 2}
    assert cautions(talked.forget_namespace("users/alice")) == {"outside-scope": 2}
    assert cautions(talked.forget_namespace("users/alice")) == {"outside-scope": 2}  # Its label still names her.
    assert cautions(talked.forget_subject("alice")) == {}
    assert cautions(talked.forget_namespace("users/alice")) == {}


def test_a_namespace_that_does_not_name_its_people(talked):
    talked.write("note", TEXT, namespace="tickets/17", subjects=["alice"])
    assert cautions(talked.forget_namespace("tickets")) == {"outside-scope": 1}


def test_deleting_one_thread_is_ordinary(talked):
    asyncio.run(UnghostSession("chat-1", talked, subjects=["alice"]).add_items([ITEM]))
    UnghostSaver(talked, subjects=by_user).delete_thread("chat-alice")
    assert talked.receipts()[-1].cautions == ()


def test_threads_of_nobody_known_may_be_the_namespaces_persons(memory):
    with pytest.warns(UserWarning, match="UnghostS"):
        saver, store = UnghostSaver(memory), UnghostStore(memory)
    for user in ("alice", "bob", "carol"):
        store.put(("users", user), "phone", {"text": TEXT})
    assert cautions(memory.forget_namespace("users/carol")) == {}
    chat(saver)
    assert list(cautions(memory.forget_namespace("users/alice"))) == ["unattributed"]


def test_the_model_is_told_of_cautions(talked):
    talked.write("other", "It is 555 0142 9981, I think", namespace="users/alice")
    talked.write("name", "Smith, Alice", namespace="users/alice")
    with in_process(OwnStore(talked, 50), "users/alice", ["alice"]) as agent:
        outcome = agent("forget_mentions", texts=[PHONE, "Alice Smith"])
        assert agent("forget_status", receipt_id=outcome["receipt_id"])["cautions"] == outcome["cautions"]
        assert agent("forget", key="name")["cautions"] == []
    assert [each["code"] for each in outcome["cautions"]] == ["outside-scope", "near-misses"]
    assert all(each["reason"] in outcome["summary"] for each in outcome["cautions"])
    assert "Near misses remain" in outcome["guidance"]
    assert "cannot reach" in outcome["guidance"]


# Writes that a forget overtakes


def test_a_put_does_not_outlive_a_forget_during_its_embedding(home):
    def embed(texts):
        memory.forget_subject("alice")
        return [[1.0, 0.0]] * len(texts)

    with unghost.open(home, embed=embed) as memory:
        store = UnghostStore(memory, subjects=lambda namespace, key, value: [namespace[1]])
        with pytest.raises(unghost.WriteRefused):
            store.put(("users", "alice"), "phone", {"text": TEXT})
        with in_process(OwnStore(memory, 50), "users/alice", ["alice"]) as agent:
            assert "under way" in agent.refusal("write", key="phone", value=TEXT)
        store.put(("users", "bob"), "phone", {"text": TEXT})
        assert [record.subjects for record in memory.records()] == [("bob",)]


def test_a_batch_may_delete_an_item_and_put_it_again(memory):
    name = (("users", "alice"), "phone")
    ops = [PutOp(*name, {"n": 1}), PutOp(*name, None), PutOp(*name, {"n": 2}), GetOp(*name)]
    assert asyncio.run(UnghostStore(memory, subjects=[]).abatch(ops))[-1].value == {"n": 2}


@pytest.mark.parametrize(
    "write",
    [
        lambda memory: UnghostSession("chat-1", memory, subjects=["alice"]).add_items([ITEM]),
        lambda memory: AsyncUnghostMemoryTool(memory, subjects=["alice"]).call(CREATE),
        lambda memory: UnghostStore(memory, subjects=lambda *item: ["alice"]).aput(("a",), "phone", {"text": TEXT}),
    ],
    ids=["session", "memory tool", "store"],
)
def test_an_async_write_does_not_outlive_a_forget_while_it_waits_for_a_thread(memory, write):
    async def main():
        busy, free = await busy_writers()
        late = asyncio.create_task(write(memory))
        for _ in range(5):
            await asyncio.sleep(0)
        memory.forget_subject("alice")
        free.set()
        return await asyncio.gather(late, busy, return_exceptions=True)

    assert "under way" in str(asyncio.run(main())[0])
    assert memory.records() == []
