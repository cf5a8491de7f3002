"""The finder of names. Unlike a text, a name counts only as a whole token: `users/rachel` is not in `users/rachel2`.

A match is *whole* if the name fills a field, as a record's own name does. Otherwise it is a word in a longer text.
Where fields have no delimiter, a length before the name or a SQLite record's header says where they end.
"""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from enum import IntEnum
from functools import lru_cache
from json.encoder import encode_basestring, encode_basestring_ascii

from unghost.scan.anchors import Anchors
from unghost.scan.model import FORM, UNFRAMED, Match, NameReader, RecordName, Token

SHORTEST = 3

_CONTEXT = 512  # How many bytes on either side of a name may decide whether it is one.
_SEPARATORS = (b":", b"/", b".", b"|", b'","', b'", "', b"', '", b"\0")
_JOINERS = "-@+%#~:/.|"  # Between two letters or digits these continue a name.
_OPEN_ENDS = b":/.|-_#"  # A name that starts or ends with one of these is a piece of a longer one.
_PLAIN_TEXT = re.compile(rb"[\t -~]*(?:\r?\n|\Z)")
_GAP = re.compile(rb'"\s*\]?,\s*"key": ?"|[^\w\x80-\xff@+\-]{0,8}')
# JSON that is indented, or whose fields are sorted.
_LISTED, _LINE_ENDS = b'", "', (b'",\n', b'",\r')
_NEXT_LABEL = re.compile(rb'",\s+"((?:[^"\\]|\\.)*)')
_KEY_BEFORE = re.compile(rb'"key": ?"((?:[^"\\]|\\.)*)",\s*"(?:namespace|prefix)": ?\[?\s*"\Z')
_UNMISTAKABLE = 24  # Bytes. No longer name has one of this size in it by chance.
_HEADER_REACH = 300
_FIXED_SIZES = (0, 1, 2, 3, 4, 6, 8, 8, 0, 0, 0, 0)  # Of SQLite's first serial types.
_ESCAPES: tuple[Callable[[str], str], ...] = (
    str,
    lambda text: encode_basestring(text)[1:-1],
    lambda text: encode_basestring_ascii(text)[1:-1],
    lambda text: text.replace("'", "''"),
)


class Edge(IntEnum):
    """What stands beside a name."""

    MORE = 0  # More of a longer name.
    TEXT = 1  # A space or punctuation.
    FIELD = 2  # A quote, a control character, or a byte that is no text.


def searchable(token: Token) -> bool:
    return all(token.parts) and len(stored("/".join(token.parts))) >= SHORTEST


def stored(name: str) -> bytes:
    """Encode a name. One that was not UTF-8 in its store gets its own bytes back."""
    try:
        return name.encode(errors="surrogateescape")
    except UnicodeEncodeError:
        return name.encode(errors="surrogatepass")


class Tokens:
    def __init__(self, tokens: Mapping[int, Token | RecordName], *, thorough: bool = False) -> None:
        """A `thorough` search also takes the matches that could be chance, since it is to explain another's."""
        self._thorough = thorough
        # Each table is by anchor. Many keys share a namespace, so there only the namespace is the anchor.
        self._alone: dict[bytes, set[tuple[int, tuple[bytes, ...]]]] = defaultdict(set)
        self._keys: dict[bytes, dict[int, dict[bytes, set[int]]]] = defaultdict(dict)
        self._records: dict[bytes, dict[NameReader | None, dict[tuple[bytes, ...], int]]] = defaultdict(dict)
        self._indented: set[bytes] = set()  # The first labels of names, each with the end of its line.
        for needle, token in tokens.items():
            if isinstance(token, RecordName):
                self._records[token.start].setdefault(token.read, {})[token.name] = needle
            else:
                for parts in {tuple(stored(escape(part)) for part in token.parts) for escape in _ESCAPES}:
                    self._add(needle, parts, token.below)
        anchors = {*self._alone, *self._keys, *self._records, *self._indented}
        self._anchors = Anchors(anchors)
        longest_key = max((size for sizes in self._keys.values() for size in sizes), default=0)
        self._ahead = max(map(len, anchors)) + longest_key + _CONTEXT
        self.reach = _CONTEXT + self._ahead

    def _add(self, needle: int, parts: tuple[bytes, ...], below: bool) -> None:
        if len(parts) == 1:
            self._alone[parts[0]].add((needle, (b":", b"/") if below else ()))
            return
        self._indented |= {parts[0] + ending for ending in _LINE_ENDS}
        for separator in _SEPARATORS:
            if below:
                self._alone[separator.join(parts)].add((needle, (separator,)))
            else:
                by_size = self._keys[separator.join(parts[:-1])]
                by_size.setdefault(len(parts[-1]), {}).setdefault(parts[-1], set()).add(needle)

    def find(self, data: bytes, *, first: bool, last: bool) -> Iterator[Match]:
        """Find the names in one chunk. Those near a border with another chunk are left to the one that overlaps."""
        low, high = 0 if first else _CONTEXT, len(data) if last else len(data) - self._ahead
        for anchor, at in self._anchors.find(data):
            if low <= at < high:
                for needle, onward in self._alone.get(anchor, ()):
                    if edge := self._bounds(data, at, at + len(anchor), onward):
                        is_framed = self._thorough or _is_framed(data, at, at + len(anchor), onward)
                        yield Match(needle, FORM if is_framed else UNFRAMED, at, whole=edge is Edge.FIELD)
                for needle, edge in self._at(data, anchor, at):
                    if edge:
                        yield Match(needle, FORM, at, whole=edge is Edge.FIELD)

    def _at(self, data: bytes, anchor: bytes, at: int) -> Iterator[tuple[int, Edge]]:
        end = at + len(anchor)
        for read, needles in self._records.get(anchor, {}).items():
            names = read(data, at) if read else needles
            yield from ((needles[name], Edge.FIELD) for name in names if name in needles)
        yield from self._with_its_key(data, anchor, at, end)
        if anchor in self._indented and data[at - 1 : at] == b'"':
            labels, end = anchor[:-3], end - 3
            while following := _NEXT_LABEL.match(data, end, at + _CONTEXT):
                yield from self._with_its_key(data, labels, at, end, following.start(1))
                labels, end = labels + _LISTED + following[1], following.end()
                yield from ((needle, Edge.FIELD) for needle, _ in self._alone.get(labels, ()))
            yield from self._with_its_key(data, labels, at, end)

    def _with_its_key(
        self, data: bytes, namespace: bytes, at: int, end: int, start: int | None = None
    ) -> Iterator[tuple[int, Edge]]:
        """Judge the keys that are sought in the namespace which stands here. Without a `start`, try any near it."""
        if not (by_size := self._keys.get(namespace)):
            return
        gap = _GAP.match(data, end)
        for each in [start] if start else range(end, gap.end() + 1 if gap else end):
            for size, keys in by_size.items():
                for needle in keys.get(data[each : each + size], ()):
                    yield needle, self._pair(data, at, end, each, each + size)
        is_quoted = data[at - 1 : at] == data[end : end + 1] == b'"' and not (start or data.startswith(_LISTED, end))
        if is_quoted and (key := _KEY_BEFORE.search(data, max(at - _CONTEXT, 0), at)):
            yield from ((needle, Edge.FIELD) for needle in by_size.get(len(key[1]), {}).get(key[1], ()))

    def _pair(self, data: bytes, at: int, middle: int, start: int, end: int) -> Edge:
        """Judge a namespace and the key that follows it."""
        if start == middle:
            return Edge.FIELD if _sqlite_fields(data, at, middle - at)[:2] == [middle - at, end - start] else Edge.MORE
        return self._bounds(data, at, end) if data[middle:start].strip(b" ") else Edge.MORE

    def _bounds(self, data: bytes, at: int, end: int, onward: tuple[bytes, ...] = ()) -> Edge:
        """Judge both ends of a name. It may go on after one of the separators in `onward`, or after its own."""
        goes_on = bool(onward) and (data[end - 1] in _OPEN_ENDS or data.startswith(onward, end))
        left = Edge.FIELD if data[at] in _OPEN_ENDS and not _is_slight(data[at:end]) else _left(data, at)
        right = Edge.FIELD if goes_on else _right(data, end)
        edge = min(left, right)
        if self._thorough:
            return Edge.FIELD if _follows_its_length(data, at, end - at) and not _is_slight(data[at:end]) else edge
        if _is_slight(data[at:end]):
            edge = edge if edge is Edge.FIELD and _is_enclosed(data, at, end, goes_on) else Edge.MORE
        elif _follows_its_length(data, at, end - at):
            return Edge.FIELD
        elif (
            left is Edge.FIELD
            and not goes_on
            and data[end : end + 1] == b" "
            and (onward or not _starts_a_line(data, at))
        ):
            edge = Edge.MORE  # The field starts with the name and goes on, as "Ann Lee" does after "Ann".
        if edge is not Edge.FIELD and (sizes := _sqlite_fields(data, at, None if goes_on else end - at)):
            return Edge.FIELD if sizes[0] == end - at or (goes_on and sizes[0] > end - at) else edge
        return edge


def _left(data: bytes, at: int) -> Edge:
    text = data[max(at - 8, 0) : at].decode(errors="replace")
    return Edge.TEXT if text[-2:] in ("\\n", "\\r", "\\t") else _edge(text[-1:], text[-2:-1])


def _right(data: bytes, end: int) -> Edge:
    text = data[end : end + 8].decode(errors="replace")
    return Edge.MORE if text[:2] == "\\u" else _edge(text[:1], text[1:2])


def _edge(nearest: str, beyond: str) -> Edge:
    if nearest < " " or nearest in '"\ufffd' or (nearest == "'" and not beyond.isalpha()):
        return Edge.FIELD
    is_accent = "\u0300" <= nearest <= "\u036f"
    if nearest.isalnum() or nearest == "_" or is_accent or (nearest in _JOINERS and beyond.isalnum()):
        return Edge.MORE
    return Edge.TEXT


def _is_framed(data: bytes, at: int, end: int, onward: tuple[bytes, ...]) -> bool:
    """Whether quotes, a length or plain text on both sides show that this is all of a name."""
    before, size = data[max(at - 1, 0) : at], end - at
    if (before in (b'"', b"'", b"\xff") and before == data[end : end + 1]) or _is_slight(data[at:end]):
        return True
    if onward and (data[end - 1] in _OPEN_ENDS or data.startswith(onward, end)):
        return True
    if _PLAIN_TEXT.match(data[end : end + 12]) and _PLAIN_TEXT.match(data[max(at - 12, 0) : at][::-1]):
        return True
    is_packed = size < 32 and before == bytes([0xA0 + size])  # As MessagePack writes it.
    return is_packed or _follows_its_length(data, at, size) or bool(_sqlite_fields(data, at, size))


def _starts_a_line(data: bytes, at: int) -> bool:
    """Whether this may be a line of a log, where a space ends a key. Redis ends a length with CR and LF."""
    return data[at - 1 : at] in b"\n\t" and data[at - 2 : at] != b"\r\n"


def _is_slight(name: bytes) -> bool:
    """Whether binary data or a counter would spell this name by chance."""
    return len(name) < (8 if name.isdigit() else 5)


def _is_enclosed(data: bytes, at: int, end: int, goes_on: bool) -> bool:
    """Whether the name is in quotes, is a pickled string, or is a text between a decoder's separators."""
    before, after = data[max(at - 2, 0) : at], data[end : end + 1]
    if before[-1:] in (b'"', b"'"):
        return goes_on or before[-1:] == after
    return before == bytes([0x8C, end - at]) or (before[-1:] == after == b"\xff" and not data[at:end].isdigit())


def _follows_its_length(data: bytes, at: int, size: int) -> bool:
    before = data[max(at - 4, 0) : at]
    if before == size.to_bytes(4, "little"):
        return True
    # In text, a line break or a character before the name may equal its length.
    is_binary = len(before) > 1 and not (0x20 <= before[-2] < 0x7F or before[-2] in b"\t\n\r")
    if before[-1:] and before[-1] == 2 * size + 3 and (is_binary or size >= _UNMISTAKABLE):  # As PostgreSQL writes it.
        return True
    return is_binary and before[-1] == size and not before[-1:].isspace()


def _sqlite_fields(data: bytes, at: int, size: int | None) -> list[int]:
    """Return the sizes of a SQLite record's fields from this one on, or nothing if no text field starts here.

    With a `size`, only the headers that have a text of that size are read, which is much faster.
    """
    for found in _headers(size).finditer(data, max(at - _HEADER_REACH, 0), at):
        header = found.start()
        offset = header + data[header]
        if offset > at:
            continue
        types = varints(data[header + 1 : offset])
        sizes = list(map(field_size, types))
        for column, kind in enumerate(types):
            if offset == at and kind > 13 and _is_cell(data[max(header - 12, 0) : header], data[header] + sum(sizes)):
                return sizes[column:]
            if (offset := offset + sizes[column]) > at:
                break
    return []


@lru_cache(maxsize=256)
def _headers(size: int | None) -> re.Pattern[bytes]:
    """Return a pattern for the first byte of a record's header, which is the header's own size."""
    kind = b"" if size is None else re.escape(varint(2 * size + 13))
    return re.compile(rb"[\x02-\x1f](?=.{0,29}?%s)" % kind, re.DOTALL)


def _is_cell(before: bytes, size: int) -> bool:
    """Whether these bytes end with a record's size, perhaps with a row id after it, or start a freed block of it."""
    if size + 4 == int.from_bytes(before[-2:]):
        return True
    return bool(re.search(re.escape(varint(size)) + rb"([\x80-\xff]{0,8}[\0-\x7f])?\Z", before))


def field_size(kind: int) -> int:
    """Return how many bytes a value of one of SQLite's serial types takes."""
    return _FIXED_SIZES[kind] if kind < 12 else (kind - 12) // 2


def varint(number: int) -> bytes:
    return bytes(number >> shift & 0x7F | (0x80 if shift else 0) for shift in (28, 21, 14, 7, 0) if number >> shift)


def varints(data: bytes) -> list[int]:
    """Read SQLite's variable-length integers. One that is cut short is left out."""
    found, number = [], 0
    for byte in data:
        number = number << 7 | byte & 0x7F
        if byte < 0x80:
            found.append(number)
            number = 0
    return found
