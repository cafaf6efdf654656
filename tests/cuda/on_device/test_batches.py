"""Batches on the device: side by side, rearranged as one call, and with shared operands."""

import numpy as np
import pytest
import torch
from cost_checks import assert_a_batch_equals_a_loop, derivatives
from cuda_device import DEVICE, cpu_kernels
from examples_of_ops import one_example_each

import ops_torch as ops

# From this many tiny elements on, a batch is rearranged.
MANY = 512


def _ints(most, *shape):
    return torch.from_numpy(np.random.default_rng(0).integers(0, most, shape))


def _offsets(rows, *shape):
    return _ints(rows + 1, *shape).sort().values


def _assert_like_the_cpu(function, *arrays, order=1):
    with cpu_kernels():
        expected = derivatives(function, list(arrays), order)
    found = derivatives(function, [x.to(DEVICE) for x in arrays], order)
    torch.testing.assert_close(found, expected, check_device=False)


@one_example_each(turn=1)
def test_a_batch_equals_a_loop(example):
    assert_a_batch_equals_a_loop(example, DEVICE, size=3)


@pytest.mark.parametrize("size", [3, MANY])
@pytest.mark.parametrize(
    ("op", "axes"),
    [
        (lambda x, ids, _: ops.segment_softmax(x, ids, 4), 0),
        (lambda x, ids, _: ops.segment_max(x, ids, 4), (0, None, None)),
        (lambda x, ids, _: ops.index_select(x, 0, ids), (0, None, None)),
        (lambda x, ids, _: ops.index_select(x, 0, ids), (None, 0, None)),
        (lambda x, _, offsets: ops.segment_mean(x, offsets=offsets), 0),
    ],
)
def test_tiny_elements(op, axes, size):
    arrays = _ints(9, size, 5, 2).double(), _ints(4, size, 5), _offsets(5, size, 3)
    own = [x[0] if axes and axes[i] is None else x for i, x in enumerate(arrays)]
    _assert_like_the_cpu(torch.vmap(op, axes), *own)


def test_many_products_with_shared_weights():
    x, weights = _ints(9, MANY, 3, 2).double(), _ints(9, 2, 2, 3).double()
    product = torch.vmap(ops.jagged_matmul, (0, 0, None))
    _assert_like_the_cpu(product, x, _offsets(3, MANY, 3), weights)


@pytest.mark.parametrize(("outer", "inner"), [(2, 3), (3, 2)])
@pytest.mark.parametrize(
    "op",
    [
        lambda x, ids: ops.group_by(ids, 4),
        lambda x, ids: [ops.segment_argsort(x, ids, 4)],
        lambda x, ids: [ops.scatter(x, ids, 0, 5000)],
    ],
)
def test_nested_batches_that_are_not_evenly_spaced(op, outer, inner):
    x, ids = _ints(99, outer, 7).double(), _ints(4, inner, outer, 7)
    by_columns = torch.vmap(torch.vmap(op, (None, 0)), (0, 1))
    _assert_like_the_cpu(by_columns, x, ids, order=0)
    all_pairs = torch.vmap(torch.vmap(op, (None, 0)), (0, None))
    _assert_like_the_cpu(all_pairs, x, ids[:, 0].contiguous(), order=0)


@pytest.mark.parametrize("count", [255, 256, 700, 70_000])
def test_a_scan_starts_again_in_each_element(count):
    lengths = _ints(5, 2, count)
    offsets = torch.vmap(ops.lengths_to_offsets)(lengths.to(DEVICE))
    assert torch.equal(offsets.cpu(), torch.nn.functional.pad(lengths.cumsum(1), (1, 0)))


def test_tables_whose_elements_are_aligned_differently():
    tables = _ints(9, 3, 41).float().to(DEVICE)[:, :40].unflatten(1, (10, 4))
    ids, offsets = _ints(10, 6).to(DEVICE), torch.tensor([0, 2, 6], device=DEVICE)
    for op in (
        lambda table: ops.index_select(table, 0, ids),
        lambda table: ops.gather_reduce(table, ids, offsets=offsets),
        lambda table: ops.embedding.lookup([table], ids, offsets),
    ):
        assert torch.equal(torch.vmap(op)(tables), torch.stack(list(map(op, tables))))


@pytest.mark.slow
def test_more_elements_than_a_grid_holds():
    lengths = _ints(5, 66_000, 1)
    offsets = torch.vmap(ops.lengths_to_offsets)(lengths.to(DEVICE))
    assert torch.equal(offsets.cpu(), torch.nn.functional.pad(lengths, (1, 0)))


@pytest.mark.slow
def test_a_shared_gradient_whose_terms_are_too_large_to_keep():
    pad = torch.vmap(lambda x, own: ops.jagged_to_padded(x, own, 2), (None, 0))
    _assert_like_the_cpu(pad, _ints(9, 4096, 1024).double(), _offsets(5, 9, 3))


@pytest.mark.parametrize("size", [20, MANY])
def test_the_first_element_with_bad_data_is_named(size):
    ids = torch.zeros(size, 4, dtype=torch.int32, device=DEVICE)
    ids[11, 3], ids[15, 0] = 7, 8
    message = r"index\[3\] = 7 is outside \[0, 3\) \(batch element 11\)"
    with pytest.raises(ValueError, match=message):
        torch.vmap(lambda own: ops.index_select(ids[:3], 0, own))(ids)
        ops.check_errors()


def test_an_earlier_element_goes_before_an_earlier_check():
    offsets = torch.tensor([[0, 1, 2], [0, 1, 2], [0, 9, 2]], device=DEVICE)
    picks = torch.tensor([[0], [5], [0]], device=DEVICE)
    x = torch.ones(2, device=DEVICE)
    with pytest.raises(ValueError, match=r"\[0\] = 5 .*batch element 1"):
        torch.vmap(lambda *own: ops.jagged_select(x, *own, capacity=2))(offsets, picks)
        ops.check_errors()
