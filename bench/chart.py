"""The benchmark's chart: where unghost is faster and where it is slower than each other store."""

from itertools import groupby
from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure
from matplotlib.patches import Patch

FASTER, SLOWER = "#2166ac", "#c2571a"
CAPTION = """unghost's median time divided by the other's.
Its forget destroys a key and signs; the others only delete."""


class Ratio(NamedTuple):
    """unghost's median time for a call, divided by a peer's."""

    peer: str
    call: str
    value: float


def draw(ratios, path):
    """Draw a bar for each ratio, with neighbouring ratios of one peer under its name."""
    rows = []
    for peer, group in groupby(ratios, key=lambda each: each.peer):
        rows += [(f"beside {peer}", None), *((each.call, each.value) for each in group)]

    figure = Figure(figsize=(8, 1.2 + 0.24 * len(rows)), layout="constrained")
    axes = figure.subplots()
    axes.set_yticks(range(len(rows)), [label for label, _ in rows])
    for row, (_, value) in enumerate(rows):
        if value is None:
            axes.get_yticklabels()[row].set_fontweight("bold")
        else:
            _bar(axes, row, value)

    values = [1, *(each.value for each in ratios)]
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(values) / 1.5, max(values) * 1.5)
    axes.set_ylim(len(rows) - 0.3, -0.5)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.set_xlabel(CAPTION)
    key = [Patch(color=FASTER, label="unghost is faster"), Patch(color=SLOWER, label="unghost is slower")]
    figure.legend(handles=key, loc="outside upper center", ncols=2, frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "unghost"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)


def _bar(axes, row, value):
    colour, offset, side = (FASTER, -5, "right") if value < 1 else (SLOWER, 5, "left")
    axes.barh(row, value - 1, left=1, height=0.7, color=colour)
    axes.annotate(f"{value:.2f}", (value, row), xytext=(offset, 0), textcoords="offset points", ha=side, va="center")
