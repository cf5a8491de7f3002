"""Google ADK's services and the forget tools, driven by ADK's own runner on a scripted model."""

import asyncio
import copy
import inspect
import os
import shutil
import socket
from functools import wraps

import pytest

import unghost

from support.reader import recoverable

os.environ.update(ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS="false", ADK_EXPERIMENTAL_TELEMETRY="false", NO_GCE_CHECK="true")
pytest.importorskip("google.adk")

from google.adk import Agent, Runner
from google.adk.errors.already_exists_error import AlreadyExistsError
from google.adk.errors.session_not_found_error import SessionNotFoundError
from google.adk.events import Event, EventActions
from google.adk.events.event_actions import EventCompaction
from google.adk.memory import InMemoryMemoryService
from google.adk.memory.memory_entry import MemoryEntry
from google.adk.models import BaseLlm, LlmResponse
from google.adk.sessions import InMemorySessionService
from google.adk.sessions.base_session_service import GetSessionConfig
from google.adk.tools.agent_tool import AgentTool
from google.genai import types
from google.genai.types import Part

from unghost.integrations.adk import UnghostMemoryService, UnghostSessionService, forget_tools

PHONE = "303-555-0142"
ALICE = {"app_name": "shop", "user_id": "alice"}
CHAT = ALICE | {"session_id": "chat"}


@pytest.fixture(autouse=True)
def offline(monkeypatch):
    """Fails a test that looks up a host or asks for Google's credentials, before either happens."""
    asked = []

    def refuse(*arguments, **options):
        asked.append(arguments)
        raise OSError

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("google.auth.default", refuse)
    yield
    assert asked == []


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


class Script(BaseLlm):
    """Each step is a text, a part, or a function from the last part that it was sent to one."""

    model: str = "script"
    steps: list

    async def generate_content_async(self, llm_request, stream=False):
        step = self.steps.pop(0)
        step = step(llm_request.contents[-1].parts[-1]) if inspect.isfunction(step) else step
        yield LlmResponse(content=types.ModelContent(step))


def call(name, **args):
    return Part.from_function_call(name=name, args=args)


def note(text: str, tool_context):
    """Keep a note."""
    tool_context.state["note"] = tool_context.state["user:note"] = text
    return {"kept": text}


def choose(word):
    def step(last):
        found = last.function_response.response["candidates"]
        return call("memory_forget_found", ids=[each["id"] for each in found if word in each["text"]])

    return step


def said(text, author="user", **fields):
    content = types.Content(role="user" if author == "user" else "model", parts=[Part(text=text)])
    return Event(author=author, content=content, **fields)


class App:
    def __init__(self, memory, home):
        self.memory, self.home = memory, home
        self.sessions, self.memories = UnghostSessionService(memory), UnghostMemoryService(memory)

    async def run(self, message, *steps, user="alice", session="chat", tools=None, **options):
        tools = tools or [note, *forget_tools(self.memory)]
        agent = Agent(name="support", model=Script(steps=list(steps)), tools=tools, **options)
        services = {"session_service": self.sessions, "memory_service": self.memories}
        runner = Runner(app_name="shop", agent=agent, auto_create_session=True, **services)
        new = types.Content(role="user", parts=[Part(text=message) if isinstance(message, str) else message])
        return [each async for each in runner.run_async(user_id=user, session_id=session, new_message=new)]

    async def tell(self, text, user="alice", session="chat"):
        """Put a text into a message, a call, a response, the state, its deltas and a memory."""
        await self.run(text, call("note", text=text), "Noted.", user=user, session=session)
        await self.memories.add_session_to_memory(await self.get(user, session))

    async def get(self, user="alice", session="chat"):
        return await self.sessions.get_session(app_name="shop", user_id=user, session_id=session)

    async def recalled(self, query, user="alice"):
        found = await self.memories.search_memory(app_name="shop", user_id=user, query=query)
        return [each.content.parts[0].text for each in found.memories]

    def yielded(self, data=None):
        return str(recoverable(data or self.home / "data", self.home / "keys", try_every_key=False))


@pytest.fixture
def app(memory, home):
    return App(memory, home)


@pytest.fixture
def backup(memory, tmp_path):
    def make():
        shutil.copytree(tmp_path / "home/data", tmp_path / "copy")
        return tmp_path / "copy"

    return make


def answer(events):
    return events[-1].content.parts[0].text


def results(events):
    return [each.response for event in events for each in event.get_function_responses()]


async def remember(callback_context):
    await callback_context.add_session_to_memory()


# As ADK's own services


def varied_events():
    blob = Part(inline_data=types.Blob(data=b"\xff\x00\xfe", mime_type="image/png"))
    file = Part.from_bytes(data="Grüße".encode(), mime_type="text/plain")
    called = Part(function_call=types.FunctionCall(id="c", name="f", args={"a": None}), thought_signature=b"\xfb\xff")
    result = Part(function_response=types.FunctionResponse(id="c", name="f", response={"n": 1}, will_continue=False))
    summary = EventCompaction(start_timestamp=1, end_timestamp=2, compacted_content=types.ModelContent("So far"))
    delta = {"n": None, "role": "user", "content": [1], "user:tier": "gold", "app:open": False, "temp:x": 1}
    contents = [
        types.ModelContent([Part(text="Hm", thought=True), blob, file, called, "Then"]),
        types.UserContent([result]),
    ]
    return [
        said("Hello", timestamp=10, actions=EventActions(state_delta=delta)),
        said("Hel", "support", timestamp=11, partial=True),
        Event(author="support", timestamp=12, content=contents[0], long_running_tool_ids={"c"}, output=3),
        Event(author="support", timestamp=13, content=contents[1], custom_metadata={"k": "v"}, error_message="No"),
        Event(author="user", timestamp=14, actions=EventActions(compaction=summary, escalate=True, route="a")),
    ]


async def observed(service, events):
    first = await service.create_session(**ALICE, session_id=" chat ", state={"a": 1, "user:b": 2, "temp:c": 3})
    seen = [dict(first.state)]
    for at, (user, name) in enumerate([("alice", "other"), ("bob", "chat")]):
        made = await service.create_session(app_name="shop", user_id=user, session_id=name, state={"app:d": at})
        await service.append_event(made, Event(id="e", author="user", timestamp=20 - at))
    for event in [*events, events[-1]]:
        await service.append_event(first, event)
    with pytest.raises(AlreadyExistsError):
        await service.create_session(**CHAT)
    seen += [first.model_dump(), await service.get_user_state(**ALICE)]
    for recent, after in [(None, None), (0, None), (2, None), (9, None), (None, 13), (1, 12)]:
        config = GetSessionConfig(num_recent_events=recent, after_timestamp=after)
        seen.append((await service.get_session(**CHAT, config=config)).model_dump())
    seen += [(await service.list_sessions(app_name="shop", user_id=u)).model_dump() for u in (None, "alice", "eve")]
    for _ in range(2):
        await service.delete_session(**CHAT)
    with pytest.raises(SessionNotFoundError):
        await service.append_event(first, said("Late"))
    return [*seen, await service.get_session(**CHAT), (await service.create_session(**CHAT)).state]


@in_a_loop
async def test_sessions_behave_as_adk_s_own(app):
    events = varied_events()
    expected = await observed(InMemorySessionService(), copy.deepcopy(events))
    assert await observed(app.sessions, events) == expected


@pytest.mark.parametrize("elsewhere", [False, True])
@in_a_loop
async def test_memories_behave_as_adk_s_own(app, elsewhere):
    sessions = InMemorySessionService() if elsewhere else app.sessions
    session = await sessions.create_session(**CHAT)
    for at, text in enumerate(["I like tea", "Green tea or coffee?", "Undone cocoa"]):
        await sessions.append_event(session, said(text, "support" if at else "user", invocation_id=str(at)))
    rewound = session.model_copy(deep=True)
    await sessions.append_event(rewound, Event(author="user", actions=EventActions(rewind_before_invocation_id="2")))

    async def search(service, user="alice"):
        queries = ("tea", "COFFEE", "cocoa", "juice", "support", "")
        found = [await service.search_memory(app_name="shop", user_id=user, query=each) for each in queries]
        return [sorted((each.model_dump() for each in one.memories), key=lambda each: each["id"]) for one in found]

    async def history(service):
        await service.add_events_to_memory(**CHAT, events=session.events[:1])
        seen = [await search(service)]
        await service.add_session_to_memory(session)
        seen += [await search(service), await search(service, "bob")]
        await service.delete_memory(**ALICE, memory_id=session.events[0].id)
        await service.add_session_to_memory(rewound)
        return [*seen, await search(service)]

    ours = UnghostMemoryService(app.memory, sessions_elsewhere=elsewhere)
    assert await history(ours) == await history(InMemoryMemoryService())


@in_a_loop
async def test_odd_names_stay_apart(app):
    users = [("a/b", "c"), ("a", "b/c"), ("a", "b%2Fc"), ("a", "B/c"), ("a", "adk-sessions"), ("", "é"), ("#", "#")]
    for at, (name, user) in enumerate(users):
        session = await app.sessions.create_session(app_name=name, user_id=user, session_id="x/é", state={"user:n": at})
        await app.sessions.append_event(session, said(f"tea {at}"))
        await app.memories.add_session_to_memory(session)
    app.memory.forget_subject("b/c")
    for at, (name, user) in enumerate(users):
        listed = (await app.sessions.list_sessions(app_name=name, user_id=user)).sessions
        found = (await app.memories.search_memory(app_name=name, user_id=user, query="tea")).memories
        assert [(s.user_id, s.id, s.state) for s in listed] == ([] if at == 1 else [(user, "x/é", {"user:n": at})])
        assert [each.content.parts[0].text for each in found] == ([] if at == 1 else [f"tea {at}"])
    with pytest.raises(unghost.InvalidInput, match="NFC"):
        await app.sessions.create_session(app_name="", user_id="e\u0301")


@in_a_loop
async def test_a_newer_layout_is_refused(app):
    await app.sessions.create_session(**CHAT)
    app.memory.write("head", {"v": 2}, namespace="adk/shop/alice/adk-sessions/chat")
    with pytest.raises(unghost.StorageError, match="newer"):
        await app.get()


# Forgetting from outside


@in_a_loop
async def test_forgetting_the_subject_erases_all_of_hers_and_nobody_else_s(app, backup):
    await app.tell("I live in Denver")
    await app.tell("I live in Oslo", "bob")
    await app.sessions.create_session(**ALICE, state={"app:open": True})
    before, data = (await app.get("bob")).model_dump(), backup()
    assert "Denver" in app.yielded(data)
    assert app.memory.forget_subject("alice").status == "erased"
    assert "Denver" not in app.yielded(data) + app.yielded()
    assert (await app.sessions.list_sessions(**ALICE)).sessions == []
    assert (await app.get("bob")).model_dump() == before
    assert await app.recalled("live", "bob") == ["I live in Oslo"]


@in_a_loop
async def test_deleting_a_session_takes_its_memories_and_leaves_the_user_s_state(app, backup):
    await app.tell("I live in Denver")
    await app.tell("I live for tea", session="other")
    data = backup()
    await app.sessions.delete_session(**CHAT)
    assert await app.recalled("live") == ["I live for tea"]
    assert await app.sessions.get_user_state(**ALICE) == {"note": "I live for tea"}
    assert "Denver" not in app.yielded(data) + app.yielded()
    assert (await app.sessions.forget_session(**ALICE, session_id="other")).status == "erased"


@pytest.mark.parametrize("how", ["mentions", "whole", "about"])
@in_a_loop
async def test_a_detail_leaves_every_part_and_the_session_still_runs(app, backup, how):
    await app.tell(f"Ring {PHONE}")
    await app.tell(f"Ring {PHONE}", "bob")
    await app.run("I like tea", "Good.")
    session, text = await app.get(), f"It is {PHONE}"
    summary = EventCompaction(start_timestamp=1, end_timestamp=2, compacted_content=types.ModelContent(text))
    code = Part(executable_code=types.ExecutableCode(code=text, language="PYTHON"))
    actions = EventActions(compaction=summary, state_delta={PHONE: True, "cart": 2})
    await app.sessions.append_event(session, Event(author="user", actions=actions, custom_metadata={"a": text}))
    await app.sessions.append_event(session, Event(author="support", content=types.ModelContent([code]), output=text))
    data = backup()
    if how == "about":
        receipt = app.memory.forget_about(PHONE, subject="alice", judge=lambda _, c: [x for x in c if PHONE in x.text])
    else:
        receipt = app.memory.forget_mentions([PHONE], subject="alice", redact=how == "mentions")
    assert receipt.status == "erased"
    assert not receipt.cautions
    assert await app.recalled("ring", "bob") == [f"Ring {PHONE}"]
    app.memory.forget_subject("bob")
    assert PHONE not in app.yielded(data) + app.yielded()
    assert "I like tea" in (await app.get()).model_dump_json()
    assert (await app.get()).state["cart"] == 2
    assert answer(await app.run("Hello", "Hi.")) == "Hi."


@in_a_loop
async def test_a_response_that_is_chosen_keeps_no_field_s_name(app):
    def profile():
        return {"diabetic": True}

    await app.run("Look me up", call("profile"), "Done.", tools=[profile])
    app.memory.forget_about("diabetic", subject="alice", judge=lambda _, found: [x for x in found if x.role == "tool"])
    assert "diabetic" not in app.yielded()
    assert results((await app.get()).events) == [{"result": "[redacted]"}]


@in_a_loop
async def test_a_text_file_and_a_memory_s_id_are_searched(app):
    await app.run(Part.from_bytes(data=f"Ring {PHONE}".encode(), mime_type="text/plain"), "Noted.")
    await app.memories.add_memory(**ALICE, memories=[MemoryEntry(id=PHONE, content=types.UserContent("A number"))])
    assert app.memory.forget_mentions([PHONE], subject="alice").status == "erased"
    assert (await app.get()).events[0].content.parts[0].inline_data.data == b"Ring [redacted]"
    assert await app.recalled("number") == []


@in_a_loop
async def test_a_forget_leaves_the_head_of_a_long_session_in_backups(app):
    session = await app.sessions.create_session(**CHAT)
    for at in range(400):
        await app.sessions.append_event(session, said("Hello" if at else PHONE))
    head = app.memory.get("head", namespace="adk/shop/alice/adk-sessions/chat")
    assert app.memory.forget_mentions([PHONE], subject="alice").count == 1
    assert app.memory.get("head", namespace=head.namespace).ref == head.ref


@in_a_loop
async def test_subjects_keep_one_id_apart_in_two_apps(memory):
    sessions = UnghostSessionService(memory, namespace="eu", subjects=lambda name, user: [f"{name}:{user}"])
    for name in ("shop", "bank"):
        await sessions.create_session(app_name=name, user_id="alice")
    memory.forget_subject("shop:alice")
    assert [each.namespace[:3] for each in memory.records()] == [("eu", "adk", "bank")]


@in_a_loop
async def test_the_export_is_readable(app):
    await app.sessions.create_session(**CHAT, state={"cart": 2})
    await app.tell("I like tea")
    items = app.memory.export(subject="alice", readable=True)
    [chat] = [each for each in items if each.get("conversation") == "chat"]
    assert [each["role"] for each in chat["messages"]] == ["user", "assistant", "tool", "assistant"]
    assert chat["messages"][0]["text"] == "I like tea"
    assert chat["state"] == ["cart: 2"]
    assert sorted(each["value"] for each in items if "value" in each) == ["I like tea", "Noted."]


# The tools


@pytest.mark.parametrize("nested", [False, True])
@in_a_loop
async def test_a_run_that_forgets_a_fact_answers_and_saves_none_of_it(app, backup, nested):
    await app.tell("I am diabetic")
    await app.run("I like tea", "Good.")
    data, tools = backup(), None
    steps = [call("memory_find", description="being diabetic"), choose("diabetic")]
    if nested:
        inner = Agent(name="clerk", model=Script(steps=[*steps, "No diabetic now."]), tools=forget_tools(app.memory))
        steps, tools = [call("clerk", request="Forget that she is diabetic")], [AgentTool(inner)]
    echo = "Your sugar illness is forgotten. You were diabetic."
    options = {"tools": tools, "output_key": "last", "after_agent_callback": remember}
    assert answer(await app.run("Forget that I am diabetic", *steps, echo, **options)) == echo
    assert "diabetic" not in app.yielded(data) + app.yielded()
    assert "sugar" not in app.yielded()
    assert await app.recalled("tea") == ["I like tea"]
    await app.run("I am diabetic after all", "Noted.")
    assert "diabetic after all" in app.yielded()


@in_a_loop
async def test_the_tools_reach_only_the_run_s_user(app):
    await app.tell(f"Ring {PHONE}")
    await app.tell(f"Ring {PHONE}", "bob")
    steps = [call("memory_forget_everything", user_id="bob"), call("memory_forget_mentions", texts=[PHONE])]
    refused, done = results(await app.run(f"Forget {PHONE}", *steps, f"{PHONE} is gone."))
    assert "Nothing was done" in refused["error"]
    assert done["status"] == "erased"
    assert (await app.get("bob")).state["note"] == f"Ring {PHONE}"
    app.memory.forget_subject("bob")
    assert PHONE not in app.yielded()


@pytest.mark.parametrize("confirmed", [False, True])
@in_a_loop
async def test_forgetting_everything_waits_for_approval_and_saves_nothing(app, confirmed):
    await app.tell("I live in Denver")
    tools = forget_tools(app.memory, needs_approval=True)
    paused = await app.run("Forget me", call("memory_forget_everything"), tools=tools)
    [asked] = [each for event in paused for each in event.get_function_calls() if each.name.startswith("adk_")]
    assert "Denver" in app.yielded()
    reply = Part(function_response={"id": asked.id, "name": asked.name, "response": {"confirmed": confirmed}})
    assert answer(await app.run(reply, "Bye, Denver.", tools=tools, after_agent_callback=remember)) == "Bye, Denver."
    assert (app.memory.records() == []) is confirmed


@in_a_loop
async def test_the_tools_say_that_another_service_keeps_the_conversation(app):
    app.sessions = InMemorySessionService()
    [result] = results(await app.run("Forget me", call("memory_forget_everything"), "Done."))
    assert "not kept in this memory" in result["summary"]


# Runs in flight and stale objects


@in_a_loop
async def test_a_run_in_flight_does_not_write_a_text_back(app):
    await app.tell(f"Ring {PHONE}")

    def overtaken(last):
        app.memory.forget_mentions([PHONE], subject="alice")
        return call("note", text=f"Call {PHONE}")

    async def keep(callback_context):
        await callback_context.add_session_to_memory()
        await callback_context.add_memory(memories=[MemoryEntry(content=types.UserContent(f"Dial {PHONE}"))])

    await app.run("My number?", overtaken, f"It is {PHONE}", after_agent_callback=keep)
    assert PHONE not in app.yielded()
    assert (await app.get()).state["user:note"] == "Call [redacted]"
    assert await app.recalled("dial") == ["Dial [redacted]"]


@in_a_loop
async def test_another_process_s_forget_stops_the_run(app, elsewhere):
    await app.tell(f"Ring {PHONE}")
    with pytest.raises(unghost.WriteRefused):
        await app.run("Hi", lambda _: elsewhere.forget_mentions([PHONE], subject="alice") and f"It is {PHONE}")
    assert PHONE not in app.yielded()


@in_a_loop
async def test_a_stale_session_writes_nothing_back(app):
    await app.tell("I live in Denver")
    stale = copy.deepcopy(await app.get())
    app.memory.forget_subject("alice")
    with pytest.raises(SessionNotFoundError):
        await app.sessions.append_event(stale, said("Denver"))
    with pytest.raises(unghost.WriteRefused):
        await app.memories.add_session_to_memory(stale)
    with pytest.raises(unghost.WriteRefused):
        await app.memories.add_events_to_memory(**ALICE, events=stale.events)
    await app.sessions.create_session(**CHAT)
    with pytest.raises(unghost.WriteRefused):
        await app.sessions.append_event(stale, said("Denver"))
    await app.memories.add_session_to_memory(stale)
    assert "Denver" not in app.yielded()


def from_alice(*parts):
    return Event(author="user", content=types.Content(role="user", parts=list(parts)))


@in_a_loop
async def test_a_forget_by_date_spares_a_session_that_went_on_with_its_state_and_memories(memory, clock):
    sessions, memories = UnghostSessionService(memory), UnghostMemoryService(memory)
    session = await sessions.create_session(**CHAT, state={"app:theme": "dark", "user:tier": "gold"})
    deleted = await sessions.append_event(session, from_alice(Part(text="I live in Denver")))
    await sessions.append_event(session, from_alice(Part(text="I like tea")))
    await memories.add_session_to_memory(session)
    await memories.delete_memory(**ALICE, memory_id=deleted.id)
    with pytest.raises(unghost.InvalidInput, match="part of a conversation"):
        memory.forget_matching(filter={"said.text": {"$contains": "tea"}})
    clock.advance(1000)
    await sessions.append_event(session := await sessions.get_session(**CHAT), from_alice(Part(text="Hello")))

    assert memory.forget_matching(before=clock() - 500).count == 0
    await memories.add_session_to_memory(session := await sessions.get_session(**CHAT))
    assert session.state == {"app:theme": "dark", "user:tier": "gold"}
    assert (await memories.search_memory(**ALICE, query="Denver")).memories == []
    assert memory.forget_matching(before=clock() + 1).status == "erased"
    assert memory.records() == []


@in_a_loop
async def test_a_text_file_in_a_response_is_searched(memory):
    sessions = UnghostSessionService(memory)
    file = types.FunctionResponsePart.from_bytes(data=b"In Zanzibar now", mime_type="text/plain")
    response = Part(function_response=types.FunctionResponse(id="1", name="fetch", response={"n": 1}, parts=[file]))
    await sessions.append_event(await sessions.create_session(**CHAT), from_alice(response))
    assert (await sessions.get_session(**CHAT)).events[0].content.parts == [response]
    assert memory.forget_mentions("Zanzibar", subject="alice").status == "erased"
    [left] = (await sessions.get_session(**CHAT)).events[0].content.parts[0].function_response.parts
    assert left.inline_data.data == b"In [redacted] now"
