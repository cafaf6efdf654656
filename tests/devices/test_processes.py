"""The distributed ops in real processes, over gloo on loopback, against the ops on one device.

Each framework has one test, so that its processes start once however tests are shared out.
"""

import os
import pickle
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pytest
import torch
from devices.split_cases import RANKS, SEGMENTS, bad_cases, cases, cotangent, is_float

import ops_torch
from parity._torch import to_numpy, to_tensor

HERE = Path(__file__).parent


def run_ranks(script, folder, *arguments, count=RANKS):
    """What each rank saved."""
    env = {name: value for name, value in os.environ.items() if "proxy" not in name.lower()}
    env |= {
        "GLOO_SOCKET_IFNAME": "lo",
        "PYTHONPATH": str(HERE.parent),
        "JAX_PLATFORMS": "cpu",
        "XLA_FLAGS": "--xla_backend_optimization_level=0",
    }
    logs, ranks = [folder / f"{rank}.log" for rank in range(count)], []
    try:
        for rank, path in enumerate(logs):
            command = [sys.executable, HERE / script, str(rank), folder, *arguments]
            with path.open("w") as log:
                ranks.append(subprocess.Popen(command, env=env, stdout=log, stderr=log))
        deadline = time.monotonic() + 600
        while None in (codes := [rank.poll() for rank in ranks]):
            if any(codes) or time.monotonic() > deadline:
                break
            time.sleep(0.1)
    finally:
        for rank in ranks:
            rank.kill()
            rank.wait()
    assert codes == [0] * count, "\n".join(path.read_text()[-4000:] for path in logs)
    return [pickle.loads((folder / f"{rank}.pickle").read_bytes()) for rank in range(count)]


def one_device(case, on_rank, ranks):
    """Each of `ranks`' results, given every rank's tensors."""
    if case.op == "jagged_all_to_all":
        return [received(case, on_rank, rank) for rank in ranks]
    # An argument that all ranks share counts once.
    whole = {
        name: parts[0] if name in case.shared else torch.cat(parts)
        for name, parts in on_rank.items()
        if name not in ("offsets", "segment_ids")
    }
    options = {k: v for k, v in case.options.items() if k != "split"} | {"num_segments": SEGMENTS}
    ids = to_tensor(np.concatenate(case.ids))
    y = getattr(ops_torch, case.op)(**whole, segment_ids=ids, **options)
    if case.op == "segment_softmax":
        return [[part] for part in y.split([len(x) for x in case.ids])]
    return [[y] for _ in ranks]


def received(case, on_rank, rank):
    each = SEGMENTS // RANKS
    segments = [
        values[offsets[s] : offsets[s + 1]]
        for values, offsets in zip(on_rank["values"], on_rank["offsets"])
        for s in range(rank * each, (rank + 1) * each)
    ]
    offsets = torch.tensor([0, *map(len, segments)]).cumsum(0).int()
    slack = case.options.get("capacity", offsets[-1]) - offsets[-1]
    return [torch.cat([*segments, segments[0].new_zeros(slack, *segments[0].shape[1:])]), offsets]


def assert_near(actual, expected):
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    if not is_float(actual):
        np.testing.assert_array_equal(actual, expected)
        return
    tolerance = 2**-7 if actual.dtype.itemsize == 2 else 1e-5
    np.testing.assert_allclose(actual.astype(float), expected.astype(float), tolerance, tolerance)


def assert_as_on_one_device(case, outcomes, ranks=range(RANKS)):
    on_rank = {
        name: [to_tensor(x).requires_grad_(is_float(x)) for x in parts]
        for name, parts in case.parts.items()
    }
    expected = one_device(case, on_rank, ranks)
    is_exact = case.op in ("segment_min", "segment_max", "jagged_all_to_all")
    for (results, _), wanted in zip(outcomes, expected, strict=True):
        for y, other in zip(results, map(to_numpy, wanted), strict=True):
            assert_near(y, other)
            if is_exact:
                np.testing.assert_array_equal(y.astype(float), other.astype(float))
    firsts = [results[0] for results in expected]
    if not firsts[0].requires_grad:
        return
    cotangents = [to_tensor(cotangent(y.shape, r)).to(y.dtype) for y, r in zip(firsts, ranks)]
    torch.autograd.backward(firsts, cotangents)
    for name in (name for name, parts in on_rank.items() if parts[0].requires_grad):
        gradients = [by_name[name] for _, by_name in outcomes]
        if name in case.shared:
            assert_near(sum(gradients[1:], gradients[0]), to_numpy(on_rank[name][0].grad))
            continue
        for rank, gradient in zip(ranks, gradients):
            assert_near(gradient, to_numpy(on_rank[name][rank].grad))


@contextmanager
def named(name):
    try:
        yield
    except AssertionError as error:
        error.add_note(f"in the case {name}")
        raise


def check_cases(got, names, even):
    good = cases(even)
    for name in names:
        with named(name):
            assert_as_on_one_device(good[name], [on_rank[name] for on_rank in got])
    for name, (_, words) in bad_cases(even).items():
        with named(name):
            assert all(words in on_rank[name] for on_rank in got), [
                on_rank[name] for on_rank in got
            ]


def check_other_modes(case, got):
    ids = to_tensor(np.concatenate(case.ids))
    x = to_tensor(np.concatenate(case.parts["data"])).nan_to_num()

    def f(x):
        return ops_torch.segment_softmax(x, ids, SEGMENTS)

    def forward(f):
        return lambda x: torch.func.jvp(f, (x,), (torch.cos(x),))[1]

    def reverse(f):
        return torch.func.grad(lambda x: torch.sin(f(x)).sum())

    for parts, expected in zip(
        zip(*got), (forward(forward(f))(x), reverse(reverse(f))(x), f(2 * x))
    ):
        assert_near(np.concatenate(parts), to_numpy(expected))


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_torch_distributed(tmp_path, backend):
    got, good = run_ranks("torch_rank.py", tmp_path, backend), cases(even=False)
    check_cases(got, good, even=False)
    check_other_modes(good["softmax-ids"], [on_rank["other modes"] for on_rank in got])
    assert_as_on_one_device(good["max-ids"], [got[r]["subgroup"] for r in (0, 2)], (0, 2))
    for name in got[0]["compiled"]:
        with named(f"{name}, compiled"):
            assert_as_on_one_device(good[name], [on_rank["compiled"][name] for on_rank in got])


# Each process compiles each case, and the logic is the same as in torch.
SOME = [
    *("sum-bfloat16", "mean-ids", "max-offsets-not-finite", "min-int32", "softmax-ids"),
    *("gather-table-mean", "gather-both-sum", "exchange"),
]


@pytest.mark.parametrize(
    "names", [SOME, pytest.param(list(cases(True)), marks=pytest.mark.slow)], ids=["some", "all"]
)
def test_jax_distributed(tmp_path, names):
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    check_cases(run_ranks("jax_rank.py", tmp_path, str(port), *names), names, even=True)
