"""The tools on the SDK's low-level server.

Its `MCPServer` would parse a text value that looks like JSON, drop unknown arguments, and log errors with their input.
"""

import logging
from collections.abc import Callable
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio.to_thread
import msgspec
from mcp import MCPError, types
from mcp.server import Server, ServerRequestContext

from unghost.integrations.mcp import tools
from unghost.integrations.mcp.stores import Store
from unghost.integrations.mcp.tenants import Tenant
from unghost.integrations.tools import Tool

MAX_REQUEST = 1 << 20

Context = ServerRequestContext[Any, Any]


def build(store: Store, tenant_of: Callable[[Context], Tenant]) -> Server[Any]:
    offered = {tool.name: tool for tool in tools.offered(store)}
    described = list(map(tools.described, offered.values()))

    async def list_tools(context: Context, params: types.PaginatedRequestParams | None) -> types.ListToolsResult:
        return types.ListToolsResult(tools=described)

    async def call_tool(context: Context, params: types.CallToolRequestParams) -> types.CallToolResult:
        if params.name not in offered:
            raise MCPError(code=types.INVALID_PARAMS, message=f"The tools are: {', '.join(offered)}.")
        # A thread is not cancelled, so a forget runs to its end even if the client goes away.
        call = partial(_call, tool := offered[params.name], store, tenant_of(context), params.arguments)
        return await (store.writing(call) if tool.takes is tools.WriteArguments else anyio.to_thread.run_sync(call))

    server: Server[Any] = Server(
        "unghost",
        version=version("unghost"),
        instructions=tools.INSTRUCTIONS,
        on_list_tools=list_tools,
        on_call_tool=call_tool,
    )
    server.middleware.clear()  # The SDK's tracing, which would record the text of exceptions.
    return server


def _call(tool: Tool, store: Store, tenant: Tenant, arguments: dict[str, Any] | None) -> types.CallToolResult:
    answer, worked = tool.call(partial(tools.Call, store, tenant), arguments or {})
    content: list[types.ContentBlock] = [types.TextContent(text=answer)]
    if not worked:
        return types.CallToolResult(content=content, is_error=True)
    return types.CallToolResult(content=content, structured_content=msgspec.json.decode(answer))


# Keeping requests out of the log. A client saves the server's standard error in a file that no forget reaches.


def withhold_foreign_messages() -> None:
    """For the whole process. What another package logs or warns of may quote a value, so only its place is kept.

    It is done where records are made, since a package may have handlers of its own.
    """
    make = logging.getLogRecordFactory()

    def without_text(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make(*arguments, **options)
        if str(record.name).partition(".")[0] != "unghost":
            raised = f", {record.exc_info[0].__name__}" if record.exc_info and record.exc_info[0] else ""
            record.msg = f"{record.levelname} from {record.name}, line {record.lineno}{raised} (text withheld)"
            record.args = record.exc_info = record.stack_info = None
        return record

    logging.setLogRecordFactory(without_text)
    logging.captureWarnings(True)
    logging.basicConfig(level=logging.WARNING, format="unghost: %(message)s", force=True)
