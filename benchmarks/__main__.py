"""Times each workload beside its peers: `python -m benchmarks`."""

from __future__ import annotations

import argparse
import itertools
import json
from collections.abc import Iterator
from dataclasses import asdict, replace
from pathlib import Path

import benchmarks.workloads  # noqa: F401
from benchmarks import report
from benchmarks.data import DISTRIBUTIONS, Data
from benchmarks.run import Row, run_growth, run_race
from benchmarks.workload import OURS, SWEEP, WORKLOADS, Workload


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        "python -m benchmarks",
        description=__doc__,
        epilog="--sweep, --compile and --growth apply to the main workloads.",
    )
    add = parser.add_argument
    add(
        "names",
        nargs="*",
        help="parts of names, or main, embedding, graph, model, small, cliff, other or gpu",
    )
    add("--framework", choices=["torch", "jax"])
    add("--device", default="cpu", choices=["cpu", "cuda"])
    add("--width", type=int)
    add("--dtype", choices=["float32", "bfloat16", "float16"])
    add("--distribution", choices=DISTRIBUTIONS)
    add("--scale", type=float, help="a factor on the number of segments")
    add("--sweep", action="store_true", help="other widths, dtypes and distributions too")
    add("--compile", action="store_true", help="torch.compile of each torch peer too")
    add("--growth", action="store_true", help="our time and memory on ten times the rows too")
    add("--examples", action="store_true", help="whole training steps too")
    add("--seconds", type=float, default=2.0, help="spent timing each row (default: 2)")
    add("--json", type=Path, metavar="FILE")
    add("--write-docs", action="store_true", help="rewrite docs/performance.md from this run")
    add("--verbose", action="store_true", help="every peer's time, and on a GPU each kernel's")
    return parser


def _rows(workload: Workload, options: argparse.Namespace) -> Iterator[Row]:
    given = {k: v for k in vars(Data()) if (v := getattr(options, k)) is not None}
    if "scale" in given:
        given["scale"] *= workload.data.scale
    own = replace(workload.data, **given)
    inputs = {str(own) if given else "": own}
    if options.sweep and workload.sweeps and workload.kind == "main":
        inputs |= {label: change(own) for label, change in SWEEP.items()}
    frameworks = [options.framework] if options.framework else ["torch", "jax"]
    compile_peers = options.compile and workload.kind == "main"
    for label, data in inputs.items():
        race = workload.make(data)
        for framework in (name for name in frameworks if getattr(race, name)):
            row = Row(workload.name, label, framework, 1, "sweep")
            if not label or workload.kind == "gpu":
                row.target, row.kind = workload.targets[framework], workload.kind
            run_race(row, race, options.device, options.seconds, compile_peers)
            if options.growth and row.kind == "main" and framework == frameworks[0]:
                run_growth(row, workload, data, row.peer and row.peer.removesuffix(", compiled"))
            yield row


def _describe(row: Row, verbose: bool) -> str:
    text = f"{row.title:52} {row.framework:5} {row.seconds[OURS] * 1e3:8.3f} ms"
    if row.peer is not None and row.ratio is not None:
        verdict = "" if row.ratio >= row.target else " MISSED"
        text += f" {row.ratio:6.2f}x (aim {row.target:g}{verdict})"
        text += f"  {row.peer} {row.seconds[row.peer] * 1e3:.3f} ms"
    if row.least_seconds:
        text += f"; {row.least_seconds / row.seconds[OURS]:.0%} of the limit"
    if row.operations:
        text += f"; {row.operations / row.seconds[OURS] / 1e12:.0f} TFLOP/s"
    if row.kernels:
        text += f"; {len(row.kernels)} launches"
    if row.peak_bytes:
        text += "; peak MB " + " against ".join(f"{b / 1e6:.0f}" for b in row.peak_bytes.values())
    notes = [f"{peer}: left out, as {reason}" for peer, reason in row.absent.items()]
    notes += [f"{name}: {x:.1f}x the time on ten times the rows" for name, x in row.growth.items()]
    notes += [f"{peer}: {s * 1e3:.3f} ms" for peer, s in row.seconds.items() if verbose]
    notes += [f"{s * 1e3:8.3f} ms in {name[:90]}" for name, s in row.kernels if verbose]
    return "\n    ".join([text, *notes])


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    chosen = [
        w for w in WORKLOADS if any(n in w.name or n == w.kind for n in options.names or [""])
    ]
    chosen += [w for w in WORKLOADS if options.examples and w.kind == "example" and w not in chosen]
    # A GPU's workloads take gigabytes, and so have to be asked for.
    if not any(name.startswith("gpu") for name in options.names):
        chosen = [w for w in chosen if w.kind != "gpu"]
    if not chosen:
        parser.error(f"no such workload; they are: {'; '.join(w.name for w in WORKLOADS)}")
    rows = []
    sources = [_rows(workload, options) for workload in chosen]
    for row in itertools.chain(*sources):
        print(_describe(row, options.verbose), flush=True)
        rows.append(row)
        if options.json:
            options.json.write_text(json.dumps([asdict(row) for row in rows], indent=1))
    if options.write_docs:
        report.write(rows)


if __name__ == "__main__":
    main()
