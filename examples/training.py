"""Trains one model in both frameworks from the same weights, and reports how they compare.

A model is a function `loss(lib, ops, weights, batch)`. `lib` is `jax.numpy` or `torch`, and `ops`
is `ops_jax` or `ops_torch`, or a stand-in made of the framework's own ops.
"""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch

import ops_jax
import ops_torch

Arrays = Mapping[str, Any]
Loss = Callable[[Any, Any, Arrays, Arrays], Any]
# Takes a batch of NumPy arrays, updates the weights, and returns the loss before the update.
Step = Callable[[Arrays], float]

OPS = {"jax": ops_jax, "torch": ops_torch}


def _adam(lib: Any, state: Any, gradients: Arrays, rate: float) -> Any:
    """Written out, so that both frameworks do the same arithmetic."""
    weights, first, second, count = state
    count = count + 1
    first = {k: 0.9 * first[k] + 0.1 * g for k, g in gradients.items()}
    second = {k: 0.99 * second[k] + 0.01 * g * g for k, g in gradients.items()}
    size = rate * (1 - 0.99**count) ** 0.5 / (1 - 0.9**count)
    weights = {k: w - size * first[k] / lib.sqrt(second[k] + 1e-12) for k, w in weights.items()}
    return weights, first, second, count


def trainer(framework: str, loss: Loss, ops: Any, weights: Arrays, rate: float) -> Step:
    lib: Any = jnp if framework == "jax" else torch
    start = {k: lib.asarray(w.copy()) for k, w in weights.items()}
    zeros = {k: lib.zeros_like(w) for k, w in start.items()}
    state = start, zeros, zeros, lib.zeros(())

    @jax.jit
    def in_jax(state: Any, batch: Arrays) -> Any:
        value, gradients = jax.value_and_grad(partial(loss, jnp, ops))(state[0], batch)
        return _adam(jnp, state, gradients, rate), value

    def in_torch(state: Any, batch: Arrays) -> Any:
        leaves = {k: w.detach().requires_grad_() for k, w in state[0].items()}
        value = loss(torch, ops, leaves, {k: torch.from_numpy(x) for k, x in batch.items()})
        gradients = torch.autograd.grad(value, list(leaves.values()))
        return _adam(torch, state, dict(zip(leaves, gradients)), rate), value.detach()

    def step(batch: Arrays) -> float:
        nonlocal state
        state, value = (in_jax if framework == "jax" else in_torch)(state, batch)
        return float(jax.block_until_ready((state, value))[1])

    return step


@dataclass
class Run:
    losses: list[float]
    seconds: float
    again: Callable[[], float]  # Takes one more step.

    def __str__(self) -> str:
        return f"{self.seconds * 1e3:6.1f} ms a step"


def run(step: Step, batches: Sequence[Arrays]) -> Run:
    losses, times = [], []
    for batch in batches:
        start = time.perf_counter()
        losses.append(step(batch))
        times.append(time.perf_counter() - start)
    return Run(losses, statistics.median(times[1:]), partial(step, batches[0]))


def compare(
    title: str,
    loss: Loss,
    weights: Arrays,
    batches: Sequence[Arrays],
    rate: float,
    stand_ins: Mapping[str, Any] | None = None,
) -> dict[str, Run]:
    """Trains, prints the curves and the times, and raises unless the losses fall and agree."""
    print(f"{title}\nInstruction set: {ops_jax.build_info()['cpu_isa']}\n", flush=True)
    runs = {
        name: run(trainer(name, loss, ops, weights, rate), batches) for name, ops in OPS.items()
    }
    print(f"{'step':>6}{'JAX loss':>12}{'torch loss':>12}")
    curve = np.array(runs["jax"].losses)
    for i in np.unique(np.linspace(0, len(batches) - 1, 11).round().astype(int)):
        bar = "#" * round(36 * curve[i] / curve.max())
        print(f"{i:6}{curve[i]:12.5f}{runs['torch'].losses[i]:12.5f}  {bar}")
    gap = np.abs(curve / runs["torch"].losses - 1).max()
    print(f"\nThe curves differ by at most {gap:.1e} of the loss.\n", flush=True)
    np.testing.assert_allclose(runs["torch"].losses, curve, rtol=5e-3)
    if not curve[-1] < curve[0]:
        raise AssertionError("the loss did not fall")

    for name in OPS:
        ours = runs[name]
        text = f"{name:6} jagged-ops {ours}"
        if stand_ins:
            own = run(trainer(name, loss, stand_ins[name], weights, rate), batches[:12])
            np.testing.assert_allclose(own.losses, ours.losses[:12], rtol=5e-3)
            text += f" | its own ops {own} | {own.seconds / ours.seconds:.1f}x"
            runs[f"{name}, own ops"] = own
        print(text, flush=True)
    return runs
