"""Asking a real `unghost mcp` process one thing, with the SDK's own client."""

import asyncio
import os
import re
import subprocess
import sys
from contextlib import contextmanager

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client

_TOKEN = "0123456789abcdef" * 2


def _environment():
    """The client would pass on little of it, and without PYTHONPATH the server may be another copy of unghost."""
    return {name: value for name, value in os.environ.items() if not name.startswith("UNGHOST_")}


def _arguments(home, options):
    return ["-m", "unghost", "mcp", "--home", str(home), *options]


async def _ask(server, question):
    async with Client(server, read_timeout_seconds=60) as client:
        return await question(client)


def over_stdio(question, home, *options):
    """Start a server, and return what awaiting `question(client)` gives."""
    server = StdioServerParameters(command=sys.executable, args=_arguments(home, options), env=_environment())
    return asyncio.run(_ask(server, question))


@contextmanager
def serving_http(home):
    """Start a server on a free port of loopback, and give the URL that it announces."""
    command = [sys.executable, *_arguments(home, ["--http", "--port", "0"])]
    environment = _environment() | {"UNGHOST_MCP_TOKEN": _TOKEN}
    with subprocess.Popen(command, env=environment, stderr=subprocess.PIPE, text=True) as server:
        try:
            urls = (found[0] for line in server.stderr if (found := re.search(r"http://127\.0\.0\.1:\d+[/\w]*", line)))
            url = next(urls, None)
            assert url, "The server ended without announcing its URL."
            yield url
        finally:
            server.terminate()


def over_http(question, url):
    async def ask():
        headers = {"Authorization": f"Bearer {_TOKEN}"}
        async with httpx2.AsyncClient(headers=headers, trust_env=False, timeout=60) as http:
            return await _ask(streamable_http_client(url, http_client=http), question)

    return asyncio.run(ask())
