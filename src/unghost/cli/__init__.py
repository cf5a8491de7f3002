"""The command line. A command parses, calls the library and prints."""

import inspect
import io
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Annotated

import typer

from unghost.errors import Error

# By module and function. Only the one that is asked for is imported, which halves the time to start.
COMMANDS = {
    "write": "records.write",
    "read": "records.read",
    "list": "records.list_records",
    "search": "records.search",
    "import": "imports.import_file",
    "purge-source": "imports.purge_source",
    "forget": "forget.forget",
    "redact": "forget.redact",
    "hold": "holds.hold",
    "holds": "holds.holds",
    "release": "holds.release",
    "export": "records.export",
    "unblock": "forget.unblock",
    "verify": "evidence.verify",
    "pubkey": "evidence.pubkey",
    "receipts": "evidence.receipts",
    "cases": "evidence.cases",
    "check": "evidence.check",
    "scan": "scan.scan",
    "probe": "scan.probe",
    "sweep": "sweep.sweep",
    "policy": "upkeep.policy",
    "backup": "backups.backup",
    "restore": "backups.restore",
    "doctor": "upkeep.doctor",
    "move": "move.move",
    "report": "evidence.report",
    "mcp": "mcp.mcp",
    "demo": "demo.demo",
}


def add_command(app: typer.Typer, name: str, command: Callable[..., None]) -> None:
    # A paragraph that starts with \b keeps its line breaks.
    app.command(name, help=(inspect.getdoc(command) or "").replace("Examples:", "\b\nExamples:"))(command)


def _app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # They would print local variables, which hold values.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in names:
        if name == "keys":
            app.add_typer(import_module("unghost.cli.keys").keys, name=name)
        else:
            module, function = COMMANDS[name].split(".")
            add_command(app, name, getattr(import_module(f"unghost.cli.{module}"), function))
    return app


def _print_version(wanted: bool) -> None:
    if wanted:
        from importlib.metadata import version

        print(version("unghost"))
        raise typer.Exit


def _root(
    version: Annotated[bool, typer.Option("--version", callback=_print_version, help="Print the version.")] = False,
) -> None:
    """Agent memory that forgets for real and can show it. Start with: unghost demo

    Options follow the command. Exit 0 means complete or valid, 1 incomplete, invalid or a miss, 2 an error.
    """


def main() -> None:
    if None in (sys.stdin, sys.stdout, sys.stderr):
        sys.exit("unghost: Standard input, output and error must be open. Redirect them to the null device instead.")
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace", line_buffering=True)
    try:
        every = [*COMMANDS, "keys"]
        _app([name for name in sys.argv[1:2] if name in every] or every)(prog_name="unghost")
    except Error as error:
        print(f"unghost: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"unghost: {error.strerror}{f': {error.filename}' if error.filename else ''}.", file=sys.stderr)
        sys.exit(Error.exit_code)
