"""Commands that write, read and export records."""

import json
import re
import sys
from collections.abc import Sequence
from typing import Annotated, Any

import typer

from unghost import Memory, Record, Ref, Stores, documents, times
from unghost.cli import options, output, people
from unghost.cli.options import given_once, only, open_memory, read_file
from unghost.documents import MAX_LINE
from unghost.errors import DamagedRecord, InvalidInput
from unghost.rules import names
from unghost.wording import counted

_PREVIEW = 60
_REF = re.compile(r"([0-9a-f]{16,64}):([0-9]{1,9})")


def write(
    key: str,
    value: Annotated[str, typer.Argument(help="Text. With - it is read from standard input.")],
    ns: options.Namespace = None,
    ttl: Annotated[str | None, typer.Option(metavar="DURATION", help="Expire after this long, such as 30d.")] = None,
    subject: Annotated[list[str] | None, typer.Option(metavar="ID", help="Whom it is about. Repeatable.")] = None,
    derived_from: Annotated[
        list[str] | None, typer.Option(metavar="KEY|ID:VERSION", help="A record that this was made from. Repeatable.")
    ] = None,
    source_ns: Annotated[
        list[str] | None,
        typer.Option(metavar="A/B", callback=given_once, help="Where those keys are, if not in --ns. The root is /."),
    ] = None,
    parse_json: Annotated[bool, typer.Option("--parse-json", help="Read VALUE as JSON, not as text.")] = False,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Store a value under a key.

    A record that is --derived-from others takes on their subjects, and is forgotten with any of them.

    Examples:
      unghost write tz America/Denver --ns users/alice --subject alice --ttl 30d
      unghost write prefs '{"theme": "dark"}' --parse-json
      unghost write summary 'Likes tea' --ns users/alice --derived-from t1 --derived-from t2
      unghost write offset -- -7
    """
    from unghost.extension import draft  # The other commands here start sooner without it.

    if value == "-":  # Bad bytes become surrogates, which the store refuses by name.
        value = read_file("-", MAX_LINE).decode("utf-8-sig", "surrogateescape").removesuffix("\n").removesuffix("\r")
    parsed = documents.parse(value, "The value", MAX_LINE) if parse_json else value
    draft(key, parsed, only(ns), subjects=subject or (), ttl=ttl)  # A refused write must leave no new home behind.
    if source_ns and not derived_from:
        raise InvalidInput("--source-ns goes with --derived-from.")
    with open_memory(home, keys, create=not derived_from) as memory:
        sources = [_source(memory, given, only(source_ns or ns)) for given in derived_from or ()]
        ref = memory.write(key, parsed, namespace=only(ns), ttl=ttl, subjects=subject or (), derived_from=sources)
    if as_json:
        output.print_json({"id": ref.id, "version": ref.version})
    else:
        print(f"Wrote version {ref.version} of record {ref.id}.")


def read(
    key: str,
    ns: options.Namespace = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Print a value. A miss exits with 1.

    Examples:
      unghost read tz --ns users/alice
    """
    with open_memory(home, keys) as memory:
        value = memory.read(key, namespace=only(ns))
    if as_json:
        output.print_json(value)
    elif value is None:
        output.note("No such record.")
    else:
        text = _as_text(value)
        print("\n".join(map(output.harmless, text.expandtabs().split("\n"))) if sys.stdout.isatty() else text)
    output.finish(value is not None)


def list_records(
    ns: options.Namespace = None,
    limit: Annotated[int | None, typer.Option(min=1, metavar="N", help="Show only the first N.")] = None,
    after: Annotated[str | None, typer.Option(metavar="A/B/KEY", help="Go on after this, the last one shown.")] = None,
    count: Annotated[bool, typer.Option("--count", help="Print only how many records there are.")] = False,
    namespaces: Annotated[bool, typer.Option("--namespaces", help="List the namespaces that have records.")] = False,
    subjects: Annotated[bool, typer.Option("--subjects", help="List whom the records are about.")] = False,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """List the records at or below a namespace.

    Examples:
      unghost list --ns users/alice
      unghost list --json
      unghost list --limit 100 --after users/alice/tz
      unghost list --ns users --subjects
    """
    if count + namespaces + subjects > 1 or (count and (limit, after) != (None, None)):
        raise InvalidInput("Give one of --count, --namespaces and --subjects. --count takes no --limit or --after.")
    top = names.namespace(only(ns))
    wanted = limit and limit + 1  # One more tells whether the list goes on.
    with open_memory(home, keys) as memory:
        if count:
            print(memory.count(top))
        elif namespaces:
            paths = memory.namespaces(top, limit=wanted, after=None if after is None else _below(top, _labels(after)))
            _print_names(paths, list(map(_path, paths)), limit, as_json)
        elif subjects:
            found = memory.subjects(top, limit=wanted, after=None if after is None else _subject(after))
            _print_names(found, list(map(_subject_line, found)), limit, as_json)
        else:
            _list_page(memory, top, limit, after, as_json)


def _list_page(memory: Memory, top: names.Namespace, limit: int | None, after: str | None, as_json: bool) -> None:
    place = None if after is None else _place(memory, top, after)
    try:
        with output.working("Reading"):
            found = memory.records(top, limit=limit and limit + 1, after=place)
    except DamagedRecord as error:
        _print_records(error.whole, limit, as_json)
        raise
    _print_records(found, limit, as_json)


def _place(memory: Memory, top: names.Namespace, after: str) -> tuple[names.Namespace, str]:
    """Read the namespace and the key of the record that a page ended on."""
    from unghost.extension import Extension

    *labels, key = parts = _labels(after) or [""]
    namespace, home = _below(top, labels), Extension(memory)
    other_readings = (("/".join(parts[at:]), parts[:at]) for at in range(len(top), len(labels)))
    if not (after.startswith("[") or home.peek(key, namespace)) and any(home.peek(*each) for each in other_readings):
        raise InvalidInput("That key has a slash, so give --after as a JSON list of the labels and the key.")
    return namespace, key


def _below(top: names.Namespace, labels: list[str]) -> names.Namespace:
    """Refuse a place outside the listing, from which every page would be the first, or empty."""
    if (namespace := names.namespace(labels))[: len(top)] != top:
        raise InvalidInput("--after is not in --ns. Give the whole name of the last one shown, with its namespace.")
    return namespace


def _subject(line: str) -> str:
    """Read what `_subject_line` writes."""
    if not line.startswith('["'):
        return line
    if len(listed := _labels(line)) != 1:
        raise InvalidInput("--after takes one subject.")
    return listed[0]


def _subject_line(subject: str) -> str:
    """Return a subject as it is, or in a JSON list if that would not read back the same."""
    is_plain = output.harmless(subject) == subject and not subject.startswith('["')
    return subject if is_plain else json.dumps([subject])


def _labels(path: str) -> list[str]:
    """Read what `_path` writes."""
    if path.startswith("["):
        return list(documents.parse(path, "--after", MAX_LINE))
    return [] if path == "/" else path.split("/")


def _path(labels: Sequence[str]) -> str:
    """Join names with slashes, or as a JSON list if that would not read back the same."""
    joined = "/".join(labels) or "/"
    is_plain = joined.isprintable() and not joined.startswith("[") and not any("/" in label for label in labels)
    return joined if is_plain else json.dumps(list(labels))


def _print_names(found: Sequence[object], lines: list[str], limit: int | None, as_json: bool) -> None:
    shown = lines[:limit]
    if as_json:
        output.print_json(found[:limit])
    else:
        sys.stdout.writelines(f"{line}\n" for line in shown)
    if len(shown) < len(found):
        output.go_on_after(shown[-1])


def search(
    query: str,
    ns: options.Namespace = None,
    subject: options.Subject = None,
    fields: Annotated[
        list[str] | None, typer.Option("--filter", metavar="JSON", callback=given_once, help="What fields must be.")
    ] = None,
    limit: Annotated[int, typer.Option(min=1, metavar="N", help="Show the best N.")] = 10,
    embed: options.Embed = None,
    floor: Annotated[float | None, typer.Option("--min-similarity", metavar="COSINE", help="With --embed.")] = None,
    neighbours: Annotated[bool, typer.Option("--neighbours", help="Count the records before and after each.")] = False,
    languages: options.Languages = None,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: options.Json = False,
) -> None:
    """Find the records that best match a query. Finding none exits with 1.

    Examples:
      unghost search 'time zone' --ns users/alice
      unghost search 'where does she live' --embed local
      unghost search tea --filter '{"stars": {"$gte": 4}}' --json
    """
    conditions = documents.parse(fields[0], "The filter", MAX_LINE) if fields else None
    with open_memory(home, keys, embed=embed, languages=languages) as memory, output.working("Searching"):
        found = memory.search(
            query,
            namespace=only(ns),
            subject=only(subject),
            filter=conditions,
            limit=limit,
            min_similarity=floor,
            neighbours=neighbours,
        )
    if as_json:
        output.print_json(
            [_record_json(record) | {"score": record.score, "passage": record.passage} for record in found]
        )
    elif found:
        rows = ((f"{record.score:.2f}", *_record_row(record)[:4]) for record in found)
        output.table(("Score", "Namespace", "Key", "Value", "Subjects"), rows)
    else:
        output.note("Nothing matched.")
    if not found and not any(map(str.isalnum, query)):
        output.note("The query has no word to look for, and there are no wildcards. `unghost list` shows every record.")
    output.finish(bool(found))


def _source(memory: Memory, given: str, ns: str | None) -> Ref:
    if record := memory.get(given, namespace=None if ns == "/" else ns):
        return record.ref
    if found := _REF.fullmatch(given):
        return Ref(found[1], int(found[2]))
    raise InvalidInput(
        "A --derived-from names no live record. Give its key, with --source-ns if it is in another namespace, or"
        " ID:VERSION from `list --json`. Nothing was written."
    )


def _print_records(found: list[Record], limit: int | None, as_json: bool) -> None:
    shown = found[:limit]
    if as_json:
        output.print_json([_record_json(record) for record in shown])
    else:
        if shown:
            output.table(("Namespace", "Key", "Value", "Subjects", "Version", "Expires"), map(_record_row, shown))
        output.note(f"{counted(len(shown), 'record')}{', and there are more' if len(shown) < len(found) else ''}.")
    if len(shown) < len(found):
        output.go_on_after(_path((*shown[-1].namespace, shown[-1].key)))


def _record_row(record: Record) -> tuple[object, ...]:
    text = _as_text(record.value)
    preview = text if len(text) <= _PREVIEW else f"{text[: _PREVIEW - 3]}..."
    expires = None if record.expires_at is None else times.short(record.expires_at)
    return "/".join(record.namespace), record.key, preview, ", ".join(record.subjects), record.ref.version, expires


def _record_json(record: Record) -> dict[str, Any]:
    return {
        "key": record.key,
        "namespace": record.namespace,
        "value": record.value,
        "subjects": record.subjects,
        "id": record.ref.id,
        "version": record.ref.version,
        "created_at": times.iso(record.created_at),
        "updated_at": times.iso(record.updated_at),
        "expires_at": None if record.expires_at is None else times.iso(record.expires_at),
    }


def _as_text(value: object) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def export(
    subject: options.Subject = None,
    ns: options.Namespace = None,
    stores_file: options.StoresFile = None,
    ids: people.Ids = None,
    readable: Annotated[bool, typer.Option("--readable", help="As text for the person, messages in order.")] = False,
    home: options.Home = None,
    keys: options.Keys = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON lines with --readable too.")] = False,
) -> None:
    """Print records in plaintext, as JSON lines.

    `import` reads them back. They include what a legal hold keeps after a forget or expiry, marked "held".
    Finding nothing exits with 1.

    Examples:
      unghost export --subject alice > alice.jsonl
      unghost export --subject alice --readable > alice.txt
      unghost export --ns users/alice
      unghost export --subject u1041 --stores stores.toml --readable
    """
    if (file := only(stores_file)) is None:
        if ids:
            raise InvalidInput("--id goes with --stores.")
        with open_memory(home, keys) as memory, output.working("Reading"):
            lines = memory.export(subject=only(subject), namespace=only(ns), readable=readable)
    elif ns or not subject:
        raise InvalidInput("--stores takes a --subject, and no --ns.")
    else:
        with Stores(file, home=options.home_folder(home), keys=keys) as stores, output.working("Reading"):
            lines = stores.export(subject[0], ids=people.ids_in(ids), readable=readable)
    escaped = sys.stdout.isatty()  # Stored text must not be able to steer the terminal.
    printed = (
        map(_laid_out, lines)
        if readable and not as_json
        else (json.dumps(line, ensure_ascii=escaped) for line in lines)
    )
    sys.stdout.buffer.writelines(f"{each}\n".encode() for each in printed)
    sys.stdout.buffer.flush()
    held = sum(bool(line.get("held")) for line in lines)
    output.note(
        f"Exported {counted(len(lines), 'item' if readable else 'record')}{f', {held:,} of them held' if held else ''}."
    )
    if shared := sum(bool(line.get("shared")) for line in lines):
        output.note(f"Caution: another person has a part in {shared:,} of them. Take that part out before you send it.")
    if lines:
        output.note("Warning: the output is plaintext, and no forget reaches it.")
    output.finish(bool(lines))


def _is_conversation(value: dict[str, Any]) -> bool:
    """Whether a back end made this of a thread or a session. An application's own value may have the same fields."""
    said, state = value.get("messages"), value.get("state")
    if value.keys() - {"unreadable"} != {"conversation", "messages", "state"} or not isinstance(said, list):
        return False
    shaped = all(isinstance(each, dict) and each.keys() == {"role", "text", "at"} for each in said)
    return shaped and isinstance(state, list) and all(isinstance(each, str) for each in state)


def _laid_out(item: dict[str, Any]) -> str:
    """Lay out a record or a conversation. Every line of a text is indented, so none can pass for a heading."""

    def block(text: str, indent: str) -> list[str]:
        return [f"{indent}{output.harmless(line)}" for line in text.splitlines()]

    held = " (kept only for a legal hold)" if "held" in item else " (another person's too)" if "shared" in item else ""
    store = f"{item['store']}: " if "store" in item else ""
    if item.get("store", "home") != "home" and isinstance(item["value"], dict) and _is_conversation(item["value"]):
        item = item["value"]
    if "conversation" not in item:
        stored = f", stored {item['created_at']}" if "created_at" in item else ""
        title = f"{store}{'/'.join([*item['namespace'], item['key']])}{stored}{held}"
        value = item["value"]
        body = block(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, indent=2), "  ")
        return "\n".join([output.harmless(title), *body, ""])
    lines = [
        output.harmless(f"{store}Conversation {item['conversation']}{held}"),
        *block(item.get("unreadable", ""), "  "),
    ]
    for each in item["messages"]:
        lines += [f"  {', '.join(filter(None, (each['role'], each['at'])))}", *block(each["text"], "    ")]
    lines += ["  Also kept with it", *block("\n".join(item["state"]), "    ")] if item["state"] else []
    return "\n".join([*lines, ""])
