"""jagged_matmul and jagged_outer: faults seen elsewhere, and the edges of blocks and tiles."""

import jax
import numpy as np
import pytest
import torch
from support.cost_checks import allocations
from support.frontends import JAX, TORCH
from support.matrix_checks import (
    MIXED,
    assert_exact_products,
    assert_mixed_products,
    assert_shared_weights_equal_a_loop,
    assert_views_of_weights_give_the_same_bits,
)

from parity._tree import dtype_of

COLUMN = [[1.0], [2.0], [3.0], [4.0], [5.0]]
# Segment lengths, depth and width, for tiles and few rows, pieces, thin matrices and numbers.
SIZES = [([9, 0, 1, 4, 7], 270, 300), ([9000, 2], 40, 40), ([3, 0, 20], 3, 2), ([3, 0, 20], 1, 1)]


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


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("sizes", [*SIZES, ([5, 40], 530, 277)], ids=str)
def test_views_of_weights_give_the_same_bits(dtype, sizes):
    assert_views_of_weights_give_the_same_bits(dtype, *sizes)


@pytest.mark.parametrize(("dtype", "stored"), MIXED, ids=str)
@pytest.mark.parametrize("sizes", SIZES, ids=str)
def test_weights_are_read_as_if_cast(dtype, stored, sizes):
    assert_mixed_products(dtype, stored, *sizes)


@pytest.mark.parametrize(
    ("stored", "autocast"), [(torch.float32, False), (torch.bfloat16, False), (torch.float32, True)]
)
@pytest.mark.parametrize("layout", ["packed", "mT", "transposed", "slice", "slice of mT"])
def test_only_their_gradient_is_as_large_as_the_weights(stored, autocast, layout):
    x, offsets = torch.ones(2, 32, requires_grad=True), torch.arange(17).clamp(max=2)
    w = torch.ones(16, 32, 48 if "slice" in layout else 32, dtype=stored)[:, :, :32]
    w.requires_grad_()
    bias = torch.ones(16, 32, dtype=stored)

    def forward():
        with torch.autocast("cpu", enabled=autocast):
            weights, transposed = w.mT if "mT" in layout else w, layout == "transposed"
            return TORCH.ops.jagged_matmul(x, offsets, weights, bias=bias, transposed=transposed)

    assert max(allocations(forward)) <= x.nbytes
    sizes = allocations(lambda: forward().sum().backward())
    assert [size for size in sizes if size > x.nbytes] == [w.nbytes]


def test_a_compiled_call_does_not_copy_weights_given_as_mt():
    x, offsets = torch.randn(2, 32), torch.arange(17).clamp(max=2)
    w = torch.randn(16, 24, 32, requires_grad=True)

    def experts(w):
        return TORCH.ops.jagged_matmul(x, offsets, w.mT)

    compiled = torch.compile(experts, fullgraph=True, dynamic=True, backend="aot_eager")
    torch.testing.assert_close(TORCH.grad(compiled, w), TORCH.grad(experts, w))
    sizes = allocations(lambda: compiled(w).sum().backward())
    assert [size for size in sizes if size > x.nbytes] == [w.nbytes]


def test_a_batch_with_shared_weights_equals_a_loop():
    assert_shared_weights_equal_a_loop()


def test_a_batch_with_shared_weights_names_its_bad_element(fw):
    offsets = np.tile(np.array([0, 1, 2], np.int32), (9, 1))
    offsets[[5, 7], 2] = 0
    x, w = fw.lib.ones((2, 3)), fw.lib.ones((2, 3, 3))
    mapped = fw.vmap(lambda element_offsets: fw.ops.jagged_matmul(x, element_offsets, w))
    fw.assert_bad_data(r"offsets\[2\] = 0 .*batch element 5", lambda: mapped(fw.array(offsets)))


def _few_rows_of_many_experts(fw, *batch):
    """Rows, offsets with slack, weights, and the gradient of the sum of squares."""
    rng = np.random.default_rng(0)
    x, w = (rng.normal(size=s).astype(np.float32) for s in ((*batch, 4, 16), (256, 24, 16)))
    experts = np.sort(rng.choice([0, 7, 8, 100, 255], (*batch, 3)))
    offsets = 1 + (experts[..., None] < np.arange(257)).sum(-2, np.int32)
    rows, gradient = x[..., 1:, :], np.zeros_like(w)
    np.add.at(gradient, experts, 2 * (w[experts] @ rows[..., None]) * rows[..., None, :])
    return fw.array(x), fw.array(offsets), fw.array(w), gradient


def test_weights_that_vmap_shares_get_one_gradient(fw):
    x, offsets, w, expected = _few_rows_of_many_experts(fw, 40)

    def loss(w):
        mapped = fw.vmap(
            lambda x, element_offsets: fw.ops.jagged_matmul(x, element_offsets, w, transposed=True)
        )
        return (mapped(x, offsets) ** 2).sum()

    if fw is JAX:
        compiled = jax.jit(jax.grad(loss)).lower(w).compile()
        assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 4
    else:
        assert max(allocations(lambda: fw.grad(loss, w))) == w.nbytes
    fw.assert_close(fw.grad(loss, w), expected, 1e-4, 1e-4)


@pytest.mark.parametrize("batch", [(6,), (6, 3)], ids=["scan", "scan of vmap"])
def test_a_scan_adds_to_one_gradient(batch):
    x, offsets, w, expected = _few_rows_of_many_experts(JAX, *batch)

    def loss(w):
        def step(element):
            return JAX.ops.jagged_matmul(*element, w, transposed=True)

        return (jax.lax.map(jax.vmap(step) if batch[1:] else step, (x, offsets)) ** 2).sum()

    compiled = jax.jit(jax.grad(loss)).lower(w).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < w.nbytes / 4
    JAX.assert_close(compiled(w), expected, 1e-4, 1e-4)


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
