"""The commands that bring records in, and that clear the store they came from."""

import os
import shlex
from contextlib import closing
from dataclasses import asdict
from typing import Annotated

import typer

from unghost import BackendImportResult, ImportResult, connect
from unghost.cli import options, output, plans
from unghost.cli.options import declared_backups, given_once, only, open_input, open_memory
from unghost.errors import InvalidInput
from unghost.guard import migration
from unghost.rules import names
from unghost.wording import counted

_Source = Annotated[
    list[str] | None,
    typer.Option("--backend", metavar="URL", callback=given_once, help="The store that you are leaving."),
]
_Under = Annotated[
    list[str] | None,
    typer.Option(
        "--ns",
        metavar="A/B",
        callback=given_once,
        help="Where the records go in the home, with {id} for a store's user. It selects nothing.",
    ),
]
_Only = Annotated[
    list[str] | None,
    typer.Option(
        "--only", metavar="A/B", callback=given_once, help="Only this namespace of the store, and those below."
    ),
]
_IdFrom = Annotated[
    list[str] | None,
    typer.Option(
        "--id-from",
        metavar="WHERE",
        callback=given_once,
        help="Where the user's id is, which becomes the subject: field=NAME, namespace=users/{id} or key={id}.",
    ),
]

_VARIABLES = {"--backend": "SOURCE_URL", "--home": "UNGHOST_HOME", "--keys": "UNGHOST_KEYS"}
_PLAINTEXT = "Warning: the source is still plaintext, and no forget reaches it."


def import_file(
    file: Annotated[str | None, typer.Argument(help="JSON lines, or one JSON document. - is standard input.")] = None,
    backend: _Source = None,
    ns: _Under = None,
    part: _Only = None,
    id_from: _IdFrom = None,
    subject: Annotated[list[str] | None, typer.Option(help="Whose the file is. Every record gets it.")] = None,
    no_vectors: Annotated[bool, typer.Option("--no-vectors", help="Leave the store's vectors behind.")] = False,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Import a file or another store, all of it or none.

    Each line is {"key": ..., "value": ...} and may add namespace, subjects, ttl, created_at, expires_at and
    vector; or it is an entity or relation of MCP's reference memory server. The file may also be one list of
    those, or one object with "entities" and "relations". Records whose key, namespace or subject was forgotten
    are skipped, as are those that `export` marked as held. A store's threads and sessions go where UnghostSaver
    and UnghostSession carry on with them. If a record of a store is left out, it exits with 1.

    Examples:
      unghost import memories.jsonl
      unghost import memory.jsonl --ns users/alice --subject alice
      unghost import --backend langgraph+sqlite:///srv/agent/store.db
      unghost import --backend redis://localhost:6379 --only memories
      unghost import --backend "$MEM0_URL" --ns 'users/{id}'
      unghost import --backend 'checkpoints+sqlite:///srv/agent/threads.db?subject=user_id'
      unghost import --backend openai-sessions+sqlite:///srv/chats.db --id-from 'key={id}' --ns 'users/{id}'
    """
    url = only(backend)
    if (file is None) == (url is None):
        raise InvalidInput("Name either a FILE or a --backend to import.")
    names.namespace(only(ns))  # A refused import must not leave a new home behind.
    people = names.subjects(subject)
    if url is not None and people:
        raise InvalidInput("--subject goes with a FILE. For a store, say where the user's id is with --id-from.")
    if url is not None:
        _import_store(url, only(ns), only(part), only(id_from), not no_vectors, home, keys, as_json)
    elif part or no_vectors or id_from:
        raise InvalidInput("--only, --no-vectors and --id-from go with --backend.")
    elif "{id}" in (only(ns) or ""):
        raise InvalidInput("{id} in --ns goes with --backend. In a file, give each record its own 'namespace'.")
    elif file is not None:
        _import_lines(file, only(ns), people, home, keys, as_json)


def purge_source(
    backend: _Source = None,
    ns: _Under = None,
    part: _Only = None,
    id_from: _IdFrom = None,
    everything: Annotated[bool, typer.Option("--all", help="Also the records that the home has no copy of.")] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Count, and change nothing.")] = False,
    yes: Annotated[bool, typer.Option("--yes", "-y", help="Do not ask.")] = False,
    backup: options.Backup = None,
    no_backups: options.NoBackups = False,
    max_wait_ms: options.Wait = 2000,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Forget and purge in a store what was imported from it.

    Stop its writers first, and give the --ns, --only and --id-from of the import. A record, thread or session stays
    unless the home has all of it or has forgotten it. If one stays, or the forget is incomplete, it exits with 1.

    Examples:
      unghost purge-source --backend langgraph+sqlite:///srv/agent/store.db --dry-run
      unghost purge-source --backend redis://localhost:6379 --only memories --no-backups
    """
    if (url := only(backend)) is None:
        raise InvalidInput("Name the store with --backend.")
    backups = declared_backups(backup, no_backups)
    with open_memory(home, keys) as memory, closing(connect(url)) as store:
        source = migration.Source(store, only(ns), only(part), vectors=False, id_from=only(id_from))
        with output.working("Comparing"):
            found = migration.compare(memory, source)
        if dry_run:
            _print_plan(found, everything, as_json)
            return
        going = found.to_forget(everything)
        if found.uncopied and not going:
            raise InvalidInput(f"Nothing was forgotten. {_staying(found, everything)}")
        if going and not yes:
            plans.ask(f"This forgets, for good, {_plan(found, everything)}")
            found = migration.compare(memory, source)  # The answer may have taken a while.
            going &= found.to_forget(everything)
        with output.working("Forgetting"):
            receipt = migration.clear(memory, store, backups, going, max_wait_ms)
    output.print_receipt(receipt, as_json)
    if staying := _staying(found, everything):
        output.note(staying)
    output.finish(receipt.complete and not staying)


def _import_lines(
    file: str, under: str | None, subjects: tuple[str, ...], home: str | None, keys: str | None, as_json: bool
) -> None:
    with (
        open_input(file) as source,
        open_memory(home, keys, create=True) as memory,
        output.reading(source, os.fstat(source.fileno()).st_size, "Importing") as lines,
    ):
        result = memory.import_file(lines, namespace=under, subjects=subjects)
    _print_result(result, "record", "line", {}, as_json)
    if any(asdict(result).values()):
        output.note(f"{_PLAINTEXT} Delete it when you can.")
    else:  # Whatever fed the pipe may have failed, and then the source is the only copy.
        output.note("Warning: the input had no records. Check it before you delete anything.")


def _import_store(
    url: str,
    under: str | None,
    part: str | None,
    id_from: str | None,
    vectors: bool,
    home: str | None,
    keys: str | None,
    as_json: bool,
) -> None:
    with closing(connect(url)) as store:
        source = migration.Source(store, under, part, vectors=vectors, id_from=id_from)
        with open_memory(home, keys, create=True) as memory, output.working("Importing"):
            result = migration.move_in(memory, source)
    noun = source.kind or "record"
    also_skipped = {"the guard has an open case on": result.guarded, "the home already has": result.present}
    _print_result(result, noun, noun, also_skipped, as_json)
    _print_shortfalls(result, noun)
    if url.lower().startswith("mem0:"):
        output.note("mem0's history, entities and saved messages are not copied.")
    given = {"--ns": under, "--only": part, "--id-from": id_from, "--home": home, "--keys": keys}
    output.note(_how_to_purge(url, given))
    output.finish(not (result.unfit or result.diverged))


def _print_shortfalls(result: BackendImportResult, noun: str) -> None:
    for reason, count in result.unfit.items():
        output.note(f"Left out {counted(count, noun)} that unghost cannot hold: {reason}")
    if result.diverged:
        output.note(
            f"Left out {counted(result.diverged, noun)} that the home has in another state, and did not overwrite."
            " If the same id is in use for another conversation, give this store its own --ns."
        )
    if result.unattributed:
        output.note(
            f"Warning: the home has {counted(result.unattributed, noun)} of this store without a subject. Forgetting a"
            " person does not reach those, and has the caution 'unattributed'. --id-from says whose they are."
        )


def _print_result(result: ImportResult, stored: str, noun: str, also_skipped: dict[str, int], as_json: bool) -> None:
    if as_json:
        output.print_json(asdict(result))
        return
    print(f"Imported {counted(result.imported, stored)}.")
    forgotten = "named something forgotten" + (" or had the mark of a hold" if noun == "line" else "")
    skipped = {forgotten: result.skipped, "had expired": result.expired} | also_skipped
    for why, count in skipped.items():
        if count:
            print(f"Skipped {counted(count, noun)} that {why}.")


def _how_to_purge(url: str, options: dict[str, str | None]) -> str:
    given = {option: value for option, value in ({"--backend": url} | options).items() if value is not None}
    hidden = {option: name for option, name in _VARIABLES.items() if _may_have_a_password(given.get(option, ""))}
    shown = (
        f'{option} "${hidden[option]}"' if option in hidden else f"{option} {shlex.quote(value)}"
        for option, value in given.items()
    )
    return (
        f"{_PLAINTEXT} Once nothing uses it, erase what was copied:\n"
        f"  unghost purge-source {' '.join(shown)} --no-backups\n"
        "If the store has backups, give --backup DIR for each instead of --no-backups."
        + "".join(
            f" Set {name} to the URL, which is not shown because it may hold a password." for name in hidden.values()
        )
    )


def _may_have_a_password(url: str) -> bool:
    """Whether it is a server's URL with something before the host, or with options that could be a password."""
    scheme, _, rest = url.lower().partition("://")
    has_options = "?" in rest and ("redis" in scheme or "postgres" in scheme or "password" in rest or "token" in rest)
    return has_options or ("@" in rest.partition("?")[0] and not rest.startswith("/"))


def _plan(found: migration.Comparison, everything: bool) -> str:
    going = found.to_forget(everything)
    kinds = {
        "that the home has": found.copied,
        "expired or forgotten in the home": found.dead,
        "that the home has NO copy of": found.uncopied,
        "with only history, messages or vectors, which were not copied": found.remnants,
        "whose forget is unfinished": found.unfinished,
    }
    parts = [f"{len(group & going):,} {what}" for what, group in kinds.items() if group & going]
    return f"{counted(len(going), 'record')} of the store{': ' if parts else ''}{'; '.join(parts)}."


def _staying(found: migration.Comparison, everything: bool) -> str:
    told = []
    if found.uncopied and not everything:
        told.append(
            f"The store keeps {counted(len(found.uncopied), 'record')} that the home lacks or has another value for."
            " Check --home, --ns and --id-from, import what is missing, or give it up with --all."
        )
    if found.nameless:
        told.append(f"The store keeps {counted(found.nameless, 'record')} without a key, which no forget can name.")
    return " ".join(told)


def _print_plan(found: migration.Comparison, everything: bool, as_json: bool) -> None:
    going = found.to_forget(everything)
    if as_json:
        output.print_json({"dry_run": True, "count": len(going), "kept": len(found.uncopied - going) + found.nameless})
    else:
        print(f"Would forget {_plan(found, everything)} Nothing was changed. {_staying(found, everything)}".rstrip())
