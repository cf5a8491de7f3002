"""Google ADK's services and the forget tools, driven by ADK's own runner on a scripted model."""

import asyncio
import copy
import inspect
import os
import socket
import time
from functools import partial, wraps

import pytest

import unghost

from support import copy_of
from support.reader import recoverable

os.environ.update(ADK_CAPTURE_MESSAGE_CONTENT_IN_SPANS="false", ADK_EXPERIMENTAL_TELEMETRY="false", NO_GCE_CHECK="true")
pytest.importorskip("google.adk")

from google.adk import Agent, Runner
from google.adk.apps import App as AdkApp
from google.adk.apps.app import EventsCompactionConfig
from google.adk.apps.llm_event_summarizer import LlmEventSummarizer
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
    asked, look_up = [], socket.getaddrinfo

    def refuse(*arguments, **options):
        if arguments[:1] == ("127.0.0.1",):  # The tests' own servers.
            return look_up(*arguments, **options)
        asked.append(arguments)
        raise OSError

    monkeypatch.setattr(socket, "getaddrinfo", refuse)
    monkeypatch.setattr("google.auth.default", refuse)
    yield
    assert asked == []


def in_a_loop(test):
    return wraps(test)(lambda **fixtures: asyncio.run(test(**fixtures)))


class Script(BaseLlm):
    """Each step is a text, a part, a response, or a function from the last part that it was sent to one."""

    model: str = "script"
    steps: list

    async def generate_content_async(self, llm_request, stream=False):
        step = self.steps.pop(0)
        step = step(llm_request.contents[-1].parts[-1]) if inspect.isfunction(step) else step
        yield step if isinstance(step, LlmResponse) else LlmResponse(content=types.ModelContent(step))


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

    async def run(self, message, *steps, user="alice", session="chat", tools=None, compaction=None, **options):
        tools = tools or [note, *forget_tools(self.memory)]
        agent = Agent(name="support", model=Script(steps=list(steps)), tools=tools, **options)
        services = {"session_service": self.sessions, "memory_service": self.memories}
        shop = AdkApp(name="shop", root_agent=agent, events_compaction_config=compaction)
        self.runner = runner = Runner(app=shop, auto_create_session=True, **services)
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
def backup(home):
    return partial(copy_of, home / "data")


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


# Files that cannot be searched

LATIN = f"Grüße, ring {PHONE}".encode("latin-1")


def fetch(where: str, tool_context):
    """Fetch a file."""
    file = Part.from_bytes(data=LATIN, mime_type="text/csv")
    if where == "state":
        tool_context.state["file"] = file
    return {"files": [{"file": file}]} if where == "result" else {}


@pytest.mark.parametrize("where", ["latin-1", "utf-16", "pdf", "result", "state", "response"])
@in_a_loop
async def test_a_file_that_cannot_be_searched_is_a_caution(app, where):
    if where == "response":
        file = types.FunctionResponsePart.from_bytes(data=LATIN, mime_type="text/plain")
        response = Part(function_response=types.FunctionResponse(name="fetch", response={}, parts=[file]))
        await app.sessions.append_event(await app.sessions.create_session(**CHAT), from_alice(response))
    elif where in ("result", "state"):
        await app.run("Fetch it", call("fetch", where=where), "Done.", tools=[fetch])
    else:
        data = PHONE.encode(where) if where == "utf-16" else LATIN
        await app.run(Part.from_bytes(data=data, mime_type="application/pdf" if where == "pdf" else "text/plain"), "Ok")
    receipt = app.memory.forget_mentions([PHONE], subject="alice")
    assert codes(receipt) == ["not-searched"]
    assert "attached file" in receipt.summary
    assert codes(app.memory.forget_about("my number", subject="alice", judge=lambda *_: [])) == ["not-searched"]


@in_a_loop
async def test_an_image_or_a_file_that_goes_is_no_caution(app):
    await app.run(Part.from_bytes(data=b"\x89PNG\0", mime_type="image/png"), "Nice.")
    await app.run(Part.from_bytes(data=LATIN, mime_type="text/plain"), "Noted.")
    receipt = app.memory.forget_about("file", subject="alice", judge=lambda _, c: [x for x in c if "plain" in x.text])
    assert receipt.status == "erased"
    assert "not-searched" not in codes(receipt)
    assert codes(app.memory.forget_mentions([PHONE], subject="alice")) == []


# The app's state


def sign(text: str, tool_context):
    """Sign the guest book."""
    tool_context.state["app:book"] = [*tool_context.state.get("app:book", []), text]


def codes(receipt):
    return [each.code for each in receipt.cautions]


@pytest.mark.parametrize("how", ["turn", "created", "deleted"])
@in_a_loop
async def test_forgetting_somebody_who_wrote_the_app_s_state_has_a_caution(app, how):
    if how == "created":
        await app.sessions.create_session(**CHAT, state={"app:book": [PHONE]})
    else:
        await app.run("Sign", call("sign", text=PHONE), "Done.", tools=[sign])
    if how == "deleted":
        await app.sessions.delete_session(**CHAT)
    await app.run("Sign", call("sign", text="Bob"), "Done.", tools=[sign], user="bob")
    await app.run("Hello", "Hi.", user="carol")
    assert codes(app.memory.forget_subject("carol")) == []
    assert "unattributed" in codes(app.memory.forget_mentions([PHONE], subject="alice"))
    assert "unattributed" in codes(app.memory.forget_about("number", subject="alice", judge=lambda *_: []))
    assert codes(app.memory.forget_namespace("adk/shop/alice", dry_run=True)) == ["unattributed"]
    assert codes(app.memory.forget_namespace("adk/shop/carol", dry_run=True)) == []
    for _ in range(2):
        assert codes(app.memory.forget_subject("alice")) == ["unattributed"]
    assert (await app.get("bob")).state == {"app:book": [PHONE, "Bob"]}
    assert app.memory.forget_mentions([PHONE], namespace="adk/shop").status == "erased"
    assert PHONE not in app.yielded()
    app.memory.forget("state", namespace="adk/shop")
    assert codes(app.memory.forget_subject("alice")) == []


@in_a_loop
async def test_app_state_whose_writers_are_not_known_is_a_caution_for_all_its_users(memory):
    sessions = UnghostSessionService(memory, namespace="eu")
    memory.write("state", {"v": 1, "state": {"book": [PHONE]}}, namespace="eu/adk/shop")
    await sessions.create_session(**CHAT)
    await sessions.create_session(app_name="shop", user_id="bob", state={"app:open": True})
    await sessions.create_session(app_name="bank", user_id="carol")
    assert codes(memory.forget_subject("alice")) == ["unattributed"]
    assert [each.count for each in memory.forget_subject("bob").cautions] == [1]
    assert codes(memory.forget_subject("carol")) == []


@in_a_loop
async def test_a_run_that_is_cleaned_takes_nothing_of_others_from_the_app_s_state(app):
    await app.run("Sign", call("sign", text="Bob of Denver"), "Done.", tools=[sign], user="bob")
    steps = [call("memory_forget_mentions", texts=["Denver"]), call("sign", text="Alice of Denver"), "Done."]
    await app.run("Forget Denver", *steps, tools=[sign, *forget_tools(app.memory)])
    assert (await app.get("bob")).state == {"app:book": ["Bob of Denver"]}


# Memories that were forgotten


def memories_only(request, found):
    return [each for each in found if each.namespace[-1] == "adk-memories" and "Denver" in each.text]


@pytest.mark.parametrize("elsewhere", [False, True])
@pytest.mark.parametrize("how", ["key", "namespace", "about", "delete"])
@in_a_loop
async def test_a_memory_that_was_forgotten_is_not_made_again(app, clock, how, elsewhere):
    app.memories = UnghostMemoryService(app.memory, sessions_elsewhere=elsewhere)
    app.sessions = InMemorySessionService() if elsewhere else app.sessions
    await app.run(f"I live in Denver, at {PHONE}", "Noted.", after_agent_callback=remember)
    [record] = [each for each in app.memory.records("adk/shop/alice/adk-memories") if "Denver" in str(each.value)]
    clock.now = max(clock(), time.time()) + 1
    if how == "key":
        app.memory.forget(record.key, namespace=record.namespace)
    elif how == "namespace":
        app.memory.forget_namespace(record.namespace)
    elif how == "about":
        app.memory.forget_about("Denver", subject="alice", judge=memories_only)
    else:
        await app.memories.delete_memory(**ALICE, memory_id=(await app.get()).events[0].id)
    await app.memories.add_session_to_memory(await app.get())
    assert await app.recalled("live") == []
    app.memory.forget_mentions([PHONE], subject="alice")
    await app.sessions.append_event(session := await app.get(), said("I live for tea", timestamp=clock() + 1))
    await app.memories.add_session_to_memory(session)
    assert await app.recalled("live") == ["I live for tea"]


@in_a_loop
async def test_what_is_left_of_a_redacted_event_is_remembered_again(app):
    await app.tell(f"Ring {PHONE} in Denver")
    for text, left in [(PHONE, "Ring [redacted] in Denver"), ("Denver", "Ring [redacted] in [redacted]")]:
        app.memory.forget_mentions([text], subject="alice")
        await app.memories.add_session_to_memory(await app.get())
        assert await app.recalled("ring") == [left]


@in_a_loop
async def test_another_service_s_events_from_before_a_user_was_forgotten_are_not_remembered(app, clock):
    app.memories = UnghostMemoryService(app.memory, sessions_elsewhere=True)
    app.memory.forget_subject("alice")
    events = [said("I live in Denver", timestamp=clock() - 1), said("I live for tea", timestamp=clock() + 1)]
    await app.memories.add_events_to_memory(**CHAT, events=events)
    assert await app.recalled("live") == ["I live for tea"]


# Other ways back


def summarizing(text):
    summarizer = LlmEventSummarizer(llm=Script(steps=[LlmResponse(content=said(text, "support").content)]))
    return EventsCompactionConfig(summarizer=summarizer, compaction_interval=1, overlap_size=1)


@pytest.mark.parametrize("how", ["mentions", "fact", "everything"])
@in_a_loop
async def test_the_summary_after_a_run_that_forgot_does_not_repeat_it(app, how):
    talk = "So it goes. " * 9  # ADK summarizes only what is longer than its last summary.
    await app.run("I am diabetic", talk, compaction=summarizing("She is diabetic."))
    assert "She is diabetic" in app.yielded()
    steps = {
        "mentions": [call("memory_forget_mentions", texts=["diabetic"])],
        "fact": [call("memory_find", description="being diabetic"), choose("diabetic")],
        "everything": [call("memory_forget_everything")],
    }
    await app.run("Forget that I am diabetic", *steps[how], talk, compaction=summarizing("She has a sugar illness."))
    assert "diabetic" not in app.yielded()
    assert "sugar" not in app.yielded()
    await app.run("Hello", talk, compaction=summarizing("She said hello."))
    assert "She said hello" in app.yielded()


@in_a_loop
async def test_an_agent_that_took_over_forgets_for_the_whole_run(app):
    await app.tell("I am diabetic")
    steps = [call("memory_find", description="being diabetic"), choose("diabetic"), "No sugar illness now."]
    clerk = Agent(name="clerk", model=Script(steps=steps), tools=forget_tools(app.memory), output_key="user:last")
    await app.run("Forget that I am diabetic", call("transfer_to_agent", agent_name="clerk"), sub_agents=[clerk])
    assert "diabetic" not in app.yielded()
    assert "sugar" not in app.yielded()
    clerk = Agent(name="clerk", model=Script(steps=["Hi."]))
    assert answer(await app.run("Hello", "Hi.", sub_agents=[clerk])) == "Hi."


@pytest.mark.parametrize("redact", [True, False])
@in_a_loop
async def test_a_rewind_brings_nothing_back_and_outlasts_a_forget(app, redact):
    await app.tell(f"Ring {PHONE}")
    for text in ("I like tea", "I like cocoa"):
        [first, *_] = await app.run(text, call("note", text=text), "Noted.")
        await app.runner.rewind_async(
            user_id="alice", session_id="chat", rewind_before_invocation_id=first.invocation_id
        )
        app.memory.forget_mentions([PHONE], subject="alice", redact=redact)
    await app.run("Hello", "Hi.", after_agent_callback=remember)
    assert PHONE not in app.yielded()
    assert await app.recalled("like") == []


@in_a_loop
async def test_a_session_runs_after_a_call_went_without_its_response(app):
    await app.run("Sign", call("sign", text=PHONE), "Done.", tools=[sign])
    await app.run("Hello", call("fetch", where=PHONE), "Done.", tools=[fetch])
    app.memory.forget_mentions([PHONE], subject="alice", redact=False)
    assert answer(await app.run("Hello", "Hi.")) == "Hi."


@in_a_loop
async def test_an_answer_s_tokens_go_with_its_text(app):
    tokens = types.LogprobsResult(chosen_candidates=[{"token": each} for each in ("In ", "Zan", "zi", "bar")])
    await app.run("Where?", LlmResponse(content=types.ModelContent("In Zanzibar"), logprobs_result=tokens))
    assert app.memory.forget_mentions(["Zanzibar"], subject="alice").status == "erased"
    assert "Zan" not in app.yielded()


@pytest.mark.parametrize("how", ["redacted", "whole", "in flight"])
@in_a_loop
async def test_a_run_does_not_go_on_from_the_provider_s_copy_after_a_forget(app, how):
    def reply(text):
        return LlmResponse(content=types.ModelContent(text), interaction_id="kept-by-the-provider")

    def overtaken(last):
        app.memory.forget_mentions([PHONE], subject="alice")
        return reply(f"It is {PHONE}")

    await app.run("Hello", reply("Hi."))
    assert (await app.get()).events[-1].interaction_id
    if how == "in flight":
        await app.run("My number?", overtaken)
    else:
        await app.run(f"Ring {PHONE}", reply("Noted."))
        app.memory.forget_mentions([PHONE], subject="alice", redact=how == "redacted")
    assert not any(each.interaction_id for each in (await app.get()).events)
    await app.run("Hello", reply("Hi."))
    assert (await app.get()).events[-1].interaction_id


# On PostgreSQL and Vault


@in_a_loop
async def test_two_machines_share_sessions_memories_and_forgets(cluster_home):
    opened = partial(unghost.open, cluster_home.home, keys=cluster_home.keys)
    with opened() as first, opened() as second:
        here, there = App(first, None), App(second, None)
        await here.tell(f"Ring {PHONE}")
        await there.run("Sign", call("sign", text="Bob"), "Done.", tools=[sign], user="bob")
        forgetting = call("memory_forget_mentions", texts=[PHONE])
        [result] = results(await there.run(f"Forget {PHONE}", forgetting, f"{PHONE} is gone."))
        assert result["status"] == "erased"
        await here.memories.add_session_to_memory(await here.get())
        assert await there.recalled("ring") == ["Ring [redacted]"]
        assert PHONE not in str([each.value for each in first.records()])
        assert codes(first.forget_subject("bob")) == ["unattributed"]
        assert codes(first.forget_subject("alice")) == []
        assert [each.key for each in second.records()] == ["state"]
