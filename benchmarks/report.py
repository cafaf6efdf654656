"""Writes docs/performance.md and its chart from one run's rows."""

from __future__ import annotations

import os
import re
import textwrap
from collections.abc import Sequence
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path

from benchmarks.measure import Bandwidth
from benchmarks.run import Row
from benchmarks.workload import OURS
from ops_core._info import build_info

DOCS = Path(__file__).parents[1] / "docs"
# The page's own text stays; what follows this line is replaced.
MARK = "<!-- Everything below is written by `make bench`. -->\n"
FRAMEWORKS = {"torch": "#d9541e", "jax": "#2a6fbb"}


def _machine(limits: Bandwidth) -> str:
    found = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    versions = []
    for package in ("torch", "jax", "fbgemm-gpu-cpu", "torch-scatter", "torch-geometric", "jraph"):
        try:
            versions.append(f"{package} {version(package)}")
        except PackageNotFoundError:
            versions.append(f"no {package}")
    return textwrap.fill(
        f"{len(os.sched_getaffinity(0))} cores ({found[1] if found else 'model unknown'}), with "
        f"{build_info()['cpu_isa']}. It read {limits.read / 1e9:.0f} GB/s, and wrote new memory at "
        f"{limits.write / 1e9:.0f} GB/s. Versions: {', '.join(versions)}.",
        100,
    )


def _milliseconds(seconds: float) -> str:
    return f"{float(f'{seconds * 1e3:.3g}'):g}"


def _line(row: Row) -> str:
    cells = [row.title, row.framework, _milliseconds(row.seconds[OURS]), "none", "", ""]
    if row.peer is not None and row.ratio is not None:
        ratio = f"{row.ratio:.2f}×" if row.ratio < 10 else f"{row.ratio:.0f}×"
        cells[3:] = [
            f"{row.peer} {_milliseconds(row.seconds[row.peer])}",
            ratio if row.ratio >= row.target else f"**{ratio}, missed**",
            f"{row.target:g}×",
        ]
    cells.append(f"{row.least_seconds / row.seconds[OURS]:.0%}" if row.least_seconds else "")
    cells.append(" / ".join(f"{size / 1e6:.0f}" for size in row.peak_bytes.values()))
    return f"| {' | '.join(cells)} |"


def _table(rows: Sequence[Row]) -> str:
    head = "| Workload | In | Ours, ms | Fastest peer, ms | Ratio | Aim | Of the limit | "
    head += "Peak MB, ours / peer's |"
    absent = [
        f"- {r.title}, {r.framework}: {peer} was left out, as {why}."
        for r in rows
        for peer, why in r.absent.items()
    ]
    return "\n".join(
        [head, "|---" * 8 + "|", *map(_line, rows), *([""] if absent else []), *absent]
    )


def _chart(rows: Sequence[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row.workload for row in rows))
    figure = Figure((8, 0.36 * len(names) + 0.9), layout="constrained")
    axes = figure.subplots()
    for (framework, color), shift in zip(FRAMEWORKS.items(), (-0.2, 0.2)):
        own = [row for row in rows if row.framework == framework]
        places = [names.index(row.workload) + shift for row in own]
        ratios = [row.ratio or 1 for row in own]
        bars = axes.barh(places, [r - 1 for r in ratios], 0.38, 1, color=color, label=framework)
        axes.bar_label(bars, [f"{r:.1f}×" for r in ratios], padding=2, fontsize=8)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set(xscale="log", xlabel="The fastest peer's time over ours", xlim=(0.6, None))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.set_yticks(range(len(names)), names)
    axes.invert_yaxis()
    axes.margins(0.08, 0.01)
    axes.spines[["top", "right"]].set_visible(False)
    axes.legend(frameon=False)
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jagged-ops"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})


def write(rows: Sequence[Row], limits: Bandwidth) -> None:
    """Workloads with an aim of their own come first, and make the chart."""
    aimed = {row.workload for row in rows if row.target != 1}
    main = [row for row in rows if row.workload in aimed and not row.data]
    groups = {
        "Main workloads": main,
        "Other ops": [row for row in rows if row.workload not in aimed and not row.data],
        "Other inputs": [row for row in rows if row.data],
    }
    _chart(main, DOCS / "images" / "speed.svg")
    parts = ["## Machine", _machine(limits), "![Speed against the fastest peer](images/speed.svg)"]
    parts += [f"## {title}\n\n{_table(own)}" for title, own in groups.items() if own]
    page = DOCS / "performance.md"
    page.write_text(page.read_text().partition(MARK)[0] + MARK + "\n" + "\n\n".join(parts) + "\n")
