"""The SQL of a home's advisory locks.

| Lock | Held by |
|---|---|
| the turn | One client, for a forget or any other change that is more than an ordinary write |
| the gate | That client, to keep writers out. A writer shares it with the others while the server runs its commit. |
| the notice | That client, while it has opened the gate. It tells a forget or an import under way from a crash. |

A turn spans several transactions, so its locks are the session's. A pooler keeps a client on one session as long as a
transaction is open, and so each commit in a turn goes to the server together with the next BEGIN.
"""

from unghost.store.engines.postgres import sessions
from unghost.store.engines.postgres.address import PostgresAddress

STALL = 10.0  # Seconds of silence, after which a client that holds a lock loses its session.
HEARTBEAT = 1.0

RELEASE = "SELECT pg_advisory_unlock_all()::text"
GRANTED = "SELECT current_setting('unghost.granted')::boolean"

# The server's own timeout misses a client that stopped in the middle of a message, or that does not read its answer.
# A holder outside a transaction is a session that a pooler kept after its client had gone.
_TAKE = """
DO $$
DECLARE
    wanted bigint;
    usual text := current_setting('lock_timeout');
    deadline timestamptz := clock_timestamp() + usual::interval;
BEGIN
    IF NOT set_config('unghost.granted', ({granted})::text, true)::boolean THEN RETURN; END IF;
    FOREACH wanted IN ARRAY '{{{numbers}}}'::bigint[] LOOP
        WHILE NOT pg_try_advisory_lock(wanted) LOOP
            BEGIN
                SET LOCAL lock_timeout = '500ms';
                PERFORM pg_advisory_lock(wanted);
                PERFORM set_config('lock_timeout', usual, true);
                EXIT;
            EXCEPTION WHEN lock_not_available THEN
                IF clock_timestamp() >= deadline THEN RAISE; END IF;
            END;
            BEGIN
                PERFORM pg_stat_clear_snapshot();
                PERFORM pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
                WHERE locktype = 'advisory' AND granted AND objsubid = 1 AND datname = current_database()
                    AND classid::bigint << 32 | objid::bigint = wanted AND wait_event_type = 'Client'
                    AND (state = 'idle' OR state_change < clock_timestamp() - interval '{stall} s');
            EXCEPTION WHEN insufficient_privilege OR feature_not_supported OR undefined_function OR undefined_table
                THEN NULL;
            END;
        END LOOP;
    END LOOP;
END $$
"""


class Turns:
    def __init__(self, address: PostgresAddress) -> None:
        self.turn, self.gate, notice = (sessions.lock_number(address, name) for name in ("", "gate", "notice"))
        self.bound_silence = f"SET LOCAL idle_in_transaction_session_timeout = {round(1000 * STALL)}"
        self.open_gate = f"SELECT pg_advisory_lock({notice})::text, pg_advisory_unlock({self.gate})"
        self.close_gate = _TAKE.format(granted="true", numbers=self.gate, stall=STALL)
        self.end_notice = f"SELECT pg_advisory_unlock({notice})"
        # Whether the gate is open, which it then stays for this transaction, and whether the notice is up.
        self.probe = (
            f"SELECT pg_try_advisory_xact_lock_shared({self.gate}), NOT pg_try_advisory_xact_lock_shared({notice})"
        )

    def take(self, *, wait: bool) -> str:
        """Return the statement that takes the turn and closes the gate. `GRANTED` then says whether it did."""
        if wait:
            return _TAKE.format(granted="true", numbers=f"{self.turn},{self.gate}", stall=STALL)
        return _TAKE.format(granted=f"pg_try_advisory_lock({self.turn})", numbers=self.gate, stall=STALL)
