"""Forward and backward under `torch.compile(mode="reduce-overhead")`, which replays CUDA graphs."""

import functools

import pytest
import torch
from emulator import EMULATED
from support.cuda_device import DEVICE, only_on_gpu, training_step
from support.examples_of_ops import assert_close, one_example_each
from support.frontends import TORCH
from support.sizes import at_any_size
from support.torch_programs import R, S, assert_alike, normal, outcomes, spy
from torch._dynamo.utils import counters

import ops_torch
from ops_torch._accelerate import ids

# The emulator has no graphs for inductor to record, so it rehearses one op with a quicker compiler.
OPTIONS = {"backend": "aot_eager"} if EMULATED else {"mode": "reduce-overhead"}


@pytest.fixture(autouse=True)
def _fresh_compiler():
    torch.compiler.reset()
    counters.clear()


@one_example_each(lambda op: not EMULATED or op.name == "segment_sum")
def test_reduce_overhead(example):
    case = example.case()
    expected = training_step(case)()
    step = training_step(
        case, transform=functools.partial(torch.compile, fullgraph=True, **OPTIONS)
    )
    # Inductor warms up, then records, and then replays.
    for _ in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        results = step()
        assert_close(TORCH, results, expected)
        # A replay that left our kernels out must not find their last results.
        for y in results:
            y.zero_()
        del results, y
    ops_torch.check_errors()
    assert counters["inductor"]["cudagraph_skips"] == 0


def test_accelerate():
    sources, targets = S.to(DEVICE), R.to(DEVICE)

    def layer(x, weights):
        return torch.zeros_like(x).index_add_(0, targets, x[sources - 5] * weights)

    args = normal(5, 4).to(DEVICE), normal(9, 1).to(DEVICE)
    with at_any_size():
        assert_alike(layer, *args)
        assert outcomes(layer, *args) == {"gather_reduce"}


@only_on_gpu
@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_the_back_end_sorts_a_fixed_graph_once(mode):
    def layer(x, sources, targets):
        return torch.zeros_like(x).index_add_(0, targets, x[sources])

    x, edges = normal(5, 4).to(DEVICE), torch.randint(5, (2, 30), device=DEVICE)
    compiled, (sources, targets) = torch.compile(layer, backend="jagged_ops", mode=mode), edges
    with at_any_size(), spy(ids, "_prepare") as prepare:
        for step in range(6):
            if step == 4:
                edges.copy_(edges.flip(0))
            torch.compiler.cudagraph_mark_step_begin()
            torch.testing.assert_close(compiled(x, sources, targets), layer(x, sources, targets))
            if step == 0:
                prepare.reset_mock()
    assert prepare.call_count == 1
