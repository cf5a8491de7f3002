"""The forget tools, for a LangGraph agent."""

from collections.abc import Callable
from functools import partial
from typing import Any

from langchain_core.runnables import RunnableConfig, ensure_config
from langchain_core.tools import BaseTool
from langgraph.types import interrupt

from unghost import AsyncMemory, Memory
from unghost.errors import InvalidInput
from unghost.extension import Extension, Person
from unghost.integrations import tools
from unghost.integrations.langgraph import callers
from unghost.integrations.langgraph.config import Subjects, configurable, subjects_of

_QUESTION = {"tool": tools.EVERYTHING, "question": "Forget all that is stored about you? This cannot be undone."}
_DECLINED = "The user did not approve, so nothing was forgotten."


class _Tool(BaseTool):
    """Passes on every argument. A `StructuredTool` would drop one that the model named `config`, and then run."""

    call: Callable[[dict[str, Any]], str]

    def _run(self, /, **arguments: Any) -> str:
        return self.call(arguments)


def forget_tools(
    memory: Memory | AsyncMemory, *, subjects: Subjects, needs_approval: bool = False, embed_messages: bool = False
) -> list[BaseTool]:
    """Make the five tools. They reach the data of the `subjects` of the run's config, who must be that one user.

    With `needs_approval`, forgetting everything first interrupts the run, and goes on if it is resumed with True.
    """
    if not callable(subjects):
        raise InvalidInput("'subjects' must be a function from a run's config to a list of the user's own ids.")
    home = Extension(memory)

    def person(config: RunnableConfig) -> Person:
        own = subjects_of(config, subjects) or ()
        if run := callers.current_run(home):
            run.is_nested = "|" in configurable(config).get("checkpoint_ns", "")
        return Person(home, subjects=own, run=run, embed_messages=embed_messages)

    def made(tool: tools.Tool) -> BaseTool:
        def call(arguments: dict[str, Any]) -> str:
            if needs_approval and tool.name == tools.EVERYTHING and interrupt(_QUESTION) is not True:
                return _DECLINED
            own = tool if callers.saved_run(home) else tools.outside_the_conversation(tool)
            return tools.as_text(own, partial(person, ensure_config()), arguments)

        return _Tool(name=tool.name, description=tool.description, args_schema=tools.schema(tool.takes), call=call)

    return list(map(made, tools.FORGET_TOOLS))
