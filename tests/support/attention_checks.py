"""Checks of attention's options, for the tests of the CPU, of CUDA and of the portable lowering."""

from dataclasses import replace

import numpy as np

from parity._op import Case
from parity._ops import OPS
from parity._runner import Tally, check_case
from parity._scenarios import PLAIN, Draw

ATTENTION = next(op for op in OPS if op.name == "jagged_attention")


def random_case(seed, lengths, kv_lengths, dtype="float32", only=None, depths=(5, 16, 32)):
    """Each option is present half of the time, if it is among `only`. Unused keys hold NaN."""
    rng = np.random.default_rng(seed)
    draw = Draw(replace(PLAIN, dtype=dtype), rng)
    draw.longest = max(*lengths, *kv_lengths)
    kv_lengths, rows, keys = np.array(kv_lengths), sum(lengths) + 1, sum(kv_lengths) + 2
    kv_heads, group = rng.integers(1, 3), rng.choice([1, 1, 3])
    heads, depth = kv_heads * group, rng.choice(depths)
    args = {
        "q": draw.values(rows, heads, depth),
        "k": draw.values(keys, kv_heads, depth),
        "v": draw.values(keys, kv_heads, rng.choice([3, 16])),
        "offsets": np.cumsum([1, *lengths]),
        "kv_offsets": np.cumsum([0, *kv_lengths]),
    }

    def has(name):
        return rng.random() < 0.5 and (only is None or name in only)

    def table(columns):
        return draw.values(rng.choice([1, heads]), columns)

    args["causal"] = has("causal")
    args["activation"] = "silu" if has("activation") else "softmax"
    args["return_lse"] = has("return_lse") and args["activation"] == "softmax"
    if has("window"):
        args["window"] = tuple([None, 0, 3, 40, 150][i] for i in rng.integers(0, 5, 2))
    if has("kv_lengths"):
        args["kv_lengths"] = rng.integers(kv_lengths // 2, kv_lengths + 1)
        for start, end in zip(args["kv_offsets"][:-1] + args["kv_lengths"], args["kv_offsets"][1:]):
            args["k"][start:end] = args["v"][start:end] = np.nan
        kv_lengths = args["kv_lengths"]
    if has("num_targets"):
        args["num_targets"] = rng.integers(0, kv_lengths + 1)
    if has("context"):
        args["context"] = int(rng.choice([1, 5, 70]))
    if has("softcap"):
        args["softcap"] = float(rng.choice([0.5, 30, 1e4]))
    if has("position_bias"):
        args["position_bias"] = table(2 * rng.choice([0, 3, 40, 700]) + 1)
    if has("time_bias"):
        count, latest = rng.choice([0, 3, 20, 200]), rng.choice([50, 10**6, 2**31 - 1])
        times = [rng.integers(-latest, latest, size) for size in (rows, keys)]
        args["timestamps"], args["kv_timestamps"] = map(np.sort, times) if seed % 3 else times
        boundaries = np.sort(float(latest) ** rng.random(count)).astype(np.int64) - 2
        args["time_bias"], args["time_boundaries"] = table(count + 1), boundaries
    if has("dropout"):
        args["dropout"], args["seed"] = rng.random() * 0.9, int(rng.integers(-(2**63), 2**63))
    return Case(ATTENTION, f"seed {seed}", args, draw)


def assert_agrees(case, frameworks):
    tally = Tally()
    check_case(case, frameworks, tally, every_mode=False)
    assert tally.runs
    assert tally.failures == [], {k: x for k, x in case.args.items() if np.size(x) < 9}


def assert_wide_heads_are_accurate(fw, queries, width, place=lambda x: x):
    """Equal terms are the worst case, as they all round the same way."""
    term = np.float32(0.1)
    q, k = (
        place(fw.array(np.full((n, 1, width), x), "float32")) for n, x in ((queries, term), (1, 1))
    )
    offsets, kv_offsets = place(fw.array([0, queries])), place(fw.array([0, 1]))

    def attend(v):
        """With one key, and a score this large, SiLU gives the score itself."""
        return fw.ops.jagged_attention(
            q, k, v, offsets, kv_offsets=kv_offsets, scale=1, activation="silu"
        )

    score, v = float(term) * width, k[..., :1]
    fw.assert_close(attend(v), np.full((queries, 1, 1), score), rtol=2e-5)
    fw.assert_close(fw.grad(attend, v), [[[queries * score]]], rtol=2e-5)
