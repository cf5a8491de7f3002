"""The benchmark's chart: one bar for each ratio, against its aim."""

from typing import NamedTuple

import matplotlib
from matplotlib.figure import Figure

MET, MISSED, NO_AIM = "#2a7f62", "#c2571a", "#8a8f98"


class Ratio(NamedTuple):
    label: str
    value: float
    aim: float | None = None


def draw(ratios, path):
    figure = Figure(figsize=(8, 0.9 + 0.3 * len(ratios)), layout="constrained")
    axes = figure.subplots()
    for row, (_, value, aim) in enumerate(ratios):
        colour, verdict = (NO_AIM, "") if aim is None else (MET, "met") if value <= aim else (MISSED, "missed")
        axes.barh(row, value - 1, left=1, height=0.6, color=colour)
        words = f"{value:.2f}" + (f"  (aim {aim}: {verdict})" if aim else "")
        axes.annotate(words, (max(value, 1), row), xytext=(5, 0), textcoords="offset points", va="center")
    axes.set_xscale("log", base=2)
    axes.set_xlim(min(each.value for each in ratios) / 1.3, max(8, *(each.value for each in ratios)) * 1.8)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_yticks(range(len(ratios)), [each.label for each in ratios])
    axes.invert_yaxis()
    axes.axvline(1, color="black", linewidth=0.8)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(left=False)
    axes.set_xlabel("unghost's median time divided by the other's. Left of 1 is faster.")
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "unghost"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None} if path.suffix == ".svg" else None)
