"""Records what the rules do into a new graph, so that they run once and not in every call."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import fx

from ops_core._backend import DType, Size
from ops_core._grouping import Grouping
from ops_core._primitive import PRIMITIVES, Primitive
from ops_core._primitives.prepared import PREPARE_EDGES
from ops_core._rewriting.values import Value
from ops_torch import _private_dynamo as dynamo
from ops_torch._accelerate import ids
from ops_torch._backend import TORCH, TorchBackend
from ops_torch._dispatch.launch import DTYPES


def shape_of(fake: torch.Tensor) -> tuple[Any, ...]:
    """The rules need a row's extents as numbers, so only the number of rows stays symbolic."""
    return (*map(dynamo.simplified, fake.shape[:1]), *map(int, fake.shape[1:]))


def _method(name: str) -> Callable[..., Any]:
    return lambda self, *args: self.recorder.call(name, self, *args)


def _operator(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda self, other: self.recorder.call(function, self, other)


class Recorded:
    """A tensor of the new graph. It has the methods that the rules and the ops use."""

    def __init__(self, recorder: Recorder, node: fx.Node, fake: torch.Tensor) -> None:
        self.recorder, self.node, self.fake = recorder, node, fake
        self.ndim, self.dtype, self.device = fake.ndim, fake.dtype, fake.device

    @property
    def shape(self) -> tuple[Any, ...]:
        return shape_of(self.fake)

    @property
    def mT(self) -> Recorded:
        return self.recorder.call("transpose", self, -1, -2)

    def reshape(self, *shape: Any) -> Recorded:
        shape = tuple(shape[0]) if isinstance(shape[0], Sequence) else shape
        return self if self._has_shape(shape) else self.recorder.call("reshape", self, shape)

    def expand(self, shape: tuple[Any, ...]) -> Recorded:
        return self if self._has_shape(shape) else self.recorder.call("expand", self, shape)

    def _has_shape(self, shape: tuple[Any, ...]) -> bool:
        return len(shape) == self.ndim and all(map(dynamo.surely_equal, shape, self.fake.shape))

    def sum(self, axes: Sequence[int], keepdim: bool = False) -> Recorded:
        return self.recorder.call("sum", self, tuple(axes), keepdim)

    def __rtruediv__(self, number: float) -> Recorded:
        return self.recorder.call(operator.truediv, number, self)

    def __bool__(self) -> bool:
        raise TypeError("a recorded tensor has no value yet")

    to, detach, clamp = _method("to"), _method("detach"), _method("clamp")
    eq, __neg__ = _method("eq"), _method("neg")
    __add__, __mul__ = _operator(operator.add), _operator(operator.mul)
    __truediv__, __gt__ = _operator(operator.truediv), _operator(operator.gt)
    __getitem__ = _operator(operator.getitem)

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any, kwargs: Any = None) -> Any:
        first = args[0][0] if isinstance(args[0], Sequence) else args[0]
        return first.recorder.call(function, *args, **kwargs or {})


class Built(Value):
    """A tensor that the new graph holds. Only the rules ask for its shape, as that fixes widths."""

    def __init__(self, x: Recorded) -> None:
        self.dtype, self.formula, self.array = x.recorder.dtype(x), None, x

    @property
    def shape(self) -> tuple[Any, ...]:  # type: ignore[override]
        return self.array.shape


def _bind(kernel: str, groupings: dict[str, Any], **arguments: Any) -> Sequence[torch.Tensor]:
    ends = {key: Grouping(*fields) for key, fields in groupings.items()}
    return TORCH.bind(PRIMITIVES[kernel], **ends, **arguments)


class Recorder(TorchBackend):
    """A backend that adds nodes to `graph`, and works out their results on fake tensors."""

    def __init__(self, fake_mode: Any, needs_grad: bool) -> None:
        super().__init__()
        self.graph, self._fake_mode, self._needs_grad = fx.Graph(), fake_mode, needs_grad
        # The storages of tables that may be changed in place before the backward pass.
        self.volatile: set[int] = set()
        # The nodes that may be dropped if nothing uses them.
        self.removable: set[fx.Node] = set()
        # How to get each symbolic size, by its expression.
        self._sizes: dict[Any, Callable[[], fx.Node]] = {}

    def known(self, node: fx.Node, fake: Any) -> Any:
        """Wraps a node that is already in the graph."""
        if isinstance(fake, torch.SymInt):
            self._sizes.setdefault(dynamo.expression(fake), lambda: node)
        if not isinstance(fake, torch.Tensor):
            return node
        for axis, size in enumerate(fake.shape if node.op == "placeholder" else ()):
            if isinstance(size, torch.SymInt):
                self._sizes.setdefault(dynamo.expression(size), self._size_reader(node, axis))
        return Recorded(self, node, fake)

    def _size_reader(self, node: fx.Node, axis: int) -> Callable[[], fx.Node]:
        return lambda: self._node("size", (node, axis), {})

    def _size(self, size: Any) -> Any:
        def symbol(expression: Any) -> fx.Proxy:
            return fx.Proxy(self._sizes[expression](), fx.proxy.GraphAppendingTracer(self.graph))

        value = dynamo.evaluated(size, symbol)
        return value.node if isinstance(value, fx.Proxy) else value

    def argument(self, x: Any) -> Any:
        """What stands for `x` in the new graph."""
        if isinstance(x, Recorded):
            return x.node
        return self._size(x) if isinstance(x, torch.SymInt) else x

    def _node(self, target: Any, args: Any, kwargs: Any) -> fx.Node:
        args, kwargs = fx.node.map_aggregate((args, kwargs), self.argument)
        kind = "call_method" if isinstance(target, str) else "call_function"
        node = self.graph.create_node(kind, target, args, kwargs)
        self.removable.add(node)
        return node

    def call(self, target: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Records a call of a function, or of a method by its name."""

        def as_fake(x: Any) -> Any:
            return x.meta["example_value"] if isinstance(x, fx.Node) else getattr(x, "fake", x)

        if target is operator.mul or target is _bind:
            args, kwargs = self._safe_to_save(args, kwargs)
        fakes, named = fx.node.map_aggregate((args, kwargs), as_fake)
        function = getattr(torch.Tensor, target) if isinstance(target, str) else target
        with self._fake_mode, torch.set_grad_enabled(self._needs_grad):
            result = function(*fakes, **named)
        node = self._node(target, args, kwargs)
        if isinstance(result, torch.Tensor):
            return Recorded(self, node, result)
        parts = [self._node(operator.getitem, (node, i), {}) for i in range(len(result))]
        return [Recorded(self, *part) for part in zip(parts, result)]

    def _safe_to_save(self, args: Any, kwargs: Any) -> Any:
        """Copies a volatile table that autograd would save. The program saved only its rows."""
        tensors = [x for x in (*args, *kwargs.values()) if isinstance(x, Recorded)]
        learned = [i for i, x in enumerate(tensors) if x.fake.requires_grad and self._needs_grad]
        is_linear = kwargs.get("reduce", "sum") == "sum"
        saved = {
            id(x) for i, x in enumerate(tensors) if any(j != i or not is_linear for j in learned)
        }

        def safe(x: Any) -> Any:
            is_at_risk = id(x) in saved and dynamo.storage_id(x.fake) in self.volatile
            return self.call("clone", x) if is_at_risk else x

        return tuple(map(safe, args)), {name: safe(x) for name, x in kwargs.items()}

    def bind(self, primitive: Primitive, /, **arguments: Any) -> Sequence[Any]:
        if primitive is PREPARE_EDGES:
            ends = arguments["source"].array, arguments["target"].array
            return self.call(ids.prepared, *ends, arguments["sources"], arguments["targets"])
        groupings = {name: tuple(arguments.pop(name)) for name in primitive.groupings}
        return self.call(_bind, primitive.kernel, groupings, **arguments)

    def array(self, op: str, name: str, value: Any) -> Any:
        return value

    def full(self, shape: Sequence[Size], value: float, dtype: DType, like: Any) -> Any:
        return self.call(torch.full, tuple(shape), value, dtype=DTYPES[dtype], device=like.device)

    def arange(self, size: Size, dtype: DType, like: Any) -> Any:
        return self.call(torch.arange, size, dtype=DTYPES[dtype], device=like.device)

    def copies_to_merge(self, x: Any, first_axis: int) -> bool:
        return False

    def unexpanded(self, x: Any, kept_axis: int) -> Any:
        return x

    def like(self, x: Recorded, fake: torch.Tensor) -> Recorded:
        """A tensor with the values of `x`, that can stand for a new one with `fake`'s strides."""
        if x.dtype != fake.dtype or x.fake.shape != fake.shape:
            raise TypeError("a rewritten tensor has another type")
        order = sorted(range(fake.ndim), key=lambda i: -dynamo.hint(fake.stride(i)))
        if not fake.is_contiguous():
            x = self.call("permute", x, order)
        if not x.fake.is_contiguous():
            x = self.call("contiguous", x)
        if not fake.is_contiguous():
            x = self.call("permute", x, [order.index(i) for i in range(fake.ndim)])
        return x

    def finish(self, root: torch.nn.Module) -> fx.GraphModule:
        for node in reversed(list(self.graph.nodes)):
            if node in self.removable and not node.users:
                self.graph.erase_node(node)
        return fx.GraphModule(root, self.graph)
