"""Serving many tenants over streamable HTTP. It keeps no sessions, so each request stands on its own token."""

import ipaddress
import os
import re
import socket
from collections.abc import Sequence
from typing import Any

import uvicorn
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.transport_security import TransportSecuritySettings

from unghost.errors import InvalidInput
from unghost.integrations.mcp import tenants
from unghost.integrations.mcp.server import MAX_REQUEST, Context, build
from unghost.integrations.mcp.stores import Store
from unghost.integrations.mcp.tenants import Tenant

_LAST_SECONDS = 3  # For requests under way when it is told to stop. A client may never finish its upload.
_LOOPBACK = ("127.0.0.1", "localhost", "[::1]")
_HOST_NAME = re.compile(r"[A-Za-z0-9._-]+|\[[0-9A-Fa-f:]+\]")


class _Verifier:
    def __init__(self, grants: list[tenants.Grant]) -> None:
        self._grants = grants

    async def verify_token(self, token: str) -> AccessToken | None:
        position = tenants.position(self._grants, token)
        return None if position is None else AccessToken(token="", client_id=str(position), scopes=[])

    def tenant_of(self, context: Context) -> Tenant:
        request: Any = context.request
        return self._grants[int(request.user.access_token.client_id)].tenant


def host_names(host: str, allowed: Sequence[str]) -> list[str]:
    """What a request may call this server. Any other name may be a web page's, rebound to our address."""
    if not all(map(_HOST_NAME.fullmatch, allowed)):
        raise InvalidInput("--allow-host takes a name or an address, with no scheme, port, path or wildcard.")
    if host not in ("", "0.0.0.0", "::"):
        return [*_LOOPBACK, _bracketed(host), *allowed]
    if not allowed:
        raise InvalidInput("To listen on every address, give the name that clients use with --allow-host.")
    return [*_LOOPBACK, *allowed]


def listen(host: str, port: int) -> socket.socket:
    """Bound here, since uvicorn would only log a failure, and not tell which port 0 became."""
    try:
        return socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except (OSError, TypeError, UnicodeError) as error:
        number = getattr(error, "errno", None) or 0
        reason = os.strerror(number) if number > 0 else "--host is not a known name or address"
        raise InvalidInput(f"Cannot listen on port {port}: {reason}.") from None


def url(listener: socket.socket) -> str:
    host, port = listener.getsockname()[:2]
    return f"http://{_bracketed(host)}:{port}/mcp"


def is_loopback(listener: socket.socket) -> bool:
    return ipaddress.ip_address(listener.getsockname()[0]).is_loopback


def serve(store: Store, grants: list[tenants.Grant], listener: socket.socket, names: Sequence[str]) -> None:
    verifier = _Verifier(grants)
    hosts = [f"{name}{port}" for name in names for port in ("", ":*")]
    origins = [f"{scheme}://{host}" for scheme in ("http", "https") for host in hosts]
    app = build(store, verifier.tenant_of).streamable_http_app(
        stateless_http=True,
        json_response=True,
        max_request_body_size=MAX_REQUEST,
        transport_security=TransportSecuritySettings(allowed_hosts=hosts, allowed_origins=origins),
        # The SDK checks tokens only if it is given an issuer. With no resource, it advertises no OAuth flow.
        auth=AuthSettings.model_validate({"issuer_url": "http://localhost", "resource_server_url": None}),
        token_verifier=verifier,
    )
    config = uvicorn.Config(app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=_LAST_SECONDS)
    uvicorn.Server(config).run([listener])


def _bracketed(host: str) -> str:
    return f"[{host}]" if ":" in host else host
