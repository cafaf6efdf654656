"""The eager fast path, which lets a repeated torch call skip an op's Python code.

Checking arguments in Python takes longer than a small kernel does. So an op is traced once, and
native code replays the trace from then on:

- Each public op has a *shortcut* (shortcut.h), a native cache that is keyed by the signature of the
  arguments. That covers dtypes, trailing shapes, `requires_grad` and the values of Python scalars,
  but not first extents or the int arguments in `_SIZES`.
- When a signature is seen for the second time, `_recipe` runs the op on the symbolic tensors of
  tracer.py. If the op only checks shapes, reshapes and calls kernels, the trace is a *recipe*
  (recipe.h): a list of kernel calls, and guards on the symbolic sizes.
- Later calls check the guards, allocate the results and launch the kernels, all in native code.

In every other case the shortcut returns None, and the op runs as written. That includes ops that
cannot be traced, guards that fail, and calls that a torch mode, transform, subclass or profiler has
to see. Errors in shapes take that route too, so no check or message exists twice. Why an op has
no recipe is logged at the level DEBUG. tests/rules/test_shortcuts.py lists the ops that have one.

A recipe can be differentiated if just one of its kernels needs a gradient. `JaggedShortcut` then
becomes the results' autograd node, and the kernel's VJP rule gets a shortcut of its own. Under
`vmap`, each kernel call has a shortcut in place of the whole op.
"""

from __future__ import annotations

import inspect
import logging
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling

from ops_core import _derivatives
from ops_core._backend import AnyBackend
from ops_core._declaration import Spec
from ops_core._derivatives import Node
from ops_core._prepared import Edges, Segments
from ops_core._primitive import PRIMITIVES, Primitive
from ops_torch import _private
from ops_torch._backend import TORCH
from ops_torch._dispatch.autograd import check_backward
from ops_torch._fast_path.tracer import Extent, NoRecipe, Recorder, StandIn, terms_of
from xla_ffi import _bindings

# The int arguments that stay symbolic, because they change from call to call as row counts do.
_SIZES = ("num_segments", "dim_size", "capacity", "permuted_lengths_sum")

_bindings.attach_shortcuts(*_private.SHORTCUT_CHECKS)


def shortcut(op: Callable[..., Any]) -> Callable[[Any, Any], Any]:
    """Makes a function of `(args, kwargs)` that gives the op's result, or None to have it run."""
    names = list(inspect.signature(op).parameters)[1:]
    return _shortcut(op, [*_SIZES, *(i for i, name in enumerate(names) if name in _SIZES)])


def _shortcut(op: Callable[..., Any], sizes: Iterable[int | str]) -> Callable[[Any, Any], Any]:
    return _bindings.new_shortcut(partial(_recipe, op), frozenset(sizes))


def _bound(primitive: Primitive, xp: AnyBackend, /, *operands: Any, **params: Any) -> list[Any]:
    return list(xp.bind(primitive, **vars(primitive.named(operands, params))))


def _recipe(op: Callable[..., Any], *call: Any) -> Any:
    try:
        return _trace(op, *call)
    except (NoRecipe, TypeError, ValueError, NotImplementedError):
        # The last three are bad arguments, which the op reports when it runs, or else arithmetic
        # on stand-ins, which have no operators.
        logging.getLogger(__name__).debug("%s has no recipe for this call", op, exc_info=True)
        return None


def _trace(
    op: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any], is_size: Sequence[bool]
) -> Any:
    """Runs an op on stand-ins, and returns the tuple that `Recipe` in recipe.h parses.

    The arguments are numbered in order, with tuples flattened, and `is_size` says which are
    symbolic ints.
    """
    given: list[Any] = []

    def stand_in(x: Any) -> Any:
        number = len(given)
        if isinstance(x, tuple):
            if type(x) not in (tuple, Segments, Edges):
                raise NoRecipe
            return tuple.__new__(type(x), map(stand_in, x))
        if isinstance(x, torch.Tensor):
            requires_grad = x.requires_grad and torch.is_grad_enabled()
            first = 1 if x.shape[0] == 1 else Extent(number)
            x = StandIn(number, (first, *x.shape[1:]), x.dtype, requires_grad)
        given.append(Extent(number) if is_size[number] else x)
        return given[-1]

    xp = Recorder(len(is_size))
    returned = op(xp, *map(stand_in, args), **{k: stand_in(x) for k, x in kwargs.items()})
    results = returned if type(returned) in (tuple, list) else [returned]
    tensors = [y for y in results if y is not None]
    made = {y.value for y in tensors if isinstance(y, StandIn) and y.value >= len(given)}
    if not made or len(made) < len(tensors):
        raise NoRecipe("each result has to be a distinct result of a kernel")
    differentiable = [node for node in xp.steps if any(y.requires_grad for y in node.results)]
    need_gradients = {y.value for node in differentiable for y in node.results if y.requires_grad}
    if differentiable[1:] or need_gradients != {y.value for y in tensors if y.requires_grad}:
        raise NoRecipe(
            "only one kernel may need a gradient, for just the results that are returned"
        )
    guards = [(guard.left, guard.right, guard.relation) for guard in xp.guards]
    steps = [_step(node) for node in xp.steps]
    outputs = [None if y is None else (y.value, _shape(y)) for y in results]
    container = type(returned) if results is returned else None
    attach = _attacher(_Backward(differentiable[0], given, tensors)) if differentiable else None
    return guards, steps, outputs, container, attach


def _shape(x: StandIn) -> list[tuple[int, int, int]]:
    return [terms_of(extent) for extent in x.shape]


def _step(node: Node) -> tuple[Any, ...]:
    primitive, operands, results, params = node
    modes, scalars = primitive.spans(len(operands), params).modes, primitive.kernel_params(params)
    return (
        primitive.kernel,
        [
            (x.value, mode // 2, _shape(x) if x.is_reshaped else None)
            for x, mode in zip(operands, modes)
        ],
        [(y.dtype, _shape(y)) for y in results],
        {name: x for name, x in scalars.items() if not isinstance(x, Extent)},
        [(name, terms_of(x)) for name, x in scalars.items() if isinstance(x, Extent)],
        operands[0].ndim - primitive.rank,
    )


def _evaluated(sizes: Sequence[Any], size: Any) -> Any:
    """As a closure that calls itself, this would hold a call's tensors until a collection."""
    if isinstance(size, (tuple, list)):
        return tuple(_evaluated(sizes, x) for x in size)
    return size.evaluate(sizes) if isinstance(size, Extent) else size


class _Backward:
    """The backward pass of a recipe in which one kernel has operands that need a gradient."""

    def __init__(self, node: Node, arguments: Sequence[Any], returned: Sequence[StandIn]) -> None:
        self.node, self.arguments = node, arguments
        self.reshaped = {y.value for y in returned if y.is_reshaped}
        self.kept = _derivatives.kept(TORCH, node, [x.requires_grad for x in node.operands])
        self.saved = [
            x.value for x, kept in zip((*node.operands, *node.results), self.kept) if kept
        ]
        self.inputs = [x.value for x in node.operands if x.requires_grad]
        self.results = slice(node.results[0].value, node.results[-1].value + 1)

    def gradients(self, xp: AnyBackend, *flat: Any) -> tuple[Any, ...]:
        """Runs the VJP rule, given each argument's size, the saved tensors and the cotangents."""
        primitive, operands, results, params = self.node
        rest, known = iter(flat[len(self.arguments) :]), partial(_evaluated, flat)

        def shaped(x: Any, like: StandIn) -> Any:
            needs_it = x is not None and (like.is_reshaped or like.value in self.reshaped)
            return x.reshape(known(like.shape)) if needs_it else x

        arrays = [
            shaped(next(rest), x) if kept else Spec(known(x.shape), x.dtype)
            for x, kept in zip((*operands, *results), self.kept)
        ]
        cotangents = [shaped(next(rest), y) for y in results]
        if all(g is None for g in cotangents):
            return (None,) * (1 + len(self.inputs))
        count, sized = len(operands), {name: known(value) for name, value in params.items()}
        node = Node(primitive, arrays[:count], arrays[count:], sized)
        shapes = [known(x.shape) if x.requires_grad else None for x in operands]
        found = _derivatives.gradients(xp, node, cotangents, shapes)
        return None, *(
            g.reshape(known(self.arguments[x.value].shape))
            if x.is_reshaped and g is not None
            else g
            for g, x in zip(found, operands)
            if x.requires_grad
        )


def _attacher(backward: _Backward) -> Callable[[Sequence[Any], Sequence[int]], None]:
    """Makes the callback that attaches a replayed kernel's results to the autograd graph."""
    # `fast_path` refers to `backward` from native code, where the garbage collector cannot see a
    # cycle. So `backward` must not refer back to it.
    fast_path = _shortcut(backward.gradients, range(len(backward.arguments)))

    def attach(values: Sequence[Any], sizes: Sequence[int]) -> None:
        _attach((backward, fast_path, values, sizes), *[values[i] for i in backward.inputs])

    return attach


class JaggedShortcut(torch.autograd.Function):
    """The autograd node of a replayed recipe. Its forward only returns the finished results."""

    @staticmethod
    def forward(ctx: Any, call: Any, *inputs: torch.Tensor) -> Any:
        ctx.backward_pass, ctx.fast_path, values, ctx.sizes = call
        ctx.save_for_backward(*[values[i] for i in call[0].saved])
        ctx.set_materialize_grads(False)
        return values[call[0].results]

    @staticmethod
    def backward(ctx: Any, *cotangents: torch.Tensor | None) -> Any:
        flat = (*ctx.sizes, *ctx.saved_tensors, *cotangents)
        if not is_dynamo_compiling() and (gradients := ctx.fast_path(flat, {})) is not None:
            return gradients
        check_backward(ctx.backward_pass.node.primitive, flat[len(ctx.sizes) :])
        return ctx.backward_pass.gradients(TORCH, *flat)


# The fast path never runs under a transform, so the checks in `Function.apply` can be skipped.
_attach = super(torch.autograd.Function, JaggedShortcut).apply

TORCH.fast_paths |= {
    primitive: _shortcut(partial(_bound, primitive), ()) for primitive in PRIMITIVES.values()
}
