"""Turns a race's functions into calls without arguments, which return when the work is done."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any

import numpy as np

from benchmarks.workload import Race
from parity._tree import NDArray, floats, leaves, map_leaves

Step = Callable[[], Any]


class _Steps(ABC):
    def __init__(self, race: Race, device: str) -> None:
        self.race, self.device = race, device
        self.args = map_leaves(self.place, race.args)
        self._cotangents: list[Any] = []

    @abstractmethod
    def place(self, x: NDArray) -> Any: ...

    @abstractmethod
    def numpy(self, x: Any) -> NDArray: ...

    @abstractmethod
    def step(self, function: Callable[..., Any]) -> Step: ...

    def cotangents(self, outputs: list[Any], dtype: Any) -> list[Any]:
        """Dense and random, as they are inside a model."""
        if not self._cotangents:
            rng = np.random.default_rng(9)
            draws = (rng.random(tuple(y.shape), np.float32) - 0.5 for y in outputs)
            self._cotangents = [self.place(g.astype(dtype, copy=False)) for g in draws]
        return self._cotangents

    @property
    def dtype(self) -> Any:
        return leaves(self.race.args[self.race.train[0]])[0].dtype


class TorchSteps(_Steps):
    def place(self, x: NDArray) -> Any:
        from parity._torch import to_tensor

        return to_tensor(x, self.device).clone()  # In torch's own, aligned memory.

    def numpy(self, x: Any) -> NDArray:
        from parity._torch import to_numpy

        return to_numpy(x)

    def step(self, function: Callable[..., Any]) -> Step:
        import torch

        moving = [x.requires_grad_() for i in self.race.train for x in leaves(self.args[i])]

        def run() -> Any:
            results = function(*self.args)
            if moving:
                outputs = floats(leaves(results))
                cotangents = self.cotangents(outputs, self.dtype)
                results = results, torch.autograd.grad(outputs, moving, cotangents)
            if self.device != "cpu":
                torch.cuda.synchronize()
            return results

        return run


class JaxSteps(_Steps):
    def place(self, x: NDArray) -> Any:
        import jax

        return jax.device_put(x, jax.devices(self.device)[0]).copy()

    def numpy(self, x: Any) -> NDArray:
        return np.asarray(x)

    def step(self, function: Callable[..., Any]) -> Step:
        import jax

        def train(args: Any, cotangents: list[Any]) -> Any:
            def of_moving(*moving: Any) -> Any:
                moved = dict(zip(self.race.train, moving))
                results = function(*(moved.get(i, x) for i, x in enumerate(args)))
                return floats(leaves(results)), results

            moving = [args[i] for i in self.race.train]
            _, pull_back, results = jax.vjp(of_moving, *moving, has_aux=True)
            return results, pull_back(cotangents)

        inputs = self.args
        if self.race.train:
            outputs = floats(leaves(jax.eval_shape(function, *self.args)))
            inputs = self.args, self.cotangents(outputs, self.dtype)
        compiled = jax.jit(train if self.race.train else function)
        return lambda: jax.block_until_ready(compiled(*inputs))


STEPS: dict[str, Callable[[Race, str], _Steps]] = {"torch": TorchSteps, "jax": JaxSteps}
