"""Timing, peak memory and bandwidth."""

from __future__ import annotations

import ctypes
import gc
import re
import statistics
import time
import timeit
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


def _seconds(step: Callable[[], Any], repeats: int = 1) -> float:
    start = time.perf_counter()
    for _ in range(repeats):
        step()
    seconds = (time.perf_counter() - start) / repeats
    # XLA frees a step's temporaries after it reports the result, at the next step's expense.
    if seconds > 0.03:
        time.sleep(min(0.3 * seconds, 0.5))
    return seconds


def median_times(
    steps: Mapping[str, Callable[[], Any]], budget: float = 2.0, least_rounds: int = 5
) -> dict[str, float]:
    """Times warmed-up steps in turns, so that noise falls on all alike."""
    first = {name: _seconds(step) for name, step in steps.items()}
    # Very quick steps run in bursts, and one far behind the rest is not worth more rounds.
    repeats = {name: max(1, min(200, int(2e-3 / seconds))) for name, seconds in first.items()}
    runner_up = sorted(first.values())[:2][-1]
    close = [name for name, seconds in first.items() if seconds < max(5 * runner_up, 0.05)]
    times: dict[str, list[float]] = {name: [] if name in close else [first[name]] for name in steps}
    end, rounds = time.perf_counter() + budget, 0
    while rounds < least_rounds or (time.perf_counter() < end and rounds < 41):
        for name in close:
            times[name].append(_seconds(steps[name], repeats[name]))
        rounds += 1
    return {name: statistics.median(samples) for name, samples in times.items()}


def _status_bytes(field: str) -> int:
    found = re.search(rf"{field}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert found is not None
    return int(found[1]) * 1024


def peak_bytes(step: Callable[[], Any]) -> int:
    """How far one call raises the process's resident memory."""
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Memory that malloc holds on to would hide what is needed.
    Path("/proc/self/clear_refs").write_text("5")  # Resets the high-water mark.
    before = _status_bytes("VmRSS")
    step()
    return _status_bytes("VmHWM") - before


@dataclass(frozen=True)
class Bandwidth:
    """Bytes a second: reading memory, and writing newly allocated memory as an op must."""

    read: float
    write: float

    def least_seconds(self, read: int, written: int) -> float:
        return read / self.read + written / self.write


def bandwidth(device: str) -> Bandwidth:
    import numpy as np
    import torch

    size = 2**25
    x = torch.ones(size, device=device)

    def write() -> Any:
        # NumPy asks for huge pages, as we do, and torch fills them on all threads.
        fresh = (
            torch.from_numpy(np.empty(size, np.float32)) if device == "cpu" else torch.empty_like(x)
        )
        return fresh.fill_(1)[-1].item()

    # The best of many, as a limit should be: a virtual machine is at times slow to supply pages.
    steps = (lambda: x.sum().item()), write
    return Bandwidth(*(x.nbytes / min(timeit.repeat(step, number=1, repeat=25)) for step in steps))
