"""A PostgreSQL URL. No message repeats one, since it may hold a password."""

import itertools
import re
from dataclasses import dataclass, field
from urllib.parse import quote, unquote

from unghost import extras
from unghost.errors import InvalidInput
from unghost.rules.durations import seconds

_OURS = ("schema", "timeout", "pool", "pooler")


@dataclass(frozen=True)
class PostgresAddress:
    url: str = field(repr=False)  # For libpq, so without our own options.
    shown: str
    schema: str = "unghost"
    timeout: float = 30.0
    pooler: str | None = None  # Its mode, if the URL names one.
    pool: int = 8  # The most connections of one `Memory`.

    def __str__(self) -> str:
        return self.shown


def is_postgres_url(location: object) -> bool:
    return isinstance(location, str) and location.startswith(("postgresql://", "postgres://"))


def parse(url: str) -> PostgresAddress:
    base, _, query = url.partition("?")
    pairs = [pair.partition("=") for pair in query.split("&") if pair]
    ours = {name: unquote(value) for name, _, value in pairs if name in _OURS}
    rest = "&".join("".join(pair) for pair in pairs if pair[0] not in _OURS)
    schema = ours.get("schema", PostgresAddress.schema)
    if not re.fullmatch("[a-z_][a-z0-9_]{0,62}", schema) or schema.startswith("pg_"):
        raise InvalidInput("'schema' must be a name of small letters, digits and _.")
    if ours.get("pooler", "session") not in ("session", "transaction"):
        raise InvalidInput("'pooler' must be 'session' or 'transaction'.")
    timeout = seconds(ours["timeout"], "'timeout'") if "timeout" in ours else PostgresAddress.timeout
    if not re.fullmatch("[1-9][0-9]?", pool := ours.get("pool", str(PostgresAddress.pool))):
        raise InvalidInput("'pool' must be a number of connections, from 1 to 99.")
    plain = f"{base}?{rest}" if rest else base
    return PostgresAddress(plain, _shown(plain), schema, timeout, ours.get("pooler"), int(pool))


def _shown(url: str) -> str:
    psycopg = extras.require("psycopg", "postgres")
    try:
        parts = psycopg.conninfo.conninfo_to_dict(url) if "\0" not in url else None
    except (psycopg.Error, UnicodeError):
        parts = None
    # An unescaped @ or / in a password puts the rest of it where the host or the database belongs.
    if (
        parts is None
        or re.search(r"[^\d,]", parts.get("port", ""))
        or "@" in f"{parts.get('host')}{parts.get('dbname')}"
    ):
        raise InvalidInput("The home's URL is malformed, or has an unknown option. Write it like postgresql://host/db")
    return f"postgresql://{_servers(parts.get('host', ''), parts.get('port', ''))}/{parts.get('dbname', '')}"


def _servers(hosts: str, ports: str) -> str:
    """libpq lists them apart. A move's message repeats this in a command, so it must parse again."""
    names = [f"[{host}]" if ":" in host else quote(host, safe="") for host in hosts.split(",")]
    pairs = zip(names, itertools.cycle(ports.split(",")))
    return ",".join(f"{name}:{port}" if port else name for name, port in pairs)
