"""The command that serves the memory to MCP clients. The SDK is slow to load, so it is imported late."""

import os
import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Annotated

import typer

from unghost.cli import options, output, watch
from unghost.cli.options import Setup, only, open_memory, read_file
from unghost.errors import InvalidInput
from unghost.wording import counted

if TYPE_CHECKING:
    from unghost.integrations.mcp.stores import Store
    from unghost.integrations.mcp.tenants import Grant, Tenant

_Opener = Callable[[list["Tenant"]], AbstractContextManager["Store"]]

_TOKEN = "UNGHOST_MCP_TOKEN"
_HOST, _PORT = "127.0.0.1", 8765
_SWEEP_EVERY = 60  # Seconds. Whoever only pasted a configuration schedules no sweep.


def mcp(
    ns: options.Namespace = None,
    subject: Annotated[
        list[str] | None, typer.Option(metavar="ID", help="Whom every write is about. Repeatable.")
    ] = None,
    no_subjects: Annotated[bool, typer.Option("--no-subjects", help="Declare that writes are about nobody.")] = False,
    embed: options.Embed = None,
    languages: options.Languages = None,
    max_records: Annotated[
        int, typer.Option(min=0, metavar="N", help="That one memory_forget_mentions may change. 0 leaves it out.")
    ] = 50,
    http: Annotated[bool, typer.Option("--http", help="Serve streamable HTTP, not stdio.")] = False,
    tokens: Annotated[str | None, typer.Option(metavar="FILE", help="Bearer tokens and their namespaces.")] = None,
    host: Annotated[str, typer.Option(metavar="ADDRESS", help="Where to listen.")] = _HOST,
    port: Annotated[int, typer.Option(min=0, max=65535, metavar="N", help="0 takes a free one.")] = _PORT,
    allow_host: Annotated[
        list[str] | None, typer.Option(metavar="NAME", help="Another name that clients use for it. Repeatable.")
    ] = None,
    backend: Annotated[list[str] | None, typer.Option(metavar="URL", help="Serve this store, guarded.")] = None,
    purge: options.Purge = False,
    backup: options.Backup = None,
    no_backups: options.NoBackups = False,
    max_wait_ms: options.Wait = 2000,
    home: options.Home = None,
    keys: options.Keys = None,
) -> None:
    """Serve the memory to an MCP client.

    The model reaches exactly the namespace --ns, and none below it. The default is the root, which is also called /.
    Over HTTP each request needs a bearer token: one from --tokens, or the one in UNGHOST_MCP_TOKEN.

    Examples:
      unghost mcp --ns users/alice --subject alice
      unghost mcp --http --tokens tokens.jsonl
      unghost mcp --ns users/alice --backend redis://localhost:6379 --purge --no-backups
    """
    from unghost.integrations.mcp import server, stdio, tenants

    if not http and (tokens is not None or allow_host or (host, port) != (_HOST, _PORT)):
        raise InvalidInput("--tokens, --host, --port and --allow-host go with --http.")
    if tokens is not None and (ns or subject or no_subjects):
        raise InvalidInput("With --tokens, the file gives the namespaces and subjects. Leave out --ns and --subject.")
    if subject and no_subjects:
        raise InvalidInput("Give --subject or --no-subjects, not both.")
    opener: _Opener = partial(_own, home, keys, embed, languages, max_records)
    if backend:
        _check_backend(backend, scoped=bool(ns) or tokens is not None)
        if languages:
            raise InvalidInput("A guarded store is searched in English only, so --language does not go with --backend.")
        if embed is not None and embed != os.environ.get("UNGHOST_EMBED"):
            raise InvalidInput("A guarded store is searched by keywords only, so --embed does not go with --backend.")
        opener = partial(_guarded, Setup(home, keys, backend, purge, backup, no_backups, max_wait_ms))
    elif purge or backup or no_backups:
        raise InvalidInput("--purge, --backup and --no-backups go with --backend.")
    tenant = tenants.tenant(only(ns), subject or ([] if no_subjects else None))
    if http:
        _serve_http(opener, _grants(tokens, tenant), host, port, allow_host or [])
        return
    with opener([tenant]) as store:
        server.withhold_foreign_messages()
        _warn(store, [tenant])
        if sys.stdin.isatty():
            output.note("Waiting for an MCP client on standard input. Stop with Ctrl-C.")
        stdio.serve(store, tenant)


def _check_backend(urls: list[str], scoped: bool) -> None:
    if len(urls) > 1:
        raise InvalidInput("A server has one store, so give --backend only once.")
    if not scoped:
        # Many applications keep the records of all their users there.
        raise InvalidInput("--backend needs --ns. To serve the records that are in no namespace, give --ns /.")


def _grants(file: str | None, tenant: "Tenant") -> list["Grant"]:
    from unghost.integrations.mcp import tenants

    if file is None:
        if not os.environ.get(_TOKEN):
            raise InvalidInput(f"--http needs bearer tokens. Give --tokens FILE, or put one in {_TOKEN}.")
        return [tenants.grant(os.environ[_TOKEN], tenant)]
    try:
        return tenants.parse(read_file(os.path.expanduser(file), tenants.MAX_FILE))
    except OSError as error:
        # Without the path, which by mistake may be a token.
        raise InvalidInput(f"Cannot read the file that --tokens names: {error.strerror}.") from None


def _serve_http(opener: _Opener, grants: list["Grant"], host: str, port: int, allowed: list[str]) -> None:
    from unghost.integrations.mcp import http, server

    names = http.host_names(host, allowed)
    with http.listen(host, port) as listener, opener([grant.tenant for grant in grants]) as store:
        server.withhold_foreign_messages()
        output.note(f"Serving {http.url(listener)} for {counted(len(grants), 'token')}.")
        if not http.is_loopback(listener):
            output.note("Tokens and values cross the network unencrypted. Put a proxy with TLS in front.")
        _warn(store, [grant.tenant for grant in grants])  # After the URL, which scripts read from the first line.
        http.serve(store, grants, listener, names)


def _warn(store: "Store", tenants: list["Tenant"]) -> None:
    with warnings.catch_warnings(record=True, action="always") as warned:
        store.start(tenants)
    for warning in warned:
        output.note(f"Warning: {warning.message}")


@contextmanager
def _own(
    home: str | None,
    keys: str | None,
    embed: str | None,
    languages: list[str] | None,
    max_records: int,
    tenants: list["Tenant"],
) -> Iterator["Store"]:
    from unghost.integrations.mcp.stores import OwnStore

    with (
        open_memory(home, keys, create=True, embed=embed, languages=languages) as opened,
        watch.in_background(lambda: watch.Round(opened.sweep()), every=_SWEEP_EVERY),
    ):
        yield OwnStore(opened, max_records)


@contextmanager
def _guarded(stores: Setup, tenants: list["Tenant"]) -> Iterator["Store"]:
    from unghost.integrations.mcp.stores import GuardedStore

    with ExitStack() as stack:
        with redirect_stdout(sys.stderr):  # Whatever a store's package prints would be taken for a message.
            _, guard = stack.enter_context(stores.opened())
        assert guard
        store = GuardedStore(guard, purge=stores.purge, max_wait_ms=stores.max_wait_ms)
        for tenant in tenants:
            store.check(tenant)
        yield store
