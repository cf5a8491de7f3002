"""Anthropic's memory tool, with its files kept in a `Memory`.

The SDK's runners log exceptions, so no error holds a path or any text. The model loses nothing by
that: a result is tied to the call that it answers.
"""

# ruff: noqa: E402
from unghost.extras import require

require("anthropic", "anthropic")

import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from anthropic.lib.tools import BetaFunctionToolResultType, ToolError
from anthropic.tools.memory import BetaAbstractMemoryTool, BetaAsyncAbstractMemoryTool
from anthropic.types import beta

from unghost import AsyncMemory, Memory, Receipt, Record, extension
from unghost.errors import InvalidInput, StorageError, WriteRefused
from unghost.extension import UNTOLD, Draft, Extension, Run, in_thread, warn_if_incomplete
from unghost.rules import names
from unghost.rules.vocabulary import Status

__all__ = ["AsyncUnghostMemoryTool", "UnghostMemoryTool"]


_COMMANDS = ("view", "create", "str_replace", "insert", "delete", "rename")
_ADVICE = "Give the memory tool subjects=[user_id], or subjects=[] if its files are nobody's."
_MISSING = "The path does not exist. Please provide a valid path."

MAX_LINES = 999_999
LISTED_LEVELS = 2
CONTEXT_LINES = 2
NAMED_MATCHES = 20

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
    """Split a path into its names, of which the root has none.

    They are composed as the store composes them, so that equal paths compare equal.
    """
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


# Files as records: a folder is a namespace, and a file's name is its key.
#
# So forgetting a folder destroys its key too, which reaches files that have expired, are damaged, or
# that only another copy of the data has. The caller holds the home's lock from its first read to its write.


class File(NamedTuple):
    path: Path
    text: str
    record: Record


@dataclass(frozen=True, repr=False)
class Files:
    home: Extension
    root: tuple[str, ...]
    subjects: tuple[str, ...]
    run: Run  # The tool cannot tell where a conversation begins or ends.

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
        """Store a text that holds all that the file held. Earlier versions keep their key."""
        self.home.put(self.home.cleaned(self.run, [self._draft(path, text)]))

    def rewrite(self, file: File, text: str) -> Receipt:
        [new] = self.home.cleaned(self.run, [self._draft(file.path, text)])
        return self.home.revise(rewrite=[(file.record, new)])

    def move(self, files: list[File], old: Path, new: Path) -> Receipt:
        """Move files, under new keys.

        A later delete knows only the new name, so nothing may be left under the old one.
        """
        moves = [(file, within_limits(new + file.path[len(old) :])) for file in files]
        moved = self.home.cleaned(self.run, [self._draft(to, file.text) for file, to in moves])
        return self.home.revise(rewrite=[(file.record, draft) for file, draft in zip(files, moved, strict=True)])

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


class UnghostMemoryTool(BetaAbstractMemoryTool):
    """For `client.beta.messages.tool_runner`. Files live below `namespace`, and belong to `subjects`."""

    def __init__(
        self,
        memory: Memory | AsyncMemory,
        *,
        namespace: names.NamespaceLike = (),
        subjects: Iterable[str] = UNTOLD,
        cache_control: beta.BetaCacheControlEphemeralParam | None = None,
    ) -> None:
        super().__init__(cache_control=cache_control)
        root = names.namespace((*names.namespace(namespace), LABEL))
        home = Extension(memory)
        self._files = Files(home, root, names.subjects(subjects), home.begin_run(open_ended=True))
        if subjects is UNTOLD or subjects is None:
            self._files.home.without_subjects(_ADVICE)

    def execute(self, command: beta.BetaMemoryTool20250818Command) -> BetaFunctionToolResultType:
        _require_known(command)
        return super().execute(command)

    def view(self, command: beta.BetaMemoryTool20250818ViewCommand) -> str:
        with self._turn():
            path = _path(command, "path")
            if file := self._files.get(path):
                lines = numbered(file.text, *_view_range(command))
                return f"Here's the content of {command.path} with line numbers:\n{lines}"
            below = self._files.below(path)
            if path and not below:
                raise InvalidInput(_MISSING)
        rows = listing(path, command.path, {file.path: file.text for file in below})
        return (
            f"Here're the files and directories up to {LISTED_LEVELS} levels deep in {command.path}, "
            f"excluding hidden items:\n{rows}"
        )

    def create(self, command: beta.BetaMemoryTool20250818CreateCommand) -> str:
        with self._files.home.writing(), self._turn():
            path, text = _path(command, "path"), _text(command, "file_text")
            self._files.require_free(path)
            self._files.put(path, text)
        return f"File created successfully at: {command.path}"

    def str_replace(self, command: beta.BetaMemoryTool20250818StrReplaceCommand) -> str:
        with self._turn():
            old, new = _text(command, "old_str"), _replacement(command)
            file = self._existing(command)
            text, snippet = replaced(file.text, old, new)
            caveat = ""
            if old in new:  # Nothing is removed, so backups may keep their version of the file.
                self._files.put(file.path, text)
            else:
                caveat = _caveat(self._files.rewrite(file, text))
        return (
            f"The memory file has been edited.{caveat} "
            f"Here is the snippet showing the change (with line numbers):\n{snippet}"
        )

    def insert(self, command: beta.BetaMemoryTool20250818InsertCommand) -> str:
        with self._turn():
            after, addition = getattr(command, "insert_line", None), _text(command, "insert_text")
            if type(after) is not int:
                raise InvalidInput("insert_line must be given, as an integer.")
            file = self._existing(command)
            self._files.put(file.path, inserted(file.text, after, addition))
        return f"The file {command.path} has been edited."

    def delete(self, command: beta.BetaMemoryTool20250818DeleteCommand) -> str:
        with self._turn():
            if not (path := _path(command, "path")):
                raise InvalidInput(f"{ROOT} itself cannot be deleted. Delete what is in it.")
            if not (receipts := self._files.forget(path)):
                raise InvalidInput("The path does not exist, so nothing was deleted.")
        worst = min(receipts, key=lambda receipt: list(Status).index(receipt.status))
        return _outcome(worst, f"Successfully deleted {command.path}", f"{command.path} is out of view")

    def rename(self, command: beta.BetaMemoryTool20250818RenameCommand) -> str:
        with self._turn():
            old, new = _path(command, "old_path"), _path(command, "new_path")
            if not old:
                raise InvalidInput(f"{ROOT} itself cannot be renamed.")
            moving = [file] if (file := self._files.get(old)) else self._files.below(old)
            if not moving:
                raise InvalidInput("There is nothing at old_path.")
            self._files.require_free(new)
            if new[: len(old)] == old:
                raise InvalidInput("A directory cannot be moved into itself.")
            caveat = _caveat(self._files.move(moving, old, new))
        return f"Successfully renamed {command.old_path} to {command.new_path}{caveat and '.'}{caveat}"

    def clear_all_memory(self) -> str:
        """Forget every file, and nothing else in the namespace. The model has no command for this."""
        return _outcome(self._files.forget_all(), "All memory cleared", "All memory is out of view")

    def _existing(self, command: object) -> File:
        path = _path(command, "path")
        if file := self._files.get(path):
            return file
        raise InvalidInput("The path is a directory, not a file." if not path or self._files.below(path) else _MISSING)

    @contextmanager
    def _turn(self) -> Iterator[None]:
        """Let one command run at a time in all processes. Faults of the storage pass, so that the runner logs them."""
        try:
            with self._files.home.locked():
                yield
        except (InvalidInput, WriteRefused) as error:
            raise ToolError(str(error)) from None


class AsyncUnghostMemoryTool(BetaAsyncAbstractMemoryTool):
    """`UnghostMemoryTool` for the runner of an `AsyncAnthropic` client."""

    def __init__(
        self,
        memory: Memory | AsyncMemory,
        *,
        namespace: names.NamespaceLike = (),
        subjects: Iterable[str] = UNTOLD,
        cache_control: beta.BetaCacheControlEphemeralParam | None = None,
    ) -> None:
        super().__init__(cache_control=cache_control)
        self._home = Extension(memory)
        if subjects is UNTOLD or subjects is None:  # Here too, so that the warning names the caller's line.
            self._home.without_subjects(_ADVICE)
        self._tool = UnghostMemoryTool(memory, namespace=namespace, subjects=subjects)

    async def execute(self, command: beta.BetaMemoryTool20250818Command) -> BetaFunctionToolResultType:
        _require_known(command)
        return await super().execute(command)

    async def view(self, command: beta.BetaMemoryTool20250818ViewCommand) -> str:
        return await in_thread(self._tool.view, command)

    async def create(self, command: beta.BetaMemoryTool20250818CreateCommand) -> str:
        return await self._home.write_in_thread(partial(self._tool.create, command))

    async def str_replace(self, command: beta.BetaMemoryTool20250818StrReplaceCommand) -> str:
        return await self._home.write_in_thread(partial(self._tool.str_replace, command))

    async def insert(self, command: beta.BetaMemoryTool20250818InsertCommand) -> str:
        return await self._home.write_in_thread(partial(self._tool.insert, command))

    async def delete(self, command: beta.BetaMemoryTool20250818DeleteCommand) -> str:
        return await in_thread(self._tool.delete, command)

    async def rename(self, command: beta.BetaMemoryTool20250818RenameCommand) -> str:
        return await self._home.write_in_thread(partial(self._tool.rename, command))

    async def clear_all_memory(self) -> str:
        return await in_thread(self._tool.clear_all_memory)


def _outcome(receipt: Receipt, done: str, hidden: str) -> str:
    warn_if_incomplete(receipt)
    if receipt.status is Status.ABSENT:
        return f"{done}. {receipt.summary}"
    if receipt.status is Status.ERASED:
        limit = "This does not cover what other files or this conversation repeat."
        return f"{done}. {receipt.summary} {limit} Receipt: {receipt.id}"
    return f"{hidden}, but NOT erased (status: {receipt.status}). {receipt.summary} Receipt: {receipt.id}"


def _caveat(receipt: Receipt) -> str:
    warn_if_incomplete(receipt)
    if receipt.status is Status.ERASED:
        return ""
    return f" The earlier version is NOT erased (status: {receipt.status}). {receipt.summary}"


# The SDK builds a command from whatever the model sent, and checks none of it.


def _require_known(command: object) -> None:
    if getattr(command, "command", None) not in _COMMANDS:
        raise ToolError(f"The command must be one of: {', '.join(_COMMANDS)}.")


def _text(command: object, field: str) -> str:
    value = getattr(command, field, None)
    if not isinstance(value, str):
        raise InvalidInput(f"{field} must be given, as a string.")
    return value


def _replacement(command: object) -> str:
    """Return `new_str`. Without it the command is a deletion, unless the model gave the text another name."""
    if getattr(command, "new_str", None) is None and not any((getattr(command, "model_extra", None) or {}).values()):
        return ""
    return _text(command, "new_str")


def _path(command: object, field: str) -> Path:
    return parse(_text(command, field))


def _view_range(command: object) -> list[int]:
    value = getattr(command, "view_range", None) or [1, -1]
    if not isinstance(value, list) or len(value) != 2 or any(type(number) is not int for number in value):
        raise InvalidInput("view_range must be two integers: the first line, and the last or -1.")
    return value


# Editing and showing text, in the shapes that the model knows from Anthropic's own tool.


def numbered(text: str, first: int = 1, last: int = -1) -> str:
    """Lines count from 1, and a `last` of -1 is the end."""
    first = max(first, 1)
    lines = text.split("\n")[first - 1 : None if last == -1 else last]
    if len(lines) > MAX_LINES:
        raise InvalidInput(f"A view has at most {MAX_LINES:,} lines. Give a view_range.")
    return "\n".join(f"{number:6}\t{line}" for number, line in enumerate(lines, first))


def replaced(text: str, old: str, new: str) -> tuple[str, str]:
    """Return the new text, and its lines around the change."""
    count = text.count(old)
    if count == 0:
        raise InvalidInput("No replacement was performed: old_str does not appear verbatim in the file.")
    if count > 1:
        raise InvalidInput(
            f"No replacement was performed: old_str appears {count:,} times, starting in lines "
            f"{_lines_with(text, old)}. Make it unique."
        )
    line = text.count("\n", 0, text.index(old)) + 1
    edited = text.replace(old, new)
    return edited, numbered(edited, line - CONTEXT_LINES, line + CONTEXT_LINES)


def inserted(text: str, after: int, addition: str) -> str:
    lines = text.removesuffix("\n").split("\n") if text else []
    if not 0 <= after <= len(lines):
        raise InvalidInput(f"insert_line must be within the range [0, {len(lines)}].")
    edited = "\n".join([*lines[:after], addition.rstrip("\n"), *lines[after:]])
    return edited.removesuffix("\n") + "\n"


def listing(folder: Path, asked: str, texts: Mapping[Path, str]) -> str:
    """Show a folder's entries with their sizes. A folder's size is that of the files below it."""
    sizes: Counter[Path] = Counter()
    for path, text in texts.items():
        size = len(text.encode())
        for depth in range(len(folder), min(len(path), len(folder) + LISTED_LEVELS) + 1):
            sizes[path[:depth]] += size
    rows = [f"{_size(sizes.pop(folder, 0))}\t{asked}"]
    for path in sorted(sizes):
        if not any(name.startswith(".") for name in path[len(folder) :]):
            rows.append(f"{_size(sizes[path])}\t{show(path)}{'' if path in texts else '/'}")
    return "\n".join(rows)


def _lines_with(text: str, part: str) -> str:
    lines: list[int] = []
    at = -1
    while len(lines) < NAMED_MATCHES and (at := text.find(part, at + 1)) >= 0:
        lines.append(text.count("\n", 0, at) + 1)
    return ", ".join(map(str, lines))


def _size(count: int) -> str:
    power = sum(count >= 1024**step for step in (1, 2, 3))
    unit = 1024**power
    return f"{count / unit:.{1 if count % unit else 0}f}{'BKMG'[power]}"
