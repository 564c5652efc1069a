"""Results as a Markdown table and as a plot."""

from collections.abc import Iterator, Mapping, Sequence
from math import nan
from pathlib import Path
from statistics import median
from typing import NamedTuple

from harness import Result

_COLUMNS = "Case", "Beside", "adbridge", "Ratio (quartiles)", "Goal", "MB", "At 10×", "MB"


class Row(NamedTuple):
    device: str
    result: Result
    larger: Result | None
    """The same at ten times the size."""

    @property
    def title(self) -> str:
        return self.result.title + (" (GPU)" if self.device == "cuda" else "")

    @property
    def missed(self) -> bool:
        return self.result.goal is not None and self.result.ratio > self.result.goal


def _time(seconds: float) -> str:
    size, unit = next(
        (s, u) for s, u in [(1, "s"), (1e-3, "ms"), (1e-6, "µs"), (1e-9, "ns")] if seconds >= s
    )
    return f"{seconds / size:.3g} {unit}"


def _peaks(result: Result) -> str:
    return f"{result.our_bytes >> 20} / {result.their_bytes >> 20}"


def _row(cells: Sequence[str]) -> str:
    return f"| {' | '.join(cells)} |"


def _head(columns: Sequence[str]) -> str:
    return f"{_row(columns)}\n{'|---' * len(columns)}|"


def header(is_quick: bool) -> str:
    return _head(_COLUMNS[:-2] if is_quick else _COLUMNS)


def line(row: Row, is_quick: bool) -> str:
    r, larger = row.result, row.larger
    goal = "" if r.goal is None else f"{r.goal:.3g}: {'**missed**' if row.missed else 'met'}"
    cells = [row.title, r.peer, _time(r.ours)]
    cells += [f"{r.ratio:#.3g} ({r.low:#.3g} to {r.high:#.3g})", goal, _peaks(r)]
    if not is_quick:
        cells += [f"{larger.ratio:#.3g}", _peaks(larger)] if larger else ["", ""]
    return _row(cells)


def by_family(families: Mapping[str, Sequence[Row]]) -> Iterator[str]:
    """A table of each backward's time over its forward's."""
    ratios = {
        name: [row.result.ratio for row in rows if row.result.peer == "its forward"]
        for name, rows in families.items()
    }
    yield _head(["Family", "Spellings", "Best", "Median", "Worst", "Worst over best"])
    for name, own in [*ratios.items(), ("all", [x for xs in ratios.values() for x in xs])]:
        figures = min(own), median(own), max(own), max(own) / min(own)
        yield _row([name, str(len(own)), *(f"{x:.1f}" for x in figures)])


def plot(rows: Sequence[Row], path: Path) -> None:
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.result.goal] or rows
    figure = Figure(figsize=(10, 1.4 + 0.26 * len(rows)), layout="constrained")
    axes, at = figure.subplots(), range(len(rows))
    results = [row.result for row in rows]
    axes.axvline(1, color="0.7")
    axes.hlines(at, [r.low for r in results], [r.high for r in results], "C0")
    axes.plot([r.ratio for r in results], at, "o", label="median and quartiles")
    axes.plot(
        [row.larger.ratio if row.larger else nan for row in rows], at, "x", label="at 10× the size"
    )
    axes.plot([r.goal or nan for r in results], at, "k|", markersize=12, label="goal")
    axes.set_yticks(at, [f"{row.title} / {row.result.peer}" for row in rows])
    axes.set(
        xscale="log", xlabel="adbridge's time / the peer's (left is faster)", ylim=(len(rows), -1)
    )
    figure.legend(loc="outside upper right", ncols=3)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)
