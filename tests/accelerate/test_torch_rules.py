"""In torch each rewrite applies where it should, and means what the program means."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from support.random_torch_programs import check_program
from support.torch_programs import R, S, assert_alike, normal, outcomes, summed
from torch_geometric.utils import softmax

from ops_core._rewriting import graph
from ops_torch import accelerate, explain
from ops_torch._accelerate import interpreter, program


@pytest.mark.parametrize("seed", range(6))
def test_random_programs(seed):
    check_program(seed)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 1000, 50))
def test_many_random_programs(first):
    reports = [check_program(seed) for seed in range(first, first + 50)]
    assert sum(any(entry.is_rewritten for entry in report) for report in reports) > 30
    torch.compiler.reset()


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(20))
def test_random_programs_under_inductor(seed):
    check_program(seed, partial(torch.compile, backend="jagged_ops"), stages=1)


# Each with the first seed that catches it.
PLANTED = {
    "unread rows are not masked": (
        (graph.Graph, "masked", lambda self, x, ids, fill=0: x.expand((ids.size, *x.shape[1:]))),
        0,
    ),
    "a table is read after it has changed": ((program.Writes, "is_changed", lambda *_: False), 6),
    "a result's gradient passes it by": (
        (interpreter.Interpreter, "_is_exposed", lambda *_: False),
        37,
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_random_programs_catch_a_wrong_rule(name):
    planted, first = PLANTED[name]
    with mock.patch.object(*planted), pytest.raises(AssertionError, match="Not equal"):
        for seed in range(first, first + 100):
            check_program(seed)


# No edge reads row 2, and none is summed into it.
TABLE, W = normal(5, 4).index_fill(0, torch.tensor(2), torch.nan), normal(4, 4)
E, BASIS = normal(9, 4), normal(9, 2)
ON_NODES = "a product on the nodes"
PATTERNS = {
    "weighted sum": (lambda x, w: summed(x[S] * (E @ w)[:, :1]), {"gather_reduce"}),
    "layer on the nodes": (
        lambda x, w: summed(F.gelu(F.linear(x.index_select(0, S), w, w[0]))),
        {ON_NODES, "gather_reduce"},
    ),
    "concatenation": (
        lambda x, w: torch.cat([E, F.embedding(S, x), x[R, :]], 1) @ w.repeat(3, 1),
        {ON_NODES, "gather_add"},
    ),
    "continuous filter": (
        lambda x, w: summed(x[S] * F.linear(BASIS, w[:, :2], w[2]) * E[:, :1]),
        {"gather_reduce with a projection", "gather_reduce"},
    ),
    "scores": (lambda x, w: (x[S] * x[R] * w[0]).sum(-1), {"gather_dot"}),
    "scores by einsum": (lambda x, w: torch.einsum("ed,ed->e", x[S], x[R] * w[0]), {"gather_dot"}),
    "scaled by a size": (lambda x, w: summed(x[S] * E / x.shape[0] ** 0.5), {"gather_reduce"}),
    "difference": (lambda x, w: (x[S] - x[R]) * w[0], {"gather_add"}),
    "expanded index": (
        lambda x, w: w.new_zeros(5, 4).scatter_add_(
            0, R.view(-1, 1).expand(9, 4), x.gather(0, S[:, None].repeat(1, 4))
        ),
        {"gather_reduce"},
    ),
    "index_put": (
        lambda x, w: w[:1].repeat(5, 1).index_put_((R - 5,), x[S - 5], accumulate=True),
        {"gather_reduce"},
    ),
    "a later axis": (
        lambda x, w: w.new_zeros(4, 5, 4).scatter_add_(
            -2, R.view(1, -1, 1).expand(4, 9, 4), (x.detach().nan_to_num() * w[:, None])[..., S, :]
        ),
        {"index_select", "segment_sum"},
    ),
    "softmax": (
        lambda x, w: softmax((x[S] @ w)[:, :2], R, num_nodes=5).mul_(2),
        {ON_NODES, "index_select", "segment_softmax"},
    ),
    "a matrix of ids": (lambda x, w: x[S.view(3, 3)] @ w, {"index_select"}),
}


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.usefixtures("any_size")
def test_a_pattern_is_rewritten_and_ignores_unread_rows(name):
    f, expected = PATTERNS[name]
    assert_alike(f, TABLE, W)
    assert outcomes(f, TABLE, W) == expected


@pytest.mark.parametrize("include_self", [False, True])
@pytest.mark.parametrize("reduce", ["mean", "amax"])
@pytest.mark.usefixtures("any_size")
def test_a_table_and_its_ties_count_as_in_torch(reduce, include_self):
    def f(x, start):
        index = R[:, None].expand(9, 4)
        return start.scatter_reduce(0, index, x[S], reduce, include_self=include_self)

    args = normal(5, 4).round(), normal(4, 5).T.round()
    assert_alike(f, *args)
    assert outcomes(f, *args) == {"gather_reduce"}


@pytest.mark.parametrize("message", [lambda x: x[S], lambda x: x[S] * x[R]], ids=["rows", "built"])
@pytest.mark.usefixtures("any_size")
def test_a_table_of_zeros_shares_in_a_tie_at_zero(message):
    def f(x):
        index = R[:, None].expand(9, 4)
        return x.new_zeros(5, 4).scatter_reduce_(0, index, message(x), "amin", include_self=False)

    assert_alike(f, normal(5, 4).relu())
    assert outcomes(f, normal(5, 4)) & {"gather_reduce", "segment_min"}


@pytest.mark.usefixtures("any_size")
def test_a_softmax_is_nan_where_the_programs_is():
    scores = E.clone()
    scores[R == 1, 0], scores[2, 1], scores[3, 2] = -torch.inf, -torch.inf, torch.inf
    f = partial(softmax, index=R, num_nodes=5)
    torch.testing.assert_close(accelerate(f)(scores), f(scores), equal_nan=True)
    assert outcomes(f, scores) == {"segment_softmax"}


@pytest.mark.usefixtures("any_size")
def test_numbers_among_the_arguments_are_not_baked_in():
    def f(x, scale, count):
        return summed(x[S] * E * scale / count)

    ours, x = accelerate(f), normal(5, 4)
    for numbers in ((0.1, 2), (0.3, 5), (0.7, 3)):
        torch.testing.assert_close(ours(x, *numbers), f(x, *numbers))
    assert [entry.outcome for entry in explain(f, x, 0.2, 4)] == ["gather_reduce"] * 2


@pytest.mark.usefixtures("any_size")
def test_a_difference_still_cancels():
    def f(x):
        return (x[S] - x[R]) @ W.float()

    x = 1e6 + normal(5, 4).float()
    torch.testing.assert_close(accelerate(f)(x), f(x))


@pytest.mark.parametrize("bad", [-1, -6, 5])
@pytest.mark.usefixtures("any_size")
def test_ids_out_of_range_fare_as_in_torch(bad):
    ids, x = S.index_fill(0, torch.tensor(3), bad), normal(5, 4)
    for f in (_indexed, _selected, _indexed_and_scattered, _unused, _unused_beside_a_sum):
        try:
            expected = f(x, ids)
        except (IndexError, RuntimeError) as error:
            with pytest.raises(type(error)):
                accelerate(f)(x, ids)
        else:
            torch.testing.assert_close(accelerate(f)(x, ids), expected)


def _indexed(x, ids):
    return summed(x[ids])


def _selected(x, ids):
    return summed(x.index_select(0, ids))


def _unused(x, ids):
    x[ids]
    return x


def _unused_beside_a_sum(x, ids):
    S[:5][ids]
    return summed(x[S])


def _indexed_and_scattered(x, ids):
    return x.scatter_add(0, ids[:, None].expand(9, 4), x[ids] * E)


@pytest.mark.usefixtures("any_size")
def test_a_table_may_change_before_the_backward_pass():
    def f(x, w):
        x = x * 1
        x += summed(x[S] * (E @ w)[:, :1])
        return x

    assert_alike(f, normal(5, 4), W)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.usefixtures("any_size")
def test_grouped_mm(dtype):
    def f(x, w):
        return F.grouped_mm(x[S], w, offs=torch.tensor([2, 2, 9], dtype=torch.int32))

    args = normal(5, 8).to(dtype), normal(3, 8, 8).to(dtype)
    assert_alike(f, *args, orders=1, tolerance=torch.finfo(dtype).eps * 30)
    assert outcomes(f, *args) == {"index_select", "compat.grouped_mm"}


@pytest.mark.parametrize("layout", ["coo", "csr"])
@pytest.mark.usefixtures("any_size")
def test_sparse_products(layout):
    matrix = torch.sparse_coo_tensor(torch.stack([R, S]), normal(9), (6, 5), check_invariants=True)
    matrix = matrix.to_sparse_csr() if layout == "csr" else matrix

    def f(x, matrix):
        x = torch.sparse.mm(matrix, x).tanh() + matrix @ x + torch.spmm(matrix, x)
        return _indexed(x, S)

    x = normal(5, 4).requires_grad_()
    results = [g(x, matrix) for g in (accelerate(f), f)]
    torch.testing.assert_close(*([y, *torch.autograd.grad(y.sin().sum(), x)] for y in results))
    report = explain(f, x, matrix)
    assert [entry.outcome for entry in report] == ["gather_reduce"] * 5
    assert all(entry.source.startswith("test_torch_rules.py:") for entry in report[:4])
    assert outcomes(lambda x: matrix @ x, x.detach()) == {"gather_reduce"}


def test_tall_products_beside_a_sum():
    def f(x, w, ids):
        messages = F.linear(x[ids] - x[ids.flip(0)], w, w[0]).tanh() @ w
        return (torch.zeros_like(x).index_add_(0, ids, messages) @ w).mul_(0.1)

    x, w, ids = normal(1100, 64).float(), normal(64, 64).float() / 8, torch.arange(9000) % 1100
    with torch.profiler.profile() as profile:
        accelerate(f)(x, w, ids)
    assert sum(e.count for e in profile.key_averages() if "jagged_matmul" in e.key) >= 3
    assert_alike(partial(f, ids=ids), x, w, orders=1, tolerance=1e-4)
