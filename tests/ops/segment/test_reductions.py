"""Faults that other libraries have shipped in segment ops, with the right values."""

from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from support import tie_checks
from support.examples_of_ops import assert_close
from support.frontends import JAX, TORCH
from support.torch_calls import train
from torch._dynamo.testing import CompileCounter

from ops_core._checks import id_count
from ops_jax._backend import JAX as JAX_BACKEND
from ops_torch._backend import TORCH as TORCH_BACKEND
from parity._segmented import Segments

V, IDS = [1.0, 2, 3, 4, 5], [0, 0, 2, 2, 2]
INF, NAN = np.inf, np.nan


@pytest.fixture(params=["offsets", "sorted ids", "shuffled ids"])
def op(request, fw):
    """op(name, offsets, **options) is that op as a function of data, by one of the three routes."""

    def make(name, offsets, **options):
        function = partial(getattr(fw.ops, f"segment_{name}"), **options)

        def call(x):
            if request.param == "offsets":
                return function(x, offsets=fw.array(offsets))
            ids = np.searchsorted(offsets, np.arange(len(x)), "right").astype(np.int32) - 1
            if request.param == "sorted ids":
                return function(x, fw.array(ids), len(offsets) - 1)
            # A first row of slack puts the ids out of order.
            padded = fw.lib.concatenate([x[:1], x])
            out = function(padded, fw.array(np.append(np.int32(-1), ids)), len(offsets) - 1)
            return out[1:] if "softmax" in name or name == "cumsum" else out

        return call

    return make


@pytest.mark.parametrize(
    ("name", "data", "offsets", "result", "gradient"),
    [
        ("mean", V, [0, 2, 4], [1.5, 3.5], [0.5, 0.5, 0.5, 0.5, 0]),
        ("max", [2.0, 2, 1], [0, 3], [2], [0.5, 0.5, 0]),
        ("max", [1, NAN, 2], [0, 3], [NAN], [0, 1, 0]),
        ("min", [1, NAN, 2], [0, 3], [NAN], [0, 1, 0]),
        ("prod", [2.0, 0, 3], [0, 3], [0], [0, 6, 0]),
        ("prod", [0.0, 0, 3], [0, 3, 3], [0, 1], [0, 0, 0]),
        ("std", [10000.0, 10001], [0, 2], [0.5], [-0.5, 0.5]),
        ("std", [3.0, 3], [0, 2], [0], [0, 0]),
        ("softmax", [-INF, -INF], [0, 2], [0, 0], [0, 0]),
        ("log_softmax", [-INF, -INF], [0, 2], [-INF, -INF], [0, 0]),
        ("logsumexp", [-INF, -INF], [0, 2, 2], [-INF, -INF], [0, 0]),
        ("logsumexp", [1000.0, -INF], [0, 2], [1000], [1, 0]),
    ],
)
def test_worked_values(fw, op, name, data, offsets, result, gradient):
    function, x = op(name, offsets), fw.array(data)
    fw.assert_equal(function(x), result)
    fw.assert_equal(fw.grad(function, x), gradient)


def test_a_real_minus_infinity_is_not_an_empty_segment(fw, op):
    fw.assert_equal(op("max", [0, 1, 1], fill_value=7)(fw.array([-INF])), [-INF, 7])


def test_ties_share_a_negative_cotangent(fw, op):
    fw.assert_equal(
        fw.grad(op("max", [0, 3]), fw.array([2.0, 2, 1]), fw.array([-1.0])), [-0.5, -0.5, 0]
    )


def test_half_types_add_up_in_float32(fw, op):
    fw.assert_equal(op("sum", [0, 10_000])(fw.array(np.ones(10_000), "bfloat16")), [9984])
    fw.assert_equal(op("mean", [0, 70_000])(fw.array(np.ones(70_000), "float16")), [1])


def test_long_float32_sums_stay_exact(fw, op):
    ones = fw.array(np.ones(2**25, np.float32))
    fw.assert_equal(op("sum", [0, 2**25])(ones), [2**25])


@pytest.mark.parametrize("width", [1, 5])
def test_long_sums_of_tenths(fw, op, width):
    rows = 2**20
    tenths, total = fw.array(np.full((rows, width), 0.1, np.float32)), rows * float(np.float32(0.1))
    fw.assert_close(op("sum", [0, rows])(tenths), [[total] * width], rtol=2e-5)
    fw.assert_close(op("cumsum", [0, rows])(tenths)[-1], [total] * width, rtol=2e-5)


def test_integer_sums_wrap_and_means_do_not(fw, op):
    x = fw.array([2**31 - 1, 1])
    fw.assert_equal(op("sum", [0, 2])(x), [-(2**31)])
    fw.assert_equal(op("mean", [0, 2])(x), [2**30])
    with pytest.raises(ValueError, match="fill_value to be a value of int32"):
        op("max", [0, 2], fill_value=-INF)(x)


def test_second_derivatives_forward_mode_and_strided_cotangents(fw, op):
    total, x = op("sum", [0, 2, 2, 5]), fw.array(V)
    fw.assert_equal(fw.grad(lambda x: fw.grad(lambda x: total(x) ** 2, x), x), [4, 4, 6, 6, 6])
    fw.assert_equal(fw.jvp(total, x, fw.lib.ones_like(x)), [2, 0, 3])
    fw.assert_equal(fw.grad(total, x, fw.array([1.0, 9, 2, 9, 3, 9])[::2]), [1, 1, 3, 3, 3])


def test_a_products_second_derivative_at_two_zeros(fw, op):
    product = op("prod", [0, 3])
    fw.assert_equal(fw.grad(lambda x: fw.grad(product, x)[0], fw.array([0.0, 0, 3])), [0, 3, 0])


@pytest.mark.parametrize("name", ["softmax", "log_softmax", "cumsum"])
def test_nan_in_a_slack_cotangent_reaches_no_derivative(fw, op, name):
    function, x = op(name, [0, 2]), fw.array([1.0, 2, NAN])

    def both(cotangent):
        def gradient(x):
            return fw.grad(function, x, fw.array(cotangent))

        return fw.lib.stack(
            [gradient(x), *([] if name == "cumsum" else [fw.grad(lambda x: gradient(x)[0], x)])]
        )

    fw.assert_equal(both([1.0, 3, NAN]), fw.numpy(both([1.0, 3, 0])))
    assert np.isfinite(fw.numpy(both([1.0, 3, NAN]))).all()


def test_hints_change_nothing_and_must_be_bools(fw):
    x, ids = fw.array(V), fw.array([2, 0, 2, 0, 2])
    fw.assert_equal(fw.ops.segment_sum(x, ids, 3, True, True), [6, 0, 9])
    with pytest.raises(TypeError, match="indices_are_sorted to be a bool, but got 'max'"):
        fw.ops.segment_reduce(x, ids, 3, "max")
    with pytest.raises(ValueError, match="exactly one of segment_ids and offsets, but got both"):
        fw.ops.segment_sum(x, ids, offsets=ids)
    with pytest.raises(ValueError, match="but got neither"):
        fw.ops.segment_sum(x)


@pytest.mark.parametrize(
    ("offsets", "message"),
    [
        ([0, 3, 2, 5], r"\[2\] = 2 is less than the 3 before it"),
        ([0, -7], r"\[1\] = -7 is outside \[0, 5\]"),
        ([0, 2, 6], r"\[2\] = 6 is outside"),
        ([0, 2, 2**30], r"\[2\] = 1073741824 is outside"),
    ],
)
def test_bad_offsets(fw, offsets, message):
    fw.assert_bad_data(
        "segment_sum: offsets" + message,
        lambda: fw.ops.segment_sum(fw.array(V), offsets=fw.array(offsets)),
    )
    with pytest.raises(ValueError, match="offsets to have at least one entry"):
        fw.ops.segment_sum(fw.array(V), offsets=fw.array([], "int32"))


def test_gather_reduce_promotes_and_shares_ties(fw):
    table, indices, offsets = (
        fw.array([2, 1, 5], "bfloat16"),
        fw.array([0, 1, 0, -1]),
        fw.array([0, 4]),
    )

    def largest(weights):
        return fw.ops.gather_reduce(table, indices, offsets=offsets, weights=weights, reduce="max")

    weights = fw.array([1, 2, 0.5, NAN])
    assert fw.numpy(largest(weights)).dtype == np.float32
    fw.assert_equal(fw.grad(largest, weights), [1, 0.5, 0, 0])


@pytest.mark.parametrize(("reduce", "shape"), zip(["min", "max"] * 2, tie_checks.SHAPES))
def test_ties_with_zero(fw, reduce, shape):
    tie_checks.assert_ties_with_zero_as_torch(fw, reduce, *shape)


def test_the_gradient_of_a_gather_checks_its_indices_by_itself(fw):
    """Under jit, the forward call is dropped when only the gradient is wanted."""

    def bags(table):
        return fw.ops.gather_reduce(table, fw.array([0, 7]), offsets=fw.array([0, 2]))

    gradient = partial(fw.grad, bags)
    gradient = fw.compile(gradient) if fw.name == "jax" else gradient
    fw.assert_bad_data(
        r"gather_reduce: indices\[1\] = 7 is outside \[0, 5\)", lambda: gradient(fw.array(V))
    )


@given(
    ids=arrays(np.int64, st.integers(0, 90), elements=st.integers(-2, 14)),
    width=st.integers(1, 19),
    ordered=st.booleans(),
)
def test_any_ids_give_what_a_loop_gives(ids, width, ordered):
    ids = np.sort(ids % 15) if ordered else ids
    data = np.arange(len(ids) * width).reshape(len(ids), width) * 37 % 101
    sums, maxima = TORCH.ops.segment_reduce(
        *TORCH.arrays([data, ids]), 13, reduce=("sum", "max"), fill_value=0
    )
    TORCH.assert_equal(sums, [data[ids == s].sum(0) for s in range(13)])
    TORCH.assert_equal(maxima, [data[ids == s].max(0, initial=0) for s in range(13)])


@pytest.mark.parametrize(
    "name", ["sum", "mean", "max", "prod", "std", "logsumexp", "argmin", "softmax", "cumsum"]
)
@pytest.mark.parametrize("width", [1, 3])
@pytest.mark.parametrize("shuffled", [False, True])
def test_a_tiny_segment_gives_the_same_among_any_neighbours(name, width, shuffled):
    """Among other tiny ones it takes another path than it does beside a long one."""
    torch.manual_seed(0)
    ids = torch.arange(100).repeat_interleave(torch.randint(5, (100,)))
    ids = ids[torch.randperm(len(ids))] if shuffled else ids
    x = (torch.randn(len(ids) + 100, width, dtype=torch.float64) * 4).round() / 3
    options = {"reverse": shuffled, "exclusive": width == 1} if name == "cumsum" else {}

    def outcome(last_id):
        whole = torch.cat([ids, torch.full((100,), last_id)])
        function = partial(
            TORCH.function(f"segment_{name}"), segment_ids=whole, num_segments=101, **options
        )
        results, gradients = train(function, [x], name != "argmin")
        return [y[:100] for y in (results, *gradients)]

    assert_close(TORCH, outcome(-1), outcome(100))


@pytest.mark.parametrize("ordered", [False, True])
@pytest.mark.parametrize("width", [1, 2, 3, 4, 7])
@pytest.mark.parametrize("longest", [0, 300])
def test_many_short_segments_of_narrow_rows(ordered, width, longest):
    rng, count = np.random.default_rng(0), 40_000
    ids = np.append(rng.integers(0, count + 9, 2 * count), [777] * longest).astype(np.int32)
    ids, x = np.sort(ids) if ordered else ids, rng.integers(-9, 10, (len(ids), width))
    of, rows = Segments(len(ids), ids, count), np.arange(len(ids))
    data, ids, rows = TORCH.array(x, "float32"), TORCH.array(ids), TORCH.array(rows)
    for name in ("sum", "mean", "max"):
        with np.errstate(invalid="ignore"):
            expected = of.reduce(name, x.astype(float), 77)
        options = {"reduce": name, "fill_value": 77}
        TORCH.assert_close(TORCH.ops.segment_reduce(data, ids, count, **options), expected)
        TORCH.assert_close(TORCH.ops.gather_reduce(data, rows, ids, count, **options), expected)


def test_equal_fills_of_different_kinds_are_kept_apart(fw):
    ids = fw.array([0])
    for dtype, fill in [("float32", 0), ("int32", 0), ("float32", -0.0), ("float32", 0.0)]:
        filled = fw.numpy(fw.ops.segment_max(fw.array([1], dtype), ids, 2, fill_value=fill))
        assert filled.tolist() == [1, 0] and np.signbit(filled[1]) == np.signbit(fill)


def test_a_size_read_from_wild_ids_is_refused(fw):
    with fw.x64():
        x = fw.array([1.0, 2.0])
        for wild in (2**62, 2**63 - 1):
            with pytest.raises(ValueError, match=f"the data asks for num_segments = {wild + 1}"):
                fw.ops.segment_sum(x, fw.array([0, wild], "int64"))
        with pytest.raises(ValueError, match="segment_broadcast: the data asks for capacity"):
            fw.ops.segment_broadcast(x[:1], offsets=fw.array([0, 2**62], "int64"))


def test_the_largest_int32_id_does_not_wrap():
    assert id_count(TORCH_BACKEND, "op", "num_segments", None, TORCH.array([2**31 - 1])) == 2**31
    assert id_count(JAX_BACKEND, "op", "num_segments", None, JAX.array([2**31 - 1])) == 2**31


def test_a_short_product_is_taken_in_row_order(fw, op):
    fw.assert_equal(op("prod", [0, 500])(fw.array([2.0, 0.5] * 250)), [1])


@pytest.mark.parametrize("name", ["logsumexp", "softmax", "log_softmax"])
def test_an_infinite_cotangent_does_not_reach_a_masked_segment(fw, op, name):
    function, x = op(name, [0, 2]), fw.array([-INF, -INF])
    fw.assert_equal(fw.grad(function, x, fw.lib.full_like(function(x), INF)), [0, 0])


def test_the_gradient_of_a_mean_of_halves_rounds_once(fw):
    def mean(table):
        return fw.ops.gather_reduce(
            table, fw.array([0] * 4000), offsets=fw.array([0, 4000]), reduce="mean"
        )

    cotangent = fw.array([1e-4], "float16")
    fw.assert_equal(fw.grad(mean, fw.array([1], "float16"), cotangent), fw.numpy(cotangent))


def test_broadcast_pads_ids_to_a_capacity_in_one_graph():
    counter = CompileCounter()
    broadcast = torch.compile(
        TORCH.ops.segment_broadcast, backend=counter, fullgraph=True, dynamic=True
    )
    for count in (6, 7, 8, 9):
        rows = broadcast(torch.tensor([4, 5]), torch.ones(count, dtype=torch.int64), capacity=9)
        assert rows.tolist() == [5] * count + [0] * (9 - count)
    assert counter.frame_count == 1
