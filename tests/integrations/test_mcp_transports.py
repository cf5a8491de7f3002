"""`unghost mcp` as a process of its own, with the SDK's client over stdio and HTTP."""

import json
import re
import signal
import socket
import subprocess
import sys
from contextlib import asynccontextmanager, contextmanager

import pytest

pytest.importorskip("mcp")

import httpx2
from mcp import MCPError, StdioServerParameters
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

import unghost

from support import all_bytes, contents, copy_of, posix_only
from support.mcp import connected
from support.reader import recoverable
from support.stores import langgraph_sqlite
from support.vault import TOKEN

COMMAND = [sys.executable, "-m", "unghost", "mcp"]
ALICE, BOB = "a1" * 16, "b2" * 16
MIB = 1 << 20


@contextmanager
def over_stdio(home, *options, mode="auto"):
    server = StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], "--home", str(home), *options])
    with open(home.parent / "stderr", "a") as log, connected(stdio_client(server, log), mode=mode) as agent:
        yield agent


@asynccontextmanager
async def with_token(url, token):
    async with (
        httpx2.AsyncClient(headers={"Authorization": f"Bearer {token}"}, trust_env=False, timeout=60) as http,
        streamable_http_client(url, http_client=http) as streams,
    ):
        yield streams


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """One HTTP server for all the tests. When it ends, its log must have no token, name or value."""
    folder = tmp_path_factory.mktemp("http")
    lines = [{"token": ALICE, "namespace": "users/alice", "subjects": ["alice"]}, {"token": BOB, "namespace": "bob"}]
    (folder / "tokens").write_text("\n".join(map(json.dumps, lines)))
    options = ["--http", "--port", "0", "--tokens", folder / "tokens", "--allow-host", "memory.test"]
    with subprocess.Popen([*COMMAND, "--home", folder / "home", *options], stderr=subprocess.PIPE, text=True) as server:
        try:
            yield re.search(r"http://127\.0\.0\.1:\d+/mcp", server.stderr.readline())[0], folder / "home"
        finally:
            server.terminate()
        log = server.stderr.read()
    assert re.findall(f"Traceback|Denver|alice|{ALICE}", log) == []


def story(agent, home):
    """Write, find, copy, forget. Returns the forget's answer."""
    agent("write", key="tz", value="Lived in Denver")
    agent("write", key="tz", value="Left Denver")
    agent("write", key="drink", value="Green tea")
    assert (agent.keys("search", query="denver"), agent.keys()) == (["tz"], ["drink", "tz"])
    copy = copy_of(home / "data")
    assert "Left Denver" in recoverable(copy, home / "keys", try_every_key=False)

    outcome = agent("forget", key="tz")
    assert (outcome["status"], outcome["complete"], outcome["signals"]) == ("erased", True, [])
    assert not agent("read", key="tz")["found"]
    assert (agent.keys("search", query="denver"), agent.keys()) == ([], ["drink"])
    left = recoverable(copy, home / "keys", try_every_key=False)
    assert ("Green tea" in left, "Denver" in str(left), b"Denver" in all_bytes(home)) == (True, False, False)
    return outcome


def test_stdio_and_a_restart(home, cli):
    with over_stdio(home, "--ns", "users/alice", "--subject", "alice") as agent:
        outcome = story(agent, home)
        with pytest.raises(MCPError, match="larger than 1 MiB"):
            agent("write", key="big", value="Denver" * MIB)
        assert agent.keys() == ["drink"]
    with over_stdio(home, "--ns", "users/alice", "--no-subjects", mode="legacy") as agent:
        assert agent("forget_status", receipt_id=outcome["receipt_id"]) == outcome
        assert cli("receipts", outcome["receipt_id"], "--json").json["status"] == "erased"
        assert cli("forget", "--subject", "alice").code == 0
        assert agent.keys("search", query="tea") == []
    assert (home.parent / "stderr").read_text() == ""


def test_two_servers_on_a_cluster_share_writes_and_forgets(cluster_home):
    def server():
        settings = {"UNGHOST_HOME": cluster_home[0], "UNGHOST_KEYS": cluster_home[1], "VAULT_TOKEN": TOKEN}
        return connected(StdioServerParameters(command=COMMAND[0], args=[*COMMAND[1:], "--ns", "alice"], env=settings))

    with server() as one, server() as other:
        one("write", key="tz", value="Lived in Denver")
        one("write", key="drink", value="Green tea")
        assert other.keys("search", query="denver") == ["tz"]
        outcome = one("forget", key="tz")
        assert outcome["status"] == "erased"
        assert (other.keys("search", query="denver"), other.keys()) == ([], ["drink"])
        assert other("forget_status", receipt_id=outcome["receipt_id"]) == outcome


def test_stdio_survives_bad_lines_and_logs_none_of_them(home):
    def call(value):
        return {"method": "tools/call", "params": {"name": "memory_write", "arguments": {"key": "k", "value": value}}}

    hello = {"protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": {"name": "test", "version": "1"}}
    rpc = {"jsonrpc": "2.0"}
    at_the_limit = call("") | rpc | {"id": 5}
    at_the_limit = call("x" * (MIB - len(json.dumps(at_the_limit)))) | rpc | {"id": 5}
    with subprocess.Popen(COMMAND, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:

        def ask(message):
            server.stdin.write(b"Denver \xff\n\n" + json.dumps(message).encode() + b"\n")
            server.stdin.flush()
            return json.loads(server.stdout.readline())

        assert "result" in ask(rpc | {"id": 1, "method": "initialize", "params": hello})
        assert "error" in ask(rpc | {"id": "Denver", "method": "tools/call", "params": "Denver"})
        assert "error" in ask(rpc | {"id": 2, "method": "tools/call", "params": {"name": 1, "arguments": "Denver"}})
        # The TypeScript SDK puts the id last.
        assert ask(call({"a": "x" * 3 * MIB, "id": 9}) | rpc | {"id": "three"})["id"] == "three"
        assert ask({"id": 4} | rpc | call({"a": "x" * MIB, "id": 9}))["id"] == 4
        assert ask(rpc | call({"a": "x" * MIB, "id": 9}))["id"] is None
        assert ask(at_the_limit)["result"]["structuredContent"]["stored"]
        log = server.communicate()[1]
    assert (server.returncode, b"text withheld" in log, b"Denver" in log) == (0, True, False)
    with unghost.open(home) as memory:
        assert list(contents(memory)) == ["k"]


@posix_only
def test_ctrl_c_ends_a_server_that_waits_for_input(home):
    with subprocess.Popen(
        [*COMMAND, "--no-subjects"], stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    ) as server:
        server.stdin.write(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        server.stdin.flush()
        server.stdout.readline()
        server.send_signal(signal.SIGINT)
        assert (server.wait(60), server.stderr.read()) == (-signal.SIGINT, b"")


def test_stdio_on_a_guarded_store(home, tmp_path):
    with langgraph_sqlite.start(tmp_path / "app") as store:
        options = ["--ns", "users/alice", "--backend", store.url, "--purge", "--no-backups"]
        with over_stdio(home, *options) as agent:
            assert "JSON object" in agent.refusal("write", key="tz", value="text")
            agent("write", key="tz", value={"text": "Lives in Denver"})
            agent("write", key="drink", value={"text": "Prefers green tea"})
            assert agent.keys("search", query="living") == ["tz"]
            assert store.count_left([("Lives in Denver", None)]) == 1
            assert agent("forget", key="tz")["status"] == "erased"
            assert (agent.keys(), agent.keys("search", query="Denver")) == (["drink"], [])
        assert store.count_left([("Lives in Denver", None)]) == 0


def test_http_keeps_tenants_apart(served):
    url, home = served
    with connected(with_token(url, ALICE)) as alice, connected(with_token(url, BOB), mode="legacy") as bob:
        bob("write", key="tz", value="Europe/Oslo")
        outcome = story(alice, home)
        assert (bob("read", key="drink")["found"], bob("forget", key="drink")["status"]) == (False, "absent")
        assert (bob.keys(), bob.keys("search", query="tea"), alice.keys()) == (["tz"], [], ["drink"])
        unknown = bob.refusal("forget_status", receipt_id="0" * 32)
        assert bob.refusal("forget_status", receipt_id=outcome["receipt_id"]) == unknown
        assert alice("forget_status", receipt_id=outcome["receipt_id"]) == outcome
        with pytest.raises(MCPError):
            alice("write", key="big", value="x" * MIB)
    with unghost.open(home) as memory:
        assert [record.subjects for record in memory.records("users/alice")] == [("alice",)]


def test_the_client_cannot_connect_with_a_wrong_token(served):
    with pytest.raises(ExceptionGroup) as raised, connected(with_token(served[0], "c3" * 16)):
        pass
    assert raised.group_contains(MCPError)


@pytest.mark.parametrize(
    ("headers", "padding", "status"),
    [
        ({}, 0, 200),
        ({"Host": "memory.test", "Origin": "https://memory.test"}, 0, 200),
        ({"Authorization": None}, 0, 401),
        ({"Authorization": "Bearer"}, 0, 401),
        ({"Authorization": f"Bearer {ALICE[:-1]}"}, 0, 401),
        ({"Authorization": f"Bearer {ALICE.upper()}"}, 0, 401),
        ({"Authorization": b"Bearer \xff"}, 0, 401),
        ({"Host": "Denver.test"}, 0, 421),
        ({"Origin": "http://Denver.test"}, 0, 403),
        ({}, MIB, 413),
    ],
)
def test_http_refusals(served, headers, padding, status):
    usual = {"Authorization": f"Bearer {ALICE}", "Accept": "application/json", "Content-Type": "application/json"}
    sent = {name: value for name, value in (usual | headers).items() if value is not None}
    body = json.dumps({"jsonrpc": "2.0", "id": 1, "method": "tools/list"}) + " " * padding
    answer = httpx2.post(served[0], content=body, headers=sent, trust_env=False, timeout=60)
    assert (answer.status_code, "memory_write" in answer.text) == (status, status == 200)


@posix_only
def test_a_stalled_upload_does_not_keep_the_server_from_ending(tmp_path):
    (tmp_path / "tokens").write_text(json.dumps({"token": ALICE, "namespace": "alice", "subjects": ["alice"]}))
    options = ["--home", tmp_path / "home", "--http", "--port", "0", "--tokens", tmp_path / "tokens"]
    with subprocess.Popen([*COMMAND, *options], stderr=subprocess.PIPE, text=True) as server:
        try:
            port = int(re.search(r"127\.0\.0\.1:(\d+)", server.stderr.readline())[1])
            with socket.create_connection(("127.0.0.1", port)) as client:
                headers = f"Authorization: Bearer {ALICE}\r\nContent-Type: application/json\r\nContent-Length: 99"
                client.sendall(
                    f"POST /mcp HTTP/1.1\r\nHost: localhost\r\n{headers}\r\nExpect: 100-continue\r\n\r\n".encode()
                )
                assert b"100 Continue" in client.recv(1000)
                server.terminate()
                server.wait(20)
        finally:
            server.kill()
        assert "Traceback" not in server.stderr.read()
