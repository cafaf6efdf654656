"""Every use of the private interfaces of dynamo, inductor and symbolic sizes."""

from __future__ import annotations

import enum
import logging
import operator
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._C._dynamo.eval_frame import _FrameAction as FrameAction
from torch._C._dynamo.eval_frame import _FrameExecStrategy as FrameExecStrategy
from torch._dynamo import config, optimize, register_backend
from torch._dynamo.comptime import comptime
from torch._dynamo.output_graph import OutputGraph
from torch._dynamo.types import ConvertFrameReturn
from torch._ops import HigherOrderOperator
from torch._subclasses.fake_impls import register_op_impl
from torch._subclasses.fake_tensor import FakeTensor
from torch.fx.experimental import _config as symbolic_config
from torch.fx.experimental.symbolic_shapes import has_free_unbacked_symbols, statically_known_true
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from ops_torch import _private

__all__ = ["comptime", "register_backend"]

_SETTINGS = (
    config._make_closure_patcher(
        # Dynamo would run NumPy's functions as torch's, which round and draw other numbers.
        trace_numpy=False,
        # It would not notice a hook that is added after the first call.
        skip_nnmodule_hook_guards=False,
        # What it fails to trace still has to run, or to raise the program's own error.
        suppress_errors=True,
        # Layers of several widths share their code, and each width is a compilation of that.
        recompile_limit=64,
    ),
    # Two sizes that are equal in the first batch need not be in the next.
    symbolic_config._make_closure_patcher(use_duck_shape=False),  # type: ignore[attr-defined]
)


class Skip(enum.Enum):
    FRAME = FrameExecStrategy(FrameAction.SKIP, FrameAction.DEFAULT)
    CALLEES_TOO = FrameExecStrategy(FrameAction.SKIP, FrameAction.SKIP)


def optimized(
    f: Callable[..., Any],
    backend: Callable[..., Any],
    on_frame: Callable[[Any, Callable[[], Any]], Any],
) -> Callable[..., Any]:
    """`f` under dynamo with symbolic sizes, and settings under which it keeps its meaning.

    Args:
        on_frame: Gets each frame that has no compiled code for its values, and a function that
            compiles it. It returns what that does, or a `Skip` for this one call.
    """
    context: Any = optimize(backend, dynamic=True)

    class Callback(type(context.callback)):  # type: ignore[misc]
        def __call__(self, frame: Any, *rest: Any) -> Any:
            found = on_frame(frame, partial(_quietly, super().__call__, frame, *rest))
            if isinstance(found, Skip):
                return ConvertFrameReturn(frame_exec_strategy=found.value, apply_to_code=False)
            return found

    context.callback.__class__ = Callback
    compiled = context(f)

    def call(*args: Any, **kwargs: Any) -> Any:
        reverts = [change() for change in _SETTINGS]
        try:
            return compiled(*args, **kwargs)
        finally:
            for revert in reverts:
                revert()

    return call


def _quietly(function: Callable[..., Any], *args: Any) -> Any:
    """Dynamo warns of graph breaks with advice on its settings, which our users do not control."""
    logger = logging.getLogger("torch._dynamo")
    level = logger.level
    logger.setLevel(logging.ERROR if logger.getEffectiveLevel() == logging.WARNING else level)
    try:
        return function(*args)
    finally:
        logger.setLevel(level)


def can_start_dynamo() -> bool:
    """Whether no transform, mode or other tracer is active."""
    return not (_private.is_traced_or_transformed() or fx._symbolic_trace.is_fx_symbolic_tracing())


def compile_with_inductor(
    module: fx.GraphModule, inputs: list[Any], mode: str | None = None, options: Any = None
) -> Callable[..., Any]:
    return torch._TorchCompileInductorWrapper(mode, options, None)(module, inputs)


def is_checkpoint(node: fx.Node) -> bool:
    return node.target is torch.ops.higher_order.tag_activation_checkpoint


def has_traced_functions(module: fx.GraphModule) -> bool:
    """Whether it holds a function that dynamo traced for an op other than `checkpoint`."""
    parts = [part for part in module.modules() if isinstance(part, fx.GraphModule)]
    nodes = [node for part in parts for node in part.graph.nodes if not is_checkpoint(node)]
    return any(isinstance(node.target, HigherOrderOperator) for node in nodes)


def checkpoint_context(body: fx.GraphModule) -> Any:
    """The `context_fn` that the program gave to `checkpoint`, if any."""
    return body.meta.get("_checkpoint_context_fn")


def trace_any_grouped_mm(is_wanted: Callable[[], bool]) -> None:
    """On fake tensors `grouped_mm` takes only bfloat16, though the CPU's takes any float."""

    @register_op_impl(lambda op: op is torch.ops.aten._grouped_mm.default and is_wanted())
    def fake(mode: Any, op: Any, a: Any, b: Any, *rest: Any, **named: Any) -> Any:
        if not (a.is_cpu and a.dtype == b.dtype == torch.float32 and (a.ndim, b.ndim) == (2, 3)):
            return NotImplemented
        with mode:
            return a.new_empty(a.shape[0], b.shape[2])


def keep_unused_indexing(is_wanted: Callable[[], bool]) -> None:
    """Dynamo drops an `x[ids]` that nothing uses, and with it the error for an id out of range."""
    prune = OutputGraph.remove_unused_graphargs

    def is_by_tensor(node: fx.Node) -> bool:
        return any(is_fake(x.meta.get("example_value")) for x in node.all_input_nodes[1:])

    def prune_the_rest(output: Any) -> None:
        if not is_wanted():
            return prune(output)
        subscripts = output.graph.find_nodes(op="call_function", target=operator.getitem)
        user = output.graph.call_function(tuple, ([*filter(is_by_tensor, subscripts)],))
        prune(output)
        output.graph.erase_node(user)

    OutputGraph.remove_unused_graphargs = prune_the_rest  # type: ignore[assignment, method-assign]


def is_fake(x: Any) -> bool:
    """Whether it is the example of a plain tensor, and not of a subclass or a transform's."""
    return type(x) is FakeTensor


def storage_id(x: torch.Tensor) -> int:
    return x.untyped_storage()._cdata


def hint(size: Any) -> int:
    """A size in the call that is being traced, or 0 if it depends on data. This adds no guard."""
    if isinstance(size, int):
        return size
    return 0 if has_free_unbacked_symbols(size) else int(size.node.hint)


def expression(size: torch.SymInt) -> Any:
    return size.node.expr


def simplified(size: Any) -> Any:
    """An int, if the size is known to be one."""
    return int(size) if isinstance(size, torch.SymInt) and size.node.expr.is_number else size


def guard(condition: Any) -> None:
    """Has the compiled code serve only the calls in which a condition on sizes is as it is now."""
    bool(condition)


def surely_equal(a: Any, b: Any) -> bool:
    return statically_known_true(a == b)


def evaluated(size: torch.SymInt, symbol: Callable[[Any], Any]) -> Any:
    """Works out a size with Python's operators, from what `symbol` gives for each symbol in it."""
    expr = size.node.expr
    return sympy_interp(PythonReferenceAnalysis, {x: symbol(x) for x in expr.free_symbols}, expr)


def real_local(context: Any, name: str) -> Any:
    """Inside `comptime`, the object behind a traced local, or None if the trace made it."""
    source = context.get_local(name)._i_will_not_complain_if_bc_breaks_VariableTracker().source
    graph = context._i_will_not_complain_if_bc_breaks_InstructionTranslator().output
    scopes = {"G": graph.global_scope, "L": graph.local_scope}
    return source and source.get_value(scopes, {}, {})
