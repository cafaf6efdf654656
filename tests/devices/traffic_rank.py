"""One of four ranks: `traffic_rank.py RANK FOLDER` saves the bytes that it sends in some steps."""

import os
import pickle
import sys
from datetime import timedelta
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist
from support.traffic import CASES, COUNTED_ON, SIZE, TABLES, WIDTH

from ops_torch import embedding
from ops_torch.nn import ShardedEmbeddingTables

RANK, FOLDER = int(sys.argv[1]), Path(sys.argv[2])


def sent_in_a_step(case):
    """The bytes in each all-to-all, none of which are for this rank."""
    shapes = {str(i): (case.rows, WIDTH) for i in range(TABLES)}
    tables = ShardedEmbeddingTables(shapes, embedding.SGD(0.1), placement=case.placement)
    count = SIZE * case.each
    ids = (torch.arange(count) * case.rows // count).repeat(TABLES)
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchanges:
        tables(ids, torch.arange(TABLES * SIZE + 1) * case.each).sum().backward()
    return [call.args[1].nbytes for call in exchanges.call_args_list]


os.environ["JAGGED_OPS_SHARED_MEMORY"] = "0"  # As between machines.
torch.set_num_threads(1)
dist.init_process_group("gloo", f"file://{FOLDER}/store", timedelta(seconds=240), COUNTED_ON, RANK)
got = {name: sent_in_a_step(case) for name, case in CASES.items() if case.framework == "torch"}
(FOLDER / f"{RANK}.pickle").write_bytes(pickle.dumps(got))
dist.barrier()
dist.destroy_process_group()
