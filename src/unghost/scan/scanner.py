"""Searching files, and what their formats hide, for texts and vectors."""

import base64
import importlib
import json
import math
import pkgutil
import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path

from unghost.errors import InvalidInput
from unghost.scan import formats
from unghost.scan.model import Hit, Needle, Piece, ScanResult, Skip, Source, Unreadable


def searchable(needle: Needle) -> bool:
    return bool(needle) if isinstance(needle, str) else any(needle) and all(map(math.isfinite, needle))


def _patterns(needle: Needle) -> Iterator[tuple[str, bytes]]:
    if isinstance(needle, str):
        for text in [needle] + [needle[i : i + 64] for i in range(0, len(needle) - 128, 64)]:
            raw = text.encode(errors="surrogatepass")
            yield "UTF-8", raw
            for only in (True, False):
                if (escaped := json.dumps(text, ensure_ascii=only)[1:-1].encode(errors="surrogatepass")) != raw:
                    yield "JSON escapes", escaped
            yield "UTF-16", text.encode("utf-16-le", "surrogatepass")
            if len(raw) >= 8:
                for shift in range(3):
                    yield "base64", base64.b64encode(raw[shift : shift + (len(raw) - shift) // 3 * 3])
        return
    norm = math.hypot(*needle)
    for values in (needle[:8], [value / norm for value in needle[:8]]):
        for code in ("<f", ">f", "<d", ">d"):
            yield "vector", b"".join(struct.pack(code, value) for value in values)
        yield "pickled vector", b"G".join(struct.pack(">d", value) for value in values)


def _pieces(source: Source) -> Iterator[Piece]:
    data = source if isinstance(source, bytes) else source.read_bytes()
    yield Piece("", "raw bytes", data)
    if isinstance(source, Path):
        for found in pkgutil.iter_modules(formats.__path__):
            module = importlib.import_module(f"{formats.__name__}.{found.name}")
            if hasattr(module, "recognises") and module.recognises(source, data[:4096]):
                yield from module.decode(source)


def scan(
    sources: Iterable[Source], needles: Sequence[Needle], *, progress: Callable[[int], None] | None = None
) -> ScanResult:
    if not all(map(searchable, needles)):
        raise InvalidInput("An empty text or vector cannot be searched for.")
    patterns = [(index, *pattern) for index, needle in enumerate(needles) for pattern in _patterns(needle)]
    hits, skipped, files, size = {}, [], 0, 0
    for top in sources:
        listed = [p for p in top.rglob("*") if p.is_file()] if isinstance(top, Path) and top.is_dir() else [top]
        for source in listed:
            name = "(memory)" if isinstance(source, bytes) else str(source)
            files += 1
            try:
                for piece in _pieces(source):
                    size += len(piece.data)
                    if progress and not piece.form:
                        progress(len(piece.data))
                    for index, form, pattern in patterns:
                        if pattern in piece.data:
                            hit = Hit(index, name, piece.form or form, piece.where)
                            hits[hit[:3]] = hit
            except Unreadable as error:
                skipped.append(Skip(name, str(error)))
            except OSError as error:
                skipped.append(Skip(name, f"It cannot be read: {error.strerror}."))
    return ScanResult(tuple(hits.values()), tuple(skipped), files, size)
