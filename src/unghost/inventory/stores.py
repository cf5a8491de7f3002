"""`Stores`, the public face of a stores file."""

import time
from collections.abc import Callable, Iterable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import Any, Literal, Self, overload

from unghost.disk import Location
from unghost.errors import InvalidInput
from unghost.guard import waivers
from unghost.guard.case_store import HOME, Person
from unghost.guard.entry import SUBJECT
from unghost.guard.lookup import Lookup
from unghost.guard.people import Asked, People
from unghost.guard.quarantine import Time
from unghost.guard.requests import exact
from unghost.guard.workflow import Workflow
from unghost.inventory import doctor, file
from unghost.inventory.connections import Reached, reached
from unghost.ledger.receipts import Case, Receipt
from unghost.rules import names
from unghost.rules.durations import wait_in_seconds
from unghost.rules.policy import suggest
from unghost.store import memory
from unghost.store.records import Finding, Plan, SweepResult

Ids = Mapping[str, str | Iterable[str]]

_REQUEST = ("subject", "ids", "also", "theirs", "reference")
_MOST_TEXTS = 100


class Stores:
    """Every store of a stores file, and the home's own records, under one request and one receipt.

    Each call connects anew, so a store that was down is tried again. `memory` is the home, which has the cases and
    the receipts. `on_case` and `clock` are as for a `Guard`.
    """

    def __init__(
        self,
        path: Location,
        *,
        home: Location,
        keys: Location | None = None,
        on_case: Callable[[Case], object] | None = None,
        clock: Callable[[], float] = time.time,
    ) -> None:
        if on_case is not None and not callable(on_case):
            raise InvalidInput("'on_case' must be a function that takes a case.")
        self._listed, self._on_case, self._time = file.read(path), on_case, Time.of(clock)
        self.memory = memory.open(home, keys=keys, clock=clock)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self.memory.close()

    @property
    def ids(self) -> list[str]:
        """The names of the ids that the file can use, besides the subject."""
        return list(dict.fromkeys(name for each in self._listed for name in each.entry.takes if name != SUBJECT))

    # fmt: off
    @overload
    def forget_subject(self, subject: str, *, ids: Ids | None = ..., also: Iterable[str] = ...,
                       theirs: Iterable[str] = ..., reference: str | None = ..., purge: bool = ...,
                       max_wait_ms: float = ..., dry_run: Literal[False] = ...) -> Receipt: ...
    @overload
    def forget_subject(self, subject: str, *, ids: Ids | None = ..., also: Iterable[str] = ...,
                       theirs: Iterable[str] = ..., reference: str | None = ..., purge: bool = ...,
                       max_wait_ms: float = ..., dry_run: Literal[True]) -> Plan: ...
    # fmt: on
    def forget_subject(
        self,
        subject: str,
        *,
        ids: Ids | None = None,
        also: Iterable[str] = (),
        theirs: Iterable[str] = (),
        reference: str | None = None,
        purge: bool = False,
        max_wait_ms: float = 2000,
        dry_run: bool = False,
    ) -> Any:
        """Forget a person in every store. The same subject and reference continue an earlier request.

        `ids` are the person's others, by name, and `also` more texts to look for. `theirs` names the records, as a
        dry run does, in which such a text is another person's own. A store that is down leaves its row open.
        """
        request = {"subject": subject, "ids": ids, "also": also, "theirs": theirs, "reference": reference}
        return self._forget([_asked(request)], purge, max_wait_ms, dry_run, lambda: None)[0]

    def forget_subjects(
        self,
        requests: Iterable[Mapping[str, Any]],
        *,
        purge: bool = False,
        max_wait_ms: float = 2000,
        dry_run: bool = False,
        progress: Callable[[], None] = lambda: None,
    ) -> list[Any]:
        """Carry out many requests with one wait, one purge and one scan. Returns a receipt, or a plan, for each.

        A request is a dict of `forget_subject`'s arguments up to `reference`. `progress` is called as each is listed.
        The batch is refused if one of them is closed and its person has records again.
        """
        checked = []
        for number, request in enumerate(_listed(requests, "The requests"), 1):
            try:
                checked.append(_asked(request))
            except InvalidInput as error:
                raise InvalidInput(f"Request {number}: {error} Nothing was forgotten.") from None
        return self._forget(checked, purge, max_wait_ms, dry_run, progress, is_batch=True) if checked else []

    def export(self, subject: str, *, ids: Ids | None = None, readable: bool = False) -> list[dict[str, Any]]:
        """Return all that the stores and the home have in the person's places, each item with its `store`.

        It raises `BackendError` if a store cannot be asked, since the answer would not be complete.
        """
        person = _asked({"subject": subject, "ids": ids}).person
        with self._reached(strict=True) as (workflow, down):
            found = list(Lookup(workflow, [each.entry for each in self._listed], down).export(person))
        own = (line for each in person.subjects_in_home for line in self.memory.export(subject=each, readable=readable))
        return found + [{"store": HOME} | line for line in {repr(line): line for line in own}.values()]

    def sweep(self, *, purge: bool = False, erase_restored: bool = False, max_wait_ms: float = 2000) -> SweepResult:
        """Sweep the home, carry on with every open request, and reopen each whose records are back.

        Those records are forgotten again only with `erase_restored`.
        """
        max_wait, own = wait_in_seconds(max_wait_ms), self.memory.sweep()
        with self._reached(strict=False) as (workflow, down):
            seen = workflow.watch(erase=bool(erase_restored))
            self._people(workflow, down).catch_up()
            issued, failures = workflow.carry_on(max_wait, purge=purge)
        problems = {name: each.problem for name, each in seen.items() if each.problem} | down
        return replace(
            own,
            receipts=(*own.receipts, *issued),
            cases=tuple(self.memory.cases()),
            restored=sum(each.back for each in seen.values()),
            newer=sum(each.new for each in seen.values()),
            problems=(
                *(f"{name} could not be asked. {why}" for name, why in problems.items()),
                *(f"{client.name} was not purged. {why}" for client, why in failures.items()),
            ),
        )

    def waive(self, case: str, *, reason: str) -> Receipt:
        """Close an `unverified` case, named by its id or its reference, with a reason that its receipt keeps."""
        return waivers.waive(self.memory, case, reason)

    def retire(self, copy: Location) -> bool:
        """Declare that a store, a replica or a backup folder is gone for good. Returns whether it was known.

        A store's open rows become `unverified`. One that still answers is not retired.
        """
        with self._reached(strict=False) as (workflow, _):
            answers = any(client.name == copy for client in workflow.clients)
            return bool(not answers and waivers.retire(workflow.store, str(copy))) or workflow.retire(str(copy))

    def doctor(self) -> list[Finding]:
        """Check each entry against its store, and say what status a request can reach there at `best`."""
        with self._reached(strict=False) as (workflow, down):
            clients = {client.name: client for client in workflow.clients}
            return [
                doctor.examine(workflow.store, clients[name], each)
                if (name := each.entry.name) in clients
                else doctor.unreachable(each, down[name])
                for each in self._listed
            ]

    def _forget(
        self,
        requests: list[Asked],
        purge: bool,
        max_wait_ms: float,
        dry_run: bool,
        progress: Callable[[], None],
        *,
        is_batch: bool = False,
    ) -> list[Any]:
        max_wait = wait_in_seconds(max_wait_ms)
        with self._reached(strict=True) as (workflow, down):
            people = self._people(workflow, down)
            if is_batch:
                people.refuse_closed(requests)
            if dry_run:
                return people.plan(requests, progress)
            return people.forget(requests, max_wait, purge=purge, advance=progress)

    def _reached(self, *, strict: bool) -> AbstractContextManager[Reached]:
        return reached(Workflow(self.memory, [], self._time, self._on_case), self._listed, strict=strict)

    def _people(self, workflow: Workflow, down: Mapping[str, str]) -> People:
        return People(workflow, [each.entry for each in self._listed], down)


def _asked(request: object) -> Asked:
    if not isinstance(request, Mapping):
        raise InvalidInput("A request is a dict with at least a 'subject'.")
    for name in request.keys() - _REQUEST:
        raise InvalidInput(f"It has an unknown field. {suggest(str(name), _REQUEST)}")
    if not isinstance(given := request.get("ids") or {}, Mapping):
        raise InvalidInput("The ids must be a dict, such as {'email': ...}.")
    ids: dict[str, list[str]] = {}
    for name, values in given.items():
        if not isinstance(name, str) or not name.isidentifier() or name.casefold() == SUBJECT:
            raise InvalidInput("An id's name is one word, such as email. The name 'id' is the subject's own.")
        ids.setdefault(name.casefold(), []).extend(_texts(values, f"The id '{name}'"))
    also = _texts(request.get("also"), "A text to look for")
    person = Person(subject=exact(request.get("subject"), "The subject"), ids=ids, also=also)
    if also:
        from unghost.rules.mentions import Matcher

        try:
            Matcher(also)
        except InvalidInput:
            raise InvalidInput("A text to look for needs at least three letters, or four digits.") from None
    reference = names.checked_reference(request.get("reference"), [*person.identifiers, *also], ())
    return Asked(
        person, reference, [exact(each, "A record's name") for each in _listed(request.get("theirs"), "theirs")]
    )


def _listed(given: object, what: str) -> list[Any]:
    if given is None or isinstance(given, str):
        return [] if given is None else [given]
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidInput(f"{what} must be text or a list, not {type(given).__name__}.")
    return list(given)


def _texts(given: object, what: str) -> list[str]:
    if len(texts := _listed(given, what)) > _MOST_TEXTS:
        raise InvalidInput(f"{what} is given more than {_MOST_TEXTS} times.")
    return list(dict.fromkeys(exact(text, what) for text in texts))
