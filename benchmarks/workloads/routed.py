"""Whole layers of experts: sorting tokens by their choices, two products, and a weighted sum."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch
from torch.nn import functional

import ops_jax
import ops_torch
from benchmarks.data import Data
from benchmarks.workload import OURS, Contenders, Race, workload
from benchmarks.workloads.experts import PROJECTIONS, expert_weights
from parity._tree import NDArray


def _choices(data: Data, tokens: int, count: int, top: int) -> tuple[NDArray, NDArray]:
    """Each token's experts, and its gates for them."""
    rng = data.rng(5)
    chosen = rng.random((tokens, count)).argsort(1)[:, :top]
    return chosen.astype(np.int32), rng.dirichlet([1] * top, tokens).astype(np.float32)


def _gate(x: Any) -> Any:
    gates, values = x.chunk(2, -1)
    return functional.silu(gates) * values


def _gated(tokens: int, data: Data) -> Race:
    count, top, width, hidden = 32, 4, 1024, 512

    def ours(x: Any, up: Any, down: Any, chosen: Any, gates: Any) -> Any:
        return ops_torch.gated_experts(x, chosen, gates, up, down, transposed=True)

    def in_torch(project: Any, x: Any, up: Any, down: Any, chosen: Any, gates: Any) -> Any:
        order, counts = chosen.flatten().argsort(), chosen.flatten().bincount(minlength=count)
        rows = project(_gate(project(x.index_select(0, order // top), counts, up)), counts, down)
        rows *= gates.flatten()[order, None].to(x.dtype)
        return torch.zeros_like(x).index_add_(0, order // top, rows)

    def in_zentorch(x: Any, up: Any, down: Any, chosen: Any, gates: Any) -> Any:
        import zentorch  # noqa: F401  Registers the op.

        out, fused = torch.empty_like(x), torch.ops.zentorch.zentorch_fused_moe
        fused(out, x, up, down, None, None, gates, chosen, False, "silu")
        return out

    peers = {name: partial(in_torch, project) for name, project in PROJECTIONS.items()}
    weights = [
        expert_weights(data, count, *shape) for shape in ((2 * hidden, width), (width, hidden))
    ]
    return Race(
        (data.normal(tokens, width), *weights, *_choices(data, tokens, count, top)),
        torch={OURS: ours, **peers, "zentorch": in_zentorch},
        peers_compile=False,
    )


for _dtype in ("float32", "bfloat16"):
    for _tokens in (512, 4):
        workload(
            f"gated experts, top 4 of 32, {_tokens} tokens, {_dtype}",
            1.1,
            sweeps=False,
            kind="model",
            # Importing zentorch changes inductor, which compiles other workloads' peers.
            runs_apart=True,
            dtype=_dtype,
        )(partial(_gated, _tokens))


def _by_argsort(against_capacity: bool, data: Data) -> Race:
    tokens, count, top, width, hidden = data.scaled(2048), 16, 2, 256, 512
    choices = _choices(data, tokens, count, top)
    # To favour the peer, its capacity is known in advance and is just enough to drop no token.
    capacity = int(np.bincount(choices[0].ravel()).max())

    def layer(dot: Callable[..., Any], x: Any, up: Any, down: Any, chosen: Any, gates: Any) -> Any:
        order, sizes = chosen.ravel().argsort(), jnp.bincount(chosen.ravel(), length=count)
        rows = dot(jax.nn.silu(dot(x[order // top], up, sizes)), down, sizes)
        return (rows[order.argsort()].reshape(tokens, top, width) * gates[..., None]).sum(1)

    def at_fixed_capacity(x: Any, up: Any, down: Any, chosen: Any, gates: Any) -> Any:
        experts, uses = chosen.ravel(), jnp.arange(tokens * top)
        places = jax.nn.one_hot(experts, count, dtype=int).cumsum(0)[uses, experts] - 1
        seated = jnp.zeros((count, capacity), int).at[experts, places].set(uses // top)
        rows = jax.nn.silu(x[seated] @ up) @ down
        return (rows[experts, places].reshape(tokens, top, width) * gates[..., None]).sum(1)

    peer: Contenders = {"lax.ragged_dot": partial(layer, jax.lax.ragged_dot)}
    if against_capacity:
        peer = {"gather at fixed capacity": at_fixed_capacity}
    weights = [expert_weights(data, count, *shape) for shape in ((width, hidden), (hidden, width))]
    return Race(
        (data.normal(tokens, width), *weights, *choices),
        jax={OURS: partial(layer, ops_jax.compat.ragged_dot), **peer},
        train=(0, 1, 2, 4),
    )


@workload("gated_experts in JAX, top 2 of 16, train", sweeps=False, kind="model")
def gated_in_jax(data: Data) -> Race:
    ours = partial(ops_jax.gated_experts, activation=jax.nn.silu)
    return _by_argsort(True, data).with_peers(
        {}, {OURS: lambda x, up, down, chosen, gates: ours(x, chosen, gates, up, down)}
    )


for _against, _aim in ((False, 14), (True, 2)):
    _name = f"ragged_dot, top 2 of 16{', against fixed capacity' * _against}, train"
    workload(_name, jax=_aim, sweeps=False, kind="model")(partial(_by_argsort, _against))
