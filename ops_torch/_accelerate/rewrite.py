"""Rewrites one of dynamo's graphs, and records what became of each gather and scatter."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import fx

from ops_core._rewriting.report import Entry
from ops_torch import _private
from ops_torch import _private_dynamo as dynamo
from ops_torch._accelerate import gains, indexing, products
from ops_torch._accelerate.interpreter import Interpreter
from ops_torch._accelerate.program import changes_metadata, example, is_tensor, name_of, source_line

_DTYPES = {"float": "f", "bfloat": "bf", "int": "i"}


class Result(NamedTuple):
    module: fx.GraphModule
    entries: tuple[Entry, ...]


def rewrite(module: fx.GraphModule, inputs: Sequence[Any]) -> Result:
    """Returns an equivalent of `module`, whose checkpointed regions are rewritten too."""
    inner: dict[fx.Node, tuple[Entry, ...]] = {}
    for node in filter(dynamo.is_checkpoint, module.graph.nodes):
        name = node.args[0].target
        body = getattr(module, name)
        faster, inner[node] = rewrite(body, inputs)
        faster.meta.update(body.meta)
        setattr(module, name, faster)
    candidates = [
        x for x in module.graph.nodes if indexing.is_candidate(x) or products.is_grouped(x)
    ]
    try:
        faster, outcomes = _rewrite(module, candidates, inputs)
    except Exception as error:
        # The rules depend on the forms of dynamo's nodes, which any release may change.
        reason = f"the rewriter failed, with {type(error).__name__}: {error}"
        faster, outcomes = module, dict.fromkeys(candidates, (False, reason))
    entries: list[Entry] = []
    for node in module.graph.nodes:
        if node in outcomes:
            tensors = [example(x) for x in node.all_input_nodes if is_tensor(x)]
            described = operation(name_of(node), tensors, example(node))
            entries.append(Entry(source_line(node), described, *outcomes[node]))
        entries += inner.get(node, ())
    return Result(faster, tuple(entries))


def _rewrite(
    module: fx.GraphModule, candidates: Sequence[fx.Node], inputs: Sequence[Any]
) -> tuple[fx.GraphModule, dict[fx.Node, tuple[bool, str]]]:
    if not all(_private.is_plain(x) for x in inputs if isinstance(x, torch.Tensor)):
        return module, dict.fromkeys(candidates, (False, "its graph takes a subclass of Tensor"))
    if changes_metadata(module.graph):
        reason = "its graph changes a tensor's shape or storage in place"
        return module, dict.fromkeys(candidates, (False, reason))
    sites, outcomes = {}, {}
    for node in candidates:
        found = products.why_left(node) if products.is_grouped(node) else indexing.read(node)
        if isinstance(found, indexing.Site):
            sites[node] = found
        else:
            outcomes[node] = found is None, found or "compat.grouped_mm"
    has_grouped = any(is_rewritten for is_rewritten, _ in outcomes.values())
    work = [x.work for x in sites.values()]
    if not (has_grouped or (work and gains.pays(work, products.multiplications(module.graph)))):
        return module, outcomes | dict.fromkeys(sites, (False, "it is too small to gain"))
    with (
        # The rules apply only where autocast changes no dtype, which may be in a region without it.
        torch.autocast("cpu", enabled=False),
        torch.autocast("cuda", enabled=False),
        # The caller's hooks, such as those of `checkpoint`, must not see the fake tensors.
        torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, torch.Tensor.detach),
    ):
        last = Interpreter(module, sites, ())
        faster = last.run()
        if last.built:
            last = Interpreter(module, sites, last.built)
            faster = last.run()
    for node in sites:
        notes = ", ".join(dict.fromkeys(last.notes.get(node, ())))
        outcomes[node] = bool(notes), notes or "it is unused, or its operands change in place"
    return faster, outcomes


def operation(name: str, tensors: Sequence[torch.Tensor], result: torch.Tensor) -> str:
    """Describes a call in the report, as in `index f32[5,4] -> f32[9,4]`."""

    def shown(x: torch.Tensor) -> str:
        dtype = str(x.dtype).removeprefix("torch.")
        kind = dtype.rstrip("0123456789")
        sizes = ",".join(str(dynamo.hint(n) or n) for n in x.shape)
        return f"{_DTYPES.get(kind, kind)}{dtype.removeprefix(kind)}[{sizes}]"

    given = tensors[0 if name in ("getitem", "index_select", "gather", "_grouped_mm") else -1]
    return f"{'index' if name == 'getitem' else name.lstrip('_')} {shown(given)} -> {shown(result)}"
