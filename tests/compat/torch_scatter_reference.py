"""torch_scatter's results in plain torch, one group at a time, and small calls of each function."""

import itertools

import numpy as np
import torch

REDUCTIONS = ("sum", "add", "mean", "min", "max")


def _kind(name, args):
    words = [w for w in name.split("_") if w not in ("scatter", "segment", "coo", "csr")]
    return "_".join(words) or args.get("reduce", "sum")


def _reduce(name, kind, x, start, args):
    """One group's entries `x`, with what `out` holds (no entry or one), to a scalar."""
    both, count = torch.cat([start, x]), max(len(x), 1)
    if kind in ("sum", "add"):
        return both.sum()
    if kind == "mul":
        return both.prod()
    if kind == "mean":
        rounding = "floor" if name.startswith("scatter") else "trunc"
        return both.sum().div(count, rounding_mode=None if x.is_floating_point() else rounding)
    if kind == "std":
        squares = ((x - x.sum() / count) ** 2).sum() + start.sum()
        divisor = max(count - args.get("unbiased", True), 1) + 1e-6
        return (squares / divisor).sqrt() if squares != 0 else squares
    assert kind == "logsumexp"
    if len(both) == 0:
        return both.sum()
    scale = x[x.argmax()].exp() if len(x) else 0
    return (both.exp().sum() + args.get("eps", 1e-12) * scale).log()


def _members(index, is_csr, group):
    if is_csr:
        return torch.arange(index[group], index[group + 1])
    return (index == group).nonzero()[:, 0]


def _along_one_line(name, args, src, index, out, size):
    """The results for 1-D `src`, `index` and `out`."""
    kind, is_csr = _kind(name, args), name.endswith("csr")
    if kind == "gather" or kind.endswith("softmax"):
        rows = size if kind == "gather" else len(src)
        result = src.new_zeros(rows) if out is None else out.clone()
        for group in range(len(src) if kind == "gather" else size):
            members = _members(index, is_csr, group)
            if kind == "gather":
                result[members] = src[group]
            elif len(members):
                options = args if kind == "log_softmax" else {"eps": 0}
                logs = src[members] - _reduce(name, "logsumexp", src[members], src[:0], options)
                result[members] = logs.exp() if kind == "softmax" else logs
        return [result]
    values, positions = [], []
    for group in range(size):
        members = _members(index, is_csr, group)
        start = src[:0] if out is None or is_csr else out[group : group + 1]
        if kind not in ("min", "max"):
            values.append(_reduce(name, kind, src[members], start, args))
            continue
        both = torch.cat([start, src[members]])
        places = [len(src)] * len(start) + members.tolist()
        first = getattr(both, f"arg{kind}")() if places else None
        values.append(both[first] if places else both.sum())
        positions.append(places[first] if places else len(src))
    has_positions = positions and "reduce" not in args
    return [torch.stack(values), *([torch.tensor(positions)] if has_positions else [])]


def reference(name, src, out=None, **args):
    index = args.get("index", args.get("indptr"))
    dim = args.get("dim", -1) % src.ndim if name.startswith("scatter") else index.ndim - 1
    index = index.reshape(*[1] * (dim if index.ndim == 1 else 0), *index.shape)
    index = index.reshape(*index.shape, *[1] * (src.ndim - index.ndim)).movedim(dim, -1)
    src, out = (x if x is None else x.movedim(dim, -1) for x in (src, out))
    lanes = src.shape[:-1]
    index = index.expand(*lanes, src.shape[-1] if index.shape[-1] == 1 else -1)
    sizes = {"gather_coo": index.shape[-1], "gather_csr": args.get("capacity")}
    size = sizes.get(name, index.shape[-1] - 1 if name.endswith("csr") else args.get("dim_size"))
    lines = [
        _along_one_line(name, args, src[at], index[at], None if out is None else out[at], size)
        for at in itertools.product(*map(range, lanes))
    ]
    return [torch.stack(parts).reshape(*lanes, -1).movedim(-1, dim) for parts in zip(*lines)]


# The shape of src, that of the index, and dim. Seven entries fall into four groups.
_SCATTER_SHAPES = [
    ((7, 3), (7,), 0),
    ((2, 7, 3), (1, 7, 3), 1),
    ((7,), (7,), -1),
    ((2, 7, 3), (7,), -2),
    ((2, 3, 7), (2, 1, 7), -1),
    ((7, 3, 2), (7, 3), 0),
    ((2, 2, 7, 3, 2), (1, 2, 7, 1, 2), 2),
    ((2, 7), (2, 1), 1),
]
# The shapes before and after the reduced axis, and the index's shape before it.
_SORTED_SHAPES = [((), (3,), ()), ((2, 3), (2,), (2, 1)), ((), (), ()), ((2,), (), (1,))]


def calls(name, dtype="float64", with_out=False, rows=7, groups=4):
    """NumPy arguments for each way to broadcast. Values tie, and group 1 is empty."""
    rng = np.random.default_rng(0)

    def values(*shape):
        return rng.choice([-3, -2, 1, 2, 5], shape).astype(dtype)

    def ids(*shape):
        return rng.choice([g for g in range(groups) if g != 1], shape)

    def resized(shape):
        return [rows if extent == 7 else extent for extent in shape]

    def scatter_calls():
        for shape, index_shape, dim in _SCATTER_SHAPES:
            out_shape = list(shape)
            out_shape[dim] = groups
            args = {"src": values(*resized(shape)), "index": ids(*resized(index_shape))}
            yield args | {"dim": dim, "dim_size": groups}, out_shape

    def sorted_calls():
        for before, after, index_before in _SORTED_SHAPES:
            index = np.sort(ids(*index_before, rows))
            args = {"index": index}
            if name.endswith("csr"):  # The last entry belongs to no group.
                below = index[..., None, :-1] < np.arange(groups + 1)[:, None]
                args = {"indptr": below.sum(-1)}
            given, made = (groups, rows) if name.startswith("gather") else (rows, groups)
            if name == "gather_csr":
                args["capacity"] = rows
            elif name.startswith("segment") and name.endswith("coo"):
                args["dim_size"] = groups
            yield args | {"src": values(*before, given, *after)}, (*before, made, *after)

    is_scatter = name.startswith("scatter")
    for turn, (args, out_shape) in enumerate(scatter_calls() if is_scatter else sorted_calls()):
        if name in ("scatter", "segment_coo", "segment_csr"):
            names = (*REDUCTIONS, "mul") if is_scatter else REDUCTIONS
            args["reduce"] = names[(turn + 1 + 2 * with_out) % len(names)]
        if name == "scatter_std":
            args["unbiased"] = turn % 3 != 1
        if name in ("scatter_logsumexp", "scatter_log_softmax") and turn % 2:
            args["eps"] = 0.25
        if with_out:
            out = values(*out_shape)
            args["out"] = np.abs(out) if name == "scatter_std" else out
        yield args
