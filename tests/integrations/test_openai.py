import asyncio
import random
from asyncio import run
from contextlib import nullcontext, suppress
from types import SimpleNamespace

import pytest

import unghost
from unghost.extension import Extension
from unghost.store import read

from support import (
    all_bytes,
    contents,
    copy_of,
    everything_in,
    exit_code,
    posix_only,
    problems,
    put_back,
    sql,
    start_child,
)
from support.crashes import each_crash
from support.faults import failing
from support.reader import recoverable

agents = pytest.importorskip("agents")

from agents import Agent, RunConfig, Runner, SQLiteSession, function_tool  # noqa: E402
from agents.memory import OpenAIResponsesCompactionSession, Session  # noqa: E402
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call  # noqa: E402

from unghost.integrations.openai import UnghostSession  # noqa: E402

agents.set_tracing_disabled(True)

PLACE = "users/alice/openai-sessions/chat"


def said(*texts):
    return [{"role": "user", "content": text} for text in texts]


def reopened(memory, **options):
    return UnghostSession("chat", memory, namespace="users/alice", **options)


def yielded(data, home):
    return str(recoverable(data, home / "keys", try_every_key=False))


def agent(*steps, **options):
    script = [[assistant_message(step)] if isinstance(step, str) else step for step in steps]
    return Agent(name="Assistant", model=ScriptedModel(script), **options)


async def plain(agent, text, session):
    return await Runner.run(agent, text, session=session)


async def streamed(agent, text, session):
    result = Runner.run_streamed(agent, text, session=session)
    async for _ in result.stream_events():
        pass
    return result


@pytest.fixture
def session(memory):
    """Alice's. Bob has one with the same id, which must come through every test unchanged."""
    bystander = UnghostSession("chat", memory, namespace="users/bob", subjects=["bob"])
    run(bystander.add_items(said("bystander")))
    yield reopened(memory, subjects=["alice"])
    assert run(bystander.get_items()) == said("bystander")


# The protocol


@pytest.mark.parametrize(("seed", "settings"), [(0, None), (1, {"limit": 3}), (2, {"limit": 0})])
def test_it_agrees_with_the_sdks_session(memory, tmp_path, seed, settings):
    rng, ids = random.Random(seed), ["a", "a/b", "ab"]
    theirs = {id: SQLiteSession(id, tmp_path / "sdk.db", session_settings=settings) for id in ids}
    ours = {id: UnghostSession(id, memory, subjects=list(id[1:]), session_settings=settings) for id in ids}

    async def main():
        for step in range(200):
            items = [{"content": [f"é {step}", None, 1.5, {"n": n}]} for n in range(rng.randint(0, 4))]
            calls = [("add_items", items), ("get_items", rng.choice([None, 0, 1, 5, 999])), ("pop_item",)]
            [(name, *arguments)] = rng.choices([*calls, ("clear_session",)], [6, 6, 5, 1])
            id = rng.choice(ids)
            assert await getattr(ours[id], name)(*arguments) == await getattr(theirs[id], name)(*arguments)
        for id in ids:
            assert await ours[id].get_items(9999) == await theirs[id].get_items(9999)
            theirs[id].close()

    run(main())
    assert isinstance(ours["a"], Session)


def test_every_id_is_a_session_of_its_own(memory):
    ids = ["", "#", "a", "a/b", "a%2Fb", "..", "\0", "\xe9", "e\u0301", "\ud800", "\ud801", "ü" * 682, "x" * 9999]
    ids += ["x" * 9999 + "y", "head"]
    for number, id in enumerate(ids):
        run(UnghostSession(id, memory).add_items(said(str(number))))
    run(UnghostSession("a", memory).clear_session())
    found = [run(UnghostSession(id, memory).get_items()) for id in ids]
    assert found == [[] if id == "a" else said(str(number)) for number, id in enumerate(ids)]


@posix_only
def test_processes_keep_one_order(session):
    def write(writer):
        for number in range(15):
            run(session.add_items(said(f"{writer} {number}", "next to it")))

    assert [exit_code(child) for child in [start_child(lambda w=w: write(w)) for w in "abc"]] == [0, 0, 0]
    texts = [item["content"] for item in run(session.get_items())]
    assert texts[1::2] == ["next to it"] * 45
    for writer in "abc":
        assert [text for text in texts if text[0] == writer] == [f"{writer} {number}" for number in range(15)]


def test_concurrent_pops_each_get_their_own_item(session):
    async def main():
        await session.add_items(said(*"abcdef"))
        return await asyncio.gather(*(session.pop_item() for _ in range(7)))

    assert sorted(item["content"] if item else "" for item in run(main())) == ["", *"abcdef"]


def test_the_work_does_not_grow_with_the_session(session, monkeypatch):
    opened, real = [], read.open_row
    monkeypatch.setattr(read, "open_row", lambda *arguments: opened.append(1) or real(*arguments))

    def work_after(count):
        run(session.add_items(said("filler") * count))
        opened.clear()
        run(session.add_items(said("one", "two")))
        run(session.pop_item())
        assert run(session.get_items(2)) == said("filler", "one")
        return len(opened)

    assert 0 < work_after(5) == work_after(1000)


def test_records_forgotten_from_outside_leave_the_rest_in_order(session, memory):
    run(session.add_items(said(*map(str, range(80)))))
    Extension(memory).revise(forget=[(PLACE, f"{number:012}") for number in [1, *range(4, 78), 79]])
    assert run(session.get_items(4)) == said("0", "2", "3", "78")
    assert run(session.pop_item()) == said("78")[0]
    memory.forget("head", namespace=PLACE)
    run(reopened(memory).add_items(said("new")))
    assert run(session.get_items(9)) == run(session.get_items()) == said("0", "2", "3", "new")
    assert {record.subjects for record in memory.records(PLACE)} == {("alice",)}


def test_bad_input_adds_nothing_and_repeats_nothing(session, memory):
    good = said("secret")
    for items in "secret", None, [*good, None], [*good, {"secret": float("nan")}], good + said("secret\ud800"):
        with pytest.raises(unghost.InvalidInput) as raised:
            run(session.add_items(items))
        assert "secret" not in everything_in(raised.value)
    with failing("commit"), pytest.raises(unghost.StorageError):
        run(session.add_items(good))
    assert contents(memory, PLACE) == {}
    for call in (
        lambda: UnghostSession(7, memory),
        lambda: UnghostSession("a", "./memory"),
        lambda: run(session.get_items("2")),
    ):
        with pytest.raises(unghost.InvalidInput):
            call()


def test_a_negative_limit_returns_nothing(session):
    run(session.add_items(said("a")))
    assert run(session.get_items(-1)) == []


def test_a_newer_layout_is_refused(session, memory):
    memory.write("head", {"v": 2}, namespace=PLACE)
    for call in session.get_items, session.pop_item, session.clear_session, lambda: session.add_items(said("a")):
        with pytest.raises(unghost.StorageError, match="newer"):
            run(call())


def test_conversations_are_not_sent_to_the_embedder(home):
    embedded = []
    with unghost.open(home, embed=lambda texts: embedded.extend(texts) or [[1.0, 0.0]] * len(texts)) as memory:
        run(reopened(memory).add_items(said("Denver", "tea")))
        run(reopened(memory, subjects=["alice"]).add_items(said("jam")))
        assert memory.search("tea")[0].value["item"] == said("tea")[0]
    assert "tea" in embedded  # The query.
    assert not any(word in str(embedded) for word in ("Denver", "jam"))


# Forgetting

FORGETS = {
    "clear": lambda memory: reopened(memory).clear_session(),
    "subject": lambda memory: asyncio.to_thread(memory.forget_subject, "alice"),
    "namespace": lambda memory: asyncio.to_thread(memory.forget_namespace, "users/alice"),
}


@pytest.mark.parametrize("forget", [*FORGETS.values(), lambda m: reopened(m).pop_item()], ids=[*FORGETS, "pop"])
def test_what_is_forgotten_is_in_no_copy(session, memory, home, forget):
    run(session.add_items(said("Hello", "I live in Denver")))
    backup = copy_of(home / "data")
    assert memory.search("Denver", subject="alice")
    assert "Denver" in yielded(backup, home)

    run(forget(memory))
    assert [receipt.status for receipt in memory.receipts()] == ["erased"]
    assert "Denver" not in str(run(session.get_items()))
    assert memory.search("Denver") == []
    run(session.add_items(said("Again", "and again")))
    assert b"Denver" not in all_bytes(home)
    for copy in backup, home / "data":
        assert "Denver" not in yielded(copy, home)
        assert "bystander" in yielded(copy, home)


@pytest.mark.parametrize("between", ["get_items", "pop_item", "clear_session"])
def test_a_session_reopened_without_subjects_keeps_them(session, memory, between):
    run(session.add_items(said("first")))
    run(getattr(reopened(memory), between)())
    run(reopened(memory).add_items(said("second")))
    memory.forget_subject("alice")
    assert memory.records("users/alice") == []


@posix_only
def test_a_clear_that_is_killed_keeps_the_subjects(home):
    with unghost.open(home) as memory:
        run(reopened(memory, subjects=["alice"]).add_items(said("Denver")))

    def clear(crashed):
        run(reopened(unghost.open(crashed)).clear_session())

    seen = []
    for crashed, _ in each_crash(home, clear):
        with unghost.open(crashed) as memory:
            seen.append(run(reopened(memory).get_items()))
            assert seen[-1] == ([] if memory.receipts() else said("Denver"))
            assert ("Denver" in yielded(home / "data", crashed)) == bool(seen[-1])
            run(reopened(memory).add_items(said("Oslo")))
            assert memory.forget_subject("alice").status == "erased"
            assert (memory.records(), problems(memory)) == ([], [])
    assert (seen[0], seen[-1]) == (said("Denver"), [])


def test_a_subject_who_joins_takes_the_earlier_items_too(session, memory, home):
    run(reopened(memory).add_items(said("Denver")))
    backup = copy_of(home / "data")
    run(session.add_items(said("I am alice")))
    assert run(session.get_items()) == said("Denver", "I am alice")
    memory.forget_subject("alice")
    assert memory.records("users/alice") == []
    assert "Denver" not in yielded(backup, home)


def test_a_clear_without_subjects_leaves_no_record(memory):
    run(reopened(memory).add_items(said("Denver")))
    run(reopened(memory).clear_session())
    assert memory.records() == []


def test_a_damaged_session_can_be_cleared(memory, home):
    run(reopened(memory).add_items(said("Denver")))
    sql(home, "UPDATE records SET version = 9")
    with pytest.raises(unghost.DamagedRecord):
        run(reopened(memory).get_items())
    run(reopened(memory).clear_session())
    assert (memory.receipts()[-1].status, memory.records()) == ("erased", [])


def test_an_incomplete_forget_is_logged(home, caplog):
    with unghost.open(home) as memory:
        run(reopened(memory).add_items(said("Denver", "Denver")))
        backup = copy_of(home / "data")
        memory.forget("other")
    put_back(backup, home / "data")
    with unghost.open(home) as memory:
        run(reopened(memory).pop_item())
        run(reopened(memory).clear_session())
        assert [case.receipt.id in caplog.text for case in memory.cases()] == [True, True]
    assert not any(word in caplog.text for word in ("Denver", "alice", "chat"))


def test_outside_a_run_an_add_is_judged_against_the_latest_read(session, memory):
    run(session.get_items())
    run(session.add_items(said("Denver")))
    memory.forget_subject("alice")
    for _ in range(2):
        with pytest.raises(unghost.WriteRefused):
            run(session.add_items(said("A summary: Denver")))
        run(session.clear_session())  # As a compaction does before it adds.
    run(session.get_items())
    run(session.add_items(said("new")))
    assert run(session.get_items()) == said("new")


# The SDK's runner


@pytest.mark.parametrize("runner", [plain, streamed])
def test_the_sdks_runner_remembers_until_the_forget(session, home, runner):
    @function_tool
    def look_up() -> str:
        return "Mountain time"

    assistant = agent([function_call("look_up", {}, call_id="1")], "Noted.", "In Denver.", "No idea.", tools=[look_up])

    async def main():
        await runner(assistant, "I live in Denver.", session)
        async with unghost.aopen(home) as memory:
            await runner(assistant, "Where do I live?", reopened(memory))
            assert len(assistant.model.last_call.input) == 5
            backup = copy_of(home / "data")
            assert "Mountain time" in yielded(backup, home)
            assert (await memory.forget_subject("alice")).status == "erased"
            assert await memory.search("Denver Mountain") == []
        await runner(assistant, "Where do I live?", session)
        assert assistant.model.last_call.input == said("Where do I live?")
        assert "Denver" not in yielded(backup, home)

    run(main())


def test_the_runner_applies_the_limit(memory):
    session, assistant = reopened(memory, session_settings={"limit": 2}), agent("Yes.", "Yes.")
    run(session.add_items(said(*"abc")))
    run(Runner.run(assistant, "d", session=session))
    run(Runner.run(assistant, "e", session=session, run_config=RunConfig(session_settings={"limit": 3})))
    assert assistant.model.first_call.input == said(*"bcd")
    assert assistant.model.last_call.input[:2] == said(*"cd")


@pytest.mark.parametrize("runner", [plain, streamed])
@pytest.mark.parametrize("forget", FORGETS)
@pytest.mark.parametrize("subjects", [["alice"], []])
def test_a_run_under_way_cannot_bring_back_what_was_forgotten(session, memory, caplog, runner, forget, subjects):
    run(session.add_items(said("I live in Denver.")))
    shared = reopened(memory, subjects=subjects)

    async def think(call):
        await FORGETS[forget](memory)
        assert await shared.get_items() == []
        await plain(agent("Hello."), "A new start.", shared)
        return [assistant_message("In Denver.")]

    with pytest.raises(unghost.WriteRefused):
        run(runner(agent(ModelStep.respond(think)), "Where do I live?", shared))
    assert len(run(shared.get_items())) == 2
    assert "Denver" not in str(contents(memory)) + caplog.text


def test_a_first_run_is_stopped_before_it_has_saved_anything(session, memory):
    def forget_meanwhile(history, new):
        memory.forget_subject("alice")
        return new

    config = RunConfig(session_input_callback=forget_meanwhile)
    with pytest.raises(unghost.WriteRefused):
        run(Runner.run(agent("Noted."), "I live in Denver.", session=session, run_config=config))
    assert memory.records("users/alice") == []


def test_other_forgets_stop_no_run(session, memory):
    async def think(call):
        memory.forget_subject("somebody else")
        await UnghostSession("other", memory, namespace="users/alice", subjects=["alice"]).clear_session()
        await session.pop_item()
        return [assistant_message("Hello.")]

    run(plain(agent(ModelStep.respond(think)), "Hello.", session))
    assert [item["role"] for item in run(session.get_items())] == ["assistant"]


@pytest.mark.parametrize("forgotten", [True, False])
def test_a_paused_run_resumes_unless_it_was_forgotten(session, memory, forgotten):
    @function_tool(needs_approval=True)
    def look_up() -> str:
        return "Denver"

    assistant = agent([function_call("look_up", {}, call_id="1")], "In Denver.", tools=[look_up])
    state = run(plain(assistant, "Where do I live?", session)).to_state()
    state.approve(state.get_interruptions()[0])
    memory.forget_subject("alice" if forgotten else "somebody else")
    with pytest.raises(unghost.WriteRefused) if forgotten else nullcontext():
        run(plain(assistant, state, reopened(memory)))
    assert len(run(session.get_items())) == (0 if forgotten else 4)


def test_under_the_compacting_session(session, memory):
    wrapped = OpenAIResponsesCompactionSession("chat", session, should_trigger_compaction=lambda context: False)

    async def think(call):
        memory.forget_subject("alice")
        return [assistant_message("In Denver.")]

    async def main():
        await plain(agent("Noted."), "I live in Denver.", wrapped)
        await wrapped.clear_session()
        await wrapped.add_items(said("A summary: Denver"))
        with pytest.raises(unghost.WriteRefused):
            await plain(agent(ModelStep.respond(think)), "Where do I live?", wrapped)

    run(main())
    assert memory.records("users/alice") == []


@pytest.mark.parametrize("forget", ["never", "during the request", "after it cached the history", "unnoticed"])
def test_a_compaction_does_not_bring_a_forgotten_conversation_back(session, memory, forget):
    async def compact(model, input):
        if forget in ("during the request", "unnoticed"):
            memory.forget_subject("alice")
        if forget == "unnoticed":
            await reopened(memory).add_items(said("Denver"))
        return SimpleNamespace(output=said(f"A summary of: {input[0]['content']}"))

    client = SimpleNamespace(responses=SimpleNamespace(compact=compact))
    wrapped = OpenAIResponsesCompactionSession("chat", session, client=client, compaction_mode="input")

    async def main():
        await wrapped.add_items(said("Denver"))
        await wrapped.run_compaction()  # Too short to compact, but it is read.
        if forget == "after it cached the history":
            memory.forget_subject("alice")
            await reopened(memory).add_items(said("A new start"))
        # From 0.30 the SDK gives up by itself if the history reads differently, and before we are asked.
        expected = {"never": nullcontext(), "unnoticed": pytest.raises(unghost.WriteRefused)}
        with expected.get(forget, suppress(unghost.WriteRefused)):
            for _ in range(2):
                await wrapped.run_compaction({"force": True})
        return await session.get_items()

    left = {"never": said("A summary of: A summary of: Denver"), "during the request": [], "unnoticed": said("Denver")}
    assert run(main()) == left.get(forget, said("A new start"))
