"""Options that several commands share, and what they lead to."""

import sys
from typing import Annotated, BinaryIO

import typer

from unghost.errors import InvalidInput
from unghost.store import memory


def given_once(values: list[str] | None) -> list[str] | None:
    """The parser would quietly keep only the last, and the user would think that all were done."""
    if values and len(values) > 1:
        raise typer.BadParameter("give it only once.")
    return values


HomeOption = Annotated[
    str | None,
    typer.Option(
        "--home", metavar="DIR|URL", envvar="UNGHOST_HOME", help="The home. Default: the platform's data folder."
    ),
]
KeysOption = Annotated[
    str | None, typer.Option("--keys", metavar="DIR|URL", envvar="UNGHOST_KEYS", help="The keys, if not in HOME/keys.")
]
EmbedOption = Annotated[
    str | None,
    typer.Option(
        "--embed", metavar="local|DIR", envvar="UNGHOST_EMBED", help="Search by meaning too. `local` downloads 23 MB."
    ),
]
JsonOption = Annotated[bool, typer.Option("--json", help="Print JSON.")]
NamespaceOption = Annotated[
    list[str] | None, typer.Option("--ns", metavar="A/B", callback=given_once, help="A namespace, such as users/alice.")
]
SubjectOption = Annotated[
    list[str] | None, typer.Option("--subject", metavar="ID", callback=given_once, help="Whom the records are about.")
]
ReferenceOption = Annotated[str | None, typer.Option(metavar="TICKET", help="Goes into the receipt.")]
TokenOption = Annotated[str | None, typer.Option(metavar="TOKEN", help="The same token returns the same receipt.")]
DryRunOption = Annotated[bool, typer.Option("--dry-run", help="Show what would go and why, and change nothing.")]
YesOption = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before forgetting several records.")]


def only(values: list[str] | None) -> str | None:
    return values[0] if values else None


def home_folder(home: str | None) -> str:
    if home is not None:
        return home
    from platformdirs import user_data_dir

    return user_data_dir("unghost", appauthor=False)


def open_memory(home: str | None, keys: str | None, *, create: bool = False, embed: str | None = None) -> memory.Memory:
    return memory.open(home_folder(home), keys=keys, create=create, embed=embed)


def open_input(path: str) -> BinaryIO:
    """A file, or standard input for `-`."""
    return open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")


def read_file(path: str, limit: int) -> bytes:
    with open_input(path) as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise InvalidInput(f"The input is larger than {limit >> 20} MiB.")
    return content
