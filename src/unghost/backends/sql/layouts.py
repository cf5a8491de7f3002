"""Which tables each kind of store has, and how they say whose a row is."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from unghost.backends.sql import conversations
from unghost.backends.sql.conversations import Conversation
from unghost.backends.sql.database import Database, Field, Row, Table
from unghost.backends.urls import Location
from unghost.errors import InvalidInput
from unghost.guard.protocol import UnknownField

_CHECKPOINT_TABLES = ("checkpoint_blobs", "checkpoint_writes", "writes")
# Those of `AdvancedSQLiteSession`.
_SESSION_EXTRAS = ("message_structure", "turn_usage", "branch_reservations", "session_clear_generations")


class Layout(NamedTuple):
    """A record is every row that has one value of `key`, in all of `tables`."""

    title: str
    tables: Sequence[Table]  # Others may refer to the first, so its rows are deleted last.
    key: str
    subject: Field | None  # In the first table.
    # Makes one conversation of a record's rows, by table. Without it, each row stands for itself.
    read: Callable[[Mapping[str, list[Row]]], Conversation] | None = None


def table(database: Database, location: Location) -> Layout:
    name, field = location.option("table"), location.option("subject")
    if not (name and field):
        raise InvalidInput(
            "Name the table with ?table=NAME, and the column that says whose a row is: with `field` in a stores file,"
            " or with &subject=COLUMN."
        )
    found = database.table(name)
    subject = found.field(field)
    if not subject.path and (
        subject.column.type in ("bytea", "blob", "json", "jsonb") or subject.column.type[:1] == "_"
    ):
        raise UnknownField("That column holds bytes, JSON or a list, and not one id. For JSON, write COLUMN.FIELD.")
    return Layout(f"Table {found.name}", [found], ".".join((subject.column.name, *subject.path)), subject)


def checkpoints(database: Database, location: Location) -> Layout:
    steps, field = database.find("checkpoints"), location.option("subject")
    if steps is None or not steps.columns.keys() >= {"thread_id", "checkpoint", "metadata"}:
        raise InvalidInput("The database holds no LangGraph checkpoints. Call the checkpointer's setup() first.")
    subject = steps.field(f"metadata.{field}") if field else None
    tables = [steps, *_those_with(database, _CHECKPOINT_TABLES, "thread_id")]
    return Layout("LangGraph checkpoints", tables, "thread_id", subject, conversations.thread)


def sessions(database: Database, location: Location) -> Layout:
    names = location.option("sessions_table") or "agent_sessions", location.option("messages_table") or "agent_messages"
    if len(found := _those_with(database, names, "session_id")) < len(names):
        raise InvalidInput(
            "The database holds no OpenAI sessions. For other tables, give sessions_table and messages_table."
        )
    tables = [*found, *_those_with(database, _SESSION_EXTRAS, "session_id")]
    return Layout("OpenAI sessions", tables, "session_id", None, conversations.session)


def _those_with(database: Database, names: Sequence[str], column: str) -> list[Table]:
    return [found for name in names if (found := database.find(name)) and column in found.columns]


# By the start of the URL: its description, and the options that this reads.
KINDS = {
    "sql": (table, ("table", "subject")),
    "checkpoints": (checkpoints, ("subject",)),
    "openai-sessions": (sessions, ("sessions_table", "messages_table")),
}
