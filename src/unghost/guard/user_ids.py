"""Finding the user's id in a record that moves in, and the namespace that the id gives it."""

import re
from contextlib import suppress
from typing import Any

import msgspec

from unghost.errors import InvalidInput
from unghost.guard.protocol import Namespace
from unghost.rules import names

ID = "{id}"

_FORMS = "Say where the user's id is with field=NAME, namespace=PATTERN or key=PATTERN, such as 'namespace=users/{id}'."
_NO_ID = "It has no user's id for the {id} of its namespace. --id-from says where that is."
_SEVERAL = "It has several users' ids, and its namespace has room for one."
_AMBIGUOUS = "Its name fits the pattern in more than one way, so the user's id is not known."


def has_id(namespace: Namespace) -> bool:
    return any(ID in label for label in namespace)


def filled(namespace: Namespace, ids: tuple[str, ...]) -> Namespace:
    """Put an id into a namespace. The labels are already apart, so no character of the id can add one."""
    if len(ids) != 1:
        raise InvalidInput(_SEVERAL if ids else _NO_ID)
    return names.namespace([label.replace(ID, ids[0]) for label in namespace])


def in_field(value: Any, field: str) -> tuple[str, ...]:
    """Return the ids in a field, where a period leads into an object. A text that is JSON counts as that."""
    while field:
        if isinstance(value, str):
            with suppress(ValueError, RecursionError):
                value = msgspec.json.decode(value)
        if not isinstance(value, dict):
            return ()
        name, _, field = (field, "", "") if field in value else field.partition(".")
        value = value.get(name)
    found = value if isinstance(value, list) else [value]
    return names.subjects([str(each) if type(each) is int else each for each in found if each not in (None, "")])


class IdFrom:
    """Where the id is: in a field of the value, at the start of the namespace, or in the key."""

    def __init__(self, given: object) -> None:
        kind, _, self._text = given.partition("=") if isinstance(given, str) else ("", "", "")
        self.kind = kind.strip().lower()
        if self.kind not in ("field", "namespace", "key") or not self._text:
            raise InvalidInput(_FORMS)
        self._patterns = self._text.split("/") if self.kind == "namespace" else [self._text]
        if self.kind == "field" and ID in self._text:
            raise InvalidInput("A field is given by its name, such as field=user_id.")
        if self.kind != "field" and (self._text.count(ID) != 1 or not all(self._patterns)):
            raise InvalidInput("A pattern has {id} once and no empty label, such as 'namespace=users/{id}'.")
        if self.kind != "field" and (f"*{ID}" in self._text or f"{ID}*" in self._text):
            raise InvalidInput("A * beside {id} leaves open where the id ends. Put the separator between them.")

    def ids(self, namespace: Namespace, key: str, values: list[Any]) -> tuple[str, ...]:
        """Return a record's ids. A thread has a value for each checkpoint, which is its metadata."""
        if self.kind == "field":
            return names.subjects([each for value in values for each in in_field(value, self._text)])
        texts = namespace[: len(self._patterns)] if self.kind == "namespace" else (key,)
        if len(texts) < len(self._patterns):
            return ()
        pairs = list(zip(self._patterns, texts, strict=True))
        if not all(_fits(pattern.replace(ID, "*"), text) for pattern, text in pairs):
            return ()
        return names.subjects([each for pattern, text in pairs if ID in pattern for each in _id_in(pattern, text)])

    def remainder(self, namespace: Namespace) -> Namespace:
        """Return a namespace without the labels that the pattern spells out, since the new one takes their place."""
        if self.kind != "namespace":
            return namespace
        open_ = (label for pattern, label in zip(self._patterns, namespace, strict=False) if "*" in pattern)
        return *open_, *namespace[len(self._patterns) :]


def _fits(pattern: str, text: str) -> bool:
    return re.fullmatch(".*".join(map(re.escape, pattern.split("*"))), text, re.DOTALL) is not None


def _id_in(pattern: str, text: str) -> list[str]:
    """`{id}-*` could make `ann-marie-1` Ann's. So an id counts only if the text can be read in no other way."""
    before, after = pattern.split(ID)
    starts = [at for at in range(len(text)) if _fits(before, text[:at])]
    ends = [at for at in range(len(text) + 1) if _fits(after, text[at:])]
    found: set[str] = set()
    for each in (text[start:end] for start in starts for end in ends if start < end):
        found.add(each)
        if len(found) > 1:
            raise InvalidInput(_AMBIGUOUS)
    return list(found)
