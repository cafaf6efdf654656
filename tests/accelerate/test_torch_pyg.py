"""PyG's conv layers give their stock values and gradients after `ops_torch.accelerate`."""

import copy
import pickle
from pathlib import Path

import pytest
import torch
from support.torch_programs import spy
from torch_geometric import nn
from torch_geometric.nn import GCNConv, SAGEConv, Sequential, SSGConv, aggr, global_max_pool

from benchmarks import pyg_layers
from ops_torch import accelerate, explain
from ops_torch._accelerate import ids

QUICK = ("ChebConv", "EdgeConv", "HANConv")


@pytest.fixture(autouse=True)
def float64():
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(torch.float32)


@pytest.mark.parametrize(
    "name", [pytest.param(x, marks=[pytest.mark.slow] * (x not in QUICK)) for x in pyg_layers.NAMES]
)
@pytest.mark.usefixtures("any_size")
def test_a_layer(name):
    stock, (x, arguments) = pyg_layers.layer(name, 8), pyg_layers.inputs(name, 30, 4, 8)
    # SuperGAT samples edges with Python's generator as it trains.
    ours = accelerate(copy.deepcopy(stock.train(name != "SuperGATConv")))
    torch.testing.assert_close(*(pyg_layers.step(model, x, arguments) for model in (ours, stock)))
    report = explain(ours, *arguments)
    assert any(entry.is_rewritten for entry in report) == (name != "WLConv")  # It has no floats.
    assert not any("failed" in entry.outcome for entry in report)


@pytest.mark.usefixtures("any_size")
def test_fused_and_rewritten_layers_in_one_model_that_is_pickled():
    layers = GCNConv(8, 8), SSGConv(8, 8, 0.1)
    stock = Sequential("x, edges", [(layer, "x, edges -> x") for layer in layers])
    x, arguments = pyg_layers.inputs("GCNConv", 30, 4, 8)
    for model in (stock, *layers):
        ours = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(model))))
        torch.testing.assert_close(*(pyg_layers.step(y, x, arguments) for y in (ours, model)))
    ours = accelerate(copy.deepcopy(stock))
    outcomes = {entry.outcome for entry in explain(ours, *arguments) if entry.is_rewritten}
    assert {"its fused form", "gather_reduce"} <= outcomes


@pytest.mark.parametrize("pool", [global_max_pool, aggr.MinAggregation()], ids=["max", "min"])
def test_an_extreme_of_zero_has_the_gradient_of_stock_layers(pool):
    layer = SAGEConv(8, 8, aggr="max")
    steps = [(layer, "x, edges -> y"), (pool, "x, batch -> z"), (torch.add, "y, z -> z")]
    stock = Sequential("x, edges, batch", steps)
    x, (_, edges) = pyg_layers.inputs("SAGEConv", 30, 4, 8)
    x = x.detach().relu().requires_grad_()
    arguments = x, edges, torch.arange(30)
    ours = pickle.loads(pickle.dumps(accelerate(copy.deepcopy(stock))))
    # The second call is small enough to skip dynamo.
    for _ in range(2):
        torch.testing.assert_close(*(pyg_layers.step(y, x, arguments) for y in (ours, stock)))


def test_pooling_that_0_3_0_pickled():
    stored = Path(__file__).parents[1] / "fixtures/0.3.0/accelerated-pyg.pickle"
    pools, x = pickle.loads(stored.read_bytes()), torch.zeros(1, 1, requires_grad=True)
    for pool in (pools.function, pools.module):
        assert torch.autograd.grad(pool(x, torch.tensor([0])), x)[0].item() == 0.5


EXTREMES = {
    "weighted": lambda: (nn.GraphConv(8, 8, aggr="max"), torch.randn(120).relu()),
    "normalised": lambda: (GCNConv(8, 8, aggr="min", bias=False),),
    "several": lambda: (SAGEConv(8, 8, aggr=["min", "mean", "max"]),),
    "attention": lambda: (nn.GATConv(8, 4, heads=2, aggr="max", add_self_loops=False),),
    "relations": lambda: (nn.RGCNConv(8, 8, 3, aggr="max"), torch.randint(3, (120,))),
}


@pytest.mark.parametrize("name", EXTREMES)
@pytest.mark.parametrize("has_zeros", [False, True])
def test_a_fused_extreme_has_the_gradient_of_stock_layers(name, has_zeros):
    torch.manual_seed(0)
    stock, *more = EXTREMES[name]()
    x, (_, edges) = pyg_layers.inputs("SAGEConv", 30, 4, 8)
    x = (x.detach() * (torch.rand(30, 1) > 0.6 * has_zeros)).requires_grad_()
    ours, arguments = accelerate(copy.deepcopy(stock)), (x, edges, *more)
    torch.testing.assert_close(*(pyg_layers.step(y, x, arguments) for y in (ours, stock)))
    assert [entry.outcome for entry in explain(ours, *arguments)] == ["its fused form"]


@pytest.mark.slow
@pytest.mark.parametrize("backend", ["inductor", "jagged_ops"])
def test_a_compiled_fused_layer_prepares_a_fixed_graph_once(backend):
    stock, (x, arguments) = GCNConv(8, 8), pyg_layers.inputs("GCNConv", 30, 4, 8)
    ours = torch.compile(accelerate(copy.deepcopy(stock)), backend=backend)
    pyg_layers.step(ours, x, arguments)
    with spy(ids, "_prepare") as prepare, spy(ids, "_found") as remembered:
        torch.testing.assert_close(*(pyg_layers.step(y, x, arguments) for y in (ours, stock)))
    assert (remembered.call_count, prepare.call_count) == (1, 0)
