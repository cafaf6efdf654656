"""Tables of other dtypes and strides, complex sums and products out of range, on the device."""

import pytest
import torch
from cuda_device import DEVICE
from frontends import TORCH
from product_checks import CASES, assert_product
from table_checks import (
    CALLS,
    MIXES,
    assert_a_mix_equals_a_cast,
    assert_any_strides_give_the_same_bits,
    assert_complex_numbers_are_read_by_column,
)


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtypes", MIXES, ids=str)
def test_a_mix_equals_a_cast(name, dtypes):
    for heads, width in [(1, 3), (2, 8)]:
        assert_a_mix_equals_a_cast(name, dtypes, heads, width, DEVICE)


@pytest.mark.parametrize("name", CALLS)
def test_any_strides_give_the_same_bits(name):
    assert_any_strides_give_the_same_bits(name, 8, DEVICE)


def test_complex_numbers():
    assert_complex_numbers_are_read_by_column(DEVICE)
    x, ids = torch.tensor([1j, 2, 3], device=DEVICE), torch.tensor([0, 1, 0], device=DEVICE)
    assert TORCH.ops.segment_mean(x, ids, 2).tolist() == [1.5 + 0.5j, 2]
    assert TORCH.ops.segment_cumsum(x, ids, 2).tolist() == [1j, 2, 3 + 1j]


@pytest.mark.parametrize("name", CASES)
def test_products(name):
    for route, width, dtype in [
        ("offsets", 1, "float32"),
        ("tuple", 4, "float32"),
        ("ids", 2, "float64"),
    ]:
        assert_product(TORCH, name, route, width, dtype, lambda x: x.to(DEVICE))
