"""`accelerate` against the installed PyG, over a grid of layers and options."""

import copy
import gc
import itertools
import pickle
import weakref
from functools import partial, wraps
from pathlib import Path
from unittest import mock

import pytest
import torch
from support.examples_of_ops import one_in
from support.torch_calls import Recorder
from support.without_kernels import REASON, cpu_without_kernels
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts
from torch_geometric import EdgeIndex, nn
from torch_geometric.explain.algorithm.utils import clear_masks, set_masks
from torch_geometric.utils import coalesce, to_torch_coo_tensor, to_torch_csr_tensor

import ops_torch
from ops_torch.compat.pyg import SegmentAggregation, _dense, accelerate, fusion_report
from ops_torch.compat.pyg._graphs import _MAX_SIZES, _MIN_REORDERED

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

NODES, COUNT, WIDTH = 12, 40, 6


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64)


def random_index(sources=NODES, targets=NODES):
    """With repeated edges, one self-loop, and a last node that nothing reaches."""
    index = torch.stack([torch.randint(n - 1, (COUNT,)) for n in (sources, targets)])
    index[1] = torch.where(index[0] == index[1], (index[1] + 1) % (targets - 1), index[1])
    index[:, 5] = 2
    return index


def train(model, *args, **kwargs):
    """The results, and the gradients of all dense float arguments and parameters."""

    def primals(x):
        is_float = x.is_floating_point() and x.layout == torch.strided
        return x.clone().requires_grad_() if is_float else x

    args, kwargs = tree_map_only(torch.Tensor, primals, (args, kwargs))
    torch.manual_seed(1)
    out = model(*args, **kwargs)
    inputs = [x for x in tree_leaves([args, kwargs]) if torch.is_tensor(x) and x.requires_grad]
    loss = sum(y.sin().sum() for y in tree_leaves(out) if y.is_floating_point())
    return out, torch.autograd.grad(loss, [*inputs, *model.parameters()], allow_unused=True)


def twins(model):
    model = model.double()
    with torch.no_grad():
        for parameter in model.parameters():  # Biases start as 0, which would hide them.
            parameter.normal_(0, 0.5)
    return accelerate(copy.deepcopy(model)), model


def assert_as_pyg(model, *args, fused=True, **kwargs):
    ours, theirs = twins(model)
    for _ in range(3):  # Later calls find the graph prepared, and skip Python.
        assert_close(train(ours, *args, **kwargs), train(theirs, *args, **kwargs))
    with torch.no_grad():  # Weights are constants now.
        assert_close(ours.eval()(*args, **kwargs), theirs.eval()(*args, **kwargs))
    assert_close(ours.state_dict(), theirs.state_dict())
    assert (set(fusion_report(ours).values()) == {"fused"}) == fused, fusion_report(ours)


def mlp():
    return torch.nn.Sequential(torch.nn.Linear(WIDTH, 4), torch.nn.Tanh())


LAYERS = {
    "GCN": partial(nn.GCNConv, WIDTH, 4),
    "SAGE": partial(nn.SAGEConv, WIDTH, 4),
    "Graph": partial(nn.GraphConv, WIDTH, 4),
    "GIN": lambda **options: nn.GINConv(mlp(), **options),
    "GINE": lambda **options: nn.GINEConv(mlp(), **options),
    "GAT": partial(nn.GATConv, WIDTH, 4, heads=2),
    "GATv2": partial(nn.GATv2Conv, WIDTH, 4, heads=2),
    "Transformer": partial(nn.TransformerConv, WIDTH, 4, heads=2),
    "APPNP": partial(nn.APPNP, 2, 0.2),
    "SG": partial(nn.SGConv, WIDTH, 4, K=2),
    "LG": nn.LGConv,
    "RGCN": partial(nn.RGCNConv, WIDTH, 4, 3),
}
# PyG generates a class's code for its first instance, without the sparse product if that has none.
for _make in LAYERS.values():
    _make()
_ATTENTION = [{"concat": False}, {"dropout": 0.4}, {"edge_dim": 3}, {"bias": False}]
_GAT = [*_ATTENTION, {"add_self_loops": False}, {"residual": True}, {"negative_slope": 0.7}]
_GAT += [{"edge_dim": 3, "fill_value": 2.0}, {"edge_dim": 3, "add_self_loops": False}]
OPTIONS = {
    "GCN": [
        {"improved": True},
        {"cached": True},
        {"add_self_loops": False},
        {"normalize": False},
        {"bias": False},
    ],
    "SAGE": [
        {"normalize": True},
        {"root_weight": False},
        {"project": True},
        {"aggr": ["sum", "max"]},
    ],
    "Graph": [{"aggr": "min"}, {"aggr": "max"}],
    "GIN": [{"train_eps": True}],
    "GINE": [{"edge_dim": 3}, {"train_eps": True}],
    "GAT": _GAT,
    "GATv2": [*_GAT, {"share_weights": True}],
    "Transformer": [
        *_ATTENTION,
        {"beta": True},
        {"root_weight": False},
        {"edge_dim": 3, "dropout": 0.4},
    ],
    "APPNP": [{"dropout": 0.4}, {"cached": True}, {"add_self_loops": False}, {"normalize": False}],
    "SG": [{"cached": True}, {"add_self_loops": False}],
    "LG": [{"normalize": False}],
    "RGCN": [
        {"num_bases": 2},
        {"num_blocks": 2},
        {"aggr": "max"},
        {"root_weight": False, "bias": False},
    ],
}
WEIGHTED = ("GCN", "Graph", "APPNP", "SG", "LG")
BIPARTITE = ("SAGE", "Graph", "GIN", "GINE", "GAT", "GATv2", "Transformer", "RGCN")
ATTENTION = ("GAT", "GATv2", "Transformer")
GRID = [
    pytest.param(name, options, id=f"{name}-{options}")
    for name in LAYERS
    for options in [{}, {"flow": "target_to_source"}, {"aggr": "mean"}, *OPTIONS[name]]
]


def edge_data(name, options=(), count=COUNT):
    """What the layer needs for each edge."""
    if name == "RGCN":
        return [torch.randint(3, (count,))]
    if "edge_dim" in options or name == "GINE":
        return [normal(count, 3 if "edge_dim" in options else WIDTH)]
    return []


@pytest.mark.parametrize(("name", "options"), GRID)
def test_layers(name, options):
    x, index = normal(NODES, WIDTH), random_index()
    assert_as_pyg(LAYERS[name](**options), x, index, *edge_data(name, options))
    # PyG keeps the first weights' history, and then cannot go back through it twice.
    if name in WEIGHTED and "cached" not in options:
        assert_as_pyg(LAYERS[name](**options), x, index, normal(COUNT).abs())


@pytest.mark.parametrize("name", BIPARTITE)
def test_two_sets_of_nodes(name):
    x, index, more = (
        (normal(NODES, WIDTH), normal(7, WIDTH)),
        random_index(NODES, 7),
        edge_data(name),
    )
    assert_as_pyg(LAYERS[name](), x, index, *more)
    if name in ("SAGE", "Graph", "GIN", "GINE", "GAT"):
        assert_as_pyg(LAYERS[name](), (x[0], None), index, *more, size=(NODES, 7))
    square = normal(NODES, WIDTH), normal(NODES, WIDTH)
    assert_as_pyg(LAYERS[name](flow="target_to_source"), square, index, *more)


@pytest.mark.parametrize("layer", [nn.GATConv, nn.GATv2Conv, nn.TransformerConv, nn.SAGEConv])
def test_two_widths(layer):
    assert_as_pyg(
        layer((WIDTH, 3), 4), (normal(NODES, WIDTH), normal(7, 3)), random_index(NODES, 7)
    )


@pytest.mark.parametrize("name", ATTENTION)
def test_returned_attention_weights(name):
    layer, x = LAYERS[name](dropout=0.3), normal(NODES, WIDTH)
    for wanted in (True, False):
        assert_as_pyg(layer, x, random_index(), return_attention_weights=wanted)


@pytest.mark.parametrize("to_sparse", [to_torch_coo_tensor, to_torch_csr_tensor])
@pytest.mark.parametrize("name", sorted(set(LAYERS) - {"RGCN"}))
def test_sparse_matrices(name, to_sparse):
    index = coalesce(random_index())
    matrix = to_sparse(index, normal(index.shape[1]).abs(), size=NODES)
    more = edge_data(name, count=index.shape[1])
    assert_as_pyg(LAYERS[name](), normal(NODES, WIDTH), matrix, *more)


def test_a_matrix_that_is_learned_keeps_its_gradient():
    index, x = coalesce(random_index()), normal(NODES, WIDTH)
    values = normal(index.shape[1]).requires_grad_()
    gradients = [
        torch.autograd.grad(layer(x, to_torch_csr_tensor(index, values, NODES)).sum(), values)
        for layer in twins(LAYERS["Graph"]())
    ]
    assert_close(*gradients)


@pytest.mark.parametrize("name", LAYERS)
def test_other_forms_of_the_graph(name):
    x, index = normal(NODES, WIDTH), random_index()
    assert_as_pyg(LAYERS[name](), x, EdgeIndex(index, sparse_size=(NODES, NODES)), *edge_data(name))
    ours, theirs = twins(LAYERS[name]())
    more = edge_data(name)
    assert_close(ours(x, index.int(), *more), theirs(x, index, *more))
    empty = index[:, :0], *edge_data(name, count=0)
    assert_close(ours(x, *empty), theirs(x, *empty))


@pytest.mark.parametrize("name", ["GCN", "SAGE", "GIN", "APPNP"])
def test_a_batch_of_features_on_one_graph(name):
    assert_as_pyg(LAYERS[name](), normal(3, NODES, WIDTH), random_index())


def test_relations_without_features():
    layer, index, types = nn.RGCNConv(NODES, 4, 3), random_index(), torch.randint(3, (COUNT,))
    for x in (None, torch.randperm(NODES)):
        assert_as_pyg(layer, x, index, types)


def test_cached_layers_keep_their_first_graph():
    (ours, theirs), x = twins(LAYERS["GCN"](cached=True)), normal(NODES, WIDTH)
    for index in (random_index(), random_index()):
        assert_close(ours(x, index), theirs(x, index))
    for layer in (ours, theirs):
        torch.manual_seed(2)
        layer.reset_parameters()
    assert_close(ours(x, index), theirs(x, index))


@pytest.mark.parametrize(
    "pool",
    [
        *(
            getattr(nn.aggr, f"{name}Aggregation")()
            for name in ["Sum", "Mean", "Min", "Max", "Mul", "Var", "Std", "PowerMean"]
        ),
        nn.aggr.SoftmaxAggregation(learn=True),
        nn.aggr.AttentionalAggregation(torch.nn.Linear(WIDTH, 1)),
        nn.aggr.Set2Set(WIDTH, 2),
    ],
    ids=lambda pool: type(pool).__name__,
)
def test_pooling(pool):
    (ours, theirs), x = twins(pool), normal(NODES, WIDTH)
    index = torch.randint(4, (NODES,)).sort().values
    with Recorder() as recorder:
        found = train(ours, x, index, dim_size=5)
    assert_close(found, train(theirs, x, index, dim_size=5))
    assert "segment_reduce_v1" in recorder.calls
    assert set(fusion_report(ours).values()) == {"fused"}


def test_modules_that_never_run_are_not_reported_as_fused():
    def fused(model):
        return [name for name, status in fusion_report(model).items() if status == "fused"]

    pool = accelerate(nn.aggr.MultiAggregation(["sum", "std", "softmax"]))
    assert fused(pool) == ["aggrs.2"]
    pool(normal(NODES, WIDTH), torch.arange(NODES) // 5)
    assert fused(pool) == ["aggrs.2"]
    model = accelerate(Two())
    model.first(torch.randn(NODES, WIDTH), random_index())
    assert fused(model) == ["first"]


def sequence():
    return nn.Sequential(
        "x, edge_index, batch",
        [
            (nn.GCNConv(WIDTH, WIDTH), "x, edge_index -> x"),
            torch.nn.Tanh(),
            (nn.GATv2Conv(WIDTH, 3, heads=2), "x, edge_index -> x"),
            (nn.global_mean_pool, "x, batch -> x"),
        ],
    )


def test_sequential():
    inputs = normal(NODES, WIDTH), random_index(), torch.arange(NODES) // 5
    assert_as_pyg(sequence(), *inputs)
    assert list(fusion_report(sequence())) == ["module_3", "module_0", "module_2"]


class Two(torch.nn.Module):
    def __init__(self, width=WIDTH):
        super().__init__()
        self.first, self.second = nn.SAGEConv(width, 4), nn.GATConv(4, 3, add_self_loops=False)

    def forward(self, x, edge_index):
        return self.second(self.first(x, edge_index).tanh(), edge_index)


def test_heterogeneous_models():
    xs = {"a": normal(NODES, WIDTH), "b": normal(7, WIDTH)}
    indices = {("a", "to", "b"): random_index(NODES, 7), ("b", "to", "a"): random_index(7, NODES)}
    indices["a", "to", "a"] = random_index()
    assert_as_pyg(nn.HeteroConv({key: LAYERS["SAGE"]() for key in indices}), xs, indices)
    metadata = list(xs), list(indices)
    assert_as_pyg(nn.to_hetero(Two(), metadata), xs, indices)
    ours, theirs = (
        nn.to_hetero(variant, metadata).double() for variant in (accelerate(Two()), Two())
    )
    ours.load_state_dict(theirs.state_dict())
    assert_close(train(ours, xs, indices), train(theirs, xs, indices))
    assert set(fusion_report(ours).values()) == {"fused"}


def test_lazy_layers():
    x, index, features = torch.randn(NODES, WIDTH), random_index(), torch.randn(COUNT, 3)
    ours = accelerate(nn.GATv2Conv(-1, 4, edge_dim=-1))
    first = ours(x, index, features)  # This call makes the parameters.
    (theirs := nn.GATv2Conv(WIDTH, 4, edge_dim=3)).load_state_dict(ours.state_dict())
    assert_close([first, ours(x, index, features)], [theirs(x, index, features)] * 2)
    assert fusion_report(ours) == {"": "fused"}


@pytest.mark.parametrize("name", ATTENTION)
def test_a_seed_gives_lazy_layers_the_same_parameters(name):
    options = {} if name == "Transformer" else {"residual": True}
    theirs = getattr(nn, f"{name}Conv")(-1, 4, heads=2, **options).double()
    inputs = normal(NODES, WIDTH), random_index()
    assert_close(train(accelerate(copy.deepcopy(theirs)), *inputs), train(theirs, *inputs))


def prepared_in(step):
    made, prepare = [], ops_torch.prepare_edges

    def watched(*args, **kwargs):
        made.append(prepare(*args, **kwargs))
        return made[-1]

    with mock.patch.object(ops_torch, "prepare_edges", watched):
        step()
    return made


def test_layers_share_one_prepared_graph():
    x, index = torch.randn(NODES, WIDTH), random_index()
    layers = [accelerate(LAYERS[name]()) for name in ("SAGE", "GIN", "Transformer", "GCN", "GAT")]

    def step():
        sum(layer(x, index).sum() for layer in layers).backward()

    with torch.inference_mode():
        layers[0](x, index)
    assert [len(prepared_in(step)) for _ in range(2)] == [1, 0]  # The one with self-loops.


CHANGES = {
    "in torch": lambda x: x[..., :9].copy_(x[..., 9:18].clone()),
    "through NumPy": lambda x: x.numpy().__setitem__((..., slice(9)), x.numpy()[..., 9:18]),
    "of its data": lambda x: setattr(x, "data", x.flip(-1).roll(1, 0)),
}


@pytest.mark.parametrize("name", ["GCNConv", "SAGEConv", "GATConv", "GATv2Conv", "TransformerConv"])
def test_large_layers_use_our_products_and_may_reorder_their_edges(name):
    x, index = torch.randn(2100, 64), torch.randint(2100, (2, _MIN_REORDERED))
    theirs = getattr(nn, name)(64, 32)
    ours = accelerate(copy.deepcopy(theirs))
    with mock.patch.object(_dense, "tall_linear", wraps=_dense.tall_linear) as product:
        assert_close(train(ours, x, index), train(theirs, x, index), rtol=1e-3, atol=1e-3)
    assert product.called
    if name not in ("GCNConv", "SAGEConv"):
        assert_close(*(f(x, index, return_attention_weights=True) for f in (ours, theirs)))


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["GCN", "Graph", "RGCN"])
def test_a_change_in_place_is_noticed(name, change):
    (ours, theirs), x = twins(LAYERS[name]()), normal(NODES, WIDTH)
    arrays = [random_index(), *(edge_data(name) or [normal(COUNT).abs()])]
    for changed in arrays:
        before = ours(x, *arrays)
        CHANGES[change](changed)
        assert_close(ours(x, *arrays), theirs(x, *arrays))
        assert not torch.allclose(ours(x, *arrays), before)


@pytest.mark.parametrize("name", ["GCN", "LG", "Graph", "GAT", "RGCN"])
def test_no_graph_is_kept_alive(name):
    layer, index = accelerate(LAYERS[name]()), random_index()
    more = edge_data(name) or [torch.rand(COUNT)] * (name in WEIGHTED)
    prepared = prepared_in(partial(layer, torch.randn(NODES, WIDTH), index, *more))
    watched = [weakref.ref(x) for x in (index, *more, *(edges.targets.order for edges in prepared))]
    assert prepared
    gc.disable()
    try:
        del index, more, prepared
        assert [ref() for ref in watched] == [None] * len(watched)
    finally:
        gc.enable()


@pytest.mark.parametrize("name", LAYERS)
def test_ever_new_numbers_of_nodes_keep_few_graphs(name):
    layer, index, more = accelerate(LAYERS[name]().double()), random_index(), edge_data(name)
    watched = []
    for nodes in range(NODES, NODES + 3 * _MAX_SIZES):
        step = partial(layer, normal(nodes, WIDTH), index, *more)
        watched.append(weakref.ref(prepared_in(step)[0].targets.order))
        assert not prepared_in(step)
    assert sum(ref() is not None for ref in watched) == _MAX_SIZES


class LargestResult(TorchDispatchMode):
    size = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        results = func(*args, **(kwargs or {}))
        self.size = max(
            [self.size, *(y.numel() for y in tree_leaves(results) if torch.is_tensor(y))]
        )
        return results


@pytest.mark.parametrize("name", LAYERS)
def test_nothing_has_a_row_for_each_edge(name):
    options = {"edge_dim": 3} if name in (*ATTENTION, "GINE") else {}
    count, sizes = 2000, []
    inputs = (
        normal(NODES, WIDTH),
        torch.randint(NODES, (2, count)),
        *edge_data(name, options, count),
    )
    for layer in twins(LAYERS[name](**options)):
        with LargestResult() as largest:
            train(layer, *inputs)
        sizes.append(largest.size)
    assert sizes[0] <= 3 * (count + NODES)
    assert sizes[1] > sizes[0] or name == "RGCN"


@pytest.mark.parametrize(("end", "value"), list(itertools.product([0, 1], [-1, NODES])))
@pytest.mark.parametrize("name", LAYERS)
def test_an_id_out_of_range_raises_as_in_pyg(name, end, value):
    index, errors = random_index(), []
    index[end, 3] = value
    for layer in twins(LAYERS[name]()):
        with pytest.raises((IndexError, RuntimeError, ValueError)) as error:
            layer(normal(NODES, WIDTH), index, *edge_data(name))
        errors.append(error.type)
    assert errors[0] is errors[1]


class Doubled(nn.SAGEConv):
    def message(self, x_j):
        return 2 * x_j


def hooked(kind):
    layer = LAYERS["SAGE"]()
    getattr(layer, f"register_{kind}_hook")(lambda _, inputs, out: 2 * out)
    return layer


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Doubled(WIDTH, 4), "Doubled is a subclass of SAGEConv"),
        (lambda: nn.EdgeConv(torch.nn.Linear(2 * WIDTH, 3)), "EdgeConv has no fused form"),
        (lambda: LAYERS["SAGE"](aggr="median"), "its aggregation is not"),
        (lambda: LAYERS["GCN"](decomposed_layers=2), "decomposed_layers"),
        (lambda: hooked("message_forward"), "a hook on a step"),
        (lambda: hooked("aggregate_forward"), "a hook on a step"),
    ],
)
def test_what_is_not_known_runs_pygs_code(make, reason):
    assert_as_pyg(make(), normal(NODES, WIDTH), random_index(), fused=False)
    assert reason in fusion_report(accelerate(make()))[""]


def test_hooks_on_the_module_leave_it_fused():
    assert_as_pyg(hooked("forward"), normal(NODES, WIDTH), random_index())


def test_a_method_that_is_replaced_runs():
    (ours, theirs), inputs = twins(LAYERS["SAGE"]()), (normal(NODES, WIDTH), random_index())
    ours.message = theirs.message = lambda x_j: 3 * x_j
    assert_close(ours(*inputs), theirs(*inputs))


def doubled(function):
    @wraps(function)
    def patch(*args, **kwargs):
        result = function(*args, **kwargs)
        return (result[0], 2 * result[1]) if isinstance(result, tuple) else 2 * result

    return patch


@pytest.mark.parametrize(
    ("name", "holder_of", "method"),
    [
        *((name, lambda layer: layer.original, "message") for name in LAYERS),
        ("Graph", lambda layer: layer.original, "forward"),
        ("Graph", lambda layer: layer.original, "propagate"),
        ("Graph", lambda _: nn.MessagePassing, "aggregate"),
        ("Graph", lambda _: nn.MessagePassing, "update"),
        ("GAT", lambda layer: layer.original, "edge_update"),
        ("SAGE", lambda _: nn.aggr.MeanAggregation, "forward"),
        ("SAGE", lambda _: nn.aggr.Aggregation, "reduce"),
        ("GCN", lambda _: nn.conv.gcn_conv, "gcn_norm"),
    ],
)
def test_code_that_is_patched_for_all_layers_runs(name, holder_of, method):
    ours, theirs = twins(LAYERS[name]())
    inputs, holder = (normal(NODES, WIDTH), random_index(), *edge_data(name)), holder_of(ours)
    before = ours(*inputs)
    with mock.patch.object(holder, method, doubled(getattr(holder, method))):
        for layer in (ours, accelerate(copy.deepcopy(theirs))):
            assert_close(train(layer, *inputs), train(theirs, *inputs))
            assert f"{method} was replaced" in fusion_report(layer)[""]
        assert not torch.allclose(ours(*inputs), before)
    assert_close(ours(*inputs), before)
    assert fusion_report(ours) == {"": "fused"}


@pytest.mark.parametrize(
    ("holder_of", "method"),
    [
        (lambda layer: layer, "forward"),
        (lambda layer: layer, "propagate"),
        (lambda layer: layer.aggr_module, "forward"),
        (lambda layer: layer.lin, "forward"),
    ],
)
def test_code_that_is_patched_on_one_layer_runs(holder_of, method):
    layers = twins(LAYERS["GINE"](edge_dim=3))
    for holder in map(holder_of, layers):
        setattr(holder, method, doubled(getattr(holder, method)))
    inputs = normal(NODES, WIDTH), random_index(), normal(COUNT, 3)
    assert_close(*(train(layer, *inputs) for layer in layers))
    assert f"{method} was replaced" in fusion_report(layers[0])[""]


def test_a_patch_after_compiling_runs():
    torch._dynamo.reset()
    (ours, theirs), inputs = twins(LAYERS["Graph"]()), (normal(NODES, WIDTH), random_index())
    compiled = torch.compile(ours, backend="eager", fullgraph=True)
    compiled(*inputs)
    with mock.patch.object(nn.GraphConv, "message", lambda _, x_j, edge_weight: 2 * x_j):
        assert_close(compiled(*inputs), theirs(*inputs))


@pytest.mark.parametrize(
    ("make", "inputs"),
    [
        *((LAYERS[name], partial(edge_data, name)) for name in LAYERS),
        (sequence, lambda: [torch.arange(NODES) // 5]),
        (lambda: nn.EdgeConv(torch.nn.Identity(), SegmentAggregation(["max", "std"])), list),
    ],
)
def test_without_kernels_pygs_code_runs(make, inputs):
    (ours, theirs), given = twins(make()), (normal(NODES, WIDTH), random_index(), *inputs())
    expected = train(theirs, *given)
    with cpu_without_kernels(), Recorder() as recorder:
        assert_close(train(ours, *given), expected)
        report = fusion_report(ours)
    assert not recorder.calls
    assert all(REASON in status or "no fused form" in status for status in report.values())


def test_without_kernels_pooling_and_featureless_relations_run():
    pool, layer = accelerate(nn.aggr.MaxAggregation()), accelerate(nn.RGCNConv(NODES, 4, 3))
    with cpu_without_kernels(), Recorder() as recorder:
        pool(normal(NODES, WIDTH), torch.arange(NODES) // 5)
        layer(None, random_index(), *edge_data("RGCN"))
    assert not recorder.calls
    assert fusion_report(pool) == fusion_report(layer) == {"": f"not fused: {REASON}"}


def test_a_layer_that_is_moved_to_a_device_without_kernels():
    torch._dynamo.reset()
    layer, inputs = accelerate(LAYERS["SAGE"]()), (torch.randn(NODES, WIDTH), random_index())
    compiled = torch.compile(layer, backend="eager", fullgraph=True)
    compiled(*inputs)
    assert "no usable kernels on meta" in fusion_report(layer.to("meta"))[""]
    for variant in (layer, compiled):
        assert variant(*(x.to("meta") for x in inputs)).shape == (NODES, 4)


def test_explaining_reaches_the_mask():
    models, x, index = twins(Two()), normal(NODES, WIDTH), random_index()
    mask, gradients = torch.nn.Parameter(normal(COUNT)), []
    for model in models:
        set_masks(model, mask, index)
        gradients.append(torch.autograd.grad(model(x, index).sum(), mask))
    assert_close(*gradients)
    assert "being explained" in fusion_report(models[0])["first"]
    clear_masks(models[0])
    models[0](x, index)
    assert set(fusion_report(models[0]).values()) == {"fused"}


def test_copies_pickles_and_scripts():
    (ours, theirs), inputs = twins(Two()), (normal(NODES, WIDTH), random_index())
    assert accelerate(ours) is ours and repr(ours) == repr(theirs)
    ours.pool = nn.global_add_pool
    pickled = pickle.dumps(accelerate(ours))
    assert b"compat.pyg._" not in pickled
    for copied in (copy.deepcopy(ours), pickle.loads(pickled)):
        assert_close(train(copied, *inputs), train(theirs, *inputs))
        assert set(fusion_report(copied).values()) == {"fused"}
    assert_close(torch.jit.script(ours.first)(*inputs), theirs.first(*inputs))


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[1].glob("fixtures/*/pyg.pickle")),
    ids=lambda path: path.parent.name,
)
def test_what_a_release_pickled_still_opens(path):
    pool, function, expected = pickle.loads(path.read_bytes())
    x, index = torch.arange(4.0)[:, None], torch.tensor([0, 0, 1, 1])
    assert [pool(x, index).tolist(), function(x, index).tolist()] == expected
    assert fusion_report(pool) == {"": "fused"}


@pytest.mark.parametrize("name", one_in(4, LAYERS))
def test_compiling(name):
    torch._dynamo.reset()
    ours, theirs = twins(LAYERS[name]())
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=name != "RGCN")
    for index in (random_index(), random_index()):
        inputs = normal(NODES, WIDTH), index, *edge_data(name)
        assert_close(train(compiled, *inputs), train(theirs, *inputs))


@pytest.mark.parametrize("name", ["GCN", "GINE", "GATv2"])
def test_other_derivatives_and_autocast(name):
    layers, x, index = twins(LAYERS[name]()), normal(NODES, WIDTH), random_index()
    more = edge_data(name) or [normal(COUNT).abs()] * (name in WEIGHTED)

    def curvature(layer):
        gradient = torch.func.grad(lambda x, *more: layer(x, index, *more).sin().sum())
        return torch.func.jvp(gradient, (x, *more), (x, *more))

    assert_close(*map(curvature, layers))
    with torch.autocast("cpu", torch.bfloat16):
        halves = [
            variant.float()(x.float(), index, *(y.float() for y in more)) for variant in layers
        ]
    assert_close(*halves, rtol=0.05, atol=0.1)


@pytest.mark.parametrize("name", [*ATTENTION, "GINE"])
def test_autocast_with_edge_features(name):
    inputs = torch.randn(NODES, WIDTH), random_index(), torch.randn(COUNT, 3)
    with torch.autocast("cpu", torch.bfloat16):
        halves = [variant.float()(*inputs) for variant in twins(LAYERS[name](edge_dim=3))]
    assert_close(*halves, rtol=0.05, atol=0.1)


@pytest.mark.parametrize("saved", ["mm", "mul"])
@pytest.mark.parametrize("name", ["LG", "GCN", "GAT"])
def test_selective_checkpointing(name, saved):
    layers, x, index = twins(LAYERS[name]()), normal(NODES, WIDTH), random_index()
    more, scales = [normal(COUNT).abs()] * (name in WEIGHTED), normal(COUNT)
    ops = {"mm": torch.ops.aten.mm.default, "mul": torch.ops.aten.mul.Tensor}
    contexts = partial(create_selective_checkpoint_contexts, [ops[saved]])

    def gradient(layer):
        def scores(x):
            return (layer(x, index, *more).sum(1)[index[0]] * scales).sin()

        out = checkpoint(scores, x.requires_grad_(), use_reentrant=False, context_fn=contexts)
        return torch.autograd.grad(out.sum(), x)

    assert_close(*map(gradient, layers))
    layers[0](x, index, *(2 + w for w in more))  # The graph is known now, with other weights.
    assert_close(*map(gradient, layers))


@pytest.mark.parametrize(
    ("make", "more"),
    [
        (lambda: nn.GINEConv(torch.nn.Tanh()), (COUNT, WIDTH)),
        (lambda: nn.GINConv(torch.nn.Identity(), aggr="max"), None),
        (lambda: nn.LGConv(normalize=False), (COUNT,)),
    ],
)
def test_a_residual_in_place(make, more):
    def step(layer, x, *rest):
        x = x * 1
        x += layer(x, *rest)
        return x

    inputs = [normal(NODES, WIDTH), random_index(), *([normal(*more)] if more else [])]
    primals = [x.requires_grad_() for x in inputs if x.is_floating_point()]
    assert_close(
        *(
            torch.autograd.grad(step(variant, *inputs).sin().sum(), primals)
            for variant in twins(make())
        )
    )


def test_a_sparse_product_follows_a_changed_aggr():
    layer, index = LAYERS["SAGE"](), coalesce(random_index())
    layer.aggr = "sum"
    matrix = to_torch_csr_tensor(index, normal(index.shape[1]), size=NODES)
    assert_as_pyg(layer, normal(NODES, WIDTH), matrix, fused=False)


@pytest.mark.parametrize("name", ["sum", "mean", "min", "max"])
def test_segment_aggregation_leaves_fusion_on(name):
    layer = nn.SAGEConv(WIDTH, 4, aggr=SegmentAggregation(name))
    assert layer.fuse
    assert_as_pyg(layer, normal(NODES, WIDTH), random_index())
