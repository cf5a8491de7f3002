"""The tool's commands.

The SDK's runners log exceptions, so no error holds a path or any text. The model loses nothing by
that: a result is tied to the call that it answers.
"""

import asyncio
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from anthropic.lib.tools import BetaFunctionToolResultType, ToolError
from anthropic.tools.memory import BetaAbstractMemoryTool, BetaAsyncAbstractMemoryTool
from anthropic.types import beta

from unghost.errors import InvalidInput, WriteRefused
from unghost.integrations.anthropic import paths, texts
from unghost.integrations.anthropic.files import LABEL, File, Files
from unghost.integrations.arguments import blocking, note_incomplete
from unghost.ledger.receipts import Receipt
from unghost.rules.vocabulary import Status
from unghost.store import names

if TYPE_CHECKING:
    from unghost import AsyncMemory, Memory

_COMMANDS = ("view", "create", "str_replace", "insert", "delete", "rename")
_MISSING = "The path does not exist. Please provide a valid path."


class UnghostMemoryTool(BetaAbstractMemoryTool):
    """For `client.beta.messages.tool_runner`. Files live below `namespace`, and belong to `subjects`."""

    def __init__(
        self,
        memory: "Memory | AsyncMemory",
        *,
        namespace: names.NamespaceLike = (),
        subjects: Iterable[str] = (),
        cache_control: beta.BetaCacheControlEphemeralParam | None = None,
    ) -> None:
        super().__init__(cache_control=cache_control)
        root = names.namespace((*names.namespace(namespace), LABEL))
        self._files = Files(blocking(memory), root, names.subjects(subjects))

    def execute(self, command: beta.BetaMemoryTool20250818Command) -> BetaFunctionToolResultType:
        _require_known(command)
        return super().execute(command)

    def view(self, command: beta.BetaMemoryTool20250818ViewCommand) -> str:
        with self._turn():
            path = _path(command, "path")
            if file := self._files.get(path):
                lines = texts.numbered(file.text, *_view_range(command))
                return f"Here's the content of {command.path} with line numbers:\n{lines}"
            below = self._files.below(path)
            if path and not below:
                raise InvalidInput(_MISSING)
        rows = texts.listing(path, command.path, {file.path: file.text for file in below})
        return (
            f"Here're the files and directories up to {texts.LISTED_LEVELS} levels deep in {command.path}, "
            f"excluding hidden items:\n{rows}"
        )

    def create(self, command: beta.BetaMemoryTool20250818CreateCommand) -> str:
        with self._turn():
            path, text = _path(command, "path"), _text(command, "file_text")
            self._files.require_free(path)
            self._files.put(path, text)
        return f"File created successfully at: {command.path}"

    def str_replace(self, command: beta.BetaMemoryTool20250818StrReplaceCommand) -> str:
        with self._turn():
            old, new = _text(command, "old_str"), _text(command, "new_str")
            file = self._existing(command)
            text, snippet = texts.replaced(file.text, old, new)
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
            self._files.put(file.path, texts.inserted(file.text, after, addition))
        return f"The file {command.path} has been edited."

    def delete(self, command: beta.BetaMemoryTool20250818DeleteCommand) -> str:
        with self._turn():
            if not (path := _path(command, "path")):
                raise InvalidInput(f"{paths.ROOT} itself cannot be deleted. Delete what is in it.")
            if not (receipts := self._files.forget(path)):
                raise InvalidInput("The path does not exist, so nothing was deleted.")
        worst = min(receipts, key=lambda receipt: list(Status).index(receipt.status))
        return _outcome(worst, f"Successfully deleted {command.path}", f"{command.path} is out of view")

    def rename(self, command: beta.BetaMemoryTool20250818RenameCommand) -> str:
        with self._turn():
            old, new = _path(command, "old_path"), _path(command, "new_path")
            if not old:
                raise InvalidInput(f"{paths.ROOT} itself cannot be renamed.")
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
        """One command at a time in all processes. Faults of the storage pass, so that the runner logs them."""
        try:
            with self._files.memory._held():
                yield
        except (InvalidInput, WriteRefused) as error:
            raise ToolError(str(error)) from None


class AsyncUnghostMemoryTool(BetaAsyncAbstractMemoryTool):
    """`UnghostMemoryTool` for the runner of an `AsyncAnthropic` client."""

    def __init__(
        self,
        memory: "Memory | AsyncMemory",
        *,
        namespace: names.NamespaceLike = (),
        subjects: Iterable[str] = (),
        cache_control: beta.BetaCacheControlEphemeralParam | None = None,
    ) -> None:
        super().__init__(cache_control=cache_control)
        self._tool = UnghostMemoryTool(memory, namespace=namespace, subjects=subjects)

    async def execute(self, command: beta.BetaMemoryTool20250818Command) -> BetaFunctionToolResultType:
        _require_known(command)
        return await super().execute(command)

    async def view(self, command: beta.BetaMemoryTool20250818ViewCommand) -> str:
        return await asyncio.to_thread(self._tool.view, command)

    async def create(self, command: beta.BetaMemoryTool20250818CreateCommand) -> str:
        return await asyncio.to_thread(self._tool.create, command)

    async def str_replace(self, command: beta.BetaMemoryTool20250818StrReplaceCommand) -> str:
        return await asyncio.to_thread(self._tool.str_replace, command)

    async def insert(self, command: beta.BetaMemoryTool20250818InsertCommand) -> str:
        return await asyncio.to_thread(self._tool.insert, command)

    async def delete(self, command: beta.BetaMemoryTool20250818DeleteCommand) -> str:
        return await asyncio.to_thread(self._tool.delete, command)

    async def rename(self, command: beta.BetaMemoryTool20250818RenameCommand) -> str:
        return await asyncio.to_thread(self._tool.rename, command)

    async def clear_all_memory(self) -> str:
        return await asyncio.to_thread(self._tool.clear_all_memory)


def _outcome(receipt: Receipt, done: str, hidden: str) -> str:
    note_incomplete(receipt)
    if receipt.status is Status.ABSENT:
        return f"{done}. {receipt.summary}"
    if receipt.status is Status.ERASED:
        limit = "This does not cover what other files or this conversation repeat."
        return f"{done}. {receipt.summary} {limit} Receipt: {receipt.id}"
    return f"{hidden}, but NOT erased (status: {receipt.status}). {receipt.summary} Receipt: {receipt.id}"


def _caveat(receipt: Receipt) -> str:
    note_incomplete(receipt)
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


def _path(command: object, field: str) -> paths.Path:
    return paths.parse(_text(command, field))


def _view_range(command: object) -> list[int]:
    value = getattr(command, "view_range", None) or [1, -1]
    if not isinstance(value, list) or len(value) != 2 or any(type(number) is not int for number in value):
        raise InvalidInput("view_range must be two integers: the first line, and the last or -1.")
    return value
