"""One back end for rows in SQLite or PostgreSQL: any table, LangGraph's checkpoints and OpenAI's sessions."""

from contextlib import ExitStack, closing
from typing import TYPE_CHECKING

from unghost.backends.urls import Location

if TYPE_CHECKING:
    from unghost.backends.sql.adapter import Rows


def connect(location: Location) -> "Rows":
    # Imported here, since LangGraph's stores load this package for one module of it.
    from unghost.backends.sql import adapter, layouts, postgres, sqlite

    kind, engine = location.scheme.split("+")
    describe, options = layouts.KINDS[kind]
    with ExitStack() as on_failure:
        database = (sqlite if engine == "sqlite" else postgres).connect(location, (*options, "cascade"))
        on_failure.enter_context(closing(database))
        backend = adapter.Rows(database, describe(database, location), location)
        on_failure.pop_all()
        return backend
