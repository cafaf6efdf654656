"""What `ops_torch.accelerate` keeps of the functions and modules that it is given."""

import copy
import gc
import io
import pickle
import weakref
from functools import partial
from pathlib import Path

import pytest
import torch
from support.torch_programs import R, S, assert_alike, derivatives, normal, outcomes, spy, summed
from torch import nn
from torch.utils.checkpoint import checkpoint

import ops_torch
from ops_torch import accelerate, explain
from ops_torch._accelerate import backends, ids

X, EDGES = normal(5, 4), torch.stack([S, R])


class Layer(nn.Module):
    def __init__(self, width=4):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(2 * width, width, dtype=torch.float64)

    def forward(self, x, edges=None):
        edges = EDGES if edges is None else edges
        messages = self.linear(torch.cat([x[edges[0]], x[edges[1]]], -1))
        return torch.zeros_like(x).index_add_(0, edges[1], messages)


def graph(nodes, count, width=32):
    draw = torch.Generator().manual_seed(count)
    return normal(nodes, width).float(), torch.randint(nodes, (2, count), generator=draw)


@pytest.mark.usefixtures("any_size")
def test_a_module_is_changed_in_place_and_can_be_copied_and_stored():
    model, stored = Layer(), io.BytesIO()
    assert accelerate(model) is model and accelerate(model) is model
    assert isinstance(model, Layer) and repr(model) == repr(Layer())
    assert model.state_dict().keys() == Layer().state_dict().keys()
    assert_alike(Layer(), X, ours=model)
    torch.save(model, stored)
    stored.seek(0)
    for other in (copy.deepcopy(model), torch.load(stored, weights_only=False)):
        assert type(other) is type(model) and other.linear.weight is not model.linear.weight
        nn.init.zeros_(other.linear.weight)
        assert not torch.equal(other(X), model(X))
    reference = weakref.ref(model)
    del model
    gc.collect()
    assert reference() is None


@pytest.mark.usefixtures("any_size")
def test_hooks_run_once_also_those_added_later():
    models, seen = (accelerate(Layer()), Layer()), ([], [])
    for model, calls in zip(models, seen):
        derivatives(model, X, orders=1)
        model.register_forward_hook(lambda _, args, out: out + 1)
        model.linear.register_forward_hook(lambda _, args, out, calls=calls: calls.append(out))
        model.linear.register_full_backward_hook(lambda _, a, b, calls=calls: calls.append(b[0]))
        calls += derivatives(model, X, orders=1)
    torch.testing.assert_close(*seen)


@pytest.mark.usefixtures("any_size")
def test_a_hook_on_the_messages_sees_their_gradient():
    def f(x):
        messages = x[S] * 2
        messages.register_hook(lambda gradient: gradient * 3)
        return summed(messages)

    assert_alike(f, X, orders=1)


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x**3

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] ** 2  # This is not the true derivative.


@pytest.mark.usefixtures("any_size")
def test_a_custom_function_keeps_its_derivative_to_second_order():
    def layer(x):
        return summed(x[S])

    def f(x):
        return layer(Cube.apply(layer(x) / 4))

    assert_alike(f, X)
    assert outcomes(f, X) == {"gather_reduce"}


@pytest.mark.usefixtures("any_size")
def test_a_function_that_takes_forces():
    def f(x):
        energy = summed(x[S] * x[R].sum(1, keepdim=True)).tanh().sum()
        return torch.autograd.grad(energy, x, create_graph=True)[0]

    assert_alike(f, X, orders=1)
    assert "gather_reduce" in outcomes(f, X)


@pytest.mark.usefixtures("any_size")
def test_checkpointing_inside_and_outside():
    def block(x):
        return nn.functional.dropout(summed(x[S]).tanh(), 0.5)

    def f(x):
        return checkpoint(block, x, use_reentrant=False)

    assert_alike(f, X)
    assert outcomes(f, X) == {"gather_reduce"}
    ours, saved = accelerate(f), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        ours(X.clone().requires_grad_())
    assert [x.shape for x in saved if x.is_floating_point() and x.numel()] == [X.shape]
    assert_alike(block, X, ours=partial(checkpoint, accelerate(block), use_reentrant=False))


@pytest.mark.usefixtures("any_size")
def test_a_checkpointed_region_may_update_its_buffers():
    def f(norm, x):
        return checkpoint(lambda x: norm(summed(x[S])), x, use_reentrant=False)

    norms = [nn.BatchNorm1d(4, dtype=torch.float64) for _ in range(2)]
    assert_alike(partial(f, norms[0]), X, orders=1, ours=partial(accelerate(f), norms[1]))
    torch.testing.assert_close(*(norm.state_dict() for norm in norms))


@pytest.mark.usefixtures("any_size")
def test_autocast_and_grad_modes():
    def f(x, w):
        rows = x[S]
        with torch.autocast("cpu"):
            half = summed(rows @ w)
        with torch.no_grad():
            frozen = summed(x[S] @ w)
        return half.float() + frozen + summed(rows)

    assert_alike(f, X.float(), normal(4, 4).float(), orders=1, tolerance=0.02)
    model = accelerate(Layer())
    with torch.inference_mode():
        torch.testing.assert_close(model(X), Layer()(X))
    assert_alike(Layer(), X, ours=model)


@pytest.mark.usefixtures("any_size")
def test_other_transforms_and_tracers_see_the_program_as_written():
    ours, theirs = accelerate(Layer()), Layer()
    for transform in (torch.func.jacfwd, partial(torch.jit.trace, example_inputs=X)):
        torch.testing.assert_close(transform(ours)(X), transform(theirs)(X))
    torch.testing.assert_close(torch.fx.symbolic_trace(ours)(X, EDGES), theirs(X))
    torch.testing.assert_close(torch.export.export(ours, (X,)).module()(X), theirs(X))


def test_new_sizes_do_not_compile_again_and_a_fixed_graph_is_prepared_once():
    torch.compiler.reset()
    model, stock = accelerate(Layer(32).float()), Layer(32).float()
    assert_close = partial(torch.testing.assert_close, rtol=1e-4, atol=1e-3)
    with spy(backends, "rewrite") as rewrite, spy(ids, "_prepare") as prepare:
        model(*graph(2500, 40_000))
        for nodes, count in ((700, 30_000), (450, 55_000), (32, 20_000)):
            prepare.reset_mock()
            x, edges = graph(nodes, count)
            for _ in range(2):
                assert_close(model(x, edges.clone()), stock(x, edges))
            assert prepare.call_count == 1
        edges.numpy()[0, 7] = 31 - edges[0, 7]
        assert_close(model(x, edges), stock(x, edges))
        assert rewrite.call_count == 1


def test_small_calls_go_straight_to_the_function_and_large_ones_still_gain():
    model = accelerate(Layer(32).float())
    with spy(backends, "note") as note:
        for sizes, graphs in (((9, 20), 1), ((10, 22), 1), ((500, 40_000), 2), ((9, 20), 2)):
            model(*graph(*sizes))
            assert note.call_count == graphs
    assert all(entry.is_rewritten for entry in note.call_args.args)


def test_a_loop_over_a_long_list_is_not_traced():
    def f(x):
        return sum(part.sum() for part in x.split(x.long().tolist()))

    with spy(backends, "rewrite") as rewrite:
        assert accelerate(f)(torch.ones(300)) == 300
    assert all(len(call.args[0].graph.nodes) < 20 for call in rewrite.call_args_list)


@pytest.mark.usefixtures("any_size")
def test_the_back_end_compiles_the_rewritten_graph_and_prepares_once():
    model = torch.compile(Layer(), backend="jagged_ops", fullgraph=True)
    assert_alike(Layer(), X, orders=1, ours=model)
    with spy(ids, "_prepare") as prepare, spy(ids, "_found") as remembered:
        assert_alike(Layer(), X, orders=1, ours=model)
    assert (remembered.call_count, prepare.call_count) == (1, 0)


@pytest.mark.usefixtures("any_size")
def test_our_tables_train_inside_it():
    def f(table, x):
        return summed((table(torch.arange(5)) * x)[S])

    gradients = []
    for g in (accelerate(f), f):
        table = ops_torch.nn.Embedding.from_pretrained(X.float(), freeze=False)
        g(table, X.float()).square().sum().backward()
        gradients.append(table.weight.grad + 0)
    torch.testing.assert_close(*gradients)


def test_explain_gives_lines_and_reasons():
    def f(x, edges):
        return x[edges[0], edges[1] % 32].sum() + x[edges[0]].sum() + edges[0][edges[1]].sum()

    report = explain(f, *graph(500, 40_000))
    line = f"test_torch_calls.py:{f.__code__.co_firstlineno + 1}"
    assert [(x.source, x.is_rewritten) for x in report] == [(line, x) for x in (False, True, False)]
    assert report[1].operation == "index f32[500,32] -> f32[40000,32]"
    assert "left: its rows are not floats" in str(report)
    with pytest.raises(TypeError, match="f to be callable"):
        accelerate(3)


@pytest.mark.usefixtures("any_size")
def test_explain_lists_what_dynamo_did_not_capture():
    def f(x):
        return summed(Cube.apply(x[S]))

    line = f"test_torch_calls.py:{f.__code__.co_firstlineno + 1}"
    left, rewritten = explain(f, X.clone().requires_grad_())
    assert left == (line, "index f64[5,4] -> f64[9,4]", False, "dynamo did not capture it")
    assert rewritten.is_rewritten and rewritten.source.startswith("torch_programs.py:")


def test_a_module_that_0_3_0_pickled():
    model = pickle.loads(
        (Path(__file__).parents[1] / "fixtures/0.3.0/accelerated.pickle").read_bytes()
    )
    assert type(model) is type(accelerate(nn.ReLU()))
    assert model(torch.tensor([-1.0, 2.0])).tolist() == [0, 2]


@pytest.mark.usefixtures("any_size")
def test_a_traced_module_as_to_hetero_makes():
    model = accelerate(torch.fx.symbolic_trace(Layer()))
    for other in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        with spy(ids, "_found") as found:
            torch.testing.assert_close(other(X, EDGES), Layer()(X))
        assert found.called
    (output,) = model.graph.find_nodes(op="output")
    output.args = (next(iter(model.graph.nodes)),)
    model.recompile()
    assert model(X, EDGES) is X
