"""The command that hands over a person's data."""

import json
import sys
from typing import Annotated

import typer

from unghost.cli import output
from unghost.cli.options import HomeOption, KeysOption, NamespaceOption, SubjectOption, only, open_memory
from unghost.cli.output import counted


def export(
    subject: SubjectOption = None,
    ns: NamespaceOption = None,
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: Annotated[bool, typer.Option("--json", help="Changes nothing: the output is always JSON lines.")] = False,
) -> None:
    """Print records in plaintext, as JSON lines that `import` reads back.

    It includes what a legal hold keeps after a forget or expiry, marked "held". Finding nothing exits with 1.

    Examples:
      unghost export --subject alice > alice.jsonl
      unghost export --ns users/alice
    """
    with open_memory(home, keys) as memory, output.working("Reading"):
        lines = memory.export(subject=only(subject), namespace=only(ns))
    escaped = sys.stdout.isatty()  # Stored text must not be able to steer the terminal.
    sys.stdout.buffer.writelines(f"{json.dumps(line, ensure_ascii=escaped)}\n".encode() for line in lines)
    sys.stdout.buffer.flush()
    held = sum(bool(line.get("held")) for line in lines)
    output.note(f"Exported {counted(len(lines), 'record')}{f', {held:,} of them held' if held else ''}.")
    if lines:
        output.note("Warning: the output is plaintext, and no forget reaches it.")
    output.finish(bool(lines))
