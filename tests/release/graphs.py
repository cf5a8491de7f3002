"""The graphs whose threads are in `release-557aa81.zip`. A thread resumes only on the graph that made it."""

from typing import Annotated, TypedDict

from langchain_core.messages import AIMessage, ToolMessage
from langgraph.channels.delta import DeltaChannel
from langgraph.graph import END, START, MessagesState, StateGraph
from langgraph.types import interrupt


class Support(MessagesState):
    order: str


def support_agent(saver):
    """Build an agent that looks an order up when asked for a refund, and then waits in a subgraph for approval.

    `note` runs beside that subgraph, so while the thread waits, its message is only a pending write.
    """

    def agent(state):
        asked = state["messages"][-1]
        if "refund" not in asked.text:
            return {"messages": [AIMessage("Noted.", id=f"{asked.id}-answer")]}
        call = {"name": "find_order", "args": {"phone": asked.text.split()[-1]}, "id": "call-1"}
        return {"messages": [AIMessage("", tool_calls=[call], id="lookup")]}

    def find_order(state):
        [call] = state["messages"][-1].tool_calls
        found = f"Order 7 belongs to {call['args']['phone']}."
        return {"messages": [ToolMessage(found, tool_call_id=call["id"], id="found")], "order": f"{found}\n" * 35}

    def note(state):
        return {"messages": [AIMessage(f"Checking. {state['messages'][-1].text}", id="note")]}

    def approve(state):
        answer = interrupt({"question": "Refund this?", "about": state["messages"][-1].text})
        return {"messages": [AIMessage(f"The refund is {answer}.", id="decision")]}

    review = StateGraph(Support).add_node(approve).add_edge(START, "approve").compile()
    builder = StateGraph(Support).add_node(agent).add_node(find_order).add_node(note).add_node("review", review)
    builder.add_edge(START, "agent")
    builder.add_conditional_edges("agent", lambda state: "find_order" if state["messages"][-1].tool_calls else END)
    builder.add_edge("find_order", "note")
    builder.add_edge("find_order", "review")
    return builder.compile(checkpointer=saver)


def _extend(entries, batches):
    return [*entries, *(entry for batch in batches for entry in batch)]


class Diary(TypedDict):
    entries: Annotated[list, DeltaChannel(_extend, snapshot_frequency=3)]


def diary(saver):
    """Build a graph whose state is rebuilt from the writes of earlier checkpoints."""
    builder = StateGraph(Diary).add_node("keep", lambda state: {})
    return builder.add_edge(START, "keep").compile(checkpointer=saver)
