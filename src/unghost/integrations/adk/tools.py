"""The forget tools as ADK's tools. They reach the data of the run's user, whom no argument can change."""

from typing import Any

import msgspec
from google.adk.tools.base_tool import BaseTool
from google.adk.tools.tool_context import ToolContext
from google.genai import types

from unghost import AsyncMemory, Memory
from unghost.extension import Person, in_thread
from unghost.integrations import tools
from unghost.integrations.adk import runs
from unghost.integrations.adk.places import Places, Subjects

_QUESTION = "Forget everything that is stored about this user? This cannot be undone."


class _Tool(BaseTool):
    def __init__(self, tool: tools.Tool, places: Places, *, asks: bool, embed_messages: bool) -> None:
        super().__init__(name=tool.name, description=tool.description)
        self._tool, self._places, self._asks, self._embed_messages = tool, places, asks, embed_messages

    def _get_declaration(self) -> types.FunctionDeclaration:
        schema = tools.schema(self._tool.takes)
        return types.FunctionDeclaration(name=self.name, description=self.description, parameters_json_schema=schema)

    async def check_require_confirmation(self, args: dict[str, Any], tool_context: ToolContext) -> bool:
        return self._asks

    async def run_async(self, *, args: dict[str, Any], tool_context: ToolContext) -> Any:
        if self._asks and tool_context.tool_confirmation is None:
            tool_context.request_confirmation(hint=_QUESTION)
            tool_context.actions.skip_summarization = True
            return {"error": "This needs the user's approval. Nothing has been forgotten."}
        if self._asks and not (tool_context.tool_confirmation and tool_context.tool_confirmation.confirmed):
            return {"error": "The user did not approve. Nothing was forgotten."}
        home, session = self._places.home, tool_context.session
        user = (session.app_name, session.user_id)
        # An agent that was called as a tool has a session of its own in memory, and is part of its caller's run.
        reading = runs.of_session(home, session) or runs.of_task(home, *user)

        def person() -> Person:
            run, subjects = reading.run if reading else None, self._places.subjects(*user)
            return Person(home, subjects=subjects, run=run, embed_messages=self._embed_messages)

        tool = self._tool if reading else tools.outside_the_conversation(self._tool)
        answer, worked = await in_thread(tool.call, person, args)
        return msgspec.json.decode(answer) if worked else {"error": answer}


def forget_tools(
    memory: Memory | AsyncMemory,
    *,
    subjects: Subjects | None = None,
    needs_approval: bool = False,
    embed_messages: bool = False,
) -> list[BaseTool]:
    """Make the five tools. They reach the data of `subjects(app_name, user_id)`, by default the run's user id.

    With `needs_approval`, the run pauses for ADK's tool confirmation before it forgets everything.
    """
    places = Places(memory, (), subjects)
    return [
        _Tool(tool, places, asks=needs_approval and tool.name == tools.EVERYTHING, embed_messages=embed_messages)
        for tool in tools.FORGET_TOOLS
    ]
