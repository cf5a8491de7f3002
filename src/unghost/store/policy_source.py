"""Where a home keeps its policy, in unghost.toml or in the database, and how a running process follows it."""

import logging
import os
import re
import time
import tomllib
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple, Protocol

from unghost import documents
from unghost.errors import InvalidInput
from unghost.rules.policy import Policy, parse_policy
from unghost.store.engines.protocol import Engine

FILE = "unghost.toml"

MAX_BYTES = 1 << 20
_QUIET = 0.05  # Seconds. A file that is being saved is missing, empty or cut short, and may parse all the same.
_LOOKS = 10
_AS_STAT_DOES = os.access in os.supports_effective_ids
# tomllib's time and memory grow with the square of a key's parts. No setting has more than three.
_LONG_KEY = re.compile(r"""(?:^|[\[{,])(?:[ \t]*+(?:[\w-]++|"(?:[^"\\\n]|\\.)*+"|'[^'\n]*+')[ \t]*+\.){32}""", re.M)


class PolicySource(Protocol):
    policy: Policy

    def follow(self) -> None:
        """Take up a change. One that is broken leaves the last good policy in force."""

    def require_sound(self) -> None:
        """Raise if the policy is broken now. It is asked before anything is destroyed."""


class LastGood:
    """The policy that any of a memory's connections read last."""

    policy: Policy | None = None
    _warned = ""

    def keep(self, policy: Policy) -> Policy:
        self.policy, self._warned = policy, ""
        return policy

    def unless_broken(self, load: Callable[[], Policy]) -> Policy:
        try:
            return load()
        except InvalidInput as error:
            if self.policy is None:
                raise
            if str(error) != self._warned:
                self._warned = str(error)
                logging.getLogger("unghost").warning("%s The earlier policy holds, but no sweep runs.", error)
            return replace(self.policy)


class _Stamp(NamedTuple):
    modified: float
    changed: float
    size: int
    inode: int


class PolicyFile:
    """Opening a broken file is an error. One that breaks later leaves the last good policy in force."""

    def __init__(self, home: Path, last: LastGood | None = None) -> None:
        self._path, self._last = str(home / FILE), last or LastGood()
        self._stamp: _Stamp | None = None
        self.policy = self._last.unless_broken(self._load)  # A new object each time the file changes.

    def follow(self) -> None:
        """Take up a change of the file. This costs one system call while there is none."""
        if self._stamp is None and not os.access(self._path, os.F_OK, effective_ids=_AS_STAT_DOES):
            return  # Most homes have no file, and the error from `stat` would be a twentieth of a read.
        if self._look() != self._stamp:
            self.policy = self._last.unless_broken(self._load)

    def require_sound(self) -> None:
        """Read the file whatever its times say, and raise if it is broken."""
        stamp, policy = self._stamp, self._load()
        if (stamp, self.policy) != (self._stamp, policy):
            self.policy = policy

    def _load(self) -> Policy:
        return self._last.keep(parsed(self._settled, self._path))

    def _settled(self) -> bytes:
        for _ in range(_LOOKS):
            earlier, self._stamp = self._stamp, self._look()
            if abs(time.time() - self._stamp.modified) < _QUIET if self._stamp else earlier:
                time.sleep(_QUIET)
            content = self._read()
            if self._look() == self._stamp:
                return content
        raise InvalidInput("It keeps changing.")

    def _read(self) -> bytes:
        try:
            with open(self._path, "rb") as file:
                content = file.read(MAX_BYTES + 1)
        except FileNotFoundError:
            return b""
        if len(content) > MAX_BYTES:
            raise InvalidInput(f"It is larger than {MAX_BYTES >> 20} MiB.")
        return content

    def _look(self) -> _Stamp | None:
        try:
            status = os.stat(self._path)
        except OSError:
            return None
        return _Stamp(status.st_mtime, status.st_ctime, status.st_size, status.st_ino)


def parsed(read: Callable[[], bytes], where: str) -> Policy:
    try:
        return parse_policy(_toml(documents.decode(read())))
    except tomllib.TOMLDecodeError as error:
        problem = _syntax(str(error))
    except UnicodeError:
        problem = "It is not Unicode text; save it as UTF-8."
    except OSError as error:
        problem = f"It cannot be read: {error.strerror}."
    except RecursionError:
        problem = "It is nested too deeply."
    except InvalidInput as error:
        problem = str(error)
    except ValueError:
        problem = "It holds a number with too many digits."
    # Raised out here, because the error above may hold the text and would be chained to this one.
    raise InvalidInput(f"{where}: {problem}")


def _toml(text: str) -> dict[str, object]:
    if _LONG_KEY.search(text):
        raise InvalidInput("It is nested too deeply.")
    return tomllib.loads(text)


def _syntax(message: str) -> str:
    """Reword the parser's error, which quotes what is repeated, and that may be a namespace."""
    if message.startswith(("Cannot", "Duplicate")):
        return f"A table or a setting is given twice (at {message.rpartition('(at ')[2]}."
    return f'It is not valid TOML: {message}. Write lines like ttl = "30d" and [namespaces."a/b"].'


class PolicyRow:
    """A cluster's policy: the text of an unghost.toml, in the database."""

    def __init__(self, engine: Engine, edition: Callable[[], str], last: LastGood | None = None) -> None:
        self._engine, self._edition, self._last = engine, edition, last or LastGood()
        self._seen = edition()
        self.policy = self._last.unless_broken(self._load)  # A new object each time the text changes.

    def follow(self) -> None:
        if (edition := self._edition()) != self._seen:
            self.policy = self._last.unless_broken(self._load)
            self._seen = edition

    def require_sound(self) -> None:
        if (policy := self._load()) != self.policy:
            self.policy = policy

    def _load(self) -> Policy:
        (text,) = self._engine.one("SELECT text FROM policy") or ("",)
        return self._last.keep(parsed(text.encode, "The policy in the database"))
