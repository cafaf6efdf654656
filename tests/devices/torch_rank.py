"""One rank of a torch process group: `torch_rank.py RANK FOLDER BACKEND` saves what it got."""

import pickle
import sys
from contextlib import nullcontext
from datetime import timedelta
from pathlib import Path

import torch
import torch.distributed as dist
from loops_rank import check_loops
from memory_rank import by_gloo_alone, check_shared_memory
from resuming_rank import check_resuming
from routes_rank import check_routes
from split_cases import RANKS, bad_cases, cases, cotangent, is_float
from tables_rank import check_tables
from torchrec_rank import check_torchrec

from ops_torch import distributed
from parity._torch import to_numpy, to_tensor

RANK, FOLDER, BACKEND = int(sys.argv[1]), Path(sys.argv[2]), sys.argv[3]


def prepared(case, group=None):
    def function(**arrays):
        out = getattr(distributed, case.op)(**arrays, **case.options, group=group)
        return list(out) if isinstance(out, tuple) else [out]

    return function, {name: to_tensor(x) for name, x in case.arrays(RANK).items()}


def outcome(function, arrays):
    primals = {name: x.requires_grad_() for name, x in arrays.items() if is_float(x)}
    results = function(**arrays)
    if primals:
        results[0].backward(to_tensor(cotangent(results[0].shape, RANK)).to(results[0].dtype))
    return [to_numpy(y) for y in results], {name: to_numpy(x.grad) for name, x in primals.items()}


def error_of(function, arrays):
    try:
        function(**arrays)
    except ValueError as error:
        return str(error)


def other_modes(case):
    function, arrays = prepared(case)
    x = arrays.pop("data")

    def f(x):
        return function(data=x, **arrays)[0]

    def forward(f):
        return lambda x: torch.func.jvp(f, (x,), (torch.cos(x),))[1]

    def reverse(f):
        return torch.func.grad(lambda x: torch.sin(f(x)).sum())

    x = x.nan_to_num()
    mapped = torch.func.vmap(f)(torch.stack([x, 2 * x]))[1]
    return [to_numpy(y) for y in (forward(forward(f))(x), reverse(reverse(f))(x), mapped)]


def main():
    torch.set_num_threads(1)
    store, patience = f"file://{FOLDER}/store", timedelta(seconds=240)
    dist.init_process_group("gloo", store, patience, RANKS, RANK)
    good = cases(even=False)
    got = {name: outcome(*prepared(case)) for name, case in good.items()}
    got |= {name: error_of(*prepared(case)) for name, (case, _) in bad_cases(even=False).items()}
    got["other modes"] = other_modes(good["softmax-ids"])
    pair = dist.new_group([0, 2])  # The rank that is left out holds no rows.
    if RANK != 1:
        got["subgroup"] = outcome(*prepared(good["max-ids"], pair))
    check_tables(FOLDER)
    check_loops()
    check_shared_memory()
    for way in (nullcontext, by_gloo_alone):
        with way():
            check_routes(500 if BACKEND == "inductor" else 20)
    check_resuming(FOLDER)
    check_torchrec(FOLDER)
    compiled = ["softmax-ids", "gather-table-min", "exchange"]
    if BACKEND == "inductor":
        compiled += [
            "max-offsets-not-finite",
            "gather-both-mean",
            "exchange-tight",
            "exchange-exact",
        ]
    got["compiled"] = {}
    for name in compiled:
        function, arrays = prepared(good[name], None if name == "exchange" else dist.group.WORLD)
        function = torch.compile(function, fullgraph=True, backend=BACKEND)
        got["compiled"][name] = outcome(function, arrays)
    (FOLDER / f"{RANK}.pickle").write_bytes(pickle.dumps(got))
    dist.barrier()
    dist.destroy_process_group()


main()
