"""Optimisers whose step in an embedding table costs the rows that were read."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.optim.optimizer import ParamsT

from ops_core import _checks as check
from ops_core._ops.embedding.optimizers import Optimizer
from ops_torch import embedding
from ops_torch._dispatch.errors import check_errors
from ops_torch._tables.formulas import ParamState
from ops_torch._tables.gradient import RowGradient
from ops_torch._tables.parameter import local_part
from ops_torch._tables.settings import saved_states, settings_of
from ops_torch._tables.sharded_rows import ShardedRows, laid_out_as
from ops_torch._tables.steps import KINDS, local_state, state_beside, state_types, take_steps


class _Optimizer(torch.optim.Optimizer):
    _formula: ClassVar[type[Optimizer]]

    def __init__(self, params: ParamsT, lr: float | Tensor, **settings: Any) -> None:
        self._formula(**{"lr": float(lr)}, **settings)
        super().__init__(params, {"lr": lr, **settings})

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes one step in each parameter that has a gradient: in a table, in the rows read."""
        loss = None if closure is None else torch.enable_grad()(closure)()
        with torch.no_grad():
            # Whatever can be refused is refused before the first parameter changes.
            steps, states, on_gpu = [], [], False
            for group in self.param_groups:
                settings, gradients = settings_of(self._formula, group), []
                for x in group["params"]:
                    if x.grad is not None:
                        states.append(state := self.state[x])
                        gradients.append(self._prepared(x, state, settings))
                        on_gpu = on_gpu or x.is_cuda
                steps.append((settings, group["lr"], gradients))
            if on_gpu:
                self._check_device()
            for step in steps:
                take_steps(*step)
            for state in states:
                state["step"] += 1
        return loss

    def _check_device(self) -> None:
        """A GPU reports a bad id later than the lookup, so the step has to wait for it."""
        if torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{type(self).__name__}: a CUDA graph would repeat this step's count and rate. "
                "Step outside the graph, or give the tables an optimizer"
            )
        check_errors()

    def _prepared(self, x: Tensor, state: Any, settings: Optimizer) -> tuple[ParamState, Any]:
        gradient, squares = local_part(x.grad), state.get("squares")
        if "step" not in state or (squares is not None and not _fits(squares, x)):
            self._start_or_move(x, settings)
        param = local_state(x, state, int(state["step"]))
        return param, gradient.for_step() if type(gradient) is RowGradient else gradient

    def _start_or_move(self, x: Tensor, settings: Optimizer) -> None:
        if not x.is_floating_point():
            raise TypeError(check.wrong(settings._kind, "parameters", "be floats", x.dtype))
        state = self.state[x]
        for kind, (shape, dtype) in state_types(settings, x).items():
            kept = state.get(kind)
            kept = laid_out_as(x, kept) if isinstance(x, ShardedRows) else kept
            state[kind] = state_beside(kept, shape, dtype, x)
        state.setdefault("step", 0)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        """The state is made at once, as checkpoint helpers load into what is already there."""
        super().add_param_group(param_group)
        settings = settings_of(self._formula, param_group)
        for x in param_group["params"]:
            if x.requires_grad and not is_lazy(x):
                self._start_or_move(x, settings)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """torch's method would round the state of a half table to half."""
        states: dict[Tensor, dict[str, Any]] = {}

        def take_out(_: Any, given: dict[str, Any]) -> dict[str, Any]:
            states.update(saved_states(self, self._formula, given))
            return given | {"state": {}}

        def put_in(_: Any) -> None:
            for x, saved in states.items():
                (state := self.state[x])["step"] = int(saved["step"])
                dtype = torch.promote_types(x.dtype, torch.float32)
                for kind in saved.keys() & KINDS:
                    state[kind] = state_beside(None, saved[kind].shape, dtype, x).copy_(saved[kind])

        with (
            self.register_load_state_dict_pre_hook(take_out),
            self.register_load_state_dict_post_hook(put_in, prepend=True),
        ):
            super().load_state_dict(state_dict)


def _fits(state: Tensor, x: Tensor) -> bool:
    """Whether the parameter has not been moved, cast or sharded since its state was made."""
    if type(x) is ShardedRows and type(state) is not ShardedRows:
        return False
    return state.device == x.device and (state.itemsize == 8) == (x.itemsize == 8)


class SGD(_Optimizer):
    """A `torch.optim.Optimizer` with the formula of `embedding.SGD`.

    In a table, only the rows that were read take a step, in one kernel for all tables of a lookup
    that share a group. Any other parameter takes a dense step, so one optimiser can train a whole
    model. Half parameters have float32 state, and are rounded at random.

    Args:
        params: Parameters, or groups of them, as for torch's optimisers.
        lr, weight_decay: As for `embedding.SGD`. The decay is decoupled, as in `AdamW`.

    >>> weight = torch.nn.Parameter(torch.ones(2))
    >>> weight.sum().backward()
    >>> SGD([weight], lr=0.25).step()
    >>> weight.tolist()
    [0.75, 0.75]
    """

    _formula = embedding.SGD

    def __init__(
        self, params: ParamsT, lr: float | Tensor = 1e-3, *, weight_decay: float = 0
    ) -> None:
        super().__init__(params, lr, weight_decay=weight_decay)


class _Adagrad(_Optimizer):
    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-2,
        *,
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr, eps=eps, weight_decay=weight_decay)


class Adagrad(_Adagrad):
    """As `optim.SGD`, with the formula of `embedding.Adagrad`.

    Args:
        params: As for `optim.SGD`.
        lr, eps, weight_decay: As for `embedding.Adagrad`.
    """

    _formula = embedding.Adagrad


class RowwiseAdagrad(_Adagrad):
    """As `optim.SGD`, with the formula of `embedding.RowwiseAdagrad`.

    Args:
        params: As for `optim.SGD`. The rows of a parameter are along its first axis.
        lr, eps, weight_decay: As for `embedding.RowwiseAdagrad`.
    """

    _formula = embedding.RowwiseAdagrad


class Adam(_Optimizer):
    """As `optim.SGD`, with the formula of `embedding.Adam`. On dense parameters it is `AdamW`.

    Args:
        params: As for `optim.SGD`.
        lr, betas, eps, weight_decay: As for `embedding.Adam`.
    """

    _formula = embedding.Adam

    def __init__(
        self,
        params: ParamsT,
        lr: float | Tensor = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
    ) -> None:
        super().__init__(params, lr, betas=betas, eps=eps, weight_decay=weight_decay)


__all__ = ["SGD", "Adagrad", "Adam", "RowwiseAdagrad"]
