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

from unghost.errors import Error, InvalidInput, WriteRefused
from unghost.integrations.mcp import tools
from unghost.integrations.mcp.stores import Store
from unghost.integrations.mcp.tenants import Tenant

MAX_REQUEST = 1 << 20

Context = ServerRequestContext[Any, Any]

_log = logging.getLogger(__name__)


def build(store: Store, tenant_of: Callable[[Context], Tenant]) -> Server[Any]:
    offered = {tool.name: tool for tool in tools.offered(store)}
    described = [tool.described() for tool in offered.values()]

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


def _call(tool: tools.Tool, store: Store, tenant: Tenant, arguments: dict[str, Any] | None) -> types.CallToolResult:
    try:
        answer = msgspec.json.encode(tool.run(store, tenant, _checked(tool, arguments or {})))
    except (InvalidInput, WriteRefused) as error:
        return _failure(str(error))
    except Exception as error:  # noqa: BLE001 - Only our own errors are known to quote no data.
        reason = str(error) if isinstance(error, Error) else f"An unexpected {type(error).__name__} was raised."
        _log.error("%s failed: %s", tool.name, reason)
        return _failure(f"{tool.name} failed. {reason}")
    return types.CallToolResult(
        content=[types.TextContent(text=answer.decode())], structured_content=msgspec.json.decode(answer)
    )


def _checked(tool: tools.Tool, arguments: dict[str, Any]) -> Any:
    known = tool.takes.__struct_fields__
    if arguments.keys() - set(known):
        raise InvalidInput(f"{tool.name} takes only: {', '.join(known)}. Nothing was done.")
    try:
        return msgspec.convert(arguments, tool.takes)
    except msgspec.ValidationError as error:  # It names the argument and its type, and not the value.
        raise InvalidInput(f"{error}. Nothing was done.") from None


def _failure(reason: str) -> types.CallToolResult:
    return types.CallToolResult(content=[types.TextContent(text=reason)], is_error=True)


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
