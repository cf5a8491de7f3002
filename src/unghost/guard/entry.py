"""One entry of a stores file: where a person is in that store, and what its owner declares of it."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from string import Formatter

from unghost.errors import InvalidInput
from unghost.guard.protocol import Named

SUBJECT = "id"  # What a template calls the subject.

Ids = Mapping[str, Sequence[str]]  # A person may have several of one kind, or none.


@dataclass(frozen=True)
class Template:
    """A text with ids in it, cut at its separators. An id is filled in after the cut, so it stays text."""

    pieces: tuple[tuple[tuple[str, str | None], ...], ...]  # Each is literal texts, with the id that follows each.

    @classmethod
    def parse(cls, text: str, separator: str = "") -> "Template":
        pieces: list[list[tuple[str, str | None]]] = [[]]
        try:
            parsed = list(Formatter().parse(text))
        except ValueError:
            raise InvalidInput("A brace is not closed. Write {{ and }} for braces that are part of a name.") from None
        for literal, name, form, conversion in parsed:
            if name is not None and (form or conversion or not name.isidentifier()):
                raise InvalidInput("Braces take the name of an id, such as {id} or {email}.")
            *ended, last = literal.split(separator) if separator else [literal]
            for part in ended:
                pieces[-1].append((part, None))
                pieces.append([])
            pieces[-1].append((last, name and name.casefold()))
        template = cls(tuple(map(tuple, pieces)))
        if not template.names:
            raise InvalidInput("It has no {id}, so every request would forget the same records.")
        return template

    @classmethod
    def of_namespace(cls, text: str) -> "Template":
        template = cls.parse(text, "/")
        if "*" in text:
            raise InvalidInput("A namespace takes no *. It covers all below it, and a label above can be another id.")
        if not all(any(literal or name for literal, name in piece) for piece in template.pieces):
            raise InvalidInput('A label is empty. Write it like "memories/{id}".')
        return template

    @classmethod
    def of_keys(cls, text: str) -> "Template":
        if re.search(r"\*[^\W_]*\{[^{]|[^}]\}[^\W_]*\*", text):
            raise InvalidInput("A * beside an id would also match longer ids. Put the separator between them.")
        return cls.parse(text, "*")

    @property
    def names(self) -> list[str]:
        return list(dict.fromkeys(name for piece in self.pieces for _, name in piece if name))

    def filled(self, ids: Ids) -> Iterator[tuple[str, ...]]:
        """Yield its pieces, once for each way to fill them."""
        for values in product(*(ids[name] for name in self.names)):
            given: dict[str | None, str] = {None: "", **dict(zip(self.names, values, strict=True))}
            yield tuple("".join(literal + given[name] for literal, name in piece) for piece in self.pieces)

    def telling(self) -> int:
        """Return the place of the first piece that has an id."""
        return next(at for at, piece in enumerate(self.pieces) if any(name for _, name in piece))

    def expression(self) -> list[str]:
        """Return each piece as a regular expression that any id fits."""
        return ["".join(re.escape(text) + (".+" if name else "") for text, name in piece) for piece in self.pieces]


@dataclass(frozen=True, kw_only=True)
class Entry:
    name: str
    namespaces: tuple[Template, ...] = ()
    keys: tuple[Template, ...] = ()
    by_subject: bool = False  # The back end lists a person's records, by a field or by itself.
    field: str = ""
    value: Template | None = None  # What the field has. By default the id of the field's name, or else the subject.
    backups: tuple[Path, ...] | None = None  # None if nothing is declared.
    kept_for: float = 0.0  # How long the backups that cannot be scanned are kept.
    waiver: str = ""
    ordinary_tables: tuple[str, ...] = ()

    @property
    def needs(self) -> list[str]:
        """The ids that a request must give."""
        templates = (*self.namespaces, *self.keys, *([self.value] if self.value else ()))
        return list(dict.fromkeys(name for template in templates for name in template.names))

    @property
    def takes(self) -> list[str]:
        """The ids that it would use, if a request gave them."""
        return self.needs + ([self.field.rpartition(".")[2].casefold()] if self.field and not self.value else [])

    def places(self, ids: Ids) -> list[Named]:
        if lacking := [name for name in self.needs if name not in ids]:
            raise InvalidInput(f"The store '{self.name}' needs {{{lacking[0]}}}. Give it, as --id {lacking[0]}=VALUE.")
        found = [Named("", labels, "") for template in self.namespaces for labels in template.filled(ids)]
        for template in self.keys:
            found += [Named(pieces[template.telling()], (), "", pieces) for pieces in template.filled(ids)]
        if self.value:
            found += [Named("", (), value) for (value,) in self.value.filled(ids)]
        elif self.by_subject:
            found += [
                Named("", (), value) for value in ids.get(self.takes[-1] if self.field else SUBJECT, ids[SUBJECT])
            ]
        return list(dict.fromkeys(found))

    def places_of(self, name: str) -> list[Named]:
        """Return where somebody would be who is known by only this name, whichever kind of id it is."""
        return self.places({each: [name] for each in (SUBJECT, *self.needs)})
