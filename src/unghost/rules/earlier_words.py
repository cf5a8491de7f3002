"""A filter of the words that a record's earlier versions had. It is sealed with the record.

A forget of mentions must give a record a new key if any version had the text, and a new key costs the record its
backups. The filter shows when that is needless. It may answer "perhaps" wrongly, and never "no".

It holds a hash of each word and number that an update took out, so each word of an earlier version is either in the
filter or in the present value. A mention is a run of whole words, however it is spaced. So a text was never there if
its letters cannot be pieced together from those words. docs/design/formats.md has the format.
"""

import re
import struct
from collections.abc import Iterable, Iterator
from functools import cache
from zlib import crc32

import msgspec

from unghost.rules import folding

FORMAT = 1  # A filter of another format counts as none. Raise it if `_pieces` would make anything else of any text.
MOST_HASHES = 1024  # Of words, and as many of numbers. Beyond that the filter has to answer "perhaps" for those.
# Bytes of ASCII that one update may take out. Others cost up to three times as much. With more, an update would cost
# over 1.2 times what it does without a filter, so the filter is given up. bench/update.py measures that.
MOST_CHANGED = 600
UNCHANGED = b""  # The filter of a record whose versions all had the same value.
UNKNOWN = b"?"  # One that was given up.

_HASH_SIZE = 4
_TAIL = 7  # A number is known by its last digits, so that a phone number is found behind any prefix.
_SMALL = 256  # Hashing so many bytes costs less than finding out which of them changed.
_STEP = 16
_MOST_COMPARED = 8192  # Bytes from the first change to the last, in which fields that stay are passed over.

# A byte of a letter outside ASCII stands for one of ASCII's.
_LETTERS = bytes(97 + code % 26 if code > 127 else code | 32 if chr(code).isalpha() else 32 for code in range(256))
_NOT_DIGITS = bytes(range(48)) + bytes(range(58, 256))
_DIGITS_APART = bytes(code if 48 <= code <= 57 else 32 if _LETTERS[code] == 32 else 120 for code in range(256))
_NUMBER = re.compile(rb"([0-9][0-9]*)(?= +([0-9]{1,3})|)")  # With the start of one that follows it.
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
    if (kept := _opened(earlier)) is None or (lost := _taken_out(old, new)) is None:
        return UNKNOWN
    words, numbers = _pieces(lost)
    kept.words, kept.numbers = _with(kept.words, words), _with(kept.numbers, numbers)
    return _encode(kept)


class Question:
    """A test of whether a record's earlier versions could have had one of some needles, as `Wanted` makes them.

    It is built once and asked of many records.
    """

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


def _with(hashes: bytes | None, pieces: list[bytes]) -> bytes | None:
    """Add the hashes of some pieces. Repeats are only taken out when it is full, which must leave room to go on."""
    if hashes is None or not pieces:
        return hashes
    hashes += struct.pack(f"<{len(pieces)}I", *map(crc32, pieces))
    if len(hashes) <= MOST_HASHES * _HASH_SIZE:
        return hashes
    distinct = set(_unpacked(hashes))
    return struct.pack(f"<{len(distinct)}I", *distinct) if len(distinct) <= MOST_HASHES * 3 // 4 else None


def _known(hashes: bytes | None, present: Iterable[bytes]) -> set[int] | None:
    return None if hashes is None else {*_unpacked(hashes), *map(crc32, present)}


def _unpacked(hashes: bytes) -> tuple[int, ...]:
    return struct.unpack(f"<{len(hashes) // _HASH_SIZE}I", hashes)


# From JSON to words and numbers.


def _pieces(json: bytes) -> tuple[list[bytes], list[bytes]]:
    """Return the words of some JSON, and its numbers. Among those are the joints where two stand side by side."""
    if (b"\\" in json or b"%" in json or b"&" in json) and _INTRICATE.search(json):
        text = " x ".join(folding.spaced(each) for each in _readings(json.decode())).encode()
    else:  # The only other reading is the same text.
        text = _SIMPLE_ESCAPE.sub(b" ", json) if b"\\" in json else json
        text = text if text.isascii() else folding.spaced(text.decode()).encode()
    words = text.translate(_LETTERS).split()
    numbers = _NUMBER.findall(text.translate(_DIGITS_APART)) if text.translate(None, _NOT_DIGITS) else []
    return words, [digits[-_TAIL:] for digits, _ in numbers] + [
        b"%c %b" % (one[-1], two) for one, two in numbers if two
    ]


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


def _taken_out(old: bytes, new: bytes) -> bytes | None:
    """Return parts of `old` that have every word and joint which `new` may lack, or None if that is too much."""
    if len(old) > _SMALL and (old[:_STEP] == new[:_STEP] or old[-_STEP:] == new[-_STEP:]):
        first = _common(old, memoryview(new)[: len(old)])
        last = _common(old, memoryview(new)[max(first, len(new) - len(old) + first) :], backwards=True)
        start, end = _cut_before(old, first), _cut_after(old, len(old) - last)
        old, new = old[start:end], new[start : len(new) - (len(old) - end)]
    if len(old) > _SMALL and max(len(old), len(new)) <= _MOST_COMPARED and len(fields := old.split(b',"')) > 1:
        # No word or joint reaches from one field to the next.
        old = b' x "'.join(set(fields).difference(new.split(b',"')))
    if len(old) <= _SMALL:
        return old
    return old if len(old) <= MOST_CHANGED and 4 * len(old) - 3 * len(old.decode()) <= MOST_CHANGED else None


def _common(old: bytes, new: memoryview, *, backwards: bool = False) -> int:
    """Count, to within a few, the bytes that two values share at their start, or at their end."""
    low, high, step = 0, len(new), _STEP
    while high - low >= step:
        if backwards:
            is_same = old.endswith(new[len(new) - low - step : len(new) - low], 0, len(old) - low)
        else:
            is_same = old.startswith(new[low : low + step], low)
        low, high = (low + step, high) if is_same else (low, low + step - 1)
        step = max((high - low) // 2, _STEP)
    return low


def _cut_before(json: bytes, at: int) -> int:
    """Return where a word starts shortly before this place, or else 0."""
    for reach in (2 * _STEP, MOST_CHANGED):
        for found in _WORD_START.finditer(json, at - reach, at) if at > reach else ():
            if _is_a_letter(found[0]):
                return found.start()
    return 0


def _cut_after(json: bytes, at: int) -> int:
    """Return where the next word starts after this place, or else the end."""
    for found in _WORD_START.finditer(json, at + 1, at + MOST_CHANGED):
        if _is_a_letter(found[0]):
            return found.start()
    return len(json)


def _is_a_letter(character: bytes) -> bool:
    return character.isalpha() or folding.spaced(character.decode(errors="ignore")).replace(" ", "").isalpha()
