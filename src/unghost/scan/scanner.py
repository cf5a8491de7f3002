"""Searching files, and what their formats hide, for texts and vectors. No file is changed."""

import os
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from pathlib import Path

from unghost.errors import InvalidInput
from unghost.scan import vectors
from unghost.scan.examining import Examination, Place
from unghost.scan.files import Stamp, Walk, stamp
from unghost.scan.model import Needle, ScanResult, Skip, Source
from unghost.scan.reading import Opener
from unghost.scan.search import Search

_PASSES = 5


def searchable(needle: Needle) -> bool:
    """A text must not be empty. A vector must be finite, with two elements or more that are not zero."""
    if isinstance(needle, str):
        return bool(needle)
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
    return ScanResult(run.search.hits(), tuple(sorted(set(skipped))), len(run.sizes), sum(run.sizes.values()))


def _ignore(count: int) -> None:
    """The progress of a scan that nobody watches."""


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
        """A server may move bytes from a file not yet read to one that was, or that was not there.

        So a second pass reads what is new or changed, and more follow while files vanish before they are read.
        """
        for number in range(_PASSES):
            walk = Walk(tops)
            torn = [path for path, now in walk if self._read.get(path) != now and not self._file(path, now, walk)]
            if number and not torn and not walk.vanished:
                break
        return walk.skipped + [Skip(str(path), "Files kept moving while they were read.") for path in walk.vanished]

    def _file(self, path: Path, before: Stamp, walk: Walk) -> bool:
        """False if it is worth another try, because it changed while a decoder failed on it."""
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
    """Being refused a look at it is not the same."""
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
