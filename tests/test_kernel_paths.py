"""CPU kernels choose a route by width, size and number of segments. Each is taken, and is right."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from support.examples_of_ops import EXAMPLES
from support.frontends import TORCH
from support.routes import routes_taken
from torch.nn.utils.rnn import pad_sequence

import ops_torch as ops
from parity import _frameworks
from parity._runner import Tally, check_case
from xla_ffi import _loader

NAMES = ("segment_sum", "segment_mean", "segment_min", "segment_softmax", "segment_log_softmax")
NAMES += ("gather_reduce", "gather_dot", "jagged_matmul")
WIDTHS = (1, 2, 3, 4, 5, 7, 8, 12, 16, 17)
DTYPES = ("float32", "bfloat16", "float64", "float16")


@pytest.mark.parametrize("isa", _loader.available_isas())
@pytest.mark.parametrize("name", NAMES)
def test_every_narrow_width(name, isa):
    tally, framework = Tally(), _frameworks.load("torch")
    examples = [example for example in EXAMPLES if example.op.name == name]
    with _loader.using_isa(isa):
        for turn, example in enumerate(examples):
            for i, width in enumerate(WIDTHS):
                shape = {"trailing": (width,), "lengths": "giant", "giant": 600}
                if case := example.case(dtype=DTYPES[(turn + i) % 4], **shape):
                    check_case(case, [framework], tally, every_mode=False)
    assert tally.failures == []
    assert tally.cases >= len(WIDTHS)


class _Segments:
    """Rows in segments of the given lengths. They are small integers, so that sums are exact."""

    def __init__(self, lengths, *width, shuffled=False):
        generator, lengths = torch.Generator().manual_seed(0), torch.tensor(lengths)
        self.count, self.offsets = len(lengths), F.pad(lengths.cumsum(0), (1, 0))
        self.ids = torch.repeat_interleave(lengths)
        if shuffled:
            self.ids = self.ids[torch.randperm(len(self.ids), generator=generator)]
        self.x = torch.randint(-3, 4, (len(self.ids), *width), generator=generator).float()
        self.by = (self.ids, self.count) if shuffled else ()
        self.where = {} if shuffled else {"offsets": self.offsets}

    def parts(self):
        return [self.x[self.ids == segment] for segment in range(self.count)]


# Each of these returns a result of ours, and torch's own for the same arguments.


def _reduced(name, *args, **options):
    s = _Segments(*args, **options)
    expected = torch.stack([getattr(part, name)(0) for part in s.parts()])
    return getattr(ops, f"segment_{name}")(s.x, *s.by, **s.where), expected


def _summed_by_sorted_ids():
    s = _Segments([9, 0, 30] * 9, 20)
    return ops.segment_sum(s.x, s.ids, s.count), torch.stack([x.sum(0) for x in s.parts()])


def _summed_in_a_vmap(segments, ids_axis, elements=16):
    s = _Segments([2, 1, 5], elements, 2, shuffled=True)
    ids = s.ids if ids_axis is None else s.ids.repeat(elements, 1)
    total = torch.vmap(lambda x, ids: ops.segment_sum(x, ids, segments), (1, ids_axis), 1)
    return total(s.x, ids), torch.zeros(segments, elements, 2).index_add_(0, s.ids, s.x)


def _selected_along_dim_1():
    x, index = _Segments([5], 7, 3).x, torch.tensor([6, 0, 6])
    return ops.index_select(x, 1, index), x[:, index]


def _sorted():
    s = _Segments(TINY)
    order = (s.ids * 10 + s.x).argsort(stable=True)
    return ops.segment_argsort(s.x, offsets=s.offsets), order


def _largest():
    s = _Segments([5000])
    rows = s.x.argsort(descending=True, stable=True)[None, :8]
    return ops.segment_topk(s.x, offsets=s.offsets, k=8)[1], rows


def _padded():
    s = _Segments(TINY)
    return ops.jagged_to_padded(s.x, s.offsets, 3), pad_sequence(s.parts(), batch_first=True)


def _gradient_of_a_slice():
    s = _Segments([4, 1, 3], 5)
    x = s.x.requires_grad_()
    kept, _ = ops.jagged_slice(x, s.offsets, 1, 2)
    expected = torch.cat([part[1:3] for part in s.parts()])
    return [torch.autograd.grad(y.square().sum(), x)[0] for y in (kept, expected)]


def _multiplied(depth, width):
    s = _Segments([3, 0, 1], depth)
    weights = _Segments([3], depth, width).x
    expected = torch.cat([x @ w for x, w in zip(s.parts(), weights)])
    return ops.jagged_matmul(s.x, s.offsets, weights), expected


def _multiplied_by_output():
    s = _Segments([5, 0, 17, 64], 530)
    weights, bias = _Segments([4], 277, 530).x, _Segments([4], 277).x
    expected = torch.cat([x @ w.T + b for x, w, b in zip(s.parts(), weights, bias)])
    return ops.jagged_matmul(s.x, s.offsets, weights, bias=bias, transposed=True), expected


def _rectified(heads, width):
    """A GATv2 score and a sum by it, with every gradient. One target has several pieces."""
    s, count = _Segments([3, 0, 600, 9], heads, width, shuffled=True), 4
    a, b = (_Segments([count + i], heads, width).x[i:].requires_grad_() for i in (0, 1))
    vector, sources = s.x[0].clone().requires_grad_(), torch.arange(len(s.ids)) % count
    edges, rows = ops.prepare_edges(sources, s.ids, count, count), s.x.requires_grad_()
    options = {"edge_rows": rows, "negative_slope": 0.5}
    scores = ops.gather_relu_dot(a, edges, b, vector, **options)
    found = ops.gather_relu_sum(a, edges, weights=scores, **options)
    scores = (F.leaky_relu(a[sources] + b[s.ids] + rows, 0.5) * vector).sum(-1, keepdim=True)
    expected = torch.zeros_like(a).index_add(
        0, s.ids, F.leaky_relu(a[sources] + rows, 0.5) * scores
    )
    return [
        torch.cat([x.flatten() for x in (y, *torch.autograd.grad(y.sum(), (a, b, vector, rows)))])
        for y in (found, expected)
    ]


TINY = [1, 0, 2, 3, 1] * 20
ROUTES = {
    "direct": lambda: _reduced("sum", TINY, 3, shuffled=True),
    "sum in place": lambda: _reduced("sum", [5] * 9, 20, shuffled=True),
    "accumulator table": lambda: _reduced("sum", [50] * 9, 20, shuffled=True),
    "lane for each segment": lambda: _reduced("sum", TINY),
    "tiny segments": lambda: _reduced("sum", TINY, 3),
    "packed rows": lambda: _reduced("sum", [70, 9, 600], 2),
    "unscaled product": lambda: _reduced("prod", [5, 0, 9], 20),
    "marked boundaries": _summed_by_sorted_ids,
    "batch as columns": lambda: _summed_in_a_vmap(3, None),
    "joined batch": lambda: _summed_in_a_vmap(3, 0),
    "used segments": lambda: _summed_in_a_vmap(5000, None, elements=2),
    "batch of gathers": _selected_along_dim_1,
    "sort by windows": _sorted,
    "top-k by selection": _largest,
    "slot in a word": _padded,
    "ranges in order": _gradient_of_a_slice,
    "scaled segments": lambda: _multiplied(1, 1),
    "thin matrices": lambda: _multiplied(3, 2),
    "few rows": lambda: _multiplied(300, 300),
    "gated rows in registers": lambda: _rectified(3, 32),
    "swapped": _multiplied_by_output,
}


@pytest.mark.parametrize("isa", _loader.available_isas())
@pytest.mark.parametrize("route", ROUTES)
def test_a_route_is_taken_and_gives_torchs_result(route, isa):
    with _loader.using_isa(isa), routes_taken() as routes:
        found, expected = ROUTES[route]()
    assert route in routes
    assert torch.equal(found, expected)


@pytest.mark.parametrize("segments", [32_768, 32_769, 65_535, 65_536, 300_000])
def test_sorting_into_many_segments(segments):
    ids = np.random.default_rng(0).integers(-3, segments + 3, 100_000)
    buckets = np.where((ids < 0) | (ids >= segments), segments, ids)
    with routes_taken() as routes:
        order, offsets = map(TORCH.numpy, TORCH.ops.group_by(TORCH.array(ids), segments))
    assert ("binned sort" in routes) == (segments > 32_768)
    assert np.array_equal(order, np.argsort(buckets, kind="stable"))
    assert np.array_equal(offsets, np.searchsorted(np.sort(buckets), np.arange(segments + 1)))


@pytest.mark.parametrize("width", [1, 3, 8, 40])
def test_a_long_unsorted_sum_is_accurate(width):
    """Small terms after a large one: a plain float32 sum would drop them all."""
    rows = 400_000
    x, ids = np.full((rows, width), 2.0**-25, np.float32), np.arange(rows) % 2
    x[:2] = 1
    with routes_taken() as routes:
        sums = TORCH.numpy(TORCH.ops.segment_sum(TORCH.array(x), TORCH.array(ids), 2))
    assert routes == {"accumulator table"}
    np.testing.assert_allclose(sums, 1 + (rows // 2 - 1) * 2.0**-25, rtol=2e-5)


@pytest.mark.parametrize("isa", _loader.available_isas())
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_a_large_shuffled_result_is_that_of_sorted_rows(dtype, isa):
    """From 16 MB on, such rows are written past the cache."""
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(70_000, 128, generator=generator).to(dtype)
    ids = torch.randint(-1, 3000, (len(x),), generator=generator)
    order = (ids % 3001).argsort(stable=True)
    with _loader.using_isa(isa):
        shuffled = TORCH.ops.segment_softmax(x, ids, 3000)
        assert torch.equal(shuffled[order], TORCH.ops.segment_softmax(x[order], ids[order], 3000))
