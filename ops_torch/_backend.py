"""The `Backend` through which the ops use torch. `torch.compile` traces through all of it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling, is_dynamo_compiling
from torch.fx.experimental.symbolic_shapes import guard_or_false, guard_or_true, has_static_value

from ops_core._backend import DType, Size
from ops_core._checks import LARGEST_SIZE, addressable, python_scalar, wrong
from ops_core._declaration import Call
from ops_core._prepared import Edges, Segments
from ops_core._primitive import Primitive
from ops_torch import _private
from ops_torch._dispatch import autograd, library
from ops_torch._dispatch.launch import DTYPE_NAMES, DTYPES, KERNEL_DTYPES, check_storage, launch


def _new_constants(build: Callable[..., Sequence[Any]], key: Any, device: Any) -> list[Any]:
    return [
        torch.tensor(values, dtype=torch.int32, device=device).reshape(shape)
        for values, shape in build(*key)
    ]


@functools.lru_cache(maxsize=256)
def _cached_constants(build: Callable[..., Sequence[Any]], key: Any, device: Any) -> list[Any]:
    # They are made outside inference mode, because a later call may have to save them for backward.
    with torch.inference_mode(False), _private.unobserved():
        return _new_constants(build, key, device)


@functools.cache
def _captured_constants(build: Callable[..., Sequence[Any]], key: Any, device: Any) -> list[Any]:
    """Keeps them for ever, as a CUDA graph holds only addresses, and its end is not signalled."""
    return _cached_constants(build, key, device)


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _check_seed_is_mapped(op: str, seed: Any) -> None:
    if _private.different_randomness_levels() - _private.vmap_levels_of(seed):
        expected = "be mapped too under vmap(randomness='different'), or else be drawn inside it"
        got = "one for all elements: use torch.randint(2**62, ()), for example"
        raise ValueError(wrong(op, "seed", expected, got))


class TorchBackend:
    def __init__(self) -> None:
        # The fast path of each public op, and of each primitive for the flat calls of `vmap`.
        self.fast_paths: dict[Any, Callable[[Any, Any], Any]] = {}

    def call_op(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        result = None if is_dynamo_compiling() else self.fast_paths[op](args, kwargs)
        return op(self, *args, **kwargs) if result is None else result

    def bind(self, primitive: Primitive, /, **arguments: Any) -> Sequence[Any]:
        if is_dynamo_compiling() or _private.in_forward_mode():
            return library.dispatch(primitive, arguments)
        operands, params = primitive.flat(arguments)
        if not _private.nothing_intercepts(operands):
            if primitive.updated or is_compiling() or not _private.is_plain_vmap():
                return library.dispatch(primitive, arguments)
            # The dispatcher would enter Python three times: for vmap, autograd and the kernel.
            return library.vmapped(
                lambda batched: self._bind_batch(primitive, batched, params),
                operands,
                _private.temporarily_pop_interpreter_stack(),
            )
        # The dispatcher would only lead to the same code, and takes longer than a small kernel.
        call = Call(primitive.defaults | arguments)
        for x in operands:
            if x.requires_grad and torch.is_grad_enabled():
                if primitive.updated:
                    return library.dispatch(primitive, arguments)  # This raises the error.
                recording = autograd.Recording(self, primitive, params)
                return autograd.JaggedOp.apply(
                    recording,
                    lambda tensors: launch(primitive, tensors, params, call),
                    False,
                    *operands,
                )
        updated = library.count_update(primitive, arguments) if primitive.updated else []
        return updated + launch(primitive, operands, params, call)

    def _bind_batch(
        self, primitive: Primitive, operands: Sequence[Any], params: dict[str, Any]
    ) -> Sequence[Any]:
        if primitive in self.fast_paths and not params["summed"]:
            scalars = {name: value for name, value in params.items() if name != "summed"}
            if (results := self.fast_paths[primitive](tuple(operands), scalars)) is not None:
                return results
        return self.bind(primitive, **vars(primitive.named(operands, params)))

    def array(self, op: str, name: str, value: torch.Tensor) -> Any:
        if not isinstance(value, torch.Tensor):
            raise TypeError(wrong(op, name, "be a torch.Tensor", type(value).__name__))
        if _private.is_jit_tracing():
            raise TypeError(
                f"{op}: torch.jit.trace is not supported, as it would take sizes for constants. "
                "Use torch.export or torch.compile"
            )
        # torch.compile never passes a sparse tensor, and cannot query a layout in a backward pass.
        if value.is_nested or not (is_dynamo_compiling() or value.layout == torch.strided):
            raise TypeError(wrong(op, name, "be a dense tensor", "a sparse or nested one"))
        if value.dtype not in KERNEL_DTYPES:
            raise TypeError(wrong(op, name, "hold bools or numbers of 8 bits or more", value.dtype))
        if not value.is_cpu and value.device.type not in ("cuda", "meta"):
            expected = "be on the CPU or a CUDA device, the only ones with kernels"
            raise NotImplementedError(wrong(op, name, expected, f"a tensor on {value.device}"))
        check_storage(op, name, [value])
        return value

    def seed(self, op: str, value: Any, rate: float) -> Any:
        if _private.are_transforms_active() and rate != 0:
            _check_seed_is_mapped(op, value)
        return value

    def size(self, op: str, name: str, value: Any) -> Size:
        if isinstance(value, torch.Tensor) and value.numel() == 1 and not value.is_floating_point():
            check_storage(op, name, [value])
            value = int(value.item()) if value.dtype == torch.bool else value.item()
        value = python_scalar(value)
        if not isinstance(value, (int, torch.SymInt)):
            try:
                return operator.index(value)
            except TypeError:
                raise TypeError(wrong(op, name, "be an int", type(value).__name__)) from None
        return value

    def is_negative(self, size: Size) -> bool:
        return not self.holds(size >= 0)

    def read_size(self, op: str, name: str, scalar: Any, plus: int = 0) -> Size:
        if not is_compiling() and _private.nothing_intercepts([scalar]):
            return addressable(op, name, max(scalar.item() + plus, 0))
        unreadable = (
            f"{op}: pass {name}=, as the size of the result depends on values that cannot be read "
            "under vmap, or from meta or fake tensors"
        )
        if scalar.is_meta or (not is_dynamo_compiling() and _private.is_vmapped(scalar)):
            raise ValueError(unreadable)
        try:
            size = (scalar.long().clamp(-plus, LARGEST_SIZE) + plus).item()
        except _private.DataDependentOutputException:
            raise ValueError(unreadable) from None
        _private.check(size >= 0)
        return size

    def holds(self, condition: Any) -> bool:
        if not is_dynamo_compiling() and not isinstance(condition, torch.SymBool):
            return bool(condition)
        if not guard_or_true(condition):
            return False
        _private.check(condition)
        return True

    def is_static(self, size: Size) -> bool:
        return has_static_value(size) if is_dynamo_compiling() else type(size) is int

    def dtype(self, x: Any) -> str:
        return DTYPE_NAMES[x.dtype]

    def is_weak(self, x: Any) -> bool:
        return False

    def autocast_dtype(self, x: Any) -> str | None:
        device = x.device.type
        if device not in ("cpu", "cuda") or x.dtype == torch.float64:
            return None
        enabled = torch.is_autocast_enabled(device)
        return DTYPE_NAMES[torch.get_autocast_dtype(device)] if enabled else None

    def constants(
        self, build: Callable[..., Sequence[Any]], key: tuple[Hashable, ...], like: Any
    ) -> Sequence[Any]:
        if is_compiling() or _private.is_fake_or_traced():
            return _new_constants(build, key, like.device)
        # New constants are copied from the host, which the capture of a CUDA graph forbids.
        in_graph = like.is_cuda and torch.cuda.is_current_stream_capturing()
        return (_captured_constants if in_graph else _cached_constants)(build, key, like.device)

    def cast(self, x: Any, dtype: DType) -> Any:
        return x.to(DTYPES[dtype])

    def full(self, shape: Sequence[Size], value: float, dtype: DType, like: Any) -> Any:
        return torch.full(tuple(shape), value, dtype=DTYPES[dtype], device=like.device)

    def arange(self, size: Size, dtype: DType, like: Any) -> Any:
        return torch.arange(size, dtype=DTYPES[dtype], device=like.device)

    def where(self, condition: Any, x: Any, y: Any) -> Any:
        return torch.where(condition, x, y)

    def sum(self, x: Any, axes: Sequence[int]) -> Any:
        return x.sum(tuple(axes), keepdim=True) if axes else x

    def exp(self, x: Any) -> Any:
        return torch.exp(x)

    def silu(self, x: Any) -> Any:
        return torch.nn.functional.silu(x)

    def concat(self, arrays: Sequence[Any], axis: int) -> Any:
        return torch.cat(list(arrays), axis)

    def broadcast_to(self, x: Any, shape: Sequence[Size]) -> Any:
        return x.expand(tuple(shape))

    def moveaxis(self, x: Any, source: int, destination: int) -> torch.Tensor:
        return x if source == destination else x.movedim(source, destination).contiguous()

    def has_symbolic_zeros(self) -> bool:
        return False

    def merges_scatters(self, like: Any) -> bool:
        return False

    def scatter_rows(self, values: Any, rows: Any, count: Size) -> Any:
        raise NotImplementedError("torch's gradients are dense")

    def resharded(self, op: str, x: Any, sharding: Any) -> torch.Tensor:
        if sharding is not None:
            raise TypeError(wrong(op, "out_sharding", "be None, as it is JAX's", sharding))
        return x

    def stop_gradient(self, x: Any) -> Any:
        return x.detach()

    def has_faulted(self, after: Sequence[Any]) -> Any:
        return None

    def overwrite(self, out: Any, value: Any) -> Any:
        return out.copy_(value)

    def indexed(self, x: Any) -> Any:
        return x

    def copies_to_merge(self, x: Any, first_axis: int) -> bool:
        axes = [i for i in range(first_axis, x.ndim) if guard_or_true(x.shape[i] != 1)]
        for outer, inner in itertools.pairwise(axes):
            if guard_or_false(x.stride(outer) != x.stride(inner) * x.shape[inner]):
                return True
        return False

    def unexpanded(self, x: Any, kept_axis: int) -> Any:
        # Strides cannot be relied on while tracing, as the program may later get other ones.
        if is_compiling() or not _private.nothing_intercepts([x]):
            return x
        for axis, stride in enumerate(x.stride()):
            if stride == 0 and axis != kept_axis and x.shape[axis] > 1:
                x = x.narrow(axis, 0, 1)
        return x


for _type in (Segments, Edges):
    _private.register_namedtuple(_type, serialized_type_name=f"jagged_ops.{_type.__name__}")
    torch.serialization.add_safe_globals([_type])

TORCH = TorchBackend()
library.define_all(TORCH)
