"""Runs one race in one framework."""

from __future__ import annotations

from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from benchmarks import measure, replay
from benchmarks.data import Data
from benchmarks.steps import STEPS, Step
from benchmarks.workload import OURS, Kind, Race, Workload
from parity._tree import NDArray, is_float, leaves

MAX_GROWTH = 12


class CpuOnlyError(RuntimeError):
    """A step stayed on the CPU. Replayed as a CUDA graph, it would seem to take no time."""


@dataclass
class Row:
    workload: str
    data: str
    framework: str
    allocator: str
    target: float
    kind: Kind
    seconds: dict[str, float] = field(default_factory=dict)
    peak_bytes: dict[str, int] = field(default_factory=dict)
    least_seconds: float = 0
    operations: float = 0
    # On a GPU: each kernel that we launch, in order, with its seconds.
    kernels: list[tuple[str, float]] = field(default_factory=list)
    # With ten times the rows: the factor by which each time grows, and our peak memory if that is
    # measurable.
    growth: dict[str, float] = field(default_factory=dict)
    memory_growth: float | None = None
    # The same race's ratio on the default allocator, once the report has paired the two.
    default_ratio: float | None = None
    # Peers that did not take part, and why.
    absent: dict[str, str] = field(default_factory=dict)

    @property
    def title(self) -> str:
        return f"{self.workload} [{self.data}]" if self.data else self.workload

    @property
    def peer(self) -> str | None:
        peers = [name for name in self.seconds if name != OURS]
        return min(peers, key=self.seconds.__getitem__, default=None)

    @property
    def ratio(self) -> float | None:
        return None if self.peer is None else self.seconds[self.peer] / self.seconds[OURS]


def _agree(ours: NDArray, theirs: NDArray) -> bool:
    if not is_float(ours.dtype):
        return np.array_equal(ours, theirs)
    # The tolerance is loose because peers accumulate in their own dtype, and parity is what tests
    # accuracy. A few elements may differ outright, since peers break ties differently.
    half = ours.dtype.itemsize == 2
    ours, theirs = (np.nan_to_num(x.astype(np.float32), posinf=0, neginf=0) for x in (ours, theirs))
    allowed = (0.1 if half else 1e-3) * (np.abs(ours) + np.abs(ours).sum() / max(ours.size, 1))
    return int(np.count_nonzero(np.abs(ours - theirs) > allowed)) <= ours.size * (
        0.02 if half else 1e-4
    )


def run_race(row: Row, race: Race, device: str, budget: float, compile_peers: bool) -> None:
    """Compares results, and then fills in `row`."""
    contenders = dict(getattr(race, row.framework))
    maker = STEPS[row.framework](race, device)
    steps = {OURS: maker.step(contenders.pop(OURS))}

    def sampled(step: Step) -> tuple[list[Any], list[NDArray]]:
        results = leaves(step())
        if device != "cpu" and row.framework == "torch" and all(y.is_cpu for y in results):
            raise CpuOnlyError("it runs only on the CPU")
        flat = [y.reshape(-1) for y in results]
        # An odd stride samples every column of a power-of-two width.
        samples = [maker.numpy(y[:: len(y) // 250_007 | 1]).copy() for y in flat]
        return [tuple(y.shape) for y in results], samples

    shapes, expected = sampled(steps[OURS])
    if compile_peers and race.peers_compile and row.framework == "torch":
        import torch

        torch.compiler.reset()
        contenders |= {
            f"{k}, compiled": torch.compile(f, dynamic=False) for k, f in contenders.items()
        }
    for name, function in contenders.items():
        try:
            step = maker.step(function)
            peer_shapes, results = sampled(step)
        except ImportError as error:
            row.absent[name] = f"{error.name} is not installed"
        except (RuntimeError, NotImplementedError) as error:
            row.absent[name] = f"it failed: {str(error).splitlines()[0][:80]}"
        else:
            if peer_shapes == shapes and all(map(_agree, expected, results)):
                steps[name] = step
            else:
                row.absent[name] = "ITS RESULTS DIFFER FROM OURS"
    row.seconds, row.operations = maker.seconds(steps, budget), race.operations
    if device != "cpu" and row.framework == "torch":
        row.kernels = replay.kernels(steps[OURS])
    if race.read or race.written:
        divisor = 2 if race.moves_ids and row.framework == "jax" else 1
        least = measure.least_seconds if device == "cpu" else replay.least_seconds
        row.least_seconds = least(race.read // divisor, race.written // divisor)
    if race.memory and device == "cpu":
        row.peak_bytes = {
            k: measure.peak_bytes(steps[k]) for k in (OURS, row.peer) if k is not None
        }


def run_growth(row: Row, workload: Workload, data: Data, peer: str | None) -> None:
    """Measures how time and memory grow with ten times the rows.

    If ours grows too much, `peer` is timed too.
    """
    races = [workload.make(replace(data, scale=data.scale * factor)) for factor in (1, 10)]
    makers = [STEPS[row.framework](race, "cpu") for race in races]
    for name in (OURS, peer):
        if name is None or (name != OURS and row.growth[OURS] <= MAX_GROWTH):
            return
        steps = [m.step(getattr(race, row.framework)[name]) for m, race in zip(makers, races)]
        small, large = (measure.median_times({name: s}, 0.3, 3)[name] for s in steps)
        row.growth[name] = large / small
        if name == OURS:
            small, large = map(measure.peak_bytes, steps)
            row.memory_growth = large / small if small > 2e6 else None
