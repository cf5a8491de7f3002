"""Where the records of an app, a user and a session are, and whose they are. docs/how-to/adk.md has the layout."""

import hashlib
import re
from collections.abc import Callable, Iterable
from typing import Any
from urllib.parse import quote, unquote

from unghost import AsyncMemory, Memory, Record
from unghost.errors import InvalidInput, StorageError
from unghost.extension import Extension
from unghost.rules import names
from unghost.rules.names import Namespace, NamespaceLike

VERSION = 1
SESSIONS = "adk-sessions"
HEAD = "head"
STATE = "state"

Subjects = Callable[[str, str], Iterable[str]]

_NUMBER = re.compile("[0-9]{12}")


class Places:
    """One memory, with the namespaces and the subjects that ADK's names have in it."""

    def __init__(self, memory: Memory | AsyncMemory, namespace: NamespaceLike, subjects: Subjects | None) -> None:
        if subjects is not None and not callable(subjects):
            raise InvalidInput("'subjects' must be a function from the app's name and the user's id to a list.")
        self.home, self._within, self._subjects = Extension(memory), names.namespace(namespace), subjects

    def app(self, app_name: str) -> Namespace:
        return (*self._within, "adk", _label(app_name))

    def user(self, app_name: str, user_id: str) -> Namespace:
        return (*self.app(app_name), _label(user_id))

    def session(self, app_name: str, user_id: str, session_id: str) -> Namespace:
        return (*self.user(app_name, user_id), SESSIONS, _label(session_id))

    def memories(self, app_name: str, user_id: str) -> Namespace:
        return (*self.user(app_name, user_id), "adk-memories")

    def subjects(self, app_name: str, user_id: str) -> tuple[str, ...]:
        """Return a user's subjects. An id that would share its subject with another id is refused."""
        if self._subjects is None and names.name(user_id, "The user's id") != user_id:
            raise InvalidInput(
                "The user's id is not in Unicode's form NFC, so another id could be the same subject. "
                "Normalise it, or pass subjects=."
            )
        if not (found := names.subjects(self._subjects(app_name, user_id) if self._subjects else [user_id])):
            raise InvalidInput("'subjects' gave none, so forgetting the user would not reach their data.")
        return found


def _label(name: object) -> str:
    """Return a different label for every text, also one that is empty or equal to another after NFC."""
    if not isinstance(name, str):
        raise InvalidInput(f"The name of an app, a user or a session must be text, not {type(name).__name__}.")
    if len(label := quote(name, safe="@:+=,", errors="surrogatepass")) > names.MAX_NAME_BYTES:
        raise InvalidInput("The name of an app, a user or a session is too long.")
    return label or "#"


def name_of(label: str) -> str:
    return "" if label == "#" else unquote(label, errors="surrogatepass")


def is_event(record: Record) -> bool:
    return record.namespace[-2:-1] == (SESSIONS,) and bool(_NUMBER.fullmatch(record.key))


def memory_key(*ids: str) -> str:
    return hashlib.sha256(repr(ids).encode()).hexdigest()[:32]


def value_of(record: Record, *fields: str) -> dict[str, Any]:
    """Return a record's value, after checking its version and that it has these fields."""
    value = record.value if isinstance(record.value, dict) else {}
    if isinstance(version := value.get("v"), int) and version > VERSION:
        raise StorageError("The record was written by a newer unghost. Upgrade to use it.")
    if version != VERSION or not value.keys() >= set(fields):
        raise StorageError(f"Record {record.ref.id} is among ADK's records, but is not one.")
    return value
