"""Reading, writing and forgetting the rows of one LanceDB table.

This goes through Lance, the library below LanceDB, so that a table's embedding functions never run.
"""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from unghost import extras
from unghost.backends import flat_names, owners
from unghost.backends.lancedb import purge, reader, rows
from unghost.backends.urls import Location
from unghost.errors import InvalidInput
from unghost.guard.protocol import Name, Namespace, Origin, Replica, Traces
from unghost.rules.contract import Contract
from unghost.rules.durations import seconds

_KEYS_IN_A_DELETE = 5000
_PAGE = 500
_OLD_ROWS = "an old version or a branch of the LanceDB table has some of its rows, so purge"
_NAMELESS_ROWS = "an old version of the LanceDB table has rows that cannot be searched by key or subject, so purge"


class LanceDB:
    name = "LanceDB"
    forms = ("row", "old version", "index", "vector", "log")
    # Nothing expires, so no sweeper can renew. Old versions stay until somebody cleans them up.
    contract = Contract(sync_tombstone=True, tombstone_aware_sweeper=True)
    tokens = staticmethod(flat_names.tokens)

    def __init__(self, table: Path, key: str, subject: str | None, abandoned_after: float) -> None:
        self.identity = repr(("lancedb", str(table), key))
        self._table, self._key, self._subject, self._abandoned_after = table, key, subject, abandoned_after
        self._live, self._history = reader.Live(key), reader.History(table, key)

    def read(self, key: str, *, namespace: Namespace = ()) -> rows.Row | list[rows.Row] | None:
        """Return a key's row, or None. Lance does not keep keys unique, so several rows with one key come as a list."""
        dataset = reader.latest(self._table)
        keys = self._stored(dataset, [(namespace, key)])
        values = [self._value(row) for stored in keys for row in self._live.find(dataset, stored)]
        return values[0] if len(values) == 1 else values or None

    def write(self, key: str, value: Any, *, namespace: Namespace = ()) -> None:
        dataset = reader.latest(self._table)
        keys = self._stored(dataset, [(namespace, key)])
        if not keys:
            raise InvalidInput("The table's keys are integers, so it takes no other key and has no namespaces.")
        if not isinstance(value, dict) or value.keys() - (set(dataset.schema.names) - {self._key}):
            raise InvalidInput("A LanceDB value is a dict of the table's columns, without the key column.")
        row = _arrow_row(value | {self._key: keys[0]}, dataset.schema)
        dataset.merge_insert(self._key).when_matched_update_all().when_not_matched_insert_all().execute(row)

    def forget(self, key: str, *, namespace: Namespace = ()) -> None:
        self.forget_many([(namespace, key)])

    def forget_many(self, names: Sequence[Name]) -> None:
        dataset = reader.latest(self._table)
        keys = self._stored(dataset, names)
        for start in range(0, len(keys), _KEYS_IN_A_DELETE):
            # A delete saves its predicate even if nothing matches, which would put back a key that a purge removed.
            if present := self._select(dataset, rows.one_of(self._key, keys[start : start + _KEYS_IN_A_DELETE])):
                dataset.delete(rows.one_of(self._key, present))

    def native_forget(self, key: str, namespace: Namespace) -> None:
        self.forget(key, namespace=namespace)

    def canonical(self, key: str, namespace: Namespace) -> Name:
        return flat_names.split(flat_names.join(key, namespace))

    def keys(self, namespace: Namespace) -> list[Name]:
        """List the keys at or below a namespace, including those of rows that only a branch has."""
        prefix, dataset = flat_names.prefix(namespace), reader.latest(self._table)
        versions = (dataset, *self._branches(dataset))
        stored = dict.fromkeys(str(key) for version in versions for key in self._select(version, None))
        return [flat_names.split(flat) for flat in stored if flat.startswith(prefix)]

    def keys_of(self, subject: str) -> list[Name]:
        """List a subject's rows, including those of branches and the deleted ones that older versions still show."""
        if not self._subject:
            raise InvalidInput("To forget a subject, name the column that holds it: add &subject=COLUMN.")
        dataset = reader.latest(self._table)
        live = reader.live_keys_of(dataset, self._key, self._subject, subject)
        earlier = reader.stored_keys_of(self._table, self._key, self._subject, subject)
        # A key that is live and not listed has passed to somebody else.
        deleted = earlier - set(self._select(dataset, None))
        return [flat_names.split(str(key)) for key in [*live, *sorted(deleted)]]

    def export_records(self, namespace: Namespace) -> Iterator[dict[str, Any]]:
        dataset = reader.latest(self._table)
        column = rows.vector_column(dataset.schema)
        for batch in dataset.scanner(blob_handling="all_binary", batch_size=_PAGE).to_batches():
            for row in rows.listed(batch):
                labels, key = ((), None) if row[self._key] is None else flat_names.split(str(row[self._key]))
                if labels[: len(namespace)] == namespace:
                    whose = owners.subjects(rows.part_at(row, self._subject)) if self._subject else []
                    vector = row.pop(column) if column else None
                    value = rows.as_json(self._value(row))
                    yield {"namespace": labels, "key": key, "value": value, "vector": vector, "subjects": whose}

    def origin(self) -> Origin:
        return Origin(kind="lancedb", address=str(self._table), part=self._key, folder=self._table)

    def replicas(self) -> list[Replica]:
        return []

    def files(self) -> list[Path] | None:
        return None if reader.stored_elsewhere(reader.latest(self._table)) else [self._table]

    def traces(self, key: str, namespace: Namespace) -> Traces:
        live = self.read(key, namespace=namespace)
        keys = self._stored(reader.latest(self._table), [(namespace, key)])
        earlier = [self._value(row) for stored in keys for row in self._history.find(stored)]
        return rows.traces([*(live if isinstance(live, list) else [live or {}]), *earlier])

    def live_traces(self) -> Iterator[Traces]:
        dataset = reader.latest(self._table)
        yield Traces(dataset.schema.names)
        for batch in dataset.scanner(blob_handling="all_binary").to_batches():
            yield from (rows.traces([row]) for row in rows.listed(batch))

    def remains(self, key: str, namespace: Namespace) -> list[str]:
        """Say whether the latest version or a branch still has the row.

        Older versions are for the scan, since they stay until the purge.
        """
        found = [] if self.read(key, namespace=namespace) is None else ["row"]
        for branch in self._branches(reader.latest(self._table)):
            keys = self._stored(branch, [(namespace, key)])
            if keys and branch.count_rows(rows.one_of(self._key, keys)):
                return [*found, "row on a branch"]
        return found

    def doubts(self, key: str, namespace: Namespace, subject: str) -> list[str]:
        """Say where old versions may have rows of this key, namespace or subject that no listing names."""
        dataset, columns = reader.latest(self._table), {self._key}
        if subject and self._subject:
            columns.add(self._subject.partition(".")[0])
            theirs = {name for name, of in reader.live_subjects(dataset, self._key, self._subject) if subject in of}
            if reader.stored_keys_of(self._table, self._key, self._subject, subject) - theirs:
                return [_OLD_ROWS]
        elif namespace and not key:
            gone = reader.stored_keys(self._table, self._key) - set(self._select(dataset, None))
            if any(str(name).startswith(flat_names.prefix(namespace)) for name in gone):
                return [_OLD_ROWS]
        return [_NAMELESS_ROWS] if reader.has_nameless_rows(self._table, dataset, columns) else []

    def subjects(self) -> Iterator[list[str]]:
        if self._subject:
            yield from (of for _, of in reader.live_subjects(reader.latest(self._table), self._key, self._subject))

    def purge(self) -> None:
        purge.purge(self._table, self._key, self._abandoned_after)

    def canary(self, text: str) -> rows.Row:
        fields = [field for field in reader.latest(self._table).schema if field.name != self._key]
        return rows.canary(text, sorted(fields, key=lambda field: field.name == self._subject))

    def close(self) -> None:
        """Release the cached keys. Nothing else is kept, since each call opens the latest version."""
        self._live, self._history = reader.Live(self._key), reader.History(self._table, self._key)

    def _branches(self, dataset: Any) -> list[Any]:
        return [branch for branch in reader.branches(dataset) if self._key in branch.schema.names]

    def _stored(self, dataset: Any, names: Sequence[Name]) -> list[str | int]:
        kind = dataset.schema.field(self._key).type
        keys = (rows.stored(flat_names.join(key, namespace), kind) for namespace, key in names)
        return [key for key in keys if key is not None]

    def _select(self, dataset: Any, where: str | None) -> list[str | int]:
        keys = dataset.to_table(columns={"key": rows.quoted(self._key)}, filter=where).column(0)
        return list(keys.drop_null().unique().to_pylist())

    def _value(self, row: rows.Row) -> rows.Row:
        return {column: part for column, part in row.items() if column != self._key and part is not None}


def connect(location: Location) -> LanceDB:
    location.allow_only(("table", "key", "subject", "abandoned_after"))
    extras.require("lance", "lancedb")
    folder, name, key = location.existing_path(), location.option("table"), location.option("key")
    if not name or not key:
        raise InvalidInput("A lancedb URL needs ?table=NAME&key=COLUMN.")
    table = folder / f"{name}.lance"
    if table.parent != folder or not (table / "_versions").is_dir():
        raise InvalidInput("The LanceDB folder has no such table.")
    dataset, subject = reader.latest(table), location.option("subject")
    if key not in dataset.schema.names or not rows.is_name(dataset.schema.field(key).type):
        raise InvalidInput("The key must be one of the table's text or integer columns.")
    if subject is not None:
        reader.subject_type(dataset.schema, subject)
    wait = seconds(location.option("abandoned_after") or "1h", "abandoned_after", allow_zero=True)
    return LanceDB(table.resolve(), key, subject, wait)


def _arrow_row(row: rows.Row, schema: Any) -> Any:
    if any(not field.nullable and row.get(field.name) is None for field in schema):
        raise InvalidInput("The value lacks a column that the table requires.")
    try:
        return rows.arrow().Table.from_pylist([row], schema)
    except (TypeError, ValueError, OverflowError):
        pass  # Arrow's message quotes the value, so it must not be chained.
    raise InvalidInput("The value does not fit the types of the table's columns.")
