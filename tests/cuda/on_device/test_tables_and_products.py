"""Tables of other dtypes and strides, complex sums and numbers out of range, on the device."""

import pytest
import torch
from support.attention_checks import assert_wide_heads_are_accurate
from support.cuda_device import DEVICE
from support.filter_checks import assert_equals_the_plain_program
from support.frontends import TORCH
from support.product_checks import CASES, assert_product
from support.range_checks import assert_any_magnitude_is_right
from support.table_checks import (
    CALLS,
    MIXES,
    assert_a_mix_equals_a_cast,
    assert_any_strides_give_the_same_bits,
    assert_complex_numbers_are_read_by_column,
)
from support.tie_checks import assert_ties_with_zero_as_torch


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("dtypes", MIXES, ids=str)
def test_a_mix_equals_a_cast(name, dtypes):
    for heads, width in [(1, 3), (2, 8)]:
        assert_a_mix_equals_a_cast(name, dtypes, heads, width, DEVICE)


@pytest.mark.parametrize("name", CALLS)
def test_any_strides_give_the_same_bits(name):
    assert_any_strides_give_the_same_bits(name, 8, DEVICE)


@pytest.mark.parametrize(
    ("form", "width", "depth"), [("filter", 70, 35), ("filter", 67, 3), ("scaled filter", 6, 5)]
)
def test_filters_over_several_tiles(form, width, depth):
    assert_equals_the_plain_program(form, width, DEVICE, count=300, orders=1, depth=depth)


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


@pytest.mark.parametrize(
    ("width", "dtype", "by_ids"), [(1, "float64", False), (2, "float32", True)]
)
def test_means_and_spreads(width, dtype, by_ids):
    assert_any_magnitude_is_right(TORCH, "mixed", width, dtype, by_ids, lambda x: x.to(DEVICE))


@pytest.mark.slow
def test_wide_heads():
    assert_wide_heads_are_accurate(TORCH, 1, 4_099, lambda x: x.to(DEVICE))


def test_prepared_ids_raise_from_their_record_and_padding_does_not():
    ids, x = torch.tensor([0, -1], device=DEVICE), torch.ones(1, device=DEVICE)
    edges = TORCH.ops.prepare_edges(ids, ids * 0, 1, 1)
    assert TORCH.ops.index_select(x, 0, edges.targets).tolist() == [1, 0]
    TORCH.ops.check_errors()
    with pytest.raises(ValueError, match=r"index_select: index\[1\] = -1 is outside"):
        TORCH.ops.index_select(x, 0, TORCH.ops.prepare_segments(ids, 1))
        TORCH.ops.check_errors()


def test_ties_with_zero():
    assert_ties_with_zero_as_torch(TORCH, "min", 60, 9, 3, lambda x: x.to(DEVICE))


def test_kept_weights_follow_a_change_that_torch_does_not_count():
    ids, weights = torch.tensor([1, 0], device=DEVICE), torch.tensor([1.0, 2.0], device=DEVICE)
    edges = TORCH.ops.prepare_edges(ids, ids, 2, 2, weights=weights)
    weights.data.mul_(2)
    assert TORCH.ops.gather_reduce(torch.ones(2, device=DEVICE), edges).tolist() == [4, 2]
