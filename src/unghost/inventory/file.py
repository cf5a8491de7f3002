"""Reading a stores file. Every error names its line, and none repeats a URL, which can hold a password."""

import os
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any
from urllib.parse import quote

from unghost import disk, documents
from unghost.backends import urls
from unghost.disk import Location
from unghost.errors import InvalidInput
from unghost.guard.case_store import HOME
from unghost.guard.entry import Entry, Template
from unghost.rules import names
from unghost.rules.durations import seconds
from unghost.rules.policy import suggest
from unghost.rules.vocabulary import word

MAX_BYTES = 256 << 10
MAX_STORES = 200

_NAME = re.compile(r"\w[\w .-]{0,63}")
_VARIABLE = re.compile(r"\$\{([^}]*)\}")
_SYNTAX = re.compile(r"(.*) \(at (?:line (\d+), column \d+|end of document)\)", re.DOTALL)
_DURATION = re.compile(r"\d[\d.]* *[A-Za-z]*")
_ON_DISK = ("sqlite", "jsonl", "chroma", "lancedb", "mem0")
_SETTINGS = ("url", "namespace", "keys", "field", "value", "backups", "waiver", "ordinary_tables")
# By the start of the URL, what can say where a person is. Another package's back end may take any of the three.
_LOCATORS = {
    "redis": ("keys", "namespace"),
    "rediss": ("keys", "namespace"),
    "langgraph": ("namespace",),
    "sql": ("field",),
    "jsonl": ("field",),
    "checkpoints": ("field", "keys"),
    "openai-sessions": ("keys",),
    "mem0": ("namespace",),  # Without one, its own `user_id` says.
}
_ANY_LOCATOR = ("field", "namespace", "keys")


@dataclass(frozen=True)
class Listed:
    """An entry, with what is needed to reach its store and to point at its lines."""

    entry: Entry
    url: str = field(repr=False)
    at: Callable[[str], str]  # Names the line of one of its settings.


def read(file: Location) -> list[Listed]:
    path = disk.checked_path(file, "The stores file")
    try:
        with path.open("rb") as opened:
            content = opened.read(MAX_BYTES + 1)
    except OSError as error:
        raise InvalidInput(f"Cannot read {path}: {error.strerror}.") from None
    if len(content) > MAX_BYTES:
        raise InvalidInput(f"{path} is larger than {MAX_BYTES >> 10} KiB.")
    text = None
    with suppress(UnicodeError):  # The error would hold the whole file.
        text = documents.decode(content)
    if text is None:
        raise InvalidInput(f"{path} is not Unicode text. Save it as UTF-8.")
    return _File(path, text.splitlines()).entries()


class _File:
    def __init__(self, path: Path, lines: list[str]) -> None:
        self._path, self._lines = path, lines

    def entries(self) -> list[Listed]:
        found: dict[str, Listed] = {}
        for top, tables in self._parsed().items():
            with self._at(top):
                if word(top) != "stores" or not isinstance(tables, dict):
                    raise InvalidInput("Every table is one store, and is written like [stores.NAME].")
            for name, table in tables.items():
                with self._at(top, name):
                    _check_name(name, table, found)
                found[name.casefold()] = self._entry(top, name, table)
        if not found:
            raise InvalidInput(f"{self._path} names no store. Add one like [stores.NAME], with its url.")
        return list(found.values())

    def _parsed(self) -> dict[str, Any]:
        try:
            return tomllib.loads("\n".join(self._lines))
        except tomllib.TOMLDecodeError as error:
            found = _SYNTAX.fullmatch(str(error))
            line, why = (found[2] or len(self._lines), found[1]) if found else (1, "it cannot be read")
        except (RecursionError, ValueError):
            line, why = 1, "a value is nested too deeply, or is too long"
        raise InvalidInput(f"{self._path.name}, line {line}: This is not valid TOML ({why}).")

    def _entry(self, top: str, name: str, table: dict[str, Any]) -> Listed:
        spelled: dict[str, str] = {}
        for setting in table:
            with self._at(top, name, setting):
                if word(setting) not in _SETTINGS:
                    raise InvalidInput(f"There is an unknown setting. {suggest(word(setting), _SETTINGS)}")
                if spelled.setdefault(word(setting), setting) != setting:
                    raise InvalidInput("A setting is given twice.")

        def where(setting: str) -> tuple[str, ...]:
            return (top, name, spelled[setting]) if setting in spelled else (top, name)

        def parsed(setting: str, parse: Callable[[Any], Any], default: Any) -> Any:
            with self._at(*where(setting)):
                return parse(table[spelled[setting]]) if setting in spelled else default

        backups, kept_for = parsed("backups", self._backups, (None, 0.0))
        entry = Entry(
            name=name,
            namespaces=parsed("namespace", lambda given: tuple(map(Template.of_namespace, _texts(given))), ()),
            keys=parsed("keys", lambda given: tuple(map(Template.of_keys, _texts(given))), ()),
            field=parsed("field", _text, ""),
            value=parsed("value", lambda given: Template.parse(_text(given)), None),
            backups=backups,
            kept_for=kept_for,
            waiver=parsed("waiver", lambda given: " ".join(_text(given).split()), ""),
            ordinary_tables=parsed("ordinary_tables", lambda given: tuple(_texts(given)), ()),
        )
        with self._at(*where("url")):
            if "url" not in spelled:
                raise InvalidInput("The store has no url.")
            url = self._url(_text(table[spelled["url"]]))
            location = urls.parse(url)
        allowed = (
            _LOCATORS.get(location.scheme.partition("+")[0], _ANY_LOCATOR) if urls.is_ours(location) else _ANY_LOCATOR
        )
        is_mem0 = location.scheme == "mem0"
        for setting in (each for each in _ANY_LOCATOR if each in spelled):
            with self._at(*where(setting)):
                if setting not in allowed and not (is_mem0 and entry.field == "user_id"):
                    raise InvalidInput(f"This kind of store takes no '{setting}'. It takes '{allowed[0]}'.")
                if setting == "field" and "subject" in location.options:
                    raise InvalidInput("The URL's 'subject' names the field too. Keep one of the two.")
        is_placed = bool(entry.namespaces or entry.keys)
        by_subject = bool(entry.field) or "subject" in location.options or (is_mem0 and not is_placed)
        with self._at(*where("value")):
            if entry.value and not by_subject:
                raise InvalidInput("'value' says what a 'field' has, and there is none.")
            if not (by_subject or is_placed):
                raise InvalidInput(f"Say where a person is in this store, with '{allowed[0]}'.")
        if entry.field and not is_mem0:
            url += f"{'&' if '?' in url else '?'}subject={quote(entry.field, safe='')}"
        return Listed(replace(entry, by_subject=by_subject), url, lambda setting: self._place(where(setting)))

    def _url(self, text: str) -> str:
        """Fill in the environment's variables. A relative path starts at the file's folder, wherever a command runs."""

        def filled(found: re.Match[str]) -> str:
            is_password = text[found.start() - 1 : found.start()] == ":" and text[found.end() :].startswith("@")
            return quote(_variable(found), safe="") if is_password else _variable(found)

        scheme, separator, rest = _VARIABLE.sub(filled, text).partition("://")
        is_relative = rest.partition("?")[0] and not (rest.startswith("~") or Path(rest).is_absolute())
        if scheme.lower().rpartition("+")[2] in _ON_DISK and is_relative:
            rest = f"{self._path.absolute().parent}/{rest}"
        return scheme + separator + rest

    def _backups(self, given: Any) -> tuple[tuple[Path, ...], float]:
        if given == [] or (isinstance(given, str) and word(given) == "none"):
            return (), 0.0
        advice = 'Write "none", how long they are kept, as "35d", or a list of folders to scan, as ["/srv/dumps"].'
        if not isinstance(given, str | list):
            raise InvalidInput(advice)
        texts = [_VARIABLE.sub(_variable, text) for text in _texts(given)]
        times = [text for text in texts if _DURATION.fullmatch(text)]
        folders = [text for text in texts if text not in times]
        if "none" in map(word, folders) or (isinstance(given, str) and folders and not set(folders[0]) & set("/\\")):
            raise InvalidInput(advice)
        paths = (self._path.absolute().parent / Path(folder).expanduser() for folder in folders)
        return tuple(paths), max((seconds(text, "The time for which they are kept") for text in times), default=0.0)

    @contextmanager
    def _at(self, *keys: str) -> Iterator[None]:
        try:
            yield
        except InvalidInput as error:
            raise InvalidInput(f"{self._place(keys)}: {error}") from None

    def _place(self, keys: tuple[str, ...]) -> str:
        """Find the line that defines a key, which the parser does not say: the file has it from there on."""
        for start in (at for at, line in enumerate(self._lines) if keys[-1] in line and line.strip()[:1] != "#"):
            if _has(self._up_to(start), keys):
                return f"{self._path.name}, line {start + 1}"
        return self._path.name

    def _up_to(self, start: int) -> dict[str, Any]:
        """Parse the file to the end of the statement on this line."""
        for end in range(start + 1, min(start + 100, len(self._lines)) + 1):
            with suppress(tomllib.TOMLDecodeError):
                return tomllib.loads("\n".join(self._lines[:end]))
        return {}


def _has(document: Any, keys: tuple[str, ...]) -> bool:
    return not keys or (isinstance(document, dict) and keys[0] in document and _has(document[keys[0]], keys[1:]))


def _check_name(name: str, table: object, earlier: Mapping[str, Listed]) -> None:
    if not isinstance(table, dict):
        raise InvalidInput("Every table is one store, and is written like [stores.NAME].")
    if not _NAME.fullmatch(name):
        raise InvalidInput("A store's name has at most 64 letters, digits, spaces, hyphens and periods.")
    if name.casefold() in (HOME, *earlier):
        raise InvalidInput("That name is taken, by an earlier store or by the home itself.")
    if len(earlier) == MAX_STORES:
        raise InvalidInput(f"A file has at most {MAX_STORES} stores.")


def _variable(found: re.Match[str]) -> str:
    if not (value := os.environ.get(found[1], "") if found[1].isidentifier() else ""):
        which = f"The environment variable {found[1]}" if found[1].isidentifier() else "The variable in ${...}"
        raise InvalidInput(f"{which} is not set.")
    return value


def _text(given: object) -> str:
    if not isinstance(given, str) or not given.strip():
        raise InvalidInput("It must be a text in quotes, and not an empty one.")
    names.name(given, "It")
    return given.strip()


def _texts(given: object) -> list[str]:
    if given == []:
        raise InvalidInput("The list must not be empty.")
    return list(map(_text, given if isinstance(given, list) else [given]))
