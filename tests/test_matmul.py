"""jagged_matmul and jagged_outer: faults seen elsewhere, and the edges of blocks and tiles."""

import numpy as np
import pytest
import torch
from frontends import TORCH
from matrix_checks import assert_exact_products

from parity._tree import dtype_of

COLUMN = [[1.0], [2.0], [3.0], [4.0], [5.0]]


def test_slack_is_written(fw):
    out = fw.ops.jagged_matmul(fw.array(COLUMN), fw.array([0, 2]), fw.array([[[3.0]]]))
    fw.assert_equal(out[:, 0], [3, 6, 0, 0, 0])


def test_an_empty_segments_weights_are_never_used(fw):
    values, offsets = fw.array(COLUMN), fw.array([0, 2, 2, 5])
    weights = fw.array([[[1.0]], [[np.nan]], [[100.0]]])
    fw.assert_equal(fw.ops.jagged_matmul(values, offsets, weights)[:, 0], [1, 2, 300, 400, 500])
    by_weights = fw.grad(lambda w: fw.ops.jagged_matmul(values, offsets, w), weights)
    by_values = fw.grad(lambda x: fw.ops.jagged_matmul(x, offsets, weights), values)
    fw.assert_equal(by_weights[:, 0, 0], [3, 0, 12])
    fw.assert_equal(by_values[:, 0], [1, 1, 100, 100, 100])


def test_mixed_floats_promote_and_gradients_keep_their_dtypes(fw):
    values, offsets = fw.array(COLUMN, "bfloat16"), fw.array([0, 5])
    weights = fw.array([[[1 + 2**-12]]])
    out = fw.numpy(fw.ops.jagged_matmul(values, offsets, weights))
    assert out.dtype == np.float32
    assert out[0, 0] == 1 + 2**-12
    assert (
        fw.grad(lambda x: fw.ops.jagged_matmul(x, offsets, weights), values).dtype == values.dtype
    )


@pytest.mark.parametrize(
    ("dtype", "lowered"), [(torch.float32, torch.bfloat16), (torch.float64, torch.float64)]
)
def test_autocast_lowers_all_three_ops_but_not_float64(dtype, lowered):
    x, offsets = torch.ones(3, 2, dtype=dtype), torch.tensor([0, 3])
    weights = torch.ones(1, 2, 2, dtype=dtype, requires_grad=True)

    def products():
        return (
            TORCH.ops.jagged_matmul(x.bfloat16(), offsets, weights, bias=x[:1]),
            TORCH.ops.jagged_outer(x, x, offsets),
            TORCH.ops.jagged_attention(x[:, None], x[:, None], x[:, None], offsets),
        )

    with torch.autocast("cpu", torch.bfloat16):
        results = *products(), *torch.compile(products, fullgraph=True, backend="aot_eager")()
    assert {y.dtype for y in results} == {lowered}
    assert torch.autograd.grad(results[0].sum(), weights)[0].dtype == dtype


def test_half_types_round_once_with_a_bias(fw):
    values, weights = fw.array([[256.0, 1.0]], "bfloat16"), fw.array([[[1.0], [1.0]]], "bfloat16")
    bias = fw.array([[-256.0]], "bfloat16")
    fw.assert_equal(fw.ops.jagged_matmul(values, fw.array([0, 1]), weights, bias=bias), [[1]])


@pytest.mark.parametrize(
    ("dtype", "count", "total"), [("bfloat16", 10_000, 9984), ("float32", 2**25, 2**25)]
)
def test_long_sums_of_ones(fw, dtype, count, total):
    ones = fw.array(np.ones((count, 1), dtype_of(dtype)))
    fw.assert_equal(fw.ops.jagged_outer(ones, ones, fw.array([0, count])), [[[total]]])
    along_a_row = fw.ops.jagged_matmul(ones.reshape(1, -1), fw.array([0, 1]), ones[None])
    fw.assert_equal(along_a_row, [[total]])


def test_a_long_sum_does_not_drift():
    count = 3_000_001
    tenths, ones = torch.full((count, 1), 0.1), torch.ones(count, 1)
    total = TORCH.ops.jagged_outer(tenths, ones, torch.tensor([0, count])).item()
    assert total == pytest.approx(count * tenths[0].item(), rel=1e-5)


@pytest.mark.parametrize("dtype", ["float32", "float64", "bfloat16"])
@pytest.mark.parametrize(
    ("lengths", "depth", "width"),
    [
        ([1, 2, 3, 4, 5, 6, 7, 0, 13], 33, 47),
        ([110, 0, 1, 3], 270, 300),
        ([2, 300], 530, 9),
        ([9000, 1, 4200], 20, 130),
    ],
)
def test_sizes_that_cross_tiles_and_blocks(dtype, lengths, depth, width):
    assert_exact_products(dtype, lengths, depth, width)


def test_a_rows_bits_do_not_depend_on_the_other_rows():
    generator = torch.Generator().manual_seed(0)
    x, w = (torch.randn(shape, generator=generator) for shape in ((200, 600), (1, 600, 300)))
    whole = TORCH.ops.jagged_matmul(x, torch.tensor([0, 200]), w)
    for rows in (1, 5, 20):
        assert torch.equal(
            TORCH.ops.jagged_matmul(x[:rows], torch.tensor([0, rows]), w), whole[:rows]
        )


@pytest.mark.parametrize(
    ("weights", "bias", "message"),
    [
        ((2, 3, 4), None, "weights to have 1 entries, one for each segment, but got 2"),
        ((1, 2, 4), None, r"weights to have 3 entries on axis 1, .* got shape \(1, 2, 4\)"),
        ((3, 4), None, "weights to be 3-D"),
        ((1, 3, 4), (1, 5), "bias to have 4 entries on axis 1"),
        ((1, 3, 4), (4,), "bias to be 2-D"),
    ],
)
def test_bad_shapes(fw, weights, bias, message):
    bias = None if bias is None else fw.lib.ones(bias)
    with pytest.raises(ValueError, match=f"jagged_matmul: expected {message}"):
        fw.ops.jagged_matmul(fw.lib.ones((5, 3)), fw.array([0, 5]), fw.lib.ones(weights), bias=bias)
