"""Forward and backward give the same bits under any schedule, in a graph and on any stream."""

import pytest
import torch
from cuda_device import (
    every_example_with_compat,
    in_a_graph,
    only_on_gpu,
    set_schedule,
    training_step,
)
from examples_of_ops import assert_same, every_example
from frontends import TORCH

import ops_torch


def _step(example):
    return training_step(example.case(segments=20, lengths="giant", giant=420, trailing=(20,)))


@every_example()
def test_schedules(example):
    step = _step(example)
    set_schedule(1)
    expected = step()
    set_schedule(2)
    assert_same(TORCH, step(), expected)


@every_example_with_compat
def test_graph_capture(example):
    step = training_step(example.case())
    expected = step()
    assert_same(TORCH, in_a_graph(step), expected)


@only_on_gpu
@every_example_with_compat
def test_nothing_waits_on_any_stream(example):
    step = _step(example)
    expected = step()
    for stream in (torch.cuda.current_stream(), torch.cuda.Stream()):
        torch.cuda.synchronize()
        torch.cuda.set_sync_debug_mode("error")
        try:
            with torch.cuda.stream(stream):
                results = step()
        finally:
            torch.cuda.set_sync_debug_mode("default")
        stream.synchronize()
        assert_same(TORCH, results, expected)


@only_on_gpu
def test_kernels_queue_behind_the_callers_work():
    x, index = torch.zeros(4, 4, device="cuda"), torch.tensor([1], device="cuda")
    ops_torch.scatter(x[:1], index, 0, 2)  # Loading a kernel may wait.
    torch.cuda.synchronize()
    side = torch.cuda.Stream()
    with torch.cuda.stream(side):
        torch.cuda._sleep(10**9)
        result = ops_torch.scatter(x.fill_(1)[:1], index, 0, 2)
        assert not side.query()
    side.synchronize()
    assert result.tolist() == [[0] * 4, [1] * 4]


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_a_device_that_is_not_the_current_one():
    x = torch.arange(3.0, device="cuda:1")
    assert ops_torch.index_select(x, 0, torch.tensor([2], device=x.device)).tolist() == [2]
    assert torch.cuda.current_device() == 0
