"""A Vault URL. No message repeats one, since somebody may have put a token into it."""

import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

from unghost.errors import InvalidInput
from unghost.keyring.paged import store
from unghost.keyring.paged.store import is_loopback

_FORM = "Write it like vault+https://host:8200/MOUNT/PATH?snapshots=7d"
_RESERVE = 16_384
_SEGMENT = re.compile(r"[\w-][\w.@-]*", re.ASCII)


@dataclass(frozen=True)
class VaultAddress(store.Address):
    server: str
    mount: str
    path: str

    def __str__(self) -> str:
        return f"{self.server}/{self.mount}/{self.path}"

    @property
    def url(self) -> str:
        return f"vault+{self}"


def is_vault_url(location: object) -> bool:
    return isinstance(location, str) and location.lower().startswith(("vault+", "vault:")) and "://" in location


def parse(url: str) -> VaultAddress:
    parts = _split(url)
    if parts is None:
        raise InvalidInput(f"The keys' URL is malformed. {_FORM}")
    server, segments, options = parts
    mount, path = segments[0], "/".join(segments[1:])
    if not all(map(_SEGMENT.fullmatch, f"{mount}/{path}".split("/"))):
        raise InvalidInput(f"The keys' URL needs a mount and a path, of letters, digits and _-.@ alone. {_FORM}")
    return VaultAddress(server, mount, path, **{"reserve": _RESERVE, **store.options(options)})


def _split(url: str) -> tuple[str, list[str], list[tuple[str, str]]] | None:
    try:
        parts = urlsplit(url)
        host, _ = parts.hostname, parts.port
        options = parse_qsl(parts.query, keep_blank_values=True, max_num_fields=20)
    except ValueError:
        return None
    if parts.scheme not in ("vault+https", "vault+http") or not host or parts.fragment:
        return None
    if "@" in parts.netloc:
        raise InvalidInput("The keys' URL takes no user or token. Put the token into VAULT_TOKEN.")
    if parts.scheme == "vault+http" and not is_loopback(host):
        raise InvalidInput("vault+http would send the keys unencrypted, so it is for loopback only. Use vault+https.")
    segments = [unquote(segment) for segment in parts.path.strip("/").split("/")]
    return f"{parts.scheme.removeprefix('vault+')}://{parts.netloc}", segments, options


def is_private(url: str, address: VaultAddress) -> bool:
    """Whether keys may follow a redirect from that address to this URL."""
    parts = urlsplit(url)
    plain = parts.scheme == "http" and address.server.startswith("http:") and is_loopback(parts.hostname or "")
    return parts.scheme == "https" or plain
