"""A filter of the words that a record's earlier versions had. It is sealed with the record.

A forget of mentions must give a record a new key if any version had the text, and a new key costs the record its
backups. The filter shows when that is needless. It may answer "perhaps" wrongly, and never "no".

It holds a hash of each word and number that an update took out, so each word of an earlier version is either in the
filter or in the present value. A mention is a run of whole words, however it is spaced. So a text was never there if
its letters cannot be pieced together from those words. docs/design/formats.md has the format.
"""

import re
import sys
from array import array
from collections.abc import Collection, Iterable, Iterator
from functools import cache
from zlib import crc32

import msgspec

from unghost.rules import folding

FORMAT = 1  # A filter of another format counts as none. Raise it if `_pieces` would make anything else of any text.
MOST_HASHES = 1024  # Of words, and as many of numbers. Beyond that the filter has to answer "perhaps" for those.
MOST_CHANGED = 2048  # Bytes that one update takes out. Hashing more would cost too much, so the filter is given up.
UNCHANGED = b""  # The filter of a record whose versions all had the same value.
UNKNOWN = b"?"  # One that was given up.

_HASH_SIZE = 4
_TAIL = 7  # A number is known by its last digits, so that a phone number is found behind any prefix.
_SMALL = 256  # A change of up to so many bytes is not worth dividing.
_PROBE = 32
_MOST_PROBES = 8

# A byte of a letter outside ASCII stands for one of ASCII's.
_LETTERS = bytes(97 + code % 26 if code > 127 else code | 32 if chr(code).isalpha() else 32 for code in range(256))
_DIGITS = bytes(code if 48 <= code <= 57 else 32 for code in range(256))
_DIGITS_APART = bytes(code if 48 <= code <= 57 else 32 if _LETTERS[code] == 32 else 120 for code in range(256))
_JOINT = re.compile(rb"([0-9]) +(?=([0-9]{1,3}))")
_RUN = re.compile(rb"[0-9]+|[^0-9]+")
_INTRICATE = re.compile(rb"\\[\\u]|%[0-9A-Fa-f]{2}|&[#0-9A-Za-z]+;")
_SIMPLE_ESCAPE = re.compile(rb"\\.")
_JSON_ESCAPE = re.compile(
    r'\\(?:["\\/bfnrt]|u(?i:d[89ab][0-9a-f]{2})\\u(?i:d[c-f][0-9a-f]{2})|u(?i:(?!d[89a-f])[0-9a-f]{4}))'
)
# Where a word may begin that no escape leads into: after a space or a quote, or at a Chinese character.
_WORD_START = re.compile(rb'(?<=[ "])(?:[A-Za-z]|[\xc3-\xef][\x80-\xbf]+)|[\xe5-\xe9][\x80-\xbf]{2}')


class _Filter(msgspec.Struct, array_like=True, gc=False):
    format: int
    words: bytes | None  # None once there were too many.
    numbers: bytes | None


_encode, _decode = msgspec.msgpack.Encoder().encode, msgspec.msgpack.Decoder(_Filter).decode

_Runs = tuple[bytes, ...]  # A needle, divided where letters and digits meet.


def after_update(earlier: bytes, old: bytes, new: bytes) -> bytes:
    """Return the filter of a record whose JSON value changes."""
    if (kept := _opened(earlier)) is None or len(lost := _taken_out(old, new)) > MOST_CHANGED:
        return UNKNOWN
    words, numbers = _pieces(lost)
    kept.words, kept.numbers = _with(kept.words, words), _with(kept.numbers, numbers)
    return _encode(kept)


class Question:
    """Asks of many records whether an earlier version could have had one of some needles, as `Wanted` makes them."""

    def __init__(self, needles: Iterable[str]) -> None:
        self._hashes = cache(_cuts)
        # To pass over most needles at once: those that end in letters, and in digits, by their possible last pieces.
        self._by_end: tuple[dict[int, list[_Runs]], ...] = ({}, {})
        for needle in set(needles):
            runs = tuple(_RUN.findall(needle.encode()))
            for start in range(len(last := runs[-1])):
                piece, joint = _piece(last, start, len(last))
                self._by_end[last.isdigit()].setdefault(joint or piece, []).append(runs)

    def perhaps(self, earlier: bytes, value: bytes) -> bool:
        """Whether a record with this filter and this present value may have had one."""
        if earlier == UNCHANGED:
            return False
        if (kept := _opened(earlier)) is None:
            return True
        known = [_known(*each) for each in zip((kept.words, kept.numbers), _pieces(value), strict=True)]
        candidates = {
            runs
            for by_end, hashes in zip(self._by_end, known, strict=True)
            for end in (by_end if hashes is None else by_end.keys() & hashes)
            for runs in by_end[end]
        }
        return any(all(self._adds_up(run, known[run.isdigit()]) for run in runs) for runs in candidates)

    def _adds_up(self, run: bytes, known: set[int] | None) -> bool:
        """Whether a run of letters, or of digits, can be cut into pieces that are all known."""
        if known is None:
            return True
        reached = {0}
        if run.isdigit() and len(run) >= _TAIL:  # Its first digits may be the end of a longer number.
            reached.update(range(1, _TAIL))
        for start in range(len(run)):
            if start in reached:
                steps = self._hashes(run, start)
                reached.update(end for end, piece, joint in steps if piece in known and (not joint or joint in known))
        return len(run) in reached


def _cuts(run: bytes, start: int) -> list[tuple[int, int, int]]:
    return [(end, *_piece(run, start, end)) for end in range(start + 1, len(run) + 1)]


def _piece(run: bytes, start: int, end: int) -> tuple[int, int]:
    """Return the hash of a part of a run, and that of its joint with the digits before it, or 0 if it has none."""
    part = run[start:end]
    if not part.isdigit():
        return crc32(part.translate(_LETTERS)), 0
    return crc32(part[-_TAIL:]), start and crc32(run[start - 1 : start] + b" " + part[:3])


def _opened(earlier: bytes) -> _Filter | None:
    try:
        kept = _decode(earlier) if earlier else _Filter(FORMAT, b"", b"")
    except msgspec.DecodeError:
        return None
    return kept if kept.format == FORMAT else None


def _with(hashes: bytes | None, pieces: Collection[bytes]) -> bytes | None:
    """Add the hashes of some pieces. Repeats are only taken out when it is full, which must leave room to go on."""
    if hashes is None or not pieces:
        return hashes
    hashes += _packed(map(crc32, pieces))
    if len(hashes) <= MOST_HASHES * _HASH_SIZE:
        return hashes
    distinct = set(_unpacked(hashes))
    return _packed(distinct) if len(distinct) <= MOST_HASHES * 3 // 4 else None


def _known(hashes: bytes | None, present: Iterable[bytes]) -> set[int] | None:
    return None if hashes is None else {*_unpacked(hashes), *map(crc32, present)}


def _packed(hashes: Iterable[int]) -> bytes:
    return _little_endian(array("I", hashes)).tobytes()


def _unpacked(hashes: bytes) -> "array[int]":
    return _little_endian(array("I", hashes))


def _little_endian(numbers: "array[int]") -> "array[int]":
    if sys.byteorder == "big":
        numbers.byteswap()
    return numbers


# From JSON to words and numbers.


def _pieces(json: bytes) -> tuple[set[bytes], set[bytes]]:
    """Return the words of some JSON, and its numbers. Among those are the joints where two stand side by side."""
    if (b"\\" in json or b"%" in json or b"&" in json) and _INTRICATE.search(json):
        text = " x ".join(folding.spaced(folding.normal(each)) for each in _readings(json.decode())).encode()
    else:  # The only other reading is the same text.
        text = _SIMPLE_ESCAPE.sub(b" ", json) if b"\\" in json else json
        text = text if text.isascii() else folding.spaced(folding.normal(text.decode())).encode()
    numbers = text.translate(_DIGITS).split()
    joints = map(b" ".join, _JOINT.findall(text.translate(_DIGITS_APART))) if len(numbers) > 1 else ()
    return set(text.translate(_LETTERS).split()), {*[number[-_TAIL:] for number in numbers], *joints}


def _readings(json: str) -> Iterator[str]:
    """Yield every reading of the texts in some JSON, and of those in any JSON that they hold."""
    for depth in range(folding.MAX_NESTING + 1):
        inner = _JSON_ESCAPE.sub(_unescaped, json)
        if depth and inner == json:
            return
        yield from folding.readings(json := inner)


def _unescaped(escape: re.Match[str]) -> str:
    return msgspec.json.decode(f'"{escape[0]}"', type=str)


# What an update changed. Only that is hashed, so a small change to a large value costs little.


def _taken_out(old: bytes, new: bytes) -> bytes:
    """Return parts of `old` that have every word and joint which `new` may lack."""
    parts, waiting, probes = [], [(0, len(old), 0, len(new))], 0
    while waiting:
        start, end, new_start, new_end = waiting.pop()
        if end - start > _PROBE:
            same = _common(old[start:end], new[new_start:new_end], from_end=False)
            start, new_start = start + same, new_start + same
            same = _common(old[start:end], new[new_start:new_end], from_end=True)
            end, new_end = end - same, new_end - same
        middle, found = (start + end) // 2, -1
        if end - start > _SMALL and (probes := probes + 1) <= _MOST_PROBES:
            found = new.find(old[middle : middle + _PROBE], new_start, new_end)
        if found < 0:
            parts.append(old[_cut_before(old, start) : _cut_after(old, end)])
        else:  # Its middle is still there, so the changes lie on either side.
            waiting += [(start, middle + _PROBE, new_start, found + _PROBE), (middle, end, found, new_end)]
    return b" x ".join(parts)


def _common(one: bytes, other: bytes, *, from_end: bool) -> int:
    """Count the bytes that two values share at their start or their end, to within a few."""
    low, high, view = 0, min(len(one), len(other)), memoryview(other)
    step = _PROBE // 2
    while high - low >= step:
        if from_end:
            is_same = one.endswith(view[len(other) - low - step : len(other) - low], 0, len(one) - low)
        else:
            is_same = one.startswith(view[low : low + step], low)
        low, high = (low + step, high) if is_same else (low, low + step - 1)
        step = max((high - low) // 2, _PROBE // 2)
    return low


def _cut_before(json: bytes, at: int) -> int:
    """Return the start of a word that begins well before this place, or else that of the value."""
    for reach in (24, _SMALL, MOST_CHANGED):
        for found in _WORD_START.finditer(json, max(at - reach, 0), at) if at > reach else ():
            if _is_a_letter(found[0]):
                return found.start()
    return 0


def _cut_after(json: bytes, at: int) -> int:
    found = _WORD_START.finditer(json, at + 1, at + MOST_CHANGED)
    return next((each.start() for each in found if _is_a_letter(each[0])), len(json))


def _is_a_letter(character: bytes) -> bool:
    return character.isalpha() or folding.squeezed(folding.normal(character.decode(errors="ignore"))).isalpha()
