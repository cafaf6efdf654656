"""A table's gradient while a backward pass is traced for `torch.compile`.

AOTAutograd flattens a tensor subclass into plain tensors, and unflattens it when the program runs.
A `RowGradient` cannot be traced, because ops in place change which tensors it consists of. So a
`TracedGradient` is traced in its place, and unflattens into a `RowGradient`.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops_core._declaration import Spec
from ops_core._primitives.embedding.bags import Bags
from ops_core._primitives.embedding.gradients import table_gradients
from ops_torch import _private
from ops_torch._backend import TORCH
from ops_torch._tables.gradient import Contents, RowGradient
from ops_torch._tables.terms import SavedLookup, Term

aten = torch.ops.aten
_ARRAYS = ("cotangent", "indices", "offsets", "weights")
# The gradients of one lookup's tables are unflattened one by one, and have to share that lookup.
_LOOKUPS: weakref.WeakValueDictionary[Any, SavedLookup] = weakref.WeakValueDictionary()


class _Layout(NamedTuple):
    """A term, without its arrays."""

    params: tuple[Any, ...]
    shapes: tuple[tuple[int, ...], ...]
    table: int


def _saved_lookup(arrays: Sequence[Any], layout: _Layout) -> SavedLookup:
    key = (*map(id, arrays), layout.params, layout.shapes)
    if (lookup := _LOOKUPS.get(key)) is None:
        bags = Bags(arrays[1], arrays[2], arrays[3], *layout.params)
        lookup = _LOOKUPS[key] = SavedLookup(bags, layout.shapes, arrays[0], may_be_unused=True)
    return lookup


class TracedGradient(Tensor):
    terms: Sequence[Term]
    __torch_function__ = _private.no_torch_function

    @staticmethod
    def __new__(
        cls: type[TracedGradient], terms: Sequence[Term], shape: Any, dtype: Any, device: Any
    ) -> TracedGradient:
        self: TracedGradient = _private.wrapper(cls, shape, dtype=dtype, device=device)
        self.terms = terms
        for number, (lookup, _, _) in enumerate(terms):
            for name, x in zip(_ARRAYS, (lookup.cotangent, *lookup.bags[:3])):
                if x is not None:
                    setattr(self, f"{name}_{number}", x)
        return self

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        names = [f"{name}_{number}" for number in range(len(self.terms)) for name in _ARRAYS]
        layouts = [
            _Layout(lookup.bags.params(), tuple(tuple(map(int, x)) for x in lookup.shapes), table)
            for lookup, table, _ in self.terms
        ]
        return [name for name in names if hasattr(self, name)], (tuple(layouts), self.dtype)

    @staticmethod
    def __tensor_unflatten__(arrays: dict[str, Tensor], context: Any, shape: Any, _: Any) -> Tensor:
        (layouts, dtype), like = context, arrays["cotangent_0"]
        terms = [
            Term(
                _saved_lookup([arrays.get(f"{name}_{number}") for name in _ARRAYS], layout),
                layout.table,
            )
            for number, layout in enumerate(layouts)
        ]
        if type(like) is Tensor and not _private.is_fake_or_traced():
            return RowGradient(Contents(terms), shape, dtype, like.device)
        return TracedGradient(terms, shape, dtype, like.device)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        keeps_terms = op in (aten.detach.default, aten.add.Tensor) and not kwargs
        if keeps_terms and all(isinstance(x, cls) for x in args):
            terms = [term for x in args for term in x.terms]
            return cls(terms, args[0].shape, args[0].dtype, args[0].device)
        args, kwargs = _private.map_only(cls, cls._dense, (args, kwargs or {}))
        return op(*args, **kwargs)

    def _dense(self) -> Any:
        parts: list[Any] = []
        for lookup, table, _ in self.terms:
            specs = [Spec(tuple(shape), self.dtype) for shape in lookup.shapes]
            widths, wanted = [shape[1] for shape in lookup.shapes], {f"tables[{table}]": ()}
            parts += [
                table_gradients(TORCH, lookup.bags, specs, widths, lookup.cotangent, wanted)[table]
            ]
        return sum(parts[1:], parts[0])

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"TracedGradient({len(self.terms)} terms)"


class Marker(Tensor):
    """An empty input, as AOTAutograd handles subclasses only in a graph that is given one."""

    nothing: Tensor
    __torch_function__ = _private.no_torch_function

    @staticmethod
    def __new__(cls: type[Marker], nothing: Tensor) -> Marker:
        self: Marker = _private.wrapper(cls, (0,), dtype=nothing.dtype, device=nothing.device)
        self.nothing = nothing
        return self

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["nothing"], None

    @staticmethod
    def __tensor_unflatten__(arrays: dict[str, Tensor], *_: Any) -> Marker:
        return Marker(arrays["nothing"])

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return cls(op(args[0].nothing, *args[1:], **(kwargs or {})))

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return "Marker()"


with _private.unobserved(), torch.inference_mode(False):
    MARKER = Marker(torch.empty(0, dtype=torch.uint8, device="cpu"))
