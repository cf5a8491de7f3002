"""Commands that look for what a delete left: `scan` in files, and `probe` in a running store."""

import json
import re
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import asdict, replace
from pathlib import Path
from typing import Annotated
from urllib.parse import quote

import typer

from unghost import connect
from unghost.cli import options, output
from unghost.cli.options import read_file
from unghost.errors import InvalidInput
from unghost.guard.probe import ProbeResult
from unghost.guard.probe import probe as run_probe
from unghost.scan.model import Needle, ScanResult
from unghost.wording import counted

_LIMIT = 16 << 20


def scan(
    paths: Annotated[list[str], typer.Argument(metavar="PATH...", help="Files and folders.")],
    texts: Annotated[
        list[str] | None, typer.Option("--text", metavar="T", help="A text, or - for standard input. Repeatable.")
    ] = None,
    vectors: Annotated[
        list[str] | None,
        typer.Option("--vector", metavar="V", help="A JSON list of numbers, a file of one, or -. Repeatable."),
    ] = None,
    as_json: options.Json = False,
) -> None:
    """Find a text or a vector in files, in forms that grep misses.

    It says where and in which form, never prints the value, and changes no file.
    It exits with 1 if it found something, skipped something, or had no file to read.

    Examples:
      unghost scan ./chroma ./backups --text "America/Denver"
      unghost scan memory.db --text - --vector embedding.json < secret.txt
    """
    from unghost.scan import scanner

    texts, vectors = texts or [], vectors or []
    if not (texts or vectors):
        raise InvalidInput("Say what to look for, with --text or --vector.")
    if [*texts, *vectors].count("-") > 1:
        raise InvalidInput("Standard input can be read only once.")
    if "" in paths:
        raise InvalidInput("A path is empty. For this folder, give a dot.")
    needles: list[Needle] = [*map(_text, texts), *map(_vector, vectors)]
    labels = [f"text {n + 1}" for n in range(len(texts))] + [f"vector {n + 1}" for n in range(len(vectors))]
    sources = [Path(path) for path in paths]
    with _progress(sources) as advance:
        result = _masked(scanner.scan(sources, needles, progress=advance), needles)
    clean = result.clean and result.files > 0
    if as_json:
        hits = [hit._asdict() | {"needle": labels[hit.needle]} for hit in result.hits]
        skipped = [skip._asdict() for skip in result.skipped]
        counts = {"files": result.files, "bytes": result.size, "opaque": result.opaque}
        output.print_json({"clean": clean, **counts, "hits": hits, "skipped": skipped})
    else:
        _print(result, labels)
    output.finish(clean)


def _text(given: str) -> str:
    if given != "-":
        return given
    try:
        # An editor or `echo` adds the mark and the newline, and the stored value has neither.
        return read_file("-", _LIMIT).decode("utf-8-sig").removesuffix("\n").removesuffix("\r")
    except UnicodeDecodeError:
        raise InvalidInput("Standard input is not UTF-8.") from None


def _vector(given: str) -> tuple[float, ...]:
    try:
        values = json.loads(given if given.lstrip().startswith("[") else read_file(given, _LIMIT))
        if isinstance(values, list) and all(type(value) in (int, float) for value in values):
            return tuple(map(float, values))
    except (OSError, ValueError, OverflowError, RecursionError):
        pass  # Their messages would quote the argument, which may be the vector.
    raise InvalidInput("--vector takes a JSON list of numbers, a readable file of one, or - for standard input.")


def _masked(result: ScanResult, needles: Sequence[Needle]) -> ScanResult:
    """Mask the sought texts in a result's paths and places, since a file or a table may be named after the value."""
    texts = {
        spelled for text in needles if isinstance(text, str) for spelled in (text, quote(text, "", errors="replace"))
    }
    if not texts:
        return result
    pattern = re.compile("|".join(map(re.escape, sorted(texts, key=len, reverse=True))), re.IGNORECASE)
    hits = (hit._replace(path=pattern.sub("***", hit.path), where=pattern.sub("***", hit.where)) for hit in result.hits)
    skipped = (skip._replace(path=pattern.sub("***", skip.path)) for skip in result.skipped)
    return replace(result, hits=tuple(hits), skipped=tuple(skipped))


def _print(result: ScanResult, labels: Sequence[str]) -> None:
    if result.hits:
        rows = [(labels[hit.needle], hit.path, hit.form, hit.where) for hit in result.hits]
        output.table(("Found", "File", "Form", "Where"), rows)
    for skip in result.skipped:
        print(output.harmless(f"Skipped {skip.path}: {skip.reason}"))
    if result.opaque:
        print(f"Searched only as they are: {counted(result.opaque, 'file')} of what looks like encrypted bytes.")
    if result.hits:
        verdict = f"Found in {counted(len({hit.path for hit in result.hits}), 'file')}"
    elif result.skipped:
        verdict = "Not shown to be clean: nothing was found, but not all could be read"
    else:
        verdict = "Clean" if result.files else "Not shown to be clean: there was no file to read"
    print(f"{verdict}. Scanned {counted(result.files, 'file')}, {counted(result.size, 'byte')}.")
    if result.clean and result.files:
        print("Another case, wording or encoding would not have been found.")


@contextmanager
def _progress(sources: Sequence[Path]) -> Iterator[Callable[[int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich.console import Console
    from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn

    from unghost.scan.files import Walk

    columns = "Scanning", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=Console(stderr=True), transient=True) as bar:
        task = bar.add_task("", total=None)
        bar.update(task, total=sum(size for _, (_, size, _) in Walk(sources)))
        yield lambda count: bar.advance(task, count)


def probe(
    url: Annotated[str, typer.Argument(help="The store, as for --backend.")], as_json: options.Json = False
) -> None:
    """See what a store's own delete leaves.

    It writes 20 random records in a scratch namespace, deletes them, and looks for them. It touches no other
    record and runs no purge. It exits with 0 only if it saw them before and found nothing after.

    Examples:
      unghost probe redis://localhost:6379
      unghost probe 'chroma:///srv/chroma?collection=memories'
    """
    with closing(connect(url)) as backend, output.working("Probing"):
        result = run_probe(backend, time.time)
    if as_json:
        output.print_json({"clean": result.clean, "looked": result.looked, **asdict(result)})
    else:
        _print_probe(result)
    output.finish(result.clean)


def _headline(result: ProbeResult) -> str:
    if result.looked:
        return f"{result.left} of {result.canaries} canaries are left after its own delete."
    if result.left:
        return f"at least {result.left} of {result.canaries} canaries are left after its own delete."
    return "could not look for what its own delete leaves."


def _print_probe(result: ProbeResult) -> None:
    print(f"{result.store}: {_headline(result)}")
    print(f"Before the delete, the scan saw {result.seen_before} of them.\n")
    if result.places:
        output.table(("Where", "Canaries"), result.places.items())
        print()
    lags = [(node, "did not converge" if lag is None else f"{lag:,.0f} ms") for node, lag in result.lag_ms.items()]
    output.table(("Node", "Measured lag"), lags)
    print()
    output.table(("Contract", "Observed"), result.contract.items())
    for gap in result.gaps:
        print(f"Not checked: {gap}.")
    records = counted(result.undeleted, "record")
    print(f"\nLeft behind, under {result.namespace}: {records}, and the canaries' random bytes until a purge.")
