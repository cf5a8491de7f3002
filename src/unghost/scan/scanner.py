"""The scanner, which searches files for texts, vectors and names. No file is changed.

Each file is searched in three ways: its raw bytes, what its format hides, and the files that are packed in it.
"""

import importlib
import io
import os
import pkgutil
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from unghost.errors import InvalidInput
from unghost.scan import containers, formats, tokens, vectors
from unghost.scan.files import Opener, Stamp, Walk, cannot_read, stamp
from unghost.scan.formats import sqlite
from unghost.scan.model import (
    Format,
    IndexedTerms,
    IndexedText,
    Needle,
    Piece,
    RecordName,
    ScanResult,
    Skip,
    Source,
    Token,
    Unreadable,
)
from unghost.scan.search import Search, joined

_PASSES = 5

_HEAD = 4096
_LEVELS = 32  # Of a member's name. Python cannot remove folders a thousand deep, and their plaintext would stay.
_NOWHERE = Path(os.devnull)  # Nothing lies below it, so a decoder finds no neighbours of a file that is not on disk.
_IMAGE = _NOWHERE / "image"


def searchable(needle: Needle) -> bool:
    """Whether a scan can look for this needle.

    A text must not be empty. A vector must be finite, with two elements or more that are not zero.
    """
    if isinstance(needle, str | RecordName):
        return bool(needle)
    if isinstance(needle, Token):
        return tokens.searchable(needle)
    return not isinstance(needle, bytes) and vectors.searchable(needle)


def scan(
    sources: Iterable[Source], needles: Sequence[Needle], *, progress: Callable[[int], None] | None = None
) -> ScanResult:
    """Look for every needle in every source. `progress` is told of each further number of bytes read."""
    if not all(map(searchable, needles)):
        raise InvalidInput(
            "A text to scan for must not be empty, and a vector needs finite numbers, two or more of them not zero."
        )
    sources = list(sources)
    paths = [Path(source) for source in sources if not isinstance(source, bytes)]
    with closing(Opener()) as opener:
        # A guard explains a hit on disk by finding it in live values too, so that search must miss no fragment.
        run = _Run(Search(needles, thorough=not paths), opener, progress or _ignore)
        for index, source in enumerate(sources):
            if isinstance(source, bytes):
                run.image(source, f"(memory {index})")
        unlisted = run.folders(paths) if paths else []
    skipped = [*unlisted, *(skip for skips in run.skipped.values() for skip in skips)]
    return ScanResult(
        run.search.hits(), tuple(sorted(set(skipped))), len(run.sizes), sum(run.sizes.values()), len(run.search.opaque)
    )


def _ignore(count: int) -> None:
    """Do nothing with the progress of a scan that nobody watches."""


class _Run:
    def __init__(self, search: Search, opener: Opener, progress: Callable[[int], None]) -> None:
        self.search, self._opener, self._progress = search, opener, progress
        self.skipped: dict[str, list[Skip]] = {}
        self.sizes: dict[str, int] = {}
        self._read: dict[Path, Stamp | None] = {}

    def image(self, data: bytes, name: str) -> None:
        examination = Examination(self.search, self._opener, len(data), self._progress)
        examination.image(data, Place(name))
        self.skipped[name], self.sizes[name] = examination.skipped, len(data)

    def folders(self, tops: Sequence[Path]) -> list[Skip]:
        """Search every file at or below these paths, and return the skips for what could not be listed or kept moving.

        A server may move bytes from a file not yet read to one that was, or that was not there. So a second pass reads
        what is new or changed, and more follow while files vanish before they are read.
        """
        for number in range(_PASSES):
            walk = Walk(tops)
            torn = [path for path, now in walk if self._read.get(path) != now and not self._file(path, now, walk)]
            if number and not torn and not walk.vanished:
                break
        return walk.skipped + [Skip(str(path), "Files kept moving while they were read.") for path in walk.vanished]

    def _file(self, path: Path, before: Stamp, walk: Walk) -> bool:
        """Search one file.

        It returns False if that is worth another try, because the file changed while a decoder failed on it.
        """
        name, size = str(path), before[1]
        examination = Examination(self.search, self._opener, size, _ignore if path in self._read else self._progress)
        log = _stamp(f"{path}-wal")  # A SQLite database is decoded with its log.
        examination.file(path, Place(name))
        if examination.skipped and _is_gone(path):
            walk.vanished.append(path)
            self.skipped.pop(name, None)
            return True
        settled = not examination.skipped or (_stamp(name), _stamp(f"{path}-wal")) == (before, log)
        self._read[path] = before if settled else None
        self.skipped[name], self.sizes[name] = examination.skipped, size
        return settled


def _is_gone(path: Path) -> bool:
    """Whether a path no longer exists. Being refused a look at it is not the same."""
    try:
        path.lstat()
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return False


def _stamp(path: str) -> Stamp | None:
    try:
        return stamp(os.stat(path))
    except OSError:
        return None


class Place(NamedTuple):
    """Where a file is, as a result tells it."""

    path: str
    within: str = ""  # The containers around it.
    depth: int = 0

    def inside(self, kind: str, member: str = "") -> "Place":
        if self.depth >= containers.DEPTH:
            raise Unreadable(f"It has containers more than {containers.DEPTH} deep.")
        return Place(f"{self.path}!{member}" if member else self.path, joined(self.within, kind), self.depth + 1)


class Examination:
    """The search of one file that a scan was given or came upon."""

    def __init__(self, search: Search, opener: Opener, size: int, progress: Callable[[int], None]) -> None:
        self._search, self._opener, self._progress = search, opener, progress
        self._allowance = containers.Allowance(size)
        self._decoding = containers.Allowance(0)  # Pointers that overlap make a decoder repeat itself without end.
        self.skipped: list[Skip] = []

    def file(self, path: Path, place: Place) -> None:
        with self._skipping(place), self._opener.open(path) as file:
            self._examine(file, path, place)

    def image(self, data: bytes, place: Place) -> None:
        with self._skipping(place):
            if _has_decoder(_IMAGE, data[:_HEAD]):
                self._spool([data], "image", place)
            else:
                self._examine(io.BytesIO(data), None, place)

    def _examine(self, file: BinaryIO, path: Path | None, place: Place) -> None:
        head = file.read(_HEAD)
        file.seek(0)
        # Other decoders open a file in this process, so they never get one on which SQLite may hold locks.
        is_sqlite = sqlite.recognises(path or _NOWHERE, head)
        decodable = bool(head) and not is_sqlite and not (path and path.name.endswith("-shm"))
        claimed = [module for module in _formats() if decodable and path and module.recognises(path, head)]
        chunks, names = containers.chunks(file), not any(hasattr(module, "DECODES_ALL") for module in claimed)
        self._search.stream(chunks if place.depth else self._counted(chunks), place.path, place.within, names=names)
        self._decoding.grow(file.tell())
        file.seek(0)
        if is_sqlite:
            self._pieces(sqlite.read(file, path, self._opener), place)
        elif decodable:
            self._decode(file, path, head, claimed, place)

    def _decode(self, file: BinaryIO, path: Path | None, head: bytes, claimed: list[Format], place: Place) -> None:
        if kind := containers.kind(head):
            with self._skipping(place):
                self._unpack(kind, file, path.stem if path else "image", place)
        elif not claimed:
            self._unknown(path.suffix if path else "", head, place)
        for module in claimed:
            with self._skipping(place):
                self._pieces(module.decode(cast(Path, path)), place)

    def _unknown(self, suffix: str, head: bytes, place: Place) -> None:
        containers.refuse_opaque(suffix, head)
        if containers.looks_random(head):
            self._search.opaque.add(place.path)

    def _pieces(self, pieces: Iterable[Piece | IndexedText | IndexedTerms], place: Place) -> None:
        for piece in pieces:
            self._search.piece(piece, place.path, place.within)
            self._decoding.charge(0 if isinstance(piece, IndexedTerms) else len(piece.data))

    def _counted(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        for chunk in chunks:
            yield chunk
            self._progress(len(chunk))

    def _unpack(self, kind: str, file: BinaryIO, name: str, place: Place) -> None:
        inner = place.inside(kind)
        if kind in containers.ARCHIVES:
            self._extract(kind, file, place)
            return
        chunks = self._allowance.spend(containers.decompressed(kind, file))
        first = next(chunks, b"")
        head, unpacked = first[:_HEAD], _NOWHERE / name
        if containers.kind(head) or sqlite.recognises(unpacked, head) or _has_decoder(unpacked, head):
            self._spool(chain([first], chunks), name, inner)
        else:
            self._search.stream(chain([first], chunks), inner.path, inner.within)
            self._unknown(unpacked.suffix, head, inner)

    def _spool(self, chunks: Iterable[bytes], name: str, place: Place) -> None:
        """Write bytes to a temporary file and search that, since decoders need a file that they can seek in."""
        with tempfile.TemporaryDirectory(prefix="unghost-") as folder:
            with self._skipping(place):
                _write(Path(folder, name), chunks)
            self.file(Path(folder, name), place)

    def _extract(self, kind: str, file: BinaryIO, place: Place) -> None:
        """Search an archive's members.

        All are unpacked at once, since a database is decoded with the files beside it.
        """
        with tempfile.TemporaryDirectory(prefix="unghost-") as folder:
            names: dict[Path, str] = {}
            with self._skipping(place):
                for name, chunks in containers.members(kind, file):
                    parts = [part for part in re.split(r"[/\\:]", name) if part.strip(". ")][-_LEVELS:] or ["unnamed"]
                    target = Path(folder, "0", *parts)
                    if os.path.lexists(target):  # An archive can hold several versions under one name.
                        target = Path(folder, str(len(names)), *parts)
                    names[target] = name
                    _write(target, self._allowance.spend(chunks))
            walk = Walk([Path(folder)])
            for path, _ in walk:
                self.file(path, place.inside(kind, names[path]))
            self.skipped += (Skip(place.path, skip.reason) for skip in walk.skipped)

    @contextmanager
    def _skipping(self, place: Place) -> Iterator[None]:
        try:
            yield
        except Unreadable as error:
            self.skipped.append(Skip(place.path, str(error)))
        except Exception as error:  # noqa: BLE001 - Whatever went wrong, the file was not seen. The message may quote it.
            damaged = f"It is damaged, or its decoder failed ({type(error).__name__})."
            reason = cannot_read(error) if isinstance(error, OSError) and error.errno else damaged
            self.skipped.append(Skip(place.path, reason))


@cache
def _formats() -> list[Format]:
    names = [found.name for found in pkgutil.iter_modules(formats.__path__)]
    modules = [importlib.import_module(f"{formats.__name__}.{name}") for name in names]
    return [cast(Format, module) for module in modules if hasattr(module, "decode")]


def _has_decoder(name: Path, head: bytes) -> bool:
    """Whether a format recognises these bytes, which are not yet in a file."""
    return any(module.recognises(name, head) for module in _formats())


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as file:
        file.writelines(chunks)
