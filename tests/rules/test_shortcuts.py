"""From its third call with one kind of arguments, an eager torch op takes the fast path."""

import gc
import logging
import re
import sys
import weakref
from functools import partial

import pytest
import torch
import torch.utils.checkpoint
from rules.test_cost import lookup, table_and_ids
from support.cost_checks import batch_of_calls
from support.examples_of_ops import assert_same, call_of, every_example, has_gradient, resized_cases
from support.frontends import TORCH
from support.torch_calls import Recorder, train
from torch.utils._python_dispatch import TorchDispatchMode

from ops_core._backend import Backend
from ops_torch._dispatch.launch import launch
from ops_torch._fast_path import shortcuts, tracer
from ops_torch.compat import fbgemm
from parity._tree import floats

ops = TORCH.ops
X, IDS, OFFSETS = (
    torch.arange(12.0).reshape(6, 2),
    torch.tensor([2, 0, 2, 1, 0, 2]),
    torch.tensor([0, 2, 6]),
)
CALLS = {
    "sum": lambda x: ops.segment_sum(x, IDS, 3),
    "sum by offsets": lambda x: ops.segment_sum(x, offsets=OFFSETS),
    "sum of numbers": lambda x: ops.segment_sum(x.flatten()[:6], IDS, num_segments=3),
    "select": lambda x: ops.index_select(x, 0, IDS),
    "bag": lambda x: ops.gather_reduce(x, IDS, offsets=OFFSETS),
    "softmax": lambda x: ops.segment_softmax(x, offsets=OFFSETS),
    "jagged_select": lambda x: ops.jagged_select(x, OFFSETS, IDS[3:5], capacity=6)[0],
}

# The ops that take the fast path, in each of their examples whose name starts like this. Those in
# the first list take it in training too, forward and backward.
FAST_IN_TRAINING = """
    gather_dot gather_reduce-offsets-sum gather_reduce-ids-sum gather_reduce-offsets-min
    index_select scatter-max scatter-amin scatter-sum scatter-add
    segment_sum segment_min segment_max segment_softmax segment_log_softmax segment_cumsum
    segment_broadcast jagged_to_padded-left jagged_to_padded-right-False padded_to_jagged-left
    padded_to_jagged-right-False jagged_select jagged_slice-True jagged_mask jagged_outer
"""
FAST_WITHOUT_GRADIENTS = """
    gather_reduce-ids-max gather_reduce-ids-mean gather_reduce-offsets-mean scatter-mul scatter-mean
    segment_prod segment_mean segment_var segment_std segment_logsumexp segment_argmin
    segment_argmax segment_argsort segment_topk segment_quantile segment_median group_by
    invert_permutation jagged_unique lengths_to_offsets offsets_to_segment_ids offsets_to_positions
    jagged_matmul jagged_attention-plain jagged_attention-hstu
"""
# These forms of the listed ops broadcast, transpose or divide with the framework's own ops.
SLOW_FORMS = "max-sharedchannels", "mean-sharedchannels", "headfilter"


def is_fast(example, trains):
    if any(form in str(example) for form in SLOW_FORMS):
        return False
    names = (FAST_IN_TRAINING + ("" if trains else FAST_WITHOUT_GRADIENTS)).split()
    return str(example).startswith(tuple(names))


class Watching(TorchDispatchMode):
    """Under any mode, ops run as written."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return func(*args, **(kwargs or {}))


def warmed(call, *args):
    for _ in range(3):
        call(*args)
    return call


def code_run(step):
    codes = set()
    sys.setprofile(lambda frame, *_: codes.add(frame.f_code))
    try:
        step()
    finally:
        sys.setprofile(None)
    return codes


def runs_python(step):
    """Whether any op or derivative rule runs as written."""
    return any("ops_core" in code.co_filename for code in code_run(step))


@every_example(has_gradient)
def test_a_step_leaves_no_tensor_to_the_garbage_collector(example):
    """A cycle would hold a layer's activations for many steps, and a GPU would run out."""
    step = warmed(partial(train, *call_of(TORCH, example.case())))
    gc.collect(0)
    gc.set_debug(gc.DEBUG_SAVEALL)
    try:
        step()
        gc.collect(0)
        assert not any(isinstance(x, torch.Tensor) for x in gc.garbage)
    finally:
        gc.set_debug(0)
        gc.garbage.clear()


def test_the_tracer_says_what_it_does_about_each_method_of_a_back_end():
    assert {name for name in vars(Backend) if name[0] != "_"} <= set(vars(tracer.Recorder))


def test_the_reason_for_no_recipe_is_logged(caplog):
    with caplog.at_level(logging.DEBUG, shortcuts.__name__):
        warmed(ops.segment_sum, torch.ones(6, 13), IDS)  # It reads the number of segments.
    assert "has no recipe" in caplog.text and "in id_count" in caplog.text


@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("trains", [False, True])
def test_no_op_or_rule_runs_in_python(name, trains):
    def step():
        return TORCH.grad(CALLS[name], X) if trains else CALLS[name](X)

    assert not runs_python(warmed(step))
    with Watching():
        assert runs_python(step)


@pytest.mark.parametrize(
    "call",
    [
        lambda: ops.jagged_matmul(X, OFFSETS, X[:4].view(2, 2, 2).mT),
        lambda: ops.jagged_attention(*[X[:, None]] * 3, OFFSETS, causal=True),
    ],
    ids=["matmul", "attention"],
)
def test_matrix_ops_take_the_fast_path_except_under_autocast(call):
    assert not runs_python(warmed(call))
    with torch.autocast("cpu"):
        assert warmed(call)().dtype == torch.bfloat16
    assert call().dtype == torch.float32


@every_example()
def test_the_listed_ops_take_the_fast_path_with_the_same_bits_at_every_size(example, caplog):
    caplog.set_level(logging.DEBUG, shortcuts.__name__)  # A failure then shows the reason.
    for trains in {False, has_gradient(example.op)}:
        for case in [*resized_cases(example), example.case(segments=1), example.case(segments=5)]:
            step = partial(train, *call_of(TORCH, case), trains)
            with Watching():
                expected = step()
            outcome = warmed(step)()
            assert_same(TORCH, outcome, expected)
            assert [y.requires_grad for y in outcome[0]] == [y.requires_grad for y in expected[0]]
        assert not (is_fast(example, trains) and runs_python(step))


@pytest.mark.parametrize("name", ["index_select", "sum"])
def test_no_rule_runs_in_python_for_a_table_that_a_vmap_shares(name):
    table, ids = table_and_ids(TORCH, 5)
    mapped = partial(torch.vmap(lookup(TORCH, name), (None, 0)), table.requires_grad_())
    warmed(lambda: mapped(ids).sum().backward())
    y = mapped(ids)
    assert "JaggedShortcut" in y.grad_fn.name()
    assert not runs_python(y.sum().backward)


@every_example()
def test_the_fast_path_gives_the_same_bits_under_vmap(example):
    for size in (3, 1, 2):
        function, stacks = batch_of_calls(example, "cpu", size)
        shared = [x.is_floating_point() and not example.op.in_place for x in stacks]
        axes = tuple(None if is_shared and not all(shared) else 0 for is_shared in shared)
        arrays = [x[0] if axis is None else x for x, axis in zip(stacks, axes)]

        def step(function=function, arrays=arrays, axes=axes):
            return train(torch.vmap(function, axes), arrays, has_gradient(example.op))

        with Watching():
            expected = step()
        assert_same(TORCH, warmed(step)(), expected)
    # Along another `dim`, ids are shared along only some of the batch axes, which has no recipe.
    if is_fast(example, trains=False) and example.variant.get("dim", 0) == 0:
        mapped = partial(torch.vmap(function, axes), *arrays)
        assert launch.__code__ not in code_run(warmed(mapped))


@every_example()
def test_errors_keep_their_words(example):
    function, arrays = call_of(TORCH, example.case())
    is_slow = runs_python(warmed(partial(function, *arrays)))
    assert not (is_slow and is_fast(example, trains=False))
    for position, x in enumerate(arrays):
        changes = [x[:-1], x[:1], x[:0], torch.cat([x, x])] if x.ndim else []
        is_table = x.is_floating_point() or (x.dtype == torch.uint8 and x.ndim == 2)
        for changed in changes + ([] if is_table else [x * -7]):
            bad = [*arrays[:position], changed, *arrays[position + 1 :]]
            try:
                with Watching():
                    expected = function(*bad)
            except (ValueError, TypeError) as error:
                with pytest.raises(type(error), match=re.escape(str(error))):
                    function(*bad)
            else:
                assert_same(TORCH, function(*bad), expected)


def test_keys_are_permuted_without_python_at_any_total():
    def permute(order, lengths):
        lengths = torch.tensor(lengths)
        total, values = int(lengths[order].sum()), torch.arange(lengths.sum())
        return fbgemm.permute_2D_sparse_data(torch.tensor(order), lengths, values, None, total)

    warmed(permute, [1, 0], [[1, 2], [0, 1]])
    found = []
    assert not runs_python(lambda: found.extend(permute([2, 0, 2, 1], [[1, 0], [0, 0], [1, 1]])))
    assert found[1].tolist() == [1, 2, 0, 1, 2]
    with pytest.raises(ValueError, match=r"lengths\[3\] = -1 is negative"):
        permute([0], [[1, 2], [4, -1]])


def test_sizes_and_scalars_follow_their_values():
    for count, fill in [(4, 1.0), (5, 1.0), (6, 1.0), (7, 1.0), (7, 2.0), (7, 0.0), (7, -0.0)] * 3:
        last = ops.segment_mean(X, IDS, count, fill_value=fill)[3:]
        assert_same(TORCH, last, torch.full((count - 3, 2), fill))
    for count, error in [(-1, ValueError), (True, TypeError), (2**70, ValueError)]:
        with pytest.raises(error, match="segment_mean: expected num_segments"):
            ops.segment_mean(X, IDS, count, fill_value=1.0)
    warmed(lambda: ops.segment_sum(X, num_segments=2, offsets=OFFSETS))
    with pytest.raises(ValueError, match="one more than num_segments"):
        ops.segment_sum(X, num_segments=3, offsets=OFFSETS)


def test_what_is_no_plain_tensor_runs_as_written():
    select = warmed(CALLS["select"], X)
    expected = X[IDS]
    assert torch.equal(select(torch.complex(X, X).conj().imag), -expected)
    assert torch.equal(torch.vmap(select)(X[None])[0], expected)
    assert torch.equal(TORCH.jvp(select, X, X), expected)
    with torch.autograd.forward_ad.dual_level():
        dual = select(torch.autograd.forward_ad.make_dual(X, 2 * X))
        assert torch.equal(torch.autograd.forward_ad.unpack_dual(dual).tangent, 2 * expected)
    with Recorder() as recorder:
        select(X)
    assert list(recorder.calls) == ["gather_rows_v1"]
    with pytest.raises(TypeError, match="dense"):
        select(X.to_sparse())
    with pytest.raises(ValueError, match="one device"):
        select(X.to("meta"))


def test_autograd_keeps_its_guards():
    def forward(x, ids):
        return ops.index_select(x, 0, ids)

    x, ids = X.clone().requires_grad_(), IDS.clone()
    y = warmed(forward, x, ids)(x, ids)
    with torch.no_grad():
        assert not any(forward(x, ids).requires_grad for _ in range(3))
    ids += 1
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_a_graph_is_freed_with_its_result():
    x = X.clone().requires_grad_()
    warmed(CALLS["softmax"], x)
    before = sys.getrefcount(x), sys.getrefcount(OFFSETS)
    for _ in range(5):
        CALLS["softmax"](x)
    assert (sys.getrefcount(x), sys.getrefcount(OFFSETS)) == before


@pytest.mark.parametrize("changing", ["width", "fill"])
def test_recipes_that_are_dropped_are_freed(changing, monkeypatch):
    alive, attacher = weakref.WeakSet(), shortcuts._attacher
    monkeypatch.setattr(
        shortcuts, "_attacher", lambda backward: alive.add(backward) or attacher(backward)
    )
    for i in range(1, 400):
        width, fill = (i, 0.0) if changing == "width" else (2, i / 2)
        x = torch.ones(6, width, requires_grad=True)
        for _ in range(3):
            y = ops.segment_max(x, IDS, 3, fill_value=fill)
            y.sum().backward()
    assert "JaggedShortcut" in y.grad_fn.name()
    assert 0 < len(alive) <= 256  # An op keeps no more.


@pytest.mark.parametrize("name", CALLS)
def test_second_derivatives_on_the_fast_path(name):
    x = X.double().sin().requires_grad_()
    assert torch.autograd.gradgradcheck(lambda x: floats([CALLS[name](x)])[0].sin(), x)


def test_checkpointing_recomputes_what_it_saved():
    """No other test has this shape, so the first call has no recipe and the next one would."""
    x, ids = torch.randn(5, 7, 11, requires_grad=True), torch.tensor([0, 0, 2, 1, 2])

    def loss(x):
        return TORCH.ops.segment_softmax(x, ids, 3).square().sum()

    saving = torch.utils.checkpoint.checkpoint(loss, x, use_reentrant=False)
    assert torch.equal(*(torch.autograd.grad(y, x)[0] for y in (saving, loss(x))))


def test_lazily_negated_integers_keep_their_sign():
    x, ids = torch._neg_view(torch.arange(3)), torch.tensor([0, 0, 1])
    assert [TORCH.ops.segment_sum(x, ids, 2).tolist() for _ in range(3)] == [[-1, -2]] * 3
