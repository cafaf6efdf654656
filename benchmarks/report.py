"""Writes docs/performance.md and its chart from one run's rows."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterable, Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks import chart
from benchmarks.run import MOST_GROWTH, Row
from benchmarks.workload import OURS, SWEEP
from ops_core._info import build_info

DOCS = Path(__file__).parents[1] / "docs"
# The page's own text stays; what follows this line is replaced.
MARK = "<!-- Everything below is written by `make bench`. -->\n"
# The steps of single layers that the chart shows after those of whole models.
_STEPS = (
    r"embedding step, (26 tables|one table), Zipf ids"
    r"|PyG \w+, train|PyG GCNConv on new molecules, train"
    r"|prepared graph of [\d,]+ nodes, train|64 experts .*, train, .*"
)


def _machine() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = []
    for package in ("torch", "jax", "fbgemm-gpu-cpu", "torch-scatter", "torch-geometric", "jraph"):
        try:
            versions.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            versions.append(f"no {package}")
    return textwrap.fill(
        f"{len(os.sched_getaffinity(0))} cores ({found[1] if found else 'model unknown'}), with "
        f"{build_info()['cpu_isa']}. Versions: {', '.join(versions)}.",
        100,
    )


def _milliseconds(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.3g}'):g}"


def _times(factor: float, is_miss: bool = False) -> str:
    text = chart.times(factor)
    return f"**{text}**" if is_miss else text


def _ratio(row: Row | None) -> str:
    return "" if row is None or row.ratio is None else _times(row.ratio, row.ratio < row.target)


def _peer(row: Row) -> str:
    return "none" if row.peer is None else f"{row.peer} {_milliseconds(row.seconds[row.peer])}"


def _share_of_limit(row: Row) -> str:
    return f"{row.least_seconds / row.seconds[OURS]:.0%}" if row.least_seconds else ""


_COLUMNS = {
    "Workload": lambda row: row.workload.removeprefix("cliff: "),
    "In": lambda row: row.framework,
    "Ours, ms": lambda row: _milliseconds(row.seconds[OURS]),
    "Fastest peer, ms": _peer,
    "Ratio": _ratio,
    "Aim": lambda row: f"{row.target:g}×" if row.target != 1 else "",
    "Of the limit": _share_of_limit,
    "Peak MB, ours / peer's": lambda row: " / ".join(
        f"{size / 1e6:.0f}" for size in row.peak_bytes.values()
    ),
}


def _table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *lines))


def _list(rows: Sequence[Row]) -> str:
    used = {name: cell for name, cell in _COLUMNS.items() if any(map(cell, rows))}
    return _table(list(used), ([cell(row) for cell in used.values()] for row in rows))


def _grid(rows: Sequence[Row]) -> str:
    lines: dict[tuple[str, str], dict[str, Row]] = {}
    for row in rows:
        lines.setdefault((row.workload, row.framework), {})[row.data] = row
    cells = ([*key, *(_ratio(own.get(label)) for label in SWEEP)] for key, own in lines.items())
    return _table(["Workload", "In", *SWEEP], cells)


def _growth(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        ours, memory = row.growth[OURS], row.memory_growth
        return [
            row.workload,
            _times(ours, ours > MOST_GROWTH),
            "".join(f"{name} {_times(x)}" for name, x in row.growth.items() if name != OURS),
            _times(memory, memory > MOST_GROWTH) if memory else "",
        ]

    return _table(["Workload", "Time", "The peer's time", "Peak memory"], map(cells, rows))


def _absent(rows: Sequence[Row]) -> list[str]:
    cases: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for peer, why in row.absent.items():
            cases.setdefault((peer, why), []).append(row.workload)
    return [
        f"- {'; '.join(dict.fromkeys(workloads))}: {peer}, as {why}."
        for (peer, why), workloads in cases.items()
    ]


def write(rows: Sequence[Row]) -> None:
    def of(kind: str) -> list[Row]:
        return [row for row in rows if row.kind == kind]

    sections = [
        ("Whole training steps", _list, of("example")),
        ("Main workloads", _list, of("main")),
        ("Embedding tables", _list, of("embedding")),
        ("Graphs", _list, of("graph")),
        ("Experts and attention in models", _list, of("model")),
        ("Small eager calls", _list, of("small")),
        ("Cliffs", _list, of("cliff")),
        ("Other inputs", _grid, of("sweep")),
        ("Ten times the rows", _growth, [row for row in rows if row.growth]),
        ("Other ops", _list, of("other")),
    ]
    steps = of("example") + [row for row in rows if re.fullmatch(_STEPS, row.workload)]
    chart.draw({"Training steps": steps, "Single ops": of("main")}, DOCS / "images" / "speed.svg")
    parts = ["## Machine", _machine(), "![Speed against the fastest peers](images/speed.svg)"]
    parts += [f"## {title}\n\n{table(own)}" for title, table, own in sections if own]
    if absent := _absent(rows):
        parts += ["## Peers left out", "\n".join(absent)]
    page = DOCS / "performance.md"
    page.write_text(page.read_text().partition(MARK)[0] + MARK + "\n" + "\n\n".join(parts) + "\n")
