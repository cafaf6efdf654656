"""Memory-bound ops as a share of a device copy's bandwidth: `python -m benchmarks.against_copy`."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Iterator
from typing import Any

import torch

import ops_torch as ops
from benchmarks import measure

AIM = 0.8
WIDTH = 64
# Calls are queued in bursts, so that the device does not wait for Python.
BURST = 10


def _offsets(rows: int, device: str) -> dict[str, torch.Tensor]:
    def cut(lengths: torch.Tensor) -> torch.Tensor:
        ends = lengths.long().cumsum(0)
        return torch.cat([ends.new_zeros(1), ends[ends < rows], ends.new_full((1,), rows)])

    lognormal = torch.empty(rows // 16, device=device).log_normal_(2.9, 1.1).clamp(max=2048)
    return {
        "lognormal": cut(lognormal),
        "90% in one": cut(torch.cat([lognormal.new_full((1,), 0.9 * rows), lognormal])),
        "tiny": cut(torch.randint(0, 3, (rows,), device=device)),
    }


def _calls(x: torch.Tensor, offsets: torch.Tensor) -> Iterator[tuple[str, Callable[[], Any], int]]:
    """Each op, and the least that it must read and write."""
    table = ops.segment_sum(x, offsets=offsets)
    order = torch.randperm(len(table), device=x.device)
    reduced, rows = x.nbytes + table.nbytes, len(x)
    yield "segment_sum", lambda: ops.segment_sum(x, offsets=offsets), reduced
    yield "segment_max", lambda: ops.segment_max(x, offsets=offsets), reduced
    yield (
        "segment_broadcast",
        lambda: ops.segment_broadcast(table, offsets=offsets, capacity=rows),
        reduced,
    )
    yield "segment_softmax", lambda: ops.segment_softmax(x, offsets=offsets), 2 * x.nbytes
    yield "segment_cumsum", lambda: ops.segment_cumsum(x, offsets=offsets), 2 * x.nbytes
    yield "jagged_select", lambda: ops.jagged_select(x, offsets, order, capacity=rows), 2 * x.nbytes


def _seconds(call: Callable[[], Any], device: str) -> float:
    def burst() -> None:
        for _ in range(BURST):
            call()
        if device == "cuda":
            torch.cuda.synchronize()

    return measure.median_times({"burst": burst}, 0.05)["burst"] / BURST


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.against_copy", description=__doc__)
    parser.add_argument("--device", default="cuda", choices=["cpu", "cuda"])
    parser.add_argument("--rows", type=int, default=2**22, help=f"of {WIDTH} columns")
    options = parser.parse_args()
    torch.manual_seed(0)
    for dtype in (torch.float32, torch.bfloat16):
        x = torch.randn(options.rows, WIDTH, dtype=dtype, device=options.device)
        copy = 2 * x.nbytes / _seconds(x.clone, options.device)
        print(f"{dtype}: a copy moves {copy / 1e9:.0f} GB/s")
        for lengths, offsets in _offsets(options.rows, options.device).items():
            for name, call, moved in _calls(x, offsets):
                seconds = _seconds(call, options.device)
                share = moved / seconds / copy
                note = "" if share >= AIM else f" (aim {AIM:.0%})"
                print(f"  {name:18} {lengths:11} {seconds * 1e3:8.3f} ms {share:5.0%}{note}")


if __name__ == "__main__":
    main()
