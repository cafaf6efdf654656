"""Writes docs/performance.md and its chart from one run's rows."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks import chart, headline
from benchmarks.allocators import DEFAULT, TCMALLOC
from benchmarks.run import MAX_GROWTH, Row
from benchmarks.workload import OURS, SWEEP
from ops_core._info import build_info

DOCS = Path(__file__).parents[1] / "docs"
# The page's hand-written text is kept. A run rewrites the two parts that these lines mark.
HEADLINE_MARK = "<!-- This part is written by `make bench-headline`, or by `make bench`. -->\n"
END_MARK = "<!-- The written part ends here. -->\n"
REST_MARK = "<!-- Everything below is written by `make bench`. -->\n"
_PACKAGES = [
    "torch",
    "jax",
    "fbgemm-gpu-cpu",
    "torch-scatter",
    "torch-geometric",
    "jraph",
    "zentorch",
]


def _conditions() -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    build = build_info()
    versions = [f"jagged-ops {build['version']}"]
    for package in _PACKAGES:
        with suppress(PackageNotFoundError):
            versions.append(f"{package} {version(package)}")
    return textwrap.fill(
        "Taken on tcmalloc, but for the columns that name the default allocator. "
        f"{len(os.sched_getaffinity(0))} cores ({found[1] if found else 'model unknown'}), with "
        f"{build['cpu_isa']}. Versions: {', '.join(versions)}.",
        100,
        break_on_hyphens=False,
    )


def _milliseconds(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.3g}'):g}"


def _times(factor: float, is_miss: bool = False) -> str:
    text = chart.times(factor)
    return f"**{text}**" if is_miss else text


def _ratio(row: Row | None) -> str:
    return "" if row is None or row.ratio is None else _times(row.ratio, row.ratio < row.target)


def _default_ratio(row: Row) -> str:
    """Formats the ratio on the default allocator, where the aim is only not to lose."""
    ratio = row.default_ratio
    return "" if ratio is None else _times(ratio, ratio < min(row.target, 1))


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
    "Ratio on the default allocator": _default_ratio,
    "Of the limit": _share_of_limit,
    "Peak MB, ours / peer's": lambda row: " / ".join(
        f"{size / 1e6:.0f}" for size in row.peak_bytes.values()
    ),
}


def table(head: Sequence[str], lines: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(cells)} |" for cells in (head, ["---"] * len(head), *lines))


def _list(rows: Sequence[Row]) -> str:
    used = {name: cell for name, cell in _COLUMNS.items() if any(map(cell, rows))}
    return table(list(used), ([cell(row) for cell in used.values()] for row in rows))


def _grid(rows: Sequence[Row]) -> str:
    lines: dict[tuple[str, str], dict[str, Row]] = {}
    for row in rows:
        lines.setdefault((row.workload, row.framework), {})[row.data] = row
    cells = (
        [*key, *(_ratio(by_input.get(label)) for label in SWEEP)] for key, by_input in lines.items()
    )
    return table(["Workload", "In", *SWEEP], cells)


def _growth(rows: Sequence[Row]) -> str:
    def cells(row: Row) -> list[str]:
        ours, memory = row.growth[OURS], row.memory_growth
        return [
            row.workload,
            _times(ours, ours > MAX_GROWTH),
            "".join(f"{name} {_times(x)}" for name, x in row.growth.items() if name != OURS),
            _times(memory, memory > MAX_GROWTH) if memory else "",
        ]

    return table(["Workload", "Time", "The peer's time", "Peak memory"], map(cells, rows))


def _absent(rows: Sequence[Row]) -> list[str]:
    cases: dict[tuple[str, str], list[str]] = {}
    for row in rows:
        for peer, why in row.absent.items():
            cases.setdefault((peer, why), []).append(row.workload)
    return [
        f"- {'; '.join(dict.fromkeys(workloads))}: {peer}, as {why}."
        for (peer, why), workloads in cases.items()
    ]


def _paired(rows: Sequence[Row]) -> list[Row]:
    """The rows on tcmalloc, each with the ratio and absent peers of its default-allocator run."""
    twins = {(row.title, row.framework): row for row in rows if row.allocator == DEFAULT}
    paired = []
    for row in (row for row in rows if row.allocator == TCMALLOC):
        if twin := twins.get((row.title, row.framework)):
            row = replace(row, default_ratio=twin.ratio, absent=twin.absent | row.absent)
        paired.append(row)
    return paired


def _part(opening: Sequence[str], tables: Mapping[str, str], rows: Sequence[Row]) -> str:
    blocks = [*opening, *(f"### {title}\n\n{table}" for title, table in tables.items())]
    if absent := _absent(rows):
        blocks += ["Peers left out:", "\n".join(absent)]
    return "\n" + "\n\n".join(blocks) + "\n"


def _rest(rows: Sequence[Row], grown: Sequence[Row]) -> str:
    def of(kind: str) -> list[Row]:
        return [row for row in rows if row.kind == kind]

    sections = [
        ("Main workloads", _list, of("main")),
        ("Embedding tables", _list, of("embedding")),
        ("Graphs", _list, of("graph")),
        ("Experts and attention in models", _list, of("model")),
        ("Unchanged programs", _list, of("program")),
        ("Small eager calls", _list, of("small")),
        ("Cliffs", _list, of("cliff")),
        ("Other inputs", _grid, of("sweep")),
        ("Ten times the rows", _growth, grown),
        ("Other ops", _list, of("other")),
    ]
    tables = {title: table(section_rows) for title, table, section_rows in sections if section_rows}
    return _part(["## Other figures", _conditions()], tables, rows)


def write(rows: Sequence[Row], whole: bool, docs: Path = DOCS) -> None:
    """Replaces the headline figures and the chart, and if `whole` the other figures too."""
    rows = _paired(rows)
    quoted = [row for row in rows if not row.data and headline.panel_of(row.workload)]
    panels = {
        title: [row for row in quoted if headline.panel_of(row.workload) == title]
        for title in headline.PANELS
    }
    page = docs / "performance.md"
    text, _, written = page.read_text().partition(HEADLINE_MARK)
    method, _, rest = written.partition(END_MARK)[2].partition(REST_MARK)
    if whole:
        rest = _rest(
            [row for row in rows if row not in quoted], [row for row in rows if row.growth]
        )
    image = "![Speed against the fastest peers](images/speed.svg)"
    tables = {title: _list(panel_rows) for title, panel_rows in panels.items()}
    first = _part(["## Headline figures", _conditions(), image], tables, quoted)
    page.write_text(f"{text}{HEADLINE_MARK}{first}\n{END_MARK}{method}{REST_MARK}{rest}")
    chart.draw(panels, docs / "images" / "speed.svg")
