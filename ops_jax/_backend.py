"""The `Backend` through which the ops use JAX."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from ops_core._backend import DType, Size
from ops_core._checks import addressable, wrong
from ops_core._prepared import Edges, Segments
from ops_core._primitive import Primitive
from ops_jax._dispatch import primitives, tables
from ops_jax._dispatch.sharding import gathered, sharded_as
from ops_jax._faults.flag import has_faulted

ArrayLike: TypeAlias = jax.Array | np.ndarray[Any, Any] | np.generic


@functools.cache
def _name_of(dtype: Any) -> str:
    return dtype.name


@functools.cache
def _is_supported(dtype: Any) -> bool:
    if jnp.issubdtype(dtype, jax.dtypes.extended) or dtype == jax.dtypes.float0:
        return False
    is_number = jnp.issubdtype(dtype, np.number) and jax.dtypes.itemsize_bits(dtype) >= 8
    return dtype == np.bool_ or is_number


def _unwrapped(op: str, name: str, value: Any) -> Any:
    """Converts a user's argument, such as a Flax variable, to a JAX or NumPy array."""
    if hasattr(value, "__jax_array__"):
        return jnp.asarray(value.__jax_array__())
    if isinstance(value, np.ma.MaskedArray):
        expected = "have no mask, as it would be ignored: use its method `filled`"
        raise TypeError(wrong(op, name, expected, "a masked array"))
    if not hasattr(value, "__array_interface__"):
        raise TypeError(wrong(op, name, "be a JAX or NumPy array", type(value).__name__))
    return np.asarray(value)


def narrowed(op: str, name: str, value: Any) -> np.ndarray[Any, Any]:
    """Narrows to a dtype that JAX is set to allow, and raises if an integer does not fit."""
    value = np.asarray(value)
    dtype = jax.dtypes.canonicalize_dtype(value.dtype)
    if dtype != value.dtype and dtype.kind in "iu" and value.size > 0:
        limits = np.iinfo(dtype)
        for extreme in (value.min(), value.max()):
            if not limits.min <= extreme <= limits.max:
                raise ValueError(wrong(op, name, f"fit {dtype}, as jax_enable_x64 is off", extreme))
    return value.astype(dtype, copy=False)


def _numpy_constants(build: Callable[..., Sequence[Any]], key: Any) -> list[Any]:
    return [np.array(values, np.int32).reshape(shape) for values, shape in build(*key)]


_cached_constants = functools.lru_cache(maxsize=256)(_numpy_constants)


class JaxBackend:
    def bind(self, primitive: Primitive, /, **arguments: Any) -> Sequence[Any]:
        return primitives.bind(primitive, *primitive.flat(arguments))

    def call_op(self, op: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return op(self, *args, **kwargs)

    def array(self, op: str, name: str, value: ArrayLike) -> Any:
        x = value if isinstance(value, jax.Array) else _unwrapped(op, name, value)
        if not _is_supported(x.dtype):
            raise TypeError(wrong(op, name, "hold bools or numbers of 8 bits or more", x.dtype))
        if not isinstance(x, jax.Array):
            return jnp.asarray(narrowed(op, name, x))
        if x.dtype.itemsize >= 8 and jax.dtypes.canonicalize_dtype(x.dtype) != x.dtype:
            if x.dtype.kind in "iu" and not isinstance(x, jax.core.Tracer):
                return jnp.asarray(narrowed(op, name, x))
            raise TypeError(
                f"{op}: {name} has dtype {x.dtype}, but jax_enable_x64 is off. "
                "Turn that on, or cast the array"
            )
        return gathered(x)

    def seed(self, op: str, value: Any, rate: float) -> Any:
        is_key = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jax.dtypes.prng_key)
        return jax.random.key_data(value) if is_key else value

    def size(self, op: str, name: str, value: Any) -> Size:
        if type(value) is int or jax.export.is_symbolic_dim(value):
            return value
        try:
            return operator.index(value)
        except TypeError:
            traced = isinstance(value, jax.core.Tracer)
            got = "a traced value" if traced else type(value).__name__
            raise TypeError(wrong(op, name, "be a static int", got)) from None

    def is_negative(self, size: Size) -> bool:
        return isinstance(size, int) and size < 0

    def read_size(self, op: str, name: str, scalar: Any, plus: int = 0) -> Size:
        try:
            return addressable(op, name, max(int(scalar) + plus, 0))
        except jax.errors.ConcretizationTypeError:
            raise ValueError(
                f"{op}: pass {name}=, as the size of the result depends on values that cannot be "
                "read under jit, vmap and the like"
            ) from None

    def holds(self, condition: Any) -> bool:
        return bool(condition)

    def is_static(self, size: Size) -> bool:
        return isinstance(size, int)

    def dtype(self, x: Any) -> str:
        return _name_of(x.dtype)

    def is_weak(self, x: Any) -> bool:
        return x.weak_type

    def autocast_dtype(self, x: Any) -> str | None:
        return None

    def constants(
        self, build: Callable[..., Sequence[Any]], key: tuple[Hashable, ...], like: Any
    ) -> Sequence[Any]:
        return [jnp.asarray(values) for values in _cached_constants(build, key)]

    def cast(self, x: Any, dtype: DType) -> Any:
        return x.astype(jax.dtypes.canonicalize_dtype(dtype))

    def full(self, shape: Sequence[Size], value: float, dtype: DType, like: Any) -> Any:
        return jnp.full(tuple(shape), value, jax.dtypes.canonicalize_dtype(dtype))

    def arange(self, size: Size, dtype: DType, like: Any) -> Any:
        return jax.lax.iota(jax.dtypes.canonicalize_dtype(dtype), size)

    def where(self, condition: Any, x: Any, y: Any) -> Any:
        return jnp.where(condition, x, y)

    def sum(self, x: Any, axes: Sequence[int]) -> Any:
        return x.sum(tuple(axes), keepdims=True) if axes else x

    def exp(self, x: Any) -> Any:
        return jnp.exp(x)

    def silu(self, x: Any) -> Any:
        return jax.nn.silu(x)

    def concat(self, arrays: Sequence[Any], axis: int) -> Any:
        # JAX refuses to join a sharded array with a replicated one, such as a block of zeros.
        sharding = next((x.sharding for x in map(jax.typeof, arrays) if any(x.sharding.spec)), None)
        alike = arrays if sharding is None else [sharded_as(x, sharding) for x in arrays]
        return jnp.concatenate(alike, axis)

    def broadcast_to(self, x: Any, shape: Sequence[Size]) -> Any:
        return jnp.broadcast_to(x, tuple(shape))

    def moveaxis(self, x: Any, source: int, destination: int) -> jax.Array:
        return x if source == destination else jnp.moveaxis(x, source, destination)

    def has_symbolic_zeros(self) -> bool:
        return True

    def merges_scatters(self, like: Any) -> bool:
        # On the CPU, XLA would widen the whole of a half-precision array to add to a few rows.
        return isinstance(like, jax.core.Tracer) and like.dtype.itemsize > 2

    def scatter_rows(self, values: Any, rows: Any, count: Size) -> Any:
        zeros = jnp.zeros((count, *values.shape[1:]), values.dtype)
        return zeros.at[rows].add(values, mode="drop", wrap_negative_indices=False)

    def resharded(self, op: str, x: Any, sharding: Any) -> jax.Array:
        return x if sharding is None else jax.sharding.reshard(x, sharding)

    def stop_gradient(self, x: Any) -> Any:
        return jax.lax.stop_gradient(x)

    def has_faulted(self, after: Sequence[Any]) -> Any:
        return has_faulted(after)

    def overwrite(self, out: Any, value: Any) -> Any:
        return value

    def indexed(self, x: Any) -> Any:
        return tables.indexed(x)

    def copies_to_merge(self, x: Any, first_axis: int) -> bool:
        return False

    def unexpanded(self, x: Any, kept_axis: int) -> Any:
        return x


for _type in (Segments, Edges):
    jax.export.register_namedtuple_serialization(
        _type, serialized_name=f"jagged_ops.{_type.__name__}"
    )

JAX = JaxBackend()
primitives.define_all(JAX)
