"""Writing a report in the form that the file's name asks for."""

from collections.abc import Callable
from pathlib import Path

import msgspec

from unghost import disk
from unghost.errors import InvalidInput
from unghost.report import building, page, sheet
from unghost.report.model import KIND, Report
from unghost.store import locations
from unghost.store.locations import Location
from unghost.store.memory import Memory


def _json(report: Report) -> bytes:
    return msgspec.json.format(msgspec.json.encode(report)) + b"\n"


_FORMS: dict[str, Callable[[Report], bytes]] = {
    ".html": page.render,
    ".htm": page.render,
    ".csv": sheet.render,
    ".json": _json,
}
_MARK_WITHIN = 512


def write(memory: Memory, file: Location) -> Report:
    """Verify the home's ledger, and report on it to a .html, .csv or .json file. It replaces only another report."""
    path = locations.path(file, "The report's file")
    render = _FORMS.get(path.suffix.lower())
    if render is None:
        raise InvalidInput("The report's file name must end in .html, .csv or .json.")
    try:
        _require_replaceable(path)
        report = building.build(memory)
        path.write_bytes(render(report))
    except OSError as error:
        raise disk.failure(f"write {path}", error) from None
    return report


def _require_replaceable(path: Path) -> None:
    """One slip of the shell's completion would otherwise cost the spreadsheet of requests, or a receipt."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(_MARK_WITHIN)
        if start and KIND.encode() not in start:
            raise InvalidInput(f"{path} exists and is not a report. Choose another name, or remove it first.")
