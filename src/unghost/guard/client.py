"""A back end as the guard uses it: with every optional part filled in, and its errors translated."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from unghost import disk, times
from unghost.errors import BackendError, Error, InvalidInput, translated
from unghost.guard.entry import Entry
from unghost.guard.protocol import (
    Name,
    Named,
    Namespace,
    Origin,
    Part,
    Refused,
    Replica,
    Traces,
    refuse_async,
    strings_in,
    texts_in,
)
from unghost.guard.verification import MISSES_IN_A_ROW
from unghost.rules.contract import Contract
from unghost.scan.model import Source

NOTHING: Name = ((), "")  # Stands for a namespace or subject without records, whose nodes must still answer.
UNLISTED = Replica("", None)  # Stands for the nodes of a store that did not say which it has.


@dataclass(frozen=True)
class Nodes:
    """The copies at one moment. `balanced` means that the replicas are unknown, behind the back end's `read`."""

    replicas: Sequence[Replica]
    balanced: bool
    backups: Sequence[Path] = ()
    retired: int = 0  # How many times its owner has declared that a copy is gone.

    @property
    def reads(self) -> int:
        """How often to read a key on each node."""
        return MISSES_IN_A_ROW if self.balanced else 1

    @property
    def names(self) -> frozenset[str]:
        return frozenset(replica.name for replica in self.replicas)


class BackendClient:
    def __init__(
        self,
        backend: Any,
        contract: Contract | None = None,
        backups: Iterable[Any] | None = None,
        entry: Entry | None = None,
    ) -> None:
        if not all(callable(getattr(backend, call, None)) for call in ("read", "write", "forget")):
            raise InvalidInput("A back end needs the methods read, write and forget. For a URL, use unghost.connect.")
        self._backend = backend
        self._takes_token = _accepts(backend.forget, "idempotency_token")
        self.has_namespaces = _accepts(backend.forget, "namespace")
        self.name = entry.name if entry else str(getattr(backend, "name", None) or type(backend).__name__)
        self.entry = entry
        self.siblings: Sequence[BackendClient] = ()  # The other stores of its stores file, which may share its files.
        self.refusals: dict[Name, str] = {}  # Why the last forget of each of these did not go through.
        self.hides_ids = getattr(backend, "hides_ids", "")  # In "all" its records, or in "deleted" ones.
        self.forms = tuple(getattr(backend, "forms", None) or ())
        self.contract: Contract | None = contract or getattr(backend, "contract", None)
        if not isinstance(self.contract, Contract | None):
            raise InvalidInput("The contract must be an unghost.Contract.")
        self.backups = _folders(backups)
        stated = getattr(backend, "identity", None)
        first = None if stated else next((file for file in self.files() or () if isinstance(file, Path)), None)
        # What its state is filed under. `identity.recognise` replaces it if the home knows the store by another.
        self.identity = ascii(str(stated or f"{type(backend).__qualname__} {first.resolve() if first else ''}"))[1:-1]
        # While this stays the same, so does the data behind the back end. A store that is known by its class alone
        # may share its identity with another, so there it holds only for this client. `origin` keeps it current.
        self.opener = "" if stated or first else os.urandom(8).hex()
        # A wrapper with an identity of its own is not the store whose methods it hands on.
        inner = getattr(getattr(backend, "origin", None), "__self__", backend)
        self._has_origin = self.has("origin") and getattr(inner, "identity", None) == stated
        self._origin_asked = False

    def has(self, part: str, parameter: str = "") -> bool:
        """Whether it has this part. A `parameter` tells the part from an older adapter's own method of that name."""
        call = getattr(self._backend, part, None)
        return callable(call) and (not parameter or _accepts(call, parameter))

    def ask(self, part: str, *arguments: Any, **options: Any) -> Any:
        return self._call(part, getattr(self._backend, part), *arguments, **options)

    def listed(self, part: str, *arguments: Any) -> list[Any]:
        """Call a part and list its result, which may be lazy and so fail while it is iterated."""
        return list(self.lazily(part, *arguments))

    def lazily(self, part: str, *arguments: Any) -> Iterator[Any]:
        items, end = self._call(part, iter, self.ask(part, *arguments) or ()), object()
        return iter(partial(self._call, part, next, items, end), end)

    # Records

    def name_of(self, key: str, namespace: Namespace) -> Name:
        if namespace and not self.has_namespaces:
            raise InvalidInput(f"{self.name} has no namespaces.")
        return self._name(self.ask("canonical", key, namespace) if self.has("canonical") else (namespace, key))

    def names(self, part: str, within: object) -> list[Name]:
        if not self.has(part):
            by, instead = ("subject", "a namespace or a key") if part == "keys_of" else ("namespace", "a key")
            raise InvalidInput(f"{self.name} cannot list its records by {by} (it has no '{part}'). Name {instead}.")
        return self._as_names(self.listed(part, within))

    def places(self, given: Iterable[Named]) -> list[Named]:
        """Turn each pattern that is all of a namespace into that, which the back end can also spell for a scan."""

        def plainest(place: Named) -> Named:
            if len(place.pieces) == 2 and not place.pieces[1] and self.has("flat_key"):
                labels, key = self.name_of(f"{place.pieces[0]}key", ())
                return Named("", labels, "") if labels and key == "key" else place
            return place

        return list(map(plainest, given))

    def listing(self, place: Named) -> list[Name]:
        """List the records of a subject, of a namespace, or with a pattern's keys."""
        if not place.pieces:
            return self.names("keys_of", place.subject) if place.subject else self.names("keys", place.namespace)
        found = self.ask("keys_matching", place.pieces) if self.has("keys_matching") else None
        if found is not None:
            return self._as_names(found)
        return [name for name in self.names("keys", ()) if fits(self.flat_key(name), place.pieces)]

    def flat_key(self, name: Name) -> str:
        """Spell a name as one text, as a pattern does."""
        return str(self.ask("flat_key", name[1], name[0])) if self.has("flat_key") else "/".join((*name[0], name[1]))

    def records_of(self, subject: str) -> list[Name]:
        """List a subject's records. An entry says where those are, also in a store that knows no subjects."""
        if self.entry is None:
            return self.names("keys_of", subject)
        found = []
        for place in self.entry.places_of(subject):
            with suppress(InvalidInput):  # It has nothing under a name that it cannot spell.
                found += self.listing(self.places([place])[0])
        return found

    @property
    def is_listable(self) -> bool:
        return self.has("parts", "name") or self.has("export_records") or self.has("keys")

    def parts(self) -> Iterator[Part]:
        """Yield all that the store holds: each record, or each of its rows."""
        if self.has("parts", "name"):
            yield from self.lazily("parts", None)
        elif self.has("export_records"):
            yield from filter(None, map(self._exported, self.lazily("export_records", ())))
        else:
            values = ((name, self.read(name)) for name in self.names("keys", ()))
            yield from (Part(name, name, value, strings_in(value)) for name, value in values if value is not None)

    def meet(self, other: "BackendClient") -> None:
        """Show the back end another of its stores file, which may be in the same database."""
        if self.has("meet", "other"):
            self.ask("meet", other._backend)  # noqa: SLF001

    def side_effects(self, names: Iterable[Name]) -> list[str]:
        if not self.has("side_effects"):
            return []
        return list(
            dict.fromkeys(str(each) for name in names for each in self.listed("side_effects", name[1], name[0]))
        )

    def read(self, name: Name, replica: Replica | None = None) -> Any:
        read = replica.read if replica else self._backend.read
        if read is None:
            raise BackendError("The node cannot be reached.")
        return None if name == NOTHING else self._call("read", read, name[1], **_within(name))

    def write(self, name: Name, value: Any) -> Any:
        return self.ask("write", name[1], value, **_within(name))

    def forget(self, tokens: dict[Name, str]) -> dict[Name, Any]:
        """Forget these names, and return the answers of the forgets that went through."""
        answers: dict[Name, Any] = {NOTHING: None} if NOTHING in tokens else {}
        names = [name for name in tokens if name != NOTHING]
        if names and not self._is_unchanged():
            return answers  # The caller chose these names for the data that was there before.
        batches = [names] if names and self.has("forget_many") else [[name] for name in names]
        for batch in batches:
            try:
                answers |= dict.fromkeys(batch, self._forget(batch, tokens[batch[0]]))
            except Refused as refusal:
                self.refusals |= dict.fromkeys(batch, str(refusal))
                batches += [[name] for name in batch] if len(batch) > 1 else []
            except Error:
                if not self._answers(batch[0]):
                    break  # The rest would each wait for the same time-out. They stay quarantined.
        return answers

    def traces(self, name: Name) -> Traces:
        traces = self.ask("traces", name[1], name[0]) if self.has("traces") and name != NOTHING else Traces()
        self._require(isinstance(traces, Traces) and not isinstance(traces.texts, str), "traces that are no Traces")
        return traces

    def remains(self, name: Name) -> list[str]:
        return self.listed("remains", name[1], name[0]) if self.has("remains") and name != NOTHING else []

    def live_traces(self) -> Iterator[Traces]:
        if self.has("live_traces"):
            yield from self.lazily("live_traces")
        elif self.has("keys"):
            yield from (Traces(texts_in(self.read(name))) for name in self.names("keys", ()))

    # Nodes

    def origin(self) -> Origin | None:
        """Ask the primary what it is now, or return None if the back end does not say."""
        origin = self.ask("origin") if self._has_origin else None
        if not isinstance(origin, Origin):
            return None
        run = origin.run or (origin.folder and disk.file_id(str(origin.folder)), origin.address)
        self.opener, self._origin_asked = ascii((run, *origin.history)), True
        return origin

    def nodes(self) -> Nodes:
        """List the replicas that the store has now. If it cannot say, that list counts as one that is down."""
        if not self.has("replicas"):
            return Nodes((), balanced=True)
        try:
            listed = self.listed("replicas")
            self._require(all(isinstance(each, Replica) for each in listed), "a replica that is no Replica")
        except BackendError:
            listed = [UNLISTED]
        return Nodes(listed, balanced=False)

    def label(self, replica: Replica | None = None) -> str:
        return f"{replica.name or 'the list of replicas'} of {self.name}" if replica else self.name

    def files(self) -> Sequence[Source] | None:
        found = self.ask("files") if self.has("files") else None
        return None if found is None else sources(found)

    def _require(self, holds: bool, otherwise: str) -> None:
        if not holds:
            raise BackendError(f"{self.name} gave {otherwise}.")

    def _as_names(self, given: Iterable[Any]) -> list[Name]:
        return [self.name_of(key, labels) for labels, key in map(self._name, given)]

    def _name(self, given: Any) -> Name:
        match given:
            case ([*labels], str(key)) if all(isinstance(label, str) for label in labels):
                return tuple(labels), key
        raise BackendError(f"{self.name} gave a name that is not a namespace and a key, all text.")

    def _is_unchanged(self) -> bool:
        before = self.opener if self._origin_asked else None
        try:
            self.origin()
        except BackendError:
            return False
        return before in (None, self.opener)

    def _exported(self, line: Any) -> Part | None:
        self._require(isinstance(line, Mapping) and "key" in line, "a record that is not a dict with a key")
        labels, value, created = line.get("namespace") or (), line.get("value"), None
        with suppress(InvalidInput):
            created = times.parse(line.get("created_at"), "")
        with suppress(InvalidInput, BackendError):  # No forget can name it either.
            labels, key = self._name((labels.split("/") if isinstance(labels, str) else labels, line["key"]))
            name, subjects = self.name_of(key, labels), [str(each) for each in line.get("subjects") or ()]
            return Part(
                name,
                name,
                value,
                strings_in(list(value) if isinstance(value, set) else value),
                subjects,
                created_at=created,
            )
        return None

    def answers(self) -> bool:
        try:
            self.origin()
        except BackendError:
            return False
        return self._has_origin

    def _answers(self, name: Name) -> bool:
        try:
            self.read(name)
        except Error:
            return False
        return True

    def _forget(self, batch: list[Name], token: str) -> Any:
        if self.has("forget_many"):
            return self.ask("forget_many", batch)
        options = _within(batch[0]) | ({"idempotency_token": token} if self._takes_token else {})
        return self.ask("forget", batch[0][1], **options)

    def _call(self, part: str, call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
        result = translated(f"use '{part}' of {self.name}", call, *arguments, **options)
        refuse_async(result)
        return result


def sources(files: Iterable[Any]) -> list[Source]:
    # One path in place of a list would be taken letter by letter, and "/" is a folder.
    listed = [files] if isinstance(files, str | bytes | os.PathLike) else files
    return translated("list a back end's files", lambda: [f if isinstance(f, bytes) else Path(f) for f in listed])


def fits(key: str, pieces: Sequence[str]) -> bool:
    """Whether a key is these pieces, with anything between them."""
    if len(pieces) == 1:
        return key == pieces[0]
    at = len(pieces[0])
    for piece in pieces[1:-1]:
        if (at := key.find(piece, at)) < 0:
            return False
        at += len(piece)
    return key.startswith(pieces[0]) and key[at:].endswith(pieces[-1])


def _within(name: Name) -> dict[str, Any]:
    return {"namespace": name[0]} if name[0] else {}


def _accepts(call: Callable[..., Any], parameter: str) -> bool:
    try:
        known = inspect.signature(call).parameters
    except ValueError:  # A built-in.
        return False
    return parameter in known or any(each.kind is each.VAR_KEYWORD for each in known.values())


def _folders(backups: Iterable[Any] | None) -> list[Path] | None:
    if backups is None:
        return None
    listed: list[Any] = list(backups) if isinstance(backups, list | tuple | set) else [None]
    if not all(isinstance(folder, str | os.PathLike) and os.fspath(folder) for folder in listed):
        raise InvalidInput("'backups' must be a list of folders, or [] to declare that there are none.")
    return [Path(folder).expanduser().absolute() for folder in listed]
