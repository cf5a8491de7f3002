"""What `unghost mcp` takes and refuses before it serves."""

import socket
import subprocess
import sys

import pytest

pytest.importorskip("mcp")

import unghost
from unghost.integrations.mcp import http, server, stdio, tenants
from unghost.integrations.mcp.tenants import Tenant

from support import everything_in, exists
from support.reader import recoverable

TOKEN = "s3cret-" * 4
ALICE = f'{{"token": "{TOKEN}", "namespace": "users/alice", "subjects": ["alice"]}}'
ROOT = f'{{"token": "{TOKEN}2", "namespace": "/"}}'


@pytest.mark.parametrize(
    "content",
    [
        f"{ALICE}\n{ROOT}".encode(),
        f"\r\n {ALICE} \r\n\r\n{ROOT}\r\n{ALICE}\r\n".encode("utf-8-sig"),
        f"{ALICE}\r{ROOT}\r".encode("utf-16"),
        f"{ALICE}\n{ROOT}".replace('"token": "', '"Token": " ').replace("namespace", "NAMESPACE").encode(),
    ],
)
def test_a_file_of_tokens_as_people_save_it(content):
    grants = tenants.parse(content)
    assert [grant.tenant for grant in grants] == [Tenant(("users", "alice"), ("alice",)), Tenant(())]
    assert [tenants.position(grants, token) for token in (TOKEN, f"{TOKEN}2", TOKEN.upper(), "")] == [0, 1, None, None]


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("\n", "is empty"),
        (f"\n{TOKEN} users/alice", "Line 2 .* not a JSON object"),
        (f"[{ALICE}]", "one whole object"),
        (ALICE[:-1], "not valid JSON"),
        (ALICE.replace("subjects", "subject"), "Did you mean 'subjects'"),
        (ALICE.replace('"users/alice"', "null"), "no 'namespace'"),
        (ALICE.replace("users/alice", ""), "must not be empty"),
        (ALICE.replace('["alice"]', '["alice "]'), "ends with a space"),
        (ALICE.replace("subjects", "Namespace"), "twice"),
        (ALICE.replace(TOKEN, "s3cret"), "16 to 512"),
        (ALICE.replace(TOKEN, f"Bearer {TOKEN}"), "no 'Bearer'"),
        (f"{ALICE}\n{ALICE.replace('users/alice', 'users/bob')}", "Line 2 .* same token"),
        (ALICE.replace("users", "é"), "save it as UTF-8"),
    ],
)
def test_a_bad_file_of_tokens_is_named_by_cause_and_not_quoted(content, cause):
    with pytest.raises(unghost.InvalidInput, match=cause) as raised:
        tenants.parse(content.encode("latin-1"))
    assert "s3cret" not in everything_in(raised.value)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--ns", ""], "must not be empty"),
        (["--port", "1"], "go with --http"),
        (["--http"], "needs bearer tokens"),
        (["--http", "--tokens", TOKEN], "Cannot read the file"),
        (["--http", "--tokens", "-", "--ns", "a"], "Leave out --ns"),
        (["--http", "--tokens", "-", "--host", "0.0.0.0"], "--allow-host"),
        (["--http", "--tokens", "-", "--allow-host", "*"], "no scheme"),
        (["--purge"], "go with --backend"),
        (["--backend", "x://"], "needs --ns"),
        (["--backend", "x://", "--backend", "y://"], "only once"),
        (["--backend", "x://", "--ns", "a", "--embed", "local"], "keywords only"),
        (["--backend", "x://", "--ns", "a", "--backup", "b", "--no-backups"], "not both"),
    ],
)
def test_bad_options_make_no_home(cli, home, monkeypatch, options, cause):
    for name in ("UNGHOST_MCP_TOKEN", "UNGHOST_EMBED"):
        monkeypatch.delenv(name, raising=False)
    ran = cli("mcp", *options, stdin=ALICE.encode())
    assert (ran.code, ran.out, cause in ran.err, TOKEN in ran.err, exists(home)) == (2, "", True, False, False)


def test_a_token_from_the_environment_is_bound_to_the_options(cli, monkeypatch):
    served = []
    monkeypatch.setenv("UNGHOST_MCP_TOKEN", f"{TOKEN}\n")
    monkeypatch.setattr(server, "withhold_foreign_messages", lambda: None)
    monkeypatch.setattr(http, "serve", lambda store, grants, *where: served.extend(grants))
    assert "http://127.0.0.1:" in cli("mcp", "--http", "--port", "0", "--ns", "users/bob", "--subject", "bob").err
    assert served[tenants.position(served, TOKEN)].tenant == Tenant(("users", "bob"), ("bob",))


def test_the_server_destroys_what_has_expired(cli, home, monkeypatch):
    with unghost.open(home, clock=lambda: 1e9) as memory:
        memory.write("old", "Denver", ttl="1d")
        memory.write("kept", "Oslo")
    monkeypatch.setattr(server, "withhold_foreign_messages", lambda: None)
    monkeypatch.setattr(stdio, "serve", lambda store, tenant: None)
    cli("mcp")
    assert recoverable(home / "data", home / "keys") == ["Oslo"]


def test_a_port_in_use(cli, monkeypatch):
    monkeypatch.setenv("UNGHOST_MCP_TOKEN", TOKEN)
    with socket.create_server(("127.0.0.1", 0)) as taken:
        ran = cli("mcp", "--http", "--port", taken.getsockname()[1])
    assert (ran.code, "Cannot listen on port" in ran.err) == (2, True)


def test_without_the_sdk_the_extra_is_named(home):
    code = "import sys; sys.modules['mcp'] = None; from unghost.cli import main; main()"
    ran = subprocess.run([sys.executable, "-c", code, "mcp"], capture_output=True, text=True)
    assert (ran.returncode, "the extra 'mcp'" in ran.stderr) == (2, True)
