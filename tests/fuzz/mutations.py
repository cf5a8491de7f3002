"""Mutations that keep enough of a format to get deep into its parser. Each takes bytes and a `random.Random`."""

import json
import re

from .oracle import SECRET

LONGEST = 1 << 17

_NUMBERS = [0, 1, 2, 3, 5, 127, 128, 255, 256, 65535, 1 << 24, (1 << 31) - 1, 1 << 31, 1 << 40, -1, -512, -1024]
_ODD = [
    *map(json.dumps, _NUMBERS),
    *map(json.dumps, [None, True, False, "", " ", "\0", "\ud800", "a/../b", "*", [], {}, [[]], [{}], {"": None}, 0.5]),
    *map(json.dumps, [1 << 63, 1 << 64, 10**400, "9999-12-31T23:59:59.9999Z", "0001-01-01T00:00+23:59", "1000y"]),
    *("NaN", "1e999", "1e39", "9" * 5000),
]
_SCALAR = re.compile(rb'"(?:[^"\\]|\\.)*"|[-\w.]+|\[[^][]*\]|\{[^{}]*\}')


def in_place(data, draw):
    """For formats that are found by offset: nothing moves."""
    changed = bytearray(data)
    for _ in range(draw.choice((1, 1, 2, 4))):
        at, width = _place(data, draw), draw.choice((1, 1, 2, 4, 8))
        number = (draw.choice(_NUMBERS) % 256**width).to_bytes(width, draw.choice(("big", "little")))
        other = data[_place(data, draw) :][: draw.choice((2, 4, 32, 512))]
        repeated = data[at : at + draw.choice((2, 4, 8, 20))] * draw.choice((4, 64, 1024))
        part = draw.choice((number, number, draw.randbytes(1), draw.randbytes(width), other, repeated, SECRET.encode()))
        changed[at : at + len(part)] = part
    return bytes(changed[: len(data)])


def in_text(data, draw):
    """For JSON and TOML: one value becomes an odd one, is nested deeply, or is repeated."""
    found = _SCALAR.search(data, draw.randrange(len(data) + 1))
    if not found:
        return in_place(data, draw)
    old, times = found[0], draw.choice((2, 99, 101, 500, draw.randrange(900, 1000), 20_000))
    opening, closing = draw.choice(((b"[", b"]"), (b'{"a":', b"}")))
    odd, other = draw.choice(_ODD).encode(), draw.choice(_SCALAR.findall(data))
    longer = draw.choice((b",", b".", b"/")).join([old[:40]] * times)
    new = draw.choice((odd, odd, odd, other, other, opening * times + old + closing * times, longer))
    return (data[: found.start()] + new + data[found.end() :])[:LONGEST]


def _place(data, draw):
    """Pages are mostly zeros, and what decides their layout is near a border."""
    for _ in range(8):
        at = draw.randrange(len(data) + 1)
        at = draw.choice((at, at, at - at % 512 + draw.randrange(32), max(len(data) - draw.randrange(400), 0)))
        if any(data[at : at + 4]):
            break
    return min(at, len(data))
