"""Serving one tenant over standard input and output."""

import re
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, BinaryIO, cast

import anyio
import anyio.to_thread
from mcp import types
from mcp.server import Server
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage

from unghost.integrations.mcp.server import MAX_REQUEST, build
from unghost.integrations.mcp.stores import Store
from unghost.integrations.mcp.tenants import Tenant

# A request that is too large is never parsed, but without its id the client would wait for ever.
# Beside `params` a request has only short fields, so the id is near one of its ends.
_END = 1024
_ID = rb'"id"\s*:\s*(-?[0-9]{1,18}|"[^"\\]*")\s*'
_OTHER = rb'"(?:jsonrpc|method)"\s*:\s*"[^"]*"\s*'
_ID_FIRST = re.compile(rb"\s*\{\s*(?:" + _OTHER + rb",\s*)*" + _ID + rb",")
_ID_LAST = re.compile(rb",\s*" + _ID + rb"(?:,\s*" + _OTHER + rb")*\}\s*$")


def serve(store: Store, tenant: Tenant) -> None:
    # Python would wait for the thread that reads the input. The store survives being stopped at any instant.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    anyio.run(_run, build(store, lambda context: tenant), sys.stdin.buffer)


async def _run(server: Server[Any], source: BinaryIO) -> None:
    async def refuse(reply: types.JSONRPCError) -> None:
        await replies.send(SessionMessage(reply))

    # The SDK only iterates over its input, and by itself would take a line of any length.
    async with stdio_server(cast("anyio.AsyncFile[str]", _lines(source, refuse))) as (requests, replies):
        await server.run(requests, replies, server.create_initialization_options())


async def _lines(source: BinaryIO, refuse: Callable[[types.JSONRPCError], Awaitable[None]]) -> AsyncIterator[str]:
    while line := await anyio.to_thread.run_sync(_next_line, source):
        if isinstance(line, bytes):
            yield line.decode(errors="replace")
        else:
            await refuse(line)


def _next_line(source: BinaryIO) -> bytes | types.JSONRPCError:
    line = source.readline(MAX_REQUEST + 1)
    if len(line.removesuffix(b"\n")) <= MAX_REQUEST:
        return line
    start, end = line[:_END], line[-_END:]
    while not end.endswith(b"\n") and (rest := source.readline(MAX_REQUEST)):
        end = (end + rest)[-_END:]
    found = _ID_FIRST.match(start) or _ID_LAST.search(end)
    reason = f"The request is larger than {MAX_REQUEST >> 20} MiB. Nothing was done."
    error = types.ErrorData(code=types.INVALID_REQUEST, message=reason)
    return types.JSONRPCError(jsonrpc="2.0", id=_id(found[1]) if found else None, error=error)


def _id(written: bytes) -> int | str:
    return written[1:-1].decode(errors="replace") if written.startswith(b'"') else int(written)
