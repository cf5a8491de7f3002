"""SQLite's tables. Step n makes format n from the one before, so a new home takes the same path as an old one."""

CHANGES_KEPT = 65_536

_FIRST = """
CREATE TABLE state (
    home BLOB NOT NULL, stamp BLOB NOT NULL, restored_at INTEGER NOT NULL, restore_pending INTEGER NOT NULL
);
CREATE TABLE records (
    slot INTEGER PRIMARY KEY, id BLOB NOT NULL, tag BLOB NOT NULL, current INTEGER NOT NULL,
    version INTEGER NOT NULL, expires_at REAL, scopes BLOB NOT NULL, sealed BLOB
);
CREATE INDEX records_by_tag ON records (tag);
CREATE INDEX records_by_expiry ON records (expires_at) WHERE expires_at IS NOT NULL;
CREATE INDEX stray_records ON records (slot) WHERE version = 0;
CREATE TABLE scopes (
    slot INTEGER PRIMARY KEY, id BLOB NOT NULL, tag BLOB NOT NULL, kind INTEGER NOT NULL,
    parent INTEGER, stray INTEGER NOT NULL
);
CREATE INDEX scopes_by_tag ON scopes (tag);
CREATE INDEX scopes_by_parent ON scopes (parent) WHERE parent IS NOT NULL;
CREATE TABLE members (
    scope INTEGER NOT NULL, record INTEGER NOT NULL, PRIMARY KEY (scope, record)
) WITHOUT ROWID;
CREATE TABLE tombstones (tag BLOB PRIMARY KEY, position INTEGER NOT NULL) WITHOUT ROWID;
CREATE TABLE ledger (
    position INTEGER PRIMARY KEY, event TEXT NOT NULL, token BLOB, hash BLOB NOT NULL, body BLOB NOT NULL
);
CREATE UNIQUE INDEX ledger_by_token ON ledger (token) WHERE token IS NOT NULL;
CREATE TABLE receipts (
    position INTEGER PRIMARY KEY, intent INTEGER NOT NULL, id TEXT NOT NULL, reference TEXT,
    envelope BLOB NOT NULL
);
CREATE INDEX receipts_by_intent ON receipts (intent);
CREATE INDEX receipts_by_reference ON receipts (reference) WHERE reference IS NOT NULL;
CREATE TABLE cases (
    intent INTEGER PRIMARY KEY, open INTEGER NOT NULL, retry INTEGER NOT NULL, interrupted INTEGER NOT NULL
);
CREATE INDEX cases_to_retry ON cases (intent) WHERE retry = 1;
"""

# Triggers keep the log of changes, so that no way of changing a row can go around it.
_SECOND = f"""
CREATE TABLE changes (number INTEGER PRIMARY KEY, slot INTEGER NOT NULL, nonce INTEGER NOT NULL);
INSERT INTO changes VALUES (1, -1, random());
CREATE TRIGGER inserted AFTER INSERT ON records BEGIN INSERT INTO changes VALUES (NULL, new.slot, random()); END;
CREATE TRIGGER updated AFTER UPDATE ON records BEGIN INSERT INTO changes VALUES (NULL, new.slot, random()); END;
CREATE TRIGGER deleted AFTER DELETE ON records BEGIN INSERT INTO changes VALUES (NULL, old.slot, random()); END;
CREATE TRIGGER trimmed AFTER INSERT ON changes WHEN new.number % 1024 = 0
BEGIN DELETE FROM changes WHERE number <= new.number - {CHANGES_KEPT}; END;
CREATE INDEX rare_events ON ledger (event) WHERE event NOT IN ('intent', 'outcome');
CREATE INDEX holds ON scopes (slot) WHERE kind = 6;
CREATE TABLE waiting (slot INTEGER PRIMARY KEY, cause INTEGER NOT NULL, names BLOB NOT NULL);
CREATE TABLE edges (
    origin BLOB NOT NULL, origin_slot INTEGER NOT NULL, id BLOB NOT NULL, slot INTEGER NOT NULL,
    PRIMARY KEY (origin, id)
) WITHOUT ROWID;
CREATE INDEX edges_by_id ON edges (id);
"""

STEPS = (_FIRST, _SECOND)
