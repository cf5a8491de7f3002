"""What `doctor` finds about the database itself."""

from unghost.errors import RESTORE_ADVICE
from unghost.store.engines.postgres.schema import STANDBYS
from unghost.store.engines.protocol import Engine
from unghost.store.engines.sqlite import SqliteEngine
from unghost.store.records import Finding

# `reset_val` is what a session starts with, before unghost sets its own.
_OFF = """
SELECT name::text FROM pg_settings
WHERE name IN ('fsync', 'full_page_writes', 'synchronous_commit') AND reset_val = 'off' ORDER BY name
"""
_RISKS = {
    "fsync": "fsync is off, so a power cut can lose acknowledged writes and damage the database.",
    "full_page_writes": "full_page_writes is off, so a power cut can damage the database.",
    "synchronous_commit": "synchronous_commit is off; unghost turns it on for its own sessions.",
}
_STANDBYS = f"""
SELECT count(sender.pid), count(*) - count(sender.pid),
    count(*) FILTER (WHERE sender.state IS NULL AND slot.slot_name IS NULL),
    current_setting('synchronous_standby_names') <> '' AND current_setting('synchronous_commit') <> 'local'
{STANDBYS}
"""


def examine(engine: Engine) -> list[Finding]:
    if isinstance(engine, SqliteEngine):
        if engine.is_intact():
            return [Finding("database", True, "Passes SQLite's integrity check.")]
        return [Finding("database", False, f"Fails SQLite's integrity check. {RESTORE_ADVICE}")]
    return [_indexes(engine), _durability(engine), _standbys(engine)]


def _indexes(engine: Engine) -> Finding:
    if engine.is_intact():
        return Finding("database", True, "PostgreSQL calls every index valid.")
    return Finding("database", False, "PostgreSQL calls an index invalid. Run REINDEX SCHEMA on the home's schema.")


def _durability(engine: Engine) -> Finding:
    risks = [_RISKS[name] for (name,) in engine.rows(_OFF)]
    return Finding("durability", True, " ".join(risks) or "Every commit is synced.", advice=bool(risks))


def _standbys(engine: Engine) -> Finding:
    connected, away, hidden, synchronous = engine.one(_STANDBYS)
    if hidden:
        detail = f"This role cannot see how far {hidden:,} without a slot got, so redactions stay open cases. "
        return Finding("standbys", True, f"{detail}Give each a slot, or grant pg_read_all_stats.", advice=True)
    if away:
        detail = f"{connected:,} connected, and {away:,} with a slot but away. Redactions stay open cases until "
        return Finding("standbys", True, f"{detail}it is back, or its replication slot is dropped.", advice=True)
    if not connected:
        detail = "None. If the primary is lost, so is all that was written since the last backup."
        return Finding("standbys", True, detail, advice=True)
    mode = "synchronous" if synchronous else "asynchronous, so a promotion can lose the latest writes"
    return Finding("standbys", True, f"{connected:,} connected; replication is {mode}.")
