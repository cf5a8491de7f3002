"""Talking to the MCP server with the SDK's own client, from tests that are not async."""

import json
from contextlib import contextmanager

from anyio.from_thread import start_blocking_portal
from mcp import Client

from unghost.integrations.mcp.server import build
from unghost.integrations.mcp.tenants import tenant


class Agent:
    def __init__(self, portal, client):
        self._portal, self._client = portal, client

    def tools(self):
        return {tool.name: tool for tool in self._portal.call(self._client.list_tools).tools}

    def result(self, tool, **arguments):
        return self._portal.call(self._client.call_tool, f"memory_{tool}", arguments)

    def __call__(self, tool, **arguments):
        """The client has checked the answer against the tool's schema."""
        result = self.result(tool, **arguments)
        assert not result.is_error, result.content
        assert json.loads(result.content[0].text) == result.structured_content
        return result.structured_content

    def refusal(self, tool, **arguments):
        result = self.result(tool, **arguments)
        assert (result.is_error, result.structured_content) == (True, None)
        return result.content[0].text

    def keys(self, tool="list", **arguments):
        return [item["key"] for item in self(tool, **arguments)["items"]]


@contextmanager
def connected(server, **options):
    client = Client(server, read_timeout_seconds=60, **options)
    with start_blocking_portal() as portal, portal.wrap_async_context_manager(client):
        yield Agent(portal, client)


def in_process(store, namespace, subjects=None):
    return connected(build(store, lambda context: tenant(namespace, subjects)))
