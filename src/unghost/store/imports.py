"""Importing: in bounded memory, and all or nothing."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from typing import Any, BinaryIO

from msgspec.structs import replace

from unghost import documents
from unghost.documents import MAX_LINE
from unghost.errors import BackendError, DamagedRecord, InvalidInput
from unghost.rules import names
from unghost.rules.vocabulary import word
from unghost.store import drafts, lifetimes, write
from unghost.store.attempts.overlay import Batches
from unghost.store.drafts import Draft, placed
from unghost.store.engines.protocol import Overtaken
from unghost.store.erasure import attribution, late_writes
from unghost.store.erasure.late_writes import Write
from unghost.store.records import ImportResult
from unghost.store.spool import Spool
from unghost.store.storage import Storage

_BATCH_BYTES = 4 << 20

_SPELLINGS = {word(field): field for field in ("type", "name", "entityType", "observations")}


def import_lines(
    turn: Callable[[], AbstractContextManager[Storage]], source: BinaryIO, under: names.Namespace, began: Write
) -> ImportResult:
    """Read and check the whole source, and only then take the lock to store it."""
    with closing(Spool()) as spool:
        with _all_or_nothing():
            for batch in _batches(_drafts(source, under)):
                spool.add(batch)
        with turn() as storage:
            with suppress(Overtaken):  # The second time, no writer is admitted.
                return import_drafts(storage, spool, began=began)[0]
            return import_drafts(storage, spool, began=began)[0]


@contextmanager
def _all_or_nothing() -> Iterator[None]:
    try:
        yield
    except (InvalidInput, DamagedRecord, BackendError) as error:
        raise type(error)(f"{error} Nothing was imported.") from None


def import_drafts(
    storage: Storage, source: Iterable[Draft], *, attributed: bool = False, began: Write | None = None
) -> tuple[ImportResult, int]:
    """Store the drafts in one transaction. Returns the counts, and how many records are unattributed.

    With `attributed` each draft should have a subject. A forget of a person then has a caution for those without.
    """
    imported = skipped = expired = unattributed = 0
    with _all_or_nothing(), storage.transaction() as allocation:
        now, batches = storage.clock(), Batches(storage)
        with batches.beside_writers():
            for batch in _batches(source):
                with batches.of(batch) as ahead:
                    wanted = write.never_forgotten(ahead, [draft for draft in batch if not draft.held])
                    live = [draft for draft in wanted if not _has_expired(ahead, draft, now)]
                    if began:
                        late_writes.refuse_overtaken(ahead, began, live)
                    imported += len(write.put(ahead, allocation, live, now))
                    nobodys = [draft.namespace for draft in live if attributed and not draft.subjects]
                    attribution.note(ahead, allocation, set(nobodys))
                unattributed += len(nobodys)
                skipped += len(batch) - len(wanted)
                expired += len(wanted) - len(live)
    return ImportResult(imported, skipped, expired), unattributed


def _has_expired(storage: Storage, draft: Draft, now: float) -> bool:
    expiry = lifetimes.first_expiry(storage.policy, draft, now if draft.created_at is None else draft.created_at, now)
    return expiry is not None and expiry <= now


def _batches(source: Iterable[Draft]) -> Iterator[list[Draft]]:
    batch, size = [], 0
    for draft in source:
        batch.append(draft)
        size += len(draft.value) + len(draft.vector or b"")
        if len(batch) == write.BATCH or size > _BATCH_BYTES:
            yield batch
            batch, size = [], 0
    yield batch


def _drafts(source: BinaryIO, under: names.Namespace) -> Iterator[Draft]:
    graph = Graph()
    for number, line in _lines(source):
        try:
            if is_graph_line(item := _object(line)):
                graph.add(item)
            else:
                yield _draft(drafts.named_fields(item, (*drafts.LINE_FIELDS, "held")), under)
        except InvalidInput as error:
            raise InvalidInput(f"Line {number}: {error}") from None
    yield from graph.drafts(under)


def _draft(fields: dict[str, Any], under: names.Namespace) -> Draft:
    held = fields.pop("held", None)
    if not isinstance(held, bool | None):
        raise InvalidInput("'held' must be true or false.")
    draft = placed(drafts.draft(**fields), under)
    return replace(draft, held=True) if held else draft


def _object(line: str) -> dict[str, Any]:
    names.require_unicode(line, "It is not saved as UTF-8, so it")
    item = documents.parse(line, "It", MAX_LINE) if line != "[" else []
    if not isinstance(item, dict):
        raise InvalidInput("It is not a JSON object. The file must have one object on each line.")
    return item


def _lines(source: BinaryIO) -> Iterator[tuple[int, str]]:
    buffered = io.BufferedReader(source)  # type: ignore[type-var]
    number, text = 0, None
    try:
        encoding = json.detect_encoding(buffered.peek(4)[:4])
        # Bad bytes come through as surrogates, so that the error can name their line.
        text = io.TextIOWrapper(buffered, encoding, errors="surrogateescape")
        while line := text.readline(MAX_LINE + 1):
            number += 1
            if not line.isspace():
                yield number, line.removesuffix("\n")
        return
    except OSError as error:
        problem = f"The file cannot be read: {error.strerror or 'it is not open for reading'}."
    except UnicodeError:
        problem = "The file is not Unicode text; save it as UTF-8."
    finally:
        (text.detach() if text else buffered).detach()  # The caller closes its own file.
    raise InvalidInput(f"Line {number + 1}: {problem}")


# The memory file of MCP's reference server: a line for each entity, and one for each relation.
#
# An entity is about itself and a relation about both of its ends, so forgetting a name takes its entity and its
# relations. No other entity's record repeats them.
_SPELLINGS |= {word(field): field for field in ("from", "to", "relationType")}


def is_graph_line(item: dict[str, Any]) -> bool:
    fields = set(map(word, item))
    return "type" in fields and fields.isdisjoint(("key", "value"))


class Graph:
    """Collects the lines first, since a file can name an entity twice and the later must not replace the earlier."""

    def __init__(self) -> None:
        self._records: dict[str, tuple[dict[str, Any], list[str]]] = {}

    def add(self, item: dict[str, Any]) -> None:
        # Forks of the server add fields, which stay in the value.
        value = {_SPELLINGS.get(word(field), field): part for field, part in item.items()}
        if len(value) != len(item):
            raise InvalidInput("It names the same field twice.")
        key, subjects = _place(word(value.pop("type")), value)
        drafts.draft(key, value)  # Now, while the error can name the line.
        if key in self._records:
            _merge(self._records[key][0], value)
        else:
            self._records[key] = value, subjects

    def drafts(self, namespace: names.Namespace) -> Iterator[Draft]:
        return (drafts.draft(key, value, namespace, subjects) for key, (value, subjects) in self._records.items())


def _place(kind: str, value: dict[str, Any]) -> tuple[str, list[str]]:
    """The key and the subjects."""
    if kind == "entity":
        name, said = _name(value, "name"), value.get("observations")
        if not isinstance(said, list) or not all(isinstance(each, str) for each in said):
            raise InvalidInput("An entity's 'observations' must be a list of texts.")
        return f"entity:{name}", [name]
    if kind == "relation":
        parts = [_name(value, field) for field in ("from", "relationType", "to")]
        escaped = (part.replace("\\", "\\\\").replace("|", "\\|") for part in parts)
        return f"relation:{'|'.join(escaped)}", parts[::2]
    raise InvalidInput("It has no 'key', and its 'type' is neither 'entity' nor 'relation'.")


def _name(value: dict[str, Any], field: str) -> str:
    if field not in value:
        raise InvalidInput(f"It has no '{field}'.")
    return names.name(value[field], f"Its '{field}'")


def _merge(earlier: dict[str, Any], later: dict[str, Any]) -> None:
    if _details(earlier) != _details(later):
        raise InvalidInput("An earlier line has this entity or relation with another type or other fields. Keep one.")
    if isinstance(later.get("observations"), list) and isinstance(earlier.get("observations"), list):
        earlier["observations"] += later["observations"]


def _details(value: dict[str, Any]) -> dict[str, Any]:
    return {field: part for field, part in value.items() if field not in ("name", "observations", "from", "to")}
