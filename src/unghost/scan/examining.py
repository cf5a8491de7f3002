"""Searching one file: its raw bytes, what its format hides, and the files that are packed in it."""

import importlib
import io
import os
import pkgutil
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from itertools import chain
from pathlib import Path
from typing import BinaryIO, NamedTuple, cast

from unghost.scan import archives, containers, formats, streams
from unghost.scan.files import Walk, cannot_read
from unghost.scan.formats import sqlite
from unghost.scan.model import Format, IndexedTerms, IndexedText, Piece, Skip, Unreadable
from unghost.scan.reading import Opener
from unghost.scan.search import Search, joined

_HEAD = 4096
_LEVELS = 32  # Of a member's name. Python cannot remove folders a thousand deep, and their plaintext would stay.
_NOWHERE = Path(os.devnull)  # Nothing lies below it, so a decoder finds no neighbours of a file that is not on disk.
_IMAGE = _NOWHERE / "image"


@cache
def _formats() -> list[Format]:
    names = [found.name for found in pkgutil.iter_modules(formats.__path__)]
    modules = [importlib.import_module(f"{formats.__name__}.{name}") for name in names]
    return [cast(Format, module) for module in modules if hasattr(module, "decode")]


def _has_decoder(name: Path, head: bytes) -> bool:
    """For bytes that are not yet in a file."""
    return any(module.recognises(name, head) for module in _formats())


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
    """Of one file that a scan was given or came upon."""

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
        chunks = streams.chunks(file)
        self._search.stream(chunks if place.depth else self._counted(chunks), place.path, place.within)
        self._decoding.grow(file.tell())
        file.seek(0)
        # Other decoders open a file in this process, so they never get one on which SQLite may hold locks.
        if sqlite.recognises(path or _NOWHERE, head):
            self._pieces(sqlite.read(file, path, self._opener), place)
        elif head and not (path and path.name.endswith("-shm")):
            self._decode(file, path, head, place)

    def _decode(self, file: BinaryIO, path: Path | None, head: bytes, place: Place) -> None:
        claimed = [module for module in _formats() if path and module.recognises(path, head)]
        if kind := containers.kind(head):
            with self._skipping(place):
                self._unpack(kind, file, path.stem if path else "image", place)
        elif not claimed:
            containers.refuse_opaque(path.suffix if path else "", head)
        for module in claimed:
            with self._skipping(place):
                self._pieces(module.decode(cast(Path, path)), place)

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
        chunks = self._allowance.spend(streams.decompressed(kind, file))
        first = next(chunks, b"")
        head, unpacked = first[:_HEAD], _NOWHERE / name
        if containers.kind(head) or sqlite.recognises(unpacked, head) or _has_decoder(unpacked, head):
            self._spool(chain([first], chunks), name, inner)
        else:
            self._search.stream(chain([first], chunks), inner.path, inner.within)
            containers.refuse_opaque(unpacked.suffix, head)

    def _spool(self, chunks: Iterable[bytes], name: str, place: Place) -> None:
        """Decoders need a file that they can seek in."""
        with tempfile.TemporaryDirectory(prefix="unghost-") as folder:
            with self._skipping(place):
                _write(Path(folder, name), chunks)
            self.file(Path(folder, name), place)

    def _extract(self, kind: str, file: BinaryIO, place: Place) -> None:
        """All members at once, since a database is decoded with the files beside it."""
        with tempfile.TemporaryDirectory(prefix="unghost-") as folder:
            names: dict[Path, str] = {}
            with self._skipping(place):
                for name, chunks in archives.members(kind, file):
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


def _write(path: Path, chunks: Iterable[bytes]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with open(path, "xb") as file:
        file.writelines(chunks)
