"""The chart of the main workloads: against the fastest peer, and against the memory limit."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from benchmarks.run import Row
from benchmarks.workload import OURS

FRAMEWORKS = {"torch": ("#d9541e", -0.2), "jax": ("#2a6fbb", 0.2)}


def draw(rows: Sequence[Row], path: Path) -> None:
    import matplotlib
    from matplotlib.figure import Figure

    names = list(dict.fromkeys(row.workload for row in rows))
    figure = Figure((9.5, 0.36 * len(names) + 0.9), layout="constrained")
    peers, limit = figure.subplots(1, 2, sharey=True, width_ratios=(5, 2))
    for framework, (color, shift) in FRAMEWORKS.items():
        own = {names.index(r.workload) + shift: r for r in rows if r.framework == framework}
        ratios = [row.ratio or 1 for row in own.values()]
        bars = peers.barh(list(own), [r - 1 for r in ratios], 0.38, 1, color=color, label=framework)
        labels = [
            f"{ratio:#.3g}×" + (f", aim {row.target:g}×" if ratio < row.target else "")
            for ratio, row in zip(ratios, own.values())
        ]
        peers.bar_label(bars, labels, padding=2, fontsize=8)
        shares = {at: r.least_seconds / r.seconds[OURS] for at, r in own.items() if r.least_seconds}
        bars = limit.barh(list(shares), list(shares.values()), 0.38, color=color)
        limit.bar_label(bars, fmt="{:.0%}", padding=2, fontsize=8)
    peers.set(xscale="log", xlabel="The fastest peer's time over ours")
    peers.xaxis.set_major_formatter("{x:g}×")
    peers.set_yticks(range(len(names)), names)
    peers.legend(frameon=False, loc="upper right")
    limit.set(xlabel="Share of the limit")
    limit.xaxis.set_major_formatter("{x:.0%}")
    for axes in (peers, limit):
        axes.axvline(1, color="black", linewidth=0.8)
        axes.margins(0.12, 0.01)
        axes.spines[["top", "right"]].set_visible(False)
    peers.set_xlim(left=0.5)
    peers.invert_yaxis()
    with matplotlib.rc_context({"svg.fonttype": "none", "svg.hashsalt": "jagged-ops"}):
        figure.savefig(path, metadata={"Date": None, "Creator": None})
