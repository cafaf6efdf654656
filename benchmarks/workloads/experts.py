"""Experts as language models have them, and the whole step of the experts example."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.nn import functional

import ops_torch
from benchmarks.data import Data
from benchmarks.workload import OURS, Race, workload
from examples import experts, movielens
from parity._tree import NDArray


def _loop_of_linear(x: Any, counts: list[int], weights: Any) -> Any:
    """It multiplies in the dtype of `x`."""
    # Indexing the weights would make a full-size gradient for each expert in backward, so they are
    # unbound once.
    matrices = weights.unbind() if weights.requires_grad else weights
    pieces = enumerate(x.split(counts))
    return torch.cat(
        [functional.linear(rows, matrices[s].to(x.dtype)) for s, rows in pieces if counts[s]]
    )


# torch's own products of rows by experts, from the rows, each expert's count, and the weights.
PROJECTIONS: dict[str, Callable[[Any, Any, Any], Any]] = {
    "grouped_mm": lambda x, n, w: torch._grouped_mm(x, w.mT, n.cumsum(0).int()),
    "loop of linear": lambda x, n, w: _loop_of_linear(x, n.tolist(), w),
}


def expert_weights(data: Data, count: int, *shape: int) -> NDArray:
    """Shifted copies of one matrix, as drawing every expert would take longer than the race."""
    matrix = data.normal(*shape, stream=3)
    return np.stack([np.roll(matrix, s) for s in range(count)])


def _race(
    count: int,
    depth: int,
    width: int,
    rows: int,
    data: Data,
    train: bool = False,
    linear: bool = True,
) -> Race:
    rng = data.rng()
    if rows < count:
        counts = np.bincount(rng.choice(count, rows, replace=False), minlength=count)
    else:
        counts = rng.multinomial(rows, rng.dirichlet([16] * count))
    offsets, split = np.cumsum([0, *counts]), counts.tolist()
    ends = torch.from_numpy(offsets[1:]).int()

    def as_linear(w: Any) -> Any:
        return w if linear else w.mT

    contenders = {
        OURS: lambda x, offsets, w: ops_torch.jagged_matmul(x, offsets, w, transposed=linear),
        "grouped_mm": lambda x, offsets, w: torch._grouped_mm(
            x, as_linear(w).mT, ends.to(x.device)
        ),
        "loop of linear": lambda x, offsets, w: _loop_of_linear(x, split, as_linear(w)),
    }
    if data.dtype != "float32":
        # Without the processor's own instructions, torch's half products are many times slower.
        contenders["loop in float32"] = lambda x, offsets, w: _loop_of_linear(
            x.float(), split, as_linear(w)
        ).to(x.dtype)
    weights = expert_weights(data, count, *((width, depth) if linear else (depth, width)))
    args = data.normal(rows, depth), offsets, weights
    return Race(args, contenders, train=(0, 2) if train else (), peers_compile=False)


for _dtype, _aim in (("float32", 1.2), ("bfloat16", 0.9)):
    for _name, _target, _make in (
        ("4,096 rows", _aim, partial(_race, 64, 2048, 768, 4096)),
        ("8 rows", 1, partial(_race, 64, 2048, 768, 8)),
        ("4,096 rows, train", _aim, partial(_race, 64, 2048, 768, 4096, train=True)),
        ("4,096 rows, by input", _aim, partial(_race, 64, 2048, 768, 4096, linear=False)),
        ("512 rows", 1, partial(_race, 64, 2048, 768, 512)),
    ):
        _title = f"64 experts of 768 by 2048, {_name}, {_dtype}"
        workload(_title, _target, sweeps=False, kind="model", dtype=_dtype)(_make)
workload(
    "8 experts of 1024 by 1024, 4,096 rows, bfloat16",
    0.9,
    sweeps=False,
    kind="model",
    dtype="bfloat16",
)(partial(_race, 8, 1024, 1024, 4096))


def _in_torch(project: Callable[[Any, Any, Any], Any]) -> type[experts.Experts]:
    class Peer(experts.Experts):
        def consult(self, x: Any, chosen: Any, gates: Any) -> Any:
            chosen, gates = chosen.flatten(), gates.flatten()
            order, counts = chosen.argsort(), chosen.bincount(minlength=experts.EXPERTS)
            tokens = order // experts.CHOICES
            hidden = functional.silu(project(x.index_select(0, tokens), counts, self.up))
            answers = project(hidden, counts, self.down) * gates[order, None]
            return torch.zeros_like(x).index_add_(0, tokens, answers)

    return Peer


@workload("the experts example, whole step", sweeps=False, kind="example")
def whole_step(_: Data) -> Race:
    def prepare(layer: type[experts.Experts], rows: Any) -> Callable[[], Any]:
        torch.manual_seed(0)
        data = movielens.load()
        model = experts.Model(data.user_count, data.movie_count, layer)
        optimizer = torch.optim.Adam(model.parameters(), 0.002, fused=True)

        def step() -> Any:
            optimizer.zero_grad()
            (loss := model.loss(rows)).backward()
            optimizer.step()
            return loss.detach()

        return step

    layers = {OURS: experts.Experts} | {
        name: _in_torch(project) for name, project in PROJECTIONS.items()
    }
    rows = np.random.default_rng(0).integers(0, 100_000, experts.TOKENS)
    contenders = {name: partial(prepare, layer) for name, layer in layers.items()}
    return Race((rows,), contenders, peers_compile=False, keeps_state=True)
