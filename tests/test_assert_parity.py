"""`assert_parity` passes functions that agree, and nothing else."""

from collections import namedtuple
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch.utils import _pytree

import ops_jax
import ops_torch
from parity import assert_parity

X, IDS = (
    np.random.default_rng(0).normal(size=(6, 3)).astype(np.float32),
    np.array([0, 1, 1, 2, 0, 2]),
)


def test_assert_parity_passes_a_matching_pair():
    assert_parity(
        lambda x, ids, count: {
            "top": ops_jax.scatter(jnp.sin(x), ids, 0, count, "max"),
            "ids": ids,
        },
        lambda x, ids, count: {
            "ids": ids,
            "top": ops_torch.scatter(torch.sin(x), ids, 0, count, "max"),
        },
        X,
        IDS,
        3,
    )


@pytest.mark.parametrize(
    ("jax_fn", "torch_fn", "message"),
    [
        (lambda x: x * 2, lambda x: x * 2.001, r"torch eager.*result 0 at \[0, 0\]"),
        (lambda x: x, lambda x: x[1:], r"has shape \(5, 3\)"),
        (lambda x: x, lambda x: x.double(), "has dtype float64"),
        (lambda x: x * jax.lax.stop_gradient(x), lambda x: x * x, r"gradient of args\[0\]"),
        (lambda x: x * 2, lambda x: x.detach() * 2, r"gradient of args\[0\]"),
        (lambda x: x + 0, lambda x: x + torch.compiler.is_compiling(), "torch compiled"),
    ],
)
def test_assert_parity_names_what_differs(jax_fn, torch_fn, message):
    with pytest.raises(AssertionError, match=message):
        assert_parity(jax_fn, torch_fn, X)


Forward, Backward = namedtuple("Forward", "a b"), namedtuple("Backward", "b a")


@dataclass
class Plain:
    y: object


@jax.tree_util.register_dataclass
@dataclass
class Registered:
    y: object


_pytree.register_pytree_node(Registered, lambda x: ([x.y], None), lambda y, _: Registered(*y))


def scaled(wrap, factor):
    return lambda x: wrap(x * factor)


@pytest.mark.parametrize(
    "wrap",
    [Registered, lambda y: Forward(None, y), lambda y: {"z": 1, "a": [y, None, 0.5]}],
    ids=["registered", "named tuple", "scalars"],
)
def test_results_are_found_in_any_pytree(wrap):
    assert_parity(scaled(wrap, 2), scaled(wrap, 2), X)
    with pytest.raises(AssertionError, match="torch eager"):
        assert_parity(scaled(wrap, 2), scaled(wrap, 3), X)


@pytest.mark.parametrize(
    ("in_jax", "in_torch"),
    [
        (lambda x: Forward(x, -x), lambda x: Backward(-x, x)),
        (lambda x: (x, -x), lambda x: {"b": -x, "a": x}),
        (lambda x: (x.max(0), x.argmax(0)), lambda x: x.max(0)),
        (lambda x: (x, x.shape), lambda x: (x, x.shape)),
    ],
)
def test_results_are_paired_by_path_or_else_in_order(in_jax, in_torch):
    assert_parity(in_jax, in_torch, X)


@pytest.mark.parametrize(
    ("in_jax", "in_torch", "error", "message"),
    [
        (Plain, Plain, TypeError, "cannot read jax's result, a Plain"),
        (lambda x: (x, x), lambda x: (x, "text"), TypeError, r"torch's result\[1\], a str"),
        (lambda x: None, lambda x: None, AssertionError, "no result"),
        (lambda x: {}, lambda x: {}, AssertionError, "no result"),
        (lambda x: (x, x), lambda x: (x, None), AssertionError, "gives 1 arrays"),
        (lambda x: {"a": x}, lambda x: {"b": x}, AssertionError, "torch gives .*'b'"),
        (lambda x: Forward(x, -x), lambda x: Backward(x, -x), AssertionError, "result 0 at"),
        (lambda x: (x, 2), lambda x: (x, 3), AssertionError, "result 1.* is 3"),
        (
            lambda x: jnp.where(x > 0, x, -1e7),
            lambda x: torch.where(x > 0, 2 * x, -1e7),
            AssertionError,
            "result 0 at",
        ),
    ],
)
def test_what_is_not_the_same_is_an_error(in_jax, in_torch, error, message):
    with pytest.raises(error, match=message):
        assert_parity(in_jax, in_torch, X)


def test_arguments_may_be_any_pytree():
    def product(pair, inner, text, nothing):
        return pair.a * pair.b * inner.y * len(text)

    assert_parity(product, product, Forward(X, 2.0), Registered(X), "abc", None)
    with pytest.raises(AssertionError, match=r"gradient of args\[0\].y"):
        assert_parity(lambda x: x.y * 1, lambda x: x.y.detach(), Registered(X))


def test_complex_gradients_are_compared():
    z = (X + 1j * X[::-1]).astype(np.complex64)
    assert_parity(lambda z: z * z, lambda z: z * z, z)
    with pytest.raises(AssertionError, match=r"gradient of args\[0\].real"):
        assert_parity(lambda z: z * z, lambda z: z * z.detach(), z)
