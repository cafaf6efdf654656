"""Where tables go by their size, and the bytes that a step then moves. Nothing is timed."""

from pathlib import Path

import jax
import numpy as np
import pytest
from devices.test_processes import run_ranks
from flax import nnx
from jax.extend import core
from support.traffic import CASES, COUNTED_ON, SIZE, TABLES, WIDTH

from ops_jax import distributed, embedding, nn

MEBIBYTE = 2**20 // (4 * WIDTH)  # In rows.


def holders(mebibytes, devices, placement="auto", **options):
    shapes = {str(i): (size * MEBIBYTE, WIDTH) for i, size in enumerate(mebibytes)}
    sharding = distributed.Sharding(shapes, devices, placement=placement, **options)
    held = [{piece.table for piece in sharding.pieces(d)} for d in range(devices)]
    return [[d for d in range(devices) if name in held[d]] for name in shapes]


def test_only_tables_that_would_unbalance_the_devices_are_split():
    assert holders([1000, 1000, 1, 1], 2) == [[0], [1], [0], [1]]
    assert holders([1, 1000, 100], 2) == [[1], [0, 1], [0]]
    assert holders([1000] * 3, 2) == [[0, 1], [0], [1]]
    assert holders([1000, 30], 64) == [list(range(64)), [0]]
    assert holders([1000, 1000], 2, {"0": 0, "1": "auto"}) == [[0], [1]]


def test_whole_tables_even_out_the_columns_to_look_up():
    features = {"a": "0", "b": "0", "c": "0", "d": "1", "e": "2", "f": "3"}
    assert holders([4, 4, 4, 4], 2, features=features) == [[0], [1], [1], [1]]


@pytest.mark.parametrize("devices", [2, 8, 64])
def test_no_device_holds_much_more_than_its_share(devices):
    rng = np.random.default_rng(devices)
    for count in (1, 5, 26, 200):
        sizes, loads = np.ceil(rng.lognormal(5, 2, count)).astype(int).tolist(), np.zeros(devices)
        for size, held in zip(sizes, holders(sizes, devices)):
            loads[held] += size / len(held)
        assert loads.max() <= max(1.25 * loads.mean(), loads.mean() + 32)


def test_the_bytes_of_a_step_in_torch(tmp_path):
    got = run_ranks("traffic_rank.py", tmp_path, count=COUNTED_ON)
    for name in got[0]:
        case, steps = CASES[name], [on_rank[name] for on_rank in got]
        # A header and perhaps the sizes; the ids, the rows and their gradient; and a verdict.
        assert list(map(len, steps)) == [5 if name == "Whole, pooled" else 6] * COUNTED_ON
        assert max(sum(sent[:-4]) + sent[-1] for sent in steps) < 2000
        total = sum(sum(sent[-4:-1]) for sent in steps)
        assert total == COUNTED_ON * TABLES * case.bytes_on(COUNTED_ON), name


def bytes_in(jaxpr, names):
    own = [x.aval for e in jaxpr.eqns if e.primitive.name.startswith(names) for x in e.invars]
    inner = [bytes_in(x, names) for x in core.subjaxprs(jaxpr)]
    return sum(x.size * x.dtype.itemsize for x in own) + sum(inner)


@pytest.mark.parametrize("name", [name for name, x in CASES.items() if x.framework == "jax"])
def test_the_bytes_of_a_step_in_jax(name):
    case, mesh = CASES[name], jax.make_mesh((COUNTED_ON,), ("x",), devices=jax.devices()[:4])
    shapes = {str(i): (case.rows, WIDTH) for i in range(TABLES)}
    options = {"mesh": mesh, "axis": "x", "placement": case.placement, "rngs": nnx.Rngs(0)}
    tables = nn.ShardedEmbeddingTables(
        shapes, embedding.SGD(0.1), init=nnx.initializers.zeros, **options
    )
    sizes = TABLES * SIZE * case.each, TABLES * SIZE + 1
    batch = [np.zeros((COUNTED_ON, size), np.int32) for size in sizes]
    step = nnx.jit(nn.value_and_grad(lambda tables, *batch: tables(*batch).sum()))
    jaxpr = step.trace(tables, *batch).traced.jaxpr.jaxpr
    sent = bytes_in(jaxpr, "all_to_all") * (COUNTED_ON - 1) / COUNTED_ON
    assert 0 <= sent - TABLES * case.bytes_on(COUNTED_ON) < 100
    assert 0 <= bytes_in(jaxpr, ("psum", "pmax")) - 4 * sum(sizes) < 100


def test_the_manual_has_these_formulas():
    page = (Path(__file__).parents[2] / "docs/distributed.md").read_text()
    for name, case in CASES.items():
        figures = " | ".join(f"{case.bytes_on(devices) / 1e3:,.0f}" for devices in (4, 8, 64))
        framework = case.framework.replace("jax", "JAX")
        assert f"| {framework} | {name} | `{case.formula}` | {figures} |" in page
