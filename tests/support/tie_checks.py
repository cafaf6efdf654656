"""A min or max with torch's rule for a tie at 0, for any framework and device."""

import numpy as np
import torch

from ops_core._ops import edges
from ops_core._ops.segment import indexing
from ops_core._ops.shared.ties import tied_with_zero
from ops_jax._backend import JAX
from ops_torch._backend import TORCH

# Rows, segments and columns that reach the CPU's routes for tiny, packed, wide and unsorted rows.
SHAPES = [(90, 64, 1), (400, 3, 2), (60, 9, 19), (5000, 40, 4)]


def assert_ties_with_zero_as_torch(fw, reduce, count, segments, width, place=lambda x: x):
    rng, xp = np.random.default_rng(0), JAX if fw.name == "jax" else TORCH
    sign = 1 if reduce == "max" else -1
    table = sign * rng.integers(-3, 1, (7, width)).astype("f4")
    table[6] = sign
    sources, targets = rng.integers(6, size=count), rng.integers(segments, size=count)
    sources[0], weights = 6, rng.integers(3, size=count).astype("f4")
    if count < 1000:
        targets.sort()
    cotangent = rng.normal(size=(segments, width)).astype("f4")

    def stock(x):
        index = torch.tensor(targets)[:, None].expand(count, width)
        rows, zeros = x[sources] * torch.tensor(weights)[:, None], x.new_zeros(segments, width)
        return zeros.scatter_reduce(0, index, rows, f"a{reduce}", include_self=False)

    s, t, w = (place(fw.array(x.tolist())) for x in (sources, targets, weights))

    def gathered(x):
        return tied_with_zero(edges.gather_reduce)(xp, x, s, t, segments, weights=w, reduce=reduce)

    def scattered(x):
        return tied_with_zero(indexing.scatter)(xp, x[s] * w[:, None], t, 0, segments, reduce)

    _, pull_back = torch.func.vjp(stock, torch.tensor(table))
    (expected,) = pull_back(torch.tensor(cotangent))
    tangent = rng.normal(size=table.shape).astype("f4")
    _, slope = torch.func.jvp(stock, (torch.tensor(table),), (torch.tensor(tangent),))
    x, cotangent, tangent = (place(fw.array(x)) for x in (table, cotangent, tangent))
    for f in (gathered, scattered):
        fw.assert_close(fw.grad(f, x, cotangent), expected, 1e-4, 1e-5)
        fw.assert_close(fw.jvp(f, x, tangent), slope, 1e-4, 1e-5)
