"""A tensor of which each rank holds a range of rows: a sharded table, its gradient, its state.

torch's DTensor does not serve. It cannot place a table whole on one rank of a group, and it refuses
to meet plain tensors, as it must when one call clips or steps a whole model.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import accumulate
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ops_core._distributed.group import Group
from ops_core._distributed.placement import Placement
from ops_torch import _private
from ops_torch._group import ACROSS
from ops_torch._tables.gradient import Contents, RowGradient
from ops_torch._tables.sharded_messages import Peers
from ops_torch._tables.steps import zeros

aten = torch.ops.aten
_OP = "a sharded table"


class RowLayout(NamedTuple):
    """Rank `r` of `group` holds rows `bounds[r]:bounds[r + 1]`, and this process is `rank`."""

    bounds: tuple[int, ...]
    group: Any
    rank: int
    gradient_scale: float  # 1 for the gradient of the ranks' summed losses, or 1 / ranks.

    @staticmethod
    def of_tables(plan: Placement, group: Any, rank: int, scale: float) -> list[RowLayout]:
        held = [{x.table: x.rows for x in plan.pieces(other)} for other in range(plan.devices)]
        counts = [[rows.get(name, 0) for rows in held] for name in plan.schema.names]
        return [RowLayout((0, *accumulate(rows)), group, rank, scale) for rows in counts]

    @property
    def rows(self) -> slice:
        return slice(*self.bounds[self.rank : self.rank + 2])

    @property
    def holders(self) -> list[int]:
        """The ranks that have any rows."""
        return [r for r, end in enumerate(self.bounds[1:]) if end > self.bounds[r]]

    @property
    def peers(self) -> Peers:
        return Peers(self.group, self.rank, len(self.bounds) - 1)

    def ranks(self) -> Group:
        return ACROSS.group(_OP, self.group)


class ShardedRows(Tensor):
    """A tensor with the shape of the whole table, that stores only this rank's rows.

    Elementwise ops work on those rows. A norm, sum, extreme, `any` or `all` of the whole is a
    collective call, and gives every rank the same plain tensor.
    """

    __module__ = "ops_torch.nn"
    __torch_function__ = _private.no_torch_function
    local_rows: Tensor
    row_layout: RowLayout

    @staticmethod
    def __new__(
        cls: type[ShardedRows], local: Tensor, layout: Sequence[Any], learns: bool | None = None
    ) -> Any:
        """Unless `learns` is None, the result is a parameter with that `requires_grad`."""
        layout = layout if isinstance(layout, RowLayout) else RowLayout(*layout)
        shape = layout.bounds[-1], *local.shape[1:]
        self = _private.wrapper(cls, shape, dtype=local.dtype, device=local.device)
        self.local_rows, self.row_layout = local, layout
        return self if learns is None else torch.nn.Parameter(self, learns)

    def to_local(self) -> Tensor:
        """This rank's rows, with no copy. Differentiable."""
        return local_parts([self], {0})[0]

    def full_tensor(self) -> Tensor:
        """The whole table, on every rank. It is a collective call, and differentiable."""
        return _gathered(self.to_local(), self.row_layout)

    def fill_rows_(self, init: Callable[[Tensor], Any]) -> None:
        """Calls `init` on this rank's rows, with random numbers that differ between the ranks."""
        with _seeded_by_rank(self):
            if len(self.local_rows) > 0:
                init(self.local_rows)

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _rule_for(op)(op, *args, **(kwargs or {}))

    def _with(self, local: Tensor) -> ShardedRows:
        return ShardedRows(local, self.row_layout)

    def _set_data(self, value: Tensor) -> None:
        """`Module.to` assigns `.data`, so the wrapper has to take on the new dtype and device."""
        local = _rows_beside(self, value).detach()
        Tensor.data.__set__(self, self._with(local))  # type: ignore[attr-defined]
        self.local_rows = local

    data = property(lambda self: self.detach(), _set_data)

    def _learns(self) -> bool | None:
        return self.requires_grad if isinstance(self, torch.nn.Parameter) else None

    def __deepcopy__(self, memo: Any) -> Tensor:
        return ShardedRows(self.local_rows.clone(), self.row_layout, self._learns())

    def __reduce_ex__(self, protocol: Any) -> Any:
        return ShardedRows, (self.local_rows, tuple(self.row_layout), self._learns())

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        rows = self.row_layout.rows
        return f"ShardedRows(rows {rows.start}:{rows.stop} of {len(self)}, {self.local_rows!r})"


def local_parts(
    tables: Sequence[ShardedRows], read: set[int], scales: bool = True
) -> Sequence[Tensor]:
    """This rank's rows of each table. Those numbered in `read` get a gradient on every rank.

    Without `scales`, the caller applies the layouts' `gradient_scale`.
    """
    if torch.is_grad_enabled():
        return _ToLocal.apply(read, scales, *tables)
    return [x.local_rows for x in tables]


class _ToLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, read: set[int], scales: bool, *tables: ShardedRows) -> Any:
        ctx.read, ctx.scales, ctx.tables, ctx.is_taken = read, scales, tables, False
        ctx.set_materialize_grads(False)
        parts = tuple(x.local_rows.detach() for x in tables)
        ctx.mark_non_differentiable(*[y for x, y in zip(tables, parts) if not x.requires_grad])
        return parts

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> Any:
        gradients: list[Tensor | None] = [None] * len(cotangents)
        for number in ctx.read:
            table, g = ctx.tables[number], cotangents[number]
            if not ctx.needs_input_grad[2 + number]:
                continue
            if g is None and ctx.is_taken:  # A stepper has the gradient already.
                continue
            if g is None:  # Clipping and unscaling are collective, so no rank may skip a table.
                g = RowGradient(Contents([]), table.local_rows.shape, table.dtype, table.device)
            elif ctx.scales and (scale := table.row_layout.gradient_scale) != 1:
                g = g * scale
            wrap = _FromLocal.apply if g.requires_grad else ShardedRows
            gradients[number] = wrap(g, table.row_layout)
        return None, None, *gradients


class _FromLocal(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, local: Tensor, layout: RowLayout) -> Tensor:
        ctx.layout = layout
        return ShardedRows(local.detach(), layout)

    @staticmethod
    def backward(ctx: Any, cotangent: Tensor) -> Any:
        raise NotImplementedError(f"{_OP}: its gradient cannot be differentiated again")


def _gathered(local: Tensor, layout: RowLayout) -> Tensor:
    margins = layout.rows.start, layout.bounds[-1] - layout.rows.stop
    padded = torch.nn.functional.pad(local, (0, 0) * (local.ndim - 1) + margins)
    return layout.ranks().sum(padded)


def _whole(x: Any) -> Any:
    return _gathered(x.local_rows, x.row_layout) if isinstance(x, ShardedRows) else x


def _rows_beside(like: Any, x: Any) -> Any:
    """The part of an operand that meets this rank's rows of `like` in an elementwise op."""
    if not isinstance(like, ShardedRows):
        return _whole(x)
    is_alike = isinstance(x, ShardedRows) and x.row_layout[:2] == like.row_layout[:2]
    if is_alike and x.ndim == like.ndim:
        return x.local_rows
    if hasattr(x, "device_mesh"):
        from ops_torch._tables.sharded_dtensors import rows_in

        return rows_in(x, like)
    x = _whole(x)
    has_rows = isinstance(x, Tensor) and x.ndim == like.ndim and len(x) == len(like)
    return x[like.row_layout.rows] if has_rows else x


def as_saved(x: Any) -> Any:
    """Makes sharded rows a DTensor, which torch's checkpoint helpers need in a `state_dict`."""
    if not isinstance(x, ShardedRows):
        return x
    from ops_torch._tables.sharded_dtensors import as_dtensor

    return as_dtensor(x)


def laid_out_as(table: ShardedRows, x: Any) -> Any:
    """Shards a checkpoint's entry like `table`, if it has a row for each of that table's.

    Anything else comes back as it is, for the caller to refuse or to keep.
    """
    if not isinstance(x, Tensor) or x.shape[:1] != table.shape[:1]:
        return x
    like = table._with(table.local_rows.new_empty(len(table.local_rows), *[0] * (x.ndim - 1)))
    with torch.no_grad():
        local = _rows_beside(like, x.detach() if type(x) is torch.nn.Parameter else x)
    is_slice = local.untyped_storage().nbytes() > local.nbytes  # It would keep the rest alive.
    return table._with(local.clone() if is_slice else local)


def lay_out_entries(state_dict: dict[str, Any], entries: Mapping[str, ShardedRows]) -> None:
    """Shards a checkpoint's entries like those of the module that is about to load them."""
    for key, x in entries.items():
        if key in state_dict:
            state_dict[key] = laid_out_as(x, state_dict[key])
        elif len(x.local_rows) == 0:  # A rank needs no entry for a table that it has none of.
            state_dict[key] = x.detach()


@contextmanager
def _seeded_by_rank(x: ShardedRows, generator: torch.Generator | None = None) -> Iterator[None]:
    """Ranks with one seed draw different numbers inside this, and the same ones after it."""
    device = "cpu" if generator is None else generator.device
    seed = int(torch.randint(2**62, (), generator=generator, device=device)) + x.row_layout.rank
    with torch.random.fork_rng([x.device] if x.is_cuda else []):
        source = torch.cuda.default_generators[x.device.index] if x.is_cuda else None
        (source or torch.default_generator).manual_seed(seed)
        yield


def _elementwise(op: Any, *args: Any, **kwargs: Any) -> Any:
    operands = [x for x in (*args, *kwargs.values()) if isinstance(x, Tensor)]
    if op._schema.is_mutable:
        like = kwargs.get("out", args[0])
    else:
        like = max(operands, key=lambda x: (x.ndim, x.shape[:1], isinstance(x, ShardedRows)))
    kwargs = {name: _rows_beside(like, x) for name, x in kwargs.items()}
    result = op(*[_rows_beside(like, x) for x in args], **kwargs)
    if not isinstance(like, ShardedRows):
        return result
    if op._schema.is_mutable:
        torch.autograd.graph.increment_version(like.local_rows)
        return like
    return _private.map_only(Tensor, like._with, result)


def _alias(op: Any, x: ShardedRows) -> ShardedRows:
    if x.is_inference() == torch.is_inference_mode_enabled():  # Autograd does this in each step.
        return x._with(x.local_rows)
    with torch.inference_mode(x.is_inference()):  # It has to share the version counter of `x`.
        return x._with(x.local_rows)


def _random(op: Any, x: ShardedRows, *args: Any, generator: Any = None, **kwargs: Any) -> Any:
    with _seeded_by_rank(x, generator):
        return _elementwise(op, x, *args, **kwargs)


def _for_each(op: Any, firsts: list[Tensor], *args: Any, **kwargs: Any) -> Any:
    """For the `foreach` and `fused` forms of elementwise ops, whose lists may mix in plain ones."""

    def parts(x: Any) -> Any:
        return list(map(_rows_beside, firsts, x)) if isinstance(x, list) else x

    results = op(parts(firsts), *map(parts, args), **kwargs)
    if results is None:
        return torch.autograd.graph.increment_version(parts(firsts))
    return [x._with(y) if isinstance(x, ShardedRows) else y for x, y in zip(firsts, results)]


def _reduction(op: Any, x: ShardedRows, *args: Any, **kwargs: Any) -> Any:
    named = dict(zip([argument.name for argument in op._schema.arguments[1:]], args)) | kwargs
    dims = named.get("dim")
    axes = {dim % x.ndim for dim in ([dims] if isinstance(dims, int) else dims or range(x.ndim))}
    if 0 not in axes:
        return _private.map_only(Tensor, x._with, op(x.local_rows, *args, **kwargs))
    if len(axes) < x.ndim or x.numel() == 0 or len(op._schema.returns) > 1:
        return _on_whole_tables(op, x, *args, **kwargs)
    part, kind = op(_some_rows(x), *args, **kwargs), op.overloadpacket
    if kind is aten.mean:
        part = part * (len(x.local_rows) / len(x))
    parts = _from_all_ranks(part, x.row_layout)[x.row_layout.holders]
    if kind is aten.linalg_vector_norm:
        return _norm_of_norms(parts, named.get("ord", 2))
    return _COMBINED_BY[kind](parts, 0)


def _some_rows(x: ShardedRows) -> Tensor:
    """A rank without rows still sends a result of the right type, which no rank uses."""
    if len(x.local_rows) > 0:
        return x.local_rows
    return torch.zeros(1, *x.shape[1:], dtype=x.dtype, device=x.device)


def _from_all_ranks(part: Tensor, layout: RowLayout) -> Tensor:
    return layout.ranks().exchange(part.expand(len(layout.bounds) - 1, *part.shape))


def _norm_of_norms(parts: Tensor, order: float) -> Tensor:
    return parts.sum(0) if order == 0 else torch.linalg.vector_norm(parts, order, 0)


def _norms(op: Any, tensors: list[Tensor], order: float = 2, dtype: Any = None) -> list[Tensor]:
    """The norms for gradient clipping, in one collective call for all tables of a group."""
    sharded = {i: x for i, x in enumerate(tensors) if isinstance(x, ShardedRows)}
    rows = [_some_rows(sharded[i]) if i in sharded else x for i, x in enumerate(tensors)]
    norms = list(op(rows, order, dtype))
    for group, layout in {x.row_layout.group: x.row_layout for x in sharded.values()}.items():
        numbers = [i for i, x in sharded.items() if x.row_layout.group is group]
        gathered = _from_all_ranks(torch.stack([norms[i] for i in numbers]), layout)
        for i, parts in zip(numbers, gathered.T):
            holders = sharded[i].row_layout.holders
            norms[i] = _norm_of_norms(parts[holders], order).to(norms[i].dtype)
    return norms


def _unscale(op: Any, gradients: Sequence[Tensor], found: Tensor, factor: Tensor) -> None:
    """Shares the flag for non-finite gradients, so that all ranks skip a step or none does."""
    op([_rows_beside(x, x) for x in gradients], found, factor)
    sharded = [x for x in gradients if isinstance(x, ShardedRows)]
    for layout in {x.row_layout.group: x.row_layout for x in sharded}.values():
        found.copy_(layout.ranks().max(found))


def _new_empty_strided(op: Any, x: ShardedRows, size: Any, stride: Any, **options: Any) -> Any:
    """With `copy_`, this is how autograd copies a gradient."""
    if (tuple(size), tuple(stride)) != (x.shape, x.stride()):
        return op(x.local_rows, size, stride, **options)
    return x._with(op(x.local_rows, x.local_rows.shape, stride, **options))


def _zeros_like(op: Any, x: ShardedRows, dtype: Any = None, device: Any = None, **_: Any) -> Any:
    return x._with(zeros(x.local_rows.shape, dtype or x.dtype, device or x.device))


def _on_whole_tables(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Runs any other op on gathered copies, and refuses one that writes or needs a gradient."""
    if (result := op.decompose(*args, **kwargs)) is not NotImplemented:
        return result

    def gather(x: ShardedRows) -> Tensor:
        is_aliased = any(argument.alias_info for argument in op._schema.arguments)
        if is_aliased or (x.requires_grad and torch.is_grad_enabled()):
            raise NotImplementedError(
                f"{_OP}: {op} needs all of its rows. Use table.full_tensor() on every rank, "
                "or table.to_local() for this rank's rows"
            )
        return _whole(x)

    args, kwargs = _private.map_only(ShardedRows, gather, (args, kwargs))
    return op(*args, **kwargs)


_private.allow_foreach(ShardedRows)


def _packets(names: str) -> list[Any]:
    return [getattr(aten, name) for name in names.split()]


_COMBINED_BY: dict[Any, Callable[..., Tensor]] = {
    **dict.fromkeys(_packets("sum mean linalg_vector_norm"), torch.sum),
    **dict.fromkeys(_packets("max amax"), torch.amax),
    **dict.fromkeys(_packets("min amin"), torch.amin),
    aten.any: torch.any,
    aten.all: torch.all,
}
_RULES: dict[Any, Callable[..., Any]] = {
    **dict.fromkeys(_packets("detach alias"), _alias),
    **dict.fromkeys(
        _packets("_to_copy clone copy_ empty_like ones_like full_like fill_ zero_ masked_fill_"),
        _elementwise,
    ),
    **dict.fromkeys(_packets("uniform_ normal_ bernoulli_ rand_like randn_like"), _random),
    **dict.fromkeys(
        _packets("new_empty new_zeros new_ones new_full"),
        lambda op, x, *args, **kwargs: op(x.local_rows, *args, **kwargs),
    ),
    **dict.fromkeys(_COMBINED_BY, _reduction),
    **dict.fromkeys(_packets("_fused_adam_ _fused_adamw_ _fused_sgd_ _fused_adagrad_"), _for_each),
    aten._foreach_norm: _norms,
    aten._amp_foreach_non_finite_check_and_unscale_: _unscale,
    aten.new_empty_strided: _new_empty_strided,
    aten.zeros_like: _zeros_like,
}


def _rule_for(op: Any) -> Callable[..., Any]:
    if (rule := _RULES.get(op.overloadpacket)) is not None:
        return rule
    if torch.Tag.pointwise in op.tags:
        return _elementwise
    name = op.overloadpacket.__name__
    single = getattr(aten, name.removeprefix("_foreach_"), None)
    if name.startswith("_foreach_") and single is not None and single not in _COMBINED_BY:
        return _for_each
    return _on_whole_tables
