"""Files as records: a folder is a namespace, and a file's name is its key.

So forgetting a folder destroys its key too, which reaches files that have expired, are damaged, or
that only another copy of the data has. The caller holds the home's lock from its first read to its write.
"""

import re
import unicodedata
from dataclasses import dataclass
from typing import NamedTuple

from unghost import Receipt, Record, extension
from unghost.errors import InvalidInput, StorageError
from unghost.extension import Draft, Extension

LABEL = "anthropic-memory"  # Not "memories", where many applications keep records of their own.
VERSION = 1

ROOT = "/memories"
MAX_DEPTH = 32
MAX_NAME_BYTES = 255
MAX_LENGTH = 16_384

Path = tuple[str, ...]

# Line breaks and tabs would forge rows of a listing, and a backslash may be meant as a separator.
_FORBIDDEN = re.compile("[\\\\\x00-\x1f\x7f-\x9f\u2028\u2029\ud800-\udfff]")


# A path from the model, as the names below /memories. No error repeats it.


def parse(text: str) -> Path:
    """The root is `()`. Names are composed as the store composes them, so that equal paths compare equal."""
    if len(text) > MAX_LENGTH:
        raise InvalidInput(f"A path has at most {MAX_LENGTH:,} characters.")
    if not f"{text}/".startswith(f"{ROOT}/"):
        raise InvalidInput(f"The path must be {ROOT}, or start with {ROOT}/.")
    if _FORBIDDEN.search(text):
        raise InvalidInput("A path must not hold a backslash, a control character or invalid Unicode.")
    names = unicodedata.normalize("NFC", text).split("/")[2:]
    if ".." in names:
        raise InvalidInput("A path must not hold '..'.")
    return within_limits(tuple(name for name in names if name not in ("", ".")))


def within_limits(path: Path) -> Path:
    if len(path) > MAX_DEPTH:
        raise InvalidInput(f"A path has at most {MAX_DEPTH} names below {ROOT}.")
    if any(len(name.encode()) > MAX_NAME_BYTES for name in path):
        raise InvalidInput(f"A name in a path has at most {MAX_NAME_BYTES} bytes.")
    return path


def show(path: Path) -> str:
    return "/".join((ROOT, *path))


class File(NamedTuple):
    path: Path
    text: str
    record: Record


@dataclass(frozen=True, repr=False)
class Files:
    home: Extension
    root: tuple[str, ...]
    subjects: tuple[str, ...]

    def get(self, path: Path) -> File | None:
        record = self.home.memory.get(path[-1], namespace=self.root + path[:-1]) if path else None
        return self._file(record) if record else None

    def below(self, folder: Path) -> list[File]:
        return [self._file(record) for record in self.home.memory.records(self.root + folder)]

    def require_free(self, path: Path) -> None:
        if not path or self.get(path) or self.below(path):
            raise InvalidInput("A file or directory already exists at that path. Edit it, or delete it first.")
        if any(self.get(path[:depth]) for depth in range(1, len(path))):
            raise InvalidInput("A part of that path is a file, not a directory.")

    def put(self, path: Path, text: str) -> None:
        """For a text that holds all that the file held, since earlier versions keep their key."""
        self.home.put([self._draft(path, text)])

    def rewrite(self, file: File, text: str) -> Receipt:
        return self.home.revise(rewrite=[(file.record, self._draft(file.path, text))])

    def move(self, files: list[File], old: Path, new: Path) -> Receipt:
        """Under new keys. A later delete knows only the new name, so nothing may be left under the old one."""
        moves = [(file, within_limits(new + file.path[len(old) :])) for file in files]
        return self.home.revise(rewrite=[(file.record, self._draft(to, file.text)) for file, to in moves])

    def forget(self, path: Path) -> list[Receipt]:
        """Asks the store and not a listing, which would miss what has expired or is half forgotten."""
        receipts = []
        name, parent, folder = path[-1], self.root + path[:-1], self.root + path
        if self.home.memory.forget(name, namespace=parent, dry_run=True).count:
            receipts.append(self.home.memory.forget(name, namespace=parent))
        if self.home.memory.forget_namespace(folder, dry_run=True).count:
            receipts.append(self.home.memory.forget_namespace(folder))
        return receipts

    def forget_all(self) -> Receipt:
        return self.home.memory.forget_namespace(self.root)

    def _draft(self, path: Path, text: str) -> Draft:
        # No vector: the embedder must not run under the lock, and the next search supplies one.
        return extension.draft(path[-1], {"v": VERSION, "text": text}, self.root + path[:-1], subjects=self.subjects)

    def _file(self, record: Record) -> File:
        value = record.value if isinstance(record.value, dict) else {}
        if isinstance(version := value.get("v"), int) and version > VERSION:
            raise StorageError("A memory file was written by a newer unghost. Upgrade to read it.")
        if version != VERSION or not isinstance(value.get("text"), str):
            raise StorageError(f"Record {record.ref.id} is among the memory tool's files, but is not one.")
        return File((*record.namespace[len(self.root) :], record.key), value["text"], record)
