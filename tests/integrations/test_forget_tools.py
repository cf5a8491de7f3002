"""A person asks their agent to forget. The run answers, and nothing of the fact is stored afterwards."""

import asyncio
import json
import re
import runpy
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import pytest

import unghost

from support import ROOT, contents, copy_of, problems

pytest.importorskip("langgraph")
pytest.importorskip("agents")
pytest.importorskip("mcp")
pytest.importorskip("anthropic")

import agents
from agents.testing import ModelStep, ScriptedModel, assistant_message, function_call
from anthropic.lib.tools import ToolError
from langchain_core.messages import AIMessage, convert_to_messages, convert_to_openai_messages
from langchain_core.tools import tool
from langgraph.checkpoint.memory import InMemorySaver
from langgraph.graph import MessagesState
from langgraph.store.memory import InMemoryStore
from langgraph.types import Command

from unghost.integrations import openai
from unghost.integrations.anthropic import UnghostMemoryTool
from unghost.integrations.langgraph import GuardedStore, UnghostSaver, UnghostStore, forget_tools
from unghost.integrations.mcp.stores import OwnStore

from support.graphs import Agent, call, config, is_paired, left_in, user_of
from support.mcp import in_process

ALICE = {"namespace": "users/alice", "subjects": ["alice"]}
REFUND, REQUEST = "A refund of 40 euros is agreed.", "Please forget that I'm diabetic."
ECHO = "Done. I no longer know of your blood sugar, or that you're diabetic."
FACT = re.compile("diabet|insulin|blood sugar", re.IGNORECASE)
each_durability = pytest.mark.parametrize("durability", ["sync", "async", "exit"])


def revealing(found):
    return [each["id"] for each in found["candidates"] if FACT.search(each["text"])]


@pytest.fixture(autouse=True)
def people(memory, home):
    """Bob has the same condition, and must keep it. `people()` gives what is left of Alice's, in a backup too."""
    memory.write("health", "Takes insulin", **ALICE)
    memory.write("drink", "Green tea", **ALICE)
    memory.write("health", "Bob's diabetes", namespace="users/bob", subjects=["bob"])
    copies = []

    def left():
        copies.append(copy_of(home / "data"))
        return FACT.findall(left_in(home, *copies).replace("Bob's diabetes", ""))

    yield left
    assert memory.read("health", namespace="users/bob") == "Bob's diabetes"
    assert problems(memory) == []


def forget_it(memory, **scope):
    def judge(description, batch):
        return [each for each in batch if FACT.search(each.text) and "Bob" not in each.text]

    return memory.forget_about("that I am diabetic", judge=judge, **scope or {"subject": "alice"})


# LangGraph


@tool
def refund(order: int) -> str:
    """Refund an order."""
    return f"Order {order} is refunded."


class Summarised(MessagesState):
    summary: str


@pytest.fixture
def store(memory):
    return UnghostStore(memory, subjects=lambda namespace, key, value: [namespace[1]])


@pytest.fixture
def agent(memory, store):
    made = Agent(memory, [refund, *forget_tools(memory, subjects=user_of)], store=store, state=Summarised)
    made.say("I'm diabetic.")
    made.say("And my order?", REFUND)
    return made


def finding():
    return [
        call("memory_find", description="that the user is diabetic"),
        lambda found: call("memory_forget_found", ids=revealing(found)),
    ]


@each_durability
@pytest.mark.parametrize("asynchronous", [False, True])
def test_a_graph_forgets_a_fact_answers_and_goes_on(memory, agent, people, durability, asynchronous):
    outcomes = []
    assert people()
    given = agent.given(REQUEST, [*finding(), lambda outcome: outcomes.append(outcome) or ECHO], config())
    if asynchronous:
        state = asyncio.run(agent.graph.ainvoke(given, config(), durability=durability))
    else:
        state = agent.graph.invoke(given, config(), durability=durability)
    assert (state["messages"][-1].content, outcomes[0]["status"]) == (ECHO, "erased")
    assert "was not found and chosen stays" in outcomes[0]["summary"]
    assert people() == []
    agent.say("Thanks.")
    assert agent.texts()[:5] == ["[redacted]", "Noted.", "And my order?", REFUND, "[redacted]"]
    assert (json.loads(agent.texts()[-4])["status"], agent.texts()[-2:]) == ("erased", ["Thanks.", "Noted."])
    assert is_paired(agent.messages())
    assert contents(memory, "users/alice") == {"users/alice/drink": "Green tea"}


@each_durability
def test_what_the_run_does_besides_is_kept_and_its_notes_are_cleaned(memory, agent, store, people, durability):
    def note(_):
        store.put(("users", "alice"), "note", {"text": "Wants a call back. Is diabetic."})
        store.put(("users", "alice"), "diabetes", {"text": "Type 1"})
        return {"summary": "Refunded. Asked us to drop her diabetes.", "messages": [AIMessage(ECHO)]}

    agent.say(REQUEST, call("refund", order=7), *finding(), call("refund", order=8), note, durability=durability)
    assert people() == []
    assert {"Order 7 is refunded.", "Order 8 is refunded."} <= set(agent.texts())
    assert agent.graph.get_state(config()).values["summary"] == "Refunded. [redacted]"
    assert memory.read("note", namespace="users/alice") == {"text": "Wants a call back. [redacted]"}
    assert memory.read("diabetes", namespace="users/alice") is None


def test_a_summary_in_the_state_is_a_candidate(memory, agent, people):
    agent.say("Sum up.", lambda _: {"summary": "She watches her blood sugar.", "messages": [AIMessage("Done.")]})
    agent.say(REQUEST, *finding(), ECHO)
    assert people() == []


def test_a_request_that_is_confirmed_in_a_later_run_goes_too(memory, agent, people):
    ids = []
    agent.say(REQUEST, finding()[0], lambda found: ids.extend(revealing(found)) or "Shall I drop the insulin note?")
    later = Agent(memory, forget_tools(memory, subjects=user_of), state=Summarised)
    later.say("Yes.", call("memory_forget_found", ids=ids), ECHO)
    assert people() == []
    assert REFUND in later.texts()


@each_durability
def test_choosing_none_takes_only_the_request(memory, agent, home, durability):
    script = [call("memory_find", description="her asthma"), call("memory_forget_found")]
    summary = agent.say("Forget my asthma.", *script, lambda outcome: outcome["summary"], durability=durability)
    assert summary.startswith("Nothing stored earlier was chosen")
    assert "asthma" not in left_in(home)
    assert (agent.texts()[0], len(contents(memory, "users/alice"))) == ("I'm diabetic.", 2)


@each_durability
@pytest.mark.parametrize("name", ["memory_forget_mentions", "memory_forget_found"])
def test_a_text_goes_from_the_request_the_arguments_and_the_echo(agent, home, durability, name):
    agent.say("Ring me on 303-555-0142 after six.")
    answer = agent.say(
        "Forget 303 555 0142.", call(name, texts=["3035550142"]), "Gone: 303.555.0142", durability=durability
    )
    assert answer == "Gone: 303.555.0142"
    assert not re.search("555.?0142", left_in(home))
    assert "Ring me on [redacted] after six." in agent.texts()


@each_durability
def test_forgetting_everything_answers_and_saves_nothing(memory, agent, store, durability):
    def answer(outcome):
        store.put(("users", "alice"), "note", {"text": "Asked to be forgotten"})
        return outcome["status"]

    assert agent.say("Forget me.", call("memory_forget_everything"), answer, durability=durability) == "erased"
    assert list(contents(memory)) == ["users/bob/health"]
    agent.say("Hello again.")
    assert agent.texts() == ["Hello again.", "Noted."]


def test_a_thread_that_is_nobodys_stays_valid_and_the_answer_says_that_it_stays(memory):
    with pytest.warns(UserWarning, match="will not reach"):
        agent = Agent(memory, forget_tools(memory, subjects=user_of), saver=UnghostSaver(memory))
    summary = agent.say("Forget me.", call("memory_forget_everything"), lambda each: each["summary"], durability="sync")
    assert "This leaves out" in summary
    assert (is_paired(agent.messages()), len(agent.messages())) == (True, 4)


@pytest.mark.parametrize("approved", [True, False, "no"])
def test_a_graph_can_ask_for_approval(memory, approved):
    agent = Agent(memory, forget_tools(memory, subjects=user_of, needs_approval=True))
    agent.say("Forget me.", call("memory_forget_everything"))
    assert agent.graph.get_state(config()).interrupts[0].value["tool"] == "memory_forget_everything"
    assert len(contents(memory, "users/alice")) == 2
    answer = agent.say(Command(resume=approved), str)
    assert ("erased" in answer, contents(memory, "users/alice") == {}) == (approved is True, approved is True)


def test_the_tools_reach_only_the_bound_user(memory, agent):
    def seen(*script, user="alice"):
        return agent.say("Hello.", *script, str, at=config(f"of {user}", user))

    assert "Bob" not in seen(call("memory_find", description="diabetes")) + seen(call("memory_about_me"))
    bobs, *_ = re.findall(r"'id': '(\w+)'", seen(call("memory_find", description="diabetes"), user="bob"))
    assert "Nothing was forgotten" in seen(call("memory_forget_found", ids=[bobs]))
    for name in ("subject", "subjects", "user_id", "config"):
        assert "takes only" in seen(call("memory_forget_everything", **{name: "bob"}))
    agent.say("Hello.", call("memory_forget_everything"), str, at={"configurable": {"thread_id": "chat"}})
    assert "not known whose data" in agent.texts()[-1]
    assert memory.receipts() == []


def test_what_is_known_about_me(memory, agent, people):
    listed = []
    agent.say("What do you know?", call("memory_about_me"), lambda known: listed.extend(known["memories"]) or "Much.")
    assert [each["text"] for each in listed[:4]] == ["Green tea", "Takes insulin", "I'm diabetic.", "Noted."]
    forget_it(memory)
    assert people() == []


@each_durability
@pytest.mark.parametrize("scope", [{"subject": "alice"}, {"everywhere": True}])
def test_another_run_in_flight_finishes_and_cannot_save_it_again(memory, agent, store, people, durability, scope):
    def overtaken(_):
        forgetting = threading.Thread(target=forget_it, args=[memory], kwargs=scope)
        forgetting.start()
        forgetting.join()
        store.put(("users", "alice"), "again", {"text": "Needs insulin daily"})
        return "Try the salad. It suits a diabetic."

    agent.say("What shall I eat?", overtaken, durability=durability)
    assert people() == []
    assert agent.texts()[-2:] == ["What shall I eat?", "Try the salad. [redacted]"]
    agent.say("You may remember that I'm diabetic.")
    assert agent.texts()[-2] == "You may remember that I'm diabetic."


@pytest.mark.parametrize("scope", [{"subject": "alice"}, {"everywhere": True}])
def test_a_strangers_run_is_left_alone(memory, elsewhere, agent, scope):
    for forgetting in (elsewhere, memory):
        memory.write("health", "Takes insulin", **ALICE)
        agent.say("Hi", lambda _, m=forgetting: forget_it(m, **scope) and "Bob's diabetes", at=config("his", "bob"))
    assert agent.texts(config("his", "bob")) == ["Hi", "Bob's diabetes"] * 2


@each_durability
@pytest.mark.parametrize("scope", [{"subject": "alice"}, {"everywhere": True}])
def test_a_run_that_another_process_overtakes_is_refused(elsewhere, agent, people, durability, scope):
    with pytest.raises(unghost.WriteRefused):
        agent.say("What shall I eat?", lambda _: forget_it(elsewhere, **scope) and ECHO, durability=durability)
    assert people() == []
    assert agent.say("Hello?") == "Noted."


def test_the_store_is_kept_clean_under_another_checkpointer_and_so_is_a_guarded_one(memory, home, store):
    def note(into):
        return lambda _: into.put(("users", "alice"), "note", {"text": "Is diabetic."}) or "Done."

    tools = forget_tools(memory, subjects=user_of)
    Agent(memory, tools, saver=InMemorySaver()).say(REQUEST, *finding(), note(store))
    assert store.get(("users", "alice"), "note").value == {"text": "[redacted]"}
    with GuardedStore(InMemoryStore(), home=home.with_name("guard")) as guarded:
        Agent(memory, tools).say(REQUEST, *finding(), note(guarded))
        assert guarded.get(("users", "alice"), "note").value == {"text": "[redacted]"}


def test_the_example_runs_on_a_providers_client(monkeypatch, capsys):
    """The provider is a server on loopback, which answers as the example's script does."""
    pytest.importorskip("langchain_openai")
    example = ROOT / "examples/support_agent.py"
    script, offered = runpy.run_path(str(example))["script"], set()

    class Provider(BaseHTTPRequestHandler):
        def do_POST(self):
            asked = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            offered.update(each["function"]["name"] for each in asked["tools"])
            *earlier, last = messages = convert_to_messages(asked["messages"])
            last.name = earlier[-1].tool_calls[0]["name"] if last.type == "tool" else None
            choices = [{"index": 0, "message": convert_to_openai_messages(script(messages))}]
            self.send_response(200 if is_paired(messages) else 400)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(json.dumps({"choices": choices}).encode())

    with HTTPServer(("127.0.0.1", 0), Provider) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        monkeypatch.setenv("OPENAI_BASE_URL", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OPENAI_API_BASE", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("OPENAI_API_KEY", "none")
        monkeypatch.setattr("sys.argv", ["support_agent.py", "openai:scripted"])
        try:
            runpy.run_path(str(example), run_name="__main__")
        finally:
            server.shutdown()
    assert re.findall(r"condition\? (\w+)", capsys.readouterr().out) == ["Yes", "No", "No"]
    assert len(offered) == 6


# OpenAI Agents


class Session:
    def __init__(self, memory, **options):
        self.session = openai.UnghostSession("chat", memory, **ALICE)
        self._tools = openai.forget_tools(memory, subjects=["alice"], **options)
        self._calls = 0

    def agent(self, *script):
        def step(each):
            def respond(request):
                last = request.input[-1].get("output", "")
                made = each(json.loads(last) if last.startswith("{") else last) if callable(each) else each
                if isinstance(made, str):
                    return [assistant_message(made)]
                self._calls += 1
                [asked] = made.tool_calls
                return [function_call(asked["name"], asked["args"], call_id=f"call-{self._calls}")]

            return ModelStep.respond(respond)

        return agents.Agent(name="Assistant", model=ScriptedModel(list(map(step, script))), tools=self._tools)

    def say(self, text, *script, streamed=False):
        async def run():
            if not streamed:
                return await agents.Runner.run(self.agent(*script), text, session=self.session)
            result = agents.Runner.run_streamed(self.agent(*script), text, session=self.session)
            async for _ in result.stream_events():
                pass
            return result

        return asyncio.run(run())

    def items(self):
        return asyncio.run(self.session.get_items())


@pytest.fixture
def session(memory):
    made = Session(memory)
    made.say("I'm diabetic.", "Noted.")
    made.say("And my order?", REFUND)
    return made


@pytest.mark.parametrize("streamed", [False, True])
def test_a_session_forgets_a_fact_answers_and_goes_on(session, people, streamed):
    assert people()
    assert session.say(REQUEST, *finding(), ECHO, streamed=streamed).final_output == ECHO
    assert people() == []
    session.say("Thanks.", "Welcome.")
    items = session.items()
    assert REFUND in repr(items)
    assert [each["type"] for each in items if "call_id" in each] == ["function_call", "function_call_output"] * 2
    assert {each["arguments"] for each in items if "arguments" in each} == {"{}"}
    assert items[-3]["content"][0]["text"] == "[redacted]"


def test_a_session_does_not_save_a_text_again_in_the_tools_arguments(session, home):
    session.say("Forget 'diabetic'.", call("memory_forget_mentions", texts=["diabetic"]), "I dropped diabetic.")
    assert "diabetic" not in left_in(home)
    assert session.items()[0]["content"] == "I'm [redacted]."


def test_a_session_that_is_overtaken(memory, elsewhere, session, people):
    session.say("What shall I eat?", lambda _: forget_it(memory) and "Salad. It suits a diabetic.")
    assert session.items()[-1]["content"][0]["text"] == "Salad. [redacted]"
    memory.write("health", "Takes insulin", **ALICE)
    with pytest.raises(unghost.WriteRefused):
        session.say("And drink?", lambda _: forget_it(elsewhere) and ECHO)
    assert people() == []


@pytest.mark.parametrize("approved", [True, False, None])
def test_a_session_forgets_everything_after_the_sdks_approval(memory, approved):
    session = Session(memory, needs_approval=approved is not None)
    result = session.say("Forget me.", call("memory_forget_everything"), "Done.")
    if approved is not None:
        assert memory.receipts() == []
        state = result.to_state()
        (state.approve if approved else state.reject)(result.interruptions[0])
        result = asyncio.run(agents.Runner.run(result.last_agent, state, session=session.session))
    assert result.final_output == "Done."
    assert (contents(memory, "users/alice") == {}) is (approved is not False)


def test_a_tool_call_that_goes_whole_keeps_its_result(memory, session):
    session.say("Hello.", call("memory_find", description="Alder Lane"), "None.")
    memory.forget_mentions("Alder Lane", subject="alice", redact=False)
    assert [each["type"] for each in session.items() if "call_id" in each] == ["function_call", "function_call_output"]


@pytest.mark.parametrize("name", ["memory_forget_everything", "memory_forget_found"])
@pytest.mark.parametrize("ours", [True, False])
def test_the_answer_says_when_the_conversation_is_kept_elsewhere(memory, name, ours):
    script = [call(name), lambda outcome: outcome["summary"]]
    graph = Agent(memory, forget_tools(memory, subjects=user_of), saver=None if ours else InMemorySaver())
    session = Session(memory)
    session.session = session.session if ours else agents.SQLiteSession("chat")
    summaries = [graph.say(REQUEST, *script), session.say(REQUEST, *script).final_output]
    assert ["any saved copy of it stays" in each for each in summaries] == [not ours] * 2


# MCP and Anthropic's memory tool


def test_over_mcp(memory, clock, people):
    memory.write("health", "Bob's diabetes", namespace="users/alice/below")
    with in_process(OwnStore(memory, max_records=3), "users/alice", ["alice"]) as client:
        found = client("find", description="that the user is diabetic")
        assert ([each["source"] for each in found["candidates"]], found["unseen"]) == (["health", "drink"], 0)
        outcome = client("forget_found", ids=revealing(found))
        assert "any saved copy of it stays" in outcome["summary"]
        assert client("forget_status", receipt_id=outcome["receipt_id"])["status"] == "erased"
        assert "forgotten a short while ago" in client.refusal("write", key="again", value="Is diabetic")
        client("write", key="bus", value="Takes the bus")
        assert people() == []
        clock.advance(15 * 60)
        client("write", key="again", value="Is diabetic")
        assert [each["source"] for each in client("about_me")["memories"]] == ["again", "bus", "drink"]
        assert client("forget_everything")["count"] == 3
    assert list(contents(memory, "users/alice")) == ["users/alice/below/health"]


def test_over_mcp_everything_takes_the_namespaces_key_where_nothing_is_below(memory):
    with in_process(OwnStore(memory, max_records=1), "users/alice", ["alice"]) as client:
        ids = [each["id"] for each in client("find", description="anything")["candidates"]]
        assert "the limit is 1" in client.refusal("forget_found", ids=ids)
        assert client("forget_everything")["count"] == 2
    assert memory.receipts()[0].checked[1].result.startswith("3 of 3 keys")


def test_a_memory_file_loses_a_line_and_the_tool_cannot_save_it_again(memory, elsewhere, people):
    files = UnghostMemoryTool(memory, **ALICE)

    def create(name, text):
        return files.call({"command": "create", "path": f"/memories/{name}", "file_text": text})

    create("notes.md", f"# Notes\n- Is diabetic\n- {REFUND}\n")
    create("health.md", "Insulin at six")
    forget_it(memory)
    assert [each.value["text"] for each in memory.records("users/alice/anthropic-memory")] == [f"# Notes\n- {REFUND}\n"]
    with pytest.raises(ToolError, match="short while ago"):
        create("again.md", "Is diabetic")
    assert people() == []
    elsewhere.forget_mentions("Green tea", subject="alice")
    with pytest.raises(ToolError, match="Read the memory again"):
        create("drinks.md", "Coffee")
    assert "created" in create("drinks.md", "Coffee")
