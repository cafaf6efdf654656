"""A custom op in the namespace `jagged_ops` for each description."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

import ops_core._primitives  # noqa: F401  Fills PRIMITIVES.
from ops_core._backend import AnyBackend
from ops_core._primitive import PRIMITIVES, Param, Primitive
from ops_torch import _autograd, _launch, _private

_SCHEMA_TYPES = {
    Param.SIZE: "SymInt",
    Param.SIZES: "SymInt[]",
    Param.INT: "int",
    Param.FLAG: "bool",
    Param.TEXT: "str",
    Param.SCALAR: "Scalar",
    Param.FILL: "Scalar",
}

_library = torch.library.Library("jagged_ops", "DEF")


def _define(xp: AnyBackend, primitive: Primitive) -> None:
    name = primitive.name
    params = "".join(f", {_SCHEMA_TYPES[kind]} {key}" for key, kind in primitive.params.items())
    _library.define(
        f"{name}(Tensor[] operands{params}) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag]
    )
    op = getattr(torch.ops.jagged_ops, name).default

    def named(values: Sequence[Any]) -> dict[str, Any]:
        return dict(zip(primitive.params, values))

    def kernel(operands: Any, *values: Any) -> Any:
        return _launch.launch(primitive, operands, named(values))

    def fake(operands: Any, *values: Any) -> Any:
        return _launch.allocate(primitive, operands, named(values))

    def autograd(keyset: Any, operands: Any, *values: Any) -> Any:
        def run(tensors: Sequence[torch.Tensor]) -> Any:
            return _private.below_autograd(op, keyset, list(tensors), *values)

        return _autograd.differentiable(_autograd.Call(xp, primitive, named(values)), run, operands)

    def vmap(info: Any, axes: Any, operands: Any, *values: Any) -> Any:
        front = [x[None] if d is None else x.movedim(d, 0) for x, d in zip(operands, axes[0])]
        results = op(front, *values)
        return results, [0] * len(results)

    def legacy_vmap(operands: Any, *values: Any) -> Any:
        level = _private.legacy_vmap_level()
        results = op([_private.legacy_unbatch(x, level) for x in operands], *values)
        return [_private.legacy_batch(result, level) for result in results]

    _library.impl(name, kernel, "CPU")
    _library.impl(name, kernel, "CUDA")
    _library.impl(name, autograd, "Autograd", with_keyset=True)
    _library.impl(name, legacy_vmap, "Batched")
    torch.library.register_fake(op, fake, lib=_library)
    torch.library.register_vmap(op, vmap, lib=_library)


def define_all(xp: AnyBackend) -> None:
    for primitive in PRIMITIVES.values():
        _define(xp, primitive)
