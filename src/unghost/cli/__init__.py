"""The command line. A command parses, calls the library and prints."""

import inspect
import io
import sys
from collections.abc import Callable, Iterable
from importlib import import_module
from typing import Annotated, Any

import typer
from typer.core import TyperGroup

from unghost.errors import Error

# By heading in the help, each with its module and function. Only the one that is asked for is imported, which halves
# the time to start.
HEADINGS = {
    "Try it": {"demo": "demo.demo"},
    "Store and find records": {
        "write": "records.write",
        "read": "records.read",
        "list": "records.list_records",
        "search": "records.search",
        "import": "imports.import_file",
        "export": "records.export",
        "mcp": "mcp.mcp",
    },
    "Forget": {
        "forget": "forget.forget",
        "redact": "forget.redact",
        "unblock": "forget.unblock",
        "sweep": "sweep.sweep",
        "waive": "evidence.waive",
        "purge-source": "imports.purge_source",
    },
    "Keep for a legal hold": {"hold": "holds.hold", "holds": "holds.holds", "release": "holds.release"},
    "Show what was forgotten": {
        "receipts": "evidence.receipts",
        "cases": "evidence.cases",
        "verify": "evidence.verify",
        "pubkey": "evidence.pubkey",
        "report": "evidence.report",
    },
    "Check other stores": {"scan": "scan.scan", "probe": "scan.probe", "check": "evidence.check"},
    "Look after the home": {
        "doctor": "upkeep.doctor",
        "policy": "upkeep.policy",
        "backup": "backups.backup",
        "restore": "backups.restore",
        "keys": "keys.keys",
        "move": "upkeep.move",
    },
}
COMMANDS = {name: place for commands in HEADINGS.values() for name, place in commands.items()}


class _Grouped(TyperGroup):
    def format_commands(self, ctx: Any, formatter: Any) -> None:
        width = max(map(len, COMMANDS))
        for heading, names in HEADINGS.items():
            with formatter.section(heading):
                helps = {name: self.commands[name].get_short_help_str(formatter.width - 4 - width) for name in names}
                formatter.write_dl([(name.ljust(width), text) for name, text in helps.items()])


def add_command(app: typer.Typer, name: str, command: Callable[..., None]) -> None:
    # A paragraph that starts with \b keeps its line breaks.
    app.command(name, help=(inspect.getdoc(command) or "").replace("Examples:", "\b\nExamples:"))(command)


def _app(names: Iterable[str]) -> typer.Typer:
    app = typer.Typer(
        cls=_Grouped,
        add_completion=False,
        no_args_is_help=True,
        pretty_exceptions_enable=False,  # They would print local variables, which hold values.
        rich_markup_mode=None,
        context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    )
    app.callback()(_root)
    for name in names:
        module, attribute = COMMANDS[name].split(".")
        if isinstance(command := getattr(import_module(f"unghost.cli.{module}"), attribute), typer.Typer):
            app.add_typer(command, name=name)
        else:
            add_command(app, name, command)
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
        _app([name for name in sys.argv[1:2] if name in COMMANDS] or COMMANDS)(prog_name="unghost")
    except Error as error:
        print(f"unghost: {error}", file=sys.stderr)
        sys.exit(error.exit_code)
    except OSError as error:
        print(f"unghost: {error.strerror}{f': {error.filename}' if error.filename else ''}.", file=sys.stderr)
        sys.exit(Error.exit_code)
