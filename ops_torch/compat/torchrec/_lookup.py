"""The `forward` that `accelerate` gives a collection."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Mapping, Sequence
from functools import update_wrapper
from types import FunctionType, MethodType
from typing import Any

import torch
import torchrec
from torch import Tensor
from torchrec.modules.embedding_configs import pooling_type_to_str
from torchrec.modules.embedding_modules import get_embedding_names_by_table
from torchrec.sparse.tensor_dict import maybe_td_to_kjt

from ops_core._ops.embedding.schema import Schema
from ops_torch import _private
from ops_torch._backend import TORCH
from ops_torch._devices import why_no_kernels
from ops_torch._tables.lookup import look_up, lookup_params
from ops_torch.compat.torchrec._batches import Batch, bags_of, batch_of
from ops_torch.compat.torchrec._stepper import CollectionStepper

COLLECTIONS = (torchrec.EmbeddingBagCollection, torchrec.EmbeddingCollection)
_STEPPERS: weakref.WeakKeyDictionary[Any, CollectionStepper] = weakref.WeakKeyDictionary()


def _scripted_as(stock: Any) -> Callable[..., Any]:
    """A `forward` that calls our lookup, but that TorchScript compiles as the `stock` one."""

    def forward(self: Any, features: Any) -> Any:
        return self._lookup(features)

    return update_wrapper(FunctionType(forward.__code__, stock.__globals__), stock)


_FORWARDS = {kind: _scripted_as(kind.forward) for kind in COLLECTIONS}


def layers_of(collection: Any) -> Mapping[str, Any]:
    """A collection's `nn.EmbeddingBag`s or `nn.Embedding`s, without the cost of `getattr`."""
    children = collection._modules
    return children["embedding_bags" if "embedding_bags" in children else "embeddings"]._modules


def configs_of(collection: Any) -> Sequence[Any]:
    pools = type(collection) is torchrec.EmbeddingBagCollection
    return collection.embedding_bag_configs() if pools else collection.embedding_configs()


def sequences_by_name(
    names: Sequence[str], batch: Batch, counts: list[int], rows: Sequence[Tensor], with_ids: bool
) -> dict[str, Any]:
    """The result of an `EmbeddingCollection`, from `batch.counts()` and each feature's rows."""
    ids, lengths = batch.ids.split(counts)[1:-1], batch.offsets.diff().split(batch.strides)
    return {
        name: torchrec.JaggedTensor(x.float(), index if with_ids else None, sizes)
        for name, x, index, sizes in zip(names, rows, ids, lengths)
    }


class CollectionLookup:
    """Looks up all of a collection's tables on our kernels, or else runs TorchRec's `forward`.

    `stock` is a shallow copy of the collection, which shares its children. Holding the collection
    itself would make a cycle, and dropping a model would then not free its tables at once.
    """

    __module__ = "ops_torch.compat.torchrec"

    def __init__(self, stock: Any) -> None:
        self.stock, self._op = stock, type(stock).__name__
        self._pools = type(stock) is torchrec.EmbeddingBagCollection
        configs = configs_of(stock)
        self._keys = [key for config in configs for key in config.feature_names]
        self._names = [name for names in get_embedding_names_by_table(configs) for name in names]
        self._numbers = [i for i, config in enumerate(configs) for _ in config.feature_names]
        self._modes = [pooling_type_to_str(x.pooling) if self._pools else None for x in configs]
        widths = [config.embedding_dim for config in configs]
        self._params = lookup_params(
            self._op,
            widths,
            features=self._numbers,
            reduce=[self._modes[i] for i in self._numbers] if self._pools else "none",
            feature_names=self._names,
        )
        self._params_by_feature = [
            lookup_params(self._op, widths[:1], reduce="none", feature_names=[name])
            for name in ([] if self._pools else self._names)
        ]
        self.keep_stepper_alive()

    def keep_stepper_alive(self) -> None:
        """Ties the stepper to the layers, which are all that a `torch.fx` trace keeps."""
        if (stepper := self.stock._modules.get("_stepper")) is not None:
            _STEPPERS.update(dict.fromkeys(layers_of(self.stock).values(), stepper))

    def __reduce__(self) -> Any:
        return type(self), (self.stock,)

    @property
    def forward(self) -> MethodType:
        return MethodType(_FORWARDS[type(self.stock)], self)

    # Wrappers such as Accelerate's autocast bind `forward` to the collection, which has this too.
    _lookup = property(lambda self: self)

    def schema(self) -> Schema:
        tables = {name: layer.weight for name, layer in layers_of(self.stock).items()}
        return Schema(
            self._op,
            tuple(tables),
            tuple((x.shape[0], x.shape[1]) for x in tables.values()),
            tuple(map(TORCH.dtype, tables.values())),
            tuple(self._names),
            tuple(self._numbers),
            tuple(str(self._modes[i]) for i in self._numbers) if self._pools else "none",
            "raise",
        )

    def refusal(self) -> str | None:
        """Why the lookup cannot run on our kernels, or None."""
        if reason := self.refusal_of_layers():
            return reason
        return why_no_kernels(next(iter(layers_of(self.stock).values())).weight.device)

    def refusal_of_layers(self) -> str | None:
        kind = torch.nn.EmbeddingBag if self._pools else torch.nn.Embedding
        layers, has_stepper = layers_of(self.stock), "_stepper" in self.stock._modules
        if len(layers) != len(self._modes):
            return "its tables are not those of its configs"
        for (name, layer), mode in zip(layers.items(), self._modes):
            if type(layer) is not kind or "forward" in (fields := layer.__dict__):
                return f"the layer of table {name!r} is not torch's own"
            if "weight" not in fields["_parameters"]:
                return f"table {name!r} is not a parameter"
            if _private.has_hooks(layer):
                return f"the layer of table {name!r} has a hook"
            if fields["padding_idx"] is not None or fields["max_norm"] is not None:
                return f"table {name!r} has a padding_idx or a max_norm"
            if fields["scale_grad_by_freq"] or (fields["sparse"] and not has_stepper):
                return f"table {name!r} asks for a sparse or a scaled gradient"
            if fields.get("mode") != mode:
                return f"the mode of table {name!r} is not that of its config"
        return None

    def __call__(self, features: Any) -> Any:
        if isinstance(features, torch.fx.Proxy):
            return self._traced(features)
        layers, stepper = layers_of(self.stock), self.stock._modules.get("_stepper")
        if stepper is not None:
            stepper.before_lookup(layers)
        if self.refusal() or _private.is_jit_tracing():
            if stepper is None or not torch.is_grad_enabled():
                return self.stock.forward(features)
            return self._stock_with_stepper(features, stepper)
        features = maybe_td_to_kjt(features, None)
        tables = [layer._parameters["weight"] for layer in layers.values()]
        if not self._pools:
            return self._sequences(features, tables, stepper)
        ids, offsets, weights = bags_of(self._op, features, self._keys, self.stock._is_weighted)
        pooled = look_up(tables, self._params, ids, offsets, weights, stepper).float()
        return torchrec.KeyedTensor(self._names, self.stock._lengths_per_embedding, pooled)

    def _sequences(self, features: Any, tables: Sequence[Tensor], stepper: Any) -> Any:
        batch = batch_of(self._op, features, self._keys, False)
        # Each key's ids count as one bag, so the keys' strides may differ.
        bounds, counts = batch.bounds(), batch.counts()
        if stepper is None:
            # With a lookup for each feature, a table whose results go unused gets no gradient.
            offsets = torch.nn.functional.pad(bounds.diff()[:, None], (1, 0))
            ids = batch.ids.split(counts)[1:-1]
            parts = zip(self._numbers, self._params_by_feature, ids, offsets.unbind())
            rows = [look_up([tables[i]], params, x, ends) for i, params, x, ends in parts]
        else:
            # The parts of an ordinary split could not be changed in place.
            joined = look_up(tables, self._params, batch.ids, bounds, stepper=stepper)
            rows = list(joined.unsafe_split_with_sizes(counts)[1:-1])
        return self._by_name(batch, counts, rows)

    def _by_name(self, batch: Batch, counts: list[int], rows: Sequence[Tensor]) -> Any:
        return sequences_by_name(self._names, batch, counts, rows, self.stock._need_indices)

    def _stock_with_stepper(self, features: Any, stepper: CollectionStepper) -> Any:
        layers = layers_of(self.stock).values()
        if not stepper.learns([x for layer in layers for x in layer.parameters()]):
            return self.stock.forward(features)
        if _private.is_jit_tracing():
            stepper.refuse_torchscript()
        return _with_sparse_gradients(self.stock, features)

    def _traced(self, features: torch.fx.Proxy) -> Any:
        """Records the lookup as one `torch.fx` node, so that the graph keeps our kernels."""
        tracer: Any = features.tracer
        layers = next(iter(self.stock.children()))
        path = tracer.path_of_module(layers).rpartition(".")[0]
        result = tracer.create_proxy("get_attr", path, (), {}).forward(features)
        return result if self._pools else {name: result[name] for name in self._names}


@torch.compiler.disable  # type: ignore[untyped-decorator]
def _with_sparse_gradients(stock: Any, features: Any) -> Any:
    """Runs TorchRec's `forward` with `sparse=True`, so that only the rows it reads step."""
    layers = [
        x
        for x in layers_of(stock).values()
        if type(x) in (torch.nn.EmbeddingBag, torch.nn.Embedding)
        and not (x.sparse or x.scale_grad_by_freq or getattr(x, "mode", "") == "max")
    ]
    try:
        for layer in layers:
            layer.sparse = True
        return stock.forward(features)
    finally:
        for layer in layers:
            layer.sparse = False
