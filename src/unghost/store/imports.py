"""Importing: in bounded memory, and all or nothing."""

import io
import json
import logging
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from itertools import chain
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

_FIELDS = ("type", "name", "entityType", "observations", "from", "to", "relationType")
_SPELLINGS = {word(field): field for field in _FIELDS}
_LISTS = {"entities": "entity", "relations": "relation"}
_TYPE_FIELDS = {"entity": "entityType", "relation": "relationType"}
_MARKER = {"type": "_aim", "source": "mcp-knowledge-graph"}  # That fork starts each of its files with this line.

_PACKED = "It is the start of a compressed file. Unpack it first."
_OTHER_FILES = {
    "SQLite format 3\0": "It is the start of a SQLite database. Import a store by its URL, with --backend.",
    "\x1f\udc8b": _PACKED,
    "PK\x03\x04": _PACKED,
}
_FROM_MEM0 = (
    "It is valid JSON, but from mem0, whose exports are not read. Import the store itself with --backend mem0://CONFIG,"
    " or make a line with 'key', 'value' and 'subjects' of each memory."
)
_OWN_SUBJECTS = (
    "Warning: an entity's subject is its own name, and a relation's are its two ends. Forgetting the person whose"
    " memory this is leaves all the others. Import it again with that person as the subject, or forget the namespace."
)

_log = logging.getLogger("unghost")


def import_lines(
    turn: Callable[[], AbstractContextManager[Storage]],
    source: BinaryIO,
    under: names.Namespace,
    subjects: tuple[str, ...],
    began: Write,
) -> ImportResult:
    """Read and check the whole source, and only then take the lock to store it. Every record gets these subjects."""
    graph = Graph()
    with closing(Spool()) as spool:
        with _all_or_nothing():
            for batch in _batches(_drafts(source, under, graph)):
                spool.add([_about(each, subjects) for each in batch] if subjects else batch)
        unowned = under if graph and not subjects else None
        with turn() as storage:
            store = partial(import_drafts, storage, spool, began=began, unowned=unowned)
            try:
                result, _ = store()
            except Overtaken:  # The second time, no writer is admitted.
                result, _ = store()
    if unowned is not None and result.imported:
        _log.warning(_OWN_SUBJECTS)
    return result


def _about(draft: Draft, subjects: tuple[str, ...]) -> Draft:
    return replace(draft, subjects=names.subjects([*draft.subjects, *subjects]))


@contextmanager
def _all_or_nothing() -> Iterator[None]:
    try:
        yield
    except (InvalidInput, DamagedRecord, BackendError) as error:
        raise type(error)(f"{error} Nothing was imported.") from None


def import_drafts(
    storage: Storage,
    source: Iterable[Draft],
    *,
    attributed: bool = False,
    began: Write | None = None,
    unowned: names.Namespace | None = None,
) -> tuple[ImportResult, int]:
    """Store the drafts in one transaction. Returns the counts, and how many records are unattributed.

    With `attributed` each draft should have a subject. A forget of a person then has a caution for those without.
    `unowned` is the namespace of a person's memory file, whose records do not name that person.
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
        attribution.note_unowned(storage, allocation, unowned or ())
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


def _drafts(source: BinaryIO, under: names.Namespace, graph: "Graph") -> Iterator[Draft]:
    with closing(_lines(source)) as lines:
        for place, item in _items(lines):
            with _at(place):
                if not isinstance(item, dict):
                    raise InvalidInput("It is not a JSON object. Give one object on each line, or one list of objects.")
                if _is_record(item):
                    yield _draft(drafts.named_fields(item, (*drafts.LINE_FIELDS, "held")), under)
                elif _is_from_mem0(item):
                    raise InvalidInput(_FROM_MEM0)
                elif item != _MARKER:
                    graph.add(item)
    yield from graph.drafts(under)


def _is_record(item: dict[str, Any]) -> bool:
    """Whether it is meant as a record. An entity or a relation of a fork may have a field 'key' or 'value' too."""
    if "key" in item and "value" in item:
        return True
    return not {"key", "value"}.isdisjoint(map(word, item)) and word(item.get("type")) not in _TYPE_FIELDS


def _is_from_mem0(item: dict[str, Any]) -> bool:
    """Whether it is one of mem0's memories, or a list of them as `get_all` and the exports wrap it."""
    if not {"name", "from"}.isdisjoint(map(word, item)):
        return False
    listed = item.get("results", item.get("memories"))
    first = listed[0] if isinstance(listed, list) and listed else item
    return isinstance(first, dict) and first.keys() >= {"id", "memory"}


@contextmanager
def _at(place: str) -> Iterator[None]:
    try:
        yield
    except InvalidInput as error:
        raise InvalidInput(f"{place}: {error}") from None


def _draft(fields: dict[str, Any], under: names.Namespace) -> Draft:
    held = fields.pop("held", None)
    if not isinstance(held, bool | None):
        raise InvalidInput("'held' must be true or false.")
    draft = placed(drafts.draft(**fields), under)
    return replace(draft, held=True) if held else draft


def _items(lines: Iterator[tuple[int, str]]) -> Iterator[tuple[str, Any]]:
    """Yield each item with its place. The file is JSON lines, or one document that may be spread over many."""
    if (first := next(lines, None)) is None:
        return
    try:
        start = _parsed(*first)
    except InvalidInput as error:
        start = _document(first, lines, error)
    if isinstance(start, list):
        yield from ((f"Item {number}", item) for number, item in enumerate(start, 1))
    else:
        yield from _unpacked(f"Line {first[0]}", start)
    for number, line in lines:  # A list is refused here, even one that only opens on this line.
        yield from _unpacked(f"Line {number}", [] if line == "[" else _parsed(number, line))


def _parsed(number: int, line: str) -> Any:
    try:
        return documents.parse(_text(line), "It", MAX_LINE)
    except InvalidInput as error:
        raise InvalidInput(f"Line {number}: {error}") from None


def _text(line: str) -> str:
    for start, problem in _OTHER_FILES.items():
        if line.startswith(start):
            raise InvalidInput(problem)
    names.require_unicode(line, "It is not saved as UTF-8, so it")
    return line


def _document(first: tuple[int, str], rest: Iterator[tuple[int, str]], as_a_line: InvalidInput) -> Any:
    """Parse the whole file, whose first line is no JSON by itself. That line is blamed unless it plainly goes on."""
    if not first[1].lstrip().startswith(("{", "[")):
        raise as_a_line
    text, last = io.StringIO(), 1
    try:
        for number, line in chain([first], rest):
            with _at(f"Line {number}"):
                text.write("\n" * (number - last) + _text(line))
            last = number
            if text.tell() > MAX_LINE:
                break
        return documents.parse(text.getvalue(), "The file, read as one document,", MAX_LINE)
    except InvalidInput:
        if last > first[0] and first[1].rstrip().endswith(("{", "[", ",", ":")):
            raise
        raise as_a_line from None


def _lines(source: BinaryIO) -> Generator[tuple[int, str], None, None]:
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


def _unpacked(place: str, item: Any) -> Iterator[tuple[str, Any]]:
    """Yield the entities and relations of a whole graph, as the server's `read_graph` gives it, or else the item."""
    if not isinstance(item, dict) or not _is_graph(item):
        yield place, item
        return
    for field, listed in item.items():
        if (kind := _LISTS.get(word(field))) and isinstance(listed, list | None):
            yield from ((f"{kind.title()} {at}", _typed(each, kind)) for at, each in enumerate(listed or (), 1))
        elif kind:
            raise InvalidInput(f"{place}: Its '{word(field)}' must be a list.")
        elif word(field) != "version":
            raise InvalidInput(f"{place}: It has a field besides 'entities' and 'relations', which would be lost.")


def _is_graph(item: dict[str, Any]) -> bool:
    if "key" in item or _LISTS.keys().isdisjoint(fields := set(map(word, item))):
        return False
    if fields & {"key", "from"} or _is_from_mem0(item):
        return False
    return "name" not in fields or fields.isdisjoint(("type", "entitytype", "observations"))


def _typed(item: Any, kind: str) -> Any:
    """Give an item the type of the list that it is in. There its own 'type', such as "person", is its entityType."""
    if not isinstance(item, dict):
        return item
    spelt = {word(field): field for field in item}
    if "type" not in spelt:
        return {"type": kind} | item
    if word(own := item[spelt["type"]]) in _TYPE_FIELDS or word(_TYPE_FIELDS[kind]) in spelt:
        return item
    return item | {spelt["type"]: kind, _TYPE_FIELDS[kind]: own}


class Graph:
    """Collects the lines first, since a file can name an entity twice and the later must not replace the earlier."""

    def __init__(self) -> None:
        self._records: dict[str, tuple[dict[str, Any], list[str]]] = {}

    def __len__(self) -> int:
        return len(self._records)

    def add(self, item: dict[str, Any]) -> None:
        # Forks of the server add fields, which stay in the value.
        value = {_SPELLINGS.get(word(field), field): part for field, part in item.items()}
        if len(value) != len(item):
            raise InvalidInput("It names the same field twice.")
        if "relation_type" in value and "relationType" not in value and "name" not in value:
            value["relationType"] = value.pop("relation_type")  # As the ports to Python spell it.
        key, subjects = _place(word(value.pop("type")) if "type" in value else _kind(value), value)
        drafts.draft(key, value)  # Now, while the error can name the line.
        if key in self._records:
            _merge(self._records[key][0], value)
        else:
            self._records[key] = value, subjects

    def drafts(self, namespace: names.Namespace) -> Iterator[Draft]:
        return (drafts.draft(key, value, namespace, subjects) for key, (value, subjects) in self._records.items())


def _kind(value: dict[str, Any]) -> str:
    """Tell what an item without a type is by its fields."""
    is_entity, is_relation = "observations" in value or "entityType" in value, "relationType" in value
    if is_entity == is_relation:
        raise InvalidInput(
            "It is valid JSON, but not a record with 'key' and 'value', an entity with 'name' and 'observations',"
            " or a relation with 'from', 'to' and 'relationType'."
        )
    return "entity" if is_entity else "relation"


def _place(kind: str, value: dict[str, Any]) -> tuple[str, list[str]]:
    """Return the key and the subjects of an entity or a relation."""
    if kind == "entity":
        name, said = _name(value, "name"), value.setdefault("observations", [])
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
    """Add what a later item says. Where the two disagree, the earlier stands and the later is kept under `also`."""
    differing = {}
    for field, part in later.items():
        known = earlier.setdefault(field, part)
        if field == "observations" and isinstance(known, list) and isinstance(part, list):
            had = set(map(repr, known))
            known += [each for each in part if repr(each) not in had]
        elif known != part and field not in ("name", "from", "to"):
            differing[field] = part
    if not differing:
        return
    if not isinstance(also := earlier.setdefault("also", []), list):
        raise InvalidInput("It disagrees with an earlier item of the same name, whose 'also' is not a list. Keep one.")
    if differing not in also:
        also.append(differing)
