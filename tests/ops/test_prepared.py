"""Prepared segments and edges: the same results, no new sort, and safe in any hands."""

import copy
import inspect
import io
import pickle
from dataclasses import replace
from functools import partial
from pathlib import Path
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from support.examples_of_ops import EXAMPLES, assert_same
from support.frontends import BY_NAME, JAX, TORCH
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

import ops_jax
import ops_torch
from ops_jax.platforms import portable_lowering
from parity import _frameworks
from parity._runner import Tally, check_case
from parity._tree import map_leaves

SOURCES, TARGETS = [2, 0, -1, 1, 2, 99, 0], [1, 1, 0, 3, 1, 4, 3]
WEIGHTS = [1.0, 2.0, np.nan, 3.0, 4.0, np.nan, 5.0]
TABLE = np.array([[1.0], [10.0], [100.0]], np.float32) * np.arange(1, 17, dtype=np.float32)


def edges_in(fw, **options):
    return fw.ops.prepare_edges(fw.array(SOURCES), fw.array(TARGETS), 3, 4, **options)


def preparing_first(framework, name):
    """The op, with its ids prepared."""
    ops, op = BY_NAME[framework].ops, _frameworks.public_function(framework, name)

    def call(**args):
        if name == "gather_dot":
            ends = args.pop("a_indices"), args.pop("b_indices")
            edges = ops.prepare_edges(*ends, len(args["a"]), len(args["b"]))
            return op(a_indices=edges, **args)
        if name == "index_select":
            key, count = "index", args["x"].shape[args["dim"]]
        elif name == "scatter":
            key, count = "index", args.pop("dim_size")
        else:
            key = "segment_ids"
            count = args.pop("num_segments") if "num_segments" in args else len(args["data"])
        return op(**args | {key: ops.prepare_segments(args[key], count)})

    return call


def takes_ids(example):
    args = example.case().args
    has_ids = np.ndim(args.get("segment_ids", args.get("index"))) == 1
    return (has_ids and "prepare" not in example.op.name) or example.op.name == "gather_dot"


EVERY_TAKER = [example for example in EXAMPLES if takes_ids(example)]


@pytest.mark.parametrize("example", EVERY_TAKER, ids=str)
def test_every_op_takes_them(example):
    tally, example = Tally(), replace(example, op=replace(example.op, peers=()))
    wide = {"trailing": (20,), "lengths": "giant", "giant": 600, "index_dtype": "int64"}
    for changes in ({}, wide, {"sorted_ids": True, "trailing": (17,)}):
        if case := example.case(**changes):
            check_case(case, [_frameworks.load("torch")], tally, False, preparing_first)
    assert tally.failures == []
    assert tally.cases > 0


@pytest.mark.parametrize("portable", [False, True])
@pytest.mark.parametrize("name", ["segment_softmax", "scatter", "gather_dot", "segment_topk"])
def test_jax_takes_them(name, portable):
    tally, case = Tally(), next(x for x in EVERY_TAKER if x.op.name == name).case()
    framework = _frameworks.load("jax", portable=portable)
    check_case(
        replace(case, op=replace(case.op, peers=())), [framework], tally, False, preparing_first
    )
    assert (tally.failures, tally.cases) == ([], 1)


def test_the_sorted_order_is_followed_and_not_made_again(fw):
    """With another order put in, results change: so it is what the kernels use."""
    segments = fw.ops.prepare_segments(fw.array([0, 1]), 2)
    swapped, x = segments._replace(order=fw.array([1, 0])), fw.array(TABLE[:2].repeat(8, 1))
    fw.assert_equal(fw.ops.segment_sum(x, swapped), fw.numpy(x)[::-1])
    edges = fw.ops.prepare_edges(fw.array([0, 1]), fw.array([0, 1]), 2, 2)
    back = edges._replace(by_source=(fw.array([1, 0]), edges.by_source[1]))
    gradient = fw.grad(lambda x: fw.ops.gather_reduce(x, back), x, x)
    fw.assert_equal(gradient, fw.numpy(x)[::-1])


@pytest.mark.parametrize("width", [8, 9, 16, 20, 64, 65, 72, 128, 136, 300])
@pytest.mark.parametrize("heads", [0, 1, 2])
def test_every_width_of_the_plain_loop(width, heads):
    rng = np.random.default_rng(width)
    sources, targets = rng.integers(-1, 30, 1500), np.maximum(rng.integers(-20, 21, 1500), 0)
    table = rng.integers(-9, 9, (30, max(heads, 1), width)).astype(np.float32)
    weights = rng.integers(-3, 4, (1500, max(heads, 1))).astype(np.float32) ** min(heads, 1)
    expected = np.zeros((22, *table.shape[1:]), np.float32)
    np.add.at(expected, targets[sources >= 0], (table[sources] * weights[..., None])[sources >= 0])
    x, i, j, w = TORCH.arrays([table, sources, targets, weights if heads else None])
    for out in (
        ops_torch.gather_reduce(x, i, j, 22, weights=w),
        ops_torch.gather_reduce(x, ops_torch.prepare_edges(i, j, 30, 22), weights=w),
        ops_torch.gather_reduce(x, ops_torch.prepare_edges(i, j, 30, 22, weights=w)),
    ):
        TORCH.assert_equal(out, expected)


def test_padding_counts_as_no_edge(fw):
    table, edges = fw.array(TABLE), edges_in(fw, weights=fw.array(WEIGHTS))
    means = fw.ops.gather_reduce(table, edges, reduce="mean", fill_value=-1)
    fw.assert_close(means[:, 0], [-1, 502 / 3, -1, 35 / 2])
    dots = fw.ops.gather_dot(table[:, :1], edges, fw.array([[1.0], [2.0], [3.0], [4.0]]))
    fw.assert_equal(dots, [200, 2, 0, 40, 200, 0, 4])
    fw.assert_equal(fw.ops.segment_sum(1, edges.targets), [0, 3, 0, 2])
    fw.assert_equal(fw.ops.segment_sum(1, edges.sources), [2, 1, 2])


@pytest.mark.parametrize(
    "example", [x for x in EVERY_TAKER if "segment_ids" in x.case().args], ids=str
)
def test_padding_at_the_other_end_is_slack_in_every_segment_op(example):
    args, op = TORCH.arrays(example.case().args), TORCH.function(example.op.name)
    count = args.pop("num_segments") if "num_segments" in args else len(args["data"])
    ids = args.pop("segment_ids")
    ids, others = torch.where((ids >= 0) & (ids < count), ids, -1), torch.arange(len(ids)) % 3 - 1
    expected = op(**args, segment_ids=ops_torch.prepare_segments(ids.where(others >= 0, -1), count))
    for end in (
        ops_torch.prepare_edges(others, ids, 2, count).targets,
        ops_torch.prepare_edges(ids, others.where(others >= 0, 2), count, 2).sources,
    ):
        assert_same(TORCH, op(**args, segment_ids=end), expected)


def test_padding_gets_no_attention_and_no_row(fw):
    edges = fw.ops.prepare_edges(fw.array([0, -1, 7]), fw.array([0, 0, 1]), 1, 1)
    fw.assert_equal(fw.ops.segment_softmax(fw.array([0.0, 0.0, 0.0]), edges.targets), [1, 0, 0])


@pytest.mark.parametrize("nodes", [1, 100_000])
def test_scatter_and_index_select_pass_over_padding(fw, nodes):
    edges = fw.ops.prepare_edges(fw.array([0, -1, 0]), fw.array([0, 0, nodes]), nodes, nodes)

    def passed(x):
        messages = fw.ops.index_select(x, 0, edges.sources) + 1
        return sum(fw.ops.scatter(messages, edges.targets, reduce=name) for name in ("sum", "any"))

    x = fw.array([2.0] * nodes)
    fw.assert_equal(fw.ops.index_select(x, 0, edges.targets, fill_value=7), [2, 7, 7])
    fw.assert_equal(fw.vmap(passed)(fw.lib.stack([x] * 9))[:, 0], [6] * 9)
    assert passed(x).sum() == 6
    gradient = partial(fw.grad, passed)
    assert (jax.jit(gradient) if fw is JAX else gradient)(x).sum() == 2


CHANGES = {
    "counted": lambda w: w.detach().mul_(2),
    "through data": lambda w: w.data.mul_(2),
    "through NumPy": lambda w: np.multiply(w.detach().numpy(), 2, out=w.detach().numpy()),
    "replaced": lambda w: setattr(w, "data", 2 * w.data),
}


@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.parametrize("name", ["gather_reduce", "gather_relu_sum"])
@pytest.mark.parametrize("stride", [1, 2])
def test_kept_weights_follow_a_change_in_place(name, change, stride):
    weights = torch.tensor(WEIGHTS).repeat_interleave(stride)[::stride]
    op, table, edges = TORCH.function(name), torch.tensor(TABLE), edges_in(TORCH, weights=weights)
    for _ in range(3):  # By now the eager fast path serves the call.
        assert op(table, edges)[:, 0].tolist() == [0, 502, 0, 35]
    CHANGES[change](weights)
    by_name = dict(zip(inspect.signature(op).parameters, (table, edges)))
    for out in (op(table, edges), op(**by_name), op(table, copy.deepcopy(edges))):
        assert out[:, 0].tolist() == [0, 1004, 0, 70]


def test_kept_weights_follow_a_view_that_is_negated_lazily():
    weights = torch.tensor([1 - 2j]).conj().imag
    edges = ops_torch.prepare_edges(torch.tensor([0]), torch.tensor([0]), 1, 1, weights=weights)
    assert ops_torch.gather_reduce(torch.ones(1), edges).tolist() == [2]
    weights.neg_()
    assert ops_torch.gather_reduce(torch.ones(1), edges).tolist() == [-2]


@pytest.mark.parametrize("length", [3, 9])
def test_kept_weights_of_another_length_are_an_error(length):
    weights = torch.tensor(WEIGHTS)
    edges = edges_in(TORCH, weights=weights)
    weights.data = torch.ones(length)
    for use in 2 * [partial(ops_torch.gather_reduce, torch.tensor(TABLE)), tree_leaves]:
        with pytest.raises(ValueError, match="one for each edge"):
            use(edges)


def test_unchanged_weights_are_not_sorted_again():
    edges = edges_in(TORCH, weights=torch.tensor(WEIGHTS))
    with torch.profiler.profile() as profile:
        ops_torch.gather_reduce(torch.tensor(TABLE), edges)
    names = {event.name for event in profile.events() if "jagged_ops::" in event.name}
    assert names == {"jagged_ops::gather_reduce"}


@pytest.mark.parametrize("compiles", ["nothing", "the step", "preparing too"])
def test_kept_weights_are_trained(compiles):
    def compiled(function, wanted):
        return torch.compile(function, fullgraph=True, backend="aot_eager") if wanted else function

    weights, ids = torch.nn.Parameter(torch.tensor([5.0, 1.0])), torch.tensor([1, 0])
    prepare = compiled(ops_torch.prepare_edges, compiles == "preparing too")
    edges, optimizer = prepare(ids, ids, 2, 2, weights=weights), torch.optim.SGD([weights], lr=1)
    passed = compiled(ops_torch.gather_reduce, compiles != "nothing")
    for expected in ([1, 10], [0, 6], [-1, 2]):
        out = passed(torch.tensor([1.0, 2.0]), edges)
        assert out.tolist() == expected
        optimizer.zero_grad()
        out.sum().backward()
        optimizer.step()


def test_weights_that_were_kept_without_a_gradient_get_none():
    weights = torch.nn.Parameter(torch.tensor(WEIGHTS))
    with torch.no_grad():
        edges = edges_in(TORCH, weights=weights)
        weights *= 2
    out = ops_torch.gather_reduce(torch.tensor(TABLE), edges)
    assert out[:, 0].tolist() == [0, 1004, 0, 70] and not out.requires_grad


def test_a_moved_copy_has_the_latest_weights():
    weights = torch.tensor(WEIGHTS)
    edges = edges_in(TORCH, weights=weights)
    weights *= 2
    to = torch.Tensor.to
    with mock.patch.object(torch.Tensor, "to", lambda x, **where: to(x, **where, copy=True)):
        moved = edges.to("cpu")
    assert ops_torch.gather_reduce(torch.tensor(TABLE), moved)[:, 0].tolist() == [0, 1004, 0, 70]


class _Trained(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.weights = torch.nn.Parameter(torch.tensor(WEIGHTS))
        self.edges = edges_in(TORCH, weights=self.weights)
        self.weights.data.mul_(2)

    def forward(self, table, edges=None):
        return ops_torch.gather_reduce(table, self.edges if edges is None else edges)


@pytest.mark.parametrize("strict", [False, True])
def test_an_exported_program_has_the_latest_weights(strict):
    table = torch.tensor(TABLE)
    holding = torch.export.export(_Trained(), (table,), strict=strict).module()
    assert holding(table)[:, 0].tolist() == [0, 1004, 0, 70]
    model = _Trained()
    taking = torch.export.export(model, (table, _Trained().edges), strict=strict).module()
    for expected in ([0, 1004, 0, 70], [0, 502, 0, 35]):
        assert taking(table, model.edges)[:, 0].tolist() == expected
        assert model(table)[:, 0].tolist() == expected
        model.weights.data.div_(2)


def test_an_exported_program_is_differentiated_after_two_calls():
    table, edges = torch.tensor(TABLE, requires_grad=True), _Trained().edges
    program = torch.export.export(_Trained(), (table, edges)).module()
    (found,) = torch.autograd.grad((program(table, edges) + program(table, edges)).sum(), table)
    (once,) = torch.autograd.grad(ops_torch.gather_reduce(table, edges).sum(), table)
    assert torch.equal(found, 2 * once)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_a_mapped_tree_has_the_latest_weights(mode):
    with mode():
        edges = _Trained().edges
    cloned = torch.utils._pytree.tree_map(torch.clone, edges)
    assert ops_torch.gather_reduce(torch.tensor(TABLE), cloned)[:, 0].tolist() == [0, 1004, 0, 70]


def test_bad_ids_are_found_when_preparing(fw):
    def prepare(sources, targets, **options):
        return lambda: fw.ops.prepare_edges(fw.array(sources), fw.array(targets), 3, 4, **options)

    fw.assert_bad_data(
        r"prepare_edges: sources\[1\] = 3 is outside \[0, 3\)", prepare([0, 3], [0, 0])
    )
    fw.assert_bad_data(r"sources\[0\] = -1 is outside", prepare([-1], [0], strict=True))
    fw.assert_bad_data(r"targets\[0\] = 4 is outside \[0, 4\)", prepare([0], [4], strict=True))


def test_scatter_and_index_select_raise_from_the_record(fw):
    ids, x = fw.ops.prepare_segments(fw.array([1, -1, 5, 7]), 3), fw.array(TABLE)
    first, other = r"index\[1\] = -1 is outside \[0, 3\)", r"index\[2\] = 5 is outside \[0, 3\)"
    for rows in (fw.array(np.ones((4, 40), np.float32)), fw.array([1, 1, 1, 1])):
        fw.assert_bad_data("scatter: " + first, lambda rows=rows: fw.ops.scatter(rows, ids))
    fw.assert_bad_data("index_select: " + first, lambda: fw.ops.index_select(x, 0, ids))
    fw.assert_bad_data(other, lambda: fw.ops.index_select(x, 0, ids, fill_value=0))
    mapped = fw.vmap(
        lambda element_ids: fw.ops.index_select(x, 0, fw.ops.prepare_segments(element_ids, 3))
    )
    fw.assert_bad_data(first + r" \(batch element 1\)", lambda: mapped(fw.array([[0, 1], [0, -1]])))


def test_mistakes_are_named(fw):
    ops, table, edges = fw.ops, fw.array(TABLE), edges_in(fw)
    weights, rows = fw.array(WEIGHTS), fw.array(np.ones((7, 16), np.float32))
    for message, call in {
        "weights to be left out": lambda: ops.gather_reduce(
            table, edges_in(fw, weights=weights), weights=weights
        ),
        "weights to be left out, as": lambda: ops.gather_relu_sum(
            table, edges_in(fw, weights=weights), weights=weights
        ),
        "segment_ids to be left out": lambda: ops.gather_reduce(table, edges, fw.array(TARGETS)),
        "table to have the 3 entries": lambda: ops.gather_reduce(table[:2], edges),
        "b to have the 4 entries": lambda: ops.gather_dot(table, edges, table),
        "b_indices to be left out": lambda: ops.gather_dot(table, edges, table, edges.targets),
        "num_segments to be left out, or the 4": lambda: ops.segment_sum(weights, edges.targets, 5),
        "segment_ids to have 3 entries": lambda: ops.segment_sum(table, edges.targets),
        "x to have the 4 entries": lambda: ops.index_select(table, 0, edges.targets),
        "data to have the 4 entries": lambda: ops.segment_broadcast(table, edges.targets),
        "weights to have 7 entries": lambda: edges_in(fw, weights=weights[:3]),
        "a to have the 3 entries": lambda: ops.gather_relu_sum(rows, edges),
        r"b to have shape \(4, 16\)": lambda: ops.gather_relu_sum(table, edges, table),
        r"edge_rows to have shape \(7, 3\)": lambda: ops.gather_relu_sum(
            table, edges, edge_rows=rows, projection=table
        ),
        "edge_rows to come with projection": lambda: ops.gather_relu_sum(
            table, edges, projection=table
        ),
        r"weights to have shape \(7,\)": lambda: ops.gather_relu_sum(
            table, edges, weights=weights[:3]
        ),
        r"vector to have shape \(16,\)": lambda: ops.gather_relu_dot(table, edges, None, weights),
    }.items():
        with pytest.raises(ValueError, match="expected " + message):
            call()
    with pytest.raises(
        TypeError, match="gather_relu_sum: expected edges to come from prepare_edges"
    ):
        ops.gather_relu_sum(table, edges.targets)


def test_a_change_to_the_ids_does_not_reach_them():
    ids = torch.tensor([1, 1, 0])
    segments = ops_torch.prepare_segments(ids, 2)
    ids.zero_()
    ops_torch.group_by(segments)[0].zero_()
    assert ops_torch.segment_sum(torch.ones(3, 20), segments)[:, 0].tolist() == [1, 2]
    assert ops_torch.segment_sum(torch.ones(3), segments).tolist() == [1, 2]


def test_a_step_on_the_kept_weights_keeps_both_copies_alike():
    table, weights = jnp.asarray(TABLE), jnp.nan_to_num(jnp.array(WEIGHTS))

    def loss(edges):
        return ops_jax.gather_reduce(table, edges).sum()

    edges = edges_in(JAX, weights=weights)
    (gradient,) = jax.grad(loss, allow_int=True)(edges).sorted_weights
    by_edge = jax.grad(lambda w: loss(edges_in(JAX, weights=w)))(weights)
    JAX.assert_equal(gradient, edges_in(JAX, weights=by_edge / 2).sorted_weights[0])


def _two_graphs(fw):
    other = fw.ops.prepare_edges(
        fw.array([0] * 7), fw.array([2] * 7), 3, 4, weights=fw.array([1.0] * 7)
    )
    return edges_in(fw, weights=fw.array(WEIGHTS)), other


EXPECTED = [[0, 502, 0, 35], [0, 0, 7, 0]]


def test_a_new_graph_does_not_retrace(fw):
    traces = []

    def passed(table, edges):
        traces.extend([None] * (fw is JAX))
        return fw.ops.gather_reduce(table, edges)[:, 0] + 0 * fw.ops.segment_sum(1, edges.targets)

    def backend(graph, _):
        traces.append(None)
        return graph

    compiled = (
        jax.jit(passed) if fw is JAX else torch.compile(passed, backend=backend, fullgraph=True)
    )
    assert [compiled(fw.array(TABLE), graph).tolist() for graph in _two_graphs(fw)] == EXPECTED
    assert len(traces) == 1


def test_they_are_mapped_and_scanned_over(fw):
    flats = [tree_flatten(graph) for graph in _two_graphs(fw)]
    stacked = tree_unflatten(
        [fw.lib.stack(pair) for pair in zip(flats[0][0], flats[1][0])], flats[0][1]
    )

    def passed(edges):
        return fw.ops.gather_reduce(fw.array(TABLE), edges)[:, 0]

    assert fw.vmap(passed)(stacked).tolist() == EXPECTED
    made = fw.vmap(lambda i, j: fw.ops.prepare_edges(i, j, 3, 4))(
        stacked.sources.ids, stacked.targets.ids
    )
    fw.assert_equal(made.by_target[0], fw.numpy(stacked.by_target[0]))
    if fw is JAX:
        assert jax.lax.map(passed, stacked).tolist() == EXPECTED


def test_they_are_pickled_copied_and_moved(fw):
    edges, table = _two_graphs(fw)[0], fw.array(TABLE)
    copies = [pickle.loads(pickle.dumps(edges)), copy.deepcopy(edges)]
    if fw is JAX:
        copies += [jax.device_put(edges, jax.devices()[-1]), jax.device_get(edges)]
    else:
        torch.save(edges, file := io.BytesIO())
        copies += [torch.load(io.BytesIO(file.getvalue()), weights_only=True), edges.to("cpu")]
        assert all(x.is_meta for x in tree_leaves(edges.to("meta")))
    for copied in copies:
        assert fw.ops.gather_reduce(table, copied)[:, 0].tolist() == EXPECTED[0]


@pytest.mark.parametrize(
    "path",
    sorted(Path(__file__).parents[1].glob("fixtures/*/edges.pickle")),
    ids=lambda path: path.parent.name,
)
def test_those_that_a_release_pickled_still_work(fw, path):
    table, edges, expected = pickle.loads(path.read_bytes())
    fw.assert_equal(fw.ops.gather_reduce(fw.array(table), map_leaves(fw.array, edges)), expected)


def test_saved_programs_take_them():
    table, graphs = jnp.asarray(TABLE), _two_graphs(JAX)
    export = jax.export.export(
        jax.jit(ops_jax.gather_reduce), disabled_checks=ops_jax.disabled_export_checks()
    )
    program = jax.export.deserialize(export(table, graphs[0]).serialize())
    assert program.call(table, graphs[1])[:, 0].tolist() == EXPECTED[1]

    class Model(torch.nn.Module):
        def forward(self, table, edges):
            return ops_torch.gather_reduce(table, edges)

    table, graphs = torch.tensor(TABLE), _two_graphs(TORCH)
    torch.export.save(torch.export.export(Model(), (table, graphs[0])), file := io.BytesIO())
    module = torch.export.load(io.BytesIO(file.getvalue())).module()
    assert module(table, graphs[1])[:, 0].tolist() == EXPECTED[1]
    module = torch.export.export(Model(), (table, graphs[0]), strict=True).module()
    assert module(table, graphs[1])[:, 0].tolist() == EXPECTED[1]


@pytest.mark.parametrize("reduce", ["sum", "mean", "min", "max"])
def test_the_portable_lowering_sorts_nothing(reduce):
    """The first target has only padding, which must not tie with its neighbour's infinities."""

    def step(table, edges):
        out, pull_back = jax.vjp(
            lambda x: ops_jax.gather_reduce(x, edges, reduce=reduce, fill_value=7), table
        )
        return out, pull_back(jnp.ones_like(out))[0]

    edges = ops_jax.prepare_edges(jnp.array([-1, 0, -1, 1]), jnp.array([0, 1, 1, 1]), 2, 2)
    table = jnp.array([[np.inf, -np.inf, 1], [np.inf, -np.inf, 2]])
    with portable_lowering():
        lowered = jax.jit(step).lower(table, edges)
    assert "stablehlo.sort" not in lowered.as_text()
    assert_same(JAX, lowered.compile()(table, edges), step(table, edges))


CALLS = [
    lambda x, w, edges: ops_torch.gather_reduce(x, edges, weights=w, reduce="mean"),
    lambda x, w, edges: ops_torch.gather_reduce(x[:, :3], edges, weights=w, reduce="max"),
    lambda x, w, edges: ops_torch.gather_reduce(x.double(), edges.sources, edges.targets),
    lambda x, w, edges: ops_torch.gather_relu_sum(x, edges, x, weights=w),
    lambda x, w, edges: ops_torch.segment_softmax(w[:, None] * x[0], edges.targets),
    lambda x, w, edges: ops_torch.segment_cumsum(w, edges.sources),
    lambda x, w, edges: ops_torch.scatter(w[:, None] * x[0], edges.targets, reduce="max"),
]


@pytest.mark.parametrize("call", CALLS)
def test_a_damaged_one_raises_or_gives_finite_numbers(call):
    rng = np.random.default_rng(0)
    edges = ops_torch.prepare_edges(*torch.tensor(rng.integers(0, 6, (2, 40))), 6, 6)
    x, w = torch.rand(6, 24, requires_grad=True), torch.rand(40, requires_grad=True)
    outcomes = set()
    for _ in range(150):
        damaged = copy.deepcopy(edges)
        array = tree_leaves(damaged)[rng.integers(12)]
        array[rng.integers(len(array))] = rng.choice([-1, 0, 3, 6, 39, 41, 2**31 - 1, -(2**31)])
        try:
            out = call(x, w, damaged)
            found = [out, *torch.autograd.grad(out.sum(), [x, w], materialize_grads=True)]
        except ValueError:
            outcomes.add("raised")
        else:
            outcomes.add("finite")
            assert all(y.abs().max() < 1e6 for y in found)
    assert outcomes == {"raised", "finite"}
