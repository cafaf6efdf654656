"""A dropless mixture of experts, as one call. It is composed of the other ops."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ops_core import _checks as check
from ops_core._backend import AnyBackend, Array, ArrayLike, Backend, Size, Tensor
from ops_core._ops.edges import gather_reduce
from ops_core._ops.matmul import check_extent, jagged_matmul
from ops_core._ops.segment.indexing import index_select
from ops_core._ops.sorting import group_by, invert_permutation

_OP = "gated_experts"


def _checked_matrices(
    xp: AnyBackend, name: str, weights: Any, bias: Any, inputs: Size, transposed: bool
) -> tuple[Tensor, Tensor | None]:
    w = check.array(xp, _OP, name, weights, check.FLOATS, 3)
    check_extent(xp, _OP, name, w, 2 if transposed else 1, inputs, "one for each of its inputs")
    if bias is None:
        return w, None
    shape = w.shape[0], w.shape[1 if transposed else 2]
    return w, check.shaped_floats(xp, _OP, f"{name}_bias", bias, shape)


def _gated(xp: AnyBackend, rows: Tensor, kind: str) -> Tensor:
    half = rows.shape[1] // 2
    if not xp.holds(rows.shape[1] == 2 * half):
        raise ValueError(check.wrong(_OP, "up", "have an even number of outputs", rows.shape[1]))
    return (xp.silu(rows[:, :half]) if kind == "swiglu" else rows[:, :half]) * rows[:, half:]


def gated_experts(
    xp: Backend[ArrayLike, Array],
    tokens: ArrayLike,
    experts: ArrayLike,
    gates: ArrayLike,
    up: ArrayLike,
    down: ArrayLike,
    *,
    up_bias: ArrayLike | None = None,
    down_bias: ArrayLike | None = None,
    activation: str | Callable[[Any], Any] = "swiglu",
    transposed: bool = False,
) -> Array:
    """Runs each token through the experts that it chose, and sums their results by its gates.

    No expert has a limit on its tokens, and one that has none is never read. Each product rounds,
    and follows torch's autocast, as `jagged_matmul` does. The activation runs in the framework, so
    its last bits may differ between the two.

    Args:
        tokens: `[T, D]`, of floats.
        experts: `[T, K]`, each token's choices. One outside `[0, E)` adds nothing.
        gates: `[T, K]`, the weight of each choice.
        up, down: `[E, D, M]` and `[E, H, C]`, each expert's two matrices.
        up_bias, down_bias: `[E, M]` and `[E, C]`.
        activation: "swiglu" is the SiLU of each row's first half, times its second half, and
            "bilinear" leaves out the SiLU. Or any function from rows `[N, M]` to `[N, H]`.
        transposed: Whether the matrices are `[E, M, D]` and `[E, C, H]`, as `nn.Linear` keeps them.

    Returns:
        `[T, C]`, in the dtype of the products.

    >>> up, down = array([[[1.0]], [[10.0]]]), array([[[1.0]], [[2.0]]])
    >>> choices, gates = array([[0, 1], [1, -1]]), array([[0.5, 0.5], [1.0, 9.0]])
    >>> gated_experts(array([[1.0], [2.0]]), choices, gates, up, down, activation=abs).tolist()
    [[10.5], [40.0]]
    """
    x = check.array(xp, _OP, "tokens", tokens, check.FLOATS, 2)
    chosen = check.index(xp, _OP, "experts", experts, 2)
    check.length(xp, _OP, "experts", chosen, x.shape[0], "one for each of tokens")
    weights = check.shaped_floats(xp, _OP, "gates", gates, chosen.shape)
    transposed = check.flag(_OP, "transposed", transposed)
    if not callable(activation):
        check.choice(_OP, "activation", activation, ("swiglu", "bilinear"))
    first, first_bias = _checked_matrices(xp, "up", up, up_bias, x.shape[1], transposed)
    count, each = chosen.shape

    def product(rows: Tensor, matrices: Tensor, bias: Tensor | None) -> Tensor:
        return xp.call_op(jagged_matmul, rows, offsets, matrices, bias=bias, transposed=transposed)

    # Choices that name no expert are sorted last, as slack.
    order, offsets = xp.call_op(group_by, chosen.reshape((count * each,)), first.shape[0])
    rows = product(xp.call_op(index_select, x, 0, order // max(each, 1)), first, first_bias)
    rows = activation(rows) if callable(activation) else _gated(xp, rows, activation)
    rows = check.array(xp, _OP, "the result of activation", rows, check.FLOATS, 2)
    check.length(xp, _OP, "the result of activation", rows, count * each, "one for each choice")
    second, second_bias = _checked_matrices(xp, "down", down, down_bias, rows.shape[1], transposed)
    check.length(xp, _OP, "down", second, first.shape[0], "one for each expert of up")
    rows = product(rows, second, second_bias)

    places = xp.call_op(invert_permutation, order)
    out = xp.call_op(
        gather_reduce,
        rows,
        xp.where(places < offsets[-1], places, -1),
        offsets=xp.arange(count + 1, order.dtype, order) * each,
        weights=weights.reshape((count * each,)),
    )
    return xp.cast(out, rows.dtype)
