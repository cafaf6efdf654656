"""What one of dynamo's graphs does: its operations by name, and which of them may write memory."""

from __future__ import annotations

import builtins
import inspect
import operator
import re
from collections.abc import Callable, Collection, Hashable, Iterable
from pathlib import Path
from typing import Any

import torch
from torch import fx

from ops_torch import _private
from ops_torch import _private_dynamo as dynamo

_HERE = Path(__file__).parent
_NAMESPACES = torch, torch.nn.functional, torch.Tensor, operator, builtins
_SYMBOLIC = torch.SymInt, torch.SymFloat, torch.SymBool
# Dynamo keeps one example of each tensor, so after these it describes the tensor's past wrongly.
_CHANGES_METADATA = re.compile(
    r"(set|t|transpose|swapaxes|swapdims|(un)?squeeze|resize(_as)?|as_strided|detach)_"
)
# These stand for all memory, and for that of the graph's inputs, which may overlap unannounced.
_EVERYTHING, _INPUTS = "everything", "inputs"
ZEROS = ("new_zeros", "zeros", "zeros_like")
# For each op that reads only the shape, dtype or device of an argument, that argument's position.
METADATA = {
    **dict.fromkeys(("new_empty", "new_full", "new_ones", "new_zeros", "numel", "size"), 0),
    **dict.fromkeys(("expand_as", "reshape_as", "type_as", "view_as"), 1),
}


def example(x: Any) -> Any:
    """A node's fake tensor or symbolic number. Any other argument is itself."""
    return x.meta.get("example_value") if isinstance(x, fx.Node) else x


def number(x: Any) -> Any:
    """An int for a symbolic one, such as an axis that was passed across a graph break."""
    return int(example(x)) if isinstance(example(x), torch.SymInt) else x


def is_tensor(x: Any) -> bool:
    return isinstance(example(x), torch.Tensor)


def is_readable(x: Any) -> bool:
    """Whether it is an ordinary tensor with elements, whose sizes are known before it is run."""
    fake = example(x)
    if not dynamo.is_fake(fake) or fake.layout != torch.strided or fake.is_nested:
        return False
    return all(map(dynamo.hint, fake.shape))


def name_of(node: fx.Node) -> str:
    """The name of a method or of one of torch's functions, and "" for anything else."""
    name = str(node.target) if node.op == "call_method" else ""
    if node.op == "call_function":
        name = getattr(node.target, "__name__", "")
        name = name if any(getattr(x, name, None) is node.target for x in _NAMESPACES) else ""
    return name[2:-2] if name.startswith("__") else name


def called_like(node: fx.Node, function: Callable[..., Any], *first: Any) -> Any:
    """Calls `function` with the node's arguments, or returns None if it does not take them."""
    try:
        inspect.signature(function).bind(*first, *node.args, **node.kwargs)
    except TypeError:
        return None
    return function(*first, *node.args, **node.kwargs)


def is_zeros(node: fx.Node) -> bool:
    return name_of(node) in ZEROS and not {"out", "requires_grad"} & set(node.kwargs)


def operands_of(node: fx.Node) -> list[fx.Node]:
    """The nodes whose elements a node reads."""
    position, found = METADATA.get(name_of(node)), list[fx.Node]()
    fx.map_arg(([x for i, x in enumerate(node.args) if i != position], node.kwargs), found.append)
    return [x for x in found if is_tensor(x) or isinstance(example(x), (tuple, list))]


def readers_of(node: fx.Node) -> list[fx.Node]:
    return [user for user in node.users if node in operands_of(user)]


def source_line(node: fx.Node) -> str:
    """Such as `models.py:12`."""
    frames = re.findall(r'File "([^"]*)", line (\d+)', node.stack_trace or "")
    # Dynamo traces through our function modes, which are no part of the program.
    lines = [f"{Path(path).name}:{line}" for path, line in frames if Path(path).parent != _HERE]
    return lines[-1] if lines else "unknown"


def _tensors_of(node: fx.Node) -> list[torch.Tensor]:
    value = example(node)
    values = value if isinstance(value, (list, tuple)) else [value]
    return [x for x in values if dynamo.is_fake(x) and x.layout == torch.strided]


def _storages(nodes: Iterable[fx.Node]) -> set[Hashable]:
    return {dynamo.storage_id(x) for node in nodes for x in _tensors_of(node)}


def is_view(node: fx.Node) -> bool:
    return not _storages([node]).isdisjoint(_storages(node.all_input_nodes))


def structure(node: fx.Node) -> Hashable:
    """Equal for views that are taken alike, as each layer takes `edge_index[0]` anew."""
    inputs = node.all_input_nodes
    if name_of(node) not in ("getitem", "select", "unbind") or len(inputs) > 1 or not is_view(node):
        return node
    return name_of(node), structure(inputs[0]), repr((node.args[1:], node.kwargs))


def changes_metadata(graph: fx.Graph) -> bool:
    return any(_CHANGES_METADATA.fullmatch(name_of(node)) for node in graph.nodes)


def _writes_uncounted(node: fx.Node) -> bool:
    """Whether it may write to an operand without counting a new version of it."""
    if name_of(node) in ("embedding", "embedding_bag"):
        return any(x is not None for x in (*node.args[3:4], node.kwargs.get("max_norm")))
    return "batch_norm" in name_of(node) or name_of(node) == "instance_norm"


class Writes:
    """Where a graph may change memory, or a mode such as autograd's or autocast.

    A rewrite reads its operands later than the program did, which is right only if nothing has
    changed in between.

    Args:
        pure: The nodes that are known to change nothing.
    """

    def __init__(self, graph: fx.Graph, pure: Collection[fx.Node]) -> None:
        self._positions = {node: i for i, node in enumerate(graph.nodes)}
        self._inputs = _storages(x for x in graph.nodes if x.op in ("placeholder", "get_attr"))
        self._outputs = _storages(graph.output_node().all_input_nodes)
        calls = [x for x in graph.nodes if x.op.startswith("call") and x not in pure]
        self._writes = {node: written for node in calls if (written := self._written(node))}

    def memory(self, nodes: Iterable[fx.Node]) -> set[Hashable]:
        return {_INPUTS if x in self._inputs else x for x in _storages(nodes)}

    def _written(self, node: fx.Node) -> set[Hashable]:
        name, operands = name_of(node), [x for x in node.all_input_nodes if _tensors_of(x)]
        if isinstance(example(node), (*_SYMBOLIC, torch.Size)) or name == "_check":
            return set()
        if not name or not (operands or _tensors_of(node)):
            return {_EVERYTHING}
        if _writes_uncounted(node):
            return self.memory(operands)
        # The examples were changed in place as dynamo traced, so their versions tell which were.
        changed = [x for x in operands if any(_private.version_of(y) != 0 for y in _tensors_of(x))]
        return self.memory(changed + operands[: name.endswith("_")])

    def last_before(self, memory: set[Hashable], node: fx.Node) -> int:
        """The position of the last write to `memory` before a node, or -1."""
        end, watched = self._positions[node], memory | {_EVERYTHING}
        found = (self._positions[x] for x, written in self._writes.items() if written & watched)
        return max((x for x in found if x < end), default=-1)

    def may_change_after(self, tensor: fx.Node, node: fx.Node) -> bool:
        """Whether the rest of the graph may write to a tensor, or the caller has it and may."""
        memory, end = self.memory([tensor]), next(reversed(self._positions))
        return bool(memory & {_INPUTS, *self._outputs}) or self.is_changed(memory, node, end)

    def is_changed(self, memory: set[Hashable], after: fx.Node, before: fx.Node) -> bool:
        return self.last_before(memory, before) > self._positions[after]
