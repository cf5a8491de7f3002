"""A Vault URL. No message repeats one, since somebody may have put a token into it."""

import ipaddress
import re
from dataclasses import dataclass
from urllib.parse import parse_qsl, unquote, urlsplit

from unghost.errors import InvalidInput
from unghost.rules.durations import seconds
from unghost.rules.policy import suggest
from unghost.rules.vocabulary import word

MOST_RESERVE = 1 << 24

_FORM = "Write it like vault+https://host:8200/MOUNT/PATH?snapshots=7d"
_OPTIONS = ("snapshots", "reserve", "timeout")
_SEGMENT = re.compile(r"[\w-][\w.@-]*", re.ASCII)


@dataclass(frozen=True)
class VaultAddress:
    server: str
    mount: str
    path: str
    snapshots: float | None = None  # How long they are kept. None if nobody has said.
    reserve: int = 16_384  # Keys made ahead of their use, so that a restored snapshot still has them.
    timeout: float = 10.0

    def __str__(self) -> str:
        return f"{self.server}/{self.mount}/{self.path}"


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
    return VaultAddress(server, mount, path, **_options(options))  # type: ignore[arg-type]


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
    if parts.scheme == "vault+http" and not _is_loopback(host):
        raise InvalidInput("vault+http would send the keys unencrypted, so it is for loopback only. Use vault+https.")
    segments = [unquote(segment) for segment in parts.path.strip("/").split("/")]
    return f"{parts.scheme.removeprefix('vault+')}://{parts.netloc}", segments, options


def is_private(url: str, address: VaultAddress) -> bool:
    """Whether keys may follow a redirect from that address to this URL."""
    parts = urlsplit(url)
    plain = parts.scheme == "http" and address.server.startswith("http:") and _is_loopback(parts.hostname or "")
    return parts.scheme == "https" or plain


def _is_loopback(host: str) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        return False


def _options(given: list[tuple[str, str]]) -> dict[str, float]:
    found: dict[str, float] = {}
    for name, value in ((word(name), value) for name, value in given):
        if name not in _OPTIONS:
            raise InvalidInput(f"The keys' URL has an unknown option. {suggest(name, _OPTIONS)}")
        if name in found:
            raise InvalidInput(f"The keys' URL has '{name}' twice.")
        if name == "reserve":
            if not (re.fullmatch("[0-9]{1,9}", value) and int(value) <= MOST_RESERVE):
                raise InvalidInput(f"'reserve' must be a number of keys, up to {MOST_RESERVE:,}.")
            found[name] = int(value)
        elif name == "snapshots":
            found[name] = 0.0 if word(value) == "none" else seconds(value, "'snapshots', unless it is 'none',")
        else:
            found[name] = seconds(value, "'timeout'")
    return found
