"""Editing and showing text, in the shapes that the model knows from Anthropic's own tool."""

from collections import Counter
from collections.abc import Mapping

from unghost.errors import InvalidInput
from unghost.integrations.anthropic import paths
from unghost.integrations.anthropic.paths import Path

MAX_LINES = 999_999
LISTED_LEVELS = 2
CONTEXT_LINES = 2
NAMED_MATCHES = 20


def numbered(text: str, first: int = 1, last: int = -1) -> str:
    """Lines count from 1, and a `last` of -1 is the end."""
    first = max(first, 1)
    lines = text.split("\n")[first - 1 : None if last == -1 else last]
    if len(lines) > MAX_LINES:
        raise InvalidInput(f"A view has at most {MAX_LINES:,} lines. Give a view_range.")
    return "\n".join(f"{number:6}\t{line}" for number, line in enumerate(lines, first))


def replaced(text: str, old: str, new: str) -> tuple[str, str]:
    """The new text, and its lines around the change."""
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
    """A folder's size is that of the files below it."""
    sizes: Counter[Path] = Counter()
    for path, text in texts.items():
        size = len(text.encode())
        for depth in range(len(folder), min(len(path), len(folder) + LISTED_LEVELS) + 1):
            sizes[path[:depth]] += size
    rows = [f"{_size(sizes.pop(folder, 0))}\t{asked}"]
    for path in sorted(sizes):
        if not any(name.startswith(".") for name in path[len(folder) :]):
            rows.append(f"{_size(sizes[path])}\t{paths.show(path)}{'' if path in texts else '/'}")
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
