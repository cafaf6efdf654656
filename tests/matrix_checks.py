"""Checks of the matrix ops at chosen sizes, for the tests of the CPU's tiles and of CUDA's."""

from dataclasses import replace

import numpy as np
import torch

import ops_torch
from parity._frameworks import load
from parity._op import Case
from parity._ops import OPS
from parity._runner import Tally, check_case
from parity._scenarios import PLAIN, Draw
from parity._torch import to_numpy, to_tensor
from parity._tree import dtype_of


def assert_exact_products(dtype, lengths, depth, width, device="cpu"):
    """Small whole numbers multiply and add exactly, so only the last rounding is left."""
    rng, offsets = np.random.default_rng(0), np.cumsum([0, *lengths])
    shapes = (offsets[-1], depth), (len(lengths), depth, width), (len(lengths), width)
    x, w, b, g = (rng.integers(-3, 4, s).astype(float) for s in (*shapes, (offsets[-1], width)))
    xs, gs = (np.split(rows, offsets[1:-1]) for rows in (x, g))
    expected = [
        np.concatenate([own @ w[s] + b[s] for s, own in enumerate(xs)]),
        np.concatenate([own @ w[s].T for s, own in enumerate(gs)]),
        np.stack([left.T @ right for left, right in zip(xs, gs)]),
    ]
    x, w, b, g = (to_tensor(array.astype(dtype_of(dtype)), device) for array in (x, w, b, g))
    moving = x.requires_grad_(), w.requires_grad_()
    out = ops_torch.jagged_matmul(x, to_tensor(offsets, device), w, bias=b)
    for actual, exact in zip((out, *torch.autograd.grad(out, moving, g)), expected):
        rounded = exact.astype(dtype_of(dtype))
        np.testing.assert_array_equal(to_numpy(actual).astype(float), rounded.astype(float))


def assert_attention(dtype, lengths, kv_lengths, depth, width, device="cpu", **options):
    """Three heads of q share one of k and v."""
    draw = Draw(replace(PLAIN, dtype=dtype), np.random.default_rng(0))
    draw.longest = max(kv_lengths)
    args = {
        "q": draw.values(sum(lengths), 3, depth),
        "k": draw.values(sum(kv_lengths), 1, depth),
        "v": draw.values(sum(kv_lengths), 1, width),
        "offsets": np.cumsum([0, *lengths]),
        "kv_offsets": np.cumsum([0, *kv_lengths]),
        "scale": None,
    }
    attention, tally = next(op for op in OPS if op.name == "jagged_attention"), Tally()
    case = Case(attention, "chosen", args | options, draw)
    check_case(case, [load("torch", device)], tally, every_mode=False)
    assert tally.runs
    assert tally.failures == []
