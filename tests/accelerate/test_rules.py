"""Each rewrite applies where it should, and means what the program means."""

from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ops import segment_max, segment_sum
from support.random_programs import assert_same, check_program

from ops_core._rewriting import graph, sums
from ops_jax import accelerate, explain
from ops_jax._accelerate import indexing


def normal(*shape):
    return jnp.asarray(np.random.default_rng(shape).standard_normal(shape, np.float32))


S, R = (jnp.array(x) for x in ([0, 1, -1, 3, 7, 1, -9, 0, 4], [1, 1, 0, 5, 3, -1, 4, 4, 0]))
# No edge reads row 2, and none is summed into it.
TABLE, W = normal(5, 4).at[2].set(np.nan), normal(4, 4)


def assert_alike(f, *args, tolerance=1e-5):
    def with_gradients(f):
        def loss(*args):
            return jnp.sin(f(*args)).sum()

        return jax.jit(jax.value_and_grad(loss, range(len(args))))(*args)

    assert_same(with_gradients(accelerate(f)), with_gradients(f), tolerance)


def outcomes(f, *args):
    return {
        x for entry in explain(f, *args) if entry.is_rewritten for x in entry.outcome.split(", ")
    }


@pytest.mark.parametrize("seed", range(4))
def test_random_programs(seed):
    check_program(seed)


@pytest.mark.parametrize(("seed", "outcome"), [(1224, "segment_min"), (1542, "with a projection")])
def test_a_second_derivative_spreads_no_nan(seed, outcome):
    assert any(outcome in entry.outcome for entry in check_program(seed))


FILTERS = {
    "summed by segment": lambda x, f, c: segment_sum(x[S] * (f(1) * c), R, 5),
    "with both ends": lambda x, f, c: segment_sum(x[S] * x[R] * f(1) * c, R, 5),
    "summed within rows": lambda x, f, c: (x[S] * x[R] * f(1)).sum(-1),
    "of one gather, within rows": lambda x, f, c: (x[S] * f(1) * c).sum(-1),
    "added to its tangent": lambda x, f, c: segment_sum(x[S] * (f(1) * c + f(0) * c**2), R, 5),
}


@pytest.mark.parametrize("name", FILTERS)
@pytest.mark.usefixtures("any_size")
def test_the_gradient_of_a_basis_does_not_depend_on_the_bias(name):
    matrix = W[:2]

    def f(basis, x, bias):
        def projected(has_bias):
            return basis @ matrix + bias if has_bias else basis**2 @ matrix

        return FILTERS[name](x, projected, normal(9, 1)).sum()

    def derivatives(f, *args):
        return jax.jit(jax.grad(lambda *xs: jax.grad(f)(normal(9, 2), *xs).sum(), (0, 1)))(*args)

    x, bias = normal(5, 4), normal(4)
    assert outcomes(f, normal(9, 2), x, bias)
    assert_alike(f, normal(9, 2), x, bias)
    assert derivatives(accelerate(f), x.at[1, 0].set(np.nan), bias)[1].tolist() == [0] * 4
    assert_same(*(derivatives(g, x, bias.at[0].set(np.nan))[0] for g in (accelerate(f), f)), 1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("first", range(0, 2000, 100))
def test_many_random_programs(first):
    seeds = range(first, first + 100)
    reports = [check_program(seed, is_compiled=seed % 20 == 0) for seed in seeds]
    assert sum(any(entry.is_rewritten for entry in report) for report in reports) > 40
    jax.clear_caches()


PLANTED = {
    "unread rows are not masked": (
        graph.Graph,
        "masked",
        lambda self, x, ids, fill=0: jnp.broadcast_to(x, (ids.size, *x.shape[1:])),
    ),
    "a gradient clamps as the gather does": (
        indexing,
        "with_extra_rows",
        lambda gather, table, indices, axis=0: jnp.concatenate(
            [table, table.take(np.array([0, -1]), axis)], axis
        ),
    ),
    "a bias is added once for each segment": (
        sums,
        "_counts",
        lambda graph, ids, like, rank: jnp.ones((ids.size, *[1] * (rank - 1)), like.dtype),
    ),
}


@pytest.mark.parametrize("name", PLANTED)
def test_random_programs_catch_a_wrong_rule(name):
    with mock.patch.object(*PLANTED[name]), pytest.raises(AssertionError, match="Not equal"):
        for seed in range(60):
            check_program(seed)


ON_NODES, AFTER_SUM = "a product on the nodes", "a product after the sum"
PATTERNS = {
    "weighted sum": (lambda x, w: segment_sum(x[S] * w[S, :1], R, 5), {"gather_reduce"}),
    "layer on the nodes": (
        lambda x, w: segment_sum(jax.nn.relu(jnp.log(x[S] ** 2) @ w + w[0]), R, 5),
        {ON_NODES, "gather_reduce"},
    ),
    "concatenation": (
        lambda x, w: jnp.concatenate([normal(9, 4), x[S], x[R]], 1) @ jnp.tile(w, (3, 1)),
        {ON_NODES, "gather_add"},
    ),
    "weights by channel": (
        lambda x, w: segment_sum(x[S] * jnp.tanh(normal(9, 4) @ w), R, 5),
        {"gather_reduce"},
    ),
    "continuous filter": (
        lambda x, w: segment_sum(x[S] * (normal(9, 2) @ w[:2] + w[2]) * normal(9, 1), R, 5),
        {"gather_reduce with a projection", "gather_reduce"},
    ),
    "a filter's gradient, for its basis": (
        lambda x, w: (x[S] * x[R]) @ w[:2].T,
        {"gather_dot with a projection"},
    ),
    "a filter's gradient, for its matrix": (
        lambda x, w: jnp.einsum("ek,ed->kd", normal(9, 4) @ w[:, :2], x[S] * x[R]),
        {"gather_dot with a projection"},
    ),
    "product after the sum": (
        lambda x, w: segment_sum(jnp.tanh(x[S] - x[R]) @ w + w[1], R, 5),
        {AFTER_SUM},
    ),
    "scores": (lambda x, w: (x[S] * x[R] * w[0]).sum(1), {"gather_dot"}),
    "heads, merged before the sum": (
        lambda x, w: segment_sum((x[S].reshape(9, 2, 2) * normal(9, 2, 1)).reshape(9, 4), R, 5),
        {"gather_reduce"},
    ),
    "a matrix of ids": (lambda x, w: jax.nn.relu(x[S.reshape(3, 3)]) @ w, {ON_NODES}),
    "max": (lambda x, w: segment_max(x[S], R, 5).clip(-9), {"gather_reduce"}),
    "repeat": (
        lambda x, w: jnp.repeat(x, jnp.array([2, 1, 0, 3, 3]), 0, total_repeat_length=9) @ w,
        {ON_NODES},
    ),
}


@pytest.mark.parametrize("name", PATTERNS)
@pytest.mark.usefixtures("any_size")
def test_a_pattern_is_rewritten_and_ignores_unread_rows(name):
    f, expected = PATTERNS[name]
    assert outcomes(f, TABLE, W) == expected
    assert_alike(f, TABLE, W)


@pytest.mark.usefixtures("any_size")
def test_a_max_shares_its_gradient_as_jax_does():
    rows = jnp.array([1, 1, -np.inf, -np.inf, np.nan, 2, 0, 0, 5.0])[:, None] * jnp.ones(2)
    ids, start = jnp.array([0, 0, 1, 1, 2, 2, 3, 3, 9]), jnp.zeros((5, 2)).at[1].set(-np.inf)

    def f(rows, start):
        return start.at[ids].max(rows)

    assert outcomes(f, rows, start) == {"segment_max"}
    assert_same(*(jax.vjp(g, rows, start)[1](normal(5, 2)) for g in (accelerate(f), f)), 1e-6)


@pytest.mark.parametrize("minus", [jnp.subtract, lambda a, b: a + -b])
@pytest.mark.usefixtures("any_size")
def test_a_difference_still_cancels(minus):
    def f(x):
        differences = minus(x[S], x[R])
        return differences @ W, segment_sum(differences * normal(9, 1), R, 5)

    assert_same(jax.jit(accelerate(f))(1e6 + normal(5, 4)), f(1e6 + normal(5, 4)), 1e-5)


@pytest.mark.parametrize(("nodes", "edges", "width"), [(0, 0, 4), (5, 0, 4), (5, 9, 0), (1, 1, 4)])
@pytest.mark.usefixtures("any_size")
def test_empty_arrays(nodes, edges, width):
    def f(x):
        rows = jnp.concatenate([x[S[:edges]], jnp.zeros((edges, 0))], 1)
        return segment_sum(rows, R[:edges], nodes)

    assert_alike(f, normal(nodes, width))


@pytest.mark.parametrize("dtype", [float, "bfloat16", "float16", "int32", "complex64"])
@pytest.mark.usefixtures("any_size")
def test_dtypes_and_weak_types_are_kept(dtype):
    x = jnp.full((5, 4), 2.0) if dtype is float else jnp.full((5, 4), 2, dtype)

    def f(x):
        return [jnp.real(y) for y in (x[S] * 2, segment_sum(x[S] * 3, R, 5), (x[S] * x[R]).sum(1))]

    assert_same(jax.jit(accelerate(f))(x), f(x), 0)


@pytest.mark.usefixtures("any_size")
def test_a_product_keeps_its_precision():
    def product(precision):
        return lambda x: jnp.dot(x[S], W, precision=precision)

    assert "HIGHEST" in str(jax.make_jaxpr(accelerate(product("highest")))(TABLE))
    assert outcomes(product("highest"), TABLE) == {ON_NODES}
    assert outcomes(product(lax.DotAlgorithmPreset.BF16_BF16_F32), TABLE) == set()


@pytest.mark.parametrize("sizes", [[2, 0, 7], [1, 2, 3], [4, 4, 4], [5, -2, 3], [-2, 5, 1], None])
@pytest.mark.usefixtures("any_size")
def test_ragged_dot(sizes):
    def f(x, w):
        counts = jnp.bincount(S % 3, length=3) if sizes is None else jnp.array(sizes)
        return lax.ragged_dot(x, w, counts)

    args, gradients = (normal(9, 4), normal(3, 4, 2)), jax.grad(lambda *x: f(*x).var(), (0, 1))
    assert outcomes(gradients, *args) == {"jagged_matmul", "transposed", "jagged_outer"}
    assert ("cond" in str(jax.make_jaxpr(accelerate(f))(*args))) == (sizes is not None)
    assert_alike(f, *args)
    assert_same(jax.jit(accelerate(gradients))(*args), jax.jit(gradients)(*args), 1e-5)


@pytest.mark.parametrize(
    ("nodes", "edges", "width", "reason"),
    [(999, 9999, 16, "narrow"), (99, 999, 64, "small"), (9999, 9999, 64, "few ids")],
)
def test_what_would_not_gain_is_left(nodes, edges, width, reason):
    def f(x, ids):
        return segment_sum(x[ids], ids, nodes)

    args = jnp.zeros((nodes, width)), jnp.zeros(edges, int)
    assert [reason in entry.outcome for entry in explain(f, *args)] == [True, True]
    assert jax.jit(accelerate(f)).lower(*args).as_text() == jax.jit(f).lower(*args).as_text()
