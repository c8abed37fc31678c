"""Results as a table for the terminal, and as the figures of the manual."""

from __future__ import annotations

import csv
import statistics
from collections.abc import Sequence
from pathlib import Path

from rich import box
from rich.console import Console
from rich.table import Table

from benchmarks.harness import Result

FIGURES = Path(__file__).parents[1] / "docs/figures"
COLUMNS = "", "Ours", "Against", "Theirs", "Ratio", "Spread", "Note"


def _time(samples: Sequence[float]) -> str:
    seconds = statistics.median(samples)
    return f"{seconds * 1e6:.0f} µs" if seconds < 0.001 else f"{seconds * 1e3:.1f} ms"


def _cells(results: Sequence[Result]) -> list[tuple[str, ...]]:
    """Return the heading and the rows, without the columns that are empty."""
    rows = []
    for result in results:
        against = [""] * 4
        if result.peer:
            low, _, high = result.quartiles
            ratio = f"{result.ratio:.2f}", f"{low:.2f} to {high:.2f}"
            against = [result.peer, _time(result.theirs), *ratio]
        rows.append([result.title, _time(result.ours), *against, result.note])
    columns = [column for column in zip(COLUMNS, *rows, strict=True) if any(column[1:])]
    return list(zip(*columns, strict=True))


def show(title: str, results: Sequence[Result]) -> None:
    heading, *rows = _cells(results)
    table = Table(*heading, title=title.replace("`", ""), box=box.SIMPLE_HEAD)
    for row in rows:
        table.add_row(*row)
    Console(width=150).print(table)


def save(section: str, results: Sequence[Result]) -> None:
    with (FIGURES / f"{section}.csv").open("w", newline="") as file:
        csv.writer(file, lineterminator="\n").writerows(_cells(results))
    if section == "locks":
        _chart([result for result in results if result.title.endswith("one name")])


def _chart(results: Sequence[Result]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 3.2), layout="tight")
    axes = figure.subplots()
    labels = [f"{r.peer} ({r.title.partition(',')[0]})" for r in results]
    bars = axes.barh(labels, [result.ratio for result in results], color="#417690")
    axes.bar_label(bars, fmt="%.1fx", padding=3)
    axes.axvline(1, color="grey", linewidth=0.8)
    axes.invert_yaxis()
    axes.set_xlabel("Times as fast as the peer, uncontended")
    axes.spines[["top", "right"]].set_visible(False)
    figure.savefig(FIGURES / "locks.png", dpi=110)
