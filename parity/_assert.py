from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from parity import _frameworks
from parity._compare import epsilon, first_difference
from parity._frameworks import Request
from parity._runner import flattened
from parity._tree import NDArray, floats, is_float, leaves, named_leaves


def assert_parity(
    jax_fn: Callable[..., Any],
    torch_fn: Callable[..., Any],
    *numpy_args: Any,
    rtol: float | None = None,
    atol: float | None = None,
    device: str = "cpu",
) -> None:
    """Raises an AssertionError unless two functions agree, eager and compiled.

    Each is called with `numpy_args`, whose arrays may be nested in lists, tuples and dicts; other
    arguments are passed as they are. Results are compared, and so are the gradients of the float
    arrays under a random cotangent. JAX runs with x64 on only if an argument needs it.

    An element may be off by `atol + rtol * abs(expected)`. `rtol` defaults to 128 epsilons of its
    dtype (4 for half types), and `atol` to `rtol` times the array's mean magnitude.
    """
    jax, torch = _frameworks.load("jax", device), _frameworks.load("torch", device)
    args = {"args": numpy_args}
    arrays = [np.asarray(x) for x in leaves(args)]
    functions = {
        jax: flattened(lambda args: jax_fn(*args), args),
        torch: flattened(lambda args: torch_fn(*args), args),
    }
    request = Request(arrays, x64=any(map(_needs_x64, arrays)))
    outputs = floats(jax.run(functions[jax], request).results)
    if outputs and floats(arrays):
        rng = np.random.default_rng(0)
        request = replace(
            request, cotangents=[rng.normal(size=y.shape).astype(y.dtype) for y in outputs]
        )
    expected = jax.run(functions[jax], request)
    names = [name for name, x in named_leaves(args) if is_float(x.dtype)]

    def compare(mode: str, what: str, actual: NDArray, wanted: NDArray) -> None:
        if (is_float(actual.dtype) or is_float(wanted.dtype)) and actual.dtype != wanted.dtype:
            raise AssertionError(
                f"{mode}: {what} has dtype {actual.dtype}, but {wanted.dtype} in jax eager"
            )
        if difference := first_difference(actual, wanted, _allowed(wanted, rtol, atol)):
            at = "" if difference.position is None else " at "
            raise AssertionError(f"{mode}, against jax eager: {what}{at}{difference.text}")

    # Results first: gradients make sense only once the shapes agree.
    results = torch.run(functions[torch], replace(request, cotangents=None)).results
    if len(results) != len(expected.results):
        raise AssertionError(f"torch gives {len(results)} arrays, and jax {len(expected.results)}")
    for i, pair in enumerate(zip(results, expected.results)):
        compare("torch eager", f"result {i}", *pair)
    for framework, compiled in ((torch, False), (jax, True), (torch, True)):
        mode = f"{framework.name} {framework.compiled_name if compiled else 'eager'}"
        outcome = framework.run(functions[framework], replace(request, compiled=compiled))
        for i, pair in enumerate(zip(outcome.results, expected.results, strict=True)):
            compare(mode, f"result {i}", *pair)
        for name, actual, wanted in zip(names, outcome.gradients, expected.gradients):
            compare(mode, f"gradient of {name}", actual, wanted)


def _needs_x64(x: NDArray) -> bool:
    if x.dtype in (np.int64, np.uint64):
        return not np.array_equal(x, x.astype(np.int32))
    return x.dtype in (np.float64, np.complex128)


def _allowed(expected: NDArray, rtol: float | None, atol: float | None) -> Any:
    if not is_float(expected.dtype):
        return 0
    if rtol is None:
        rtol = epsilon(expected.dtype) * (4 if expected.dtype.itemsize == 2 else 128)
    sizes = np.abs(np.nan_to_num(expected.astype(np.float64), posinf=0, neginf=0))
    return rtol * sizes + (rtol * sizes.sum() / max(sizes.size, 1) if atol is None else atol)
