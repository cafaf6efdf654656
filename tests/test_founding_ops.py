"""Faults that other libraries have shipped in these ops, with the right values."""

import re

import jax
import numpy as np
import pytest
import torch
from frontends import TORCH
from hypothesis import given
from hypothesis import strategies as st
from torch._dynamo.testing import CompileCounterWithBackend
from torch.fx.experimental.proxy_tensor import make_fx

V, O, IDS = [1.0, 2, 3, 4, 5], [0, 2, 2, 5], [0, 0, 2, 2, 2]  # noqa: E741
KEYS, WIDTHS, GROUPS = [["a", "b"], ["c"]], [[2, 1], [3]], [["c", "a"], ["a", "b", "a"], ["c"]]


@pytest.mark.parametrize(
    ("reduce", "expected"), [("max", [0, 2.31, 1.77, 0]), ("min", [2.62, 0, 0, 2.67])]
)
def test_compiled_extremes_in_bfloat16_have_eager_gradients(fw, reduce, expected):
    x, index = fw.array([0.3, 0.7, 1.1, 0.2], "bfloat16"), fw.array([0, 0, 1, 1])

    def function(x):
        return fw.ops.scatter(fw.lib.sin(x) * 1.7 + x, index, 0, 2, reduce)

    fw.assert_close(fw.grad(fw.compile(function), x), expected, rtol=0.01)


def test_the_fill_takes_no_part(fw):
    fw.assert_equal(fw.ops.scatter(-fw.array(V), fw.array(IDS), reduce="max"), [-1, 0, -3])
    gradient = fw.grad(
        lambda x: fw.ops.scatter(x, fw.array([0, 0]), reduce="max"), fw.array([0.0, -1])
    )
    fw.assert_equal(gradient, [1, 0])


def test_any_takes_the_last_row(fw):
    def function(x):
        return fw.ops.scatter(x, fw.array([2, 0, 2, 0, 0]), reduce="any")

    fw.assert_equal(function(fw.array(V)), [5, 0, 3])
    fw.assert_equal(fw.grad(function, fw.array(V)), [0, 0, 1, 0, 1])


def test_scatter_refuses(fw):
    values = fw.array(V)
    with pytest.raises(
        ValueError, match=r"scatter: expected reduce to be 'sum', .* but got 'median'"
    ):
        fw.ops.scatter(values, fw.array(IDS), reduce="median")
    with pytest.raises(ValueError, match=r"scatter: expected dim to be in \[-1, 1\), but got 1"):
        fw.ops.scatter(values, fw.array(IDS), 1)
    for size in (0, 2):
        fw.assert_bad_data(
            r"scatter: index\[0\] = 2 is",
            lambda n=size: fw.ops.scatter(values, fw.array([2] * 5), 0, n),
        )


@pytest.mark.parametrize(
    ("index", "gradient"), [([2], [0, 0, 1]), ([2, 2, 0], [1, 0, 2]), (1, [0, 1, 0])]
)
def test_index_select_gradients(fw, index, gradient):
    index = fw.array(index)
    for wrap in (lambda f: f, fw.compile):
        function = wrap(lambda x: fw.ops.index_select(x, 0, index))
        fw.assert_equal(fw.grad(function, fw.array([1.0, 2, 3])), gradient)


@pytest.mark.parametrize(
    ("x", "index"), [(7.0, 0), (7.0, [0]), ([7.0], 0), ([7.0], [0, 0]), ([[1.0, 2]], 0)]
)
def test_index_select_of_scalars_is_torchs(fw, x, index):
    expected = torch.ops.aten.index_select(torch.tensor(x), 0, torch.tensor(index))
    fw.assert_equal(fw.ops.index_select(fw.array(x), 0, fw.array(index)), expected.numpy())


@pytest.mark.parametrize(("shape", "index"), [((3,), [2, 2, 0]), ((3,), 1), ((1,), [0]), ((), 0)])
def test_index_select_reads_nothing_back(shape, index):
    def train(x, index):
        return torch.func.grad(lambda x: TORCH.ops.index_select(x, 0, index).sum())(x)

    graph = make_fx(train, tracing_mode="symbolic")(torch.ones(shape), torch.tensor(index))
    assert "jagged_ops.segment_reduce" in graph.code
    assert not re.search(r"aten\.(_local_scalar_dense|item|_assert)", graph.code)


@pytest.mark.parametrize("bad", [3, -1, -2, 2**30])
def test_indices_out_of_range(fw, bad):
    index, message = fw.array([bad]), rf"\[0\] = {bad} is outside \[0, 3\)"
    fw.assert_bad_data(
        "index_select: index" + message, lambda: fw.ops.index_select(fw.array(V[:3]), 0, index)
    )
    fw.assert_bad_data(
        "scatter: index" + message, lambda: fw.ops.scatter(fw.array([1.0]), index, 0, 3)
    )
    args = fw.array(V), fw.array([2, 0, 3]), fw.array(O), index, 3
    fw.assert_bad_data(
        "dim1: indices" + message, lambda: fw.ops.keyed_jagged_index_select_dim1(*args)
    )


def test_the_first_bad_position_is_named_among_threads(fw):
    index = np.zeros(400_000, np.int32)
    index[[150_001, 150_002, 399_999]] = 9
    table = fw.array(np.ones((2, 4), np.float32))
    fw.assert_bad_data(r"\[150001\] = 9", lambda: fw.ops.index_select(table, 0, fw.array(index)))


def test_complex_rows_have_gradients():
    x = torch.randn(3, 2, dtype=torch.complex128, requires_grad=True)
    assert torch.autograd.gradcheck(
        lambda x: TORCH.ops.index_select(x, 0, torch.tensor([2, 2, 0])), x
    )


def _keyed_inputs(batch):
    lengths = torch.arange(2 * batch) % 3
    offsets = torch.cat([lengths.new_zeros(1), lengths.cumsum(0)])
    return torch.arange(float(offsets[-1] + 1000)), lengths, offsets, torch.tensor([3, 0, 0])


@pytest.mark.parametrize("unbacked", [False, True])
def test_keyed_select_is_one_graph_for_every_batch_size(unbacked):
    def select(values, lengths, offsets, indices, batch_size):
        if unbacked:
            lengths = lengths[lengths >= 0]
        return TORCH.ops.keyed_jagged_index_select_dim1(
            values, lengths, offsets, indices, batch_size
        )

    counter = CompileCounterWithBackend("inductor")
    compiled = torch.compile(select, backend=counter, fullgraph=True, dynamic=True)
    for batch in range(4, 16):
        torch.testing.assert_close(
            compiled(*_keyed_inputs(batch), batch), select(*_keyed_inputs(batch), batch)
        )
    assert counter.frame_count == 1


def test_keyed_select_without_keys_or_indices(fw):
    none = fw.array([], "int32")
    values, lengths = fw.ops.keyed_jagged_index_select_dim1(
        fw.array(V), none, fw.array([0]), fw.array([4]), 0
    )
    assert (values.shape, lengths.shape) == ((0,), (0,))
    values, lengths = fw.ops.keyed_jagged_index_select_dim1(
        fw.array(V), fw.array([2, 0, 3]), fw.array(O), none, 3
    )
    assert (values.shape, lengths.shape) == ((0,), (0,))


def test_keyed_select_refuses(fw):
    def select(lengths, offsets, batch_size, **options):
        args = fw.array(V), fw.array(lengths), fw.array(offsets), fw.array([0, 0])
        return fw.ops.keyed_jagged_index_select_dim1(*args, batch_size, **options)

    with pytest.raises(
        ValueError, match="lengths to have a multiple of batch_size = 2 entries, but got 5"
    ):
        select([1] * 5, range(6), 2)
    fw.assert_bad_data(r"lengths\[1\] = -1 is negative", lambda: select([2, -1, 4], O, 3))
    fw.assert_bad_data(r"lengths\[1\] = 1 does not match", lambda: select([2, 1, 2], O, 3))
    message = "selected_lengths_sum = 3 is too small for 4 rows"
    fw.assert_bad_data(message, lambda: select([2, 0, 3], O, 3, selected_lengths_sum=3))


@pytest.mark.parametrize("threads", [1, 2, 8])
def test_regroup_equals_slicing_on_every_run(threads):
    first, second = torch.randn(2, 40_000, 3).unbind()
    a, b = first[:, :2], first[:, 2:]
    expected = [torch.cat([second, a], 1), torch.cat([a, b, a], 1), second]
    before = torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        for _ in range(20):
            assert all(
                map(
                    torch.equal,
                    TORCH.ops.regroup_keyed_tensor([first, second], KEYS, WIDTHS, GROUPS),
                    expected,
                )
            )
    finally:
        torch.set_num_threads(before)


@pytest.mark.parametrize(
    ("groups", "expected"), [(GROUPS, [3, 3, 1, 2, 2, 2]), ([["b"]], [0, 0, 1, 0, 0, 0])]
)
def test_regroup_gradients(fw, groups, expected):
    def total(x):
        return sum(
            y.sum() for y in fw.ops.regroup_keyed_tensor([x[:, :3], x[:, 3:]], KEYS, WIDTHS, groups)
        )

    fw.assert_equal(fw.grad(total, fw.array(np.ones((2, 6), np.float32))), [expected] * 2)


def test_regroup_promotes_mixed_floats(fw):
    embs = [fw.array([[1, 2, 3]], "bfloat16"), fw.array([[4, 5, 6]], "float16")]
    (out,) = fw.ops.regroup_keyed_tensor(embs, KEYS, WIDTHS, [["c", "b"]])
    assert fw.numpy(out).dtype == np.float32
    fw.assert_equal(out, [[4, 5, 6, 3]])


def test_regroup_refuses(fw):
    x, regroup = fw.array(np.ones((2, 3), np.float32)), fw.ops.regroup_keyed_tensor
    with pytest.raises(ValueError, match=r"groups\[0\] names 'z'"):
        regroup([x, x], KEYS, WIDTHS, [["z"]])
    with pytest.raises(ValueError, match="'a' more than once"):
        regroup([x, x], [["a", "b"], ["a"]], WIDTHS, [["b"]])
    with pytest.raises(ValueError, match=r"pooled_embs\[1\] to have 2 entries, the batch size"):
        regroup([x, x[:1]], KEYS, WIDTHS, GROUPS)
    with pytest.raises(ValueError, match=r"pooled_embs\[1\] to have 3 columns"):
        regroup([x, x[:, :2]], KEYS, WIDTHS, GROUPS)
    plan = fw.ops.kt_regroup_arguments(x, KEYS, WIDTHS, GROUPS)
    fw.assert_bad_data(
        r"in_shapes\[1\] = 3", lambda: fw.ops.permute_multi_embedding([x, x[:, :2]], *plan)
    )
    for rows, message in [
        (
            [[0, 0, 0, 0, 2, 0], [0, 0, 0, 1, 2, 0]],
            r"permutes\[1\] writes column 1, which an earlier",
        ),
        ([[0, 0, 2, 0, 2, 0]], r"permutes\[0\] reaches column 3 of a tensor that has 3"),
        ([[0, 0, 0, 0, -1, 0]], "negative length"),
    ]:
        args = [x], fw.array(rows), fw.array([3]), fw.array([4]), [4]
        fw.assert_bad_data(message, lambda args=args: fw.ops.permute_multi_embedding(*args))


@given(
    groups=st.lists(
        st.lists(st.sampled_from("abc"), min_size=1, max_size=5), min_size=1, max_size=4
    )
)
def test_regroup_arguments_are_fbgemms(fw, groups):
    import fbgemm_gpu  # noqa: F401

    *expected, widths = torch.ops.fbgemm.kt_regroup_arguments(torch.ones(1), KEYS, WIDTHS, groups)
    *arrays, our_widths = fw.ops.kt_regroup_arguments(fw.array([1.0]), KEYS, WIDTHS, groups)
    assert our_widths == widths
    for ours, theirs in zip(arrays, expected, strict=True):
        np.testing.assert_array_equal(fw.numpy(ours), theirs.numpy(), strict=True)


def test_the_cached_routes_survive_their_callers():
    x, groups = torch.ones(1, 3), [["b", "b", "c"]]
    with torch.inference_mode():
        TORCH.ops.regroup_keyed_tensor([x, x], KEYS, WIDTHS, groups)
    TORCH.ops.kt_regroup_arguments(x, KEYS, WIDTHS, groups)[0].zero_()
    gradient = TORCH.grad(
        lambda x: TORCH.ops.regroup_keyed_tensor([x, x], KEYS, WIDTHS, groups)[0], x
    )
    TORCH.assert_equal(gradient, [[1, 1, 3]])


def test_subnormals_are_kept_and_the_threads_mode_is_restored(fw):
    tiny = np.full((70_000, 8), 1e-42, np.float32)
    sums = fw.ops.scatter(
        fw.array(tiny), fw.array(np.arange(70_000, dtype=np.int32) // 2), 0, 35_000
    )
    fw.assert_equal(sums, tiny[::2] * 2)
    assert np.asarray(jax.jit(lambda x: x + x)(tiny)).max() == 0  # XLA still flushes its own.
