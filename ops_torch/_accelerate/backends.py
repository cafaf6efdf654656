"""The two back ends for dynamo: one runs a rewritten graph as it is, and one compiles it."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import fx
from torch.utils.checkpoint import checkpoint

from ops_core._rewriting.report import Entry
from ops_torch import _private_dynamo as dynamo
from ops_torch._accelerate import frames, ids
from ops_torch._accelerate.rewrite import rewrite

# The operation of an entry for a layer that `compat.pyg` has fused, and that so needs no dynamo.
WHOLE_LAYER = "the whole layer"


class _Call(threading.local):
    entries: list[Entry] | None = None


_CALL = _Call()


@contextmanager
def collecting() -> Iterator[list[Entry]]:
    """Collects the entries of the graphs that run in this context."""
    outer, entries = _CALL.entries, list[Entry]()
    _CALL.entries = entries
    try:
        yield entries
    finally:
        _CALL.entries = outer


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def is_collecting() -> bool:
    return _CALL.entries is not None


def note(*entries: Entry) -> None:
    if _CALL.entries is not None:
        _CALL.entries += entries


def as_it_is(module: fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """Leaves the derivatives to autograd, so that they go to any order."""
    if dynamo.has_traced_functions(module):
        # Dynamo traces the backward pass of a custom function without a derivative of its own.
        frames.refuse()
    faster, entries = rewrite(module, inputs)
    _restore_checkpoints(faster)

    def run(*args: Any) -> Any:
        note(*entries)
        return faster.forward(*args)

    return run


def _checkpoint(body: fx.GraphModule, *args: Any, **options: Any) -> Any:
    if context := dynamo.checkpoint_context(body):
        options["context_fn"] = context
    options["use_reentrant"] = False
    # Dynamo adds the buffers that a region reads to its arguments, and `checkpoint` refuses those
    # that change. The markers tell it whose random state to keep.
    devices = {x.device for x in args if isinstance(x, torch.Tensor)}
    markers = [torch.empty(0, device=device) for device in devices]
    learned = [x for x in args if isinstance(x, torch.Tensor) and x.requires_grad]
    rest = [None if any(x is y for y in learned) else [x] for x in args]

    def region(*given: Any) -> Any:
        inputs = iter(given)
        return body.forward(*(next(inputs) if x is None else x[0] for x in rest))

    return checkpoint(region, *learned, *markers, **options)


def _restore_checkpoints(module: fx.GraphModule) -> None:
    """Dynamo's op only marks a region for a compiler. Run as it is, it redraws random numbers."""
    for part in module.modules():
        if isinstance(part, fx.GraphModule):
            for node in filter(dynamo.is_checkpoint, part.graph.nodes):
                node.target = _checkpoint
            part.recompile()


def with_inductor(module: fx.GraphModule, inputs: list[Any], **options: Any) -> Callable[..., Any]:
    """The back end "jagged_ops". It takes the `mode` or `options` of `torch.compile`."""
    faster = rewrite(module, inputs).module
    given = zip(faster.graph.find_nodes(op="placeholder"), inputs)
    tensors = {node: x for node, x in given if isinstance(x, torch.Tensor)}
    for i, node in enumerate(faster.graph.find_nodes(op="call_function", target=ids.prepared)):
        owner = max(tensors, key=lambda x: _lifetime(tensors[x]))
        place = f"{i} of {len(faster.graph.nodes)}"
        arguments = owner, place, *node.args, "ids", "int32"
        with faster.graph.inserting_before(node):
            node.replace_all_uses_with(
                faster.graph.call_function(
                    torch.ops.jagged_ops_accelerate.prepared.default, arguments
                )
            )
        faster.graph.erase_node(node)
    faster.recompile()
    return dynamo.compile_with_inductor(faster, inputs, **options)


def _lifetime(x: torch.Tensor) -> tuple[bool, bool, int]:
    """Ranks a graph's inputs by how likely each is to last as long as its edges are in use."""
    return isinstance(x, torch.nn.Parameter), not x.is_floating_point(), x.numel()


dynamo.register_backend(with_inductor, name="jagged_ops")
dynamo.trace_any_grouped_mm(is_collecting)
dynamo.keep_unused_indexing(is_collecting)
