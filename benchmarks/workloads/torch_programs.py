"""Training steps of unchanged torch models, after `accelerate`, against eager and compiled."""

from __future__ import annotations

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import ops_torch
from benchmarks.data import Data
from benchmarks.workload import OURS, Race, workload

RADIAL_FUNCTIONS = 20


def _race(
    model: nn.Module,
    *inputs: Any,
    loss: Callable[..., Tensor] | None = None,
    compiles: bool = True,
    accelerate: Callable[[Any], Any] = ops_torch.accelerate,
) -> Race:
    def step(contender: Any) -> Any:
        value = loss(contender, *inputs) if loss else contender(*inputs).square().mean()
        parameters = list(contender.parameters())
        return value, torch.autograd.grad(value, parameters, allow_unused=True)[0]

    models = {OURS: accelerate(copy.deepcopy(model)), "as written": model}
    if compiles:
        models["compiled"] = torch.compile(copy.deepcopy(model), dynamic=False)
    steps = {label: partial(step, contender) for label, contender in models.items()}
    return Race((), torch=steps, peers_compile=False, memory=True)


def _program(name: str, target: float) -> Callable[[Callable[[Data], Race]], Any]:
    def register(make: Callable[[Data], Race]) -> Any:
        def seeded(data: Data) -> Race:
            torch.manual_seed(0)
            return make(data)

        label = f"accelerate: {name}, train"
        return workload(label, torch=target, sweeps=False, kind="program")(seeded)

    return register


def _graph(data: Data, nodes: int, degree: int, width: int) -> tuple[Tensor, Tensor]:
    nodes = data.scaled(nodes)
    edges = data.rng(1).integers(0, nodes, (2, nodes * degree))
    return torch.tensor(data.normal(nodes, width), requires_grad=True), torch.tensor(edges)


def _mlp(given: int, hidden: int, width: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(given, hidden), nn.SiLU(), nn.Linear(hidden, width))


@_program("a MessagePassing subclass", 3)
def subclass(data: Data) -> Race:
    from torch_geometric.nn import MessagePassing
    from torch_geometric.utils import add_self_loops, degree

    class Layer(MessagePassing):  # type: ignore[misc]
        def __init__(self) -> None:
            super().__init__(aggr="add")
            self.linear = nn.Linear(64, 64)

        def forward(self, x: Tensor, edges: Tensor) -> Tensor:
            edges, _ = add_self_loops(edges, num_nodes=len(x))
            scales = degree(edges[1], len(x), x.dtype).rsqrt()
            weights = scales[edges[0]] * scales[edges[1]]
            return self.propagate(edges, x=self.linear(x), weights=weights)

        def message(self, x_j: Tensor, weights: Tensor) -> Tensor:
            return weights.view(-1, 1) * x_j

    return _race(Layer(), *_graph(data, 30_000, 10, 64))


def _pyg_layer(name: str, data: Data, **options: Any) -> Race:
    from torch_geometric import nn as pyg

    race: Callable[..., Race] = partial(_race, **options)
    x, edges = _graph(data, 30_000, 10, 64)
    if name == "GCN2Conv":
        return race(pyg.GCN2Conv(64, 0.1), x, x, edges)
    if name == "CGConv":
        features = torch.tensor(data.normal(edges.shape[1], 16, stream=3))
        return race(pyg.CGConv(64, 16), x, edges, features)
    if name == "HGTConv":
        kinds = [("a", "to", "b"), ("b", "to", "a")]
        nodes, halves = dict(zip("ab", x.detach().chunk(2))), (edges // 2).chunk(2, 1)

        def loss(model: Any, *inputs: Any) -> Tensor:
            return torch.cat(list(model(*inputs).values())).square().mean()

        layer = pyg.HGTConv(64, 64, (["a", "b"], kinds), heads=4)
        return race(layer, nodes, dict(zip(kinds, halves)), loss=loss)
    if name == "EdgeConv":
        return race(pyg.EdgeConv(_mlp(128, 64, 64)), x, edges)
    return race(getattr(pyg, name)(64, 64, *[3] * (name == "ChebConv")), x, edges)


_AIMS = {"GCN2Conv": 2.3, "ChebConv": 2.3, "CGConv": 2.5}
for _name, _aim in (
    _AIMS | dict.fromkeys(("ResGatedGraphConv", "HGTConv", "EdgeConv"), 1.5)
).items():
    _program(f"PyG's {_name}", _aim)(partial(_pyg_layer, _name))
_BACK_END = partial(torch.compile, backend="jagged_ops")
for _name in ("GCN2Conv", "CGConv"):
    _program(f"PyG's {_name} by the back end", _AIMS[_name])(
        partial(_pyg_layer, _name, accelerate=_BACK_END)
    )


class _SparseConvolution(nn.Linear):
    def forward(self, x: Tensor, matrix: Tensor) -> Tensor:  # type: ignore[override]
        return torch.sparse.mm(matrix, super().forward(x))


@_program("a product with a CSR matrix", 1)
def sparse_product(data: Data) -> Race:
    x, edges = _graph(data, 30_000, 10, 64)
    values, shape = torch.full(edges.shape[1:], 0.1), (len(x), len(x))
    matrix = torch.sparse_coo_tensor(edges, values, shape, check_invariants=True).to_sparse_csr()
    # Dynamo captures no sparse tensor.
    return _race(_SparseConvolution(64, 64), x, matrix, compiles=False)


class _MeshBlock(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.on_edges = _mlp(3 * width, width, width).append(nn.LayerNorm(width))
        self.on_nodes = _mlp(2 * width, width, width).append(nn.LayerNorm(width))

    def forward(self, x: Tensor, edges: Tensor, e: Tensor) -> Tensor:
        senders, receivers = edges
        messages = self.on_edges(torch.cat([e, x[senders], x[receivers]], -1))
        received = torch.zeros_like(x).index_add_(0, receivers, messages)
        return x + self.on_nodes(torch.cat([x, received], -1))


@_program("a MeshGraphNet block", 2)
def mesh(data: Data) -> Race:
    x, edges = _graph(data, 5_000, 8, 128)
    e = torch.tensor(data.normal(edges.shape[1], 128, stream=3), requires_grad=True)
    return _race(_MeshBlock(128), x, edges, e)


class _BondMessages(nn.Module):
    """Messages on directed bonds, as in chemprop. A bond's reverse is half of the list away."""

    def __init__(self, width: int) -> None:
        super().__init__()
        self.first, self.later = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, edges: Tensor, reverse: Tensor) -> Tensor:
        def received(h: Tensor) -> Tensor:
            index = edges[1].unsqueeze(1).repeat(1, h.shape[1])
            return torch.zeros_like(x).scatter_reduce_(0, index, h, "sum", include_self=False)

        h = start = self.first(x[edges[0]])
        for _ in range(2):
            h = torch.tanh(start + self.later(received(h)[edges[0]] - h[reverse]))
        return received(h)


@_program("messages on bonds, as in chemprop", 1.5)
def bonds(data: Data) -> Race:
    x, edges = _graph(data, 1_700, 1, 300)
    reverse = torch.arange(2 * len(x)).roll(len(x))
    return _race(_BondMessages(300), x, torch.cat([edges, edges.flip(0)], 1), reverse)


class _Filter(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.radial = nn.Linear(RADIAL_FUNCTIONS, width)
        self.before, self.after = nn.Linear(width, width), nn.Linear(width, width)

    def forward(self, x: Tensor, v: Tensor, edges: Tensor, *geometry: Tensor) -> Any:
        basis, cutoff, _ = geometry
        messages = self.before(x)[edges[0]] * (self.radial(basis) * cutoff)
        received = torch.zeros_like(x).index_add(0, edges[1], messages)
        return x + nn.functional.silu(self.after(received)), v


class _PaiNN(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.radial, self.mix = nn.Linear(RADIAL_FUNCTIONS, 3 * width), nn.Linear(width, 2 * width)
        self.message, self.update = _mlp(width, width, 3 * width), _mlp(2 * width, width, 3 * width)

    def forward(self, s: Tensor, v: Tensor, edges: Tensor, *geometry: Tensor) -> Any:
        (senders, receivers), (basis, cutoff, directions) = edges, geometry
        ds, along, dv = (self.radial(basis) * cutoff * self.message(s)[senders]).chunk(3, -1)
        dv = along[:, None] * directions[..., None] + dv[:, None] * v[senders]
        s, v = s.index_add(0, receivers, ds), v.index_add(0, receivers, dv)
        left, right = (v @ self.mix.weight.T).chunk(2, -1)
        norms = (right.square().sum(1) + 1e-6).sqrt()
        a, b, c = self.update(torch.cat([s, norms], -1)).chunk(3, -1)
        return s + a + b * (left * right).sum(1), v + c[:, None] * left


class _Energy(nn.Module):
    def __init__(self, layer: type[nn.Module]) -> None:
        super().__init__()
        self.layers = nn.ModuleList([layer(128), layer(128)])

    def forward(self, positions: Tensor, x: Tensor, edges: Tensor) -> Tensor:
        vectors = positions[edges[0]] - positions[edges[1]]
        lengths = (vectors.square().sum(-1, keepdim=True) + 1e-6).sqrt()
        basis = torch.exp(-((lengths - torch.linspace(0, 5, RADIAL_FUNCTIONS)) ** 2))
        v = x.new_zeros(len(x), 3, x.shape[1])
        for layer in self.layers:
            x, v = layer(x, v, edges, basis, 0.1 / (1 + lengths**2), vectors / lengths)
        return x.mean(-1).sum()


def _on_forces(layer: type[nn.Module], data: Data) -> Race:
    def loss(model: Any, positions: Tensor, *inputs: Tensor) -> Tensor:
        energy = model(positions, *inputs)
        (forces,) = torch.autograd.grad(energy, positions, create_graph=True)
        return (energy / len(positions)) ** 2 + forces.square().mean()

    x, edges = _graph(data, 1000, 30, 128)
    positions = torch.tensor(data.normal(len(x), 3), requires_grad=True)
    # Inductor has no double backward.
    return _race(_Energy(layer), positions, x.detach(), edges, loss=loss, compiles=False)


_program("a continuous filter in torch, on forces", 2)(partial(_on_forces, _Filter))
_program("PaiNN in torch, on forces", 2)(partial(_on_forces, _PaiNN))
