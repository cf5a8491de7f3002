"""The command that brings records in."""

import os
from dataclasses import asdict
from typing import Annotated

import typer

from unghost.cli import output
from unghost.cli.options import HomeOption, JsonOption, KeysOption, open_input, open_memory
from unghost.cli.output import counted


def import_file(
    file: Annotated[str, typer.Argument(help="JSON lines. With - they are read from standard input.")],
    home: HomeOption = None,
    keys: KeysOption = None,
    as_json: JsonOption = False,
) -> None:
    """Import JSON lines, all of them or none.

    Each line is {"key": ..., "value": ...} and may add namespace, subjects, ttl, created_at, expires_at and
    vector. Lines whose key, namespace or subject was forgotten are skipped.

    Examples:
      unghost import memories.jsonl
    """
    with (
        open_input(file) as source,
        open_memory(home, keys, create=True) as memory,
        output.reading(source, os.fstat(source.fileno()).st_size, "Importing") as lines,
    ):
        result = memory.import_file(lines)
    if as_json:
        output.print_json(asdict(result))
    else:
        print(f"Imported {counted(result.imported, 'record')}.")
        for count, why in ((result.skipped, "named something forgotten"), (result.expired, "had expired")):
            if count:
                print(f"Skipped {counted(count, 'line')} that {why}.")
    output.note("Warning: the source is still plaintext, and no forget reaches it. Delete it when you can.")
