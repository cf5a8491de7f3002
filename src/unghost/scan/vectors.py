"""Finding vectors, whose last bits depend on who rounded or normalised them.

The leading bytes or digits of a few large elements serve as anchors. Around each anchor that
turns up, the elements are read as numbers and compared within a tolerance.
"""

import math
import re
import struct
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from unghost.scan.anchors import Anchors
from unghost.scan.model import Match

_BLOCK = 128  # Elements for each anchor, so that any one page of a long vector has one.
_FRAGMENT = 16  # Different elements in a row.
_DECIMALS = 6e-7  # Text may be rounded to six places.
_TEXT_ROOM = 48  # Bytes for one number with its separator and indent.
_NUMBER = re.compile(rb"-?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d+)?")
_IN_A_NUMBER = b"0123456789.-"
_IN_A_LIST = _IN_A_NUMBER + b"+eE, \t\r\n"

Floats = NDArray[np.float64]


class _Layout(NamedTuple):
    form: str
    code: str
    size: int
    stride: int
    pause: int = 0  # Pickle closes a batch and opens the next after every 1,000 elements.

    def offset(self, index: int) -> int:
        return index * self.stride + index // 1000 * self.pause


_LAYOUTS = (
    _Layout("float32", "<f", 4, 4),
    _Layout("big-endian float32", ">f", 4, 4),
    _Layout("float64", "<d", 8, 8),
    _Layout("big-endian float64", ">d", 8, 8),
    _Layout("pickled float64", ">d", 8, 9, 2),
)


class _Probe(NamedTuple):
    """One element of a vector, by which the rest is found."""

    needle: int
    note: str
    values: Floats
    tolerance: float
    element: int
    neighbours: list[tuple[int, float]]  # The nearest that are not zero. They rule out a chance anchor cheaply.

    def near(self, found: float, wanted: float, slack: float = 0) -> bool:
        return abs(found - wanted) <= self.tolerance * abs(wanted) + slack


def searchable(vector: Sequence[float]) -> bool:
    """Whether a vector is finite and has two or more elements that are not zero.

    A lone number among zeros is in any file, and in every other vector of that kind.
    """
    try:
        return all(map(math.isfinite, vector)) and sum(value != 0 for value in vector) >= 2
    except (TypeError, OverflowError):
        return False


class Vectors:
    def __init__(self, vectors: Mapping[int, Sequence[float]]) -> None:
        self._probes: dict[bytes, list[tuple[_Probe, _Layout | None]]] = defaultdict(list)
        for needle, vector in vectors.items():
            for probe in _probes(needle, vector):
                value = float(probe.values[probe.element])
                for layout in _LAYOUTS:
                    for anchor in _leading_bytes(value, probe.tolerance, layout):
                        self._probes[anchor].append((probe, layout))
                for anchor in _leading_digits(abs(value), probe.tolerance):
                    self._probes[anchor].append((probe, None))
        self._anchors = Anchors(self._probes)
        self.reach = _TEXT_ROOM * max(map(len, vectors.values()), default=0)

    def find(self, data: bytes) -> Iterator[Match]:
        done = set()
        for anchor, at in self._anchors.find(data):
            for probe, layout in self._probes[anchor]:
                if (probe.needle, layout) in done:
                    continue
                match = _in_binary(data, at, probe, layout) if layout else _in_text(data, at, probe)
                if match:
                    yield match
                    if match.whole:
                        done.add((probe.needle, layout))


def _probes(needle: int, vector: Sequence[float]) -> Iterator[_Probe]:
    given = np.array(vector, np.float64)
    tolerance = min(3e-7 * math.sqrt(len(given)), 1e-5)  # The error of a float32 sum grows with its length.
    variants = {"": given}
    if abs((norm := math.hypot(*vector)) - 1) > tolerance / 8:
        variants[", normalised"] = given / norm
    for note, values in variants.items():
        used = np.flatnonzero(values)
        for start in range(0, len(used), _BLOCK):
            best = start + int(np.abs(values[used[start : start + _BLOCK]]).argmax())
            around = [int(used[at]) for at in (best + 1, best - 1) if 0 <= at < len(used)]
            yield _Probe(needle, note, values, tolerance, int(used[best]), [(at, float(values[at])) for at in around])


def _leading_bytes(value: float, tolerance: float, layout: _Layout) -> set[bytes]:
    found = set()
    for factor in (1 - tolerance, 1, 1 + tolerance):
        with suppress(OverflowError):  # Then no store holds it as float32.
            packed = struct.pack(layout.code, value * factor)
            found.add(packed[-3:] if layout.code[0] == "<" else packed[:3])
    return found - {bytes(3)}


def _leading_digits(value: float, tolerance: float) -> set[bytes]:
    error = value * tolerance + min(_DECIMALS, value / 1000)
    found = set()
    for near in (value - error, value, value + error):
        # Five digits that count, but not the sixth place, which may be rounded.
        found.add(f"{near:.12f}"[: 7 if near < 1 else 6])
        if not 1e-4 <= near < 1e5:
            found.add(f"{near:.12e}"[:5])
    # A round number ends before the anchor would.
    for short in (f"{value:.4f}".rstrip("0"), f"{value:.2e}".replace("0e", "e").replace(".0e", "e")):
        if abs(float(short) - value) <= error and ("e" not in short or not 1e-4 <= value < 1e5):
            found |= {short + "0", short[:-1] + ",", short[:-1] + "]"} if short.endswith(".") else {short}
    return {anchor.encode() for anchor in found}


def _in_binary(data: bytes, at: int, probe: _Probe, layout: _Layout) -> Match | None:
    start = at - (layout.size - 3 if layout.code[0] == "<" else 0) - layout.offset(probe.element)
    last = len(data) - layout.size
    for index, wanted in probe.neighbours:
        place = start + layout.offset(index)
        if 0 <= place <= last and probe.near(struct.unpack_from(layout.code, data, place)[0], wanted):
            break
    else:
        return None
    indexes = np.arange(len(probe.values))
    places = start + indexes * layout.stride + indexes // 1000 * layout.pause
    inside = (places >= 0) & (places <= last)
    found = np.full(len(places), np.nan)
    with np.errstate(all="ignore"):
        found[inside] = np.ndarray(last + 1, layout.code, data, 0, (1,))[places[inside]]
    return _judge(found, probe, 1e-44, layout.form, max(start, 0))


def _in_text(data: bytes, at: int, probe: _Probe) -> Match | None:
    lead = data[max(at - _TEXT_ROOM, 0) : at]
    at -= len(lead) - len(lead.rstrip(_IN_A_NUMBER))
    for index, wanted in probe.neighbours:
        away = index - probe.element
        numbers = _numbers_from(data, at, away + 1) if away > 0 else _numbers_before(data, at, -away)[::-1]
        if len(numbers) == abs(away) + (away > 0) and probe.near(float(numbers[-1]), wanted, _DECIMALS):
            break
    else:
        return None
    before = _numbers_before(data, at, probe.element)
    numbers = before + _numbers_from(data, at, len(probe.values) - probe.element)
    found = np.full(len(probe.values), np.nan)
    found[probe.element - len(before) :][: len(numbers)] = [float(number) for number in numbers]
    slack = min(_DECIMALS, abs(probe.values[probe.element]) / 1000)
    return _judge(found, probe, slack, "decimal text", at)


def _numbers_from(data: bytes, at: int, count: int) -> list[bytes]:
    text = data[at : at + _TEXT_ROOM * count]
    return _NUMBER.findall(text[: len(text) - len(text.lstrip(_IN_A_LIST))])[:count]


def _numbers_before(data: bytes, at: int, count: int) -> list[bytes]:
    text = data[max(at - _TEXT_ROOM * count, 0) : at]
    return _NUMBER.findall(text[len(text.rstrip(_IN_A_LIST)) :])[-count:]


def _judge(found: Floats, probe: _Probe, slack: float, form: str, at: int) -> Match | None:
    with np.errstate(all="ignore"):
        wrong = np.flatnonzero(~(np.abs(found - probe.values) <= probe.tolerance * np.abs(probe.values) + slack))
    start = wrong[wrong <= probe.element].max(initial=-1) + 1
    end = wrong[wrong >= probe.element].min(initial=len(found))
    if len(wrong) and len(set(probe.values[start:end].tolist())) < _FRAGMENT:
        return None
    return Match(probe.needle, f"vector as {form}{probe.note}", at, whole=not len(wrong))
