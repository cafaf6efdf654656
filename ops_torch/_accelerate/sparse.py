"""Products of a sparse and a dense matrix. A mode finds them, as dynamo captures none."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ops_core._grouping import Grouping
from ops_core._primitives.edges import EdgeEnds, gather_reduce
from ops_core._primitives.jagged.labels import label_rows
from ops_core._rewriting import costs
from ops_core._rewriting.report import Entry
from ops_torch import _private
from ops_torch._accelerate import backends, ids
from ops_torch._accelerate.uncaptured import calling_line
from ops_torch._backend import TORCH
from ops_torch._devices import why_no_kernels

_PRODUCTS = (
    *(torch.mm, torch.matmul, torch.spmm, _private.sparse_mm),
    *(Tensor.mm, Tensor.matmul, Tensor.__matmul__),
)


def _why_left(matrix: Tensor, x: Tensor) -> str | None:
    is_plain = matrix.layout in (torch.sparse_coo, torch.sparse_csr) and not matrix.dense_dim()
    is_plain = is_plain and x.layout == torch.strided and matrix.ndim == x.ndim == 2
    if not (is_plain and _private.is_plain(matrix) and _private.is_plain(x)):
        return "it is not a COO or CSR matrix times a dense one"
    if (matrix.shape[1], matrix.dtype, matrix.device) != (len(x), x.dtype, x.device):
        return "its operands do not match"
    if x.dtype not in (torch.float32, torch.float64) or _private.is_autocasting():
        return "it is not in float32 or float64"
    if matrix.requires_grad:
        return "the sparse matrix needs a gradient"
    if not matrix.is_sparse and not (x.requires_grad and torch.is_grad_enabled()):
        return "without a gradient, torch's own is as fast"
    count = _private.sparse_entries(matrix)
    if (
        not 0 < count < 2**31
        or max(matrix.shape) >= 2**31
        or count * x.shape[1] < 2 * costs.CALL_COST
    ):
        return "it is too small to gain, or too large for 32-bit ids"
    return why_no_kernels(x.device)


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _product(function: Any, matrix: Tensor, x: Tensor) -> Tensor:
    reason = _why_left(matrix, x)
    operation = f"sparse product {list(matrix.shape)} by {list(x.shape)}"
    backends.note(Entry(calling_line(), operation, not reason, reason or "gather_reduce"))
    if reason:
        return function(matrix, x)
    if matrix.is_sparse:
        (rows, columns), values = _private.coo_parts(matrix)
    else:
        columns, values = matrix.col_indices(), matrix.values()
        rows = label_rows(TORCH, matrix.crow_indices(), len(values), "accelerate: crow_indices")
    targets, sources = matrix.shape
    ends = [ids.checked(*end, "index_select") for end in ((columns, sources), (rows, targets))]
    names = "accelerate: columns", "accelerate: rows"
    edges = EdgeEnds(*(Grouping(end, "ids", name) for end, name in zip(ends, names)))
    edges = edges.with_prepared(ids.prepared(ends[0], ends[1], sources, targets))
    return gather_reduce(TORCH, x, edges, targets, values[:, None])


class SparseProducts(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_product = func in _PRODUCTS and len(args) == 2 and not kwargs
        if is_product and isinstance(args[1], Tensor) and args[0].layout != torch.strided:
            return _product(func, *args)
        return func(*args, **kwargs or {})
