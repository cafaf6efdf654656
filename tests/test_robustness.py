"""Ops under many callers, a fork, and a lack of memory."""

import ctypes
import gc
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import numpy as np
import pytest
import torch

import ops_jax

RNG = np.random.default_rng(0)
DATA, IDS = RNG.standard_normal((40_000, 24), np.float32), RNG.integers(0, 50, 40_000, np.int32)


def _softmax(fw):
    return fw.numpy(fw.ops.segment_softmax(fw.array(DATA), fw.array(IDS), 50))


def test_many_python_threads_get_the_same_bits(fw):
    expected = _softmax(fw)
    with ThreadPoolExecutor(8) as threads:
        assert all(np.array_equal(y, expected) for y in threads.map(_softmax, [fw] * 32))


def test_calls_from_inside_xlas_busy_pool():
    """Independent calls in one program run at once, on the pool that they also schedule on."""
    arrays = [jax.numpy.asarray(DATA + i) for i in range(16)]
    expected = [ops_jax.segment_sum(x, IDS, 50) for x in arrays]
    together = jax.jit(lambda arrays: [ops_jax.segment_sum(x, IDS, 50) for x in arrays])
    for sums in [together(arrays) for _ in range(10)]:
        assert all(map(np.array_equal, sums, expected))


def _run(program):
    done = subprocess.run(
        [sys.executable, "-c", program], capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr
    return done.stdout.strip()


def test_forked_workers_and_running_out_of_memory():
    # In a process of its own: this one has JAX's threads, and its memory must not be limited.
    program = """
import resource, psutil, torch, ops_torch
x, ids = torch.randn(40_000, 24), torch.randint(50, (40_000,))
expected = ops_torch.segment_sum(x, ids, 50)
loader = torch.utils.data.DataLoader(
    range(4), num_workers=2, multiprocessing_context="fork",
    collate_fn=lambda _: ops_torch.segment_sum(x, ids, 50),
)
print(sum(torch.equal(sums, expected) for sums in loader))

scores, offsets = torch.rand(2**25), torch.tensor([0, 2**25], dtype=torch.int32)
limit = psutil.Process().memory_info().vms + 2**28  # Enough for the result alone.
resource.setrlimit(resource.RLIMIT_AS, (limit, limit))
try:
    ops_torch.segment_argsort(scores, offsets=offsets)
except MemoryError as error:
    print(error)
print(torch.equal(ops_torch.segment_sum(x, ids, 50), expected))
"""
    assert _run(program).splitlines() == [
        "4",
        "jagged-ops: out of memory for a kernel's scratch space",
        "True",
    ]


class _MallocInfo(ctypes.Structure):
    _fields_ = [("counts", ctypes.c_size_t * 10)]


def _bytes_in_use():
    """By malloc and by Python's own allocator. Resident memory would also move with paging."""
    gc.collect()
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _MallocInfo
    counts, mapped, from_heaps, bytes_in_a_block = mallinfo().counts, 4, 7, 128
    return counts[mapped] + counts[from_heaps] + bytes_in_a_block * sys.getallocatedblocks()


@pytest.mark.slow
def test_bytes_in_use_sees_a_leak():
    for leak in (lambda: torch.ones(100), object):
        before, kept = _bytes_in_use(), [leak() for _ in range(10_000)]
        assert _bytes_in_use() - before > 2**20
        del kept


@pytest.mark.slow
def test_memory_does_not_grow(fw):
    x, ids = fw.array(DATA[:500]), fw.array(np.arange(500, dtype=np.int32)[::-1].copy())
    good, bad = (partial(fw.ops.scatter, dim_size=size, reduce="max") for size in (500, 499))
    if fw.name == "jax":
        good, bad = jax.jit(good), jax.jit(bad)

    def in_use_after(count):
        for _ in range(count // 2):
            fw.numpy(good(x, ids))
            with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="is outside"):
                fw.numpy(bad(x, ids))
        return _bytes_in_use()

    before = in_use_after(2000)
    assert in_use_after(100_000) - before < 2**20
