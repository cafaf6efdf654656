"""Every op through the lowering for platforms without kernels."""

import itertools
from dataclasses import replace

import jax
import jax.numpy as jnp
import pytest
from support.examples_of_ops import (
    EXAMPLES,
    assert_close,
    assert_right,
    call_of,
    one_in,
    symbolic_call,
)
from support.frontends import JAX

from ops_core._primitive import PRIMITIVES
from ops_core._primitives.embedding.bags import Bags
from ops_core._primitives.embedding.squares import gradient_squares
from ops_jax._backend import JAX as XP
from ops_jax._portable import LOWERINGS
from ops_jax.platforms import portable_lowering
from parity import _compat, _frameworks
from parity._ops import OPS
from parity._runner import Tally, check_case
from parity._tree import floats, leaves, with_floats

# Ops of every family, each in a scenario that is hard for it.
SAMPLE = {
    "segment_sum": "bfloat16",
    "segment_prod": "special",
    "segment_max": "ties",
    "segment_std": "float64",
    "segment_logsumexp": "special",
    "segment_argmin": "special",
    "segment_log_softmax": "special",
    "segment_cumsum": "threads-giant",
    "gather_reduce": "ties",
    "gather_dot": "float16",
    "group_by": "plain",
    "invert_permutation": "plain",
    "segment_argsort": "special",
    "segment_topk": "ties",
    "jagged_unique": "int32",
    "lengths_to_offsets": "plain",
    "jagged_to_padded": "plain",
    "jagged_select": "plain",
    "jagged_slice": "uint8",
    "jagged_mask": "bool",
    "jagged_concat": "plain",
    "keyed_jagged_index_select_dim1": "plain",
    "permute_multi_embedding": "plain",
    "jagged_matmul": "bfloat16",
    "jagged_attention": "special",
    "embedding.lookup": "bfloat16",
    "tables.lookup": "plain",
    "tables.quantize": "plain",
    "tables.update": "float16",
    "compat.fbgemm.asynchronous_exclusive_cumsum": "int64",
    "compat.fbgemm.expand_into_jagged_permute": "plain",
    "compat.fbgemm.block_bucketize_sparse_features": "plain",
}
ALL_OPS = [*OPS, *_compat.OPS]


def examples(*quick, condition=lambda op: True):
    """Every example, of which the first of each op in `quick` is not slow."""
    firsts = [next(e for e in EXAMPLES if e.op.name == name) for name in quick]
    params = [
        pytest.param(e, marks=[] if e in firsts else pytest.mark.slow)
        for e in EXAMPLES
        if condition(e.op)
    ]
    return pytest.mark.parametrize("example", params, ids=str)


def quick_cases(name):
    entries = [replace(op, peers=()) for op in ALL_OPS if op.name == name]
    return [case for op in entries for case in op.cases("quick", 0)]


def sampled_cases(name):
    """One for each entry of the op."""
    chosen = [case for case in quick_cases(name) if case.draw.scenario.name == SAMPLE[name]]
    return list({id(case.op): case for case in chosen}.values())


def assert_parity(cases):
    tally = Tally()
    for case in cases:
        check_case(case, [_frameworks.load("jax", portable=True)], tally, every_mode=False)
    assert tally.failures == []
    assert tally.cases > 0


def with_gradients(function, op):
    def both(*arrays):
        if not op.gradient or not floats(arrays):
            return function(*arrays), []
        primals = floats(arrays)
        outputs, pull_back = jax.vjp(lambda *x: floats(function(*with_floats(arrays, x))), *primals)
        return function(*arrays), pull_back([jnp.ones_like(y) for y in outputs])

    return both


def test_every_primitive_has_a_lowering():
    assert set(PRIMITIVES.values()) - set(LOWERINGS) == set()


@pytest.mark.parametrize("name", one_in(2, SAMPLE))
def test_sample_of_parity(name):
    assert_parity(sampled_cases(name))


@pytest.mark.slow
@pytest.mark.parametrize("name", dict.fromkeys(op.name for op in ALL_OPS))
def test_parity(name):
    assert_parity(quick_cases(name))


def test_every_primitive_lowers_for_tpu_without_a_custom_call():
    """Other ops than those of the sample are tried for as long as some primitive is missing."""
    missing = set(PRIMITIVES)
    few_rows = jax.grad(lambda table: JAX.ops.index_select(table, 0, jnp.arange(3)).sum())
    curvature = jax.jacrev(jax.jacrev(lambda x: JAX.ops.segment_prod(x, jnp.zeros(3, "int32"), 1)))
    traces = [jax.jit(few_rows).trace(jnp.ones(5000)), jax.jit(curvature).trace(jnp.ones(3))]
    bags = Bags(jnp.arange(2), jnp.arange(2), None, "0", "sum", "norm")
    traces.append(
        jax.jit(lambda g: gradient_squares(XP, bags, [(3, 1)], g)).trace(jnp.ones((1, 1)))
    )
    sampled = [case for name in SAMPLE for case in sampled_cases(name)]
    # Each op's first variant comes before any op's second, as it is likelier to call a new one.
    by_op = [list(same) for _, same in itertools.groupby(EXAMPLES, lambda x: x.op.name)]
    in_turns = itertools.chain.from_iterable(itertools.zip_longest(*by_op))
    others = (example.case() for example in in_turns if example and missing)

    def trace(case):
        function, arrays = call_of(JAX, case)
        return jax.jit(with_gradients(function, case.op)).trace(*arrays)

    for traced in itertools.chain(traces, map(trace, sampled), map(trace, others)):
        program = str(traced.jaxpr)
        if new := {name for name in missing if f"jagged_ops_{name}[" in program}:
            missing -= new
            assert "custom_call" not in traced.lower(lowering_platforms=("tpu",)).as_text()
    assert missing == set()


@examples(
    "segment_max",
    "jagged_matmul",
    "jagged_attention",
    "jagged_concat",
    condition=lambda op: not op.in_place,
)
def test_batch_axes_broadcast(example):
    """The outer axis has two sets of indices, and the inner one two sets of floats."""
    case = example.case()
    function, arrays = call_of(JAX, case)
    outer = [0 if x.dtype.kind == "i" else None for x in arrays]
    inner = [0 if x.dtype.kind == "f" else None for x in arrays]
    slack = {"offsets": lambda x: 0 * x, "segment_ids": lambda x: 0 * x - 1}
    # All rows of the second element are slack, so its loops are shorter than the first's.
    emptied = leaves(
        case.args | {n: jax.tree.map(slack[n], case.args[n]) for n in slack if n in case.args}
    )
    if example.op.name.startswith("keyed"):
        emptied = arrays
    stacked = [
        jnp.stack([other, x]) if o == 0 else jnp.stack([x, -2 * x]) if i == 0 else x
        for x, other, o, i in zip(arrays, emptied, outer, inner)
    ]
    mapped = with_gradients(function, example.op)
    for axes in (inner, outer):
        mapped = jax.vmap(mapped, tuple(axes), axis_size=2)
    mapped = jax.jit(mapped)
    expected = mapped(*stacked)
    with portable_lowering():
        assert_close(JAX, mapped(*stacked), expected)


@examples("segment_softmax", "jagged_matmul", "jagged_attention", "jagged_select")
def test_one_export_serves_every_size(example):
    function, specs, calls = symbolic_call(example)
    with portable_lowering():
        jitted = jax.jit(with_gradients(function, example.op))
        exported = jax.export.export(jitted, platforms=["cpu", "tpu"])(*specs)
    case, arrays = calls[-1]
    assert_right(JAX, case, exported.call(*arrays)[0])
