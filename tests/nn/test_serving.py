"""Models whose tables are quantised for inference."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np
import pytest
import torch
from flax import nnx

import ops_jax.nn
import ops_torch

SHAPES = {"users": (50, 8), "items": (70, 24)}
OPTIONS = {
    "features": {"user": "users", "seen": "items"},
    "reduce": "mean",
    "hashed": {"items": True},
}
FIXTURES = Path(__file__).parents[1] / "fixtures/0.3.0"
BITS = {"items": 4}


def columns(count):
    rng = np.random.default_rng(count)
    seen = [rng.integers(-(2**31), 2**31, i % 4) for i in range(count)]
    return {"user": rng.integers(0, 50, count), "seen": seen}


class Model(torch.nn.Module):
    def __init__(self, optimizer=None):
        super().__init__()
        self.tables = ops_torch.nn.EmbeddingTables(SHAPES, optimizer, **OPTIONS)
        self.top = torch.nn.Sequential(torch.nn.Dropout(), torch.nn.Linear(32, 1))

    def forward(self, *batch):
        return self.top(self.tables(*batch))


def rounded(embedding, table, name):
    return embedding.dequantize(embedding.quantize(table, BITS.get(name, 8)))


@pytest.mark.parametrize("optimizer", [None, ops_torch.embedding.Adam(0.1)])
def test_a_torch_model_gives_what_its_rounded_tables_give(optimizer):
    model = Model(optimizer)
    served = ops_torch.nn.quantize(model, BITS)
    assert model.training and served.top[1].weight is not model.top[1].weight
    keys = {"tables.tables.users", "tables.tables.items", "top.1.weight", "top.1.bias"}
    assert served.state_dict().keys() == keys
    with torch.no_grad():
        for name in SHAPES:
            model.tables[name].copy_(rounded(ops_torch.embedding, model.tables[name], name))
    batches = [served.tables.batch(columns(count)) for count in (1, 1, 5, 9, 5) * 4]
    batches += [(*batch, torch.rand(len(batch[0]))) for batch in batches[:5]]
    with ThreadPoolExecutor(4) as threads:
        results = list(threads.map(lambda batch: served(*batch), batches))
    torch.testing.assert_close(results, [model.eval()(*batch) for batch in batches])
    with pytest.raises(ValueError, match="'user'"):
        served(torch.tensor([50, 1]), torch.arange(3))


def is_mapped_from(path, address):
    lines = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(path) in line]
    spans = [[int(end, 16) for end in line.split()[0].split("-")] for line in lines]
    return any(start <= address < stop for start, stop in spans)


def test_it_loads_from_a_mapped_file_without_a_copy(tmp_path):
    served, path = ops_torch.nn.quantize(Model(), BITS), tmp_path / "served.pt"
    torch.save(served.state_dict(), path)
    with torch.device("meta"):
        loaded = ops_torch.nn.quantize(Model(), BITS)
    loaded.load_state_dict(torch.load(path, mmap=True), assign=True)
    assert [is_mapped_from(path, x.data_ptr()) for x in loaded.buffers()] == [True, True]
    batch = loaded.tables.batch(columns(5))
    torch.testing.assert_close(loaded(*batch), served(*batch))


def test_floats_are_not_loaded_as_bytes():
    tables = ops_torch.nn.EmbeddingTables({"users": (5, 8)})
    with pytest.raises(TypeError, match="be uint8"):
        ops_torch.nn.quantize(tables, 4).load_state_dict(tables.state_dict())


def test_it_exports_with_a_dynamic_batch():
    served = ops_torch.nn.quantize(Model(), BITS)
    shapes = {"batch": ({0: torch.export.Dim("ids")}, {0: 2 * torch.export.Dim("size") + 1})}
    with torch.fx.experimental._config.patch(backed_size_oblivious=True):
        program = torch.export.export(
            served, served.tables.batch(columns(5)), dynamic_shapes=shapes
        )
    raw = torch.tensor([3, 2**62, -5]), torch.tensor([0, 1, 3])
    for batch in (served.tables.batch(columns(9)), raw):
        torch.testing.assert_close(program.module()(*batch), served(*batch))


def round_in_place(table, bits=8):
    embedding = ops_torch.embedding
    table.data.copy_(embedding.dequantize(embedding.quantize(table.data, bits)))


def stored(model):
    return pickle.loads(pickle.dumps(model))


@pytest.mark.parametrize(
    "options", [{"mode": "sum"}, {"padding_idx": -2}, {"mode": "sum", "include_last_offset": True}]
)
def test_drop_ins_are_called_as_they_were(options):
    rows, bags = (
        ops_torch.nn.Embedding(9, 4, 1).double(),
        ops_torch.nn.EmbeddingBag(9, 6, **options),
    )
    served = stored(ops_torch.nn.quantize(torch.nn.ModuleList([rows, bags]), {"1": 4}))
    round_in_place(rows.weight), round_in_place(bags.weight, 4)
    ids, offsets = torch.tensor([1, 7, 7, 0, 8, 3]), torch.tensor([0, 2, 2, 6])
    for x in (ids, ids.view(1, 3, 2), ids[0], ids[:0]):
        torch.testing.assert_close(served[0](x), rows(x))
    weights = torch.rand(6) if bags.mode == "sum" else None
    for batch in ((ids.view(2, 3),), (ids, offsets), (ids, offsets, weights)):
        torch.testing.assert_close(served[1](*batch), bags(*batch))
    with pytest.raises(ValueError, match="outside"):
        served[0](ids - 1)
    assert not hasattr(served[0], "weight")
    with pytest.raises(TypeError, match="max_norm"):
        ops_torch.nn.quantize(ops_torch.nn.Embedding(9, 4, max_norm=1))


@pytest.mark.parametrize("is_accelerated", [False, True])
def test_torchrecs_collections_are_called_as_they_were(is_accelerated):
    import torchrec

    from ops_torch.compat.torchrec import accelerate

    tables = [(9, 4, "a", ["x", "y"]), (7, 4, "b", ["x"])]
    named = [
        dict(zip(("num_embeddings", "embedding_dim", "name", "feature_names"), x)) for x in tables
    ]
    poolings = torchrec.PoolingType.MEAN, torchrec.PoolingType.SUM
    configs = [torchrec.EmbeddingBagConfig(**x, pooling=y) for x, y in zip(named, poolings)]
    bags = torchrec.EmbeddingBagCollection(configs)
    rows = torchrec.EmbeddingCollection(
        [torchrec.EmbeddingConfig(**x) for x in named], need_indices=True
    )
    model = torch.nn.ModuleList([bags, rows])
    if is_accelerated:
        accelerate(model, ops_torch.embedding.Adam(0.1))
    served = stored(ops_torch.nn.quantize(model, {"b": 4}))
    assert {x.dtype for x in served.state_dict().values()} == {torch.uint8}
    for name, table in model.named_parameters():
        round_in_place(table, 4 if ".b." in name else 8)
    ids, lengths = torch.tensor([8, 1, 1, 6, 0, 3]), torch.tensor([2, 1, 0, 3])
    features = torchrec.KeyedJaggedTensor(["y", "x"], ids, lengths=lengths)
    torch.testing.assert_close(served[0](features).to_dict(), bags(features).to_dict())
    found, expected = (
        {key: (x.values(), x.weights(), x.lengths()) for key, x in y(features).items()}
        for y in (served[1], rows)
    )
    torch.testing.assert_close(found, expected)


class FlaxModel(nnx.Module):
    def __init__(self, optimizer=None):
        rngs = nnx.Rngs(0)
        self.tables = ops_jax.nn.EmbeddingTables(SHAPES, optimizer, rngs=rngs, **OPTIONS)
        self.top = nnx.Sequential(nnx.Dropout(0.5, rngs=rngs), nnx.Linear(32, 1, rngs=rngs))

    def __call__(self, *batch):
        return self.top(self.tables(*batch))


@pytest.mark.parametrize("optimizer", [None, ops_jax.embedding.Adam(0.1)])
def test_a_flax_model_exports_with_a_dynamic_batch(optimizer):
    model = FlaxModel(optimizer)
    served = ops_jax.nn.quantize(model, BITS)
    assert [x.dtype for x in jax.tree.leaves(nnx.state(served.tables))] == ["uint8"] * 2
    assert isinstance(model.tables, ops_jax.nn.EmbeddingTables)
    for name, table in model.tables.tables.items():
        table[...] = rounded(ops_jax.embedding, table[...], name)
    model.eval()
    specs = jax.export.symbolic_args_specs(served.tables.batch(columns(5)), ("ids", "2 * size + 1"))
    checks = ops_jax.disabled_export_checks()
    program = jax.export.export(jax.jit(lambda *x: served(*x)), disabled_checks=checks)(*specs)
    for batch in (served.tables.batch(columns(count)) for count in (3, 9)):
        np.testing.assert_allclose(program.call(*batch), model(*batch), atol=1e-6)


def test_flax_tables_load_from_mapped_files_without_a_copy(tmp_path):
    def make():
        return ops_jax.nn.quantize(FlaxModel().tables, BITS)

    served, loaded = make(), nnx.eval_shape(make)
    for name, table in loaded.tables.items():
        np.save(path := tmp_path / f"{name}.npy", served.tables[name].get_value())
        table.set_value(jax.device_put(np.load(path, mmap_mode="r")))
        assert is_mapped_from(path, table.get_value().unsafe_buffer_pointer())
    batch = loaded.batch(columns(5))
    np.testing.assert_array_equal(nnx.jit(type(loaded).__call__)(loaded, *batch), served(*batch))


def test_what_cannot_be_quantised_is_refused():
    with pytest.raises(TypeError, match="hold EmbeddingTables"):
        ops_torch.nn.quantize(torch.nn.Linear(1, 1))
    with pytest.raises(ValueError, match="names of tables"):
        ops_jax.nn.quantize(FlaxModel(), {"item": 4})
    model = Model()
    model.tables.register_forward_hook(lambda _, args, out: 2 * out)
    with pytest.raises(TypeError, match="hooks"):
        ops_torch.nn.quantize(model)


def test_what_0_3_0_pickled():
    served, columns, expected = torch.load(FIXTURES / "served.pt", weights_only=False)
    assert served(*served.batch(columns)).tolist() == expected


def test_the_layers_that_0_3_0_pickled():
    import torchrec

    means, sums = torch.load(FIXTURES / "served-layers.pt", weights_only=False)
    ids = torch.tensor([2, 8])
    assert means(ids[None]).tolist() == [[5] * 4]
    features = torchrec.KeyedJaggedTensor(["seen"], ids, lengths=torch.tensor([2]))
    assert sums(features)["seen"].tolist() == [[10] * 4]


def test_constant_rows_of_4_bits_are_not_taken_for_fbgemms(fw):
    table = (torch.logspace(-9, 4, 64) * (-1) ** torch.arange(64))[:, None].repeat(1, 8)
    data = torch.ops.quantized.embedding_bag_4bit_prepack(table)
    assert (data[:, -4:].contiguous().view(torch.half)[:, 0] < 0).any()
    rows = fw.ops.embedding.dequantize(
        fw.ops.embedding.Quantized(fw.array(data.numpy(), "uint8"), 4)
    )
    fw.assert_close(rows, table.numpy(), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("alignment", [1, 16])
@pytest.mark.parametrize("bits", [8, 4])
def test_fbgemms_rows_are_refused_and_the_advice_converts_them(fw, bits, alignment):
    from fbgemm_gpu import split_table_batched_embeddings_ops_inference as tbe

    specs = [("", 40, 32, tbe.SparseType(f"int{bits}"), tbe.EmbeddingLocation.HOST)]
    options = {"row_alignment": alignment, "output_dtype": tbe.SparseType.FP32}
    theirs = tbe.IntNBitTableBatchedEmbeddingBagsCodegen(specs, device="cpu", **options)
    torch.manual_seed(0)
    theirs.initialize_weights()
    ((codes, scales),) = theirs.split_embedding_weights()
    codes.random_()
    scales.copy_(torch.rand(40, 2).half().view(torch.uint8))
    rows = theirs.weights_host[: 40 * codes.stride(0)].view(40, -1)
    with pytest.raises(ValueError, match="Convert FBGEMM's") as refusal:
        fw.ops.embedding.Quantized(fw.array(rows.numpy(), "uint8"), bits)
    data = eval(
        str(refusal.value).split(" by ")[-1], {"torch": torch, "codes": codes, "scales": scales}
    )
    ours = fw.ops.embedding.dequantize(
        fw.ops.embedding.Quantized(fw.array(data.numpy(), "uint8"), bits)
    )
    ids = torch.arange(41, dtype=torch.int32)
    fw.assert_close(ours, theirs(ids[:-1], ids).numpy(), atol=1e-4)
