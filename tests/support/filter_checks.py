"""Compares the edge ops that have a row for each edge with plain torch, on any device."""

import torch

import ops_torch
from ops_core._prepared import checked_ends
from ops_core._primitives.edges import EdgeEnds
from ops_core._primitives.filters import contract_filter
from ops_torch._backend import TORCH

SOURCES, TARGETS, HEADS, DEPTH = 7, 2, 3, 4


def _summed(g, rows):
    return rows.new_zeros(TARGETS, *rows.shape[1:]).index_add(0, g.targets, rows)


def _reduce(g, x, weights, projection=None):
    return ops_torch.gather_reduce(x, g.edges, weights=weights, projection=projection)


def _plain_reduce(g, x, weights, projection=None):
    weights = weights[g.live]
    if projection is not None:
        weights = torch.tensordot(weights, projection, 1)
    rows = x[g.sources]
    return _summed(g, rows * weights.reshape(*weights.shape, *[1] * (rows.ndim - weights.ndim)))


def _scaled(g, x, basis, projection, weights):
    """PaiNN's term along each edge's direction, which only the kernel's own entry offers."""
    ends = EdgeEnds(*checked_ends(TORCH, "test", g.edges))
    factors = {"a": x.flatten(1), "rows": basis, "projection": projection, "weights": weights}
    options = {"dtype": "float64", "heads": HEADS, "shares_filter": True}
    return contract_filter(TORCH, "b", ends, factors, TARGETS, **options).view(-1, *x.shape[1:])


def _plain_scaled(g, x, basis, projection, weights):
    filters = (basis[g.live] @ projection)[:, None] * weights[g.live, :, None]
    return _summed(g, x[g.sources] * filters)


def _padded(g, rows):
    return rows.new_zeros(len(g.live), *rows.shape[1:]).index_put((g.live,), rows)


_REDUCE = _reduce, _plain_reduce
_DOT = (
    lambda g, a, b, w: ops_torch.gather_dot(a, g.edges, b, weights=w),
    lambda g, a, b, w: _padded(g, (a[g.sources] * b[g.targets] * w[g.live]).sum(-1)),
)
_ADD = (
    lambda g, a, b, rows: ops_torch.gather_add(a, g.edges, b, edge_rows=rows),
    lambda g, a, b, rows: _padded(g, a[g.sources] + b[g.targets] + rows[g.live]),
)
# Each form's two functions, and the shapes of their arrays.
FORMS = {
    "channels": (*_REDUCE, "VHD NHD"),
    "shared channels": (*_REDUCE, "VHD N1D"),
    "heads": (*_REDUCE, "VHD NH1"),
    "one weight": (*_REDUCE, "VD N1"),
    "middle axis": (*_REDUCE, "VHKD N1K1"),
    "outer axes": (*_REDUCE, "VHKD NH1D"),
    "filter": (*_REDUCE, "VD NK KD"),
    "shared filter": (*_REDUCE, "VHD N1K KD"),
    "whole filter": (*_REDUCE, "VHD NK KHD"),
    "head filter": (*_REDUCE, "VHD NHK KD"),
    "projected heads": (*_REDUCE, "VHD NK KH"),
    "scaled filter": (_scaled, _plain_scaled, "VHD NK KD NH"),
    "dot": (*_DOT, "VHD SHD NHD"),
    "shared dot": (*_DOT, "VHD SHD N1D"),
    "add": (*_ADD, "VD SD ND"),
}


class _Graph:
    def __init__(self, count, device):
        sources, targets = torch.randint(-1, SOURCES, (count,)), torch.randint(TARGETS, (count,))
        self.live = sources >= 0
        self.sources, self.targets = sources[self.live], targets[self.live]
        self.edges = ops_torch.prepare_edges(
            sources.to(device), targets.to(device), SOURCES, TARGETS
        )


def _derivatives(function, arrays, orders):
    """The result, and then the gradients of a loss that is made of the previous order's."""
    arrays = [x.detach().requires_grad_() for x in arrays]
    latest = [function(*arrays)]
    found = list(latest)
    for _ in range(orders):
        loss = sum((x * x + x).mean() for x in latest)
        latest = torch.autograd.grad(loss, arrays, create_graph=True)
        found += latest
    return [x.detach().cpu() for x in found]


def assert_equals_the_plain_program(form, width, device, count=60, orders=3, depth=DEPTH):
    """In float64. The rows of padding edges hold NaN."""
    torch.manual_seed(0)
    ours, plain, shapes = FORMS[form]
    graph, arrays = _Graph(count, device), []
    sizes = {"V": SOURCES, "S": TARGETS, "N": count, "H": HEADS, "K": depth, "D": width, "1": 1}
    for shape in shapes.split():
        arrays.append(torch.randn([sizes[axis] for axis in shape], dtype=torch.float64))
        if shape[0] == "N":
            arrays[-1][~graph.live] = torch.nan
    found = _derivatives(lambda *x: ours(graph, *x), [x.to(device) for x in arrays], orders)
    expected = _derivatives(lambda *x: plain(graph, *x), arrays, orders)
    for one, other in zip(found, expected, strict=True):
        torch.testing.assert_close(one, other, rtol=0, atol=1e-11 * other.abs().max())
