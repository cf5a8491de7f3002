"""The questions that a home can do without, since a hosted server may refuse any of them, and who its standbys are."""

import json
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

from unghost import grants
from unghost.store.engines.protocol import Query

Ask = Callable[[str], list[Any]]

INVALID_INDEXES = """
SELECT 1 FROM pg_index JOIN pg_class ON oid = indexrelid
WHERE NOT indisvalid AND relnamespace = current_schema()::regnamespace
"""

# The server catches the refusal, so it ends neither the transaction nor the turn, and is not logged.
_ASK = """
DO $$ BEGIN
    PERFORM set_config('unghost.answer', (SELECT coalesce(json_agg(answer), '[]')::text FROM ({sql}) answer), true);
EXCEPTION WHEN {refusals} THEN
    PERFORM set_config('unghost.answer', to_json(SQLERRM)::text, true);
END $$
"""
_ANSWER = "SELECT current_setting('unghost.answer')"

# Promotion replays all that a standby has flushed. A slot shows that to any role, and also while its standby is away.
# An archiver or a base backup cannot be promoted. It reports what it has written, and never that it has replayed any.
# A role without pg_read_all_stats sees no such reports, and has only the names of the usual programs to go by.
_STANDBYS = """
SELECT sender.pid, coalesce(sender.flush_lsn, slot.restart_lsn, '0/0') - '0/0'::pg_lsn,
    sender.state IS NULL AND slot.slot_name IS NULL
FROM pg_stat_replication sender FULL JOIN pg_replication_slots slot ON slot.active_pid = sender.pid
WHERE slot.slot_type IS DISTINCT FROM 'logical' AND (sender.pid IS NOT NULL OR slot.restart_lsn IS NOT NULL)
    AND (sender.replay_lsn IS NULL AND (
        sender.state = 'backup' OR sender.write_lsn IS NOT NULL OR sender.application_name IN
            ('pg_receivewal', 'pg_basebackup', 'barman_receive_wal', 'barman_streaming_backup')
    )) IS NOT TRUE
"""
_NO_SENDERS = "SELECT 1 WHERE current_setting('max_wal_senders') = '0'"
_IN_A_DATABASE = "SELECT pid FROM pg_stat_activity WHERE datid IS NOT NULL"


class Refusal(Exception):
    """The server does not answer this question for this role. The message names the grant, if one would help."""


class Standby(NamedTuple):
    pid: int | None  # Of its sender, while it is connected.
    flushed: int  # It has the WAL at least up to here.
    is_hidden: bool  # The role cannot see how far it got.


def asking(sql: str) -> list[Query]:
    """Return the statements that ask a question. The row of the last one is for `answer`."""
    refusals = " OR ".join(f"SQLSTATE '{state}'" for state in grants.REFUSALS)
    return [(_ASK.format(sql=sql, refusals=refusals), ()), (_ANSWER, ())]


def answer(text: str, role: str) -> list[Any]:
    """Return the question's rows, or raise `Refusal`."""
    found = json.loads(text, object_pairs_hook=lambda columns: tuple(value for _, value in columns))
    if isinstance(found, str):
        raise Refusal(grants.explained(found.rstrip("."), role))
    return list(found)


def refusal(ask: Ask, sql: str) -> str | None:
    """Return why the server refuses this question, or None if it answers."""
    try:
        ask(sql)
    except Refusal as refused:
        return str(refused)
    return None


def standbys(ask: Ask) -> list[Standby]:
    """List the followers that could be promoted. Raises `Refusal` if there may be some that cannot be listed."""
    try:
        found = [Standby(*row) for row in ask(_STANDBYS)]
    except Refusal:
        if ask(_NO_SENDERS):
            return []
        raise
    if any(each.pid and not each.flushed for each in found):
        with suppress(Refusal):  # A logical consumer that has not yet taken its slot is known by its database.
            logical = {pid for (pid,) in ask(_IN_A_DATABASE)}
            return [each for each in found if each.pid not in logical]
    return found


def wal_position(ask: Ask) -> int:
    """Return a place in the WAL at or after every commit so far. What is written is never behind what is flushed."""
    try:
        return int(ask("SELECT pg_current_wal_flush_lsn() - '0/0'::pg_lsn")[0][0])
    except Refusal:
        with suppress(Refusal):
            return int(ask("SELECT pg_current_wal_lsn() - '0/0'::pg_lsn")[0][0])
        raise
