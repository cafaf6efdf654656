"""Views and unused segments, on the device."""

import pytest
import torch
from cost_checks import (
    assert_views_give_the_same_bits,
    is_indexed,
    with_few_rows_used,
)
from cuda_device import DEVICE, cpu_kernels, training_step
from examples_of_ops import EXAMPLES, one_example_each

import ops_torch


@one_example_each()
def test_views_give_the_same_bits(example):
    for width in (3, 8):
        assert_views_give_the_same_bits(example, DEVICE, trailing=(width,))


@pytest.mark.parametrize("example", [x for x in EXAMPLES if is_indexed(x)][::3], ids=str)
def test_few_rows_used(example):
    case = with_few_rows_used(example, rows=4100)
    with cpu_kernels():
        expected = training_step(case, device="cpu")()
    found = [y.cpu() for y in training_step(case)()]
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4, equal_nan=True)


def test_calls_take_the_short_way():
    x, ids = torch.ones(4, 2, device=DEVICE, requires_grad=True), torch.tensor([0, 2, 2, 1])
    for _ in range(3):
        sums = ops_torch.segment_sum(x, ids.to(DEVICE), 3)
        assert sums[:, 0].tolist() == [1, 1, 2]
        assert torch.autograd.grad(sums, x, sums)[0][:, 0].tolist() == [1, 2, 2, 1]
    assert "JaggedShortcut" in sums.grad_fn.name()
