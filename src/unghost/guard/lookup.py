"""What each store of a stores file has of one person. Nothing here changes a store or a case."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import msgspec

from unghost.errors import BackendError, InvalidInput
from unghost.guard import restores
from unghost.guard.case_store import Item, Person, Phase
from unghost.guard.client import NOTHING, BackendClient
from unghost.guard.entry import Entry
from unghost.guard.protocol import Name, Named
from unghost.guard.requests import Request
from unghost.guard.selection import Selection, select
from unghost.guard.surroundings import Surroundings
from unghost.guard.workflow import Workflow
from unghost.ledger.chain import Operation
from unghost.rules.identifiers import is_slight
from unghost.rules.verdict import ORDINARY, Circumstances
from unghost.wording import counted


@dataclass
class Found:
    """What one store has of one person, or why it could not be asked."""

    entry: Entry
    problem: str = ""
    selection: Selection | None = None
    places: list[Named] = field(default_factory=list)
    listed: list[Name] = field(default_factory=list)
    sizes: dict[Name, int] = field(default_factory=dict)  # In rows or lines, where a record has several.
    tags: set[str] = field(default_factory=set)
    around: Circumstances = ORDINARY
    doubt: str = ""
    notes: list[str] = field(default_factory=list)  # What else its forget reaches.


class Lookup:
    """`down` has the reason for each entry that has no client."""

    def __init__(self, workflow: Workflow, entries: Sequence[Entry], down: Mapping[str, str]) -> None:
        self._workflow, self._store, self._entries, self._down = workflow, workflow.store, entries, dict(down)
        self._clients = {client.name: client for client in workflow.clients}
        self._surroundings: dict[str, Surroundings] = {}
        self._tag = self._store.port.read(restores.tagger)

    def records(self, entry: Entry, person: Person) -> list[Name]:
        return self._around(entry.name).records(entry, person.all_ids, self._known_people)[0]

    def export(self, person: Person) -> Iterator[dict[str, Any]]:
        """Yield the records in the person's places. It raises if a store cannot be asked."""
        for entry in self._entries:
            if entry.name in self._down:
                raise BackendError(
                    f"The store '{entry.name}' cannot be asked, so nothing was exported. {self._down[entry.name]}"
                )
            client = self._clients[entry.name]
            for name in self.records(entry, person):
                if (value := client.read(name)) is not None:
                    yield {
                        "store": entry.name,
                        "namespace": list(name[0]),
                        "key": name[1],
                        "value": _as_json(value),
                    } | ({"shared": True} if _is_shared(client, name) else {})

    def look(self, entry: Entry, person: Person) -> Found:
        if entry.name in self._down:
            return Found(entry, self._down[entry.name])
        client = self._clients[entry.name]
        try:
            return self._select(entry, self._around(entry.name), person)
        except InvalidInput as error:
            return Found(entry, str(error))
        except BackendError as error:
            if not client.answers():
                self._down[entry.name] = str(error)  # Every other request would wait for the same time-out.
            return Found(entry, str(error))

    def _around(self, name: str) -> Surroundings:
        if name not in self._surroundings:
            self._surroundings[name] = Surroundings(self._store, self._clients[name])
        return self._surroundings[name]

    def _known_people(self) -> Iterator[str]:
        for name in self._clients.keys() - self._down.keys():
            with suppress(BackendError, InvalidInput):  # Its own row says so.
                yield from self._around(name).people

    def _select(self, entry: Entry, around: Surroundings, person: Person) -> Found:
        client, request = around.client, Request(Operation.FORGET_SUBJECT, subject=person.subject)
        places = client.places(around.places(entry, person.all_ids))
        listed, doubtful = around.records(entry, person.all_ids, self._known_people)
        names = list(dict.fromkeys([*listed, *around.half_forgotten(request.target)]))
        selection = select(self._store, client, around.nodes, names, request, self._workflow.time.now(), set(listed))
        found = Found(entry, "", selection, places, listed, around=around.circumstances(places, listed))
        found.tags = restores.tags_of_places(self._tag, places)
        witnesses = self._store.witnesses(client, selection.items) | selection.witnesses
        for item in (item for item in selection.items if item.matched):
            parts = client.listed("parts", item.name) if client.has("parts", "name") and item.name in listed else []
            found.sizes[item.within or item.name] = len(parts) or 1
            if witness := witnesses.get(item.id):
                found.tags |= restores.tags_of_record(self._tag, item.name, witness, parts)
        if not listed and any(place.subject for place in places) and around.names_nobody:
            found.doubt = f"no record of {entry.name} has the field that the stores file names, so check its spelling"
        if doubtful:
            found.doubt = (
                f"{entry.name} keeps {counted(doubtful, 'key')} that may be of a longer id (to take such keys too,"
                " add a pattern with one more separator and *)"
            )
        found.notes = client.side_effects(listed)
        # It stands for the person: for records that were deleted earlier, and for mentions in those of others.
        standing = Item(name=NOTHING, matched=False, opened_at=self._workflow.time.now(), opener=client.opener)
        standing.restored_at, standing.places = self._store.restored_at(), places
        standing.identifiers = [text for text in (*person.identifiers, *person.also) if not is_slight(text)]
        standing.phase = Phase.RELEASED if selection.items else Phase.FORGET  # Its records wait for the lag.
        standing.listed_in_part = not all(replica.read for replica in around.nodes.replicas)
        standing.mentioned = None if client.is_listable else []
        selection.items.append(standing)
        return found


def _is_shared(client: BackendClient, name: Name) -> bool:
    return client.has("parts", "name") and any(len(set(part.subjects)) > 1 for part in client.lazily("parts", name))


def _as_json(value: Any) -> Any:
    """Return a value as JSON can hold it. Bytes become base64."""
    if isinstance(value, dict):
        return {name if isinstance(name, str) else str(_as_json(name)): _as_json(part) for name, part in value.items()}
    if isinstance(value, list | tuple | set):
        return list(map(_as_json, sorted(value, key=str) if isinstance(value, set) else value))
    return msgspec.to_builtins(value, enc_hook=str)
