"""A LangGraph agent whose model follows a script, and a reader of all that a thread's records hold."""

import base64
import json
import uuid
from contextlib import suppress

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.graph import START, MessagesState, StateGraph
from langgraph.prebuilt import ToolNode, tools_condition

from unghost.integrations.langgraph import UnghostSaver

from .reader import payloads


def user_of(config):
    return [config["configurable"]["user_id"]]


def config(thread="chat", user="alice"):
    return {"configurable": {"thread_id": thread, "user_id": user}}


def call(name, **arguments):
    return AIMessage("", tool_calls=[{"name": name, "args": arguments, "id": uuid.uuid4().hex}])


class Agent:
    """Each step of a script is a text, a message, or a function from the last message's JSON to one of those."""

    def __init__(self, memory, tools=(), *, store=None, saver=None, state=MessagesState):
        self.saver, self._scripts = saver or UnghostSaver(memory, subjects=user_of), {}
        builder = StateGraph(state).add_node("model", self._model).add_node("tools", ToolNode(list(tools)))
        builder.add_edge(START, "model").add_conditional_edges("model", tools_condition).add_edge("tools", "model")
        self.graph = builder.compile(checkpointer=self.saver, store=store)

    def _model(self, state, config):
        step, last = self._scripts[config["configurable"]["thread_id"]].pop(0), state["messages"][-1]
        if callable(step):
            is_json = isinstance(last, ToolMessage) and last.content.startswith("{")
            step = step(json.loads(last.content) if is_json else last.content)
        return step if isinstance(step, dict) else {"messages": [AIMessage(step) if isinstance(step, str) else step]}

    def given(self, text, script, at):
        self._scripts[at["configurable"]["thread_id"]] = list(script or ["Noted."])
        return {"messages": [("user", text)]} if isinstance(text, str | list) else text

    def say(self, text, *script, at=None, **options):
        """Return the run's last message."""
        at = at or config()
        return self.graph.invoke(self.given(text, script, at), at, **options)["messages"][-1].content

    def messages(self, at=None):
        return self.graph.get_state(at or config()).values.get("messages", [])

    def texts(self, at=None):
        return [message.content for message in self.messages(at)]


def is_paired(messages):
    calls = [each["id"] for message in messages for each in getattr(message, "tool_calls", ())]
    return calls == [message.tool_call_id for message in messages if isinstance(message, ToolMessage)]


def decoded(value):
    if isinstance(value, dict | list):
        return b" ".join(map(decoded, [*value, *value.values()] if isinstance(value, dict) else value))
    with suppress(ValueError):
        return str(value).encode() + base64.b64decode(str(value), validate=True)
    return str(value).encode()


def left_in(home, *copies):
    """Return all that the live keys yield from the data and from these copies of it, base64 too."""
    found = [each for data in (home / "data", *copies) for each in payloads(data, home / "keys", try_every_key=False)]
    return decoded([[each["key"], _parsed(each["value"])] for each in found]).decode(errors="replace")


def _parsed(value):
    with suppress(ValueError):
        return json.loads(value)
    return value  # A guard's own record.
