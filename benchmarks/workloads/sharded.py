"""Training steps of sharded tables on two gloo ranks, against `DistributedModelParallel`."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache, partial
from typing import Any

import numpy as np
import torch

from benchmarks.data import Data
from benchmarks.ranks import Ranks
from benchmarks.sharded_steps import Job, Way, ours, theirs, training_step
from benchmarks.workload import OURS, Race, workload
from benchmarks.workloads.embedding import BATCHES, zipf_ids

RANKS, SIZE, EACH = 2, 1024, 4
HEIGHTS = {
    "26 tables": [50_000] * 26,
    "26 tables of mixed sizes": [round(x) for x in np.geomspace(10, 500_000, 26)],
}


def _sharded(heights: list[int], is_dlrm: bool, own: Way, data: Data) -> Race:
    heights, ranks = list(map(data.scaled, heights)), cache(partial(Ranks, RANKS))
    ids = [zipf_ids(data, rows, (RANKS, BATCHES, SIZE * EACH), 1.05) for rows in heights]
    job = Job(heights, data.width, SIZE, np.stack(ids, 2), is_dlrm)

    def prepare(way: Way) -> Callable[[], Any]:
        step = ranks().step(partial(training_step, job, way))
        return lambda: list(map(torch.from_numpy, step()))

    plans = ["planner", "by table", *["small tables replicated"] * (min(heights) <= SIZE)]
    ways = {OURS: own} | {f"TorchRec, {plan}": partial(theirs, plan, SIZE) for plan in plans}
    return Race(
        (),
        torch={name: partial(prepare, way) for name, way in ways.items()},
        peers_compile=False,
        keeps_state=True,
    )


def _register(name: str, heights: list[int], way: Way, targets: tuple[float, float]) -> None:
    for title, is_dlrm, target in zip(("sharded", "sharded DLRM,"), (False, True), targets):
        workload(f"{title} {name}", target, sweeps=False, kind="embedding")(
            partial(_sharded, heights, is_dlrm, way)
        )


for _name, _heights in HEIGHTS.items():
    _register(_name, _heights, partial(ours, False, True), (1.5, 1.1))
    _register(f"{_name}, stepped in backward", _heights, partial(ours, True, True), (1.5, 1.1))
# Ranks on different machines have no memory to share.
_register("26 tables, by gloo alone", HEIGHTS["26 tables"], partial(ours, True, False), (1.5, 1.1))
