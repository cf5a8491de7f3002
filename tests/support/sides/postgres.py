"""A home's data as a schema. A copy of it is each table as COPY gives it, which is what pg_dump takes."""

import re
from dataclasses import dataclass

from support.stores.langgraph_postgres import _run, wait_for

_TABLES = "SELECT relname FROM pg_class WHERE relnamespace = to_regnamespace(%s) AND relkind = 'r' ORDER BY 1"
_SEQUENCES = "SELECT sequencename, last_value FROM pg_sequences WHERE schemaname = %s AND last_value IS NOT NULL"


class Database:
    def __init__(self, server):
        self.server, self.connection = server, server.connect()
        self.connection.execute("SET lock_timeout = '20s'; SET client_min_messages = warning")
        self.definition = None  # Of the first schema that was dumped. All have the same.

    def place(self, name):
        return Schema(self, name)

    def await_unlocked(self):
        wait_for(lambda: not self.connection.execute("SELECT 1 FROM pg_locks WHERE locktype = 'advisory'").fetchone())

    def clear(self):
        """Also ends the sessions of memories that a test left open."""
        run = self.connection.execute
        run("SELECT pg_terminate_backend(pid) FROM pg_stat_activity WHERE application_name = 'unghost'")
        for (name,) in run("SELECT nspname FROM pg_namespace WHERE nspname ~ '^home_.{16}$'").fetchall():
            self.place(name).remove()


@dataclass(frozen=True)
class Schema:
    database: Database
    name: str

    @property
    def url(self):
        return f"{self.database.server.dsn}?schema={self.name}"

    def sql(self, statement, *arguments):
        connection = self.database.connection
        connection.execute(f"SET search_path = {self.name}")
        cursor = connection.execute(statement.replace("?", "%s"), arguments or None, prepare=False)
        return cursor.fetchall() if cursor.description else []

    def remove(self):
        self.database.connection.execute(f"DROP SCHEMA IF EXISTS {self.name} CASCADE")

    def dump(self):
        connection, found = self.database.connection, {}
        with connection.transaction(), connection.cursor() as cursor:
            cursor.execute("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ")
            for (table,) in cursor.execute(_TABLES, [self.name]).fetchall():
                with cursor.copy(f"COPY {self.name}.{table} TO STDOUT (FORMAT binary)") as rows:
                    found[f"{table}.copy"] = b"".join(rows)
            for sequence, value in cursor.execute(_SEQUENCES, [self.name]).fetchall() if found else ():
                found[f"{sequence}.sequence"] = b"%d" % value
        if found and not self.database.definition:
            script = _run("pg_dump", "--schema-only", "--schema", self.name, self.database.server.dsn)
            self.database.definition = self.name, re.sub(r"(?m)^(\\|SET |SELECT pg_catalog.set_config).*", "", script)
        return found

    def load(self, dump):
        """As `pg_restore --clean --single-transaction` does."""
        connection, (first, definition) = self.database.connection, self.database.definition
        with connection.transaction(), connection.cursor() as cursor:
            self.remove()
            cursor.execute(definition.replace(first, self.name))
            cursor.execute("SET LOCAL session_replication_role = replica")  # The rows fire no trigger.
            for file, content in dump.items():
                relation, kind = f"{self.name}.{file}".rsplit(".", 1)
                if kind == "sequence":
                    cursor.execute("SELECT setval(%s, %s)", [relation, int(content)])
                else:
                    with cursor.copy(f"COPY {relation} FROM STDIN (FORMAT binary)") as rows:
                        rows.write(content)
