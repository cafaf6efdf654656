"""The container `Jagged`: conversions, methods, arithmetic and transforms."""

import copy
import dataclasses
import io
import pickle

import jax
import numpy as np
import pyarrow as pa
import pytest
import torch
from frontends import JAX, TORCH

import ops_jax
import ops_torch

LISTS = [[3.0, 1.0], [], [4.0, 6.0, 5.0]]


def with_slack(fw):
    return fw.ops.Jagged(fw.array([np.nan, 3, 1, 4, 6, 5, np.nan]), fw.array([1, 3, 3, 6]))


@pytest.mark.parametrize(
    "lists",
    [LISTS, [], [[], []], [[1], [2, 3]], [[True], []], [[[1.0, 2.0]], [], [[3.0, 4.0]]]],
    ids=str,
)
def test_round_trips(fw, lists):
    x = fw.ops.Jagged.from_lists(lists)
    assert (len(x), x.lengths.tolist()) == (len(lists), [len(own) for own in lists])
    for same in (
        x,
        fw.ops.Jagged.from_lists([np.array(own) for own in lists], capacity=9),
        fw.ops.Jagged.from_lengths(x.values, x.lengths),
        fw.ops.Jagged.from_padded(x.to_padded(4, align="right"), x.lengths, align="right"),
        fw.ops.Jagged.from_arrow(x.to_arrow()),
        pickle.loads(pickle.dumps(x)),
        copy.deepcopy(x),
    ):
        assert repr(same.to_lists()) == repr([own.tolist() for own in same]) == repr(lists)


def test_dtypes_of_lists(fw):
    from_lists = fw.ops.Jagged.from_lists
    assert from_lists(LISTS).values.dtype == fw.lib.float32
    assert from_lists([[1]], fw.lib.bfloat16).values.dtype == fw.lib.bfloat16
    with fw.x64():
        assert from_lists([[2**62 + 1], []]).to_lists() == [[2**62 + 1], []]
        assert from_lists([[0.1]], fw.lib.float64).to_lists() == [[0.1]]
    with pytest.raises(ValueError, match=r"fit .*int8"):
        from_lists([[300]], fw.lib.int8)


@pytest.mark.parametrize(
    ("lists", "error", "message"),
    [
        ([[1], None], TypeError, r"lists\[1\] to be a list"),
        ([[1, None]], ValueError, "no None"),
        ([[[1], [2, 3]]], ValueError, "rows of one shape"),
        ([[1, 2, 3, 4]], ValueError, "capacity = 3 is too small for 4 rows"),
    ],
)
def test_bad_lists(fw, lists, error, message):
    with pytest.raises(error, match=message):
        fw.ops.Jagged.from_lists(lists, capacity=3)


def test_lists_of_other_kinds(fw):
    from_lists = fw.ops.Jagged.from_lists
    assert from_lists(iter(LISTS)).to_lists() == LISTS
    assert from_lists([[1, 2.5]]).to_lists() == [[1, 2.5]]
    with fw.x64():
        for ids in ([2**63 + 1, 5], [2**63 + 1, 2**63 + 3], [np.uint64(2**60 + 1), -5]):
            assert from_lists([ids]).to_lists() == [list(map(int, ids))]
    with pytest.raises(ValueError, match="up to 64 bits"):
        from_lists([[2**63 + 1, -5]])
    x = fw.array([1, 2, 3], "bfloat16")
    assert from_lists([x[:0], x], capacity=4).to_arrow().to_pylist() == [[], [1, 2, 3]]
    fw.assert_equal(fw.grad(lambda x: from_lists([x, x[:1]]).sum(), x), [2, 1, 1])
    with pytest.raises(ValueError, match="expected lengths to be at most 2"):
        fw.ops.Jagged.from_padded(fw.lib.ones((2, 2)), fw.array([1, 3]))


def test_slack_spoils_no_gradient_of_an_operator(fw):
    def shares(w):
        x = with_slack(fw) * w
        return (x / x.broadcast(x.sum())).sum()

    fw.assert_close(fw.grad(shares, fw.array(2.0)), 0, atol=1e-6)
    fw.assert_equal((with_slack(fw) + 1).values, [0, 4, 2, 5, 7, 6, 0])


def test_offsets_are_compared_even_if_only_values_are_used(fw):
    def total(x, y):
        return (x + y).values.sum()

    x, y = map(fw.ops.Jagged.from_lists, (LISTS, LISTS[::-1]))
    compiled = jax.jit(total) if fw is JAX else torch.compile(total, backend="aot_eager")
    fw.assert_bad_data("different offsets", lambda: compiled(x, y))


def test_ids_that_jax_would_wrap_are_refused():
    for make, lists in (("from_lists", [[2**40]]), ("from_arrow", pa.array([[2**40]]))):
        with pytest.raises(ValueError, match="jax_enable_x64 is off"):
            getattr(ops_jax.Jagged, make)(lists)


def test_arrow(fw):
    from_arrow, whole = fw.ops.Jagged.from_arrow, pa.array([[None], None, *LISTS])
    assert from_arrow(whole.slice(2)).to_lists() == LISTS
    assert from_arrow(pa.chunked_array([whole.slice(4), whole.slice(2, 2)])).lengths.tolist() == [
        3,
        2,
        0,
    ]
    assert len(from_arrow(pa.chunked_array([], whole.type))) == 0
    assert with_slack(fw).to_arrow().to_pylist() == LISTS
    for first in (0, 1):
        with pytest.raises(ValueError, match="no nulls"):
            from_arrow(whole.slice(first, 1))
    for other in (pa.array([1]), pa.array([["a"]])):
        with pytest.raises(TypeError, match="from_arrow: expected lists"):
            from_arrow(other)


def test_arrow_shares_memory(fw):
    lists = pa.array(LISTS, pa.list_(pa.float32()))
    back = fw.ops.Jagged.from_arrow(lists).to_arrow()
    assert back.values.buffers()[1].address == lists.values.buffers()[1].address


def test_nested_tensors():
    x = ops_torch.Jagged.from_lists(LISTS)
    assert ops_torch.Jagged.from_nested(x.to_nested()).values.data_ptr() == x.values.data_ptr()
    assert [own.tolist() for own in with_slack(TORCH).to_nested().unbind()] == LISTS
    assert with_slack(TORCH).to_nested().sum() == 19
    gaps = torch.nested.nested_tensor_from_jagged(x.values, x.offsets, torch.tensor([1, 0, 2]))
    assert ops_torch.Jagged.from_nested(gaps).to_lists() == [[3], [], [4, 6]]
    strided = torch.nested.nested_tensor([torch.ones(2, 3), torch.ones(1, 3)])
    assert ops_torch.Jagged.from_nested(strided).lengths.tolist() == [2, 1]
    x.values.requires_grad_()
    ops_torch.Jagged.from_nested(2 * x.to_nested()).sum().sum().backward()
    assert x.values.grad.tolist() == [2] * 5


def test_methods(fw):
    x = with_slack(fw)
    for name in "sum prod mean min max var std logsumexp median argmin argmax".split():  # noqa: SIM905
        op = getattr(fw.ops, f"segment_{name}")
        fw.assert_equal(getattr(x, name)(), fw.numpy(op(x.values, offsets=x.offsets)))
    fw.assert_equal(x.quantile(1, fill_value=-1), [3, -1, 6])
    fw.assert_equal(x.reduce(("min", "sum"))[1], [4, 0, 15])
    fw.assert_equal(x.topk(1)[0], [[3], [0], [6]])
    fw.assert_close(x.softmax().sum(), [1, 0, 1])
    fw.assert_close(x.log_softmax().map(fw.lib.exp).sum(), [1, 0, 1])
    fw.assert_equal(fw.lib.stack([x.segment_ids(), x.positions()])[:, 2:5], [[0, 2, 2], [1, 0, 1]])
    column = x.map(lambda values: values[:, None])
    fw.assert_equal(column.outer(column)[:, 0, 0], [10, 0, 77])
    heads = column.map(lambda values: values[:, None])
    fw.assert_equal((0 * heads).attention(heads, heads).sum()[:, 0, 0], [4, 0, 15])
    for found, expected in [
        (x.cumsum(reverse=True), [[4, 1], [], [15, 11, 5]]),
        (x.rank(), [[1, 0], [], [0, 2, 1]]),
        (x.argsort(), [[2, 1], [], [3, 5, 4]]),
        (x.sort(descending=True), [[3, 1], [], [6, 5, 4]]),
        ((x.rank() // 2).unique(), [[0], [], [0, 1]]),
        (x.select(fw.array([2, 0])), [LISTS[2], LISTS[0]]),
        (x.slice(-1, 1), [[1], [], [5]]),
        (x.mask((x > 1) & ~(x == 6)), [[3], [], [4, 5]]),
        (x.split(1)[1].concat(x.split(1)[0]), [[1, 3], [], [6, 5, 4]]),
        (
            column.matmul(fw.array([[[2.0]], [[0.0]], [[-1.0]]])),
            [[[6], [2]], [], [[-4], [-6], [-5]]],
        ),
        (x - x.broadcast(x.mean()), [[1, -1], [], [-1, 1, 0]]),
        (abs(-(np.float32(2) * x - 1)) / x**0 % 4, [[1, 1], [], [3, 3, 1]]),
        (12 / x.slice(0, 1), [[4], [], [3]]),
        (column * x * fw.array([1.0, 0.0]), [[[9, 0], [1, 0]], [], [[16, 0], [36, 0], [25, 0]]]),
    ]:
        assert found.to_lists() == expected
    assert x[-1].tolist() == LISTS[-1]


def test_capacity(fw):
    for capacity in (5, 9):
        x = with_slack(fw).with_capacity(capacity)
        assert (x.capacity, x.to_lists()) == (capacity, LISTS)
    fw.assert_bad_data("capacity = 4 is too small", lambda: x.with_capacity(4).values)
    sizes = [fw.ops.capacity_for(rows) for rows in range(4097)]
    assert all(rows <= size <= 1.25 * rows for rows, size in enumerate(sizes))
    assert len(set(sizes[2049:])) == 4


def test_mistakes(fw):
    x, from_lists = fw.ops.Jagged.from_lists(LISTS), fw.ops.Jagged.from_lists
    assert (x + from_lists(LISTS)).to_lists() == (2 * x).to_lists()
    for other in (from_lists([[1.0], [2.0], [3.0] * 3]), from_lists([[1.0] * 5])):
        with pytest.raises(ValueError, match="different offsets"):
            x + other
    with pytest.raises(ValueError, match="with_capacity"):
        x + x.with_capacity(6)
    with pytest.raises(TypeError, match="use broadcast"):
        x - x.mean()
    with pytest.raises(TypeError, match="concat: expected others to be a Jagged"):
        x.concat(x.values)
    with pytest.raises(TypeError, match="attention: expected keys to be a Jagged"):
        x.attention(x.values, x.values)
    with pytest.raises(TypeError, match="neither true nor false"):
        bool(x == x)
    with pytest.raises(ValueError, match="map: expected the result to have 5 entries"):
        x.map(lambda values: values[1:])
    with pytest.raises(ValueError, match="expected offsets to rise"):
        fw.ops.Jagged(x.values, x.offsets + 1).to_lists()
    with pytest.raises(dataclasses.FrozenInstanceError):
        x.values = x.values


def test_a_long_one_is_shown_in_part(fw):
    text = repr(fw.ops.Jagged.from_lists([[1] * 100] * 50 + [[2]], fw.lib.int32))
    assert text.startswith("Jagged([[1, 1, 1, ..., 1, 1, 1], [1")
    assert text.endswith("[2]], dtype=int32, capacity=5001)") and len(text) < 200


def _model(x, y):
    return (x * y).softmax().select(x.lengths % 3, capacity=9) + 1


def test_compiled(fw):
    x, y = (fw.ops.Jagged.from_lists(LISTS) for _ in range(2))
    compiled = (
        jax.jit(_model) if fw is JAX else torch.compile(_model, fullgraph=True, backend="aot_eager")
    )
    assert compiled(x, y).to_lists() == _model(x, y).to_lists()
    with pytest.raises((ValueError, fw.bad_data), match="different offsets"):
        compiled(x, fw.ops.Jagged.from_lists([[1.0], [2.0], [3.0] * 3])).to_lists()


def test_vmap(fw):
    x, y = (fw.ops.Jagged.from_lists(own) for own in (LISTS, LISTS[::-1]))
    both = fw.ops.Jagged(fw.lib.stack([x.values, y.values]), fw.lib.stack([x.offsets, y.offsets]))
    doubled = fw.vmap(lambda own: own + own)(both)
    fw.assert_equal(fw.vmap(lambda own: own.sum())(doubled), [[8, 0, 30], [30, 0, 8]])


def test_grad_and_export_in_jax():
    x = ops_jax.Jagged.from_lists(LISTS)
    gradient = jax.grad(lambda own: own.max().sum(), allow_int=True)(x)
    assert gradient.values.tolist() == [1, 0, 0, 1, 0]
    assert repr(gradient).startswith("Jagged(values=")
    program = jax.export.export(jax.jit(abs), disabled_checks=ops_jax.disabled_export_checks())(x)
    assert jax.export.deserialize(program.serialize()).call(-x).to_lists() == LISTS


def test_a_training_loop_compiles_only_a_few_times():
    rng, traces = np.random.default_rng(0), []

    @jax.jit
    def step(table, ids):
        traces.append(ids.capacity)
        return table - jax.grad(lambda own: ids.map(lambda x: own[x]).sum().sum())(table)

    table, total = JAX.lib.zeros(10), 0
    for _ in range(50):
        lists = [rng.integers(0, 10, n) for n in rng.integers(0, 40, 32)]
        total += (rows := sum(map(len, lists)))
        table = step(table, ops_jax.Jagged.from_lists(lists, capacity=ops_jax.capacity_for(rows)))
    assert table.sum() == -total and len(traces) <= 5


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_data_loaders_workers_and_saving():
    loader = torch.utils.data.DataLoader(
        LISTS, 2, num_workers=1, collate_fn=ops_torch.Jagged.from_lists
    )
    first, second = loader
    torch.save(first.to(torch.float64), file := io.BytesIO())
    loaded = torch.load(io.BytesIO(file.getvalue()))
    assert loaded.to_lists() + second.to_lists() == LISTS
    assert (loaded.values.dtype, loaded.offsets.dtype) == (torch.float64, torch.int64)
    assert first.to("meta").offsets.is_meta
