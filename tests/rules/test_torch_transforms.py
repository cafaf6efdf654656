import pytest
import torch
from support.examples_of_ops import (
    assert_close,
    assert_right,
    assert_same,
    call_of,
    every_example,
    has_all_modes,
    has_gradient,
    one_example_each,
    resized_cases,
)
from support.frontends import TORCH
from support.torch_calls import recorded_calls, train
from torch._dynamo.testing import CompileCounterWithBackend
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.fx.experimental import _config as shapes_config
from torch.utils._pytree import tree_map_only

from ops_core._primitive import PRIMITIVES
from ops_torch._dispatch.library import op_of
from parity._runner import flattened
from parity._tree import floats, leaves, with_floats


@pytest.fixture(autouse=True)
def fresh_dynamo():
    torch._dynamo.reset()


@pytest.mark.parametrize("name", PRIMITIVES)
def test_opcheck(name):
    primitive, values = PRIMITIVES[name], recorded_calls()[name][0]
    differentiable = "vjp" in vars(type(primitive))
    fresh = tree_map_only(
        torch.Tensor,
        lambda x: x.detach().clone().requires_grad_(differentiable and x.is_floating_point()),
        values,
    )
    assert set(torch.library.opcheck(op_of(primitive), fresh).values()) == {"SUCCESS"}


@every_example(has_gradient)
def test_gradcheck(example):
    function, arrays = call_of(TORCH, example.case(dtype="float64", segments=4))
    primals = [x.nan_to_num().requires_grad_() for x in floats(arrays)]

    def of_floats(*primals):
        results = floats(function(*with_floats(arrays, primals)))
        return tuple(torch.where(y.isfinite(), y, 0).sin() for y in results)

    torch.manual_seed(0)
    every = example.op.all_modes
    assert torch.autograd.gradcheck(
        of_floats, primals, fast_mode=True, check_batched_grad=True, check_forward_ad=every
    )
    if every:
        assert torch.autograd.gradgradcheck(
            of_floats, primals, fast_mode=True, check_fwd_over_rev=True
        )


@every_example(has_all_modes)
def test_third_derivatives_agree_in_every_order_of_modes(example):
    function, arrays = call_of(TORCH, example.case(dtype="float64", segments=4))
    torch.manual_seed(0)
    directions = [torch.randn_like(x) for x in floats(arrays)]

    def along(step):
        primals = [x + step * d for x, d in zip(floats(arrays), directions)]
        results = floats(function(*with_floats(arrays, primals)))
        return sum(torch.where(y.isfinite(), y, 0).sin().sum() for y in results)

    def forward(f):
        return lambda x: torch.func.jvp(f, (x,), (torch.ones_like(x),))[1]

    reverse, zero = torch.func.grad, torch.zeros((), dtype=torch.float64)
    directions = [torch.where(x.isnan(), 0, d) for x, d in zip(floats(arrays), directions)]
    expected = reverse(reverse(reverse(along)))(zero)
    assert expected != 0
    for first, second, third in [(forward, forward, forward), (reverse, forward, reverse)]:
        torch.testing.assert_close(third(second(first(along)))(zero), expected)


@one_example_each(ops_in_turn=3)
def test_one_graph_serves_every_size(example):
    counter = CompileCounterWithBackend("aot_eager")
    op = TORCH.function(example.op.name)
    compiled = torch.compile(op, backend=counter, fullgraph=True, dynamic=True)
    # Otherwise sizes that happen to be equal in the first call are taken to be equal always.
    # Dynamo makes a float argument a constant anyway, but by a second try that would be counted.
    floats_fixed = torch._dynamo.config.patch(specialize_float=True)
    with shapes_config.patch(use_duck_shape=False), floats_fixed:
        for case in resized_cases(example):
            _, arrays = call_of(TORCH, case)
            outcomes = [
                train(call_with(f, case), arrays, has_gradient(example.op)) for f in (compiled, op)
            ]
            assert_close(TORCH, *outcomes)
    assert counter.frame_count == 1


def call_with(function, case, without=()):
    return flattened(function, {k: v for k, v in case.args.items() if k not in without})


@one_example_each(lambda op: op.sizes or op.capacities, turn=1, ops_in_turn=2)
def test_sizes_left_out_are_unbacked(example):
    op, sizes = TORCH.function(example.op.name), [*example.op.sizes, *example.op.capacities]
    case = example.case(slack=False)
    function, arrays = call_with(op, case, sizes), call_of(TORCH, case)[1]
    compiled = torch.compile(function, backend="aot_eager", fullgraph=True)
    assert_close(TORCH, *(train(f, arrays, has_gradient(example.op)) for f in (compiled, function)))


@one_example_each(turn=2)
def test_export(example):
    case = example.case()
    function, arrays = call_of(TORCH, case)

    class Model(torch.nn.Module):
        def forward(self, *arrays):
            return function(*arrays)

    program = torch.export.export(Model(), tuple(arrays))
    assert "torch.ops.jagged_ops." in str(program)
    assert_right(TORCH, case, program.module()(*arrays))


@every_example()
def test_modes_and_tensors_without_data(example):
    function, arrays = call_of(TORCH, example.case())
    expected, gradients = train(function, arrays, has_gradient(example.op))
    with torch.inference_mode():
        assert_same(TORCH, function(*arrays), expected)
    with torch.autocast("cpu", torch.bfloat16):
        lowered = function(*arrays)
    products = "matmul", "outer", "attention", "bmm", "2d_mul", "experts"
    if any(word in example.op.name for word in products):
        for i, y in enumerate(floats(lowered)):
            assert y.dtype == (torch.float32 if i in example.op.wide_results else torch.bfloat16)
    else:
        assert_same(TORCH, lowered, expected)

    def types(tensors):
        return [(x.shape, x.dtype) for x in leaves(tensors)]

    # No value can be read from these, so nothing is read back, forward or backward.
    meta = train(function, [x.to("meta") for x in arrays], has_gradient(example.op))
    assert types(meta) == types([expected, gradients])
    with FakeTensorMode() as mode:
        assert types(function(*map(mode.from_tensor, arrays))) == types(expected)


@every_example()
def test_inputs_are_neither_changed_nor_aliased(example):
    function, arrays = call_of(TORCH, example.case(slack=False))
    before = [x.clone() for x in arrays]
    for result in function(*arrays):
        assert result.is_contiguous()
        result.fill_(1)
    assert_same(TORCH, arrays, before)


@every_example(has_gradient)
def test_expanded_cotangents(example):
    function, arrays = call_of(TORCH, example.case())
    primals = [x.requires_grad_() for x in floats(arrays)]
    outputs = floats(function(*arrays))
    ones = [torch.ones((), dtype=y.dtype).expand(y.shape) for y in outputs]
    gradients = [
        torch.autograd.grad(outputs, primals, cotangents, retain_graph=True)
        for cotangents in (ones, [g.contiguous() for g in ones])
    ]
    assert_same(TORCH, *gradients)


def test_a_result_can_be_changed_in_place_before_backward():
    x = torch.tensor([[-1.0], [2.0], [3.0]], requires_grad=True)
    TORCH.ops.scatter(x, torch.tensor([0, 1, 1]), reduce="max").relu_().sum().backward()
    TORCH.assert_equal(x.grad, [[0], [0], [1]])


def test_lazily_negated_and_conjugated_tensors():
    z = torch.tensor([1 + 2j, 3 + 4j])
    index = torch.tensor([1])
    TORCH.assert_equal(TORCH.ops.index_select(z.conj(), 0, index), [3 - 4j])
    TORCH.assert_equal(TORCH.ops.index_select(z[1:].conj().imag, 0, index - 1), [-4])


def test_the_profiler_sees_the_op():
    with torch.profiler.profile() as profile:
        TORCH.ops.index_select(torch.ones(2), 0, torch.tensor([1]))
    assert "jagged_ops::gather_rows" in {event.name for event in profile.events()}


@one_example_each(has_gradient, turn=2, ops_in_turn=4)
def test_compiled_autograd_after_an_eager_forward_pass(example):
    function, arrays = call_of(TORCH, example.case())
    primals = [x.requires_grad_() for x in floats(arrays)]
    compiler = torch.compile(backend="eager", fullgraph=True)
    # Later calls may take a shorter way than the first.
    for loss in [sum(y.sum() for y in floats(function(*arrays))) for _ in range(3)][::2]:
        expected = torch.autograd.grad(loss, primals, retain_graph=True)
        with torch._dynamo.compiled_autograd._enable(compiler):
            assert_close(TORCH, torch.autograd.grad(loss, primals), expected)


def test_compiled_autograd_tells_calls_apart():
    offsets, compiler = torch.tensor([0, 3]), torch.compile(backend="aot_eager", fullgraph=True)
    for reduce, correction in [("var", 0.25), ("var", 0.5), ("var", 0.75), ("std", 0.75)]:
        x = torch.tensor([1.0, 3.0, 8.0], requires_grad=True)
        y = TORCH.function(f"segment_{reduce}")(x, offsets=offsets, correction=correction)
        expected = torch.autograd.grad(getattr(x, reduce)(correction=correction), x)
        with torch._dynamo.compiled_autograd._enable(compiler):
            assert_close(TORCH, torch.autograd.grad(y, x), expected)
