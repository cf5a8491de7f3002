"""Options that several commands share, and what they lead to."""

import sys
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Annotated, BinaryIO, NamedTuple

import typer

import unghost
from unghost import Memory, Receipt
from unghost.errors import InvalidInput

Backend = Annotated[
    list[str] | None, typer.Option("--backend", metavar="URL", help="Work on this store instead. Repeatable.")
]
Purge = Annotated[bool, typer.Option("--purge", help="Lock and rewrite the back ends' files.")]
Backup = Annotated[
    list[str] | None, typer.Option("--backup", metavar="DIR", help="The back ends' backups, to scan. Repeatable.")
]
NoBackups = Annotated[bool, typer.Option("--no-backups", help="Declare that the back ends have no backups.")]
Wait = Annotated[
    int, typer.Option("--max-wait-ms", min=0, max=10**9, metavar="MS", help="How long to wait for replicas.")
]


def given_once(values: list[str] | None) -> list[str] | None:
    """Refuse an option that is given more than once.

    The parser would quietly keep only the last, and the user would think that all were done.
    """
    if values and len(values) > 1:
        raise typer.BadParameter("give it only once.")
    return values


StoresFile = Annotated[
    list[str] | None,
    typer.Option("--stores", metavar="FILE", callback=given_once, help="Cover every store in this file, and the home."),
]
Home = Annotated[
    str | None,
    typer.Option(
        "--home", metavar="DIR|URL", envvar="UNGHOST_HOME", help="The home. Default: the platform's data folder."
    ),
]
Keys = Annotated[
    str | None, typer.Option("--keys", metavar="DIR|URL", envvar="UNGHOST_KEYS", help="The keys, if not in HOME/keys.")
]
Embed = Annotated[
    str | None,
    typer.Option(
        "--embed", metavar="local|DIR", envvar="UNGHOST_EMBED", help="Search by meaning too. `local` downloads 23 MB."
    ),
]
Languages = Annotated[
    list[str] | None, typer.Option("--language", metavar="CODE", help="Stem this language's words too. Repeatable.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]
Namespace = Annotated[
    list[str] | None, typer.Option("--ns", metavar="A/B", callback=given_once, help="A namespace, such as users/alice.")
]
Subject = Annotated[
    list[str] | None, typer.Option("--subject", metavar="ID", callback=given_once, help="Whom the records are about.")
]
Reference = Annotated[str | None, typer.Option(metavar="TICKET", help="Goes into the receipt.")]
Token = Annotated[str | None, typer.Option(metavar="TOKEN", help="The same token returns the same receipt.")]
DryRun = Annotated[bool, typer.Option("--dry-run", help="Show what would go and why, and change nothing.")]
Yes = Annotated[bool, typer.Option("--yes", "-y", help="Do not ask before forgetting several records.")]


def only(values: list[str] | None) -> str | None:
    return values[0] if values else None


def is_url(place: str | None) -> bool:
    return "://" in (place or "")


def home_folder(home: str | None) -> str:
    if home is not None:
        return home
    from platformdirs import user_data_dir

    return user_data_dir("unghost", appauthor=False)


def open_memory(
    home: str | None,
    keys: str | None,
    *,
    create: bool = False,
    embed: str | None = None,
    languages: list[str] | None = None,
) -> Memory:
    return unghost.open(home_folder(home), keys=keys, create=create, embed=embed, languages=languages or ())


def open_input(path: str) -> BinaryIO:
    """Open a file, or standard input for `-`."""
    return open(sys.stdin.fileno() if path == "-" else path, "rb", closefd=path != "-")


def read_file(path: str, limit: int) -> bytes:
    with open_input(path) as file:
        content = file.read(limit + 1)
    if len(content) > limit:
        raise InvalidInput(f"The input is larger than {limit >> 20} MiB.")
    return content


def declared_backups(backup: list[str] | None, no_backups: bool) -> list[str] | None:
    """Return the declared backup folders. None means that they are unknown, which keeps a forget from `erased`."""
    if backup and no_backups:
        raise InvalidInput("Give --backup or --no-backups, not both.")
    return [] if no_backups else backup or None


def require_backend(*given: object) -> None:
    if any(given):
        raise InvalidInput("--purge, --backup, --no-backups and --retire go with --backend or --stores.")


class Setup(NamedTuple):
    """The options that say where: in the home, or through its guard in back ends or in the stores of a file."""

    home: str | None
    keys: str | None
    backends: list[str] | None
    purge: bool
    backup: list[str] | None
    no_backups: bool
    max_wait_ms: int
    file: str | None = None  # A stores file.

    def stores(self) -> "unghost.Stores":
        if self.backends or self.backup or self.no_backups or self.file is None:
            raise InvalidInput(
                "A stores file names the stores and their backups, so it takes no --backend or --backup."
            )
        return unghost.Stores(self.file, home=home_folder(self.home), keys=self.keys)

    @contextmanager
    def opened(self) -> Iterator[tuple[Memory, "unghost.Guard | None"]]:
        if not self.backends:
            require_backend(self.purge, self.backup, self.no_backups)
            with open_memory(self.home, self.keys) as memory:
                yield memory, None
            return
        from unghost.extension import GuardExtension

        backups = declared_backups(self.backup, self.no_backups)
        with ExitStack() as stack:
            backends = [stack.enter_context(closing(unghost.connect(url))) for url in self.backends]
            home = home_folder(self.home)
            guard = stack.enter_context(unghost.Guard(backends, home=home, keys=self.keys, backups=backups))
            yield GuardExtension(guard).home.memory, guard

    def sweep(self, guard: "unghost.Guard") -> list[Receipt]:
        return (guard.purge if self.purge else guard.sweep)(max_wait_ms=self.max_wait_ms)
