"""The tables at the top of docs/design/benchmark.md, and its chart, from one run."""

import argparse
import os
import platform
import random
import sqlite3
import tempfile
from importlib.metadata import version
from pathlib import Path

import footprint
import search
import store
from chart import Ratio, draw
from contenders import STORES


def table(header, *rows):
    lines = [f"| {' | '.join(cells)} |" for cells in (header, *rows)]
    print("", lines[0], "|---" * len(header) + "|", *lines[1:], sep="\n", flush=True)


def stores(folder, count):
    shuffled, rows = random.Random(0).sample(range(count), count), []
    times = {"write": store.beside_others(folder, "write", range(count))}
    sizes = {name: footprint.bytes_in(folder / name) / count for name in STORES}
    times["read"] = store.beside_others(folder, "read", shuffled)
    times["forget"] = store.beside_others(folder, "forget", shuffled[: store.SAMPLES])
    for name, size in sizes.items():
        cells = [f"{each[name]:,.0f} µs" for each in times.values()]
        rows.append([name, *cells, f"{size:,.0f}", f"{footprint.peak_megabytes(name, folder / name):,.0f} MB"])
    table([f"median at {count:,} records", *times, "bytes a record", "memory"], *rows)
    return [
        Ratio(name, call, each["unghost"] / each[name])
        for name in STORES
        if name != "unghost"
        for call, each in times.items()
    ]


def vectors(folder, counts):
    found = {count: search.beside_chroma(folder / f"vectors-{count}", count) for count in counts}
    table(
        ["top 10 of", "unghost", "recall", "Chroma", "recall"],
        *(
            [f"{count:,} vectors", *(cell for time, recall in pair for cell in (f"{time:,.0f} µs", f"{recall:.3f}"))]
            for count, pair in found.items()
        ),
    )
    return [
        Ratio("Chroma", f"top 10 of {count:,} vectors", mine / theirs)
        for count, ((mine, _), (theirs, _)) in found.items()
    ]


def growth(folder, counts):
    times = store.beside_itself(folder, counts)
    rows = ([f"{count:,}", *(f"{each[row]:,.0f} µs" for each in times.values())] for row, count in enumerate(counts))
    table(["records", *times], *rows)


def commands(folder, lines):
    starts = footprint.start_up(folder / "unghost")
    table(list(starts), [f"{each:,.0f} ms" for each in starts.values()])
    rate, peak = footprint.bulk_import(folder, lines)
    print(f"\n`unghost import` of {lines:,} lines: {rate:,.0f} a second, with a peak of {peak:,.0f} MB.")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--records", type=int, default=10_000, help="at least 2,000; the other sizes follow from it")
    parser.add_argument("--chart", type=Path, default=Path("docs/design/benchmark.svg"))
    parser.add_argument("--dir", default=".", help="where to work; use a disk, since a sync on tmpfs is free")
    options = parser.parse_args()
    peers = ", ".join(f"{name} {version(name)}" for name in ("langgraph-checkpoint-sqlite", "mem0ai", "chromadb"))
    print(f"{platform.system()} {platform.machine()}, {os.cpu_count()} cores, Python {platform.python_version()},")
    print(f"SQLite {sqlite3.sqlite_version}, {peers}")
    with tempfile.TemporaryDirectory(dir=options.dir, prefix="bench-") as name:
        folder, count = Path(name).resolve(), options.records
        ratios = stores(folder, count) + vectors(folder, (count, 10 * count))
        growth(folder, (count, 100 * count))
        commands(folder, 20 * count)
    table(["unghost beside", "call", "ratio"], *([peer, call, f"{value:.2f}"] for peer, call, value in ratios))
    draw(ratios, options.chart)


if __name__ == "__main__":
    main()
