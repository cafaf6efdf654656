"""Sizes that reach each kernel of the matrix ops: both tile sizes, pieces, runs and slices."""

import pytest
from cuda_device import DEVICE
from matrix_checks import assert_attention, assert_exact_products


@pytest.mark.parametrize(
    ("dtype", "lengths", "depth", "width"),
    [
        ("float32", [260, 1], 72, 132),
        ("bfloat16", [260, 1], 72, 136),
        ("float16", [65, 0, 3], 33, 47),
        ("float64", [65, 0, 3], 33, 46),
        ("bfloat16", [3, 1100, 2100], 17, 24),
        ("float32", [3, 6], 2100, 8),
        ("float16", [3, 6], 2100, 8),
        ("float32", [600, 0, 257, 256, 1], 3, 2),
    ],
)
def test_products(dtype, lengths, depth, width):
    assert_exact_products(dtype, lengths, depth, width, DEVICE)


@pytest.mark.parametrize(
    ("dtype", "depth", "width", "activation"),
    [
        ("float16", 64, 64, "softmax"),
        ("bfloat16", 136, 24, "softmax"),
        ("bfloat16", 3, 131, "silu"),
        ("float32", 68, 130, "softmax"),
        ("float64", 8, 66, "silu"),
    ],
)
def test_attention(dtype, depth, width, activation):
    options = {"activation": activation, "causal": True}
    assert_attention(dtype, [30, 4, 0], [70, 1, 2], depth, width, DEVICE, **options)
